//! Notifications from the kernel that the network has changed, so that a failed connection may now succeed.

use std::cell::RefCell;
use std::io;
use std::os::fd::OwnedFd;

use async_io::Async;
use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SocketFlags, SocketType};

/// The multicast groups for links, IPv4 and IPv6 addresses, and IPv4 and IPv6 routes.
const GROUPS: u32 = 0x1 | 0x10 | 0x100 | 0x40 | 0x400;
const NEW_LINK: u16 = 16;
const DELETED_LINK: u16 = 17;
const NEW_ADDRESS: u16 = 20;
const DELETED_ADDRESS: u16 = 21;
const NEW_ROUTE: u16 = 24;
const HEADER_BYTES: usize = 16;
const LINK_RUNNING: u32 = 0x40;
const ADDRESS_TENTATIVE: u8 = 0x40;

/// The most links and addresses that are remembered as up. No box has this many.
const MAX_KNOWN_UP: usize = 256;

/// A netlink subscription to changes of links, addresses and routes.
pub struct NetworkChanges {
    socket: Async<OwnedFd>,
    /// The links and addresses that are known to be up. The kernel announces them again at every router
    /// advertisement and Wi-Fi scan, and those repeats are ignored.
    up: RefCell<Vec<Vec<u8>>>,
}

impl NetworkChanges {
    /// Subscribes to the kernel's notifications.
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        Ok(Self { socket: Async::new_nonblocking(socket)?, up: RefCell::default() })
    }

    /// Waits until a link comes up, a route is added, or the addresses change.
    pub async fn next(&self) -> io::Result<()> {
        // Each notification is one datagram, of which only the start is needed. The kernel drops the rest.
        let mut start = [0; 64];
        loop {
            match self.socket.read_with(|fd| Ok(rustix::net::recv(fd, &mut start, RecvFlags::empty())?)).await
            {
                Ok((length, _)) if is_change(&start[..length], &mut self.up.borrow_mut()) == Some(true) => {
                    return Ok(());
                }
                Ok(_) => {}
                // Notifications were lost, and any of them may have been a change.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}

/// Whether `message` reports a real change. Updates `up`. `None` if the message is too short.
fn is_change(message: &[u8], up: &mut Vec<Vec<u8>>) -> Option<bool> {
    let kind = u16::from_ne_bytes(*message.get(4..)?.first_chunk()?);
    let body = message.get(HEADER_BYTES..)?;
    // Each body has the interface's index at 4. An address follows it as the first attribute.
    let (key, is_up) = match kind {
        NEW_LINK | DELETED_LINK => {
            let flags = u32::from_ne_bytes(*body.get(8..)?.first_chunk()?);
            (body.get(4..8)?, kind == NEW_LINK && flags & LINK_RUNNING != 0)
        }
        NEW_ADDRESS | DELETED_ADDRESS => {
            let length = usize::from(u16::from_ne_bytes(*body.get(8..)?.first_chunk()?));
            (body.get(4..8 + length)?, kind == NEW_ADDRESS && body.get(2)? & ADDRESS_TENTATIVE == 0)
        }
        _ => return Some(kind == NEW_ROUTE),
    };
    let was_up = up.iter().position(|known| known == key).map(|at| up.remove(at)).is_some();
    if is_up {
        up.truncate(MAX_KNOWN_UP);
        up.insert(0, key.to_vec());
    }
    Some((is_up && !was_up) || kind == DELETED_ADDRESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_counts_as_a_change_only_when_it_comes_up() {
        let mut up = Vec::new();
        let changes = [LINK_RUNNING, LINK_RUNNING, 0, LINK_RUNNING].map(|flags| {
            let message =
                [&[0; 4][..], &NEW_LINK.to_ne_bytes(), &[0; 14], &[7; 4], &flags.to_ne_bytes()].concat();
            is_change(&message, &mut up).unwrap()
        });
        assert_eq!(changes, [true, false, false, true]);
    }
}
