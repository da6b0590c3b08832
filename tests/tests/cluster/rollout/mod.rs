//! Rotating the cluster's CA and its token-signing key. These tests change their planes, so each has its own.

mod account_tokens;
mod authority;
mod authority_guards;
mod hosts;
mod signing_key;
mod signing_key_faults;

use keylet_tests::process::Output;
use keylet_tests::{ControlPlane, Device, Process, wait};
use serde_json::Value;

/// Runs keylet's commands with a plane's admin kubeconfig.
struct Admin {
    device: Device,
    kubeconfig: String,
}

impl Admin {
    fn of(plane: &ControlPlane) -> Admin {
        Admin { device: Device::default(), kubeconfig: plane.admin_kubeconfig().display().to_string() }
    }

    /// `line` is split at spaces, and followed by `more`.
    fn spawn(&self, line: &str, more: &[&str]) -> Process {
        let mut command = self.device.program(keylet_tests::tools::keylet().unwrap());
        Process::start(command.env("KUBECONFIG", &self.kubeconfig).args(line.split_whitespace()).args(more))
    }

    #[track_caller]
    fn run(&self, line: &str) -> Output {
        self.spawn(line, &[]).finish()
    }

    /// The JSON of a `status` command, whose exit code must agree with it.
    #[track_caller]
    fn report(&self, line: &str) -> Value {
        let output = self.run(&format!("{line} -o json"));
        let report = output.json();
        output.exits(i32::from(report["safe"] != true));
        report
    }

    /// Waits until the next step is `step`, held up by exactly `names`.
    #[track_caller]
    fn wait_for(&self, line: &str, step: &str, names: &[&str]) -> Value {
        let (mut last, mut names) = (Value::Null, names.to_vec());
        names.sort_unstable();
        let reached = wait::poll(wait::TIMEOUT, || {
            last = self.report(line);
            let waiting = last["waitingFor"].as_array().unwrap().iter();
            let mut found: Vec<_> = waiting.map(|wait| wait["name"].as_str().unwrap()).collect();
            found.sort_unstable();
            (last["step"] == step && found == names).then_some(())
        });
        assert!(reached.is_some(), "expected {step} to wait for {names:?}, got {last:#}");
        assert_eq!(last["safe"], names.is_empty());
        last
    }
}
