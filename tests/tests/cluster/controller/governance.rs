//! A fleet's life from the factory's spreadsheet to a stolen box, with a real Prometheus and a real mosquitto.

use std::path::Path;

use keylet_tests::broker::Broker;
use keylet_tests::control_plane::CSRS;
use keylet_tests::listener::Port;
use keylet_tests::prometheus::Prometheus;
use keylet_tests::{Component, ControlPlane, Device, Process, clock, wait};
use serde_json::{Value, json};

use super::csr_builder::{Request, Requester, Subject, decision};
use super::inventory::{names, wait_for_state};
use super::{Controller, POLICY, RECORDS, admin, bare_options, join, long_lived, prepared, token};
use crate::alerts::example;
use crate::fleet::{fleet, wait_for_member};
use crate::support::{assert_kubectl_works, kubectl_user, switch_off};

const SPREADSHEET: &str = "\u{feff}Batch 7;;\r\n\r\nName;Carton;Label:Site\r\nGW-1 ;12;oslo\r\n;;\r\ngw-2;12;rome\r\ngw-3;13;rome\r\n";

/// A box that starts from the image: all have the same token and the same settings.
fn boot(plane: &ControlPlane, name: &str, image_token: &str) -> (Device, Process) {
    let device = Device::named(name);
    let user = json!({"token": image_token, "extensions": [{"name": "keylet", "extension": {"identity": "device"}}]});
    let cluster = json!({"server": plane.url(), "certificate-authority": plane.ca_file()});
    let kubeconfig = json!({
        "clusters": [{"name": "a", "cluster": cluster}],
        "users": [{"name": "a", "user": user}],
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "current-context": "a",
    });
    device.write("bootstrap.kubeconfig", kubeconfig.to_string());
    let app = device.path("telemetry");
    device.configure(&format!("checkIn: 2s\ncertificates: [{{app: telemetry, dir: {app}}}]"));
    let daemon = device.daemon();
    (device, daemon)
}

fn wait_until_it_publishes(broker: &Broker, device: &Device) {
    wait::until("the app to publish", || broker.publish(Path::new(&device.path("telemetry"))).succeeded());
}

// Kubernetes takes no request under ten minutes, so here the signer cuts each certificate shorter still.
// `max_lifetime.rs` shows that the limit alone does so on a signer that would give a year.
#[test]
fn a_fleet_is_imported_watched_and_rid_of_a_stolen_box() {
    let plane = &prepared(bare_options(), &["--recovery", "--max-lifetime", "10m"]);
    let port = Port::reserve();
    let _controller = Controller::start(plane, &[POLICY[0], "--listen", &port.address().to_string()]);
    let (prometheus, broker) =
        (Prometheus::start(port.address(), &example("fleet-alerts.yaml")), Broker::start(plane));

    let file = plane.directory.write("batch.csv", SPREADSHEET);
    fleet(plane, &["add", "--from", file.to_str().unwrap(), "--identity", "device"])
        .success()
        .mentions(&["3 added"]);

    let image_token = token(plane, &["--for", "gw-*", "--identity", "device", "--listed-only"]);
    let [(stolen, stolen_daemon), (shelved, shelved_daemon), (stranger, _stranger_daemon)] =
        ["gw-1", "gw-2", "gw-9"].map(|name| boot(plane, name, &image_token));
    for device in [&stolen, &shelved] {
        wait_for_member(plane, device, |member| member["recovery"] == true);
        wait_until_it_publishes(&broker, device);
    }
    wait_for_state(plane, "gw-9", "waiting");
    prometheus.wait_for(r#"ALERTS{alertname="KeyletStrangerWaiting"}"#);
    assert!(stranger.certificate().is_none() && plane.csrs("gw-9").iter().all(|csr| csr.is_pending()));

    fleet(plane, &["add", "gw-9", "--label", "site=oslo"]).success();
    wait_for_state(plane, "gw-9", "healthy");

    assert_eq!(names(plane, "site=oslo"), ["gw-1", "gw-9"]);
    assert_eq!(names(plane, "site notin (oslo)"), ["gw-2", "gw-3"]);

    prometheus.wait_for(r#"keylet_fleet_boxes{state="healthy"} == 3"#);
    prometheus.wait_for(r#"keylet_fleet_boxes{state="listed"} == 1"#);
    prometheus.wait_for(r#"keylet_fleet_box_certificate_expiry_timestamp_seconds{box="gw-1"} > time()"#);
    prometheus.wait_for(r#"keylet_controller_csr_decisions_total{decision="waiting"} == 1"#);

    // With the image's token gone, only recovery can bring a box back.
    admin(plane, &["token", "delete", &image_token]).success();
    switch_off(&shelved, shelved_daemon);
    let shelved_with = shelved.wait_for_certificate();
    let said = fleet(plane, &["retire", "gw-1"]).success().mentions(&["remains to be done"]).stdout;
    let (_, end) = said.split_once("its apps ends at ").unwrap_or_else(|| panic!("{said}"));
    let end = clock::parse(end.split(' ').next().unwrap());

    // The thief leaves the daemon running, so that it tries renewal and recovery.
    wait::until("the last certificates to end", || clock::now() > end.max(shelved_with.validity.end));
    stolen.wait_for_status("the denial", |status| status.to_string().contains("is retired"));
    assert!(!kubectl_user(&mut plane.kubectl(stolen.kubeconfig())).contains("keylet:device:gw-1"));
    assert!(!broker.publish(Path::new(&stolen.path("telemetry"))).succeeded());
    broker.process.wait_for_log("certificate verify failed");
    wait_until_it_publishes(&broker, &stranger);
    drop(stolen_daemon);

    prometheus.wait_for(r#"keylet_fleet_box_problem{box="gw-2",reason="Expired"}"#);
    let panels = dashboard_queries();
    let (of_recoveries, others): (Vec<_>, Vec<_>) =
        panels.iter().partition(|query| query.contains("last_recovery"));
    others.iter().for_each(|query| _ = prometheus.wait_for(query));

    let _shelved_daemon = shelved.daemon();
    shelved.wait_for_certificate_after(&shelved_with);
    assert_kubectl_works(plane, &shelved);
    wait_until_it_publishes(&broker, &shelved);
    prometheus.wait_for(r#"ALERTS{alertname="KeyletBoxRecovered",box="gw-2"}"#);
    assert_eq!(prometheus.wait_for(of_recoveries[0])[0]["metric"]["box"], "gw-2");
}

/// The query of every panel of the Grafana dashboard.
fn dashboard_queries() -> Vec<String> {
    let dashboard: Value =
        serde_json::from_slice(&std::fs::read(example("fleet-dashboard.json")).unwrap()).unwrap();
    let targets =
        dashboard["panels"].as_array().unwrap().iter().flat_map(|it| it["targets"].as_array().unwrap());
    targets.map(|target| target["expr"].as_str().unwrap().to_owned()).collect()
}

#[test]
fn a_retired_box_says_so_and_fleet_show_says_what_it_cannot_know() {
    let (plane, device) = (&prepared(long_lived(), &["--recovery"]), Device::default());
    let _controller = Controller::start(plane, &[]);
    device.configure("checkIn: 2s");
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    let _daemon = device.daemon();
    device.wait_for_status("recovery", |status| status["recovery"] == true);
    let unseen =
        json!({"data": {"notAfter": "2030-01-01T00:00:00Z", "unseenBefore": "2026-01-01T00:00:00Z"}});
    plane.patch(&format!("{RECORDS}/{}", device.name), &unseen);

    admin(plane, &["fleet", "retire", &device.name]).success();

    admin(plane, &["fleet", "show", &device.name])
        .mentions(&["one from before 2026-01-01T00:00:00Z may end later"]);
    wait::until("the caveat", || {
        let unwrapped = Vec::from_iter(device.run(&["status"]).stdout.split_whitespace()).join(" ");
        unwrapped.contains("by itself, unless it was retired")
            && unwrapped.contains("this box has been retired")
    });
}

#[test]
fn a_request_that_was_approved_before_a_retirement_is_not_signed_after_it() {
    let plane = &prepared(long_lived(), &[]);
    let _controller = Controller::start(plane, &[]);
    let [stolen, other] = ["stolen", "other"].map(|name| {
        let device = Device::named(name);
        join(plane, &device, &["--for", name, "--identity", "device"]).success();
        Subject::device(name)
    });
    plane.stop_component(Component::ControllerManager);
    let [late, wanted] = [&stolen, &other].map(|who| Request::of(who).submit(plane, Requester::User(who)));
    let approval = decision(plane, &late);
    assert_eq!([&approval["type"], &decision(plane, &wanted)["type"]], ["Approved"; 2]);

    admin(plane, &["fleet", "retire", "stolen"]).success();

    plane.start_component(Component::ControllerManager).unwrap();
    let status = |name: &str| plane.get(&format!("{CSRS}/{name}"))["status"].take();
    wait::until("the signer", || status(&wanted)["certificate"].is_string());
    let late = status(&late);
    assert!(late["certificate"].is_null() && late["conditions"][1]["type"] == "Failed", "{late:#}");
    assert_eq!(late["conditions"][0]["message"], approval["message"]);
    let failed = plane.csrs("stolen").into_iter().filter(|csr| csr.0.to_string().contains("Failed"));
    assert_eq!(failed.count(), 1, "its signed request is left as it was");
}
