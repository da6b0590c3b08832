//! The life of one identity: enrol, renew, fall back.
//!
//! The driver asks for [`Lifecycle::next_action`], performs it, gives the result to
//! [`Lifecycle::handle`], and otherwise sleeps until [`Lifecycle::wake_at`]. Subject and signer are the
//! driver's business, so one machine serves any identity.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::credentials::Credentials;
use crate::limits;
use crate::protocol::{Action, ActionId, Auth, Failure, Outcome, RenewalBlocker, State};
use crate::request::{Request, Verdict};
use crate::schedule::{RenewAfter, Validity};
use crate::time::{BootTime, Now};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Policy {
    pub renew_after: RenewAfter,
    pub proof: Proof,
    /// Whether the certificate may ask for its successor. If not, a fallback credential always asks.
    pub renews_itself: bool,
    pub retry_max: Duration,
}

/// What shows that a new certificate works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proof {
    /// The API server accepts it.
    Server,
    /// It is what was asked for. For certificates that are not meant for the API server.
    Contents,
}

/// What the store held at start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stored {
    pub current: Option<Validity>,
    pub pending: Option<Pending>,
}

#[derive(Clone, Copy, Debug)]
pub enum Pending {
    Key,
    Candidate(Validity),
}

#[derive(Debug)]
pub struct Lifecycle<Why> {
    policy: Policy,
    current: Option<Validity>,
    credentials: Credentials,
    request: Option<Request>,
    forced: bool,
    /// Whether a server has answered since start. Until then the time is a guess.
    answered: bool,
    renewal: Track<Why>,
    checks: Track<Why>,
    check_at: Option<BootTime>,
    /// Whether a check was called for after the last proof began, so that the proof cannot stand for it.
    is_check_requested: bool,
    replacements: Backoff,
    /// No new key before this, so that neither refusals nor short lifetimes cause a storm.
    new_key_at: BootTime,
    /// The server's `Retry-After`, which nothing on the box cuts short.
    quiet_until: BootTime,
    in_flight: Option<InFlight>,
    serial: u64,
}

/// The pacing and the trouble of one line of work.
#[derive(Debug)]
struct Track<Why> {
    backoff: Backoff,
    ready_at: BootTime,
    blocker: Option<RenewalBlocker<Why>>,
    paused_at: BootTime,
}

#[derive(Clone, Copy, Debug)]
struct InFlight {
    id: ActionId,
    plan: Plan,
}

#[derive(Clone, Copy, Debug)]
struct Plan {
    at: BootTime,
    action: Action,
    is_check: bool,
}

impl<Why: Clone> Lifecycle<Why> {
    /// `seed` makes the jitter differ between boxes.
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
            forced: false,
            answered: false,
            renewal: Track::new(seed),
            checks: Track::new(seed.rotate_left(16)),
            check_at: Some(BootTime(0)),
            is_check_requested: false,
            replacements: Backoff::new(limits::REPLACE_FIRST, seed.rotate_left(32)),
            new_key_at: BootTime(0),
            quiet_until: BootTime(0),
            in_flight: None,
            serial: seed,
        }
    }

    /// The action to perform now, if one is due and none is in flight.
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
        self.serial = self.serial.wrapping_add(1);
        let id = ActionId(self.serial);
        self.in_flight = Some(InFlight { id, plan: Plan { at: now.boot, ..plan } });
        Some((id, plan.action))
    }

    /// When an action falls due or the state changes by itself. Ask again after any event or clock step.
    pub fn wake_at(&self, now: Now) -> Option<BootTime> {
        let expiry = self
            .current
            .filter(|validity| !validity.has_ended(now.cluster))
            .map(|validity| now.when(validity.not_after));
        let action = self.plan(now).filter(|_| self.in_flight.is_none()).map(|plan| plan.at);
        expiry.into_iter().chain(action).min()
    }

    /// Whether the result of `id` is still wanted.
    pub fn awaits(&self, id: ActionId) -> bool {
        self.in_flight.is_some_and(|flight| flight.id == id)
    }

    pub fn handle(&mut self, now: Now, id: ActionId, outcome: Outcome<Why>) {
        let Some(InFlight { plan, .. }) = self.in_flight.take_if(|flight| flight.id == id) else { return };
        self.learn(now, plan.action, &outcome);
        if plan.is_check {
            self.checked(now, plan.action, outcome);
        } else {
            self.advance(now, plan, outcome);
        }
    }

    /// Renews at once. A request that is under way counts as the renewal.
    pub fn renew_now(&mut self, now: Now) {
        self.forced = true;
        self.new_key_at = now.boot;
        self.renewal
            .blocker
            .take_if(|blocker| !matches!(blocker, RenewalBlocker::Pending | RenewalBlocker::Unsigned));
        self.network_changed(now);
    }

    /// A link or route came up: what failed may work now.
    pub fn network_changed(&mut self, now: Now) {
        self.renewal.cut_short(now);
        self.checks.cut_short(now);
    }

    /// Credentials, servers or settings changed. What is in flight with the old ones is dropped.
    pub fn reloaded(&mut self, now: Now, policy: Policy, fallbacks: usize) {
        self.policy = policy;
        self.credentials.set_fallbacks(fallbacks);
        self.in_flight.take_if(|flight| !flight.plan.action.writes());
        if let Some(request) = self.request.as_mut().filter(|_| self.in_flight.is_none()) {
            request.forget_proof();
        }
        self.request_check(now);
        self.new_key_at = self.new_key_at.min(now.boot + limits::REPLACE_FIRST);
        self.network_changed(now);
    }

    /// Someone else got a 401 with the certificate.
    pub fn request_check(&mut self, now: Now) {
        self.check_at = Some(now.boot);
        self.is_check_requested = true;
    }

    pub fn state(&self, now: Now) -> State {
        match self.current {
            None if self.credentials.has_fallback() || self.has_candidate() => State::Enrolling,
            None => State::Unenrolled,
            Some(validity) if validity.has_ended(now.cluster) => State::Expired,
            Some(_) if self.credentials.is_rejected() => State::Rejected,
            Some(_) if self.is_wanted(now) || self.request.as_ref().is_some_and(Request::is_live) => {
                State::Renewing
            }
            Some(_) => State::Valid,
        }
    }

    pub fn blocker(&self, now: Now) -> Option<RenewalBlocker<Why>> {
        if self.asker(now).is_none() && !self.has_candidate() {
            return Some(RenewalBlocker::NoCredential);
        }
        self.renewal.blocker.as_ref().or(self.checks.blocker.as_ref()).cloned()
    }

    /// Whether a key is waiting for its certificate.
    pub fn has_request(&self) -> bool {
        self.request.is_some()
    }

    fn plan(&self, now: Now) -> Option<Plan> {
        let plan = if self.must_ask_the_time(now) {
            self.check(Auth::Anonymous, now.boot)
        } else {
            let renewal = self.plan_renewal(now);
            // Nothing comes between a proof and its promotion, which records where the proof was made.
            let is_proven = renewal.is_some_and(|plan| plan.action == Action::Promote && plan.at <= now.boot);
            let check = self.plan_check(now, renewal.is_some()).filter(|_| !is_proven);
            check.into_iter().chain(renewal).min_by_key(|plan| plan.at.max(now.boot))?
        };
        Some(if plan.action.writes() { plan } else { Plan { at: plan.at.max(self.quiet_until), ..plan } })
    }

    /// Our clock may be ahead: ask before giving a certificate up, or showing a dead one. It may be behind:
    /// ask before a candidate that no server will judge replaces a certificate.
    fn must_ask_the_time(&self, now: Now) -> bool {
        let candidate = self.request.as_ref().and_then(Request::candidate);
        let looks_dead =
            self.current.iter().chain(&candidate).any(|validity| validity.has_ended(now.cluster));
        let goes_unjudged = self.policy.proof == Proof::Contents && self.current.is_some();
        !self.answered && !now.confirmed && (looks_dead || goes_unjudged)
    }

    fn plan_check(&self, now: Now, is_renewal_planned: bool) -> Option<Plan> {
        let validity = self.current?;
        if self.policy.proof == Proof::Server && !has_surely_ended(&validity, now) {
            // The token may wait days for approval, and meanwhile the server may come to its senses.
            let at = if self.credentials.is_rejected() { now.boot } else { self.check_at? };
            return (!(is_renewal_planned && self.renewal_shows_the_same()))
                .then(|| self.check(Auth::Own, at));
        }
        let is_stranded = has_surely_ended(&validity, now) && !is_renewal_planned;
        let is_unheard = self.policy.proof == Proof::Contents && !self.answered;
        let at = if self.answered { self.checks.paused_at + limits::STRANDED_CHECK } else { now.boot };
        (is_stranded || is_unheard).then(|| self.check(Auth::Anonymous, at))
    }

    /// Whether renewal keeps showing the certificate and failing as the check did, which would only double
    /// the traffic.
    fn renewal_shows_the_same(&self) -> bool {
        match (&self.renewal.blocker, &self.checks.blocker) {
            (Some(RenewalBlocker::Failed(action, renewal, _)), Some(RenewalBlocker::Failed(_, check, _))) => {
                self.policy.renews_itself && action.auth().is_some() && renewal == check
            }
            _ => false,
        }
    }

    fn check(&self, auth: Auth, at: BootTime) -> Plan {
        Plan { at: self.checks.ready_at.max(at), action: Action::Check(auth), is_check: true }
    }

    fn plan_renewal(&self, now: Now) -> Option<Plan> {
        let asker = self.asker(now);
        let (action, at) = match (&self.request, self.current) {
            (Some(request), _) => (request.action(asker)?, now.boot),
            (None, _) if asker.is_none() => return None,
            (None, _) if self.is_wanted(now) => (Action::NewKey, self.new_key_at),
            (None, Some(validity)) if self.answered || now.confirmed => {
                (Action::NewKey, self.new_key_at.max(now.when(validity.renew_at(self.policy.renew_after))))
            }
            (None, _) => return None,
        };
        Some(Plan { at: at.max(self.renewal.ready_at), action, is_check: false })
    }

    fn is_wanted(&self, now: Now) -> bool {
        let Some(validity) = self.current else { return true };
        let due = now.cluster >= validity.renew_at(self.policy.renew_after);
        self.forced
            || (due && (self.answered || now.confirmed))
            || (self.credentials.is_rejected() && self.credentials.has_fallback())
    }

    fn asker(&self, now: Now) -> Option<Auth> {
        let alive = self.current.is_some_and(|validity| !has_surely_ended(&validity, now));
        self.credentials.choose(alive && self.policy.renews_itself)
    }

    /// A candidate that ends before it could be renewed must not take the place of the box's only way on.
    fn is_stale(&self, candidate: &Validity, now: Now) -> bool {
        let is_fleeting = now.confirmed && candidate.has_ended(now.cluster + limits::RENEWAL_GAP * 2);
        let is_outlasted = self.current.is_some_and(|current| current.not_after > candidate.not_after);
        has_surely_ended(candidate, now) || (is_fleeting && is_outlasted && !self.credentials.has_fallback())
    }

    fn has_candidate(&self) -> bool {
        self.request.as_ref().and_then(Request::candidate).is_some()
    }

    /// Takes from an outcome what it says of the server and the credential, whatever the action was for.
    fn learn(&mut self, now: Now, action: Action, outcome: &Outcome<Why>) {
        let failure = if let Outcome::Failed(failure, _) = outcome { Some(*failure) } else { None };
        self.answered |= !action.writes() && matches!(failure, None | Some(Failure::Status { .. }));
        if let Some(Failure::Status { retry_after: Some(pause), .. }) = failure {
            self.quiet_until = now.boot + pause.min(limits::RETRY_AFTER_MAX);
        }
        // A watch may be forbidden to a credential that is good for all else.
        let Some(auth) = action.auth().filter(|_| !matches!(action, Action::Watch { .. })) else { return };
        match failure {
            Some(failure) if !failure.is(404) && !failure.is(409) => {
                self.credentials.failed(now.boot, auth, failure)
            }
            _ => self.credentials.accepted(auth),
        }
    }

    fn checked(&mut self, now: Now, action: Action, outcome: Outcome<Why>) {
        let cap = self.retry_cap(now);
        match outcome {
            Outcome::Failed(failure, why) => {
                self.checks.retry(now, cap, RenewalBlocker::Failed(action, failure, why))
            }
            Outcome::DoneElsewhere(why) => self.checks.retry(now, cap, RenewalBlocker::Elsewhere(why)),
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
                if self.request.is_none() && !self.is_wanted(now) {
                    self.renewal.succeed(None);
                }
            }
        }
    }

    fn advance(&mut self, now: Now, plan: Plan, outcome: Outcome<Why>) {
        let cap = self.retry_cap(now);
        let verdict = match (&mut self.request, outcome) {
            (Some(request), outcome) => request.handle(now, (plan.action, plan.at), outcome, cap),
            (None, Outcome::Failed(failure, why)) => {
                Verdict::Retry(RenewalBlocker::Failed(plan.action, failure, why))
            }
            (None, _) => {
                self.request = Some(Request::fresh(self.policy.proof == Proof::Server, self.serial));
                Verdict::Go(None)
            }
        };
        match verdict {
            Verdict::Go(blocker) => self.renewal.succeed(blocker),
            Verdict::Unchanged => {}
            Verdict::Pause(pause) => self.renewal.pause(now, pause),
            Verdict::Retry(blocker) => self.renewal.retry(now, cap, blocker),
            Verdict::Unsubmitted => {
                self.renewal.succeed(None);
                self.request = self.request.take().filter(|_| self.is_wanted(now));
            }
            Verdict::Abandoned(blocker) => {
                plan.action.auth().into_iter().for_each(|auth| self.credentials.refused(auth));
                self.abandon(now, blocker);
            }
            Verdict::Promoted(validity) => self.promoted(now, validity),
        }
    }

    fn abandon(&mut self, now: Now, blocker: RenewalBlocker<Why>) {
        let leftover = self.request.take().is_some_and(|request| !request.is_live());
        if leftover && self.forced {
            // Someone has asked anew, and the fate of an earlier request is not their answer.
            return self.renewal.succeed(None);
        }
        self.forced = false;
        self.renewal.succeed(Some(blocker));
        // The wait comes before the new key, so that a crash loop cannot make CSRs any faster.
        let cap = self.retry_cap(now).saturating_mul(12).clamp(limits::REPLACE_FIRST, limits::REPLACE_MAX);
        self.new_key_at = now.boot + self.replacements.next_delay(cap);
    }

    fn promoted(&mut self, now: Now, validity: Validity) {
        self.current = Some(validity);
        self.request = None;
        self.forced = false;
        self.credentials.accepted(Auth::Own);
        self.replacements.reset();
        self.new_key_at = now.boot + limits::RENEWAL_GAP;
        self.renewal.succeed(None);
        if !matches!(self.checks.blocker, Some(RenewalBlocker::Elsewhere(_))) {
            self.checks.succeed(None);
            self.check_at = self.is_check_requested.then_some(now.boot);
        }
    }

    /// Retries come closer together as the certificate's end nears, while there is still time to use it.
    fn retry_cap(&self, now: Now) -> Duration {
        let left =
            self.current.map(|validity| validity.not_after.since(now.cluster)).filter(|left| !left.is_zero());
        left.map_or(Duration::MAX, |left| (left / 4).max(limits::RETRY_MAX_NEAR_EXPIRY))
            .min(self.policy.retry_max)
    }
}

impl<Why> Track<Why> {
    fn new(seed: u64) -> Self {
        let backoff = Backoff::new(limits::RETRY_FIRST, seed);
        Self { backoff, ready_at: BootTime(0), blocker: None, paused_at: BootTime(0) }
    }

    fn succeed(&mut self, blocker: Option<RenewalBlocker<Why>>) {
        self.backoff.reset();
        self.blocker = blocker;
    }

    fn retry(&mut self, now: Now, cap: Duration, blocker: RenewalBlocker<Why>) {
        let pause = self.backoff.next_delay(cap);
        self.pause(now, pause);
        self.blocker = Some(blocker);
    }

    fn pause(&mut self, now: Now, pause: Duration) {
        self.paused_at = now.boot;
        self.ready_at = now.boot + pause;
    }

    /// The back-off starts over too: a link is often up some seconds before it carries traffic.
    fn cut_short(&mut self, now: Now) {
        self.backoff.reset();
        self.ready_at = self.ready_at.min(now.boot.max(self.paused_at + limits::RETRY_GAP));
    }
}

/// A guessed time is no ground for giving a certificate up: the server is left to judge.
fn has_surely_ended(validity: &Validity, now: Now) -> bool {
    now.confirmed && validity.has_ended(now.cluster)
}
