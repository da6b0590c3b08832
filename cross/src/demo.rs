//! `cargo xtask demo`: a box joins a real control plane, its certificate rotates under kubectl, and a Secret arrives.

use std::io::IsTerminal;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use keylet_tests::pki::Certificate;
use keylet_tests::{
    ControlPlane, Device, Kubernetes, Options, Process, Version, clock, process, tools, wait,
};

const NAME: &str = "edge-01";
const LIFETIME_SECONDS: u32 = 20;
const ROTATIONS: usize = 3;
const NODE: &str = "node: {register: true}";
const VOLUMES: &str = "volumes: [{secret: 'edge/{name}', dir: secret, refresh: watch}]";

/// The arguments of `cargo xtask demo`.
#[derive(clap::Args)]
pub struct Args {
    /// Leave the cluster and the box running to play with, until Ctrl-C
    #[arg(long)]
    keep: bool,
}

pub fn run(args: Args) -> Result<()> {
    step(1, "Get keylet and Kubernetes");
    tools::keylet()?;
    let binaries = Kubernetes::get(Version::NEWEST)?;
    let directory = binaries.path("kube-apiserver").parent().context("a binary outside any directory")?;
    say(&format!("Kubernetes {} is in {}.", binaries.version.0, directory.display()));

    step(2, "Start a real control plane on loopback");
    let signing_duration = format!("{LIFETIME_SECONDS}s");
    let plane = ControlPlane::start(Options { signing_duration, ..Options::default() })?;
    say(&format!("etcd, kube-apiserver and kube-controller-manager are up at {}.", plane.url()));
    say(&format!(
        "Its certificates last {LIFETIME_SECONDS} seconds and not a year, so that you can watch them turn over."
    ));

    step(3, "On the cluster: ask kubeadm for a join line");
    let line = plane.kubeadm_join_line();
    prompt("kubeadm token create --print-join-command");
    say(&line);

    step(4, "On the box: run that line with its first word changed");
    let device = Device::named(NAME);
    say(&format!("The box is the directory {}, configured as {NAME}.", device.directory.path().display()));
    let words: Vec<_> = line.split_whitespace().skip(1).collect();
    show(&format!("keylet {}", words.join(" ")), &mut device.command(&words))?;

    step(5, "Start the daemon, which needs no token and no arguments");
    say("The Node is optional: it is only there to show the box in kubectl.");
    device.configure(NODE);
    prompt("keylet run &");
    let daemon = device.daemon();
    show("keylet status", &mut device.command(&["status"]))?;

    step(6, "Watch the certificate rotate while kubectl keeps using it");
    watch_rotations(&plane, &device)?;

    step(7, "On the cluster: the token asked once, and since then the box has asked as itself");
    let listing = ["get", "csr", "--sort-by=.metadata.creationTimestamp"];
    show("kubectl get csr", plane.kubectl(plane.admin_kubeconfig()).args(listing))?;

    step(8, "Deliver a Secret to the box");
    deliver_a_secret(&plane, &device)?;

    step(9, "On the cluster: see the box, as a Node and in the fleet");
    show(
        "kubectl get nodes -o wide",
        plane.kubectl(plane.admin_kubeconfig()).args(["get", "nodes", "-o", "wide"]),
    )?;
    show(
        "keylet fleet list",
        device.command(&["fleet", "list"]).arg("--kubeconfig").arg(plane.admin_kubeconfig()),
    )?;

    if args.keep {
        return keep(&plane, &device, daemon);
    }
    drop((daemon, device, plane));
    println!("\nAll is stopped and removed. `cargo xtask demo --keep` leaves it running to play with.");
    Ok(())
}

fn watch_rotations(plane: &ControlPlane, device: &Device) -> Result<()> {
    prompt("kubectl --kubeconfig state/kubeconfig auth whoami    # every second");
    let (start, mut calls) = (Instant::now(), 0);
    let mut held: Vec<Certificate> = Vec::new();
    while held.len() <= ROTATIONS {
        ensure!(start.elapsed() < 2 * wait::TIMEOUT, "the certificate has stopped rotating");
        let certificate = device.certificate().context("the box has no certificate")?;
        let mut whoami = plane.kubectl(device.kubeconfig());
        let answer = process::run(whoami.args(["auth", "whoami", "-o=jsonpath={.status.userInfo.username}"]));
        ensure!(answer.succeeded(), "kubectl was refused: {answer}");
        calls += 1;
        if held.last() != Some(&certificate) {
            say(&format!(
                "{:>3} s  {}  certificate {:.8}, good until {} UTC: the server sees {}",
                start.elapsed().as_secs(),
                if held.is_empty() { "holding" } else { "rotated" },
                certificate.serial,
                &clock::format(certificate.validity.end)[11..19],
                answer.stdout,
            ));
            held.push(certificate);
        }
        std::thread::sleep(Duration::from_secs(1));
    }
    say(&format!("{ROTATIONS} rotations, each with a new key. All {calls} calls of kubectl succeeded."));
    Ok(())
}

fn deliver_a_secret(plane: &ControlPlane, device: &Device) -> Result<()> {
    say(
        "A Role lets this box read the namespace edge. In a fleet, `keylet controller --grant` gives each box its own object.",
    );
    plane.allow_reading("edge", &format!("system:node:{NAME}"));
    prompt(&format!("echo \"{VOLUMES}\" >>config.yaml"));
    device.configure(&format!("{NODE}\n{VOLUMES}"));
    for (password, line) in [
        ("tiger", format!("-n edge create secret generic {NAME} --from-literal=password=tiger")),
        ("zebra", format!(r#"-n edge patch secret {NAME} --patch={{"stringData":{{"password":"zebra"}}}}"#)),
    ] {
        let typed = line.replace("={", "='{").replace("}}", "}}'");
        show(&format!("kubectl {typed}"), plane.kubectl(plane.admin_kubeconfig()).args(line.split(' ')))?;
        let file = device.path("secret/password");
        wait::until("the Secret", || std::fs::read_to_string(&file).is_ok_and(|text| text == password));
        show("cat secret/password", Command::new("cat").arg(file))?;
    }
    Ok(())
}

fn keep(plane: &ControlPlane, device: &Device, mut daemon: Process) -> Result<()> {
    let (kubectl, keylet) = (plane.binaries.path("kubectl").display(), tools::keylet()?.display());
    let (state, config) = (device.path("state"), device.path("config.yaml"));
    let shell = format!(
        "export KUBECONFIG='{}' BOX_KUBECONFIG='{state}/kubeconfig'\n\
         kubectl() {{ '{kubectl}' \"$@\"; }}\n\
         keylet() {{ '{keylet}' \"$@\" --state-dir '{state}' --config '{config}'; }}\n",
        plane.admin_kubeconfig().display()
    );
    println!("\nAll is still running. Ctrl-C here stops and removes it. In another shell, try:");
    prompt(&format!(". {}", plane.directory.write("play.sh", shell).display()));
    prompt("keylet status");
    prompt("keylet rotate");
    prompt("kubectl get csr");
    prompt("kubectl --kubeconfig $BOX_KUBECONFIG auth whoami");
    while daemon.is_running() {
        std::thread::sleep(Duration::from_secs(1));
    }
    println!("\nThe daemon has ended. Its log:\n{}", daemon.log_tail());
    Ok(())
}

/// Prints `typed`, then runs `command` and prints what it said.
fn show(typed: &str, command: &mut Command) -> Result<()> {
    prompt(typed);
    let output = process::run(command);
    say(&output.stderr);
    say(&output.stdout);
    ensure!(output.succeeded(), "`{typed}` failed");
    Ok(())
}

fn step(number: u32, title: &str) {
    println!("\n{}", styled("1", &format!("{number}. {title}")));
}

fn prompt(typed: &str) {
    println!("   {}", styled("36", &format!("$ {typed}")));
}

fn say(text: &str) {
    text.lines().for_each(|line| println!("   {line}"));
}

fn styled(code: &str, text: &str) -> String {
    let colour = std::io::stdout().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    if colour { format!("\x1b[{code}m{text}\x1b[0m") } else { text.into() }
}
