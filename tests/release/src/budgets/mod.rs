//! What the release binaries may cost. A budget is a promise to users: cut the cost, never raise it.

mod growth;
mod idle;
mod package;

use std::path::{Path, PathBuf};

use anyhow::Result;
use keylet_tests::{ControlPlane, Options, Scratch, wait};

use crate::runner::{self, Job, note, step};
use crate::usage;

const KIB: u64 = 1024;
const ARMV7_BYTES: u64 = 1536 * KIB;
const AARCH64_BYTES: u64 = 2048 * KIB;
const RESIDENT_KIB: u64 = 2560;
const ANONYMOUS_KIB: u64 = 400;

pub struct Release {
    pub armv7_binary: PathBuf,
    pub aarch64_binary: PathBuf,
    pub x86_64_binary: PathBuf,
    pub amd64_package: PathBuf,
    /// An unpacked Debian system, which is copied and not changed.
    pub amd64_root: PathBuf,
}

pub fn budgets(release: &Release) -> Result<()> {
    let plane = &ControlPlane::start(Options::default())?;
    let directory = Scratch::new("installed");
    let binary = &usage::as_after_a_boot(&release.x86_64_binary, &directory);
    let jobs = vec![
        Job::new("armv7", || step("binary_is_small", || assert_small(&release.armv7_binary, ARMV7_BYTES))),
        Job::new("aarch64", || {
            step("binary_is_small", || assert_small(&release.aarch64_binary, AARCH64_BYTES))
        }),
        Job::new("x86_64/idle", || idle::story(binary, plane)),
        Job::new("x86_64/growth", || growth::story(binary, plane)),
        Job::new("x86_64/package", || {
            step("installs_and_joins", || package::installs_and_joins(release, plane))
        }),
    ];
    let at_once = jobs.len();
    runner::run(jobs, at_once)
}

fn assert_small(binary: &Path, budget: u64) {
    let size = binary.metadata().expect("a release binary").len();
    note(&format!("{size} bytes of {budget} allowed"));
    assert!(size <= budget, "{} has grown too large", binary.display());
}

fn assert_little_memory([resident, anonymous]: [u64; 2], when: &str) {
    note(&format!(
        "RSS {when}: {resident} KiB of {RESIDENT_KIB}, anonymous {anonymous} KiB of {ANONYMOUS_KIB}"
    ));
    assert!(resident <= RESIDENT_KIB && anonymous <= ANONYMOUS_KIB, "memory is over its budget");
}

/// Waits until `measure` has given the same for `period`, and returns that.
#[track_caller]
fn settled<T: PartialEq>(period: std::time::Duration, mut measure: impl FnMut() -> T) -> T {
    wait::some("the daemon to come to rest", || {
        let first = measure();
        wait::poll(period, || (measure() != first).then_some(())).is_none().then_some(first)
    })
}
