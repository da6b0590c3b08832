//! Reads and replaces the two key files of a control-plane host.
//!
//! Before a file changes, a backup is written beside it and synced. So a change that was interrupted can be
//! finished or undone even while the API server is down.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::pki::{PkiError, PrivateKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::disk::{self, Disk, RealDisk};
use zeroize::Zeroizing;

use super::public_key::PublicKey;

/// A file's contents, wiped from memory when dropped.
pub type Bytes = Zeroizing<Vec<u8>>;

/// One key file, and the backup that exists while a change to it is unfinished.
pub struct KeyFile {
    /// Symbolic links are resolved, so that replacing the file keeps them.
    pub path: PathBuf,
    backup_path: PathBuf,
}

/// The key files that an API server reads.
pub struct KeyFiles {
    /// Its `--service-account-key-file`.
    pub public: KeyFile,
    /// Its `--service-account-signing-key-file`.
    pub private: KeyFile,
}

/// The keys in a host's [`KeyFiles`].
pub struct HostKeys {
    pub public_keys: Vec<PublicKey>,
    /// The public half of the private key.
    pub signer: PublicKey,
}

impl KeyFiles {
    pub fn find(public: &Path, private: &Path) -> Result<Self, Problem> {
        Ok(Self { public: KeyFile::find(public)?, private: KeyFile::find(private)? })
    }

    pub fn read(&self) -> Result<HostKeys, Problem> {
        let pem = self.public.read()?;
        // Replacing such a file would destroy a private key that something may sign with.
        if !matches!(PrivateKey::from_pem(&pem), Err(PkiError::NoKey | PkiError::BrokenPem)) {
            let remedy = "give --service-account-key-file a file of public keys, from `openssl pkey -pubout`";
            return Err(self.public.unusable(&"it holds a private key, or is not PEM", remedy));
        }
        let remedy = "name the file that the API server reads";
        let public_keys =
            PublicKey::all_in_pem(&pem).map_err(|error| self.public.unusable(&error, remedy))?;
        let key = PrivateKey::from_pem(&self.private.read()?)
            .map_err(|error| self.private.unusable(&error, remedy))?;
        Ok(HostKeys { public_keys, signer: PublicKey::of(&key) })
    }
}

impl KeyFile {
    fn find(path: &Path) -> Result<Self, Problem> {
        let path = path.canonicalize().map_err(|error| cannot("read", path, &error))?;
        Ok(Self { backup_path: disk::temporary_path(&path).with_extension("former"), path })
    }

    pub fn read(&self) -> Result<Bytes, Problem> {
        RealDisk
            .read(&self.path, BUNDLE_BYTES)
            .map(Bytes::new)
            .map_err(|error| cannot("read", &self.path, &error))
    }

    /// The backup, if a change is unfinished.
    pub fn backup(&self) -> Result<Option<Bytes>, Problem> {
        match RealDisk.read(&self.backup_path, BUNDLE_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read
                .map(|bytes| Some(bytes.into()))
                .map_err(|error| cannot("read", &self.backup_path, &error)),
        }
    }

    /// Writes `backup` beside the file, and then replaces the file with `new`.
    pub fn begin_change(&self, backup: &[u8], new: &[u8]) -> Result<(), Problem> {
        self.write_atomically(&self.backup_path, backup)?;
        self.write_atomically(&self.path, new)
    }

    /// Removes the backup, which marks the change as finished.
    pub fn finish_change(&self) -> Result<(), Problem> {
        let removed = disk::remove_if_present(&RealDisk, &self.backup_path);
        let synced = removed.and_then(|()| RealDisk.sync_dir(disk::parent(&self.path)));
        synced.map_err(|error| cannot("remove", &self.backup_path, &error))
    }

    /// The problem of a file with the wrong contents.
    pub fn unusable(&self, cause: &dyn std::fmt::Display, remedy: &str) -> Problem {
        Problem::new(Reason::BadCredentialFile, format_args!("{}: {cause}", self.path.display()), remedy)
    }

    /// Writes `path` with the key file's owner and mode, since the API server need not run as root.
    fn write_atomically(&self, path: &Path, bytes: &[u8]) -> Result<(), Problem> {
        let temporary = disk::temporary_path(&self.path);
        let write = || {
            let original = self.path.metadata()?;
            disk::remove_if_present(&RealDisk, &temporary)?;
            RealDisk.create(&temporary, bytes, 0o600)?;
            std::os::unix::fs::chown(&temporary, Some(original.uid()), Some(original.gid()))?;
            std::fs::set_permissions(&temporary, original.permissions())?;
            RealDisk.sync_file(&temporary)?;
            RealDisk.rename(&temporary, path)?;
            RealDisk.sync_dir(disk::parent(path))
        };
        write().map_err(|error| {
            let _ = RealDisk.remove(&temporary);
            cannot("write", path, &error)
        })
    }
}

fn cannot(verb: &str, path: &Path, error: &io::Error) -> Problem {
    let message = format_args!("cannot {verb} {}: {error}", path.display());
    Problem::new(
        Reason::BadCredentialFile,
        message,
        "check the path, the disk, and that keylet runs as its owner",
    )
}
