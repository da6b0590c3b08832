//! Bringing boxes back after etcd is restored from a snapshot, as docs/restore.md has it.

use keylet_tests::{ControlPlane, Device, Process, clock, wait};
use serde_json::{Value, json};

use super::{Controller, RECORDS, admin, bare_options, fleet_token, join, long_lived, prepared, record};
use crate::fleet::wait_for_member;
use crate::support::*;

fn start(plane: &ControlPlane, identity: &str) -> (Device, Process) {
    let device = Device::default();
    device.configure("checkIn: 2s");
    join(plane, &device, &["--for", &device.name, "--identity", identity]).success();
    let daemon = device.daemon();
    wait_for_member(plane, &device, |member| member["state"] == "healthy");
    (device, daemon)
}

fn stored_token(device: &Device) -> Value {
    let text = std::fs::read(device.path("state/recovery.json")).unwrap_or_default();
    serde_json::from_slice::<Value>(&text).unwrap_or_default()["token"].clone()
}

fn wait_until_it_waits(plane: &ControlPlane, device: &Device) {
    let member = wait_for_member(plane, device, |member| member["state"] == "waiting");
    assert_eq!(member["problem"]["reason"], "NoRecord");
    let status = device.wait_for_status("the reason", |status| status["problem"]["reason"] == "NoRecord");
    assert!(status["problem"]["remedy"].as_str().unwrap().contains(&format!("fleet add {}", device.name)));
}

#[test]
fn boxes_that_enrolled_since_the_backup_wait_until_they_are_taken_back() {
    let plane = &prepared(long_lived(), &["--recovery"]);
    let controller = Controller::start(plane, &[]);
    let (stolen_early, _daemon) = start(plane, "device");
    let token_in_backup = fleet_token(plane);
    plane.back_up();
    admin(plane, &["token", "rotate"]).success();
    let later =
        ["device", "device", "device", "component:monitor", "node"].map(|identity| start(plane, identity));
    let [by_name, by_token, stolen_late, by_csv, node] = later.each_ref().map(|(device, _)| device);
    for device in [by_name, by_token, by_csv, node] {
        wait::until("the newer recovery token", || stored_token(device) == fleet_token(plane));
    }
    admin(plane, &["fleet", "label", &by_csv.name, "site=oslo"]).success();
    for stolen in [&stolen_early, stolen_late] {
        admin(plane, &["fleet", "retire", &stolen.name]).success();
    }
    let export = admin(plane, &["fleet", "list", "-o", "csv"]).success().stdout;
    let certificates = later.each_ref().map(|(device, _)| device.certificate());

    // The controller runs on, with watches whose resourceVersions are now in the future.
    plane.restore().unwrap();

    for device in [by_name, by_token, stolen_late, by_csv] {
        wait_until_it_waits(plane, device);
        assert!(record(plane, &device.name).is_null());
    }
    assert_eq!(later.each_ref().map(|(device, _)| device.certificate()), certificates);
    admin(plane, &["fleet", "list"])
        .success()
        .mentions(&["NoRecord: it has a certificate", "component:monitor"]);
    assert!(!admin(plane, &["fleet", "list", "-o", "csv"]).success().stdout.contains(&stolen_late.name));

    admin(plane, &["fleet", "add", &by_name.name]).success();
    let joined = join(plane, by_token, &["--for", &by_token.name, "--identity", "device"]).success();
    assert!(joined.stdout.starts_with("joined as"), "{}", joined.stdout);
    let is_whole = |device: &Device| {
        let member = wait_for_member(plane, device, |it| it["state"] == "healthy" && it["recovery"] == true);
        wait::until("the cluster's recovery token", || stored_token(device) == token_in_backup);
        device.run(&["rotate"]).success();
        member
    };
    for device in [by_name, by_token, node] {
        is_whole(device);
    }
    wait_until_it_waits(plane, by_csv);
    by_csv.run(&["doctor"]).exits(1).mentions(&["FAILED  permission to renew", "no record"]);
    let import = ["fleet", "add", "--from", &controller.host.write("fleet.csv", export)];
    admin(plane, &import).success().mentions(&["a token can enrol another box under an added name"]);
    assert!(!admin(plane, &import).success().stderr.contains("a token can enrol"));

    assert_eq!(is_whole(by_csv)["labels"], json!({"site": "oslo"}));
    for stolen in [&stolen_early, stolen_late] {
        wait_for_member(plane, stolen, |member| member["state"] == "retired");
        stolen.run(&["rotate"]).exits(1).mentions(&["retired"]);
        stolen
            .run(&["doctor"])
            .exits(1)
            .mentions(&["FAILED  permission to renew", "this box has been retired"]);
    }
    assert_eq!(stolen_late.certificate(), certificates[2]);
}

#[test]
fn a_node_that_poses_as_a_kubelet_keeps_no_other_retirement_from_being_put_back() {
    let (plane, desk) = (&prepared(long_lived(), &[]), Device::default());
    let node = json!({"metadata": {"name": "poser"}, "status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}});
    plane.create("/api/v1/nodes", &node);
    plane.create(crate::fleet::LEASES, &json!({"metadata": {"name": "poser"}}));
    admin(plane, &["fleet", "add", "stolen", "--identity", "device"]).success();
    let export = desk.write("fleet.csv", "name,retired\nposer,true\nstolen,true\n");

    let imported = admin(plane, &["fleet", "add", "--from", &export]);

    imported.exits(1).mentions(&["not retired: poser", "fleet retire --force"]);
    assert!(record(plane, "stolen")["retired"].is_string() && record(plane, "poser")["retired"].is_null());
}

/// For a moment after a restore, a box may find its record gone before any check-in has been refused. Deleting the
/// record alone makes that state last.
#[test]
fn a_box_that_finds_its_record_gone_registers_no_key_until_it_has_one_again() {
    let plane = &prepared(long_lived(), &["--recovery"]);
    let _controller = Controller::start(plane, &[]);
    let (device, _daemon) = start(plane, "device");
    wait_for_member(plane, &device, |member| member["recovery"] == true);
    let registrations = || {
        let all = plane.get("/apis/certificates.k8s.io/v1/certificatesigningrequests");
        let is_own = |csr: &&Value| csr["spec"]["username"] == format!("keylet:device:{}", device.name);
        let own = all["items"].as_array().unwrap().iter().filter(is_own);
        let registrations =
            own.filter(|csr| !csr["spec"]["signerName"].as_str().unwrap().starts_with("kubernetes.io/"));
        registrations.map(|csr| csr["metadata"]["name"].as_str().unwrap().to_owned()).collect::<Vec<_>>()
    };

    plane.delete(&format!("{RECORDS}/{}", device.name));
    for name in registrations() {
        plane.delete(&format!("/apis/certificates.k8s.io/v1/certificatesigningrequests/{name}"));
    }

    device.wait_for_status("the reason", |status| {
        status.to_string().contains("the cluster has no record of it")
    });
    assert_eq!(registrations(), [""; 0]);
    admin(plane, &["fleet", "add", &device.name]).success();
    wait::until("the key", || record(plane, &device.name)["recoveryKey"].is_string());
}

#[test]
fn a_cluster_that_is_rebuilt_with_the_same_ca_takes_its_boxes_back_with_a_newer_token() {
    let plane = &crate::control_planes::private(long_lived());
    plane.back_up();
    let set_up = || {
        plane.delete(keylet_tests::control_plane::CLUSTER_INFO);
        admin(plane, &["cluster", "init", "--recovery"]).success();
        Controller::start(plane, &[])
    };
    let controller = set_up();
    let ((running, _daemon), (off, daemon)) = (start(plane, "device"), start(plane, "device"));
    let old_token = fleet_token(plane);
    wait::until("the recovery token", || {
        [&running, &off].iter().all(|device| stored_token(device) == old_token)
    });
    let export = running.write("fleet.csv", admin(plane, &["fleet", "list", "-o", "csv"]).success().stdout);
    drop((controller, daemon));

    plane.restore().unwrap();
    let _controller = set_up();

    wait_until_it_waits(plane, &running);
    admin(plane, &["fleet", "add", "--from", &export]).success();
    let _daemon = off.daemon();
    for device in [&running, &off] {
        wait_for_member(plane, device, |it| it["state"] == "healthy" && it["recovery"] == true);
        wait::until("the new recovery token", || stored_token(device) == fleet_token(plane));
    }
}

#[test]
fn a_box_that_ended_with_a_token_newer_than_the_backup_recovers_with_its_former_one() {
    let plane = &prepared(bare_options(), &["--recovery"]);
    let _controller = Controller::start(plane, &[]);
    let (device, daemon) = start(plane, "device");
    wait::until("the recovery token", || stored_token(&device) == fleet_token(plane));
    plane.back_up();
    admin(plane, &["token", "rotate"]).success();
    let newer = fleet_token(plane);
    wait::until("the newer token", || stored_token(&device) == newer);
    switch_off(&device, daemon);
    let ended = device.certificate().unwrap();

    plane.restore().unwrap();
    wait::until("the certificate's end", || clock::now() > ended.validity.end);
    assert!(!plane.accepts(&newer));
    let _daemon = device.daemon();

    device.wait_for_certificate_after(&ended);
    wait::until("the cluster's token", || stored_token(&device) == fleet_token(plane));
}
