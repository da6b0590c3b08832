//! The official downloads of Kubernetes and etcd, checked against their published SHA-256 sums.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};

use super::{ETCD_PROGRAMS, KUBERNETES_PROGRAMS, Version, installed, run};
use crate::{pki, scratch};

const ETCD_VERSION: &str = "v3.5.21";

pub const OFFICIAL: Sites = Sites {
    kubernetes: "https://dl.k8s.io/release",
    etcd: "https://github.com/etcd-io/etcd/releases/download",
    show_progress: true,
};

pub struct Sites<'a> {
    kubernetes: &'a str,
    etcd: &'a str,
    show_progress: bool,
}

impl Sites<'_> {
    pub fn download(&self, version: Version, directory: &Path) -> Result<()> {
        let architecture = architecture()?;
        fs::create_dir_all(directory)?;
        for program in KUBERNETES_PROGRAMS {
            let url = format!("{}/v{}/bin/linux/{architecture}/{program}", self.kubernetes, version.0);
            self.download_checked(&url, &format!("{url}.sha256"), &directory.join(program))?;
            scratch::set_mode(&directory.join(program), 0o755);
        }

        let release = format!("{}/{ETCD_VERSION}", self.etcd);
        let name = format!("etcd-{ETCD_VERSION}-linux-{architecture}");
        let archive = directory.join(format!("{name}.tar.gz"));
        self.download_checked(
            &format!("{release}/{name}.tar.gz"),
            &format!("{release}/SHA256SUMS"),
            &archive,
        )?;
        let mut tar = Command::new("tar");
        tar.args(["--no-same-owner", "--strip-components=1", "-xzf"]).arg(&archive);
        run(tar.arg("-C").arg(directory).args(ETCD_PROGRAMS.map(|program| format!("{name}/{program}"))))?;
        Ok(fs::remove_file(archive)?)
    }

    /// The file at `sums_url` holds one bare sum, or lines of a sum and a file name.
    fn download_checked(&self, url: &str, sums_url: &str, target: &Path) -> Result<()> {
        eprintln!("  {url}");
        let name = target.file_name().unwrap_or_default().to_string_lossy();
        let partial = target.with_extension("partial");
        download(sums_url, &partial, false)?;
        let sums = fs::read_to_string(&partial)?;
        let expected = sums.lines().find_map(|line| match line.split_whitespace().collect::<Vec<_>>()[..] {
            [sum] => Some(sum),
            [sum, file] if file.trim_start_matches('*') == name => Some(sum),
            _ => None,
        });
        let expected = expected.with_context(|| format!("{sums_url} has no sum for {name}"))?;
        download(url, &partial, self.show_progress)?;
        let found = pki::sha256(&fs::read(&partial)?);
        ensure!(found == expected, "{url} has SHA-256 {found}, but {expected} is published; try again");
        Ok(fs::rename(partial, target)?)
    }
}

fn architecture() -> Result<&'static str> {
    match std::env::consts::ARCH {
        "x86_64" => Ok("amd64"),
        "aarch64" => Ok("arm64"),
        other => bail!("there is no official control plane for {other}"),
    }
}

fn download(url: &str, target: &Path, progress: bool) -> Result<()> {
    let mut command;
    if let Some(curl) = installed("curl") {
        command = Command::new(curl);
        command.args(["--fail", "--location", "--show-error", "--retry", "3", "--noproxy", &no_proxy()]);
        command.args([if progress { "--progress-bar" } else { "--silent" }, "--output"]);
    } else {
        command = Command::new(installed("wget").context("downloading needs curl or wget; install one")?);
        command.env("no_proxy", no_proxy()).args(progress.then_some("--show-progress")).args(["-nv", "-O"]);
    }
    run(command.arg(target).arg(url)).with_context(|| format!("cannot download {url}"))
}

/// The user's exceptions, and loopback, which no proxy could reach for us.
fn no_proxy() -> String {
    let configured = std::env::var("no_proxy").or_else(|_| std::env::var("NO_PROXY")).unwrap_or_default();
    if configured == "*" { configured } else { format!("127.0.0.1,{configured}") }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;
    use crate::Scratch;
    use crate::http::{Connection, Message};
    use crate::listener::Listener;

    /// Both sites' files by path. Each program's content is its name.
    fn published() -> HashMap<String, Vec<u8>> {
        let architecture = architecture().unwrap();
        let mut files = HashMap::new();
        for program in KUBERNETES_PROGRAMS {
            let path = format!("/v1.34.3/bin/linux/{architecture}/{program}");
            files.insert(format!("{path}.sha256"), pki::sha256(program.as_bytes()).into());
            files.insert(path, program.into());
        }
        let (tree, name) = (Scratch::new("etcd"), format!("etcd-{ETCD_VERSION}-linux-{architecture}"));
        for program in ETCD_PROGRAMS {
            tree.write(format!("{name}/{program}"), program);
        }
        let archive =
            Command::new("tar").args(["-czf", "-", &name]).current_dir(tree.path()).output().unwrap();
        let sums = format!("{}  etcd.zip\n{}  {name}.tar.gz\n", "0".repeat(64), pki::sha256(&archive.stdout));
        files.insert(format!("/{ETCD_VERSION}/SHA256SUMS"), sums.into());
        files.insert(format!("/{ETCD_VERSION}/{name}.tar.gz"), archive.stdout);
        files
    }

    /// Serves `files` behind a redirect, as the real sites do.
    fn download_from(files: HashMap<String, Vec<u8>>) -> (Result<()>, Scratch) {
        let site = Listener::start(move |stream, _| {
            let mut connection = Connection::new(stream);
            while let Ok(request) = connection.receive() {
                let response = match request.path.strip_prefix("/store").map(|path| files.get(path)) {
                    None => Message::response(302, "").with("Location", &format!("/store{}", request.path)),
                    Some(None) => Message::response(404, ""),
                    Some(Some(file)) => Message::response(200, file.clone()),
                };
                connection.send(&response.to_bytes()).unwrap();
            }
        });
        let (url, directory) = (format!("http://{}", site.address()), Scratch::new("download"));
        (
            Sites { kubernetes: &url, etcd: &url, show_progress: false }
                .download(Version::NEWEST, directory.path()),
            directory,
        )
    }

    #[test]
    fn downloads_every_program() {
        let (outcome, directory) = download_from(published());
        outcome.unwrap();
        for program in KUBERNETES_PROGRAMS.into_iter().chain(ETCD_PROGRAMS) {
            assert_eq!(fs::read_to_string(directory.join(program)).unwrap(), program);
        }
        assert!(crate::tools::candidates("kubectl", &[directory.path().into()]).next().is_some());
    }

    #[test]
    fn refuses_a_file_whose_sum_differs() {
        for (ending, program) in [("/kubeadm", "kubeadm"), (".tar.gz", "etcd")] {
            let mut files = published();
            files.iter_mut().find(|(path, _)| path.ends_with(ending)).unwrap().1.push(0);
            let (outcome, directory) = download_from(files);
            assert!(outcome.unwrap_err().to_string().contains("SHA-256"));
            assert!(!directory.join(program).exists());
        }
    }

    #[test]
    fn names_a_missing_download() {
        let mut files = published();
        files.retain(|path, _| !path.ends_with("kubelet.sha256"));
        assert!(download_from(files).0.unwrap_err().to_string().contains("kubelet.sha256"));
    }
}
