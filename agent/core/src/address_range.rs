//! IP address ranges in CIDR notation.

use core::fmt::{self, Display};
use core::net::IpAddr;
use core::str::FromStr;

/// A range of IPv4 or IPv6 addresses, parsed from text such as `10.8.0.0/16`.
#[derive(Clone, Copy, Debug)]
pub struct AddressRange {
    start: IpAddr,
    prefix: u32,
}

impl AddressRange {
    /// Whether `address` is in the range. An address of the other IP version never is.
    pub fn contains(self, address: IpAddr) -> bool {
        let shared = match (self.start, address) {
            (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros(),
            _ => return false,
        };
        shared >= self.prefix
    }
}

impl Display for AddressRange {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}/{}", self.start, self.prefix)
    }
}

impl FromStr for AddressRange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let range = text.trim().split_once('/').and_then(|(start, prefix)| {
            let (start, prefix): (IpAddr, u32) = (start.parse().ok()?, prefix.parse().ok()?);
            (prefix <= if start.is_ipv4() { 32 } else { 128 }).then_some(Self { start, prefix })
        });
        range.ok_or("expected a range such as 10.8.0.0/16 or fd00::/64")
    }
}
