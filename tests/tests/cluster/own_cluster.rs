//! A box keeps to its own cluster, servers and CAs, even when its files or the network offer others.

use std::time::Duration;

use keylet_tests::client::LocalProxy;
use keylet_tests::clock::{self, DAY, HOUR};
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{Authority, Template};
use keylet_tests::tunnel::{Protocol, Tunnel};
use keylet_tests::{Action, Device, Interceptor, NetworkFault, Relay, wait};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

#[test]
fn a_renewal_fails_over_from_a_server_that_answers_404_to_everything() {
    let plane = control_planes::kubeadm();
    let (good, bad, device) = (Relay::start(plane.address()), Interceptor::start(plane), Device::default());
    bad.set_rule(|_| Action::Reply(status_reply(404, "no such thing")));
    device.configure(&format!("servers: [{}, {}]", good.url(), bad.url()));
    device.write_bootstrap(&plane.kubeconfig().server(&good.url()).token(&plane.token()));
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    let old = device.wait_for_certificate();
    good.set(NetworkFault::Reset);
    let _rotate = device.spawn(&["rotate"]);
    bad.wait_for(1, |seen| seen.creates_csr());

    good.set(NetworkFault::None);

    device.wait_for_certificate_after(&old);
}

#[test]
fn an_outage_does_not_move_a_box_to_the_cluster_of_its_bootstrap_kubeconfig() {
    let (home, other) = (control_planes::kubeadm(), control_planes::like_k3s());
    let (link, device) = (Relay::start(home.address()), bootstrapped(other, &other.url()));
    let certificate =
        plant_identity(&device, home.kubeconfig().server(&link.url()), home.client_ca(), lasting(30 * DAY));
    link.set(NetworkFault::Reset);
    let _daemon = device.daemon();
    device.wait_for_reason("ServerUnreachable");

    // Long enough for the other cluster's 401s to count as steady.
    wait::holds("a valid identity", Duration::from_secs(35), || device.status()["state"] == "valid");

    assert_eq!(device.certificate(), Some(certificate));
    assert!(other.csrs(&device.name).is_empty());
}

#[test]
fn a_token_goes_only_to_its_own_cluster() {
    let (former, next) = (control_planes::kubeadm(), control_planes::like_k3s());
    let (interceptor, device) = (Interceptor::start(former), bootstrapped(next, &next.url()));
    let validity = clock::now() - DAY..clock::now() - HOUR;
    let dead =
        plant_identity(&device, former.kubeconfig().server(&interceptor.url()), former.client_ca(), validity);

    let _daemon = device.daemon();

    device.wait_for_certificate_after(&dead);
    assert!(interceptor.matching(|seen| seen.bearer().is_some()).is_empty());
}

#[test]
fn the_token_of_a_cluster_that_was_left_is_not_shown_to_the_next() {
    let (former, next) = (control_planes::like_k3s(), control_planes::kubeadm());
    let (interceptor, device) = (Interceptor::start(next), bootstrapped(former, &former.url()));
    let daemon = device.daemon();
    device.wait_for_state("valid");
    device.join(next, &interceptor.endpoint(), &next.token(), &[]).success();
    daemon.terminate();
    let (joined, before) = (device.wait_for_certificate(), interceptor.seen().len());
    interceptor.set_rule(|_| Action::Reply(status_reply(401, "Unauthorized")));

    let _daemon = device.daemon();

    // Once it is rejected, the box tries every fallback that it has.
    device.wait_for_state("rejected");
    let asked = interceptor.seen().len();
    interceptor.wait_for(asked + 2, |_| true);
    assert!(interceptor.seen()[before..].iter().all(|seen| seen.bearer().is_none()));
    assert_eq!(device.certificate(), Some(joined));
}

#[test]
fn a_box_that_a_bootstrap_kubeconfig_moves_drops_the_recovery_token_of_its_former_cluster() {
    let (former, next) = (control_planes::like_k3s(), control_planes::kubeadm());
    let device = bootstrapped(next, &next.url());
    let dead = plant_identity(
        &device,
        former.kubeconfig(),
        former.client_ca(),
        clock::now() - DAY..clock::now() - HOUR,
    );
    let key = user_pair(former, "recovery").key.pem();
    let recovery = json!({"version": 1, "key": key, "identity": "node", "nodeName": device.name, "token": UNKNOWN_TOKEN});
    device.write("state/recovery.json", recovery.to_string());
    assert_eq!(device.status()["recovery"], true);

    let _daemon = device.daemon();

    device.wait_for_certificate_after(&dead);
    let left = std::fs::read_to_string(device.path("state/recovery.json")).unwrap();
    assert!(left.contains("PRIVATE KEY") && !left.contains(UNKNOWN_TOKEN));
}

#[test]
fn damage_to_another_file_does_not_undo_a_join() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let dead = plant_identity(
        &device,
        plane.kubeconfig(),
        plane.client_ca(),
        clock::now() - DAY..clock::now() - HOUR,
    );
    device.write("state/recovery.json", "");
    device.configure("checkIn: off");
    let _daemon = device.daemon();
    device.wait_for_state("expired");

    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();

    assert_eq!(device.status()["state"], "valid");
    device.run(&["rotate"]).success();
    assert_ne!(device.certificate(), Some(dead));
}

#[test]
fn after_a_ca_edit_that_breaks_the_https_proxy_the_last_good_endpoint_is_used() {
    let plane = control_planes::kubeadm();
    let tunnel = Tunnel::start(Protocol::Connect, plane.address());
    let (_proxy, url) = tunnel.behind_tls(&plane.ca.issue(&Template::server(&["127.0.0.1"])));
    let device = Device::default();
    device.write_bootstrap(&plane.kubeconfig().cluster("proxy-url", url).token(&plane.token()));
    let _daemon = device.daemon();
    device.wait_for_state("valid");

    device.write("state/ca.crt", Authority::new("wrong").pem());

    device.wait_for_reason("NewServerUnusable");
    device.run(&["rotate"]).success();
}

#[test]
fn the_ca_file_that_a_kubelets_kubeconfig_names_is_followed() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, next) = (Interceptor::start(plane), Device::default(), Authority::new("next"));
    let file = device.write("elsewhere/ca.crt", plane.ca.pem());
    plant_identity(
        &device,
        plane.kubeconfig().server(&interceptor.url()).ca_file(&file),
        plane.client_ca(),
        lasting(DAY),
    );
    device.configure("checkIn: off");
    let _daemon = device.daemon();
    let held = || std::fs::read_to_string(device.path("state/ca.crt")).unwrap_or_default();
    wait::until("the first CA", || held() == plane.ca.pem());
    device.wait_for_status("a contact", |status| !status["lastContact"].is_null());

    interceptor.set_certificate(&next.issue(&Template::server(&["127.0.0.1"])));
    device.write("elsewhere/ca.crt", next.pem());

    wait::until("the next CA", || held() == next.pem());
}

#[test]
fn a_ca_that_was_dropped_is_not_trusted_again_from_the_bootstrap_kubeconfig() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, daemon) = enrolled_behind_interceptor(plane);
    drop(daemon);
    let successor = Authority::new("successor");
    interceptor.set_certificate(&successor.issue(&Template::server(&["127.0.0.1"])));
    device.write("state/ca.crt", successor.pem());
    device.run(&["rotate"]).success();
    interceptor.set_certificate(&plane.serving);
    let requests = interceptor.seen().len();

    let _daemon = device.daemon();

    device.wait_for_reason("ServerUntrusted");
    assert_only_asks_for_links(&interceptor.seen()[requests..]);
}

#[test]
fn the_proxy_falls_back_to_its_last_good_credential_only_on_an_unchanged_endpoint() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let unverified = Kubeconfig::new(&plane.url(), "").cluster("insecure-skip-tls-verify", true);
    let source = device.write("source", unverified.clone().token(&token).to_string());
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source]);
    assert_eq!(proxy.user(), token_user(&token));

    device.write("source", unverified.token(UNKNOWN_TOKEN).to_string());
    wait::holds("the last good token", Duration::from_secs(2), || proxy.user() == token_user(&token));

    device.write("source", plane.kubeconfig().token(UNKNOWN_TOKEN).to_string());
    wait::until("the unverified endpoint to be let go", || proxy.user().starts_with("HTTP 401"));
}

#[test]
fn a_pending_join_does_not_block_the_renewal_of_the_existing_identity() {
    let (home, other) = (control_planes::kubeadm(), control_planes::manual_signing());
    let device = Device::joined(home);
    device.configure("renewAfter: 40s");
    let _daemon = device.daemon();
    let join = device.start_join(other, &other.endpoint(), &other.token(), &[]);
    other.pending_csr(&device.name);
    let certificate = device.wait_for_certificate();

    assert_refused(&device.run(&["rotate"]), &["a join is under way"]);

    assert_refused(&join.finish(), &["given up"]);
    device.wait_for_certificate_after(&certificate);
    assert_kubectl_works(home, &device);
}
