//! The state directory: finding it, becoming its owner, and locking it against other keylets.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keylet_kube::problem::{Problem, Reason};
use keylet_platform::account;
use keylet_platform::deadline_disk::DeadlineDisk;
use keylet_platform::disk::{self, DirLock, RealDisk};

use crate::store::{self, Layout, Store, StoreError};
use crate::system::System;

const SYSTEM_DIR: &str = "/var/lib/keylet";

/// The location of the box's state, as the command line and the environment give it.
#[derive(Clone, Debug)]
pub struct StateDir {
    pub path: PathBuf,
    /// Set by `run`'s flags. The store remembers them for other commands.
    pub cert_dir: Option<PathBuf>,
    pub kubeconfig: Option<PathBuf>,
}

/// The box's store, locked so that no other keylet writes to it until this is dropped.
pub struct LockedStore {
    pub store: Arc<Store>,
    locks: Vec<DirLock>,
}

impl LockedStore {
    /// Whether the locks still cover the store. They do not once a directory has been removed and made again.
    pub fn is_intact(&self) -> bool {
        self.locks.iter().all(DirLock::is_in_place)
    }
}

impl StateDir {
    /// `--state-dir`, else systemd's `STATE_DIRECTORY`, else the system's directory, else the user's.
    pub fn find(flag: Option<&Path>) -> Result<Self, Problem> {
        let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty());
        let from_systemd = || std::env::split_paths(&variable("STATE_DIRECTORY")?).next();
        let system = || Some(PathBuf::from(SYSTEM_DIR)).filter(|dir| account::user_id() == 0 || dir.exists());
        let home = || {
            variable("XDG_STATE_HOME")
                .map(PathBuf::from)
                .or_else(|| Some(Path::new(&variable("HOME")?).join(".local/state")))
        };
        let dir = flag
            .map(Path::to_owned)
            .or_else(from_systemd)
            .or_else(system)
            .or_else(|| Some(home()?.join("keylet")));
        Ok(Self {
            path: absolute(&dir.unwrap_or_else(|| SYSTEM_DIR.into()))?,
            cert_dir: None,
            kubeconfig: None,
        })
    }

    /// Applies `--cert-dir` and `--kubeconfig`.
    pub fn with_paths(self, cert_dir: Option<&Path>, kubeconfig: Option<&Path>) -> Result<Self, Problem> {
        Ok(Self {
            cert_dir: cert_dir.map(absolute).transpose()?,
            kubeconfig: kubeconfig.map(absolute).transpose()?,
            ..self
        })
    }

    /// If this process is root, makes it the directory's owner for good. Call it before any thread or any read.
    pub fn become_owner(&self) -> Result<(), Problem> {
        match account::become_owner_of(&self.path) {
            Err(error) if !matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
                Err(Problem::system(&format!("become the owner of {}", self.path.display()), error))
            }
            _ => Ok(()),
        }
    }

    /// The real system, on which the files in this directory are waited for however slow they are.
    pub fn system(&self) -> System {
        let disk = DeadlineDisk { own_dirs: vec![self.path.clone()], ..DeadlineDisk::default() };
        System { disk: Arc::new(disk), ..System::default() }
    }

    /// Opens the store without a lock, for reading.
    pub fn store(&self) -> Result<Store, StoreError> {
        let disk = |own_dirs| Arc::new(DeadlineDisk { own_dirs, ..DeadlineDisk::default() });
        let remembered = Store::open(disk(vec![self.path.clone()]), &self.path)?.layout().clone();
        let layout = Layout {
            cert_dir: self.cert_dir.clone().unwrap_or(remembered.cert_dir),
            kubeconfig: self.kubeconfig.clone().unwrap_or(remembered.kubeconfig),
            ..remembered
        };
        let own_dirs = vec![self.path.clone(), layout.cert_dir.clone(), layout.kubeconfig.clone()];
        Ok(Store::new(disk(own_dirs), layout))
    }

    /// Makes the directory if need be, and locks it. `None` if another keylet has the lock.
    pub fn lock(&self) -> Result<Option<LockedStore>, StoreError> {
        disk::ensure_dir(&RealDisk, &self.path, 0o755).map_err(store::cannot_write(&self.path))?;
        let store = self.store()?;
        let mut dirs = Vec::new();
        for dir in [Layout::in_dir(&self.path).cert_dir, store.layout().cert_dir.clone()] {
            // Anyone who can open a directory can lock it, so the private ones are locked where they can be made.
            let is_there = disk::ensure_dir(&RealDisk, &dir, 0o700).is_ok();
            let dir = if is_there { dir } else { self.path.clone() };
            let dir = dir.canonicalize().unwrap_or(dir);
            dirs.extend(Some(dir).filter(|dir| !dirs.contains(dir)));
        }
        let lock =
            |dir: PathBuf| DirLock::try_take(&dir).map_err(|cause| StoreError::Read { path: dir, cause });
        let locks = dirs.into_iter().map(lock).collect::<Result<Option<Vec<_>>, _>>()?;
        Ok(locks.map(|locks| LockedStore { store: Arc::new(store), locks }))
    }

    /// The problem to show when another keylet has the lock.
    pub fn busy(&self, remedy: &str) -> Problem {
        let cause =
            format_args!("another keylet is already running on {} or its certificates", self.path.display());
        Problem::new(Reason::Busy, cause, remedy)
    }
}

/// Paths go into kubeconfigs, which are text and are read from anywhere.
fn absolute(path: &Path) -> Result<PathBuf, Problem> {
    let absolute = std::path::absolute(path).ok().filter(|path| path.to_str().is_some());
    absolute.map(|path| path.components().collect()).ok_or_else(|| {
        let cause = format_args!("{} cannot be written as an absolute path in UTF-8", path.display());
        Problem::new(Reason::BadConfiguration, cause, "choose another path")
    })
}
