//! The report of `keylet trust status`.

use keylet_kube::calendar::timestamp;
use keylet_kube::pki::Certificate;
use serde::Serialize;

use super::observe::{CheckOptions, observe};
use super::plan::{Observations, Plan, SilentBox};
use super::published::PublishedCas;
use super::warnings;
use crate::rollout::verdict::Verdict;
use crate::{AdminClient, AdminError};

/// Where a CA rollout stands, as `trust status -o json` prints it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct TrustStatus {
    #[serde(flatten)]
    pub verdict: Verdict,
    pub may_switch_serving: bool,
    pub may_switch_signer: bool,
    /// The number of boxes that the rollout waits for.
    pub boxes: usize,
    pub cas: Vec<CaStatus>,
    pub silent_boxes: Vec<SilentBox>,
    pub warnings: Vec<String>,
}

/// One published CA, and how many boxes and servers use it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CaStatus {
    pub pin: String,
    pub short_pin: String,
    pub subject: String,
    pub not_after: String,
    /// `new` or `old` during a rollout, and otherwise `current`.
    pub role: &'static str,
    /// The number of boxes that trust it.
    pub trusted_by: usize,
    /// The number of boxes whose certificate it issued.
    pub issuer_of: usize,
    /// The number of API servers that it verifies.
    pub servers: usize,
}

/// Checks every box and API server, and says which step is next.
pub async fn status(client: &mut AdminClient, options: &CheckOptions) -> Result<TrustStatus, AdminError> {
    let published = PublishedCas::load(client).await?;
    let observed = Box::pin(observe(client, &published, options)).await?;
    let Plan { verdict, may_switch_serving, may_switch_signer } = observed.plan();
    let mut warnings = observed.link_warnings.clone();
    if !observed.old_cas.is_empty() {
        warnings.extend(warnings::unmanaged_clients(client, &observed).await);
    }
    let cas = published.cas.iter().map(|ca| CaStatus::new(ca, &observed)).collect();
    Ok(TrustStatus {
        verdict,
        may_switch_serving,
        may_switch_signer,
        boxes: observed.boxes.len(),
        cas,
        silent_boxes: observed.silent_boxes(),
        warnings,
    })
}

impl CaStatus {
    fn new(ca: &Certificate, observed: &Observations) -> Self {
        let pin = ca.pin.short();
        let role = if observed.old_cas.is_empty() {
            "current"
        } else if observed.new_cas.contains(&pin) {
            "new"
        } else {
            "old"
        };
        Self {
            pin: ca.pin.to_string(),
            subject: ca.subject.to_string(),
            not_after: timestamp(ca.not_after.seconds()),
            role,
            trusted_by: observed.check_ins().filter(|check_in| check_in.trusts.contains(&pin)).count(),
            issuer_of: observed.check_ins().filter(|check_in| check_in.issuer.as_ref() == Some(&pin)).count(),
            servers: observed.servers.iter().filter(|server| server.verified_by.contains(&pin)).count(),
            short_pin: pin,
        }
    }
}

impl AsRef<Verdict> for TrustStatus {
    fn as_ref(&self) -> &Verdict {
        &self.verdict
    }
}
