//! A periodic check, run with the approver, that kube-controller-manager would not approve keylet's tokens.
//!
//! It approves any node name, so it would bypass the limits of a named or a recovery token. A token is
//! checked when it is made, but a binding that is added later can change the answer.

use std::convert::Infallible;

use keylet_core::limits::controller;
use keylet_core::time::BootTime;

use crate::api::bootstrap_token::{self, RESTRICTED_GROUPS, Token, TokenSecret};
use crate::client::{AdminClient, AdminError};
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector};
use crate::tokens;

/// A token in one of the [`RESTRICTED_GROUPS`].
#[derive(PartialEq)]
struct RestrictedToken {
    group: &'static str,
}

impl CacheEntry for RestrictedToken {
    type Object = TokenSecret;

    fn from_object(secret: TokenSecret) -> Option<Self> {
        let token = Token::from(&secret);
        RESTRICTED_GROUPS.into_iter().find(|group| token.is_in(group)).map(|group| Self { group })
    }
}

/// Runs the check for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let tokens = Reflector::new(bootstrap_token::ALL);
    let mut next_checks = RESTRICTED_GROUPS.map(|group| (group, BootTime::default()));
    runner.run("approver", &[&tokens], async |client| check(client, &tokens, &mut next_checks).await).await
}

/// Checks one token of each group that is due.
async fn check(
    client: &mut AdminClient,
    tokens: &Reflector<RestrictedToken>,
    next_checks: &mut [(&str, BootTime)],
) -> ReconcileResult {
    for (group, due) in next_checks {
        let (now, mut sample_id) = (client.clock().now().boot, String::new());
        tokens.for_each(|name, token| {
            if sample_id.is_empty() && token.group == *group {
                sample_id += name.rsplit('-').next().unwrap_or_default();
            }
        });
        if now >= *due && !sample_id.is_empty() {
            match tokens::ensure_not_auto_approved(client, &sample_id, group).await {
                Err(AdminError::Other(problem)) => log::error!("UNSAFE: {problem}"),
                checked => checked?,
            }
            *due = now + controller::AUTO_APPROVAL_CHECK;
        }
    }
    Ok(Some(controller::SLEEP_MAX))
}
