//! `keylet join` when it succeeds, at once or after an approval.

use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;

use keylet_tests::control_plane::MANUAL_GROUP;
use keylet_tests::process::{self, Signal};
use keylet_tests::{ControlPlane, Device, Interceptor, Relay};

use crate::control_planes;
use crate::support::*;

on_both_releases!(kubeadms_line_works_with_its_first_word_changed, a_pending_request_shows_how_to_approve_it);

fn kubeadms_line_works_with_its_first_word_changed(plane: &ControlPlane) {
    let (line, device) = (plane.kubeadm_join_line(), Device::default());
    let words: Vec<_> = line.split_whitespace().collect();
    assert_eq!(words[..2], ["kubeadm", "join"]);

    device.run(&words[1..]).success().mentions(&[&device.name]);

    assert_kubectl_works(plane, &device);
    let certificate = device.certificate().unwrap();
    assert_eq!(certificate.attribute("CN"), Some(node_user(&device).as_str()));
    assert_eq!(certificate.attribute("O"), Some("system:nodes"));
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

fn a_pending_request_shows_how_to_approve_it(plane: &ControlPlane) {
    let device = Device::default();
    let join = device.start_join(plane, &plane.endpoint(), &plane.token_in(MANUAL_GROUP), &[]);
    let csr = plane.pending_csr(&device.name);
    join.wait_for_log(&format!("kubectl certificate approve {}", csr.name()));

    process::run(plane.kubectl(plane.admin_kubeconfig()).args(["certificate", "approve", csr.name()]))
        .success();

    join.finish().success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn the_files_are_laid_out_as_promised() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let files = snapshot(&device.state_dir());

    assert!(device.current_pem().is_symlink());
    assert_eq!(mode(device.current_pem()), 0o600);
    assert!(files[&device.current_pem()].text.contains("PRIVATE KEY"));
    assert_eq!(files[&device.state_dir().join("ca.crt")].text, plane.ca.pem());
    let kubeconfig = &files[&device.kubeconfig()].text;
    assert!(kubeconfig.contains("kubelet-client-current.pem") && !kubeconfig.contains("key-data"));
}

#[test]
fn the_typed_endpoint_is_kept_and_not_the_advertised_one() {
    let plane = control_planes::kubeadm();
    let (nat, device) = (Relay::start(plane.address()), Device::default());
    device.join(plane, &nat.address().to_string(), &plane.token(), &[]).success();
    let connections = nat.connections();

    assert_eq!(device.status()["server"], nat.url());
    assert_kubectl_works(plane, &device);
    assert!(nat.connections() > connections);
}

#[test]
fn the_token_goes_only_over_verified_tls_and_the_certificate_is_proven_alone() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, token) = (Interceptor::start(plane), Device::default(), plane.token());
    device.join(plane, &interceptor.endpoint(), &token, &[]).success();
    let seen = interceptor.seen();

    assert!(seen[0].request.path.contains("cluster-info") && !seen[0].has_credential(), "{:?}", seen[0]);
    assert!(seen[1..].iter().all(|later| later.connection != seen[0].connection));
    assert!(seen[1].full_handshake);
    assert_eq!(interceptor.matching(|seen| seen.creates_csr())[0].bearer(), Some(token.as_str()));
    let proof = seen.iter().find(|seen| seen.certificate.is_some()).expect("a request with the certificate");
    assert!(proof.full_handshake && proof.bearer().is_none());
    assert_eq!(proof.certificate, device.certificate());
    let anonymous = keylet_tests::tls::connect(plane.address(), &plane.serving.certificate, None);
    assert_eq!(
        anonymous.unwrap().exchange(&proof.request).unwrap().status,
        403,
        "the proof needs no identity"
    );
}

#[test]
fn joining_twice_is_harmless() {
    let plane = control_planes::kubeadm();
    let (device, token) = (Device::default(), plane.token());
    device.join(plane, &plane.endpoint(), &token, &[]).success();
    let first = device.certificate();

    device.join(plane, &plane.endpoint(), &token, &[]).success();

    assert_eq!(device.certificate(), first);
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn a_join_that_timed_out_or_was_interrupted_resumes_its_request() {
    let plane = control_planes::kubeadm();
    let (device, token) = (Device::default(), plane.token_in(MANUAL_GROUP));
    let mut interrupted = device.start_join(plane, &plane.endpoint(), &token, &[]);
    let csr = plane.pending_csr(&device.name);
    interrupted.signal(Signal::TERM);
    interrupted.finish();

    let timed_out = device.join(plane, &plane.endpoint(), &token, &["--timeout", "20s"]);
    assert_refused(&timed_out.exits(1), &["approve", csr.name()]);

    plane.approve(&csr);
    device.join(plane, &plane.endpoint(), &token, &[]).success();
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn beside_a_daemon_the_request_is_handed_over() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let mut daemon = device.daemon();
    assert_eq!(device.status()["state"], "unenrolled");
    device.wait_for_reason("TokenNeeded");

    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();

    daemon.wait_for_log("enrolled");
    assert_eq!(device.status()["state"], "valid");
    device.run(&["rotate"]).success();
    assert!(daemon.is_running());
    assert_kubectl_works(plane, &device);
}

#[test]
fn the_token_may_come_from_a_file() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let file = device.write("token", plane.token() + "\n");
    let pin = plane.pin();
    device
        .run(&["join", &plane.endpoint(), "--token-file", &file, "--discovery-token-ca-cert-hash", &pin])
        .success();
    assert_kubectl_works(plane, &device);
}

#[test]
fn the_token_may_come_on_standard_input_even_if_that_is_a_socket() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (mut ours, theirs) = UnixStream::pair().unwrap();
    writeln!(ours, "{}", plane.token()).unwrap();
    drop(ours);
    let mut join = device.command(&[
        "join",
        &plane.endpoint(),
        "--token-file",
        "-",
        "--discovery-token-ca-cert-hash",
        &plane.pin(),
    ]);
    let output = join.stdin(OwnedFd::from(theirs)).output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn endless_standard_input_is_refused_at_the_limit() {
    let device = Device::default();
    let mut join = device.command(&["join", "127.0.0.1:1", "--token-file", "-"]);
    let output = join.stdin(std::fs::File::open("/dev/zero").unwrap()).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("over the limit"), "{output:?}");
}

#[test]
fn the_daemon_takes_the_kubelets_flags() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let bootstrap = device.write("elsewhere/bootstrap", plane.kubeconfig().token(&plane.token()).to_string());
    let (kubeconfig, pki, name) =
        (device.path("kubelet.conf"), device.path("pki"), format!("{}-b", device.name));
    let files = ["--bootstrap-kubeconfig", &bootstrap, "--kubeconfig", &kubeconfig, "--cert-dir", &pki];
    let daemon = device.spawn(&[&["run", "--hostname-override", &name], &files[..]].concat());

    daemon.wait_for_log("enrolled");

    assert!(device.directory.join("pki/kubelet-client-current.pem").exists());
    assert_eq!(kubectl_user(&mut plane.kubectl(kubeconfig)), format!("system:node:{name}"));
    device.run(&["status"]).success();
}

#[test]
fn the_bootstrap_kubeconfig_may_be_a_systemd_credential() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    device.write("credentials/bootstrap.kubeconfig", plane.kubeconfig().token(&plane.token()).to_string());
    let directory = device.path("credentials");
    let device = device.with_env("CREDENTIALS_DIRECTORY", &directory);
    let _daemon = device.daemon();
    device.wait_for_state("valid");
}
