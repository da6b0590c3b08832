//! `cargo xtask deny`: holds the shipped binary's dependencies against deny.toml.

use std::process::Command;

use anyhow::Result;
use keylet_tests::tools;

use crate::shell;

const CARGO_DENY: &str = "0.19.0";

pub fn run() -> Result<()> {
    let prefix = tools::conda_environment(
        &format!("cargo-deny-{CARGO_DENY}"),
        &[&format!("cargo-deny={CARGO_DENY}")],
    )?;
    let mut deny = Command::new(prefix.join("bin/cargo-deny"));
    deny.current_dir(tools::workspace()).args(["--locked", "--manifest-path=agent/Cargo.toml"]);
    shell::run(deny.args(["check", "--config=deny.toml", "licenses", "bans", "sources"]))
}
