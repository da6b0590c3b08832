//! Changing the cluster's CA, its address and its token-signing key. These tests change their planes, so each has its own.

mod account_tokens;
mod authority;
mod authority_guards;
mod endpoints;
mod hosts;
mod link_guards;
mod links;
mod recipes;
mod signing_key;
mod signing_key_faults;

use std::fs;

use keylet_tests::pki::Authority;
use keylet_tests::process::{self, Output};
use keylet_tests::{ControlPlane, Device, Process, wait};
use serde_json::Value;

const LINKS: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-links";
/// The extensions of a link, as docs/rotation.md gives them to OpenSSL.
const LINK: &str = "basicConstraints=critical,CA:TRUE\nsubjectAltName=URI:urn:keylet:link\n";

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

    /// Publishes `new`, with a link from `old`.
    #[track_caller]
    fn link(&self, old: &Authority, new: &Authority) -> Output {
        let (new, key) =
            (self.device.write("new.crt", new.pem()), self.device.write("old.key", old.key_pem()));
        self.run(&format!("trust add {new} --link-key {key}"))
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

fn wait_until_it_trusts_only(device: &Device, ca: &Authority) {
    for file in ["state/ca.crt", "out/ca.crt"] {
        wait::until(file, || fs::read_to_string(device.path(file)).is_ok_and(|text| text == ca.pem()));
    }
}

fn trusted_by(device: &Device) -> String {
    fs::read_to_string(device.path("state/ca.crt")).unwrap()
}

#[track_caller]
fn openssl(host: &Device, line: &str) -> String {
    process::run(host.program(keylet_tests::tools::openssl().unwrap()).args(line.split_whitespace()))
        .success()
        .stdout
}

/// Has OpenSSL sign the name and key of `new` with `old`. The result has ended by the time that it is used.
fn sign_elsewhere(host: &Device, old: &Authority, new: &Authority, extensions: &str) -> String {
    for (name, contents) in [("old.crt", old.pem()), ("old.key", old.key_pem()), ("new.crt", new.pem())] {
        host.write(name, contents);
    }
    host.write("link.ext", extensions);
    openssl(host, "x509 -in new.crt -CA old.crt -CAkey old.key -days 0 -clrext -extfile link.ext")
}
