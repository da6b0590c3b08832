//! The procedure of docs/rotation.md, under running agents.

use std::sync::Arc;

use keylet_tests::client::{Endpoint, Traffic};
use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::pki::{self, Authority, Template};
use keylet_tests::{Component, ControlPlane, Device, Options, tls, wait};

use super::{Admin, wait_until_it_trusts_only};
use crate::control_planes;
use crate::support::*;

const STATUS: &str = "trust status";

fn member(plane: &ControlPlane, token: &str) -> (Device, Endpoint) {
    let device = Device::default();
    let proxy = Endpoint::Unix(device.directory.join("api.sock"));
    device.configure(&format!(
        "checkIn: 3s\nlocalProxy: {{listen: '{}'}}\noutputs: [{{dir: out}}]",
        proxy.listen()
    ));
    device.join(plane, &plane.endpoint(), token, &[]).success();
    (device, proxy)
}

#[test]
fn a_cluster_moves_to_another_ca_under_ten_agents_and_waits_for_an_eleventh() {
    let mut plane = control_planes::private(Options::default());
    // As kubeadm would name it: the same as the old.
    let (a, b) = (plane.ca.clone(), Arc::new(Authority::new("kubernetes")));
    let (admin, token) = (Admin::of(&plane), plane.token());
    admin.run("cluster init").success();
    let boxes: Vec<_> = (0..11).map(|_| member(&plane, &token)).collect();
    let mut daemons: Vec<_> = boxes.iter().map(|(device, _)| device.daemon()).collect();
    wait::until("all to check in", || admin.report(STATUS)["cas"][0]["issuerOf"] == 11);
    assert!(a.has_issued(&boxes[0].0.certificate().unwrap()));
    let eleventh = &boxes[10].0;
    daemons.pop();
    let traffic: Vec<_> = boxes[..10].iter().map(|(_, proxy)| Traffic::start(proxy)).collect();
    let remove_a = format!("trust remove {}", a.certificate.pin());

    plane.admin_trusts(&[&a, &b]);
    admin.run(&format!("trust add {}", admin.device.write("b.crt", b.pem()))).success();
    let report = admin.wait_for(STATUS, "distribute", &[&eleventh.name]);
    assert!(report["maySwitchServing"] == false && report["warnings"].to_string().contains(&token[..6]));
    admin.wait_for(&format!("{STATUS} --ignore {}", eleventh.name), "accept", &[&plane.url()]);

    plane.accept_clients_of(&[&a, &b]);
    let mut waiter = admin.spawn("trust status --wait", &[]);
    admin.wait_for(&format!("{STATUS} --ignore {}", eleventh.name), "switch", &[]);
    waiter.wait_for_log(&eleventh.name);
    assert!(waiter.is_running());
    let returned = eleventh.daemon();
    waiter.finish().success().mentions(&["safe (switch)"]);
    assert_refused(&admin.run(&remove_a), &[&plane.url()]);

    drop(returned);
    plane.sign_with(&b);
    plane.serve_with(&b);
    wait::until("the signer to follow its files", || {
        boxes[0].0.run(&["rotate"]).success();
        let issued = boxes[0].0.certificate().unwrap();
        b.has_issued(&issued)
    });
    admin.run("fleet rotate --all --spread 2s").success();
    admin.wait_for(STATUS, "migrate", &[&eleventh.name]);
    assert_refused(&admin.run(&remove_a), &[&eleventh.name]);
    daemons.push(eleventh.daemon());
    admin.run("trust status --wait").success().mentions(&["safe (remove)"]);

    admin.run(&remove_a).success();
    plane.accept_clients_of(&[&b]);
    admin.run("trust status --wait").success().mentions(&["safe (done)"]);
    let of_a = a.issue(&Template::user("left-behind"));
    wait::until("the server to refuse clients of A", || {
        let mut connection = tls::connect(plane.address(), &plane.serving.certificate, Some(&of_a)).unwrap();
        connection.exchange(&keylet_tests::http::Message::get("/api")).unwrap().status == 401
    });
    for (device, proxy) in &boxes {
        wait_until_it_trusts_only(device, &b);
        assert!(b.has_issued(&device.certificate().unwrap()));
        assert_eq!(proxy.user(), node_user(device));
    }
    traffic.into_iter().for_each(Traffic::assert_flawless);
    assert!(daemons.iter_mut().all(|daemon| daemon.is_running()));

    // No connection from the time of A is left to lean on.
    plane.stop_component(Component::ApiServer);
    plane.start_component(Component::ApiServer).unwrap();
    boxes.iter().for_each(|(device, proxy)| proxy.wait_for_user(&node_user(device)));
    assert_kubectl_works(&plane, eleventh);
    assert!(plane.get(CLUSTER_INFO)["data"]["kubeconfig"].as_str().unwrap().contains(&pki::base64(b.pem())));
    Device::joined(&plane);
}

#[test]
fn with_a_separate_client_ca_only_the_serving_certificate_moves() {
    let mut plane = control_planes::private(Options { separate_client_ca: true, ..Options::default() });
    let (a, b, admin) = (plane.ca.clone(), Arc::new(Authority::new("next")), Admin::of(&plane));
    admin.run("cluster init").success();
    let (device, proxy) = member(&plane, &plane.token());
    let (_daemon, certificate) = (device.daemon(), device.certificate());
    wait::until("a check-in", || admin.report(STATUS)["boxes"] == 1);

    plane.admin_trusts(&[&a, &b]);
    admin.run(&format!("trust add {}", admin.device.write("b.crt", b.pem()))).success();
    let report = admin.wait_for(STATUS, "switch", &[]);
    assert!(report["maySwitchServing"] == true && report["maySwitchSigner"] == false, "{report:#}");
    plane.serve_with(&b);
    admin.wait_for(STATUS, "remove", &[]);
    admin.run(&format!("trust remove {}", a.certificate.pin())).success();

    admin.wait_for(STATUS, "done", &[]);
    wait_until_it_trusts_only(&device, &b);
    assert_eq!((proxy.user(), device.certificate()), (node_user(&device), certificate));
}
