//! Enrolling again with a token after the certificate has expired or is rejected, or the cluster was rebuilt.

use keylet_tests::clock::{self, DAY, HOUR};
use keylet_tests::pki::Authority;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, NetworkFault, Relay, wait};

use crate::control_planes;
use crate::support::*;

on_both_releases!(an_outage_that_outlasts_the_certificate_ends_with_the_kept_token);

fn an_outage_that_outlasts_the_certificate_ends_with_the_kept_token(plane: &ControlPlane) {
    let (link, device, token) = (Relay::start(plane.address()), Device::default(), plane.token());
    device.join(plane, &link.address().to_string(), &token, &["--keep-token"]).success();
    link.set(NetworkFault::Reset);
    let old = device.wait_for_certificate();
    let mut daemon = device.daemon();
    assert_eq!(device.status()["wayBack"], true);

    device.wait_for_state("expired");
    device.run(&["status"]).exits(1);
    link.set(NetworkFault::None);

    let new = device.wait_for_certificate_after(&old);
    assert_kubectl_works(plane, &device);
    assert!(daemon.is_running());
    let csr = plane.csrs(&device.name).into_iter().find(|csr| csr.certificate().as_ref() == Some(&new));
    assert_eq!(csr.unwrap().username(), token_user(&token));
}

#[test]
fn a_box_that_was_off_past_its_expiry_enrols_without_showing_the_dead_certificate() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    let device = bootstrapped(plane, &interceptor.url());
    let validity = clock::now() - 30 * DAY..clock::now() - HOUR;
    let dead =
        plant_identity(&device, plane.kubeconfig().server(&interceptor.url()), plane.client_ca(), validity);
    assert_eq!(device.status()["state"], "expired");

    let _daemon = device.daemon();

    device.wait_for_certificate_after(&dead);
    assert!(interceptor.matching(|seen| seen.certificate.as_ref() == Some(&dead)).is_empty());
}

#[test]
fn with_no_valid_certificate_or_token_the_daemon_waits_for_a_new_token() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let validity = clock::now() - 30 * DAY..clock::now() - HOUR;
    let dead = plant_identity(&device, plane.kubeconfig(), plane.client_ca(), validity);
    let mut daemon = device.daemon();
    device.wait_for_reason("TokenNeeded");
    assert_eq!(device.status()["wayBack"], false);

    device.write_bootstrap(&plane.kubeconfig().token(UNKNOWN_TOKEN));
    device.wait_for_reason("TokenRejected");
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));

    device.wait_for_certificate_after(&dead);
    assert!(daemon.is_running());
}

#[test]
fn after_a_rebuild_of_the_cluster_the_old_pair_is_kept_until_the_token_works() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let old = plant_identity(&device, plane.kubeconfig(), &Authority::new("former"), lasting(30 * DAY));
    device.write_bootstrap(&plane.kubeconfig().token(UNKNOWN_TOKEN));
    let _daemon = device.daemon();

    device.wait_for_state("rejected");
    device.run(&["status"]).exits(1);
    assert_eq!(device.certificate().as_ref(), Some(&old));

    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    device.wait_for_certificate_after(&old);
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_transient_401_does_not_discard_the_identity() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, daemon) = enrolled_behind_interceptor(plane);
    let (certificate, mut refusals) = (device.certificate(), 0..2);
    drop(daemon);
    let before = interceptor.seen().len();
    interceptor.set_rule(move |_| {
        refusals.next().map_or(Action::Forward, |_| Action::Reply(status_reply(401, "Unauthorized")))
    });

    let _daemon = device.daemon();

    interceptor.wait_for(before + 3, |_| true);
    device.wait_for_status("calm", |status| status["state"] == "valid" && status["problem"].is_null());
    assert_eq!(device.certificate(), certificate);
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn after_a_missed_ca_change_no_credential_is_sent_until_the_operator_supplies_the_new_ca() {
    let (before, after) = (control_planes::kubeadm(), control_planes::like_k3s());
    let (address, device) = (Relay::start(before.address()), Device::default());
    device.join(before, &address.address().to_string(), &before.token(), &["--keep-token"]).success();
    let (old, unknown) = (device.wait_for_certificate(), Interceptor::start(after));
    address.redirect(unknown.address());
    let _daemon = device.daemon();

    device.wait_for_reason("ServerUntrusted");
    assert_only_asks_for_links(&unknown.seen());

    device.write_bootstrap(&after.kubeconfig().server(&address.url()).token(&after.token()));
    device.wait_for_certificate_after(&old);
    wait::until("the new CA", || {
        std::fs::read_to_string(device.path("state/ca.crt")).unwrap().contains(&after.ca.pem())
    });
    assert_kubectl_works(after, &device);
}

#[test]
fn a_running_daemon_notices_a_rejection_at_its_next_check_in() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, _daemon) = enrolled_behind_interceptor(plane);
    let old = device.wait_for_certificate();
    let requests = interceptor.seen().len();
    device.configure("checkIn: 5s");
    interceptor.wait_for(requests + 2, |_| true);

    let refused = Some(old.clone());
    interceptor.set_rule(move |seen| {
        if seen.certificate == refused {
            Action::Reply(status_reply(401, "Unauthorized"))
        } else {
            Action::Forward
        }
    });

    device.wait_for_certificate_after(&old);
}
