//! A certificate chain together with its private key.

use std::sync::Arc;

use super::{Certificate, PkiError, PrivateKey};
use crate::secret::Secret;

/// A certificate, any intermediates, and the private key that belongs to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertifiedKey {
    /// Never empty.
    chain: Arc<[Certificate]>,
    key: PrivateKey,
}

impl CertifiedKey {
    /// Fails unless the first certificate is for `key`.
    pub fn new(chain: Vec<Certificate>, key: PrivateKey) -> Result<Self, PkiError> {
        if chain.first().ok_or(PkiError::NoCertificate)?.pin != key.pin() {
            return Err(PkiError::KeyMismatch);
        }
        Ok(Self { chain: chain.into(), key })
    }

    /// Reads one file that holds both the certificates and the key.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, PkiError> {
        Self::new(Certificate::chain_from_pem(bytes)?, PrivateKey::from_pem(bytes)?)
    }

    /// The certificate that is for the key.
    pub fn leaf(&self) -> &Certificate {
        &self.chain[0]
    }

    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    /// The certificate, and then any intermediates.
    pub fn chain(&self) -> &[Certificate] {
        &self.chain
    }

    /// The certificates in PEM, without the key.
    pub fn chain_pem(&self) -> String {
        super::certificate::to_pem(&self.chain)
    }

    /// Exports the certificates and then the key, as the kubelet writes them.
    pub fn to_pem(&self) -> Secret {
        Secret::new([&self.chain_pem(), self.key.to_pem().expose()].concat())
    }

    /// The same as rustls takes it. Its signatures are made by the key's provider.
    pub fn for_tls(&self) -> rustls::sign::CertifiedKey {
        rustls::sign::CertifiedKey::new(
            self.chain.iter().map(|certificate| certificate.der.clone()).collect(),
            self.key.signing_key(),
        )
    }
}
