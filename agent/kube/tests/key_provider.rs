//! A provider that never reveals its key can still make every signature that keylet needs.

use std::sync::Arc;

use keylet_kube::identity::Identity;
use keylet_kube::pki::{
    Certificate, CertificateSpec, CertifiedKey, KeyProvider, PkiError, PrivateKey, RecoveryClaim,
    RecoveryKey, RecoveryProof, pem,
};
use rcgen::PublicKeyData;
use ring::signature::{ECDSA_P256_SHA256_ASN1, UnparsedPublicKey};
use rustls::SignatureScheme;
use rustls::sign::SigningKey;
use x509_cert::der::{Decode, Encode};
use x509_cert::request::CertReq;

/// Holds one key, and stores only a handle to it.
struct OpaqueKeys(rcgen::KeyPair);

impl KeyProvider for OpaqueKeys {
    fn generate(&self) -> Result<PrivateKey, PkiError> {
        PrivateKey::load(self, "KEY HANDLE", b"handle".to_vec().into())
    }

    fn signing_key(&self, stored: &[u8]) -> Result<Arc<dyn SigningKey>, PkiError> {
        assert_eq!(stored, b"handle");
        Ok(rustls::crypto::ring::sign::any_supported_type(&self.0.serialized_der().try_into().unwrap())
            .unwrap())
    }
}

#[test]
fn requests_proofs_and_handshakes_are_signed_without_the_bytes_of_the_key() {
    let provider = OpaqueKeys(rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap());
    let key = provider.generate().unwrap();
    let public = UnparsedPublicKey::new(&ECDSA_P256_SHA256_ASN1, provider.0.der_bytes());
    assert_eq!(key.to_pem().expose(), pem::encode("KEY HANDLE", b"handle"));

    let spec = CertificateSpec::of(&Identity::node("a".parse().unwrap()), None);
    let blocks = pem::blocks(spec.request_pem(&key).unwrap().as_bytes()).unwrap();
    let request = CertReq::from_der(&blocks[0].der).unwrap();
    assert_eq!(request.info.public_key.to_der().unwrap(), key.spki());
    public.verify(&request.info.to_der().unwrap(), request.signature.raw_bytes()).unwrap();

    let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key: key.pin() };
    assert!(
        RecoveryKey::of(&key)
            .unwrap()
            .has_signed(claim, &smol::block_on(RecoveryProof::sign(&key, claim, 7)).unwrap())
    );

    let certificate = rcgen::CertificateParams::default().self_signed(&provider.0).unwrap();
    let pair = CertifiedKey::new(vec![Certificate::from_der(certificate.der()).unwrap()], key).unwrap();
    let signer = pair.for_tls().key.choose_scheme(&[SignatureScheme::ECDSA_NISTP256_SHA256]).unwrap();
    public.verify(b"transcript", &signer.sign(b"transcript").unwrap()).unwrap();
}
