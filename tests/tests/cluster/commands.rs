//! `status`, `rotate` and `config check`, and how the daemon starts and stops.

use keylet_tests::clock::{self, YEAR};
use keylet_tests::process::Signal;
use keylet_tests::{Device, NetworkFault, Relay};

use crate::control_planes;
use crate::support::*;

#[test]
fn status_of_a_new_box() {
    let device = Device::default();
    let status = device.run(&["status", "-o", "json"]).exits(1).json();
    assert_eq!(status["state"], "unenrolled");
    assert_eq!(status["running"], false);
    assert!(status.get("identity").unwrap().is_null());
    device.run(&["status"]).exits(1).mentions(&["unenrolled", "--print-join-command"]);
    device.run(&["status", "--wait", "--timeout", "1s"]).exits(1);
    assert!(!device.state_dir().exists(), "status changes nothing");
}

#[test]
fn status_is_the_same_with_and_without_the_daemon() {
    let device = Device::joined(control_planes::kubeadm());
    let certificate = device.wait_for_certificate();
    let stopped = device.run(&["status", "-o", "json"]).success().json();
    let _daemon = device.daemon();
    let running = device.status();

    assert_eq!([&stopped["running"], &running["running"]], [false, true]);
    for status in [&stopped, &running] {
        assert_eq!(status["state"], "valid");
        assert_eq!(status["identity"]["commonName"], node_user(&device));
        assert_eq!(serial(status), certificate.serial);
        assert_eq!(time_of(status, "notAfter"), certificate.validity.end);
        assert!(status.get("problem").unwrap().is_null());
        assert_eq!(status["wayBack"], false);
        let offline = status["offlineSeconds"].as_i64().unwrap();
        assert!((offline - (certificate.validity.end - clock::now())).abs() < 600 && offline < YEAR);
    }
    assert_eq!(stopped["identity"], running["identity"]);
    let text = device.run(&["status"]).success().mentions(&["valid", &device.name, "offline"]);
    assert!(!text.stdout.contains('\x1b'), "colour without a terminal");
}

#[test]
fn status_can_wait_for_an_identity() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let mut waiting = device.spawn(&["status", "--wait"]);
    let _daemon = device.daemon();
    assert!(waiting.is_running());
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    waiting.finish().success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn rotate_works_with_and_without_the_daemon() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let rotate = || {
        let old = device.wait_for_certificate();
        device.run(&["rotate"]).success();
        assert_ne!(device.certificate().unwrap().public_key, old.public_key);
        assert_kubectl_works(plane, &device);
    };
    rotate();
    let daemon = device.daemon();
    rotate();
    daemon.wait_for_log("rotated");
}

#[test]
fn a_rotate_that_fails_says_why_and_keeps_the_identity() {
    let plane = control_planes::kubeadm();
    let (link, device) = (Relay::start(plane.address()), Device::default());
    assert_refused(&device.run(&["rotate"]).exits(1), &["join"]);
    device.join(plane, &link.address().to_string(), &plane.token(), &[]).success();
    let certificate = device.certificate();
    link.set(NetworkFault::Reset);

    assert_refused(&device.run(&["rotate", "--timeout", "15s"]).exits(1), &[&link.address().to_string()]);
    let _daemon = device.daemon();
    assert_refused(&device.run(&["rotate", "--timeout", "15s"]).exits(1), &[&link.address().to_string()]);

    assert_eq!(device.certificate(), certificate);
    device.run(&["status"]).success();
}

#[test]
fn a_second_daemon_on_one_directory_is_refused() {
    let device = Device::default();
    let mut first = device.daemon();
    assert_refused(&device.run(&["run"]), &[&device.path("state")]);
    assert!(first.is_running());
    assert_eq!(device.status()["running"], true);
}

#[test]
fn the_daemon_ends_cleanly_on_a_signal_and_starts_again_after_a_kill() {
    let device = Device::default();
    for (signal, code) in [(Signal::TERM, Some(0)), (Signal::KILL, None), (Signal::INT, Some(0))] {
        let mut daemon = device.daemon();
        daemon.signal(signal);
        assert_eq!(daemon.finish().code, code);
        assert_eq!(device.status()["running"], false);
    }
}

#[test]
fn an_unknown_key_fails_the_check_but_not_the_daemon() {
    let plane = control_planes::kubeadm();
    let device = bootstrapped(plane, &plane.url());
    device.configure("renewAfter: 60%\ncheckIn: off");
    device.run(&["config", "check"]).success();

    device.configure("renewAftr: 60%");

    device.run(&["config", "check"]).exits(2).mentions(&["config.yaml", "line 3", "renewAftr", "renewAfter"]);
    let daemon = device.daemon();
    device.wait_for_state("valid");
    daemon.wait_for_log("renewAftr");
}

#[test]
fn a_bad_configuration_stops_the_check_and_the_start() {
    let device = Device::default();
    for (yaml, word) in [
        ("renewAfter: 150%", "renewAfter"),
        ("checkIn: soon", "checkIn"),
        ("expirationSeconds: 60", "600"),
        ("onHardwareChange: panic", "refuse"),
        ("servers: [http://127.0.0.1:1]", "https"),
        ("localProxy: {listen: '192.0.2.1:8001'}", "loopback"),
        ("outputs: [{group: root}]", "dir"),
        ("servers: [unclosed", "config.yaml"),
    ] {
        device.configure(yaml);
        assert_refused(&device.run(&["config", "check"]).exits(2), &[word]);
        assert_refused(&device.run(&["run"]).exits(2), &[word]);
    }
}
