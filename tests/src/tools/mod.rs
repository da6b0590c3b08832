//! Finds the programs that the rig runs, and fetches into a cache those that are missing.

mod cache;
mod conda;
mod debian;
mod keylet;
mod release;
mod released;

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use anyhow::{Context, Result, bail};
pub use cache::{cache_dir, cached};
pub use conda::conda_environment;
pub use debian::{prometheus, promtool, tinyproxy, tpm_program};
pub use keylet::{build_keylet, cargo, keylet, workspace};
pub use released::{RELEASES, Release};

/// A Kubernetes release.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Version(pub &'static str);

impl Version {
    pub const NEWEST: Version = Version("1.34.3");
    pub const OLDEST: Version = Version("1.22.4");
}

const ETCD_PROGRAMS: [&str; 2] = ["etcd", "etcdctl"];

/// The binaries of one release, with an etcd.
#[derive(Clone, Debug)]
pub struct Kubernetes {
    pub version: Version,
    programs: Vec<(&'static str, PathBuf)>,
}

const KUBERNETES_PROGRAMS: [&str; 6] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubeadm", "kubectl", "kubelet"];

impl Kubernetes {
    /// Takes the release from `K8S_BIN` (a list like `PATH`) or `PATH` if it is there; else through
    /// micromamba, mamba or conda; else from the projects' own downloads.
    pub fn get(version: Version) -> Result<Kubernetes> {
        static KNOWN: Mutex<Vec<Kubernetes>> = Mutex::new(Vec::new());
        let mut known = KNOWN.lock().unwrap();
        if let Some(found) = known.iter().find(|found| found.version == version) {
            return Ok(found.clone());
        }
        let found = match Kubernetes::find(version, &[directories("K8S_BIN"), directories("PATH")].concat()) {
            Some(found) => found,
            None => Kubernetes::fetch(version)?,
        };
        known.push(found.clone());
        Ok(found)
    }

    /// `etcd`, `etcdctl`, `kube-apiserver`, `kube-controller-manager`, `kube-scheduler`, `kubeadm`, `kubectl` or `kubelet`.
    pub fn path(&self, program: &str) -> &Path {
        &self.programs.iter().find(|(name, _)| *name == program).expect("a program that the rig fetches").1
    }

    fn find(version: Version, directories: &[PathBuf]) -> Option<Kubernetes> {
        let mut programs = Vec::new();
        for name in KUBERNETES_PROGRAMS {
            programs
                .push((name, candidates(name, directories).find(|path| is_release(name, path, version))?));
        }
        for name in ETCD_PROGRAMS {
            programs.push((name, candidates(name, directories).next()?));
        }
        Some(Kubernetes { version, programs })
    }

    fn fetch(version: Version) -> Result<Kubernetes> {
        let name = format!("kubernetes-{}", version.0);
        let directory = cached(&name, |directory| {
            let packages =
                ["server", "node", "client"].map(|part| format!("kubernetes-{part}={}", version.0));
            let [server, node, client] = &packages;
            conda::install(directory, &[server, node, client, "etcd"]).or_else(|error| {
                eprintln!("  {error:#}\n  Taking the official releases instead.");
                release::OFFICIAL.download(version, &directory.join("bin"))
            })
        })
        .with_context(|| {
            format!(
                "cannot get Kubernetes {}; check the network, or set K8S_BIN to a directory with etcd, etcdctl, {}",
                version.0,
                KUBERNETES_PROGRAMS.join(", ")
            )
        })?;
        Kubernetes::find(version, &[directory.join("bin")]).with_context(|| {
            format!(
                "the binaries in {} do not run; delete that directory to fetch them anew",
                directory.display()
            )
        })
    }
}

/// `ssh`, `sshd` or `ssh-keygen`.
pub fn openssh(name: &str) -> Result<PathBuf> {
    program(name, "openssh")
}

pub fn openssl() -> Result<PathBuf> {
    program("openssl", "openssl")
}

/// `mosquitto`, `mosquitto_pub` or `mosquitto_sub`.
pub fn mosquitto(name: &str) -> Result<PathBuf> {
    program(name, "mosquitto")
}

pub fn socat() -> Result<PathBuf> {
    program("socat", "socat")
}

pub fn strace() -> Result<PathBuf> {
    program("strace", "strace")
}

/// `name` from the system, else from the conda-forge package `package`.
pub fn program(name: &str, package: &str) -> Result<PathBuf> {
    if let Some(path) = installed(name) {
        return Ok(path);
    }
    let missing = || format!("{name} is missing: install {package} with the system's package manager");
    let prefix = conda_environment(package, &[package]).with_context(missing)?;
    candidates(name, &[prefix.join("bin"), prefix.join("sbin")]).next().with_context(missing)
}

/// `name` on `PATH` or in the `sbin` directories, which an ordinary user's `PATH` may lack.
pub fn installed(name: &str) -> Option<PathBuf> {
    candidates(name, &[directories("PATH"), vec!["/usr/sbin".into(), "/sbin".into()]].concat()).next()
}

/// A Python that has the official Kubernetes client.
pub fn python_with_kubernetes_client() -> Result<PathBuf> {
    python_with("kubernetes", "34.1.0")
}

/// A Python that has PyJWT.
pub fn python_with_jwt() -> Result<PathBuf> {
    python_with("pyjwt[crypto]", "2.10.1")
}

/// A Python that has oelint-adv, the linter for Yocto recipes.
pub fn python_with_oelint() -> Result<PathBuf> {
    python_with("oelint-adv", "9.11.2")
}

fn python_with(package: &str, version: &str) -> Result<PathBuf> {
    let directory = cached(&format!("python-{}-{version}", package.replace(['[', ']'], "")), |directory| {
        let python = directory.join("bin/python3");
        run(Command::new("python3").args(["-m", "venv"]).arg(directory)).or_else(|_| {
            let _ = std::fs::remove_dir_all(directory);
            conda::install(directory, &["python", "pip"])
        })?;
        run(Command::new(python).args(["-m", "pip", "install", "--quiet", &format!("{package}=={version}")]))
    });
    let remedy = format!("cannot get {package} for Python; install python3 with its venv module");
    Ok(directory.context(remedy)?.join("bin/python3"))
}

/// Runs a set-up step in the foreground, with its progress on standard error.
fn run(command: &mut Command) -> Result<()> {
    let name = command.get_program().to_string_lossy().into_owned();
    let status = command.stdout(std::io::stderr()).status().with_context(|| format!("cannot run {name}"))?;
    if !status.success() {
        bail!("{name} failed ({status})");
    }
    Ok(())
}

fn directories(variable: &str) -> Vec<PathBuf> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter_map(|directory| std::path::absolute(directory).ok()).collect()
}

fn candidates(name: &str, directories: &[PathBuf]) -> impl Iterator<Item = PathBuf> {
    directories.iter().map(move |directory| directory.join(name)).filter(|path| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    })
}

fn is_release(name: &str, path: &Path, version: Version) -> bool {
    let arguments: &[&str] = match name {
        "kubectl" => &["version", "--client"],
        "kubeadm" => &["version", "--output=short"],
        _ => &["--version"],
    };
    Command::new(path).args(arguments).output().is_ok_and(|output| {
        let text = String::from_utf8_lossy(&output.stdout);
        text.split(|c: char| !c.is_ascii_digit() && c != '.').any(|word| word == version.0)
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Scratch;

    #[test]
    fn installed_binaries_are_taken_only_when_their_version_fits() {
        let links = |version| {
            let (real, directory) = (Kubernetes::get(version).unwrap(), Scratch::new("bin"));
            for (name, path) in &real.programs {
                std::os::unix::fs::symlink(path, directory.join(name)).unwrap();
            }
            directory
        };
        let (old, new) = (links(Version::OLDEST), links(Version::NEWEST));
        let both = [old.path().to_owned(), new.path().to_owned()];

        assert!(Kubernetes::find(Version::NEWEST, &both[..1]).is_none());
        assert_eq!(Kubernetes::find(Version::NEWEST, &both).unwrap().path("kubectl"), new.join("kubectl"));
        assert_eq!(Kubernetes::find(Version::OLDEST, &both).unwrap().path("kubeadm"), old.join("kubeadm"));
    }
}
