//! CertificateSigningRequests as an approver sees them: reading one that is pending, and approving or denying it.

use std::collections::BTreeMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::list_watch::decode_with_maps;
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::calendar::parse_timestamp;
use keylet_kube::identity::{Identity, IdentityKind, NodeName};
use keylet_kube::json::{JsonError, Shape};
use keylet_kube::pki::{
    CertificateSpec, EndorsementKey, RecoveryProof, Subject, TokenAccount, TokenRole, TpmAnswer, TpmChallenge,
};
use keylet_kube::text::percent_encode;
use serde::{Deserialize, Serialize};

use super::token::{NAMED_GROUP, RECOVERY_GROUP};

/// The groups whose every CSR keylet's approver approves or denies.
pub const KEYLET_GROUPS: [&str; 5] =
    [Identity::DEVICES, Identity::COMPONENTS, NAMED_GROUP, RECOVERY_GROUP, TokenAccount::GROUP];
/// The collection of all CSRs.
pub const PATH: &str = "/apis/certificates.k8s.io/v1/certificatesigningrequests";
/// The same collection, with a selector for the CSRs that [`set_waiting`] has marked.
pub const WAITING: &str =
    "/apis/certificates.k8s.io/v1/certificatesigningrequests?labelSelector=keylet/waiting";

/// The label of a CSR that waits for `fleet add`, and the annotation with its box's name.
const WAITING_KEY: &str = "keylet/waiting";
const STATUS: Shape = Shape::Members(&[(
    "conditions",
    Shape::Members(&[
        ("type", Shape::ShortText),
        ("reason", Shape::ShortText),
        ("message", Shape::ShortText),
        ("lastUpdateTime", Shape::ShortText),
    ]),
)]);
const METADATA: Shape = Shape::Members(&[
    ("name", Shape::ShortText),
    ("uid", Shape::ShortText),
    ("resourceVersion", Shape::ShortText),
    ("creationTimestamp", Shape::ShortText),
    ("labels", Shape::Members(&[(WAITING_KEY, Shape::ShortText)])),
    (
        "annotations",
        Shape::Members(&[
            (RecoveryProof::ANNOTATION, Shape::ShortText),
            (EndorsementKey::ANNOTATIONS[0], Shape::ShortText),
            (EndorsementKey::ANNOTATIONS[1], Shape::ShortText),
            (EndorsementKey::ANNOTATIONS[2], Shape::ShortText),
            (TpmAnswer::ANNOTATION, Shape::ShortText),
            (WAITING_KEY, Shape::ShortText),
        ]),
    ),
]);
/// These are kept whole: a value that was cut short could pass for another.
const SPEC: [(&str, Shape); 6] = [
    ("request", Shape::All),
    ("signerName", Shape::All),
    ("username", Shape::All),
    ("groups", Shape::All),
    ("usages", Shape::All),
    ("expirationSeconds", Shape::All),
];

/// A CSR as a list or a watch shows it. It holds nothing that a requester can make large, so too little to decide on.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct CsrSummary {
    pub metadata: ObjectMeta,
    spec: Spec,
    status: Status,
}

/// A box whose CSR waits until its name is on the inventory.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct WaitingBox {
    pub name: NodeName,
    /// Set if it has a certificate already, so that the cluster has lost its record. Otherwise it has a token.
    pub certified_as: Option<IdentityKind>,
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
    pub expiration_seconds: Option<u32>,
    /// The certificate request in PEM. It is empty if it is over the size limit.
    pub request: Vec<u8>,
    /// The text of the [`RecoveryProof`] in its annotation.
    pub proof: Option<String>,
    /// The endorsement keys in its annotations. Any that is malformed is left out.
    pub endorsement_keys: Vec<EndorsementKey>,
    /// The answer in its annotation, likewise.
    pub answer: Option<TpmAnswer>,
    /// The challenge in its condition, which only an approver can have written.
    pub challenge: Option<TpmChallenge>,
    /// When that can no longer be answered, in Unix seconds.
    pub challenge_ends: Option<i64>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    request: Option<String>,
    signer_name: String,
    username: String,
    groups: Option<Vec<String>>,
    usages: Option<Vec<String>>,
    expiration_seconds: Option<u32>,
}

#[derive(Default, Deserialize)]
struct Status {
    conditions: Option<Vec<StoredCondition>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct StoredCondition {
    #[serde(rename = "type")]
    kind: String,
    reason: String,
    message: String,
    last_update_time: Option<String>,
}

#[derive(Serialize)]
struct ApprovalPatch<'a> {
    metadata: ObjectMeta,
    status: NewStatus<'a>,
}

#[derive(Serialize)]
struct WaitingPatch<'a> {
    metadata: WaitingMetadata<'a>,
}

#[derive(Serialize)]
struct WaitingMetadata<'a> {
    uid: &'a str,
    labels: BTreeMap<String, Option<String>>,
    annotations: BTreeMap<String, Option<String>>,
}

#[derive(Serialize)]
struct NewStatus<'a> {
    conditions: &'a [Condition<'a>],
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
        ("metadata", METADATA),
        (
            "spec",
            Shape::Members(&[
                ("signerName", Shape::ShortText),
                ("username", Shape::ShortText),
                ("groups", Shape::ItemsWithin(2048, &Shape::ShortText)),
            ]),
        ),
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

    /// The box that sent it, if a box did.
    pub fn requester(&self) -> Option<Identity> {
        box_of(self.user(), self.groups())
    }

    /// Whether the box sent it, or it is named as the box's enrolment or recovery would be. Anyone can choose a name.
    pub fn may_be_for(&self, name: &NodeName) -> bool {
        match self.requester() {
            Some(requester) => requester.name == *name,
            None => {
                let stem = self.metadata.name.rsplit_once('-').map(|(stem, _)| stem);
                stem == Some(&CertificateSpec::request_stem(name.as_str()))
            }
        }
    }

    /// Whether it has no condition yet, other than a challenge.
    pub fn is_pending(&self) -> bool {
        self.status.conditions.iter().flatten().all(|condition| condition.kind == TpmChallenge::CONDITION)
    }

    /// Whether it is approved and has not failed. A summary does not show whether it is signed too.
    pub fn is_approved(&self) -> bool {
        self.condition("Approved").is_some() && self.condition("Failed").is_none()
    }

    fn condition(&self, kind: &str) -> Option<&StoredCondition> {
        self.status.conditions.iter().flatten().find(|condition| condition.kind == kind)
    }

    /// When its challenge can no longer be answered, in Unix seconds. `None` unless it is pending and has one.
    pub fn challenge_ends(&self) -> Option<i64> {
        let made = self.challenge()?.last_update_time.as_deref().and_then(parse_timestamp);
        Some(made.unwrap_or(0) + limits::controller::CHALLENGE_LIFETIME.as_secs().cast_signed())
    }

    fn challenge(&self) -> Option<&StoredCondition> {
        self.status.conditions.as_ref()?.first().filter(|_| self.is_pending())
    }

    /// The box that it waits for `fleet add` to list, if [`set_waiting`] has marked it.
    ///
    /// A requester can mark its own CSR. So that counts only from a `--for` token, which could wait anyway, and from a
    /// device or a component under its own name.
    pub fn waits_as(&self) -> Option<WaitingBox> {
        let is_marked = self.is_pending()
            && self.metadata.labels.contains_key(WAITING_KEY)
            && self.metadata.name.len() <= limits::controller::NAME_BYTES;
        let name: NodeName =
            self.metadata.annotations.get(WAITING_KEY).filter(|_| is_marked)?.parse().ok()?;
        let is_from_named_token = self.groups().iter().any(|group| group == NAMED_GROUP)
            || TokenAccount::of_user(self.user()).is_some_and(|account| account.role == TokenRole::Named);
        let own = self.requester().filter(|own| own.name == name && own.kind != IdentityKind::Node);
        (is_from_named_token || own.is_some())
            .then(|| WaitingBox { name, certified_as: own.map(|own| own.kind) })
    }

    fn groups(&self) -> &[String] {
        self.spec.groups.as_deref().unwrap_or_default()
    }
}

impl PendingCsr {
    /// The box that sent it, if a box did.
    pub fn requester(&self) -> Option<Identity> {
        box_of(&self.user, &self.groups)
    }

    /// The account of the service-account token that sent it, if one of keylet's did.
    pub fn token_account(&self) -> Option<TokenAccount> {
        TokenAccount::of_user(&self.user).filter(|_| self.is_from_group(TokenAccount::GROUP))
    }

    /// Whether the requester is in `group`.
    pub fn is_from_group(&self, group: &str) -> bool {
        self.groups.iter().any(|own| own == group)
    }

    fn new(csr: CsrSummary) -> Self {
        let challenge = csr.challenge().and_then(|condition| TpmChallenge::from_message(&condition.message));
        let (challenge_ends, CsrSummary { mut metadata, spec, .. }) = (csr.challenge_ends(), csr);
        let offered = EndorsementKey::ANNOTATIONS.iter().filter_map(|key| metadata.annotations.get(*key));
        Self {
            endorsement_keys: offered.filter_map(|text| EndorsementKey::from_annotation(text)).collect(),
            answer: metadata
                .annotations
                .get(TpmAnswer::ANNOTATION)
                .and_then(|text| TpmAnswer::from_annotation(text)),
            challenge,
            challenge_ends,
            created: metadata.created().unwrap_or(0),
            proof: metadata.annotations.remove(RecoveryProof::ANNOTATION),
            name: metadata.name,
            uid: metadata.uid,
            resource_version: metadata.resource_version,
            signer: spec.signer_name,
            user: spec.username,
            groups: spec.groups.unwrap_or_default(),
            usages: spec.usages.unwrap_or_default(),
            expiration_seconds: spec.expiration_seconds,
            request: BASE64_STANDARD.decode(spec.request.unwrap_or_default()).unwrap_or_default(),
        }
    }
}

fn box_of(user: &str, groups: &[String]) -> Option<Identity> {
    let is_box_group = |group: &&String| group.starts_with("keylet:") || *group == Identity::NODES;
    let mut organizations: Vec<_> = groups.iter().filter(is_box_group).cloned().collect();
    organizations.sort_unstable();
    Identity::of(&Subject { common_name: user.to_owned(), organizations })
}

/// Marks the CSR of this name and UID as waiting for a box's name to be listed, or with `None` removes the mark.
///
/// It is no condition, since Kubernetes cleans up a pending CSR only if it has none.
pub async fn set_waiting(
    client: &mut Client,
    (name, uid): (&str, &str),
    box_name: Option<&NodeName>,
) -> Result<(), ApiError> {
    let entry = |value: Option<String>| {
        let mut map = BTreeMap::new();
        map.insert(WAITING_KEY.to_owned(), value);
        map
    };
    let (labels, annotations) =
        (entry(box_name.map(|_| "true".to_owned())), entry(box_name.map(NodeName::to_string)));
    let patch = WaitingPatch { metadata: WaitingMetadata { uid, labels, annotations } };
    client.patch(&format!("{PATH}/{}", percent_encode(name)), &patch).await
}

/// Gets a CSR. `None` if it is gone or no longer pending, or is too large to read even without its request.
pub async fn get_pending(client: &mut Client, name: &str) -> Result<Option<PendingCsr>, ApiError> {
    let path = path(name);
    let without_request = &SPEC[1..];
    for spec in [&SPEC, without_request] {
        let members = [("metadata", METADATA), ("spec", Shape::Members(spec)), ("status", STATUS)];
        let csr: CsrSummary =
            match client.get_filtered(&path, Shape::Members(&members), limits::CSR_BYTES).await {
                Err(ApiError::Json(JsonError::TooLarge)) => continue,
                Ok(Some(kept)) => decode_with_maps(&kept)?,
                Ok(None) => break,
                Err(error) => return Err(error),
            };
        return Ok(csr.is_pending().then(|| PendingCsr::new(csr)));
    }
    Ok(None)
}

/// The path of the CSR `name`, which its requester chose and may have any characters.
pub fn path(name: &str) -> String {
    format!("{PATH}/{}", percent_encode(name))
}

/// Approves `csr`. It is a 409 if the CSR has been changed or replaced since it was read.
pub async fn approve(client: &mut Client, csr: &PendingCsr, message: &str) -> Result<(), ApiError> {
    let approval = Condition { kind: "Approved", status: "True", reason: "KeyletApproved", message };
    set_conditions(client, csr, &[approval]).await
}

/// Approves a `csr` that nothing will sign, and marks it as failed too. Before 1.34, Kubernetes never deletes one that
/// is merely approved.
pub async fn approve_and_close(client: &mut Client, csr: &PendingCsr, message: &str) -> Result<(), ApiError> {
    let conditions = [("Approved", "KeyletApproved"), ("Failed", "NothingToIssue")]
        .map(|(kind, reason)| Condition { kind, status: "True", reason, message });
    set_conditions(client, csr, &conditions).await
}

/// Denies `csr`. It is a 409 if the CSR has been changed or replaced since it was read.
pub async fn deny(client: &mut Client, csr: &PendingCsr, message: &str) -> Result<(), ApiError> {
    let denial = Condition { kind: "Denied", status: "True", reason: "KeyletDenied", message };
    set_conditions(client, csr, &[denial]).await
}

/// Marks an approved `csr` as failed, so that no signer signs it. It is a 409 if it has been changed since it was read.
pub async fn fail(client: &mut Client, csr: &CsrSummary, message: &str) -> Result<(), ApiError> {
    let Some(approval) = csr.condition("Approved") else { return Ok(()) };
    let conditions = &[
        // Kubernetes does not let an approval be removed.
        Condition { kind: "Approved", status: "True", reason: &approval.reason, message: &approval.message },
        Condition { kind: "Failed", status: "True", reason: "KeyletRetired", message },
    ];
    let metadata = ObjectMeta::at_version(&csr.metadata.resource_version);
    let patch = ApprovalPatch { metadata, status: NewStatus { conditions } };
    client.patch(&format!("{}/approval", path(&csr.metadata.name)), &patch).await
}

/// Puts `challenge` on `csr`, which stays pending. It is a 409 if the CSR has been changed or replaced since it was read.
pub async fn challenge(
    client: &mut Client,
    csr: &PendingCsr,
    challenge: &TpmChallenge,
) -> Result<(), ApiError> {
    let (kind, message) = (TpmChallenge::CONDITION, &challenge.to_message());
    set_conditions(client, csr, &[Condition { kind, status: "True", reason: "MakeCredential", message }])
        .await
}

/// Replaces the CSR's conditions, so an approval or a denial also removes a challenge.
async fn set_conditions(
    client: &mut Client,
    csr: &PendingCsr,
    conditions: &[Condition<'_>],
) -> Result<(), ApiError> {
    let metadata = ObjectMeta { uid: csr.uid.clone(), ..ObjectMeta::at_version(&csr.resource_version) };
    let patch = ApprovalPatch { metadata, status: NewStatus { conditions } };
    client.patch(&format!("{}/approval", path(&csr.name)), &patch).await
}
