//! The store is interchangeable with the real kubelet's.

use std::os::unix::net::UnixListener;
use std::process::Command;

use keylet_tests::clock::{self, DAY};
use keylet_tests::{ControlPlane, Device, Process};

use crate::control_planes;
use crate::support::*;

/// Keeps the kubelet off the host: it gets namespaces of its own, sees none of `/sys`, cannot write
/// `/proc/sys`, and finds the directories that it likes to fill empty.
const CONFINE: &str = r#"
    mount --bind /proc/sys /proc/sys
    mount -o remount,bind,ro /proc/sys
    mount -t tmpfs -o ro hidden /sys
    for directory in /var/lib /var/log /run; do mount -t tmpfs empty "$directory"; done
    exec "$@"
"#;

/// The real kubelet on a box's files. It looks after its certificate before it turns to its container
/// runtime, which never answers, so it gets no further than that.
struct Kubelet {
    _process: Process,
    _runtime: UnixListener,
}

impl Kubelet {
    fn start(plane: &ControlPlane, device: &Device) -> Kubelet {
        let socket = device.path("runtime.sock");
        let runtime = UnixListener::bind(&socket).unwrap();
        let configuration = format!(
            "apiVersion: kubelet.config.k8s.io/v1beta1\nkind: KubeletConfiguration\nrotateCertificates: true\n\
             enableServer: false\nhealthzPort: 0\nreadOnlyPort: 0\noomScoreAdj: 0\ncgroupsPerQOS: false\n\
             enforceNodeAllocatable: []\nmakeIPTablesUtilChains: false\nfailSwapOn: false\n\
             runtimeRequestTimeout: 10m\ncontainerRuntimeEndpoint: unix://{socket}\n"
        );
        let mut kubelet = Command::new("unshare");
        kubelet
            .args([
                "--map-root-user",
                "--mount",
                "--pid",
                "--fork",
                "--kill-child",
                "--mount-proc",
                "--uts",
                "--ipc",
            ])
            .args(["sh", "-euc", CONFINE, "sh"])
            .arg(plane.binaries.path("kubelet"))
            .args(["--config", &device.write("kubelet.yaml", configuration)])
            .args(["--bootstrap-kubeconfig", &device.path("bootstrap.kubeconfig")])
            .args(["--kubeconfig", &device.path("state/kubeconfig"), "--cert-dir", &device.path("state/pki")])
            .args(["--root-dir", &device.path("kubelet"), "--hostname-override", &device.name]);
        Kubelet { _process: Process::start(&mut kubelet), _runtime: runtime }
    }
}

#[test]
fn a_store_that_the_kubelet_wrote_is_adopted() {
    let plane = control_planes::kubeadm();
    let device = bootstrapped(plane, &plane.url());
    let kubelet = Kubelet::start(plane, &device);
    let kubelets = device.wait_for_certificate();
    drop(kubelet);
    std::fs::remove_file(device.path("bootstrap.kubeconfig")).unwrap();

    let _daemon = device.daemon();

    assert_eq!(serial(&device.wait_for_state("valid")), kubelets.serial);
    assert_eq!(plane.csrs(&device.name).len(), 1);
    device.run(&["rotate"]).success();
    assert_ne!(device.certificate(), Some(kubelets));
    assert_kubectl_works(plane, &device);
}

#[test]
fn the_kubelet_goes_on_from_a_store_that_keylet_wrote() {
    let (plane, device) = (control_planes::manual_signing(), Device::default());
    let join = device.start_join(plane, &plane.endpoint(), &plane.token(), &[]);
    // So far into its life that the kubelet renews at once.
    let keylets = sign_next(plane, &device, || clock::now() - 100 * DAY..clock::now() + DAY);
    join.finish().success();

    let kubelet = Kubelet::start(plane, &device);

    assert_eq!(plane.pending_csr(&device.name).username(), node_user(&device));
    let kubelets = sign_next(plane, &device, || lasting(30 * DAY));
    assert_eq!(device.wait_for_certificate_after(&keylets), kubelets);
    drop(kubelet);
    let _daemon = device.daemon();
    assert_eq!(serial(&device.wait_for_state("valid")), kubelets.serial);
}
