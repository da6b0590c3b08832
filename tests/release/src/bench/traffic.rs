//! Measures the bytes of a renewal and of a day's check-ins, on each kind of cluster.

use std::path::Path;
use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use keylet_tests::{ControlPlane, Process, process, wait};

use super::table::Table;
use super::{Bench, admin_command, kubeadm_like_plane, median};
use crate::network::{MeteredNetwork, Traffic};
use crate::usage;

/// Longer than keylet keeps a connection, so that each exchange pays for a new one, as on a real box.
const QUIET: Duration = Duration::from_secs(40);
/// How long to wait for the requests that follow a renewal or a check-in.
const FOLLOW_UP: Duration = Duration::from_secs(10);
const ROUNDS: usize = 3;
/// With the default `checkIn` of 6h.
const CHECK_INS_A_DAY: usize = 4;

pub fn measure(bench: &Bench) -> Result<()> {
    let keylet = bench.keylet.as_path();
    let (initialised, recovering) = (kubeadm_like_plane()?, kubeadm_like_plane()?);
    process::run(&mut admin_command(keylet, &initialised, "cluster init")).success();
    process::run(&mut admin_command(keylet, &recovering, "cluster init --recovery")).success();
    let _controller = Process::start(&mut admin_command(keylet, &recovering, "controller"));
    thread::scope(|scope| {
        for (cluster, plane) in [
            ("as kubeadm makes it", &bench.plane),
            ("after keylet cluster init", &initialised),
            ("after keylet cluster init --recovery", &recovering),
        ] {
            scope.spawn(move || report(keylet, plane, cluster));
        }
    });
    Ok(())
}

fn report(keylet: &Path, plane: &ControlPlane, cluster: &str) {
    let (bare, renewals, day) = thread::scope(|scope| {
        let day = scope.spawn(|| idle_day(keylet, plane));
        let bare = scope.spawn(|| renewals(keylet, plane, "checkIn: off"));
        let reported = renewals(keylet, plane, "");
        (bare.join().expect("the renewals"), reported, day.join().expect("the check-ins"))
    });
    let mut table = Table::new(&format!("On a cluster {cluster}; a renewal is the median of {ROUNDS}"));
    let mut rows = |label: &str, samples: &[Traffic]| {
        table.row(label, median(samples.iter().map(|one| one.tls_bytes as f64)), "bytes of TLS");
        table.row("", median(samples.iter().map(|one| one.ip_bytes as f64)), "bytes of IP");
    };
    let (renewals, written): (Vec<_>, Vec<_>) = renewals.into_iter().unzip();
    rows("A day idle, which is four check-ins", &[day]);
    rows("One renewal", &Vec::from_iter(bare.iter().map(|(traffic, _)| *traffic)));
    rows("One renewal, with the check-in that reports it", &renewals);
    table.row("", median(written), "bytes to disk");
    table.print();
}

/// The traffic of each renewal, and what it wrote to disk.
fn renewals(keylet: &Path, plane: &ControlPlane, configuration: &str) -> Vec<(Traffic, f64)> {
    let network = MeteredNetwork::to(plane);
    let device = network.sandbox.device();
    device.configure(configuration);
    let daemon = crate::enrolled_daemon(&device, keylet, plane);
    sleep(FOLLOW_UP + QUIET);
    let renew = |_| {
        let (traffic, written) = (network.traffic(), usage::bytes_to_disk(daemon.id()));
        crate::rotate(&device, keylet);
        sleep(FOLLOW_UP + QUIET);
        (network.traffic() - traffic, (usage::bytes_to_disk(daemon.id()) - written) as f64)
    };
    (0..ROUNDS).map(renew).collect()
}

/// The traffic of a day's check-ins in a row, with `checkIn` shortened.
fn idle_day(keylet: &Path, plane: &ControlPlane) -> Traffic {
    let network = MeteredNetwork::to(plane);
    let device = network.sandbox.device();
    device.configure(&format!("checkIn: {}s", (FOLLOW_UP + QUIET).as_secs()));
    let _daemon = crate::enrolled_daemon(&device, keylet, plane);
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", device.name);
    let version = || plane.get(&lease)["metadata"]["resourceVersion"].clone();
    sleep(2 * FOLLOW_UP);
    let after_the_next = |_| {
        let last = version();
        wait::until("a check-in", || version() != last);
        sleep(FOLLOW_UP);
        network.traffic()
    };
    let totals: Vec<_> = (0..=CHECK_INS_A_DAY).map(after_the_next).collect();
    totals[CHECK_INS_A_DAY] - totals[0]
}
