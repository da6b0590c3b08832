//! Reaching the server through a proxy. These run without DNS: a name can work only at the far end.

use keylet_tests::client::LocalProxy;
use keylet_tests::pki::{Authority, Template};
use keylet_tests::tunnel::{PASSWORD, Protocol, Tunnel};
use keylet_tests::{Device, Interceptor};

use crate::control_planes::{self, SERVER_NAME};
use crate::network::IsolatedNetwork;
use crate::support::*;

fn joins_and_rotates_through(protocol: Protocol) {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let tunnel = Tunnel::start(protocol, plane.address());
    let _bridge = network.bridge(&tunnel.address().to_string(), tunnel.address());
    for endpoint in [format!("{SERVER_NAME}:6443"), "[2001:db8::1]:6443".into()] {
        let (device, before) = (network.sandbox.device(), tunnel.destinations().len());

        device.join(plane, &endpoint, &plane.token(), &["--proxy-url", &tunnel.url()]).success();
        device.run(&["rotate"]).success();

        let mut kubectl = device.program(plane.binaries.path("kubectl"));
        assert_eq!(kubectl_user(kubectl.arg("--kubeconfig").arg(device.kubeconfig())), node_user(&device));
        assert!(tunnel.destinations()[before..].iter().all(|destination| *destination == endpoint));
    }
}

#[test]
fn a_box_behind_an_http_proxy_joins_and_rotates() {
    joins_and_rotates_through(Protocol::Connect);
}

#[test]
fn a_box_behind_a_socks_proxy_joins_and_rotates() {
    joins_and_rotates_through(Protocol::Socks5);
}

#[test]
fn an_https_proxy_is_verified_before_it_gets_its_password() {
    let plane = control_planes::kubeadm();
    let (tunnel, name) =
        (Tunnel::start(Protocol::Connect, plane.address()), Template::server(&["127.0.0.1"]));
    let (_stranger, untrusted) = tunnel.behind_tls(&Authority::new("stranger").issue(&name));
    let (_proxy, trusted) = tunnel.behind_tls(&plane.ca.issue(&name));
    let (device, bootstrap) = (Device::default(), plane.kubeconfig().token(&plane.token()));
    device.write_bootstrap(&bootstrap.clone().cluster("proxy-url", untrusted));
    let _daemon = device.daemon();
    let status = device.wait_for_status("a refusal", |status| !status["problem"].is_null()).to_string();
    assert!(status.contains("proxy") && status.contains("not signed by a CA"), "{status}");
    assert!(!status.contains(PASSWORD) && tunnel.destinations().is_empty());

    let (_misnamed, url) = tunnel.behind_tls(&plane.ca.issue(&Template::server(&["other.keylet.test"])));
    device.write_bootstrap(&bootstrap.clone().cluster("proxy-url", url));
    device.wait_for_status("the wrong name", |status| {
        status["problem"].to_string().contains("not valid for name")
    });

    device.write_bootstrap(&bootstrap.cluster("proxy-url", trusted));

    device.wait_for_state("valid");
    device.run(&["rotate"]).success();
    assert_kubectl_works(plane, &device);
    assert!(!tunnel.destinations().is_empty());
}

#[test]
fn the_join_line_works_through_an_https_proxy_that_the_system_trusts() {
    let (plane, company) = (control_planes::kubeadm(), Authority::new("company"));
    let tunnel = Tunnel::start(Protocol::Connect, plane.address());
    let (_proxy, url) = tunnel.behind_tls(&company.issue(&Template::server(&["127.0.0.1"])));
    let device = Device::default().with_env("SSL_CERT_FILE", "system.pem");
    device.write("system.pem", company.pem());

    device.join(plane, &plane.endpoint(), &plane.token(), &["--proxy-url", &url]).success();

    let before = tunnel.destinations().len();
    device.run(&["rotate"]).success();
    assert!(tunnel.destinations().len() > before);
}

#[test]
fn doctor_uses_the_route_and_credential_of_the_running_daemon() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let tunnel = Tunnel::start(Protocol::Connect, plane.address());
    let _bridge = network.bridge(&tunnel.address().to_string(), tunnel.address());
    let device = network.sandbox.device().with_env("HTTPS_PROXY", &tunnel.url());
    let credentials = device.path("unit");
    let mut device = device.with_env("CREDENTIALS_DIRECTORY", &credentials);
    let bootstrap = plane.kubeconfig().server(&format!("https://{SERVER_NAME}:6443")).token(UNKNOWN_TOKEN);
    device.write("unit/bootstrap.kubeconfig", bootstrap.to_string());
    let _daemon = device.daemon();
    device.environment.clear();

    let output = device.run(&["doctor"]).mentions(&["route: through http://", "FAILED  authentication"]);

    assert_refused(&output, &["unit/bootstrap.kubeconfig"]);
    assert!(!output.to_string().contains(PASSWORD));
}

#[test]
fn the_environment_chooses_the_route_as_it_does_for_kubectl() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let (tunnel, token) = (Tunnel::start(Protocol::Connect, plane.address()), plane.token());
    let _bridges = [
        network.bridge(&tunnel.address().to_string(), tunnel.address()),
        network.bridge("127.0.0.2:6443", plane.address()),
    ];
    network.set_hosts(&["127.0.0.2"]);
    let kubeconfig = plane.kubeconfig().server(&format!("https://{SERVER_NAME}:6443")).token(&token);
    for (variable, no_proxy, proxied) in [
        ("HTTPS_PROXY", "", true),
        ("https_proxy", "other.test", true),
        ("HTTP_PROXY", "", false),
        ("HTTPS_PROXY", "a.test, .keylet.test", false),
        ("HTTPS_PROXY", "keylet.test:443", true),
        ("HTTPS_PROXY", "127.0.0.0/8", true),
    ] {
        let device =
            network.sandbox.device().with_env(variable, &tunnel.url()).with_env("NO_PROXY", no_proxy);
        let args = ["--kubeconfig", &device.write("source", kubeconfig.to_string())];
        let kubectl = || kubectl_user(device.program(plane.binaries.path("kubectl")).args(args));
        let keylet = || LocalProxy::keylet(&device, &args).user();
        for client in [&kubectl as &dyn Fn() -> String, &keylet] {
            let before = tunnel.destinations().len();
            assert_eq!(client(), token_user(&token));
            assert_eq!(tunnel.destinations().len() > before, proxied, "{variable} with NO_PROXY={no_proxy}");
        }
    }
}

#[test]
fn a_proxys_refusal_is_reported_without_its_password_and_a_correction_is_followed() {
    let plane = control_planes::kubeadm();
    for protocol in [Protocol::Connect, Protocol::Socks5] {
        let (tunnel, direct) = (Tunnel::start(protocol, plane.address()), Interceptor::start(plane));
        let device = Device::default().with_env("KEYLET_LOG", "trace");
        let bootstrap = plane.kubeconfig().server(&direct.url()).token(&plane.token());
        let wrong = tunnel.url().replace(PASSWORD, &format!("{PASSWORD}-wrong"));
        device.write_bootstrap(&bootstrap.clone().cluster("proxy-url", wrong));
        let daemon = device.daemon();
        let problem = device.wait_for_reason("ServerUnreachable").to_string();
        assert!(problem.contains(&tunnel.address().to_string()), "{problem}");

        device.write_bootstrap(&bootstrap.cluster("proxy-url", tunnel.url()));

        let status = device.wait_for_state("valid").to_string();
        assert!(![problem, status, daemon.log()].concat().contains(PASSWORD));
        assert_eq!(direct.connections(), 0);
    }
}
