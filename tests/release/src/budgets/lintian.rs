//! Checks the Debian packages with lintian, Debian's own checker.

use std::path::PathBuf;
use std::process::Command;

use keylet_tests::process;

use crate::runner::step;

/// Fails on any error or warning. The overrides are in `cross/package/debian/lintian-overrides`.
pub fn run(packages: &[PathBuf]) {
    assert!(!packages.is_empty(), "the release has no Debian package");
    for package in packages {
        let name = package.file_name().expect("a file").display();
        step(&format!("lintian_accepts {name}"), || {
            let mut lintian = Command::new("lintian");
            // Ubuntu's profile, or a user's settings, would give another verdict.
            lintian.args(["--no-cfg", "--profile=debian", "--allow-root", "--fail-on=error,warning"]);
            assert_eq!(process::run(lintian.arg(package)).success().stdout, "");
        });
    }
}
