//! Nothing that a box can write gets in the way of an administrator or of the controller.

use std::sync::atomic::{AtomicBool, Ordering};

use keylet_tests::clock;
use keylet_tests::control_plane::CSRS;

use super::csr_builder::*;
use super::*;
use crate::fleet::LEASES;

const NODES: &str = "/api/v1/nodes";
const DEVICE_LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/keylet-fleet/leases/sensor";

#[test]
fn nothing_that_a_box_writes_gets_in_the_way_of_an_administrator() {
    let plane = &prepared(Options { signing_duration: "1h".into(), ..bare_options() }, &["--recovery"]);
    let (controller, sensor) = (Controller::start(plane, &POLICY), Subject::device("sensor"));
    enrol(plane, &Subject::node("thief"), "thief", "node");
    enrol(plane, &Subject::device("hidden"), "hidden", "device");
    enrol(plane, &sensor, "sensor", "device");
    Request::registering(&sensor, &Key::generate()).is_approved(plane, Requester::User(&sensor));
    drop(controller);
    write_hostile_objects(plane);

    every_box_is_one_row(plane);
    an_unreadable_box_blocks_rollouts_by_name(plane);
    a_full_lease_keeps_no_other_box_from_being_asked(plane);
    the_controller_serves_the_others_first(plane);
    retiring_has_taken_effect_when_it_returns(plane);
    forgetting_overcomes_finalizers(plane);
    a_page_of_huge_leases_is_read_in_parts(plane);
}

fn as_node(plane: &ControlPlane, name: &str, path: &str, object: &Value) -> Message {
    Requester::User(&Subject::node(name)).send(plane, Message::request("POST", path).with_json(object))
}

fn lease(name: &str, at: i64) -> Value {
    let check_in = json!({"v": 1, "at": at, "every": 3600, "end": at + 9000, "renew": at + 8000});
    json!({"metadata": {"name": name, "annotations": {"keylet/check-in": check_in.to_string()}}})
}

/// It arrives as 8.4 MB of escapes.
fn huge_lease(name: &str) -> Value {
    let mut lease = lease(name, clock::now());
    lease["spec"] = json!({"holderIdentity": "<".repeat(1_400_000)});
    lease
}

/// `managedFields` that nest deeper than any that Kubernetes makes.
fn deep_fields(api_version: &str) -> Value {
    let fields = (0..100).fold(json!({}), |inner, _| json!({"f:a": inner}));
    json!([{"manager": "deep", "operation": "Update", "apiVersion": api_version, "fieldsType": "FieldsV1", "fieldsV1": fields}])
}

fn write_hostile_objects(plane: &ControlPlane) {
    let create = |path: &str, object: &Value| {
        let stored = as_node(plane, "thief", path, object).success().text();
        assert!(stored.contains(&r#"{"f:a":"#.repeat(100)), "the server dropped the managedFields of {path}");
    };
    let mut own = huge_lease("thief");
    own["metadata"]["managedFields"] = deep_fields("coordination.k8s.io/v1");
    own["metadata"]["finalizers"] = json!(["example.com/for-ever"]);
    own["metadata"]["annotations"]["keylet/problem"] = json!("Retired: it has been retired");
    create(LEASES, &own);

    let address = |number| json!({"type": "InternalDNS", "address": format!("{number}.{}", "a".repeat(400))});
    let mut addresses = vec![json!({"type": "InternalIP", "address": "10.8.7.7"})];
    addresses.extend((0..200).map(address));
    let labels: Value = (0..1000).map(|number| (format!("label-{number}"), json!("x"))).collect();
    let metadata = json!({
        "name": "thief",
        "labels": labels,
        "annotations": {"keylet/labels": "<".repeat(200_000)},
        "finalizers": ["example.com/for-ever"],
        "managedFields": deep_fields("v1"),
    });
    let status = json!({"addresses": addresses, "nodeInfo": {"kubeletVersion": "v1.34.0"}});
    create(NODES, &json!({"metadata": metadata, "status": status}));

    let request = keylet_tests::pki::base64(Request::of(&Subject::node("thief")).pem());
    let spec = json!({"request": request, "signerName": "example.com/nobody", "usages": ["client auth"]});
    let metadata = json!({"name": "deep", "managedFields": deep_fields("certificates.k8s.io/v1")});
    create(CSRS, &json!({"metadata": metadata, "spec": spec}));

    // Annotations may take 256 KiB together, so these leave no room for another.
    let full = json!({"metadata": {"annotations": {"keylet/check-in": "[".repeat((256 << 10) - 20)}}});
    let patch = Message::request("PATCH", DEVICE_LEASE).with_json(&full);
    Requester::User(&Subject::device("sensor"))
        .send(plane, patch.with("Content-Type", "application/merge-patch+json"))
        .success();
    as_node(plane, "sound", LEASES, &lease("sound", clock::now())).success();
    as_node(plane, "ahead", LEASES, &lease("ahead", clock::now() + clock::YEAR)).success();
}

fn every_box_is_one_row(plane: &ControlPlane) {
    let list = admin(plane, &["fleet", "list", "-o", "json"]).success().json();
    let row = |item: &Value| json!([item["name"], item["problem"]["reason"]]);
    assert_eq!(
        list["items"].as_array().unwrap().iter().map(row).collect::<Value>(),
        json!([
            ["sensor", "Unreadable"],
            ["thief", "Unknown"],
            ["hidden", "Silent"],
            ["ahead", "Silent"],
            ["sound", null]
        ])
    );
}

fn an_unreadable_box_blocks_rollouts_by_name(plane: &ControlPlane) {
    let status = admin(plane, &["trust", "status", "-o", "json"]).exits(1).json();
    let blocker = json!({"kind": "box", "name": "sensor", "reason": "its check-in is unreadable"});
    assert!(status["waitingFor"].as_array().unwrap().contains(&blocker), "{status:#}");
    assert!(!status.to_string().contains("cannot look for"), "{status:#}");

    admin(plane, &["token", "rotate"]).success();
    admin(plane, &["token", "prune"]).exits(1).mentions(&["sensor", "1 of the boxes"]);
}

fn a_full_lease_keeps_no_other_box_from_being_asked(plane: &ControlPlane) {
    let words = ["sensor was not asked", "thief renews", "ahead renews", "sound renews", "1 of 4"];
    admin(plane, &["fleet", "rotate", "--all"]).exits(1).mentions(&words);
}

fn the_controller_serves_the_others_first(plane: &ControlPlane) {
    let (thief, sound, token) = (Subject::node("thief"), Subject::node("sound"), fleet_token(plane));
    let flood = |number| {
        let request = Request { name: Some(format!("a-{number:02}")), ..Request::of(&thief) };
        request.submit(plane, Requester::Token(&token))
    };
    let flood: Vec<_> = (0..30).map(flood).collect();
    let own = Request::serving(&sound, &["10.8.7.8"]).submit(plane, Requester::User(&sound));

    let controller = Controller::start(plane, &POLICY);

    assert_eq!(decision(plane, &own)["type"], "Approved");
    controller.process.wait_for_log(&flood[29]);
    let log = controller.process.log();
    assert!(log.find(&own) < log.find(&flood[29]) && !log.contains("passed over"), "{log}");
    Request::serving(&sound, &["10.8.7.7"]).is_denied(plane, Requester::User(&sound), "belongs to thief");
}

fn retiring_has_taken_effect_when_it_returns(plane: &ControlPlane) {
    // Its Node now passes for a real kubelet's, and its record never stays the same.
    plane.patch(&format!("{NODES}/thief"), &json!({"metadata": {"annotations": {"keylet/labels": null}}}));
    let thief = Subject::node("thief");
    let unnameable =
        Request { name: Some("n".repeat(600)), signer: "example.com/nobody", ..Request::of(&thief) };
    unnameable.try_submit(plane, Requester::User(&thief)).success();
    let is_done = AtomicBool::new(false);
    let retired = std::thread::scope(|scope| {
        scope.spawn(|| {
            for count in (0..10_000).take_while(|_| !is_done.load(Ordering::Relaxed)) {
                plane.patch(&format!("{RECORDS}/thief"), &json!({"data": {"recoveries": count.to_string()}}));
            }
        });
        let retired = admin(plane, &["fleet", "retire", "thief"]);
        is_done.store(true, Ordering::Relaxed);
        retired
    });

    retired.success().mentions(&[
        "renew, recover or write",
        "claims to be a real kubelet's",
        "were not all denied",
    ]);
    assert_eq!(Request::of(&thief).try_submit(plane, Requester::User(&thief)).status, 403);
    assert_denied(plane, "deep", "retired");
}

fn forgetting_overcomes_finalizers(plane: &ControlPlane) {
    let too_large = json!({"metadata": {"annotations": {"keylet/labels": "<".repeat(200_000)}}});
    plane.patch(&format!("{NODES}/thief"), &too_large);

    admin(plane, &["fleet", "forget", "thief"]).success().mentions(&["can be enrolled again"]);

    assert!([LEASES, NODES].iter().all(|path| find(plane, &format!("{path}/thief")).is_none()));
}

fn a_page_of_huge_leases_is_read_in_parts(plane: &ControlPlane) {
    for name in (0..9).map(|number| format!("huge-{number}")) {
        as_node(plane, &name, LEASES, &huge_lease(&name)).success();
    }
    let list = admin(plane, &["fleet", "list"]).success();
    assert_eq!(list.stdout.lines().filter(|line| line.starts_with("huge-")).count(), 9);
}
