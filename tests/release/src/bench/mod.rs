//! Benchmarks of keylet and comparable programs, against real control planes. They measure and print, and
//! fail only when something does not work at all.

mod enrolment;
mod fleet;
mod grants;
mod idle;
mod inventory;
mod kubelet;
mod link;
mod proxy;
mod reload;
mod table;
mod traffic;
mod volumes;

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use keylet_tests::pki::KeyType;
use keylet_tests::{ControlPlane, Device, Options, Process, Scratch, wait};

use crate::usage;

/// A release binary, and the control plane that it shares with its peers.
pub struct Bench {
    keylet: PathBuf,
    plane: ControlPlane,
    _installed: Scratch,
}

impl Bench {
    pub fn new(keylet: &Path) -> Result<Bench> {
        let directory = Scratch::new("installed");
        Ok(Bench {
            keylet: usage::uncached_copy(keylet, &directory),
            plane: kubeadm_like_plane()?,
            _installed: directory,
        })
    }

    pub fn enrolment(&self, peers: &Peers) {
        enrolment::measure(self, peers);
    }

    pub fn reload(&self) {
        reload::measure(self);
    }

    pub fn proxy(&self) {
        proxy::measure(self);
    }

    /// Measures idle agents, traffic and client-go's reload side by side: they mostly wait, and a busy
    /// CPU does not change their counts.
    pub fn idle(&self, peers: &Peers) -> Result<()> {
        std::thread::scope(|scope| {
            scope.spawn(|| idle::measure(self, peers));
            scope.spawn(|| reload::measure_client_go(self));
            traffic::measure(self)
        })
    }

    pub fn link(&self, peers: &Peers) -> Result<()> {
        link::measure(self, peers)
    }

    pub fn fleet(&self, boxes: usize) -> Result<()> {
        fleet::measure(&self.keylet, boxes)
    }

    pub fn inventory(&self, boxes: usize) -> Result<()> {
        inventory::measure(&self.keylet, boxes)
    }

    pub fn volumes(&self) {
        volumes::measure(self);
    }

    pub fn grants(&self, boxes: usize) -> Result<()> {
        grants::measure(&self.keylet, boxes)
    }

    pub fn recovery(&self, boxes: usize) -> Result<()> {
        inventory::measure_recovery(&self.keylet, boxes)
    }

    /// `keylet ARGUMENTS` on `device`.
    fn start(&self, device: &Device, arguments: &str) -> Process {
        Process::start(&mut crate::keylet(device, &self.keylet, arguments))
    }

    /// Gives `device` a new token.
    fn bootstrapped(&self, device: Device) -> Device {
        device.write_bootstrap(&self.plane.kubeconfig().token(&self.plane.token()));
        device
    }
}

/// The programs that the comparisons need beside Kubernetes' own binaries.
pub struct Peers {
    pub kube_rs_agent: PathBuf,
    pub containerd: PathBuf,
}

impl Peers {
    fn start_kube_rs_agent(&self, device: &Device) -> Process {
        let arguments = [&device.path("bootstrap.kubeconfig"), &device.name, &device.path("")];
        Process::start(device.program(&self.kube_rs_agent).args(arguments))
    }
}

/// A control plane with kubeadm's RSA keys and the controller manager's default rate limit.
fn kubeadm_like_plane() -> Result<ControlPlane> {
    let controller_manager_args = vec!["--kube-api-qps=20".into()];
    ControlPlane::start(Options { key_type: KeyType::Rsa, controller_manager_args, ..Options::default() })
}

/// `keylet ARGUMENTS` as the cluster's administrator.
fn admin_command(keylet: &Path, plane: &ControlPlane, arguments: &str) -> Command {
    let mut command = Command::new(keylet);
    command.env_clear().args(arguments.split(' ')).arg("--kubeconfig").arg(plane.admin_kubeconfig());
    command
}

/// As [`wait::until`], but it looks often enough to time what takes milliseconds.
#[track_caller]
fn time_until(what: &str, mut condition: impl FnMut() -> bool) -> Duration {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < wait::TIMEOUT, "waited in vain for {what}");
        std::thread::sleep(Duration::from_micros(200));
    }
    start.elapsed()
}

fn percentile(values: impl IntoIterator<Item = f64>, percent: usize) -> f64 {
    let mut sorted = Vec::from_iter(values);
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) * percent / 100]
}

fn median(values: impl IntoIterator<Item = f64>) -> f64 {
    percentile(values, 50)
}

fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}
