//! Errors and remedies: each says what is so, and following it as written cures the problem.

use keylet_tests::client::LocalProxy;
use keylet_tests::{Device, wait};

use crate::control_planes;
use crate::controller::{admin, join, managed};
use crate::copied_state::{DEVICE_TREE, FakeHardware};
use crate::support::*;

#[test]
fn kubeadms_own_flags_are_ignored_with_a_note_and_a_control_plane_is_refused() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let join =
        |flags: &str| device.join(plane, &plane.endpoint(), &token, &flags.split(' ').collect::<Vec<_>>());

    assert_refused(&join("--control-plane --certificate-key 00ff"), &["--control-plane"]);
    assert_refused(&join("--dry-run"), &["--dry-run"]);
    assert!(!device.state_dir().exists());

    join("--v=5 -v 5 --cri-socket unix:///run/x.sock --ignore-preflight-errors=all --skip-headers --control-plane=false")
        .success()
        .mentions(&["ignoring --v", "ignoring --cri-socket"]);
}

#[test]
fn no_usage_error_repeats_a_token() {
    let (secret, pin) =
        (&UNKNOWN_TOKEN[7..], format!("--discovery-token-ca-cert-hash sha256:{}", "0".repeat(64)));
    for line in [
        format!("join 127.0.0.1:1--token {UNKNOWN_TOKEN} {pin}"),
        format!("join 127.0.0.1:1 --token{UNKNOWN_TOKEN} {pin}"),
        format!("join 127.0.0.1:1 {UNKNOWN_TOKEN} {pin}"),
        format!("join 127.0.0.1:1 --token-file {UNKNOWN_TOKEN} {pin}"),
        format!("join 127.0.0.1:1 --timeout {UNKNOWN_TOKEN}"),
        format!("join 127.0.0.1:1 --token a --ca-file {UNKNOWN_TOKEN} eyJhbGciOiJSUzI1NiJ9.{secret}.c2ln"),
        format!("join 127.0.0.1:1 --proxy-urlhttp://me:{secret}@proxy:3128"),
        format!("token delete --kubeconfig {UNKNOWN_TOKEN} zzzzzz"),
        UNKNOWN_TOKEN.into(),
    ] {
        let output = Device::default().run(&line.split(' ').collect::<Vec<_>>());
        assert!(!output.succeeded() && !output.to_string().contains(secret), "{line}: {output}");
    }
}

#[test]
fn reset_with_a_broken_configuration_forgets_the_identity_and_says_what_it_has_left() {
    let device = Device::joined(control_planes::kubeadm());
    let key = device.directory.join("out/tls.key");
    device.configure("outputs: [{dir: out}]");
    let daemon = device.daemon();
    wait::until("the output", || key.exists());
    daemon.terminate();
    device.configure("outputs: [{dir: out}");

    assert_refused(&device.run(&["reset", "--force"]), &["outputs", "config.yaml", "again"]);
    assert!(device.certificate().is_none() && key.exists());

    device.configure("outputs: [{dir: out}]");
    device.run(&["reset", "--force"]).success();
    assert!(!key.exists());
}

#[test]
fn a_broken_configuration_hands_out_no_key_on_other_hardware() {
    let (plane, hardware) = (control_planes::kubeadm(), FakeHardware::new(DEVICE_TREE));
    let device = &hardware.device;
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    device.configure("onHardwareChange: refuse\noutputs: [");
    device.run(&["credential"]).success();

    hardware.set_serial("bb22");

    assert_refused(&device.run(&["credential"]), &["onHardwareChange", "config.yaml"]);
    device.run(&["status"]).exits(1);
}

#[test]
fn the_remedy_for_a_retired_box_brings_either_kind_back() {
    let plane = managed();
    for kind in ["node", "device"] {
        let device = Device::default();
        let enrol = || join(plane, &device, &["--for", &device.name, "--identity", kind]).success();
        enrol();
        let daemon = device.daemon();
        admin(plane, &["fleet", "retire", &device.name]).success();
        device.run(&["rotate"]).exits(1).mentions(&[
            "stop keylet",
            "`keylet reset`",
            "`keylet fleet forget`",
            "join",
        ]);

        daemon.terminate();
        device.run(&["reset", "--force"]).success();
        admin(plane, &["fleet", "forget", &device.name]).success();
        wait::until("the policy to let go", || {
            join(plane, &device, &["--for", &device.name, "--identity", kind]).succeeded()
        });

        wait::until("a renewal", || device.run(&["rotate"]).succeeded());
    }
}

#[test]
fn settings_that_can_never_work_fail_config_check_with_a_remedy() {
    let token = "tokens: [{serviceAccount: a/b, audience: c, file: t}]";
    let (serving, node) =
        ("certificates: [{signerName: kubernetes.io/kubelet-serving, dir: s}]", "node: {register: true}");
    let check = |device: &Device, settings: &str| {
        device.configure(settings);
        device.run(&["config", "check"])
    };
    let (unenrolled, a_node, a_device) =
        (Device::default(), Device::joined(control_planes::kubeadm()), Device::default());
    join(managed(), &a_device, &["--for", &a_device.name, "--identity", "device"]).success();

    assert_eq!(check(&unenrolled, node).success().stderr, "");
    check(&unenrolled, token).success().mentions(&["`app`"]);
    check(&unenrolled, &format!("{token}\n{node}")).exits(2);
    check(&unenrolled, &format!("{token}\nmetricsFile: t")).exits(2);
    check(&unenrolled, "certificates: [{app: a, dir: a, dnsNames: [a.test]}]").exits(2);
    assert_refused(&check(&a_node, token), &["`app`"]);
    check(&a_node, &format!("{serving}\n{node}")).success();
    check(&a_device, token).success();
    assert_refused(&check(&a_device, node), &["join as a node"]);
    assert_refused(&check(&a_device, serving), &["as a node", "signerName"]);

    let _daemon = a_device.daemon();
    assert!(a_device.wait_for_reason("RequestDenied")["remedy"].to_string().contains("as a node"));
}

#[test]
fn the_proxy_names_only_the_files_that_it_uses() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let used = device.write("used", plane.kubeconfig().token(&plane.token()).to_string());
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &format!("{}:{used}", device.path("absent"))]);
    proxy.process.wait_for_log(&format!("using {used} for"));
}
