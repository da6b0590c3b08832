//! The `tokens` setting: service-account tokens that a box keeps fresh in files.

use std::path::Path;
use std::time::Duration;

use keylet_tests::interceptor::RecordedRequest;
use keylet_tests::{Action, ControlPlane, Device, Options, clock, device, process, tools, wait};
use serde_json::{Value, json};

use crate::certificates::pending;
use crate::control_planes;
use crate::support::*;

/// The last example of the manual's page: the RBAC and the admission policy.
fn apply_the_manual(plane: &ControlPlane, device: &Device) {
    let page = std::fs::read_to_string(tools::workspace().join("docs/hand-off.md")).unwrap();
    let manifests = page.rsplit("```yaml\n").next().unwrap().split("```").next().unwrap();
    plane.create("/api/v1/namespaces", &json!({"metadata": {"name": "edge"}}));
    plane.create("/api/v1/namespaces/edge/serviceaccounts", &json!({"metadata": {"name": "telemetry"}}));
    let file = device.write("manifests.yaml", manifests);
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(["apply", "--validate=false", "-f", &file]))
        .success();
}

fn review(plane: &ControlPlane, token: &str, audience: &str) -> Value {
    let review = json!({"spec": {"token": token, "audiences": [audience]}});
    plane.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"].clone()
}

fn is_request(seen: &RecordedRequest) -> bool {
    seen.request.path.ends_with("/token")
}

#[test]
fn an_app_keeps_a_token_fresh_within_the_manuals_policy() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, daemon) = enrolled_behind_interceptor(plane);
    apply_the_manual(plane, &device);
    let configure = |audience: &str| {
        device.configure(&format!(
            "checkIn: 1s\ncertificates: [{{app: telemetry, dir: app}}]\n\
             tokens: [{{serviceAccount: edge/telemetry, app: telemetry, audience: {audience}, file: run/token}}]"
        ));
    };
    let read = || std::fs::read_to_string(device.path("run/token")).ok();
    configure("broker");
    plane.approve(&pending(plane, &device, "app"));

    let first = wait::some("the token", read);
    assert_eq!(review(plane, &first, "broker")["user"]["username"], "system:serviceaccount:edge:telemetry");
    assert!(review(plane, &first, "other")["authenticated"].is_null() && !plane.accepts(&first));
    assert_eq!(mode(device.path("run/token")), 0o600);
    let asker = interceptor.matching(is_request).pop().unwrap().certificate.unwrap();
    assert_eq!(asker.attribute("CN").unwrap(), format!("keylet:app:telemetry:{}", device.name));

    // Neither a restart nor most of its life brings a request.
    assert!(!daemon.terminate().stderr.contains(&first));
    let requests = interceptor.matching(is_request).len();
    interceptor.set_skew(2400);
    let _daemon = device.daemon();
    device.wait_for_status("the later time", |status| {
        status["clockOffsetSeconds"].as_i64() < Some(-2000) && status["clockOffsetSeconds"].is_i64()
    });
    wait::holds("no request", Duration::from_secs(2), || interceptor.matching(is_request).len() == requests);

    interceptor.set_rule(|seen| {
        if is_request(seen) { Action::Reply(status_reply(500, "down")) } else { Action::Forward }
    });
    interceptor.set_skew(2900);
    device.wait_for_reason("TokenRequestFailed");
    assert_eq!(read().unwrap(), first);
    interceptor.forward_all();
    let second = wait::some("the next token", || read().filter(|token| *token != first));
    assert_eq!(review(plane, &second, "broker")["authenticated"], true);

    std::fs::remove_file(device.path("run/token")).unwrap();
    wait::some("the file again", read);

    configure("another");
    device.wait_for_status("the policy's refusal", |status| {
        device::reported(status, "TokenRequestFailed")
            .is_some_and(|entry| entry.to_string().contains("an hour at most"))
    });
    assert_eq!(review(plane, &read().unwrap(), "broker")["authenticated"], true);
}

#[test]
fn a_token_follows_its_box_to_another_cluster_with_or_without_a_daemon() {
    let clusters = [(); 2].map(|()| control_planes::private(Options::default()));
    let device = Device::default();
    device.configure(
        "certificates: [{app: telemetry, dir: app}]\n\
         tokens: [{serviceAccount: edge/telemetry, app: telemetry, audience: broker, file: token}]",
    );
    clusters.iter().for_each(|plane| apply_the_manual(plane, &device));
    let join =
        |plane: &ControlPlane| drop(device.join(plane, &plane.endpoint(), &plane.token(), &[]).success());
    let follows = |plane| {
        ControlPlane::approve(plane, &pending(plane, &device, "app"));
        wait::until("a token of this cluster", || {
            std::fs::read_to_string(device.path("token"))
                .is_ok_and(|token| review(plane, &token, "broker")["authenticated"] == true)
        });
    };
    join(&clusters[0]);
    let daemon = device.daemon();
    follows(&clusters[0]);

    join(&clusters[1]);
    follows(&clusters[1]);

    daemon.terminate();
    let minted = clock::now();
    wait::until("the token to be plainly older than the join", || clock::now() > minted + 6);
    join(&clusters[0]);
    let _daemon = device.daemon();
    follows(&clusters[0]);
}

#[test]
fn a_token_is_fetched_from_the_next_server_when_nothing_else_notices_that_the_first_is_down() {
    let plane = &control_planes::private(Options::default());
    let (first, device, mut daemon) = enrolled_behind_interceptor(plane);
    apply_the_manual(plane, &device);
    device.configure(&format!(
        "checkIn: off\nservers: [{}, https://{}]\ncertificates: [{{app: telemetry, dir: app}}]\n\
         tokens: [{{serviceAccount: edge/telemetry, app: telemetry, audience: broker, file: token}}]",
        first.url(),
        plane.endpoint()
    ));
    plane.approve(&pending(plane, &device, "app"));
    let read = || std::fs::read_to_string(device.path("token")).ok();
    wait::some("the token", read);

    first.set_rule(|_| Action::Close(Vec::new()));
    std::fs::remove_file(device.path("token")).unwrap();
    daemon.signal(process::Signal::HUP);

    wait::some("another token", read);
}

#[test]
fn an_apps_certificate_is_requested_from_the_next_server_when_nothing_else_notices_that_the_first_is_down() {
    let plane = &control_planes::private(Options::default());
    let (first, device, _daemon) = enrolled_behind_interceptor(plane);
    let servers = format!("servers: [{}, {}]", first.url(), plane.url());
    device.configure(&format!("checkIn: off\n{servers}\ncertificates: [{{app: telemetry, dir: app}}]"));
    let request = pending(plane, &device, "app");

    first.set_rule(|_| Action::Close(Vec::new()));
    device.wait_for_status("the failover", |status| status["server"] == plane.url());
    plane.approve(&request);

    wait::until("the certificate", || Path::new(&device.path("app/tls.crt")).exists());
}

#[test]
fn a_node_is_told_that_it_cannot_request_tokens() {
    let device = Device::joined(control_planes::kubeadm());
    device.configure("tokens: [{serviceAccount: default/default, audience: a, file: token}]");
    let _daemon = device.daemon();

    let warning = device.wait_for_reason("TokenRequestFailed").to_string();

    assert!(warning.contains("only for its pods") && warning.contains("`app`"), "{warning}");
    assert!(!Path::new(&device.path("token")).exists());
}
