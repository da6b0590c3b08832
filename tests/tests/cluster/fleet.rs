//! Check-ins, and `keylet fleet`.

use std::time::Duration;

use keylet_tests::interceptor::Action;
use keylet_tests::process::Output;
use keylet_tests::{ControlPlane, Device, Options, clock, wait};
use serde_json::{Value, json};

use crate::control_planes;
use crate::support::*;

pub const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";

pub fn fleet(plane: &ControlPlane, args: &[&str]) -> Output {
    let kubeconfig = plane.admin_kubeconfig();
    Device::default().run(&[&["fleet"], args, &["--kubeconfig", kubeconfig.to_str().unwrap()]].concat())
}

fn members(plane: &ControlPlane) -> Vec<Value> {
    fleet(plane, &["list", "-o", "json"]).success().json()["items"].as_array().unwrap().clone()
}

#[track_caller]
pub fn wait_for_member(plane: &ControlPlane, device: &Device, condition: impl Fn(&Value) -> bool) -> Value {
    wait::some("the box in the fleet", || {
        members(plane).into_iter().find(|member| member["name"] == *device.name && condition(member))
    })
}

/// The Lease of a box that reported `facts`.
fn plant(plane: &ControlPlane, name: &str, facts: Value, problem: Option<&str>) {
    let annotations = json!({"keylet/check-in": facts.to_string(), "keylet/problem": problem});
    let mut lease = json!({"metadata": {"name": name, "annotations": annotations}});
    lease["metadata"]["annotations"].as_object_mut().unwrap().retain(|_, value| !value.is_null());
    plane.create(LEASES, &lease);
}

fn reports_at_start_and_on_change(plane: &ControlPlane) {
    let device = Device::joined(plane);
    let _daemon = device.daemon();
    let first = wait_for_member(plane, &device, |_| true);
    assert_eq!((&first["wayBack"], &first["problem"]), (&json!(false), &Value::Null));
    assert_eq!(first["version"], env!("CARGO_PKG_VERSION"));

    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    wait_for_member(plane, &device, |member| {
        let identity = &device.status()["identity"];
        member["wayBack"] == true
            && member["notAfter"] == identity["notAfter"]
            && member["renewAt"] == identity["renewAt"]
    });
    let nodes = plane.get(&format!("/api/v1/nodes?fieldSelector=metadata.name%3D{}", device.name));
    assert_eq!(nodes["items"], json!([]), "no Node unless asked for");
}

#[test]
fn a_box_reports_at_start_and_on_change() {
    reports_at_start_and_on_change(control_planes::kubeadm());
}

#[test]
fn a_box_reports_to_the_oldest_release() {
    reports_at_start_and_on_change(control_planes::oldest());
}

#[test]
fn a_problem_is_reported_and_withdrawn_and_reports_recur() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure("checkIn: 2s\noutputs: [{dir: out, onChange: [/bin/false]}]");
    let _daemon = device.daemon();
    wait_for_member(plane, &device, |member| member["problem"]["reason"] == "HookFailed");

    device.configure("checkIn: 2s");

    let well = wait_for_member(plane, &device, |member| member["problem"].is_null());
    wait_for_member(plane, &device, |member| member["lastContact"].as_str() > well["lastContact"].as_str());
    let last = device.status()["lastContact"].as_str().map(clock::parse).unwrap();
    device.wait_for_status("a later contact", |status| {
        status["lastContact"].as_str().map(clock::parse) > Some(last + 2)
    });
}

#[test]
fn a_kubelets_fields_are_left_alone_and_no_other_box_can_write_the_record() {
    let plane = control_planes::kubeadm();
    let (device, other) = (Device::joined(plane), Device::joined(plane));
    let spec = json!({"holderIdentity": device.name, "leaseDurationSeconds": 40, "renewTime": "2020-01-01T00:00:00.000000Z"});
    plane.create(
        LEASES,
        &json!({"metadata": {"name": device.name, "annotations": {"theirs": "x"}}, "spec": spec}),
    );
    let _daemon = device.daemon();

    wait_for_member(plane, &device, |_| true);

    let lease = plane.get(&format!("{LEASES}/{}", device.name));
    assert_eq!((&lease["spec"], &lease["metadata"]["annotations"]["theirs"]), (&spec, &json!("x")));
    let mut forge = plane.kubectl(other.kubeconfig());
    forge.args(["annotate", "lease", "-n", "kube-node-lease", &device.name, "keylet/problem=forged"]);
    keylet_tests::process::run(&mut forge).exits(1).mentions(&["Forbidden"]);
}

#[test]
fn a_refused_report_does_not_disturb_renewal() {
    let (interceptor, device, _daemon) = enrolled_behind_interceptor(control_planes::kubeadm());
    interceptor.set_rule(|seen| match seen.request.path.contains("/leases") {
        true => Action::Reply(status_reply(403, "no leases here")),
        false => Action::Forward,
    });
    device.configure("");
    device.run(&["rotate"]).success();

    device.wait_for_reason("CheckInFailed");
    let status = device.status();
    assert_eq!((&status["state"], &status["problem"]), (&json!("valid"), &Value::Null));
    device.run(&["rotate"]).success();
}

#[test]
fn with_check_in_off_nothing_is_reported() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure("checkIn: off");
    let _daemon = device.daemon();
    device.run(&["rotate"]).success();
    wait::holds("no record", Duration::from_secs(4), || {
        members(plane).iter().all(|member| member["name"] != *device.name)
    });
}

#[test]
fn a_box_renews_once_when_asked_and_a_typing_error_asks_nobody() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure("checkIn: 2s");
    let (_daemon, old) = (device.daemon(), device.wait_for_certificate());
    wait_for_member(plane, &device, |_| true);
    assert_refused(&fleet(plane, &["rotate", &device.name, "no-such-box"]), &["no-such-box", "fleet list"]);
    assert_eq!(wait_for_member(plane, &device, |_| true)["rotationRequested"], false);

    fleet(plane, &["rotate", &device.name]).success();

    device.wait_for_certificate_after(&old);
    wait_for_member(plane, &device, |member| member["rotationRequested"] == false);
    wait::holds("one renewal", Duration::from_secs(5), || plane.csrs(&device.name).len() == 2);
}

#[test]
fn the_whole_fleet_is_listed_by_urgency_across_pages_and_renews_spread_out() {
    let (plane, now) = (control_planes::private(Options::default()), clock::now());
    let facts = |at: i64, renew: i64, end: i64| json!({"v": 1, "at": now + at, "every": 3600, "end": now + end, "renew": now + renew, "back": 0, "agent": "0.1.0", "later": 1});
    (0..210)
        .for_each(|number| plant(&plane, &format!("a-{number}"), facts(0, 50_000, 90_000 + number), None));
    plant(&plane, "w-silent", facts(-20_000, 50_000, 90_000), None);
    plant(
        &plane,
        "x-troubled",
        facts(0, 50_000, 90_000),
        Some(&format!("HookFailed: \x1b[2J{}", "x".repeat(200_000))),
    );
    plant(&plane, "y-overdue", facts(-9000, -8000, 90_000), None);
    plant(&plane, "z-expired", facts(-9000, -8000, -10), None);
    plane.create(LEASES, &json!({"metadata": {"name": "a-kubelet"}}));

    let listed = members(&plane);
    let column =
        |key: fn(&Value) -> &Value| listed[..5].iter().map(|member| key(member).clone()).collect::<Value>();
    assert_eq!(listed.len(), 214);
    assert_eq!(
        column(|member| &member["name"]),
        json!(["z-expired", "y-overdue", "x-troubled", "w-silent", "a-0"])
    );
    assert_eq!(
        column(|member| &member["problem"]["reason"]),
        json!(["Expired", "Overdue", "HookFailed", "Silent", null])
    );
    let table = fleet(&plane, &["list"]).success().mentions(&["WAY BACK", "z-expired"]);
    assert!(!table.stdout.contains('\x1b'));

    let device = Device::joined(&plane);
    device.configure("checkIn: 1s");
    let _daemon = device.daemon();
    wait_for_member(&plane, &device, |_| true);
    fleet(&plane, &["rotate", "--all", "--spread", "36500d"]).success();
    assert!(members(&plane).iter().all(|member| member["rotationRequested"] == true));
    // One certificate in 65,536 has the first place in the spread, so this one is ruled out.
    if !keylet_tests::pki::sha256(&device.wait_for_certificate().der).starts_with("0000") {
        wait::holds("its turn has not come", Duration::from_secs(4), || plane.csrs(&device.name).len() == 1);
    }
    fleet(&plane, &["rotate", "--all", "--spread", "2s"]).success();
    wait::until("its renewal", || plane.csrs(&device.name).len() == 2);
}
