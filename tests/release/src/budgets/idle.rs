//! A daemon with nothing to do, in a network namespace where nothing else happens.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keylet_tests::{ControlPlane, Process, Sandbox};

use crate::runner::{note, step};
use crate::{field, read};

/// Longer than a request's time limit: async-io wakes once at a deadline that has been cancelled.
const SETTLING: Duration = Duration::from_secs(35);

const WATCHED: Duration = Duration::from_secs(60);

/// Counters that only ever rise.
#[derive(Debug, PartialEq)]
struct Activity {
    /// Context switches of each thread.
    wake_ups: Vec<u64>,
    packets: u64,
    write_calls: u64,
    bytes_to_disk: u64,
}

pub fn story(binary: &Path, plane: &ControlPlane) {
    let sandbox = Sandbox::offline();
    let device = sandbox.device();
    let _bridge = bridge(plane, &sandbox, &device.path("api.sock"));
    let daemon = super::enrolled_daemon(&device, binary, plane);
    super::rotate(&device, binary);

    let before = step("idle_minute_is_silent", || {
        let before = super::settled(SETTLING, || Activity::of(&daemon));
        assert!(before.packets > 0 && before.write_calls > 0, "the counters do not count: {before:?}");
        // The settling has been watched as well, and is part of the minute.
        sleep(WATCHED - SETTLING);
        assert_eq!(Activity::of(&daemon), before);
        before
    });
    note(&format!("{} threads: no wake-up, packet or write in {WATCHED:?}", before.wake_ups.len()));
    step("idle_memory_is_small", || super::assert_little_memory(&daemon, "idle after a rotation"));
    step("stops_within_a_second", || {
        let start = Instant::now();
        daemon.terminate().success();
        let taken = start.elapsed();
        note(&format!("stopped in {taken:.0?}"));
        assert!(taken < Duration::from_secs(1));
    });
}

impl Activity {
    fn of(daemon: &Process) -> Activity {
        let process = Path::new("/proc").join(daemon.id().to_string());
        let threads = fs::read_dir(process.join("task")).expect("a live daemon").flatten();
        // A thread may end while it is looked at.
        let statuses = threads.filter_map(|thread| fs::read_to_string(thread.path().join("status")).ok());
        let switches = |status: String| {
            field(&status, "voluntary_ctxt_switches") + field(&status, "nonvoluntary_ctxt_switches")
        };
        let interfaces = read(process.join("net/dev"));
        let loopback = interfaces.lines().find_map(|line| line.trim().strip_prefix("lo:")).expect("loopback");
        let io = read(process.join("io"));
        Activity {
            wake_ups: statuses.map(switches).collect(),
            packets: loopback
                .split_whitespace()
                .nth(1)
                .and_then(|count| count.parse().ok())
                .expect("a count"),
            write_calls: field(&io, "syscw"),
            bytes_to_disk: field(&io, "write_bytes"),
        }
    }
}

/// Gives the sandbox's loopback the API server's port, carried out through the Unix socket `socket`.
fn bridge(plane: &ControlPlane, sandbox: &Sandbox, socket: &str) -> [Process; 2] {
    sandbox.sh("PATH=$PATH:/usr/sbin:/sbin; ip link set lo up", &[]);
    let socat = |mut command: Command, from: String, to: String| {
        let socat = Process::start(command.args(["-d", "-d", &from, &to]));
        socat.wait_for_log("listening on");
        socat
    };
    let (address, port) = (plane.address(), plane.address().port());
    [
        socat(Command::new("socat"), format!("UNIX-LISTEN:{socket},fork"), format!("TCP:{address}")),
        socat(
            sandbox.command("socat"),
            format!("TCP-LISTEN:{port},bind=127.0.0.1,fork"),
            format!("UNIX:{socket}"),
        ),
    ]
}
