//! Access reviews: asking what this credential, or another, may do. Nothing is stored.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::json::{JsonError, Shape};
use crate::yaml::Value;

const VERDICT: Shape = Shape::Members(&[("status", Shape::Members(&[("allowed", Shape::All)]))]);

pub async fn may_on_csrs(client: &mut Client, verb: &str, subresource: &str) -> Result<bool, ApiError> {
    review(client, "self", Value::default(), verb, subresource).await
}

/// Whether the stock approver would give this bootstrap token a certificate for any node's name.
pub async fn is_auto_approved(client: &mut Client, token_id: &str, group: &str) -> Result<bool, ApiError> {
    let groups =
        [group, "system:bootstrappers", "system:authenticated"].into_iter().map(Value::from).collect();
    let who = Value::map([("user", format!("system:bootstrap:{token_id}").into()), ("groups", groups)]);
    review(client, "", who, "create", "nodeclient").await
}

async fn review(
    client: &mut Client,
    whose: &str,
    mut spec: Value,
    verb: &str,
    subresource: &str,
) -> Result<bool, ApiError> {
    let attributes = Value::map([
        ("group", "certificates.k8s.io".into()),
        ("resource", "certificatesigningrequests".into()),
        ("subresource", subresource.into()),
        ("verb", verb.into()),
    ]);
    spec.set("resourceAttributes", attributes);
    let path = format!("/apis/authorization.k8s.io/v1/{whose}subjectaccessreviews");
    let reply = client
        .pick((Verb::Post, &path, &Value::map([("spec", spec)])), VERDICT, limits::MESSAGE_BYTES)
        .await?;
    Ok(reply.get("status").get("allowed").boolean().ok_or(JsonError::Unexpected)?)
}
