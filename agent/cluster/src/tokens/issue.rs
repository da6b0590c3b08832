//! Making a token in the cluster, of the kind that is safe and that works there.

use std::time::Duration;

use keylet_core::limits::controller;
use keylet_kube::api::Client;
use keylet_kube::calendar::timestamp;
use keylet_kube::credential::Credential;
use keylet_kube::jwt::{Claims, Header};
use keylet_kube::pki::{BootstrapToken, EnrolmentToken, TokenAccount, TokenRole};
use keylet_kube::problem::{Problem, Reason};

use super::safety::{TokenKind, ensure_not_auto_approved};
use crate::api::manifest::{Kind, Manifest};
use crate::api::token::Token;
use crate::api::{account_token, bootstrap_token, grant};
use crate::client::{AdminClient, AdminError, explain};

/// A random bootstrap token, which is not stored anywhere.
pub fn generate() -> Result<BootstrapToken, Problem> {
    BootstrapToken::generate().map_err(|error| Problem::system("make a token", std::io::Error::other(error)))
}

/// Adds to `problem`, which kept the token `id` from being printed, how to delete that token.
pub fn left_behind(problem: Problem, id: &str) -> Problem {
    let remedy =
        format_args!("{}; if the token {id} was stored, run `keylet token delete {id}`", problem.remedy);
    Problem::new(problem.reason, &problem.message, remedy)
}

/// Makes one of keylet's own tokens, with the properties of `token`.
///
/// It is of `kind`, except that a service-account token replaces a bootstrap token that the server does not accept.
pub(super) async fn issue(
    client: &mut AdminClient,
    kind: TokenKind,
    role: TokenRole,
    token: &Token,
) -> Result<EnrolmentToken, AdminError> {
    if kind == TokenKind::ServiceAccount {
        return store_account(client, role, token).await;
    }
    let secret = generate()?;
    ensure_not_auto_approved(client, kind, role, secret.id()).await?;
    let bootstrap = store_bootstrap(client, secret, token).await?;
    if becomes_accepted(client, &bootstrap).await {
        return Ok(bootstrap);
    }
    // Nothing in the API says whether bootstrap tokens are on. A proxy that takes only its own credentials refuses
    // both kinds, and a server whose cache was slow accepts both by now.
    let account = match store_account(client, role, token).await {
        Ok(account) => account,
        Err(error) => {
            let problem = match error {
                AdminError::Api(error) => explain(&error, client),
                AdminError::Other(problem) => problem,
            };
            if is_accepted(client, &bootstrap).await {
                return Ok(bootstrap);
            }
            discard(client, &bootstrap).await;
            let cause =
                format_args!("the server did not accept a new bootstrap token, and {}", problem.message);
            return Err(Problem::new(problem.reason, cause, &problem.remedy).into());
        }
    };
    let needs_account = is_accepted(client, &account).await && !is_accepted(client, &bootstrap).await;
    let (kept, spare) = if needs_account { (account, bootstrap) } else { (bootstrap, account) };
    if needs_account {
        log::info!("the server accepts no bootstrap tokens, so this is a service-account token");
    } else if !is_accepted(client, &kept).await {
        log::warn!("the server was not seen to accept the new token: try it before a box depends on it");
    }
    discard(client, &spare).await;
    Ok(kept)
}

/// Stores `secret` as a bootstrap token with the properties of `token`.
pub(super) async fn store_bootstrap(
    client: &mut AdminClient,
    secret: BootstrapToken,
    token: &Token,
) -> Result<EnrolmentToken, AdminError> {
    // This names the token even if the command is killed, or nothing reads its output.
    log::info!("storing the token {}", secret.id());
    let created = bootstrap_token::create(client, &secret, token).await;
    if created.map_err(|error| left_behind(explain(&error, client), secret.id()))? {
        return Ok(EnrolmentToken::Bootstrap(secret));
    }
    let cause = format_args!("a token with the id {} exists already", secret.id());
    Err(Problem::new(Reason::Conflict, cause, "delete that one, or choose another").into())
}

/// Creates a ServiceAccount with the properties of `token`, and returns a token for it.
async fn store_account(
    client: &mut AdminClient,
    role: TokenRole,
    token: &Token,
) -> Result<EnrolmentToken, AdminError> {
    let account = TokenAccount { role, id: generate()?.id().to_owned() };
    ensure_not_auto_approved(client, TokenKind::ServiceAccount, role, &account.id).await?;
    ensure_accounts_prepared(client).await?;
    log::info!("storing the token {}", account.id);
    let created = account_token::create(client, &account, token).await;
    created.map_err(|error| left_behind(explain(&error, client), &account.id))?;
    let requested = request_for_account(client, &account, token.clone()).await;
    if requested.is_err() {
        delete_unused(client, &account.id, &account_token::path(&account)).await;
    }
    requested
}

/// Fails if `cluster init` has not yet given service-account tokens their rights. It passes for a user who may not look.
pub(super) async fn ensure_accounts_prepared(client: &mut AdminClient) -> Result<(), AdminError> {
    let binding = Manifest::new(Kind::ClusterRoleBinding, None, grant::TOKENS_ROLE);
    match client.resource_version(&binding.path()).await {
        Ok(None) => {
            let cause = "this cluster needs service-account tokens, and is not prepared for them";
            let remedy = "run `keylet cluster init`, and upgrade `keylet controller` to this version";
            Err(Problem::new(Reason::NotFound, cause, remedy).into())
        }
        Err(error) if !error.is_status(403) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Requests the token of a new account, and records on the account which key signed it and when it ends.
async fn request_for_account(
    client: &mut AdminClient,
    account: &TokenAccount,
    mut token: Token,
) -> Result<EnrolmentToken, AdminError> {
    let now = client.clock().now().cluster.seconds();
    let life = token.expires.map(|end| Duration::from_secs(end.saturating_sub(now).try_into().unwrap_or(0)));
    let issued = account_token::request(client, account, life).await?;
    let jwt = issued.as_secret().expose().as_bytes();
    token.signing_key = Header::of(jwt).and_then(|header| header.key_id);
    if let Some(end) = Claims::of(jwt).and_then(|claims| early_end(&claims, life)) {
        let cause = format!("this cluster ends a service-account token made now at {}", timestamp(end));
        if account.role == TokenRole::Recovery {
            let remedy = "a recovery token must outlast any box's outage: run the API servers without \
                          --service-account-max-token-expiration";
            return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
        }
        log::warn!("{cause}, which is sooner than --ttl asks");
        token.expires = Some(end);
    }
    account_token::update(client, account, &token).await?;
    Ok(issued)
}

/// When a token ends, if the server gave it less than `life`, which is `None` for ever.
fn early_end(claims: &Claims, life: Option<Duration>) -> Option<i64> {
    let (start, end) = (claims.issued_at?, claims.expires_at?);
    let asked = life.unwrap_or(Duration::MAX).min(controller::ACCOUNT_TOKEN_MAX);
    (end.abs_diff(start) < asked.as_secs()).then_some(end)
}

/// Deletes a token that nobody has seen. A failure is only logged, since nobody can use the token.
pub(super) async fn discard(client: &mut AdminClient, token: &EnrolmentToken) {
    let path = match token {
        EnrolmentToken::Bootstrap(token) => bootstrap_token::path(token.id()),
        EnrolmentToken::ServiceAccount { account, .. } => account_token::path(account),
    };
    delete_unused(client, token.id(), &path).await;
}

async fn delete_unused(client: &mut AdminClient, id: &str, path: &str) {
    if let Err(error) = client.delete(path, None).await {
        log::warn!("the unused token {id} is left, so run `keylet token delete {id}`: {error}");
    }
}

/// Whether the server accepts a new token within the time that its cache takes to learn of it.
async fn becomes_accepted(client: &AdminClient, token: &EnrolmentToken) -> bool {
    let deadline = client.clock().now().boot + controller::CACHE_LAG;
    while !is_accepted(client, token).await {
        if client.clock().now().boot >= deadline {
            return false;
        }
        client.clock().sleep(controller::CACHE_POLL).await;
    }
    true
}

/// A request that fails for another reason, such as a balancer's 502, is no sign that the token works.
async fn is_accepted(client: &AdminClient, token: &EnrolmentToken) -> bool {
    let mut trial = Client::new(client.dialer(), client.endpoint.clone(), Credential::from(token));
    trial.authenticate("").await.is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_ends_early_only_if_it_got_less_than_was_asked() {
        let century = controller::ACCOUNT_TOKEN_MAX.as_secs() as i64;
        for (granted, asked, is_early) in [
            (3600, Some(3600), false),
            (600, Some(5), false),
            (3600, Some(3601), true),
            (3600, None, true),
            (century, None, false),
            (century, Some(u64::MAX), false),
        ] {
            let claims = Claims { issued_at: Some(7), expires_at: Some(7 + granted), ..Claims::default() };
            let end = early_end(&claims, asked.map(Duration::from_secs));
            assert_eq!(end, is_early.then_some(7 + granted), "{granted} of {asked:?}");
        }
    }
}
