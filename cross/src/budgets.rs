//! `cargo xtask budgets`: checks the size, memory and idleness of both builds, and lints and installs
//! the packages.

use anyhow::{Result, ensure};
use keylet_release_tests::{Binaries, Release, Variant};

use crate::debian;
use crate::dist::{BuildArgs, Target, rpm};

/// The arguments of `cargo xtask budgets`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    build: BuildArgs,
    /// Leave out the aarch64 binaries and RPM, for a release that was built without them
    #[arg(long)]
    without_aarch64: bool,
}

/// Makes sure that the system programs that the checks need are installed.
pub fn require() -> Result<()> {
    debian::require(&[
        ("mmdebstrap", "mmdebstrap"),
        ("lintian", "lintian"),
        ("socat", "socat"),
        ("ip", "iproute2"),
        ("skopeo", "skopeo"),
        ("umoci", "umoci"),
    ])
}

pub fn run(Args { build, without_aarch64 }: Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the budgets are those of x86_64: run this on such a machine");
    require()?;
    let dist = build.dist()?;
    let binaries = |variant| Binaries {
        armv7: dist.binary(Target::Armv7, variant),
        aarch64: (!without_aarch64).then(|| dist.binary(Target::Aarch64, variant)),
        x86_64: dist.binary(Target::X86_64, variant),
    };
    let debian_packages =
        Target::ALL.into_iter().filter_map(Target::debian_architecture).map(|name| dist.deb(name));
    keylet_release_tests::budgets(&Release {
        full_build: binaries(Variant::Full),
        box_build: binaries(Variant::Box),
        amd64_package: dist.deb("amd64"),
        debian_packages: debian_packages.filter(|package| package.exists()).collect(),
        x86_64_rpm: dist.rpm("x86_64"),
        aarch64_rpm: dist.rpm("aarch64"),
        rpm_program: rpm::programs()?.join("rpm"),
        image: dist.image(),
        amd64_root: debian::root("amd64")?,
    })
}
