//! One configuration for every box: placeholders, a token's hook, and renewing further certificates on request.

use keylet_tests::pki::Certificate;
use keylet_tests::wait;
use serde_json::json;

use super::*;
use crate::certificates::pending;
use crate::control_planes;
use crate::controller::{Controller, POLICY, admin, join, long_lived, prepared};
use crate::fleet::wait_for_member;

#[test]
fn an_unknown_placeholder_fails_the_check_wherever_it_stands() {
    let device = Device::default();
    for (entry, key) in [
        ("volumes: [{secret: 'edge/{nmae}', dir: a}]", "secret"),
        ("tokens: [{serviceAccount: 'edge/{nmae}', audience: a, file: a}]", "serviceAccount"),
        ("certificates: [{signerName: a.io/b, commonName: 'gw-{nmae}', dir: a}]", "commonName"),
        (
            "certificates: [{signerName: a.io/b, commonName: a, organizations: ['{nmae}'], dir: a}]",
            "organizations",
        ),
        (
            "certificates: [{signerName: a.io/b, commonName: a, dnsNames: ['{nmae}.test'], dir: a}]",
            "dnsNames",
        ),
    ] {
        device.configure(entry);
        assert_refused(&device.run(&["config", "check"]), &["{nmae}", key]);
        device.configure(&entry.replace("nmae", "name"));
        device.run(&["config", "check"]).success();
    }
}

#[test]
fn a_certificates_subject_and_names_are_filled_in() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure(
        "certificates: [{signerName: a.io/b, dir: own, commonName: 'gw-{name}', organizations: ['of-{name}'], \
         dnsNames: ['{name}.edge.test']}]",
    );
    let _daemon = device.daemon();

    let request =
        keylet_tests::pki::from_base64(pending(plane, &device, "own").0["spec"]["request"].as_str().unwrap());
    let mut openssl = device.program(keylet_tests::tools::openssl().unwrap());
    openssl.args(["req", "-noout", "-text", "-in", &device.write("own.csr", request)]);
    let expected = ["gw-NAME", "of-NAME", "DNS:NAME.edge.test"].map(|it| it.replace("NAME", &device.name));
    keylet_tests::process::run(&mut openssl).success().mentions(&expected.each_ref().map(String::as_str));
}

#[test]
fn a_token_follows_a_label_which_the_box_remembers_and_its_hook_runs() {
    let grant = ["--grant", "serviceaccounts/token:edge/{label:team}"];
    let (plane, device) = (&prepared(long_lived(), &grant), Device::default());
    let _controller = Controller::start(plane, &grant);
    let hook = format!("[sh, -c, 'cp $KEYLET_TOKEN_FILE {}']", device.path("copy"));
    let tokens = format!(
        "tokens: [{{serviceAccount: 'edge/{{label:team}}', audience: a, file: token, onChange: {hook}}}]"
    );
    device.configure(&format!("checkIn: 1s\n{tokens}"));
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    let daemon = device.daemon();
    let wait_for_account = |team: &str| {
        wait::until("the hook's copy", || {
            let token = fs::read_to_string(device.path("copy")).ok().filter(|it| !it.is_empty());
            let review = json!({"spec": {"token": token.unwrap_or("none".into()), "audiences": ["a"]}});
            let status = &plane.create("/apis/authentication.k8s.io/v1/tokenreviews", &review)["status"];
            status["user"]["username"] == *format!("system:serviceaccount:edge:{team}")
        });
    };
    wait_for_warning(&device, "keylet fleet label");

    for team in ["red", "blue"] {
        plane.create("/api/v1/namespaces/edge/serviceaccounts", &json!({"metadata": {"name": team}}));
        admin(plane, &["fleet", "label", "--overwrite", &device.name, &format!("team={team}")]).success();
        wait_for_account(team);
    }

    drop(daemon);
    ["token", "copy"].iter().for_each(|file| fs::remove_file(device.path(file)).unwrap());
    device.configure(&format!("checkIn: off\n{tokens}"));
    let _daemon = device.daemon();
    wait_for_account("blue");
}

#[test]
fn further_certificates_are_renewed_on_request_from_the_box_or_the_centre() {
    let (plane, device) = (&prepared(long_lived(), &[]), Device::default());
    let _controller = Controller::start(plane, &POLICY);
    device.configure(
        "checkIn: 1s\ncertificates: [{app: telemetry, dir: telemetry}, {app: camera, dir: camera}]",
    );
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    assert_refused(&device.run(&["rotate", "--app", "camera"]), &["keylet run"]);
    let _daemon = device.daemon();
    let of_app = |app: &str| Certificate::read(device.path(&format!("{app}/tls.crt")).as_ref());
    let all = || Some([device.certificate()?, of_app("telemetry")?, of_app("camera")?]);
    assert_refused(&device.run(&["rotate", "--app", "radar"]), &["radar"]);

    for (line, renewed) in [
        ("rotate --app camera", [false, false, true]),
        ("rotate --all", [true; 3]),
        ("fleet rotate --app telemetry", [false, true, false]),
        ("fleet rotate --all-certificates", [true; 3]),
        ("fleet rotate", [true, false, false]),
    ] {
        let (before, words) = (wait::some("the certificates", all), Vec::from_iter(line.split(' ')));
        if words[0] == "fleet" {
            wait::for_a_later_timestamp();
            admin(plane, &[&words[..], &[&device.name, "--spread", "0s"]].concat()).success();
            wait_for_member(plane, &device, |member| member["rotationRequested"] == false);
        } else {
            device.run(&words).success();
        }
        let changed = || all().map(|now| std::array::from_fn(|index| now[index] != before[index]));
        wait::until(line, || changed() == Some(renewed));
    }
}
