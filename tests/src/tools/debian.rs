//! Programs that conda-forge lacks: from the system, else out of Debian's package, unpacked and not installed.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result};

use super::{cached, installed, run};

pub fn promtool() -> Result<PathBuf> {
    unpacked("promtool", &["promtool", "prometheus"])
}

pub fn prometheus() -> Result<PathBuf> {
    unpacked("prometheus", &["prometheus"])
}

pub fn tinyproxy() -> Result<PathBuf> {
    unpacked("tinyproxy", &["tinyproxy-bin"])
}

/// `/usr/bin/NAME` of the first of `packages` that exists.
fn unpacked(name: &str, packages: &[&str]) -> Result<PathBuf> {
    const UNPACK: &str = r#"cd "$1"; name=$2; shift 2; mkdir -p lists/partial cache
        apt="apt-get -q -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD/cache -o APT::Sandbox::User=$(id -un)"
        $apt update; for package; do $apt download "$package" && break; done
        dpkg-deb --fsys-tarfile ./*.deb | tar -x "./usr/bin/$name"; rm -r lists cache ./*.deb"#;
    if let Some(path) = installed(name) {
        return Ok(path);
    }
    let directory = cached(name, |directory| {
        std::fs::create_dir_all(directory)?;
        run(Command::new("sh").args(["-euc", UNPACK, "sh"]).arg(directory).arg(name).args(packages))
    });
    Ok(directory
        .with_context(|| format!("cannot get {name} with apt: put it on PATH"))?
        .join("usr/bin")
        .join(name))
}
