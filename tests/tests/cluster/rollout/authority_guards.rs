//! What `keylet trust` refuses, and what it takes for evidence.

use std::process::Command;

use keylet_tests::control_plane::{CLUSTER_INFO, Replica};
use keylet_tests::pki::{Authority, KeyType, Template};
use keylet_tests::{ControlPlane, Options, clock, process, tools};
use serde_json::json;

use super::Admin;
use crate::control_planes;
use crate::controller::RECORDS;
use crate::fleet::LEASES;
use crate::support::*;

const STATUS: &str = "trust status";
const TRUST: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";

fn short(ca: &Authority) -> String {
    ca.certificate.pin()["sha256:".len()..][..12].into()
}

/// The check-in of a box that has been silent for a year.
fn plant(plane: &ControlPlane, name: &str, trusts: &[&Authority], issuer: &Authority) {
    let trusts: Vec<_> = trusts.iter().map(|ca| short(ca)).collect();
    let facts =
        json!({"v": 1, "at": clock::now() - clock::YEAR, "ca": trusts.join(","), "by": short(issuer)});
    plane.create(
        LEASES,
        &json!({"metadata": {"name": name, "annotations": {"keylet/check-in": facts.to_string()}}}),
    );
}

#[test]
fn nothing_is_called_safe_without_evidence_from_every_box_and_server() {
    let plane = control_planes::private(Options::default());
    let (admin, b) = (Admin::of(&plane), Authority::new("kubernetes"));
    admin.run("cluster init").success();
    bad_files_change_nothing(&plane, &admin);
    // As Windows would save it, with a key that must go nowhere.
    let file =
        admin.device.write("b.pem", format!("\u{feff}{}{}", b.key_pem(), b.pem()).replace('\n', "\r\n"));
    let add = format!("trust add {file}");
    for _ in 0..2 {
        admin.run(&add).success().mentions(&[&b.certificate.pin()]);
        assert_eq!(plane.get(TRUST)["data"]["ca.crt"], plane.ca.pem() + &b.pem());
    }
    admin.run("cluster init").success();
    assert_eq!(admin.report(STATUS)["cas"][1]["role"], "new");

    plane.patch(TRUST, &json!({"data": {"ca.crt": plane.ca.pem()}}));
    admin.wait_for(STATUS, "publish", &["keylet-trust"]);
    admin.run(&add).success().mentions(&["differed"]);

    a_node_does_not_speak_for_a_device_of_its_name(&plane, &admin, &b);
    boxes_block_until_excused(&plane, &admin, &b, &add);
    each_server_must_be_seen_to_use_the_new_ca(&plane, &admin, &b);
}

fn bad_files_change_nothing(plane: &ControlPlane, admin: &Admin) {
    let before = [CLUSTER_INFO, TRUST].map(|path| plane.get(path)["data"].clone());
    let good = Authority::new("good").pem();
    let key = admin.device.write("same.key", plane.ca.key_pem());
    let mut openssl = Command::new(tools::openssl().unwrap());
    let renamed =
        process::run(openssl.args(["req", "-x509", "-subj", "/CN=renamed", "-key", &key])).success().stdout;
    for (contents, cause) in [
        (renamed, "has the key of"),
        (String::new(), "no PEM certificate"),
        (good[..200].into(), "cut short"),
        (good + &plane.serving.certificate.pem(), "not a CA"),
        (Authority::with("old", KeyType::Ec, 0..clock::now() - 60).pem(), "ended"),
        ((0..16).map(|_| Authority::new("many").pem()).collect(), "limit is 16"),
    ] {
        assert_refused(&admin.run(&format!("trust add {}", admin.device.write("bad", contents))), &[cause]);
    }
    assert_refused(&admin.run("trust add missing.crt"), &["missing.crt"]);
    assert_refused(&admin.run(&format!("trust remove {}", plane.pin().to_uppercase())), &["only CA"]);
    assert_refused(&admin.run("trust remove 0123456789ab"), &["no published CA"]);
    admin.run("trust remove 0123").exits(2);
    assert_eq!([CLUSTER_INFO, TRUST].map(|path| plane.get(path)["data"].clone()), before);
}

fn a_node_does_not_speak_for_a_device_of_its_name(plane: &ControlPlane, admin: &Admin, b: &Authority) {
    let metadata = json!({"name": "namesake", "labels": {"keylet/record": "true"}});
    plane.create(RECORDS, &json!({"metadata": metadata, "data": {"format": "1", "identity": "device"}}));
    plant(plane, "namesake", &[&plane.ca, b], &plane.ca);
    let report = admin.report(STATUS);
    assert_eq!([&report["step"], &report["waitingFor"][0]["name"]], ["distribute", "namesake"], "{report:#}");
    assert_eq!(report["boxes"], 2);

    // Nor does the device hide a kubelet.
    plane.delete(&format!("{LEASES}/namesake"));
    plane.create("/api/v1/nodes", &json!({"metadata": {"name": "namesake"}}));
    assert!(admin.report(STATUS)["warnings"].to_string().contains("namesake"));
    plane.delete("/api/v1/nodes/namesake");
    plane.delete(&format!("{RECORDS}/namesake"));
}

fn boxes_block_until_excused(plane: &ControlPlane, admin: &Admin, b: &Authority, add: &str) {
    let a = &*plane.ca;
    plant(plane, "has-it", &[a, b], a);
    plant(plane, "lacks-it", &[a], a);
    plant(plane, "tells-nothing", &[], a);
    plane.create(RECORDS, &json!({"metadata": {"name": "unheard", "labels": {"keylet/record": ""}}}));
    for node in ["has-it", "kubelet-only"] {
        plane.create("/api/v1/nodes", &json!({"metadata": {"name": node}}));
    }
    let report = admin.wait_for(STATUS, "distribute", &["lacks-it", "tells-nothing", "unheard"]);
    let warnings = report["warnings"].to_string();
    assert!(warnings.contains("kubelet-only") && !warnings.contains("has-it"), "{warnings}");
    admin.run(STATUS).exits(1).mentions(&["lacks-it", "never checked in", "not yet safe"]);

    admin.run("fleet retire lacks-it").success();
    let ignore = "--ignore tells-nothing --ignore unheard";
    admin.wait_for(&format!("{STATUS} {ignore}"), "accept", &[&plane.url()]);

    // Going back. What a box said of B before then is no evidence when B is published again.
    assert_refused(&admin.run(&format!("trust remove {}", short(b))), &["unheard"]);
    admin.run(&format!("trust remove {} {ignore}", short(b))).success();
    admin.wait_for(&format!("{STATUS} {ignore}"), "forget", &["has-it"]);
    admin.run(add).success();
    admin.wait_for(&format!("{STATUS} {ignore}"), "distribute", &["has-it"]);
}

fn each_server_must_be_seen_to_use_the_new_ca(plane: &ControlPlane, admin: &Admin, b: &Authority) {
    let (a, status) = (&*plane.ca, format!("{STATUS} --ignore has-it,tells-nothing,unheard"));
    let remove = format!("trust remove {} --ignore has-it,tells-nothing,unheard", short(a));
    assert_refused(&admin.run(&remove), &["does not accept clients of the new CA"]);
    let replica = Replica::start(plane);
    let (first, second) = (plane.url(), replica.url());
    plane.accept_clients_of(&[a, b]);
    admin.wait_for(&status, "accept", &["api-servers"]);

    // The second server names a CA `kubernetes` too, but that is A.
    let report =
        admin.wait_for(&format!("{status} --api-server {first} --api-server {second}"), "accept", &[&second]);
    assert!(report["waitingFor"][0]["reason"].as_str().unwrap().contains("--probe"));
    let with_probe = |ca: &Authority, template: Template| {
        let pair = ca.issue(&template);
        format!(
            "{status} --probe {}",
            admin.device.write("probe.pem", pair.certificate.pem() + &pair.key.pem())
        )
    };
    assert_refused(&admin.run(&with_probe(a, Template::user("probe"))), &["not of the new CA"]);
    assert_refused(&admin.run(&with_probe(b, Template::user("probe").valid(0..60))), &["not valid"]);
    let probing = with_probe(b, Template::user("probe"));
    let report = admin.wait_for(&probing, "accept", &[&second]);
    assert!(report["waitingFor"][0]["reason"].as_str().unwrap().contains("does not accept"));

    replica.directory.write("client-ca.crt", a.pem() + &b.pem());
    assert_eq!(admin.wait_for(&probing, "switch", &[])["maySwitchSigner"], true);
    admin.wait_for(&status, "switch", &[]);

    // Going back, after only an app has had a certificate of B.
    let remove = format!("trust remove {} --ignore has-it,tells-nothing,unheard", short(b));
    let facts = json!({"v": 1, "at": clock::now(), "ca": format!("{},{}", short(a), short(b)), "by": short(a), "also": short(b)});
    plane.create(
        LEASES,
        &json!({"metadata": {"name": "has-an-app", "annotations": {"keylet/check-in": facts.to_string()}}}),
    );
    assert_refused(&admin.run(&remove), &["has-an-app", "a further certificate"]);
    plane.delete(&format!("{LEASES}/has-an-app"));

    replica.stop();
    admin.wait_for(&probing, "accept", &[&second]);
    assert_refused(&admin.run(&remove), &[&second]);

    let sync =
        format!("signing-key sync --api-server {first} --public-key-file a --private-key-file b -- true");
    assert_refused(&admin.run(&sync), &["--server"]);
    admin
        .run(&format!("{status} --api-server {first}"))
        .mentions(&[&format!("{second} is no longer in the roster")]);
}
