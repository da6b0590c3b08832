//! The steps of one certificate request, from a new key to the promotion of its certificate.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::limits;
use crate::protocol::{Action, Auth, CsrState, Failure, Outcome, RenewalBlocker};
use crate::schedule::Validity;
use crate::time::{BootTime, Now};

/// One renewal in progress: a stored key, and how far its CSR has got.
#[derive(Clone, Debug)]
pub(crate) struct Request {
    step: Step,
    /// Whether this process made the key or has seen its CSR exist. If not, an earlier run left the key
    /// behind.
    is_active: bool,
    /// Whether the API server must accept the candidate before it is promoted.
    needs_proof: bool,
    /// How many times in a row the candidate failed and another credential then worked.
    candidate_rejections: u32,
    /// How long the next watch lasts.
    watch_span: Duration,
    /// Slows down loops in which no single step fails: watches that end early, and CSRs that keep being
    /// deleted.
    loop_backoff: Backoff,
}

/// The next thing to do for a [`Request`]. Most steps correspond to the [`Action`] of the same name.
#[derive(Clone, Copy, Debug)]
enum Step {
    Submit,
    Read,
    Watch {
        approved: bool,
    },
    Stage(Validity),
    Prove(Validity),
    /// The candidate has been failing for a long time, so try another credential for comparison. The
    /// candidate is given up only if that one works.
    CompareCredential(Validity),
    Promote(Validity),
}

/// What the lifecycle is to do after a [`Request`] has handled an outcome.
pub(crate) enum Transition<E> {
    /// Progress was made: reset the back-off, and report this blocker, if any.
    Proceed(Option<RenewalBlocker<E>>),
    /// Continue after this delay, and keep the reported blocker.
    Pause(Duration),
    /// Continue at once, and keep the back-off and the reported blocker.
    Unchanged,
    /// The step failed: back off, and report this blocker.
    Retry(RenewalBlocker<E>),
    /// A key from an earlier run has no CSR. Submit it only if a certificate is needed.
    Unsubmitted,
    /// The request cannot succeed: drop it, and start again later with a new key.
    Abandoned(RenewalBlocker<E>),
    /// The candidate is now the current certificate.
    Promoted(Validity),
}

impl Request {
    /// Starts a request for a key that was just stored.
    pub fn new(needs_proof: bool, seed: u64) -> Self {
        let loop_backoff = Backoff::new(limits::RETRY_FIRST, seed);
        Self {
            step: Step::Submit,
            is_active: true,
            needs_proof,
            candidate_rejections: 0,
            watch_span: limits::WATCH_FIRST,
            loop_backoff,
        }
    }

    /// Continues a request that an earlier run began.
    pub fn resumed(candidate: Option<Validity>, needs_proof: bool, seed: u64) -> Self {
        let mut request = Self { step: Step::Read, is_active: false, ..Self::new(needs_proof, seed) };
        if let Some(validity) = candidate {
            request.step = request.step_after_staging(validity);
        }
        request
    }

    /// Whether this process made the key or has seen its CSR exist.
    pub fn is_active(&self) -> bool {
        self.is_active
    }

    /// The issued certificate, once there is one.
    pub fn candidate(&self) -> Option<Validity> {
        match self.step {
            Step::Stage(validity)
            | Step::Prove(validity)
            | Step::CompareCredential(validity)
            | Step::Promote(validity) => Some(validity),
            Step::Submit | Step::Read | Step::Watch { .. } => None,
        }
    }

    /// Requires the candidate to be proven again, because the servers or CAs have changed.
    pub fn forget_proof(&mut self) {
        if let Step::Promote(validity) = self.step {
            self.step = self.step_after_staging(validity);
        }
    }

    /// The action for the current step. `None` if the step needs a credential and there is none.
    pub fn action(&self, csr_auth: Option<Auth>) -> Option<Action> {
        match self.step {
            Step::Submit => csr_auth.map(Action::Submit),
            Step::Read => csr_auth.map(Action::Read),
            Step::Watch { approved } => {
                csr_auth.map(|auth| Action::Watch { auth, approved, span: self.watch_span })
            }
            Step::Stage(_) => Some(Action::Stage),
            Step::Prove(_) => Some(Action::Prove),
            Step::CompareCredential(_) => Some(csr_auth.map_or(Action::Prove, Action::Check)),
            Step::Promote(_) => Some(Action::Promote),
        }
    }

    /// Moves to the next step, given the outcome of `action`. `cap` is the longest delay to ask for.
    pub fn handle<E>(
        &mut self,
        now: Now,
        (action, started): (Action, BootTime),
        outcome: Outcome<E>,
        cap: Duration,
    ) -> Transition<E> {
        match (outcome, self.candidate()) {
            (Outcome::Csr(state), _) => self.on_csr_state(action, now.boot.since(started), state, cap),
            (Outcome::Failed(failure, error), _) => self.on_failure(now, action, failure, error, cap),
            (Outcome::Done | Outcome::DoneElsewhere(_), Some(validity)) => match action {
                Action::Stage => self.proceed_to(self.step_after_staging(validity)),
                Action::Prove => self.proceed_to(Step::Promote(validity)),
                Action::Promote => Transition::Promoted(validity),
                _ => self.on_candidate_rejected(validity),
            },
            (Outcome::Done | Outcome::DoneElsewhere(_), None) => self.read_again(cap),
        }
    }

    fn on_csr_state<E>(
        &mut self,
        action: Action,
        took: Duration,
        state: CsrState<E>,
        cap: Duration,
    ) -> Transition<E> {
        let approved = match state {
            CsrState::Pending => false,
            CsrState::Approved => true,
            CsrState::Issued(validity) => return self.proceed_to(Step::Stage(validity)),
            CsrState::Refused(error) => return Transition::Abandoned(RenewalBlocker::Refused(error)),
            CsrState::Deleted => return self.on_csr_deleted(cap),
        };
        self.is_active = true;
        if let Action::Watch { approved: before, span, .. } = action
            && (before || !approved)
        {
            if took < span / 2 {
                return self.read_again(cap);
            }
            // A watch does not report a CSR that was deleted just before it began, so read the CSR in
            // between.
            self.step = Step::Read;
            self.loop_backoff.reset();
            self.watch_span = (span * 2).min(limits::WATCH_MAX);
            return Transition::Unchanged;
        }
        self.step = Step::Watch { approved };
        Transition::Proceed(Some(if approved { RenewalBlocker::Unsigned } else { RenewalBlocker::Pending }))
    }

    fn on_failure<E>(
        &mut self,
        now: Now,
        action: Action,
        failure: Failure,
        error: E,
        cap: Duration,
    ) -> Transition<E> {
        match (action, self.candidate()) {
            // The CSR exists: an earlier attempt reached the server, and its reply was lost.
            (Action::Submit(_), _) if failure.is(409) => {
                self.is_active = true;
                self.step = Step::Read;
                return Transition::Unchanged;
            }
            (Action::Read(_), _) if failure.is(404) => return self.on_csr_deleted(cap),
            // Reading needs fewer rights than watching, and shows whether anything is really wrong.
            (Action::Watch { .. }, _) => return self.read_again(cap),
            (Action::Prove, Some(validity)) => {
                // An issue time in the future came from a wrong clock, and must not prolong the wait.
                let waited = now.cluster.since(validity.issued_at).max(validity.issued_at.since(now.cluster));
                let is_busy = matches!(failure, Failure::Status { code: 429 | 500.., .. });
                let is_suspect = waited >= limits::CANDIDATE_GRACE && !is_busy;
                self.step =
                    if is_suspect { Step::CompareCredential(validity) } else { Step::Prove(validity) };
            }
            // Prove the candidate again: promotion may fail for long, as on a full disk, and the proof gets
            // old.
            (Action::Check(_) | Action::Promote, Some(validity)) => {
                self.candidate_rejections = 0;
                self.step = self.step_after_staging(validity);
            }
            _ => {}
        }
        Transition::Retry(RenewalBlocker::Failed(action, failure, error))
    }

    /// Counts a case of the candidate failing where another credential worked. One case proves nothing, since
    /// an outage may have ended between the two requests.
    fn on_candidate_rejected<E>(&mut self, validity: Validity) -> Transition<E> {
        self.candidate_rejections += 1;
        self.step = Step::Prove(validity);
        if self.candidate_rejections >= limits::REJECTIONS {
            Transition::Abandoned(RenewalBlocker::Stale)
        } else {
            Transition::Unchanged
        }
    }

    /// Resubmits a deleted CSR with the same key and name, which needs no write to disk.
    fn on_csr_deleted<E>(&mut self, cap: Duration) -> Transition<E> {
        self.step = Step::Submit;
        if core::mem::replace(&mut self.is_active, true) {
            Transition::Pause(self.loop_backoff.next_delay(cap))
        } else {
            Transition::Unsubmitted
        }
    }

    fn read_again<E>(&mut self, cap: Duration) -> Transition<E> {
        self.step = Step::Read;
        Transition::Pause(self.loop_backoff.next_delay(cap))
    }

    fn proceed_to<E>(&mut self, step: Step) -> Transition<E> {
        self.step = step;
        // Keep the back-off, or a promotion that keeps failing would be retried at full speed after each
        // proof.
        if matches!(step, Step::Promote(_)) { Transition::Unchanged } else { Transition::Proceed(None) }
    }

    fn step_after_staging(&self, validity: Validity) -> Step {
        if self.needs_proof { Step::Prove(validity) } else { Step::Promote(validity) }
    }
}
