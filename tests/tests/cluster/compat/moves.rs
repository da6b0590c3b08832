//! Published addresses, links and lost records, where a release is still in use.

use std::fs;
use std::time::Duration;

use keylet_tests::pki::Authority;
use keylet_tests::{Device, Relay, wait};

use super::{bare_with_long_certificates, for_each_release};
use crate::controller::{Controller, controller_token, prepared};
use crate::fleet::wait_for_member;

#[test]
fn a_released_box_holds_a_move_up_and_a_rollback_keeps_the_learned_addresses() {
    for_each_release(|release, present| {
        let plane = &prepared(bare_with_long_certificates(), &["--recovery"]);
        let (_controller, mut device, new) =
            (Controller::start(plane, &[]), Device::default(), Relay::start(plane.address()));
        device.configure("checkIn: 2s");
        present.install_on(&mut device);
        present.enrol(plane, &device, "device");
        present.admin(plane, &format!("endpoint add {}", new.url())).success();
        let daemon = device.daemon();
        present.admin(plane, "endpoint status --wait").success();
        daemon.terminate();

        release.install_on(&mut device);
        let daemon = device.daemon();
        device.run(&["rotate"]).success();
        wait_for_member(plane, &device, |member| member["version"] == "0.1.0" && member["recovery"] == true);
        present.admin(plane, "endpoint status").exits(1).mentions(&["older than 0.2"]);
        present.admin(plane, &format!("endpoint remove {}", plane.url())).exits(1);
        let (ca, key) = (
            device.write("new.crt", Authority::new("new").pem()),
            device.write("old.key", plane.ca.key_pem()),
        );
        daemon.terminate();
        present.admin(plane, &format!("trust add {ca} --link-key {key}")).success();
        wait::until("it to be silent", || {
            present.admin(plane, "trust status").exits(1).stdout.contains("follows no link")
        });
        release.admin(plane, "trust status").exits(1).mentions(&["distribute"]);
        assert!(fs::read_to_string(device.path("state/state.json")).unwrap().contains(&new.url()));
    });
}

#[test]
fn after_a_restore_a_released_box_is_taken_back_and_a_released_controller_is_not_flooded() {
    for_each_release(|release, present| {
        let plane = &prepared(bare_with_long_certificates(), &["--recovery"]);
        plane.back_up();
        let (controller, [old, new]) = (Controller::start(plane, &[]), [release.device(), present.device()]);
        for device in [&old, &new] {
            device.configure("checkIn: 2s");
            present.enrol(plane, device, "device");
        }
        drop(controller);
        plane.restore().unwrap();

        let kubeconfig =
            old.write("controller", plane.kubeconfig().token(&controller_token(plane)).to_string());
        let (controller, _daemon) = (old.spawn(&["controller", "--kubeconfig", &kubeconfig]), new.daemon());
        new.wait_for_reason("RequestDenied");
        wait::holds("one request", Duration::from_secs(6), || plane.csrs(&new.name).len() == 1);
        new.wait_for_reason("NoRecord");
        drop(controller);

        let (_controller, _daemon) = (Controller::start(plane, &[]), old.daemon());
        wait_for_member(plane, &old, |member| member["state"] == "waiting");
        present.admin(plane, &format!("fleet add {} {}", old.name, new.name)).success();
        for device in [&old, &new] {
            wait_for_member(plane, device, |member| member["recovery"] == true);
        }
    });
}
