//! Measures enrolment: the time from exec to a certificate that is verified and on disk.

use std::thread::sleep;
use std::time::Duration;

use keylet_tests::{Device, Process};

use super::kubelet::Kubelet;
use super::table::Table;
use super::{Bench, Peers, median, milliseconds, time_until};

const ROUNDS: usize = 41;
const KUBELET_ROUNDS: usize = 7;

pub fn measure(bench: &Bench, peers: &Peers) {
    let bootstrap = bench.plane.kubeconfig().token(&bench.plane.token());
    let time = |start: &dyn Fn(&Device) -> Process| {
        let device = Device::default();
        device.write_bootstrap(&bootstrap);
        // Keeps under the approver's rate limit.
        sleep(Duration::from_millis(200));
        let agent = start(&device);
        milliseconds(time_until("an enrolment", || agent.log().contains("enrolled")))
    };
    // In turn, so that both meet the same noise.
    let (keylet, kube_rs): (Vec<_>, Vec<_>) = (0..ROUNDS)
        .map(|_| {
            (time(&|device| bench.start(device, "run")), time(&|device| peers.start_kube_rs_agent(device)))
        })
        .unzip();
    let kubelet = (0..KUBELET_ROUNDS).map(|_| milliseconds(Kubelet::enrol(bench, peers).enrolment));

    let mut table = Table::new(&format!("Exec to a proven, durable certificate: median of {ROUNDS}"));
    let keylet = median(keylet);
    table.row("keylet run", keylet, "ms");
    table.peer("kube-rs agent", median(kube_rs), "ms", keylet);
    table.peer(
        &format!("kubelet, until its file appears: median of {KUBELET_ROUNDS}"),
        median(kubelet),
        "ms",
        keylet,
    );
    table.print();
}
