//! Keys, certificates and endpoints that are derived from numbers, so that a run can be repeated exactly.
//!
//! They are Ed25519, whose signatures need no randomness.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use keylet::store::{Layout, Store, StoredCertificate};
use keylet_core::time::ClusterTime;
use keylet_kube::identity::Identity;
use keylet_kube::pki::{
    CaBundle, Certificate, CertificateSpec, CertifiedKey, EnrolmentToken, PrivateKey, Subject,
};
use keylet_kube::transport::{Endpoint, Trust};
use rcgen::{CertificateParams, DistinguishedName, DnType, Issuer, KeyPair};
use ring::signature::{ECDSA_P256_SHA256_ASN1_SIGNING, EcdsaKeyPair};
use time::OffsetDateTime;

use crate::disk::ModelDisk;

/// 2030-01-01, so that ten years cross 2038.
pub const EPOCH: ClusterTime = ClusterTime::from_seconds(1_893_456_000);
pub const STATE_DIR: &str = "/var/lib/keylet";
const YEAR_SECONDS: i64 = 365 * 86_400;

pub fn layout() -> Layout {
    Layout::in_dir(Path::new(STATE_DIR))
}

pub fn store(disk: &Arc<ModelDisk>) -> Store {
    Store::new(disk.clone(), layout())
}

/// The identity of the box under test.
pub fn gw_1() -> Identity {
    Identity::node("gw-1".parse().unwrap())
}

pub fn spec() -> CertificateSpec {
    CertificateSpec::of(&gw_1(), None)
}

pub fn token() -> EnrolmentToken {
    "abcdef.0123456789abcdef".parse().unwrap()
}

pub fn key(number: u64) -> PrivateKey {
    PrivateKey::from_pem(pem("PRIVATE KEY", &key_der(number)).as_bytes()).unwrap()
}

/// A P-256 key, as keylet makes them.
pub fn p256_key(number: u64) -> PrivateKey {
    let bytes = keylet_kube::pki::sha256(&number.to_be_bytes());
    #[expect(deprecated, reason = "ring has no other way to make a key from given bytes")]
    let random = ring::test::rand::FixedSliceRandom { bytes: &bytes };
    let der = EcdsaKeyPair::generate_pkcs8(&ECDSA_P256_SHA256_ASN1_SIGNING, &random).unwrap();
    PrivateKey::from_pem(pem("PRIVATE KEY", der.as_ref()).as_bytes()).unwrap()
}

/// The curve point of a P-256 public key.
struct P256Point<'a>(&'a [u8]);

impl rcgen::PublicKeyData for P256Point<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.0
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

/// One test cluster's CA, and the endpoint of its API server.
pub struct Authority {
    issuer: Issuer<'static, KeyPair>,
    pub endpoint: Endpoint,
    pub server_certificate: Certificate,
}

impl Authority {
    pub fn new(number: u64) -> Self {
        let key = KeyPair::try_from(key_der(!number)).unwrap();
        let mut params = params(&format!("cluster-{number}"), ClusterTime(0)..ClusterTime(EPOCH.0 * 2));
        params.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
        let bundle = pem("CERTIFICATE", params.self_signed(&key).unwrap().der());
        let trust = Trust::Roots(CaBundle::from_pem(bundle.as_bytes()).unwrap());
        let server = format!("https://cluster-{number}.example:6443").parse().unwrap();
        let (issuer, server_key) = (Issuer::new(params, key), KeyPair::try_from(key_der(number)).unwrap());
        let serving = self::params("kube-apiserver", ClusterTime(0)..ClusterTime(EPOCH.0 * 2));
        let server_certificate =
            Certificate::from_der(serving.signed_by(&server_key, &issuer).unwrap().der()).unwrap();
        Self { issuer, endpoint: Endpoint::new(server, trust), server_certificate }
    }

    pub fn bundle(&self) -> &CaBundle {
        self.endpoint.trust.roots().unwrap()
    }

    /// The link certificate from this CA to `new`.
    pub fn link_to(&self, new: &Self) -> Certificate {
        let key =
            PrivateKey::from_pem(pem("PRIVATE KEY", self.issuer.key().serialized_der()).as_bytes()).unwrap();
        keylet_kube::pki::sign_link(&new.bundle().certificates()[0], &self.bundle().certificates()[0], &key)
            .unwrap()
    }

    /// The PEM of a certificate for `subject`, which has at most one organization, and a P-256 `point`.
    pub fn sign(&self, subject: &Subject, point: &[u8], validity: Range<ClusterTime>) -> String {
        let mut params = params(&subject.common_name, validity);
        for organization in &subject.organizations {
            params.distinguished_name.push(DnType::OrganizationName, organization);
        }
        pem("CERTIFICATE", params.signed_by(&P256Point(point), &self.issuer).unwrap().der())
    }

    /// The PEM of a node's certificate for the key of that number.
    pub fn issue(&self, key: u64, validity: Range<ClusterTime>) -> String {
        let mut params = params(&spec().subject.common_name, validity);
        params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
        let key = KeyPair::try_from(key_der(key)).unwrap();
        pem("CERTIFICATE", params.signed_by(&key, &self.issuer).unwrap().der())
    }

    /// A certificate that lasts a year, and is issued `number` half years after the epoch.
    pub fn certificate(&self, number: u64) -> StoredCertificate {
        let start = EPOCH.seconds() + number as i64 * YEAR_SECONDS / 2;
        let validity = ClusterTime::from_seconds(start)..ClusterTime::from_seconds(start + YEAR_SECONDS);
        let chain = Certificate::chain_from_pem(self.issue(number, validity).as_bytes()).unwrap();
        let pair = CertifiedKey::new(chain, key(number)).unwrap();
        let validity = pair.leaf().validity().received(ClusterTime::from_seconds(start + 1234), None);
        StoredCertificate { pair, validity, hardware: None }
    }
}

fn params(common_name: &str, validity: Range<ClusterTime>) -> CertificateParams {
    let date = |time: ClusterTime| OffsetDateTime::from_unix_timestamp(time.seconds()).unwrap();
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, common_name);
    (params.not_before, params.not_after) = (date(validity.start), date(validity.end));
    params
}

fn key_der(number: u64) -> Vec<u8> {
    const PKCS8_ED25519: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";
    [PKCS8_ED25519, &number.to_be_bytes().repeat(4)].concat()
}

fn pem(label: &str, der: &[u8]) -> String {
    let digits = base64::Engine::encode(&base64::prelude::BASE64_STANDARD, der);
    format!("-----BEGIN {label}-----\n{digits}\n-----END {label}-----\n")
}
