//! The way to the TPM: a character device such as `/dev/tpmrm0`, or the Unix socket of swtpm.

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::commands::{Tpm, Transport};
use super::error::TpmError;
use super::wire::Reader;
use crate::thread::lock;

/// Linux's resource manager, through which programs share the first TPM.
pub const DEFAULT_DEVICE: &str = "/dev/tpmrm0";
/// The largest reply that Linux passes on.
const REPLY_BYTES: usize = 4096;

static DEVICE: Mutex<Option<PathBuf>> = Mutex::new(None);
/// Held while the TPM is open, since without a resource manager it serves one client at a time.
static IN_USE: Mutex<()> = Mutex::new(());

/// Chooses the TPM of this process.
pub fn set_device(path: &Path) {
    *lock(&DEVICE) = Some(path.to_owned());
}

/// The TPM of this process.
pub fn device() -> PathBuf {
    lock(&DEVICE).clone().unwrap_or_else(|| DEFAULT_DEVICE.into())
}

struct Device {
    path: PathBuf,
    fd: OwnedFd,
    _in_use: MutexGuard<'static, ()>,
}

impl Tpm {
    /// Opens the TPM of this process, for one operation.
    pub fn open() -> Result<Self, TpmError> {
        let (path, _in_use) = (device(), lock(&IN_USE));
        let fd = open(&path).map_err(|errno| failure(&path, errno))?;
        Ok(Self::over(Box::new(Device { path, fd, _in_use })))
    }
}

fn open(path: &Path) -> Result<OwnedFd, Errno> {
    match FileType::from_raw_mode(rustix::fs::stat(path)?.st_mode) {
        FileType::CharacterDevice => {
            let flags = OFlags::RDWR | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
            rustix::fs::open(path, flags, Mode::empty())
        }
        FileType::Socket => {
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let socket = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags, None)?;
            rustix::net::connect(&socket, &SocketAddrUnix::new(path)?).map(|()| socket)
        }
        // A command would overwrite the start of a file or a disk.
        _ => Err(Errno::INVAL),
    }
}

impl Transport for Device {
    fn exchange(&mut self, command: &[u8], timeout: Duration) -> Result<Vec<u8>, TpmError> {
        let failed = |errno| failure(&self.path, errno);
        // A device takes a command in one write, and a socket's buffer holds far more than one.
        rustix::io::write(&self.fd, command).map_err(failed)?;
        let (mut reply, mut length) = (vec![0; REPLY_BYTES], 0);
        let timeout = Timespec { tv_sec: timeout.as_secs().cast_signed(), tv_nsec: 0 };
        loop {
            let poll = || rustix::event::poll(&mut [PollFd::new(&self.fd, PollFlags::IN)], Some(&timeout));
            if rustix::io::retry_on_intr(poll).map_err(failed)? == 0 {
                return Err(TpmError::Busy);
            }
            match rustix::io::read(&self.fd, &mut reply[length..]).map_err(failed)? {
                0 if length == 0 => return Err(failed(Errno::CONNRESET)),
                0 => return Err(TpmError::BadReply),
                count => length += count,
            }
            let size = Reader(reply.get(2..length).unwrap_or_default()).u32();
            if size.is_ok_and(|size| size as usize <= length) {
                reply.truncate(length);
                return Ok(reply);
            }
        }
    }
}

fn failure(device: &Path, errno: Errno) -> TpmError {
    match errno {
        Errno::BUSY | Errno::AGAIN | Errno::TIME => TpmError::Busy,
        _ => TpmError::Unavailable { device: device.to_owned(), cause: errno.kind() },
    }
}
