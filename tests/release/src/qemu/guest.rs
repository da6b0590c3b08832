//! Controls an emulated box across boots: runs commands in it, and reads keylet's state there.

use std::process::Command;

use keylet_tests::device::reported;
use keylet_tests::pki::Certificate;
use keylet_tests::{ControlPlane, Scratch, process, wait};
use serde_json::Value;

use super::machine::{Hardware, Image, Machine, SERVER_ADDRESS, quote};
use crate::runner::report_figure;

pub const BOOTSTRAP: &str = "/etc/keylet/bootstrap.kubeconfig";
pub const CURRENT_PEM: &str = "/var/lib/keylet/pki/kubelet-client-current.pem";

/// Boots `image` once to install keylet in it. A package is installed by the guest's own dpkg.
pub fn install(image: &Image, plane: &ControlPlane) {
    let mut machine = Machine::power_on(image, plane, &Hardware::default());
    let (installed, output) = machine.run("sh -e /packages/prepare.sh");
    assert!(installed, "{output}");
    machine.power_off("mount -o remount,ro /; busybox poweroff -f");
}

/// An emulated box whose disks last across reboots and power cuts.
pub struct Guest<'a> {
    /// Its host name, and so its node name.
    pub name: String,
    pub plane: &'a ControlPlane,
    pub hardware: Hardware,
    machine: Option<Machine>,
    image: Image,
}

impl<'a> Guest<'a> {
    /// A copy of `original`, switched off.
    pub fn new(original: &Image, plane: &'a ControlPlane, name: String) -> Guest<'a> {
        let image = Image { architecture: original.architecture, directory: Scratch::new("guest") };
        let mut copy = Command::new("cp");
        copy.args(["-r", "--sparse=always"]).arg(original.directory.join(".")).arg(image.directory.path());
        process::run(&mut copy).success();
        Guest { name, plane, hardware: Hardware::default(), machine: None, image }
    }

    /// A copy of this guest, which is switched off, for another control plane.
    pub fn copy_for<'b>(&self, plane: &'b ControlPlane) -> Guest<'b> {
        Guest::new(&self.image, plane, self.name.clone())
    }

    /// Boots as far as a shell. What is done before [`Guest::start_systemd`] is part of the image.
    pub fn power_on(&mut self) {
        self.machine = Some(Machine::power_on(&self.image, self.plane, &self.hardware));
        self.sh(&format!("hostname {0}; grep -qx {0} /etc/hostname || echo {0} >/etc/hostname", self.name));
    }

    /// Returns when the boot has finished, and asserts that no unit failed.
    pub fn start_systemd(&mut self) {
        self.machine().start_init();
        self.until("test -S /run/systemd/private");
        let state = wait::some("the boot to finish", || {
            let (_, state) = self.try_sh("sleep 1; systemctl is-system-running");
            ["running", "degraded"].contains(&state.as_str()).then_some(state)
        });
        assert_eq!(state, "running", "{}", self.sh("systemctl --failed"));
    }

    /// Shuts down through systemd and boots as far as a shell.
    pub fn reboot(&mut self) {
        self.reboot_with("systemctl start --no-block poweroff.target");
    }

    /// Runs `script`, which must switch the guest off, and boots as far as a shell.
    pub fn reboot_with(&mut self, script: &str) {
        self.machine.take().expect("a running guest").power_off(script);
        self.power_on();
    }

    /// Returns the lines that a started script had still printed.
    pub fn cut_power(&mut self) -> Vec<String> {
        self.machine.take().expect("a running guest").cut_power()
    }

    pub fn machine(&mut self) -> &mut Machine {
        self.machine.as_mut().expect("a running guest")
    }

    pub fn try_sh(&mut self, script: &str) -> (bool, String) {
        self.machine().run(script)
    }

    /// The output of `script`, which must succeed.
    #[track_caller]
    pub fn sh(&mut self, script: &str) -> String {
        let (succeeded, output) = self.try_sh(script);
        assert!(succeeded, "`{script}` failed:\n{output}");
        output
    }

    #[track_caller]
    pub fn until(&mut self, script: &str) {
        wait::until(script, || self.try_sh(script).0);
    }

    /// Replaces a file in one step. It belongs to root.
    pub fn write(&mut self, path: &str, mode: &str, contents: &str) {
        let (directory, contents) = (path.rsplit_once('/').expect("a full path").0, quote(contents));
        self.sh(&format!(
            "mkdir -p {directory}/; printf %s {contents} >/staged; chmod {mode} /staged; mv /staged {path}"
        ));
    }

    /// Replaces the configuration and has the service reload it.
    pub fn configure(&mut self, yaml: &str) {
        self.write("/etc/keylet/config.yaml", "644", yaml);
        self.sh("systemctl reload keylet");
    }

    /// Adds settings to the service and restarts it.
    pub fn drop_in(&mut self, name: &str, contents: &str) {
        self.write(&format!("/etc/systemd/system/keylet.service.d/{name}.conf"), "644", contents);
        self.sh("systemctl daemon-reload; systemctl restart keylet");
    }

    /// A bootstrap kubeconfig with a new token.
    pub fn bootstrap_kubeconfig(&self) -> String {
        self.kubeconfig_with(&self.plane.token())
    }

    pub fn kubeconfig_with(&self, token: &str) -> String {
        self.plane.kubeconfig().server(&format!("https://{SERVER_ADDRESS}")).token(token).to_string()
    }

    /// `keylet join` as root, with a new token.
    #[track_caller]
    pub fn join(&mut self, more: &str) {
        let arguments = crate::join_arguments(self.plane, &format!("{SERVER_ADDRESS}:443"));
        self.sh(&format!("keylet {arguments} {more}"));
    }

    /// A property of keylet.service.
    pub fn service(&mut self, property: &str) -> String {
        self.sh(&format!("systemctl show --value --property={property} keylet"))
    }

    #[track_caller]
    pub fn status(&mut self) -> Value {
        let (_, output) = self.try_sh("keylet status -o json");
        serde_json::from_str(&output).unwrap_or_else(|error| panic!("not JSON ({error}): {output}"))
    }

    #[track_caller]
    pub fn wait_for_status(&mut self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        wait::some(what, || Some(self.status()).filter(&condition))
    }

    /// Waits until the daemon runs with a valid identity and has no problem.
    #[track_caller]
    pub fn wait_for_health(&mut self) -> Value {
        self.wait_for_status("a healthy daemon", |status| {
            status["running"] == true && status["state"] == "valid" && status["problem"].is_null()
        })
    }

    #[track_caller]
    pub fn wait_for_reason(&mut self, reason: &str) {
        self.wait_for_status(reason, |status| {
            status["running"] == true && reported(status, reason).is_some()
        });
    }

    #[track_caller]
    pub fn certificate(&mut self) -> Certificate {
        Certificate::from_pem(self.sh(&format!("cat {CURRENT_PEM}")).as_bytes()).expect("a certificate")
    }

    /// Waits for the daemon to renew by itself.
    #[track_caller]
    pub fn wait_for_renewal(&mut self) {
        let old = self.certificate();
        wait::until("a renewal", || self.try_sh("sleep 1").0 && self.certificate() != old);
    }

    /// Renews by command.
    #[track_caller]
    pub fn rotate(&mut self) {
        let old = self.certificate();
        self.sh("keylet rotate");
        assert_ne!(self.certificate().public_key, old.public_key);
        self.assert_accepted();
    }

    #[track_caller]
    pub fn assert_accepted(&mut self) {
        let pem = self.sh(&format!("cat {CURRENT_PEM}"));
        crate::assert_accepted(self.plane, &pem, &self.name);
    }

    /// How many CSRs this box has made.
    pub fn requests(&self) -> usize {
        self.plane.csrs(&self.name).len()
    }

    pub fn report_memory(&mut self, when: &str) {
        let pid = self.service("MainPID");
        let memory = self.sh(&format!("cat /proc/{pid}/smaps_rollup"));
        let [resident, anonymous] = ["Rss", "Anonymous"].map(|name| crate::field(&memory, name));
        report_figure(&format!("RSS {when}: {resident} KiB, of which {anonymous} KiB anonymous"));
    }
}

impl Drop for Guest<'_> {
    fn drop(&mut self) {
        if let Some(machine) = self.machine.as_mut().filter(|_| std::thread::panicking()) {
            let script = "journalctl --no-pager --lines=40; tail -n 20 /keylet.log; timeout 10 keylet status";
            eprintln!("--- log and status of {}\n{}", self.name, machine.diagnostics(script));
        }
    }
}
