//! A box still prints every JSON member and metric that it did in a release.
//!
//! Each build is taken through the same situations on boxes of its own. The reports of the cluster
//! commands are compared in `mixed_fleet`.

use std::collections::BTreeMap;
use std::fs;

use keylet_tests::control_plane::MANUAL_GROUP;
use keylet_tests::receiver::Receiver;
use keylet_tests::{Device, NetworkFault, Relay, clock, device, wait};

use super::compare::{Interface, assert_nothing_removed, json_members, metrics};
use super::{Build, for_each_release};
use crate::certificates::pending;
use crate::control_planes;
use crate::support::plant_identity;
use crate::webhooks::plain;

/// What one build has printed, by situation.
#[derive(Default)]
struct Reports(BTreeMap<String, Interface>);

impl Reports {
    fn add_status(&mut self, situation: &str, device: &Device) {
        let output = device.run(&["status", "-o", "json"]);
        let status = output.json();
        let mut members = json_members(&status);
        members.insert(format!("exit code {:?}", output.code));
        members.insert(format!("state {}", status["state"]));
        members.insert(format!("reason {}", status["problem"]["reason"]));
        self.0.insert(format!("status -o json, {situation}"), members);
        let text = device.run(&["status", "-o", "prometheus"]).stdout;
        self.0.insert(format!("status -o prometheus, {situation}"), metrics(&text));
    }

    /// Waits for the first event of this kind.
    fn add_event(&mut self, receiver: &Receiver, kind: &str) {
        self.0.insert(format!("the event {kind}"), json_members(&receiver.wait_for(1, kind)));
    }
}

/// Runs `scenario` with each release and with the present build, and compares what they print.
fn assert_reports_kept(scenario: fn(&Build, &mut Reports)) {
    for_each_release(|release, present| {
        let [released, present] = [release, present].map(|build| {
            let mut reports = Reports::default();
            scenario(build, &mut reports);
            reports.0
        });
        for (situation, printed) in &released {
            assert_nothing_removed(situation, printed, &present[situation]);
        }
    });
}

#[test]
fn a_box_without_a_valid_certificate_prints_every_released_member_and_metric() {
    assert_reports_kept(|build, reports| {
        let (plane, device) = (control_planes::kubeadm(), build.device());
        reports.add_status("unenrolled and stopped", &device);
        let _daemon = device.daemon();
        device.wait_for_reason("TokenNeeded");
        reports.add_status("unenrolled and running", &device);
        device.write_bootstrap(&plane.kubeconfig().token(&plane.token_in(MANUAL_GROUP)));
        device.wait_for_reason("ApprovalPending");
        reports.add_status("waiting for approval", &device);

        let (expired, receiver) = (build.device(), Receiver::start(None));
        plant_identity(
            &expired,
            plane.kubeconfig(),
            plane.client_ca(),
            clock::now() - 9000..clock::now() - 8000,
        );
        expired.configure(&format!("webhooks: [{}]", plain(&receiver)));
        reports.add_status("expired and stopped", &expired);
        let _daemon = expired.daemon();
        reports.add_event(&receiver, "expired");
    });
}

#[test]
fn an_enrolled_box_prints_every_released_member_metric_and_event() {
    assert_reports_kept(|build, reports| {
        let (plane, device, receiver) = (control_planes::kubeadm(), build.device(), Receiver::start(None));
        let link = Relay::start(plane.address());
        device.join(plane, &link.address().to_string(), &plane.token(), &[]).success();
        reports.add_status("valid and stopped", &device);
        reports.0.insert("credential".into(), json_members(&device.run(&["credential"]).success().json()));

        device.configure(&format!(
            "metricsFile: keylet.prom\nwebhooks: [{}]\noutputs: [{{dir: out, onChange: ['false']}}]\n\
             certificates: [{{app: issued, dir: issued}}, {{app: waiting, dir: waiting}}]",
            plain(&receiver)
        ));
        let daemon = device.daemon();
        plane.approve(&pending(plane, &device, "issued"));
        device.wait_for_status("one certificate issued, one waiting, and a warning", |status| {
            // They are listed in the order in which their tasks started.
            let certificates = || status["certificates"].as_array().into_iter().flatten();
            certificates().any(|one| one["state"] == "valid")
                && certificates().any(|one| one["problem"]["reason"] == "ApprovalPending")
                && status["lastContact"].is_string()
                && device::reported(status, "HookFailed").is_some()
        });
        reports.add_status("with further certificates and a warning", &device);
        let file = wait::some("the warning in the metrics file", || {
            fs::read_to_string(device.path("keylet.prom")).ok().filter(|text| text.contains("HookFailed"))
        });
        reports.0.insert("the metrics file".into(), metrics(&file));

        reports.add_event(&receiver, "enrolled");
        device.run(&["rotate"]).success();
        reports.add_event(&receiver, "rotated");
        link.set(NetworkFault::ResetAfter(0));
        let rotate = device.spawn(&["rotate"]);
        reports.add_event(&receiver, "renewal-failing");

        drop(rotate);
        daemon.terminate().success();
        reports.add_status("stopped, with further certificates and a renewal begun", &device);
    });
}
