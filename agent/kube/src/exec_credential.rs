//! The ExecCredential object, which a client and its exec plugin exchange.

use serde::{Deserialize, Serialize};

use crate::credential::{BearerToken, Credential};
use crate::pki::{Certificate, CertifiedKey, PkiError, PrivateKey};
use crate::secret::{self, Secret};
use crate::yaml;

/// An ExecCredential as a plugin prints it.
#[derive(Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecCredential {
    pub kind: String,
    pub api_version: String,
    pub status: ExecCredentialStatus,
}

/// The `status` of an ExecCredential: a [`Credential`] as text. Serializing it exposes the token and the key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ExecCredentialStatus {
    #[serde(with = "secret::exposed", skip_serializing_if = "Option::is_none")]
    pub token: Option<Secret>,
    /// The certificate chain in PEM.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_certificate_data: Option<String>,
    /// The private key in PEM.
    #[serde(with = "secret::exposed", skip_serializing_if = "Option::is_none")]
    pub client_key_data: Option<Secret>,
    /// An RFC 3339 time.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expiration_timestamp: Option<String>,
}

/// Why an [`ExecCredentialStatus`] holds no usable credential.
#[derive(Debug, thiserror::Error)]
pub enum ExecCredentialError {
    #[error("it gave no credential")]
    Empty,
    #[error("it gave a certificate without a key, or a key without a certificate")]
    Unpaired,
    #[error("{0}")]
    Token(&'static str),
    #[error("its certificate or key cannot be used: {0}")]
    Pki(#[from] PkiError),
}

impl ExecCredential {
    /// The value of `kind`.
    pub const KIND: &str = "ExecCredential";

    /// The reply to a client that asked for `api_version`.
    pub fn new(api_version: String, status: ExecCredentialStatus) -> Self {
        Self { kind: Self::KIND.to_owned(), api_version, status }
    }

    /// Reads what a plugin printed, or `KUBERNETES_EXEC_INFO`. A member that cannot be read is empty.
    ///
    /// Plugins are often hand-written scripts, and client-go lets them print YAML as well as JSON.
    pub fn parse(bytes: &[u8]) -> Self {
        let document = yaml::parse(bytes).unwrap_or_default();
        let status = |key| document.get("status").text_at(key).map(str::to_owned);
        Self {
            kind: document.text_at("kind").unwrap_or_default().to_owned(),
            api_version: document.text_at("apiVersion").unwrap_or_default().to_owned(),
            status: ExecCredentialStatus {
                token: status("token").map(Secret::new),
                client_certificate_data: status("clientCertificateData"),
                client_key_data: status("clientKeyData").map(Secret::new),
                expiration_timestamp: status("expirationTimestamp"),
            },
        }
    }
}

impl ExecCredentialStatus {
    /// Parses the token, and the certificate with its key. An empty member counts as absent.
    pub fn to_credential(&self) -> Result<Credential, ExecCredentialError> {
        let [token, chain, key] = [
            self.token.as_ref().map(Secret::expose),
            self.client_certificate_data.as_deref(),
            self.client_key_data.as_ref().map(Secret::expose),
        ]
        .map(|member| member.filter(|text| !text.is_empty()));
        let pair = match (chain, key) {
            (Some(chain), Some(key)) => Some(CertifiedKey::new(
                Certificate::chain_from_pem(chain.as_bytes())?,
                PrivateKey::from_pem(key.as_bytes())?,
            )?),
            (None, None) => None,
            _ => return Err(ExecCredentialError::Unpaired),
        };
        let token = token.map(BearerToken::parse).transpose().map_err(ExecCredentialError::Token)?;
        let credential = Credential { pair, token };
        if credential.is_empty() { Err(ExecCredentialError::Empty) } else { Ok(credential) }
    }
}

/// Exports the credential, private key included. No expiry is set.
impl From<&Credential> for ExecCredentialStatus {
    fn from(credential: &Credential) -> Self {
        Self {
            token: credential.token.as_ref().map(|token| Secret::new(token.expose().to_owned())),
            client_certificate_data: credential.pair.as_ref().map(CertifiedKey::chain_pem),
            client_key_data: credential.pair.as_ref().map(|pair| pair.key().to_pem()),
            expiration_timestamp: None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::json;

    #[test]
    fn json_and_yaml_are_read_as_it_is_written() {
        let credential = Credential { pair: None, token: Some(BearerToken::parse("hunter2").unwrap()) };
        let reply = ExecCredential::new("v1".to_owned(), (&credential).into());
        let text = json::to_string(&reply);
        assert_eq!(text, r#"{"kind":"ExecCredential","apiVersion":"v1","status":{"token":"hunter2"}}"#);
        assert_eq!(json::from_bytes::<ExecCredential>(text.as_bytes()).unwrap(), reply);
        for printed in [&text, "kind: ExecCredential\napiVersion: v1\nstatus: {token: hunter2}"] {
            assert_eq!(ExecCredential::parse(printed.as_bytes()), reply);
        }
        assert_eq!(reply.status.to_credential().unwrap(), credential);
        assert!(!format!("{reply:?}").contains("hunter2"));
    }
}
