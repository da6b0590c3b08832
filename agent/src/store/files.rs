//! Reading and writing one file on a disk that cannot be relied on.

use std::io::{self, ErrorKind};
use std::path::Path;

use keylet_core::limits;
use keylet_platform::disk;
use zeroize::Zeroizing;

use super::{Store, StoreError, cannot_write};

impl Store {
    /// `None` if the file is missing, or lost to a disk error, which is noted in `damage`.
    pub(super) fn read(
        &self,
        path: &Path,
        damage: &mut Vec<String>,
    ) -> Result<Option<Zeroizing<Vec<u8>>>, StoreError> {
        self.insist(path, damage, &mut || self.disk.read(path, limits::FILE_BYTES).map(Zeroizing::new))
    }

    /// Gives a file up only if it fails while its directory answers. If that fails too, the disk is away
    /// and may come back, and to go on without the file would be to overwrite it later.
    pub(super) fn insist<T>(
        &self,
        path: &Path,
        damage: &mut Vec<String>,
        attempt: &mut dyn FnMut() -> io::Result<T>,
    ) -> Result<Option<T>, StoreError> {
        let unreadable = |cause| StoreError::Read { path: path.to_owned(), cause };
        let mut result = attempt();
        if result.as_ref().is_err_and(|cause| cause.kind() != ErrorKind::NotFound) {
            self.require_answer(path).map_err(unreadable)?;
            result = persist(attempt);
        }
        match result {
            Ok(value) => Ok(Some(value)),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) if is_damage(&cause) => {
                self.require_answer(path).map_err(unreadable)?;
                damage.push(format!("{}: {cause}", path.display()));
                Ok(None)
            }
            Err(cause) => Err(unreadable(cause)),
        }
    }

    /// Leaves a file alone that already holds `bytes`, but for making sure that it is durable.
    pub(super) fn write(&self, path: &Path, bytes: &[u8], mode: u32) -> Result<(), StoreError> {
        let (disk, dir) = (&*self.disk, disk::parent(path));
        let written = match disk.read(path, limits::FILE_BYTES).map(Zeroizing::new) {
            Ok(old) if *old == bytes => disk.sync_file(path).and_then(|()| disk.sync_dir(dir)),
            Ok(_) => disk::replace_file(disk, path, bytes, mode),
            Err(_) => self.ensure_dir(dir).and_then(|()| disk::replace_file(disk, path, bytes, mode)),
        };
        written.map_err(cannot_write(path))
    }

    /// A directory that exists need not be durable: whoever made it may have stopped before the sync.
    fn ensure_dir(&self, dir: &Path) -> io::Result<()> {
        disk::ensure_dir(&*self.disk, dir, 0o700)?;
        // It was made sure of before the first certificate, and a fault far above must not stop a renewal.
        if self.disk.read_link(&self.layout.current()).is_ok() {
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
            .map_or(Ok(()), Err)
    }

    fn require_answer(&self, file: &Path) -> io::Result<()> {
        match persist(&mut || self.disk.list(disk::parent(file))) {
            Err(error) if error.kind() != ErrorKind::NotFound && is_damage(&error) => Err(error),
            _ => Ok(()),
        }
    }
}

pub(super) fn persist<T>(attempt: &mut dyn FnMut() -> io::Result<T>) -> io::Result<T> {
    (1..limits::READ_ATTEMPTS).fold(attempt(), |result, _| match result {
        Err(error) if error.kind() != ErrorKind::NotFound => attempt(),
        result => result,
    })
}

/// Whether an error is the file's own, rather than this process's or its user's.
pub(super) fn is_damage(error: &io::Error) -> bool {
    const OUT_OF_DESCRIPTORS: [Option<i32>; 2] = [Some(23), Some(24)];
    !matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::NotADirectory | ErrorKind::OutOfMemory)
        && !OUT_OF_DESCRIPTORS.contains(&error.raw_os_error())
}
