//! `--for` and recovery on clusters with the shape of k3s, RKE2 and k0s, where a bootstrap token is not safe.

use keylet_tests::pki::Template;
use keylet_tests::supervisor::Supervisor;
use keylet_tests::tools::RELEASES;
use keylet_tests::{clock, pki};

use super::csr_builder::*;
use super::*;
use crate::fleet::wait_for_member;
use crate::support::*;

const ACCOUNTS: &str = "/api/v1/namespaces/keylet-tokens/serviceaccounts";

/// No anonymous requests, and a client CA of its own, as in all three.
fn options() -> Options {
    Options { anonymous_auth: false, separate_client_ca: true, ..bare_options() }
}

/// Runs keylet as the administrator of the distribution. `line` is split at spaces.
fn run(cluster: &Supervisor, line: &str) -> Output {
    with_kubeconfig(&cluster.kubeconfig, &line.split(' ').collect::<Vec<_>>())
}

fn create(cluster: &Supervisor, flags: &str) -> String {
    run(cluster, &format!("token create {flags}")).success().stdout.trim().to_owned()
}

/// Runs on `device` the line that enrols it as a device, followed by `more`, and returns that line.
fn join_as_device(cluster: &Supervisor, device: &Device, more: &[&str]) -> String {
    let line = create(cluster, &format!("--for {} --identity device --print-join-command", device.name));
    device.run(&[&line.split(' ').skip(1).collect::<Vec<_>>()[..], more].concat()).success();
    line
}

/// What `token list` shows of the token for `name`.
fn listed(cluster: &Supervisor, name: &str) -> Option<Value> {
    let list = run(cluster, "token list -o json").success().json();
    list["items"].as_array().unwrap().iter().find(|item| item["for"] == name).cloned()
}

fn released_box() -> Device {
    Device { binary: Some(RELEASES[0].binary().unwrap()), ..Device::default() }
}

#[test]
fn a_named_token_enrols_its_name_and_reaches_no_supervisor() {
    let plane = &prepared(Options { signing_duration: "1h".into(), ..options() }, &[]);
    let (k3s, controller) = (&Supervisor::start(plane, "k3s1"), Controller::start(plane, &[]));

    // The token is for one name, at the supervisor too.
    let (name, other) = (fresh_name(), fresh_name());
    let made = run(k3s, &format!("token create --for {name} --ttl 2h --description spare")).success();
    let token = made.mentions(&["--identity device"]).stdout.trim().to_owned();
    assert!(!k3s.signs_for_token(&token));
    assert!(k3s.signs_for_token(&plane.token()));
    Request::of(&Subject::node(&other)).is_denied(plane, Requester::Token(&token), "name");
    Request::of(&Subject::node(&name)).is_approved(plane, Requester::Token(&token));
    Request::of(&Subject::node(&name)).is_denied(plane, Requester::Token(&token), "fleet forget");
    assert_refused(&run(k3s, &format!("token create {UNKNOWN_TOKEN} --for {other}")), &["leave TOKEN out"]);
    create(k3s, &format!("--for {other} --dry-run"));
    assert_eq!(listed(k3s, &other), None);

    // It is listed without its secret, and deleted by its id, whole, or with the name that it enrolled.
    let item = listed(k3s, &name).unwrap();
    assert_eq!(item["serviceAccount"], format!("named-{}", item["id"].as_str().unwrap()));
    assert_eq!((&item["description"], &item["identity"]), (&json!("spare"), &json!("node")));
    assert!((clock::parse(item["expires"].as_str().unwrap()) - clock::now() - 7200).abs() < 300);
    assert!(!plane.get(ACCOUNTS).to_string().contains(token.rsplit('.').next().unwrap()));
    run(k3s, &format!("fleet forget {name}")).success();
    let [whole, _] = ["whole", "by-id"].map(|name| create(k3s, &format!("--for {name}")));
    run(k3s, &format!("token delete {whole} {}", listed(k3s, "by-id").unwrap()["id"].as_str().unwrap()))
        .success();
    assert_eq!([name.as_str(), "whole", "by-id"].map(|name| listed(k3s, name)), [None, None, None]);
    wait::until("the deleted tokens to be refused", || !plane.accepts(&token) && !plane.accepts(&whole));

    // The server takes any token for ten minutes, so it is the controller that ends a shorter one.
    let brief = create(k3s, &format!("--for {other} --ttl 1s"));
    let end = clock::parse(listed(k3s, &other).unwrap()["expires"].as_str().unwrap());
    wait::until("its expiry", || clock::now() > end + 1);
    Request::of(&Subject::node(&other)).is_denied(plane, Requester::Token(&brief), "token");
    drop(controller);
    let _controller = Controller::start(plane, &[]);
    wait::until("the expired token to be deleted", || listed(k3s, &other).is_none());

    // One line joins a box. A device reaches no supervisor, while a node does.
    let device = Device::default();
    let line = join_as_device(k3s, &device, &["--keep-token"]);
    assert!(line.contains(" --token K10"), "{line}");
    let group = device.wait_for_certificate().attribute("O").map(String::from);
    assert!(!k3s.signs_for_certificate(
        &plane.client_ca().issue(&Template { organization: group, ..Template::user("device") })
    ));
    assert!(k3s.signs_for_certificate(&plane.client_ca().issue(&Template::node(&name))));
    let jwt = line.split_once("::").unwrap().1.split(' ').next().unwrap();
    assert!(snapshot(&device.state_dir()).values().any(|file| file.text.contains(jwt)));

    // A released box takes the same token from a bootstrap kubeconfig.
    let released = released_box();
    let baked =
        create(k3s, &format!("--for {} --identity device --print-bootstrap-kubeconfig", released.name));
    released.run(&["join", "--discovery-file", &released.write("baked.kubeconfig", baked)]).success();
    assert_kubectl_works(plane, &released);

    // RKE2's API port publishes no CA, so the line carries it. RKE2's own tokens join with the CA's file.
    let (rke2, [own, rke2_made]) = (&Supervisor::start(plane, "rke2r1"), [(); 2].map(|()| Device::default()));
    assert!(!rke2.signs_for_token(&create(rke2, "--for spare")));
    assert!(join_as_device(rke2, &own, &[]).contains(" --ca-data "));
    let token = plane.token_in("system:bootstrappers:rke2:default-node-token");
    let token = format!("K10{}::{token}", pki::sha256(plane.ca.pem().as_bytes()));
    let words = ["join", &rke2.front.endpoint(), "--token", &token];
    assert_refused(&rke2_made.run(&words), &["RKE2", "--ca-file"]);
    rke2_made.run(&[&words[..], &["--ca-file", plane.ca_file().to_str().unwrap()]].concat()).success();

    // k0s approves any name for every bootstrap token.
    const APPROVE_JOIN: &str = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
    let k0s = &Supervisor::start(plane, "k0s");
    plane.bind(APPROVE_JOIN, "system:bootstrappers");
    run(k0s, "cluster init --recovery").success();
    join_as_device(k0s, &Device::default(), &[]);
    Request::of(&Subject::node(&other)).is_denied(
        plane,
        Requester::Token(&fleet_token(plane)),
        "recovery key",
    );

    let approval = || {
        let report = run(k0s, "cluster check -o json").json();
        report["items"].as_array().unwrap().iter().find(|item| item["name"] == "approval").unwrap()["status"]
            .clone()
    };
    assert_eq!(approval(), "holds");

    // A binding that approves for service accounts too is found.
    plane.bind(APPROVE_JOIN, "system:serviceaccounts");
    wait::until("the refusal", || {
        run(k0s, "token create --for spare").stderr.contains("approves any node name")
    });
    assert_eq!(approval(), "fails");
    Controller::start(plane, &[]).process.wait_for_log("UNSAFE: this cluster approves any node name");
}

#[test]
fn unsafe_tokens_are_reported_and_replaced_and_boxes_recover_with_the_new_one() {
    // Without its version, the cluster is given the bootstrap tokens that the release made on k3s.
    let plane = &prepared(options(), &["--recovery"]);
    let (old, named) = (fleet_token(plane), token(plane, &["--for", "spare"]));
    let k3s = &Supervisor::start(plane, "k3s1");
    let controller = Controller::behind(plane, &k3s.front.url(), &[]);
    assert!(k3s.signs_for_token(&old) && k3s.signs_for_token(&named));

    let steps =
        ["UNSAFE", &old[..6], "token rotate", "token prune", &format!("token delete {}", &named[..6])];
    for line in ["token list", "cluster init --recovery", "token create --for other"] {
        run(k3s, line).success().mentions(&steps);
    }
    run(k3s, "cluster check").exits(1).mentions(&steps[1..]);
    controller.process.wait_for_log("unsafe on k3s");

    let mut device = released_box();
    device.configure("checkIn: 1s");
    let baked = create(k3s, &format!("--for {} --identity device --print-bootstrap-kubeconfig", device.name));
    device.run(&["join", "--discovery-file", &device.write("baked.kubeconfig", baked)]).success();
    let daemon = device.daemon();
    wait_for_member(plane, &device, |member| member["recovery"] == true);

    run(k3s, "token rotate").success();
    let new = fleet_token(plane);
    assert!(!k3s.signs_for_token(&new));
    Request::of(&Subject::device(&device.name)).is_denied(plane, Requester::Token(&new), "proof");

    // The released box reads the new token, and keeps the old one, which `prune` therefore spares.
    let reads = || {
        k3s.front
            .matching(|seen| seen.certificate.is_some() && seen.request.path.ends_with("/recovery-token"))
            .len()
    };
    let holds = |device: &Device, token: &str| {
        std::fs::read_to_string(device.path("state/recovery.json")).unwrap().contains(token)
    };
    drop(daemon);
    let (before, daemon) = (reads(), device.daemon());
    wait::until("a look at the new token", || reads() > before);
    run(k3s, "token prune").exits(1).mentions(&[&device.name]);
    daemon.terminate();
    assert!(holds(&device, &old));

    let release = device.binary.take();
    let daemon = device.daemon();
    wait::until("the old token to be pruned", || run(k3s, "token prune").stdout.contains(&old[..6]));
    run(k3s, &format!("token delete {named}")).success();
    assert!(!run(k3s, "token list").success().stderr.contains("UNSAFE"));
    assert!(!daemon.terminate().stderr.contains(new.rsplit('.').next().unwrap()));

    // Rolled back, the box renews, and leaves its recovery key and the token as they are.
    device.binary = release;
    let (before, daemon) = (device.wait_for_certificate(), device.daemon());
    device.run(&["rotate"]).success();
    assert_eq!(device.wait_for_certificate_after(&before).subject, before.subject);
    switch_off(&device, daemon);
    assert!(holds(&device, &new));

    device.binary = None;
    let last = device.wait_for_certificate();
    wait::until("its expiry", || clock::now() > last.validity.end);
    let _daemon = device.daemon();
    assert_eq!(device.wait_for_certificate_after(&last).subject, last.subject);
    assert_eq!(record(plane, &device.name)["recoveries"], "1");

    // One service-account token replaces another in the same way.
    run(k3s, "token rotate").success();
    wait::until("the second token to be pruned", || run(k3s, "token prune").stdout.contains("deleted"));
    assert!(holds(&device, &fleet_token(plane)));
    assert_eq!(plane.get(ACCOUNTS).to_string().matches("\"recovery-").count(), 1);

    // An account that is restored from its manifest has another UID, which ends its token.
    let accounts = plane.get(ACCOUNTS)["items"].as_array().unwrap().clone();
    let mut names = accounts.iter().filter_map(|account| account["metadata"]["name"].as_str());
    let (name, dead) = (names.find(|name| name.starts_with("recovery-")).unwrap(), fleet_token(plane));
    plane.delete(&format!("{ACCOUNTS}/{name}"));
    plane.create(ACCOUNTS, &json!({"metadata": {"name": name}}));
    wait::until("the check to fail", || run(k3s, "cluster check").stdout.contains("the recovery token, or"));
    run(k3s, "cluster init --recovery").success();
    assert_ne!(fleet_token(plane), dead);
}
