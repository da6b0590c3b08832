//! Tests what the box build answers to a command that only the full build has.

use std::path::Path;
use std::process::Command;

use keylet_tests::process;

use crate::runner::step;

const CLUSTER_COMMANDS: [&str; 6] = ["cluster", "token", "controller", "fleet", "trust", "signing-key"];

const ARGUMENTS: [&[&str]; 8] = [
    &[],
    &["--help"],
    &["-h"],
    &["help"],
    &["list", "-o", "json"],
    &["--kubeconfig", "/nonexistent", "status", "--help"],
    &["--state-dir", "/nonexistent", "--no-such-flag"],
    &["--", ""],
];

pub fn run(box_build: &Path, full_build: &Path) {
    let keylet = |binary, arguments: &[&str]| process::run(Command::new(binary).env_clear().args(arguments));
    step("box_build_names_the_build_that_has_cluster_commands", || {
        for command in CLUSTER_COMMANDS {
            keylet(full_build, &[command, "--help"]).success();
            for arguments in ARGUMENTS {
                let output = keylet(box_build, &[&[command], arguments].concat());
                assert_eq!(output.exits(2).mentions(&["box build", "full build"]).stdout, "");
            }
        }
    });
    step("both_builds_list_the_same_commands", || {
        let help = |binary| keylet(binary, &["--help"]).success().stdout;
        assert_eq!(help(box_build), help(full_build));
    });
}
