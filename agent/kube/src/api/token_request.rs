//! Service-account tokens, from the TokenRequest API.

use keylet_core::limits;
use serde::{Deserialize, Serialize};

use super::{ApiError, Client, Filtered, Verb};
use crate::identity::NodeName;
use crate::json::Shape;
use crate::secret::Secret;

/// The service-account token to ask for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenRequest {
    pub namespace: NodeName,
    pub account: NodeName,
    /// Empty for the API server's own.
    pub audiences: Vec<String>,
    pub expiration_seconds: u32,
}

#[derive(Serialize)]
struct Request<'a> {
    spec: Spec<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Spec<'a> {
    audiences: &'a [String],
    expiration_seconds: u32,
}

#[derive(Deserialize)]
struct Reply {
    status: Status,
}

#[derive(Deserialize)]
struct Status {
    token: String,
}

impl Filtered for Reply {
    const SHAPE: Shape<'static> = Shape::Members(&[("status", Shape::Members(&[("token", Shape::All)]))]);
    const MAX_BYTES: usize = limits::TOKEN_BYTES;
}

/// Asks for a token, and returns it.
pub async fn create(client: &mut Client, request: &TokenRequest) -> Result<Secret, ApiError> {
    let path = format!("/api/v1/namespaces/{}/serviceaccounts/{}/token", request.namespace, request.account);
    let spec = Spec { audiences: &request.audiences, expiration_seconds: request.expiration_seconds };
    let reply: Reply = client.write(Verb::Post, &path, &Request { spec }).await?;
    Ok(Secret::new(reply.status.token))
}
