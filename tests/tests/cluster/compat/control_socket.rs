//! One build's commands work against another's running daemon, as between an upgrade and the restart.

use keylet_tests::Device;

use super::{Build, for_each_release};
use crate::control_planes;
use crate::support::*;

fn commands_reach_the_daemon(commands: &Build, daemon: &Build) {
    let (plane, mut device) = (control_planes::kubeadm(), Device::default());
    daemon.install_on(&mut device);
    let mut running = device.daemon();
    commands.install_on(&mut device);

    device.wait_for_reason("TokenNeeded");
    device.run(&["status"]).exits(1).mentions(&["unenrolled (running)", "bootstrap token"]);
    assert_refused(&device.run(&["rotate", "--recovery-key"]), &[]);

    device.join(plane, &plane.endpoint(), &plane.token(), &["--keep-token"]).success();
    let joined = device.wait_for_certificate();
    device.run(&["rotate"]).success();
    assert_ne!(device.wait_for_certificate(), joined);
    assert_eq!(plane.csrs(&device.name).len(), 2);
    device.run(&["doctor"]).success().mentions(&[&node_user(&device)]);
    device.run(&["status", "--wait"]).success().mentions(&[&node_user(&device)]);
    assert_kubectl_works(plane, &device);

    let status = device.wait_for_state("valid");
    assert_eq!((&status["running"], &status["wayBack"]), (&true.into(), &true.into()));
    daemon.install_on(&mut device);
    let own_status = device.status();
    for member in ["commonName", "serial", "notBefore", "notAfter", "renewAt"] {
        assert!(status["identity"][member].is_string(), "no {member} in {status:#}");
        assert_eq!(status["identity"][member], own_status["identity"][member], "{member}");
    }
    assert!(running.is_running());
}

#[test]
fn present_commands_work_against_a_released_daemon() {
    for_each_release(|release, present| commands_reach_the_daemon(present, release));
}

#[test]
fn released_commands_work_against_the_present_daemon() {
    for_each_release(commands_reach_the_daemon);
}
