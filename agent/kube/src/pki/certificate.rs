//! X.509 certificates, and bundles of CAs.

use std::fmt::{self, Display};
use std::sync::Arc;

use der::asn1::BitStringRef;
use der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use der::oid::db::rfc5912::{ID_EC_PUBLIC_KEY, RSA_ENCRYPTION};
use der::{AnyRef, Decode, Encode, Sequence};
use keylet_core::schedule::Validity;
use keylet_core::time::ClusterTime;
use ring::signature::{self, UnparsedPublicKey, VerificationAlgorithm};
use rustls::pki_types::pem::SectionKind;
use rustls::pki_types::{CertificateDer, SignatureVerificationAlgorithm};
use x509_cert::certificate::{CertificateInner, Raw, Version};
use x509_cert::name::Name;
use x509_cert::spki::SubjectPublicKeyInfoOwned;

use super::{EcdsaP256Sha512, KeyPin, PkiError, Purpose, pem, sha256};
use crate::text::hex;

/// The outer layer of a certificate. The body is not parsed, so it keeps the exact bytes that were signed.
#[derive(Sequence)]
struct SignedCertificate<'a> {
    tbs_certificate: AnyRef<'a>,
    signature_algorithm: AnyRef<'a>,
    signature: BitStringRef<'a>,
}

/// A certificate's subject. To Kubernetes, the common name is the user and the organizations are its groups.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Subject {
    pub common_name: String,
    /// Sorted.
    pub organizations: Vec<String>,
}

impl Subject {
    fn of(name: &Name) -> Self {
        let values = |oid| {
            let attributes = name.iter().filter(move |attribute| attribute.oid == oid);
            attributes.map(|attribute| String::from_utf8_lossy(attribute.value.value()).into_owned())
        };
        let mut organizations: Vec<_> = values(ORGANIZATION_NAME).collect();
        organizations.sort_unstable();
        Self { common_name: values(COMMON_NAME).last().unwrap_or_default(), organizations }
    }
}

impl Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.organizations.iter().try_for_each(|organization| write!(out, "O={organization}, "))?;
        write!(out, "CN={}", self.common_name)
    }
}

/// An X.509 certificate, with the fields that keylet uses parsed.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Certificate {
    pub der: CertificateDer<'static>,
    pub subject: Subject,
    pub issuer: Subject,
    /// The serial number in hex.
    pub serial: String,
    pub not_before: ClusterTime,
    pub not_after: ClusterTime,
    /// The hash of its public key.
    pub pin: KeyPin,
    pub is_self_issued: bool,
    pub purpose: Purpose,
    /// The kind of its key, if keylet cannot verify signatures by it.
    pub unsupported_key: Option<&'static str>,
    /// Whether it is of X.509 version 1, which has no extensions.
    pub(super) is_version_1: bool,
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Result<Self, PkiError> {
        // The strict profile refuses serials that Go accepts.
        let parsed = CertificateInner::<Raw>::from_der(der).map_err(|_| PkiError::BadCertificate)?;
        let body = parsed.tbs_certificate();
        let time = |time: x509_cert::time::Time| ClusterTime(0) + time.to_unix_duration();
        let serial = body.serial_number().as_bytes();
        let public_key = body.subject_public_key_info().to_der().map_err(|_| PkiError::BadCertificate)?;
        Ok(Self {
            der: der.to_vec().into(),
            subject: Subject::of(body.subject()),
            issuer: Subject::of(body.issuer()),
            serial: hex(serial.strip_prefix(&[0]).filter(|rest| !rest.is_empty()).unwrap_or(serial)),
            not_before: time(body.validity().not_before),
            not_after: time(body.validity().not_after),
            pin: KeyPin::of_public_key(&public_key),
            is_self_issued: body.issuer() == body.subject(),
            purpose: Purpose::read(body.extensions().map_or(&[], Vec::as_slice)),
            unsupported_key: unsupported_key(body.subject_public_key_info()),
            is_version_1: body.version() == Version::V1,
        })
    }

    /// Whether Go takes it for a CA when it is trusted.
    pub fn may_sign(&self) -> bool {
        self.is_version_1 || self.purpose.may_sign_certificates()
    }

    /// The URI that a link certificate has as a subject alternative name.
    pub const LINK_MARKER: &str = "urn:keylet:link";

    /// Whether it is a link certificate, whoever has signed it.
    pub fn is_link(&self) -> bool {
        self.purpose.may_sign_certificates()
            && self.purpose.uris.iter().any(|uri| uri == Certificate::LINK_MARKER)
    }

    /// Whether its key has signed `other`. Names are not compared, since a new CA often has the name of the old.
    pub fn has_signed(&self, other: &Self) -> bool {
        static ALGORITHMS: [&dyn VerificationAlgorithm; 11] = [
            &signature::ECDSA_P256_SHA256_ASN1,
            &signature::RSA_PKCS1_2048_8192_SHA256,
            &signature::ECDSA_P384_SHA384_ASN1,
            &signature::ED25519,
            &signature::ECDSA_P256_SHA384_ASN1,
            &signature::ECDSA_P384_SHA256_ASN1,
            &signature::RSA_PKCS1_2048_8192_SHA384,
            &signature::RSA_PKCS1_2048_8192_SHA512,
            &signature::RSA_PSS_2048_8192_SHA256,
            &signature::RSA_PSS_2048_8192_SHA384,
            &signature::RSA_PSS_2048_8192_SHA512,
        ];
        let (Ok(own), Ok(signed)) =
            (CertificateInner::<Raw>::from_der(&self.der), SignedCertificate::from_der(&other.der))
        else {
            return false;
        };
        let key = own.tbs_certificate().subject_public_key_info().subject_public_key.raw_bytes();
        let (body, signature) =
            (signed.tbs_certificate.to_der().unwrap_or_default(), signed.signature.raw_bytes());
        ALGORITHMS
            .iter()
            .any(|algorithm| UnparsedPublicKey::new(*algorithm, key).verify(&body, signature).is_ok())
            || (signed.signature_algorithm.value() == &*EcdsaP256Sha512.signature_alg_id()
                && EcdsaP256Sha512.verify_signature(key, &body, signature).is_ok())
    }

    /// Reads every certificate in a PEM file. There must be at least one.
    pub fn chain_from_pem(bytes: &[u8]) -> Result<Vec<Self>, PkiError> {
        let chain = Self::each_in_pem(bytes)?.collect::<Result<Vec<_>, _>>()?;
        if chain.is_empty() { Err(PkiError::NoCertificate) } else { Ok(chain) }
    }

    fn each_in_pem(bytes: &[u8]) -> Result<impl Iterator<Item = Result<Self, PkiError>>, PkiError> {
        let blocks = pem::blocks(bytes)?.into_iter().filter(|block| block.kind == SectionKind::Certificate);
        Ok(blocks.map(|block| Self::from_der(&block.der)))
    }

    /// The SHA-256 of the whole certificate, in hex.
    pub fn fingerprint(&self) -> String {
        hex(&sha256(&self.der))
    }

    /// Its validity period, going by the certificate's own dates alone.
    pub fn validity(&self) -> Validity {
        let [high, low, ..] = sha256(&self.der);
        Validity::from_dates(self.not_before, self.not_after, u16::from_be_bytes([high, low]))
    }
}

/// Tells a key's kind by its length in bytes.
fn unsupported_key(key: &SubjectPublicKeyInfoOwned) -> Option<&'static str> {
    match (key.algorithm.oid, key.subject_public_key.raw_bytes().len()) {
        (ID_EC_PUBLIC_KEY, 65 | 97) => None,
        (ID_EC_PUBLIC_KEY, _) => Some("a key on P-521, or on another curve than P-256 and P-384"),
        (RSA_ENCRYPTION, ..264) => Some("an RSA key of under 2048 bits"),
        _ => None,
    }
}

pub(super) fn to_pem(certificates: &[Certificate]) -> String {
    certificates.iter().map(|certificate| pem::encode("CERTIFICATE", &certificate.der)).collect()
}

/// One or more CA certificates, all trusted alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CaBundle(Arc<[Certificate]>);

impl CaBundle {
    /// As in Go, a certificate that cannot be read does not spoil the others.
    pub fn from_pem(bytes: &[u8]) -> Result<Self, PkiError> {
        let (read, unread): (Vec<_>, Vec<_>) = Certificate::each_in_pem(bytes)?.partition(Result::is_ok);
        let missing = if unread.is_empty() { PkiError::NoCertificate } else { PkiError::BadCertificate };
        Self::new(read.into_iter().flatten().collect()).ok_or(missing)
    }

    pub fn certificates(&self) -> &[Certificate] {
        &self.0
    }

    /// Those of the CAs that `keep` picks, if any.
    pub fn only(&self, keep: impl Fn(&Certificate) -> bool) -> Option<Self> {
        Self::new(self.0.iter().filter(|certificate| keep(certificate)).cloned().collect())
    }

    /// These CAs, and those of `more` whose key is not among them.
    pub fn with(&self, more: Option<&Self>) -> Self {
        let more = more.iter().flat_map(|more| more.0.iter());
        let new = more.filter(|ca| self.0.iter().all(|own| own.pin != ca.pin));
        Self(self.0.iter().chain(new).cloned().collect())
    }

    /// These CAs, and each intermediate CA in `all` that they have signed, directly or through another.
    pub fn with_intermediates_from(mut self, all: &Self) -> Self {
        loop {
            let signed = all.only(|ca| ca.purpose.may_sign_certificates() && self.issuer_of(ca).is_some());
            match self.with(signed.as_ref()) {
                more if more.0.len() > self.0.len() => self = more,
                _ => return self,
            }
        }
    }

    /// The CA that [has signed](Certificate::has_signed) `certificate`.
    pub fn issuer_of(&self, certificate: &Certificate) -> Option<&Certificate> {
        self.0.iter().find(|ca| ca.has_signed(certificate))
    }

    pub fn to_pem(&self) -> String {
        to_pem(&self.0)
    }

    /// `None` if there are no certificates.
    pub fn new(certificates: Vec<Certificate>) -> Option<Self> {
        (!certificates.is_empty()).then(|| Self(certificates.into()))
    }
}

impl From<Certificate> for CaBundle {
    fn from(ca: Certificate) -> Self {
        Self(vec![ca].into())
    }
}
