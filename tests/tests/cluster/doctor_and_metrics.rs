//! `keylet doctor`, with each step broken in turn, and the metrics.

use std::process::Command;

use keylet_tests::pki::{Authority, Template};
use keylet_tests::{Device, Interceptor, NetworkFault, Options, Relay, clock, process, tools, wait};

use crate::control_planes::{self, SERVER_NAME};
use crate::network::IsolatedNetwork;
use crate::support::*;

const STEPS: [&str; 9] = [
    "configuration",
    "state directory",
    "clock",
    "name lookup",
    "route",
    "TCP",
    "TLS",
    "authentication",
    "permission to renew",
];

/// Asserts that every step before `step` passes, and that its message has `words`.
#[track_caller]
fn assert_fails_at(device: &Device, step: &str, words: &[&str]) {
    let output = device.run(&["doctor"]);
    assert_refused(&output, words);
    let passed = STEPS.iter().take_while(|name| **name != step).map(|name| format!("ok      {name}"));
    let shown: Vec<_> = output.stdout.lines().map(|line| line.split(':').next().unwrap()).collect();
    assert_eq!(shown, passed.chain([format!("FAILED  {step}")]).collect::<Vec<_>>());
}

fn device_with_certificate(server: keylet_tests::kubeconfig::Kubeconfig, issuer: &Authority) -> Device {
    let device = Device::default();
    plant_identity(&device, server, issuer, lasting(86_400));
    device
}

#[test]
fn a_healthy_box_passes_every_step_and_nothing_changes() {
    let plane = control_planes::kubeadm();
    for device in [Device::joined(plane), bootstrapped(plane, &plane.url())] {
        let (before, requests) = (snapshot(device.directory.path()), plane.csrs(&device.name).len());
        let output = device.run(&["doctor"]).success().mentions(&STEPS);
        assert_eq!(output.stdout.lines().filter(|line| line.starts_with("ok ")).count(), STEPS.len());
        assert!(snapshot(device.directory.path()) == before && plane.csrs(&device.name).len() == requests);
    }
}

#[test]
fn doctor_names_local_faults() {
    let device = Device::default();
    assert_fails_at(&device, "state directory", &["keylet join"]);
    device.write("state", "not a directory");
    assert_fails_at(&device, "state directory", &["state"]);
    device.configure("renewAftr: 50%");
    assert_fails_at(&device, "configuration", &["renewAfter"]);
}

#[test]
fn doctor_names_faults_between_the_box_and_the_server() {
    let plane = control_planes::kubeadm();
    let (ca, link, interceptor) =
        (plane.client_ca(), Relay::start(plane.address()), Interceptor::start(plane));

    interceptor.set_certificate(
        &ca.issue(&Template::server(&["127.0.0.1"]).valid(clock::now() - 9000..clock::now() - 8000)),
    );
    assert_fails_at(
        &device_with_certificate(plane.kubeconfig().server(&interceptor.url()), ca),
        "clock",
        &["clock says"],
    );

    let network = IsolatedNetwork::new();
    for (host, step) in [(SERVER_NAME, "name lookup"), ("127.0.0.1", "TCP")] {
        let mut device =
            device_with_certificate(plane.kubeconfig().server(&format!("https://{host}:6443")), ca);
        device.launcher = network.sandbox.launcher();
        assert_fails_at(&device, step, &[host]);
    }

    link.set(NetworkFault::Reset);
    let proxy = format!("http://{}", link.address());
    assert_fails_at(
        &device_with_certificate(plane.kubeconfig().cluster("proxy-url", proxy.as_str()), ca),
        "route",
        &[&proxy],
    );
    assert_fails_at(
        &device_with_certificate(plane.kubeconfig().cluster("tls-server-name", "wrong.example"), ca),
        "TLS",
        &["wrong.example"],
    );
    assert_fails_at(
        &device_with_certificate(plane.kubeconfig(), &Authority::new("other")),
        "authentication",
        &["401"],
    );
}

#[test]
fn a_token_that_is_refused_does_not_hide_the_next_one() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let kept = plane.kubeconfig().token(UNKNOWN_TOKEN);
    device.write("state/kept-token.kubeconfig", kept.to_string());
    device.write_bootstrap(&plane.kubeconfig().token(UNKNOWN_TOKEN));
    assert_fails_at(&device, "authentication", &["401"]);

    let good = plane.kubeconfig().token(&plane.token());
    for (in_state, in_etc) in [(&kept, &good), (&good, &kept)] {
        device.write("state/kept-token.kubeconfig", in_state.to_string());
        device.write_bootstrap(in_etc);
        device.run(&["doctor"]).success().mentions(&["the server accepts"]);
    }
}

#[test]
fn a_missing_binding_is_named_and_the_remedy_works() {
    let plane = control_planes::private(Options { auto_approve: false, ..Options::default() });
    let device = device_with_certificate(plane.kubeconfig(), plane.client_ca());
    assert_fails_at(&device, "permission to renew", &["selfnodeclient", "system:nodes"]);

    let remedy = device.run(&["doctor"]).stderr.split('`').nth(1).unwrap().to_owned();
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(remedy.split(' ').skip(1))).success();

    wait::until("a clean bill", || device.run(&["doctor"]).succeeded());
    device.run(&["rotate"]).success();
}

#[test]
fn promtool_accepts_the_metrics_and_the_file_follows_a_rotation() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure("metricsFile: keylet.prom\ncertificates: [{app: a, dir: 'odd \"dir\\'}]");
    let _daemon = device.daemon();
    device.wait_for_reason("ApprovalPending");
    device.write(
        "live.prom",
        device.run(&["status", "-o", "prometheus"]).success().mentions(&["keylet_running 1"]).stdout,
    );

    for _ in 0..2 {
        let end = device.wait_for_certificate().validity.end;
        let line = format!(
            "expiry_timestamp_seconds{{certificate=\"box\",common_name=\"{}\"}} {end}\n",
            node_user(&device)
        );
        wait::until("the file", || {
            std::fs::read_to_string(device.path("keylet.prom")).is_ok_and(|text| text.contains(&line))
        });
        device.run(&["rotate"]).success();
    }

    for file in ["live.prom", "keylet.prom"] {
        let mut check = Command::new("sh");
        check
            .args(["-c", r#""$0" check metrics < "$1""#])
            .arg(tools::promtool().unwrap())
            .arg(device.path(file));
        process::run(&mut check).success();
    }
}

#[test]
fn doctor_prints_its_steps_as_json_with_the_same_exit_code() {
    let healthy = Device::joined(control_planes::kubeadm());
    let (text, report) =
        (healthy.run(&["doctor"]).success().stdout, healthy.run(&["doctor", "-o", "json"]).success().json());
    let steps = report["steps"].as_array().unwrap();
    assert!(
        report["ok"] == true && report["problem"].is_null() && steps.len() == text.lines().count(),
        "{report:#}"
    );
    assert_eq!(steps[0], serde_json::json!({"name": "configuration", "ok": true, "detail": "valid"}));

    let report = Device::default().run(&["doctor", "-o", "json"]).exits(1).json();
    assert_eq!(
        report["steps"][1],
        serde_json::json!({"name": "state directory", "ok": false, "detail": null})
    );
    assert!(report["ok"] == false && report["problem"]["reason"] == "TokenNeeded", "{report:#}");
}
