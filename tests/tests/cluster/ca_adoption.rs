//! A box adopts the CA bundle that its cluster publishes. An interceptor serves each test a bundle of its own.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use keylet_tests::http::Message;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{Authority, Template};
use keylet_tests::receiver::Receiver;
use keylet_tests::tunnel::{Protocol, Tunnel};
use keylet_tests::{Action, ControlPlane, Device, Interceptor, Process, device, wait};
use serde_json::{Value, json};

use crate::certificates::pending;
use crate::control_planes;
use crate::fleet::LEASES;
use crate::support::*;
use crate::webhooks::plain;

const OFTEN: &str = "checkIn: 1s";

/// A joined box, and an interceptor that publishes CAs to it.
struct Fixture {
    plane: &'static ControlPlane,
    interceptor: Interceptor,
    device: Device,
    published: Arc<Mutex<String>>,
    withdrawn: Arc<Mutex<String>>,
    /// The cluster's CA.
    old: String,
}

impl Fixture {
    /// The CAs are in the ConfigMap `name`.
    fn with(name: &'static str) -> Fixture {
        let plane = control_planes::kubeadm();
        let (interceptor, old) =
            (Interceptor::start(plane), std::fs::read_to_string(plane.ca_file()).unwrap());
        let published = Arc::new(Mutex::new(old.clone()));
        let withdrawn = Arc::new(Mutex::new(String::new()));
        let (pem, removed) = (published.clone(), withdrawn.clone());
        interceptor.set_rule(move |seen| {
            let pem = pem.lock().unwrap().clone();
            let data = json!({"ca.crt": pem, "kubeconfig": Kubeconfig::new("https://elsewhere", &pem).cluster_info()});
            let rollout = json!({"v": 1, "removed": *removed.lock().unwrap()}).to_string();
            let map = json!({"metadata": {"annotations": {"keylet/rollout": rollout}}, "data": data});
            match seen.request.path.ends_with(name) {
                true => Action::Reply(Message::response(200, "").with_json(&map)),
                false => Action::Forward,
            }
        });
        let device = bootstrapped(plane, &interceptor.url());
        device.configure(OFTEN);
        Fixture { plane, interceptor, device, published, withdrawn, old }
    }

    fn start(&self) -> Process {
        let daemon = self.device.daemon();
        self.device.wait_for_state("valid");
        daemon
    }

    fn publish(&self, pem: &str) {
        *self.published.lock().unwrap() = pem.into();
    }

    fn trusted_cas(&self) -> String {
        std::fs::read_to_string(self.device.path("state/ca.crt")).unwrap_or_default()
    }

    fn wait_until_trusted(&self, pem: &str) {
        wait::until("the CAs in ca.crt", || self.trusted_cas() == pem);
    }

    fn wait_for_two_more_reads(&self) {
        let is_read =
            |seen: &keylet_tests::interceptor::RecordedRequest| seen.request.path.ends_with("keylet-trust");
        self.interceptor.wait_for(self.interceptor.matching(is_read).len() + 2, is_read);
    }

    fn check_in(&self) -> Value {
        let lease =
            self.plane.try_admin(Message::get(&format!("{LEASES}/{}", self.device.name))).unwrap().json();
        serde_json::from_str(lease["metadata"]["annotations"]["keylet/check-in"].as_str().unwrap_or("null"))
            .unwrap()
    }
}

fn short_pin(pin: &str) -> &str {
    &pin[7..19]
}

fn a_box_follows_from_one_ca_to_the_next(name: &'static str) {
    let (scene, new, receiver) = (Fixture::with(name), Authority::new("kubernetes"), Receiver::start(None));
    let Fixture { device, interceptor, old, plane, .. } = &scene;
    let (baked, old_pin) = (device.write("baked.crt", old), plane.pin());
    device.write_bootstrap(
        &plane.kubeconfig().server(&interceptor.url()).ca_file(&baked).token(&plane.token()),
    );
    device.configure(&format!("{OFTEN}\noutputs: [{{dir: out}}]\nwebhooks: [{}]", plain(&receiver)));
    let daemon = scene.start();
    receiver.wait_for(1, "enrolled");

    scene.publish(&(old.clone() + &new.pem()));
    let both = format!("{},{}", short_pin(&old_pin), short_pin(&new.certificate.pin()));
    wait::until("the report", || scene.check_in()["ca"] == *both);
    assert_eq!(
        (scene.trusted_cas(), &scene.check_in()["by"]),
        (old.clone() + &new.pem(), &json!(short_pin(&old_pin)))
    );

    interceptor.set_certificate(&new.issue(&Template::server(&["127.0.0.1"])));
    scene.publish(&new.pem());
    scene.wait_until_trusted(&new.pem());
    wait::until("the output", || std::fs::read_to_string(device.path("out/ca.crt")).unwrap() == new.pem());
    assert_eq!(receiver.wait_for(2, "trust-changed")["data"]["cas"], json!([new.certificate.pin()]));

    drop(daemon);
    let _daemon = scene.start();
    device.run(&["rotate"]).success();
    assert_kubectl_works(plane, device);
    assert_eq!((scene.trusted_cas(), &std::fs::read_to_string(baked).unwrap()), (new.pem(), old));
}

#[test]
fn a_box_follows_the_small_config_map() {
    a_box_follows_from_one_ca_to_the_next("keylet-trust");
}

#[test]
fn without_the_config_map_a_box_follows_cluster_info() {
    a_box_follows_from_one_ca_to_the_next("cluster-info");
}

#[test]
fn cluster_info_is_read_once_in_an_interval_however_much_there_is_to_report() {
    let scene = Fixture::with("no such name");
    scene.device.configure("");
    let _daemon = scene.start();
    for round in 1..=3 {
        scene.interceptor.wait_for(round, |seen| seen.request.path.ends_with("keylet-trust"));
        scene.device.run(&["rotate"]).success();
    }
    assert_eq!(scene.interceptor.matching(|seen| seen.request.path.ends_with("cluster-info")).len(), 1);
    assert_eq!(scene.device.status()["warnings"], json!([]));
}

#[test]
fn a_bundle_that_is_damaged_or_does_not_verify_the_server_is_never_adopted() {
    let scene = Fixture::with("keylet-trust");
    let _daemon = scene.start();
    for (bundle, words) in [
        (Authority::new("kubernetes").pem(), "do not verify"),
        (String::new(), "no PEM certificate"),
        (scene.old[..scene.old.len() / 2].to_owned(), "cut short"),
    ] {
        scene.publish(&bundle);
        scene.device.wait_for_status(words, |status| {
            device::reported(status, "TrustNotAdopted").is_some_and(|entry| entry.to_string().contains(words))
        });
        assert_eq!(scene.trusted_cas(), scene.old);
    }
    scene.publish(&scene.old.replace('\n', "\r\n"));
    scene.device.wait_for_status("no warning", |status| status["warnings"] == json!([]));
}

#[test]
fn a_ca_that_the_operator_added_stays_until_the_cluster_has_published_and_withdrawn_it() {
    let (scene, staged, other) =
        (Fixture::with("keylet-trust"), Authority::new("next"), Authority::new("other"));
    let _daemon = scene.start();
    let edited = scene.old.clone() + &staged.pem();
    scene.device.write("state/ca.crt", &edited);
    wait::until("the report", || {
        scene.check_in()["ca"].to_string().contains(short_pin(&staged.certificate.pin()))
    });
    scene.wait_for_two_more_reads();
    assert_eq!(scene.trusted_cas(), edited);

    scene.publish(&(scene.old.clone() + &other.pem()));
    scene.wait_until_trusted(&[scene.old.clone(), other.pem(), staged.pem()].concat());
    scene.publish(&edited);
    scene.wait_until_trusted(&edited);
    scene.publish(&scene.old);
    scene.wait_until_trusted(&scene.old);

    scene.wait_for_two_more_reads();
    let files = snapshot(&scene.device.state_dir());
    wait::holds("an untouched disk", Duration::from_secs(3), || snapshot(&scene.device.state_dir()) == files);
}

#[test]
fn behind_an_https_proxy_a_box_adopts_new_cas_and_keeps_that_of_the_proxy() {
    let (scene, next, site) = (Fixture::with("keylet-trust"), Authority::new("next"), Authority::new("site"));
    let tunnel = Tunnel::start(Protocol::Connect, scene.interceptor.address());
    let (_proxy, url) = tunnel.behind_tls(&site.issue(&Template::server(&["127.0.0.1"])));
    let bootstrap = Kubeconfig::new(&scene.interceptor.url(), &(scene.old.clone() + &site.pem()));
    scene.device.write_bootstrap(&bootstrap.cluster("proxy-url", url).token(&scene.plane.token()));
    let _daemon = scene.start();

    scene.publish(&(scene.old.clone() + &next.pem()));

    scene.wait_until_trusted(&[scene.old.clone(), next.pem(), site.pem()].concat());
    scene.device.run(&["rotate"]).success();
}

#[test]
fn the_ca_of_a_further_certificate_is_reported_and_a_rotation_of_the_box_renews_it() {
    let (scene, other) = (Fixture::with("keylet-trust"), Authority::new("other"));
    let Fixture { plane, device, .. } = &scene;
    scene.publish(&(scene.old.clone() + &other.pem()));
    device.configure(&format!(
        "{OFTEN}\ncertificates: [{{signerName: example.com/web, commonName: web, usages: [server auth], dir: web}}]"
    ));
    let _daemon = scene.start();
    let template = Template { common_name: "web".into(), ..Template::server(&["web"]).valid(lasting(9000)) };

    sign(plane, &pending(plane, device, "web"), &other, &template);
    wait::until("the report", || scene.check_in()["also"] == short_pin(&other.certificate.pin()));
    assert_eq!(scene.check_in()["by"], short_pin(&plane.pin()));

    device.run(&["rotate"]).success();
    sign(plane, &pending(plane, device, "web"), &plane.ca, &template);
    wait::until("the next report", || scene.check_in()["also"].is_null());
}

#[test]
fn an_image_from_the_middle_of_a_rollout_drops_the_ca_that_was_withdrawn_meanwhile() {
    let (scene, gone) = (Fixture::with("keylet-trust"), Authority::new("gone"));
    let baked = Kubeconfig::new(&scene.interceptor.url(), &(gone.pem() + &scene.old));
    scene.device.write_bootstrap(&baked.token(&scene.plane.token()));
    *scene.withdrawn.lock().unwrap() = format!("0123456789ab,{}", short_pin(&gone.certificate.pin()));
    let _daemon = scene.start();
    scene.wait_until_trusted(&scene.old);
}

#[test]
fn joining_again_with_the_old_ca_does_not_take_the_new_one_away() {
    let scene = Fixture::with("keylet-trust");
    let both = scene.old.clone() + &Authority::new("next").pem();
    scene.publish(&both);
    let daemon = scene.start();
    scene.wait_until_trusted(&both);
    daemon.terminate();

    let (old, token) = (scene.device.write("old.crt", &scene.old), scene.plane.token());
    scene
        .device
        .run(&["join", &scene.interceptor.endpoint(), "--token", &token, "--ca-file", &old])
        .success();

    assert_eq!(scene.trusted_cas(), both);
}

#[test]
fn a_refusal_of_cluster_info_is_reported_until_the_next_read() {
    let scene = Fixture::with("cluster-info");
    scene.device.configure("");
    scene.publish(&Authority::new("kubernetes").pem());
    let _daemon = scene.start();
    // The first is read for the enrolment.
    scene.interceptor.wait_for(3, |seen| seen.request.path.ends_with("keylet-trust"));
    wait::holds("the warning", Duration::from_secs(3), || {
        device::reported(&scene.device.status(), "TrustNotAdopted").is_some()
    });
}

#[test]
fn a_box_that_trusts_forty_cas_checks_in() {
    let fixture = Fixture::with("keylet-trust");
    let _daemon = fixture.start();
    let more: String = (0..39).map(|number| Authority::new(&format!("ca-{number}")).pem()).collect();

    fixture.publish(&(fixture.old.clone() + &more));

    wait::until("one CA more than a rollout can have in the check-in", || {
        fixture.check_in()["ca"].to_string().split(',').count() == 17
    });
    assert_eq!(
        std::fs::read_to_string(fixture.device.path("state/ca.crt")).unwrap().matches("BEGIN").count(),
        40
    );
    crate::fleet::wait_for_member(fixture.plane, &fixture.device, |member| member["state"] == "healthy");
}

#[test]
fn joining_again_with_another_bundle_of_the_same_cluster_keeps_the_token() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    device.join(plane, &plane.endpoint(), &plane.token(), &["--keep-token"]).success();
    let both = device.write("both.crt", plane.ca.pem() + &Authority::new("next").pem());

    // Under its old name it would be joined already, and request nothing.
    let name = format!("{}-b", device.name);
    device
        .run(&[
            "join",
            &plane.endpoint(),
            "--token",
            &plane.token(),
            "--ca-file",
            &both,
            "--node-name",
            &name,
        ])
        .success();

    assert!(device.state_dir().join("kept-token.kubeconfig").exists());
}
