//! The `certificates` setting: further certificates that a box keeps beside its own.

use std::path::Path;
use std::process::Command;

use keylet_tests::control_plane::Csr;
use keylet_tests::listener::Port;
use keylet_tests::pki::{Certificate, Template};
use keylet_tests::{ControlPlane, Device, Process, process, tools, wait};

use crate::control_planes;
use crate::network::IsolatedNetwork;
use crate::support::*;

/// The CSR that the entry in `dir` is waiting on.
pub fn pending(plane: &ControlPlane, device: &Device, dir: &str) -> Csr {
    wait::some("the entry's request", || {
        let status = device.status();
        let entry =
            status["certificates"].as_array()?.iter().find(|entry| entry["dir"] == *device.path(dir))?;
        let path = format!(
            "/apis/certificates.k8s.io/v1/certificatesigningrequests/{}",
            entry["pendingRequest"].as_str()?
        );
        let reply = plane.try_admin(keylet_tests::http::Message::get(&path)).unwrap();
        (reply.status == 200).then(|| Csr(reply.json())).filter(Csr::is_pending)
    })
}

fn written(device: &Device, dir: &str, other_than: Option<&Certificate>) -> Certificate {
    let file = device.path(&format!("{dir}/tls.crt"));
    wait::some("the entry's files", || {
        Certificate::read(Path::new(&file)).filter(|new| Some(new) != other_than)
    })
}

fn openssl() -> Command {
    Command::new(tools::openssl().unwrap())
}

#[test]
fn a_serving_certificate_follows_the_boxs_addresses_and_serves_tls() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let _bridge = network.bridge("127.0.0.1:6443", plane.address());
    network.ip("address add 192.0.2.7/32 dev lo");
    let device = network.sandbox.device();
    device.join(plane, "127.0.0.1:6443", &plane.token(), &[]).success();
    let hook = format!("onChange: [touch, {}]", device.path("hooked"));
    device.configure(&format!(
        "certificates: [{{signerName: kubernetes.io/kubelet-serving, dir: serving, {hook}}}]"
    ));
    let daemon = device.daemon();
    plane.approve(&pending(plane, &device, "serving"));
    let first = written(&device, "serving", None);
    wait::until("the hook", || device.directory.join("hooked").exists());

    let is_verified_as = |check: &str, name: &str| {
        let (port, file) = (Port::reserve(), |name: &str| device.path(&format!("serving/{name}")));
        let address = port.address().to_string();
        let server = Process::start(openssl().args([
            "s_server",
            "-www",
            "-accept",
            &address,
            "-cert",
            &file("tls.crt"),
            "-key",
            &file("tls.key"),
        ]));
        wait::until("the TLS server", || server.stdout().contains("ACCEPT"));
        let arguments = [
            "s_client",
            "-connect",
            &address,
            "-CAfile",
            &file("ca.crt"),
            "-verify_return_error",
            check,
            name,
        ];
        process::run(openssl().args(arguments)).succeeded()
    };
    assert!(is_verified_as("-verify_hostname", &device.name) && is_verified_as("-verify_ip", "192.0.2.7"));

    // A boot with the link down, and the files in /run.
    daemon.terminate().success();
    network.ip("address del 192.0.2.7/32 dev lo");
    std::fs::remove_dir_all(device.path("serving")).unwrap();
    let _daemon = device.daemon();
    assert_eq!(written(&device, "serving", None), first);
    let entry = device.status()["certificates"][0].clone();
    assert!(entry["state"] == "valid" && entry["pendingRequest"].is_null(), "{entry}");

    network.ip("address add 192.0.2.8/32 dev lo");
    let csr = pending(plane, &device, "serving");
    assert_eq!(written(&device, "serving", None), first, "the old one serves until the new one is there");
    let waiting = device.status()["certificates"][0].clone();
    assert_eq!((&waiting["state"], &waiting["identity"]), (&"renewing".into(), &entry["identity"]));
    plane.approve(&csr);
    written(&device, "serving", Some(&first));
    assert!(is_verified_as("-verify_ip", "192.0.2.8") && !is_verified_as("-verify_ip", "192.0.2.7"));
}

#[test]
fn a_stuck_certificate_delays_no_other_and_a_restart_makes_no_new_csr() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    device.configure(
        "certificates:\n- {signerName: example.com/nobody, commonName: x, dir: stuck}\n\
         - {app: telemetry, dir: app, expirationSeconds: 600}",
    );
    let daemon = device.daemon();
    let stuck = pending(plane, &device, "stuck");

    plane.approve(&pending(plane, &device, "app"));

    let certificate = written(&device, "app", None);
    assert_eq!(certificate.validity.end - certificate.validity.start, 900);
    let user = kubectl_user(&mut plane.kubectl(device.path("app/exec.kubeconfig")));
    assert_eq!(user, format!("keylet:app:telemetry:{}", device.name));
    device.run(&["rotate"]).success();
    device.wait_for_reason("ApprovalPending");
    assert_eq!(device.status()["state"], "valid");

    daemon.terminate().success();
    assert_eq!(device.status()["certificates"][1]["state"], "valid");
    let _daemon = device.daemon();
    assert_eq!(pending(plane, &device, "stuck").name(), stuck.name());
    assert_eq!(written(&device, "app", None), certificate);
}

#[test]
fn an_app_follows_its_box_to_another_cluster() {
    let (former, next) = (control_planes::kubeadm(), control_planes::short_lived());
    let device = Device::joined(former);
    device.configure("certificates: [{app: telemetry, dir: app}]");
    let _daemon = device.daemon();
    former.approve(&pending(former, &device, "app"));
    let old = written(&device, "app", None);

    device.join(next, &next.endpoint(), &next.token(), &[]).success();

    next.approve(&pending(next, &device, "app"));
    written(&device, "app", Some(&old));
    let user = kubectl_user(&mut next.kubectl(device.path("app/kubeconfig")));
    assert_eq!(user, format!("keylet:app:telemetry:{}", device.name));
}

#[test]
fn a_certificate_for_another_service_is_verified_by_its_contents_and_renewed() {
    let plane = control_planes::kubeadm();
    let entry = "{signerName: example.com/web, commonName: web, dnsNames: [web.example], usages: [server auth], dir: web, renewAfter: 1s}";
    let answered = |names: &[&str], validity| {
        let device = Device::joined(plane);
        device.configure(&format!("certificates: [{entry}]"));
        let daemon = device.daemon();
        let template = Template { common_name: "web".into(), ..Template::server(names).valid(validity) };
        sign(plane, &pending(plane, &device, "web"), &keylet_tests::pki::Authority::new("web"), &template);
        (device, daemon)
    };
    let later = lasting(9000).end..lasting(99_000).end;
    for (names, validity, cause) in
        [(["other.example"], lasting(9000), "names"), (["web.example"], later, "not valid yet")]
    {
        let (device, _daemon) = answered(&names, validity);
        assert!(device.wait_for_reason("CertificateUnusable").to_string().contains(cause));
        assert!(!device.directory.join("web/tls.crt").exists());
    }

    let (device, _daemon) = answered(&["web.example"], lasting(9000));

    let first = written(&device, "web", None);
    assert!(!device.directory.join("web/kubeconfig").exists());
    let next = pending(plane, &device, "web");
    assert_eq!(next.username(), node_user(&device));
    assert_eq!(written(&device, "web", None), first);
}
