//! `cargo xtask bench`: compares the release with the kubelet, `kubectl proxy` and an agent on kube-rs.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use keylet_release_tests::{Bench, Peers, Software, Variant};
use keylet_tests::tools;

use crate::dist::{BuildArgs, Target};
use crate::{budgets, debian, qemu, shell};

const FLEETS: [usize; 2] = [50, 500];
const INVENTORIES: [usize; 2] = [1000, 10_000];
const RECOVERING: usize = 200;

/// The arguments of `cargo xtask bench`.
#[derive(clap::Args)]
pub struct Args {
    /// What to measure [default: all, which takes about an hour]
    parts: Vec<Part>,
    #[command(flatten)]
    build: BuildArgs,
}

/// A benchmark that can be run on its own.
#[derive(Clone, Copy, ValueEnum)]
enum Part {
    /// From exec to a certificate
    Enrolment,
    /// From a file's change to its first use
    Reload,
    /// Requests a second through the proxy
    Proxy,
    /// Memory, heartbeats, the bytes of a day and of a renewal, and client-go's reload
    Idle,
    /// Round trips and bytes on a slow IP link
    Link,
    /// 50 and 500 agents at once
    Fleet,
    /// fleet add, fleet list and a scrape, with 1,000 and 10,000 boxes
    Inventory,
    /// The bytes of a volume in each mode, and the delay of a watch
    Volumes,
    /// The controller's grants and the API server's authorizer, with 10,000 boxes
    Grants,
    /// 200 agents that recover at once
    Recovery,
    /// keylet controller with a large fleet
    Controller,
    /// Memory on arm64 and armhf, in QEMU
    Guests,
}

pub fn run(args: Args) -> Result<()> {
    ensure!(cfg!(target_arch = "x86_64"), "the benchmarks run the x86_64 release: use such a machine");
    budgets::require()?;
    let dist = args.build.dist()?;
    let keylet = dist.binary(Target::X86_64, Variant::Full);
    let bench = Bench::new(&keylet)?;
    println!("The kubelet does much more than keylet, and the kube-rs agent much less.");
    for part in if args.parts.is_empty() { Part::value_variants() } else { &args.parts } {
        match part {
            Part::Enrolment => bench.enrolment(&peers()?),
            Part::Reload => bench.reload(),
            Part::Proxy => bench.proxy(),
            Part::Idle => bench.idle(&peers()?)?,
            Part::Link => bench.link(&peers()?)?,
            Part::Fleet => FLEETS.into_iter().try_for_each(|boxes| bench.fleet(boxes))?,
            Part::Inventory => INVENTORIES.into_iter().try_for_each(|boxes| bench.inventory(boxes))?,
            Part::Volumes => bench.volumes(),
            Part::Grants => bench.grants(INVENTORIES[1])?,
            Part::Recovery => bench.recovery(RECOVERING)?,
            Part::Controller => {
                println!();
                let example = ["run", "--quiet", "--package=keylet-tests", "--example=controller_scale"];
                shell::run(tools::cargo().args(example).env("KEYLET_BIN", &keylet))?;
            }
            Part::Guests => {
                println!();
                qemu::require()?;
                keylet_release_tests::guest_memory(&|architecture| {
                    qemu::image(&dist, architecture, Software::Package)
                })?;
            }
        }
    }
    Ok(())
}

fn peers() -> Result<Peers> {
    Ok(Peers { kube_rs_agent: kube_rs_agent()?, containerd: debian::containerd()? })
}

fn kube_rs_agent() -> Result<PathBuf> {
    let build_dir = tools::workspace().join("target/peers");
    let mut cargo = tools::cargo();
    cargo.args(["build", "--quiet", "--release", "--locked", "--manifest-path=tests/peers/Cargo.toml"]);
    shell::run(cargo.arg("--target-dir").arg(&build_dir))?;
    Ok(build_dir.join("release/kube-rs-agent"))
}
