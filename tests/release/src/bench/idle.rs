//! Measures the memory, traffic and wake-ups of an enrolled agent while nothing happens.

use std::thread::sleep;
use std::time::Duration;

use keylet_tests::{Scratch, wait};

use super::kubelet::Kubelet;
use super::table::Table;
use super::{Bench, Peers};
use crate::network::{MeteredNetwork, Traffic};
use crate::usage;

/// Enrolment, and what follows the making of a Node, are over by then.
const SETTLING: Duration = Duration::from_secs(40);
/// The kubelet posts its Node's status once in this time.
const MINUTES: u32 = 5;

/// An agent's traffic and context switches so far.
struct Counts {
    traffic: Traffic,
    switches: u64,
}

pub fn measure(bench: &Bench, peers: &Peers) {
    let directory = Scratch::new("installed");
    let peers = &Peers {
        kube_rs_agent: usage::uncached_copy(&peers.kube_rs_agent, &directory),
        containerd: peers.containerd.clone(),
    };
    let plain = bench.bootstrapped(Default::default());
    let keylet = bench.start(&plain, "run");
    let other = bench.bootstrapped(Default::default());
    let kube_rs = peers.start_kube_rs_agent(&other);
    let network = MeteredNetwork::to(&bench.plane);
    let node = bench.bootstrapped(network.sandbox.device());
    let keylet_node = bench.start(&node, "run --register-node");
    let kubelet = Kubelet::enrol(bench, peers);
    keylet.wait_for_log("enrolled");
    kube_rs.wait_for_log("enrolled");
    for name in [&node.name, &kubelet.device.name] {
        wait::until("a Node that is Ready", || is_ready(bench, name));
    }

    let count = || {
        [(&network, keylet_node.id()), (&kubelet.network, kubelet.pid())].map(|(network, pid)| Counts {
            traffic: network.traffic(),
            switches: usage::context_switches(pid).iter().sum(),
        })
    };
    sleep(SETTLING);
    let before = count();
    sleep(MINUTES * Duration::from_secs(60));
    let after = count();

    let mut table = Table::new("Idle RSS");
    let resident = |pid| usage::memory(pid)[0] as f64;
    let ours = resident(keylet.id());
    table.row("keylet run", ours, "KiB");
    table.row("keylet run --register-node", resident(keylet_node.id()), "KiB");
    table.peer("kube-rs agent", resident(kube_rs.id()), "KiB", ours);
    table.peer("kubelet, without its containerd", resident(kubelet.pid()), "KiB", ours);
    table.print();

    let mut table = Table::new(&format!("An idle Node: mean of {MINUTES} minutes"));
    let mut compare = |what: &str, unit: &str, scale: f64, count: fn(&Counts) -> u64| {
        let [ours, theirs] = [0, 1]
            .map(|agent| (count(&after[agent]) - count(&before[agent])) as f64 / f64::from(MINUTES) * scale);
        table.row(&format!("keylet run --register-node: {what}"), ours, unit);
        table.peer(&format!("kubelet: {what}"), theirs, unit, ours);
    };
    compare("context switches", "a minute", 1.0, |counts| counts.switches);
    compare("bytes of TLS", "a minute", 1.0, |counts| counts.traffic.tls_bytes);
    compare("bytes of IP", "a minute", 1.0, |counts| counts.traffic.ip_bytes);
    compare("MB of TLS", "a day", 1440e-6, |counts| counts.traffic.tls_bytes);
    compare("MB of IP", "a day", 1440e-6, |counts| counts.traffic.ip_bytes);
    table.print();
}

fn is_ready(bench: &Bench, name: &str) -> bool {
    let nodes = bench.plane.get(&format!("/api/v1/nodes?fieldSelector=metadata.name={name}"));
    let mut conditions = nodes["items"][0]["status"]["conditions"].as_array().into_iter().flatten();
    conditions.any(|condition| condition["type"] == "Ready" && condition["status"] == "True")
}
