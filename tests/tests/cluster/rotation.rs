//! Renewal when all is well: when it happens, and what it leaves on disk.

use std::collections::HashSet;
use std::time::Duration;

use keylet_tests::client::{LocalProxy, Traffic, with_keylet_credential};
use keylet_tests::clock::{self, DAY, YEAR};
use keylet_tests::pki::{Authority, Certificate, KeyType};
use keylet_tests::{Component, ControlPlane, Device, Options, wait};

use crate::control_planes;
use crate::support::*;

on_both_releases!(five_rotations_fail_no_request_of_a_long_running_client);

fn five_rotations_fail_no_request_of_a_long_running_client(plane: &ControlPlane) {
    let device = Device::joined(plane);
    let mut daemon = device.daemon();
    let kubeconfig = with_keylet_credential(plane.kubeconfig(), &device, &[]);
    let client = LocalProxy::kubectl(plane, device.write("client.kubeconfig", kubeconfig.to_string()));
    let traffic = Traffic::start(&client);

    let mut held = vec![device.wait_for_certificate()];
    for rotation in 0..5 {
        held.push(device.wait_for_certificate_after(&held[rotation]));
        assert_kubectl_works(plane, &device);
    }

    traffic.assert_flawless();
    assert!(daemon.is_running());
    assert!(held[2].validity.end < clock::now(), "the client must have outlived several certificates");
    assert_eq!(held.iter().map(|certificate| &certificate.public_key).collect::<HashSet<_>>().len(), 6);
    let csrs = plane.csrs(&device.name);
    assert!(csrs[1..].iter().all(|csr| csr.username() == node_user(&device)));
    // The signer dates certificates back five minutes, which makes a naive schedule renew without pause.
    for pair in held.windows(2) {
        assert!(
            pair[1].validity.start - pair[0].validity.start >= control_planes::SHORT_LIFETIME_SECONDS / 3,
            "{csrs:?}"
        );
    }
}

#[test]
fn renewal_is_due_at_50_to_60_percent_and_spread_over_a_fleet() {
    let (plane, mut moments) = (control_planes::kubeadm(), HashSet::new());
    for _ in 0..6 {
        let status = Device::joined(plane).status();
        let (now, due) = (clock::now(), time_of(&status, "renewAt"));
        let share = (due - now) as f64 / (time_of(&status, "notAfter") - now) as f64;
        assert!((0.499..0.601).contains(&share), "{status:#}");
        moments.insert(due / clock::HOUR);
    }
    assert!(moments.len() >= 3, "{moments:?}");
}

#[test]
fn a_restart_makes_no_request_and_does_not_move_the_deadline() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, daemon) = enrolled_behind_interceptor(plane);
    let identity = device.status()["identity"].clone();
    daemon.terminate().success();
    let files = snapshot(&device.state_dir());

    for _ in 0..3 {
        let checks = interceptor.matching(|seen| seen.certificate.is_some()).len();
        let _killed_on_drop = device.daemon();
        interceptor.wait_for(checks + 1, |seen| seen.certificate.is_some());
        assert_eq!(device.status()["identity"], identity);
    }

    assert_eq!(plane.csrs(&device.name).len(), 1);
    assert_eq!(snapshot(&device.state_dir()), files, "a restart wrote to the flash");
}

#[test]
fn an_idle_daemon_sends_and_writes_nothing() {
    let (interceptor, device, _daemon) = enrolled_behind_interceptor(control_planes::kubeadm());
    let (requests, files) = (interceptor.seen().len(), snapshot(&device.state_dir()));
    wait::holds("silence", Duration::from_secs(25), || interceptor.seen().len() == requests);
    assert_eq!(snapshot(&device.state_dir()), files);
}

#[test]
fn lifetime_and_renewal_follow_the_configuration() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    device.configure(&format!("expirationSeconds: {}\nrenewAfter: 7d", 30 * DAY));
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();

    let status = device.status();
    assert!((time_of(&status, "notAfter") - clock::now() - 30 * DAY).abs() < 600);
    assert!((7 * DAY - 600..9 * DAY).contains(&(time_of(&status, "renewAt") - clock::now())));
}

#[test]
fn current_is_never_missing_and_only_the_previous_generation_is_kept() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let _daemon = device.daemon();

    let previous = std::thread::scope(|scope| {
        let rotating = scope.spawn(|| {
            let mut previous = None;
            for _ in 0..6 {
                previous = device.certificate();
                device.run(&["rotate"]).success();
            }
            previous
        });
        while !rotating.is_finished() {
            assert!(device.current_pem().exists());
            std::thread::sleep(Duration::from_micros(200));
        }
        rotating.join().unwrap()
    });

    let kept: Vec<_> = generations(&device).iter().map(|path| Certificate::read(path)).collect();
    assert_eq!(kept.len(), 2);
    assert!(kept.contains(&previous) && kept.contains(&device.certificate()));
}

#[test]
fn a_ca_about_to_expire_causes_no_storm() {
    let plane = control_planes::private(Options { separate_client_ca: true, ..Options::default() });
    let device = Device::default();
    device.configure("renewAfter: 1%");
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    plane.stop_component(Component::ControllerManager);
    let end = clock::now() + 100;
    let ending = Authority::with("ending", KeyType::Ec, end - YEAR..end);
    plane.accept_clients_of(&[&ending]);
    plane.sign_with(&ending);
    plane.start_component(Component::ControllerManager).unwrap();
    let _daemon = device.daemon();

    assert_eq!(device.wait_for_certificate().validity.end, end);
    device.wait_for_reason("SignerExpiring");
    device.wait_for_state("expired");
    device.wait_for_reason("NotSigned");

    // One every five seconds would be twenty.
    let requests = plane.csrs(&device.name).len();
    assert!(requests <= 9, "{requests} requests");
}
