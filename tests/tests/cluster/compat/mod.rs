//! Compatibility with earlier releases: each test runs every one of [`RELEASES`] beside the present build.
//!
//! The present build may add to what a release offers, prints and stores, but may not remove or change it.

mod command_line;
mod compare;
mod control_socket;
mod governance;
mod help;
mod mixed_fleet;
mod moves;
mod reports;
mod retirement;
mod state;
mod tpm;
mod volumes;

use std::path::PathBuf;
use std::process::Command;

use keylet_tests::process::{self, Output};
use keylet_tests::tools::{self, RELEASES, Release};
use keylet_tests::{ControlPlane, Device, Options};

use crate::controller::bare_options;

/// One keylet binary: a release, or the build under test.
struct Build {
    name: String,
    binary: PathBuf,
}

impl Build {
    fn present() -> Build {
        let binary = tools::keylet().unwrap_or_else(|error| panic!("{error:#}"));
        Build { name: "the present build".into(), binary: binary.into() }
    }

    fn of(release: &Release) -> Build {
        let binary = release.binary().unwrap_or_else(|error| panic!("{error:#}"));
        Build { name: format!("keylet {}", release.version), binary }
    }

    /// A new box that runs this build.
    fn device(&self) -> Device {
        Device { binary: Some(self.binary.clone()), ..Device::default() }
    }

    /// Replaces the box's keylet with this build, as a package upgrade does: the path stays the same,
    /// which matters because outputs name it, and a running daemon keeps its old code.
    fn install_on(&self, device: &mut Device) {
        let path = device.directory.join("keylet");
        process::run(Command::new("install").args(["-m", "755"]).arg(&self.binary).arg(&path)).success();
        device.binary = Some(path);
    }

    /// Runs a command, which is split at spaces, as the administrator of `plane`.
    #[track_caller]
    fn admin(&self, plane: &ControlPlane, line: &str) -> Output {
        let kubeconfig = plane.admin_kubeconfig();
        self.device().run(&[&words(line)[..], &["--kubeconfig", kubeconfig.to_str().unwrap()]].concat())
    }

    /// Makes a `--for` token with this build, and has `device` join with it using its own build.
    #[track_caller]
    fn enrol(&self, plane: &ControlPlane, device: &Device, identity: &str) {
        let create = format!("token create --for {} --identity {identity} --print-join-command", device.name);
        let line = self.admin(plane, &create).success().stdout;
        device.run(&[&words(&line)[1..], &["--keep-token"]].concat()).success();
    }
}

/// Calls `test` with each release and the present build, in that order.
fn for_each_release(test: impl Fn(&Build, &Build)) {
    for release in RELEASES {
        let release = Build::of(release);
        eprintln!("Comparing with {}", release.name);
        test(&release, &Build::present());
    }
}

/// Options for a plane that only `cluster init` prepares. Its certificates last a year, so that no box
/// renews unless a test asks it to.
fn bare_with_long_certificates() -> Options {
    Options { signing_duration: Options::default().signing_duration, ..bare_options() }
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}
