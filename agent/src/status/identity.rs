//! A snapshot of one identity: the box's own, or that of an entry of `certificates`.

use std::path::PathBuf;

use keylet_core::protocol::State;
use keylet_core::time::{BootTime, ClusterTime, Now};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::Identity;
use keylet_kube::kubeconfig::{AuthInfo, ClientConfig};
use keylet_kube::pki::{CaBundle, Certificate, KeyPin, KeyStore};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Endpoint;

use crate::renewal::CertificateManager;
use crate::settings::{BoxLabels, PlaceholderValues};
use crate::store::{KnownServer, RecoveryCredentials, Registration, StoredCertificate};

/// Where one identity stands at one moment: its certificate, its server, and what is wrong.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdentityStatus {
    pub state: State,
    pub current: Option<StoredCertificate>,
    /// The endpoint that last accepted the certificate, or else the first that will be tried.
    pub active_endpoint: Option<Endpoint>,
    pub renew_at: Option<ClusterTime>,
    /// The name of the outstanding CSR.
    pub pending_request: Option<String>,
    /// Whether a token or a recovery key could get a certificate after this one has ended: `wayBack` in the JSON.
    pub has_fallback: bool,
    pub recovery: Option<RecoveryCredentials>,
    /// The CAs that the operator added, and that the cluster does not publish.
    pub operator_cas: Vec<KeyPin>,
    /// The CAs that the box has stopped trusting.
    pub retired_cas: Vec<KeyPin>,
    /// The addresses that the box has learned from its cluster.
    pub known_servers: Vec<KnownServer>,
    pub labels: BoxLabels,
    /// While no endpoint works: those whose server answers with a certificate of a CA that the box may lack.
    pub unverified_endpoints: Vec<Endpoint>,
    /// Whether the operator has edited the kubeconfig or `ca.crt`, and the edit has not been seen to work.
    pub has_unproven_edit: bool,
    /// When a request for this identity last succeeded.
    pub last_contact: Option<BootTime>,
    pub problem: Option<Problem>,
    pub warnings: Vec<Problem>,
    /// How many requests and writes have failed so far. A reader tells a new failure from an old one by it.
    pub failures: u64,
    /// How often the certificate has been replaced other than by a renewal, as by `join`.
    pub replacements: u32,
}

/// The status of one entry of the `certificates` setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtraStatus {
    /// The entry's output directory, which tells one entry from another.
    pub dir: PathBuf,
    pub status: IdentityStatus,
}

impl IdentityStatus {
    /// What `manager` knows. `obstacle` says why it has no credential to request with, where that is known.
    pub(crate) fn of(
        manager: &CertificateManager,
        obstacle: Option<&Problem>,
        mut warnings: Vec<Problem>,
    ) -> Self {
        let (identity, config) = (manager.identity(), manager.config());
        let (mut state, mut problem) = (manager.state(), manager.problem());
        if problem.as_ref().is_some_and(|problem| problem.reason == Reason::TokenNeeded) {
            // A token that is there and cannot be read explains more than the lack of one.
            let unreadable = warnings.iter().position(|warning| warning.reason == Reason::BadCredentialFile);
            problem = obstacle.cloned().or_else(|| Some(warnings.remove(unreadable?))).or(problem);
            if obstacle.is_some_and(|obstacle| obstacle.reason == Reason::HardwareChanged) {
                state = State::Rejected;
            }
        }
        let current = identity.current.as_ref();
        if let Some(current) = current.filter(|current| current.validity.capped) {
            warnings.push(Problem::new(
                Reason::SignerExpiring,
                format_args!(
                    "renewing does not extend the certificate past {}, where the signer's CA ends",
                    timestamp(current.validity.not_after.seconds())
                ),
                "replace the cluster's signing CA before then",
            ));
        }
        // A token that was made with `--for` enrols only once.
        let mut fallbacks = config.fallbacks.iter();
        let has_fallback = fallbacks.any(|one| current.is_none() || one.auth_info.intended.kind.is_none());
        Self {
            current: current.cloned(),
            active_endpoint: identity.active_endpoint.as_ref().or(config.endpoints.first()).cloned(),
            renew_at: current.map(|current| current.validity.renew_at(config.policy.renew_after)),
            pending_request: manager.request_name(),
            recovery: None,
            operator_cas: Vec::new(),
            retired_cas: Vec::new(),
            known_servers: Vec::new(),
            labels: Vec::new(),
            unverified_endpoints: Vec::new(),
            has_unproven_edit: false,
            last_contact: manager.last_contact(),
            failures: manager.failures(),
            replacements: manager.replacements(),
            has_fallback,
            state,
            problem,
            warnings,
        }
    }

    /// The current certificate itself.
    pub fn leaf(&self) -> Option<&Certificate> {
        self.current.as_ref().map(|current| current.pair.leaf())
    }

    /// Where the current certificate's key is kept.
    pub fn key_store(&self) -> Option<KeyStore> {
        self.current.as_ref().map(|current| current.pair.key().store())
    }

    /// Whether the box is a node, a device or a component, and under which name.
    pub fn identity(&self) -> Option<Identity> {
        Identity::held_by(&self.leaf()?.subject)
    }

    /// What `{name}` and `{label:KEY}` stand for.
    pub fn placeholder_values(&self) -> PlaceholderValues<'_> {
        PlaceholderValues { name: self.identity().map(|identity| identity.name), labels: &self.labels }
    }

    /// The CAs that verify the server, unless those are the system's.
    pub fn cas(&self) -> Option<&CaBundle> {
        self.active_endpoint.as_ref()?.trust.roots()
    }

    /// One line such as `system:node:edge-01, valid until 2027-12-25T05:11:59Z, renews 2027-07-09T14:02:10Z`.
    pub fn summary(&self) -> Option<String> {
        let (leaf, renew_at) = (self.leaf()?, self.renew_at?);
        let (until, renews) = (timestamp(leaf.not_after.seconds()), timestamp(renew_at.seconds()));
        Some(format!("{}, valid until {until}, renews {renews}", leaf.subject.common_name))
    }

    /// The certificate with its server, unless it is known to have ended.
    pub fn client_config(&self, now: Now) -> Option<ClientConfig> {
        let has_ended =
            |current: &StoredCertificate| now.confirmed && current.validity.has_ended(now.cluster);
        let current = self.current.as_ref().filter(|current| !has_ended(current))?;
        let login = AuthInfo { credential: current.pair.clone().into(), ..AuthInfo::default() };
        Some(ClientConfig { endpoint: self.active_endpoint.clone()?, login })
    }

    /// As [`Self::client_config`], but only while the server is not known to refuse the certificate.
    pub fn usable_client_config(&self, now: Now) -> Option<ClientConfig> {
        self.client_config(now).filter(|_| self.state.is_usable())
    }

    /// Which of the trusted CAs issued the certificate. This costs a signature check.
    pub fn issuer(&self) -> Option<KeyPin> {
        self.issuer_among(self.cas()?)
    }

    /// The recovery token and name that the cluster has registered for this certificate's subject.
    pub fn registration(&self) -> Option<&Registration> {
        let subject = &self.leaf()?.subject;
        self.recovery.as_ref()?.registration.as_ref().filter(|held| held.identity.subject() == *subject)
    }

    /// For an entry of `certificates`: its issuer, if the box trusts that CA and its `own` certificate has another.
    pub fn other_issuer(&self, own: &Self) -> Option<KeyPin> {
        self.issuer_among(own.cas()?).filter(|issuer| Some(*issuer) != own.issuer())
    }

    fn issuer_among(&self, cas: &CaBundle) -> Option<KeyPin> {
        let chain = self.current.as_ref()?.pair.chain();
        chain.iter().find_map(|certificate| cas.issuer_of(certificate)).map(|ca| ca.pin)
    }
}
