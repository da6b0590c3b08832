//! `cargo xtask`: the project's tasks for building releases, packaging, testing and measuring.

mod bench;
mod budgets;
mod debian;
mod demo;
mod deny;
mod dist;
mod fetch;
mod planted_bugs;
mod qemu;
mod shell;
mod test;
mod yocto;

use std::process::ExitCode;

use clap::Parser;

/// Builds, packages and tests keylet. Each task fetches what it needs into a cache outside the checkout.
#[derive(Parser)]
#[command(name = "cargo xtask", bin_name = "cargo xtask")]
enum Task {
    /// Show keylet at work against a real control plane on this machine
    Demo(demo::Args),
    /// Run the tests, those against real control planes included
    Test(test::Args),
    /// Measure the release beside the kubelet, kubectl proxy and an agent on kube-rs
    Bench(bench::Args),
    /// Build static binaries, tarballs, and Debian and RPM packages into target/dist
    Dist(dist::Args),
    /// Boot the ARM builds on Debian in QEMU, against a real control plane
    Qemu(qemu::Args),
    /// Check the release's size, memory and idleness, and lint and install its packages
    Budgets(budgets::Args),
    /// Show which crates the bytes of the ARMv7 box build belong to
    Sizes,
    /// Plant bugs in a copy of the daemon, and check that the simulation finds each
    PlantedBugs,
    /// Check the licences of the binary's dependencies, and that none is banned
    Deny,
    /// Lint the Yocto recipe
    Yocto,
    /// Download all that the tests and checks need, without running any
    Fetch,
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Demo(args) => demo::run(args),
        Task::Test(args) => test::run(args),
        Task::Bench(args) => bench::run(args),
        Task::Dist(args) => dist::run(args),
        Task::Qemu(args) => qemu::run(args),
        Task::Budgets(args) => budgets::run(args),
        Task::Sizes => dist::sizes::run(),
        Task::PlantedBugs => planted_bugs::run(),
        Task::Deny => deny::run(),
        Task::Yocto => yocto::run(),
        Task::Fetch => fetch::run(),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
