//! The two key files of a control-plane host. Before one changes, what to go back to is put beside it, durably,
//! so a change that was cut short can be finished or undone with no API server to ask.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::pki::{PkiError, PrivateKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::disk::{self, Disk, RealDisk};
use zeroize::Zeroizing;

use super::public::PublicKey;

pub type Bytes = Zeroizing<Vec<u8>>;

pub struct KeyFile {
    /// With links resolved, so that they stay links.
    pub path: PathBuf,
    former: PathBuf,
}

pub struct Files {
    pub public: KeyFile,
    pub private: KeyFile,
}

/// The public halves of what the files hold.
pub struct Contents {
    pub keys: Vec<PublicKey>,
    pub signer: PublicKey,
}

impl Files {
    pub fn find(public: &Path, private: &Path) -> Result<Self, Problem> {
        Ok(Self { public: KeyFile::find(public)?, private: KeyFile::find(private)? })
    }

    pub fn read(&self) -> Result<Contents, Problem> {
        let bundle = self.public.read()?;
        // Replacing it would destroy a key that something may sign with.
        if !matches!(PrivateKey::from_pem(&bundle), Err(PkiError::NoKey | PkiError::BrokenPem)) {
            let remedy = "give --service-account-key-file a file of public keys, from `openssl pkey -pubout`";
            return Err(self.public.unusable(&"it holds a private key, or is not PEM", remedy));
        }
        let remedy = "name the file that the API server reads";
        let keys = PublicKey::all_in_pem(&bundle).map_err(|error| self.public.unusable(&error, remedy))?;
        let key = PrivateKey::from_pem(&self.private.read()?)
            .map_err(|error| self.private.unusable(&error, remedy))?;
        Ok(Contents { keys, signer: PublicKey::of(&key) })
    }
}

impl KeyFile {
    fn find(path: &Path) -> Result<Self, Problem> {
        let path = path.canonicalize().map_err(|error| cannot("read", path, &error))?;
        Ok(Self { former: disk::temporary_path(&path).with_extension("former"), path })
    }

    pub fn read(&self) -> Result<Bytes, Problem> {
        RealDisk
            .read(&self.path, BUNDLE_BYTES)
            .map(Bytes::new)
            .map_err(|error| cannot("read", &self.path, &error))
    }

    /// What to go back to, while a change is not settled.
    pub fn former(&self) -> Result<Option<Bytes>, Problem> {
        match RealDisk.read(&self.former, BUNDLE_BYTES) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => {
                read.map(|bytes| Some(bytes.into())).map_err(|error| cannot("read", &self.former, &error))
            }
        }
    }

    pub fn begin(&self, former: &[u8], new: &[u8]) -> Result<(), Problem> {
        self.put(&self.former, former)?;
        self.write(new)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<(), Problem> {
        self.put(&self.path, bytes)
    }

    pub fn settle(&self) -> Result<(), Problem> {
        let removed = disk::remove_if_present(&RealDisk, &self.former);
        let synced = removed.and_then(|()| RealDisk.sync_dir(disk::parent(&self.path)));
        synced.map_err(|error| cannot("remove", &self.former, &error))
    }

    pub fn unusable(&self, cause: &dyn std::fmt::Display, remedy: &str) -> Problem {
        Problem::new(Reason::BadCredentialFile, format_args!("{}: {cause}", self.path.display()), remedy)
    }

    /// With the owner and mode that the file has: the API server need not run as root.
    fn put(&self, path: &Path, bytes: &[u8]) -> Result<(), Problem> {
        let temporary = disk::temporary_path(&self.path);
        let put = || {
            let like = self.path.metadata()?;
            disk::remove_if_present(&RealDisk, &temporary)?;
            RealDisk.create(&temporary, bytes, 0o600)?;
            std::os::unix::fs::chown(&temporary, Some(like.uid()), Some(like.gid()))?;
            std::fs::set_permissions(&temporary, like.permissions())?;
            RealDisk.sync_file(&temporary)?;
            RealDisk.rename(&temporary, path)?;
            RealDisk.sync_dir(disk::parent(path))
        };
        put().map_err(|error| {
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
