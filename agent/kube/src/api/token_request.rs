//! Service-account tokens, from the TokenRequest API.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::identity::NodeName;
use crate::json::{JsonError, Shape};
use crate::secret::Secret;
use crate::yaml::Value;

/// The token to ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenRequest {
    pub namespace: NodeName,
    pub account: NodeName,
    /// Never empty.
    pub audiences: Vec<String>,
    pub expiration_seconds: u32,
}

pub async fn create(client: &mut Client, wanted: &TokenRequest) -> Result<Secret, ApiError> {
    const TOKEN: Shape = Shape::Members(&[("status", Shape::Members(&[("token", Shape::All)]))]);
    let path = format!("/api/v1/namespaces/{}/serviceaccounts/{}/token", wanted.namespace, wanted.account);
    let spec = Value::map([
        ("audiences", wanted.audiences.iter().map(|audience| audience.as_str().into()).collect()),
        ("expirationSeconds", i64::from(wanted.expiration_seconds).into()),
    ]);
    let reply =
        client.pick((Verb::Post, &path, &Value::map([("spec", spec)])), TOKEN, limits::TOKEN_BYTES).await?;
    Ok(Secret::new(reply.get("status").text_at("token").ok_or(JsonError::Unexpected)?.to_owned()))
}
