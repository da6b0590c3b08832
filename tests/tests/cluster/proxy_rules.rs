//! The requests and the local users that `keylet proxy` refuses.

use keylet_tests::client::{Endpoint, LocalProxy, reviewed_user, self_review};
use keylet_tests::control_plane::CSRS;
use keylet_tests::http::Message;
use keylet_tests::listener::Port;
use keylet_tests::{Device, Interceptor, Sandbox, process};

use crate::control_planes;
use crate::support::*;

/// A proxy with an administrator's rights, so that only its own rules can refuse anything.
struct AdminProxy {
    proxy: LocalProxy,
    upstream: Interceptor,
    device: Device,
}

impl AdminProxy {
    fn start(device: Device, endpoint: Endpoint, args: &[&str]) -> AdminProxy {
        let plane = control_planes::kubeadm();
        let upstream = Interceptor::start(plane);
        let kubeconfig = plane.kubeconfig().server(&upstream.url()).token(plane.admin_token());
        let source = device.write("source", kubeconfig.to_string());
        let proxy = LocalProxy::keylet_on(endpoint, &device, &[&["--kubeconfig", &source], args].concat());
        AdminProxy { proxy, upstream, device }
    }

    fn on_socket(device: Device, args: &[&str]) -> AdminProxy {
        let endpoint = Endpoint::Unix(device.directory.join("api.sock"));
        AdminProxy::start(device, endpoint, args)
    }

    #[track_caller]
    fn assert_refuses(&self, request: &[u8], codes: &[u16]) {
        let (forwarded, mut client) = (self.upstream.seen().len(), self.proxy.connect().unwrap());
        client.send(request).unwrap();
        let (reply, request) = (client.receive().unwrap(), String::from_utf8_lossy(request));
        assert!(codes.contains(&reply.status), "{} for {request}", reply.status);
        assert_eq!(reply.json()["kind"], "Status");
        assert_eq!(self.upstream.seen().len(), forwarded, "forwarded {request}");
    }
}

#[test]
fn a_clients_own_credentials_and_impersonation_are_dropped() {
    let rig = AdminProxy::on_socket(Device::default(), &[]);
    let request = self_review()
        .with("authorization", &format!("Bearer {}", control_planes::kubeadm().token()))
        .with("Impersonate-User", "someone")
        .with("IMPERSONATE-GROUP", "system:masters")
        .with("Impersonate-Extra-Scopes", "all");

    assert_eq!(reviewed_user(&rig.proxy.send(&request)), "admin");

    let names: Vec<_> =
        rig.upstream.seen()[0].request.headers.iter().map(|(name, _)| name.to_lowercase()).collect();
    assert_eq!(names.iter().filter(|name| *name == "authorization").count(), 1);
    assert!(!names.iter().any(|name| name.starts_with("impersonate")));
}

#[test]
fn ambiguous_framing_is_refused() {
    let rig = AdminProxy::on_socket(Device::default(), &[]);
    for headers in [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: +5",
        "Content-Length: 5, 5",
        "Content-Length : 5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "X-Folded: a\r\n Content-Length: 5",
    ] {
        let request = format!("POST /api HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n0\r\n\r\n");
        rig.assert_refuses(request.as_bytes(), &[400]);
    }
}

#[test]
fn a_browsers_request_is_refused() {
    let rig = AdminProxy::on_socket(Device::default(), &[]);
    rig.assert_refuses(&Message::get("/api").with("Origin", "http://localhost").to_bytes(), &[403]);
}

#[test]
fn csrs_can_be_read_but_not_written_however_the_path_is_spelt() {
    let rig = AdminProxy::on_socket(Device::default(), &[]);
    rig.proxy.send(&Message::get(&format!("{CSRS}?limit=1"))).success();
    for (method, path) in [
        ("POST", CSRS.into()),
        ("post", CSRS.into()),
        ("POST", format!("{CSRS}/?dryRun=All")),
        ("PUT", format!("{CSRS}/absent/approval")),
        ("PATCH", format!("{CSRS}/absent/status")),
        ("DELETE", format!("{CSRS}/absent")),
        ("POST", CSRS.replace("v1", "v1beta1")),
        ("POST", CSRS.replace("certificates", "%63ertificates")),
        ("POST", CSRS.replace("/v1/", "%2Fv1%2f")),
        ("POST", CSRS.replace("/apis/", "//apis//")),
        ("POST", format!("/api/..{CSRS}")),
        ("POST", format!("http://localhost{CSRS}")),
    ] {
        rig.assert_refuses(&Message::request(method, &path).with_body("{}").to_bytes(), &[400, 403]);
    }
}

#[test]
fn tcp_is_loopback_only_and_checks_host() {
    let port = Port::reserve();
    let rig = AdminProxy::start(Device::default(), Endpoint::Tcp(port.address()), &[]);
    for host in [port.address().to_string(), format!("localhost:{}", port.number)] {
        rig.proxy.send(&Message::get("/api").with("Host", &host)).success();
    }
    for host in ["rebound.keylet.test", "localhost.keylet.test", "127.0.0.1.keylet.test"] {
        rig.assert_refuses(&Message::get("/api").with("Host", host).to_bytes(), &[400, 403]);
    }

    // In a network of its own, where a failure of this rule would expose nothing.
    let sandbox = Sandbox::offline();
    let everywhere = ["proxy", "--kubeconfig", &rig.device.path("source"), "--listen", "0.0.0.0:8001"];
    sandbox.device().run(&everywhere).exits(2).mentions(&["loopback"]);
}

/// The status that another user in `group` gets, or why it got none.
fn asked_by_other_user(sandbox: &Sandbox, group: u32, endpoint: &Endpoint) -> String {
    let other = Device { launcher: sandbox.launcher_as(OTHER_USER, group), ..Device::default() };
    let mut curl = other.program("curl");
    curl.args(["--silent", "--output", "/dev/null", "--write-out", "%{http_code}"]);
    match endpoint {
        Endpoint::Unix(path) => curl.arg("--unix-socket").arg(path).arg("http://localhost/api"),
        Endpoint::Tcp(address) => curl.arg(format!("http://{address}/api")),
    };
    let output = process::run(&mut curl);
    output.stdout + &output.stderr
}

#[test]
fn the_socket_is_private_unless_a_group_is_named() {
    let sandbox = with_operators();
    let private = AdminProxy::on_socket(sandbox.device(), &[]);
    assert_eq!(mode(private.device.path("api.sock")), 0o600);
    assert_eq!(asked_by_other_user(&sandbox, OPERATORS, &private.proxy), "000");

    let shared = AdminProxy::on_socket(sandbox.device(), &["--group", "operators"]);
    assert_eq!(asked_by_other_user(&sandbox, OPERATORS, &shared.proxy), "200");
    assert_eq!(asked_by_other_user(&sandbox, OTHER_USER, &shared.proxy), "000");
}

#[test]
fn tcp_serves_other_users_only_when_told_to() {
    let sandbox = with_operators();
    for (args, expected) in [(&[][..], "403"), (&["--allow-any-user"], "200")] {
        let port = Port::reserve();
        let rig = AdminProxy::start(sandbox.device(), Endpoint::Tcp(port.address()), args);
        assert_eq!(asked_by_other_user(&sandbox, OPERATORS, &rig.proxy), expected);
        assert_eq!(rig.proxy.user(), "admin");
    }
}

#[test]
fn tcp_refuses_a_peer_whose_user_it_cannot_tell() {
    let (sandbox, port) = (Sandbox::on_this_network(), Port::reserve());
    let rig = AdminProxy::start(sandbox.device(), Endpoint::Tcp(port.address()), &[]);
    assert_eq!(rig.proxy.user(), "admin");
    sandbox.sh("mount -t tmpfs hidden /proc", &[]);
    rig.assert_refuses(&Message::get("/api").to_bytes(), &[403]);
}

#[test]
fn a_socket_in_use_or_a_file_in_its_place_is_left_alone() {
    let rig = AdminProxy::on_socket(Device::default(), &[]);
    let source = rig.device.path("source");
    for path in [rig.device.path("api.sock"), source.clone()] {
        assert_refused(
            &rig.device.run(&["proxy", "--kubeconfig", &source, "--listen", &format!("unix:{path}")]),
            &[&path],
        );
    }
    assert_eq!(rig.proxy.user(), "admin");

    let AdminProxy { proxy, device, .. } = rig;
    drop(proxy);
    assert_eq!(
        AdminProxy::on_socket(device, &[]).proxy.user(),
        "admin",
        "the socket of a killed proxy is taken over"
    );
}
