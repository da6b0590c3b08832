//! The `approver` controller, which approves or denies the CSRs that are addressed to keylet.
//!
//! The rules are pure functions, in `parsed_csr`, `decide` and `serving::check_free`; this file reads their
//! inputs and writes their results. The box's record is written first, by compare-and-swap, and the approval
//! last, so a crash or a second replica only repeats what has been done.

mod api_server_names;
mod decide;
mod denial;
mod issued;
mod parsed_csr;
mod policy;
mod serving;
mod submitted_request;
#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::time::Duration;

use keylet_core::limits::{self, controller};
use keylet_kube::api::ApiError;
use keylet_kube::api::event::{self, Event};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::pki::sha256;
use keylet_kube::retry::Retry;
use keylet_kube::warnings::WarningSlot;

use self::decide::{Approval, ClusterState};
use self::denial::Denial;
use self::parsed_csr::{ParsedCsr, RequestKind};
pub use self::policy::ApprovalPolicy;
use self::serving::ServingNames;
use crate::api::csr::{self, CsrSummary, PendingCsr};
use crate::api::{account_token, bootstrap_token, grant, record};
use crate::client::{AdminClient, AdminError, explain};
use crate::fleet;
use crate::reconciler::{
    AnyReflector, CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object,
};

struct Approver<'a> {
    policy: &'a ApprovalPolicy,
    csrs: &'a Reflector<QueuedCsr>,
    /// `None` if the policy allows no serving certificates.
    serving_names: Option<ServingNames<'a>>,
    /// The serving CSRs that have their certificates. `None` likewise.
    issued: Option<&'a Reflector<issued::Issued>>,
    /// The CSRs whose handling failed. They wait for `retry`, so that they hold up no others.
    failed: Vec<String>,
    retry: Retry,
    warning: WarningSlot,
}

/// A pending CSR to one of the approver's signers.
#[derive(PartialEq)]
struct QueuedCsr {
    resource_version: String,
    /// A hash of the requester's user name.
    requester: u64,
}

impl CacheEntry for QueuedCsr {
    type Object = CsrSummary;

    fn from_object(csr: CsrSummary) -> Option<Self> {
        let is_wanted = parsed_csr::SIGNERS.contains(&csr.signer())
            && csr.is_pending()
            && csr.metadata.name.len() <= controller::NAME_BYTES;
        let requester = short_hash(csr.user().as_bytes());
        is_wanted.then_some(Self { resource_version: csr.metadata.resource_version, requester })
    }

    fn creator(&self) -> u64 {
        self.requester
    }
}

/// Runs the controller for ever.
pub async fn run(runner: &ControllerRunner, policy: &ApprovalPolicy) -> Infallible {
    let csrs = Reflector::new(csr::PATH);
    let nodes = policy.covers_serving().then(|| Reflector::new("/api/v1/nodes"));
    let mut reflectors: Vec<&dyn AnyReflector> = vec![&csrs];
    reflectors.extend(nodes.iter().map(|nodes| nodes as &dyn AnyReflector));
    let issued = policy.covers_serving().then(issued::reflector);
    reflectors.extend(issued.iter().map(|issued| issued as &dyn AnyReflector));
    let mut approver = Approver {
        policy,
        csrs: &csrs,
        serving_names: nodes.as_ref().map(|nodes| ServingNames::new(policy, nodes)),
        issued: issued.as_ref(),
        failed: Vec::new(),
        retry: Retry::new(&runner.dialer.clock, limits::RETRY_MIN, controller::RETRY_MAX),
        warning: WarningSlot::default(),
    };
    runner.run("approver", &reflectors, async |client| approver.reconcile(client).await).await
}

impl Approver<'_> {
    /// Handles the CSRs that are new or changed, and those whose retry is due.
    ///
    /// A pass takes only a few of each requester, so that a flood from one delays the others little.
    async fn reconcile(&mut self, client: &mut AdminClient) -> ReconcileResult {
        let is_retry_due = self.retry.due().is_none_or(|due| client.clock().now().boot >= due);
        if is_retry_due {
            std::mem::take(&mut self.failed).iter().for_each(|name| self.csrs.requeue(name));
        }
        let mut names = self.csrs.take_changed(controller::CSRS_PER_TURN).into_iter();
        while let Some(name) = names.next() {
            let Err(error) = Box::pin(self.handle(client, &name)).await else { continue };
            self.failed.push(name);
            match error {
                AdminError::Other(problem) => self.warning.set(Some(problem)),
                AdminError::Api(error) if error.is_status(409) => {}
                AdminError::Api(error) if concerns_one_object(&error) || error.is_untrusted() => {
                    self.warning.set(Some(explain(&error, client)));
                }
                error => {
                    // The pass is retried without this CSR at first, in case the CSR itself is the cause.
                    self.retry.failed(Some(controller::RETRY_MAX));
                    names.for_each(|name| self.csrs.requeue(&name));
                    return Err(error);
                }
            }
        }
        if self.failed.is_empty() {
            self.retry.succeeded();
            self.warning.set(None);
        } else if is_retry_due {
            self.retry.failed(None);
        }
        if let Some(issued) = self.issued {
            Box::pin(issued::note_new(client, issued)).await?;
        }
        if self.csrs.has_changed() || self.issued.is_some_and(Reflector::has_changed) {
            return Ok(Some(Duration::ZERO));
        }
        Ok(self.retry.due().map(|due| due.since(client.clock().now().boot)))
    }

    /// Approves or denies one CSR, or leaves it pending.
    async fn handle(&mut self, client: &mut AdminClient, name: &str) -> Result<(), AdminError> {
        let Some(csr) = csr::get_pending(client, name).await? else { return Ok(()) };
        let parsed = match ParsedCsr::parse(&csr, self.policy) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return deny_if_retired(client, &csr).await,
            Err(denial) => return deny(client, &csr, &denial).await,
        };
        let state = read_state(client, &csr, &parsed).await?;
        let approval = match decide::decide(&csr, &parsed, &state) {
            Ok(Some(approval)) => approval,
            Ok(None) if csr.requester().as_ref() == Some(&parsed.identity) => return Ok(()),
            Ok(None) => return deny_if_retired(client, &csr).await,
            Err(denial) => return deny(client, &csr, &denial).await,
        };
        if let (RequestKind::Serving, Some(serving_names)) = (&parsed.kind, &mut self.serving_names)
            && let Err(denial) = serving_names.claim(client, &csr.uid, &parsed, state.record.as_ref()).await?
        {
            return deny(client, &csr, &denial).await;
        }
        approve(client, &csr, &parsed, &state, approval).await
    }
}

async fn read_state(
    client: &mut AdminClient,
    csr: &PendingCsr,
    parsed: &ParsedCsr,
) -> Result<ClusterState, ApiError> {
    let name = &parsed.identity.name;
    let token = match &parsed.kind {
        RequestKind::Enrolment { token_id } | RequestKind::Recovery { token_id } => {
            match csr.token_account() {
                Some(account) => account_token::get(client, &account).await?,
                None => bootstrap_token::get(client, token_id).await?,
            }
        }
        _ => None,
    };
    // The Lease is read before the record. Another replica writes them in the other order, so whoever sees
    // its Lease sees its record too.
    let usage = match parsed.kind {
        RequestKind::Enrolment { .. } => fleet::name_usage(client, name).await?,
        _ => Default::default(),
    };
    let record = record::get(client, name).await?;
    Ok(ClusterState { token, usage, record, now: client.clock().now().cluster.seconds() })
}

/// Writes all that goes with an approval, and then the approval itself.
async fn approve(
    client: &mut AdminClient,
    csr: &PendingCsr,
    parsed: &ParsedCsr,
    state: &ClusterState,
    approval: Approval,
) -> Result<(), AdminError> {
    let (name, kind) = (&parsed.identity.name, &parsed.identity.kind);
    if let Some(update) = &approval.record_update {
        record::write(client, name, kind, state.record.as_ref(), update).await?;
    }
    if matches!(parsed.kind, RequestKind::Enrolment { .. }) && *kind != IdentityKind::Node {
        for manifest in grant::check_in_objects(&parsed.identity) {
            client.create(&manifest.collection(), &manifest).await?;
        }
    }
    let message = format!("{} for {name}", approval.summary);
    if let Some(reason) = approval.event {
        // The Event is named after the key, so that a copy of the request makes no second one.
        let id = short_hash(&parsed.request.key);
        let message = format!("{message}, with the key {}", parsed.request.pin());
        let event = Event { is_warning: false, reason, message, at: client.clock().now().cluster, id };
        match event::create_for_record(client, name, &event).await {
            // The record holds the same facts, and a box must not be stranded for want of an Event.
            Err(error @ ApiError::Status { .. }) => log::warn!("approver: cannot record an Event: {error}"),
            created => created?,
        }
    }
    csr::approve(client, csr, &message).await?;
    log::info!("approver: approved {} of {}: {message}", csr.name, csr.user);
    Ok(())
}

/// Denies a CSR that would be left to other approvers if a retired box sent it, whatever it asks for.
async fn deny_if_retired(client: &mut AdminClient, csr: &PendingCsr) -> Result<(), AdminError> {
    match csr.requester() {
        Some(Identity { name, .. }) if record::get(client, &name).await?.is_some_and(|it| it.is_retired) => {
            deny(client, csr, &Denial::Retired(name)).await
        }
        _ => Ok(()),
    }
}

async fn deny(client: &mut AdminClient, csr: &PendingCsr, denial: &Denial) -> Result<(), AdminError> {
    csr::deny(client, csr, &denial.to_string()).await?;
    log::info!("approver: denied {} of {}: {denial}", csr.name, csr.user);
    Ok(())
}

fn short_hash(bytes: &[u8]) -> u64 {
    u64::from_be_bytes(sha256(bytes).first_chunk().copied().unwrap_or_default())
}
