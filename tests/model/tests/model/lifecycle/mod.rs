//! The core's renewal state machine, tested with scripted answers to the actions that it asks for.

mod clocks;
mod credentials;
mod requests;

use std::time::Duration;

use keylet_core::lifecycle::{Lifecycle, Pending, Policy, Proof, Stored};
use keylet_core::limits;
use keylet_core::protocol::{Action, ActionId, Auth, CsrState, Failure, Outcome, RenewalBlocker, State};
use keylet_core::schedule::{RenewAfter, Validity};
use keylet_core::time::{BootTime, ClusterTime, Now};
use keylet_model::fixtures::EPOCH;

const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);
const DAY: Duration = Duration::from_secs(86_400);
const OWN: Auth = Auth::Own;
const TOKEN: Auth = Auth::Fallback(0);
const DONE: Outcome<()> = Outcome::Done;
const PENDING: Outcome<()> = Outcome::Csr(CsrState::Pending);
const UNREACHABLE: Outcome<()> = Outcome::Failed(Failure::Network, ());

fn status(code: u16) -> Outcome<()> {
    Outcome::Failed(Failure::status(code), ())
}

fn watch(auth: Auth) -> Action {
    Action::Watch { auth, approved: false, span: limits::WATCH_FIRST }
}

/// A validity of a hundred days from `issued`, to be renewed after fifty.
fn validity(issued: ClusterTime) -> Validity {
    Validity::from_dates(issued - limits::SIGNER_BACKDATE, issued + DAY * 100, 0)
}

fn policy() -> Policy {
    Policy {
        renew_after: RenewAfter::default(),
        proof: Proof::Server,
        renews_itself: true,
        retry_max: limits::RETRY_MAX,
    }
}

/// A [`Lifecycle`] and a virtual clock, which a test steps through one action at a time.
struct Script {
    lifecycle: Lifecycle<()>,
    now: Now,
}

impl Script {
    /// Starts `age` after the certificate was issued, by a clock that no server has confirmed yet.
    fn start(policy: Policy, age: Duration, pending: Option<Pending>, fallbacks: usize) -> Self {
        let lifecycle =
            Lifecycle::new(policy, Stored { current: Some(validity(EPOCH)), pending }, fallbacks, 1);
        Self { lifecycle, now: Now { boot: BootTime(0), cluster: EPOCH + age, confirmed: false } }
    }

    fn valid(fallbacks: usize) -> Self {
        let mut script = Self::start(policy(), DAY, None, fallbacks);
        script.step(Action::Check(OWN), DONE);
        script
    }

    /// A renewal that has made its key, and is about to submit the CSR.
    fn renewing() -> Self {
        let mut script = Self::valid(0);
        script.step(Action::NewKey, DONE);
        script
    }

    /// A renewal that has stored its new certificate, and is about to try it.
    fn staged() -> Self {
        let mut script = Self::renewing();
        script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Issued(validity(script.now.cluster))));
        script.step(Action::Stage, DONE);
        script
    }

    fn pass(&mut self, span: Duration) {
        (self.now.boot, self.now.cluster) = (self.now.boot + span, self.now.cluster + span);
    }

    /// Waits for the next action, and returns how long that took.
    fn next(&mut self) -> (ActionId, Action, Duration) {
        let start = self.now.boot;
        for _ in 0..3 {
            if let Some((id, action)) = self.lifecycle.next_action(self.now) {
                return (id, action, self.now.boot.since(start));
            }
            self.pass(self.lifecycle.wake_at(self.now).expect("it sleeps for ever").since(self.now.boot));
        }
        panic!("it wakes and does nothing")
    }

    fn answer(&mut self, id: ActionId, action: Action, outcome: Outcome<()>) {
        self.now.confirmed |= !action.writes() && outcome != UNREACHABLE;
        self.lifecycle.handle(self.now, id, outcome);
    }

    /// The next action must be `expected`. Returns how long it took to come.
    #[track_caller]
    fn step(&mut self, expected: Action, outcome: Outcome<()>) -> Duration {
        let (id, action, waited) = self.next();
        assert_eq!(action, expected);
        self.answer(id, action, outcome);
        waited
    }

    /// Lets `server` answer until it gives `None` for an action. Returns how long that took.
    #[track_caller]
    fn serve(&mut self, mut server: impl FnMut(Action) -> Option<Outcome<()>>) -> Duration {
        let start = self.now.boot;
        for _ in 0..1000 {
            let (id, action, _) = self.next();
            let Some(outcome) = server(action) else { return self.now.boot.since(start) };
            self.answer(id, action, outcome);
        }
        panic!("the awaited action never comes")
    }

    /// Answers `request` with a certificate, and steps through to its promotion.
    #[track_caller]
    fn finish(&mut self, request: Action) {
        self.step(request, Outcome::Csr(CsrState::Issued(validity(self.now.cluster))));
        for action in [Action::Stage, Action::Prove, Action::Promote] {
            self.step(action, DONE);
        }
        assert_eq!((self.state(), self.blocker()), (State::Valid, None));
    }

    fn state(&self) -> State {
        self.lifecycle.state(self.now)
    }

    fn blocker(&self) -> Option<RenewalBlocker<()>> {
        self.lifecycle.blocker(self.now)
    }
}
