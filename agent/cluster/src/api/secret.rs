//! The values in a Secret's `data`, which the API holds in base64.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

/// One value of a Secret. It is wiped when dropped, and has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct SecretValue {
    base64: Zeroizing<String>,
}

impl SecretValue {
    /// The value that holds `text`.
    pub fn new(text: &str) -> Self {
        Self { base64: BASE64_STANDARD.encode(text).into() }
    }

    /// Whether the value is empty, as is one that the Secret lacks.
    pub fn is_empty(&self) -> bool {
        self.base64.is_empty()
    }

    /// `None` if the server sent something that is not base64.
    pub fn bytes(&self) -> Option<Zeroizing<Vec<u8>>> {
        BASE64_STANDARD.decode(&*self.base64).ok().map(Zeroizing::new)
    }

    /// The value as text. It is empty if the server sent something that is not base64.
    pub fn text(&self) -> Zeroizing<String> {
        String::from_utf8_lossy(&self.bytes().unwrap_or_default()).into_owned().into()
    }
}

impl Serialize for SecretValue {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.serialize_str(&self.base64)
    }
}

/// The API server may write an empty value as `null`.
impl<'de> Deserialize<'de> for SecretValue {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Ok(Self { base64: Option::<String>::deserialize(input)?.unwrap_or_default().into() })
    }
}
