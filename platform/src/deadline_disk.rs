//! The machine's file systems, for a process that must not hang on somebody else's file.

use std::ffi::OsString;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::disk::{self, Disk, Metadata, RealDisk};
use crate::thread;

/// A [`RealDisk`] on which looking at a file fails, rather than hangs, if it is a silent pipe or on a dead mount.
///
/// Writes have no deadline, because one that is given up may still take effect.
#[derive(Default)]
pub struct DeadlineDisk {
    /// Files under these are waited for however slow their disk is, since an error there counts as damage.
    pub own_dirs: Vec<PathBuf>,
    /// How long a pipe or a device may be silent.
    pub pipe_wait: Duration,
}

impl DeadlineDisk {
    fn look<T: Send + 'static>(
        &self,
        path: &Path,
        look: impl FnOnce(&Path) -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        if self.own_dirs.iter().any(|dir| path.starts_with(dir)) {
            return look(path);
        }
        let owned = path.to_owned();
        thread::with_deadline(path, move || look(&owned))
    }
}

impl Disk for DeadlineDisk {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        let pipe_wait = self.pipe_wait;
        self.look(path, move |path| disk::read_file(path, limit, Some(pipe_wait)))
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        self.look(path, |path| RealDisk.metadata(path))
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        RealDisk.read_link(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        RealDisk.list(dir)
    }

    fn create(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        RealDisk.create(path, bytes, mode)
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        RealDisk.create_dir(path, mode)
    }

    fn symlink(&self, target: &Path, path: &Path) -> io::Result<()> {
        RealDisk.symlink(target, path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        RealDisk.rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        RealDisk.remove(path)
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        RealDisk.sync_file(path)
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        RealDisk.sync_dir(dir)
    }

    fn share_with_group(&self, path: &Path, group: u32) -> io::Result<()> {
        RealDisk.share_with_group(path, group)
    }

    fn check_writable(&self, dir: &Path) -> io::Result<()> {
        RealDisk.check_writable(dir)
    }

    fn check_links_and_modes(&self, dir: &Path) -> io::Result<()> {
        RealDisk.check_links_and_modes(dir)
    }

    fn is_volatile(&self, dir: &Path) -> bool {
        RealDisk.is_volatile(dir)
    }
}
