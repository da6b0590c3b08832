//! `cargo xtask test`: fetch what the tests need, then run them all.

use std::ffi::OsString;

use anyhow::{Context, Result, ensure};
use keylet_tests::{Kubernetes, Version, tools};

/// The tests against real control planes mostly wait, so many more than the cores can overlap.
const TEST_THREADS: &str = "20";

#[derive(clap::Args)]
pub struct Args {
    /// Passed on to `cargo test`, such as `--test cluster join`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    cargo_test_args: Vec<OsString>,
}

pub fn run(args: Args) -> Result<()> {
    // The tests would fetch these too, but their progress and failures read better up front.
    Kubernetes::get(Version::NEWEST)?;
    Kubernetes::get(Version::OLDEST)?;
    tools::openssl()?;
    tools::promtool()?;
    tools::python_with_kubernetes_client()?;

    let mut test = tools::cargo();
    test.args(["test", "--workspace", "--no-fail-fast"]).args(args.cargo_test_args);
    if std::env::var_os("KEYLET_BIN").is_none() {
        test.env("KEYLET_BIN", tools::build_keylet("dev")?);
    }
    if std::env::var_os("RUST_TEST_THREADS").is_none() {
        test.env("RUST_TEST_THREADS", TEST_THREADS);
    }
    ensure!(test.status().context("cannot run cargo")?.success(), "the tests did not pass; see above");
    Ok(())
}
