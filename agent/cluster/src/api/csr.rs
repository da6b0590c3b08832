//! CertificateSigningRequests as an approver sees them: reading one that is pending, and approving or denying it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta, Verb};
use keylet_kube::identity::Identity;
use keylet_kube::json::{JsonError, Shape};
use keylet_kube::pki::{RecoveryProof, Subject, TokenAccount};
use keylet_kube::text::percent_encode;
use serde::{Deserialize, Serialize};

use super::token::{NAMED_GROUP, RECOVERY_GROUP};

/// The groups whose every CSR keylet's approver approves or denies.
pub const KEYLET_GROUPS: [&str; 5] =
    [Identity::DEVICES, Identity::COMPONENTS, NAMED_GROUP, RECOVERY_GROUP, TokenAccount::GROUP];
/// The collection of all CSRs.
pub const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";

const STATUS: Shape = Shape::Members(&[("conditions", Shape::Members(&[("type", Shape::ShortText)]))]);
const METADATA: Shape = Shape::Members(&[
    ("name", Shape::ShortText),
    ("uid", Shape::ShortText),
    ("resourceVersion", Shape::ShortText),
    ("creationTimestamp", Shape::ShortText),
    ("annotations", Shape::Members(&[(RecoveryProof::ANNOTATION, Shape::ShortText)])),
]);
/// These are kept whole: a value that was cut short could pass for another.
const SPEC: [(&str, Shape); 5] = [
    ("request", Shape::All),
    ("signerName", Shape::All),
    ("username", Shape::All),
    ("groups", Shape::All),
    ("usages", Shape::All),
];

/// A CSR as a list or a watch shows it. It holds nothing that a requester can make large, so too little to decide on.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CsrSummary {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

/// A CSR that is neither approved nor denied, with all that a decision needs of it.
#[derive(Clone, Debug, Default)]
pub struct PendingCsr {
    pub name: String,
    pub uid: String,
    pub resource_version: String,
    /// Unix seconds.
    pub created: i64,
    pub signer: String,
    pub user: String,
    pub groups: Vec<String>,
    pub usages: Vec<String>,
    /// The certificate request in PEM. It is empty if it is over the size limit.
    pub request: Vec<u8>,
    /// The text of the [`RecoveryProof`] in its annotation.
    pub proof: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    request: Option<String>,
    signer_name: String,
    username: String,
    groups: Option<Vec<String>>,
    usages: Option<Vec<String>>,
}

#[derive(Default, Deserialize)]
struct Status {
    conditions: Option<Vec<keylet_kube::api::Ignored>>,
}

#[derive(Serialize)]
struct ApprovalPatch<'a> {
    metadata: ObjectMeta,
    status: NewStatus<'a>,
}

#[derive(Serialize)]
struct NewStatus<'a> {
    conditions: [Condition<'a>; 1],
}

#[derive(Serialize)]
struct Condition<'a> {
    #[serde(rename = "type")]
    kind: &'a str,
    status: &'a str,
    reason: &'a str,
    message: &'a str,
}

impl Filtered for CsrSummary {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("spec", Shape::Members(&[("signerName", Shape::ShortText), ("username", Shape::ShortText)])),
        ("status", STATUS),
    ]);
}

impl AsRef<ObjectMeta> for CsrSummary {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl CsrSummary {
    /// The signer that it is addressed to.
    pub fn signer(&self) -> &str {
        &self.spec.signer_name
    }

    /// The user who sent it.
    pub fn user(&self) -> &str {
        &self.spec.username
    }

    /// Whether it has no condition yet.
    pub fn is_pending(&self) -> bool {
        self.status.conditions.as_ref().is_none_or(Vec::is_empty)
    }
}

impl PendingCsr {
    /// The box that sent it, if a box did.
    pub fn requester(&self) -> Option<Identity> {
        let is_box_group = |group: &&String| group.starts_with("keylet:") || *group == Identity::NODES;
        let mut organizations: Vec<_> = self.groups.iter().filter(is_box_group).cloned().collect();
        organizations.sort_unstable();
        Identity::of(&Subject { common_name: self.user.clone(), organizations })
    }

    /// The account of the service-account token that sent it, if one of keylet's did.
    pub fn token_account(&self) -> Option<TokenAccount> {
        TokenAccount::of_user(&self.user).filter(|_| self.is_from_group(TokenAccount::GROUP))
    }

    /// Whether the requester is in `group`.
    pub fn is_from_group(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    fn new(mut metadata: ObjectMeta, spec: Spec) -> Self {
        Self {
            created: metadata.created().unwrap_or(0),
            proof: metadata.annotations.remove(RecoveryProof::ANNOTATION),
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            signer: spec.signer_name,
            user: spec.username,
            groups: spec.groups.unwrap_or_default(),
            usages: spec.usages.unwrap_or_default(),
            request: BASE64_STANDARD.decode(spec.request.unwrap_or_default()).unwrap_or_default(),
        }
    }
}

/// Gets a CSR. `None` if it is gone or no longer pending, or is too large to read even without its request.
pub async fn get_pending(client: &mut Client, name: &str) -> Result<Option<PendingCsr>, ApiError> {
    let path = format!("{PATH}/{}", percent_encode(name));
    let without_request = &SPEC[1..];
    for spec in [&SPEC, without_request] {
        let members = [("metadata", METADATA), ("spec", Shape::Members(spec)), ("status", STATUS)];
        let csr: CsrSummary =
            match client.call((Verb::Get, &path, &[]), Shape::Members(&members), limits::CSR_BYTES).await {
                Err(ApiError::Json(JsonError::TooLarge)) => continue,
                Err(error) if error.is_status(404) => break,
                found => found?,
            };
        return Ok(csr.is_pending().then(|| PendingCsr::new(csr.metadata, csr.spec)));
    }
    Ok(None)
}

/// Approves `csr`. It is a 409 if the CSR has been changed or replaced since it was read.
pub async fn approve(client: &mut Client, csr: &PendingCsr, message: &str) -> Result<(), ApiError> {
    set_condition(
        client,
        csr,
        Condition { kind: "Approved", status: "True", reason: "KeyletApproved", message },
    )
    .await
}

/// Denies `csr`. It is a 409 if the CSR has been changed or replaced since it was read.
pub async fn deny(client: &mut Client, csr: &PendingCsr, message: &str) -> Result<(), ApiError> {
    set_condition(client, csr, Condition { kind: "Denied", status: "True", reason: "KeyletDenied", message })
        .await
}

async fn set_condition(
    client: &mut Client,
    csr: &PendingCsr,
    condition: Condition<'_>,
) -> Result<(), ApiError> {
    let metadata = ObjectMeta { uid: csr.uid.clone(), ..ObjectMeta::at_version(&csr.resource_version) };
    let patch = ApprovalPatch { metadata, status: NewStatus { conditions: [condition] } };
    client.patch(&format!("{PATH}/{}/approval", percent_encode(&csr.name)), &patch).await
}
