//! One identity's files on disk: loading them, changing them safely, and repairing damage.
//!
//! Every file is replaced whole, and every fact that a box needs to reach its cluster is in two places:
//! `state.json` and the pair of `kubeconfig` and `ca.crt` each restore the other. All calls block, so the
//! daemon makes them off its event loop. `docs/state.md` describes the files.

mod certificates;
mod client_files;
mod endpoint;
mod error;
mod files;
mod format;
mod layout;
mod member;
mod pending;
mod recovery;
mod servers;
mod state_file;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use keylet_core::limits;
use keylet_core::schedule::Validity;
use keylet_core::time::ClusterTime;
use keylet_kube::identity::Identity;
use keylet_kube::kubeconfig::write;
use keylet_kube::pki::{CaBundle, CertifiedKey, EnrolmentToken, KeyPin, KeyStore};
use keylet_kube::transport::{Endpoint, KnownAddresses};
use keylet_platform::disk::{self, Disk};
use keylet_platform::machine::Serial;

pub use self::endpoint::StoredEndpoint;
pub use self::error::{StoreError, cannot_write};
pub use self::layout::Layout;
pub(crate) use self::member::{Member, UnknownMembers};
pub use self::pending::PendingKey;
pub use self::recovery::{RecoveryCredentials, Registration};
pub use self::servers::KnownServer;
use self::state_file::StateFile;
use crate::settings::{BoxLabels, Settings};

/// The mode of a file that only keylet's user may read.
const PRIVATE: u32 = 0o600;

/// Reads and writes the files of one identity. All I/O goes through a [`Disk`].
pub struct Store {
    disk: Arc<dyn Disk>,
    layout: Layout,
    /// Held for each operation, because several files change together and `state.json` is changed in place.
    mutex: Mutex<()>,
    /// The last directory whose ancestors were synced, so that a first enrolment does that once. Empty if none.
    synced_dir: Mutex<PathBuf>,
}

/// A certificate that has been seen to work, with its key and what was known when it became the current one.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCertificate {
    pub pair: CertifiedKey,
    pub validity: Validity,
    /// The machine on which the key was made.
    pub hardware: Option<Serial>,
}

/// Everything that [`Store::load`] found on disk.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredState {
    pub current: Option<StoredCertificate>,
    pub pending: Option<PendingKey>,
    /// Where the current certificate was last seen to work.
    pub active_endpoint: Option<Endpoint>,
    /// Other endpoints that the files name, as after an operator's edit. None has been seen to work.
    pub edited_endpoints: Vec<Endpoint>,
    /// The addresses that the box has learned from its cluster.
    pub known_servers: Vec<KnownServer>,
    /// Those of its labels that a placeholder has needed.
    pub labels: BoxLabels,
    /// The CAs that the active endpoint once trusted and no longer does, oldest first.
    pub retired_cas: Vec<KeyPin>,
    /// The retired CAs that the present cluster has replaced. The others belong to a cluster that the box has left.
    pub replaced_cas: Vec<KeyPin>,
    /// The trusted CAs that an operator gave, and that the cluster has not been seen to publish.
    pub operator_cas: Vec<KeyPin>,
    pub recovery: Option<RecoveryCredentials>,
    pub identity: Option<Identity>,
    /// Whether the name was given on the command line, rather than made from `nodeName`.
    pub name_was_given: bool,
    /// The start of the last certificate that worked. The present time cannot be earlier.
    pub time_floor: Option<ClusterTime>,
    /// A message for each file that was found damaged and skipped.
    pub damage: Vec<String>,
    /// Whether the current certificate's file is damaged, so that `current` may be an older certificate.
    pub current_is_damaged: bool,
    /// The files elsewhere that the kubeconfig refers to, such as a kubelet's CA file.
    pub named_files: Vec<PathBuf>,
    /// Whether [`Store::repair`] has anything to do.
    pub needs_repair: bool,
}

impl StoredState {
    /// Where the next key is to be made. Only `keyStore: file` leads out of a TPM, and a lost configuration does not.
    pub fn key_store(&self, settings: &Settings) -> KeyStore {
        let current = self.current.as_ref().map(|current| current.pair.key());
        let held = current.or(self.recovery.as_ref().map(|recovery| &recovery.key));
        settings.key_store.or(held.map(|key| key.store())).unwrap_or(KeyStore::File)
    }
}

impl Store {
    pub fn new(disk: Arc<dyn Disk>, layout: Layout) -> Self {
        Self { disk, layout, mutex: Mutex::new(()), synced_dir: Mutex::default() }
    }

    /// The store in `state_dir`, with its certificates and kubeconfig where they were last put.
    pub fn open(disk: Arc<dyn Disk>, state_dir: &Path) -> Result<Self, StoreError> {
        let mut store = Self::new(disk, Layout::in_dir(state_dir));
        store.layout = store.read_state_file(&mut Vec::new())?.layout(state_dir);
        Ok(store)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Reads the files, skips what is damaged, and writes nothing.
    ///
    /// It fails only where the files may be undamaged: this user may not read them, or the whole disk is unavailable.
    pub fn load(&self) -> Result<StoredState, StoreError> {
        let _guard = self.lock();
        let state = self.inspect()?.state;
        if state.pending.is_some() {
            // Its writer may have stopped before the sync, and the key is about to be used.
            let _ = files::retry_io(&mut || self.disk.sync_dir(&self.layout.cert_dir));
        }
        Ok(state)
    }

    /// Makes `certificate`, which has been seen to work at `active_endpoint`, the current one.
    ///
    /// [`Store::repair`] must follow, to update the kubeconfig. A failure there does not undo the promotion.
    pub fn promote(
        &self,
        certificate: &StoredCertificate,
        active_endpoint: &Endpoint,
    ) -> Result<(), StoreError> {
        let _guard = self.lock();
        let mut state_file = self.read_state_file(&mut Vec::new())?;
        let previous = self.predecessor(&state_file, &certificate.pair)?;
        if state_file.known_endpoints(previous.as_ref()).iter().any(|known| known != active_endpoint)
            || state_file.endpoint().is_none()
        {
            state_file = self.state_file_for_move(active_endpoint)?;
        }
        if state_file.is_another_cluster(active_endpoint) {
            // The token must not be sent to the next cluster, but an error here must not stop the move.
            let _ = self.drop_recovery_token();
        }
        // `state.json` goes first: a certificate is no use without the address of its cluster.
        state_file.promote(certificate, active_endpoint, previous.as_ref());
        self.write_state_file(&mut state_file)?;
        let mut keep = Vec::new();
        for pair in previous.iter().chain([&certificate.pair]) {
            keep.push(self.ensure_dated_file(pair, certificate.validity.issued_at)?);
        }
        self.link_current(&keep[keep.len() - 1])?;
        // What is left over is harmless, and goes at the next promotion.
        let _ = self.discard_pending_for(certificate.pair.key());
        let _ = self.prune(&keep, &state_file, certificate);
        Ok(())
    }

    /// Rewrites what is damaged, missing or out of date from the other files. Otherwise it writes nothing.
    pub fn repair(&self) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.repair_locked()
    }

    /// Records that the current certificate has been seen to work at `active_endpoint`.
    pub fn set_active_endpoint(
        &self,
        current: &CertifiedKey,
        active_endpoint: &Endpoint,
    ) -> Result<(), StoreError> {
        let _guard = self.lock();
        // `state.json` changes atomically. `kubeconfig` and `ca.crt` cannot change together, so they follow it.
        let mut state_file = self.state_file_for_move(active_endpoint)?;
        state_file.set_endpoint(Some(current), active_endpoint);
        self.write_state_file(&mut state_file)?;
        self.repair_locked()
    }

    /// As [`Store::set_active_endpoint`], for an endpoint whose new CAs the cluster has `published`.
    ///
    /// `replaced` are retired, even those that the box never trusted. A box on a shelf has no `current` certificate.
    pub fn adopt_cas(
        &self,
        current: Option<&CertifiedKey>,
        active_endpoint: &Endpoint,
        published: &CaBundle,
        replaced: &[KeyPin],
    ) -> Result<(), StoreError> {
        let _guard = self.lock();
        let mut state_file = self.state_file_for_move(active_endpoint)?;
        state_file.set_endpoint(current, active_endpoint);
        state_file.retire(replaced, active_endpoint);
        state_file.mark_published(published);
        self.write_state_file(&mut state_file)?;
        self.repair_locked()
    }

    /// Records [`StoredState::known_servers`].
    pub fn set_known_servers(&self, servers: &[KnownServer]) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.change_state_file(|state_file| state_file.set_known_servers(servers))
    }

    /// Records [`StoredState::labels`].
    pub fn set_labels(&self, labels: &BoxLabels) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.change_state_file(|state_file| state_file.set_labels(labels))
    }

    /// Records a new `hardware` for the current certificate.
    pub fn set_hardware(&self, certificate: &StoredCertificate) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.change_state_file(|state_file| state_file.set_certificate(certificate))
    }

    /// Records [`StoredState::name_was_given`]. It writes only if the value changes.
    pub fn set_name_was_given(&self, was_given: bool) -> Result<(), StoreError> {
        let _guard = self.lock();
        if self.read_state_file(&mut Vec::new())?.name_was_given() == was_given {
            return Ok(());
        }
        self.change_state_file(|state_file| state_file.set_name_was_given(was_given))
    }

    /// Stores a token to enrol again with, and the name to ask for if the box has no certificate.
    pub fn keep_token(
        &self,
        token: &EnrolmentToken,
        endpoint: &Endpoint,
        identity: &Identity,
    ) -> Result<(), StoreError> {
        let _guard = self.lock();
        // The name goes first, or after a crash the token could enrol another name.
        self.change_state_file(|state_file| state_file.set_identity(Some(identity)))?;
        let text = write::kubeconfig(endpoint, None, &write::User::Token(token));
        self.write(&self.layout.kept_token(), text.expose().as_bytes(), PRIVATE)
    }

    /// The addresses that [`Store::save_addresses`] stored. They are only hints, so any error gives none.
    pub fn load_addresses(&self) -> KnownAddresses {
        let bytes = self.disk.read(&self.layout.addresses(), limits::FILE_BYTES).unwrap_or_default();
        KnownAddresses::from_text(&String::from_utf8_lossy(&bytes))
    }

    pub fn save_addresses(&self, addresses: &KnownAddresses) -> Result<(), StoreError> {
        let _guard = self.lock();
        self.write(&self.layout.addresses(), addresses.to_text().as_bytes(), PRIVATE)
    }

    /// Deletes the identity's files. Files that keylet did not make stay.
    pub fn reset(&self) -> Result<(), StoreError> {
        let _guard = self.lock();
        let layout = &self.layout;
        // `current` goes after its predecessors, or an interrupted reset would bring an older key back.
        let current = self.disk.read_link(&layout.current()).map(|target| layout.cert_dir.join(target)).ok();
        let mut files = vec![layout.addresses(), layout.kept_token(), layout.recovery(), layout.pending()];
        files.extend(self.temporary_files()?.into_iter().chain(self.set_aside_files()?));
        files.extend(self.dated_files()?.into_iter().map(|(_, file)| file));
        if let Some(at) = files.iter().position(|file| Some(file) == current.as_ref()) {
            let last = files.remove(at);
            files.push(last);
        }
        files.extend([layout.current(), layout.kubeconfig.clone(), layout.ca(), layout.state_file()]);
        for file in &files {
            for path in [file, &disk::temporary_path(file)] {
                disk::remove_if_present(&*self.disk, path).map_err(cannot_write(path))?;
            }
            match self.disk.sync_dir(disk::parent(file)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(cannot_write(file)(error)),
                _ => {}
            }
        }
        Ok(())
    }

    fn repair_locked(&self) -> Result<(), StoreError> {
        let mut found = self.inspect()?;
        if let Some(file) = &found.relink {
            self.link_current(file)?;
        }
        if let Some(active_endpoint) =
            found.state.active_endpoint.as_ref().filter(|_| found.stale_client_files)
        {
            self.write_client_files(active_endpoint, found.key_store)?;
        }
        self.remove_for_good(&found.superseded_file_keys)?;
        if found.stale_state_file {
            found.state_file.restore(&found.state);
            found.state_file.set_superseded_endpoints(&[]);
            self.write_state_file(&mut found.state_file)?;
        }
        Ok(())
    }

    /// Reads `state.json`, and marks the endpoints that the files name now as superseded by `active_endpoint`.
    fn state_file_for_move(&self, active_endpoint: &Endpoint) -> Result<StateFile, StoreError> {
        let Inspection { mut state_file, state, .. } = self.inspect()?;
        state_file.restore(&state);
        let mut superseded = Vec::new();
        for endpoint in state_file
            .superseded_endpoints()
            .into_iter()
            .chain(state.active_endpoint)
            .chain(state.edited_endpoints)
        {
            if endpoint != *active_endpoint && !superseded.contains(&endpoint) {
                superseded.push(endpoint);
            }
        }
        state_file.set_superseded_endpoints(&superseded);
        Ok(state_file)
    }

    fn inspect(&self) -> Result<Inspection, StoreError> {
        let mut damage = Vec::new();
        let state_file = self.read_state_file(&mut damage)?;
        let before = damage.len();
        let (pair, relink) = self.find_current(&state_file, &mut damage)?;
        let current_is_damaged = damage.len() > before;
        let pending = self.read_pending(&mut damage)?;
        // A crash just after a promotion leaves its key behind.
        let pending = pending.filter(|pending| Some(&pending.key) != pair.as_ref().map(CertifiedKey::key));
        let recorded = state_file.endpoint_for(pair.as_ref());
        let key_store = pair.as_ref().map_or(KeyStore::File, |pair| pair.key().store());
        let files =
            self.read_client_files(recorded.as_ref(), &state_file.known_endpoints(pair.as_ref()), key_store)?;
        let active_endpoint = recorded.clone().or(files.edited_endpoints.first().cloned());
        let mut edited_endpoints = files.edited_endpoints;
        edited_endpoints.extend(state_file.endpoint());
        edited_endpoints.retain(|endpoint| Some(endpoint) != active_endpoint.as_ref());
        let is_enrolled = pair.is_some() && active_endpoint.is_some();
        let stale_client_files = is_enrolled && files.is_stale;
        let moved = state_file.layout(&self.layout.state_dir) != self.layout;
        let stale_state_file =
            moved || (is_enrolled && (recorded.is_none() || !state_file.superseded_endpoints().is_empty()));
        let mut state = StoredState {
            identity: pair
                .as_ref()
                .and_then(|pair| Identity::held_by(&pair.leaf().subject))
                .or(state_file.identity()),
            recovery: self.read_recovery(&mut damage)?,
            known_servers: state_file.known_servers(),
            labels: state_file.labels(),
            operator_cas: state_file.operator_cas(),
            current: pair.map(|pair| state_file.certificate(pair)),
            retired_cas: state_file.retired_cas(active_endpoint.as_ref()),
            replaced_cas: state_file.replaced_cas(active_endpoint.as_ref()),
            name_was_given: state_file.name_was_given(),
            time_floor: state_file.time_floor(),
            needs_repair: relink.is_some() || stale_client_files || stale_state_file,
            pending,
            active_endpoint,
            edited_endpoints,
            damage,
            current_is_damaged,
            named_files: files.named_files,
        };
        let superseded_file_keys = match &state.current {
            Some(current) if key_store == KeyStore::Tpm => self.file_keys(&state_file, current)?,
            _ => Vec::new(),
        };
        state.needs_repair |= !superseded_file_keys.is_empty();
        Ok(Inspection {
            state,
            state_file,
            relink,
            key_store,
            superseded_file_keys,
            stale_client_files,
            stale_state_file,
        })
    }

    fn change_state_file(&self, change: impl FnOnce(&mut StateFile)) -> Result<(), StoreError> {
        let mut state_file = self.read_state_file(&mut Vec::new())?;
        change(&mut state_file);
        self.write_state_file(&mut state_file)
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.mutex.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The state on disk, and what [`Store::repair`] would have to do to it.
struct Inspection {
    state: StoredState,
    state_file: StateFile,
    /// The file that `current` should point at, if it does not.
    relink: Option<PathBuf>,
    /// Where the current certificate's key is.
    key_store: KeyStore,
    /// The files with earlier keys that could be copied, though the current one is in a TPM.
    superseded_file_keys: Vec<PathBuf>,
    stale_client_files: bool,
    stale_state_file: bool,
}
