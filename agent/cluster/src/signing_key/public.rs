//! The public half of a signing key, from a key set or a PEM file, with the id that tokens name it by.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use keylet_kube::pki::{PkiError, PrivateKey, pem, sha256};
use keylet_kube::yaml::Value;
use rustls::pki_types::pem::SectionKind;
use x509_cert::der::{AnyRef, Decode, Encode, Tag};

/// The DER of each OID, and of RSA's empty parameters.
const RSA: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x01\x05\x00";
const EC: &[u8] = b"\x06\x07\x2a\x86\x48\xce\x3d\x02\x01";
const CURVES: [(&str, &[u8]); 3] = [
    ("P-256", b"\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07"),
    ("P-384", b"\x06\x05\x2b\x81\x04\x00\x22"),
    ("P-521", b"\x06\x05\x2b\x81\x04\x00\x23"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    /// The `kid`.
    pub id: String,
    spki: Vec<u8>,
}

impl PublicKey {
    pub fn of(key: &PrivateKey) -> Self {
        Self::from_spki(key.spki())
    }

    /// `None` unless the key that is rebuilt has the id that the server gave it.
    pub fn from_jwk(jwk: &Value) -> Option<Self> {
        let bytes = |key| BASE64_URL_SAFE_NO_PAD.decode(jwk.text_at(key)?).ok();
        let wrap = |tag, parts: &[&[u8]]| AnyRef::new(tag, &parts.concat()).ok()?.to_der().ok();
        let unsigned = |key| {
            let digits = bytes(key)?;
            wrap(Tag::Integer, &[if *digits.first()? < 0x80 { &[] } else { &[0] }, &digits])
        };
        let (algorithm, key) = match jwk.text_at("crv") {
            None => (wrap(Tag::Sequence, &[RSA])?, wrap(Tag::Sequence, &[&unsigned("n")?, &unsigned("e")?])?),
            Some(name) => {
                let (_, curve) = CURVES.iter().find(|(known, _)| *known == name)?;
                (wrap(Tag::Sequence, &[EC, curve])?, [vec![4], bytes("x")?, bytes("y")?].concat())
            }
        };
        let key = Self::from_spki(wrap(Tag::Sequence, &[&algorithm, &wrap(Tag::BitString, &[&[0], &key])?])?);
        (jwk.text_at("kid") == Some(&key.id)).then_some(key)
    }

    /// Those that an API server would load, each once.
    pub fn all_in_pem(bytes: &[u8]) -> Result<Vec<Self>, PkiError> {
        let mut keys = Vec::new();
        for block in pem::blocks(bytes)?.iter().filter(|block| block.kind == SectionKind::PublicKey) {
            let fields = Vec::<AnyRef>::from_der(&block.der).map_err(|_| PkiError::BrokenPem)?;
            if fields.first().is_some_and(|kind| kind.value() == RSA || kind.value().starts_with(EC)) {
                Self::from_spki(block.der.to_vec()).add_to(&mut keys);
            }
        }
        Ok(keys)
    }

    pub fn add_to(&self, keys: &mut Vec<Self>) {
        if !keys.contains(self) {
            keys.push(self.clone());
        }
    }

    fn from_spki(spki: Vec<u8>) -> Self {
        Self { id: BASE64_URL_SAFE_NO_PAD.encode(sha256(&spki)), spki }
    }
}

pub fn to_pem(keys: &[PublicKey]) -> String {
    keys.iter().map(|key| pem::encode("PUBLIC KEY", &key.spki)).collect()
}

/// The `kid` in a token's header. The rest of the token may be missing.
pub fn signer_of(token: &str) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').next()?).ok()?;
    let header = keylet_kube::yaml::parse(&header).ok()?;
    header.text_at("kid").filter(|id| !id.is_empty()).map(str::to_owned)
}
