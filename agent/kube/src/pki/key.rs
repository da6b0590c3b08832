//! Private keys, and the providers that generate them and sign with them.

use std::fmt;
use std::sync::Arc;

use keylet_platform::reserve::Priority;
use keylet_platform::thread;
use keylet_platform::tpm::{Tpm, WrappedKey};
use rustls::SignatureScheme;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::SectionKind;
use rustls::sign::SigningKey;
use zeroize::Zeroizing;

use super::{Certificate, KeyPin, PkiError, pem, sec1, tpm_cause, tpm_key};
use crate::secret::Secret;

/// Where a private key is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyStore {
    File,
    Tpm,
}

/// Something that is done with a key, and that blocks if the key is in a TPM.
pub type KeyUse<T> = Box<dyn FnOnce(&PrivateKey) -> Result<T, PkiError> + Send>;

/// Generates private keys and signs with them. Only a key's provider interprets its stored form.
pub trait KeyProvider: Send + Sync {
    /// Makes an ECDSA key on P-256, and returns it through [`PrivateKey::load`]. This may block.
    fn generate(&self) -> Result<PrivateKey, PkiError>;

    /// Returns what signs with the key that is stored as `stored`. It must know its public key.
    fn signing_key(&self, stored: &[u8]) -> Result<Arc<dyn SigningKey>, PkiError>;
}

/// The provider of keys that are held in memory and stored as ordinary PEM files.
pub struct FileKeys;

impl KeyProvider for FileKeys {
    fn generate(&self) -> Result<PrivateKey, PkiError> {
        let pair =
            rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).map_err(|_| PkiError::Generation)?;
        PrivateKey::from_der(Zeroizing::new(pair).serialize_der().into())
    }

    fn signing_key(&self, stored: &[u8]) -> Result<Arc<dyn SigningKey>, PkiError> {
        let der = PrivateKeyDer::try_from(stored).map_err(|_| PkiError::UnsupportedKey)?;
        rustls::crypto::ring::sign::any_supported_type(&der).map_err(|_| PkiError::UnsupportedKey)
    }
}

/// The provider of keys that are made in the TPM of this process.
pub struct TpmKeys;

impl KeyProvider for TpmKeys {
    fn generate(&self) -> Result<PrivateKey, PkiError> {
        let stored = tpm_key::encode(&Tpm::open()?.create_key()?).map_err(|_| PkiError::Generation)?;
        PrivateKey::load(self, tpm_key::PEM_LABEL, stored.into())
    }

    fn signing_key(&self, stored: &[u8]) -> Result<Arc<dyn SigningKey>, PkiError> {
        Ok(Arc::new(tpm_key::TpmSigner(tpm_key::decode(stored).ok_or(PkiError::UnsupportedKey)?)))
    }
}

/// A handle to a private key, whose signatures are all made by the [`KeyProvider`] that it came from.
#[derive(Clone)]
pub struct PrivateKey(Arc<KeyParts>);

struct KeyParts {
    pem_label: &'static str,
    /// What [`PrivateKey::to_pem`] exports.
    stored: Zeroizing<Vec<u8>>,
    signing_key: Arc<dyn SigningKey>,
    pin: KeyPin,
}

impl PrivateKey {
    /// The key that `provider` stores as `stored`. It is exported as a PEM block with the label `pem_label`.
    pub fn load(
        provider: &dyn KeyProvider,
        pem_label: &'static str,
        stored: Zeroizing<Vec<u8>>,
    ) -> Result<Self, PkiError> {
        let signing_key = provider.signing_key(&stored)?;
        let pin = KeyPin::of_public_key(&signing_key.public_key().ok_or(PkiError::UnsupportedKey)?);
        Ok(Self(Arc::new(KeyParts { pem_label, stored, signing_key, pin })))
    }

    /// Reads the first key in a PEM file, in PKCS #8, PKCS #1 or SEC 1, or as [`TpmKeys`] stores one.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, PkiError> {
        Self::from_der(first_key(bytes)?)
    }

    /// As [`PrivateKey::from_pem`], but an EC key may lack its public half, as those from Java do.
    pub fn from_pem_for(bytes: &[u8], certificate: &Certificate) -> Result<Self, PkiError> {
        let der = first_key(bytes)?;
        Self::from_der(der.clone())
            .or_else(|error| Self::from_der(sec1::complete(&der, certificate).map_err(|_| error)?))
    }

    /// As in Go, the contents decide the form, whatever the label says.
    fn from_der(der: Zeroizing<Vec<u8>>) -> Result<Self, PkiError> {
        if tpm_key::decode(&der).is_some() {
            return Self::load(&TpmKeys, tpm_key::PEM_LABEL, der);
        }
        let typed = PrivateKeyDer::try_from(der.as_slice()).map_err(|_| PkiError::UnsupportedKey)?;
        let label = match typed {
            PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
            PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
            _ => "PRIVATE KEY",
        };
        Self::load(&FileKeys, label, der)
    }

    /// Exports the key in its stored form.
    pub fn to_pem(&self) -> Secret {
        Secret::new(pem::encode(self.0.pem_label, &self.0.stored))
    }

    pub fn store(&self) -> KeyStore {
        if self.0.pem_label == tpm_key::PEM_LABEL { KeyStore::Tpm } else { KeyStore::File }
    }

    /// Runs `work` with this key. For one in a TPM, that is on another thread.
    pub async fn without_blocking<T: Send + 'static>(&self, work: KeyUse<T>) -> Result<T, PkiError> {
        let key = self.clone();
        match self.store() {
            KeyStore::File => work(self),
            KeyStore::Tpm => thread::unblock(Priority::Renewal, move || work(&key)).await,
        }
    }

    /// Fails if the key can no longer sign, as when its TPM has been cleared.
    pub async fn check(&self) -> Result<(), PkiError> {
        self.without_blocking(Box::new(|key| key.sign(b"keylet self-test"))).await.map(drop)
    }

    /// The hash of the public key.
    pub fn pin(&self) -> KeyPin {
        self.0.pin
    }

    /// The public key, as the DER of a SubjectPublicKeyInfo.
    pub fn spki(&self) -> Vec<u8> {
        self.0.signing_key.public_key().map(|spki| spki.to_vec()).unwrap_or_default()
    }

    /// Signs with ECDSA on P-256 and SHA-256. That suits every key that keylet generates.
    pub(super) fn sign(&self, message: &[u8]) -> Result<Vec<u8>, PkiError> {
        let signer = self.0.signing_key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]);
        let signature = signer.ok_or(PkiError::UnsupportedKey)?.sign(message);
        signature.map_err(|error| tpm_cause(&error).map_or(PkiError::UnsupportedKey, PkiError::Tpm))
    }

    pub(super) fn wrapped(&self) -> Option<WrappedKey> {
        tpm_key::decode(&self.0.stored)
    }

    pub(super) fn signing_key(&self) -> Arc<dyn SigningKey> {
        self.0.signing_key.clone()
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
