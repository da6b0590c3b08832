//! The events of the box's identity, as CloudEvents.

use keylet_core::protocol::State;
use keylet_core::schedule::{expiry_warning, overdue};
use keylet_core::time::{ClusterTime, Now};
use keylet_kube::calendar::timestamp;
use keylet_kube::pki::sha256;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hex;
use keylet_kube::yaml::Value;

use crate::status::IdentityStatus;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Enrolled,
    Rotated,
    RenewalFailing,
    ExpiringSoon,
    Expired,
    TrustChanged,
}

pub struct Event {
    pub body: String,
    /// What a receiver has heard, once it has had this one.
    pub heard: DeliveryState,
}

/// What a receiver has been told. It is stored, so that a restart neither repeats nor loses an event.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeliveryState {
    serial: String,
    /// The events of trouble that this certificate has had, each only once.
    alarms: Vec<String>,
    /// The pins of the CAs.
    cas: String,
    /// Counts changes of CAs and false alarms, so that what happens a second time has an id of its own.
    round: i64,
}

impl DeliveryState {
    /// The next event that `report` holds for this receiver, if there is one.
    pub fn next(&mut self, report: &IdentityStatus, now: Now) -> Option<Event> {
        let (is_confirmed, now) = (now.confirmed, now.cluster);
        let [is_overdue, is_near_end] = deadlines(report)?.map(|at| at <= now);
        let serial = &report.current.as_ref()?.pair.leaf().serial;
        let cas = report
            .active_endpoint
            .iter()
            .filter_map(|active_endpoint| active_endpoint.trust.roots())
            .flat_map(|cas| cas.certificates());
        let pins: Vec<String> = cas.map(|ca| ca.pin.to_string()).collect();
        let kind = if self.serial != *serial {
            let is_fresh_start = self.serial.is_empty() || self.has_had(Kind::Expired);
            if self.serial.is_empty() {
                self.cas = pins.join(",");
            }
            (self.serial, self.alarms) = (serial.clone(), Vec::new());
            if is_fresh_start { Kind::Enrolled } else { Kind::Rotated }
        } else if self.cas != pins.join(",") {
            (self.cas, self.round) = (pins.join(","), self.round.wrapping_add(1));
            Kind::TrustChanged
        } else if !is_confirmed && report.failures == 0 {
            // The box's clock is no ground for an alarm before the cluster's has been asked for.
            return None;
        } else {
            if is_confirmed
                && !is_near_end
                && (self.has_had(Kind::Expired) || self.has_had(Kind::ExpiringSoon))
            {
                (self.alarms, self.round) = (Vec::new(), self.round.wrapping_add(1));
            }
            let is_due = matches!(report.state, State::Renewing | State::Rejected);
            let is_expired = report.state == State::Expired;
            // A busy signer is no failure.
            let is_failure = |problem: &Problem| {
                is_overdue || !matches!(problem.reason, Reason::ApprovalPending | Reason::NotSigned)
            };
            let alarms = [
                (Kind::RenewalFailing, is_due && report.problem.as_ref().is_some_and(is_failure)),
                (Kind::ExpiringSoon, !is_expired && is_near_end),
                (Kind::Expired, is_expired),
            ];
            let (kind, _) = alarms.into_iter().find(|(kind, applies)| *applies && !self.has_had(*kind))?;
            self.alarms.push(kind.name().to_owned());
            kind
        };
        Some(Event { body: self.describe(kind, report, pins, now).to_line(), heard: self.clone() })
    }

    fn has_had(&self, kind: Kind) -> bool {
        self.alarms.iter().any(|name| name == kind.name())
    }

    fn describe(&self, kind: Kind, report: &IdentityStatus, pins: Vec<String>, now: ClusterTime) -> Value {
        let identity = keylet_kube::json::to_string(&crate::status::CertificateReport::of(report));
        let identity = keylet_kube::yaml::parse(identity.as_bytes()).unwrap_or_default();
        let name = report
            .current
            .as_ref()
            .and_then(|own| keylet_kube::identity::NodeName::of(&own.pair.leaf().subject));
        let count = if matches!(kind, Kind::Enrolled | Kind::Rotated) { 0 } else { self.round };
        let id = sha256(format!("{} {} {count}", kind.name(), self.serial).as_bytes());
        let data = Value::map([
            ("state", crate::status::StateName(report.state).as_str().into()),
            ("identity", identity.clone()),
            ("problem", report.problem.as_ref().map(Problem::to_node).into()),
            ("cas", pins.into_iter().map(Value::from).collect()),
        ]);
        Value::map([
            ("specversion", "1.0".into()),
            ("id", hex(&id[..16]).into()),
            ("source", format!("/keylet/{}", name.map(|name| name.to_string()).unwrap_or_default()).into()),
            ("type", format!("keylet.{}", kind.name()).into()),
            ("subject", identity.get("commonName").clone()),
            ("time", timestamp(now.seconds()).into()),
            ("datacontenttype", "application/json".into()),
            ("data", data),
        ])
    }

    pub fn from_node(node: &Value) -> Self {
        let text = |member| node.text_at(member).unwrap_or_default().to_owned();
        Self {
            serial: text("serial"),
            alarms: text("alarms").split_terminator(',').map(str::to_owned).collect(),
            cas: text("cas"),
            round: node.get("round").integer().unwrap_or(0),
        }
    }

    /// Members of `node` that this version does not know stay.
    pub fn write_to(&self, node: &mut Value) {
        node.set("version", node.get("version").integer().unwrap_or(1).into());
        node.set("serial", self.serial.as_str().into());
        node.set("alarms", self.alarms.join(",").into());
        node.set("cas", self.cas.as_str().into());
        node.set("round", self.round.into());
    }
}

/// When the renewal is overdue, and when the certificate is expiring soon. No change of the report tells of these.
pub fn deadlines(report: &IdentityStatus) -> Option<[ClusterTime; 2]> {
    let (renew_at, ends) = (report.renew_at?, report.current.as_ref()?.validity.not_after);
    Some([overdue(renew_at, ends), expiry_warning(renew_at, ends)])
}

impl Kind {
    fn name(self) -> &'static str {
        match self {
            Self::Enrolled => "enrolled",
            Self::Rotated => "rotated",
            Self::RenewalFailing => "renewal-failing",
            Self::ExpiringSoon => "expiring-soon",
            Self::Expired => "expired",
            Self::TrustChanged => "trust-changed",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_1_of_the_file_opens_whole() {
        let sample = r#"{"version":1,"serial":"5f3a","alarms":"renewal-failing,expired","cas":"sha256:ab","round":2,"later":[1]}"#;
        let mut node = keylet_kube::yaml::parse(sample.as_bytes()).unwrap();
        let (before, heard) = (node.to_line(), DeliveryState::from_node(&node));
        assert!(heard.has_had(Kind::Expired) && !heard.has_had(Kind::ExpiringSoon));
        assert_eq!((&*heard.serial, &*heard.cas, heard.round), ("5f3a", "sha256:ab", 2));
        heard.write_to(&mut node);
        assert_eq!(node.to_line(), before);
    }
}
