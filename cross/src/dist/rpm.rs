//! RPM packages, made by a pinned rpmbuild so that any Linux machine makes the same bytes.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use keylet_tests::{Scratch, tools};

use super::VERSION;
use super::file_tree::{FileTree, read, read_text};
use crate::shell;

const RPM: &str = "4.20.1";

/// rpmbuild records what this library says of each file, so it is pinned too.
const LIBMAGIC: &str = "5.46";

/// The directory that holds the pinned `rpm` and `rpmbuild`.
pub fn programs() -> Result<PathBuf> {
    let packages = [format!("rpm-tools={RPM}"), format!("libmagic={LIBMAGIC}")];
    let name = format!("rpm-{RPM}-libmagic-{LIBMAGIC}");
    let prefix = tools::conda_environment(&name, &packages.each_ref().map(String::as_str));
    Ok(prefix.context("cannot get rpmbuild: install micromamba, and check the network")?.join("bin"))
}

/// The name that rpmbuild gives the package.
pub fn file_name(architecture: &str) -> String {
    format!("keylet-{VERSION}-1.{architecture}.rpm")
}

/// `sources` holds the spec file's template, and the files that only an RPM has.
pub fn package(files: &FileTree, sources: &Path, architecture: &str, epoch: u64) -> Result<Vec<u8>> {
    let mut files = files.clone();
    files.add_directory("", &sources.join("root"))?;
    let top = Scratch::new("rpmbuild");
    top.write("SOURCES/files.tar", files.tar(".", epoch)?);
    let spec = read_text(&sources.join("keylet.spec"))?.replace("@VERSION@", VERSION);

    let programs = programs()?;
    let mut build = Command::new(programs.join("rpmbuild"));
    // With a home of its own, it does not read the user's macros.
    build.env_clear().env("HOME", top.path()).env("SOURCE_DATE_EPOCH", epoch.to_string());
    build.env("PATH", std::env::join_paths([programs, "/usr/bin".into(), "/bin".into()])?);
    for directory in ["_topdir", "_tmppath", "_dbpath"] {
        build.arg(format!("--define={directory} {}", top.path().display()));
    }
    build.args(["-bb", "--quiet", &format!("--target={architecture}-linux")]);
    shell::read(build.arg(top.write("keylet.spec", spec)))?;
    read(&top.join("RPMS").join(architecture).join(file_name(architecture)))
}
