//! What a certificate is good for: its other names, and its usages.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use x509_cert::der::{AnyRef, Decode, Tagged};
use x509_cert::ext::Extension;

/// The DER of each OID, without its tag and length.
const KEY_USAGE: [u8; 3] = [0x55, 0x1d, 15];
pub(super) const ALT_NAMES: [u8; 3] = [0x55, 0x1d, 17];
const EXTENDED_USAGE: [u8; 3] = [0x55, 0x1d, 37];
const KEY_PURPOSE_PREFIX: [u8; 7] = [0x2b, 6, 1, 5, 5, 7, 3];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AltNames {
    pub dns: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

/// One of the usages of Kubernetes' CSR API.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage(&'static str, Mark);

/// How a certificate shows a usage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mark {
    /// A bit in the first byte of the key usage.
    Bit(u8),
    /// The last arc of an extended key usage.
    Extended(u8),
    /// It means nothing for an ECDSA key, so a signer may leave it out.
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Purpose {
    pub alt_names: AltNames,
    /// `None` where the extension is absent, which allows everything.
    bits: Option<u8>,
    extended: Option<Vec<u8>>,
}

impl AltNames {
    pub fn covers(&self, other: &Self) -> bool {
        other.dns.iter().all(|name| self.dns.contains(name))
            && other.addresses.iter().all(|address| self.addresses.contains(address))
    }
}

impl Usage {
    const ALL: [Self; 11] = [
        Self("digital signature", Mark::Bit(0x80)),
        Self("key encipherment", Mark::None),
        Self("client auth", Mark::Extended(2)),
        Self("server auth", Mark::Extended(1)),
        Self("signing", Mark::Bit(0x80)),
        Self("content commitment", Mark::Bit(0x40)),
        Self("key agreement", Mark::Bit(0x08)),
        Self("code signing", Mark::Extended(3)),
        Self("email protection", Mark::Extended(4)),
        Self("timestamping", Mark::Extended(8)),
        Self("ocsp signing", Mark::Extended(9)),
    ];
    /// Kubernetes 1.22 signs nothing for a kubelet without key encipherment.
    pub const CLIENT: [Self; 3] = [Self::ALL[0], Self::ALL[1], Self::ALL[2]];
    pub const SERVER: [Self; 3] = [Self::ALL[0], Self::ALL[1], Self::ALL[3]];

    pub fn name(self) -> &'static str {
        self.0
    }
}

impl FromStr for Usage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|usage| usage.0.eq_ignore_ascii_case(text));
        found.ok_or_else(|| format!("expected one of: {}", Self::ALL.map(Self::name).join(", ")))
    }
}

impl Display for Usage {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(self.0)
    }
}

impl Purpose {
    /// An extension that cannot be read allows nothing.
    pub(super) fn read(extensions: &[Extension]) -> Self {
        let value = |oid: [u8; 3]| {
            extensions
                .iter()
                .find(|found| found.extn_id.as_bytes() == oid)
                .map(|found| found.extn_value.as_bytes())
        };
        let list = |oid| value(oid).map(|der| Vec::<AnyRef>::from_der(der).unwrap_or_default());
        let mut alt_names = AltNames::default();
        for name in list(ALT_NAMES).unwrap_or_default() {
            match (name.tag().number().0, name.value()) {
                (2, text) => alt_names.dns.push(String::from_utf8_lossy(text).to_ascii_lowercase()),
                (7, bytes) => alt_names.addresses.extend(keylet_platform::addresses::from_octets(bytes)),
                _ => {}
            }
        }
        let last_arc = |oid: &AnyRef| match oid.value().strip_prefix(&KEY_PURPOSE_PREFIX)? {
            [arc] => Some(*arc),
            _ => None,
        };
        Self {
            alt_names,
            // A bit string starts with its count of unused bits.
            bits: value(KEY_USAGE).map(|der| {
                AnyRef::from_der(der).ok().and_then(|bits| bits.value().get(1).copied()).unwrap_or(0)
            }),
            extended: list(EXTENDED_USAGE).map(|oids| oids.iter().filter_map(last_arc).collect()),
        }
    }

    pub fn allows(&self, usage: Usage) -> bool {
        match usage.1 {
            Mark::Bit(bit) => self.bits.is_none_or(|bits| bits & bit != 0),
            Mark::Extended(arc) => self.extended.as_ref().is_none_or(|arcs| arcs.contains(&arc)),
            Mark::None => true,
        }
    }
}
