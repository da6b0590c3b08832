//! The inventory and the limit on lifetimes, where a release is still in use.

use keylet_tests::{Device, wait};

use super::{bare_with_long_certificates, for_each_release};
use crate::controller::{Controller, controller_token, prepared, record, token};
use crate::fleet::wait_for_member;

#[test]
fn a_released_controller_approves_nothing_on_a_listed_only_token() {
    for_each_release(|release, present| {
        let (plane, host) = (&prepared(bare_with_long_certificates(), &[]), release.device());
        let kubeconfig =
            host.write("kubeconfig", plane.kubeconfig().token(&controller_token(plane)).to_string());
        let controller = host.spawn(&["controller", "--kubeconfig", &kubeconfig]);
        present.admin(plane, "fleet add gw-1 --identity node").success();
        let image_token = token(plane, &["--for", "gw-*", "--listed-only"]);

        for device in ["gw-1", "gw-2"].map(Device::named) {
            device.join(plane, &plane.endpoint(), &image_token, &[]).exits(1);
            assert!(device.certificate().is_none());
        }
        assert!(!controller.log().contains("approver: approved"), "{}", controller.log());
        release.admin(plane, "fleet list").success();
    });
}

#[test]
fn a_released_box_enrols_from_the_inventory_and_holds_a_limit_back_until_it_is_upgraded() {
    for_each_release(|release, present| {
        let plane = &prepared(bare_with_long_certificates(), &["--recovery"]);
        let (_controller, mut device) = (Controller::start(plane, &[]), Device::default());
        release.install_on(&mut device);
        let image_token = token(plane, &["--for", &device.name, "--listed-only"]);
        let joining = device.start_join(plane, &plane.endpoint(), &image_token, &[]);
        wait_for_member(plane, &device, |member| member["state"] == "waiting");
        present.admin(plane, &format!("fleet add {} --label site=oslo", device.name)).success();
        joining.finish().success();
        let daemon = device.daemon();
        wait_for_member(plane, &device, |member| member["recovery"] == true);
        wait::until("its end to be noted", || record(plane, &device.name)["notAfter"].is_string());
        release.admin(plane, "fleet list").success().mentions(&[&device.name, "recovery"]);

        let limit = "cluster init --recovery --max-lifetime 24h";
        present.admin(plane, limit).exits(1).mentions(&[&format!("{} (0.1.0)", device.name)]);

        daemon.terminate();
        present.install_on(&mut device);
        let _daemon = device.daemon();
        wait_for_member(plane, &device, |member| member["version"] == env!("CARGO_PKG_VERSION"));
        present.admin(plane, limit).success();
    });
}
