//! This machine's IP addresses, read from the kernel over netlink.

use std::io;
use std::net::IpAddr;

use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const GET_ADDRESSES: u16 = 22;
const GET_ROUTES: u16 = 26;
/// `NLM_F_REQUEST | NLM_F_DUMP`: a request for a whole table.
const DUMP: u16 = 0x301;
const HEADER_BYTES: usize = 16;
/// Message types below this one are the end of a dump, or an error.
const FIRST_DATA_TYPE: u16 = 16;
const PEER_OR_ADDRESS: u16 = 1;
const LOCAL_ADDRESS: u16 = 2;
const OUTPUT_INTERFACE: u16 = 4;
/// The flags of an address that cannot be relied on: temporary or secondary, failed duplicate detection,
/// deprecated, tentative.
const UNSTABLE_FLAGS: u8 = 0x01 | 0x08 | 0x20 | 0x40;

/// Returns this machine's stable, global addresses, IPv4 first.
///
/// If some interfaces have a default route, only their addresses count, which leaves out container bridges.
pub fn stable_global() -> io::Result<Vec<IpAddr>> {
    let (mut default_interfaces, mut found) = (Vec::new(), Vec::new());
    dump(GET_ROUTES, 12, &mut |route, attributes| {
        let is_default = route[1] == 0;
        default_interfaces
            .extend(attribute(attributes, OUTPUT_INTERFACE).filter(|_| is_default).map(<[u8]>::to_vec));
    })?;
    dump(GET_ADDRESSES, 8, &mut |entry, attributes| {
        let (flags, scope, interface) = (entry[2], entry[3], &entry[4..]);
        let address = attribute(attributes, LOCAL_ADDRESS)
            .or(attribute(attributes, PEER_OR_ADDRESS))
            .and_then(from_octets);
        let has_default_route = default_interfaces.iter().any(|index| index == interface);
        found.extend(
            address
                .filter(|_| scope == 0 && flags & UNSTABLE_FLAGS == 0)
                .map(|address| (has_default_route, address)),
        );
    })?;
    let any_default_route = found.iter().any(|(has_default_route, _)| *has_default_route);
    let mut addresses: Vec<_> = found
        .into_iter()
        .filter(|(has_default_route, _)| *has_default_route == any_default_route)
        .map(|(_, address)| address)
        .collect();
    addresses.sort_unstable();
    addresses.dedup();
    Ok(addresses)
}

/// Converts 4 or 16 bytes to an IP address.
pub fn from_octets(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
        .ok()
}

/// Calls `visit` for each row of a kernel table, with the row's first `fixed` bytes and its attributes.
fn dump(table: u16, fixed: usize, visit: &mut dyn FnMut(&[u8], &[u8])) -> io::Result<()> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let mut request =
        [&((HEADER_BYTES + fixed) as u32).to_ne_bytes()[..], &table.to_ne_bytes(), &DUMP.to_ne_bytes()]
            .concat();
    request.resize(HEADER_BYTES + fixed, 0);
    rustix::net::send(&socket, &request, SendFlags::empty())?;
    // The kernel fills no more than this in one go.
    let mut buffer = vec![0; 32 * 1024];
    loop {
        let (received, _) = rustix::net::recv(&socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, low, high]) = rest.first_chunk() {
            let length = u32::from_ne_bytes([a, b, c, d]) as usize;
            let row = rest.get(HEADER_BYTES..length).and_then(|row| row.split_at_checked(fixed));
            let Some((row, attributes)) = row.filter(|_| u16::from_ne_bytes([low, high]) >= FIRST_DATA_TYPE)
            else {
                return Ok(());
            };
            visit(row, attributes);
            rest = rest.get(length.next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

/// Returns the value of the netlink attribute of type `wanted`.
fn attribute(mut attributes: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let &[a, b, c, d] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([a, b]));
        let value = attributes.get(4..length)?;
        if u16::from_ne_bytes([c, d]) == wanted {
            return Some(value);
        }
        attributes = attributes.get(length.next_multiple_of(4)..)?;
    }
}
