//! `kubelet-client-next.json`: the key of the outstanding CSR, and its certificate until that is proven to work.

use std::path::PathBuf;

use keylet_core::schedule::Validity;
use keylet_kube::json;
use keylet_kube::pki::{Certificate, CertifiedKey, PrivateKey};
use keylet_platform::disk;
use keylet_platform::machine::Serial;
use serde::{Deserialize, Serialize};

use super::Store;
use super::error::{StoreError, cannot_write};
use super::format::{self, StoredSerial};
use super::member::{Member, UnknownMembers};

/// The key of the next certificate. It is on disk before its CSR is sent, so a restart resumes the same CSR.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PendingKey {
    pub key: PrivateKey,
    /// The certificate that was issued for the key, and has not yet been seen to work.
    pub candidate: Option<(CertifiedKey, Validity)>,
    /// The machine on which the key was made. A copy of the disk in another machine must not use the key.
    pub hardware: Option<Serial>,
}

/// The contents of the pending key's file.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PendingFile {
    #[serde(skip_serializing_if = "Member::is_absent")]
    version: Member<i64>,
    key: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    hardware: Member<StoredSerial>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    certificate: Member<String>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    issued_at_millis: Member<i64>,
    #[serde(skip_serializing_if = "Member::is_absent")]
    capped: Member<bool>,
    #[serde(flatten)]
    unknown: UnknownMembers,
}

impl PendingFile {
    fn key(&self) -> Option<PrivateKey> {
        PrivateKey::from_pem(self.key.get()?.as_bytes()).ok()
    }

    fn to_pending_key(&self) -> Option<PendingKey> {
        let key = self.key()?;
        // A damaged certificate is ignored, because it can be fetched again.
        let chain = self.certificate.get().and_then(|pem| Certificate::chain_from_pem(pem.as_bytes()).ok());
        let candidate = chain.and_then(|chain| CertifiedKey::new(chain, key.clone()).ok()).map(|pair| {
            let validity = format::validity(&pair, &self.issued_at_millis, &self.capped);
            (pair, validity)
        });
        Some(PendingKey { key, candidate, hardware: self.hardware.to_serial() })
    }
}

impl Store {
    /// Stores `pending` in place of any other pending key.
    pub fn save_pending(&self, pending: &PendingKey) -> Result<(), StoreError> {
        let _guard = self.lock();
        let mut file = self.read_pending_file(&mut Vec::new())?.unwrap_or_default();
        if file.key().as_ref() != Some(&pending.key) {
            self.check_file_system()?;
            self.set_aside_if_newer(&file)?;
            file = PendingFile {
                version: format::version_for(&pending.key, &Member::Absent),
                ..PendingFile::default()
            };
        }
        file.key = Member::Present(pending.key.to_pem().expose().to_owned());
        file.hardware.set_serial(pending.hardware.as_ref());
        if let Some((pair, validity)) = &pending.candidate {
            file.certificate = Member::Present(pair.chain_pem());
            file.issued_at_millis = Member::Present(validity.issued_at.0);
            file.capped = validity.capped.then_some(true).into();
        }
        self.write_json(&self.layout.pending(), json::to_pretty(&file))
    }

    pub(super) fn read_pending(&self, damage: &mut Vec<String>) -> Result<Option<PendingKey>, StoreError> {
        let Some(file) = self.read_pending_file(damage)? else { return Ok(None) };
        let pending = file.to_pending_key();
        if pending.is_none() && format::newer_version(&file.version).is_none() {
            damage.push(format!("{} is damaged", self.layout.pending().display()));
        }
        Ok(pending)
    }

    /// Removes the pending key's file if it holds `key`.
    pub(super) fn discard_pending_for(&self, key: &PrivateKey) -> Result<(), StoreError> {
        let path = self.layout.pending();
        let file = self.read_pending_file(&mut Vec::new())?.unwrap_or_default();
        if file.key().as_ref() == Some(key) {
            self.set_aside_if_newer(&file)?;
            disk::remove_if_present(&*self.disk, &path).map_err(cannot_write(&path))?;
        }
        Ok(())
    }

    /// The pending keys of newer versions that have been set aside.
    pub(super) fn set_aside_files(&self) -> Result<Vec<PathBuf>, StoreError> {
        let start = format!("{}-next.v", self.layout.prefix);
        let is_set_aside = |name: &String| name.starts_with(&start) && name.ends_with(".json");
        let names = self.list_cert_dir()?.into_iter().filter(is_set_aside);
        Ok(names.map(|name| self.layout.cert_dir.join(name)).collect())
    }

    /// A file that is not a JSON object reads as an empty one.
    fn read_pending_file(&self, damage: &mut Vec<String>) -> Result<Option<PendingFile>, StoreError> {
        Ok(self
            .read(&self.layout.pending(), damage)?
            .map(|bytes| json::from_bytes(&bytes).unwrap_or_default()))
    }

    /// A newer keylet's file may hold more than this version can see, so it is renamed and never destroyed.
    fn set_aside_if_newer(&self, file: &PendingFile) -> Result<(), StoreError> {
        let Some(version) = format::newer_version(&file.version) else { return Ok(()) };
        let aside = self.layout.certificate_file(&format!("next.v{version}.json"));
        self.disk.rename(&self.layout.pending(), &aside).map_err(cannot_write(&aside))
    }
}
