//! `cargo xtask planted-bugs`: plant bugs in a copy of the daemon's source, and check that the simulation finds each.
//!
//! All bugs go into one build. Each is dormant unless an environment variable names it.

use std::fs;
use std::path::Path;
use std::process::{Command, Output};

use anyhow::{Context, Result, ensure};
use keylet_tests::tools;

use crate::shell;

const SWITCH: &str = "KEYLET_PLANTED_BUG";
const SEEDS: &str = "0..130";

/// One expression of the daemon, and a wrong one to put in its place.
struct PlantedBug {
    name: &'static str,
    file: &'static str,
    correct: &'static str,
    wrong: &'static str,
    /// The simulation's `Violation` that the bug must cause.
    violation: &'static str,
}

const BUGS: [PlantedBug; 11] = [
    PlantedBug {
        name: "failover: no second server is tried",
        file: "agent/src/renewal/failover.rs",
        correct: "!error.failure.is_worth_another_server() && servers.active == Some(endpoint)",
        wrong: "true",
        violation: "Stranded",
    },
    PlantedBug {
        name: "credentials: only the first fallback is used",
        file: "agent/src/renewal/config.rs",
        correct: "self.fallbacks.get(index)",
        wrong: "self.fallbacks.first()",
        violation: "Stranded",
    },
    PlantedBug {
        name: "check-ins: a change does not bring one forward",
        file: "agent/src/reporting/check_in.rs",
        correct: "!self.last.as_ref().is_some_and(is_same)",
        wrong: "self.last.is_none()",
        violation: "MissedCheckIn",
    },
    PlantedBug {
        name: "heartbeats: the Node's status is not written after a suspend",
        file: "agent/src/reporting/node.rs",
        correct: "now.since(sent_at) >= limits::LEASE_DURATION",
        wrong: "false",
        violation: "NodeNotReady",
    },
    PlantedBug {
        name: "recovery: the proof carries the box's own time",
        file: "agent/src/renewal/failover.rs",
        correct: "client.clock().now().cluster.seconds()",
        wrong: "client.clock().now().boot.0 / 1000",
        violation: "Stranded",
    },
    PlantedBug {
        name: "CA adoption: the new CAs are not tried first",
        file: "agent/src/reporting/trust.rs",
        correct: "client.endpoint.trusting(Trust::Roots(trial.clone()))",
        wrong: "client.endpoint.clone()",
        violation: "Stranded",
    },
    PlantedBug {
        name: "links: only the first of a chain is followed",
        file: "agent/kube/src/pki/link.rs",
        correct: "reached.get(next).cloned()",
        wrong: "trusted.get(next).cloned()",
        violation: "Stranded",
    },
    PlantedBug {
        name: "addresses: a learned one is not fallen back on",
        file: "agent/src/manager/plan.rs",
        correct: "&stored.known_servers",
        wrong: "&stored.known_servers[..0]",
        violation: "Stranded",
    },
    PlantedBug {
        name: "restore: a box without a record does not ask to be taken back",
        file: "agent/src/reporting/check_in.rs",
        correct: "*earliest <= now && own.pending_request.is_none()",
        wrong: "false",
        violation: "NotTakenBack",
    },
    PlantedBug {
        name: "restore: the former recovery token is not tried",
        file: "agent/src/manager/plan.rs",
        correct: "&registration.former_token",
        wrong: "&None",
        violation: "Stranded",
    },
    PlantedBug {
        name: "tokens: one is renewed only once it has expired",
        file: "agent/src/handoff/tokens.rs",
        correct: "token_renewal(lifetime.issued, lifetime.ends)",
        wrong: "lifetime.ends + limits::RETRY_MAX",
        violation: "TokenExpired",
    },
];

impl PlantedBug {
    /// `source` with this bug in it, behind the switch.
    fn plant(&self, source: &str) -> Result<String> {
        let Self { name, file, correct, wrong, .. } = self;
        ensure!(
            source.matches(correct).count() == 1,
            "{file} must hold `{correct}` once; update the bug `{name}`"
        );
        let is_on = format!("std::env::var({SWITCH:?}).is_ok_and(|bug| bug == {name:?})");
        Ok(source.replace(
            correct,
            &format!("std::convert::identity(if {is_on} {{ {wrong} }} else {{ {correct} }})"),
        ))
    }
}

pub fn run() -> Result<()> {
    let directory = tools::workspace().join("target/planted-bugs");
    let copy = directory.join("source");
    copy_with_bugs(&copy)?;
    let mut build = tools::cargo();
    build.current_dir(&copy).env("CARGO_TARGET_DIR", directory.join("target"));
    build.args(["test", "--package=keylet-model", "--test=simulation", "--no-run"]);
    let messages = shell::read_json(build.arg("--message-format=json-render-diagnostics"))?;
    let program = messages.iter().rev().find_map(|message| message["executable"].as_str());
    let program = Path::new(program.context("cargo built no simulation")?);

    ensure!(
        simulate(program, "none")?.status.success(),
        "the simulation fails without any bug; run its test"
    );
    let mut missed = 0;
    for bug in &BUGS {
        let output = simulate(program, bug.name)?;
        let seeds =
            String::from_utf8_lossy(&output.stdout).matches(&format!(": {}\"", bug.violation)).count();
        println!("{}: {} in {seeds} of the seeds {SEEDS}", bug.name, bug.violation);
        missed += usize::from(seeds == 0);
    }
    ensure!(missed == 0, "the simulation misses {missed} of the bugs");
    Ok(())
}

/// Copies the files that git tracks to `copy`, and plants the bugs there.
fn copy_with_bugs(copy: &Path) -> Result<()> {
    let files = shell::read(Command::new("git").arg("ls-files").current_dir(tools::workspace()))?;
    for file in files.lines() {
        let (from, to) = (tools::workspace().join(file), copy.join(file));
        fs::create_dir_all(to.parent().unwrap_or(copy))?;
        fs::copy(&from, &to).with_context(|| format!("cannot copy {file}"))?;
    }
    for bug in &BUGS {
        let file = copy.join(bug.file);
        fs::write(&file, bug.plant(&fs::read_to_string(&file)?)?)?;
    }
    Ok(())
}

fn simulate(program: &Path, bug: &str) -> Result<Output> {
    let mut test = Command::new(program);
    test.arg("the_invariants_hold").env("KEYLET_SEEDS", SEEDS).env(SWITCH, bug);
    test.output().context("cannot run the simulation")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_bug_still_fits_the_source() {
        for bug in &BUGS {
            let source = fs::read_to_string(tools::workspace().join(bug.file)).unwrap();
            assert_ne!(bug.plant(&source).unwrap(), source);
        }
    }
}
