//! `cargo xtask test`: fetch what the tests need, then run them all.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use keylet_tests::{Kubernetes, Version, tools};

use crate::shell;

/// The tests against real control planes mostly wait, so many more than the cores can overlap.
const TEST_THREADS: &str = "20";

/// The arguments of `cargo xtask test`.
#[derive(clap::Args)]
pub struct Args {
    /// Passed on to `cargo test`, such as `--test cluster join`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_test_args: Vec<OsString>,
}

/// Downloads the tools that the tests use. The tests would fetch them too,
/// but their progress and failures read better up front.
pub fn fetch() -> Result<()> {
    Kubernetes::get(Version::NEWEST)?;
    Kubernetes::get(Version::OLDEST)?;
    tools::openssl()?;
    tools::socat()?;
    tools::strace()?;
    tools::promtool()?;
    tools::prometheus()?;
    tools::mosquitto("mosquitto")?;
    tools::mosquitto("mosquitto_pub")?;
    tools::tinyproxy()?;
    tools::openssh("sshd")?;
    tools::python_with_kubernetes_client()?;
    for release in tools::RELEASES {
        release.binary()?;
    }
    Ok(())
}

pub fn run(args: Args) -> Result<()> {
    fetch()?;
    let mut test = tools::cargo();
    test.args(["test", "--workspace", "--no-fail-fast"]).args(args.cargo_test_args);
    if std::env::var_os("KEYLET_BIN").is_none() {
        test.env("KEYLET_BIN", program("keylet")?);
    }
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        test.env("RUST_TEST_THREADS", TEST_THREADS);
    }
    ensure!(test.status().context("cannot run cargo")?.success(), "the tests did not pass; see above");
    Ok(())
}

/// Builds `keylet` or `manual` with the tests' profile and features, so that they share one build.
pub fn program(name: &str) -> Result<PathBuf> {
    let mut build = tools::cargo();
    build.args(["build", "--workspace", "--profile=test", "--bin=keylet", "--example=manual"]);
    let messages = shell::read_json(build.arg("--message-format=json-render-diagnostics"))?;
    let named = messages.iter().filter(|message| message["target"]["name"] == name);
    named
        .filter_map(|message| message["executable"].as_str())
        .map(PathBuf::from)
        .next()
        .with_context(|| format!("cargo built no {name}"))
}
