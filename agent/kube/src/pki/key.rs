//! Private keys, alone and with their certificates.

use std::fmt;
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::SectionKind;
use rustls::sign::SigningKey;
use zeroize::Zeroizing;

use super::{CaPin, Certificate, PkiError, pem};
use crate::secret::Secret;

#[derive(Clone)]
pub struct PrivateKey(Arc<KeyParts>);

struct KeyParts {
    label: &'static str,
    der: Zeroizing<Vec<u8>>,
    signer: Arc<dyn SigningKey>,
    pin: CaPin,
}

impl PrivateKey {
    /// A fresh P-256 key.
    pub fn generate() -> Result<Self, PkiError> {
        let pair =
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(|_| PkiError::Generation)?;
        Self::from_der(Zeroizing::new(pair).serialize_der().into())
    }

    /// The first key in a PEM file, in PKCS #8, PKCS #1 or SEC 1.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, PkiError> {
        Self::from_der(first_key(bytes)?)
    }

    /// As [`PrivateKey::from_pem`], but an EC key may lack its public half, as those from Java do.
    pub fn from_pem_for(bytes: &[u8], certificate: &Certificate) -> Result<Self, PkiError> {
        let der = first_key(bytes)?;
        Self::from_der(der.clone())
            .or_else(|error| Self::from_der(super::sec1::complete(&der, certificate).map_err(|_| error)?))
    }

    /// As in Go, the contents decide the form, whatever the label says.
    fn from_der(der: Zeroizing<Vec<u8>>) -> Result<Self, PkiError> {
        let typed = PrivateKeyDer::try_from(der.as_slice()).map_err(|_| PkiError::UnsupportedKey)?;
        let label = match typed {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        let signer =
            rustls::crypto::ring::sign::any_supported_type(&typed).map_err(|_| PkiError::UnsupportedKey)?;
        let pin = CaPin::of_public_key(&signer.public_key().ok_or(PkiError::UnsupportedKey)?);
        Ok(Self(Arc::new(KeyParts { label, der, signer, pin })))
    }

    pub fn to_pem(&self) -> Secret {
        Secret::new(pem::encode(self.0.label, &self.0.der))
    }

    /// The hash of the public half.
    pub fn pin(&self) -> CaPin {
        self.0.pin
    }

    /// The public half, as a SubjectPublicKeyInfo.
    pub fn spki(&self) -> Vec<u8> {
        self.0.signer.public_key().map(|spki| spki.to_vec()).unwrap_or_default()
    }

    /// ECDSA with SHA-256, for the keys that keylet makes itself.
    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, PkiError> {
        let signer = self.0.signer.choose_scheme(&[rustls::SignatureScheme::ECDSA_NISTP256_SHA256]);
        signer.and_then(|signer| signer.sign(message).ok()).ok_or(PkiError::UnsupportedKey)
    }

    pub(super) fn der(&self) -> &[u8] {
        &self.0.der
    }
}

fn first_key(pem: &[u8]) -> Result<Zeroizing<Vec<u8>>, PkiError> {
    let kinds = [SectionKind::PrivateKey, SectionKind::RsaPrivateKey, SectionKind::EcPrivateKey];
    let block = pem::blocks(pem)?.into_iter().find(|block| kinds.contains(&block.kind));
    block.map(|block| block.der).ok_or(PkiError::NoKey)
}

impl PartialEq for PrivateKey {
    fn eq(&self, other: &Self) -> bool {
        self.pin() == other.pin()
    }
}

impl Eq for PrivateKey {}

impl fmt::Debug for PrivateKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "<key for {}>", self.pin())
    }
}

/// A certificate, any intermediates, and the key that belongs to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertifiedKey {
    /// Never empty.
    chain: Arc<[Certificate]>,
    key: PrivateKey,
}

impl CertifiedKey {
    pub fn new(chain: Vec<Certificate>, key: PrivateKey) -> Result<Self, PkiError> {
        if chain.first().ok_or(PkiError::NoCertificate)?.pin != key.pin() {
            return Err(PkiError::KeyMismatch);
        }
        Ok(Self { chain: chain.into(), key })
    }

    /// From one file that holds both.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, PkiError> {
        Self::new(Certificate::chain_from_pem(bytes)?, PrivateKey::from_pem(bytes)?)
    }

    pub fn leaf(&self) -> &Certificate {
        &self.chain[0]
    }

    pub fn key(&self) -> &PrivateKey {
        &self.key
    }

    pub fn chain_pem(&self) -> String {
        super::certificate::to_pem(&self.chain)
    }

    /// Certificates first and then the key, as the kubelet writes them.
    pub fn to_pem(&self) -> Secret {
        Secret::new([&self.chain_pem(), self.key.to_pem().expose()].concat())
    }

    pub fn for_tls(&self) -> rustls::sign::CertifiedKey {
        rustls::sign::CertifiedKey::new(
            self.chain.iter().map(|certificate| certificate.der.clone()).collect(),
            self.key.0.signer.clone(),
        )
    }
}
