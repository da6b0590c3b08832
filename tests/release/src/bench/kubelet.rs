//! Runs the real kubelet with a real containerd and no pods, for comparison. Both are kept off the host:
//! they have namespaces of every kind, cannot write `/sys` or `/proc/sys`, and can reach only the API
//! server.

use std::fs;
use std::time::{Duration, SystemTime};

use keylet_tests::{Device, Process};

use super::{Bench, Peers};
use crate::network::MeteredNetwork;

/// The kubelet refuses a loopback address. This one exists in its own namespace alone.
const ADDRESS: &str = "192.0.2.10";

/// Its arguments are the address, containerd, and the kubelet's command line.
const LAUNCH: &str = r#"
    PATH=$PATH:/usr/sbin:/sbin
    cd "$HOME"
    ip link set lo up
    ip address add "$1/32" dev lo
    mount --bind /proc/sys /proc/sys
    for point in /proc/sys $(findmnt --submounts --list --noheadings --output TARGET /sys); do
        kept=$(findmnt --noheadings --output VFS-OPTIONS "$point" | tail -n 1)
        mount -o "remount,bind,ro${kept#r?}" "$point"
    done
    # Either program may lie below a directory that is about to be covered.
    cp "$2" containerd; exec 3<"$3"; shift 3
    for directory in /opt /run /var/lib /var/log; do mount -t tmpfs empty "$directory"; done
    mkdir /run/cni; cp loopback.conflist /run/cni

    ./containerd --config containerd.toml >containerd.log 2>&1 &
    until grep -q 'successfully booted' containerd.log; do kill -0 $!; sleep 0.1; done
    date +%s%N >started
    exec /proc/self/fd/3 "$@"
"#;

const CONTAINERD: &str = r#"version = 2
[plugins."io.containerd.grpc.v1.cri"]
disable_apparmor = true
disable_cgroup = true
restrict_oom_score_adj = true
containerd.snapshotter = "native"
cni.conf_dir = "/run/cni"
"#;

/// Without a network plugin the Node would never be Ready.
const NETWORK: &str = r#"{"name": "loopback", "cniVersion": "0.4.0", "plugins": [{"type": "loopback"}]}"#;

const CONFIGURATION: &str = "apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
rotateCertificates: true
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
volumePluginDir: /var/lib/volume-plugins
featureGates: {KubeletInUserNamespace: true}
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
";

/// A running kubelet that has enrolled.
pub struct Kubelet {
    launcher: Process,
    pub device: Device,
    pub network: MeteredNetwork,
    /// From its exec until its certificate was in place.
    pub enrolment: Duration,
}

impl Kubelet {
    pub fn enrol(bench: &Bench, peers: &Peers) -> Kubelet {
        let network = MeteredNetwork::to(&bench.plane);
        let device = bench.bootstrapped(network.sandbox.device());
        let launcher = start_and_enrol(bench, peers, &device);
        let started =
            Duration::from_nanos(crate::read(device.path("started")).trim().parse().expect("a time"));
        let enrolment = (SystemTime::UNIX_EPOCH + started).elapsed().expect("a steady clock");
        Kubelet { launcher, device, network, enrolment }
    }

    /// As seen from outside its namespace.
    pub fn pid(&self) -> u32 {
        let launcher = self.launcher.id();
        let child = |entry: fs::DirEntry| {
            let status = fs::read_to_string(entry.path().join("status")).ok()?;
            let pid = entry.file_name().to_str()?.parse().ok()?;
            (crate::field(&status, "PPid") == u64::from(launcher)).then_some(pid)
        };
        fs::read_dir("/proc").expect("list /proc").flatten().find_map(child).expect("a live kubelet")
    }
}

/// Starts a kubelet on `device`, which has a bootstrap kubeconfig, and returns when its certificate is in place.
pub fn start_and_enrol(bench: &Bench, peers: &Peers, device: &Device) -> Process {
    device.write("containerd.toml", CONTAINERD);
    device.write("loopback.conflist", NETWORK);

    let mut command = device.program("unshare");
    command.args(["--mount", "--ipc", "--pid", "--mount-proc", "--kill-child"]);
    command.args(["sh", "-euc", LAUNCH, "sh", ADDRESS]);
    command.arg(&peers.containerd).arg(bench.plane.binaries.path("kubelet"));
    command.args(["--config", &device.write("kubelet.yaml", CONFIGURATION)]);
    command.args(["--bootstrap-kubeconfig", &device.path("bootstrap.kubeconfig")]);
    command.args(["--kubeconfig", &device.path("state/kubeconfig"), "--cert-dir", &device.path("state/pki")]);
    command.args(["--hostname-override", &device.name, "--node-ip", ADDRESS]);
    let mut launcher = Process::start(&mut command);

    super::time_until("the kubelet's certificate", || {
        assert!(launcher.is_running(), "the kubelet has exited");
        device.current_pem().exists()
    });
    launcher
}
