//! Debian systems on which to test the packages. They are unpacked, never run on this machine, so
//! making them needs no chroot, mount or emulation.

mod image;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
pub use image::{image, kernel};
use keylet_tests::{pki, tools};

use crate::shell;

const SUITE: &str = "bookworm";

/// What keylet's package relies on, and busybox for the rest.
const PACKAGES: &str =
    "base-files,base-passwd,busybox-static,dash,dpkg,init-system-helpers,mount,systemd,systemd-sysv";

/// The unpacked root for a Debian architecture, from the cache. Do not change it: copy it.
pub fn root(architecture: &str) -> Result<PathBuf> {
    unpacked(architecture, PACKAGES, |root| {
        // What the packages' own installation scripts would have done.
        fs::copy(root.join("usr/share/base-passwd/passwd.master"), root.join("etc/passwd"))?;
        fs::copy(root.join("usr/share/base-passwd/group.master"), root.join("etc/group"))?;
        let systemd = format!(
            "Package: systemd\nStatus: install ok installed\nArchitecture: {architecture}\nVersion: 252\n\
             Maintainer: Debian\nDescription: unpacked without dpkg\n"
        );
        fs::write(root.join("var/lib/dpkg/status"), systemd)?;
        fs::create_dir_all(root.join("var/lib/dpkg/info"))?;
        fs::write(root.join("var/lib/dpkg/info/systemd.list"), "")?;
        for unwanted in ["usr/share/doc", "usr/share/locale", "usr/share/man"] {
            fs::remove_dir_all(root.join(unwanted))?;
        }
        Ok(())
    })
}

/// Unpacked and not installed, since installing it would start a service.
pub fn containerd() -> Result<PathBuf> {
    Ok(unpacked("amd64", "containerd", |_| Ok(()))?.join("usr/bin/containerd"))
}

/// OpenRC and the libraries that it needs, to be laid over a [`root`].
pub fn openrc(architecture: &str) -> Result<PathBuf> {
    unpacked(architecture, "libpam-modules,openrc", |root| Ok(fs::remove_dir_all(root.join("usr/share"))?))
}

/// Checks that programs are installed, each given with its Debian package. As root with apt it installs them.
pub fn require(programs: &[(&str, &str)]) -> Result<()> {
    let missing = programs.iter().filter(|(program, _)| tools::installed(program).is_none());
    let packages: Vec<_> = missing.map(|(_, package)| *package).collect();
    if packages.is_empty() {
        return Ok(());
    }
    let list = packages.join(" ");
    ensure!(
        is_root() && tools::installed("apt-get").is_some(),
        "programs are missing; on Debian or Ubuntu: sudo apt-get install {list}"
    );
    eprintln!("Installing {list}");
    // A broken source that has nothing to do with these packages must not stop us.
    let _ = shell::run(Command::new("apt-get").args(["-qq", "update"]));
    let mut install = Command::new("apt-get");
    install.env("DEBIAN_FRONTEND", "noninteractive").args(["-qq", "install", "--no-install-recommends"]);
    shell::read(install.args(packages)).map(drop)
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// A cached directory with `packages` and their dependencies, which `finish` adjusts once.
fn unpacked(architecture: &str, packages: &str, finish: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let name = format!("debian-{SUITE}-{architecture}-{}", &pki::sha256(packages.as_bytes())[..8]);
    let entry = tools::cached(&name, |entry| {
        require(&[("mmdebstrap", "mmdebstrap")])?;
        fs::create_dir(entry)?;
        let root = entry.join("root");
        let mut bootstrap = Command::new("mmdebstrap");
        bootstrap.args(["--quiet", "--variant=extract", "--mode=chrootless", "--skip=check/chrootless"]);
        bootstrap.args([format!("--architectures={architecture}"), format!("--include={packages}")]);
        shell::run(bootstrap.arg(SUITE).arg(&root).args(mirror())).context(
            "cannot fetch Debian: check the network, and that debian-archive-keyring is installed",
        )?;
        finish(&root)
    })?;
    Ok(entry.join("root"))
}

/// The Debian mirror that this machine's apt uses. Without one, mmdebstrap takes its default.
fn mirror() -> Option<String> {
    let mut targets = Command::new("apt-get");
    targets.args(["indextargets", "--format", "$(REPO_URI)", "Label: Debian", "Component: main"]);
    Some(format!("deb {} {SUITE} main", shell::read(&mut targets).ok()?.lines().next()?))
}
