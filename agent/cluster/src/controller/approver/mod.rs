//! The `approver` controller, which approves or denies the CSRs that are addressed to keylet.
//!
//! The rules are pure functions, in `parsed_csr`, `decide` and `serving::check_free`; this file reads their
//! inputs and writes their results. The box's record is written first, by compare-and-swap, and the approval
//! last, so a crash or a second replica only repeats what has been done.

mod api_server_names;
mod challenge;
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
use keylet_kube::identity::{Identity, IdentityKind, NodeName};
use keylet_kube::pki::{KeyPin, TpmAnswer, short_hash};
use keylet_kube::retry::Retry;
use keylet_kube::warnings::WarningSlot;

use self::decide::{Approval, ClusterState, Verdict};
use self::denial::Denial;
use self::parsed_csr::{ParsedCsr, RequestKind};
pub use self::policy::ApprovalPolicy;
use self::serving::ServingNames;
use super::stats::Stats;
use crate::api::csr::{self, CsrSummary, PendingCsr};
use crate::api::{account_token, bootstrap_token, grant, max_lifetime, record};
use crate::client::{AdminClient, AdminError, explain};
use crate::fleet;
use crate::reconciler::{
    AnyReflector, CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object,
};

struct Approver<'a> {
    policy: &'a ApprovalPolicy,
    stats: &'a Stats,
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

/// A pending CSR to one of the approver's signers. Those that wait for `fleet add` take no room here.
#[derive(PartialEq)]
pub struct QueuedCsr {
    resource_version: String,
    /// Unix seconds.
    pub created: Option<i64>,
    /// A hash of the requester's user name.
    requester: u64,
    challenge_ends: Option<i64>,
}

impl CacheEntry for QueuedCsr {
    type Object = CsrSummary;

    fn from_object(csr: CsrSummary) -> Option<Self> {
        let is_wanted = parsed_csr::SIGNERS.contains(&csr.signer())
            && csr.is_pending()
            && csr.waits_as().is_none()
            && csr.metadata.name.len() <= controller::NAME_BYTES;
        let requester = short_hash(csr.user().as_bytes());
        let created = csr.metadata.created();
        let challenge_ends = csr.challenge_ends();
        is_wanted.then_some(Self {
            resource_version: csr.metadata.resource_version,
            created,
            requester,
            challenge_ends,
        })
    }

    /// Challenges that are never answered must not crowd out new CSRs, even those with the same token.
    fn creator(&self) -> u64 {
        self.requester ^ u64::from(self.challenge_ends.is_some())
    }
}

/// Runs the controller for ever. `csrs` is an empty cache of all CSRs, which becomes its queue.
pub async fn run(
    runner: &ControllerRunner,
    policy: &ApprovalPolicy,
    csrs: &Reflector<QueuedCsr>,
    stats: &Stats,
) -> Infallible {
    let nodes = policy.covers_serving().then(|| Reflector::new("/api/v1/nodes"));
    let mut reflectors: Vec<&AnyReflector> = vec![csrs];
    reflectors.extend(nodes.iter().map(|nodes| nodes as &AnyReflector));
    let issued = policy.covers_serving().then(issued::reflector);
    reflectors.extend(issued.iter().map(|issued| issued as &AnyReflector));
    let mut approver = Approver {
        policy,
        stats,
        csrs,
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
        let has_challenges = self.requeue_ended_challenges(client.clock().now().cluster.seconds());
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
        if self.csrs.has_changed() || self.issued.is_some_and(|cache| cache.has_changed()) {
            return Ok(Some(Duration::ZERO));
        }
        let retry = self.retry.due().map(|due| due.since(client.clock().now().boot));
        Ok(retry.or(has_challenges.then_some(controller::SLEEP_MAX)))
    }

    /// Returns whether any CSR has a challenge. Kubernetes never cleans such a CSR up, so it is denied at the end.
    fn requeue_ended_challenges(&self, now: i64) -> bool {
        let (mut has_challenges, mut ended) = (false, Vec::new());
        self.csrs.for_each(|name, csr| {
            has_challenges |= csr.challenge_ends.is_some();
            if csr.challenge_ends.is_some_and(|end| end <= now) && !self.failed.iter().any(|it| it == name) {
                ended.push(name.to_owned());
            }
        });
        ended.iter().for_each(|name| self.csrs.requeue(name));
        has_challenges
    }

    /// Approves or denies one CSR, or leaves it pending.
    async fn handle(&mut self, client: &mut AdminClient, name: &str) -> Result<(), AdminError> {
        let Some(csr) = csr::get_pending(client, name).await? else { return Ok(()) };
        if csr.signer != TpmAnswer::SIGNER {
            return self.settle(client, &csr, None).await;
        }
        let challenged = match TpmAnswer::challenged_name(name) {
            Some(name) => csr::get_pending(client, name).await?,
            None => None,
        };
        let Some((challenged, ek)) =
            challenged.and_then(|it| decide::proven_ek(&it, &csr).map(|ek| (it, ek)))
        else {
            // The challenge stays open, or anybody could end it.
            return self.deny(client, &csr, Denial::WrongAnswer).await;
        };
        // The answer is settled last, so that after a crash it is still in the queue.
        self.settle(client, &challenged, Some(ek)).await?;
        Ok(csr::approve_and_close(client, &csr, "the right answer to a challenge; nothing is issued for it")
            .await?)
    }

    /// `proven_ek` is the endorsement key of the TPM that has answered the CSR's challenge.
    async fn settle(
        &mut self,
        client: &mut AdminClient,
        csr: &PendingCsr,
        proven_ek: Option<KeyPin>,
    ) -> Result<(), AdminError> {
        match Box::pin(self.approve_if_allowed(client, csr, proven_ek)).await? {
            Ok(()) => Ok(()),
            Err(denial) => self.deny(client, csr, denial).await,
        }
    }

    async fn deny(
        &self,
        client: &mut AdminClient,
        csr: &PendingCsr,
        denial: Denial,
    ) -> Result<(), AdminError> {
        csr::deny(client, csr, &denial.to_string()).await?;
        log::info!("approver: denied {} of {}: {denial}", csr.name, csr.user);
        self.stats.count_decision("denied", denial.reason());
        Ok(())
    }

    /// Does all that a CSR calls for, except to deny it.
    async fn approve_if_allowed(
        &mut self,
        client: &mut AdminClient,
        csr: &PendingCsr,
        proven_ek: Option<KeyPin>,
    ) -> Result<Result<(), Denial>, AdminError> {
        let parsed = match ParsedCsr::parse(csr, self.policy) {
            Ok(Some(parsed)) => parsed,
            Ok(None) => return check_not_retired(client, csr).await,
            Err(denial) => return Ok(Err(denial)),
        };
        let state = ClusterState { proven_ek, ..read_state(client, csr, &parsed).await? };
        let approval = match decide::decide(csr, &parsed, &state) {
            Ok(Verdict::Approve(approval)) => approval,
            Ok(Verdict::AwaitListing) => {
                mark_waiting(client, csr, &parsed.identity.name).await?;
                self.stats.count_decision(
                    "waiting",
                    if csr.requester().is_some() { "NoRecord" } else { "NotListed" },
                );
                return Ok(Ok(()));
            }
            Ok(Verdict::Challenge(ek)) => {
                return match challenge::make(&ek, &parsed.request.key) {
                    Ok(challenge) => Ok(Ok(csr::challenge(client, csr, &challenge).await?)),
                    Err(denial) => Ok(Err(denial)),
                };
            }
            Ok(Verdict::AwaitAnswer) => return Ok(Ok(())),
            Ok(Verdict::LeavePending) if csr.requester().as_ref() == Some(&parsed.identity) => {
                return Ok(Ok(()));
            }
            Ok(Verdict::LeavePending) => return check_not_retired(client, csr).await,
            Err(denial) => return Ok(Err(denial)),
        };
        if let (RequestKind::Serving, Some(serving_names)) = (&parsed.kind, &mut self.serving_names)
            && let Err(denial) = serving_names.claim(client, &csr.uid, &parsed, state.record.as_ref()).await?
        {
            return Ok(Err(denial));
        }
        approve(client, csr, &parsed, &state, approval).await?;
        self.stats.count_decision("approved", parsed.kind.reason());
        Ok(Ok(()))
    }
}

async fn read_state(
    client: &mut AdminClient,
    csr: &PendingCsr,
    parsed: &ParsedCsr,
) -> Result<ClusterState, AdminError> {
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
    let now = client.clock().now().cluster.seconds();
    let mut state = ClusterState {
        token,
        usage: Default::default(),
        record: None,
        proven_ek: None,
        max_lifetime: None,
        now,
    };
    if let RequestKind::Enrolment { .. } = parsed.kind {
        // A name that must wait costs no further request.
        let scope = state.token.as_ref().and_then(|token| token.scope.as_ref());
        if scope.is_some_and(|scope| scope.is_listed_only) && record::get(client, name).await?.is_none() {
            return Ok(state);
        }
        // The Lease is read before the record. Another replica writes them in the other order, so whoever sees
        // its Lease sees its record too.
        state.usage = fleet::name_usage(client, name).await?;
    }
    if parsed.kind.has_limited_lifetime() {
        state.max_lifetime = max_lifetime::get(client).await?;
    }
    state.record = record::get(client, name).await?;
    state.now = client.clock().now().cluster.seconds();
    Ok(state)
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
    let is_enrolment = matches!(parsed.kind, RequestKind::Enrolment { .. });
    // A box that is in service under a listed name gets this chance only until its record has been written.
    if !is_enrolment && state.record.as_ref().is_some_and(|record| record.awaits_enrolment) {
        allow_check_ins(client, &parsed.identity).await?;
    }
    if let Some(update) = &approval.record_update {
        record::write(client, name, kind, state.record.as_ref(), update).await?;
    }
    if is_enrolment {
        allow_check_ins(client, &parsed.identity).await?;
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

async fn allow_check_ins(client: &mut AdminClient, identity: &Identity) -> Result<(), ApiError> {
    if identity.kind != IdentityKind::Node {
        for manifest in grant::check_in_objects(identity) {
            client.create(&manifest.collection(), &manifest).await?;
        }
    }
    Ok(())
}

/// Takes a CSR out of the queue, until [`super::waiting`] sees its name on the inventory.
async fn mark_waiting(client: &mut AdminClient, csr: &PendingCsr, name: &NodeName) -> Result<(), ApiError> {
    csr::set_waiting(client, (&csr.name, &csr.uid), Some(name)).await?;
    // The name may have been listed before the mark could be seen.
    if record::get(client, name).await?.is_some() {
        return csr::set_waiting(client, (&csr.name, &csr.uid), None).await;
    }
    log::info!("approver: {} of {} waits: {name} is not on the inventory", csr.name, csr.user);
    Ok(())
}

/// A CSR that would be left to other approvers is denied if a retired box sent it, whatever it asks for.
async fn check_not_retired(
    client: &mut AdminClient,
    csr: &PendingCsr,
) -> Result<Result<(), Denial>, AdminError> {
    Ok(match csr.requester() {
        Some(Identity { name, .. }) if record::get(client, &name).await?.is_some_and(|it| it.is_retired) => {
            Err(Denial::Retired(name))
        }
        _ => Ok(()),
    })
}
