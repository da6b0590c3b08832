//! `keylet proxy` forwards every kind of API request: watches, large bodies and upgrades.

use std::io::Read;

use keylet_tests::client::{Endpoint, LocalProxy, Stream, Traffic, reviewed_user, self_review};
use keylet_tests::http::{self, Connection, Message};
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::{Action, ControlPlane, Device, Interceptor, NetworkFault, Relay, pki, wait};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

fn proxy_for(kubeconfig: &Kubeconfig) -> (LocalProxy, Device) {
    let device = Device::default();
    (LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", kubeconfig.to_string())]), device)
}

fn admin_proxy(plane: &ControlPlane, url: &str) -> (LocalProxy, Device) {
    proxy_for(&plane.kubeconfig().server(url).token(plane.admin_token()))
}

/// The path of the ConfigMaps of a new namespace.
fn new_collection(plane: &ControlPlane) -> String {
    let name = pki::random_hex(8);
    plane.create("/api/v1/namespaces", &json!({"metadata": {"name": name}}));
    format!("/api/v1/namespaces/{name}/configmaps")
}

fn open_watch(proxy: &Endpoint, collection: &str) -> Connection<Box<dyn Stream>> {
    let mut watch = proxy.connect().unwrap();
    watch.send(&Message::get(&format!("{collection}?watch=true&resourceVersion=0")).to_bytes()).unwrap();
    assert_eq!(watch.receive_head().unwrap().status, 200);
    watch
}

fn read_until(watch: &mut Connection<Box<dyn Stream>>, text: &str) {
    let mut received = String::new();
    while !received.contains(text) {
        received += &String::from_utf8_lossy(&watch.receive_chunk().unwrap().expect("an open watch"));
    }
}

#[test]
fn inside_the_daemon_no_request_fails_across_rotations() {
    let plane = control_planes::short_lived();
    let device = bootstrapped(plane, &plane.url());
    let endpoint = Endpoint::Unix(device.directory.join("api.sock"));
    device.configure(&format!("localProxy: {{listen: '{}'}}", endpoint.listen()));
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    let mut kept_open = wait::some("the proxy", || endpoint.connect().ok());
    let traffic = [(); 3].map(|()| Traffic::start(&endpoint));

    let mut certificate = device.wait_for_certificate();
    for _ in 0..3 {
        assert_eq!(reviewed_user(&kept_open.exchange(&self_review()).unwrap()), node_user(&device));
        certificate = device.wait_for_certificate_after(&certificate);
    }

    traffic.into_iter().for_each(Traffic::assert_flawless);
}

#[test]
fn without_a_kubeconfig_it_serves_the_boxs_own_identity() {
    let device = Device::joined(control_planes::kubeadm());
    assert_eq!(LocalProxy::keylet(&device, &[]).user(), node_user(&device));
}

#[test]
fn connections_are_kept_alive_on_both_sides() {
    let plane = control_planes::kubeadm();
    let link = Relay::start(plane.address());
    let (proxy, _device) = admin_proxy(plane, &link.url());
    let mut client = proxy.connect().unwrap();
    for _ in 0..20 {
        client.exchange(&Message::get("/api")).unwrap().success();
    }
    assert_eq!(link.connections(), 1);

    client.send(&[Message::get("/api").to_bytes(), Message::get("/version").to_bytes()].concat()).unwrap();
    assert_eq!(client.receive().unwrap().json()["kind"], "APIVersions");
    assert_eq!(client.receive().unwrap().json()["major"], "1");

    client.send(&Message::request("HEAD", "/version").to_bytes()).unwrap();
    client.receive_head().unwrap();
    // The server drops the idle connection, as it does after 90 s.
    link.redirect(plane.address());
    client.exchange(&Message::get("/api")).unwrap().success();
}

#[test]
fn sixty_four_watches_stream_at_once_and_outlive_a_change_of_credential() {
    let plane = control_planes::kubeadm();
    let (proxy, device) = admin_proxy(plane, &plane.url());
    let collection = new_collection(plane);
    let mut watches: Vec<_> = (0..64).map(|_| open_watch(&proxy, &collection)).collect();

    device.write("source", plane.kubeconfig().pair(&user_pair(plane, "next")).to_string());
    proxy.wait_for_user("next");

    for name in ["first-event", "second-event"] {
        plane.create(&collection, &json!({"metadata": {"name": name}}));
        watches.iter_mut().for_each(|watch| read_until(watch, name));
    }
}

#[test]
fn large_bodies_stream_both_ways_and_slow_clients_stall_no_other() {
    let plane = control_planes::kubeadm();
    let (proxy, _device) = admin_proxy(plane, &plane.url());
    let (collection, filling) = (new_collection(plane), "x".repeat(900_000));
    let create = |number| {
        let object = json!({"metadata": {"name": format!("large-{number}")}, "data": {"filling": filling}});
        Message::request("POST", &collection).with_json(&object)
    };
    proxy.send(&create(0)).success();
    let memory_kb = proxy.process.proc_status("RssAnon");

    let mut chunked = create(1).with("Transfer-Encoding", "chunked");
    chunked.headers.retain(|(name, _)| name != "Content-Length");
    chunked.body = chunked.body.chunks(70_000).chain([&b""[..]]).flat_map(http::chunk).collect();
    proxy.send(&chunked).success();
    for number in 2..12 {
        proxy.send(&create(number)).success();
    }
    let [mut not_reading, mut not_writing] = [(); 2].map(|()| proxy.connect().unwrap());
    not_reading.send(&Message::get(&collection).to_bytes()).unwrap();
    let head = not_reading.receive_head().unwrap();
    not_writing.send(b"GET /api HTTP/1.1\r\nHo").unwrap();

    assert_eq!(proxy.send(&Message::get(&collection)).json()["items"].as_array().unwrap().len(), 12);
    assert!(proxy.process.proc_status("RssAnon") < memory_kb + 2048, "it buffers whole bodies");
    assert_eq!(not_reading.receive_body(head).unwrap().json()["items"][11]["data"]["filling"], filling);
    not_writing.send(b"st: localhost\r\n\r\n").unwrap();
    not_writing.receive().unwrap().success();
}

#[test]
fn a_client_that_expects_100_continue_gets_it() {
    let plane = control_planes::kubeadm();
    let (proxy, _device) = admin_proxy(plane, &plane.url());
    let mut request = self_review().with("Expect", "100-continue");
    let (body, mut client) = (std::mem::take(&mut request.body), proxy.connect().unwrap());
    assert_eq!(client.exchange(&request).unwrap().status, 100);
    client.send(&body).unwrap();
    assert_eq!(reviewed_user(&client.receive().unwrap()), "admin");
}

#[test]
fn an_upgraded_connection_carries_bytes_both_ways() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(|_| Action::Echo);
    let (proxy, _device) = admin_proxy(plane, &interceptor.url());
    let mut client = proxy.connect().unwrap();
    let upgrade = Message::get("/exec").with("Connection", "Upgrade").with("Upgrade", "SPDY/3.1");

    let reply = client.exchange(&upgrade).unwrap();

    assert_eq!((reply.status, reply.header("upgrade")), (101, Some("SPDY/3.1")));
    for length in [1, 100, 50_000] {
        let sent: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
        let mut received = vec![0; length];
        client.send(&sent).unwrap();
        client.0.read_exact(&mut received).unwrap();
        assert!(received == sent);
    }
}

#[test]
fn a_request_caught_by_a_change_of_token_is_replayed_once_with_its_body() {
    let plane = control_planes::kubeadm();
    let (interceptor, old, new) = (Interceptor::start(plane), plane.token(), plane.token());
    let kubeconfig = plane.kubeconfig().server(&interceptor.url());
    let (proxy, device) = proxy_for(&kubeconfig.clone().token(&old));
    let (source, next) = (device.path("source"), kubeconfig.token(&new).to_string());
    interceptor.set_rule(move |seen| {
        if seen.bearer() != Some(&old) {
            return Action::Forward;
        }
        std::fs::write(&source, &next).unwrap();
        Action::Reply(status_reply(401, "Unauthorized"))
    });
    let review = self_review();
    let padded = review.text() + &" ".repeat(64 * 1024 - review.body.len());

    assert_eq!(reviewed_user(&proxy.send(&review.with_body(padded))), token_user(&new));
    assert_eq!(interceptor.seen().len(), 2);

    interceptor.set_rule(|_| Action::Reply(status_reply(401, "Unauthorized")));
    assert_eq!(proxy.send(&self_review()).status, 401);
    assert_eq!(interceptor.seen().len(), 3, "replayed although the credential is the same");
}

#[test]
fn a_write_whose_reply_was_lost_is_not_sent_twice() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    let (proxy, _device) = admin_proxy(plane, &interceptor.url());
    let (collection, mut client) = (new_collection(plane), proxy.connect().unwrap());
    client.exchange(&Message::get("/api")).unwrap().success();
    interceptor.set_rule(|_| Action::LoseReply);

    let create =
        Message::request("POST", &collection).with_json(&json!({"metadata": {"generateName": "once-"}}));

    assert_eq!(client.exchange(&create).unwrap().status, 502);
    assert_eq!(plane.get(&collection)["items"].as_array().unwrap().len(), 1);
}

#[test]
fn an_outage_is_answered_with_a_status_and_then_forgotten() {
    let plane = control_planes::kubeadm();
    let link = Relay::start(plane.address());
    let (proxy, _device) = admin_proxy(plane, &link.url());
    link.set(NetworkFault::Reset);
    let reply = proxy.send(&Message::get("/api"));
    assert!(matches!(reply.status, 502 | 503) && reply.json()["kind"] == "Status");
    link.set(NetworkFault::None);
    assert_eq!(proxy.user(), "admin");
}

#[test]
fn a_watch_is_closed_when_its_client_leaves() {
    let plane = control_planes::kubeadm();
    let (proxy, _device) = admin_proxy(plane, &plane.url());
    let collection = new_collection(plane);
    let descriptors = || std::fs::read_dir(format!("/proc/{}/fd", proxy.process.id())).unwrap().count();
    let idle = descriptors();
    let watches: Vec<_> = (0..8).map(|_| open_watch(&proxy, &collection)).collect();
    assert!(descriptors() > idle + 8);
    drop(watches);
    wait::until("the connections to close", || descriptors() <= idle + 2);
}
