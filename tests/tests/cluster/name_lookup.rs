//! Resolvers that work by half, or not at all. Set `KEYLET_BIN` to a static build to test musl's.

use keylet_tests::{Device, Process};

use crate::control_planes::{self, SERVER_NAME};
use crate::network::IsolatedNetwork;

/// A box whose names come from `tests/src/bin/resolver.rs`.
struct Resolved {
    network: IsolatedNetwork,
    device: Device,
    _resolver: Process,
}

impl Resolved {
    fn new() -> Resolved {
        let network = IsolatedNetwork::new();
        // It may be a link into /run, which the network has emptied.
        let make_target = r#"f=$(readlink -m /etc/resolv.conf); [ -e "$f" ] || install -D /dev/null "$f""#;
        network.sandbox.sh(make_target, &[]);
        network
            .sandbox
            .replace_file("/etc/resolv.conf", "nameserver 127.0.0.1\noptions timeout:2 attempts:1\n");
        let device = network.sandbox.device();
        let treatments = device.write("treatments", "answer answer");
        let resolver =
            Process::start(network.sandbox.command(env!("CARGO_BIN_EXE_resolver")).arg(treatments));
        resolver.wait_for_log("listening");
        Resolved { network, device, _resolver: resolver }
    }

    fn join(&self) {
        let plane = control_planes::kubeadm();
        self.device
            .join(plane, &format!("{SERVER_NAME}:6443"), &plane.token(), &["--timeout", "60s"])
            .success();
    }
}

#[test]
fn either_address_family_serves_however_the_other_fails() {
    for (address, pattern) in [("127.0.0.1:6443", "answer _"), ("[::1]:6443", "_ answer")] {
        let rig = Resolved::new();
        let _bridge = rig.network.bridge(address, control_planes::kubeadm().address());
        for failure in ["empty", "fail", "refuse", "unknown", "drop"] {
            eprintln!("{}", pattern.replace('_', failure));
            rig.device.write("treatments", pattern.replace('_', failure));
            // A box without state knows no address to fall back on.
            let _ = std::fs::remove_dir_all(rig.device.state_dir());
            rig.join();
        }
    }
}

#[test]
fn without_a_resolver_the_address_that_last_worked_is_used_after_a_restart_and_verified() {
    let (rig, plane) = (Resolved::new(), control_planes::kubeadm());
    let bridge = rig.network.bridge("127.0.0.1:6443", plane.address());
    rig.join();

    for failure in ["drop drop", "fail fail", "unknown unknown"] {
        rig.device.write("treatments", failure);
        let daemon = rig.device.daemon();
        rig.device.run(&["rotate", "--timeout", "90s"]).success();
        daemon.wait_for_log("using the address that last worked");
    }
    rig.device.run(&["doctor"]).exits(1).mentions(&["FAILED  name lookup"]);

    // The address has gone to another cluster.
    drop(bridge);
    let stranger = keylet_tests::Interceptor::start(control_planes::short_lived());
    let _bridge = rig.network.bridge("127.0.0.1:6443", stranger.address());
    let _daemon = rig.device.daemon();
    assert!(
        rig.device.wait_for_reason("ServerUnreachable")["message"].to_string().contains("cannot resolve")
    );
    assert!(stranger.connections() > 0 && stranger.seen().is_empty());
}
