//! What one identity keeps on disk, and how it is recovered.
//!
//! Every file is replaced whole, and every fact that a box needs to reach its cluster is in two places:
//! `state.json` and the pair of `kubeconfig` and `ca.crt` each restore the other. All calls block, so the
//! daemon makes them off its event loop. `docs/state.md` describes the files.

mod client_files;
mod endpoint;
mod files;
mod generations;
mod layout;
mod member;
mod pending;
mod record;
mod recovery;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use keylet_core::schedule::Validity;
use keylet_core::time::ClusterTime;
use keylet_kube::identity::Identity;
use keylet_kube::kubeconfig::write;
use keylet_kube::pki::{BootstrapToken, CaBundle, CaPin, CertifiedKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Endpoint;
use keylet_platform::disk::{self, Disk};
use keylet_platform::machine::Serial;

pub use self::endpoint::StoredEndpoint;
pub use self::layout::Layout;
pub use self::pending::PendingKey;
use self::record::Record;
pub use self::recovery::{Recovery, Registration};

const PRIVATE: u32 = 0o600;

pub struct Store {
    disk: Arc<dyn Disk>,
    layout: Layout,
    /// Several files change together, and `state.json` is read, changed and written.
    busy: Mutex<()>,
}

/// A proven certificate, with what was known when it was promoted.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoredCertificate {
    pub pair: CertifiedKey,
    pub validity: Validity,
    pub hardware: Option<Serial>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct StoredState {
    pub current: Option<StoredCertificate>,
    pub pending: Option<PendingKey>,
    /// Where the current certificate was last seen to work.
    pub active_endpoint: Option<Endpoint>,
    /// Other endpoints that the files name, as after an operator's edit. None is proven.
    pub offered: Vec<Endpoint>,
    /// The CAs that the home has had and has no longer, oldest first.
    pub retired_cas: Vec<CaPin>,
    /// Those of them that its own cluster has replaced. The others are of a cluster that the box has left.
    pub replaced_cas: Vec<CaPin>,
    /// The CAs of the home that an operator gave, and the cluster has not been seen to publish.
    pub own_cas: Vec<CaPin>,
    pub recovery: Option<Recovery>,
    pub identity: Option<Identity>,
    /// Whether the name was given on the command line, rather than made from `nodeName`.
    pub name_was_given: bool,
    pub time_floor: Option<ClusterTime>,
    /// What was found damaged and read around.
    pub damage: Vec<String>,
    /// Whether some of that is to the current certificate, so that `current` may be an older one.
    pub current_is_damaged: bool,
    /// The files elsewhere that the kubeconfig names, such as the CA of a kubelet's.
    pub named_files: Vec<PathBuf>,
    /// Whether [`Store::repair`] has anything to do.
    pub needs_repair: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot read {}: {cause}", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}", path.display())]
    Write { path: PathBuf, cause: io::Error },
}

impl From<StoreError> for Problem {
    fn from(error: StoreError) -> Self {
        let (reason, cause) = match &error {
            StoreError::Read { cause, .. } => (Reason::StateUnreadable, cause),
            StoreError::Write { cause, .. } => (Reason::StateUnwritable, cause),
        };
        let remedy = match cause.kind() {
            ErrorKind::PermissionDenied => {
                "run as the directory's owner or with sudo, or choose another --state-dir"
            }
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "the disk is full: free some space on it",
            ErrorKind::ReadOnlyFilesystem => {
                "mount it writable, or put --state-dir on a writable, lasting disk"
            }
            _ => "check that --state-dir is a directory on a sound, writable disk; `dmesg` shows disk errors",
        };
        Self::new(reason, &error, remedy)
    }
}

impl Store {
    pub fn new(disk: Arc<dyn Disk>, layout: Layout) -> Self {
        Self { disk, layout, busy: Mutex::new(()) }
    }

    /// The store in `state_dir`, with its certificates and kubeconfig where they were last put.
    pub fn open(disk: Arc<dyn Disk>, state_dir: &Path) -> Result<Self, StoreError> {
        let mut store = Self::new(disk, Layout::in_dir(state_dir));
        store.layout = store.read_record(&mut Vec::new())?.layout(state_dir);
        Ok(store)
    }

    pub fn layout(&self) -> &Layout {
        &self.layout
    }

    /// Writes nothing. It fails only if the files may be sound: this user may not read them, or the
    /// whole disk is away.
    pub fn load(&self) -> Result<StoredState, StoreError> {
        let _busy = self.lock();
        let snapshot = self.inspect()?.snapshot;
        if snapshot.pending.is_some() {
            // Its writer may have stopped before the sync, and the key is about to be used.
            let _ = files::persist(&mut || self.disk.sync_dir(&self.layout.cert_dir));
        }
        Ok(snapshot)
    }

    /// Makes `generation`, which has been proven at `active_endpoint`, the current one. [`Store::repair`] must follow,
    /// to bring the kubeconfig in line; a failure there does not undo the promotion.
    pub fn promote(
        &self,
        generation: &StoredCertificate,
        active_endpoint: &Endpoint,
    ) -> Result<(), StoreError> {
        let _busy = self.lock();
        let mut record = self.read_record(&mut Vec::new())?;
        let previous = self.predecessor(&record, &generation.pair)?;
        if record.endpoints(previous.as_ref()).iter().any(|known| known != active_endpoint)
            || record.active_endpoint(None).is_none()
        {
            record = self.record_for_move(active_endpoint)?;
        }
        if record.is_another_cluster(active_endpoint) {
            // It must not be shown to the next cluster, but a fault here must not keep the box from getting there.
            let _ = self.drop_recovery_token();
        }
        // The record goes first: a certificate is no use without the address of its cluster.
        record.promote(generation, active_endpoint, previous.as_ref());
        self.write_record(&mut record)?;
        let mut keep = Vec::new();
        for pair in previous.iter().chain([&generation.pair]) {
            keep.push(self.ensure_dated_file(pair, generation.validity.issued_at)?);
        }
        self.link_current(&keep[keep.len() - 1])?;
        // What is left over is harmless, and goes at the next promotion.
        let _ = self.discard_pending_for(generation.pair.key());
        let _ = self.prune(&keep, &record, generation);
        Ok(())
    }

    /// Rewrites what is damaged, missing or out of date from what is sound. Otherwise it writes nothing.
    pub fn repair(&self) -> Result<(), StoreError> {
        let _busy = self.lock();
        self.bring_in_line()
    }

    /// Records that the current certificate has been seen to work at `active_endpoint`.
    pub fn set_active_endpoint(
        &self,
        current: &CertifiedKey,
        active_endpoint: &Endpoint,
    ) -> Result<(), StoreError> {
        let _busy = self.lock();
        // The record changes at one stroke. The two client files cannot, so they follow it.
        let mut record = self.record_for_move(active_endpoint)?;
        record.set_active_endpoint(current, active_endpoint);
        self.write_record(&mut record)?;
        self.bring_in_line()
    }

    /// As [`Store::set_active_endpoint`], to CAs that the cluster has `published` and any that the operator gave.
    pub fn adopt_cas(
        &self,
        current: &CertifiedKey,
        active_endpoint: &Endpoint,
        published: &CaBundle,
    ) -> Result<(), StoreError> {
        let _busy = self.lock();
        let mut record = self.record_for_move(active_endpoint)?;
        record.set_active_endpoint(current, active_endpoint);
        record.note_published(published);
        self.write_record(&mut record)?;
        self.bring_in_line()
    }

    /// Ties the current certificate to other hardware.
    pub fn set_hardware(&self, generation: &StoredCertificate) -> Result<(), StoreError> {
        let _busy = self.lock();
        self.change_record(|record| record.describe(generation))
    }

    /// Writes only if that is news.
    pub fn set_name_was_given(&self, was_given: bool) -> Result<(), StoreError> {
        let _busy = self.lock();
        if self.read_record(&mut Vec::new())?.name_was_given() == was_given {
            return Ok(());
        }
        self.change_record(|record| record.set_name_was_given(was_given))
    }

    /// Keeps a way back: the token, and for a box that has no certificate yet, the name to ask for.
    pub fn keep_token(
        &self,
        token: &BootstrapToken,
        endpoint: &Endpoint,
        identity: &Identity,
    ) -> Result<(), StoreError> {
        let _busy = self.lock();
        // The name goes first, or the token could enrol another.
        self.change_record(|record| record.set_identity(Some(identity)))?;
        let text = write::kubeconfig(endpoint, None, &write::User::Token(token));
        self.write(&self.layout.kept_token(), text.expose().as_bytes(), PRIVATE)
    }

    /// Forgets the identity. Files that keylet did not make stay.
    pub fn reset(&self) -> Result<(), StoreError> {
        let _busy = self.lock();
        let layout = &self.layout;
        // `current` goes after its predecessors, or an interrupted reset would bring an older key back.
        let current = self.disk.read_link(&layout.current()).map(|target| layout.cert_dir.join(target)).ok();
        let mut files = vec![layout.kept_token(), layout.recovery(), layout.pending()];
        files.extend(self.leftovers()?.into_iter().chain(self.set_aside_keys()?));
        files.extend(self.dated_files()?.into_iter().map(|(_, file)| file));
        if let Some(at) = files.iter().position(|file| Some(file) == current.as_ref()) {
            let last = files.remove(at);
            files.push(last);
        }
        files.extend([layout.current(), layout.kubeconfig.clone(), layout.ca(), layout.record()]);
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

    fn bring_in_line(&self) -> Result<(), StoreError> {
        let mut found = self.inspect()?;
        if let Some(file) = &found.relink {
            self.link_current(file)?;
        }
        if let Some(active_endpoint) =
            found.snapshot.active_endpoint.as_ref().filter(|_| found.stale_client_files)
        {
            self.write_client_files(active_endpoint)?;
        }
        if found.stale_record {
            found.record.restore(&found.snapshot);
            found.record.set_leaving(&[]);
            self.write_record(&mut found.record)?;
        }
        Ok(())
    }

    /// The record, noting that what the client files name now is to give way to `active_endpoint`.
    fn record_for_move(&self, active_endpoint: &Endpoint) -> Result<Record, StoreError> {
        let Inspection { mut record, snapshot, .. } = self.inspect()?;
        record.restore(&snapshot);
        let mut leaving = Vec::new();
        for endpoint in record.leaving().into_iter().chain(snapshot.active_endpoint).chain(snapshot.offered) {
            if endpoint != *active_endpoint && !leaving.contains(&endpoint) {
                leaving.push(endpoint);
            }
        }
        record.set_leaving(&leaving);
        Ok(record)
    }

    fn inspect(&self) -> Result<Inspection, StoreError> {
        let mut damage = Vec::new();
        let record = self.read_record(&mut damage)?;
        let before = damage.len();
        let (pair, relink) = self.find_current(&record, &mut damage)?;
        let current_is_damaged = damage.len() > before;
        let pending = self.read_pending(&mut damage)?;
        // A crash just after a promotion leaves its key behind.
        let pending = pending.filter(|pending| Some(&pending.key) != pair.as_ref().map(CertifiedKey::key));
        let recorded = record.active_endpoint(pair.as_ref());
        let files = self.read_client_files(recorded.as_ref(), &record.endpoints(pair.as_ref()))?;
        let active_endpoint = recorded.clone().or(files.offered.first().cloned());
        let mut offered = files.offered;
        offered.extend(record.active_endpoint(None));
        offered.retain(|endpoint| Some(endpoint) != active_endpoint.as_ref());
        let is_enrolled = pair.is_some() && active_endpoint.is_some();
        let stale_client_files = is_enrolled && files.is_stale;
        let moved = record.layout(&self.layout.state_dir) != self.layout;
        let stale_record = moved || (is_enrolled && (recorded.is_none() || !record.leaving().is_empty()));
        let snapshot = StoredState {
            identity: pair
                .as_ref()
                .and_then(|pair| Identity::held_by(&pair.leaf().subject))
                .or(record.identity()),
            recovery: self.read_recovery(&mut damage)?,
            own_cas: record.own_cas(),
            current: pair.map(|pair| record.generation(pair)),
            retired_cas: record.retired_cas(active_endpoint.as_ref()),
            replaced_cas: record.replaced_cas(active_endpoint.as_ref()),
            name_was_given: record.name_was_given(),
            time_floor: record.time_floor(),
            needs_repair: relink.is_some() || stale_client_files || stale_record,
            pending,
            active_endpoint,
            offered,
            damage,
            current_is_damaged,
            named_files: files.named_files,
        };
        Ok(Inspection { snapshot, record, relink, stale_client_files, stale_record })
    }

    fn change_record(&self, change: impl FnOnce(&mut Record)) -> Result<(), StoreError> {
        let mut record = self.read_record(&mut Vec::new())?;
        change(&mut record);
        self.write_record(&mut record)
    }

    fn lock(&self) -> MutexGuard<'_, ()> {
        self.busy.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

struct Inspection {
    snapshot: StoredState,
    record: Record,
    /// The file that `current` should point at, if it does not.
    relink: Option<PathBuf>,
    stale_client_files: bool,
    stale_record: bool,
}

pub fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    |cause| StoreError::Write { path, cause }
}
