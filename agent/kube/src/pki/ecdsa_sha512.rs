//! ECDSA on P-256 with SHA-512, with which some CAs sign. ring lacks it, so the `p256` crate verifies it.

use ::p256::ecdsa::signature::hazmat::PrehashVerifier;
use ::p256::ecdsa::{Signature, VerifyingKey};
use ring::digest::{SHA512, digest};
use rustls::pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm, alg_id};

/// The signature algorithm `ecdsa-with-SHA512`, for keys on P-256.
#[derive(Debug)]
pub struct EcdsaP256Sha512;

impl SignatureVerificationAlgorithm for EcdsaP256Sha512 {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let verify = || {
            let (key, signature) = (VerifyingKey::from_sec1_bytes(key)?, Signature::from_der(signature)?);
            key.verify_prehash(digest(&SHA512, message).as_ref(), &signature)
        };
        verify().map_err(|_| InvalidSignature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_P256
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        alg_id::ECDSA_SHA512
    }
}
