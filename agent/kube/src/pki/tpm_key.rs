//! Storing and using a key that was made in a TPM and cannot leave it.
//!
//! Such a key is stored wrapped, as the `TSS2 PRIVATE KEY` that OpenSSL's provider reads. Reading one needs no TPM.

use std::sync::Arc;

use der::asn1::{AnyRef, ObjectIdentifier, OctetStringRef, UintRef};
use der::{Decode, Encode, Sequence, Tag};
use keylet_platform::tpm::{EkAlgorithm, Tpm, TpmError, WrappedKey};
use rustls::pki_types::SubjectPublicKeyInfoDer;
use rustls::sign::{Signer, SigningKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

use super::{sha256, spki};

pub(super) const PEM_LABEL: &str = "TSS2 PRIVATE KEY";
const LOADABLE_KEY: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.23.133.10.1.3");

#[derive(Sequence)]
struct KeyFile<'a> {
    kind: ObjectIdentifier,
    /// A BOOLEAN. It is not decoded, since other tools write one that is not DER.
    #[asn1(context_specific = "0")]
    empty_auth: AnyRef<'a>,
    parent: u32,
    public: &'a OctetStringRef,
    private: &'a OctetStringRef,
}

#[derive(Sequence)]
struct EcdsaSignature<'a> {
    r: UintRef<'a>,
    s: UintRef<'a>,
}

/// Signs by sending the digest to the TPM of this process. That blocks.
#[derive(Clone, Debug)]
pub(super) struct TpmSigner(pub WrappedKey);

/// `None` unless `der` is a key that keylet has made in a TPM.
pub(super) fn decode(der: &[u8]) -> Option<WrappedKey> {
    let file = KeyFile::from_der(der).ok().filter(|file| file.kind == LOADABLE_KEY)?;
    WrappedKey::from_parts(file.parent, file.public.as_bytes(), file.private.as_bytes())
}

pub(super) fn encode(key: &WrappedKey) -> der::Result<Vec<u8>> {
    let (parent, public, private) = key.to_parts();
    let (public, private) = (OctetStringRef::new(&public)?, OctetStringRef::new(&private)?);
    KeyFile { kind: LOADABLE_KEY, empty_auth: AnyRef::new(Tag::Boolean, &[0xff])?, parent, public, private }
        .to_der()
}

/// The error of a signature that the TPM has not made.
pub fn tls_error(cause: TpmError) -> rustls::Error {
    rustls::Error::Other(rustls::OtherError(Arc::new(cause)))
}

/// The TPM's error, where that is why a signature failed.
pub fn tpm_cause(error: &rustls::Error) -> Option<TpmError> {
    let rustls::Error::Other(other) = error else { return None };
    other.0.downcast_ref().cloned()
}

impl SigningKey for TpmSigner {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        offered.contains(&self.scheme()).then(|| Box::new(self.clone()) as _)
    }

    fn public_key(&self) -> Option<SubjectPublicKeyInfoDer<'_>> {
        Some(spki::encode(EkAlgorithm::P256, self.0.point()).into())
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for TpmSigner {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let to_der =
            |[r, s]: [Vec<u8>; 2]| EcdsaSignature { r: UintRef::new(&r)?, s: UintRef::new(&s)? }.to_der();
        let signature = Tpm::open().and_then(|mut tpm| tpm.sign(&self.0, &sha256(message)));
        let signature = signature.and_then(|signature| to_der(signature).map_err(|_| TpmError::BadReply));
        signature.map_err(tls_error)
    }

    fn scheme(&self) -> SignatureScheme {
        SignatureScheme::ECDSA_NISTP256_SHA256
    }
}
