//! `keylet cluster init` takes each kind of bare cluster to one in which boxes enrol and renew.

use keylet_tests::{Action, Component, Interceptor, Version, clock, pki, process};

use super::csr_builder::*;
use super::*;
use crate::support::*;

#[test]
fn init_the_controller_and_the_printed_line_give_a_rotating_box() {
    let (plane, device) = (managed(), Device::default());

    join(plane, &device, &[]).success();

    let (first, _daemon) = (device.wait_for_certificate(), device.daemon());
    assert_eq!(first.attribute("CN"), Some(node_user(&device).as_str()));
    device.wait_for_certificate_after(&first);
    assert_kubectl_works(plane, &device);
}

#[test]
fn init_says_so_if_its_server_is_not_the_one_that_is_published() {
    let init =
        |server: &str| admin(managed(), &["cluster", "init", "--dry-run", "--server", server]).success();

    init("api.elsewhere.test:6443").mentions(&["--server is ignored", "edit configmap cluster-info"]);
    assert!(!init(&managed().endpoint()).stderr.contains("ignored"));
}

#[test]
fn a_device_enrols_checks_in_and_renews_under_the_same_subject() {
    let (plane, device) = (managed(), Device::default());

    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();

    let (first, _daemon) = (device.wait_for_certificate(), device.daemon());
    assert_eq!(first.attribute("CN"), Some(format!("keylet:device:{}", device.name).as_str()));
    let member = crate::fleet::wait_for_member(plane, &device, |member| member["recovery"] == true);
    assert_eq!((&member["identity"], &member["wayBack"]), (&json!("device"), &json!(true)));
    assert_eq!(device.wait_for_certificate_after(&first).subject, first.subject);
}

#[test]
fn one_baked_in_kubeconfig_enrols_each_box_of_an_image_once() {
    let (plane, stem) = (managed(), fresh_name());
    let flags = [
        "token",
        "create",
        "--for",
        &format!("{stem}-*"),
        "--identity=device",
        "--print-bootstrap-kubeconfig",
    ];
    let baked = admin(plane, &flags).success().stdout;
    let boot = |number: u32| {
        let device = Device::named(&format!("{stem}-{number}"));
        device.write("bootstrap.kubeconfig", &baked);
        (device.daemon(), device)
    };

    let [(daemon, first), (_daemon, second)] = [boot(1), boot(2)];
    for device in [&first, &second] {
        let user = format!("keylet:device:{}", device.name);
        assert_eq!(device.wait_for_certificate().attribute("CN"), Some(user.as_str()));
    }

    let (_daemon, twin) = boot(1);
    assert!(twin.wait_for_reason("RequestDenied")["message"].as_str().unwrap().contains("fleet forget"));
    assert!(
        kubectl_user(&mut plane.kubectl(twin.path("bootstrap.kubeconfig"))).starts_with("system:bootstrap:")
    );

    // The token in the image still works and is of no use to a box that has expired, which recovers.
    crate::fleet::wait_for_member(plane, &first, |member| member["recovery"] == true);
    drop(daemon);
    let last = first.wait_for_certificate();
    wait::until("its expiry", || clock::now() > last.validity.end);
    let _daemon = first.daemon();
    first.wait_for_certificate_after(&last);
}

#[test]
fn the_controller_refuses_flags_that_it_cannot_follow() {
    let host = Device::default();
    for flag in ["--controllers=signer", "--serving-ip-ranges=10.0.0.0", "--allowed-apps=a:b"] {
        host.run(&["controller", flag]).exits(2);
    }
    assert_refused(&host.run(&["controller", "--api-server=https://127.0.0.1:1"]), &["signing-key rotate"]);
}

#[test]
fn the_real_scheduler_keeps_its_lease_across_rotations() {
    let (plane, host) = (managed(), Device::default());
    host.configure(&format!("outputs: [{{dir: {}}}]", host.path("out")));
    join(plane, &host, &["--for", &host.name, "--identity", "system:kube-scheduler"]).success();
    let (_daemon, kubeconfig) = (host.daemon(), host.path("out/exec.kubeconfig"));
    wait::until("the output", || Path::new(&kubeconfig).exists());
    let mut scheduler = Process::start(plane.tool("kube-scheduler").args([
        "--secure-port=0",
        "--leader-elect-lease-duration=120s",
        "--leader-elect-renew-deadline=100s",
        "--kubeconfig",
        &kubeconfig,
    ]));
    let lease = || find(plane, "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-scheduler");
    let first = wait::some("its lease", lease)["spec"].clone();

    // It renews after the end of the certificate that it started with, and of the next.
    let second = host.wait_for_certificate_after(&host.wait_for_certificate());
    let last = wait::some("a renewal after two certificates", || {
        assert!(scheduler.is_running(), "{}", scheduler.log_tail());
        let spec = lease()?["spec"].clone();
        (clock::parse(spec["renewTime"].as_str()?) > second.validity.end).then_some(spec)
    });

    for member in ["holderIdentity", "acquireTime", "leaseTransitions"] {
        assert_eq!(last[member], first[member]);
    }
}

#[test]
fn init_is_idempotent_prints_what_it_applies_and_changes_only_its_own() {
    const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
    let (plane, host) = (&control_planes::private(bare_options()), Device::default());
    let init = |flags: &[&str]| admin(plane, &[&["cluster", "init"], flags].concat()).success().stdout;
    let foreign = plane.create(ROLES, &json!({"metadata": {"name": "keylet:renew"}}));
    let info = plane.get(CLUSTER_INFO);

    let manifests = init(&["--recovery", "--dry-run"]);
    assert!(!manifests.contains("\"Secret\"") && !manifests.contains("\"kubeconfig\""));
    assert_eq!(find(plane, "/api/v1/namespaces/keylet-fleet"), None);
    assert_refused(&admin(plane, &["token", "rotate"]), &["--recovery"]);

    let first = init(&[]);
    assert!(first.contains("ClusterRole keylet:renew left alone"), "{first}");
    assert_eq!((plane.get(&format!("{ROLES}/keylet:renew")), plane.get(CLUSTER_INFO)), (foreign, info));
    assert_eq!(init(&[]), first.replace("created", "unchanged"));
    let trust = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";
    assert_eq!(plane.get(trust)["data"]["ca.crt"], plane.ca.pem());

    // Its rights are put right, and a CA that is being rolled out stays.
    let own = plane.get(&format!("{ROLES}/keylet:controller"))["rules"].clone();
    plane.patch(&format!("{ROLES}/keylet:controller"), &json!({"rules": []}));
    let rolling = plane.patch(trust, &json!({"data": {"ca.crt": plane.ca.pem().repeat(2)}}));
    assert_eq!(init(&[]).matches("configured").count(), 1);
    assert_eq!(
        (&plane.get(&format!("{ROLES}/keylet:controller"))["rules"], plane.get(trust)),
        (&own, rolling)
    );

    plane.delete(&format!("{ROLES}/keylet:renew"));
    let file = host.write("keylet.yaml", manifests);
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(["apply", "-f", &file])).success();
    admin(plane, &["token", "rotate"]).success();
    assert!(init(&["--recovery"]).lines().all(|line| line.ends_with(" unchanged")));
}

#[test]
fn a_cluster_of_k3s_shape_is_joined_and_recovered() {
    let options = Options { anonymous_auth: false, separate_client_ca: true, ..bare_options() };
    let plane = &prepared(options, &["--recovery"]);
    let (_controller, k3s, ca) = (Controller::start(plane, &[]), Interceptor::start(plane), plane.ca.pem());
    k3s.set_rule(move |seen| match seen.request.path.as_str() {
        "/cacerts" => Action::Reply(Message::response(200, ca.clone())),
        _ => Action::Forward,
    });
    let [own, k3s_made] = [(); 2].map(|()| Device::default());
    let kubeconfig =
        own.write("k3s.yaml", plane.kubeconfig().server(&k3s.url()).token(plane.admin_token()).to_string());
    admin(plane, &["token", "create", "--print-join-command"])
        .success()
        .mentions(&["--print-bootstrap-kubeconfig"]);

    let create = ["token", "create", "--print-join-command", "--for", &own.name, "--identity", "device"];
    let line = with_kubeconfig(kubeconfig.as_ref(), &create).success().mentions(&["--token K10"]).stdout;
    own.run(&line.split_whitespace().skip(1).collect::<Vec<_>>()).success();
    let token = plane.token_in("system:bootstrappers:k3s:default-node-token");
    let token = format!("K10{}::{token}", pki::sha256(plane.ca.pem().as_bytes()));
    k3s_made.run(&["join", &k3s.endpoint(), "--token", &token]).success();

    let (first, _daemon) = (k3s_made.wait_for_certificate(), k3s_made.daemon());
    assert_eq!(first.issuer, plane.client_ca().certificate.subject);
    let daemon = own.daemon();
    crate::fleet::wait_for_member(plane, &own, |member| member["recovery"] == true);
    drop(daemon);
    let last = own.wait_for_certificate();
    k3s_made.wait_for_certificate_after(&first);
    wait::until("its expiry", || clock::now() > last.validity.end);
    let _daemon = own.daemon();
    own.wait_for_certificate_after(&last);
    assert_kubectl_works(plane, &own);
}

#[test]
fn the_oldest_release_works_and_retire_says_what_it_cannot_enforce() {
    let plane = &prepared(Options { version: Version::OLDEST, ..bare_options() }, &["--recovery"]);
    let (_controller, device, name) = (Controller::start(plane, &POLICY), Device::default(), fresh_name());
    join(plane, &device, &["--for", &device.name]).success();
    let (node, narrow, key) = (Subject::node(&device.name), Subject::device(&name), Key::generate());
    let usages = vec!["digital signature", "key encipherment", "server auth"];
    let serving = Request { usages, ..Request::serving(&node, &["10.8.0.2"]) };
    serving.is_approved(plane, Requester::User(&node));
    // Newer releases do not let a node so much as submit this.
    Request { subject: Subject::node(&name), ..serving.clone() }.is_denied(
        plane,
        Requester::User(&node),
        "subject",
    );
    enrol(plane, &narrow, &name, "device");
    Request::registering(&narrow, &key).is_approved(plane, Requester::User(&narrow));
    Request::of(&narrow).proved_by(&key).is_approved(plane, Requester::Token(&fleet_token(plane)));

    admin(plane, &["fleet", "retire", &device.name]).success().mentions(&["older than", "STILL RENEW"]);
    admin(plane, &["fleet", "retire", &name]).success().mentions(&["older than", "read and write"]);

    serving.is_denied(plane, Requester::User(&node), "retired");
    for request in [
        Request::of(&narrow),
        Request::of(&Subject::app("camera", &name)),
        Request::registering(&narrow, &key),
    ] {
        request.is_denied(plane, Requester::User(&narrow), "retired");
    }
    // Where nothing else approves renewals, keylet's objection counts.
    plane.stop_component(Component::ControllerManager);
    Request::of(&node).is_denied(plane, Requester::User(&node), "retired");
    let unparsable = Request { trailer: "x".into(), ..Request::of(&node) };
    for request in [unparsable, Request::of(&Subject::node("another"))] {
        request.is_denied(plane, Requester::User(&node), "retired");
    }
    admin(plane, &["fleet", "forget", &name]).success();
}
