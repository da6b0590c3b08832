//! The events of the box's identity, in the JSON format of CloudEvents 1.0.

use keylet_core::time::ClusterTime;
use keylet_kube::identity::NodeName;
use keylet_kube::json;
use keylet_kube::problem::Problem;
use serde::Serialize;

use crate::status::{CertificateReport, IdentityStatus, StateName, Timestamp};

/// What has happened to the identity. `docs/webhooks.md` says when each kind is sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Enrolled,
    Rotated,
    RenewalFailing,
    ExpiringSoon,
    Expired,
    TrustChanged,
}

/// The body of a request to a receiver.
#[derive(Serialize)]
struct CloudEvent<'a> {
    #[serde(rename = "specversion")]
    spec_version: &'a str,
    id: &'a str,
    source: String,
    r#type: String,
    subject: Option<&'a str>,
    time: Timestamp,
    #[serde(rename = "datacontenttype")]
    data_content_type: &'a str,
    data: EventData<'a>,
}

/// The part of `keylet status` that an event carries, and the pins of the trusted CAs.
#[derive(Serialize)]
struct EventData<'a> {
    state: StateName,
    identity: Option<CertificateReport>,
    problem: Option<&'a Problem>,
    cas: Vec<String>,
}

impl EventKind {
    /// The event's `type`, without the prefix `keylet.`.
    pub fn name(self) -> &'static str {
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

/// One event as a line of JSON.
pub fn to_json(kind: EventKind, id: &str, status: &IdentityStatus, now: ClusterTime) -> String {
    let subject = status.leaf().map(|leaf| &leaf.subject);
    let node_name = subject.and_then(NodeName::of).map(|name| name.to_string()).unwrap_or_default();
    let event = CloudEvent {
        spec_version: "1.0",
        id,
        source: format!("/keylet/{node_name}"),
        r#type: format!("keylet.{}", kind.name()),
        subject: subject.map(|subject| subject.common_name.as_str()),
        time: now.into(),
        data_content_type: "application/json",
        data: EventData {
            state: StateName(status.state),
            identity: CertificateReport::of(status),
            problem: status.problem.as_ref(),
            cas: ca_pins(status),
        },
    };
    json::to_string(&event) + "\n"
}

/// The pins of the CAs that the box trusts.
pub fn ca_pins(status: &IdentityStatus) -> Vec<String> {
    status.cas().iter().flat_map(|cas| cas.certificates()).map(|ca| ca.pin.to_string()).collect()
}
