//! Each mistake gets one message with cause and remedy, and leaves an existing identity alone.

use keylet_tests::listener::Port;
use keylet_tests::pki::Authority;
use keylet_tests::{ControlPlane, Device, Options, Sandbox};

use crate::control_planes;
use crate::support::*;

on_both_releases!(
    malformed_token,
    wrong_pin,
    wrong_signature,
    unknown_token,
    missing_rbac,
    unreachable_server,
    unwritable_directory
);

const PIN: &str = "--discovery-token-ca-cert-hash";

/// Runs `keylet join ARGS` on a new box and on one whose certificate has run out, so that both must try.
#[track_caller]
fn assert_join_refused(plane: &ControlPlane, args: &[&str], words: &[&str]) {
    let (new, used) = (Device::default(), Device::default());
    let now = keylet_tests::clock::now();
    plant_identity(&used, plane.kubeconfig(), plane.client_ca(), now - 7200..now - 3600);
    let before = snapshot(&used.state_dir());
    let join = [&["join", "--timeout", "25s"], args].concat();

    for attempt in [new.spawn(&join), used.spawn(&join)] {
        assert_refused(&attempt.finish(), words);
    }

    assert_eq!(new.run(&["status"]).code, Some(1));
    let after = snapshot(&used.state_dir());
    assert_eq!(after[&used.current_pem()], before[&used.current_pem()]);
    assert_eq!(used.status()["server"], plane.url());
}

fn malformed_token(plane: &ControlPlane) {
    for token in
        ["", "abcdef", "ABCDEF.0123456789abcdef", "abcdef.0123456789abcde", "K10abc::abcdef.0123456789abcdef"]
    {
        assert_join_refused(plane, &[&plane.endpoint(), "--token", token, PIN, &plane.pin()], &["token"]);
    }
}

fn wrong_pin(plane: &ControlPlane) {
    let (endpoint, token, other) =
        (plane.endpoint(), plane.token(), Authority::new("other").certificate.pin());
    assert_join_refused(plane, &[&endpoint, "--token", &token, PIN, &other], &["pin", &plane.pin()]);
    let malformed = Device::default().run(&["join", &endpoint, "--token", &token, PIN, "sha256:1234"]);
    malformed.exits(2).mentions(&["64 hex digits"]);
}

fn wrong_signature(plane: &ControlPlane) {
    let token = format!("{}.0000000000000000", &plane.token()[..6]);
    assert_join_refused(plane, &[&plane.endpoint(), "--token", &token, PIN, &plane.pin()], &["signature"]);
}

fn unknown_token(plane: &ControlPlane) {
    let (endpoint, ca_file) = (plane.endpoint(), plane.ca_file().display().to_string());
    assert_join_refused(
        plane,
        &[&endpoint, "--token", UNKNOWN_TOKEN, PIN, &plane.pin()],
        &["token", "zzzzzz"],
    );
    assert_join_refused(plane, &[&endpoint, "--token", UNKNOWN_TOKEN, "--ca-file", &ca_file], &["token"]);
}

fn missing_rbac(plane: &ControlPlane) {
    let token = plane.token_in("system:bootstrappers:unbound");
    let words = ["certificatesigningrequests", "system:node-bootstrapper"];
    assert_join_refused(plane, &[&plane.endpoint(), "--token", &token, PIN, &plane.pin()], &words);
}

fn unreachable_server(plane: &ControlPlane) {
    let closed = Port::reserve();
    let endpoint = closed.address().to_string();
    assert_join_refused(
        plane,
        &[&endpoint, "--token", &plane.token(), PIN, &plane.pin()],
        &[&endpoint, "refused"],
    );
}

fn unwritable_directory(plane: &ControlPlane) {
    let sandbox = Sandbox::on_this_network();
    let device = sandbox.device();
    sandbox.sh(r#"mkdir "$1"; mount -t tmpfs -o ro state "$1""#, &[&device.path("state")]);

    let output = device.join(plane, &plane.endpoint(), &plane.token(), &["--timeout", "15s"]);

    assert_refused(&output, &[&device.path("state"), "read-only"]);
    assert!(plane.csrs(&device.name).is_empty(), "a request was sent for a key that is not on disk");
}

#[test]
fn a_bad_join_leaves_a_working_identity_untouched() {
    let (plane, other) = (control_planes::kubeadm(), control_planes::like_k3s());
    let device = Device::joined(plane);
    let identity = || {
        [device.kubeconfig(), device.current_pem(), device.state_dir().join("ca.crt")]
            .map(|path| std::fs::read(path).unwrap())
    };
    let before = identity();
    let (endpoint, ca_file) = (other.endpoint(), other.ca_file().display().to_string());
    let join = ["join", &endpoint, "--token", UNKNOWN_TOKEN, "--ca-file", &ca_file, "--timeout", "15s"];

    assert_refused(&device.run(&join), &[]);
    let _daemon = device.daemon();
    assert_refused(&device.run(&join), &[]);

    assert!(identity() == before);
    device.run(&["rotate"]).success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_join_without_kubeadms_rbac_is_explained() {
    let plane = control_planes::private(Options { rbac: false, auto_approve: false, ..Options::default() });
    let args = [&plane.endpoint(), "--token", &plane.token(), PIN, &plane.pin()];
    assert_join_refused(&plane, &args, &["cluster-info", "--ca-file"]);
}
