//! What an identity asks for, and whether a certificate is that.

use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use zeroize::Zeroizing;

use super::{Certificate, Pair, PkiError, PrivateKey, Subject, pem, sha256};
use crate::config::NodeName;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateSpec {
    pub subject: Subject,
    pub signer: String,
    pub usages: Vec<String>,
    pub expiration_seconds: Option<u32>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Mismatch {
    #[error("{0}")]
    Unusable(#[from] PkiError),
    #[error("it is for {found}, not for {wanted}")]
    Subject { wanted: Subject, found: Subject },
}

impl CertificateSpec {
    /// A kubelet's client certificate.
    pub fn node(name: &NodeName, expiration_seconds: Option<u32>) -> Self {
        // Kubernetes 1.22 approves nothing without key encipherment, useless though it is for ECDSA.
        let usages = ["digital signature", "key encipherment", "client auth"].map(str::to_owned).to_vec();
        let signer = "kubernetes.io/kube-apiserver-client-kubelet".to_owned();
        Self { subject: name.subject(), signer, usages, expiration_seconds }
    }

    /// The CSR's name. It follows from the key, so a request that is sent again is the same request.
    pub fn request_name(&self, key: &PrivateKey) -> String {
        let hash = sha256(format!("{}\n{}\n{}", key.pin(), self.signer, self.subject).as_bytes());
        let who = self.subject.common_name.rsplit(':').next().unwrap_or_default().chars();
        let who: String = who.filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
        format!("keylet-{}-{}", who.to_ascii_lowercase(), crate::text::hex(&hash[..8]))
    }

    pub fn request_pem(&self, key: &PrivateKey) -> Result<String, PkiError> {
        let mut name = DistinguishedName::new();
        // rcgen holds one value for each type; the same OID under another name makes room for a second.
        let mut types = [DnType::OrganizationName, DnType::CustomDnType(vec![2, 5, 4, 10])].into_iter();
        for organization in &self.subject.organizations {
            name.push(types.next().ok_or(PkiError::Generation)?, organization.as_str());
        }
        name.push(DnType::CommonName, self.subject.common_name.as_str());
        let mut params = CertificateParams::default();
        params.distinguished_name = name;
        let signer = KeyPair::from_pkcs8_der_and_sign_algo(&key.der().into(), &rcgen::PKCS_ECDSA_P256_SHA256);
        let signer = Zeroizing::new(signer.map_err(|_| PkiError::UnsupportedKey)?);
        let request = params.serialize_request(&*signer).map_err(|_| PkiError::Generation)?;
        Ok(pem::encode("CERTIFICATE REQUEST", request.der()))
    }

    /// Pairs an issued chain with `key`, if it is for that key and this subject.
    ///
    /// It need not chain to the server's CA: k3s has another for clients. The server is the judge of that.
    pub fn accept(&self, chain_pem: &[u8], key: &PrivateKey) -> Result<Pair, Mismatch> {
        let pair = Pair::new(Certificate::chain_from_pem(chain_pem)?, key.clone())?;
        if pair.leaf().subject != self.subject {
            return Err(Mismatch::Subject {
                wanted: self.subject.clone(),
                found: pair.leaf().subject.clone(),
            });
        }
        Ok(pair)
    }
}
