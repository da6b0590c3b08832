//! Parsing the PKCS #10 certificate request in a CSR, which comes from an untrusted sender.
//!
//! Kubernetes parses the request again to sign it, so only what both must read alike is accepted: one canonical
//! PEM block, with nothing in it that is unknown here. The API server has checked its self-signature.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::pki::{AltNames, KeyPin, Subject, pem};
use x509_cert::attr::Attributes;
use x509_cert::der::oid::AssociatedOid;
use x509_cert::der::oid::db::rfc4519::{COMMON_NAME, ORGANIZATION_NAME};
use x509_cert::der::{Decode, Encode, Tag, Tagged};
use x509_cert::ext::Extensions;
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;
use x509_cert::name::Name;
use x509_cert::request::{CertReq, ExtensionReq};

const LABEL: &str = "CERTIFICATE REQUEST";

/// What a certificate request asks for: a subject and alternative names, for a public key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubmittedRequest {
    pub subject: Subject,
    pub alt_names: AltNames,
    /// The DER of the SubjectPublicKeyInfo.
    pub key: Vec<u8>,
}

/// Why a certificate request is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RequestError {
    #[error("the request is not one plain PEM block of at most 16 KiB")]
    Form,
    #[error("the subject must be one CN and its Os, in plain ASCII, and nothing else")]
    Subject,
    #[error("the request may ask for DNS names and IP addresses, and for no other extension")]
    Extension,
}

impl SubmittedRequest {
    /// Parses a request. Its PEM must be exactly what encoding its DER again gives.
    pub fn from_pem(text: &[u8]) -> Result<Self, RequestError> {
        let text = str::from_utf8(text).unwrap_or_default().trim_end();
        let der =
            body(text).filter(|der| pem::encode(LABEL, der).trim_end() == text).ok_or(RequestError::Form)?;
        let info = CertReq::from_der(&der).map_err(|_| RequestError::Form)?.info;
        Ok(Self {
            subject: read_subject(&info.subject).ok_or(RequestError::Subject)?,
            alt_names: read_alt_names(&info.attributes).ok_or(RequestError::Extension)?,
            key: info.public_key.to_der().map_err(|_| RequestError::Form)?,
        })
    }

    /// Whether `word` occurs anywhere in a request's DER, even if the request cannot be parsed.
    pub fn mentions(text: &[u8], word: &str) -> bool {
        let der = body(&String::from_utf8_lossy(text)).unwrap_or_default();
        der.windows(word.len()).any(|part| part == word.as_bytes())
    }

    /// The SHA-256 pin of the request's public key.
    pub fn pin(&self) -> KeyPin {
        KeyPin::of_public_key(&self.key)
    }
}

/// The DER in the first PEM block.
fn body(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.split("-----").nth(2)?.replace(['\n', '\r'], "")).ok()
}

fn graphic_ascii(bytes: &[u8]) -> Option<&str> {
    str::from_utf8(bytes).ok().filter(|_| bytes.iter().all(u8::is_ascii_graphic))
}

fn read_subject(name: &Name) -> Option<Subject> {
    let (mut common_name, mut organizations) = (None, Vec::new());
    for attribute in name.iter() {
        let is_text = matches!(attribute.value.tag(), Tag::Utf8String | Tag::PrintableString);
        let text = graphic_ascii(attribute.value.value()).filter(|_| is_text)?.to_owned();
        if attribute.oid == ORGANIZATION_NAME {
            organizations.push(text);
        } else if attribute.oid != COMMON_NAME || common_name.replace(text).is_some() {
            return None;
        }
    }
    organizations.sort_unstable();
    Some(Subject { common_name: common_name?, organizations })
}

/// `None` if the request has any attribute, extension or kind of name but DNS names and IP addresses.
fn read_alt_names(attributes: &Attributes) -> Option<AltNames> {
    let extensions: Extensions = match attributes.as_slice() {
        [] => Vec::new(),
        [attribute] if attribute.oid == ExtensionReq::OID => {
            let [value] = attribute.values.as_slice() else { return None };
            value.decode_as().ok()?
        }
        _ => return None,
    };
    let SubjectAltName(general_names) = match extensions.as_slice() {
        [] => return Some(AltNames::default()),
        [extension] if extension.extn_id == SubjectAltName::OID => {
            SubjectAltName::from_der(extension.extn_value.as_bytes()).ok()?
        }
        _ => return None,
    };
    let mut names = AltNames::default();
    for name in general_names {
        match name {
            GeneralName::DnsName(name) => {
                names.dns.push(graphic_ascii(name.as_bytes())?.to_ascii_lowercase())
            }
            GeneralName::IpAddress(octets) => {
                names
                    .addresses
                    .push(keylet_platform::addresses::from_octets(octets.as_bytes())?.to_canonical());
            }
            _ => return None,
        }
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use keylet_kube::identity::{Identity, IdentityKind};
    use keylet_kube::pki::{CertificateSpec, PrivateKey};
    use keylet_kube::pki::{FileKeys, KeyProvider};

    use super::*;

    fn sample() -> (CertificateSpec, PrivateKey, String) {
        let mut spec =
            CertificateSpec::of(&Identity { kind: IdentityKind::Node, name: "a".parse().unwrap() }, None);
        spec.subject.organizations.insert(0, "another".to_owned());
        spec.alt_names =
            AltNames { dns: vec!["a.example".to_owned()], addresses: vec!["::1".parse().unwrap()] };
        let key = FileKeys.generate().unwrap();
        let text = spec.request_pem(&key).unwrap();
        (spec, key, text)
    }

    #[test]
    fn a_request_is_read_as_it_was_made() {
        let (spec, key, text) = sample();
        let read = SubmittedRequest::from_pem(text.as_bytes()).unwrap();
        assert_eq!((read.pin(), read.subject, read.alt_names), (key.pin(), spec.subject, spec.alt_names));
    }

    #[test]
    fn whatever_two_parsers_could_read_differently_is_refused() {
        let (_, _, text) = sample();
        let longer = pem::encode(LABEL, &[body(&text).unwrap(), vec![5, 0]].concat());
        let with_header = text.replacen("-----\n", "-----\nA: b\n\n", 1);
        for wrong in
            [text.repeat(2), format!(" {text}"), format!("{text}x"), with_header, longer, String::new()]
        {
            assert_eq!(SubmittedRequest::from_pem(wrong.as_bytes()), Err(RequestError::Form), "{wrong}");
        }
    }

    #[test]
    fn no_damage_to_the_subject_or_the_names_goes_unseen_or_panics() {
        let (_, _, text) = sample();
        let (der, sound) = (body(&text).unwrap(), SubmittedRequest::from_pem(text.as_bytes()));
        let place = |part: &[u8]| der.windows(part.len()).position(|found| found == part).unwrap();
        let oids = [COMMON_NAME, ORGANIZATION_NAME, ExtensionReq::OID, SubjectAltName::OID];
        let telling: Vec<&[u8]> =
            oids.iter().map(|oid| oid.as_bytes()).chain([&b"system:node:a"[..], b"a.example"]).collect();
        for at in 0..der.len() {
            let mut damaged = der.clone();
            damaged[at] ^= 1;
            let read = SubmittedRequest::from_pem(pem::encode(LABEL, &damaged).as_bytes());
            let matters = telling.iter().any(|part| (place(part)..place(part) + part.len()).contains(&at));
            assert!(!matters || read != sound, "byte {at}");
        }
    }
}
