//! Unix and TCP sockets: listening, finding the user at the other end, and keep-alive.

use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{Mode, OFlags};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType, sockopt};

/// Listens on a Unix socket that only this user, and `group` if given, may use. A stale socket file is
/// replaced.
pub fn listen(path: &Path, group: Option<u32>) -> io::Result<UnixListener> {
    if fs::symlink_metadata(path).is_ok_and(|existing| existing.file_type().is_socket())
        && connect(path).is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused)
    {
        fs::remove_file(path)?;
    }
    let socket = unix_socket()?;
    by_short_path(path, |path| Ok(rustix::net::bind(&socket, &SocketAddrUnix::new(path)?)?))?;
    // Nobody can connect before `listen`, so the mode is right before it matters.
    if group.is_some() {
        std::os::unix::fs::chown(path, None, group)?;
    }
    fs::set_permissions(path, Permissions::from_mode(if group.is_some() { 0o660 } else { 0o600 }))?;
    rustix::net::listen(&socket, 128)?;
    Ok(socket.into())
}

/// Connects to a Unix socket, however long its path is.
pub fn connect(path: &Path) -> io::Result<UnixStream> {
    by_short_path(path, |path| connect_to(&SocketAddrUnix::new(path)?))
}

/// Connects to a Unix socket in the abstract namespace.
pub fn connect_abstract(name: &str) -> io::Result<UnixStream> {
    connect_to(&SocketAddrUnix::new_abstract_name(name.as_bytes())?)
}

/// Fails with `WouldBlock` if the listener's queue stays full for ten seconds, as when its process is stopped.
fn connect_to(address: &SocketAddrUnix) -> io::Result<UnixStream> {
    let socket = unix_socket()?;
    sockopt::set_socket_timeout(&socket, sockopt::Timeout::Send, Some(Duration::from_secs(10)))?;
    rustix::net::connect(&socket, address)?;
    Ok(socket.into())
}

fn unix_socket() -> io::Result<OwnedFd> {
    Ok(rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?)
}

/// Calls `use_path` with a path that fits a socket address's 107 bytes. A longer one is reached through a
/// descriptor of its directory.
fn by_short_path<T>(path: &Path, use_path: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let Some(name) = path.file_name().filter(|_| path.as_os_str().len() > 107) else { return use_path(path) };
    let dir = rustix::fs::open(crate::disk::parent(path), OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    use_path(&PathBuf::from(format!("/proc/self/fd/{}", dir.as_raw_fd())).join(name))
}

/// Returns the user id of the process at the other end of a Unix socket.
pub fn unix_peer(stream: &UnixStream) -> io::Result<u32> {
    Ok(sockopt::socket_peercred(stream)?.uid.as_raw())
}

/// Returns the user id that owns the other end of a loopback TCP connection, if `/proc/net` shows it.
pub fn tcp_peer(stream: &TcpStream) -> Option<u32> {
    let (ours, theirs) = (stream.local_addr().ok()?, stream.peer_addr().ok()?);
    ["/proc/net/tcp", "/proc/net/tcp6"].into_iter().find_map(|table| {
        BufReader::new(File::open(table).ok()?)
            .lines()
            .map_while(Result::ok)
            .find_map(|row| owner(&row, theirs, ours))
    })
}

/// Returns the user id in a row of `/proc/net/tcp`, if the row is for this connection.
fn owner(row: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    let fields: Vec<_> = row.split_ascii_whitespace().collect();
    let [_, from, to, _, _, _, _, user, _, inode, ..] = fields[..] else { return None };
    // A socket that its process has closed has no inode, and is listed as root's.
    (inode != "0" && table_address(from)? == local && table_address(to)? == remote)
        .then(|| user.parse().ok())?
}

/// Parses an address of `/proc/net/tcp`, which is printed as 32-bit words in the machine's byte order.
fn table_address(text: &str) -> Option<SocketAddr> {
    let (address, port) = text.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..address.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(address.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let address = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(four) => IpAddr::from(four),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?).to_canonical(),
    };
    Some(SocketAddr::new(address, u16::from_str_radix(port, 16).ok()?))
}

/// Turns on `TCP_NODELAY` and keep-alive, so that small writes go at once and a vanished peer is noticed
/// within minutes.
pub fn set_tcp_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    sockopt::set_socket_keepalive(stream, true)?;
    sockopt::set_tcp_keepidle(stream, Duration::from_secs(120))?;
    sockopt::set_tcp_keepintvl(stream, Duration::from_secs(15))?;
    Ok(sockopt::set_tcp_keepcnt(stream, 4)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tcp_peer_is_known_only_while_it_holds_its_socket() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (server, _) = listener.accept().unwrap();
        assert_eq!(tcp_peer(&server), Some(crate::account::user_id()));
        drop(client);
        // A child that another test has just forked may hold the socket for a moment.
        io::Read::read(&mut &server, &mut [0]).map(|length| assert_eq!(length, 0)).unwrap();
        assert_eq!(tcp_peer(&server), None);
    }
}
