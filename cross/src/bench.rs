//! `cargo xtask bench`: how soon a changed kubeconfig is in use, and what an idle Node costs.

use std::fs;
use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use keylet_tests::client::{Endpoint, reviewed_user, self_review};
use keylet_tests::pki::Template;
use keylet_tests::{ControlPlane, Device, Options, Process, Relay, tools, wait};

const HEARTBEAT_MINUTES: u64 = 4;
const TARGET: Duration = Duration::from_millis(10);

#[derive(clap::Args)]
pub struct Args {
    /// Changes to measure for each kind of credential
    #[arg(long, default_value = "200")]
    rounds: NonZero<usize>,
    /// The binary to measure, instead of a release build of this checkout
    #[arg(long)]
    binary: Option<PathBuf>,
}

/// A kubeconfig's text, and the user that the server takes its holder for.
type Identity = (String, String);

pub fn run(args: Args) -> Result<()> {
    let binary = match args.binary {
        Some(path) => fs::canonicalize(&path).with_context(|| format!("cannot find {}", path.display()))?,
        None => tools::build_keylet("release")?,
    };
    let plane = ControlPlane::start(Options::default())?;
    let tokens = [plane.token(), plane.token()].map(|token| {
        (plane.kubeconfig().token(&token).to_string(), format!("system:bootstrap:{}", &token[..6]))
    });
    let certificates = ["first", "second"].map(|name| {
        let pair = plane.client_ca().issue(&Template::user(name));
        (plane.kubeconfig().pair(&pair).to_string(), name.to_owned())
    });

    println!("From a completed write to the API server's first answer to the new credential, in ms.");
    println!(
        "That includes a new TLS handshake. {} changes each; the target is a median under {TARGET:?}.\n",
        args.rounds
    );
    println!("{:<20}{:>8}{:>8}{:>8}{:>24}", "", "median", "90 %", "worst", "request with no change");
    for (label, identities) in [("inline token", tokens), ("inline certificate", certificates)] {
        let (changed, unchanged) = measure(&binary, &identities, args.rounds.get())?;
        let [median, high, worst] = [50, 90, 100].map(|percent| percentile_ms(&changed, percent));
        println!("{label:<20}{median:>8.1}{high:>8.1}{worst:>8.1}{:>24.1}", percentile_ms(&unchanged, 50));
    }
    let (bytes, switches, resident) = heartbeat(&binary, &plane)?;
    println!(
        "\nAn idle Node, for each of {HEARTBEAT_MINUTES} minutes; the targets are 4 KB and 100 switches."
    );
    println!("{bytes} bytes of TLS both ways, {switches} context switches; {resident} KiB resident");
    Ok(())
}

/// Bytes and context switches a minute, and resident memory in KiB.
fn heartbeat(binary: &Path, plane: &ControlPlane) -> Result<(u64, u64, u64)> {
    let (device, link) = (Device::named("edge-01"), Relay::start(plane.address()));
    device.write_bootstrap(&plane.kubeconfig().server(&link.url()).token(&plane.token()));
    let (state, config) = (device.path("state"), device.path("config.yaml"));
    let daemon = Process::spawn(device.program(binary).args([
        "run",
        "--register-node",
        "--state-dir",
        &state,
        "--config",
        &config,
    ]))?;
    // Enrolment, and the second look at a new Node, are over by then.
    std::thread::sleep(Duration::from_secs(25));
    plane.get("/api/v1/nodes/edge-01");
    let count = || -> Result<(u64, u64)> {
        let mut switches = 0;
        for thread in fs::read_dir(format!("/proc/{}/task", daemon.id()))? {
            let status = fs::read_to_string(thread?.path().join("status"))?;
            let counts = status
                .lines()
                .filter_map(|line| line.split_once("ctxt_switches:")?.1.trim().parse::<u64>().ok());
            switches += counts.sum::<u64>();
        }
        Ok((link.bytes() as u64, switches))
    };
    let before = count()?;
    std::thread::sleep(Duration::from_secs(60 * HEARTBEAT_MINUTES));
    let after = count()?;
    Ok((
        (after.0 - before.0) / HEARTBEAT_MINUTES,
        (after.1 - before.1) / HEARTBEAT_MINUTES,
        daemon.proc_status("VmRSS"),
    ))
}

/// For each round, the time that the change took, and that of one more request afterwards.
fn measure(
    binary: &Path,
    identities: &[Identity; 2],
    rounds: usize,
) -> Result<(Vec<Duration>, Vec<Duration>)> {
    let device = Device::default();
    let (source, endpoint) =
        (device.write("source", &identities[0].0), Endpoint::Unix(device.directory.join("api.sock")));
    let mut proxy = device.program(binary);
    proxy.args(["proxy", "--kubeconfig", &source, "--listen", &endpoint.listen()]);
    let _proxy = Process::spawn(proxy.args(["--config", &device.path("config.yaml")]))?;
    let mut client = wait::some("the proxy to listen", || endpoint.connect().ok());
    let mut user = || client.exchange(&self_review()).map(|reply| reviewed_user(&reply));
    ensure!(user()? == identities[0].1, "the proxy does not use the first credential");

    let (mut changed, mut unchanged) = (Vec::new(), Vec::new());
    for (text, expected) in identities.iter().cycle().skip(1).take(rounds) {
        // Changes come singly in real life.
        std::thread::sleep(Duration::from_millis(50));
        device.write("source", text);
        let written = Instant::now();
        while user()? != *expected {
            ensure!(written.elapsed() < wait::PATIENCE, "the proxy never took the change up");
        }
        changed.push(written.elapsed());
        let sent = Instant::now();
        user()?;
        unchanged.push(sent.elapsed());
    }
    Ok((changed, unchanged))
}

fn percentile_ms(times: &[Duration], percent: usize) -> f64 {
    let mut sorted = times.to_vec();
    sorted.sort();
    sorted[(sorted.len() - 1) * percent / 100].as_secs_f64() * 1000.0
}
