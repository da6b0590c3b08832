//! A certificate request from a stranger.
//!
//! Kubernetes parses it again to sign it, so only what both must read alike is accepted: one canonical
//! PEM block, and nothing in it that is unknown here. The API server has checked its self-signature.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use x509_cert::der::{AnyRef, Decode, Encode, Reader, SliceReader, Tag, Tagged};

use super::purpose::ALT_NAMES;
use super::{AltNames, CaPin, Subject, pem};

const LABEL: &str = "CERTIFICATE REQUEST";
/// The DER of each OID, without its tag and length.
const COMMON_NAME: &[u8] = &[0x55, 4, 3];
const ORGANIZATION: &[u8] = &[0x55, 4, 10];
const EXTENSION_REQUEST: &[u8] = &[0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 9, 14];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SubmittedRequest {
    pub subject: Subject,
    pub alt_names: AltNames,
    /// The DER of the SubjectPublicKeyInfo.
    pub key: Vec<u8>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SubmittedError {
    #[error("the request is not one plain PEM block of at most 16 KiB")]
    Form,
    #[error("the subject must be one CN and its Os, in plain ASCII, and nothing else")]
    Subject,
    #[error("the request may ask for DNS names and IP addresses, and for no other extension")]
    Extension,
}

impl SubmittedRequest {
    pub fn from_pem(text: &[u8]) -> Result<Self, SubmittedError> {
        let text = str::from_utf8(text).unwrap_or_default().trim_end();
        let der = body(text).filter(|der| pem::encode(LABEL, der).trim_end() == text).unwrap_or_default();
        let whole = AnyRef::from_der(&der).ok().and_then(children).unwrap_or_default();
        let Some(&[_version, subject, key, attributes]) =
            whole.first().copied().and_then(children).as_deref()
        else {
            return Err(SubmittedError::Form);
        };
        Ok(Self {
            subject: read_subject(subject).ok_or(SubmittedError::Subject)?,
            alt_names: read_attributes(attributes).ok_or(SubmittedError::Extension)?,
            key: key.to_der().map_err(|_| SubmittedError::Form)?,
        })
    }

    /// Whether `word` stands anywhere in a request, however wrong that is otherwise.
    pub fn mentions(text: &[u8], word: &str) -> bool {
        let der = body(&String::from_utf8_lossy(text)).unwrap_or_default();
        der.windows(word.len()).any(|part| part == word.as_bytes())
    }

    pub fn pin(&self) -> CaPin {
        CaPin::of_public_key(&self.key)
    }
}

fn body(text: &str) -> Option<Vec<u8>> {
    BASE64_STANDARD.decode(text.split("-----").nth(2)?.replace(['\n', '\r'], "")).ok()
}

fn children(parent: AnyRef<'_>) -> Option<Vec<AnyRef<'_>>> {
    let (mut reader, mut found) = (SliceReader::new(parent.value()).ok()?, Vec::new());
    while !reader.is_finished() {
        found.push(AnyRef::decode(&mut reader).ok()?);
    }
    parent.tag().is_constructed().then_some(found)
}

fn ascii(value: AnyRef<'_>) -> Option<String> {
    let text = str::from_utf8(value.value()).ok()?;
    text.bytes().all(|byte| byte.is_ascii_graphic()).then(|| text.to_owned())
}

fn read_subject(name: AnyRef<'_>) -> Option<Subject> {
    let (mut common_name, mut organizations) = (None, Vec::new());
    for set in children(name)? {
        for attribute in children(set)? {
            let [oid, value] = children(attribute)?[..] else { return None };
            let text =
                ascii(value).filter(|_| matches!(value.tag(), Tag::Utf8String | Tag::PrintableString))?;
            match oid.value() {
                COMMON_NAME if common_name.is_none() => common_name = Some(text),
                ORGANIZATION => organizations.push(text),
                _ => return None,
            }
        }
    }
    organizations.sort_unstable();
    Some(Subject { common_name: common_name?, organizations })
}

fn read_attributes(attributes: AnyRef<'_>) -> Option<AltNames> {
    let mut names = AltNames::default();
    let [oid, values] = match children(attributes)?[..] {
        [] => return Some(names),
        [attribute] => children(attribute)?.try_into().ok()?,
        _ => return None,
    };
    let [extensions] = children(values).filter(|_| oid.value() == EXTENSION_REQUEST)?[..] else {
        return None;
    };
    let extension = match children(extensions)?[..] {
        [] => return Some(names),
        [extension] => children(extension)?,
        _ => return None,
    };
    // The middle one says whether it is critical.
    let ([oid, value] | [oid, _, value]) = extension[..] else { return None };
    for name in children(AnyRef::from_der(value.value()).ok()?).filter(|_| oid.value() == ALT_NAMES)? {
        let Tag::ContextSpecific { constructed: false, number } = name.tag() else { return None };
        match number.0 {
            2 => names.dns.push(ascii(name)?.to_ascii_lowercase()),
            7 => names.addresses.push(keylet_platform::addresses::from_octets(name.value())?.to_canonical()),
            _ => return None,
        }
    }
    Some(names)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::Identity;
    use crate::identity::IdentityKind;
    use crate::pki::CertificateSpec;
    use crate::pki::PrivateKey;

    fn sample() -> (CertificateSpec, PrivateKey, String) {
        let mut spec =
            CertificateSpec::of(&Identity { kind: IdentityKind::Node, name: "a".parse().unwrap() }, None);
        spec.subject.organizations.insert(0, "another".to_owned());
        spec.alt_names =
            AltNames { dns: vec!["a.example".to_owned()], addresses: vec!["::1".parse().unwrap()] };
        let key = PrivateKey::generate().unwrap();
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
            assert_eq!(SubmittedRequest::from_pem(wrong.as_bytes()), Err(SubmittedError::Form), "{wrong}");
        }
    }

    #[test]
    fn no_damage_to_the_subject_or_the_names_goes_unseen_or_panics() {
        let (_, _, text) = sample();
        let (der, sound) = (body(&text).unwrap(), SubmittedRequest::from_pem(text.as_bytes()));
        let place = |part: &[u8]| der.windows(part.len()).position(|found| found == part).unwrap();
        let telling =
            [COMMON_NAME, ORGANIZATION, EXTENSION_REQUEST, &ALT_NAMES, b"system:node:a", b"a.example"];
        for at in 0..der.len() {
            let mut damaged = der.clone();
            damaged[at] ^= 1;
            let read = SubmittedRequest::from_pem(pem::encode(LABEL, &damaged).as_bytes());
            let matters = telling.iter().any(|part| (place(part)..place(part) + part.len()).contains(&at));
            assert!(!matters || read != sound, "byte {at}");
        }
    }
}
