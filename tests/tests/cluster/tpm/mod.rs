//! Keys in a TPM, and names that are bound to one. The TPM is swtpm.

mod binding;
mod faults;
mod keys;
mod proofs;
mod relay;

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;

use keylet_tests::tpm::{Ek, Swtpm};
use keylet_tests::{ControlPlane, Device, Process, wait};
use serde_json::Value;

use crate::controller::{Controller, POLICY, admin, join, long_lived, prepared, record, token};
use crate::support::*;

/// A shared plane with recovery, whose certificates outlast any test.
fn plane() -> &'static ControlPlane {
    static PLANE: LazyLock<(ControlPlane, Controller)> = LazyLock::new(|| {
        let plane = prepared(long_lived(), &["--recovery"]);
        let controller = Controller::start(&plane, &POLICY);
        (plane, controller)
    });
    &PLANE.0
}

/// A box that keeps its keys in `tpm`, and has not enrolled.
fn box_with(tpm: &Swtpm) -> Device {
    let device = Device::default();
    device.configure(&tpm.settings());
    device
}

#[track_caller]
fn join_as_device(plane: &ControlPlane, device: &Device) {
    join(plane, device, &["--for", &device.name, "--identity", "device"]).success();
}

#[track_caller]
fn bind(plane: &ControlPlane, name: &str, ek: &str) {
    admin(plane, &["fleet", "add", name, "--identity", "device", "--tpm-ek", ek]).success();
}

/// The bootstrap kubeconfig of a fleet's image, with a `--listed-only` token.
fn image(plane: &ControlPlane) -> String {
    let flags = ["--for", "box-*", "--identity", "device", "--listed-only", "--print-bootstrap-kubeconfig"];
    admin(plane, &[&["token", "create"], &flags[..]].concat()).success().stdout
}

/// A card that has been flashed with `image`, in a board that has `name` and `settings`.
fn flashed(image: &str, name: &str, settings: &str) -> Device {
    let device = Device::named(name);
    device.configure(settings);
    device.write("bootstrap.kubeconfig", image);
    device
}

fn is_healthy(status: &Value) -> bool {
    status["state"] == "valid" && status["problem"].is_null() && status["warnings"] == serde_json::json!([])
}

/// Waits until the box has a certificate for a key in its TPM, and the cluster holds a recovery key that is there too.
#[track_caller]
fn wait_until_settled(device: &Device) {
    device.wait_for_status("both keys to be in the TPM", |status| {
        let recovery = recovery_file(device);
        is_healthy(status)
            && status["keyInTpm"] == true
            && status["recovery"] == true
            && (recovery["version"] == 2 && recovery["nextTpmKey"].is_null())
    });
}

fn recovery_file(device: &Device) -> Value {
    serde_json::from_slice(&fs::read(device.path("state/recovery.json")).unwrap_or_default())
        .unwrap_or_default()
}

/// The files of the box's own identity that hold a private key itself.
fn files_with_plain_keys(device: &Device) -> Vec<PathBuf> {
    let files = ["state", "state/pki"].into_iter().flat_map(|dir| fs::read_dir(device.path(dir)).unwrap());
    let is_plain =
        |file: &PathBuf| fs::read_to_string(file).is_ok_and(|text| text.contains("BEGIN PRIVATE KEY"));
    files.map(|entry| entry.unwrap().path()).filter(is_plain).collect()
}

fn stop(daemon: Process) {
    daemon.terminate().success();
}
