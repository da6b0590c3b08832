//! Which events a receiver has been sent, and from that, which one is due next.

use keylet_core::protocol::State;
use keylet_core::schedule::{expiry_warning, overdue};
use keylet_core::time::{ClusterTime, Now};
use keylet_kube::pki::sha256;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hex;

use super::event::{self, EventKind};
use crate::status::IdentityStatus;

/// What a receiver has been told. It is stored, so that a restart neither repeats nor loses an event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeliveryState {
    /// The serial of the last certificate that was announced. It is empty before the first.
    pub serial: String,
    /// The names of the warning events that were sent for that certificate. Each is sent only once.
    pub alarms: Vec<String>,
    /// The pins of the trusted CAs, joined by commas.
    pub cas: String,
    /// Counts changes of CAs and warnings that later cleared, so that a repeated event gets a new id.
    pub round: i64,
}

/// An event that waits to be sent.
pub struct QueuedEvent {
    pub body: String,
    /// The state to store once the receiver has had this event.
    pub state_after: DeliveryState,
}

impl DeliveryState {
    /// The next event that follows from `status`, if there is one. It then counts as sent.
    pub fn next_event(&mut self, status: &IdentityStatus, now: Now) -> Option<QueuedEvent> {
        let kind = self.advance(status, now)?;
        let round = if matches!(kind, EventKind::Enrolled | EventKind::Rotated) { 0 } else { self.round };
        let id = sha256(format!("{} {} {round}", kind.name(), self.serial).as_bytes());
        let body = event::to_json(kind, &hex(&id[..16]), status, now.cluster);
        Some(QueuedEvent { body, state_after: self.clone() })
    }

    fn advance(&mut self, status: &IdentityStatus, now: Now) -> Option<EventKind> {
        let [is_overdue, is_near_expiry] = alarm_times(status)?.map(|at| at <= now.cluster);
        let (serial, cas) = (&status.leaf()?.serial, event::ca_pins(status).join(","));
        if self.serial != *serial {
            let is_enrolment = self.serial.is_empty() || self.has_sent(EventKind::Expired);
            if self.serial.is_empty() {
                self.cas = cas;
            }
            (self.serial, self.alarms) = (serial.clone(), Vec::new());
            return Some(if is_enrolment { EventKind::Enrolled } else { EventKind::Rotated });
        }
        if self.cas != cas {
            (self.cas, self.round) = (cas, self.round.wrapping_add(1));
            return Some(EventKind::TrustChanged);
        }
        // The box's clock may be wrong, so it raises no alarm before keylet has tried to reach the cluster.
        if !now.confirmed && status.failures == 0 {
            return None;
        }
        let has_warned_of_expiry =
            self.has_sent(EventKind::Expired) || self.has_sent(EventKind::ExpiringSoon);
        // The cluster's time shows that the alarm was false, so it may be sent again later.
        if has_warned_of_expiry && now.confirmed && !is_near_expiry {
            (self.alarms, self.round) = (Vec::new(), self.round.wrapping_add(1));
        }
        let is_renewing = matches!(status.state, State::Renewing | State::Rejected);
        let is_expired = status.state == State::Expired;
        // Waiting for approval or signing is no failure until the renewal is overdue.
        let is_failure = |problem: &Problem| {
            is_overdue || !matches!(problem.reason, Reason::ApprovalPending | Reason::NotSigned)
        };
        let alarms = [
            (EventKind::RenewalFailing, is_renewing && status.problem.as_ref().is_some_and(is_failure)),
            (EventKind::ExpiringSoon, !is_expired && is_near_expiry),
            (EventKind::Expired, is_expired),
        ];
        let (kind, _) = alarms.into_iter().find(|(kind, applies)| *applies && !self.has_sent(*kind))?;
        self.alarms.push(kind.name().to_owned());
        Some(kind)
    }

    pub fn has_sent(&self, alarm: EventKind) -> bool {
        self.alarms.iter().any(|name| name == alarm.name())
    }
}

/// When the renewal becomes overdue, and when the certificate counts as expiring soon.
///
/// The status does not change at these times, so the caller needs a timer for them.
pub fn alarm_times(status: &IdentityStatus) -> Option<[ClusterTime; 2]> {
    let (renew_at, not_after) = (status.renew_at?, status.current.as_ref()?.validity.not_after);
    Some([overdue(renew_at, not_after), expiry_warning(renew_at, not_after)])
}
