//! Tests of a finished release: its packages on Debian in QEMU, and what its binaries cost. They
//! need `cargo xtask dist` first, so `cargo xtask qemu`, `budgets` and `bench` run them, not
//! `cargo test`. Internal: no stable API.

mod bench;
mod budgets;
mod network;
#[cfg(test)]
mod promises;
mod qemu;
mod runner;
mod usage;
mod variant;

use std::path::Path;
use std::process::Command;

pub use bench::{Bench, Peers};
pub use budgets::{Binaries, Release, budgets};
use keylet_tests::{ControlPlane, Device, Process, Scratch, process};
pub use qemu::{Architecture, Image, QemuConfig, Software, guest_memory, qemu};
pub use variant::Variant;

/// Asserts that the cluster accepts `pem`, a certificate and its key, as the node `name`. It asks
/// with kubectl, so that the result does not depend on keylet's own client.
#[track_caller]
fn assert_accepted(plane: &ControlPlane, pem: &str, name: &str) {
    let files = Scratch::new("kubectl");
    let pem = files.write("identity.pem", pem);
    let pem = pem.to_str().expect("a UTF-8 temporary directory");
    let kubeconfig = plane.kubeconfig().user("client-certificate", pem).user("client-key", pem);
    let mut whoami = plane.kubectl(files.write("kubeconfig", kubeconfig.to_string()));
    let answer = process::run(whoami.args(["auth", "whoami", "--output=json"])).success().json();
    assert_eq!(answer["status"]["userInfo"]["username"], format!("system:node:{name}"));
}

#[track_caller]
fn read(path: impl AsRef<Path>) -> String {
    let path = path.as_ref();
    std::fs::read_to_string(path).unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()))
}

/// The number after `name:` in a file such as `/proc/PID/status`.
#[track_caller]
fn field(text: &str, name: &str) -> u64 {
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':'));
    let number = value.and_then(|value| value.split_whitespace().next()?.parse().ok());
    number.unwrap_or_else(|| panic!("no number for {name} in:\n{text}"))
}

/// `keylet join`'s arguments, with a new token.
fn join_arguments(plane: &ControlPlane, endpoint: &str) -> String {
    format!("join {endpoint} --token {} --discovery-token-ca-cert-hash {}", plane.token(), plane.pin())
}

/// As [`Device::command`], but with a release's `binary`.
fn keylet(device: &Device, binary: &Path, arguments: &str) -> Command {
    let mut command = device.program(binary);
    command.args(arguments.split(' '));
    command.args(["--state-dir", &device.path("state"), "--config", &device.path("config.yaml")]);
    command
}

/// Starts the daemon and has it enrol itself, which touches more of its memory than a restart does.
fn enrolled_daemon(device: &Device, binary: &Path, plane: &ControlPlane) -> Process {
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    let daemon = Process::start(&mut keylet(device, binary, "run"));
    daemon.wait_for_log("enrolled");
    daemon
}

/// Runs `keylet rotate`, which goes through the daemon if one runs.
fn rotate(device: &Device, binary: &Path) {
    let old = device.certificate();
    process::run(&mut keylet(device, binary, "rotate")).success();
    assert_ne!(device.certificate(), old);
}
