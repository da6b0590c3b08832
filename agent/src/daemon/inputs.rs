//! Everything that the agent reads from files, with the last good of each, and the orders that follow.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use keylet_core::lifecycle::{Policy, Proof};
use keylet_kube::credential::Credential;
use keylet_kube::identity::{Identity, IntendedIdentity, NodeName};
use keylet_kube::kubeconfig::{AuthInfo, ClientConfig, KubeconfigError, KubeconfigSource};
use keylet_kube::labels::{Label, Taint};
use keylet_kube::pki::CertificateSpec;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Endpoint, Trust};
use keylet_platform::disk::{self, RealDisk};
use keylet_platform::machine::{self, Serial};

use super::{endpoints, hardware};
use crate::renewal::{CurrentIdentity, Fallback, ManagerConfig};
use crate::settings::{DEFAULT_CONFIG, NameTemplate, OnHardwareChange, Settings};
use crate::store::{self, Recovery, Store, StoredState};

/// What the command line says. A flag beats the file.
#[derive(Clone, Debug)]
pub struct Options {
    pub config: Option<PathBuf>,
    pub node_name: Option<NameTemplate>,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// Where systemd has put the service's credentials.
    pub credentials: Option<PathBuf>,
    pub node: NodeFlags,
    pub retry_max: Duration,
}

#[derive(Clone, Debug, Default)]
pub struct NodeFlags {
    pub register: Option<bool>,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
}

#[derive(Clone)]
pub struct Inputs {
    options: Options,
    pub settings: Settings,
    bootstraps: Vec<(PathBuf, ClientConfig)>,
    /// An error until the store has been read once.
    pub snapshot: Result<StoredState, Problem>,
    serials: Vec<Serial>,
    name: Option<Result<NodeName, Problem>>,
    /// What the last reading had to pass over.
    pub warnings: Vec<Problem>,
    /// Every path that it looked at.
    pub touched: Vec<PathBuf>,
}

/// What the inputs come to for the box's identity.
pub struct Assignment {
    pub orders: ManagerConfig,
    pub held: CurrentIdentity,
    /// Why nothing can be asked for, where that is not simply the lack of a token.
    pub obstacle: Option<Problem>,
    pub warnings: Vec<Problem>,
}

impl Inputs {
    pub fn new(options: Options, mut settings: Settings) -> Self {
        options.node.apply(&mut settings);
        let snapshot =
            Err(Problem::new(Reason::StateUnreadable, "the state has not been read yet", "try again"));
        let (bootstraps, serials, warnings, touched) = Default::default();
        Self { options, settings, bootstraps, snapshot, serials, name: None, warnings, touched }
    }

    /// Reads everything again. This blocks.
    ///
    /// A configuration that is empty or gone may be on its way back, so it counts only when `insisted` on.
    pub fn read(&mut self, store: &Store, insisted: bool) {
        let (layout, config) = (store.layout(), self.options.config.clone());
        let file = config.clone().unwrap_or_else(|| DEFAULT_CONFIG.into());
        self.warnings.clear();
        if insisted
            || !file
                .metadata()
                .map_or_else(|error| error.kind() == ErrorKind::NotFound, |found| found.len() == 0)
        {
            match Settings::load(config.as_deref()) {
                Ok(settings) => self.settings = settings,
                Err(problem) => self.warnings.push(problem),
            }
        }
        self.options.node.apply(&mut self.settings);
        self.warnings.extend(self.settings.unknown_keys.iter().cloned());
        self.touched = vec![
            file,
            layout.current(),
            layout.ca(),
            layout.kubeconfig.clone(),
            layout.record(),
            layout.recovery(),
        ];

        match (store.load(), &self.snapshot) {
            (Err(error), Ok(_)) => self.warnings.push(error.into()),
            (loaded, _) => self.snapshot = loaded.map_err(Problem::from),
        }
        self.touched.extend(self.snapshot.iter().flat_map(|snapshot| snapshot.named_files.iter().cloned()));
        self.read_bootstraps(store);
        self.serials = machine::serials();
        let template = self.options.node_name.as_ref().unwrap_or(&self.settings.node_name);
        // A token that is for one name would be refused any other.
        let fixed = self.intended().name.filter(|_| self.options.node_name.is_none());
        self.name = Some(fixed.map_or_else(|| template.resolve().map_err(Problem::from), Ok));
        self.warnings.extend(disk_warnings(&layout.cert_dir));
    }

    fn read_bootstraps(&mut self, store: &Store) {
        let configured =
            self.options.bootstrap_kubeconfig.as_ref().unwrap_or(&self.settings.bootstrap_kubeconfig).clone();
        let from_systemd = self.options.credentials.as_ref().map(|dir| dir.join("bootstrap.kubeconfig"));
        let has_copy = from_systemd.as_ref().is_some_and(|copy| copy.exists());
        // kubeadm gives a first kubelet its certificate inside the kubeconfig that it is to replace.
        let is_unenrolled = self.snapshot.as_ref().is_ok_and(|snapshot| snapshot.current.is_none());
        let own = Some(&store.layout().kubeconfig).filter(|_| is_unenrolled);
        let before = std::mem::take(&mut self.bootstraps);
        for file in [configured]
            .into_iter()
            .chain(from_systemd)
            .chain([store.layout().kept_token()])
            .chain(own.cloned())
        {
            let problem = match KubeconfigSource::file(&file).load(&RealDisk, &mut self.touched) {
                Ok(access) if access.endpoint.trust == Trust::SkipVerify => unfit(
                    &file,
                    "has insecure-skip-tls-verify, and keylet never enrols with a server that it cannot verify",
                    "give it the cluster's CA as certificate-authority-data",
                ),
                Ok(access) if access.login.is_anonymous() => unfit(
                    &file,
                    "holds no credential for its current context",
                    "give its user a bootstrap token",
                ),
                Ok(access) => {
                    self.bootstraps.push((file, access));
                    continue;
                }
                Err(KubeconfigError::Missing(_)) => continue,
                // The file is root's alone, and systemd has handed a copy over.
                Err(KubeconfigError::Unreadable { cause, .. })
                    if has_copy && cause.kind() == ErrorKind::PermissionDenied =>
                {
                    continue;
                }
                Err(error) => error.into(),
            };
            if Some(&file) != own {
                self.bootstraps.extend(before.iter().find(|(path, _)| *path == file).cloned());
                self.warnings.push(problem);
            }
        }
    }

    pub fn assignment(&self) -> Assignment {
        let StoredState {
            mut current,
            pending,
            active_endpoint,
            offered,
            identity,
            name_was_given,
            retired_cas,
            replaced_cas,
            ..
        } = self.snapshot.clone().unwrap_or_default();
        let (mut kind, mut node_name) = identity.map(|identity| (identity.kind, identity.name)).unzip();
        let (settings, mut warnings) = (&self.settings, Vec::new());
        let mut obstacle = self.snapshot.clone().err();
        let mut may_ask = obstacle.is_none();

        let change = current
            .as_ref()
            .and_then(|current| hardware::change(current, &self.serials, settings.on_hardware_change));
        if change.is_some() && settings.on_hardware_change != OnHardwareChange::Warn {
            may_ask = settings.on_hardware_change == OnHardwareChange::Enroll;
            (current, node_name, obstacle) = (None, None, change);
        } else {
            warnings.extend(change);
        }

        if node_name.is_none() {
            kind = self.intended().kind.or(kind);
        }
        let name = match (node_name, self.name.clone()) {
            (Some(enrolled), Some(Ok(given)))
                if given != enrolled && (!name_was_given || self.options.node_name.is_some()) =>
            {
                warnings.push(name_changed(&enrolled, &given));
                Some(enrolled)
            }
            (Some(name), _) | (None, Some(Ok(name))) => Some(name),
            (None, failed) => {
                // Without a token the name does not matter yet, and `join` may bring its own.
                let problem = failed.and_then(Result::err).filter(|_| may_ask && !self.bootstraps.is_empty());
                (obstacle, may_ask) = (problem.or(obstacle), false);
                None
            }
        };
        let identity =
            Identity { kind: kind.unwrap_or_default(), name: name.unwrap_or_else(NodeName::placeholder) };
        let spec = CertificateSpec::of(&identity, settings.expiration_seconds);

        let bootstraps = if may_ask { &self.bootstraps[..] } else { &[] };
        let spare: Vec<_> = bootstraps.iter().map(|(_, access)| access.endpoint.clone()).collect();
        let (endpoints, wanted) =
            endpoints::rank(active_endpoint.as_ref(), &offered, &settings.servers, &spare, &retired_cas);
        let fallback = |(file, access): &(PathBuf, ClientConfig)| Fallback {
            label: format!("the credential in {}", file.display()),
            login: access.login.clone(),
            endpoints: endpoints
                .iter()
                .filter(|to| access.endpoint.compare_cluster(to, &replaced_cas) != ClusterMatch::Different)
                .cloned()
                .collect(),
            recovery_key: None,
        };
        let mut orders = ManagerConfig {
            policy: self.policy(),
            fallbacks: bootstraps.iter().map(fallback).collect(),
            // The tie to other hardware stays until it is adopted; one that cannot be checked stays too.
            hardware: current
                .as_ref()
                .and_then(|current| current.hardware.clone())
                .or(self.serials.first().cloned()),
            spec,
            endpoints,
            wanted,
        };
        if let (Some(recovery), Some(active_endpoint), true) =
            (self.own_recovery(&orders), &active_endpoint, may_ask)
        {
            let mut ways = orders.endpoints.clone();
            ways.retain(|to| active_endpoint.compare_cluster(to, &replaced_cas) != ClusterMatch::Different);
            // Last, since a token that works needs no controller.
            orders.fallbacks.extend(recovery_fallbacks(recovery, &identity, &ways));
        }
        let pending = pending.filter(|pending| may_ask && self.is_own(pending, &orders));
        Assignment { orders, held: CurrentIdentity { current, pending, active_endpoint }, obstacle, warnings }
    }

    /// Whether a pending key was made here, and for what is asked for now.
    pub fn is_own(&self, pending: &store::PendingKey, orders: &ManagerConfig) -> bool {
        let is_moved = hardware::other(pending.hardware.as_ref(), &self.serials).is_some();
        (!is_moved || pending.hardware == orders.hardware)
            && pending.candidate.as_ref().is_none_or(|(pair, _)| pair.leaf().subject == orders.spec.subject)
    }

    /// The recovery key, unless it was made on other hardware than the identity is tied to.
    pub fn own_recovery(&self, orders: &ManagerConfig) -> Option<Recovery> {
        let recovery = self.snapshot.as_ref().ok()?.recovery.as_ref()?;
        let is_moved = hardware::other(recovery.hardware.as_ref(), &self.serials).is_some();
        (!is_moved || recovery.hardware == orders.hardware).then(|| recovery.clone())
    }

    fn intended(&self) -> IntendedIdentity {
        self.bootstraps.first().map(|(_, access)| access.login.intended.clone()).unwrap_or_default()
    }

    pub fn serials(&self) -> &[Serial] {
        &self.serials
    }

    pub fn policy(&self) -> Policy {
        Policy {
            renew_after: self.settings.renew_after,
            proof: Proof::Server,
            renews_itself: true,
            retry_max: self.options.retry_max,
        }
    }
}

impl NodeFlags {
    fn apply(&self, settings: &mut Settings) {
        fn replace<T: Clone>(setting: &mut Vec<T>, flag: &[T]) {
            if !flag.is_empty() {
                *setting = flag.to_vec();
            }
        }
        let node = &mut settings.node;
        node.register = self.register.unwrap_or(node.register);
        replace(&mut node.labels, &self.labels);
        replace(&mut node.taints, &self.taints);
        replace(&mut node.addresses, &self.addresses);
    }
}

fn recovery_fallbacks(recovery: Recovery, identity: &Identity, endpoints: &[Endpoint]) -> Vec<Fallback> {
    let Some(held) = recovery.registration.filter(|held| held.identity == *identity) else {
        return Vec::new();
    };
    let fallback = |key| Fallback {
        label: format!("the fleet's recovery token {}", held.token.id()),
        login: AuthInfo { credential: Credential::from(&held.token), ..AuthInfo::default() },
        endpoints: endpoints.to_vec(),
        recovery_key: Some(key),
    };
    [recovery.key].into_iter().chain(recovery.next_key).map(fallback).collect()
}

/// What is wrong with the disk under `dir`, found without writing to it.
pub fn disk_warnings(dir: &Path) -> Vec<Problem> {
    let volatile = disk::is_volatile(dir).then(|| {
        let cause = format_args!("{} is in memory, so the identity is lost at every boot", dir.display());
        Problem::new(
            Reason::VolatileState,
            cause,
            "put --state-dir on a lasting disk, or keep a token that does not expire",
        )
    });
    let unwritable = disk::check_writable(dir).err().filter(|error| error.kind() != ErrorKind::NotFound);
    volatile.into_iter().chain(unwritable.map(|error| store::cannot_write(dir)(error).into())).collect()
}

fn unfit(file: &Path, cause: &str, remedy: &str) -> Problem {
    Problem::new(Reason::BadCredentialFile, format_args!("{} {cause}", file.display()), remedy)
}

fn name_changed(enrolled: &NodeName, given: &NodeName) -> Problem {
    Problem::new(
        Reason::NameChanged,
        format_args!(
            "this box keeps its enrolled name {enrolled}, though its host name or settings now give {given}"
        ),
        format_args!("set `nodeName: {enrolled}`, or join again with --node-name {given} to change the name"),
    )
}
