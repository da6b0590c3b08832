//! A simulated box on which tests run the real `keylet` binary.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::kubeconfig::Kubeconfig;
use crate::pki::{self, Certificate};
use crate::process::{self, Output};
use crate::{ControlPlane, Process, Scratch, tools, wait};

/// One box under test: a name, a state directory and a configuration, with methods that run keylet on them.
pub struct Device {
    /// The node name in its configuration.
    pub name: String,
    /// Holds `state/`, `config.yaml` and `bootstrap.kubeconfig`, and is the working directory.
    pub directory: Scratch,
    /// A command prefix that runs the binary as another user or in namespaces.
    pub launcher: Vec<String>,
    /// All that keylet finds in its environment, beside `PATH` and `HOME`.
    pub environment: Vec<(String, String)>,
    /// The keylet that it runs, where that is not the one under test.
    pub binary: Option<PathBuf>,
}

impl Default for Device {
    /// A box with a name that no other has.
    fn default() -> Device {
        Device::named(&format!("box-{}", pki::random_hex(8)))
    }
}

impl Device {
    pub fn named(name: &str) -> Device {
        let directory = Scratch::new("box");
        let device = Device {
            name: name.into(),
            directory,
            launcher: Vec::new(),
            environment: Vec::new(),
            binary: None,
        };
        device.configure("");
        device
    }

    /// A new box that has joined `plane` and kept no token.
    #[track_caller]
    pub fn joined(plane: &ControlPlane) -> Device {
        let device = Device::default();
        device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
        device
    }

    pub fn with_env(mut self, name: &str, value: &str) -> Device {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Names the state directory as systemd does, and not with a flag. While that directory does not
    /// exist, `proxy` and `credential` look for a kubeconfig where kubectl would.
    pub fn without_state_flag(self) -> Device {
        let state = self.path("state");
        self.with_env("STATE_DIRECTORY", &state)
    }

    /// Replaces the configuration with the box's name, its bootstrap path and `yaml`.
    pub fn configure(&self, yaml: &str) {
        let (name, bootstrap) = (&self.name, self.path("bootstrap.kubeconfig"));
        self.write("config.yaml", format!("nodeName: {name}\nbootstrapKubeconfig: {bootstrap}\n{yaml}\n"));
    }

    pub fn write_bootstrap(&self, kubeconfig: &Kubeconfig) {
        self.write("bootstrap.kubeconfig", kubeconfig.to_string());
    }

    /// Replaces a file in the box's directory, and returns its full path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> String {
        self.directory.write(name, contents);
        self.path(name)
    }

    /// The full path of `name` in the box's directory, as text for a command line or a file.
    pub fn path(&self, name: &str) -> String {
        self.directory.join(name).to_str().expect("a UTF-8 temporary directory").into()
    }

    pub fn state_dir(&self) -> PathBuf {
        self.directory.join("state")
    }

    /// The kubeconfig that keylet writes.
    pub fn kubeconfig(&self) -> PathBuf {
        self.directory.join("state/kubeconfig")
    }

    pub fn current_pem(&self) -> PathBuf {
        self.directory.join("state/pki/kubelet-client-current.pem")
    }

    pub fn certificate(&self) -> Option<Certificate> {
        Certificate::read(&self.current_pem())
    }

    #[track_caller]
    pub fn wait_for_certificate(&self) -> Certificate {
        wait::some("a certificate", || self.certificate())
    }

    #[track_caller]
    pub fn wait_for_certificate_after(&self, old: &Certificate) -> Certificate {
        wait::some("a new certificate", || self.certificate().filter(|new| new != old))
    }

    /// Any program, run as keylet would be: through the launcher and with the box's environment.
    pub fn program(&self, program: impl Into<PathBuf>) -> Command {
        let mut words = self.launcher.iter().map(PathBuf::from).chain([program.into()]);
        let mut command = Command::new(words.next().expect("at least the program"));
        command.args(words).current_dir(self.directory.path()).env_clear();
        command.env("PATH", std::env::var_os("PATH").unwrap_or_default()).env("HOME", self.directory.path());
        command.envs(self.environment.iter().cloned());
        command
    }

    /// `keylet ARGS --state-dir ... --config ...`.
    pub fn command(&self, args: &[&str]) -> Command {
        let under_test = || tools::keylet().unwrap_or_else(|error| panic!("{error:#}"));
        let mut command = self.program(self.binary.as_deref().unwrap_or_else(|| under_test()));
        command.args(args).args(["--config", &self.path("config.yaml")]);
        if !self.environment.iter().any(|(name, _)| name == "STATE_DIRECTORY") {
            command.args(["--state-dir", &self.path("state")]);
        }
        command
    }

    /// Runs a keylet command to its end.
    #[track_caller]
    pub fn run(&self, args: &[&str]) -> Output {
        process::run(&mut self.command(args))
    }

    #[track_caller]
    pub fn spawn(&self, args: &[&str]) -> Process {
        Process::start(&mut self.command(args))
    }

    /// Starts `keylet run` and waits until `status` sees it.
    #[track_caller]
    pub fn daemon(&self) -> Process {
        let mut daemon = self.spawn(&["run"]);
        self.wait_for_status("a running daemon", |status| {
            assert!(daemon.is_running(), "the daemon has exited");
            status["running"] == true
        });
        daemon
    }

    /// `keylet join` with `plane`'s pin. `endpoint` is the plane's own or a relay's.
    #[track_caller]
    pub fn join(&self, plane: &ControlPlane, endpoint: &str, token: &str, more: &[&str]) -> Output {
        self.start_join(plane, endpoint, token, more).finish()
    }

    pub fn start_join(&self, plane: &ControlPlane, endpoint: &str, token: &str, more: &[&str]) -> Process {
        let pin = plane.pin();
        self.spawn(
            &[&["join", endpoint, "--token", token, "--discovery-token-ca-cert-hash", &pin], more].concat(),
        )
    }

    /// `keylet status -o json`.
    #[track_caller]
    pub fn status(&self) -> Value {
        self.run(&["status", "-o", "json"]).json()
    }

    #[track_caller]
    pub fn wait_for_status(&self, what: &str, mut condition: impl FnMut(&Value) -> bool) -> Value {
        let mut last = Value::Null;
        let reached = wait::poll(wait::TIMEOUT, || {
            last = self.status();
            condition(&last).then_some(())
        });
        assert!(reached.is_some(), "waited in vain for {what}; the status is {last:#}");
        last
    }

    #[track_caller]
    pub fn wait_for_state(&self, state: &str) -> Value {
        self.wait_for_status(state, |status| status["state"] == state)
    }

    /// Waits until `reason` is the problem or a warning, and returns that entry.
    #[track_caller]
    pub fn wait_for_reason(&self, reason: &str) -> Value {
        let status = self.wait_for_status(reason, |status| reported(status, reason).is_some());
        let entry = reported(&status, reason).expect("just seen").clone();
        for member in ["message", "remedy"] {
            assert!(entry[member].as_str().is_some_and(|text| !text.is_empty()), "no {member} in {entry}");
        }
        entry
    }
}

/// The problem or warning of `status` that has this reason.
pub fn reported<'a>(status: &'a Value, reason: &str) -> Option<&'a Value> {
    let warnings = status["warnings"].as_array().into_iter().flatten();
    [&status["problem"]].into_iter().chain(warnings).find(|entry| entry["reason"] == reason)
}
