//! A periodic check, run with the approver, that kube-controller-manager would not approve keylet's tokens.
//!
//! It approves any node name, so it would bypass the limits of a named or a recovery token. A token is
//! checked when it is made, but a binding that is added later can change the answer. That is logged, and
//! recorded as a Warning Event in the fleet's namespace for as long as it lasts.

use std::convert::Infallible;

use keylet_core::limits::controller;
use keylet_core::time::BootTime;
use keylet_kube::api::ApiError;
use keylet_kube::api::event::{self, Event};
use keylet_kube::pki::sha256;
use keylet_kube::problem::Problem;

use crate::api::bootstrap_token::{self, RESTRICTED_GROUPS, Token, TokenSecret};
use crate::client::{AdminClient, AdminError};
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object};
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
                Err(AdminError::Other(problem)) => report(client, &problem).await?,
                checked => checked?,
            }
            *due = now + controller::AUTO_APPROVAL_CHECK;
        }
    }
    Ok(Some(controller::SLEEP_MAX))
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
