//! `cargo xtask qemu`: the ARM packages on Debian under emulation, against a real control plane.

use anyhow::Result;
use keylet_release_tests::{Architecture, Image, Plan};

use crate::debian;
use crate::dist::{Dist, Source, Target};

#[derive(clap::Args)]
pub struct Args {
    /// Run only the guests whose name contains this, such as armhf, power or arm64/image
    #[arg(default_value = "", hide_default_value = true)]
    filter: String,
    /// How often to cut the power, shared between the two architectures
    #[arg(long, default_value_t = 20)]
    power_cuts: usize,
    /// Chooses the moments of the cuts [default: random, and printed]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    source: Source,
}

pub fn run(args: Args) -> Result<()> {
    require()?;
    let dist = args.source.dist()?;
    keylet_release_tests::qemu(&Plan {
        image: &|architecture| image(&dist, architecture),
        armv6_binary: dist.binary(Target::Armv6),
        filter: args.filter,
        power_cuts: args.power_cuts,
        seed: args.seed,
    })
}

pub fn require() -> Result<()> {
    debian::require(&[
        ("qemu-system-aarch64", "qemu-system-arm"),
        ("qemu-system-arm", "qemu-system-arm"),
        ("qemu-arm", "qemu-user"),
        ("mmdebstrap", "mmdebstrap"),
        ("mke2fs", "e2fsprogs"),
        ("cpio", "cpio"),
        ("socat", "socat"),
    ])
}

pub fn image(dist: &Dist, architecture: Architecture) -> Result<Image> {
    let tarball = dist.tarball(match architecture {
        Architecture::Arm64 => Target::Aarch64,
        Architecture::Armhf => Target::Armv7,
    });
    debian::image(architecture, &[("keylet.deb", dist.deb(architecture.name())), ("keylet.tar.gz", tarball)])
}
