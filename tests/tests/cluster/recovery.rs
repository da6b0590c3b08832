//! A box uses its recovery key to enrol again after both its certificate and its token have expired.

use keylet_tests::interceptor::RecordedRequest;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Process, clock, device, process, wait};
use serde_json::{Value, json};

use crate::controller::{admin, fleet_token, join, managed, record};
use crate::copied_state::{DEVICE_TREE, FakeHardware};
use crate::support::*;

/// Starts the daemon, and waits until the box could recover.
fn start_with_recovery_key(device: &Device) -> Process {
    let daemon = device.daemon();
    device.wait_for_status("the means to recover", |status| status["recovery"] == true);
    daemon
}

fn joined(plane: &ControlPlane, flags: &[&str]) -> Device {
    let device = Device::default();
    join(plane, &device, &[&["--for", &device.name], flags].concat()).success();
    device
}

fn wait_for_expiry(device: &Device) {
    let end = device.wait_for_certificate().validity.end;
    wait::until("the certificate's end", || clock::now() > end);
}

fn stored(device: &Device) -> Value {
    serde_json::from_slice(&std::fs::read(device.path("state/recovery.json")).unwrap()).unwrap()
}

fn recoveries(plane: &ControlPlane, device: &Device) -> usize {
    let events = plane.get("/api/v1/namespaces/keylet-fleet/events?fieldSelector=reason%3DRecovered");
    events["items"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|event| event.to_string().contains(&device.name))
        .count()
}

#[test]
fn each_kind_of_box_recovers_by_itself_and_a_retired_one_does_not() {
    let plane = managed();
    // Each starts at once, since its certificate is brief.
    let mut daemons = Vec::new();
    let [node, sensor, retired] = [&[][..], &["--identity", "device"], &[]].map(|flags| {
        let device = joined(plane, flags);
        daemons.push(start_with_recovery_key(&device));
        device
    });
    // An image keeps its token, which is still valid and is spent.
    let imaged = Device::default();
    let pattern = format!("{}*", imaged.name);
    let flags =
        ["token", "create", "--for", &pattern, "--identity", "device", "--print-bootstrap-kubeconfig"];
    imaged.write("bootstrap.kubeconfig", admin(plane, &flags).success().stdout);
    let boxes = [&node, &sensor, &imaged, &retired];
    daemons.insert(2, start_with_recovery_key(&imaged));
    let logs: String =
        boxes.into_iter().zip(daemons).map(|(device, daemon)| switch_off(device, daemon).stderr).collect();
    assert_eq!(mode(node.path("state/recovery.json")), 0o600);
    assert!(!logs.contains(&fleet_token(plane)[7..]));
    admin(plane, &["fleet", "retire", &retired.name]).success();
    boxes.into_iter().for_each(wait_for_expiry);
    let ended = boxes.map(Device::wait_for_certificate);
    assert_eq!((&node.status()["state"], &node.status()["wayBack"]), (&json!("expired"), &json!(true)));

    [&node, &imaged].iter().for_each(|device| drop(device.run(&["doctor"]).success()));

    let _daemons = boxes.map(Device::daemon);

    for (device, ended) in boxes.into_iter().zip(&ended).take(3) {
        assert_eq!(device.wait_for_certificate_after(ended).subject, ended.subject);
        assert_kubectl_works(plane, device);
        wait::until("the Event", || recoveries(plane, device) == 1);
    }
    assert_eq!(ended[2].attribute("CN").unwrap(), format!("keylet:device:{}", imaged.name));
    assert!(retired.wait_for_reason("RequestDenied").to_string().contains("retired"));
    assert_eq!((retired.certificate().as_ref(), recoveries(plane, &retired)), (Some(&ended[3]), 0));
}

#[test]
fn a_box_replaces_its_recovery_key_and_a_power_cut_in_the_middle_loses_nothing() {
    let plane = managed();
    let device = joined(plane, &[]);
    device.run(&["rotate", "--recovery-key"]).exits(1).mentions(&["start keylet"]);
    let daemon = start_with_recovery_key(&device);
    let (mut before, registered) = (stored(&device), record(plane, &device.name)["recoveryKey"].clone());

    device.run(&["rotate", "--recovery-key"]).success();

    assert_ne!(record(plane, &device.name)["recoveryKey"], registered);
    let new_key = stored(&device)["key"].clone();
    // As if it had gone off before it heard that the cluster took the new key.
    switch_off(&device, daemon);
    before["nextKey"] = new_key.clone();
    device.write("state/recovery.json", before.to_string());
    wait_for_expiry(&device);
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    wait::until("the new key alone", || {
        stored(&device)["key"] == new_key && stored(&device)["nextKey"].is_null()
    });
}

#[test]
fn a_box_that_has_lost_its_key_says_so_until_the_old_one_is_dropped() {
    let plane = managed();
    let device = joined(plane, &[]);
    device.configure("checkIn: 2s");
    let (daemon, file) = (start_with_recovery_key(&device), device.path("state/recovery.json"));
    let (registered, whole) =
        (record(plane, &device.name)["recoveryKey"].clone(), std::fs::read(&file).unwrap());
    device.write("state/recovery.json", "");
    wait::until("the key from memory", || std::fs::read(&file).unwrap() == whole);
    daemon.terminate();
    device.write("state/recovery.json", "");
    let _daemon = device.daemon();

    let warning = device.wait_for_reason("RecoveryUnavailable");
    assert_eq!(
        (&record(plane, &device.name)["recoveryKey"], &device.status()["wayBack"]),
        (&registered, &json!(false))
    );

    let remedy = warning["remedy"].as_str().unwrap().split_once("kubectl ").unwrap().1;
    let (words, patch) = remedy.split_once(" '").unwrap();
    process::run(
        plane.kubectl(plane.admin_kubeconfig()).args(words.split(' ')).arg(patch.trim_end_matches('\'')),
    )
    .success();
    device.wait_for_status("a new registration", |status| {
        status["recovery"] == true && device::reported(status, "RecoveryUnavailable").is_none()
    });
}

#[test]
fn a_record_that_is_lost_and_restored_while_the_box_is_off_still_lets_it_recover() {
    let plane = managed();
    let (interceptor, device) = (Interceptor::start(plane), joined(plane, &[]));
    device.configure(&format!("checkIn: 1s\nservers: [{}]", interceptor.url()));
    let daemon = start_with_recovery_key(&device);
    let record = format!("/configmaps/{}", device.name);
    let is_record =
        |seen: &RecordedRequest| seen.request.path.ends_with(&format!("/configmaps/{}", device.name));
    let reads = interceptor.wait_for(1, is_record).len();

    interceptor.set_rule(move |seen| match seen.request.path.ends_with(&record) {
        true => Action::Reply(status_reply(404, "not found")),
        false => Action::Forward,
    });
    interceptor.wait_for(reads + 3, is_record);
    switch_off(&device, daemon);
    interceptor.forward_all();
    wait_for_expiry(&device);
    let ended = device.wait_for_certificate();

    let _daemon = device.daemon();

    device.wait_for_certificate_after(&ended);
}

#[test]
fn a_copy_of_the_disk_does_not_recover_until_it_is_adopted() {
    let (plane, hardware) = (managed(), FakeHardware::new(DEVICE_TREE));
    let device = &hardware.device;
    join(plane, device, &["--for", &device.name]).success();
    switch_off(device, start_with_recovery_key(device));
    wait_for_expiry(device);
    hardware.set_serial("bb22");
    for policy in ["refuse", "enroll"] {
        device.configure(&format!("onHardwareChange: {policy}"));
        assert_eq!(device.status()["wayBack"], false, "{policy}");
    }
    let _daemon = device.daemon();

    device.run(&["adopt"]).success();

    device.wait_for_state("valid");
    assert_eq!(stored(device)["hardware"]["serial"], "bb22");
}

#[test]
fn rotating_the_recovery_key_fails_if_the_new_key_is_lost_before_it_is_registered() {
    let plane = managed();
    let (interceptor, device) = (Interceptor::start(plane), joined(plane, &[]));
    device.configure(&format!("servers: [{}]", interceptor.url()));
    let _daemon = start_with_recovery_key(&device);
    device.wait_for_status("the interceptor", |status| status["server"] == interceptor.url());
    let before = stored(&device);
    interceptor.set_rule(|seen| match seen.creates_csr() && seen.request.text().contains("recovery-key") {
        true => Action::Reply(status_reply(403, "not now")),
        false => Action::Forward,
    });
    let rotate = device.spawn(&["rotate", "--recovery-key"]);
    rotate.wait_for_log("not now");

    device.write("state/recovery.json", before.to_string());

    assert_refused(&rotate.finish(), &["lost"]);
}
