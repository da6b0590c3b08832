//! Counts a program's traffic with the API server, in a network namespace of its own.

use std::ops::Sub;
use std::process::Command;

use keylet_tests::{ControlPlane, Process, Relay, Sandbox, Scratch};

/// Brings loopback up so that it carries segments as Ethernet would, each with its own headers.
const LINK_UP: &str = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo mtu 1500 gso_max_segs 1 up";

/// A network namespace that counts the traffic between its programs and the API server.
///
/// Inside, the API server has its usual address. Connections leave through a Unix socket.
pub struct MeteredNetwork {
    pub sandbox: Sandbox,
    relay: Relay,
    inner_relay: Process,
    _outer_relay: Process,
    _socket: Scratch,
}

/// Counts of bytes and packets, with both directions added together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Traffic {
    pub tls_bytes: u64,
    /// With the headers of IP and TCP, and the packets that hold nothing else.
    pub ip_bytes: u64,
    pub packets: u64,
}

impl MeteredNetwork {
    pub fn to(plane: &ControlPlane) -> MeteredNetwork {
        let (sandbox, relay, directory) =
            (Sandbox::offline(), Relay::start(plane.address()), Scratch::new("link"));
        sandbox.sh(LINK_UP, &[]);
        let socat = |mut command: Command, from: String, to: String| {
            let socat = Process::start(command.args(["-d", "-d", &from, &to]));
            socat.wait_for_log("listening on");
            socat
        };
        let (socket, port) = (directory.join("api.sock").display().to_string(), plane.address().port());
        MeteredNetwork {
            _outer_relay: socat(
                Command::new("socat"),
                format!("UNIX-LISTEN:{socket},fork"),
                format!("TCP:{},nodelay", relay.address()),
            ),
            inner_relay: socat(
                sandbox.command("socat"),
                format!("TCP-LISTEN:{port},bind=127.0.0.1,nodelay,fork"),
                format!("UNIX:{socket}"),
            ),
            sandbox,
            relay,
            _socket: directory,
        }
    }

    /// The traffic since the namespace was made.
    pub fn traffic(&self) -> Traffic {
        let interfaces = crate::read(format!("/proc/{}/net/dev", self.inner_relay.id()));
        let loopback = interfaces.lines().find_map(|line| line.trim().strip_prefix("lo:")).expect("loopback");
        let mut counts = loopback.split_whitespace().map(|count| count.parse().expect("a count"));
        let mut next = || counts.next().expect("a count");
        Traffic { tls_bytes: self.relay.bytes() as u64, ip_bytes: next(), packets: next() }
    }
}

impl Sub for Traffic {
    type Output = Traffic;

    fn sub(self, earlier: Traffic) -> Traffic {
        Traffic {
            tls_bytes: self.tls_bytes - earlier.tls_bytes,
            ip_bytes: self.ip_bytes - earlier.ip_bytes,
            packets: self.packets - earlier.packets,
        }
    }
}
