//! A box on the reference link: a round trip of 3 s, 2 KB/s and 5 % loss. And links that forget connections.

use std::sync::LazyLock;
use std::time::Duration;

use keylet_tests::client::LocalProxy;
use keylet_tests::http::Message;
use keylet_tests::link::{Link, Quality, SERVER};
use keylet_tests::pki::Authority;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Options, clock, wait};
use serde_json::{Value, json};

use crate::control_planes;
use crate::controller::{Controller, admin, bare_options, find, prepared, token};
use crate::fleet::LEASES;
use crate::support::*;

/// TCP's retransmissions make the time vary widely, so this only turns a hang into a failure.
const PATIENCE: Duration = Duration::from_secs(900);

/// A cluster with recovery, whose certificates outlast the slow link's exchanges.
fn plane() -> &'static ControlPlane {
    static PLANE: LazyLock<(ControlPlane, Controller)> = LazyLock::new(|| {
        let plane = prepared(Options { signing_duration: "24h".into(), ..bare_options() }, &["--recovery"]);
        let controller = Controller::start(&plane, &[]);
        (plane, controller)
    });
    &PLANE.0
}

/// A box that has joined while its link was still fast.
fn joined(settings: &str) -> (Link, Device) {
    let link = Link::to(plane().address());
    let device = link.sandbox.device();
    device.join(plane(), SERVER, &token(plane(), &["--for", &device.name]), &[]).success();
    device.configure(settings);
    (link, device)
}

#[track_caller]
fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(wait::poll(PATIENCE, || condition().then_some(())).is_some(), "waited in vain for {what}");
}

fn lease(device: &Device) -> Value {
    find(plane(), &format!("{LEASES}/{}", device.name)).unwrap_or_default()
}

fn check_in(device: &Device) -> Value {
    serde_json::from_str(
        lease(device)["metadata"]["annotations"]["keylet/check-in"].as_str().unwrap_or("null"),
    )
    .unwrap()
}

#[test]
fn a_pinned_join_ends_on_the_reference_link_with_800_tokens_in_cluster_info() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(|seen| match seen.request.path.contains("cluster-info") {
        true => Action::Edit(Box::new(|reply| {
            let mut info = reply.json();
            (0..800).for_each(|id| info["data"][format!("jws-kubeconfig-{id:06}")] = json!("x".repeat(85)));
            reply.with_body(info.to_string())
        })),
        false => Action::Forward,
    });
    let link = Link::to(interceptor.address());
    link.set(Quality::REFERENCE);
    let device = link.sandbox.device();

    let mut join = device.start_join(plane, SERVER, &plane.token(), &["--timeout", "0"]);

    eventually("the join", || !join.is_running());
    join.finish().success();
}

#[test]
fn a_box_renews_adopts_a_ca_and_checks_in_on_the_reference_link() {
    let (link, device) = joined("");
    let (old, next) = (device.wait_for_certificate(), Authority::new("next"));
    admin(plane(), &["trust", "add", &device.write("next.crt", next.pem())]).success();
    link.set(Quality::REFERENCE);
    let _daemon = device.daemon();

    let mut rotate = device.spawn(&["rotate", "--timeout", "0"]);

    eventually("the renewal", || !rotate.is_running());
    rotate.finish().success();
    let new = device.wait_for_certificate_after(&old);
    eventually("a check-in with the new certificate and the new CA", || {
        let reported = check_in(&device);
        reported["end"] == new.validity.end
            && reported["ca"].to_string().contains(&next.certificate.pin()[7..19])
    });
}

#[test]
fn a_box_recovers_on_the_reference_link() {
    let (link, device) = joined("");
    let daemon = device.daemon();
    device.wait_for_status("the means to recover", |status| status["recovery"] == true);
    daemon.terminate();
    // As if it had been off for longer than its certificate lasts.
    std::fs::remove_dir_all(device.path("state/pki")).unwrap();
    let server = plane().kubeconfig().server(&format!("https://{SERVER}"));
    let ended =
        plant_identity(&device, server, plane().client_ca(), clock::now() - 9000..clock::now() - 8000);
    link.set(Quality::REFERENCE);

    let _daemon = device.daemon();

    eventually("a new certificate", || device.certificate().is_some_and(|current| current != ended));
}

#[test]
fn a_node_returns_after_an_outage_on_the_reference_link() {
    let (link, device) = joined("node: {register: true, heartbeat: 5s}");
    let (_daemon, node) = (device.daemon(), format!("/api/v1/nodes/{}", device.name));
    let is_ready = || {
        let conditions = find(plane(), &node).unwrap_or_default()["status"]["conditions"].clone();
        conditions
            .as_array()
            .into_iter()
            .flatten()
            .any(|one| one["type"] == "Ready" && one["status"] == "True")
    };
    wait::until("the Node", is_ready);
    link.set(Quality::DOWN);
    device.wait_for_reason("ServerUnreachable");
    // As the node lifecycle controller would.
    let unknown = json!({"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}});
    plane().patch(&format!("{node}/status"), &unknown);

    link.set(Quality::REFERENCE);

    eventually("the Node's return", is_ready);
    for _ in 0..3 {
        let before = lease(&device)["spec"]["renewTime"].clone();
        eventually("a heartbeat", || lease(&device)["spec"]["renewTime"] != before);
    }
}

/// `docs/promises.md` multiplies this by the attempts in a day.
#[test]
fn a_failed_attempt_sends_under_3_kb() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    let link = Link::to(interceptor.address());
    let device = link.sandbox.device();
    device.join(plane, SERVER, &plane.token(), &[]).success();
    device.configure("node: {register: true}");
    let daemon = device.daemon();
    device.wait_for_status("contact", |status| status["lastContact"].is_string());
    interceptor.set_rule(|_| Action::Reply(status_reply(503, "overloaded")));
    let (bytes, requests) = (link.sent_by_box(), interceptor.seen().len());

    let _rotate = device.spawn(&["rotate"]);
    interceptor.wait_for(requests + 12, |_| true);
    drop(daemon);

    let each = (link.sent_by_box() - bytes) / (interceptor.seen().len() - requests);
    println!("{each} bytes an attempt");
    assert!((500..3000).contains(&each), "{each} bytes an attempt");
}

#[test]
fn heartbeats_that_get_no_answer_are_shown_although_the_server_can_be_reached() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, _daemon) = enrolled_behind_interceptor(plane);
    interceptor.set_rule(|seen| match seen.request.path.contains("/nodes") {
        true => Action::Close(Vec::new()),
        false => Action::Forward,
    });

    device.configure("checkIn: off\nnode: {register: true}");

    assert!(device.wait_for_reason("NodeFailed")["message"].to_string().contains("broke off"));
}

#[test]
fn a_reply_that_drips_is_given_up() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(|_| Action::Drip(b"HTTP/1.1 200 OK\r\nContent-Length: 9999\r\n\r\n".to_vec()));
    let device = bootstrapped(plane, &interceptor.url());
    let _daemon = device.daemon();
    assert!(device.wait_for_reason("ServerUnreachable")["message"].to_string().contains("no whole answer"));
}

#[test]
fn the_proxy_repeats_a_read_on_a_new_connection_and_risks_no_write_on_an_idle_one() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (interceptor, token) = (Interceptor::start(plane), plane.token());
    let kubeconfig = plane.kubeconfig().server(&interceptor.url()).token(&token);
    let proxy =
        LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", kubeconfig.to_string())]);
    let forget_connections = || {
        let open = interceptor.connections();
        interceptor.set_rule(move |seen| {
            if seen.connection < open { Action::Stall(Vec::new()) } else { Action::Forward }
        });
    };
    proxy.send(&Message::get("/api")).success();

    forget_connections();
    proxy.send(&Message::get("/api")).success();

    forget_connections();
    let requests = interceptor.seen().len();
    wait::holds("an idle proxy", Duration::from_secs(3), || interceptor.seen().len() == requests);
    assert_eq!(proxy.user(), token_user(&token));
    assert_eq!(interceptor.matching(|seen| seen.request.method == "POST").len(), 1);
}
