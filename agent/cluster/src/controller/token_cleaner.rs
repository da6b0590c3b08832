//! The `tokencleaner` controller, which deletes each bootstrap token when it expires.

use std::convert::Infallible;

use keylet_kube::text::percent_encode;

use crate::api::bootstrap_token::{self, Token, TokenSecret};
use crate::client::AdminClient;
use crate::reconciler::{
    CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object, requeue_after,
};

/// A token that has an expiry.
#[derive(PartialEq)]
struct ExpiringToken {
    /// Unix seconds.
    expires: i64,
    resource_version: String,
}

impl CacheEntry for ExpiringToken {
    type Object = TokenSecret;

    fn from_object(secret: TokenSecret) -> Option<Self> {
        Some(Self {
            expires: Token::from(&secret).expires?,
            resource_version: secret.metadata.resource_version,
        })
    }
}

/// Runs the controller for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let tokens = Reflector::new(bootstrap_token::ALL);
    runner.run("tokencleaner", &[&tokens], async |client| delete_expired(client, &tokens).await).await
}

async fn delete_expired(client: &mut AdminClient, tokens: &Reflector<ExpiringToken>) -> ReconcileResult {
    let (now, mut expired, mut soonest) = (client.clock().now().cluster.seconds(), Vec::new(), None::<i64>);
    tokens.for_each(|name, token| match token.expires - now {
        ..=0 => expired.push((name.to_owned(), token.resource_version.clone())),
        left => soonest = soonest.into_iter().chain([left]).min(),
    });
    let mut result = Ok(soonest.map(requeue_after));
    for (name, version) in expired {
        let path = format!("{}/{}", bootstrap_token::SECRETS, percent_encode(&name));
        // The precondition spares a token whose life has just been extended.
        match client.delete(&path, Some(&version)).await {
            Ok(true) => log::info!("tokencleaner: deleted {name}, which has expired"),
            Ok(false) => {}
            Err(error) if concerns_one_object(&error) => result = Err(error.into()),
            Err(error) => return Err(error.into()),
        }
    }
    result
}
