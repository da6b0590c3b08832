//! Checks that a daemon with nothing to do is silent and small, in a network namespace where nothing else
//! happens.

use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keylet_tests::{ControlPlane, Process};

use crate::network::MeteredNetwork;
use crate::runner::{report_figure, step};
use crate::usage;

/// Longer than a request's time limit: async-io wakes once at a deadline that has been cancelled.
const SETTLING: Duration = Duration::from_secs(35);

const WATCHED: Duration = Duration::from_secs(60);

/// The counters that rise whenever a daemon does anything.
#[derive(Debug, PartialEq)]
struct Activity {
    /// Context switches of each thread.
    wake_ups: Vec<u64>,
    packets: u64,
    write_calls: u64,
    bytes_to_disk: u64,
}

pub fn run(binary: &Path, plane: &ControlPlane) {
    let network = MeteredNetwork::to(plane);
    let device = network.sandbox.device();
    let daemon = crate::enrolled_daemon(&device, binary, plane);
    crate::rotate(&device, binary);

    let before = step("idle_minute_is_silent", || {
        let before = super::wait_until_stable(SETTLING, || Activity::of(&daemon, &network));
        assert!(before.packets > 0 && before.write_calls > 0, "the counters do not count: {before:?}");
        // The settling has been watched as well, and is part of the minute.
        sleep(WATCHED - SETTLING);
        assert_eq!(Activity::of(&daemon, &network), before);
        before
    });
    report_figure(&format!("{} threads: no wake-up, packet or write in {WATCHED:?}", before.wake_ups.len()));
    step("idle_memory_is_small", || {
        super::assert_memory_in_budget(usage::memory(daemon.id()), "idle after a rotation")
    });
    step("stops_within_a_second", || {
        let start = Instant::now();
        daemon.terminate().success();
        let taken = start.elapsed();
        report_figure(&format!("stopped in {taken:.0?}"));
        assert!(taken < Duration::from_secs(1));
    });
}

impl Activity {
    fn of(daemon: &Process, network: &MeteredNetwork) -> Activity {
        Activity {
            wake_ups: usage::context_switches(daemon.id()),
            packets: network.traffic().packets,
            write_calls: usage::write_calls(daemon.id()),
            bytes_to_disk: usage::bytes_to_disk(daemon.id()),
        }
    }
}
