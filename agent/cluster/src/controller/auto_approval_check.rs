//! A periodic check, run with the approver, that kube-controller-manager would not approve keylet's tokens.
//!
//! It approves any node name, so it would bypass the limits of a named or a recovery token. A token is
//! checked when it is made, but a binding that is added later can change the answer. That is logged, and
//! recorded as a Warning Event in the fleet's namespace for as long as it lasts. So is a bootstrap token of
//! keylet's on a distribution that gives certificates to every bootstrap token.

use std::convert::Infallible;

use keylet_core::limits::controller;
use keylet_core::time::BootTime;
use keylet_kube::api::ApiError;
use keylet_kube::api::event::{self, Event};
use keylet_kube::pki::{TokenRole, sha256};
use keylet_kube::problem::Problem;

use crate::api::account_token;
use crate::api::bootstrap_token::{self, Token, TokenSecret};
use crate::client::{AdminClient, AdminError};
use crate::reconciler::{CacheEntry, ControllerRunner, Reflector, concerns_one_object};
use crate::tokens::safety::{self, TokenKind};

/// A bootstrap token that is one of keylet's own.
#[derive(PartialEq)]
struct RestrictedToken {
    role: TokenRole,
}

impl CacheEntry for RestrictedToken {
    type Object = TokenSecret;

    fn from_object(secret: TokenSecret) -> Option<Self> {
        let token = Token::from(&secret);
        TokenRole::ALL.into_iter().find(|role| token.has_role(*role)).map(|role| Self { role })
    }
}

/// Runs the check for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let tokens = Reflector::new(bootstrap_token::ALL);
    let mut next_checks = TokenRole::ALL.map(|role| (role, BootTime::default()));
    let mut next_account_check = BootTime::default();
    let pass = async |client: &mut AdminClient| {
        check_bootstrap_tokens(client, &tokens, &mut next_checks).await?;
        let now = client.clock().now().boot;
        if now >= next_account_check {
            check_account_tokens(client).await?;
            next_account_check = now + controller::AUTO_APPROVAL_CHECK;
        }
        Ok(Some(controller::SLEEP_MAX))
    };
    runner.run("approver", &[&tokens], pass).await
}

/// Checks one bootstrap token of each role that is due.
async fn check_bootstrap_tokens(
    client: &mut AdminClient,
    tokens: &Reflector<RestrictedToken>,
    next_checks: &mut [(TokenRole, BootTime)],
) -> Result<(), AdminError> {
    let mut has_checked = false;
    for (role, due) in next_checks {
        let (now, mut sample_id) = (client.clock().now().boot, String::new());
        tokens.for_each(|name, token| {
            if sample_id.is_empty() && token.role == *role {
                sample_id += name.rsplit('-').next().unwrap_or_default();
            }
        });
        if now >= *due && !sample_id.is_empty() {
            check_token(client, TokenKind::Bootstrap, *role, &sample_id).await?;
            (*due, has_checked) = (now + controller::AUTO_APPROVAL_CHECK, true);
        }
    }
    if has_checked && let Some(problem) = safety::find_unsafe(client).await? {
        report(client, &problem).await?;
    }
    Ok(())
}

/// Checks one service-account token. All of them are in the same groups.
async fn check_account_tokens(client: &mut AdminClient) -> Result<(), AdminError> {
    match account_token::list_if_allowed(client).await?.into_iter().find_map(|token| token.account) {
        Some(account) => check_token(client, TokenKind::ServiceAccount, account.role, &account.id).await,
        None => Ok(()),
    }
}

async fn check_token(
    client: &mut AdminClient,
    kind: TokenKind,
    role: TokenRole,
    id: &str,
) -> Result<(), AdminError> {
    match safety::ensure_not_auto_approved(client, kind, role, id).await {
        Err(AdminError::Other(problem)) => Ok(report(client, &problem).await?),
        checked => checked,
    }
}

/// Logs `problem` and records it as an Event. All replicas give it the same name, so it is stored once.
async fn report(client: &mut AdminClient, problem: &Problem) -> Result<(), ApiError> {
    log::error!("UNSAFE: {problem}");
    let (at, message) = (client.clock().now().cluster, problem.to_string());
    let period = at.seconds().unsigned_abs() / controller::EVENT_REPEAT.as_secs();
    let hash = sha256(format!("{period} {message}").as_bytes());
    let id = hash.iter().take(8).fold(0, |id, byte| id << 8 | u64::from(*byte));
    let event = Event { is_warning: true, reason: "UnsafeApproval", message, at, id };
    match event::create_for_fleet(client, &event).await {
        // A refused Event must not keep the other tokens from being checked.
        Err(error) if concerns_one_object(&error) => {
            log::warn!("approver: cannot record that as an Event: {error}");
            Ok(())
        }
        recorded => recorded,
    }
}
