//! The command lines of etcd, the API server and the controller manager.

use std::process::Command;

use super::{Component, ControlPlane};
use crate::Version;

impl ControlPlane {
    pub(super) fn command(&self, component: Component) -> Command {
        let mut command = match component {
            Component::Etcd => self.etcd(),
            Component::ApiServer => self.api_server(),
            Component::ControllerManager => self.controller_manager(),
        };
        // Start-up is mostly garbage collection, and memory is less scarce than CPU.
        command.current_dir(self.directory.path()).env("GOGC", "200");
        command
    }

    fn etcd(&self) -> Command {
        let [clients, peers] = self.etcd_ports.each_ref().map(|port| format!("http://{}", port.address()));
        let mut etcd = self.tool("etcd");
        etcd.args(["--data-dir", "etcd", "--initial-cluster", &format!("default={peers}")])
            .args(["--listen-client-urls", &clients, "--advertise-client-urls", &clients])
            .args(["--listen-peer-urls", &peers, "--initial-advertise-peer-urls", &peers])
            // As variables, because an etcd that does not know a flag refuses to start.
            .env("ETCD_UNSAFE_NO_FSYNC", "true")
            // An old etcd reports progress only on a timer, and new API servers time watches out without.
            .env("ETCD_EXPERIMENTAL_WATCH_PROGRESS_NOTIFY_INTERVAL", "1s");
        etcd
    }

    fn api_server(&self) -> Command {
        let mut server = self.tool("kube-apiserver");
        server
            .arg(format!("--etcd-servers=http://{}", self.etcd_ports[0].address()))
            .arg(format!("--secure-port={}", self.api_port.number))
            .arg(format!("--anonymous-auth={}", self.options.anonymous_auth))
            .args([
                "--bind-address=127.0.0.1",
                "--advertise-address=127.0.0.1",
                "--endpoint-reconciler-type=none",
                "--service-cluster-ip-range=10.96.0.0/24",
                "--cert-dir=.",
                "--tls-cert-file=serving.crt",
                "--tls-private-key-file=serving.key",
                "--client-ca-file=client-ca.crt",
                "--token-auth-file=tokens.csv",
                "--enable-bootstrap-token-auth",
                "--authorization-mode=Node,RBAC",
                "--service-account-issuer=https://kubernetes.default.svc",
                "--service-account-key-file=service-account.pub",
                "--service-account-signing-key-file=service-account.key",
            ])
            .args(self.options.node_restriction.then_some("--enable-admission-plugins=NodeRestriction"))
            .args(&self.options.api_server_args);
        server
    }

    fn controller_manager(&self) -> Command {
        let mut controllers = vec!["csrapproving", "csrcleaner"];
        if self.options.csr_signer {
            controllers.push("csrsigning");
        }
        if self.options.bootstrap_signer {
            controllers.extend(["bootstrapsigner", "tokencleaner"]);
        }
        controllers.extend(self.options.extra_controllers.iter().map(String::as_str));
        let mut manager = self.tool("kube-controller-manager");
        manager
            .arg(format!("--controllers={}", controllers.join(",")))
            .arg(format!("--cluster-signing-duration={}", self.options.signing_duration))
            .args([
                "--kubeconfig=controllers.kubeconfig",
                "--bind-address=127.0.0.1",
                "--secure-port=0",
                "--leader-elect=false",
                "--kube-api-qps=200",
                "--flex-volume-plugin-dir=flex",
                "--cluster-signing-cert-file=signer.crt",
                "--cluster-signing-key-file=signer.key",
            ])
            // That release would otherwise serve plain HTTP on every interface.
            .args((self.options.version == Version::OLDEST).then_some("--port=0"))
            .args(&self.options.controller_manager_args);
        manager
    }
}
