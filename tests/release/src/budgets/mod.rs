//! Checks the release binaries against their budgets for size, memory and idleness. A budget is a promise
//! to users: cut the cost, never raise the budget.

mod box_build;
mod growth;
mod idle;
mod image;
mod lintian;
mod manual;
mod package;
mod rpm;
mod volume;

use std::path::{Path, PathBuf};

use anyhow::Result;
use keylet_tests::{ControlPlane, Options, Scratch, wait};

use crate::runner::{self, Job, report_figure, step};
use crate::{Variant, usage};

const MIB: u64 = 1024 * 1024;
const RESIDENT_KIB: u64 = 2560;
const ANONYMOUS_KIB: u64 = 400;

/// The largest that the ARMv7 and the aarch64 binary may be, in bytes.
fn size_budgets(variant: Variant) -> [u64; 2] {
    match variant {
        Variant::Box => [14 * MIB / 10, 2 * MIB],
        Variant::Full => [2 * MIB, 275 * MIB / 100],
    }
}

/// The release files that [`budgets`] checks.
pub struct Release {
    pub full_build: Binaries,
    pub box_build: Binaries,
    pub amd64_package: PathBuf,
    /// Every Debian package that was built.
    pub debian_packages: Vec<PathBuf>,
    pub x86_64_rpm: PathBuf,
    /// It need not exist if the full build has no aarch64 binary.
    pub aarch64_rpm: PathBuf,
    /// The `rpm` that installs them.
    pub rpm_program: PathBuf,
    /// The controller's image.
    pub image: PathBuf,
    /// An unpacked Debian system, which is copied and not changed.
    pub amd64_root: PathBuf,
}

/// The binaries of one build, for each CPU that has a budget.
pub struct Binaries {
    pub armv7: PathBuf,
    pub aarch64: Option<PathBuf>,
    pub x86_64: PathBuf,
}

/// Runs all checks at once, since most of their time is spent waiting.
pub fn budgets(release: &Release) -> Result<()> {
    let plane = &ControlPlane::start(Options::default())?;
    let mut jobs = vec![
        Job::new("x86_64/package", || {
            step("installs_and_joins", || package::installs_and_joins(release, plane))
        }),
        Job::new("lintian", || lintian::run(&release.debian_packages)),
        Job::new("rpm", || rpm::run(release, plane)),
        Job::new("x86_64/image", || image::run(release)),
        Job::new("x86_64/box/commands", || {
            box_build::run(&release.box_build.x86_64, &release.full_build.x86_64)
        }),
    ];
    for (variant, binaries) in [(Variant::Full, &release.full_build), (Variant::Box, &release.box_build)] {
        let build = variant.name();
        let [armv7, aarch64] = size_budgets(variant);
        let aarch64 = binaries.aarch64.as_ref().map(|binary| ("aarch64", binary, aarch64));
        for (cpu, binary, budget) in [("armv7", &binaries.armv7, armv7)].into_iter().chain(aarch64) {
            let check = move || step("binary_is_small", || assert_size_in_budget(binary, budget));
            jobs.push(Job::new(format!("{cpu}/{build}"), check));
        }
        for (name, check) in [
            ("idle", idle::run as fn(&Path, &ControlPlane)),
            ("growth", growth::run),
            ("volume", volume::run),
        ] {
            jobs.push(Job::new(format!("x86_64/{build}/{name}"), move || {
                let directory = Scratch::new("installed");
                check(&usage::uncached_copy(&binaries.x86_64, &directory), plane);
            }));
        }
    }
    let at_once = jobs.len();
    runner::run(jobs, at_once)
}

fn assert_size_in_budget(binary: &Path, budget: u64) {
    let size = binary.metadata().expect("a release binary").len();
    report_figure(&format!("{size} bytes of {budget} allowed"));
    assert!(size <= budget, "{} has grown too large", binary.display());
}

fn assert_memory_in_budget([resident, anonymous]: [u64; 2], when: &str) {
    report_figure(&format!(
        "RSS {when}: {resident} KiB of {RESIDENT_KIB}, anonymous {anonymous} KiB of {ANONYMOUS_KIB}"
    ));
    assert!(resident <= RESIDENT_KIB && anonymous <= ANONYMOUS_KIB, "memory is over its budget");
}

/// Waits until `measure` has given the same for `period`, and returns that.
#[track_caller]
fn wait_until_stable<T: PartialEq>(period: std::time::Duration, mut measure: impl FnMut() -> T) -> T {
    wait::some("the daemon to become idle", || {
        let first = measure();
        wait::poll(period, || (measure() != first).then_some(())).is_none().then_some(first)
    })
}
