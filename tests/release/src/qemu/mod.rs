//! Scenarios in emulated ARM boxes. A boot is dear, so each guest lives through several in turn.

mod armv6;
mod clocks;
mod guest;
mod image;
mod machine;
mod package;
mod power;

use std::path::PathBuf;
use std::thread;

use anyhow::{Context, Result, ensure};
use guest::Guest;
use keylet_tests::clock::{self, YEAR};
use keylet_tests::{ControlPlane, Options};
pub use machine::{Architecture, Image};

use crate::runner::{self, Job};

pub struct Plan<'a> {
    /// Makes a guest that has keylet's package and tarball in /packages, not yet installed.
    pub image: &'a (dyn Fn(Architecture) -> Result<Image> + Sync),
    pub armv6_binary: PathBuf,
    /// Only jobs whose name contains this are run.
    pub filter: String,
    pub power_cuts: usize,
    pub seed: Option<u64>,
}

type Story = fn(&mut Guest, &Cuts);

/// A guest's share of the power cuts.
struct Cuts {
    count: usize,
    seed: u64,
}

/// The longest first, so that the cores finish together.
const STORIES: [(&str, &[Architecture], Story); 5] = [
    ("package", &Architecture::BOTH, |guest, _| package::story(guest)),
    ("image", &Architecture::BOTH, |guest, _| image::story(guest)),
    ("power", &Architecture::BOTH, power::story),
    ("clock", &Architecture::BOTH, |guest, _| clocks::story(guest)),
    ("2038", &[Architecture::Armhf], |guest, _| clocks::crosses_2038(guest)),
];

const ARMV6: &str = "armv6/join";

pub fn qemu(plan: &Plan) -> Result<()> {
    let mut guests = Vec::new();
    for (story_name, architectures, story) in STORIES {
        for &architecture in architectures {
            guests.push((format!("{}/{story_name}", architecture.name()), architecture, story));
        }
    }
    let all: Vec<_> = guests.iter().map(|(name, ..)| name.as_str()).chain([ARMV6]).collect();
    let chosen = |name: &str| name.contains(&plan.filter);
    ensure!(all.iter().any(|name| chosen(name)), "{:?} matches none of {}", plan.filter, all.join(", "));
    guests.retain(|(name, ..)| chosen(name));

    let plane = &ControlPlane::start(plane_options())?;
    let images = thread::scope(|scope| {
        let needed = Architecture::BOTH.into_iter().filter(|&one| guests.iter().any(|guest| guest.1 == one));
        let install = |architecture| (plan.image)(architecture).inspect(|image| guest::install(image, plane));
        let threads: Vec<_> = needed.map(|architecture| scope.spawn(move || install(architecture))).collect();
        let joined = threads.into_iter().map(|thread| thread.join().ok());
        joined.map(|image| image.context("the package does not install")?).collect::<Result<Vec<_>>>()
    })?;

    let seed = plan.seed.unwrap_or_else(|| fastrand::u32(..).into());
    let mut jobs = Vec::new();
    for (name, architecture, story) in guests {
        let image = images.iter().find(|image| image.architecture == architecture).expect("made above");
        let cuts = match architecture {
            Architecture::Arm64 => Cuts { count: plan.power_cuts.div_ceil(2), seed },
            Architecture::Armhf => Cuts { count: plan.power_cuts / 2, seed },
        };
        let node = name.replace('/', "-");
        jobs.push(Job::new(name, move || story(&mut Guest::new(image, plane, node), &cuts)));
    }
    if chosen(ARMV6) {
        jobs.push(Job::new(ARMV6, || armv6::joins_and_rotates(&plan.armv6_binary, plane)));
    }
    // A guest waits for part of its time, so one more than there are cores keeps them busy.
    runner::run(jobs, thread::available_parallelism()?.get() + 1)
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
