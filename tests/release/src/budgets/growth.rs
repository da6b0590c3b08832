//! A daemon through more rotations and reloads than a box sees in its life.

use std::fs;
use std::ops::Range;
use std::path::Path;
use std::time::Duration;

use keylet_tests::process::Signal;
use keylet_tests::{ControlPlane, Device, Process, wait};

use crate::runner::{note, step};

/// Lets the stack and the allocator reach their working size.
const WARM_UP: usize = 200;
const ROUNDS: usize = 1000;
/// The allocator gives pages back and takes them again, so one reading proves nothing.
const SAMPLES: usize = 10;
const ROUNDS_BETWEEN_SAMPLES: usize = 10;
/// How far the same allocations may spread over more pages. A leak of 48 bytes a round is past it.
const FRAGMENTATION_KIB: u64 = 32;

#[derive(Clone, Copy, Debug)]
struct Holdings {
    resident_kib: u64,
    anonymous_kib: u64,
    descriptors: u64,
    threads: u64,
    files: u64,
}

pub fn story(binary: &Path, plane: &ControlPlane) {
    let device = Device::default();
    let mut daemon = crate::enrolled_daemon(&device, binary, plane);
    let after = step("nothing_grows_over_1000_rotations_and_reloads", || {
        let mut run = |rounds: Range<usize>| {
            let sampled: Vec<_> =
                rounds.clone().rev().step_by(ROUNDS_BETWEEN_SAMPLES).take(SAMPLES).collect();
            let sample = |round| {
                reload_and_rotate(&device, binary, &mut daemon, round);
                sampled.contains(&round).then(|| Holdings::at_rest(&daemon, &device))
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
        let mut compare = |name, slack, measure: fn(&Holdings) -> u64| {
            let range = |samples: &[Holdings]| {
                let values = samples.iter().map(measure);
                values.clone().min().expect("samples")..=values.max().expect("samples")
            };
            let (before, after) = (range(&before), range(&after));
            note(&format!("{name}: {before:?} before, {after:?} after"));
            grown.extend((*after.start() > before.end() + slack).then_some(name));
        };
        compare("anonymous KiB", FRAGMENTATION_KIB, |holdings| holdings.anonymous_kib);
        compare("descriptors", 0, |holdings| holdings.descriptors);
        compare("threads", 0, |holdings| holdings.threads);
        compare("files", 0, |holdings| holdings.files);
        assert!(grown.is_empty(), "these grew: {grown:?}");
        after
    });
    let least = after.iter().map(|holdings| [holdings.resident_kib, holdings.anonymous_kib]).min();
    step("memory_stays_small", || super::assert_little_memory(least.expect("samples"), "after them all"));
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

impl Holdings {
    fn at_rest(daemon: &Process, device: &Device) -> Holdings {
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
            super::settled(Duration::from_millis(700), measure);
        Holdings { resident_kib, anonymous_kib, descriptors, threads, files }
    }
}

fn count_files(directory: &Path) -> u64 {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let below = |entry: &fs::DirEntry| {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) { count_files(&entry.path()) } else { 0 }
    };
    entries.map(|entry| 1 + below(&entry)).sum()
}
