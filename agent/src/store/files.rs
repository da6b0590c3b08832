//! Reading and writing single files on a disk that may return errors or lose power.

use std::io::{self, ErrorKind};
use std::path::Path;
use std::sync::PoisonError;

use keylet_core::limits;
use keylet_platform::disk;
use zeroize::Zeroizing;

use super::error::{StoreError, cannot_write};
use super::{PRIVATE, Store, format};

impl Store {
    /// `None` if the file is missing, or lost to a disk error, which is noted in `damage`.
    pub(super) fn read(
        &self,
        path: &Path,
        damage: &mut Vec<String>,
    ) -> Result<Option<Zeroizing<Vec<u8>>>, StoreError> {
        self.read_with(path, damage, &mut || self.disk.read(path, limits::FILE_BYTES).map(Zeroizing::new))
    }

    /// Runs `attempt`, which reads `path`, and repeats it after an error. The result is as for [`Store::read`].
    ///
    /// A file counts as lost only if its directory can still be listed. Otherwise the whole disk is unavailable
    /// and may come back, and to go on without the file would mean overwriting it later.
    pub(super) fn read_with<T>(
        &self,
        path: &Path,
        damage: &mut Vec<String>,
        attempt: &mut dyn FnMut() -> io::Result<T>,
    ) -> Result<Option<T>, StoreError> {
        let unreadable = |cause| StoreError::Read { path: path.to_owned(), cause };
        let mut result = attempt();
        if result.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::NotFound) {
            self.check_directory(path).map_err(unreadable)?;
            result = retry_io(attempt);
        }
        match result {
            Ok(value) => Ok(Some(value)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) if is_damage(&cause) => {
                self.check_directory(path).map_err(unreadable)?;
                damage.push(format!("{}: {cause}", path.display()));
                Ok(None)
            }
            Err(cause) => Err(unreadable(cause)),
        }
    }

    /// Replaces a file atomically. If it already holds `bytes`, it is only synced.
    pub(super) fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<(), StoreError> {
        self.write_unless(<[u8]>::eq, path, bytes, mode)
    }

    /// Replaces a private JSON file atomically. If it already means the same, it is only synced: another version
    /// of keylet may have put the same members in another order.
    pub(super) fn write_json(&self, path: &Path, json: String) -> Result<(), StoreError> {
        self.write_unless(format::is_same_json, path, Zeroizing::new(json).as_bytes(), PRIVATE)
    }

    fn write_unless(
        &self,
        is_same: fn(&[u8], &[u8]) -> bool,
        path: &Path,
        bytes: &[u8],
        mode: u32,
    ) -> Result<(), StoreError> {
        let (disk, dir) = (&*self.disk, disk::parent(path));
        let written = match disk.read(path, limits::FILE_BYTES).map(Zeroizing::new) {
            Ok(old) if is_same(&old, bytes) => disk.sync_file(path).and_then(|()| disk.sync_dir(dir)),
            Ok(_) => disk::replace_file(disk, path, bytes, mode),
            Err(_) => self.ensure_dir(dir).and_then(|()| disk::replace_file(disk, path, bytes, mode)),
        };
        written.map_err(cannot_write(path))
    }

    /// Creates `dir` and syncs its ancestors, even if it exists: whoever made it may have stopped before the sync.
    fn ensure_dir(&self, dir: &Path) -> io::Result<()> {
        let mut synced = self.synced_dir.lock().unwrap_or_else(PoisonError::into_inner);
        disk::ensure_dir(&*self.disk, dir, 0o700).inspect_err(|_| synced.clear())?;
        // The ancestors were synced before the first certificate, and an error in one must not stop a renewal.
        if synced.starts_with(dir) || self.disk.read_link(&self.layout.current()).is_ok() {
            return Ok(());
        }
        let above = dir.ancestors().skip(1).filter(|above| !above.as_os_str().is_empty());
        let is_not_ours = |error: &io::Error| {
            matches!(
                error.kind(),
                ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem | ErrorKind::Unsupported
            )
        };
        above
            .filter_map(|above| self.disk.sync_dir(above).err())
            .find(|error| !is_not_ours(error))
            .map_or(Ok(()), Err)?;
        *synced = dir.to_owned();
        Ok(())
    }

    /// Fails if a certificate could not be made the current one, so that none is requested. A link that is there
    /// shows that it could.
    pub(super) fn check_file_system(&self) -> Result<(), StoreError> {
        let dir = &self.layout.cert_dir;
        if self.disk.read_link(&self.layout.current()).is_ok() {
            return Ok(());
        }
        // Making the directory may fail for the same lack, and the check says more.
        let made = self.ensure_dir(dir);
        match self.disk.check_links_and_modes(dir) {
            Err(error) if error.kind() == ErrorKind::Unsupported => Err(error),
            _ => made,
        }
        .map_err(cannot_write(dir))
    }

    /// The names in the certificates' directory, or none if it does not exist.
    pub(super) fn list_cert_dir(&self) -> Result<Vec<String>, StoreError> {
        match retry_io(&mut || self.disk.list(&self.layout.cert_dir)) {
            Ok(list_cert_dir) => {
                Ok(list_cert_dir.into_iter().filter_map(|name| name.into_string().ok()).collect())
            }
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(Vec::new()),
            Err(cause) => Err(StoreError::Read { path: self.layout.cert_dir.clone(), cause }),
        }
    }

    /// Fails if the directory of `file` has an I/O error too.
    fn check_directory(&self, file: &Path) -> io::Result<()> {
        match retry_io(&mut || self.disk.list(disk::parent(file))) {
            Err(error) if error.kind() != ErrorKind::NotFound && is_damage(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

/// Repeats `attempt` a few times, without waiting, until it succeeds or finds the file missing.
pub(super) fn retry_io<T>(attempt: &mut dyn FnMut() -> io::Result<T>) -> io::Result<T> {
    (1..limits::READ_ATTEMPTS).fold(attempt(), |result, _| match result {
        Err(error) if error.kind() != ErrorKind::NotFound => attempt(),
        result => result,
    })
}

/// Whether an error means that the file is damaged, rather than that this process lacks a permission or resource.
pub(super) fn is_damage(error: &io::Error) -> bool {
    const OUT_OF_DESCRIPTORS: [Option<i32>; 2] = [Some(23), Some(24)];
    !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotADirectory | ErrorKind::OutOfMemory)
        && !OUT_OF_DESCRIPTORS.contains(&error.raw_os_error())
}
