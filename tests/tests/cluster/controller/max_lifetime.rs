//! `cluster init --max-lifetime`, on a signer that would give every certificate a year.

use keylet_tests::pki::Certificate;
use keylet_tests::{ControlPlane, Device, Options, clock, wait};
use serde_json::json;

use super::csr_builder::{Key, Request, Requester, Subject, enrol, fresh_name};
use super::{Controller, POLICY, admin, bare_options, fleet_token, join, prepared, record, token};
use crate::fleet::{fleet, wait_for_member};

const LIMIT: i64 = 3600;

fn plane(flags: &[&str]) -> (ControlPlane, Controller) {
    let options = Options { signing_duration: Options::default().signing_duration, ..bare_options() };
    let plane = prepared(options, flags);
    let controller = Controller::start(&plane, &POLICY);
    (plane, controller)
}

fn is_short(certificate: &Certificate) -> bool {
    certificate.validity.end <= clock::now() + LIMIT
}

fn with_app(device: Device) -> Device {
    device
        .configure(&format!("checkIn: 2s\ncertificates: [{{app: telemetry, dir: {}}}]", device.path("app")));
    device
}

fn wait_for_certificates(device: &Device, condition: impl Fn(&Certificate) -> bool) {
    let both = || [device.certificate(), Certificate::read(device.path("app/tls.crt").as_ref())];
    wait::until("the box's and its app's certificates", || {
        both().iter().all(|it| it.as_ref().is_some_and(&condition))
    });
}

#[test]
fn boxes_follow_the_limit_with_no_setting_and_retire_gives_the_issued_end() {
    let (plane, _controller) = &plane(&[]);
    admin(plane, &["cluster", "init", "--max-lifetime", "1h"]).exits(2).mentions(&["--recovery"]);
    admin(plane, &["cluster", "init", "--recovery", "--max-lifetime", "9m"]).exits(2).mentions(&["10m"]);
    let old = with_app(Device::default());
    join(plane, &old, &["--for", &old.name, "--identity", "device"]).success();
    let _daemon = old.daemon();
    wait_for_certificates(&old, |certificate| !is_short(certificate));
    let year_long = old.wait_for_certificate().validity.end;
    wait_for_member(plane, &old, |member| member["lastContact"].is_string());

    admin(plane, &["cluster", "init", "--recovery", "--max-lifetime", "1h"])
        .success()
        .mentions(&["issued earlier"]);

    wait_for_certificates(&old, is_short);
    admin(plane, &["cluster", "init"]).success();
    let new = with_app(Device::default());
    let node = Device::default();
    for (device, flags) in [(&new, &["--for", &new.name, "--identity", "device"][..]), (&node, &[])] {
        join(plane, device, flags).success();
        assert!(is_short(&device.wait_for_certificate()));
        assert!(!plane.csrs(&device.name).iter().any(|csr| csr.0.to_string().contains("Denied")));
    }

    // The box has reported its short certificate, but a thief could have kept the long one.
    wait_for_member(plane, &old, |member| clock::parse(member["notAfter"].as_str().unwrap()) < year_long);
    let said = fleet(plane, &["retire", &old.name]).success().stdout;
    let end = said.split_once("its apps ends at ").and_then(|(_, rest)| rest.split(' ').next());
    assert!(end.map(clock::parse) >= Some(year_long), "{said}");

    // The record keeps the end after Kubernetes has deleted the CSR.
    let end = clock::format(new.wait_for_certificate().validity.end);
    wait::until("the end to be noted", || record(plane, &new.name)["notAfter"] == end);
    plane.delete(&format!("{}/{}", keylet_tests::control_plane::CSRS, plane.csrs(&new.name)[0].name()));
    fleet(plane, &["show", &new.name]).success().mentions(&[&end]);

    admin(plane, &["cluster", "init", "--max-lifetime", "0"]).success();
    let unlimited = Device::default();
    join(plane, &unlimited, &["--for", &unlimited.name]).success();
    assert!(!is_short(&unlimited.wait_for_certificate()));
    let unheard = fresh_name();
    enrol(plane, &Subject::device(&unheard), &unheard, "device");
    admin(plane, &["cluster", "init", "--max-lifetime", "1h"]).exits(1).mentions(&[&unheard, "no check-in"]);
}

#[test]
fn the_approver_refuses_a_longer_request_or_one_without_a_lifetime_on_every_path() {
    let (plane, _controller) = &plane(&["--recovery"]);
    let (name, newcomer, key) = (fresh_name(), fresh_name(), Key::generate());
    let device = Subject::device(&name);
    enrol(plane, &device, &name, "device");
    Request::registering(&device, &key).is_approved(plane, Requester::User(&device));
    let limit = json!({"metadata": {"annotations": {"keylet/max-lifetime": LIMIT.to_string()}}});
    plane.patch("/api/v1/namespaces/kube-public/configmaps/keylet-trust", &limit);
    let (enrolment, recovery) =
        (token(plane, &["--for", &newcomer, "--identity", "device"]), fleet_token(plane));

    for (request, by, proof) in [
        (Request::of(&Subject::device(&newcomer)), Requester::Token(&enrolment), None),
        (Request::of(&device), Requester::User(&device), None),
        (Request::of(&Subject::app("camera", &name)), Requester::User(&device), None),
        (Request::of(&device), Requester::Token(&recovery), Some(&key)),
    ] {
        let lasting = |seconds| {
            let request = request.clone().with(|request| request.expiration_seconds = seconds);
            proof.into_iter().fold(request, Request::proved_by)
        };
        lasting(None).is_denied(plane, by, "at most 3600 s");
        lasting(Some(LIMIT + 1)).is_denied(plane, by, "at most 3600 s");
        lasting(Some(LIMIT)).is_approved(plane, by);
    }
}
