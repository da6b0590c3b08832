//! The store's error, and the remedy that a user is shown for it.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use keylet_kube::problem::{Problem, Reason};

/// A file of the state directory could not be read or written.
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
            ErrorKind::Unsupported => {
                "put --state-dir on a Linux file system such as ext4, not on FAT or exFAT"
            }
            ErrorKind::ReadOnlyFilesystem => {
                "mount it writable, or put --state-dir on a writable, lasting disk"
            }
            _ => "check that --state-dir is a directory on a sound, writable disk; `dmesg` shows disk errors",
        };
        Self::new(reason, &error, remedy)
    }
}

/// For `map_err`: makes an I/O error a [`StoreError::Write`] of `path`.
pub fn cannot_write(path: &Path) -> impl FnOnce(io::Error) -> StoreError {
    let path = path.to_owned();
    |cause| StoreError::Write { path, cause }
}
