//! TokenReviews, which ask the API server whether it would accept a token.

use keylet_kube::api::{ApiError, Client, Filtered, Verb};
use keylet_kube::json::Shape;
use serde::{Deserialize, Serialize};

const TOKEN_REVIEWS: &str = "/apis/authentication.k8s.io/v1/tokenreviews";

#[derive(Serialize)]
struct TokenReview<'a> {
    spec: Spec<'a>,
}

#[derive(Serialize)]
struct Spec<'a> {
    token: &'a str,
}

#[derive(Deserialize)]
struct Reply {
    status: ReviewStatus,
}

#[derive(Deserialize)]
struct ReviewStatus {
    #[serde(default)]
    authenticated: bool,
}

impl Filtered for Reply {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("status", Shape::Members(&[("authenticated", Shape::All)]))]);
}

/// Whether the API server authenticates `token`.
pub async fn is_accepted(client: &mut Client, token: &str) -> Result<bool, ApiError> {
    let reply: Reply = client.write(Verb::Post, TOKEN_REVIEWS, &TokenReview { spec: Spec { token } }).await?;
    Ok(reply.status.authenticated)
}
