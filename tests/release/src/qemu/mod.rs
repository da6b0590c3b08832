//! Tests of the release on emulated ARM boxes. Booting is slow, so each guest runs a scenario of several
//! steps.

mod armv6;
mod clocks;
mod guest;
mod image;
mod init_scripts;
mod machine;
mod package;
mod power;
mod tpm;
mod volumes;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use guest::Guest;
use keylet_tests::clock::{self, YEAR};
use keylet_tests::{ControlPlane, Options};
pub use machine::{Architecture, Image};

use crate::runner::{self, Job};

/// What [`qemu`] runs, and where it gets the guests' images.
pub struct QemuConfig<'a> {
    /// Makes an image that has the software in /packages, not yet installed.
    pub image: &'a (dyn Fn(Architecture, Software) -> Result<Image> + Sync),
    pub armv6_binary: PathBuf,
    /// The full build for this machine, which runs a controller.
    pub host_binary: PathBuf,
    /// Only jobs whose name contains one of these are run. With none, all are run.
    pub filters: Vec<String>,
    pub power_cuts: usize,
    pub seed: Option<u64>,
}

/// The form in which keylet is installed in a guest.
#[derive(Clone, Copy, PartialEq)]
pub enum Software {
    /// The Debian package, with the tarball beside it. Both hold the full build.
    Package,
    /// The binary of the box build alone. On armhf it is the one for ARMv7.
    BoxBinary,
    /// The binary of the box build, with the tarball for its init scripts, and OpenRC to try one of them.
    InitScripts,
}

type Steps = fn(&mut Guest, &PowerCuts, &QemuConfig);

/// A sequence of test steps that one guest of each listed architecture runs.
struct Scenario {
    name: &'static str,
    architectures: &'static [Architecture],
    software: Software,
    run: Steps,
}

/// A guest's share of the power cuts.
struct PowerCuts {
    count: usize,
    seed: u64,
}

impl Scenario {
    /// A scenario for the package on both architectures.
    const fn packaged(name: &'static str, run: Steps) -> Scenario {
        Scenario { name, architectures: &Architecture::BOTH, software: Software::Package, run }
    }
}

/// The longest first, so that the cores finish together.
const SCENARIOS: [Scenario; 7] = [
    Scenario::packaged("package", |guest, _, _| package::run(guest)),
    Scenario::packaged("image", |guest, _, _| image::run(guest)),
    Scenario::packaged("power", |guest, cuts, _| power::run(guest, cuts)),
    Scenario { architectures: &[Architecture::Armhf], ..Scenario::packaged("tpm", tpm::run) },
    Scenario::packaged("clock", |guest, _, _| clocks::run(guest)),
    Scenario {
        name: "init",
        architectures: &[Architecture::Armhf],
        software: Software::InitScripts,
        run: |guest, _, _| init_scripts::run(guest),
    },
    Scenario {
        name: "2038",
        architectures: &[Architecture::Armhf],
        software: Software::BoxBinary,
        run: |guest, _, _| clocks::crosses_2038(guest),
    },
];

const ARMV6: &str = "armv6/join";

/// Runs the chosen scenarios against one control plane.
pub fn qemu(config: &QemuConfig) -> Result<()> {
    let mut guests = Vec::new();
    for scenario in &SCENARIOS {
        for &architecture in scenario.architectures {
            guests.push((format!("{}/{}", architecture.name(), scenario.name), architecture, scenario));
        }
    }
    let all: Vec<_> = guests.iter().map(|(name, ..)| name.as_str()).chain([ARMV6]).collect();
    for filter in &config.filters {
        ensure!(
            all.iter().any(|name| name.contains(filter)),
            "{filter:?} matches none of {}",
            all.join(", ")
        );
    }
    let chosen =
        |name: &str| config.filters.is_empty() || config.filters.iter().any(|one| name.contains(one));
    guests.retain(|(name, ..)| chosen(name));

    let mut kinds = Vec::new();
    for &(_, architecture, scenario) in &guests {
        if !kinds.contains(&(architecture, scenario.software)) {
            kinds.push((architecture, scenario.software));
        }
    }
    let plane = &ControlPlane::start(plane_options())?;
    let images = installed_images(config, &kinds, plane)?;

    let seed = config.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut jobs = Vec::new();
    for (name, architecture, scenario) in guests {
        let position = kinds.iter().position(|&kind| kind == (architecture, scenario.software));
        let image = &images[position.expect("listed above")];
        let cuts = match architecture {
            Architecture::Arm64 => PowerCuts { count: config.power_cuts.div_ceil(2), seed },
            Architecture::Armhf => PowerCuts { count: config.power_cuts / 2, seed },
        };
        let node = name.replace('/', "-");
        jobs.push(Job::new(name, move || (scenario.run)(&mut Guest::new(image, plane, node), &cuts, config)));
    }
    if chosen(ARMV6) {
        jobs.push(Job::new(ARMV6, || armv6::joins_and_rotates(&config.armv6_binary, plane)));
    }
    // A guest waits for part of its time, so one more than there are cores keeps them busy.
    runner::run(jobs, thread::available_parallelism()?.get() + 1)
}

/// Makes an image of each kind, in parallel, and installs keylet in it.
fn installed_images(
    config: &QemuConfig,
    kinds: &[(Architecture, Software)],
    plane: &ControlPlane,
) -> Result<Vec<Image>> {
    let install = |&(architecture, software)| {
        (config.image)(architecture, software).inspect(|image| guest::install(image, plane))
    };
    thread::scope(|scope| {
        let threads: Vec<_> = kinds.iter().map(|kind| scope.spawn(move || install(kind))).collect();
        threads.into_iter().map(|thread| thread.join().ok().context("keylet does not install")?).collect()
    })
}

/// Reports the service's memory in a guest of each architecture.
pub fn guest_memory(image: &(dyn Fn(Architecture) -> Result<Image> + Sync)) -> Result<()> {
    let plane = &ControlPlane::start(plane_options())?;
    let mut jobs = Vec::new();
    for architecture in Architecture::BOTH {
        let image = image(architecture)?;
        jobs.push(Job::new(architecture.name(), move || {
            guest::install(&image, plane);
            image::memory(&mut Guest::new(&image, plane, architecture.name().into()));
        }));
    }
    runner::run(jobs, Architecture::BOTH.len())
}

/// Every certificate ends after 2038, which a 32-bit box must cope with from its first day.
fn plane_options() -> Options {
    let now = clock::now();
    Options {
        serving_names: vec![machine::SERVER_ADDRESS.into()],
        signing_duration: format!("{}h", 20 * 365 * 24),
        serving_validity: now - 300..now + 21 * YEAR,
        ca_validity: now - 300..now + 21 * YEAR,
        ..Options::default()
    }
}
