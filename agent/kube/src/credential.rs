//! The credentials that authenticate a request: a client certificate, a bearer token, or an exec plugin.

use std::path::PathBuf;

use keylet_core::limits;

use crate::jwt::Claims;
use crate::pki::{CertifiedKey, EnrolmentToken};
use crate::secret::Secret;

/// A client certificate, a bearer token, both or neither.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Credential {
    pub pair: Option<CertifiedKey>,
    pub token: Option<BearerToken>,
}

impl Credential {
    pub fn is_empty(&self) -> bool {
        self.pair.is_none() && self.token.is_none()
    }

    /// The Unix time at which the certificate or the token expires, whichever is first, if that is known.
    pub fn ends_at(&self) -> Option<i64> {
        let certificate = self.pair.as_ref().map(|pair| pair.leaf().not_after.seconds());
        certificate.into_iter().chain(self.token.as_ref().and_then(BearerToken::ends_at)).min()
    }
}

impl From<CertifiedKey> for Credential {
    fn from(pair: CertifiedKey) -> Self {
        Self { pair: Some(pair), token: None }
    }
}

impl From<&EnrolmentToken> for Credential {
    fn from(token: &EnrolmentToken) -> Self {
        Self { pair: None, token: Some(BearerToken(token.as_secret().clone())) }
    }
}

/// A bearer token that is safe to put in an HTTP header.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BearerToken(Secret);

impl BearerToken {
    /// Checks and trims a token. The error says what is wrong, without repeating the text.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        match text.trim() {
            "" => Err("the token is empty"),
            text if text.len() > limits::TOKEN_BYTES => Err("the token is over the limit of 64 KiB"),
            text if text.contains(['\n', '\r']) => Err("a token is one line, and this is several"),
            text if !text.bytes().all(|byte| byte.is_ascii_graphic()) => {
                Err("a token is printable ASCII without spaces, and this is not")
            }
            text => Ok(Self(Secret::new(text.to_owned()))),
        }
    }

    pub fn expose(&self) -> &str {
        self.0.expose()
    }

    /// The `exp` of a JWT. It is not verified, and serves only to get a new token in time.
    fn ends_at(&self) -> Option<i64> {
        Claims::of(self.expose().as_bytes())?.expires_at
    }
}

/// A kubeconfig's `exec` section, which names a program that prints the credential.
#[derive(Clone, PartialEq, Eq)]
pub struct ExecConfig {
    pub command: PathBuf,
    pub args: Vec<Secret>,
    pub env: Vec<(String, Secret)>,
    pub api_version: String,
    pub install_hint: Option<String>,
    /// The value of `KUBERNETES_EXEC_INFO`.
    pub exec_info: Secret,
}

impl std::fmt::Debug for ExecConfig {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "<plugin {}>", self.command.display())
    }
}
