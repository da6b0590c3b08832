//! Word from the kernel that a way out of the box may have opened.

use std::io;
use std::os::fd::OwnedFd;

use async_io::Async;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// The multicast groups for links, IPv4 and IPv6 addresses, and IPv4 and IPv6 routes.
const GROUPS: u32 = 0x1 | 0x10 | 0x100 | 0x40 | 0x400;
const NEW_LINK: u16 = 16;
const NEW_ADDRESS: u16 = 20;
const NEW_ROUTE: u16 = 24;
const HEADER_BYTES: usize = 16;
const LINK_RUNNING: u32 = 0x40;

pub struct NetworkChanges(Async<OwnedFd>);

impl NetworkChanges {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        Async::new_nonblocking(socket).map(Self)
    }

    /// Waits until a link comes up, or an address or route is added.
    pub async fn next(&self) -> io::Result<()> {
        // A notice is one message, and its start is enough; the kernel drops the rest.
        let mut start = [0; 32];
        loop {
            match self.0.read_with(|fd| Ok(rustix::net::recv(fd, &mut start, RecvFlags::empty())?)).await {
                Ok((length, _)) if start.get(..length).and_then(is_good_news) == Some(true) => return Ok(()),
                Ok(_) => {}
                // Notices were lost, and any of them may have been the one.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}

fn is_good_news(message: &[u8]) -> Option<bool> {
    let kind = u16::from_ne_bytes(*message.get(4..)?.first_chunk()?);
    if kind != NEW_LINK {
        return Some(matches!(kind, NEW_ADDRESS | NEW_ROUTE));
    }
    let flags = u32::from_ne_bytes(*message.get(HEADER_BYTES + 8..)?.first_chunk()?);
    Some(flags & LINK_RUNNING != 0)
}
