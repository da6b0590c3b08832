//! Throwaway keys, CAs and certificates, with any subject and dates.

use std::ops::Range;
use std::path::Path;
use std::process::Command;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use rcgen::{BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose};
use rcgen::{IsCa, Issuer, KeyPair, KeyUsagePurpose, PublicKeyData, SignatureAlgorithm};
use ring::signature::{ECDSA_P384_SHA384_ASN1, UnparsedPublicKey};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateSigningRequestDer, PrivateKeyDer};
use x509_cert::der::{Decode, Encode};

use crate::clock::{self, DAY, YEAR};
use crate::{process, tools};

/// The algorithm of a generated key.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeyType {
    /// P-384.
    Ec,
    /// 2048 bits, as kubeadm makes them. Needs `openssl`.
    Rsa,
}

/// A private key.
pub struct Key(KeyPair);

/// The public half of a P-256 key.
pub struct PublicKey(Vec<u8>);

/// A parsed X.509 certificate, with the fields that tests assert on.
#[derive(Clone, Debug, PartialEq)]
pub struct Certificate {
    /// Lower-case hexadecimal, without leading zeros.
    pub serial: String,
    /// As in `CN=system:node:a,O=system:nodes`.
    pub subject: String,
    pub issuer: String,
    /// Seconds since 1970.
    pub validity: Range<i64>,
    /// The SubjectPublicKeyInfo.
    pub public_key: Vec<u8>,
    pub der: Vec<u8>,
}

/// A certificate with its private key.
pub struct CertifiedKey {
    pub certificate: Certificate,
    pub key: Key,
}

/// A certificate authority that signs whatever a test asks for.
pub struct Authority {
    pub certificate: Certificate,
    issuer: Issuer<'static, KeyPair>,
}

/// The subject, names and validity of a certificate to be issued.
#[derive(Clone)]
pub struct Template {
    pub common_name: String,
    pub organization: Option<String>,
    /// DNS names and IP addresses. With any it is a server's certificate, otherwise a client's.
    pub names: Vec<String>,
    pub validity: Range<i64>,
}

impl Key {
    pub fn generate(key_type: KeyType) -> Key {
        match key_type {
            KeyType::Ec => {
                Key(KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).expect("generate a key"))
            }
            KeyType::Rsa => {
                let mut openssl = Command::new(tools::openssl().expect("openssl"));
                openssl.args(["genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"]);
                Key::from_pem(&process::run(&mut openssl).success().stdout)
            }
        }
    }

    pub fn from_pem(pem: &str) -> Key {
        let der = PrivateKeyDer::from_pem_slice(pem.as_bytes()).expect("a PEM key");
        Key(KeyPair::try_from(&der).expect("a PKCS#8 key"))
    }

    /// PKCS#8.
    pub fn pem(&self) -> String {
        pem("PRIVATE KEY", self.0.serialized_der())
    }

    pub fn public_pem(&self) -> String {
        pem("PUBLIC KEY", &self.0.subject_public_key_info())
    }

    pub fn der(&self) -> PrivateKeyDer<'static> {
        PrivateKeyDer::Pkcs8(self.0.serialize_der().into())
    }
}

impl PublicKey {
    pub fn of_request(pem: &[u8]) -> PublicKey {
        PublicKey(parse_request(pem).info.public_key.subject_public_key.raw_bytes().to_vec())
    }
}

impl PublicKeyData for PublicKey {
    fn der_bytes(&self) -> &[u8] {
        &self.0
    }

    fn algorithm(&self) -> &'static SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl Certificate {
    pub fn from_der(der: &[u8]) -> Certificate {
        let parsed = x509_cert::Certificate::from_der(der).expect("a certificate");
        let fields = parsed.tbs_certificate();
        let seconds = |time: x509_cert::time::Time| time.to_unix_duration().as_secs() as i64;
        Certificate {
            serial: hex(fields.serial_number().as_bytes()).trim_start_matches('0').into(),
            subject: fields.subject().to_string(),
            issuer: fields.issuer().to_string(),
            validity: seconds(fields.validity().not_before)..seconds(fields.validity().not_after),
            public_key: fields.subject_public_key_info().to_der().expect("encode a public key"),
            der: der.to_vec(),
        }
    }

    /// The first certificate in `pem`.
    pub fn from_pem(pem: &[u8]) -> Option<Certificate> {
        Some(Certificate::from_der(&CertificateDer::from_pem_slice(pem).ok()?))
    }

    pub fn read(path: &Path) -> Option<Certificate> {
        Certificate::from_pem(&std::fs::read(path).ok()?)
    }

    pub fn pem(&self) -> String {
        pem("CERTIFICATE", &self.der)
    }

    /// The value for `--discovery-token-ca-cert-hash`.
    pub fn pin(&self) -> String {
        format!("sha256:{}", sha256(&self.public_key))
    }

    /// A part of the subject, such as `CN`.
    pub fn attribute(&self, name: &str) -> Option<&str> {
        self.subject.split(',').find_map(|part| part.strip_prefix(name)?.strip_prefix('='))
    }
}

impl Authority {
    pub fn new(name: &str) -> Authority {
        Authority::with(name, KeyType::Ec, clock::now() - YEAR..clock::now() + 10 * YEAR)
    }

    pub fn with(name: &str, key_type: KeyType, validity: Range<i64>) -> Authority {
        let mut params = Template { validity, ..Template::user(name) }.params();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages.push(KeyUsagePurpose::KeyCertSign);
        params.extended_key_usages.clear();
        let Key(key) = Key::generate(key_type);
        let certificate = Certificate::from_der(params.self_signed(&key).expect("sign a CA").der());
        Authority { certificate, issuer: Issuer::new(params, key) }
    }

    pub fn pem(&self) -> String {
        self.certificate.pem()
    }

    pub fn key_pem(&self) -> String {
        pem("PRIVATE KEY", self.issuer.key().serialized_der())
    }

    /// Whether this CA signed `certificate`. It checks the signature, since CAs may share a name. EC keys
    /// only.
    pub fn has_issued(&self, certificate: &Certificate) -> bool {
        let parsed = x509_cert::Certificate::from_der(&certificate.der).expect("a certificate");
        let body = parsed.tbs_certificate().to_der().expect("encode a certificate");
        let key = UnparsedPublicKey::new(&ECDSA_P384_SHA384_ASN1, self.issuer.key().public_key_raw());
        key.verify(&body, parsed.signature().raw_bytes()).is_ok()
    }

    /// A certificate for a new EC key.
    pub fn issue(&self, template: &Template) -> CertifiedKey {
        self.issue_for(template, Key::generate(KeyType::Ec))
    }

    pub fn issue_for(&self, template: &Template, key: Key) -> CertifiedKey {
        CertifiedKey { certificate: self.sign(template, &key.0), key }
    }

    pub fn sign(&self, template: &Template, key: &impl PublicKeyData) -> Certificate {
        Certificate::from_der(template.params().signed_by(key, &self.issuer).expect("sign").der())
    }
}

impl Template {
    pub fn user(name: &str) -> Template {
        let validity = clock::now() - 300..clock::now() + 30 * DAY;
        Template { common_name: name.into(), organization: None, names: Vec::new(), validity }
    }

    pub fn node(name: &str) -> Template {
        Template {
            organization: Some("system:nodes".into()),
            ..Template::user(&format!("system:node:{name}"))
        }
    }

    pub fn server(names: &[&str]) -> Template {
        Template {
            names: names.iter().map(|&name| name.into()).collect(),
            ..Template::user("kube-apiserver")
        }
    }

    pub fn valid(self, validity: Range<i64>) -> Template {
        Template { validity, ..self }
    }

    fn params(&self) -> CertificateParams {
        let mut params = CertificateParams::new(self.names.clone()).expect("valid names");
        params.distinguished_name = DistinguishedName::new();
        if let Some(organization) = &self.organization {
            params.distinguished_name.push(DnType::OrganizationName, organization);
        }
        params.distinguished_name.push(DnType::CommonName, &self.common_name);
        params.serial_number = Some(fastrand::u64(1..1 << 63).into());
        params.not_before = clock::date(self.validity.start);
        params.not_after = clock::date(self.validity.end);
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature, KeyUsagePurpose::KeyEncipherment];
        params.extended_key_usages = vec![if self.names.is_empty() {
            ExtendedKeyUsagePurpose::ClientAuth
        } else {
            ExtendedKeyUsagePurpose::ServerAuth
        }];
        params
    }
}

pub fn request_subject(pem: &[u8]) -> String {
    parse_request(pem).info.subject.to_string()
}

pub fn base64(bytes: impl AsRef<[u8]>) -> String {
    STANDARD.encode(bytes)
}

pub fn from_base64(text: &str) -> Vec<u8> {
    STANDARD.decode(text).expect("base64")
}

pub fn sha256(bytes: &[u8]) -> String {
    hex(ring::digest::digest(&ring::digest::SHA256, bytes).as_ref())
}

/// `length` unguessable hexadecimal digits, at most 64.
pub fn random_hex(length: usize) -> String {
    let random = ring::rand::generate::<[u8; 32]>(&ring::rand::SystemRandom::new()).expect("randomness");
    hex(&random.expose())[..length].into()
}

fn parse_request(pem: &[u8]) -> x509_cert::request::CertReq {
    let der = CertificateSigningRequestDer::from_pem_slice(pem).expect("a PEM certificate request");
    x509_cert::request::CertReq::from_der(&der).expect("a certificate request")
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn pem(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| base64(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}
