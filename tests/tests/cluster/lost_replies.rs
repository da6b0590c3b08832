//! Writes that take effect, but whose replies never arrive.

use std::collections::HashSet;
use std::fs::File;
use std::process::Command;

use keylet_tests::pki::Authority;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Options, tools, wait};
use serde_json::json;

use crate::control_planes;
use crate::controller::{admin, fleet_token, with_kubeconfig};
use crate::fleet::wait_for_member;
use crate::support::*;

/// A proxy that forwards each write, and drops the connection in place of the reply to its first copy.
fn losing_each_reply_once(plane: &ControlPlane) -> Interceptor {
    let (interceptor, mut seen_before) = (Interceptor::start(plane), HashSet::new());
    interceptor.set_rule(move |seen| {
        // A review stores nothing. A CSR is signed anew for each attempt, and has a test of its own.
        let is_write =
            seen.request.method != "GET" && !seen.request.path.ends_with("reviews") && !seen.creates_csr();
        // A Lease's patch holds the time, so it differs at each attempt.
        let mut write = seen.request.to_bytes();
        write.retain(|byte| !(seen.request.path.contains("/leases") && byte.is_ascii_digit()));
        let is_first_copy = is_write && seen_before.insert(write);
        if is_first_copy { Action::LoseReply } else { Action::Forward }
    });
    interceptor
}

fn token_ids(plane: &ControlPlane) -> Vec<String> {
    let list = admin(plane, &["token", "list", "-o", "json"]).success().json();
    list["items"].as_array().unwrap().iter().map(|item| item["id"].as_str().unwrap().into()).collect()
}

#[test]
fn a_command_whose_replies_are_lost_reports_what_it_did_and_names_every_token() {
    let (plane, host) = (&control_planes::private(Options::default()), Device::default());
    let link = losing_each_reply_once(plane);
    let kubeconfig = plane.kubeconfig().server(&link.url()).token(plane.admin_token());
    let kubeconfig = host.write("admin.kubeconfig", kubeconfig.to_string());
    let run = |line: &str| with_kubeconfig(kubeconfig.as_ref(), &line.split(' ').collect::<Vec<_>>());

    let token = run("token create").success().stdout.trim().to_owned();
    assert_eq!(token_ids(plane), [&token[..6]]);
    assert_refused(&run(&format!("token create {}.0123456789abcdef", &token[..6])), &["exists already"]);
    run(&format!("token delete {token}")).success();

    let made = run("cluster init --recovery").success().stdout;
    assert!(made.contains("created") && !made.contains("unchanged"), "{made}");
    plane.patch("/apis/rbac.authorization.k8s.io/v1/clusterroles/keylet:renew", &json!({"rules": []}));
    run("cluster init --recovery").success().mentions(&["configured"]);

    let old = fleet_token(plane);
    run("token rotate").success().mentions(&[&fleet_token(plane)[..6]]);
    run("token prune").success().mentions(&["deleted", &old[..6]]);
    assert_eq!(token_ids(plane), [&fleet_token(plane)[..6]]);

    let ca = Authority::new("next");
    run(&format!("trust add {}", host.write("next.crt", ca.pem()))).success().mentions(&["published"]);
    run(&format!("trust remove {}", ca.certificate.pin())).success();
    run("signing-key rotate").success().mentions(&["asked"]);
    run("fleet retire stolen --force").success();
    run("fleet forget stolen").success();

    // The server goes away for good just after it has stored the token.
    let (before, mut is_gone) = (token_ids(plane), false);
    link.set_rule(move |seen| match seen.request.method.as_str() {
        _ if is_gone => Action::Close(Vec::new()),
        "POST" if seen.request.path.ends_with("/secrets") => {
            is_gone = true;
            Action::LoseReply
        }
        _ => Action::Forward,
    });
    let failed = run("token create").exits(1);
    let left = token_ids(plane).into_iter().find(|id| !before.contains(id)).unwrap();
    failed.mentions(&[&format!("keylet token delete {left}")]);

    let mut unprintable = Command::new(tools::keylet().unwrap());
    unprintable
        .args(["token", "create", "abcdef.0123456789abcdef", "--kubeconfig"])
        .arg(plane.admin_kubeconfig());
    let failed = unprintable.env_clear().stdout(File::create("/dev/full").unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&failed.stderr).contains("keylet token delete abcdef"), "{failed:?}");
}

#[test]
fn a_box_whose_replies_are_lost_makes_its_node_and_lease_without_a_failure() {
    let plane = control_planes::kubeadm();
    for settings in ["node: {register: true}", "checkIn: 1h"] {
        let (link, device) = (losing_each_reply_once(plane), Device::default());
        device.join(plane, &link.endpoint(), &plane.token(), &[]).success();
        device.configure(settings);
        let daemon = device.daemon();

        wait_for_member(plane, &device, |_| true);
        if settings.starts_with("node") {
            let events = format!(
                "/api/v1/namespaces/default/events?fieldSelector=reason%3DEnrolled,involvedObject.name%3D{}",
                device.name
            );
            wait::until("one Event", || plane.get(&events)["items"].as_array().unwrap().len() == 1);
            plane.delete(&format!("/api/v1/nodes/{}", device.name));
        }
        let log = daemon.terminate().success().stderr;
        assert!(!log.contains("answered 409"), "{log}");
    }
}
