//! The `tokencleaner` controller, which deletes each bootstrap token when it expires, and the ServiceAccount of each
//! expired service-account token soon after.

use std::convert::Infallible;

use keylet_core::limits::controller;
use keylet_core::time::BootTime;
use keylet_kube::api::ApiError;
use keylet_kube::text::percent_encode;

use crate::api::account_token;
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
    let mut next_sweep = BootTime::default();
    let pass = async |client: &mut AdminClient| {
        let (next_expiry, now) = (delete_expired(client, &tokens).await, client.clock().now().boot);
        if now >= next_sweep {
            delete_expired_accounts(client).await?;
            next_sweep = now + controller::ACCOUNT_SWEEP;
        }
        Ok(next_expiry?.or(Some(controller::SLEEP_MAX)))
    };
    runner.run("tokencleaner", &[&tokens], pass).await
}

/// This needs no watch: the API server and the approver refuse an expired token whose account is still there.
async fn delete_expired_accounts(client: &mut AdminClient) -> Result<(), ApiError> {
    let tokens = account_token::list_if_allowed(client).await?;
    let now = client.clock().now().cluster.seconds();
    for account in
        tokens.into_iter().filter(|token| !token.is_valid_at(now)).filter_map(|token| token.account)
    {
        if client.delete(&account_token::path(&account), None).await? {
            log::info!("tokencleaner: deleted the ServiceAccount {account}, whose token has expired");
        }
    }
    Ok(())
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
