//! Adds the public key to an EC private key that lacks it. ring needs it there, and Go does not.

use der::asn1::{BitStringRef, OctetStringRef};
use der::{AnyRef, Decode, Encode, Sequence};
use x509_cert::certificate::{CertificateInner, Raw};
use zeroize::Zeroizing;

use super::Certificate;

/// An EC private key in SEC 1 (RFC 5915).
#[derive(Sequence)]
struct EcPrivateKey<'a> {
    version: u8,
    private_key: &'a OctetStringRef,
    #[asn1(context_specific = "0", optional = "true")]
    parameters: Option<AnyRef<'a>>,
    #[asn1(context_specific = "1", optional = "true")]
    public_key: Option<BitStringRef<'a>>,
}

/// The PKCS #8 wrapper of a private key (RFC 5958).
#[derive(Sequence)]
struct OneAsymmetricKey<'a> {
    version: u8,
    algorithm: AnyRef<'a>,
    private_key: &'a OctetStringRef,
    attributes: Option<AnyRef<'a>>,
    public_key: Option<AnyRef<'a>>,
}

/// `key`, in SEC 1 or PKCS #8, as SEC 1 with the public key of `certificate`. ring checks that the two match.
pub(super) fn complete(key: &[u8], certificate: &Certificate) -> der::Result<Zeroizing<Vec<u8>>> {
    let sec1 = OneAsymmetricKey::from_der(key).map_or(key, |wrapper| wrapper.private_key.as_bytes());
    let parsed = CertificateInner::<Raw>::from_der(&certificate.der)?;
    let public_key = Some((&parsed.tbs_certificate().subject_public_key_info().subject_public_key).into());
    EcPrivateKey { parameters: None, public_key, ..EcPrivateKey::from_der(sec1)? }
        .to_der()
        .map(Zeroizing::new)
}
