//! A box's single outstanding CSR when it is denied, left unsigned, deleted or interrupted.

use std::time::Duration;

use keylet_tests::clock::DAY;
use keylet_tests::control_plane::{CSRS, Csr, MANUAL_GROUP};
use keylet_tests::http::Message;
use keylet_tests::pki::{Authority, Template};
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Process, wait};

use crate::control_planes;
use crate::support::*;

on_both_releases!(manual_approval_after_restarts_takes_a_single_csr);

fn manual_approval_after_restarts_takes_a_single_csr(plane: &ControlPlane) {
    let device = Device::default();
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token_in(MANUAL_GROUP)));
    for _ in 0..3 {
        let _killed_on_drop = device.daemon();
        let problem = device.wait_for_reason("ApprovalPending");
        let csr = plane.pending_csr(&device.name);
        assert!(
            problem["remedy"].to_string().contains(&format!("kubectl certificate approve {}", csr.name()))
        );
        assert_eq!(device.status()["pendingRequest"], csr.name());
    }

    let _daemon = device.daemon();
    plane.approve(&plane.pending_csr(&device.name));

    let certificate = device.wait_for_certificate();
    let csrs = plane.csrs(&device.name);
    assert_eq!(csrs.len(), 1);
    assert_eq!(csrs[0].certificate(), Some(certificate));
}

/// A daemon that holds a good certificate and is waiting for the next.
fn renewing(plane: &ControlPlane, url: &str) -> (Device, Process, Csr) {
    let device = Device::default();
    let now = keylet_tests::clock::now();
    plant_identity(&device, plane.kubeconfig().server(url), plane.client_ca(), now - 9 * DAY..now + DAY);
    let daemon = device.daemon();
    let csr = plane.pending_csr(&device.name);
    (device, daemon, csr)
}

#[track_caller]
fn assert_next_request_succeeds(plane: &ControlPlane, device: &Device) {
    let issued = sign_next(plane, device, || lasting(30 * DAY));
    wait::until("the new certificate", || device.certificate().as_ref() == Some(&issued));
    device.wait_for_status("no problem", |status| status["state"] == "valid" && status["problem"].is_null());
}

fn a_refused_request_is_reported_and_replaced(refuse: fn(&ControlPlane, &Csr), reason: &str) {
    let plane = control_planes::manual_signing();
    let (device, _daemon, csr) = renewing(plane, &plane.url());
    let old = device.certificate();

    refuse(plane, &csr);

    assert!(device.wait_for_reason(reason)["message"].to_string().contains("ruled by the test"));
    assert_eq!(device.certificate(), old);
    assert_next_request_succeeds(plane, &device);
    assert_eq!(plane.csrs(&device.name).len(), 2);
}

#[test]
fn a_denied_request_is_reported_and_replaced() {
    a_refused_request_is_reported_and_replaced(ControlPlane::deny, "RequestDenied");
}

#[test]
fn a_failed_request_is_reported_and_replaced() {
    a_refused_request_is_reported_and_replaced(ControlPlane::fail, "RequestFailed");
}

#[test]
fn a_denial_ends_a_join() {
    let (plane, device) = (control_planes::manual_signing(), Device::default());
    let join = device.start_join(plane, &plane.endpoint(), &plane.token(), &[]);
    plane.deny(&plane.pending_csr(&device.name));
    assert_refused(&join.finish().exits(1), &["denied", "ruled by the test"]);
}

#[test]
fn an_approved_but_unsigned_request_names_the_signer_and_is_kept() {
    let plane = control_planes::manual_signing();
    let (device, _daemon, csr) = renewing(plane, &plane.url());
    device.wait_for_reason("ApprovalPending");
    assert_eq!(device.run(&["status", "-o", "json"]).success().json()["state"], "renewing");

    plane.approve(&csr);

    assert!(
        device
            .wait_for_reason("NotSigned")
            .to_string()
            .contains("kubernetes.io/kube-apiserver-client-kubelet")
    );
    let issued = sign(plane, &csr, plane.client_ca(), &Template::node(&device.name));
    wait::until("the new certificate", || device.certificate().as_ref() == Some(&issued));
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn a_deleted_request_is_made_again() {
    let plane = control_planes::manual_signing();
    let (device, _daemon, csr) = renewing(plane, &plane.url());
    plane.delete(&format!("{CSRS}/{}", csr.name()));
    assert_next_request_succeeds(plane, &device);
}

#[test]
fn a_request_cleaned_up_while_the_box_was_off_is_made_again() {
    let plane = control_planes::manual_signing();
    let (device, daemon, csr) = renewing(plane, &plane.url());
    drop(daemon);
    plane.delete(&format!("{CSRS}/{}", csr.name()));
    let _daemon = device.daemon();
    assert_next_request_succeeds(plane, &device);
}

#[test]
fn a_certificate_for_another_key_or_subject_is_never_used() {
    let plane = control_planes::manual_signing();
    let wrong_key = |_: &Csr, name: &str| plane.client_ca().issue(&Template::node(name)).certificate;
    let wrong_name = |csr: &Csr, _: &str| plane.client_ca().sign(&Template::node("other"), &csr.public_key());
    let wrong_group = |csr: &Csr, name: &str| {
        plane.client_ca().sign(&Template { organization: None, ..Template::node(name) }, &csr.public_key())
    };
    for wrong in [&wrong_key as &dyn Fn(&Csr, &str) -> _, &wrong_name, &wrong_group] {
        let (device, _daemon, csr) = renewing(plane, &plane.url());
        let old = device.certificate();
        plane.issue(&csr, &wrong(&csr, &device.name));
        device.wait_for_reason("CertificateUnusable");
        assert_eq!(device.certificate(), old);
    }
}

#[test]
fn a_rejected_candidate_is_kept_and_tried_again_without_a_new_csr() {
    let plane = control_planes::manual_signing();
    let (device, daemon, csr) = renewing(plane, &plane.url());
    let (old, next_ca) = (device.certificate(), Authority::new("next"));

    let candidate = sign(plane, &csr, &next_ca, &Template::node(&device.name));

    device.wait_for_reason("CandidateRejected");
    drop(daemon);
    // The candidate has to come from the disk now.
    plane.delete(&format!("{CSRS}/{}", csr.name()));
    let _daemon = device.daemon();
    device.wait_for_reason("CandidateRejected");
    assert_eq!(device.certificate(), old);
    assert_kubectl_works(plane, &device);

    // Trusting one more CA disturbs no other test.
    plane.directory.write("client-ca.crt", plane.client_ca().pem() + &next_ca.pem());
    wait::until("the candidate to be promoted", || device.certificate().as_ref() == Some(&candidate));
    assert!(plane.csrs(&device.name).is_empty());
}

#[test]
fn a_reply_lost_after_the_write_makes_no_second_csr() {
    let plane = control_planes::kubeadm();
    let (interceptor, mut lost) = (Interceptor::start(plane), false);
    interceptor.set_rule(move |seen| {
        if seen.creates_csr() && !std::mem::replace(&mut lost, true) {
            Action::LoseReply
        } else {
            Action::Forward
        }
    });
    let device = bootstrapped(plane, &interceptor.url());
    let _daemon = device.daemon();

    device.wait_for_certificate();

    assert!(interceptor.seen().len() > 2, "after the lost reply come a 409 or a read, and the proof");
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn the_key_is_on_disk_before_its_request_is_sent() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(|seen| if seen.creates_csr() { Action::Stall(Vec::new()) } else { Action::Forward });
    let device = bootstrapped(plane, &interceptor.url());
    let daemon = device.daemon();
    let sent = interceptor.wait_for(1, |seen| seen.creates_csr()).remove(0);
    drop(daemon);
    // The request arrives after all, when its sender is dead.
    let late = Message::request("POST", CSRS).with_json(&sent.request.json());
    plane.request_with(sent.bearer().unwrap(), late).unwrap().success();
    interceptor.forward_all();

    let _daemon = device.daemon();

    let certificate = device.wait_for_certificate();
    let csrs = plane.csrs(&device.name);
    assert_eq!((csrs.len(), csrs[0].certificate()), (1, Some(certificate)));
}

#[test]
fn retry_after_is_obeyed() {
    let plane = control_planes::kubeadm();
    let (interceptor, mut refusals) = (Interceptor::start(plane), 0..2);
    interceptor.set_rule(move |_| match refusals.next() {
        Some(_) => Action::Reply(Message::response(429, "Too many requests\n").with("Retry-After", "5")),
        None => Action::Forward,
    });
    let device = bootstrapped(plane, &interceptor.url());
    let _daemon = device.daemon();

    device.wait_for_certificate();

    for pair in interceptor.seen()[..3].windows(2) {
        assert!(pair[1].at - pair[0].at >= Duration::from_millis(4900));
    }
}

#[test]
fn server_errors_are_reported_and_retried_ever_more_slowly_without_a_write() {
    let plane = control_planes::kubeadm();
    let (interceptor, mut codes) = (Interceptor::start(plane), [500, 502, 503, 504].into_iter().cycle());
    interceptor.set_rule(move |_| Action::Reply(status_reply(codes.next().unwrap(), "etcd is unwell")));
    let device = bootstrapped(plane, &interceptor.url());
    let _daemon = device.daemon();
    assert!(device.wait_for_reason("ServerError")["message"].to_string().contains("etcd is unwell"));
    let files = snapshot(&device.state_dir());

    let tries = interceptor.wait_for(5, |_| true);

    assert!(tries[4].at - tries[0].at >= Duration::from_secs(7), "no back-off");
    assert_eq!(snapshot(&device.state_dir()), files);
    interceptor.forward_all();
    device.wait_for_certificate();
}

fn a_watch_fault_only_delays_the_certificate(fault: impl Fn() -> Action + Send + 'static) {
    let plane = control_planes::manual_signing();
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(move |seen| if seen.is_watch() { fault() } else { Action::Forward });
    let (device, _daemon, _) = renewing(plane, &interceptor.url());
    interceptor.wait_for(1, |seen| seen.is_watch());

    assert_next_request_succeeds(plane, &device);

    assert_eq!(plane.csrs(&device.name).len(), 1);
    assert!(interceptor.seen().len() < 30, "it spins");
}

const WATCH_HEAD: &[u8] =
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n";

#[test]
fn a_silent_watch_is_given_up() {
    a_watch_fault_only_delays_the_certificate(|| Action::Stall(WATCH_HEAD.into()));
}

#[test]
fn a_watch_that_breaks_in_an_event_is_survived() {
    a_watch_fault_only_delays_the_certificate(|| {
        Action::Close([WATCH_HEAD, b"40\r\n{\"type\":\"MODI"].concat())
    });
}

#[test]
fn a_watch_that_ends_in_an_error_event_is_survived() {
    let event =
        r#"{"type":"ERROR","object":{"kind":"Status","status":"Failure","reason":"Timeout","code":504}}"#;
    a_watch_fault_only_delays_the_certificate(move || Action::Reply(Message::response(200, event)));
}

#[test]
fn the_right_to_watch_is_not_needed() {
    a_watch_fault_only_delays_the_certificate(|| Action::Reply(status_reply(403, "cannot watch")));
}
