//! Tokens and keys stay out of logs, state and the process list.

use std::fs;

use keylet_tests::client::LocalProxy;
use keylet_tests::control_plane::MANUAL_GROUP;
use keylet_tests::http::Message;
use keylet_tests::{Device, pki};

use crate::control_planes;
use crate::support::*;

#[test]
fn the_token_is_kept_only_on_request() {
    let plane = control_planes::kubeadm();
    let token = plane.token();
    let copies = |args| {
        let device = Device::default();
        device.join(plane, &plane.endpoint(), &token, args).success();
        let files = snapshot(device.directory.path()).into_iter();
        files
            .filter(|(_, file)| file.text.contains(&token[7..]))
            .map(|(path, _)| mode(path))
            .collect::<Vec<_>>()
    };
    assert_eq!(copies(&[]), [0; 0]);
    assert_eq!(copies(&["--keep-token"]), [0o600]);
}

#[test]
fn a_token_handed_to_the_daemon_is_not_kept_either() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (_daemon, token) = (device.daemon(), plane.token());
    device.join(plane, &plane.endpoint(), &token, &[]).success();
    assert!(snapshot(device.directory.path()).values().all(|file| !file.text.contains(&token[7..])));
    assert_eq!(device.status()["wayBack"], false);
}

#[test]
fn a_waiting_join_shows_no_token_in_the_process_list() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token_in(MANUAL_GROUP);
    let join = device.start_join(plane, &plane.endpoint(), &token, &[]);
    plane.pending_csr(&device.name);
    let title = fs::read_to_string(format!("/proc/{}/cmdline", join.id())).unwrap();
    assert!(title.contains("keylet") && !title.contains(&token[7..]), "{title}");
}

#[test]
fn no_secret_is_printed_at_trace_level() {
    let (plane, device) = (control_planes::kubeadm(), Device::default().with_env("KEYLET_LOG", "trace"));
    let (token, pair, endpoint) = (plane.token(), user_pair(plane, "a"), plane.endpoint());
    let wrong = format!("{}.{}", &token[..6], pki::random_hex(16));
    let mut secrets = vec![token[7..].to_owned(), wrong[7..].into(), "a-clients-own-token".into()];
    let mut printed = String::new();
    let mut note_key = |pem: &str| {
        let key = &pem[pem.find("PRIVATE KEY").unwrap()..];
        secrets.extend(key.lines().filter(|line| line.len() == 64).skip(1).map(String::from));
    };

    printed += &device.join(plane, &endpoint, &wrong, &[]).exits(1).to_string();
    printed += &device.join(plane, &endpoint, &format!("{token}!"), &[]).to_string();
    printed += &device.join(plane, &endpoint, &token, &["--keep-token"]).success().to_string();
    note_key(&fs::read_to_string(device.current_pem()).unwrap());
    device.configure(&format!("outputs: [{{dir: {}}}]", device.path("out")));
    device.write_bootstrap(&plane.kubeconfig().token(&token));
    let daemon = device.daemon();
    for command in [&["rotate"][..], &["status"], &["status", "-o", "json"], &["config", "check"]] {
        printed += &device.run(command).success().to_string();
    }
    note_key(&fs::read_to_string(device.current_pem()).unwrap());
    note_key(&pair.key.pem());
    printed += &device.run(&["credential"]).success().stderr;
    printed += &daemon.terminate().to_string();

    let source = plane.kubeconfig().token(&token).pair(&pair).to_string();
    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", &source)]);
    proxy.send(&Message::get("/api").with("Authorization", "Bearer a-clients-own-token")).success();
    printed += &proxy.process.terminate().to_string();
    let quoted = format!("\"{token}\"");
    for broken in [
        format!("{quoted} x"),
        format!("[{quoted}]"),
        format!("\"{token}\\n\\u0001x\""),
        format!("*{}", &token[..6]),
    ] {
        let file = device.write("broken", source.replace(&quoted, &broken));
        printed += &device.run(&["credential", "--kubeconfig", &file]).stderr;
    }

    secrets.push(pki::base64(pair.key.pem())[100..160].into());
    for secret in secrets {
        assert!(!printed.contains(&secret), "{secret} in {printed}");
    }
}
