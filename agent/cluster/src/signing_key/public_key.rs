//! The public half of a signing key, read from a PEM file or a JSON Web Key, and the id by which tokens name it.

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use keylet_kube::pki::{PkiError, PrivateKey, pem, sha256};
use rustls::pki_types::pem::SectionKind;
use serde::Deserialize;
use x509_cert::der::asn1::{BitStringRef, UintRef};
use x509_cert::der::oid::db::rfc5912::{
    ID_EC_PUBLIC_KEY, RSA_ENCRYPTION, SECP_256_R_1, SECP_384_R_1, SECP_521_R_1,
};
use x509_cert::der::{AnyRef, Decode, Encode};
use x509_cert::spki::{AlgorithmIdentifierRef, ObjectIdentifier, SubjectPublicKeyInfoRef};

const CURVES: [(&str, ObjectIdentifier); 3] =
    [("P-256", SECP_256_R_1), ("P-384", SECP_384_R_1), ("P-521", SECP_521_R_1)];
const RSA: AlgorithmIdentifierRef =
    AlgorithmIdentifierRef { oid: RSA_ENCRYPTION, parameters: Some(AnyRef::NULL) };
/// The first byte of an elliptic-curve point that is written as both of its coordinates.
const UNCOMPRESSED_POINT: u8 = 4;

/// An RSA or ECDSA public key that verifies service-account tokens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey {
    /// The `kid` in a token's header: the SHA-256 of `spki`, in base64url.
    pub id: String,
    /// The SubjectPublicKeyInfo, in DER.
    spki: Vec<u8>,
}

/// One JSON Web Key (RFC 7517) of an API server's key set. Its numbers are in base64url.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Jwk {
    kid: String,
    /// The modulus and the exponent of an RSA key.
    n: String,
    e: String,
    /// The curve and the coordinates of an ECDSA key.
    crv: Option<String>,
    x: String,
    y: String,
}

#[derive(Deserialize)]
struct TokenHeader {
    kid: String,
}

impl PublicKey {
    pub fn of(key: &PrivateKey) -> Self {
        Self::from_spki(key.spki())
    }

    /// `None` unless the key's id, computed here, is the one that the server gave it.
    pub fn from_jwk(jwk: &Jwk) -> Option<Self> {
        let bytes = |text: &str| BASE64_URL_SAFE_NO_PAD.decode(text).ok();
        let (algorithm, key) = match &jwk.crv {
            None => {
                // PKCS #1's RSAPublicKey is a sequence of these two integers.
                let (modulus, exponent) = (bytes(&jwk.n)?, bytes(&jwk.e)?);
                (RSA, [UintRef::new(&modulus).ok()?, UintRef::new(&exponent).ok()?].to_der().ok()?)
            }
            Some(name) => {
                let (_, curve) = CURVES.iter().find(|(known, _)| known == name)?;
                let algorithm =
                    AlgorithmIdentifierRef { oid: ID_EC_PUBLIC_KEY, parameters: Some(curve.into()) };
                (algorithm, [vec![UNCOMPRESSED_POINT], bytes(&jwk.x)?, bytes(&jwk.y)?].concat())
            }
        };
        let spki =
            SubjectPublicKeyInfoRef { algorithm, subject_public_key: BitStringRef::from_bytes(&key).ok()? };
        Some(Self::from_spki(spki.to_der().ok()?)).filter(|key| key.id == jwk.kid)
    }

    /// The keys that an API server would load from a PEM file, each once. It skips keys of other types.
    pub fn all_in_pem(bytes: &[u8]) -> Result<Vec<Self>, PkiError> {
        let mut keys = Vec::new();
        for block in pem::blocks(bytes)?.iter().filter(|block| block.kind == SectionKind::PublicKey) {
            match SubjectPublicKeyInfoRef::from_der(&block.der) {
                Ok(spki) if spki.algorithm == RSA || spki.algorithm.oid == ID_EC_PUBLIC_KEY => {
                    Self::from_spki(block.der.to_vec()).add_to(&mut keys)
                }
                Err(_) if Vec::<AnyRef>::from_der(&block.der).is_err() => return Err(PkiError::BrokenPem),
                // Sound DER, but not a key that signs tokens.
                _ => {}
            }
        }
        Ok(keys)
    }

    /// Appends this key to `keys`, unless it is there.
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

/// The id of the key that signed a token, from the token's header. The rest of the token may be missing.
pub fn signer_id(token: &str) -> Option<String> {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').next()?).ok()?;
    let TokenHeader { kid } = keylet_kube::json::from_bytes(&header)?;
    Some(kid).filter(|kid| !kid.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Keys made by `openssl genpkey`, with the ids that `openssl pkey -pubout -outform DER` leads to.
    const KEY_SET: &str = r#"[
        {"kid": "hqRLlEDYnIfnN28Hz8q8PoVpqc7TBvueyxuZxp87BA0", "e": "AQAB",
         "n": "2Qk38MRBPFJpBFgBEXr_PFj1GLCBMbywlG7Bs8eGj-emk-rcn_uTedWFR4-Lb2AIbtMYmQq_d221rYwy-6iFsw"},
        {"kid": "fw6iTqvY6fnJiGvek4_WS_ETvAR-CM1LgxF_zs5kqUs", "crv": "P-256",
         "x": "SraCZWBVMI4fhMxGNxfqLniN0KkJJ4mcpPQNeMyQlGo",
         "y": "ZYNR7Q524g7J872jDCXMwbcsgrMLs9v6UrZuJAJkFO8"},
        {"kid": "vwH-PDWBsPFE0d2KZMKivu4r2xXjorifoJ9XM0PF3HU", "crv": "P-384",
         "x": "diJGrnxkj6C8Mx4brQQz6k9eMAdhDWmkW_5wLRJrNNf3UCTN6yzNUiCAXLh9Uxoi",
         "y": "_2O3V8yRnCL0z9d7KaXTKh48CmIJKEZ9sLUOKfxyCYLlretBcsIpaJ9-tXUIZ0ZF"},
        {"kid": "Fq89Sg1XQ_3NNRUZsVmeLsv56PLpDwH3DbBdG7EM5Z4", "crv": "P-521",
         "x": "AGZeBM4dLKa_TKbrYiDOt1DyztLjPq4bQUARwtS7kRWZsCSj5ieefS-ZNbjN-Yd-30w-MMWBYoek7Nkp2xi6bF3Y",
         "y": "AfnDFd4ANPWkeIq92vfIM8vs_7Lhc0mhlXk-bXMXd_B4yMVYNi0e8NTovZ-1lDumK3JBM6Vt8HAQEf-mXfhSAuJM"}
    ]"#;

    #[test]
    fn a_jwk_of_each_type_is_rebuilt_with_its_id_and_survives_pem() {
        for mut jwk in serde_json::from_str::<[Jwk; 4]>(KEY_SET).unwrap() {
            let keys = [PublicKey::from_jwk(&jwk).unwrap()];
            assert_eq!(PublicKey::all_in_pem(to_pem(&keys).as_bytes()).unwrap(), keys);
            jwk.kid = "of-an-external-signer".into();
            assert_eq!(PublicKey::from_jwk(&jwk), None);
        }
    }
}
