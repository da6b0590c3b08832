//! The state machine that gets one certificate and keeps it renewed.
//!
//! A [`Lifecycle`] does no I/O. Its driver calls [`Lifecycle::next_action`], performs the action, and passes
//! the outcome to [`Lifecycle::handle`]. When nothing is due, the driver sleeps until [`Lifecycle::wake_at`].
//! Only the driver knows the subject and the signer, so the same code serves any kind of certificate.
//!
//! # One renewal
//!
//! | Action | The driver | Decided in |
//! |---|---|---|
//! | [`NewKey`](Action::NewKey) | stores a new private key, once [`Validity::renew_at`] has come | `plan_renewal` |
//! | [`Submit`](Action::Submit) | creates a CSR for that key | `Request::action` |
//! | [`Watch`](Action::Watch), [`Read`](Action::Read) | waits for approval and signing | `Request::on_csr_state` |
//! | [`Stage`](Action::Stage) | stores the issued certificate, now called the *candidate* | `Request::on_csr_state` |
//! | [`Prove`](Action::Prove) | checks that the API server accepts the candidate | `Request::handle` |
//! | [`Promote`](Action::Promote) | makes the candidate the current certificate | `Request::handle` |
//!
//! Each outcome goes through `record_server_response`, which notes any `Retry-After` and whether the
//! credential was accepted, and then through `on_renewal_outcome`, which moves on or backs off. The current
//! certificate stays in use until the last step. After a restart, [`Stored`] says where to resume.
//!
//! The first enrolment takes the same steps. It differs only in the credential that authenticates the CSR: a
//! *fallback* credential, such as a bootstrap token. A fallback is also used once the current certificate has
//! expired or the server keeps rejecting it; see [`Credentials`].
//!
//! # Checks
//!
//! Between those steps, [`Check`](Action::Check) asks the server whether it still accepts the current
//! certificate, or only learns the cluster's time. Checks have their own back-off (`plan_check`,
//! `on_check_outcome`). One action is in flight at a time.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::credentials::Credentials;
use crate::limits;
use crate::protocol::{Action, ActionId, Auth, Failure, Outcome, RenewalBlocker, State};
use crate::request::{Request, Transition};
use crate::schedule::{RenewAfter, Validity};
use crate::time::{BootTime, Now};

/// The settings that govern the renewal of one certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    /// How far into its lifetime the certificate is renewed.
    pub renew_after: RenewAfter,
    /// How a new certificate is verified before it replaces the current one.
    pub proof: Proof,
    /// Whether the certificate may authenticate the CSR for its successor. If not, a fallback credential
    /// always does.
    pub renews_itself: bool,
    /// The longest wait between retries.
    pub retry_max: Duration,
}

/// How a newly issued certificate is verified before it is put to use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The API server must accept it as a client certificate.
    Server,
    /// It need only match the request. For certificates that are not meant for the API server.
    Contents,
}

/// What was on disk at start-up, from which a [`Lifecycle`] resumes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stored {
    /// The certificate in use, if any.
    pub current: Option<Validity>,
    /// A renewal that an earlier run did not finish.
    pub pending: Option<Pending>,
}

/// How far an unfinished renewal had got.
#[derive(Clone, Copy, Debug)]
pub enum Pending {
    /// A private key is stored. Its CSR may or may not have been created.
    Key,
    /// The issued certificate is stored too, but is not yet the current one.
    Candidate(Validity),
}

/// The state machine that decides the next step in getting or renewing one certificate.
///
/// `E` is the driver's error type, which is stored and handed back but never inspected.
#[derive(Debug)]
pub struct Lifecycle<E> {
    policy: Policy,
    current: Option<Validity>,
    credentials: Credentials,
    /// The renewal in progress.
    request: Option<Request>,
    /// Whether [`Self::renew_now`] was called and that renewal has not ended.
    is_forced: bool,
    /// Whether the current certificate lasts longer than the cluster allows, or its key is in the wrong store.
    is_unfit: bool,
    /// Whether a server has answered since start-up. Until then the time is only a guess.
    has_server_answered: bool,
    renewal: RetryState<E>,
    checks: RetryState<E>,
    /// When the current certificate is next to be checked against the server, if at all.
    check_at: Option<BootTime>,
    /// Whether a check was requested after the last `Prove` began. If so, that `Prove` does not replace the
    /// check.
    is_check_requested: bool,
    /// Spaces out the new keys that follow abandoned requests.
    new_key_backoff: Backoff,
    /// The earliest time for a new key, so that neither denials nor short lifetimes cause a flood of CSRs.
    new_key_at: BootTime,
    /// The end of the server's `Retry-After`. No event on the box shortens it.
    retry_after_until: BootTime,
    in_flight: Option<InFlight>,
    /// The number of the last [`ActionId`].
    last_action_id: u64,
}

/// The back-off and the last problem of one activity: renewal, or checks.
#[derive(Debug)]
struct RetryState<E> {
    backoff: Backoff,
    ready_at: BootTime,
    blocker: Option<RenewalBlocker<E>>,
    paused_at: BootTime,
}

/// The action that the driver is performing.
#[derive(Clone, Copy, Debug)]
struct InFlight {
    id: ActionId,
    plan: PlannedAction,
}

/// An action and the time at which it is due. Once it is in flight, `at` is the time it started.
#[derive(Clone, Copy, Debug)]
struct PlannedAction {
    at: BootTime,
    action: Action,
    is_check: bool,
}

impl<E: Clone> Lifecycle<E> {
    /// Resumes from `stored`, with `fallbacks` fallback credentials. `seed` makes the jitter differ between
    /// boxes.
    pub fn new(policy: Policy, stored: Stored, fallbacks: usize, seed: u64) -> Self {
        let mut credentials = Credentials::default();
        credentials.set_fallbacks(fallbacks);
        let request = stored.pending.map(|pending| {
            let candidate = if let Pending::Candidate(validity) = pending { Some(validity) } else { None };
            Request::resumed(candidate, policy.proof == Proof::Server, !seed)
        });
        Self {
            policy,
            current: stored.current,
            credentials,
            request,
            is_forced: false,
            is_unfit: false,
            has_server_answered: false,
            renewal: RetryState::new(seed),
            checks: RetryState::new(seed.rotate_left(16)),
            check_at: Some(BootTime(0)),
            is_check_requested: false,
            new_key_backoff: Backoff::new(limits::CSR_REPLACE_FIRST, seed.rotate_left(32)),
            new_key_at: BootTime(0),
            retry_after_until: BootTime(0),
            in_flight: None,
            last_action_id: seed,
        }
    }

    /// Returns the action to perform now, if one is due and none is in flight.
    pub fn next_action(&mut self, now: Now) -> Option<(ActionId, Action)> {
        if self.in_flight.is_some() {
            return None;
        }
        if self
            .request
            .as_ref()
            .and_then(Request::candidate)
            .is_some_and(|validity| self.is_stale(&validity, now))
        {
            self.abandon(now, RenewalBlocker::Stale);
        }
        let plan = self.plan(now).filter(|plan| plan.at <= now.boot)?;
        self.is_check_requested &= plan.action != Action::Prove;
        self.last_action_id = self.last_action_id.wrapping_add(1);
        let id = ActionId(self.last_action_id);
        self.in_flight = Some(InFlight { id, plan: PlannedAction { at: now.boot, ..plan } });
        Some((id, plan.action))
    }

    /// Returns when an action next falls due or the certificate expires. Ask again after any event or clock
    /// step.
    pub fn wake_at(&self, now: Now) -> Option<BootTime> {
        let expiry = self
            .current
            .filter(|validity| !validity.has_ended(now.cluster))
            .map(|validity| now.when(validity.not_after));
        let action = self.plan(now).filter(|_| self.in_flight.is_none()).map(|plan| plan.at);
        expiry.into_iter().chain(action).min()
    }

    /// Whether the outcome of action `id` is still wanted. If not, the driver may cancel it.
    pub fn awaits(&self, id: ActionId) -> bool {
        self.in_flight.is_some_and(|flight| flight.id == id)
    }

    /// Takes the outcome of action `id`. The outcome of a cancelled action is ignored.
    pub fn handle(&mut self, now: Now, id: ActionId, outcome: Outcome<E>) {
        let Some(InFlight { plan, .. }) = self.in_flight.take_if(|flight| flight.id == id) else { return };
        self.record_server_response(now, plan.action, &outcome);
        if plan.is_check {
            self.on_check_outcome(now, plan.action, outcome);
        } else {
            self.on_renewal_outcome(now, plan, outcome);
        }
    }

    /// Starts a renewal at once. A request that is already in progress counts as that renewal.
    pub fn renew_now(&mut self, now: Now) {
        self.is_forced = true;
        self.new_key_at = now.boot;
        self.renewal
            .blocker
            .take_if(|blocker| !matches!(blocker, RenewalBlocker::Pending | RenewalBlocker::Unsigned));
        self.network_changed(now);
    }

    /// Makes a renewal due for as long as `is_unfit` holds. Unlike [`Self::renew_now`], it outlasts a denial.
    pub fn set_unfit(&mut self, is_unfit: bool) {
        self.is_unfit = is_unfit;
    }

    /// Ends the current back-off, because a link or route came up and a retry may now succeed.
    pub fn network_changed(&mut self, now: Now) {
        self.renewal.retry_soon(now);
        self.checks.retry_soon(now);
    }

    /// Applies new credentials, servers or settings. A network action that still uses the old ones is
    /// cancelled.
    pub fn reloaded(&mut self, now: Now, policy: Policy, fallbacks: usize) {
        self.policy = policy;
        self.credentials.set_fallbacks(fallbacks);
        self.in_flight.take_if(|flight| !flight.plan.action.writes());
        if let Some(request) = self.request.as_mut().filter(|_| self.in_flight.is_none()) {
            request.forget_proof();
        }
        self.request_check(now);
        self.new_key_at = self.new_key_at.min(now.boot + limits::CSR_REPLACE_FIRST);
        self.network_changed(now);
    }

    /// As [`Self::reloaded`], where only the fallback credentials have changed. An action that uses none goes on,
    /// so a token file that changes without pause cannot keep a renewal from ending.
    pub fn fallbacks_changed(&mut self, now: Now, fallbacks: usize) {
        let kept =
            self.in_flight.filter(|flight| !matches!(flight.plan.action.auth(), Some(Auth::Fallback(_))));
        self.reloaded(now, self.policy, fallbacks);
        self.in_flight = kept;
    }

    /// Schedules a check of the current certificate, because another user of it got a 401.
    pub fn request_check(&mut self, now: Now) {
        self.check_at = Some(now.boot);
        self.is_check_requested = true;
    }

    /// Returns the certificate's state, as `keylet status` shows it.
    pub fn state(&self, now: Now) -> State {
        match self.current {
            None if self.credentials.has_fallback() || self.has_candidate() => State::Enrolling,
            None => State::Unenrolled,
            Some(validity) if validity.has_ended(now.cluster) => State::Expired,
            Some(_) if self.credentials.is_rejected() => State::Rejected,
            Some(_)
                if self.needs_certificate(now) || self.request.as_ref().is_some_and(Request::is_active) =>
            {
                State::Renewing
            }
            Some(_) => State::Valid,
        }
    }

    /// Returns what is holding up renewal or failing the checks, if anything.
    pub fn blocker(&self, now: Now) -> Option<RenewalBlocker<E>> {
        if self.csr_auth(now).is_none() && !self.has_candidate() {
            return Some(RenewalBlocker::NoCredential);
        }
        self.renewal.blocker.as_ref().or(self.checks.blocker.as_ref()).cloned()
    }

    /// Whether a key is waiting for its certificate.
    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    /// Chooses the next action: the earlier of the next check and the next step of renewal.
    fn plan(&self, now: Now) -> Option<PlannedAction> {
        let plan = if self.needs_cluster_time(now) {
            self.check(Auth::Anonymous, now.boot)
        } else {
            let renewal = self.plan_renewal(now);
            // No check may run between `Prove` and `Promote`, since `Promote` records which server passed the
            // proof.
            let is_proven = renewal.is_some_and(|plan| plan.action == Action::Promote && plan.at <= now.boot);
            let check = self.plan_check(now, renewal.is_some()).filter(|_| !is_proven);
            check.into_iter().chain(renewal).min_by_key(|plan| plan.at.max(now.boot))?
        };
        Some(if plan.action.writes() {
            plan
        } else {
            PlannedAction { at: plan.at.max(self.retry_after_until), ..plan }
        })
    }

    /// Whether the cluster's time must be learned before anything else is done.
    ///
    /// If the local clock is ahead, a good certificate looks expired and would be given up; if it really has
    /// expired, it should not be presented. If the clock is behind, an expired candidate that no server
    /// verifies could replace a good certificate.
    fn needs_cluster_time(&self, now: Now) -> bool {
        let candidate = self.request.as_ref().and_then(Request::candidate);
        let looks_expired =
            self.current.iter().chain(&candidate).any(|validity| validity.has_ended(now.cluster));
        let skips_server_proof = self.policy.proof == Proof::Contents && self.current.is_some();
        !self.has_server_answered && !now.confirmed && (looks_expired || skips_server_proof)
    }

    fn plan_check(&self, now: Now, is_renewal_planned: bool) -> Option<PlannedAction> {
        let validity = self.current?;
        if self.policy.proof == Proof::Server && !is_confirmed_expired(&validity, now) {
            // Keep checking a rejected certificate: a CSR made with a token may wait days for approval, and
            // the server may accept the certificate again meanwhile.
            let at = if self.credentials.is_rejected() { now.boot } else { self.check_at? };
            return (!(is_renewal_planned && self.renewal_duplicates_check()))
                .then(|| self.check(Auth::Own, at));
        }
        // A wrong `Date` may have caused this, and a candidate that breaks the handshake brings no other.
        let has_no_credential = is_confirmed_expired(&validity, now) && self.csr_auth(now).is_none();
        let awaits_first_answer = self.policy.proof == Proof::Contents && !self.has_server_answered;
        let at =
            if self.has_server_answered { self.checks.paused_at + limits::TIME_RECHECK } else { now.boot };
        (has_no_credential || awaits_first_answer).then(|| self.check(Auth::Anonymous, at))
    }

    /// Whether renewal presents the same certificate and fails in the same way as the last check. Further
    /// checks would then only double the traffic.
    fn renewal_duplicates_check(&self) -> bool {
        match (&self.renewal.blocker, &self.checks.blocker) {
            (Some(RenewalBlocker::Failed(action, renewal, _)), Some(RenewalBlocker::Failed(_, check, _))) => {
                self.policy.renews_itself && action.auth().is_some() && renewal == check
            }
            _ => false,
        }
    }

    fn check(&self, auth: Auth, at: BootTime) -> PlannedAction {
        PlannedAction { at: self.checks.ready_at.max(at), action: Action::Check(auth), is_check: true }
    }

    fn plan_renewal(&self, now: Now) -> Option<PlannedAction> {
        let csr_auth = self.csr_auth(now);
        let (action, at) = match (&self.request, self.current) {
            (Some(request), _) => (request.action(csr_auth)?, now.boot),
            (None, _) if csr_auth.is_none() => return None,
            (None, _) if self.needs_certificate(now) => (Action::NewKey, self.new_key_at),
            (None, Some(validity)) if self.has_server_answered || now.confirmed => {
                (Action::NewKey, self.new_key_at.max(now.when(validity.renew_at(self.policy.renew_after))))
            }
            (None, _) => return None,
        };
        Some(PlannedAction { at: at.max(self.renewal.ready_at), action, is_check: false })
    }

    /// Whether a new certificate is needed now: there is none, or renewal is forced or due, or it is
    /// rejected.
    fn needs_certificate(&self, now: Now) -> bool {
        let Some(validity) = self.current else { return true };
        let due = self.is_unfit || now.cluster >= validity.renew_at(self.policy.renew_after);
        self.is_forced || (due && (self.has_server_answered || now.confirmed)) || self.is_recovering()
    }

    /// Whether the current certificate is rejected, and a fallback credential can ask for another.
    fn is_recovering(&self) -> bool {
        self.credentials.is_rejected() && self.credentials.has_fallback()
    }

    /// The credential that would authenticate a CSR now.
    fn csr_auth(&self, now: Now) -> Option<Auth> {
        let is_unexpired = self.current.is_some_and(|validity| !is_confirmed_expired(&validity, now));
        self.credentials.choose(is_unexpired && self.policy.renews_itself)
    }

    /// Whether to discard a candidate because it has expired or is about to.
    ///
    /// One that expires before it could be renewed must not replace a longer-lived certificate that works. A
    /// fallback credential is no safeguard, since it may have expired unnoticed.
    fn is_stale(&self, candidate: &Validity, now: Now) -> bool {
        let expires_soon = now.confirmed && candidate.has_ended(now.cluster + limits::RENEWAL_GAP * 2);
        let current_lasts_longer =
            self.current.is_some_and(|current| current.not_after > candidate.not_after);
        is_confirmed_expired(candidate, now)
            || (expires_soon && current_lasts_longer && !self.is_recovering())
    }

    fn has_candidate(&self) -> bool {
        self.request.as_ref().and_then(Request::candidate).is_some()
    }

    /// Records what any outcome reveals: that the server answers, its `Retry-After`, and whether it accepts
    /// the credential.
    fn record_server_response(&mut self, now: Now, action: Action, outcome: &Outcome<E>) {
        let failure = if let Outcome::Failed(failure, _) = outcome { Some(*failure) } else { None };
        self.has_server_answered |=
            !action.writes() && matches!(failure, None | Some(Failure::Status { .. }));
        if let Some(Failure::Status { retry_after: Some(pause), .. }) = failure {
            self.retry_after_until = now.boot + pause.min(limits::RETRY_AFTER_MAX);
        }
        // A credential may lack the right to watch and still be valid, so a watch says nothing about it.
        let Some(auth) = action.auth().filter(|_| !matches!(action, Action::Watch { .. })) else { return };
        match failure {
            Some(failure) if !failure.is(404) && !failure.is(409) => {
                self.credentials.failed(now.boot, auth, failure)
            }
            _ => self.credentials.accepted(auth),
        }
    }

    fn on_check_outcome(&mut self, now: Now, action: Action, outcome: Outcome<E>) {
        let cap = self.retry_cap(now);
        match outcome {
            Outcome::Failed(failure, error) => {
                self.checks.retry(now, cap, RenewalBlocker::Failed(action, failure, error));
                if matches!(failure, Failure::Status { code: 500.., .. }) {
                    let earliest = now.boot + limits::RECHECK_AFTER_SERVER_ERROR.min(cap);
                    self.checks.ready_at = self.checks.ready_at.max(earliest);
                }
            }
            Outcome::DoneElsewhere(error) => self.checks.retry(now, cap, RenewalBlocker::Elsewhere(error)),
            Outcome::Done | Outcome::Csr(_) => {
                self.checks.succeed(None);
                // However many clients report a 401, the server is not asked faster than this.
                self.checks.pause(
                    now,
                    if action == Action::Check(Auth::Own) { limits::RETRY_FIRST } else { Duration::ZERO },
                );
                if action == Action::Check(Auth::Own) {
                    self.check_at = None;
                }
                if self.request.is_none() && !self.needs_certificate(now) {
                    self.renewal.succeed(None);
                }
            }
        }
    }

    fn on_renewal_outcome(&mut self, now: Now, plan: PlannedAction, outcome: Outcome<E>) {
        let cap = self.retry_cap(now);
        let transition = match (&mut self.request, outcome) {
            (Some(request), outcome) => request.handle(now, (plan.action, plan.at), outcome, cap),
            (None, Outcome::Failed(failure, error)) => {
                Transition::Retry(RenewalBlocker::Failed(plan.action, failure, error))
            }
            (None, _) => {
                self.request = Some(Request::new(self.policy.proof == Proof::Server, self.last_action_id));
                Transition::Proceed(None)
            }
        };
        match transition {
            Transition::Proceed(blocker) => self.renewal.succeed(blocker),
            Transition::Unchanged => {}
            Transition::Pause(pause) => self.renewal.pause(now, pause),
            Transition::Retry(blocker) => self.renewal.retry(now, cap, blocker),
            Transition::Unsubmitted => {
                self.renewal.succeed(None);
                self.request = self.request.take().filter(|_| self.needs_certificate(now));
            }
            Transition::Abandoned(blocker) => {
                plan.action.auth().into_iter().for_each(|auth| self.credentials.refused(auth));
                self.abandon(now, blocker);
            }
            Transition::Promoted(validity) => self.on_promoted(now, validity),
        }
    }

    /// Drops the request in progress, and delays the next one.
    fn abandon(&mut self, now: Now, blocker: RenewalBlocker<E>) {
        let leftover = self.request.take().is_some_and(|request| !request.is_active());
        if leftover && self.is_forced {
            // The request was left by an earlier run. Its failure must not cancel a renewal that was forced
            // since.
            return self.renewal.succeed(None);
        }
        self.is_forced = false;
        self.renewal.succeed(Some(blocker));
        // Wait before making the new key, not after, so that a crash loop cannot create CSRs any faster.
        let cap =
            self.retry_cap(now).saturating_mul(12).clamp(limits::CSR_REPLACE_FIRST, limits::CSR_REPLACE_MAX);
        self.new_key_at = now.boot + self.new_key_backoff.next_delay(cap);
    }

    fn on_promoted(&mut self, now: Now, validity: Validity) {
        self.current = Some(validity);
        self.request = None;
        (self.is_forced, self.is_unfit) = (false, false);
        self.credentials.accepted(Auth::Own);
        self.new_key_backoff.reset();
        self.new_key_at = now.boot + limits::RENEWAL_GAP;
        self.renewal.succeed(None);
        if !matches!(self.checks.blocker, Some(RenewalBlocker::Elsewhere(_))) {
            self.checks.succeed(None);
            self.check_at = self.is_check_requested.then_some(now.boot);
        }
    }

    /// The longest wait before a retry. It shrinks as expiry nears, so that several attempts still fit.
    fn retry_cap(&self, now: Now) -> Duration {
        let left =
            self.current.map(|validity| validity.not_after.since(now.cluster)).filter(|left| !left.is_zero());
        left.map_or(Duration::MAX, |left| (left / 4).max(limits::RETRY_MAX_NEAR_EXPIRY))
            .min(self.policy.retry_max)
    }
}

impl<E> RetryState<E> {
    fn new(seed: u64) -> Self {
        let backoff = Backoff::new(limits::RETRY_FIRST, seed);
        Self { backoff, ready_at: BootTime(0), blocker: None, paused_at: BootTime(0) }
    }

    fn succeed(&mut self, blocker: Option<RenewalBlocker<E>>) {
        self.backoff.reset();
        self.blocker = blocker;
    }

    fn retry(&mut self, now: Now, cap: Duration, blocker: RenewalBlocker<E>) {
        let pause = self.backoff.next_delay(cap);
        self.pause(now, pause);
        self.blocker = Some(blocker);
    }

    fn pause(&mut self, now: Now, pause: Duration) {
        self.paused_at = now.boot;
        self.ready_at = now.boot + pause;
    }

    /// Ends the wait and resets the back-off, since a link is often up some seconds before it carries
    /// traffic.
    fn retry_soon(&mut self, now: Now) {
        self.backoff.reset();
        self.ready_at = self.ready_at.min(now.boot.max(self.paused_at + limits::RETRY_MIN));
    }
}

/// Whether a certificate has expired by the cluster's confirmed time. While the time is only guessed, the
/// certificate is kept and the server decides.
fn is_confirmed_expired(validity: &Validity, now: Now) -> bool {
    now.confirmed && validity.has_ended(now.cluster)
}
