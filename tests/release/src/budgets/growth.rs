//! Checks that a daemon leaks nothing over more rotations and reloads than a box sees in its life.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use keylet_tests::process::Signal;
use keylet_tests::{ControlPlane, Device, Process, wait};

use crate::runner::{report_figure, step};

/// Lets the stack and the allocator reach their working size. musl's needs about 500 rounds for that.
const WARM_UP: usize = 600;
const ROUNDS: usize = 1000;
/// The allocator gives pages back and takes them again, so one reading proves nothing.
const SAMPLES: usize = 10;
const ROUNDS_BETWEEN_SAMPLES: usize = 10;
/// How far the same allocations may spread over more pages. A leak of 48 bytes a round is past it.
const FRAGMENTATION_KIB: u64 = 32;

/// What a daemon holds at one moment, none of which may grow.
#[derive(Clone, Copy, Debug)]
struct Resources {
    resident_kib: u64,
    anonymous_kib: u64,
    descriptors: u64,
    threads: u64,
    files: u64,
}

pub fn run(binary: &Path, plane: &ControlPlane) {
    let device = Device::default();
    let mut daemon = crate::enrolled_daemon(&device, binary, plane);
    let after = step("nothing_grows_over_1000_rotations_and_reloads", || {
        let mut run = |rounds: Range<usize>| {
            let sampled: Vec<_> =
                rounds.clone().rev().step_by(ROUNDS_BETWEEN_SAMPLES).take(SAMPLES).collect();
            let sample = |round| {
                reload_and_rotate(&device, binary, &mut daemon, round);
                sampled.contains(&round).then(|| Resources::when_idle(&daemon, &device))
            };
            rounds.filter_map(sample).collect::<Vec<_>>()
        };
        let (before, after) = (run(0..WARM_UP), run(WARM_UP..WARM_UP + ROUNDS));
        assert_eq!(
            daemon.log().matches("rotated").count(),
            WARM_UP + ROUNDS,
            "the daemon did not do them all"
        );

        let mut grown = Vec::new();
        let mut compare = |name, slack, measure: fn(&Resources) -> u64| {
            let range = |samples: &[Resources]| {
                let values = samples.iter().map(measure);
                values.clone().min().expect("samples")..=values.max().expect("samples")
            };
            let (before, after) = (range(&before), range(&after));
            report_figure(&format!("{name}: {before:?} before, {after:?} after"));
            grown.extend((*after.start() > before.end() + slack).then_some(name));
        };
        compare("anonymous KiB", FRAGMENTATION_KIB, |resources| resources.anonymous_kib);
        compare("descriptors", 0, |resources| resources.descriptors);
        compare("threads", 0, |resources| resources.threads);
        compare("files", 0, |resources| resources.files);
        assert!(grown.is_empty(), "these grew: {grown:?}");
        after
    });
    let least = after.iter().map(|resources| [resources.resident_kib, resources.anonymous_kib]).min();
    step("memory_stays_small", || super::assert_memory_in_budget(least.expect("samples"), "after them all"));
}

/// Each reload moves the output, which shows that it took effect.
fn reload_and_rotate(device: &Device, binary: &Path, daemon: &mut Process, round: usize) {
    let output = device.path(["even", "odd"][round % 2]);
    device.configure(&format!("outputs: [{{dir: {output}}}]"));
    daemon.signal(Signal::HUP);
    crate::rotate(device, binary);
    let current = device.certificate();
    let published = || keylet_tests::pki::Certificate::read(&Path::new(&output).join("tls.crt"));
    wait::until("the output to follow", || published() == current);
}

impl Resources {
    fn when_idle(daemon: &Process, device: &Device) -> Resources {
        let measure = || {
            let descriptors =
                fs::read_dir(format!("/proc/{}/fd", daemon.id())).expect("a live daemon").count();
            let [resident_kib, anonymous_kib] = crate::usage::memory(daemon.id());
            [
                resident_kib,
                anonymous_kib,
                descriptors as u64,
                daemon.proc_status("Threads"),
                count_files(device.directory.path()),
            ]
        };
        let [resident_kib, anonymous_kib, descriptors, threads, files] =
            super::wait_until_stable(Duration::from_millis(700), measure);
        Resources { resident_kib, anonymous_kib, descriptors, threads, files }
    }
}

fn count_files(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let below = |entry: &fs::DirEntry| {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) { count_files(&entry.path()) } else { 0 }
    };
    entries.map(|entry| 1 + below(&entry)).sum()
}
