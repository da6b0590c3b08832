//! Link certificates: a box that has missed a change of CA comes back by itself.

use std::sync::Arc;

use keylet_tests::clock::{self, YEAR};
use keylet_tests::http::Message;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{self, Authority, KeyType, Template};
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Options, Process, tls, wait};
use serde_json::json;

use super::{Admin, LINK, LINKS, openssl, sign_elsewhere, trusted_by, wait_until_it_trusts_only};
use crate::control_planes;
use crate::controller::{self, bare_options, controller_token, prepared};
use crate::support::*;

const STATUS: &str = "trust status";

fn successor() -> Arc<Authority> {
    Arc::new(Authority::new("kubernetes"))
}

/// The rest of a rollout whose new CA is published and linked, with no running box to wait for.
fn finish_rollout(plane: &mut ControlPlane, admin: &Admin, new: &Arc<Authority>) {
    let old = plane.ca.clone();
    plane.accept_clients_of(&[&old, new]);
    let probe = new.issue(&Template::user("probe"));
    let probe = admin.device.write("probe.pem", probe.certificate.pem() + &probe.key.pem());
    let status = format!("{STATUS} --probe {probe}");
    admin.wait_for(&status, "switch", &[]);
    plane.sign_with(new);
    plane.serve_with(new);
    admin.wait_for(&status, "remove", &[]);
    admin.run(&format!("trust remove {}", old.certificate.pin())).success();
    plane.accept_clients_of(&[new]);
    admin.wait_for(STATUS, "done", &[]);
}

#[test]
fn a_box_that_is_off_through_two_changes_of_ca_and_past_its_certificate_and_token_returns() {
    let mut plane = prepared(bare_options(), &["--recovery"]);
    let (a, admin) = (plane.ca.clone(), Admin::of(&plane));
    let kubeconfig = Kubeconfig::new(&plane.url(), "").cluster("insecure-skip-tls-verify", true);
    let kubeconfig =
        admin.device.write("controller", kubeconfig.token(&controller_token(&plane)).to_string());
    let _controller = admin.spawn("controller --allowed-apps=camera --kubeconfig", &[&kubeconfig]);
    let device = Device::default();
    device.configure("checkIn: 2s\noutputs: [{dir: out}]\ncertificates: [{dir: app, app: camera}]");
    let create = format!(
        "token create --for {} --identity device --ttl 45s --print-bootstrap-kubeconfig",
        device.name
    );
    device.write("bootstrap.kubeconfig", admin.run(&create).success().stdout);
    let daemon = device.daemon();
    crate::fleet::wait_for_member(&plane, &device, |member| member["recovery"] == true);
    switch_off(&device, daemon);
    let ended = device.certificate().unwrap();

    // All three have one name. The second outlasts the token and its own rollout, and ends before the box returns.
    let brief = Authority::with("kubernetes", KeyType::Ec, clock::now() - YEAR..clock::now() + 110);
    let (b, c) = (Arc::new(brief), successor());
    plane.admin_trusts(&[&a, &b, &c]);
    admin.run(&format!("trust add {}", admin.device.write("b.crt", b.pem()))).success();
    let silent = |report: &serde_json::Value| report["silentBoxes"][0].clone();
    let stranded =
        wait::some("it to be silent", || Some(silent(&admin.report(STATUS))).filter(|it| !it.is_null()));
    assert!(stranded["returnsByLink"] == false && stranded["reason"].as_str().unwrap().contains("stranded"));
    admin.wait_for(STATUS, "distribute", &[&device.name]);
    for (old, new) in [(&a, &b), (&b, &c)] {
        admin.link(old, new).success();
        finish_rollout(&mut plane, &admin, new);
    }
    let returning =
        json!({"name": device.name, "returnsByLink": true, "reason": "it can come back by a link"});
    assert_eq!(silent(&admin.report(STATUS)), returning);
    admin.run(STATUS).success().mentions(&["SILENT BOX", "it can come back by a link"]);
    let last_end = ended.validity.end.max(b.certificate.validity.end);
    wait::until("everything to end", || clock::now() > last_end);

    let _daemon = device.daemon();

    assert!(c.has_issued(&device.wait_for_certificate_after(&ended)));
    wait_until_it_trusts_only(&device, &c);
    assert_kubectl_works(&plane, &device);
    assert_eq!(controller::record(&plane, &device.name)["recoveries"], "1");
    let app = || pki::Certificate::read(device.path("app/tls.crt").as_ref());
    wait::until("the app's certificate", || app().is_some_and(|issued| c.has_issued(&issued)));
    wait::until("its check-in", || admin.report(STATUS)["cas"][0]["issuerOf"] == 1);
}

#[test]
fn an_image_on_a_shelf_enrols_with_the_old_pin_or_ca_and_then_refuses_that_ca() {
    // As kubeadm makes it: RSA, with the key in PKCS #1.
    let mut plane = control_planes::private(Options { key_type: KeyType::Rsa, ..Options::default() });
    let (a, b, c, admin) =
        (plane.ca.clone(), successor(), Arc::new(Authority::new("third")), Admin::of(&plane));
    let (token, old_pin, old_kubeconfig) = (plane.token(), plane.pin(), plane.kubeconfig());
    let by_pin = |device: &Device, endpoint: &str| {
        device.run(&["join", endpoint, "--token", &token, "--discovery-token-ca-cert-hash", &old_pin])
    };
    plane.admin_trusts(&[&a, &b, &c]);
    admin.device.write("a.pkcs8", a.key_pem());
    let key = openssl(&admin.device, "rsa -in a.pkcs8 -traditional");
    let add = format!(
        "trust add {} --link-key {}",
        admin.device.write("b.crt", b.pem()),
        admin.device.write("a.key", &key)
    );
    admin.run(&add).success().mentions(&["published a link"]);
    assert!(!admin.report(STATUS)["warnings"].to_string().contains(&token[..6]));
    plane.wait_for_signatures();
    // The pin is still published, but no longer verifies the server.
    plane.serve_with(&b);
    by_pin(&Device::default(), &plane.endpoint()).success();
    plane.serve_with(&a);
    finish_rollout(&mut plane, &admin, &b);
    admin.link(&b, &c).success();
    finish_rollout(&mut plane, &admin, &c);
    plane.wait_for_signatures();
    let links = plane.get(LINKS)["data"].to_string();
    assert!(!links.contains("PRIVATE") && links.matches("BEGIN CERTIFICATE").count() == 5, "{links}");

    let (front, [pinned, with_file, k3s, imaged]) =
        (Interceptor::start(&plane), [(); 4].map(|()| Device::default()));
    by_pin(&pinned, &plane.endpoint()).success().mentions(&["a link certificate leads to"]);
    with_file
        .run(&["join", &plane.endpoint(), "--token", &token, "--ca-file", &with_file.write("a.crt", a.pem())])
        .success();
    let cacerts = Message::response(200, c.pem());
    front.set_rule(move |seen| {
        if seen.request.path == "/cacerts" { Action::Reply(cacerts.clone()) } else { Action::Forward }
    });
    k3s.run(&[
        "join",
        &front.endpoint(),
        "--token",
        &format!("K10{}::{token}", pki::sha256(a.pem().as_bytes())),
    ])
    .success();
    imaged.configure("checkIn: off");
    imaged.write_bootstrap(&old_kubeconfig.server(&front.url()).token(&token));
    let daemon = imaged.daemon();
    imaged.wait_for_state("valid");
    for device in [&pinned, &with_file, &k3s, &imaged] {
        assert_eq!(trusted_by(device), c.pem());
    }
    assert_kubectl_works(&plane, &pinned);
    let fetches = front.matching(|seen| seen.request.path == LINKS);
    assert!(fetches.len() == 2 && !fetches.iter().any(|seen| seen.has_credential()));

    // The bootstrap kubeconfig still names the first CA, and the links still lead to the second.
    drop(daemon);
    for dropped in [&a, &b] {
        front.set_certificate(&dropped.issue(&Template::server(&["127.0.0.1"])));
        front.cut();
        let (before, _daemon) = (front.seen().len(), imaged.daemon());
        imaged.wait_for_reason("ServerUntrusted");
        wait::until("a second search for links", || front.seen().len() >= before + 2);
        assert!(
            front.seen()[before..].iter().all(|seen| seen.request.path == LINKS && !seen.has_credential())
        );
        assert_eq!(trusted_by(&imaged), c.pem());
    }
}

#[test]
fn a_box_whose_clock_is_decades_behind_follows_a_link() {
    let (mut plane, device) = (control_planes::private(Options::default()), Device::default());
    let future = clock::now() + 57 * YEAR..clock::now() + 60 * YEAR;
    let (old, new) = (plane.ca.clone(), Arc::new(Authority::with("kubernetes", KeyType::Ec, future.clone())));
    Admin::of(&plane).link(&old, &new).success();
    plane.options.serving_validity = future;
    plane.serve_with(&new);
    device.configure("checkIn: off");
    device.write_bootstrap(&Kubeconfig::new(&plane.url(), &old.pem()).token(&plane.token()));

    let _daemon = device.daemon();

    device.wait_for_state("valid");
    assert_eq!(trusted_by(&device), new.pem());
}

#[test]
fn where_anonymous_requests_are_off_the_links_come_from_the_servers_chain() {
    let options = Options {
        anonymous_auth: false,
        bootstrap_signer: false,
        separate_client_ca: true,
        ..Options::default()
    };
    let mut plane = control_planes::private(options);
    let (a, b, c, admin) = (plane.ca.clone(), successor(), successor(), Admin::of(&plane));
    admin.run("cluster init").success();
    plane.admin_trusts(&[&a, &b, &c]);
    let device = Device::default();
    device.configure("checkIn: 2s\noutputs: [{dir: out}]");
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    let daemon: Process = device.daemon();
    wait::until("a check-in", || admin.report(STATUS)["boxes"] == 1);
    let early = Device::default();
    early.configure("checkIn: off");
    early.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    switch_off(&device, daemon);
    // The first link has ended, so an ordinary verification of the chain fails.
    let ended = sign_elsewhere(&admin.device, &a, &b, LINK);
    let add = format!(
        "trust add {} --link {}",
        admin.device.write("b.crt", b.pem()),
        admin.device.write("link.crt", ended)
    );
    admin.run(&add).success();
    admin.link(&b, &c).success();
    let report = admin.wait_for(STATUS, "distribute", &[&device.name]);
    assert!(report["warnings"].to_string().contains("serving certificate's file"), "{report:#}");
    admin.run("fleet add on-a-shelf").success();
    admin.run(STATUS).mentions(&["are not waited for: on-a-shelf"]);

    let links = plane.get(LINKS)["data"]["links.pem"].as_str().unwrap().to_owned();
    let mut serve_with_links = |ca| {
        plane.serve_with(ca);
        plane.directory.write("serving.crt", plane.serving.certificate.pem() + &links);
    };
    // The links lead past the CA that the server has at first.
    serve_with_links(&b);
    let early_daemon = early.daemon();
    early_daemon.wait_for_log(&format!("a link certificate leads to {}", b.certificate.pin()));
    drop(early_daemon);
    serve_with_links(&c);
    admin.wait_for(STATUS, "remove", &[]);
    for old in [&a, &b] {
        admin.run(&format!("trust remove {}", old.certificate.pin())).success();
    }
    let mut anonymous = tls::connect(plane.address(), &plane.serving.certificate, None).unwrap();
    assert_eq!(anonymous.exchange(&Message::get(LINKS)).unwrap().status, 401);

    device.daemon().wait_for_log("a link certificate leads to");
    let _daemon = device.daemon();
    wait_until_it_trusts_only(&device, &c);
    assert_kubectl_works(&plane, &device);
    // Go and OpenSSL take keylet's own link for an ordinary intermediate.
    device.write("b.crt", b.pem());
    let kubeconfig = Kubeconfig::new(&plane.url(), &b.pem()).token(plane.admin_token());
    keylet_tests::process::run(
        plane.kubectl(device.write("by-b", kubeconfig.to_string())).args(["get", "ns"]),
    )
    .success();
    device.write("link.crt", links.split_inclusive("END CERTIFICATE-----\n").nth(3).unwrap());
    openssl(&device, "verify -CAfile b.crt link.crt");
}
