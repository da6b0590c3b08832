//! The tokens with which a box enrols, and the signature that a bootstrap token makes over `cluster-info`.

use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD as BASE64_URL;
use keylet_core::limits;
use ring::hmac;
use ring::rand::{SecureRandom, SystemRandom};

use super::PkiError;
use super::token_account::{ID_LENGTH, TokenAccount, is_token_id};
use crate::jwt::Claims;
use crate::secret::Secret;

const SECRET_LENGTH: usize = 16;

/// A Kubernetes bootstrap token, `abcdef.0123456789abcdef`: a public id and a secret.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BootstrapToken(Secret);

/// A token with which a box that has no valid certificate submits its CSR.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum EnrolmentToken {
    Bootstrap(BootstrapToken),
    /// A service-account token from `keylet token`. Unlike a bootstrap token, it is not in `system:bootstrappers`.
    ServiceAccount {
        account: TokenAccount,
        jwt: Secret,
    },
}

/// A token as it is given to `join`, where k3s puts the hash of its CA in front.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JoinToken {
    pub token: EnrolmentToken,
    pub k3s_ca_hash: Option<[u8; 32]>,
}

/// Why text is not a token. No message repeats the text, which may be a secret with a typing error.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the token is malformed: a bootstrap token is 6 letters or digits, a dot, and 16 more")]
    Malformed,
    #[error("the token is malformed: a k3s token is `K10`, 64 hex digits, `::` and a bootstrap token")]
    MalformedK3s,
    #[error("this is k3s's server or agent password, not a bootstrap token, which `k3s token create` makes")]
    K3sPassword,
    #[error("the token is cut short, or is a service-account token that `keylet token create` did not make")]
    MalformedJwt,
}

impl BootstrapToken {
    /// The group of kubeadm's tokens. Advice names this one, since `system:bootstrappers` holds every token.
    pub const KUBEADM_GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";

    pub fn generate() -> Result<Self, PkiError> {
        const ALPHABET: &[u8; 36] = b"0123456789abcdefghijklmnopqrstuvwxyz";
        let (random, mut text) = (SystemRandom::new(), String::with_capacity(ID_LENGTH + 1 + SECRET_LENGTH));
        while text.len() <= ID_LENGTH + SECRET_LENGTH {
            let mut byte = [0];
            random.fill(&mut byte).map_err(|_| PkiError::Generation)?;
            // Drawing again past the alphabet's end keeps every character equally likely.
            let drawn = ALPHABET.get(usize::from(byte[0] & 63)).map(|byte| char::from(*byte));
            text.extend(if text.len() == ID_LENGTH { Some('.') } else { drawn });
        }
        Ok(Self(Secret::new(text)))
    }

    pub fn is_id(text: &str) -> bool {
        is_token_id(text)
    }

    /// The detached JWS of `content`, byte for byte as Kubernetes makes it.
    /// Like Kubernetes, it takes any secret.
    pub fn signature(id: &str, secret: &[u8], content: &str) -> String {
        let (header, key) = (header(id), hmac::Key::new(hmac::HMAC_SHA256, secret));
        let mac = hmac::sign(&key, format!("{header}.{}", BASE64_URL.encode(content)).as_bytes());
        format!("{header}..{}", BASE64_URL.encode(mac))
    }

    pub fn id(&self) -> &str {
        &self.0.expose()[..ID_LENGTH]
    }

    pub fn as_secret(&self) -> &Secret {
        &self.0
    }

    /// Whether `jws` is this token's detached signature of `content`.
    ///
    /// The header is fixed and compared, never parsed, so a server cannot choose the algorithm.
    pub fn has_signed(&self, content: &str, jws: &str) -> bool {
        let header = header(self.id());
        let mac = jws.strip_prefix(&header).and_then(|rest| BASE64_URL.decode(rest.strip_prefix("..")?).ok());
        let key = hmac::Key::new(hmac::HMAC_SHA256, &self.0.expose().as_bytes()[ID_LENGTH + 1..]);
        let signed = format!("{header}.{}", BASE64_URL.encode(content));
        mac.is_some_and(|mac| hmac::verify(&key, signed.as_bytes(), &mac).is_ok())
    }
}

fn header(id: &str) -> String {
    BASE64_URL.encode(format!(r#"{{"alg":"HS256","kid":"{id}"}}"#))
}

impl FromStr for BootstrapToken {
    type Err = TokenError;

    /// Tokens have no capitals, so one that was typed with them can only mean the same.
    fn from_str(text: &str) -> Result<Self, TokenError> {
        let fits = |part: &str, length| {
            part.len() == length && part.bytes().all(|byte| byte.is_ascii_alphanumeric())
        };
        match text.trim().split_once('.') {
            Some((id, secret)) if fits(id, ID_LENGTH) && fits(secret, SECRET_LENGTH) => {
                Ok(Self(Secret::new(text.trim().to_ascii_lowercase())))
            }
            _ => Err(TokenError::Malformed),
        }
    }
}

impl EnrolmentToken {
    /// The public id, by which `keylet token list` shows it.
    pub fn id(&self) -> &str {
        match self {
            Self::Bootstrap(token) => token.id(),
            Self::ServiceAccount { account, .. } => &account.id,
        }
    }

    pub fn as_secret(&self) -> &Secret {
        match self {
            Self::Bootstrap(token) => token.as_secret(),
            Self::ServiceAccount { jwt, .. } => jwt,
        }
    }
}

impl FromStr for EnrolmentToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let text = text.trim();
        let bootstrap = text.parse().map(Self::Bootstrap);
        // A JWT starts with `{"` in base64.
        if bootstrap.is_ok() || !text.starts_with("eyJ") {
            return bootstrap;
        }
        let is_jwt = text.len() <= limits::ENROLMENT_TOKEN_BYTES
            && text.split('.').count() == 3
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        let account = is_jwt.then(|| TokenAccount::of_user(&Claims::of(text.as_bytes())?.subject?)).flatten();
        let account = account.ok_or(TokenError::MalformedJwt)?;
        Ok(Self::ServiceAccount { account, jwt: Secret::new(text.to_owned()) })
    }
}

impl FromStr for JoinToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let text = text.trim();
        let Some(rest) = text
            .strip_prefix(['K', 'k'])
            .and_then(|rest| rest.strip_prefix("10"))
            .filter(|_| text.len() > 30)
        else {
            return Ok(Self { token: text.parse()?, k3s_ca_hash: None });
        };
        let (hash, credential) = rest.split_once("::").ok_or(TokenError::MalformedK3s)?;
        let hash = super::pin::parse_hash(hash).ok_or(TokenError::MalformedK3s)?;
        let token = credential.parse().map_err(|error| match error {
            _ if credential.contains(':') => TokenError::K3sPassword,
            TokenError::Malformed => TokenError::MalformedK3s,
            error => error,
        })?;
        Ok(Self { token, k3s_ca_hash: Some(hash) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tokens_are_read_as_people_paste_them() {
        let plain: JoinToken = "k10def.0123456789abcdef".parse().unwrap();
        assert_eq!((plain.token.id(), plain.k3s_ca_hash), ("k10def", None));
        assert_eq!(" K10DEF.0123456789ABCDEF\r\n".parse(), Ok(plain.clone()));
        let k3s = format!("K10{}::k10def.0123456789abcdef", "ab".repeat(32)).parse();
        assert_eq!(k3s, Ok(JoinToken { k3s_ca_hash: Some([0xab; 32]), ..plain }));
    }

    #[test]
    fn a_service_account_token_is_taken_only_if_it_is_whole_and_keylets() {
        let jwt = |user: &str| {
            let claims = BASE64_URL.encode(format!(r#"{{"sub":"system:serviceaccount:{user}"}}"#));
            format!("eyJhbGciOiJFUzI1NiJ9.{claims}.c2ln")
        };
        let own = jwt("keylet-tokens:named-abc123");
        for text in [format!(" {own}\n"), format!("K10{}::{own}", "ab".repeat(32))] {
            let token = text.parse::<JoinToken>().unwrap().token;
            assert_eq!((token.id(), token.as_secret().expose()), ("abc123", own.as_str()));
        }
        let long = own.clone() + &"A".repeat(limits::ENROLMENT_TOKEN_BYTES);
        for wrong in [&jwt("default:named-abc123"), &own[..60], &format!("{own}\r\nA"), &long] {
            assert_eq!(wrong.parse::<JoinToken>(), Err(TokenError::MalformedJwt));
        }
        assert_eq!("eyJdef.0123456789abcdef".parse::<EnrolmentToken>().unwrap().id(), "eyjdef");
    }

    #[test]
    fn generated_tokens_are_well_formed_and_use_the_whole_alphabet() {
        let mut seen = std::collections::HashSet::new();
        for _ in 0..200 {
            let token = BootstrapToken::generate().unwrap();
            assert_eq!(token.as_secret().expose().parse(), Ok(token.clone()));
            seen.extend(token.as_secret().expose().chars());
        }
        assert_eq!(seen.len(), 37);
    }

    #[test]
    fn other_shapes_are_refused() {
        for text in
            ["", "abcdef", "abcde.0123456789abcdef", "abcdef.0123456789abcdef0", "abcdé.0123456789abcdef"]
        {
            assert_eq!(text.parse::<JoinToken>(), Err(TokenError::Malformed));
        }
        let password = format!("K10{}::server:hunter2", "ab".repeat(32));
        assert_eq!(password.parse::<JoinToken>(), Err(TokenError::K3sPassword));
    }

    #[test]
    fn a_signature_holds_for_one_secret_and_one_content() {
        // The MAC is OpenSSL's: `openssl dgst -sha256 -hmac 0123456789abcdef` over header.aGVsbG8.
        let jws = "eyJhbGciOiJIUzI1NiIsImtpZCI6ImFiY2RlZiJ9..MxsnbCjBaYzcbNIFa06F-wuF9LX26rhMlrL4zA1511s";
        let token: BootstrapToken = "abcdef.0123456789abcdef".parse().unwrap();
        assert!(token.has_signed("hello", jws));
        assert_eq!(BootstrapToken::signature("abcdef", b"0123456789abcdef", "hello"), jws);
        assert!(!token.has_signed("hello\n", jws));
        assert!(!"abcdef.0123456789abcdee".parse::<BootstrapToken>().unwrap().has_signed("hello", jws));
    }
}
