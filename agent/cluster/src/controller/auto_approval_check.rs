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

use super::stats::Stats;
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

/// The id of one bootstrap token of each role, if there is any.
type Samples = [Option<(TokenRole, String)>; 2];

impl CacheEntry for RestrictedToken {
    type Object = TokenSecret;

    fn from_object(secret: TokenSecret) -> Option<Self> {
        let token = Token::from(&secret);
        TokenRole::ALL.into_iter().find(|role| token.has_role(*role)).map(|role| Self { role })
    }
}

/// Runs the check for ever.
pub async fn run(runner: &ControllerRunner, stats: &Stats) -> Infallible {
    let tokens = Reflector::<RestrictedToken>::new(bootstrap_token::ALL);
    let (mut next_check, mut checked) = (BootTime::default(), Samples::default());
    let pass = async |client: &mut AdminClient| {
        let mut samples = Samples::default();
        tokens.for_each(|name, token| {
            let sample = &mut samples[usize::from(token.role == TokenRole::Recovery)];
            sample
                .get_or_insert_with(|| (token.role, name.rsplit('-').next().unwrap_or_default().to_owned()));
        });
        let now = client.clock().now().boot;
        // The first token of a role is checked at once, and so is the deletion of the last.
        if now >= next_check || samples.iter().zip(&checked).any(|(new, old)| new.is_some() != old.is_some())
        {
            let problems = find_problems(client, &samples).await?;
            stats.is_unsafe.set(Some(!problems.is_empty()));
            for problem in &problems {
                report(client, problem).await?;
            }
            (next_check, checked) = (now + controller::AUTO_APPROVAL_CHECK, samples);
        }
        Ok(Some(controller::SLEEP_MAX))
    };
    runner.run("approver", &[&tokens], pass).await
}

/// Checks the `samples` and one service-account token. All of those are in the same groups.
async fn find_problems(client: &mut AdminClient, samples: &Samples) -> Result<Vec<Problem>, ApiError> {
    let account = account_token::list_if_allowed(client).await?.into_iter().find_map(|token| token.account);
    let bootstrap = samples.iter().flatten().map(|(role, id)| (TokenKind::Bootstrap, *role, id));
    let mut problems = Vec::new();
    for (kind, role, id) in
        bootstrap.chain(account.iter().map(|it| (TokenKind::ServiceAccount, it.role, &it.id)))
    {
        match safety::ensure_not_auto_approved(client, kind, role, id).await {
            Ok(()) => {}
            Err(AdminError::Other(problem)) => problems.push(problem),
            Err(AdminError::Api(error)) => return Err(error),
        }
    }
    if samples.iter().any(Option::is_some) {
        problems.extend(safety::find_unsafe(client).await?);
    }
    Ok(problems)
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
