//! Whether everything that a rollout step affects is ready for it, and if not, what blocks the step.

use std::fmt::{self, Display};

use keylet_core::key_rollout::{self, Step, VerifierState};
use keylet_kube::problem::{Problem, Reason};
use serde::Serialize;

use crate::abbreviate;

/// The states of the boxes or servers that one step waits for, with a reason for each that is not ready.
///
/// The decision itself is [`key_rollout::next`]'s.
pub struct Readiness {
    expected_count: Option<usize>,
    states: Vec<VerifierState>,
    pub blockers: Vec<Blocker>,
}

/// One thing that a rollout step waits for: an item of `waitingFor` in the output of `status`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Blocker {
    /// `box`, `server`, `host`, `roster`, `controller` or `ConfigMap`.
    pub kind: &'static str,
    pub name: String,
    pub reason: String,
}

impl Readiness {
    /// A check that needs at least `expected_count` states. With `None` the number is unknown, so it never passes.
    pub fn expecting(expected_count: Option<usize>) -> Self {
        Self { expected_count, states: Vec::new(), blockers: Vec::new() }
    }

    /// Records the state of one box or server. Unless that is ready, it blocks the step for `reason`.
    pub fn record(&mut self, kind: &'static str, name: &dyn Display, state: VerifierState, reason: &str) {
        self.states.push(state);
        if state != VerifierState::Ready {
            self.explain(kind, name, reason);
        }
    }

    /// Lists a blocker that has no state, to explain why the expected count will not be reached.
    pub fn explain(&mut self, kind: &'static str, name: &dyn Display, reason: &str) {
        self.blockers.push(Blocker { kind, name: name.to_string(), reason: reason.to_owned() });
    }

    /// A check that passes only if both do.
    pub fn and(mut self, other: Self) -> Self {
        self.expected_count = self.expected_count.filter(|_| other.is_ready());
        self.blockers.extend(other.blockers);
        self
    }

    /// Whether to publish the new CA or key, to wait, or to start using it.
    pub fn step(&self, is_published: bool) -> Step {
        key_rollout::next(is_published, self.expected_count, &self.states)
    }

    pub fn is_ready(&self) -> bool {
        self.step(true) == Step::Promote
    }

    /// Fails with `cause` and the blockers, unless all are ready.
    pub fn require(&self, cause: &str, remedy: &str) -> Result<(), Problem> {
        if self.is_ready() {
            return Ok(());
        }
        Err(Problem::new(Reason::NotSafe, format_args!("{cause}: {}", abbreviate(&self.blockers)), remedy))
    }
}

impl Display for Blocker {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{} {} ({})", self.kind, self.name, self.reason)
    }
}

pub fn ready_if(is_ready: bool) -> VerifierState {
    if is_ready { VerifierState::Ready } else { VerifierState::Unready }
}
