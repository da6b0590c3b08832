//! SelfSubjectAccessReview: asking what this credential may do. Nothing is stored.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::document::Node;
use crate::transport::json::Shape;

const PATH: &str = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews";
const VERDICT: Shape = Shape::Members(&[("status", Shape::Members(&[("allowed", Shape::All)]))]);

pub async fn may_on_csrs(client: &mut Client, verb: &str, subresource: &str) -> Result<bool, ApiError> {
    let attributes = Node::map([
        ("group", "certificates.k8s.io".into()),
        ("resource", "certificatesigningrequests".into()),
        ("subresource", subresource.into()),
        ("verb", verb.into()),
    ]);
    let review = Node::map([("spec", Node::map([("resourceAttributes", attributes)]))]);
    let reply = client.pick((Verb::Post, PATH, &review), VERDICT, limits::MESSAGE_BYTES).await?;
    Ok(reply.get("status").get("allowed").boolean() == Some(true))
}
