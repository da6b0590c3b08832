//! Measures round trips and bytes on a slow IP link, which is what the user of a metered link pays for.

use std::thread::{self, sleep};
use std::time::Duration;

use anyhow::Result;
use keylet_tests::link::{Link, Quality, SERVER};
use keylet_tests::{ControlPlane, Device, Process, process, wait};

use super::table::Table;
use super::{Bench, Peers, admin_command, kubeadm_like_plane, kubelet};

/// Links without loss, so that the counts repeat. On the first, TCP's timer of 1 s makes it send each SYN several times.
const LINKS: [Quality; 2] = [
    Quality { loss: 0.0, ..Quality::REFERENCE },
    Quality { round_trip: Duration::from_millis(300), bytes_per_second: 20_000.0, loss: 0.0 },
];
/// A link that has carried nothing for this long has finished an exchange.
const QUIET: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(300);
/// Long enough for a check-in to end and the link to fall quiet.
const CHECK_IN: Duration = Duration::from_secs(60);
/// With the default `checkIn` of 6h.
const CHECK_INS_A_DAY: usize = 4;

/// Round trips, and bytes of IP both ways.
type Cost = [usize; 2];

pub fn measure(bench: &Bench, peers: &Peers) -> Result<()> {
    let recovering = &kubeadm_like_plane()?;
    process::run(&mut admin_command(&bench.keylet, recovering, "cluster init --recovery")).success();
    let _controller = Process::start(&mut admin_command(&bench.keylet, recovering, "controller"));
    thread::scope(|scope| {
        for quality in LINKS {
            scope.spawn(move || report(bench, peers, recovering, quality));
        }
    });
    Ok(())
}

fn report(bench: &Bench, peers: &Peers, recovering: &ControlPlane, quality: Quality) {
    let keylet = |device: &Device| {
        device.configure("checkIn: off");
        until_enrolled(bench.start(device, "run"))
    };
    let kube_rs = |device: &Device| until_enrolled(peers.start_kube_rs_agent(device));
    let kubelet = |device: &Device| kubelet::start_and_enrol(bench, peers, device);
    let rows: [(&str, &(dyn Fn() -> Cost + Sync)); 6] = [
        ("A pinned join", &|| pinned_join(bench, quality)),
        ("Enrolment from a bootstrap kubeconfig", &|| enrolment(&bench.plane, quality, &keylet)),
        ("The same by the kube-rs agent", &|| enrolment(&bench.plane, quality, &kube_rs)),
        ("The same by the kubelet, until its file appears", &|| enrolment(&bench.plane, quality, &kubelet)),
        ("With recovery: a renewal and its check-in", &|| renewal(bench, recovering, quality)),
        ("With recovery: an idle day", &|| idle_day(bench, recovering, quality)),
    ];
    let Quality { round_trip, bytes_per_second, .. } = quality;
    let mut table =
        Table::new(&format!("On a link with a round trip of {round_trip:?} and {bytes_per_second} B/s"));
    thread::scope(|scope| {
        for (label, thread) in rows.map(|(label, measure)| (label, scope.spawn(measure))) {
            let [round_trips, bytes] = thread.join().expect(label);
            table.row(label, round_trips as f64, "round trips");
            table.row("", bytes as f64, "bytes of IP");
        }
    });
    table.print();
}

/// It has a cluster of its own, since each token of the other measurements would add to `cluster-info`.
fn pinned_join(bench: &Bench, quality: Quality) -> Cost {
    let plane = kubeadm_like_plane().expect("a control plane");
    let link = Link::to(plane.address());
    link.set(quality);
    let device = link.sandbox.device();
    let mut join = bench.start(&device, &crate::join_arguments(&plane, SERVER));
    eventually("the join", || !join.is_running());
    join.finish().success();
    once_quiet(&link)
}

/// `enrol` returns as soon as its agent has a certificate.
fn enrolment(plane: &ControlPlane, quality: Quality, enrol: &dyn Fn(&Device) -> Process) -> Cost {
    let (link, device) = bootstrapped(plane);
    link.set(quality);
    let _agent = enrol(&device);
    link.round_trips_and_bytes()
}

fn renewal(bench: &Bench, plane: &ControlPlane, quality: Quality) -> Cost {
    let (link, device, _daemon) = in_service(bench, plane, quality, "");
    let before = once_quiet(&link);
    let mut rotate = bench.start(&device, "rotate --timeout 0");
    eventually("the renewal", || !rotate.is_running());
    rotate.finish().success();
    since(before, &link)
}

/// Check-ins in a row, since one of them reads more than the others.
fn idle_day(bench: &Bench, plane: &ControlPlane, quality: Quality) -> Cost {
    let (link, _device, _daemon) =
        in_service(bench, plane, quality, &format!("checkIn: {}s", CHECK_IN.as_secs()));
    let before = once_quiet(&link);
    let after = (0..CHECK_INS_A_DAY).fold(before, |last, _| {
        eventually("a check-in", || link.round_trips_and_bytes() != last);
        once_quiet(&link)
    });
    [after[0] - before[0], after[1] - before[1]]
}

fn bootstrapped(plane: &ControlPlane) -> (Link, Device) {
    let link = Link::to(plane.address());
    let device = link.sandbox.device();
    device.write_bootstrap(&plane.kubeconfig().server(&format!("https://{SERVER}")).token(&plane.token()));
    (link, device)
}

/// A daemon that has enrolled and set up recovery while its link was still fast.
fn in_service(
    bench: &Bench,
    plane: &ControlPlane,
    quality: Quality,
    configuration: &str,
) -> (Link, Device, Process) {
    let (link, device) = bootstrapped(plane);
    device.configure(configuration);
    let daemon = bench.start(&device, "run");
    eventually("recovery", || bench.start(&device, "status -o json").finish().json()["recovery"] == true);
    once_quiet(&link);
    link.set(quality);
    (link, device, daemon)
}

fn until_enrolled(agent: Process) -> Process {
    eventually("an enrolment", || agent.log().contains("enrolled"));
    agent
}

fn since(before: Cost, link: &Link) -> Cost {
    let after = once_quiet(link);
    [after[0] - before[0], after[1] - before[1]]
}

/// The link's totals, once they have stopped growing.
fn once_quiet(link: &Link) -> Cost {
    loop {
        let totals = link.round_trips_and_bytes();
        sleep(QUIET);
        if link.round_trips_and_bytes() == totals {
            return totals;
        }
    }
}

#[track_caller]
fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(wait::poll(PATIENCE, || condition().then_some(())).is_some(), "waited in vain for {what}");
}
