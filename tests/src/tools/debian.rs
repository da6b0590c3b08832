//! Programs that conda-forge lacks: from the system, else out of Debian's package, unpacked and not installed.

use std::path::{Path, PathBuf};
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

/// Starts a script in the directory `$1`, with `$apt` an apt that needs no root.
const OWN_APT: &str = r#"cd "$1"; shift; mkdir -p lists/partial cache/archives/partial
    apt="apt-get -q -o Dir::State::Lists=$PWD/lists -o Dir::Cache=$PWD/cache -o APT::Sandbox::User=$(id -un)"
    $apt update"#;

/// A command for `swtpm`, `swtpm_setup`, `tpm2`, or an `openssl` that finds the provider `tpm2`.
pub fn tpm_program(name: &str) -> Result<Command> {
    const PACKAGES: [&str; 5] = ["swtpm", "swtpm-tools", "tpm2-tools", "tpm2-openssl", "openssl"];
    // These need libraries, so all that the system lacks is unpacked beside them.
    const UNPACK: &str = r#"$apt -o Debug::NoLocking=1 -y install --download-only --reinstall --no-install-recommends "$@"
        for deb in cache/archives/*.deb; do dpkg-deb -x "$deb" .; done; rm -r lists cache
        ln -s "$(dirname usr/lib/*/ossl-modules)" libraries"#;
    let root = cached("tpm", |directory| with_own_apt(UNPACK, directory, &PACKAGES))
        .with_context(|| format!("cannot get {} with apt", PACKAGES.join(", ")))?;
    let (programs, libraries) = (root.join("usr/bin"), root.join("libraries"));
    let mut command = Command::new(programs.join(name));
    command.env("PATH", std::env::join_paths([programs, "/usr/bin".into()])?);
    command.env("LD_LIBRARY_PATH", std::env::join_paths([libraries.join("swtpm"), libraries.clone()])?);
    command.env("OPENSSL_MODULES", libraries.join("ossl-modules"));
    Ok(command)
}

fn with_own_apt(script: &str, directory: &Path, arguments: &[&str]) -> Result<()> {
    std::fs::create_dir_all(directory)?;
    run(Command::new("sh")
        .args(["-euc", &format!("{OWN_APT}\n{script}"), "sh"])
        .arg(directory)
        .args(arguments))
}

/// `/usr/bin/NAME` of the first of `packages` that exists.
fn unpacked(name: &str, packages: &[&str]) -> Result<PathBuf> {
    const UNPACK: &str = r#"name=$1; shift; for package; do $apt download "$package" && break; done
        dpkg-deb --fsys-tarfile ./*.deb | tar -x "./usr/bin/$name"; rm -r lists cache ./*.deb"#;
    if let Some(path) = installed(name) {
        return Ok(path);
    }
    let directory = cached(name, |directory| with_own_apt(UNPACK, directory, &[&[name], packages].concat()));
    Ok(directory
        .with_context(|| format!("cannot get {name} with apt: put it on PATH"))?
        .join("usr/bin")
        .join(name))
}
