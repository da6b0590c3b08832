//! Builds a certificate request, and checks an issued certificate against it.

use std::cell::Cell;

use rcgen::{CertificateParams, DistinguishedName, DnType, SanType};

use super::{AltNames, Certificate, CertifiedKey, PkiError, PrivateKey, Subject, Usage, p256, pem, sha256};

/// The certificate to request: its subject, signer, usages, names and lifetime.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CertificateSpec {
    pub subject: Subject,
    pub signer: String,
    pub usages: Vec<Usage>,
    pub alt_names: AltNames,
    pub expiration_seconds: Option<u32>,
}

/// How an issued certificate differs from the one that was requested.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum MismatchError {
    #[error("{0}")]
    Unusable(#[from] PkiError),
    #[error("it is for {found}, not for {wanted}")]
    Subject { wanted: Subject, found: Subject },
    #[error("its names and addresses are not those that were asked for")]
    AltNames,
    #[error("it lacks the usage `{0}`")]
    Usage(Usage),
    #[error("it is not valid yet")]
    Early,
}

impl CertificateSpec {
    pub const NODE_SIGNER: &str = "kubernetes.io/kube-apiserver-client-kubelet";
    pub const CLIENT_SIGNER: &str = "kubernetes.io/kube-apiserver-client";
    pub const SERVING_SIGNER: &str = "kubernetes.io/kubelet-serving";

    /// Whether it is a client certificate for the API server, which can therefore be used to test it.
    pub fn is_for_api_server(&self) -> bool {
        [Self::NODE_SIGNER, Self::CLIENT_SIGNER].contains(&self.signer.as_str())
    }

    /// Whether the cluster's own CA signs it, so that the cluster's limit on lifetimes applies.
    pub fn is_signed_by_kubernetes(&self) -> bool {
        self.signer.starts_with("kubernetes.io/")
    }

    /// Whether the two are equal but for their lifetimes.
    pub fn asks_the_same(&self, other: &Self) -> bool {
        Self { expiration_seconds: other.expiration_seconds, ..self.clone() } == *other
    }

    /// The CSR's name. It follows from the key, so a request that is sent again is the same request.
    pub fn request_name(&self, key: &PrivateKey) -> String {
        let mut asked = format!("{}\n{}\n{}", key.pin(), self.signer, self.subject);
        asked.extend(self.usages.iter().map(|usage| format!("\n{usage}")));
        asked.extend(self.alt_names.dns.iter().map(|name| format!("\n{name}")));
        asked.extend(self.alt_names.addresses.iter().map(|address| format!("\n{address}")));
        let hash = sha256(asked.as_bytes());
        format!("{}-{}", Self::request_stem(&self.subject.common_name), crate::text::hex(&hash[..8]))
    }

    /// The name of a user's CSRs, up to its last `-`.
    pub fn request_stem(user: &str) -> String {
        let who = user.rsplit(':').next().unwrap_or_default().chars();
        let who: String = who.filter(|c| c.is_ascii_alphanumeric() || *c == '-').take(40).collect();
        format!("keylet-{}", who.to_ascii_lowercase())
    }

    /// Makes the PKCS #10 request, signed by `key`.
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
        for name in &self.alt_names.dns {
            params
                .subject_alt_names
                .push(SanType::DnsName(name.as_str().try_into().map_err(|_| PkiError::Generation)?));
        }
        params.subject_alt_names.extend(self.alt_names.addresses.iter().copied().map(SanType::IpAddress));
        let spki = key.spki();
        let public_point = p256::public_point(&spki).ok_or(PkiError::UnsupportedKey)?;
        let signer = RequestSigner { key, public_point, failure: Cell::new(None) };
        let request = params.serialize_request(&signer);
        let request = request.map_err(|_| signer.failure.take().unwrap_or(PkiError::Generation))?;
        Ok(pem::encode("CERTIFICATE REQUEST", request.der()))
    }

    /// Pairs an issued chain with `key`, if it is for that key and what was asked for.
    ///
    /// It need not chain to the server's CA: k3s has another for clients. The server is the judge of that.
    pub fn accept(&self, chain_pem: &[u8], key: &PrivateKey) -> Result<CertifiedKey, MismatchError> {
        let pair = CertifiedKey::new(Certificate::chain_from_pem(chain_pem)?, key.clone())?;
        self.check(pair.leaf()).map(|()| pair)
    }

    /// Checks that `leaf` has the subject, names and usages that were requested.
    pub fn check(&self, leaf: &Certificate) -> Result<(), MismatchError> {
        if leaf.subject != self.subject {
            return Err(MismatchError::Subject { wanted: self.subject.clone(), found: leaf.subject.clone() });
        }
        // Other signers may add names.
        // In a serving certificate, an extra one is an address that the box gave up.
        let (found, is_exact) = (&leaf.purpose.alt_names, self.signer == Self::SERVING_SIGNER);
        if !found.covers(&self.alt_names) || (is_exact && !self.alt_names.covers(found)) {
            return Err(MismatchError::AltNames);
        }
        self.usages
            .iter()
            .find(|usage| !leaf.purpose.allows(**usage))
            .map_or(Ok(()), |usage| Err(MismatchError::Usage(*usage)))
    }
}

/// Lets rcgen sign a request through the key's provider, without seeing the private key.
struct RequestSigner<'a> {
    key: &'a PrivateKey,
    public_point: &'a [u8],
    /// Why signing failed, for which rcgen's error has no room.
    failure: Cell<Option<PkiError>>,
}

impl rcgen::PublicKeyData for RequestSigner<'_> {
    fn der_bytes(&self) -> &[u8] {
        self.public_point
    }

    fn algorithm(&self) -> &'static rcgen::SignatureAlgorithm {
        &rcgen::PKCS_ECDSA_P256_SHA256
    }
}

impl rcgen::SigningKey for RequestSigner<'_> {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rcgen::Error> {
        self.key.sign(message).map_err(|error| {
            self.failure.set(Some(error));
            rcgen::Error::RemoteKeyError
        })
    }
}
