//! What neither `trust add` nor a box takes for a link, and a withdrawn CA that a stale apply has put back.

use std::sync::Arc;
use std::time::Instant;

use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::http::Message;
use keylet_tests::pki::{self, Authority, Template};
use keylet_tests::{Action, Device, Interceptor, Options, wait};
use serde_json::json;

use super::{Admin, LINK, LINKS, sign_elsewhere, trusted_by};
use crate::control_planes;
use crate::controller::find;
use crate::support::*;

const INTERMEDIATE: &str = "basicConstraints=critical,CA:TRUE";
const ORDINARY: &str = "basicConstraints=CA:FALSE\nsubjectAltName=URI:urn:keylet:link";

#[test]
fn a_box_adopts_nothing_but_a_linked_ca_that_verifies_the_server() {
    let (plane, workshop) = (control_planes::kubeadm(), Device::default());
    let [new, other] = [(); 2].map(|()| Authority::new("kubernetes"));
    let served = |pem: String| {
        Action::Reply(Message::response(200, "").with_json(&json!({"data": {"links.pem": pem}})))
    };
    let sign =
        |old: &Authority, new: &Authority, kind| sign_elsewhere(&workshop, old, new, kind) + &new.pem();
    let endless = b"HTTP/1.1 200 OK\r\n\r\n".to_vec();
    type Reply = Box<dyn Fn() -> Action + Send>;
    let cases: [(&str, Reply); 5] = [
        ("an intermediate CA", sign(&plane.ca, &new, INTERMEDIATE)),
        ("an ordinary certificate", sign(&plane.ca, &new, ORDINARY)),
        ("a link from another CA", sign(&other, &new, LINK) + &other.pem()),
        ("a link to another CA", sign(&plane.ca, &other, LINK) + &new.pem()),
        ("an endless reply", String::new()),
    ]
    .map(|(case, pem)| {
        let endless = endless.clone();
        let reply = move || {
            if pem.is_empty() {
                Action::Endless(endless.clone(), vec![b' '; 4096])
            } else {
                served(pem.clone())
            }
        };
        (case, Box::new(reply) as _)
    });
    for (case, reply) in cases {
        let (front, device) = (Interceptor::start(plane), Device::default());
        device.join(plane, &front.endpoint(), &plane.token(), &[]).success();
        front.set_certificate(&new.issue(&Template::server(&["127.0.0.1"])));
        front.set_rule(move |_| reply());
        let (before, started, _daemon) = (front.seen().len(), Instant::now(), device.daemon());

        wait::until(case, || front.seen().len() >= before + 2);

        assert!(started.elapsed().as_secs() >= 1, "{case}: it searched without a pause");
        assert!(
            front.seen()[before..].iter().all(|seen| seen.request.path == LINKS && !seen.has_credential()),
            "{case}"
        );
        assert!(device.wait_for_reason("ServerUntrusted").to_string().contains("--link-key"));
        assert_eq!(trusted_by(&device), plane.ca.pem(), "{case}");
    }
}

#[test]
fn trust_add_publishes_no_link_that_is_wrong_or_leads_back() {
    let plane = control_planes::private(Options::default());
    let (a, [b, c], admin) =
        (plane.ca.clone(), [(); 2].map(|()| Authority::new("kubernetes")), Admin::of(&plane));
    let add = |ca: &str, flag: &str, contents: &str| {
        admin.run(&format!(
            "trust add {} {flag} {}",
            admin.device.write("new.crt", ca),
            admin.device.write("given", contents)
        ))
    };
    let sign = |old: &Authority, new: &Authority, kind| sign_elsewhere(&admin.device, old, new, kind);
    let leaf = b.issue(&Template::user("someone")).certificate.pem();
    for (ca, flag, contents, cause) in [
        (b.pem(), "--link-key", c.key_pem(), "that of no published CA"),
        (b.pem(), "--link-key", a.pem(), "no PEM private key"),
        (b.pem(), "--link-key", b.key_pem(), "exactly one other"),
        (b.pem() + &c.pem(), "--link-key", a.key_pem(), "exactly one other"),
        (leaf, "--link-key", a.key_pem(), "is not a CA"),
        (b.pem(), "--link", sign(&a, &b, INTERMEDIATE), "urn:keylet:link"),
        (b.pem(), "--link", sign(&a, &b, ORDINARY), "CA:TRUE"),
        (b.pem(), "--link", sign(&c, &b, LINK), "no published CA has signed"),
        (b.pem(), "--link", sign(&a, &c, LINK), "lacks the name or the key"),
    ] {
        assert_refused(&add(&ca, flag, &contents), &[cause]);
    }
    assert!(find(&plane, LINKS).is_none() && admin.report("trust status")["cas"][1].is_null());

    add(&b.pem(), "--link", &sign(&a, &b, LINK)).success();
    let linked = plane.get(LINKS)["data"].clone();
    admin.link(&a, &b).success();
    assert_refused(&admin.link(&b, &a), &["must not lead back"]);
    assert_eq!(plane.get(LINKS)["data"], linked);
    // A link that is made late leaves a later rollout as it is.
    admin.run(&format!("trust add {}", admin.device.write("c.crt", c.pem()))).success();
    admin.link(&a, &b).success();
    assert_eq!(admin.report("trust status")["cas"][2]["role"], "new");

    // The second CA is given up, and takes its link with it.
    admin.run(&format!("trust remove {}", b.certificate.pin())).success();
    assert_eq!(plane.get(LINKS)["data"]["links.pem"], a.pem());
    assert_refused(&admin.link(&a, &b), &["withdrawn"]);
}

#[test]
fn a_stale_apply_brings_no_withdrawn_ca_back_and_a_box_can_be_linked_afterwards() {
    const TRUST: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";
    let mut plane = control_planes::private(Options { separate_client_ca: true, ..Options::default() });
    let (a, b, c, admin) =
        (plane.ca.clone(), Arc::new(Authority::new("b")), Authority::new("c"), Admin::of(&plane));
    admin.run("cluster init").success();
    plane.admin_trusts(&[&a, &b]);
    let (stranded, first) = (Device::joined(&plane), plane.get(CLUSTER_INFO));
    admin.run(&format!("trust add {}", admin.device.write("b.crt", b.pem()))).success();
    let midway = plane.get(CLUSTER_INFO);
    plane.serve_with(&b);
    admin.run(&format!("trust remove {}", a.certificate.pin())).success();

    for stale in [first, midway] {
        let annotations = json!({"keylet/rollout": stale["metadata"]["annotations"]["keylet/rollout"]});
        plane.patch(CLUSTER_INFO, &json!({"metadata": {"annotations": annotations}, "data": stale["data"]}));
        admin.wait_for("trust status", "publish", &["keylet-trust"]);
        admin
            .run(&format!("trust add {}", admin.device.write("c.crt", c.pem())))
            .success()
            .mentions(&["was withdrawn"]);
        assert_eq!(plane.get(TRUST)["data"]["ca.crt"], b.pem() + &c.pem());
        assert!(
            plane.get(CLUSTER_INFO)["data"]["kubeconfig"]
                .as_str()
                .unwrap()
                .contains(&pki::base64(b.pem() + &c.pem()))
        );
    }

    let _daemon = stranded.daemon();
    stranded.wait_for_reason("ServerUntrusted");
    assert_refused(&admin.link(&a, &b), &["append its certificate"]);
    admin
        .run(&format!("trust add b.crt --link-key {}", admin.device.write("a.pem", a.key_pem() + &a.pem())))
        .success();
    wait::until("the box to follow", || trusted_by(&stranded) == b.pem() + &c.pem());
}
