//! Making a [link](super::Links).
//!
//! The fields are copied as DER. A certificate builder would encode the names anew, and verifiers compare their bytes.

use der::asn1::{BitStringRef, OctetString};
use der::oid::ObjectIdentifier;
use der::oid::db::rfc5280 as oid;
use der::{AnyRef, Decode, Encode, Tag, TagNumber};
use rustls::SignatureScheme;
use rustls::pki_types::{AlgorithmIdentifier, alg_id};
use x509_cert::certificate::{CertificateInner, Raw};
use x509_cert::ext::Extension;

use super::purpose::URI;
use super::{Certificate, PkiError, PrivateKey, sha256};

/// The signature algorithm for each kind of key.
const ALGORITHMS: [(SignatureScheme, AlgorithmIdentifier); 4] = [
    (SignatureScheme::RSA_PKCS1_SHA256, alg_id::RSA_PKCS1_SHA256),
    (SignatureScheme::ECDSA_NISTP256_SHA256, alg_id::ECDSA_SHA256),
    (SignatureScheme::ECDSA_NISTP384_SHA384, alg_id::ECDSA_SHA384),
    (SignatureScheme::ED25519, alg_id::ED25519),
];
/// The extensions that a link takes over from the new CA.
const COPIED: [ObjectIdentifier; 4] = [
    oid::ID_CE_SUBJECT_KEY_IDENTIFIER,
    oid::ID_CE_KEY_USAGE,
    oid::ID_CE_EXT_KEY_USAGE,
    oid::ID_CE_NAME_CONSTRAINTS,
];

/// The fields of a certificate that a link is made from, each in DER.
struct Fields {
    validity: Vec<u8>,
    subject: Vec<u8>,
    public_key: Vec<u8>,
    extensions: Vec<Extension>,
}

/// The link from the CA `old`, whose private key is `key`, to the CA `new`. It has the name, key and dates of `new`.
pub fn sign_link(new: &Certificate, old: &Certificate, key: &PrivateKey) -> Result<Certificate, PkiError> {
    let signing_key = key.signing_key();
    let (signer, algorithm) = ALGORITHMS
        .iter()
        .find_map(|(scheme, algorithm)| Some((signing_key.choose_scheme(&[*scheme])?, algorithm)))
        .ok_or(PkiError::UnsupportedKey)?;
    let link = || {
        let algorithm = encode(Tag::Sequence, &[algorithm])?;
        let body = body(new, old, &algorithm)?;
        let signature = BitStringRef::from_bytes(&signer.sign(&body).ok()?).ok()?.to_der().ok()?;
        encode(Tag::Sequence, &[&body, &algorithm, &signature])
    };
    Certificate::from_der(&link().ok_or(PkiError::BadCertificate)?)
}

/// The link's TBSCertificate.
fn body(new: &Certificate, old: &Certificate, algorithm: &[u8]) -> Option<Vec<u8>> {
    let context = |constructed, number| Tag::ContextSpecific { constructed, number: TagNumber(number) };
    let extension = |extn_id, critical, field: &[u8]| {
        let extn_value = OctetString::new(encode(Tag::Sequence, &[field])?).ok()?;
        Extension { extn_id, critical, extn_value }.to_der().ok()
    };
    // The leading byte makes it positive.
    let serial = encode(Tag::Integer, &[&[1], &sha256(&[&*new.der, &*old.der].concat())[..16]])?;
    let (new, old) = (Fields::of(new)?, Fields::of(old)?);

    let mut extensions = extension(oid::ID_CE_BASIC_CONSTRAINTS, true, &true.to_der().ok()?)?;
    extensions.extend(extension(
        oid::ID_CE_SUBJECT_ALT_NAME,
        false,
        &encode(URI, &[Certificate::LINK_MARKER.as_bytes()])?,
    )?);
    for copied in new.extensions.iter().filter(|it| COPIED.contains(&it.extn_id)) {
        extensions.extend(copied.to_der().ok()?);
    }
    // Without this, OpenSSL takes a link between two CAs of one name for a root.
    if let Some(id) = old.extensions.iter().find(|it| it.extn_id == oid::ID_CE_SUBJECT_KEY_IDENTIFIER) {
        let id = encode(context(false, 0), &[AnyRef::from_der(id.extn_value.as_bytes()).ok()?.value()])?;
        extensions.extend(extension(oid::ID_CE_AUTHORITY_KEY_IDENTIFIER, false, &id)?);
    }
    let version_3 = encode(context(true, 0), &[&encode(Tag::Integer, &[&[2]])?])?;
    let extensions = encode(context(true, 3), &[&encode(Tag::Sequence, &[&extensions])?])?;
    encode(
        Tag::Sequence,
        &[
            &version_3,
            &serial,
            algorithm,
            &old.subject,
            &new.validity,
            &new.subject,
            &new.public_key,
            &extensions,
        ],
    )
}

impl Fields {
    fn of(certificate: &Certificate) -> Option<Self> {
        let parsed = CertificateInner::<Raw>::from_der(&certificate.der).ok()?;
        let body = Vec::<AnyRef>::from_der(&certificate.der).ok()?.first()?.to_der().ok()?;
        // Before the validity come a version, except in version 1, the serial, the algorithm and the issuer.
        let mut fields =
            Vec::<AnyRef>::from_der(&body).ok()?.into_iter().skip(4 - usize::from(certificate.is_version_1));
        let mut next = || fields.next()?.to_der().ok();
        let extensions = parsed.tbs_certificate().extensions().cloned().unwrap_or_default();
        Some(Self { validity: next()?, subject: next()?, public_key: next()?, extensions })
    }
}

fn encode(tag: Tag, contents: &[&[u8]]) -> Option<Vec<u8>> {
    AnyRef::new(tag, &contents.concat()).ok()?.to_der().ok()
}
