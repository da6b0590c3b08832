//! Access reviews: asking what this credential, or another, may do. Nothing is stored.

use keylet_core::limits;
use serde::{Deserialize, Serialize};

use super::{ApiError, Client, Filtered, Verb};
use crate::json::Shape;

/// The collection to which a review of another user's access is posted.
pub const PATH: &str = "/apis/authorization.k8s.io/v1/subjectaccessreviews";

/// A SubjectAccessReview or a SelfSubjectAccessReview, as it is posted.
#[derive(Serialize)]
pub struct Review<'a> {
    spec: Spec<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    groups: Option<&'a [&'a str]>,
    resource_attributes: ResourceAttributes<'a>,
}

#[derive(Serialize)]
struct ResourceAttributes<'a> {
    group: &'a str,
    resource: &'a str,
    subresource: &'a str,
    verb: &'a str,
}

#[derive(Deserialize)]
struct Reply {
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    allowed: bool,
}

impl Filtered for Reply {
    const SHAPE: Shape<'static> = Shape::Members(&[("status", Shape::Members(&[("allowed", Shape::All)]))]);
    const MAX_BYTES: usize = limits::MESSAGE_BYTES;
}

impl<'a> Review<'a> {
    /// Asks whether `user`, in `groups`, may `verb` CSRs or their `subresource`.
    pub fn of_user(user: &'a str, groups: &'a [&'a str], verb: &'a str, subresource: &'a str) -> Self {
        let resource_attributes = on_csrs(verb, subresource);
        Self { spec: Spec { user: Some(user), groups: Some(groups), resource_attributes } }
    }
}

/// Whether the client's own credential may `verb` CSRs, or their `subresource`.
pub async fn may_on_csrs(client: &mut Client, verb: &str, subresource: &str) -> Result<bool, ApiError> {
    let spec = Spec { user: None, groups: None, resource_attributes: on_csrs(verb, subresource) };
    is_allowed(client, "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", spec).await
}

fn on_csrs<'a>(verb: &'a str, subresource: &'a str) -> ResourceAttributes<'a> {
    ResourceAttributes {
        group: "certificates.k8s.io",
        resource: "certificatesigningrequests",
        subresource,
        verb,
    }
}

async fn is_allowed(client: &mut Client, path: &str, spec: Spec<'_>) -> Result<bool, ApiError> {
    let reply: Reply = client.write(Verb::Post, path, &Review { spec }).await?;
    Ok(reply.status.allowed)
}
