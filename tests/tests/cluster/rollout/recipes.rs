//! The outside verifiers of docs/recipes.md, through a change of the key that they trust.

use std::net::TcpStream;
use std::path::PathBuf;
use std::sync::Arc;

use keylet_tests::broker::Broker;
use keylet_tests::http::{Connection, Message};
use keylet_tests::listener::Port;
use keylet_tests::pki::{Authority, Certificate};
use keylet_tests::{ControlPlane, Device, Process, manual, process, tools, wait};
use serde_json::json;

use super::Admin;
use super::hosts::{Host, key_id, start_controller, sync};
use crate::controller::{Controller, POLICY, join, long_lived, prepared};
use crate::support::*;

/// A running device with the recipe's configuration, whose files are in its own directory.
fn start(plane: &ControlPlane, purpose: &str) -> (Device, Process) {
    let device = Device::default();
    let recipe = manual::example("recipes.md", &format!("/etc/keylet/config.yaml, for {purpose}"));
    device.configure(&(recipe.replace("/var/lib/keylet/", "").replace("/run/keylet/", "") + "checkIn: 2s"));
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    let daemon = device.daemon();
    (device, daemon)
}

#[test]
fn mosquitto_keeps_each_box_to_its_topic_through_a_renewal_and_a_change_of_ca() {
    let plane = prepared(long_lived(), &[]);
    let (old, new, admin) = (plane.ca.clone(), Arc::new(Authority::new("next")), Admin::of(&plane));
    let _controller = Controller::start(&plane, &POLICY[..1]);
    let [(one, _one), (other, _other)] = [(); 2].map(|()| start(&plane, "the broker"));
    // Through `..data`, so that a renewal cannot come between the reads of the certificate and the key.
    let files = |device: &Device| {
        let data = PathBuf::from(device.path("telemetry/..data"));
        data.canonicalize().unwrap_or(data)
    };
    let certificate = |device: &Device| Certificate::read(&files(device).join("tls.crt"));
    let topic = format!("boxes/keylet:app:telemetry:{}/state", one.name);
    let assert_separated = |broker: &Broker, message: &str| {
        broker.run("mosquitto_pub", &files(&one), &["-t", &topic, "-r", "-m", message]).success();
        broker.run("mosquitto_pub", &files(&other), &["-t", &topic, "-r", "-m", "forged"]).success();
        let read = broker.run("mosquitto_sub", &files(&one), &["-t", &topic, "-C", "1"]);
        assert_eq!(read.success().stdout.trim(), message);
    };
    let first = wait::some("both certificates", || certificate(&other).and(certificate(&one)));
    let broker = Broker::admitting(&[&old]);
    assert_separated(&broker, "first");

    one.run(&["rotate", "--app", "telemetry"]).success();
    wait::until("the renewed files", || certificate(&one).is_some_and(|it| it != first));
    assert_separated(&broker, "renewed");

    plane.admin_trusts(&[&old, &new]);
    admin.link(&old, &new).success();
    plane.accept_clients_of(&[&old, &new]);
    admin.wait_for("trust status", "switch", &[]);
    let both = Broker::admitting(&[&old, &new]);
    plane.sign_with(&new);
    wait::until("the signer to follow its files", || {
        one.run(&["rotate", "--all"]).success();
        certificate(&one).is_some_and(|it| new.has_issued(&it))
    });
    assert!(!broker.publish(&files(&one)).succeeded());
    assert_separated(&both, "mixed");

    admin.run("fleet rotate --all --spread 1s").success();
    wait::until("the other's app to follow", || certificate(&other).is_some_and(|it| new.has_issued(&it)));
    assert_separated(&Broker::admitting(&[&new]), "moved");
}

#[test]
fn a_service_knows_a_box_by_its_token_through_a_rotation_of_the_signing_key() {
    let grant = ["--grant", "serviceaccounts/token:edge/{name}"];
    let plane = &prepared(long_lived(), &grant);
    let (admin, host, port) = (Admin::of(plane), Host { plane, replica: None }, Port::reserve());
    let _controller = Controller::start(plane, &grant);
    let binding = manual::example("recipes.md", "on the cluster");
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(binding.split_whitespace().skip(1))).success();
    let (device, mut daemon) = start(plane, "the service");
    plane.create("/api/v1/namespaces/edge/serviceaccounts", &json!({"metadata": {"name": device.name}}));
    let script = device.write("whoami.py", manual::example("recipes.md", "whoami.py SERVER CA-FILE PORT"));
    let mut python = device.program(tools::python_with_jwt().unwrap());
    let _service =
        Process::start(python.arg(script).arg(plane.url()).arg(plane.ca_file()).arg(port.number.to_string()));
    let ask = |token: &str| {
        let stream = wait::some("the service", || TcpStream::connect(port.address()).ok());
        let request = Message::get("/").with("Authorization", &format!("Bearer {token}"));
        let reply = Connection::new(stream).exchange(&request).unwrap();
        (reply.status, reply.text())
    };
    let token = || wait::some("a token", || std::fs::read_to_string(device.path("uploads.token")).ok());

    let old = token();
    assert_eq!(ask(&old), (200, device.name.clone()));
    assert_eq!(ask(&host.mint().unwrap()).0, 401);
    assert_eq!(ask(&format!("{}.AAAA", old.rsplit_once('.').unwrap().0)).0, 401);
    let of_another = Message::request("POST", "/api/v1/namespaces/edge/serviceaccounts/another/token");
    assert_eq!(as_box(plane, &device, &of_another.with_json(&json!({"spec": {}}))).status, 403);

    admin.run("signing-key rotate").success();
    let _rotator = start_controller(&admin, host, &plane.url());
    sync(&admin, &[host], "--wait");
    std::fs::remove_file(device.path("uploads.token")).unwrap();
    daemon.signal(process::Signal::HUP);
    let new = token();
    assert_ne!(key_id(&new), key_id(&old));
    assert_eq!([ask(&new), ask(&old)], [(); 2].map(|()| (200, device.name.clone())));
}
