//! Everything that the identity manager reads from files and flags, with the last good value of each.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use keylet_core::lifecycle::{Policy, Proof};
use keylet_kube::identity::{IntendedIdentity, NodeName};
use keylet_kube::kubeconfig::{ClientConfig, KubeconfigError, KubeconfigSource};
use keylet_kube::labels::{Label, Taint};
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Trust;
use keylet_platform::disk::Disk;
use keylet_platform::machine::Serial;

use super::hardware;
use crate::renewal::{AsyncStore, ManagerConfig};
use crate::settings::{DEFAULT_CONFIG, NameTemplate, Settings};
use crate::status::disk_warnings;
use crate::store::{Layout, PendingKey, RecoveryCredentials, Store, StoredState};
use crate::system::{Machine, System};

/// The command line's flags, as far as the identity manager needs them. A flag overrides the configuration file.
#[derive(Clone, Debug)]
pub struct Options {
    /// The configuration file, if it is not the default one.
    pub config: Option<PathBuf>,
    pub node_name: Option<NameTemplate>,
    pub bootstrap_kubeconfig: Option<PathBuf>,
    /// Where systemd has put the service's credentials.
    pub credentials: Option<PathBuf>,
    pub node: NodeFlags,
    /// The longest wait between two attempts at a request.
    pub retry_max: Duration,
}

/// The flags of `keylet run` that override the `node` settings. An empty list overrides nothing.
#[derive(Clone, Debug, Default)]
pub struct NodeFlags {
    pub register: Option<bool>,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
}

/// The flags, settings, stored state and bootstrap kubeconfigs of the box's identity, as last read.
#[derive(Clone)]
pub struct Inputs {
    pub(super) options: Options,
    pub settings: Arc<Settings>,
    /// The bootstrap kubeconfigs, each with its path, in the order to try them.
    pub(super) bootstraps: Vec<(PathBuf, ClientConfig)>,
    /// An error until the store has been read once.
    pub stored: Result<StoredState, Problem>,
    /// The serial numbers of this hardware.
    pub(super) serials: Vec<Serial>,
    /// The name that the box would enrol under now. `None` until the first reading.
    pub(super) configured_name: Option<Result<NodeName, Problem>>,
    /// What was wrong with the files at the last reading.
    pub warnings: Vec<Problem>,
    /// Every path that the last reading looked at, once. A change to this list costs another reading.
    pub(super) paths: Vec<PathBuf>,
}

impl Inputs {
    /// The inputs before any file but the configuration has been read.
    pub fn new(options: Options, settings: Settings) -> Self {
        Self {
            settings: Arc::new(options.node.apply(settings)),
            options,
            bootstraps: Vec::new(),
            stored: Err(Problem::new(
                Reason::StateUnreadable,
                "the state has not been read yet",
                "try again",
            )),
            serials: Vec::new(),
            configured_name: None,
            warnings: Vec::new(),
            paths: Vec::new(),
        }
    }

    /// Reads every file again, off the event loop. A file that cannot be used keeps its last good value.
    ///
    /// A configuration file that is empty or gone may be on its way back, so that counts only if `is_forced`.
    pub async fn reread(&self, store: &AsyncStore, system: &System, is_forced: bool) -> Self {
        let (mut inputs, disk, machine) = (self.clone(), system.disk.clone(), system.machine.clone());
        store
            .read(move |store| {
                inputs.read(store, &*disk, &*machine, is_forced);
                inputs
            })
            .await
    }

    /// The renewal policy of the box's own certificate.
    pub(super) fn policy(&self) -> Policy {
        Policy {
            renew_after: self.settings.renew_after,
            proof: Proof::Server,
            renews_itself: true,
            retry_max: self.options.retry_max,
        }
    }

    /// Where the box's next key is to be made.
    pub(super) fn key_store(&self) -> KeyStore {
        let configured = self.settings.key_store.unwrap_or(KeyStore::File);
        self.stored.as_ref().map_or(configured, |stored| stored.key_store(&self.settings))
    }

    /// The identity that the first bootstrap kubeconfig was made for, if it says.
    pub(super) fn intended(&self) -> IntendedIdentity {
        self.bootstraps.first().map(|(_, bootstrap)| bootstrap.login.intended.clone()).unwrap_or_default()
    }

    /// Whether a pending key was made on this box, in the store and for the subject that `config` requests.
    pub(super) fn may_resume(&self, pending: &PendingKey, config: &ManagerConfig) -> bool {
        self.belongs_here(pending.hardware.as_ref(), config)
            && pending.key.store() == config.key_store
            && pending.candidate.as_ref().is_none_or(|(pair, _)| pair.leaf().subject == config.spec.subject)
    }

    /// The stored recovery key, unless it was made on another box.
    pub(super) fn own_recovery(&self, config: &ManagerConfig) -> Option<RecoveryCredentials> {
        let recovery = self.stored.as_ref().ok()?.recovery.as_ref()?;
        self.belongs_here(recovery.hardware.as_ref(), config).then(|| recovery.clone())
    }

    /// Whether a key was made on this hardware, or on the hardware that the identity is still tied to.
    fn belongs_here(&self, made_on: Option<&Serial>, config: &ManagerConfig) -> bool {
        hardware::differing_serial(made_on, &self.serials).is_none() || made_on == config.hardware.as_ref()
    }

    fn read(&mut self, store: &Store, disk: &dyn Disk, machine: &dyn Machine, is_forced: bool) {
        let layout = store.layout();
        let config_file = self.options.config.clone().unwrap_or_else(|| DEFAULT_CONFIG.into());
        self.warnings.clear();
        let is_absent = disk
            .metadata(&config_file)
            .map_or_else(|error| error.kind() == ErrorKind::NotFound, |file| file.len == 0);
        if is_forced || !is_absent {
            match Settings::load(disk, self.options.config.as_deref()) {
                Ok(settings) => self.settings = Arc::new(self.options.node.apply(settings)),
                Err(problem) => self.warnings.push(problem),
            }
        }
        keylet_platform::tpm::set_device(&self.settings.tpm_device);
        self.warnings.extend(self.settings.unknown_keys.iter().cloned());
        self.paths = vec![
            config_file,
            layout.current(),
            layout.ca(),
            layout.kubeconfig.clone(),
            layout.state_file(),
            layout.recovery(),
        ];

        match (store.load(), &self.stored) {
            (Err(error), Ok(_)) => self.warnings.push(error.into()),
            (loaded, _) => self.stored = loaded.map_err(Problem::from),
        }
        self.paths.extend(self.stored.iter().flat_map(|stored| stored.named_files.iter().cloned()));
        self.read_bootstraps(layout, disk);
        for path in std::mem::take(&mut self.paths) {
            if !self.paths.contains(&path) {
                self.paths.push(path);
            }
        }
        self.serials = machine.serials();
        let template = self.options.node_name.as_ref().unwrap_or(&self.settings.node_name);
        // A token that was made for one name would be refused any other.
        let fixed = self.intended().name.filter(|_| self.options.node_name.is_none());
        self.configured_name = Some(fixed.map_or_else(|| template.resolve().map_err(Problem::from), Ok));
        self.warnings.extend(disk_warnings(disk, &layout.cert_dir));
    }

    fn read_bootstraps(&mut self, layout: &Layout, disk: &dyn Disk) {
        let configured =
            self.options.bootstrap_kubeconfig.as_ref().unwrap_or(&self.settings.bootstrap_kubeconfig);
        let from_systemd = self.options.credentials.as_ref().map(|dir| dir.join("bootstrap.kubeconfig"));
        let has_copy = from_systemd.as_ref().is_some_and(|copy| disk.metadata(copy).is_ok());
        // kubeadm gives a first kubelet its certificate inside the kubeconfig that it is to replace.
        let is_unenrolled = self.stored.as_ref().is_ok_and(|stored| stored.current.is_none());
        let own = is_unenrolled.then(|| layout.kubeconfig.clone());
        let files = [Some(configured.clone()), from_systemd, Some(layout.kept_token()), own.clone()];
        let last_good = std::mem::take(&mut self.bootstraps);
        for file in files.into_iter().flatten() {
            let problem = match KubeconfigSource::file(&file).load(disk, &mut self.paths) {
                Ok(bootstrap) => match check_bootstrap(&file, &bootstrap) {
                    Ok(()) => {
                        self.bootstraps.push((file, bootstrap));
                        continue;
                    }
                    Err(problem) => problem,
                },
                Err(KubeconfigError::Missing(_)) => continue,
                // Only root may read the file, and systemd has handed a copy over.
                Err(KubeconfigError::Unreadable { cause, .. })
                    if has_copy && cause.kind() == ErrorKind::PermissionDenied =>
                {
                    continue;
                }
                Err(error) => error.into(),
            };
            if Some(&file) != own.as_ref() {
                self.bootstraps.extend(last_good.iter().find(|(path, _)| *path == file).cloned());
                self.warnings.push(problem);
            }
        }
    }
}

impl NodeFlags {
    fn apply(&self, mut settings: Settings) -> Settings {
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
        settings
    }
}

/// Refuses a kubeconfig that is valid, but of no use for enrolling.
fn check_bootstrap(file: &Path, bootstrap: &ClientConfig) -> Result<(), Problem> {
    let (cause, remedy) = if bootstrap.endpoint.trust == Trust::SkipVerify {
        (
            "has insecure-skip-tls-verify, and keylet never enrols with a server that it cannot verify",
            "give it the cluster's CA as certificate-authority-data",
        )
    } else if bootstrap.login.is_anonymous() {
        ("holds no credential for its current context", "give its user a bootstrap token")
    } else {
        return Ok(());
    };
    Err(Problem::new(Reason::BadCredentialFile, format_args!("{} {cause}", file.display()), remedy))
}
