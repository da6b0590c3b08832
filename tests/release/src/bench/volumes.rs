//! Measures what a volume costs in each mode of `refresh`, and how soon a watch delivers a change.

use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use keylet_tests::{Device, Process, wait};

use super::table::Table;
use super::{Bench, median, milliseconds, percentile, time_until};
use crate::network::MeteredNetwork;

/// Longer than keylet keeps a connection, so that each exchange pays for a new one, as on a real box.
const PERIOD: Duration = Duration::from_secs(50);
/// How long watches take to reach their full length, and that length.
const WATCHES: [Duration; 2] = [Duration::from_secs(500), Duration::from_secs(300)];
const CHANGES: usize = 50;

pub fn measure(bench: &Bench) {
    let every = format!("{}s", PERIOD.as_secs());
    let modes = [
        ("A day without a volume: four check-ins", every.as_str(), None, 4.0),
        ("A day with one, refreshed at those", &every, Some(String::new()), 4.0),
        ("A day of refresh: 15m, without check-ins", "off", Some(format!("refresh: {every}")), 96.0),
    ];
    let mut table = Table::new("One volume of 100 KB that does not change");
    scope(|scope| {
        let watch = scope.spawn(|| bytes_of_a_watch(bench));
        let runs = modes.map(|(label, check_in, entry, times)| {
            (label, scope.spawn(move || times * bytes_of_a_period(bench, check_in, entry.as_deref())))
        });
        for (label, run) in runs {
            table.row(label, run.join().expect("a measurement"), "bytes of IP");
        }
        let delays = delays(bench);
        table.row(
            "A day of refresh: watch, without check-ins",
            288.0 * watch.join().expect("a watch"),
            "bytes of IP",
        );
        table.row("From the start of a change to its file, with watch: median", median(delays.clone()), "ms");
        table.row("the longest", percentile(delays, 100), "ms");
    });
    table.print();
}

/// Starts a daemon, and waits for its volume if it has an `entry`.
fn start(bench: &Bench, device: &Device, check_in: &str, entry: Option<&str>) -> Process {
    bench.plane.allow_reading(&device.name, &format!("system:node:{}", device.name));
    bench.plane.put_secret(&device.name, "app", &[("key", &"x".repeat(100_000))]);
    let volumes = entry.map(|entry| format!("{{secret: '{{name}}/app', dir: volume, {entry}}}"));
    device.configure(&format!("checkIn: {check_in}\nvolumes: [{}]", volumes.unwrap_or_default()));
    let daemon = crate::enrolled_daemon(device, &bench.keylet, &bench.plane);
    entry.inspect(|_| daemon.wait_for_log("at version"));
    daemon
}

fn bytes_of_a_period(bench: &Bench, check_in: &str, entry: Option<&str>) -> f64 {
    let network = MeteredNetwork::to(&bench.plane);
    let device = network.sandbox.device();
    let _daemon = start(bench, &device, check_in, entry);
    sleep(PERIOD / 2);
    let after_the_next = |_| {
        let before = network.traffic().tls_bytes;
        wait::until("the next exchange", || network.traffic().tls_bytes > before + 1000);
        sleep(PERIOD / 5);
        network.traffic().ip_bytes as f64
    };
    let totals = Vec::from_iter((0..5).map(after_the_next));
    median(totals[1..].windows(2).map(|pair| pair[1] - pair[0]))
}

fn bytes_of_a_watch(bench: &Bench) -> f64 {
    let network = MeteredNetwork::to(&bench.plane);
    let device = network.sandbox.device();
    let _daemon = start(bench, &device, "off", Some("refresh: watch"));
    sleep(WATCHES[0]);
    let before = network.traffic();
    sleep(WATCHES[1]);
    (network.traffic() - before).ip_bytes as f64
}

fn delays(bench: &Bench) -> Vec<f64> {
    let device = Device::default();
    let _daemon = start(bench, &device, "off", Some("refresh: watch"));
    let change = |number: usize| {
        let (start, value) = (Instant::now(), number.to_string());
        bench.plane.put_secret(&device.name, "app", &[("key", &value)]);
        time_until("the change", || {
            std::fs::read_to_string(device.path("volume/key")).is_ok_and(|it| it == value)
        });
        milliseconds(start.elapsed())
    };
    (0..CHANGES).map(change).collect()
}
