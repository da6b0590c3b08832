//! A CSR as an approver sees it, and the ruling on it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;

use super::{ApiError, Client, Verb, object};
use crate::calendar::parse_timestamp;
use crate::identity::Identity;
use crate::json::{JsonError, Shape};
use crate::pki::{RecoveryProof, Subject};
use crate::text::percent_encode;
use crate::yaml::Value;

pub const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const STATUS: Shape = Shape::Members(&[("conditions", Shape::Members(&[("type", Shape::Message)]))]);
/// Nothing that a requester can make large, and so not enough to rule on.
pub const OUTLINE: Shape = Shape::Members(&[
    ("metadata", object::IDENTIFIERS),
    ("spec", Shape::Members(&[("signerName", Shape::Message)])),
    ("status", STATUS),
]);
const METADATA: Shape = Shape::Members(&[
    ("name", Shape::Message),
    ("uid", Shape::Message),
    ("resourceVersion", Shape::Message),
    ("creationTimestamp", Shape::Message),
    ("annotations", Shape::Members(&[(RecoveryProof::ANNOTATION, Shape::Message)])),
]);
/// Kept whole: what was cut short could pass for something else.
const SPEC: [(&str, Shape); 5] = [
    ("request", Shape::All),
    ("signerName", Shape::All),
    ("username", Shape::All),
    ("groups", Shape::All),
    ("usages", Shape::All),
];

#[derive(Clone, Debug, Default)]
pub struct Pending {
    pub name: String,
    pub uid: String,
    pub version: String,
    /// Unix seconds.
    pub created: i64,
    pub signer: String,
    pub user: String,
    pub groups: Vec<String>,
    pub usages: Vec<String>,
    /// PEM; empty if it is over the limit.
    pub request: Vec<u8>,
    pub proof: Option<String>,
}

impl Pending {
    /// The box that sent it, if a box did.
    pub fn requester(&self) -> Option<Identity> {
        let is_own = |group: &&String| group.starts_with("keylet:") || *group == Identity::NODES;
        let mut organizations: Vec<_> = self.groups.iter().filter(is_own).cloned().collect();
        organizations.sort_unstable();
        Identity::of(&Subject { common_name: self.user.clone(), organizations })
    }

    fn from_node(csr: &Value) -> Self {
        let (spec, metadata) = (csr.get("spec"), |key| object::metadata(csr, key).to_owned());
        let text = |node: &Value| node.text().unwrap_or_default().to_owned();
        let list = |key| spec.get(key).items().iter().map(text).collect();
        Self {
            name: metadata("name"),
            uid: metadata("uid"),
            version: metadata("resourceVersion"),
            created: parse_timestamp(&metadata("creationTimestamp")).unwrap_or(0),
            signer: text(spec.get("signerName")),
            user: text(spec.get("username")),
            groups: list("groups"),
            usages: list("usages"),
            request: BASE64_STANDARD.decode(text(spec.get("request"))).unwrap_or_default(),
            proof: csr
                .get("metadata")
                .get("annotations")
                .text_at(RecoveryProof::ANNOTATION)
                .map(str::to_owned),
        }
    }
}

pub fn is_pending(csr: &Value) -> bool {
    csr.get("status").get("conditions").items().is_empty()
}

/// `None` if it has gone or has been ruled on, or if even its requester is too large to read.
pub async fn get(client: &mut Client, name: &str) -> Result<Option<Pending>, ApiError> {
    let path = format!("{PATH}/{}", percent_encode(name));
    for spec in [&SPEC[..], &SPEC[1..]] {
        let members = [("metadata", METADATA), ("spec", Shape::Members(spec)), ("status", STATUS)];
        match object::get(client, &path, Shape::Members(&members), limits::CSR_BYTES).await {
            Err(ApiError::Json(JsonError::TooLarge)) => {}
            found => return Ok(found?.filter(is_pending).as_ref().map(Pending::from_node)),
        }
    }
    Ok(None)
}

/// Applies only to the very CSR that was read; anything else is a 409.
pub async fn rule(client: &mut Client, csr: &Pending, approves: bool, message: &str) -> Result<(), ApiError> {
    let kind = if approves { "Approved" } else { "Denied" };
    let condition = Value::map([
        ("type", kind.into()),
        ("status", "True".into()),
        ("reason", format!("Keylet{kind}").into()),
        ("message", message.into()),
    ]);
    let patch = Value::map([
        (
            "metadata",
            Value::map([("uid", csr.uid.as_str().into()), ("resourceVersion", csr.version.as_str().into())]),
        ),
        ("status", Value::map([("conditions", [condition].into_iter().collect())])),
    ]);
    object::write(client, Verb::Merge, &format!("{PATH}/{}/approval", percent_encode(&csr.name)), &patch)
        .await
}
