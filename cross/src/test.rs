//! `cargo xtask test`: fetch what the tests need, then run them all.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use keylet_tests::{Kubernetes, Version, tools};

use crate::shell;

/// The tests against real control planes mostly wait, so many more than the cores can overlap.
const TEST_THREADS: &str = "20";
/// How much of a panic is repeated: the place, and the start of the message.
const PANIC_LINES: usize = 6;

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
    tools::mosquitto("mosquitto_sub")?;
    tools::tinyproxy()?;
    tools::tpm_program("swtpm")?;
    tools::openssh("sshd")?;
    tools::python_with_kubernetes_client()?;
    tools::python_with_jwt()?;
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
    let mut cargo = test.stdout(Stdio::piped()).spawn().context("cannot run cargo")?;
    // The logs of a failed test run to hundreds of lines, so its panic is repeated at the end.
    let (mut panics, mut lines_to_keep) = (String::new(), 0);
    for line in BufReader::new(cargo.stdout.take().context("cargo has no output")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        println!("{line}");
        lines_to_keep = if line.contains(" panicked at ") { PANIC_LINES } else { lines_to_keep };
        if lines_to_keep > 0 {
            lines_to_keep -= 1;
            panics.extend(["\n", &line]);
        }
    }
    ensure!(cargo.wait()?.success(), "the tests did not pass; see above{panics}");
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
