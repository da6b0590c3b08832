//! Service-account tokens, from the TokenRequest API.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::config::TokenFile;
use crate::document::Node;
use crate::secret::Secret;
use crate::transport::json::{JsonError, Shape};

pub async fn create(client: &mut Client, wanted: &TokenFile) -> Result<Secret, ApiError> {
    const TOKEN: Shape = Shape::Members(&[("status", Shape::Members(&[("token", Shape::All)]))]);
    let path = format!("/api/v1/namespaces/{}/serviceaccounts/{}/token", wanted.namespace, wanted.account);
    let spec = Node::map([
        ("audiences", wanted.audiences.iter().map(|audience| audience.as_str().into()).collect()),
        ("expirationSeconds", i64::from(wanted.expiration_seconds).into()),
    ]);
    let reply =
        client.pick((Verb::Post, &path, &Node::map([("spec", spec)])), TOKEN, limits::TOKEN_BYTES).await?;
    Ok(Secret::new(reply.get("status").text_at("token").ok_or(JsonError::Unexpected)?.to_owned()))
}
