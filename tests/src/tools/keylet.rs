//! The binary under test.

use std::env;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Scratch;

/// `$KEYLET_BIN`, else a debug build of this checkout. It is a copy, so that every user can run it
/// and a build that finishes meanwhile does not change it.
pub fn keylet() -> Result<&'static Path> {
    static COPY: LazyLock<Result<(PathBuf, Scratch)>> = LazyLock::new(|| {
        let original =
            env::var_os("KEYLET_BIN").map_or_else(|| build_keylet("dev"), |path| Ok(path.into()))?;
        let directory = Scratch::new("bin");
        let copy = directory.join("keylet");
        // Written from here, the file could be open in another thread's fork when it is first run.
        super::run(Command::new("install").args(["-m", "755"]).arg(original).arg(&copy))?;
        Ok((copy, directory))
    });
    COPY.as_ref().map(|(path, _)| path.as_path()).map_err(|error| anyhow::anyhow!("{error:#}"))
}

/// Builds the binary with a cargo profile, `dev` or `release`, and returns its path.
pub fn build_keylet(profile: &str) -> Result<PathBuf> {
    executable_of(cargo().args(["build", "--package=keylet", "--profile", profile]))
}

/// Runs a `cargo build` of keylet, and returns the path of the binary.
pub(super) fn executable_of(build: &mut Command) -> Result<PathBuf> {
    build.arg("--message-format=json-render-diagnostics");
    let output = build.stderr(Stdio::inherit()).output().context("cannot run cargo")?;
    ensure!(output.status.success(), "keylet does not build; see cargo's messages above");
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>();
    let executable = messages.flatten().find_map(|message| Some(message["executable"].as_str()?.into()));
    executable.context("cargo built no executable")
}

/// Cargo, at the top of the checkout.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or("cargo".into()));
    // An outer cargo describes its own package in these. Build scripts that watch them would rerun.
    for (name, _) in env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            cargo.env_remove(name);
        }
    }
    cargo.current_dir(workspace());
    cargo
}

/// The top of the checkout.
pub fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("the rig lies inside the workspace")
}
