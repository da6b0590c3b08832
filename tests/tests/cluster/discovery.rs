//! How `join` comes to trust a server, and that no token leaves before it does.

use keylet_tests::control_plane::{CLUSTER_INFO, TOKEN_GROUP};
use keylet_tests::http::Message;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{self, Authority, Template};
use keylet_tests::{Action, ControlPlane, Device, Interceptor};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

/// `cluster-info` holding `kubeconfig`, signed as one who knows `token` could sign it.
fn signed_cluster_info(kubeconfig: &str, token: &str) -> Message {
    let encode = |bytes: &[u8]| pki::base64(bytes).replace('+', "-").replace('/', "_").replace('=', "");
    let (id, secret) = token.split_once('.').unwrap();
    let header = encode(format!(r#"{{"alg":"HS256","kid":"{id}"}}"#).as_bytes());
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, secret.as_bytes());
    let mac = ring::hmac::sign(&key, format!("{header}.{}", encode(kubeconfig.as_bytes())).as_bytes());
    let signature = format!("{header}..{}", encode(mac.as_ref()));
    let data = json!({"kubeconfig": kubeconfig, format!("jws-kubeconfig-{id}"): signature});
    Message::response(200, "").with_json(&json!({"kind": "ConfigMap", "apiVersion": "v1", "data": data}))
}

fn serve(interceptor: &Interceptor, path: &'static str, reply: Message) {
    interceptor.set_rule(move |seen| {
        if seen.request.path.starts_with(path) { Action::Reply(reply.clone()) } else { Action::Forward }
    });
}

#[track_caller]
fn assert_join_refused_without_a_token_sent(
    plane: &ControlPlane,
    interceptor: &Interceptor,
    token: &str,
    words: &[&str],
) {
    let device = Device::default();
    assert_refused(&device.join(plane, &interceptor.endpoint(), token, &["--timeout", "15s"]), words);
    assert!(!interceptor.seen().is_empty() && interceptor.matching(|seen| seen.has_credential()).is_empty());
    assert_eq!(device.certificate(), None);
}

#[test]
fn one_matching_pin_among_several_is_enough() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (flag, other) = ("--discovery-token-ca-cert-hash", Authority::new("other").certificate.pin());
    let upper_case = format!("sha256:{}", plane.pin()[7..].to_uppercase());
    device
        .run(&["join", &plane.endpoint(), "--token", &plane.token(), flag, &other, flag, &upper_case])
        .success();
}

#[test]
fn a_signature_that_is_not_there_yet_is_waited_for() {
    let plane = control_planes::kubeadm();
    let (interceptor, device) = (Interceptor::start(plane), Device::default());
    let token = format!("{}.{}", pki::random_hex(6), pki::random_hex(16));
    let join = device.start_join(plane, &interceptor.endpoint(), &token, &[]);
    interceptor.wait_for(2, |seen| seen.request.path.contains("cluster-info"));
    assert!(interceptor.matching(|seen| seen.has_credential()).is_empty());

    plane.create_token(&token, TOKEN_GROUP);

    join.finish().success().mentions(&["signature"]);
}

#[test]
fn without_a_pin_only_kubeadms_unsafe_flag_helps() {
    let plane = control_planes::kubeadm();
    let (interceptor, device) = (Interceptor::start(plane), Device::default());
    let (endpoint, token) = (interceptor.endpoint(), plane.token());
    let join = ["join", &endpoint, "--token", &token];

    assert_refused(&device.run(&join), &["--discovery-token-ca-cert-hash", "kubeadm token create"]);
    assert_eq!(interceptor.connections(), 0);

    device.run(&[&join[..], &["--discovery-token-unsafe-skip-ca-verification"]].concat()).success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_server_that_only_repeats_the_real_cluster_info_gets_no_token() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    interceptor.set_certificate(&Authority::new("kubernetes").issue(&Template::server(&["127.0.0.1"])));
    assert_join_refused_without_a_token_sent(plane, &interceptor, &plane.token(), &["certificate"]);
}

#[test]
fn a_ca_added_beside_the_pinned_one_is_not_trusted() {
    let plane = control_planes::kubeadm();
    let (interceptor, token, added) = (Interceptor::start(plane), plane.token(), Authority::new("added"));
    interceptor.set_certificate(&added.issue(&Template::server(&["127.0.0.1"])));
    let kubeconfig = Kubeconfig::new(&plane.url(), &(added.pem() + &plane.ca.pem())).cluster_info();
    serve(&interceptor, CLUSTER_INFO, signed_cluster_info(&kubeconfig, &token));
    assert_join_refused_without_a_token_sent(plane, &interceptor, &token, &["certificate"]);
}

#[test]
fn the_verified_fetch_must_agree_with_the_first() {
    let plane = control_planes::kubeadm();
    let (interceptor, token) = (Interceptor::start(plane), plane.token());
    let bundle = plane.ca.pem() + &Authority::new("added").pem();
    let first = signed_cluster_info(&Kubeconfig::new(&plane.url(), &bundle).cluster_info(), &token);
    let mut unverified = false;
    interceptor.set_rule(move |_| {
        unverified = !unverified;
        if unverified { Action::Reply(first.clone()) } else { Action::Forward }
    });
    assert_join_refused_without_a_token_sent(plane, &interceptor, &token, &["verified"]);
}

#[test]
fn a_node_posing_as_the_server_gets_no_token() {
    let plane = control_planes::kubeadm();
    let (interceptor, token) = (Interceptor::start(plane), plane.token());
    interceptor.set_certificate(
        &plane.ca.issue(&Template { names: vec!["127.0.0.1".into()], ..Template::node("a") }),
    );

    let device = Device::default();
    assert_refused(
        &device.join(plane, &interceptor.endpoint(), &token, &["--timeout", "15s"]),
        &["system:nodes"],
    );
    device.write_bootstrap(&plane.kubeconfig().server(&interceptor.url()).token(&token));
    let _daemon = device.daemon();
    device.wait_for_reason("ServerUntrusted");

    assert!(interceptor.matching(|seen| seen.has_credential()).is_empty());
}

#[test]
fn only_server_and_ca_are_taken_from_a_fetched_kubeconfig() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, token) = (Interceptor::start(plane), Device::default(), plane.token());
    let (trap, marker) = (Interceptor::start(plane), device.path("plugin-ran"));
    let exec =
        json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "touch", "args": [marker]});
    let kubeconfig =
        plane.kubeconfig().cluster("proxy-url", format!("http://{}", trap.address())).user("exec", exec);
    serve(&interceptor, CLUSTER_INFO, signed_cluster_info(&kubeconfig.to_string(), &token));

    device.join(plane, &interceptor.endpoint(), &token, &[]).success();

    assert_kubectl_works(plane, &device);
    assert!(trap.connections() == 0 && !std::fs::exists(marker).unwrap());
}

#[test]
fn a_ca_file_joins_a_cluster_without_signed_discovery_and_with_a_client_ca_of_its_own() {
    let (plane, device) = (control_planes::like_k3s(), Device::default());
    let (endpoint, token) = (plane.endpoint(), plane.token());
    assert_refused(&device.join(plane, &endpoint, &token, &["--timeout", "15s"]), &["--ca-file"]);

    device
        .run(&["join", &endpoint, "--token", &token, "--ca-file", &device.write("ca.crt", plane.ca.pem())])
        .success();

    assert_ne!(device.certificate().unwrap().issuer, plane.ca.certificate.subject);
    assert_kubectl_works(plane, &device);
    device.run(&["rotate"]).success();
}

#[test]
fn a_discovery_file_names_server_and_ca() {
    let (plane, device) = (control_planes::like_k3s(), Device::default());
    let file = device.write("discovery", plane.kubeconfig().cluster_info());
    device.run(&["join", "--discovery-file", &file, "--token", &plane.token()]).success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_discovery_file_may_hold_the_token_too() {
    let (plane, device) = (control_planes::like_k3s(), Device::default());
    let file = device.write("discovery", plane.kubeconfig().token(&plane.token()).to_string());
    device.run(&["join", "--discovery-file", &file]).success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_discovery_url_is_verified_with_the_systems_roots() {
    let (plane, device) = (control_planes::like_k3s(), Device::default());
    let (site, public_ca) = (Interceptor::start(plane), Authority::new("public"));
    site.set_certificate(&public_ca.issue(&Template::server(&["127.0.0.1"])));
    serve(&site, "/cluster.yaml", Message::response(200, plane.kubeconfig().cluster_info()));
    let (url, token) = (format!("{}/cluster.yaml", site.url()), plane.token());
    let join = ["join", "--discovery-file", &url, "--token", &token];
    assert_refused(&device.run(&[&join[..], &["--timeout", "15s"]].concat()), &["certificate"]);

    let roots = device.write("roots.pem", public_ca.pem());
    let device = device.with_env("SSL_CERT_FILE", &roots);
    device.run(&join).success();

    assert_kubectl_works(plane, &device);
    assert!(site.matching(|seen| seen.has_credential()).is_empty());
}

#[test]
fn a_k3s_token_carries_its_own_pin() {
    let (plane, device) = (control_planes::like_k3s(), Device::default());
    let (k3s, token) = (Interceptor::start(plane), plane.token());
    serve(&k3s, "/cacerts", Message::response(200, plane.ca.pem()));
    let join = |pem: &str| {
        device.run(&[
            "join",
            &k3s.endpoint(),
            "--token",
            &format!("K10{}::{token}", pki::sha256(pem.as_bytes())),
        ])
    };

    assert_refused(&join("another CA"), &[]);
    assert!(k3s.matching(|seen| seen.has_credential()).is_empty());

    join(&plane.ca.pem()).success();
    assert_kubectl_works(plane, &device);
}
