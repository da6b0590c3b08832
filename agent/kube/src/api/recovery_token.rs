//! The Secret in which a cluster publishes the fleet's recovery token. Every box may read it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use zeroize::Zeroizing;

use super::{ApiError, Client, Filtered};
use crate::json::Shape;
use crate::pki::EnrolmentToken;

/// The path of the Secret.
pub const PATH: &str = "/api/v1/namespaces/keylet-system/secrets/recovery-token";

#[derive(Deserialize)]
struct Secret {
    data: Option<Data>,
}

#[derive(Deserialize)]
struct Data {
    token: Option<String>,
}

impl Filtered for Secret {
    const SHAPE: Shape<'static> = Shape::Members(&[("data", Shape::Members(&[("token", Shape::All)]))]);
}

/// Gets the recovery token. `None` where the cluster offers no recovery.
pub async fn get(client: &mut Client) -> Result<Option<EnrolmentToken>, ApiError> {
    let secret = match client.get::<Secret>(PATH).await {
        Err(error) if error.is_status(403) => None,
        result => result?,
    };
    Ok(secret.and_then(|secret| {
        let encoded = Zeroizing::new(secret.data?.token?);
        let token = Zeroizing::new(BASE64_STANDARD.decode(&*encoded).ok()?);
        str::from_utf8(&token).ok()?.parse().ok()
    }))
}
