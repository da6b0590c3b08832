//! Reads the header and claims of a JSON Web Token, without verifying its signature.
//!
//! What is read serves only to schedule a renewal or to report on a token. It never grants anything.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::json::{self, lenient};

/// The header of a JWT. A member of the wrong type is absent.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Header {
    /// Names the key that signed the token.
    #[serde(rename = "kid", deserialize_with = "lenient::text")]
    pub key_id: Option<String>,
}

/// The claims of a JWT that keylet reads. Times are Unix seconds, and a claim of the wrong type is absent.
#[derive(Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct Claims {
    #[serde(rename = "sub", deserialize_with = "lenient::text")]
    pub subject: Option<String>,
    /// Empty unless the claim is a list, which is how Kubernetes writes it.
    #[serde(rename = "aud", deserialize_with = "lenient::texts")]
    pub audiences: Vec<String>,
    #[serde(rename = "iat", deserialize_with = "lenient::integer")]
    pub issued_at: Option<i64>,
    #[serde(rename = "exp", deserialize_with = "lenient::integer")]
    pub expires_at: Option<i64>,
}

impl Header {
    /// Reads the header of `token`. The rest of the token may be missing.
    pub fn of(token: &[u8]) -> Option<Self> {
        decode_part(token, 0)
    }
}

impl Claims {
    /// Reads the claims of `token`. `None` if it is not a JWT.
    pub fn of(token: &[u8]) -> Option<Self> {
        decode_part(token, 1)
    }
}

fn decode_part<T: DeserializeOwned>(token: &[u8], index: usize) -> Option<T> {
    json::from_bytes(&BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').nth(index)?).ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn claims(json: &str) -> Option<Claims> {
        Claims::of(format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(json)).as_bytes())
    }

    #[test]
    fn claims_and_the_key_id_are_read() {
        let expected = Claims {
            subject: Some("s".into()),
            audiences: vec!["a".into(), "b".into()],
            issued_at: Some(1),
            expires_at: Some(1 << 32),
        };
        assert_eq!(claims(r#"{"sub":"s","aud":["a","b"],"iat":1,"exp":4294967296,"x":{}}"#), Some(expected));
        let header = BASE64_URL_SAFE_NO_PAD.encode(r#"{"alg":"ES256","kid":"k"}"#);
        assert_eq!(Header::of(header.as_bytes()).unwrap().key_id.as_deref(), Some("k"));
        assert_eq!((Claims::of(b"abcdef.0123456789abcdef"), Claims::of(b"opaque")), (None, None));
    }

    #[test]
    fn a_claim_of_the_wrong_type_does_not_hide_the_expiry() {
        let read = claims(r#"{"sub":{"a":[]},"aud":"one","iat":1.5,"exp":7}"#);
        assert_eq!(read, Some(Claims { expires_at: Some(7), ..Claims::default() }));
    }
}
