//! Bad links, restarts, names and addresses.

use std::net::SocketAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use keylet_tests::control_plane::MANUAL_GROUP;
use keylet_tests::{
    Component, Device, Interceptor, NetworkFault, Options, Process, Relay, Sandbox, Scratch, pki, tools, wait,
};

use crate::control_planes::{self, SERVER_NAME};
use crate::support::*;

const BRIDGE: &str = env!("CARGO_BIN_EXE_bridge");

/// A network namespace in which only what a test has bridged in exists, and names come from a hosts file.
pub struct IsolatedNetwork {
    pub sandbox: Sandbox,
    files: Scratch,
}

impl IsolatedNetwork {
    pub fn new() -> IsolatedNetwork {
        let network = IsolatedNetwork { sandbox: Sandbox::offline(), files: Scratch::new("island") };
        network.ip("link set lo up");
        network.set_hosts(&[]);
        network
            .sandbox
            .sh(r#"mount --bind "$1" /etc/hosts"#, &[&network.files.join("hosts").to_string_lossy()]);
        // Also hides the sockets through which the C library would ask this machine's own resolvers.
        network.sandbox.sh("mount -t tmpfs run /run", &[]);
        network
    }

    /// Makes these the addresses of [`SERVER_NAME`].
    pub fn set_hosts(&self, addresses: &[&str]) {
        let lines: String = addresses.iter().map(|address| format!("{address} {SERVER_NAME}\n")).collect();
        std::fs::write(self.files.join("hosts"), lines).unwrap();
    }

    pub fn name_host(&self, name: &str, address: &str) {
        let file = self.files.join("hosts");
        let lines = std::fs::read_to_string(&file).unwrap();
        std::fs::write(file, format!("{lines}{address} {name}\n")).unwrap();
    }

    /// Serves `outside` at the address `inside`, until the result is dropped.
    pub fn bridge(&self, inside: &str, outside: SocketAddr) -> [Process; 2] {
        self.carry(inside, Command::new(BRIDGE), &outside.to_string())
    }

    /// The same for an address on another isolated network.
    pub fn link(&self, inside: &str, other: &IsolatedNetwork, outside: &str) -> [Process; 2] {
        self.carry(inside, other.sandbox.command(BRIDGE), outside)
    }

    fn carry(&self, inside: &str, mut far_half: Command, outside: &str) -> [Process; 2] {
        let socket = self.files.join(pki::random_hex(8));
        let halves = [
            Process::start(far_half.args(["outside", outside]).arg(&socket)),
            Process::start(self.sandbox.command(BRIDGE).args(["inside", inside]).arg(&socket)),
        ];
        halves.iter().for_each(|half| half.wait_for_log("listening"));
        halves
    }

    pub fn ip(&self, arguments: &str) {
        let ip = tools::installed("ip").expect("this test needs the ip command: install iproute2");
        self.sandbox.sh(&format!(r#""$1" {arguments}"#), &[&ip.to_string_lossy()]);
    }

    fn joined(&self, endpoint: &str) -> Device {
        let (plane, device) = (control_planes::kubeadm(), self.sandbox.device());
        device.join(plane, endpoint, &plane.token(), &[]).success();
        device
    }
}

#[test]
fn resets_at_any_point_of_a_conversation_only_delay_it() {
    let plane = control_planes::kubeadm();
    let link = Relay::start(plane.address());
    let device = bootstrapped(plane, &link.url());
    // From inside the handshake to inside the replies, each tried by a daemon that is then killed.
    for bytes in (0..6000).step_by(400) {
        link.set(NetworkFault::ResetAfter(bytes));
        let _daemon = device.daemon();
        device.wait_for_status("an outcome", |status| {
            status["state"] == "valid" || !status["problem"].is_null()
        });
    }
    link.set(NetworkFault::None);

    let _daemon = device.daemon();

    device.wait_for_state("valid");
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn a_link_that_passes_one_byte_at_a_time_works() {
    let plane = control_planes::oldest();
    let (link, device) = (Relay::start(plane.address()), Device::default());
    link.set(NetworkFault::Trickle);
    device.join(plane, &link.address().to_string(), &plane.token(), &[]).success();
}

#[test]
fn silence_runs_into_a_deadline_and_does_not_block_status() {
    let plane = control_planes::kubeadm();
    let link = Relay::start(plane.address());
    link.set(NetworkFault::Silence);
    let device = bootstrapped(plane, &link.url());
    let _daemon = device.daemon();
    device.wait_for_reason("ServerUnreachable");
    link.set(NetworkFault::None);
    device.wait_for_state("valid");
}

#[test]
fn a_pending_request_survives_a_restart_of_the_server() {
    let (plane, device) = (control_planes::private(Options::default()), Device::default());
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token_in(MANUAL_GROUP)));
    let mut daemon = device.daemon();
    device.wait_for_reason("ApprovalPending");

    plane.stop_component(Component::ApiServer);
    plane.stop_component(Component::ControllerManager);
    device.wait_for_reason("ServerUnreachable");
    plane.start_component(Component::ApiServer).unwrap();
    plane.start_component(Component::ControllerManager).unwrap();
    plane.approve(&plane.pending_csr(&device.name));

    device.wait_for_state("valid");
    assert!(daemon.is_running());
    assert_eq!(plane.csrs(&device.name).len(), 1);
}

#[test]
fn every_address_of_a_name_is_tried() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let mute = Relay::start(plane.address());
    mute.set(NetworkFault::Silence);
    let _bridges =
        [network.bridge("127.0.0.3:6443", mute.address()), network.bridge("127.0.0.4:6443", plane.address())];
    // No route, nothing listening, no answer to the handshake, and the real one.
    network.set_hosts(&["192.0.2.1", "127.0.0.2", "127.0.0.3", "127.0.0.4"]);
    let device = network.sandbox.device();
    device.write_bootstrap(
        &plane.kubeconfig().server(&format!("https://{SERVER_NAME}:6443")).token(&plane.token()),
    );
    let _daemon = device.daemon();
    device.wait_for_state("valid");
}

#[test]
fn a_name_is_resolved_again() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let old = network.bridge("127.0.0.2:6443", plane.address());
    network.set_hosts(&["127.0.0.2"]);
    let device = network.joined(&format!("{SERVER_NAME}:6443"));
    let _daemon = device.daemon();
    device.run(&["rotate"]).success();

    drop(old);
    let _new = network.bridge("127.0.0.3:6443", plane.address());
    network.set_hosts(&["127.0.0.3"]);

    device.run(&["rotate"]).success();
}

#[test]
fn an_ipv6_address_has_brackets_in_url_and_host_and_none_in_tls() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let interceptor = Interceptor::start(plane);
    let _bridge = network.bridge("[::1]:6443", interceptor.address());

    let device = network.joined("[::1]:6443");

    let mut kubectl = device.program(plane.binaries.path("kubectl"));
    assert_eq!(kubectl_user(kubectl.arg("--kubeconfig").arg(device.kubeconfig())), node_user(&device));
    for seen in interceptor.seen() {
        assert_eq!((seen.request.header("host"), seen.server_name.as_deref()), (Some("[::1]:6443"), None));
    }
}

#[test]
fn a_local_name_that_does_not_resolve_is_explained_and_an_address_with_a_tls_name_works() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let (device, token) = (network.sandbox.device(), plane.token());
    let _bridge = network.bridge("127.0.0.2:6443", plane.address());
    let join = |endpoint| device.join(plane, endpoint, &token, &["--timeout", "15s"]);

    assert_refused(&join("cluster.local:6443"), &[".local", "--tls-server-name"]);
    assert_refused(&join("127.0.0.2:6443"), &["--tls-server-name"]);
    device.join(plane, "127.0.0.2:6443", &token, &["--tls-server-name", SERVER_NAME]).success();

    device.run(&["rotate"]).success();
}

#[test]
fn a_returning_route_ends_the_back_off() {
    let (plane, network) = (control_planes::kubeadm(), IsolatedNetwork::new());
    let link = Relay::start(plane.address());
    link.set(NetworkFault::Reset);
    let _bridge = network.bridge("127.0.0.1:6443", link.address());
    let device = network.sandbox.device();
    device.write_bootstrap(&plane.kubeconfig().server("https://127.0.0.1:6443").token(&plane.token()));
    let _daemon = device.daemon();
    // After six failures the next try is at least sixteen seconds away.
    wait::until("six failures", || link.connections() >= 6);
    let (failures, since) = (link.connections(), Instant::now());
    link.set(NetworkFault::None);

    network.ip("route add 192.0.2.0/24 dev lo");

    wait::until("the next try", || link.connections() > failures);
    assert!(since.elapsed() < Duration::from_secs(14), "the back-off ran its course");
    device.wait_for_state("valid");
}
