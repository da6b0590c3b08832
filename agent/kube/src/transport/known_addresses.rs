//! The addresses at which API servers have answered, for when their names do not resolve.

use std::net::IpAddr;

use keylet_core::limits;

use super::url::Host;

/// Host names with addresses at which they were verified, newest first. Its text is in the form of `/etc/hosts`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct KnownAddresses(Vec<(IpAddr, String)>);

impl KnownAddresses {
    /// Reads what [`Self::to_text`] wrote. A line that cannot be read is passed over.
    pub fn from_text(text: &str) -> Self {
        let entry = |line: &str| {
            let (address, name) = line.trim().split_once(' ')?;
            Some((address.parse().ok()?, name.to_owned()))
        };
        Self(text.lines().filter_map(entry).take(limits::KNOWN_ADDRESSES).collect())
    }

    pub fn to_text(&self) -> String {
        self.0.iter().map(|(address, name)| format!("{address} {name}\n")).collect()
    }

    pub(super) fn of(&self, host: &Host) -> Vec<IpAddr> {
        let host = host.to_string();
        self.0.iter().filter(|(_, name)| *name == host).map(|(address, _)| *address).collect()
    }

    /// Adds an address. One that is there keeps its place, so a name with several causes no write to flash.
    pub(super) fn with(mut self, host: &Host, address: IpAddr) -> Self {
        let (known, host) = (self.of(host), host.to_string());
        if !known.contains(&address) {
            let oldest = known.get(limits::KNOWN_ADDRESSES_A_NAME - 1);
            self.0.retain(|(address, name)| *name != host || Some(address) != oldest);
            self.0.insert(0, (address, host));
            self.0.truncate(limits::KNOWN_ADDRESSES);
        }
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_keeps_its_newest_addresses_and_a_repeat_changes_nothing() {
        let (host, address) = ("api.test".parse().unwrap(), |last| IpAddr::from([192, 0, 2, last]));
        let other = KnownAddresses::from_text("2001:db8::1 other.test\r\nnot a line\n");
        let known = (1..=6).fold(other, |known, last| known.with(&host, address(last)));

        assert_eq!(known.of(&host), [6, 5, 4, 3].map(address));
        assert_eq!(known.of(&"other.test".parse().unwrap()).len(), 1);
        assert_eq!(known.clone().with(&host, address(4)), known);
        assert_eq!(KnownAddresses::from_text(&known.to_text()), known);
    }
}
