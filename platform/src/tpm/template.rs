//! The public areas of the keys that keylet uses. A primary key follows from its template, so none may ever change.
//!
//! The endorsement keys' are L-1, L-2 and H-3 of the TCG's *EK Credential Profile*. The storage key's is the one that
//! the `TSS2 PRIVATE KEY` format prescribes.

use super::wire::{Reader, Writer};

/// Algorithm identifiers.
pub(super) mod alg {
    pub const RSA: u16 = 0x01;
    pub const AES: u16 = 0x06;
    pub const SHA256: u16 = 0x0b;
    pub const SHA384: u16 = 0x0c;
    pub const NULL: u16 = 0x10;
    pub const ECDSA: u16 = 0x18;
    pub const ECC: u16 = 0x23;
    pub const CFB: u16 = 0x43;
}

// The attributes of a key.
const FIXED_TPM: u32 = 1 << 1;
const FIXED_PARENT: u32 = 1 << 4;
const SENSITIVE_DATA_ORIGIN: u32 = 1 << 5;
const USER_WITH_AUTH: u32 = 1 << 6;
const ADMIN_WITH_POLICY: u32 = 1 << 7;
/// Using the key does not count towards the lockout. Without it, each power cut would count as a failed guess.
const NO_DA: u32 = 1 << 10;
const RESTRICTED: u32 = 1 << 16;
const DECRYPT: u32 = 1 << 17;
const SIGN: u32 = 1 << 18;
/// The key was made in the TPM, and cannot be copied out of it.
const CONFINED: u32 = FIXED_TPM | FIXED_PARENT | SENSITIVE_DATA_ORIGIN;
const ENDORSEMENT: u32 = CONFINED | ADMIN_WITH_POLICY | RESTRICTED | DECRYPT;

/// The handles at which makers leave endorsement keys.
pub(super) const EK_HANDLES: [u32; 3] = [0x8101_0001, 0x8101_0002, 0x8101_0016];

/// The policy "the endorsement hierarchy's password".
const POLICY_A_SHA256: &[u8] = b"\
    \x83\x71\x97\x67\x44\x84\xb3\xf8\x1a\x90\xcc\x8d\x46\xa5\xd7\x24\
    \xfd\x52\xd7\x6e\x06\x52\x0b\x64\xf2\xa1\xda\x1b\x33\x14\x69\xaa";
pub(super) const POLICY_A_SHA384: &[u8] = b"\
    \x8b\xbf\x22\x66\x53\x7c\x17\x1c\xb5\x6e\x40\x3c\x4d\xc1\xd4\xb6\
    \x4f\x43\x26\x11\xdc\x38\x6e\x6f\x53\x20\x50\xc3\x27\x8c\x93\x0e\
    \x14\x3e\x8b\xb1\x13\x38\x24\xcc\xb4\x31\x05\x38\x71\xc6\xdb\x53";
/// The policy "whatever an NV index holds".
pub(super) const POLICY_C_SHA384: &[u8] = b"\
    \xd6\x03\x2c\xe6\x1f\x2f\xb3\xc2\x40\xeb\x3c\xf6\xa3\x32\x37\xef\
    \x2b\x6a\x16\xf4\x29\x3c\x22\xb4\x55\xe2\x61\xcf\xfd\x21\x7a\xd5\
    \xb4\x94\x7c\x2d\x73\xe6\x30\x05\xee\xd2\xdc\x2b\x35\x93\xd1\x65";
/// The policy "A or C".
const POLICY_B_SHA384: &[u8] = b"\
    \xb2\x6e\x7d\x28\xd1\x1a\x50\xbc\x53\xd8\x82\xbc\xf5\xfd\x3a\x1a\
    \x07\x41\x48\xbb\x35\xd3\xb4\xe4\xcb\x1c\x0a\xd9\xbd\xe4\x19\xca\
    \xcb\x47\xba\x09\x69\x96\x46\x15\x0f\x9f\xc0\x00\xf3\xf8\x0e\x12";

/// The kinds of endorsement key that keylet can use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EkAlgorithm {
    Rsa2048,
    P256,
    P384,
}

/// A public area without its public key.
#[derive(Clone, Copy)]
pub(super) struct Template {
    algorithm: EkAlgorithm,
    attributes: u32,
    policy: &'static [u8],
    /// Whether a new key's template has zeros in place of the public key. Otherwise it has nothing there.
    is_zero_filled: bool,
}

pub(super) const SIGNING_KEY: Template = Template {
    algorithm: EkAlgorithm::P256,
    attributes: CONFINED | USER_WITH_AUTH | NO_DA | SIGN,
    policy: &[],
    is_zero_filled: false,
};
pub(super) const STORAGE_KEY: Template =
    Template { attributes: CONFINED | USER_WITH_AUTH | NO_DA | RESTRICTED | DECRYPT, ..SIGNING_KEY };

impl EkAlgorithm {
    pub const ALL: [Self; 3] = [Self::Rsa2048, Self::P256, Self::P384];

    pub fn name(self) -> &'static str {
        match self {
            Self::Rsa2048 => "RSA-2048",
            Self::P256 => "P-256",
            Self::P384 => "P-384",
        }
    }

    /// The length of its modulus, or of its two coordinates together.
    pub fn public_bytes(self) -> usize {
        match self {
            Self::Rsa2048 => 256,
            Self::P256 => 64,
            Self::P384 => 96,
        }
    }

    pub(super) fn template(self) -> Template {
        let (attributes, policy) = match self {
            Self::P384 => (ENDORSEMENT | USER_WITH_AUTH, POLICY_B_SHA384),
            _ => (ENDORSEMENT, POLICY_A_SHA256),
        };
        Template { algorithm: self, attributes, policy, is_zero_filled: self != Self::P384 }
    }
}

impl Template {
    /// The `TPMT_PUBLIC` of the key whose modulus or coordinates are `public_key`.
    pub fn public_area(&self, public_key: &[u8]) -> Vec<u8> {
        let (x, y) = public_key.split_at(public_key.len() / 2);
        match self.algorithm {
            EkAlgorithm::Rsa2048 => self.head().sized(public_key).0,
            _ => self.head().sized(x).sized(y).0,
        }
    }

    /// The modulus or coordinates in a `TPMT_PUBLIC`. `None` unless it is of this template.
    pub fn public_key(&self, area: &[u8]) -> Option<Vec<u8>> {
        let (mut rest, mut key) = (Reader(area.strip_prefix(&*self.head().0)?), Vec::new());
        while let Ok(part) = rest.sized() {
            key.extend_from_slice(part);
        }
        (key.len() == self.algorithm.public_bytes() && self.public_area(&key) == area).then_some(key)
    }

    /// The parameters of `TPM2_Create` and `TPM2_CreatePrimary`, for a key without a password.
    pub fn creation(&self) -> Writer {
        let zeros = vec![0; if self.is_zero_filled { self.algorithm.public_bytes() } else { 0 }];
        let no_password_or_data = Writer::default().sized(&[0; 4]);
        no_password_or_data.sized(&self.public_area(&zeros)).sized(&[]).u32(0)
    }

    fn head(&self) -> Writer {
        let (kind, hash, aes_bits, curve) = match self.algorithm {
            EkAlgorithm::Rsa2048 => (alg::RSA, alg::SHA256, 128, None),
            EkAlgorithm::P256 => (alg::ECC, alg::SHA256, 128, Some(3)),
            EkAlgorithm::P384 => (alg::ECC, alg::SHA384, 256, Some(4)),
        };
        let head = Writer::default().u16(kind).u16(hash).u32(self.attributes).sized(self.policy);
        let head = match self.attributes & DECRYPT {
            0 => head.u16(alg::NULL),
            _ => head.u16(alg::AES).u16(aes_bits).u16(alg::CFB),
        };
        let without_scheme = head.u16(alg::NULL);
        match curve {
            Some(curve) => without_scheme.u16(curve).u16(alg::NULL),
            // The exponent 0 stands for 65537.
            None => without_scheme.u16(2048).u32(0),
        }
    }
}

/// The `TPMT_PUBLIC` that a key with these coordinates has, if keylet made it in a TPM.
pub fn signing_key_public_area(point: &[u8]) -> Vec<u8> {
    SIGNING_KEY.public_area(point)
}

pub(super) fn has_no_da(area: &[u8]) -> bool {
    Reader(area.get(4..).unwrap_or_default()).u32().is_ok_and(|attributes| attributes & NO_DA != 0)
}

/// Whether `area` is of a template that keylet loads.
pub(super) fn is_known(area: &[u8]) -> bool {
    let is_of = |template: &Template| template.public_key(area).is_some();
    [SIGNING_KEY, STORAGE_KEY].iter().any(is_of) || EkAlgorithm::ALL.iter().any(|it| is_of(&it.template()))
}

/// Whether `digest` is that of a session which is on its way to an endorsement key.
pub(super) fn is_ek_policy(digest: &[u8]) -> bool {
    [POLICY_A_SHA256, POLICY_A_SHA384, POLICY_B_SHA384].contains(&digest)
}
