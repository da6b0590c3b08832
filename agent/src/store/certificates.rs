//! The certificate files, laid out as the kubelet does: one dated file for each certificate and its key, and a
//! link to the current one.

use std::path::{Path, PathBuf};

use keylet_core::time::ClusterTime;
use keylet_kube::calendar;
use keylet_kube::pki::{CertifiedKey, KeyStore};
use keylet_platform::disk;

use super::error::{StoreError, cannot_write};
use super::state_file::StateFile;
use super::{PRIVATE, Store, StoredCertificate};

/// Precedes `.pem` in the name of a file whose key is in a TPM. A keylet that cannot read such a key then leaves the
/// file alone, where it would otherwise delete it as damaged.
const TPM_MARK: &str = ".tpm";

impl Store {
    /// The current certificate, or else the newest undamaged one; and its file, if the link should move there.
    pub(super) fn find_current(
        &self,
        state_file: &StateFile,
        damage: &mut Vec<String>,
    ) -> Result<(Option<CertifiedKey>, Option<PathBuf>), StoreError> {
        let link = self.layout.current();
        let mut read_errors = Vec::new();
        let bytes = self.read(&link, &mut read_errors)?;
        let current = bytes.as_ref().map(|bytes| CertifiedKey::from_pem(bytes));
        let mismatched = match current {
            Some(Ok(pair)) if !state_file.has_other_fingerprint(&pair) => return Ok((Some(pair), None)),
            Some(Ok(pair)) => Some(pair),
            _ => None,
        };
        let mut older = None;
        for (_, file) in self.dated_files()?.into_iter().rev() {
            if let Some(pair) = self.read_pair(&file)?.filter(|pair| !state_file.has_other_fingerprint(pair))
            {
                older = Some((pair, file));
                break;
            }
        }
        // After a read error the link stays, because the error may pass and the file behind it may be undamaged.
        let may_relink = read_errors.is_empty();
        damage.append(&mut read_errors);
        if may_relink && (bytes.is_some() || older.is_some() || self.disk.read_link(&link).is_ok()) {
            damage.push(format!("{} is missing or damaged", link.display()));
        }
        Ok(match older {
            Some((pair, file)) => (Some(pair), may_relink.then_some(file)),
            None => (mismatched, None),
        })
    }

    /// The certificate to keep beside `next`. An interrupted promotion may have made `next` current already.
    pub(super) fn predecessor(
        &self,
        state_file: &StateFile,
        next: &CertifiedKey,
    ) -> Result<Option<CertifiedKey>, StoreError> {
        let mut files = self.dated_files()?.into_iter().map(|(_, file)| file).chain([self.layout.current()]);
        while let Some(file) = files.next_back() {
            if let Some(pair) =
                self.read_pair(&file)?.filter(|pair| pair != next && !state_file.has_other_fingerprint(pair))
            {
                return Ok(Some(pair));
            }
        }
        Ok(None)
    }

    /// Finds or writes a dated file that holds `pair`, and syncs it.
    pub(super) fn ensure_dated_file(
        &self,
        pair: &CertifiedKey,
        now: ClusterTime,
    ) -> Result<PathBuf, StoreError> {
        let files = self.dated_files()?;
        for (_, file) in files.iter().rev() {
            if self.read_pair(file)?.as_ref() == Some(pair) {
                // An earlier attempt may have failed before its sync; the kubelet never syncs the directory.
                let synced =
                    self.disk.sync_file(file).and_then(|()| self.disk.sync_dir(&self.layout.cert_dir));
                return synced.map(|()| file.clone()).map_err(cannot_write(file));
            }
        }
        // A new name sorts after the others, even if the clock has gone back.
        let stamp = files.last().map_or(now.seconds(), |(last, _)| now.seconds().max(last + 1));
        let mark = if pair.key().store() == KeyStore::Tpm { TPM_MARK } else { "" };
        let file = self.layout.certificate_file(&format!("{}{mark}.pem", calendar::file_stamp(stamp)));
        self.write(&file, pair.to_pem().expose().as_bytes(), PRIVATE).map(|()| file)
    }

    /// The link is relative, so that the directory can be moved or mounted elsewhere.
    pub(super) fn link_current(&self, file: &Path) -> Result<(), StoreError> {
        let link = self.layout.current();
        disk::replace_link(&*self.disk, Path::new(file.file_name().unwrap_or_default()), &link)
            .map_err(cannot_write(&link))
    }

    /// Removes temporary files, and the dated files that are not in `keep`.
    pub(super) fn prune(
        &self,
        keep: &[PathBuf],
        state_file: &StateFile,
        current: &StoredCertificate,
    ) -> Result<(), StoreError> {
        let mut old = self.temporary_files()?;
        for (_, file) in self.dated_files()?.into_iter().filter(|(_, file)| !keep.contains(file)) {
            // The keys of other hardware are not this box's to delete.
            if !self.read_pair(&file)?.is_some_and(|pair| state_file.is_from_other_hardware(&pair, current)) {
                old.push(file);
            }
        }
        old.iter().try_for_each(|file| self.disk.remove(file).map_err(cannot_write(file)))
    }

    /// The dated files that hold a private key itself, other than those of other hardware.
    pub(super) fn file_keys(
        &self,
        state_file: &StateFile,
        current: &StoredCertificate,
    ) -> Result<Vec<PathBuf>, StoreError> {
        let is_own_file_key = |pair: CertifiedKey| {
            pair.key().store() == KeyStore::File && !state_file.is_from_other_hardware(&pair, current)
        };
        let mut files = Vec::new();
        for (_, file) in self.dated_files()? {
            if self.read_pair(&file)?.is_some_and(is_own_file_key) {
                files.push(file);
            }
        }
        Ok(files)
    }

    /// Removes dated files so that no power cut brings them back.
    pub(super) fn remove_for_good(&self, files: &[PathBuf]) -> Result<(), StoreError> {
        let remove =
            |file: &Path| self.disk.remove(file).and_then(|()| self.disk.sync_dir(&self.layout.cert_dir));
        files.iter().try_for_each(|file| remove(file).map_err(cannot_write(file)))
    }

    /// The dated files, oldest first, each with the time in its name.
    pub(super) fn dated_files(&self) -> Result<Vec<(i64, PathBuf)>, StoreError> {
        let stamp = |name: &str| {
            let stem = name.strip_prefix(self.layout.prefix)?.strip_prefix('-')?.strip_suffix(".pem")?;
            calendar::parse_file_stamp(stem.strip_suffix(TPM_MARK).unwrap_or(stem))
        };
        let dated = |name: String| Some((stamp(&name)?, self.layout.cert_dir.join(name)));
        let mut files: Vec<_> = self.list_cert_dir()?.into_iter().filter_map(dated).collect();
        files.sort_unstable();
        Ok(files)
    }

    /// Temporary files of writes that a crash cut short. They may hold a key.
    pub(super) fn temporary_files(&self) -> Result<Vec<PathBuf>, StoreError> {
        let is_ours =
            |name: &String| name.starts_with(&format!(".{}-", self.layout.prefix)) && name.ends_with(".new");
        Ok(self
            .list_cert_dir()?
            .into_iter()
            .filter(is_ours)
            .map(|name| self.layout.cert_dir.join(name))
            .collect())
    }

    fn read_pair(&self, file: &Path) -> Result<Option<CertifiedKey>, StoreError> {
        Ok(self.read(file, &mut Vec::new())?.and_then(|bytes| CertifiedKey::from_pem(&bytes).ok()))
    }
}
