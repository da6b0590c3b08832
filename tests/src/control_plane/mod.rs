//! A real etcd, kube-apiserver and kube-controller-manager on 127.0.0.1, set up as kubeadm would.

mod admin;
mod authorities;
mod backup;
mod commands;
mod objects;
mod replica;

use std::net::SocketAddr;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Arc, Mutex};

pub use admin::{CLUSTER_INFO, CSRS, Csr};
use anyhow::{Result, bail};
pub use objects::{MANUAL_GROUP, TOKEN_GROUP};
pub use replica::Replica;

use crate::clock::{self, YEAR};
use crate::http::Message;
use crate::kubeconfig::Kubeconfig;
use crate::listener::Port;
use crate::pki::{self, Authority, CertifiedKey, Key, KeyType};
use crate::{Kubernetes, Process, Scratch, Version, scratch, wait};

/// How a [`ControlPlane`] is set up.
#[derive(Clone)]
pub struct Options {
    pub version: Version,
    /// The lifetime of issued certificates, as Go writes it. `20s` works.
    pub signing_duration: String,
    /// Of the CAs, the serving certificate and the service accounts' key.
    pub key_type: KeyType,
    /// kubeadm's bindings that let a token make requests and anyone read `cluster-info`.
    pub rbac: bool,
    /// kubeadm's bindings that have first requests and renewals approved.
    pub auto_approve: bool,
    /// Without it, approved requests wait for [`ControlPlane::issue`].
    pub csr_signer: bool,
    /// Whether `cluster-info` gets signatures.
    pub bootstrap_signer: bool,
    /// Client certificates come from a CA of their own, as in k3s.
    pub separate_client_ca: bool,
    pub anonymous_auth: bool,
    /// Whether the NodeRestriction admission plugin is on.
    pub node_restriction: bool,
    /// DNS names and addresses to serve beside `localhost`, `127.0.0.1` and `::1`.
    pub serving_names: Vec<String>,
    /// Seconds since 1970.
    pub serving_validity: Range<i64>,
    pub ca_validity: Range<i64>,
    pub extra_controllers: Vec<String>,
    pub api_server_args: Vec<String>,
    pub controller_manager_args: Vec<String>,
}

impl Default for Options {
    fn default() -> Options {
        let now = clock::now();
        Options {
            version: Version::NEWEST,
            signing_duration: "8760h".into(),
            key_type: KeyType::Ec,
            rbac: true,
            auto_approve: true,
            csr_signer: true,
            bootstrap_signer: true,
            separate_client_ca: false,
            anonymous_auth: true,
            node_restriction: true,
            serving_names: Vec::new(),
            serving_validity: now - 300..now + YEAR,
            ca_validity: now - YEAR..now + 10 * YEAR,
            extra_controllers: Vec::new(),
            api_server_args: Vec::new(),
            controller_manager_args: Vec::new(),
        }
    }
}

/// One process of a [`ControlPlane`], which a test can stop and start.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Component {
    Etcd,
    ApiServer,
    ControllerManager,
}

/// A running etcd, kube-apiserver and kube-controller-manager. On drop they stop and their files are removed.
pub struct ControlPlane {
    pub options: Options,
    pub binaries: Kubernetes,
    /// Signs the serving certificate.
    pub ca: Arc<Authority>,
    pub serving: CertifiedKey,
    separate_client_ca: Option<Arc<Authority>>,
    admin_token: String,
    running: Mutex<Vec<(Component, Process)>>,
    api_port: Port,
    etcd_ports: [Port; 2],
    /// Holds `ca.crt`, `client-ca.crt`, `signer.{crt,key}` and `serving.{crt,key}`. The servers
    /// follow changes to the last three.
    pub directory: Scratch,
}

impl ControlPlane {
    /// Returns once a box can join.
    pub fn start(options: Options) -> Result<ControlPlane> {
        let binaries = Kubernetes::get(options.version)?;
        let authority = |name| Arc::new(Authority::with(name, options.key_type, options.ca_validity.clone()));
        let ca = authority("kubernetes");
        let plane = ControlPlane {
            binaries,
            serving: authorities::serving_pair(&ca, &options),
            ca,
            separate_client_ca: options.separate_client_ca.then(|| authority("kubernetes-clients")),
            admin_token: pki::random_hex(32),
            running: Mutex::default(),
            api_port: Port::reserve(),
            etcd_ports: [Port::reserve(), Port::reserve()],
            directory: Scratch::new("cluster"),
            options,
        };
        scratch::set_mode(plane.directory.path(), 0o700);
        plane.write_files();
        plane.start_component(Component::Etcd)?;
        plane.start_component(Component::ApiServer)?;
        plane.create_kubeadm_objects();
        plane.start_component(Component::ControllerManager)?;
        Ok(plane)
    }

    /// Starts a stopped component on its old port and data, and waits until it works.
    pub fn start_component(&self, component: Component) -> Result<()> {
        let mut process = Process::spawn(&mut self.command(component))?;
        // Several control planes may be starting at once on two cores.
        let outcome = wait::poll(3 * wait::TIMEOUT, || {
            if process.is_running() {
                self.is_ready(component, &process).then_some(true)
            } else {
                Some(false)
            }
        });
        if outcome != Some(true) {
            bail!("{component:?} did not come up. Its log ends:\n{}", process.log_tail());
        }
        self.running.lock().unwrap().push((component, process));
        Ok(())
    }

    /// Kills a component, as a crash would.
    pub fn stop_component(&self, component: Component) {
        self.running.lock().unwrap().retain(|(running, _)| *running != component);
    }

    pub fn address(&self) -> SocketAddr {
        self.api_port.address()
    }

    /// `127.0.0.1:PORT`, as `join` takes it.
    pub fn endpoint(&self) -> String {
        self.address().to_string()
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.address())
    }

    /// The value for `--discovery-token-ca-cert-hash`.
    pub fn pin(&self) -> String {
        self.ca.certificate.pin()
    }

    pub fn ca_file(&self) -> PathBuf {
        self.directory.join("ca.crt")
    }

    /// Signs client certificates.
    pub fn client_ca(&self) -> &Arc<Authority> {
        self.separate_client_ca.as_ref().unwrap_or(&self.ca)
    }

    /// Server and CA, with no credential yet.
    pub fn kubeconfig(&self) -> Kubeconfig {
        Kubeconfig::new(&self.url(), &self.ca.pem())
    }

    pub fn admin_token(&self) -> &str {
        &self.admin_token
    }

    pub fn admin_kubeconfig(&self) -> PathBuf {
        self.directory.join("admin.kubeconfig")
    }

    /// A program of this release, cut off from the user's own kubeconfig, caches and proxies.
    pub fn tool(&self, program: &str) -> Command {
        let mut command = Command::new(self.binaries.path(program));
        command.env_clear().env("HOME", self.directory.path()).env("PATH", "/usr/bin:/bin");
        command
    }

    pub fn kubectl(&self, kubeconfig: impl Into<PathBuf>) -> Command {
        let mut kubectl = self.tool("kubectl");
        kubectl.arg("--kubeconfig").arg(kubeconfig.into());
        kubectl
    }

    fn write_files(&self) {
        let write = |name: &str, contents: String| drop(self.directory.write(name, contents));
        let service_account_key = Key::generate(self.options.key_type);
        let manager_token = pki::random_hex(32);
        write("ca.crt", self.ca.pem());
        write("client-ca.crt", self.client_ca().pem());
        write("signer.crt", self.client_ca().pem());
        write("signer.key", self.client_ca().key_pem());
        write("serving.crt", self.serving.certificate.pem());
        write("serving.key", self.serving.key.pem());
        write("service-account.key", service_account_key.pem());
        write("service-account.pub", service_account_key.public_pem());
        // Static tokens keep the administrator and the controllers working while a test swaps CAs.
        let admin = format!("{},admin,admin,system:masters", self.admin_token);
        write("tokens.csv", format!("{admin}\n{manager_token},controllers,controllers,system:masters\n"));
        write("admin.kubeconfig", self.kubeconfig().token(&self.admin_token).to_string());
        // The serving certificate's dates may be wrong on purpose.
        let manager = Kubeconfig::new(&self.url(), "").cluster("insecure-skip-tls-verify", true);
        write("controllers.kubeconfig", manager.token(&manager_token).to_string());
    }

    fn is_ready(&self, component: Component, process: &Process) -> bool {
        let answers = |path| self.try_admin(Message::get(path)).is_ok_and(|reply| reply.status == 200);
        match component {
            Component::Etcd => std::net::TcpStream::connect(self.etcd_ports[0].address()).is_ok(),
            Component::ApiServer => ["/readyz", "/api/v1/namespaces/kube-public"].into_iter().all(answers),
            // It has no port here on which to ask.
            Component::ControllerManager => {
                let synced = |line: &str| line.contains("Caches are synced") && line.contains("csrapproving");
                process.log().lines().any(synced)
            }
        }
    }
}
