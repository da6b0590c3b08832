//! `cargo xtask qemu`: tests the ARM builds on Debian under emulation, against a real control plane.

use anyhow::Result;
use keylet_release_tests::{Architecture, Image, QemuConfig, Software, Variant};

use crate::debian;
use crate::dist::{BuildArgs, Dist, Target};

/// The arguments of `cargo xtask qemu`.
#[derive(clap::Args)]
pub struct Args {
    /// Run only the guests whose name contains one of these, such as armhf, power or arm64/image
    filters: Vec<String>,
    /// How often to cut the power, shared between the two architectures
    #[arg(long, default_value_t = 20)]
    power_cuts: usize,
    /// Chooses the moments of the cuts [default: random, and printed]
    #[arg(long)]
    seed: Option<u64>,
    #[command(flatten)]
    build: BuildArgs,
}

pub fn run(args: Args) -> Result<()> {
    require()?;
    let dist = args.build.dist()?;
    keylet_release_tests::qemu(&QemuConfig {
        image: &|architecture, software| image(&dist, architecture, software),
        armv6_binary: dist.binary(Target::Armv6, Variant::Full),
        host_binary: dist.binary(Target::X86_64, Variant::Full),
        filters: args.filters,
        power_cuts: args.power_cuts,
        seed: args.seed,
    })
}

/// Makes sure that the system programs that the guests need are installed.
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

/// Makes a guest's image, with the release files of `software` in it.
pub fn image(dist: &Dist, architecture: Architecture, software: Software) -> Result<Image> {
    let target = match architecture {
        Architecture::Arm64 => Target::Aarch64,
        Architecture::Armhf => Target::Armv7,
    };
    let files = match software {
        Software::Package => {
            vec![("keylet.deb", dist.deb(architecture.name())), ("keylet.tar.gz", dist.tarball(target))]
        }
        Software::BoxBinary => vec![("keylet", dist.binary(target, Variant::Box))],
        Software::InitScripts => vec![
            ("keylet", dist.binary(target, Variant::Box)),
            ("keylet.tar.gz", dist.tarball(target)),
            ("openrc", debian::openrc(architecture.name())?),
        ],
    };
    debian::image(architecture, &files)
}
