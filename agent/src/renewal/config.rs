//! The inputs of a certificate manager: what it is to request, and what the store already holds.

use keylet_core::lifecycle::Policy;
use keylet_core::protocol::Auth;
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{CertificateSpec, KeyStore, PrivateKey};
use keylet_kube::transport::Endpoint;
use keylet_platform::machine::Serial;

use crate::store::{PendingKey, StoredCertificate};

/// The certificate to request, the API servers to try, and the bootstrap credentials to fall back on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManagerConfig {
    pub spec: CertificateSpec,
    /// Where new keys are made. A current certificate whose key is elsewhere is renewed at once.
    pub key_store: KeyStore,
    pub policy: Policy,
    /// Credentials to request with when there is no certificate, or the server refuses it.
    pub fallbacks: Vec<FallbackCredential>,
    /// Every known address and CA bundle of the cluster, in the order to try them.
    pub endpoints: Vec<Endpoint>,
    /// How many of the first `endpoints` the operator has configured to replace the active one.
    pub preferred_endpoints: usize,
    /// The hardware serial to record with each new key, so that a copy of the disk can be recognized.
    pub hardware: Option<Serial>,
}

/// A credential that authenticates a CSR, other than the certificate that is being renewed.
///
/// For the box's own certificate it is a bootstrap or recovery token. For an extra one it is the box's certificate.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FallbackCredential {
    /// Names it in messages: "the credential in FILE".
    pub label: String,
    pub auth_info: AuthInfo,
    /// The endpoints that it may be sent to: those of the cluster that it came from.
    pub endpoints: Vec<Endpoint>,
    /// Set for the fleet's recovery token: the key that signs the proof on each request.
    pub recovery_key: Option<PrivateKey>,
}

/// The certificate in use, the key that is waiting for the next one, and the server at which they work.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CurrentIdentity {
    pub current: Option<StoredCertificate>,
    pub pending: Option<PendingKey>,
    /// The endpoint that last accepted the certificate.
    pub active_endpoint: Option<Endpoint>,
}

impl ManagerConfig {
    /// Whether it differs from `other` in nothing but the order in which endpoints are tried.
    pub(super) fn is_reordering_of(&self, other: &Self) -> bool {
        let mut reordered = self.clone();
        let own =
            reordered.fallbacks.iter_mut().map(|one| &mut one.endpoints).chain([&mut reordered.endpoints]);
        let others = other.fallbacks.iter().map(|one| &one.endpoints).chain([&other.endpoints]);
        for (own, others) in own.zip(others) {
            if own.len() == others.len() && own.iter().all(|endpoint| others.contains(endpoint)) {
                own.clone_from(others);
            }
        }
        reordered == *other && (self.preferred_endpoints == 0 || self.endpoints == other.endpoints)
    }

    /// The fallback credential that `auth` stands for, if it stands for one.
    pub(super) fn fallback(&self, auth: Option<Auth>) -> Option<&FallbackCredential> {
        if let Some(Auth::Fallback(index)) = auth { self.fallbacks.get(index) } else { None }
    }
}
