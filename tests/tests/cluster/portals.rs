//! Something other than the API server answers a join, as a network's sign-in page does.

use keylet_tests::http::Message;
use keylet_tests::pki::{Authority, Template};
use keylet_tests::{Action, Device, Interceptor, Relay};

use crate::control_planes;

#[test]
fn a_join_says_what_answers_sends_it_no_secret_and_goes_on_after_the_sign_in() {
    let plane = control_planes::kubeadm();
    let (pin, ca) = (plane.pin(), plane.ca_file());
    for (status, body, quoted) in [
        (200, "<html>Sign in</html>", "<html>Sign in"),
        (200, r#"{"login": true}"#, "login"),
        (302, "", "302"),
        (403, "<html>Blocked</html>", "403"),
        (404, "", "404"),
    ] {
        for trust in [["--discovery-token-ca-cert-hash", &pin], ["--ca-file", ca.to_str().unwrap()]] {
            let (portal, device) = (Interceptor::start(plane), Device::default());
            portal.set_certificate(&Authority::new("hotel").issue(&Template::server(&["portal.test"])));
            portal.set_rule(move |_| Action::Reply(Message::response(status, body)));
            let network = Relay::start(portal.address());
            let line = ["join", &network.address().to_string(), "--timeout", "0", "--token", &plane.token()];
            let join = device.spawn(&[&line[..], &trust].concat());

            join.wait_for_log("is not a Kubernetes API server");
            join.wait_for_log(quoted);
            network.redirect(plane.address());

            join.finish().success();
            assert!(portal.matching(|seen| seen.has_credential()).is_empty());
        }
    }
}

#[test]
fn a_sign_in_in_the_middle_of_an_attempt_does_not_end_the_join() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (portal, mut probes) = (Interceptor::start(plane), 0);
    // After each failure the box asks for `/version`, to tell what has answered.
    portal.set_rule(move |seen| {
        probes += usize::from(seen.request.path == "/version");
        if probes < 2 {
            Action::Reply(Message::response(200, "<html>Sign in</html>"))
        } else {
            Action::Forward
        }
    });

    let joined = device.join(plane, &portal.endpoint(), &plane.token(), &[]);

    joined.success().mentions(&["is not a Kubernetes API server"]);
}
