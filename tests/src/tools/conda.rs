//! Packages from conda-forge, through whichever client is installed.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

/// The prefix of the cached environment `name`, which holds `packages`.
pub fn conda_environment(name: &str, packages: &[&str]) -> Result<PathBuf> {
    super::cached(name, |prefix| install(prefix, packages))
}

pub(super) fn install(prefix: &Path, packages: &[&str]) -> Result<()> {
    let client = ["micromamba", "mamba", "conda"].into_iter().find_map(super::installed);
    let client = client.context("none of micromamba, mamba and conda is installed")?;
    eprintln!("  {} is installing {}", client.display(), packages.join(" "));
    let mut create = Command::new(client);
    create.args(["create", "--yes", "--override-channels", "--channel", "conda-forge", "--prefix"]);
    // Progress bars help on a terminal and swamp a log.
    let quiet = !std::io::IsTerminal::is_terminal(&std::io::stderr());
    super::run(create.arg(prefix).args(packages).args(quiet.then_some("--quiet")))
}
