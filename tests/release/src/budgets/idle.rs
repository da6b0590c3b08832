//! A daemon with nothing to do, in a network namespace where nothing else happens.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use keylet_tests::{ControlPlane, Device, Process, wait};

use crate::runner::{note, step};
use crate::{field, read};

/// Longer than the daemon keeps an unused connection.
const SETTLING: Duration = Duration::from_secs(25);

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
    let mut device = Device::default();
    let (namespace, _bridge) = namespace_that_reaches(plane, &device);
    let target = format!("--target={}", namespace.id());
    device.launcher =
        ["nsenter", "--user", "--net", "--preserve-credentials", &target].map(String::from).into();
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

/// A process in a new namespace whose loopback has the API server's port, and the other end of the
/// Unix socket that carries it out.
fn namespace_that_reaches(plane: &ControlPlane, device: &Device) -> (Process, Process) {
    let (socket, port) = (device.path("api.sock"), plane.address().port());
    let mut outside = Command::new("socat");
    outside.args([format!("UNIX-LISTEN:{socket},fork"), format!("TCP:{}", plane.address())]);
    let outside = Process::start(&mut outside);
    wait::until("socat to listen", || Path::new(&socket).exists());

    let mut inside = Command::new("unshare");
    inside.args(["--map-root-user", "--net", "sh", "-ec"]).arg(format!(
        "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up
         exec socat -d -d TCP-LISTEN:{port},bind=127.0.0.1,fork UNIX-CONNECT:{socket}"
    ));
    let inside = Process::start(&mut inside);
    inside.wait_for_log("listening on");
    (inside, outside)
}
