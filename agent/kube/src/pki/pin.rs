//! Public-key pins, in the form that kubeadm uses for CAs.

use std::fmt::{self, Display};
use std::str::FromStr;

/// The SHA-256 of a public key, written `sha256:HEX`. It identifies a CA, or any other key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KeyPin(pub(super) [u8; 32]);

/// Text that is not a pin.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a CA pin is `sha256:` and 64 hex digits")]
pub struct PinError;

impl KeyPin {
    /// The pin of `spki`, which is the DER of a SubjectPublicKeyInfo.
    pub fn of_public_key(spki: &[u8]) -> Self {
        Self(super::sha256(spki))
    }

    /// The first twelve digits, by which a check-in names a CA.
    pub fn short(&self) -> String {
        crate::text::hex(&self.0[..6])
    }
}

impl FromStr for KeyPin {
    type Err = PinError;

    fn from_str(text: &str) -> Result<Self, PinError> {
        text.trim()
            .to_ascii_lowercase()
            .strip_prefix("sha256:")
            .and_then(parse_hash)
            .map(Self)
            .ok_or(PinError)
    }
}

impl Display for KeyPin {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "sha256:{}", crate::text::hex(&self.0))
    }
}

pub(super) fn parse_hash(digits: &str) -> Option<[u8; 32]> {
    let (pairs, []) = digits.as_bytes().as_chunks::<2>() else { return None };
    let digit = |byte: u8| char::from(byte).to_digit(16);
    let bytes = pairs.iter().map(|[high, low]| Some((digit(*high)? * 16 + digit(*low)?) as u8));
    bytes.collect::<Option<Vec<_>>>()?.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pin_is_read_in_any_case_and_only_at_its_length() {
        let pin = KeyPin::of_public_key(b"abc");
        assert!(pin.to_string().starts_with("sha256:ba7816bf"));
        assert_eq!(format!(" {pin}\r\n").to_uppercase().parse(), Ok(pin));
        for text in
            [format!("{pin}0"), format!("{pin}00"), pin.to_string()[7..].to_owned(), "sha256:".to_owned()]
        {
            assert_eq!(text.parse::<KeyPin>(), Err(PinError));
        }
    }
}
