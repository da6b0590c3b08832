//! Volumes, labels and requests for an app's renewal, where a release is still in use.

use std::fs;

use keylet_tests::{Device, wait};

use super::{bare_with_long_certificates, for_each_release};
use crate::controller::{Controller, prepared};
use crate::fleet::wait_for_member;
use crate::support::snapshot;

#[test]
fn a_rollback_keeps_a_volume_and_meets_a_request_for_an_apps_renewal() {
    for_each_release(|release, present| {
        let grant = ["--grant", "secrets:edge/{label:site}"];
        let plane = &prepared(bare_with_long_certificates(), &grant);
        let (_controller, mut device) = (Controller::start(plane, &grant), Device::default());
        device.configure("checkIn: 2s\nvolumes: [{secret: 'edge/{label:site}', dir: vol}]");
        present.install_on(&mut device);
        present.enrol(plane, &device, "device");
        present.admin(plane, &format!("fleet label {} site=oslo", device.name)).success();
        plane.put_secret("edge", "oslo", &[("a", "1")]);
        let daemon = device.daemon();
        daemon.wait_for_log("at version");
        release.admin(plane, "fleet list").success().mentions(&[&device.name]);
        daemon.terminate();
        let (files, first) = (snapshot(device.path("vol").as_ref()), device.wait_for_certificate());

        release.install_on(&mut device);
        let daemon = device.daemon();
        wait::for_a_later_timestamp();
        present.admin(plane, &format!("fleet rotate {} --app camera --spread 0s", device.name)).success();
        device.wait_for_certificate_after(&first);
        wait_for_member(plane, &device, |it| it["version"] == "0.1.0" && it["rotationRequested"] == false);
        let shown = present.admin(plane, &format!("fleet show {} -o json", device.name)).success().json();
        assert_eq!(shown["volumes"], serde_json::json!([]));
        daemon.terminate();

        assert!(fs::read_to_string(device.path("state/state.json")).unwrap().contains("oslo"));
        present.install_on(&mut device);
        let _daemon = device.daemon();
        device.wait_for_status("the volume", |status| status["volumes"][0]["version"].is_string());
        assert_eq!(snapshot(device.path("vol").as_ref()), files);
    });
}
