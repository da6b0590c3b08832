//! What a certificate may be used for: its subject alternative names and its key usages.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;

use der::oid::ObjectIdentifier;
use der::oid::db::rfc5280 as oid;
use der::{AnyRef, Decode, Tag, TagNumber, Tagged};
use x509_cert::ext::Extension;
use x509_cert::ext::pkix::{KeyUsage, KeyUsages};

/// The tags of the kinds of GeneralName that keylet reads.
const DNS_NAME: Tag = Tag::ContextSpecific { constructed: false, number: TagNumber(2) };
pub(super) const URI: Tag = Tag::ContextSpecific { constructed: false, number: TagNumber(6) };
const IP_ADDRESS: Tag = Tag::ContextSpecific { constructed: false, number: TagNumber(7) };

/// The DNS names and IP addresses among a certificate's subject alternative names.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AltNames {
    pub dns: Vec<String>,
    pub addresses: Vec<IpAddr>,
}

/// One of the key usages of Kubernetes' CSR API, such as `client auth`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage(&'static str, Encoding);

/// How a usage is encoded in a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Encoding {
    /// As a bit of the key usage extension.
    Bit(KeyUsages),
    /// As an entry of the extended key usage extension.
    Extended(&'static ObjectIdentifier),
    /// The usage means nothing for an ECDSA key, so a signer may leave it out.
    Optional,
}

/// The alternative names and the key usages of an issued certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Purpose {
    pub alt_names: AltNames,
    /// The URIs among its alternative names.
    pub uris: Vec<String>,
    /// Whether its basic constraints say CA:TRUE.
    pub is_ca: bool,
    /// Each is `None` where its extension is absent, which allows every usage.
    key_usage: Option<KeyUsage>,
    extended_key_usage: Option<Vec<ObjectIdentifier>>,
}

impl AltNames {
    /// Whether every name and address of `other` is among these.
    pub fn covers(&self, other: &Self) -> bool {
        other.dns.iter().all(|name| self.dns.contains(name))
            && other.addresses.iter().all(|address| self.addresses.contains(address))
    }
}

impl Usage {
    const ALL: [Self; 11] = [
        Self("digital signature", Encoding::Bit(KeyUsages::DigitalSignature)),
        Self("key encipherment", Encoding::Optional),
        Self("client auth", Encoding::Extended(&oid::ID_KP_CLIENT_AUTH)),
        Self("server auth", Encoding::Extended(&oid::ID_KP_SERVER_AUTH)),
        Self("signing", Encoding::Bit(KeyUsages::DigitalSignature)),
        Self("content commitment", Encoding::Bit(KeyUsages::NonRepudiation)),
        Self("key agreement", Encoding::Bit(KeyUsages::KeyAgreement)),
        Self("code signing", Encoding::Extended(&oid::ID_KP_CODE_SIGNING)),
        Self("email protection", Encoding::Extended(&oid::ID_KP_EMAIL_PROTECTION)),
        Self("timestamping", Encoding::Extended(&oid::ID_KP_TIME_STAMPING)),
        Self("ocsp signing", Encoding::Extended(&oid::ID_KP_OCSP_SIGNING)),
    ];
    /// The usages of a client certificate.
    /// Kubernetes 1.22 signs nothing for a kubelet without key encipherment.
    pub const CLIENT: [Self; 3] = [Self::ALL[0], Self::ALL[1], Self::ALL[2]];
    /// The usages of a serving certificate.
    pub const SERVER: [Self; 3] = [Self::ALL[0], Self::ALL[1], Self::ALL[3]];

    /// The name that the CSR API has for it.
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
    /// Reads a certificate's extensions. One that cannot be read allows nothing.
    pub(super) fn read(extensions: &[Extension]) -> Self {
        let value = |id| Some(extensions.iter().find(|found| found.extn_id == id)?.extn_value.as_bytes());
        // x509-cert's own list types refuse a whole list for one entry that they do not support,
        // such as an X.400 address or an OID made from a UUID. So the entries are decoded one by one.
        let entries = |id| value(id).map(|der| Vec::<AnyRef>::from_der(der).unwrap_or_default());
        let (mut alt_names, mut uris) = (AltNames::default(), Vec::new());
        for name in entries(oid::ID_CE_SUBJECT_ALT_NAME).unwrap_or_default() {
            match name.tag() {
                DNS_NAME => alt_names.dns.push(String::from_utf8_lossy(name.value()).to_ascii_lowercase()),
                URI => uris.push(String::from_utf8_lossy(name.value()).into_owned()),
                IP_ADDRESS => {
                    alt_names.addresses.extend(keylet_platform::addresses::from_octets(name.value()))
                }
                _ => {}
            }
        }
        Self {
            alt_names,
            uris,
            is_ca: entries(oid::ID_CE_BASIC_CONSTRAINTS).is_some_and(|fields| {
                fields.first().is_some_and(|ca| ca.tag() == Tag::Boolean && ca.value() != [0])
            }),
            key_usage: value(oid::ID_CE_KEY_USAGE)
                .map(|der| KeyUsage::from_der(der).unwrap_or(KeyUsage(None.into()))),
            extended_key_usage: entries(oid::ID_CE_EXT_KEY_USAGE)
                .map(|usages| usages.into_iter().filter_map(|usage| usage.decode_as().ok()).collect()),
        }
    }

    /// Whether it is a CA whose key usage, if it has one, includes `keyCertSign`.
    pub fn may_sign_certificates(&self) -> bool {
        self.is_ca && self.key_usage.is_none_or(|bits| bits.0.contains(KeyUsages::KeyCertSign))
    }

    /// Whether it lists `anyExtendedKeyUsage`.
    pub fn has_any_extended_usage(&self) -> bool {
        self.extended_key_usage.iter().flatten().any(|id| *id == oid::ANY_EXTENDED_KEY_USAGE)
    }

    /// Whether the certificate may be used for `usage`.
    pub fn allows(&self, usage: Usage) -> bool {
        match usage.1 {
            Encoding::Bit(bit) => self.key_usage.is_none_or(|bits| bits.0.contains(bit)),
            Encoding::Extended(id) => self.extended_key_usage.as_ref().is_none_or(|ids| ids.contains(id)),
            Encoding::Optional => true,
        }
    }
}

#[cfg(test)]
mod tests {
    use der::asn1::OctetString;

    use super::*;

    fn read(extn_id: ObjectIdentifier, value: &[u8]) -> Purpose {
        Purpose::read(&[Extension { extn_id, critical: false, extn_value: OctetString::new(value).unwrap() }])
    }

    #[test]
    fn usages_follow_the_extensions() {
        let (basic, extended) = (oid::ID_CE_KEY_USAGE, oid::ID_CE_EXT_KEY_USAGE);
        let client_after_huge_oid =
            b"\x30\x16\x06\x0a\x69\xff\xff\xff\xff\xff\xff\xff\xff\x7f\x06\x08\x2b\x06\x01\x05\x05\x07\x03\x02";
        let cases: [(_, &[u8], _, _); 10] = [
            (basic, b"\x03\x02\x05\xa0", "digital signature", true),
            (basic, b"\x03\x02\x05\xa0", "key agreement", false),
            (basic, b"\x03\x02\x05\xa0", "server auth", true),
            (basic, b"\x03\x02\x03\x48", "key agreement", true),
            (basic, b"\x03\x02\x03\x48", "content commitment", true),
            (basic, b"damaged", "digital signature", false),
            (basic, b"damaged", "key encipherment", true),
            (extended, client_after_huge_oid, "client auth", true),
            (extended, client_after_huge_oid, "server auth", false),
            (extended, b"damaged", "client auth", false),
        ];
        for (id, value, usage, expected) in cases {
            assert_eq!(read(id, value).allows(usage.parse().unwrap()), expected, "{usage} in {value:?}");
        }
    }

    #[test]
    fn an_unsupported_name_does_not_hide_the_others() {
        let names =
            read(oid::ID_CE_SUBJECT_ALT_NAME, b"\x30\x0b\xa3\x00\x82\x01A\x87\x04\x7f\0\0\x01").alt_names;
        assert_eq!(names, AltNames { dns: vec!["a".into()], addresses: vec![[127, 0, 0, 1].into()] });
    }
}
