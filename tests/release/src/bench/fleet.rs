//! Measures many real agents that start at once, and then lose their API server together.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use keylet_tests::clock::{self, DAY};
use keylet_tests::control_plane::CSRS;
use keylet_tests::http::Message;
use keylet_tests::{Component, ControlPlane, Device, Process, Relay, process, wait};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};

use super::table::Table;
use super::{kubeadm_like_plane, percentile};

const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const OUTAGE: Duration = Duration::from_secs(20);
const TIMEOUT: Duration = Duration::from_secs(600);
/// After this, an idle agent holds no connection.
const QUIET: Duration = Duration::from_secs(40);

pub fn measure(keylet: &Path, count: usize) -> Result<()> {
    // Each agent costs this process a pipe and two sockets.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    let plane = &kubeadm_like_plane()?;
    let (relay, token) = (Relay::start(plane.address()), plane.token());
    let devices: Vec<_> = (0..count).map(|_| Device::default()).collect();
    for device in &devices {
        device.write_bootstrap(&plane.kubeconfig().server(&relay.url()).token(&token));
    }
    let mut table = Table::new(&format!("{count} agents started at once"));

    let start = Instant::now();
    let _agents: Vec<_> =
        devices.iter().map(|device| Process::start(&mut crate::keylet(device, keylet, "run"))).collect();
    until("all to enrol", || devices.iter().all(|device| device.current_pem().exists()));
    let (enrolment, requests) = (start.elapsed().as_secs_f64(), items(plane, CSRS));
    table.row("until all have enrolled", enrolment, "s");
    table.row("CSRs", requests.len() as f64, "");

    let renewal_day = |device| {
        let status = process::run(&mut crate::keylet(device, keylet, "status -o json")).json();
        (clock::parse(status["identity"]["renewAt"].as_str().expect("a renewal")) - clock::now()) / DAY
    };
    let mut days: Vec<_> = devices.iter().map(renewal_day).collect();
    days.sort();
    table.row("the first renews in", days[0] as f64, "days");
    table.row("the last renews in", days[count - 1] as f64, "days");
    table.row(
        "most renewals on one day",
        days.chunk_by(i64::eq).map(<[_]>::len).max().unwrap_or(0) as f64,
        "",
    );

    let quiet_from = Instant::now() + QUIET;
    table.peer(
        "the same CSRs without agents, until all are signed",
        sign_again(plane, &token, &requests),
        "s",
        enrolment,
    );
    sleep(quiet_from.saturating_duration_since(Instant::now()));
    let connections = relay.connections();
    restart(plane)?;
    sleep(OUTAGE);
    table.row(
        "connections caused by a restart of the API server",
        (relay.connections() - connections) as f64,
        "",
    );

    devices.iter().for_each(|device| device.configure("node: {register: true}"));
    until("all to be Nodes", || heartbeats(plane).len() == count);
    // Later than any heartbeat before the outage, and earlier than any after it.
    let midway = clock::now() + OUTAGE.as_secs() as i64 / 2;
    let (rates, away) = std::thread::scope(|scope| {
        let away = scope.spawn(|| {
            restart(plane)?;
            let back = Instant::now();
            until("all to return", || heartbeats(plane).iter().all(|&at| at > midway));
            anyhow::Ok(back.elapsed())
        });
        let mut totals = vec![relay.connections()];
        while !away.is_finished() {
            sleep(Duration::from_secs(1));
            totals.push(relay.connections());
        }
        (
            Vec::from_iter(totals.windows(2).map(|pair| (pair[1] - pair[0]) as f64)),
            away.join().expect("the restart"),
        )
    });
    table.row(
        &format!("as Nodes, after {OUTAGE:?} without a server: until all are back"),
        away?.as_secs_f64(),
        "s",
    );
    table.row("connections a second meanwhile: median", percentile(rates.clone(), 50), "");
    table.row("connections a second meanwhile: most", percentile(rates, 100), "");
    table.print();
    Ok(())
}

/// How many seconds the approver and the signer need for copies of `requests`.
fn sign_again(plane: &ControlPlane, token: &str, requests: &[Value]) -> f64 {
    let start = Instant::now();
    for request in requests {
        let copy = json!({"metadata": {"generateName": "copy-"}, "spec": request["spec"]});
        plane
            .request_with(token, Message::request("POST", CSRS).with_json(&copy))
            .expect("a reply")
            .success();
    }
    until("all to be signed", || {
        items(plane, CSRS).iter().all(|request| request["status"]["certificate"].is_string())
    });
    start.elapsed().as_secs_f64()
}

fn restart(plane: &ControlPlane) -> Result<()> {
    plane.stop_component(Component::ApiServer);
    sleep(OUTAGE);
    plane.start_component(Component::ApiServer)
}

/// The time of each Node's last heartbeat.
fn heartbeats(plane: &ControlPlane) -> Vec<i64> {
    items(plane, LEASES)
        .iter()
        .filter_map(|lease| lease["spec"]["renewTime"].as_str().map(clock::parse))
        .collect()
}

fn items(plane: &ControlPlane, collection: &str) -> Vec<Value> {
    serde_json::from_value(plane.get(collection)["items"].take()).expect("a list")
}

#[track_caller]
fn until(what: &str, mut condition: impl FnMut() -> bool) {
    assert!(wait::poll(TIMEOUT, || condition().then_some(())).is_some(), "waited in vain for {what}");
}
