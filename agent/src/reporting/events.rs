//! The Kubernetes Events that tell of the identity's changes on the box's Node.

use std::rc::Rc;

use keylet_core::limits;
use keylet_core::reporting::RateLimiter;
use keylet_kube::api::Client;
use keylet_kube::api::event::{self, Event};
use keylet_kube::clock::Clock;
use keylet_kube::identity::NodeName;

use crate::status::IdentityStatus;

/// Turns changes of the identity into Events, and holds them until they can be sent.
#[derive(Default)]
pub(super) struct EventQueue {
    /// The status that was last observed.
    last: Option<Rc<IdentityStatus>>,
    events: Vec<Event>,
    rate_limiter: RateLimiter,
}

impl EventQueue {
    /// Queues an Event for a new certificate and for a new problem. Returns whether it queued any.
    pub fn observe(&mut self, now: Option<&Rc<IdentityStatus>>, clock: &Clock) -> bool {
        let queued = self.events.len();
        let (Some(before), Some(now)) = (std::mem::replace(&mut self.last, now.cloned()), now) else {
            return false;
        };
        if now.leaf() != before.leaf()
            && let Some(summary) = now.summary()
        {
            self.push(false, if before.state.is_usable() { "Rotated" } else { "Enrolled" }, summary, clock);
        }
        let reason = |status: &IdentityStatus| status.problem.as_ref().map(|problem| problem.reason);
        if let Some(problem) = now.problem.as_ref().filter(|_| reason(now) != reason(&before)) {
            self.push(true, problem.reason.name(), problem.to_string(), clock);
        }
        self.events.len() > queued
    }

    /// Queues `Enrolled` for a new Node, since a `join` that ran before the daemon was never observed.
    pub fn node_created(&mut self, clock: &Clock) {
        if !self.events.iter().any(|event| event.reason == "Enrolled") {
            let summary = self.last.as_ref().and_then(|last| last.summary());
            self.push(false, "Enrolled", summary.unwrap_or_default(), clock);
        }
    }

    /// Sends the queued Events in order. After an outage the rest wait for the next call.
    pub async fn send(&mut self, client: &mut Client, node: &NodeName) {
        while let Some(event) = self.events.first() {
            match event::create(client, node, event).await {
                Err(error) if error.failure().is_worth_another_server() => break,
                // One that is refused is dropped: the Node's condition and the check-in say the same.
                _ => drop(self.events.remove(0)),
            }
        }
    }

    fn push(&mut self, is_warning: bool, reason: &'static str, message: String, clock: &Clock) {
        let now = clock.now();
        if self.events.len() < limits::EVENT_BURST as usize && self.rate_limiter.take(now.boot) {
            self.events.push(Event { is_warning, reason, message, at: now.cluster, id: clock.random() });
        }
    }
}
