//! Reloading changed kubeconfigs, tokens and settings, and keeping the last good ones when a change is bad.

use std::time::Duration;

use keylet_tests::client::{LocalProxy, Traffic, reviewed_user, self_review};
use keylet_tests::pki::Authority;
use keylet_tests::process::Signal;
use keylet_tests::{Action, Device, Interceptor, NetworkFault, Relay, Sandbox, wait};

use crate::control_planes;
use crate::support::*;

#[test]
fn a_daemon_with_a_wrong_token_enrols_the_moment_it_is_corrected() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, token) = (Interceptor::start(plane), Device::default(), plane.token());
    let bootstrap = plane.kubeconfig().server(&interceptor.url());
    device.write_bootstrap(&bootstrap.clone().token(UNKNOWN_TOKEN));
    let _daemon = device.daemon();
    device.wait_for_reason("TokenRejected");
    // After six failures the next try is at least sixteen seconds away.
    let last = interceptor.wait_for(6, |seen| seen.bearer() == Some(UNKNOWN_TOKEN)).pop().unwrap();

    device.write_bootstrap(&bootstrap.token(&token));

    let next = interceptor.wait_for(1, |seen| seen.bearer() == Some(&token)).remove(0);
    assert!(next.at - last.at < Duration::from_secs(15), "the back-off ran its course");
    device.wait_for_state("valid");
}

#[test]
fn the_bootstrap_kubeconfigs_server_and_ca_are_followed_too() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (dead, token) = (Relay::start(plane.address()), plane.token());
    dead.set(NetworkFault::Reset);
    let bootstrap =
        plane.kubeconfig().ca_file(&device.write("ca.crt", Authority::new("wrong").pem())).token(&token);
    device.write_bootstrap(&bootstrap.clone().server(&dead.url()));
    let _daemon = device.daemon();
    device.wait_for_reason("ServerUnreachable");

    device.write_bootstrap(&bootstrap);
    device.wait_for_reason("ServerUntrusted");
    device.write("ca.crt", plane.ca.pem());

    device.wait_for_state("valid");
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_token_file_is_followed_and_an_empty_one_ignored() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let source = plane.kubeconfig().user("tokenFile", device.write("token", plane.token()));
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", source.to_string())]);
    let traffic = Traffic::start(&proxy);
    for _ in 0..3 {
        device.write("token", "");
        let token = plane.token();
        device.write("token", format!("{token}\n"));
        proxy.wait_for_user(&token_user(&token));
    }
    traffic.assert_flawless();
}

#[test]
fn the_old_pair_stays_until_certificate_and_key_match_again() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (old, new) = (user_pair(plane, "old"), user_pair(plane, "new"));
    let source = plane
        .kubeconfig()
        .user("client-certificate", device.write("tls.crt", old.certificate.pem()))
        .user("client-key", device.write("tls.key", old.key.pem()));
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", source.to_string())]);
    let mut kept_open = proxy.connect().unwrap();
    let mut user = || reviewed_user(&kept_open.exchange(&self_review()).unwrap());
    assert_eq!(user(), "old");

    device.write("tls.crt", new.certificate.pem());
    proxy.process.wait_for_log("does not belong");
    assert_eq!((user(), proxy.user()), ("old".into(), "old".into()));
    device.write("tls.key", new.key.pem());

    proxy.wait_for_user("new");
    assert_eq!(user(), "new", "an open connection kept the old certificate");
}

#[test]
fn a_half_written_kubeconfig_never_displaces_the_last_good_one() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let source = device.write("source", plane.kubeconfig().pair(&user_pair(plane, "old")).to_string());
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source]);
    let next = plane.kubeconfig().pair(&user_pair(plane, "new")).to_string();
    let line_ends = next.trim_end().match_indices('\n').map(|(at, _)| at + 1);

    for length in line_ends.chain([0, next.len() / 2, next.len() - 20]) {
        std::fs::write(&source, &next[..length]).unwrap();
        wait::holds(&format!("the old user after {length} bytes"), Duration::from_millis(100), || {
            proxy.user() == "old"
        });
    }
    std::fs::remove_file(&source).unwrap();
    wait::holds("the old user without a file", Duration::from_millis(300), || proxy.user() == "old");

    std::fs::write(&source, next).unwrap();
    proxy.wait_for_user("new");
}

#[test]
fn a_ca_file_is_followed_with_every_root_in_it_and_the_last_good_one_kept() {
    let (first, second, device) = (control_planes::kubeadm(), control_planes::like_k3s(), Device::default());
    let server = Relay::start(first.address());
    let source = first.kubeconfig().server(&server.url()).ca_file(&device.write("ca.crt", first.ca.pem()));
    let source = device.write("source", source.pair(&user_pair(second, "of-second")).to_string());
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source]);
    assert!(proxy.user().starts_with("HTTP 401"));
    server.redirect(second.address());
    assert!(proxy.user().starts_with("HTTP 50"));

    device.write("ca.crt", first.ca.pem() + &Authority::new("unused").pem() + &second.ca.pem());
    proxy.wait_for_user("of-second");

    for broken in ["", "not PEM", &second.ca.pem()[..200]] {
        device.write("ca.crt", broken);
        wait::holds("the last good bundle", Duration::from_millis(300), || proxy.user() == "of-second");
    }
}

#[test]
fn a_change_of_context_moves_to_its_server_and_user() {
    let (device, here, there) = (Device::default(), control_planes::kubeadm(), control_planes::like_k3s());
    let named = |name: &str, plane: &keylet_tests::ControlPlane| {
        let text = plane.kubeconfig().pair(&user_pair(plane, name)).to_string();
        device.write(name, text.replace(": rig", &format!(": {name}")))
    };
    let list =
        [device.write("choice", "current-context: here\n"), named("here", here), named("there", there)];
    let device = device.without_state_flag().with_env("KUBECONFIG", &list.join(":"));
    let proxy = LocalProxy::keylet(&device, &[]);
    for name in ["here", "there", "here", "there"] {
        device.write("choice", format!("current-context: {name}\n"));
        proxy.wait_for_user(name);
    }
}

#[test]
fn a_file_of_a_list_that_is_being_replaced_does_not_hand_over_to_the_next() {
    let (device, plane) = (Device::default(), control_planes::kubeadm());
    let text = |name: &str| {
        plane.kubeconfig().pair(&user_pair(plane, name)).to_string().replace(": rig", &format!(": {name}"))
    };
    let list = ["first", "second"].map(|name| device.write(name, text(name)));
    let mut proxy = LocalProxy::keylet(&device, &["--kubeconfig", &list.join(":")]);
    assert_eq!(proxy.user(), "first");

    device.write("first", "");
    proxy.process.wait_for_log("empty or gone");
    assert_eq!(proxy.user(), "first");

    proxy.process.signal(Signal::HUP);
    proxy.wait_for_user("second");
}

#[test]
fn a_load_balancers_error_does_not_count_as_accepting_a_wrong_token() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (interceptor, token) = (Interceptor::start(plane), plane.token());
    let source = |token| {
        device.write("source", plane.kubeconfig().server(&interceptor.url()).token(token).to_string())
    };
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source(&token)]);
    assert_eq!(proxy.user(), token_user(&token));
    interceptor.set_rule(|_| Action::Reply(status_reply(503, "no backend")));
    source(UNKNOWN_TOKEN);
    wait::until("a request with the wrong token", || {
        proxy.user();
        interceptor.seen().last().is_some_and(|seen| seen.bearer() == Some(UNKNOWN_TOKEN))
    });

    interceptor.forward_all();

    assert_eq!(proxy.user(), token_user(&token));
}

#[test]
fn an_edit_that_changes_no_value_causes_no_request_or_write() {
    let (interceptor, device, mut daemon) = enrolled_behind_interceptor(control_planes::kubeadm());
    let (requests, files) = (interceptor.seen().len(), snapshot(&device.state_dir()));

    for name in ["bootstrap.kubeconfig", "config.yaml"] {
        device.write(name, std::fs::read_to_string(device.path(name)).unwrap() + "# a comment\n");
    }
    daemon.signal(Signal::HUP);

    wait::holds("silence", Duration::from_secs(4), || interceptor.seen().len() == requests);
    assert_eq!(snapshot(&device.state_dir()), files);
    assert!(daemon.is_running());
}

#[test]
fn sighup_finds_a_change_that_no_event_announced() {
    let (plane, sandbox) = (control_planes::kubeadm(), Sandbox::on_this_network());
    let device = sandbox.device();
    device.write_bootstrap(&plane.kubeconfig().token(UNKNOWN_TOKEN));
    let mut daemon = device.daemon();
    device.wait_for_reason("TokenRejected");

    sandbox.replace_file(
        &device.path("bootstrap.kubeconfig"),
        &plane.kubeconfig().token(&plane.token()).to_string(),
    );
    daemon.signal(Signal::HUP);

    device.wait_for_state("valid");
}

#[test]
fn a_broken_configuration_is_reported_and_the_last_good_one_kept() {
    let device = Device::joined(control_planes::kubeadm());
    let _daemon = device.daemon();
    let due = || time_of(&device.status(), "renewAt");
    let by_default = due();
    device.configure("renewAfter: 10%");
    wait::until("an earlier renewal", || due() < by_default);
    let configured = due();

    device.configure("renewAfter: [");

    device.wait_for_reason("BadConfiguration");
    assert_eq!(due(), configured);
}

#[test]
fn servers_moves_a_box_once_the_new_endpoint_works() {
    let plane = control_planes::kubeadm();
    let [old, new] = [(); 2].map(|()| Relay::start(plane.address()));
    let device = Device::default();
    device.join(plane, &old.address().to_string(), &plane.token(), &[]).success();
    let (_daemon, certificate) = (device.daemon(), device.certificate());
    let written = || std::fs::read_to_string(device.kubeconfig()).unwrap();

    new.set(NetworkFault::Reset);
    device.configure(&format!("servers: [{}]", new.url()));
    device.wait_for_reason("NewServerUnusable");
    assert!(written().contains(&old.url()));

    new.set(NetworkFault::None);
    wait::until("the kubeconfig to move", || written().contains(&new.url()));
    old.set(NetworkFault::Reset);
    assert_eq!(device.certificate(), certificate);
    device.run(&["rotate"]).success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn servers_are_tried_in_turn() {
    let plane = control_planes::kubeadm();
    let [first, second] = [(); 2].map(|()| Relay::start(plane.address()));
    let device = Device::default();
    device.configure(&format!("servers: [{}, {}]", first.url(), second.url()));
    device.write_bootstrap(&plane.kubeconfig().server(&first.url()).token(&plane.token()));
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    for (down, up) in [(&first, &second), (&second, &first)] {
        down.set(NetworkFault::Reset);
        up.set(NetworkFault::None);
        device.run(&["rotate"]).success();
    }
}
