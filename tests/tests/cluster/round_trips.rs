//! What a join, a renewal and a check-in send: the requests and connections that a metered link pays for.
//!
//! On a busy machine a step can come too late to share a connection, so a test repeats it until it has.

use std::sync::LazyLock;

use keylet_tests::interceptor::RecordedRequest;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Process, wait};
use serde_json::json;

use crate::control_planes;
use crate::controller::{Controller, RECORDS, admin, fleet_token, long_lived, prepared, token};
use crate::fleet::wait_for_member;
use crate::support::*;

const TRUST_VERSION: &str = "GET keylet-trust metadata";

fn with_recovery() -> (ControlPlane, Controller) {
    let plane = prepared(long_lived(), &["--recovery"]);
    let controller = Controller::start(&plane, &[]);
    (plane, controller)
}

fn shared_plane() -> &'static ControlPlane {
    static PLANE: LazyLock<(ControlPlane, Controller)> = LazyLock::new(with_recovery);
    &PLANE.0
}

/// A device behind an interceptor, once it has set up recovery.
fn in_service(plane: &ControlPlane, settings: &str) -> (Interceptor, Device, Process) {
    let (interceptor, device) = (Interceptor::start(plane), Device::default());
    let token = token(plane, &["--for", &device.name, "--identity", "device"]);
    device.join(plane, &interceptor.endpoint(), &token, &["--identity", "device"]).success();
    device.configure(settings);
    let daemon = device.daemon();
    wait_for_member(plane, &device, |member| member["recovery"] == true);
    (interceptor, device, daemon)
}

/// The method, the last part of the path, and whether only metadata is asked for.
fn summary(seen: &RecordedRequest) -> String {
    let (path, accept) = (&seen.request.path, seen.request.header("accept").unwrap_or_default());
    let name = if seen.is_watch() { "watch" } else { path.rsplit('/').next().unwrap() };
    let part = if accept.contains("as=PartialObjectMetadata") { " metadata" } else { "" };
    format!("{} {name}{part}", seen.request.method)
}

/// The summaries of `requests`, one list for each connection.
fn by_connection(requests: &[RecordedRequest]) -> Vec<Vec<String>> {
    requests
        .chunk_by(|a, b| a.connection == b.connection)
        .map(|one| one.iter().map(summary).collect())
        .collect()
}

/// Renews, and returns all that was sent up to the read of `keylet-trust` after the check-in that reports it.
fn renewal(interceptor: &Interceptor, device: &Device) -> Vec<RecordedRequest> {
    let start = interceptor.seen().len();
    device.run(&["rotate"]).success();
    let new = device.certificate();
    wait::some("the check-in", || {
        let sent = interceptor.seen().split_off(start);
        let is_last = |it: &RecordedRequest| it.certificate == new && summary(it).contains("keylet-trust");
        sent.iter().any(is_last).then_some(sent)
    })
}

/// Renews until a check-in asks for no more than the version of `keylet-trust`.
fn settle(interceptor: &Interceptor, device: &Device) {
    wait::until("a short check-in", || {
        summary(renewal(interceptor, device).last().unwrap()) == TRUST_VERSION
    });
}

#[test]
fn a_pinned_join_reads_cluster_info_once_and_sends_the_token_on_one_connection() {
    let plane = control_planes::kubeadm();
    wait::until("a join without a retry", || {
        let (interceptor, device) = (Interceptor::start(plane), Device::default());
        device.join(plane, &interceptor.endpoint(), &plane.token(), &[]).success();
        let enrolment =
            ["GET api", "GET keylet-trust", "POST certificatesigningrequests metadata", "GET watch"];
        interceptor.connections() == 3
            && by_connection(&interceptor.seen()) == [&["GET cluster-info"][..], &enrolment, &["GET api"]]
    });
}

#[test]
fn a_renewal_is_reported_on_the_connection_that_proved_it() {
    let (interceptor, device, _daemon) = in_service(shared_plane(), "");
    let check_in = format!("PATCH {}", device.name);
    let expected = [
        &["POST certificatesigningrequests metadata", "GET watch"][..],
        &["GET api", &check_in, TRUST_VERSION],
    ];

    wait::until("a renewal on two connections", || {
        // A check-in within 2 s of the last one is put off for longer than the connection stays open.
        wait::until("a quiet box", || interceptor.seen().last().unwrap().at.elapsed().as_secs() >= 3);
        by_connection(&renewal(&interceptor, &device)) == expected
    });
}

#[test]
fn a_connection_that_no_check_in_takes_over_is_closed() {
    let (interceptor, device, daemon) = enrolled_behind_interceptor(control_planes::kubeadm());
    let server = format!(":{:04X} 01 ", interceptor.address().port());
    let sockets = format!("/proc/{}/net/tcp", daemon.id());

    device.run(&["rotate"]).success();

    wait::until("no open connection", || !std::fs::read_to_string(&sockets).unwrap().contains(&server));
}

#[test]
fn a_new_recovery_token_is_fetched_at_the_very_next_check_in() {
    let (plane, _controller) = &with_recovery();
    let (interceptor, device, _daemon) = in_service(plane, "");
    settle(&interceptor, &device);

    admin(plane, &["token", "rotate"]).success();
    let new = fleet_token(plane);
    device.run(&["rotate"]).success();

    wait::until("the new token", || {
        std::fs::read_to_string(device.path("state/recovery.json")).unwrap().contains(&new)
    });
}

#[test]
fn a_change_that_nothing_announces_is_found_a_few_check_ins_later() {
    let plane = shared_plane();
    let (interceptor, device, _daemon) = in_service(plane, "checkIn: 2s");
    interceptor.wait_for(1, |seen| summary(seen) == TRUST_VERSION);
    let registrations =
        || interceptor.matching(|seen| seen.creates_csr() && seen.certificate.is_some()).len();
    let before = registrations();

    plane.patch(&format!("{RECORDS}/{}", device.name), &json!({"data": {"recoveryKey": null}}));

    wait::until("the key to be sent again", || registrations() > before);
}

#[test]
fn a_request_that_was_sent_ahead_is_sent_again_if_a_gateway_ignores_it() {
    let (interceptor, device, _daemon) = in_service(shared_plane(), "");
    settle(&interceptor, &device);
    let (start, mut last) = (interceptor.seen().len(), None);
    interceptor.set_rule(move |seen| {
        let is_first = last.replace(seen.connection) != Some(seen.connection);
        if summary(seen) == TRUST_VERSION && !is_first { Action::Stall(Vec::new()) } else { Action::Forward }
    });

    device.run(&["rotate"]).success();

    wait::until("the request on a new connection", || {
        by_connection(&interceptor.seen()[start..]).contains(&vec![TRUST_VERSION.to_owned()])
    });
}

#[test]
fn the_reply_to_a_request_that_was_sent_ahead_is_not_taken_for_anothers() {
    let plane = shared_plane();
    let (interceptor, device, _daemon) = in_service(plane, "");
    settle(&interceptor, &device);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/keylet-fleet/leases/{}", device.name);
    let met_already = json!({"v": 1, "askedAtMillis": 1, "spreadSeconds": 0}).to_string();
    plane.patch(&lease, &json!({"metadata": {"annotations": {"keylet/rotate": met_already}}}));
    let start = interceptor.seen().len();

    device.run(&["rotate"]).success();

    // The box removes the request before it has read the version, and must then ask for the version again.
    let patch = format!("PATCH {}", device.name);
    wait::until("the four requests", || {
        let mut sent = interceptor.seen().into_iter().skip(start).map(|seen| summary(&seen));
        [&patch, TRUST_VERSION, &patch, TRUST_VERSION].iter().all(|next| sent.any(|it| it == *next))
    });
    assert!(plane.get(&lease)["metadata"]["annotations"]["keylet/rotate"].is_null());
}
