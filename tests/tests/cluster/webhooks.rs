//! The `webhooks` setting: which events are sent, and how they are delivered.

use std::time::Duration;

use keylet_tests::http::Message;
use keylet_tests::listener::Listener;
use keylet_tests::pki::{self, Authority, Template};
use keylet_tests::receiver::Receiver;
use keylet_tests::{Action, Device, NetworkFault, Relay, clock, device, tls, wait};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

pub fn plain(receiver: &Receiver) -> String {
    format!("{{url: 'http://localhost:{}/events?key=hush'}}", receiver.address().port())
}

#[test]
fn each_event_is_a_cloud_event_that_is_sent_once_and_holds_no_secret() {
    let (plane, receiver) = (control_planes::kubeadm(), Receiver::start(None));
    let (device, token) = (Device::default(), plane.token());
    device.join(plane, &plane.endpoint(), &token, &["--keep-token"]).success();
    device.configure(&format!("webhooks: [{}]", plain(&receiver)));
    let daemon = device.daemon();

    let enrolled = receiver.wait_for(1, "enrolled");
    device.run(&["rotate"]).success();
    let rotated = receiver.wait_for(1, "rotated");

    assert_eq!((&enrolled["specversion"], &enrolled["subject"]), (&json!("1.0"), &json!(node_user(&device))));
    assert_eq!(enrolled["source"], format!("/keylet/{}", device.name));
    assert!(enrolled["id"].is_string() && enrolled["id"] != rotated["id"]);
    assert!((clock::parse(rotated["time"].as_str().unwrap()) - clock::now()).abs() < 300);
    assert_eq!(rotated["data"]["identity"], device.status()["identity"]);
    assert_eq!(rotated["data"]["cas"], json!([plane.pin()]));
    for delivery in receiver.deliveries() {
        let request = delivery.request;
        assert_eq!((&*request.method, &*request.path), ("POST", "/events?key=hush"));
        assert!(request.header("content-type").unwrap().starts_with("application/cloudevents+json"));
        let whole = String::from_utf8(request.to_bytes()).unwrap();
        assert!(
            !whole.contains(&token[7..]) && !whole.contains("PRIVATE") && !whole.contains("uthorization")
        );
    }

    // What happened while it was stopped is told, and nothing is told twice.
    let ledgers = device.state_dir().join("webhooks");
    let serial = rotated["data"]["identity"]["serial"].as_str().unwrap();
    wait::until("the ledger", || snapshot(&ledgers).values().any(|file| file.text.contains(serial)));
    daemon.terminate();
    device.run(&["rotate"]).success();
    let _daemon = device.daemon();
    receiver.wait_for(2, "rotated");
    assert_eq!(receiver.kinds(), ["enrolled", "rotated", "rotated"]);
}

#[test]
fn a_box_that_is_cut_off_warns_in_order_and_says_when_it_is_back() {
    let (plane, receiver) = (control_planes::manual_signing(), Receiver::start(None));
    let link = Relay::start(plane.address());
    let device = bootstrapped(plane, &link.url());
    // Renewing early leaves each warning a stretch that no stall of the daemon can skip.
    device.configure(&format!("renewAfter: 15s\nwebhooks: [{}]", plain(&receiver)));
    let _daemon = device.daemon();
    sign_next(plane, &device, || lasting(75));
    receiver.wait_for(1, "enrolled");

    link.set(NetworkFault::ResetAfter(0));
    receiver.wait_for(1, "expired");
    link.set(NetworkFault::None);
    sign_next(plane, &device, || lasting(9000));
    receiver.wait_for(2, "enrolled");

    let kinds: Vec<_> = receiver.kinds().into_iter().filter(|kind| kind != "rotated").take(5).collect();
    assert_eq!(kinds, ["enrolled", "renewal-failing", "expiring-soon", "expired", "enrolled"]);
    assert_eq!(receiver.wait_for(1, "renewal-failing")["data"]["problem"]["reason"], "ServerUnreachable");
}

#[test]
fn a_failing_receiver_is_retried_with_the_same_id_and_delays_nothing() {
    let (failing, sound, elsewhere) = (Receiver::start(None), Receiver::start(None), Receiver::start(None));
    let silent = Listener::start(|mut stream, _| drop(std::io::copy(&mut stream, &mut std::io::sink())));
    failing.answer(Message::response(307, "").with("Location", &format!("http://{}/", elsewhere.address())));
    let device = Device::joined(control_planes::kubeadm());
    let hooks = [format!("{{url: 'http://{}'}}", silent.address()), plain(&failing), plain(&sound)];
    device.configure(&format!("webhooks: [{}]", hooks.join(", ")));
    let daemon = device.daemon();

    let shown =
        device.wait_for_status("the redirect", |status| status["warnings"].to_string().contains("redirects"));
    failing.answer(Message::response(503, ""));
    sound.wait_for(1, "enrolled");
    device.run(&["rotate"]).success();
    sound.wait_for(1, "rotated");
    wait::until("a retry", || failing.deliveries().iter().any(|delivery| delivery.status == 503));
    failing.answer(Message::response(200, "ok"));

    failing.wait_for(1, "rotated");
    // Each receiver's task reads the clock for itself.
    let timeless = |receiver: &Receiver| {
        let mut events = receiver.events();
        events.iter_mut().for_each(|event| event["time"] = json!(null));
        events
    };
    assert_eq!(timeless(&failing), timeless(&sound));
    let mut bodies: Vec<_> = failing.deliveries().iter().map(|delivery| delivery.request.text()).collect();
    bodies.dedup();
    assert_eq!((bodies.len(), elsewhere.deliveries().len()), (2, 0));
    assert!(shown["problem"].is_null() && device::reported(&shown, "WebhookFailed").is_some());
    assert!(![shown.to_string(), daemon.log()].concat().contains("hush"));
}

#[test]
fn the_queue_is_bounded_and_an_event_that_is_judged_bad_holds_no_other_up() {
    const QUEUE: usize = 32;
    let (down, picky) = (Receiver::start(None), Receiver::start(None));
    down.answer(Message::response(503, ""));
    picky.answer(Message::response(400, ""));
    let device = Device::joined(control_planes::kubeadm());
    device.configure(&format!("checkIn: off\nwebhooks: [{}, {}]", plain(&down), plain(&picky)));
    let _daemon = device.daemon();
    wait::until("the first event", || [&down, &picky].iter().all(|it| !it.deliveries().is_empty()));
    for _ in 0..QUEUE {
        device.run(&["rotate"]).success();
    }
    wait::until("each event, once", || picky.deliveries().len() == QUEUE + 1);
    let enrolled = picky.deliveries()[0].request.json();
    wait::until("the first to give way", || down.deliveries().last().unwrap().request.json() != enrolled);

    down.answer(Message::response(200, ""));
    // Any change of the settings cuts the pause short.
    device.configure(&format!("checkIn: off\nrenewAfter: 51%\nwebhooks: [{}]", plain(&down)));

    assert_eq!(
        down.wait_for(QUEUE, "rotated")["data"]["identity"]["serial"],
        device.status()["identity"]["serial"]
    );
    assert_eq!(down.events().len(), QUEUE);
}

#[test]
fn a_receivers_retry_after_is_obeyed_even_when_a_new_event_arrives() {
    let receiver = Receiver::start(None);
    receiver.answer(Message::response(429, "").with("Retry-After", "5"));
    let device = Device::joined(control_planes::kubeadm());
    device.configure(&format!("webhooks: [{}]", plain(&receiver)));
    let start = std::time::Instant::now();
    let _daemon = device.daemon();
    wait::until("the first attempt", || !receiver.deliveries().is_empty());

    receiver.answer(Message::response(200, ""));
    device.run(&["rotate"]).success();

    receiver.wait_for(1, "enrolled");
    assert!(start.elapsed().as_secs() >= 5, "it was retried after {:?}", start.elapsed());
    receiver.wait_for(1, "rotated");
}

#[test]
fn a_receiver_is_verified_and_can_verify_the_box() {
    let (ca, other) = (Authority::new("receivers"), Authority::new("other"));
    let receiver = Receiver::start(Some(&ca.issue(&Template::server(&["localhost"]))));
    let device = Device::joined(control_planes::kubeadm()).with_env("SSL_CERT_FILE", "system.pem");
    device.write("system.pem", other.pem());
    let hook = |host: &str, more: &str| {
        device.configure(&format!(
            "webhooks: [{{url: 'https://{host}:{}/', {more}}}]",
            receiver.address().port()
        ))
    };
    let refusal = |words: &str| {
        device.wait_for_status(words, |status| status["warnings"].to_string().contains(words));
    };
    hook("localhost", "");
    let _daemon = device.daemon();
    refusal("not signed by a CA");
    hook("127.0.0.1", &format!("caBundle: {}", pki::base64(ca.pem())));
    refusal("not valid for name");
    device.write("system.pem", ca.pem());
    hook("localhost", &format!("caBundle: {}", pki::base64(other.pem())));
    refusal("not signed by a CA");
    assert!(receiver.deliveries().is_empty());

    hook("localhost", "");

    receiver.wait_for(1, "enrolled");
    assert_eq!(receiver.deliveries()[0].certificate, device.certificate());
    device.wait_for_status("no warning", |status| device::reported(status, "WebhookFailed").is_none());
}

#[test]
fn a_receiver_whose_certificate_has_ended_is_reported_once() {
    let (ca, ended) = (Authority::new("receivers"), clock::now() - 9000..clock::now() - 8000);
    let nowhere = Receiver::start(None);
    let receiver =
        tls::terminate(&ca.issue(&Template::server(&["127.0.0.1"]).valid(ended)), nowhere.address());
    let device = Device::joined(control_planes::kubeadm());
    let daemon = device.daemon();
    device.wait_for_status("the cluster's time", |status| !status["clockOffsetSeconds"].is_null());

    let (address, ca) = (receiver.address(), pki::base64(ca.pem()));
    device.configure(&format!("webhooks: [{{url: 'https://{address}', caBundle: {ca}}}]"));

    assert!(device.wait_for_reason("WebhookFailed")["remedy"].to_string().contains("renew"));
    wait::until("retries over some seconds", || receiver.connections() >= 4);
    assert_eq!(daemon.log().matches("cannot deliver").count(), 1, "{}", daemon.log());
}

#[test]
fn the_api_servers_own_service_is_reached_as_the_api_server() {
    let (interceptor, device, _daemon) = enrolled_behind_interceptor(control_planes::kubeadm());
    let tunnel = Listener::start(|_, _| {});
    interceptor.set_rule(|seen| match seen.request.path.starts_with("/hook") {
        true => Action::Reply(Message::response(200, "")),
        false => Action::Forward,
    });
    device.configure(&format!(
        "serviceTunnel: socks5://{}\nwebhooks:\n- url: https://kubernetes.default.svc/hook-a\n\
         - service: {{namespace: default, name: kubernetes, path: /hook-b}}",
        tunnel.address()
    ));

    let seen = interceptor.wait_for(2, |seen| seen.request.path.starts_with("/hook"));

    assert!(seen.iter().all(|seen| seen.certificate == device.certificate()));
    wait::holds("an unused tunnel", Duration::from_millis(200), || tunnel.connections() == 0);
    device
        .run(&["doctor"])
        .success()
        .mentions(&[&format!("as the API server {}, direct", interceptor.url())]);
}
