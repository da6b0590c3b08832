//! `cargo xtask budgets`: what the release binaries may cost, and the x86_64 package at work.

use anyhow::{Result, ensure};
use keylet_release_tests::Release;

use crate::debian;
use crate::dist::{Source, Target};

pub fn require() -> Result<()> {
    debian::require(&[("mmdebstrap", "mmdebstrap"), ("socat", "socat"), ("ip", "iproute2")])
}

pub fn run(source: Source) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the budgets are those of x86_64: run this on such a machine");
    require()?;
    let dist = source.dist()?;
    keylet_release_tests::budgets(&Release {
        armv7_binary: dist.binary(Target::Armv7),
        aarch64_binary: dist.binary(Target::Aarch64),
        x86_64_binary: dist.binary(Target::X86_64),
        amd64_package: dist.deb("amd64"),
        amd64_root: debian::root("amd64")?,
    })
}
