//! Checks that the API server authenticates bootstrap tokens, by a TokenReview of tokens that exist.

use keylet_core::limits::{check, controller};
use keylet_kube::api::ApiError;
use zeroize::Zeroizing;

use super::finding::{Finding, some_of};
use crate::api::bootstrap_token::{self, Token, TokenSecret};
use crate::api::token_review;
use crate::client::AdminClient;

/// It holds if any valid token is accepted. No API shows the server's flags, so without a token it is unknown.
pub async fn check(client: &mut AdminClient) -> Result<Finding, ApiError> {
    // A token that expires during the check would be taken for a refusal.
    let until = (client.clock().now().cluster + 2 * controller::CACHE_LAG).seconds();
    let (mut ids, mut tokens) = (Vec::new(), Vec::new());
    let keep = |secret: TokenSecret| {
        let token = Token::from(&secret);
        if token.is_valid_at(until) && token.authenticates && tokens.len() < check::SAMPLES {
            tokens.push(Zeroizing::new(format!("{}.{}", token.id, *secret.into_token_secret().text())));
            ids.push(token.id);
        }
    };
    client.list(bootstrap_token::ALL, keep).await?;
    if tokens.is_empty() {
        return Ok(Finding::unknown(
            "there is no valid bootstrap token to try",
            "make one with `keylet token create --ttl 5m`, and check again",
        ));
    }
    // The server looks tokens up in a cache, which may lack one that was made a moment ago.
    for wait in [controller::CACHE_POLL, check::SECOND_TRY] {
        client.clock().sleep(wait).await;
        for (id, token) in ids.iter().zip(&tokens) {
            if token_review::is_accepted(client, token).await? {
                return Ok(Finding::holds(format_args!("the API server accepts the token {id}")));
            }
        }
    }
    Ok(Finding::fails(
        format_args!("the API server accepts no valid bootstrap token (tried: {})", some_of(&ids)),
        "start kube-apiserver with --enable-bootstrap-token-auth",
    ))
}
