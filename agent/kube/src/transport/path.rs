//! Having webpki validate a certificate path that Go accepts, and that webpki would refuse for a harmless extension.
//!
//! webpki is given the certificates without those extensions. When it asks whether such a certificate is signed,
//! the signature is checked over the original. All the validation is still webpki's.

use der::oid::ObjectIdentifier;
use der::oid::db::rfc5280 as oid;
use der::{AnyRef, Decode, Encode, Tagged};
use rustls::RootCertStore;
use rustls::client::verify_server_cert_signed_by_trust_anchor;
use rustls::pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm, UnixTime,
};
use rustls::server::ParsedCertificate;

use crate::pki::{Certificate, EcdsaP256Sha512};

/// A server's certificate and its intermediates, as webpki is to see them.
pub(super) struct Path {
    /// The server's own comes first.
    certificates: Vec<CertificateDer<'static>>,
    edits: Vec<Edit>,
}

/// The signed part of a certificate that has lost an extension, and that part as it was signed.
#[derive(Debug)]
struct Edit {
    edited: Vec<u8>,
    original: Vec<u8>,
}

/// A signature algorithm that verifies the original in place of an edited certificate.
#[derive(Debug)]
struct OverOriginal<'a> {
    algorithm: &'a dyn SignatureVerificationAlgorithm,
    edits: &'a [Edit],
}

impl Path {
    /// An intermediate that may not sign is left out, since webpki does not look at its key usage.
    pub fn new(leaf: &Certificate, intermediates: &[Certificate]) -> Self {
        let mut path = Self { certificates: Vec::new(), edits: Vec::new() };
        for certificate in [leaf].into_iter().chain(intermediates.iter().filter(|ca| ca.may_sign())) {
            let is_leaf = path.certificates.is_empty();
            let is_harmless = |id| match id {
                // A client that asks for no policy accepts every one.
                oid::ID_CE_CERTIFICATE_POLICIES => true,
                oid::ID_CE_EXT_KEY_USAGE => certificate.purpose.has_any_extended_usage(),
                // The server's own certificate signs no other here, so CA:TRUE gives it nothing.
                oid::ID_CE_BASIC_CONSTRAINTS => is_leaf && certificate.purpose.is_ca,
                _ => false,
            };
            match without_extensions(&certificate.der, &is_harmless) {
                Some((der, edit)) => {
                    path.certificates.push(der.into());
                    path.edits.push(edit);
                }
                None => path.certificates.push(certificate.der.clone()),
            }
        }
        path
    }

    pub fn leaf(&self) -> &CertificateDer<'static> {
        &self.certificates[0]
    }

    /// Validates the path from `leaf`, which is [`Self::leaf`] parsed, to one of `roots`.
    pub fn verify(
        &self,
        leaf: &ParsedCertificate,
        roots: &RootCertStore,
        now: UnixTime,
        algorithms: &[&dyn SignatureVerificationAlgorithm],
    ) -> Result<(), rustls::Error> {
        let algorithms = algorithms.iter().copied().chain([&EcdsaP256Sha512 as _]);
        let wrapped: Vec<_> =
            algorithms.map(|algorithm| OverOriginal { algorithm, edits: &self.edits }).collect();
        let wrapped: Vec<_> = wrapped.iter().map(|algorithm| algorithm as _).collect();
        verify_server_cert_signed_by_trust_anchor(leaf, roots, &self.certificates[1..], now, &wrapped)
    }
}

/// The certificate `der` without the extensions that `is_dropped` picks. `None` if it has none of them.
fn without_extensions(der: &[u8], is_dropped: &dyn Fn(ObjectIdentifier) -> bool) -> Option<(Vec<u8>, Edit)> {
    let fields = |der| Vec::<AnyRef>::from_der(der).ok();
    let mut certificate = fields(der)?;
    let original = certificate.first()?.to_der().ok()?;
    let mut body = fields(&original)?;
    // The extensions are the last field, inside an explicit tag.
    let last = body.pop().filter(|last| last.tag().is_context_specific())?;
    let mut extensions = fields(last.value())?;
    let before = extensions.len();
    extensions
        .retain(|one| !ObjectIdentifier::from_der_partial(one.value()).is_ok_and(|(id, _)| is_dropped(id)));
    let kept = (extensions.len() < before).then(|| extensions.to_der().ok())??;
    body.push(AnyRef::new(last.tag(), &kept).ok()?);
    let edited = body.to_der().ok()?;
    certificate[0] = AnyRef::from_der(&edited).ok()?;
    Some((certificate.to_der().ok()?, Edit { edited, original }))
}

impl SignatureVerificationAlgorithm for OverOriginal<'_> {
    fn verify_signature(&self, key: &[u8], message: &[u8], signature: &[u8]) -> Result<(), InvalidSignature> {
        let edit = self.edits.iter().find(|edit| edit.edited == message);
        self.algorithm.verify_signature(key, edit.map_or(message, |edit| &edit.original), signature)
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.algorithm.signature_alg_id()
    }
}
