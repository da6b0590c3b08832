//! Word from the kernel that a way out of the box may have opened.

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

/// More than any box has.
const REMEMBERED: usize = 256;

pub struct NetworkChanges {
    socket: Async<OwnedFd>,
    /// The links and addresses that are known to be up. The kernel announces them again at every router
    /// advertisement and Wi-Fi scan, which is no news.
    up: RefCell<Vec<Vec<u8>>>,
}

impl NetworkChanges {
    pub fn new() -> io::Result<Self> {
        let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, GROUPS))?;
        Ok(Self { socket: Async::new_nonblocking(socket)?, up: RefCell::default() })
    }

    /// Waits until a link comes up, a route is added, or the addresses change.
    pub async fn next(&self) -> io::Result<()> {
        // A notice is one message, and its start is enough; the kernel drops the rest.
        let mut start = [0; 64];
        loop {
            match self.socket.read_with(|fd| Ok(rustix::net::recv(fd, &mut start, RecvFlags::empty())?)).await
            {
                Ok((length, _)) if is_news(&start[..length], &mut self.up.borrow_mut()) == Some(true) => {
                    return Ok(());
                }
                Ok(_) => {}
                // Notices were lost, and any of them may have been the one.
                Err(error) if Errno::from_io_error(&error) == Some(Errno::NOBUFS) => return Ok(()),
                Err(error) => return Err(error),
            }
        }
    }
}

fn is_news(message: &[u8], up: &mut Vec<Vec<u8>>) -> Option<bool> {
    let kind = u16::from_ne_bytes(*message.get(4..)?.first_chunk()?);
    let body = message.get(HEADER_BYTES..)?;
    // Each body has the interface's index at 4. An address follows it as the first attribute.
    let (thing, is_up) = match kind {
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
    let was_up = up.iter().position(|known| known == thing).map(|at| up.remove(at)).is_some();
    if is_up {
        up.truncate(REMEMBERED);
        up.insert(0, thing.to_vec());
    }
    Some((is_up && !was_up) || kind == DELETED_ADDRESS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_link_is_news_only_when_it_comes_up() {
        let mut up = Vec::new();
        let news = [LINK_RUNNING, LINK_RUNNING, 0, LINK_RUNNING].map(|flags| {
            let message =
                [&[0; 4][..], &NEW_LINK.to_ne_bytes(), &[0; 14], &[7; 4], &flags.to_ne_bytes()].concat();
            is_news(&message, &mut up).unwrap()
        });
        assert_eq!(news, [true, false, false, true]);
    }
}
