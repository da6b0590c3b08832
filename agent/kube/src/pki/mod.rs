//! Keys, certificates, pins and bootstrap tokens.

mod certificate;
mod certified_key;
mod ecdsa_sha512;
mod endorsement;
mod key;
mod link;
mod link_signing;
mod p256;
pub mod pem;
mod pin;
mod purpose;
mod recovery;
mod request;
mod sec1;
mod spki;
mod token;
mod token_account;
mod tpm_key;

pub use certificate::{CaBundle, Certificate, Subject};
pub use certified_key::CertifiedKey;
pub use ecdsa_sha512::EcdsaP256Sha512;
pub use endorsement::{EndorsementKey, TpmAnswer, TpmChallenge};
pub use key::{FileKeys, KeyProvider, KeyStore, PrivateKey, TpmKeys};
pub use link::{Links, Successor};
pub use link_signing::sign_link;
pub use p256::public_point;
pub use pin::{KeyPin, PinError};
pub use purpose::{AltNames, Purpose, Usage};
pub use recovery::{RecoveryClaim, RecoveryError, RecoveryKey, RecoveryProof};
pub use request::{CertificateSpec, MismatchError};
pub use token::{BootstrapToken, EnrolmentToken, JoinToken, TokenError};
pub use token_account::{TokenAccount, TokenRole};
pub use tpm_key::{tls_error, tpm_cause};

use crate::problem::{Problem, Reason};

/// Why a key or a certificate cannot be read or made.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum PkiError {
    #[error("{0}")]
    Encoding(#[from] crate::text::EncodingError),
    #[error("its PEM is cut short or damaged")]
    BrokenPem,
    #[error("it holds no PEM certificate")]
    NoCertificate,
    #[error("it holds a certificate that is not valid X.509")]
    BadCertificate,
    #[error("it holds no PEM private key")]
    NoKey,
    #[error("its private key is encrypted, which is not supported; decrypt it with `openssl pkey`")]
    EncryptedKey,
    #[error(
        "its private key is damaged, or of a kind such as P-521 or RSA-1024 that is not supported; supported are RSA of 2048 to 4096 bits, \
         ECDSA on the named curves P-256 and P-384, and Ed25519"
    )]
    UnsupportedKey,
    #[error("the private key does not belong to the certificate")]
    KeyMismatch,
    #[error("cannot make a key or a certificate request")]
    Generation,
    #[error("{0}")]
    Tpm(#[from] keylet_platform::tpm::TpmError),
    #[error("the controller's challenge is for another key or another TPM")]
    Unanswerable,
}

/// For a key that could not be made, or could not sign.
impl From<PkiError> for Problem {
    fn from(error: PkiError) -> Self {
        match error {
            PkiError::Tpm(error) => error.into(),
            PkiError::Unanswerable => {
                Self::new(Reason::TpmFailed, error, "compare `keylet tpm identify` with `keylet fleet show`")
            }
            _ => Self::new(Reason::SystemError, error, "restart keylet, and report this if it comes back"),
        }
    }
}

/// The SHA-256 hash of `bytes`.
pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    let mut hash = [0; 32];
    hash.copy_from_slice(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref());
    hash
}

/// The first 64 bits of the SHA-256 of `bytes`.
pub fn short_hash(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(sha256(bytes).first_chunk().copied().unwrap_or_default())
}
