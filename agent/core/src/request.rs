//! The life of one key: made, submitted, awaited, staged, proven, promoted.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::limits;
use crate::protocol::{Action, Auth, CsrState, Failure, Outcome, RenewalBlocker};
use crate::schedule::Validity;
use crate::time::{BootTime, Now};

#[derive(Clone, Debug)]
pub(crate) struct Request {
    step: Step,
    /// Whether this process has made the key, or seen its CSR alive. If not, it is a leftover.
    live: bool,
    needs_proof: bool,
    /// How often in a row the candidate has failed and another credential has then worked.
    refusals: u32,
    watch_span: Duration,
    /// Paces what can go round in circles without any step failing: broken watches and deleted CSRs.
    circling: Backoff,
}

#[derive(Clone, Copy, Debug)]
enum Step {
    Submit,
    Read,
    Watch {
        approved: bool,
    },
    Stage(Validity),
    Prove(Validity),
    /// The candidate has failed for long. It is given up only if another credential works.
    Reconsider(Validity),
    Promote(Validity),
}

/// What an outcome means for the lifecycle.
pub(crate) enum Verdict<Why> {
    Go(Option<RenewalBlocker<Why>>),
    /// Go on after a pause; whatever was the trouble still is.
    Pause(Duration),
    /// Go on, with the trouble as it was.
    Unchanged,
    Retry(RenewalBlocker<Why>),
    /// A key from an earlier run has no CSR. Submit it only if a certificate is wanted.
    Unsubmitted,
    Abandoned(RenewalBlocker<Why>),
    Promoted(Validity),
}

impl Request {
    pub fn fresh(needs_proof: bool, seed: u64) -> Self {
        let circling = Backoff::new(limits::RETRY_FIRST, seed);
        Self {
            step: Step::Submit,
            live: true,
            needs_proof,
            refusals: 0,
            watch_span: limits::WATCH_FIRST,
            circling,
        }
    }

    pub fn resumed(candidate: Option<Validity>, needs_proof: bool, seed: u64) -> Self {
        let mut request = Self { step: Step::Read, live: false, ..Self::fresh(needs_proof, seed) };
        if let Some(validity) = candidate {
            request.step = request.proof_of(validity);
        }
        request
    }

    pub fn is_live(&self) -> bool {
        self.live
    }

    pub fn candidate(&self) -> Option<Validity> {
        match self.step {
            Step::Stage(validity)
            | Step::Prove(validity)
            | Step::Reconsider(validity)
            | Step::Promote(validity) => Some(validity),
            Step::Submit | Step::Read | Step::Watch { .. } => None,
        }
    }

    pub fn forget_proof(&mut self) {
        if let Step::Promote(validity) = self.step {
            self.step = self.proof_of(validity);
        }
    }

    /// `None` when the step needs a credential and there is none.
    pub fn action(&self, asker: Option<Auth>) -> Option<Action> {
        match self.step {
            Step::Submit => asker.map(Action::Submit),
            Step::Read => asker.map(Action::Read),
            Step::Watch { approved } => {
                asker.map(|auth| Action::Watch { auth, approved, span: self.watch_span })
            }
            Step::Stage(_) => Some(Action::Stage),
            Step::Prove(_) => Some(Action::Prove),
            Step::Reconsider(_) => Some(asker.map_or(Action::Prove, Action::Check)),
            Step::Promote(_) => Some(Action::Promote),
        }
    }

    pub fn handle<Why>(
        &mut self,
        now: Now,
        (action, started): (Action, BootTime),
        outcome: Outcome<Why>,
        cap: Duration,
    ) -> Verdict<Why> {
        match (outcome, self.candidate()) {
            (Outcome::Csr(state), _) => self.observed(action, now.boot.since(started), state, cap),
            (Outcome::Failed(failure, why), _) => self.failed(now, action, failure, why, cap),
            (Outcome::Done | Outcome::DoneElsewhere(_), Some(validity)) => match action {
                Action::Stage => self.go(self.proof_of(validity)),
                Action::Prove => self.go(Step::Promote(validity)),
                Action::Promote => Verdict::Promoted(validity),
                _ => self.refused(validity),
            },
            (Outcome::Done | Outcome::DoneElsewhere(_), None) => self.read_again(cap),
        }
    }

    fn observed<Why>(
        &mut self,
        action: Action,
        took: Duration,
        state: CsrState<Why>,
        cap: Duration,
    ) -> Verdict<Why> {
        let approved = match state {
            CsrState::Pending => false,
            CsrState::Approved => true,
            CsrState::Issued(validity) => return self.go(Step::Stage(validity)),
            CsrState::Refused(why) => return Verdict::Abandoned(RenewalBlocker::Refused(why)),
            CsrState::Deleted => return self.gone(cap),
        };
        self.live = true;
        if let Action::Watch { approved: before, span, .. } = action
            && (before || !approved)
        {
            if took < span / 2 {
                return self.read_again(cap);
            }
            // A watch does not tell of a CSR that was deleted just before it began.
            self.step = Step::Read;
            self.circling.reset();
            self.watch_span = (span * 2).min(limits::WATCH_MAX);
            return Verdict::Unchanged;
        }
        self.step = Step::Watch { approved };
        Verdict::Go(Some(if approved { RenewalBlocker::Unsigned } else { RenewalBlocker::Pending }))
    }

    fn failed<Why>(
        &mut self,
        now: Now,
        action: Action,
        failure: Failure,
        why: Why,
        cap: Duration,
    ) -> Verdict<Why> {
        match (action, self.candidate()) {
            // An earlier attempt arrived, and its reply was lost.
            (Action::Submit(_), _) if failure.is(409) => {
                self.live = true;
                self.step = Step::Read;
                return Verdict::Unchanged;
            }
            (Action::Read(_), _) if failure.is(404) => return self.gone(cap),
            // Reading needs fewer rights than watching, and tells whether anything is really wrong.
            (Action::Watch { .. }, _) => return self.read_again(cap),
            (Action::Prove, Some(validity)) => {
                // An issue that lies in the future was dated by a wrong clock, and is no ground to wait.
                let waited = now.cluster.since(validity.issued_at).max(validity.issued_at.since(now.cluster));
                let is_busy = matches!(failure, Failure::Status { code: 429 | 500.., .. });
                let is_suspect = waited >= limits::CANDIDATE_PATIENCE && !is_busy;
                self.step = if is_suspect { Step::Reconsider(validity) } else { Step::Prove(validity) };
            }
            // A proof goes stale while the disk is full.
            (Action::Check(_) | Action::Promote, Some(validity)) => {
                self.refusals = 0;
                self.step = self.proof_of(validity);
            }
            _ => {}
        }
        Verdict::Retry(RenewalBlocker::Failed(action, failure, why))
    }

    /// Once shows nothing: an outage may have ended between the two requests.
    fn refused<Why>(&mut self, validity: Validity) -> Verdict<Why> {
        self.refusals += 1;
        self.step = Step::Prove(validity);
        if self.refusals >= limits::REJECTIONS {
            Verdict::Abandoned(RenewalBlocker::Stale)
        } else {
            Verdict::Unchanged
        }
    }

    /// The same key under the same name again: that costs no write.
    fn gone<Why>(&mut self, cap: Duration) -> Verdict<Why> {
        self.step = Step::Submit;
        if core::mem::replace(&mut self.live, true) {
            Verdict::Pause(self.circling.next_delay(cap))
        } else {
            Verdict::Unsubmitted
        }
    }

    fn read_again<Why>(&mut self, cap: Duration) -> Verdict<Why> {
        self.step = Step::Read;
        Verdict::Pause(self.circling.next_delay(cap))
    }

    fn go<Why>(&mut self, step: Step) -> Verdict<Why> {
        self.step = step;
        // A proof is no progress while it is promotion that keeps failing.
        if matches!(step, Step::Promote(_)) { Verdict::Unchanged } else { Verdict::Go(None) }
    }

    fn proof_of(&self, validity: Validity) -> Step {
        if self.needs_proof { Step::Prove(validity) } else { Step::Promote(validity) }
    }
}
