//! Where the box's identity stands, and that as `keylet status -o json` prints it.

use std::path::Path;

use keylet_core::protocol::State;
use keylet_core::time::{BootTime, ClusterTime, Now};
use keylet_kube::calendar::timestamp;
use keylet_kube::clock::local_time;
use keylet_kube::kubeconfig::{AuthInfo, ClientConfig};
use keylet_kube::pki::{CaPin, Certificate};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Endpoint};
use keylet_kube::yaml::Value;

use crate::renewal::CertificateManager;
use crate::store::{Recovery, Registration, StoredCertificate};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdentityStatus {
    pub state: State,
    pub current: Option<StoredCertificate>,
    pub active_endpoint: Option<Endpoint>,
    pub renew_at: Option<ClusterTime>,
    pub pending_request: Option<String>,
    pub way_back: bool,
    pub recovery: Option<Recovery>,
    /// The CAs that are the operator's and not the cluster's.
    pub own_cas: Vec<CaPin>,
    /// Whether the operator has edited the kubeconfig or `ca.crt` in a way that has not been seen to work.
    pub is_edited: bool,
    pub last_contact: Option<BootTime>,
    pub problem: Option<Problem>,
    pub warnings: Vec<Problem>,
    /// See [`CertificateManager::setbacks`].
    pub setbacks: u64,
}

impl IdentityStatus {
    pub fn of(keeper: &CertificateManager, obstacle: Option<&Problem>, mut warnings: Vec<Problem>) -> Self {
        let (held, orders) = (keeper.held(), keeper.orders());
        let mut problem = keeper.problem();
        let mut state = keeper.state();
        if problem.as_ref().is_some_and(|problem| problem.reason == Reason::TokenNeeded) {
            // A token that is there and cannot be read is the better explanation.
            let unread = warnings.iter().position(|warning| warning.reason == Reason::BadCredentialFile);
            problem = obstacle.cloned().or_else(|| Some(warnings.remove(unread?))).or(problem);
            if obstacle.is_some_and(|obstacle| obstacle.reason == Reason::HardwareChanged) {
                state = State::Rejected;
            }
        }
        if let Some(current) = held.current.as_ref().filter(|current| current.validity.capped) {
            warnings.push(Problem::new(
                Reason::SignerExpiring,
                format_args!(
                    "renewing does not extend the certificate past {}, where the signer's CA ends",
                    timestamp(current.validity.not_after.seconds())
                ),
                "replace the cluster's signing CA before then",
            ));
        }
        Self {
            current: held.current.clone(),
            active_endpoint: held.active_endpoint.clone().or(orders.endpoints.first().cloned()),
            renew_at: held
                .current
                .as_ref()
                .map(|current| current.validity.renew_at(orders.policy.renew_after)),
            pending_request: keeper.request_name(),
            // A token that says whom it is for enrols only once.
            way_back: orders
                .fallbacks
                .iter()
                .any(|with| held.current.is_none() || with.login.intended.kind.is_none()),
            recovery: None,
            own_cas: Vec::new(),
            is_edited: false,
            last_contact: keeper.last_contact,
            setbacks: keeper.setbacks,
            state,
            problem,
            warnings,
        }
    }

    pub fn state_name(&self) -> &'static str {
        match self.state {
            State::Unenrolled => "unenrolled",
            State::Enrolling => "enrolling",
            State::Valid => "valid",
            State::Renewing => "renewing",
            State::Expired => "expired",
            State::Rejected => "rejected",
        }
    }

    /// Such as `system:node:edge-01, valid until 2027-12-25T05:11:59Z, renews 2027-07-09T14:02:10Z`.
    pub fn identity_line(&self) -> Option<String> {
        let (leaf, renew_at) = (self.current.as_ref()?.pair.leaf(), self.renew_at?);
        let (until, renews) = (timestamp(leaf.not_after.seconds()), timestamp(renew_at.seconds()));
        Some(format!("{}, valid until {until}, renews {renews}", leaf.subject.common_name))
    }

    /// The certificate with its server, unless it is known to have ended.
    pub fn access(&self, now: Now) -> Option<ClientConfig> {
        let current = self
            .current
            .as_ref()
            .filter(|current| !(now.confirmed && current.validity.has_ended(now.cluster)))?;
        let login = AuthInfo { credential: current.pair.clone().into(), ..AuthInfo::default() };
        Some(ClientConfig { endpoint: self.active_endpoint.clone()?, login })
    }

    /// Which of the home's CAs issued the certificate. This takes a signature check.
    pub fn issuer(&self) -> Option<CaPin> {
        let cas = self.active_endpoint.as_ref()?.trust.roots()?;
        let chain = Certificate::chain_from_pem(self.current.as_ref()?.pair.chain_pem().as_bytes()).ok()?;
        chain.iter().find_map(|link| cas.issuer_of(link)).map(|ca| ca.pin)
    }

    /// For an entry of `certificates`: its CA, if that is one that the box trusts and not that of its `own`.
    pub fn other_issuer(&self, own: &Self) -> Option<CaPin> {
        let issuer = Self { active_endpoint: own.active_endpoint.clone(), ..self.clone() }.issuer()?;
        (Some(issuer) != own.issuer()).then_some(issuer)
    }

    /// For an entry of `certificates`: whether the box has renewed its `own` since, during a change of CA, and
    /// the two differ in their issuer.
    pub fn may_be_of_old_ca(&self, own: &Self) -> bool {
        let cas = own.active_endpoint.as_ref().and_then(|active_endpoint| active_endpoint.trust.roots());
        self.is_older_than(own)
            && cas.is_some_and(|cas| cas.certificates().len() > 1)
            && self.other_issuer(own).is_some()
    }

    /// For an entry of `certificates`: whether it dates from a cluster that has no CA in common with the box's.
    pub fn is_of_former_cluster(&self, own: &Self) -> bool {
        let homes = self.active_endpoint.as_ref().zip(own.active_endpoint.as_ref());
        self.is_older_than(own)
            && homes.is_some_and(|(mine, theirs)| mine.compare_cluster(theirs, &[]) != ClusterMatch::Same)
    }

    fn is_older_than(&self, other: &Self) -> bool {
        self.current
            .as_ref()
            .zip(other.current.as_ref())
            .is_some_and(|(own, other)| own.validity.issued_at < other.validity.issued_at)
    }

    /// What the box would recover with.
    pub fn registration(&self) -> Option<&Registration> {
        let subject = &self.current.as_ref()?.pair.leaf().subject;
        self.recovery.as_ref()?.registration.as_ref().filter(|held| held.identity.subject() == *subject)
    }

    /// For an entry of `certificates`.
    pub fn to_entry_node(&self, dir: &Path) -> Value {
        Value::map([
            ("dir", dir.display().to_string().into()),
            ("state", self.state_name().into()),
            ("identity", self.identity_node()),
            ("problem", self.problem.as_ref().map(Problem::to_node).into()),
            ("pendingRequest", self.pending_request.clone().into()),
        ])
    }

    pub fn identity_node(&self) -> Value {
        let identity = self.current.as_ref().map(|current| {
            let leaf = current.pair.leaf();
            Value::map([
                ("commonName", leaf.subject.common_name.as_str().into()),
                ("serial", leaf.serial.as_str().into()),
                ("notBefore", time(leaf.not_before)),
                ("notAfter", time(leaf.not_after)),
                ("renewAt", self.renew_at.map(time).into()),
            ])
        });

        identity.into()
    }

    pub fn to_node(&self, running: bool, now: Now) -> Value {
        let left = self
            .current
            .as_ref()
            .map(|current| (current.validity.not_after.seconds() - now.cluster.seconds()).max(0));
        let offset = now.confirmed.then(|| local_time().wall.0.saturating_sub(now.cluster.0) / 1000);
        Value::map([
            ("state", self.state_name().into()),
            ("running", running.into()),
            ("identity", self.identity_node()),
            ("problem", self.problem.as_ref().map(Problem::to_node).into()),
            ("warnings", self.warnings.iter().map(Problem::to_node).collect()),
            (
                "server",
                self.active_endpoint
                    .as_ref()
                    .map(|active_endpoint| active_endpoint.server.to_string())
                    .into(),
            ),
            ("pendingRequest", self.pending_request.clone().into()),
            ("offlineSeconds", left.into()),
            ("wayBack", self.way_back.into()),
            ("recovery", self.registration().is_some().into()),
            ("lastContact", self.last_contact.map(|at| time(now.cluster - now.boot.since(at))).into()),
            ("clockOffsetSeconds", offset.into()),
        ])
    }
}

fn time(time: ClusterTime) -> Value {
    timestamp(time.seconds()).into()
}
