//! A TPM's endorsement keys, and the challenge by which a box proves that its key is in the TPM that has one of them.
//!
//! `docs/tpm.md` describes the protocol.

use std::sync::{Mutex, PoisonError};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_platform::tpm::{self, Credential, EkAlgorithm, Tpm, TpmError};

use super::{KeyPin, PrivateKey, sha256, spki};
use crate::text::hex;

/// The public half of an endorsement key. Its hash names a TPM on the inventory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndorsementKey(tpm::EndorsementKey);

/// What the controller puts in a condition of a CSR whose key must be in a TPM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TpmChallenge {
    /// The endorsement key that it is encrypted to.
    pub ek: KeyPin,
    /// The SHA-256 of the answer. With it, a controller needs no memory of its challenges.
    pub digest: [u8; 32],
    pub credential: Credential,
}

/// The secret in a [`TpmChallenge`]. It is of no use but to have that challenge's CSR approved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TpmAnswer(pub [u8; 16]);

impl EndorsementKey {
    /// The annotations of a CSR that offer a key, in the order of [`EkAlgorithm::ALL`].
    pub const ANNOTATIONS: [&str; 3] = ["keylet/tpm-ek-rsa2048", "keylet/tpm-ek-p256", "keylet/tpm-ek-p384"];

    /// Those of the TPM of this process. The call blocks, the first time perhaps for a minute.
    pub fn all() -> Result<Vec<Self>, TpmError> {
        static KNOWN: Mutex<(String, Vec<EndorsementKey>)> = Mutex::new((String::new(), Vec::new()));
        let (device, mut known) = (tpm::device(), KNOWN.lock().unwrap_or_else(PoisonError::into_inner));
        let device = device.to_string_lossy();
        if known.0 != device || known.1.is_empty() {
            *known = (device.into_owned(), Tpm::open()?.endorsement_keys()?.into_iter().map(Self).collect());
        }
        Ok(known.1.clone())
    }

    /// Reads an annotation's value, which is a SubjectPublicKeyInfo in base64.
    pub fn from_annotation(text: &str) -> Option<Self> {
        let der = BASE64_STANDARD.decode(text).ok()?;
        EkAlgorithm::ALL.into_iter().find_map(|algorithm| {
            let (before, after) = spki::frame(algorithm);
            let public = der.strip_prefix(before)?.strip_suffix(after)?.to_vec();
            (public.len() == algorithm.public_bytes())
                .then_some(Self(tpm::EndorsementKey { algorithm, public }))
        })
    }

    /// The key and the value of the annotation that offers it.
    pub fn to_annotation(&self) -> (&'static str, String) {
        (Self::ANNOTATIONS[self.algorithm() as usize], BASE64_STANDARD.encode(self.spki()))
    }

    pub fn algorithm(&self) -> EkAlgorithm {
        self.0.algorithm
    }

    /// The modulus, or the two coordinates.
    pub fn public(&self) -> &[u8] {
        &self.0.public
    }

    /// The hash of its SubjectPublicKeyInfo.
    pub fn pin(&self) -> KeyPin {
        KeyPin::of_public_key(&self.spki())
    }

    fn spki(&self) -> Vec<u8> {
        spki::encode(self.algorithm(), self.public())
    }
}

impl TpmChallenge {
    /// The type of its condition.
    pub const CONDITION: &str = "TPMChallenge";

    /// Reads its condition's message.
    pub fn from_message(text: &str) -> Option<Self> {
        let bytes = BASE64_STANDARD.decode(text).ok()?;
        let (ek, rest) = bytes.split_first_chunk()?;
        let (digest, credential) = rest.split_first_chunk()?;
        Some(Self { ek: KeyPin(*ek), digest: *digest, credential: Credential::from_bytes(credential)? })
    }

    /// The three members in base64. That is at most 504 characters, so a box keeps all of it.
    pub fn to_message(&self) -> String {
        BASE64_STANDARD.encode([&self.ek.0[..], &self.digest, &self.credential.to_bytes()].concat())
    }

    pub fn is_answered_by(&self, answer: TpmAnswer) -> bool {
        sha256(&answer.0) == self.digest
    }

    /// Has the TPM recover the answer. `None` if the challenge is for another key or TPM. The call blocks.
    pub fn answer(&self, key: &PrivateKey) -> Result<Option<TpmAnswer>, TpmError> {
        let Some(key) = key.wrapped() else { return Ok(None) };
        let Some(ek) = EndorsementKey::all()?.into_iter().find(|ek| ek.pin() == self.ek) else {
            return Ok(None);
        };
        match Tpm::open()?.activate_credential(&key, ek.algorithm(), &self.credential) {
            Err(error) if error.blames_an_argument() => Ok(None),
            secret => Ok(secret?.try_into().ok().map(TpmAnswer)),
        }
    }
}

impl TpmAnswer {
    /// A CSR to this signer carries an answer, since a box cannot change the CSR that was challenged. Nothing is issued.
    pub const SIGNER: &str = "keylet.internal/tpm-answer";
    /// The annotation of that CSR which holds the answer.
    pub const ANNOTATION: &str = "keylet/tpm-answer";

    pub fn from_annotation(text: &str) -> Option<Self> {
        BASE64_STANDARD.decode(text).ok()?.try_into().ok().map(Self)
    }

    pub fn to_annotation(self) -> (&'static str, String) {
        (Self::ANNOTATION, BASE64_STANDARD.encode(self.0))
    }

    /// The name of its CSR. Nobody can take that name beforehand, since it follows from the answer.
    pub fn request_name(self, challenged: &str) -> String {
        format!("{challenged}-{}", hex(&sha256(&[b"name", &self.0[..]].concat())[..8]))
    }

    /// The name of the CSR that was challenged, from that of the answer's.
    pub fn challenged_name(request_name: &str) -> Option<&str> {
        request_name.rsplit_once('-').map(|(challenged, _)| challenged).filter(|name| !name.is_empty())
    }
}
