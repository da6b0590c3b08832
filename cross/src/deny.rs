//! `cargo xtask deny`: checks the shipped binary's dependencies against deny.toml.

use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use keylet_tests::tools;

use crate::shell;

const CARGO_DENY: &str = "0.19.0";

pub fn fetch() -> Result<PathBuf> {
    let (name, package) = (format!("cargo-deny-{CARGO_DENY}"), format!("cargo-deny={CARGO_DENY}"));
    Ok(tools::conda_environment(&name, &[&package])?.join("bin/cargo-deny"))
}

pub fn run() -> Result<()> {
    let mut deny = Command::new(fetch()?);
    deny.current_dir(tools::workspace()).args(["--locked", "--manifest-path=agent/Cargo.toml"]);
    shell::run(deny.args(["check", "--config=deny.toml", "licenses", "bans", "sources"]))
}
