//! Collects the evidence for one step, with the words for whatever holds it up. The core gives the verdict.

use std::fmt::Display;

use keylet_core::limits::rollout::NAMES_SHOWN;
use keylet_core::promotion::{self, Step, VerifierState};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;

pub struct Gate {
    at_least: Option<usize>,
    sightings: Vec<VerifierState>,
    /// Each has `kind`, `name` and `reason`.
    pub waiting: Vec<Value>,
}

impl Gate {
    /// `at_least` is as in [`promotion::next`].
    pub fn new(at_least: Option<usize>) -> Self {
        Self { at_least, sightings: Vec::new(), waiting: Vec::new() }
    }

    /// `reason` is shown unless the verifier is ready.
    pub fn see(&mut self, kind: &str, name: &dyn Display, sighting: VerifierState, reason: &str) {
        self.sightings.push(sighting);
        if sighting != VerifierState::Ready {
            self.note(kind, name, reason);
        }
    }

    pub fn note(&mut self, kind: &str, name: &dyn Display, reason: &str) {
        let name = name.to_string().into();
        self.waiting.push(Value::map([("kind", kind.into()), ("name", name), ("reason", reason.into())]));
    }

    /// Open only when both are.
    pub fn and(mut self, other: Self) -> Self {
        self.at_least = self.at_least.filter(|_| other.is_open());
        self.waiting.extend(other.waiting);
        self
    }

    pub fn step(&self, is_published: bool) -> Step {
        promotion::next(is_published, self.at_least, &self.sightings)
    }

    pub fn is_open(&self) -> bool {
        self.step(true) == Step::Promote
    }

    /// Refuses with `cause` unless it is open.
    pub fn require(&self, cause: &str, remedy: &str) -> Result<(), Problem> {
        if self.is_open() {
            return Ok(());
        }
        Err(Problem::new(Reason::NotSafe, format_args!("{cause}: {}", summary(&self.waiting)), remedy))
    }

    /// The members that both `status` commands print.
    pub fn report(self, step: &str, advice: &str) -> Value {
        Value::map([
            ("step", step.into()),
            ("safe", self.is_open().into()),
            ("advice", advice.into()),
            ("waitingFor", self.waiting.into_iter().collect()),
        ])
    }
}

pub fn ready_if(is_ready: bool) -> VerifierState {
    if is_ready { VerifierState::Ready } else { VerifierState::Unready }
}

/// Who is waited for and why, on one line.
pub fn summary(waiting: &[Value]) -> String {
    let part = |wait: &Value, key| wait.text_at(key).unwrap_or_default().to_owned();
    let words = |wait| format!("{} {} ({})", part(wait, "kind"), part(wait, "name"), part(wait, "reason"));
    some_of(&waiting.iter().map(words).collect::<Vec<_>>())
}

pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(NAMES_SHOWN) {
        Some((shown, rest)) if !rest.is_empty() => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
