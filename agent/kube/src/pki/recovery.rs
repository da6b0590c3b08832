//! Recovery keys and proofs, by which a box whose certificate has expired shows that it is the same box.

use std::fmt::{self, Display};
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};

use super::{KeyPin, PkiError, PrivateKey, Subject, p256};

/// The public half of a box's recovery key. As text, it is the SubjectPublicKeyInfo in base64.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryKey(Vec<u8>);

/// What a recovery proof signs: the signer, subject and key of one CSR.
///
/// The signer is included so that a proof for a certificate cannot be reused to register a new recovery key.
#[derive(Clone, Copy)]
pub struct RecoveryClaim<'a> {
    pub signer: &'a str,
    pub subject: &'a Subject,
    pub key: KeyPin,
}

/// A recovery key's signature of a [`RecoveryClaim`] at some time. As text, it is `v1.TIME.SIGNATURE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RecoveryProof {
    /// Unix seconds by the cluster's clock. Without it, an old proof and its key would work for ever.
    pub at: i64,
    signature: Vec<u8>,
}

/// Why a recovery key or proof cannot be read.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RecoveryError {
    #[error("a recovery key is an ECDSA key on P-256")]
    Key,
    #[error("the recovery proof is malformed")]
    Proof,
}

impl RecoveryKey {
    /// A CSR to this signer registers its key as the requester's recovery key. Nothing is issued.
    pub const SIGNER: &str = "keylet.internal/recovery-key";

    pub fn from_spki(der: &[u8]) -> Result<Self, RecoveryError> {
        p256::public_point(der).map(|_| Self(der.to_vec())).ok_or(RecoveryError::Key)
    }

    pub fn of(key: &PrivateKey) -> Result<Self, RecoveryError> {
        Self::from_spki(&key.spki())
    }

    /// Whether `proof` is this key's signature of `claim`.
    pub fn has_signed(&self, claim: RecoveryClaim<'_>, proof: &RecoveryProof) -> bool {
        p256::public_point(&self.0).is_some_and(|point| {
            let key = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, point);
            key.verify(claim.statement(proof.at).as_bytes(), &proof.signature).is_ok()
        })
    }
}

impl RecoveryClaim<'_> {
    fn statement(&self, at: i64) -> String {
        format!("keylet recovery proof v1\n{}\n{}\n{at}\n{}", self.signer, self.key, self.subject)
    }
}

impl RecoveryProof {
    /// The annotation of the CSR that carries it.
    pub const ANNOTATION: &str = "keylet/recovery-proof";

    /// Signs `claim` at the Unix time `at`.
    pub async fn sign(
        recovery_key: &PrivateKey,
        claim: RecoveryClaim<'_>,
        at: i64,
    ) -> Result<Self, PkiError> {
        let statement = claim.statement(at);
        let signature = recovery_key.without_blocking(Box::new(move |key| key.sign(statement.as_bytes())));
        Ok(Self { at, signature: signature.await? })
    }

    pub fn to_annotation(&self) -> (&'static str, String) {
        (Self::ANNOTATION, self.to_string())
    }
}

impl FromStr for RecoveryKey {
    type Err = RecoveryError;

    fn from_str(text: &str) -> Result<Self, RecoveryError> {
        Self::from_spki(&BASE64_STANDARD.decode(text.trim()).map_err(|_| RecoveryError::Key)?)
    }
}

impl Display for RecoveryKey {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl FromStr for RecoveryProof {
    type Err = RecoveryError;

    fn from_str(text: &str) -> Result<Self, RecoveryError> {
        let parts = text.strip_prefix("v1.").and_then(|rest| rest.split_once('.'));
        let proof = parts.and_then(|(at, signature)| {
            Some(Self { at: at.parse().ok()?, signature: BASE64_STANDARD.decode(signature).ok()? })
        });
        proof.ok_or(RecoveryError::Proof)
    }
}

impl Display for RecoveryProof {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "v1.{}.{}", self.at, BASE64_STANDARD.encode(&self.signature))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pki::{FileKeys, KeyProvider};

    #[test]
    fn a_proof_holds_for_one_signer_subject_key_and_time() {
        let [own, new, other] = [(); 3].map(|()| FileKeys.generate().unwrap());
        let named = |name: &str| Subject { common_name: name.to_owned(), organizations: Vec::new() };
        let (subject, stranger) = (named("a"), named("b"));
        let claim = RecoveryClaim { signer: "s", subject: &subject, key: new.pin() };
        let proof: RecoveryProof =
            smol::block_on(RecoveryProof::sign(&own, claim, 7)).unwrap().to_string().parse().unwrap();
        let public: RecoveryKey = RecoveryKey::of(&own).unwrap().to_string().parse().unwrap();
        assert!(public.has_signed(claim, &proof));
        assert!(!public.has_signed(RecoveryClaim { signer: RecoveryKey::SIGNER, ..claim }, &proof));
        assert!(!public.has_signed(RecoveryClaim { subject: &stranger, ..claim }, &proof));
        assert!(!public.has_signed(RecoveryClaim { key: other.pin(), ..claim }, &proof));
        assert!(!public.has_signed(claim, &RecoveryProof { at: 8, ..proof.clone() }));
        assert!(!RecoveryKey::of(&other).unwrap().has_signed(claim, &proof));
    }
}
