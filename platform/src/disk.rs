//! Writing files so that they survive a power cut. The file system is a trait, so that a test can make it fail.

use std::ffi::OsString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::Errno;

/// The operations of a file system. Nothing is durable until it has been synced: a file's bytes by
/// `sync_file`, and its name by `sync_dir`.
pub trait Disk: Send + Sync {
    /// Follows links. Fails with `FileTooLarge` past `limit` bytes.
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>>;
    /// Fails with `InvalidInput` for anything but a link.
    fn read_link(&self, path: &Path) -> io::Result<PathBuf>;
    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>>;
    /// Makes a new file; fails if the name exists.
    fn create(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()>;
    /// Makes one directory; fails if the name exists.
    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()>;
    fn symlink(&self, target: &Path, path: &Path) -> io::Result<()>;
    fn rename(&self, from: &Path, to: &Path) -> io::Result<()>;
    fn remove(&self, path: &Path) -> io::Result<()>;
    fn sync_file(&self, path: &Path) -> io::Result<()>;
    fn sync_dir(&self, dir: &Path) -> io::Result<()>;
    /// Follows links.
    fn metadata(&self, path: &Path) -> io::Result<Metadata>;
    /// Gives a file to `group`, and only then lets that group read it.
    fn share_with_group(&self, path: &Path, group: u32) -> io::Result<()>;
    /// Fails as making a file in `dir` would, but writes nothing.
    fn check_writable(&self, dir: &Path) -> io::Result<()>;
    /// Fails with `Unsupported` if `dir` cannot hold symbolic links and private files, as on FAT.
    fn check_links_and_modes(&self, dir: &Path) -> io::Result<()>;
    /// Whether `dir` lives in memory, and so is empty after a boot.
    fn is_volatile(&self, dir: &Path) -> bool;
}

/// The size and permissions of a file.
#[derive(Clone, Copy, Debug)]
pub struct Metadata {
    pub len: u64,
    pub mode: u32,
    pub group: u32,
}

/// Gives `path` new contents, durably. After a crash it holds the old ones or the new, whole.
pub fn replace_file(disk: &dyn Disk, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
    replace(disk, path, &|temporary| {
        disk.create(temporary, bytes, mode).and_then(|()| disk.sync_file(temporary))
    })
}

/// As [`replace_file`], for its owner and any `group` alone. No other group can read it at any moment.
pub fn replace_private_file(
    disk: &dyn Disk,
    path: &Path,
    bytes: &[u8],
    group: Option<u32>,
) -> io::Result<()> {
    replace(disk, path, &|temporary| {
        disk.create(temporary, bytes, 0o600)?;
        group.map_or(Ok(()), |group| disk.share_with_group(temporary, group))?;
        disk.sync_file(temporary)
    })
}

/// Points the link `path` at `target`, durably. It is never missing in between.
pub fn replace_link(disk: &dyn Disk, target: &Path, path: &Path) -> io::Result<()> {
    replace(disk, path, &|temporary| disk.symlink(target, temporary))
}

/// Makes `dir` and its missing parents, durably.
pub fn ensure_dir(disk: &dyn Disk, dir: &Path, mode: u32) -> io::Result<()> {
    let made = match (disk.create_dir(dir, mode), dir.parent()) {
        (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
            ensure_dir(disk, parent, 0o755).and_then(|()| disk.create_dir(dir, mode))
        }
        (made, _) => made,
    };
    match made {
        Ok(()) => disk.sync_dir(parent(dir)),
        Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
        Err(error) => Err(error),
    }
}

/// Removes a file or link. One that is not there is no error.
pub fn remove_if_present(disk: &dyn Disk, path: &Path) -> io::Result<()> {
    match disk.remove(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        result => result,
    }
}

/// The directory that holds `path`.
pub fn parent(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Where the next contents of `path` are prepared. One fixed name, so that crashes leave no pile.
pub fn temporary_path(path: &Path) -> PathBuf {
    let mut name = OsString::from(".");
    name.push(path.file_name().unwrap_or_default());
    name.push(".new");
    path.with_file_name(name)
}

fn replace(disk: &dyn Disk, path: &Path, prepare: &dyn Fn(&Path) -> io::Result<()>) -> io::Result<()> {
    let temporary = temporary_path(path);
    remove_if_present(disk, &temporary)?;
    if let Err(error) = prepare(&temporary).and_then(|()| disk.rename(&temporary, path)) {
        // The first error is the one that explains; a leftover goes at the next attempt.
        let _ = disk.remove(&temporary);
        return Err(error);
    }
    disk.sync_dir(parent(path))
}

/// Reads `source` to its end, and fails with `FileTooLarge` past `limit` bytes. `size` is what to expect, or 0 where that is not known.
pub fn read_at_most(source: impl Read, size: usize, limit: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if size <= limit {
        bytes.reserve_exact(size + 1);
        source.take(limit as u64 + 1).read_to_end(&mut bytes)?;
    }
    if size.max(bytes.len()) > limit {
        return Err(io::Error::new(
            ErrorKind::FileTooLarge,
            format!("it is over the limit of {} KiB", limit / 1024),
        ));
    }
    Ok(bytes)
}

/// Reads a file as [`Disk::read`] does. A pipe or a device may be silent for `pipe_wait`, or else for any time.
pub(crate) fn read_file(path: &Path, limit: usize, pipe_wait: Option<Duration>) -> io::Result<Vec<u8>> {
    // Without NONBLOCK, opening a pipe that nobody writes to would hang for ever.
    let file = File::options().read(true).custom_flags(OFlags::NONBLOCK.bits() as i32).open(path)?;
    let size = usize::try_from(file.metadata()?.len()).unwrap_or(usize::MAX);
    read_at_most(Waiting { file, deadline: pipe_wait.map(|wait| Instant::now() + wait) }, size, limit)
}

/// A file that was opened without blocking, and whose reads wait for data until `deadline`.
struct Waiting {
    file: File,
    deadline: Option<Instant>,
}

impl Read for Waiting {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match self.file.read(buffer) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                result => return result,
            }
            let left = self.deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| Timespec::try_from(left).ok());
            if poll(&mut [PollFd::new(&self.file, PollFlags::IN)], left.as_ref())? == 0 {
                return Err(io::Error::other("it is a pipe or a device, and has not come to an end"));
            }
        }
    }
}

/// Whether a file system has refused an operation that it does not have.
fn is_unsupported(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::PERM | Errno::NOSYS | Errno::OPNOTSUPP))
}

/// The machine's own file systems.
pub struct RealDisk;

impl Disk for RealDisk {
    fn read(&self, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
        read_file(path, limit, None)
    }

    fn read_link(&self, path: &Path) -> io::Result<PathBuf> {
        fs::read_link(path)
    }

    fn list(&self, dir: &Path) -> io::Result<Vec<OsString>> {
        fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name())).collect()
    }

    fn create(&self, path: &Path, bytes: &[u8], mode: u32) -> io::Result<()> {
        let mut file = File::options().write(true).create_new(true).mode(mode & 0o700).open(path)?;
        // The umask has no say.
        file.set_permissions(Permissions::from_mode(mode))?;
        file.write_all(bytes)
    }

    fn create_dir(&self, path: &Path, mode: u32) -> io::Result<()> {
        fs::DirBuilder::new().mode(mode).create(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode))
    }

    fn symlink(&self, target: &Path, path: &Path) -> io::Result<()> {
        std::os::unix::fs::symlink(target, path)
    }

    fn rename(&self, from: &Path, to: &Path) -> io::Result<()> {
        fs::rename(from, to)
    }

    fn remove(&self, path: &Path) -> io::Result<()> {
        fs::remove_file(path)
    }

    fn sync_file(&self, path: &Path) -> io::Result<()> {
        File::open(path)?.sync_all()
    }

    fn sync_dir(&self, dir: &Path) -> io::Result<()> {
        match File::open(dir)?.sync_all() {
            // Some file systems have no such operation.
            Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(()),
            result => result,
        }
    }

    fn metadata(&self, path: &Path) -> io::Result<Metadata> {
        fs::metadata(path).map(|file| Metadata { len: file.len(), mode: file.mode(), group: file.gid() })
    }

    fn share_with_group(&self, path: &Path, group: u32) -> io::Result<()> {
        std::os::unix::fs::lchown(path, None, Some(group))?;
        fs::set_permissions(path, Permissions::from_mode(0o640))
    }

    fn check_writable(&self, dir: &Path) -> io::Result<()> {
        rustix::fs::access(dir, rustix::fs::Access::WRITE_OK | rustix::fs::Access::EXEC_OK)?;
        let stats = rustix::fs::statvfs(dir)?;
        let free = if rustix::process::geteuid().is_root() { stats.f_bfree } else { stats.f_bavail };
        if stats.f_blocks > 0 && free == 0 { Err(Errno::NOSPC.into()) } else { Ok(()) }
    }

    fn check_links_and_modes(&self, dir: &Path) -> io::Result<()> {
        let probe = temporary_path(&dir.join("probe"));
        let attempt = |lacking, make: &dyn Fn() -> io::Result<bool>| {
            remove_if_present(self, &probe)?;
            let result = make();
            remove_if_present(self, &probe)?;
            match result {
                Ok(true) => Ok(()),
                Err(error) if !is_unsupported(&error) => Err(error),
                _ => Err(io::Error::new(ErrorKind::Unsupported, lacking)),
            }
        };
        attempt("its file system has no symbolic links", &|| {
            self.symlink(Path::new("."), &probe).map(|()| true)
        })?;
        attempt("its file system cannot keep a file private", &|| {
            self.create(&probe, &[], 0o600)?;
            Ok(self.metadata(&probe)?.mode & 0o077 == 0)
        })
    }

    fn is_volatile(&self, dir: &Path) -> bool {
        crate::volatile::is_volatile(dir)
    }
}

/// An exclusive `flock` on a directory, held until it is dropped or the process ends. It works on a read-only disk too.
pub struct DirLock(File, PathBuf);

impl DirLock {
    /// `false` once another directory has taken its path.
    pub fn is_in_place(&self) -> bool {
        let identity = |found: fs::Metadata| (found.dev(), found.ino());
        self.1
            .metadata()
            .map(identity)
            .ok()
            .is_none_or(|there| self.0.metadata().map(identity).is_ok_and(|held| held == there))
    }

    /// `None` if another process holds it.
    pub fn try_take(dir: &Path) -> io::Result<Option<Self>> {
        let file = File::open(dir)?;
        match rustix::fs::flock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(Self(file, dir.to_owned()))),
            Err(Errno::WOULDBLOCK) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
