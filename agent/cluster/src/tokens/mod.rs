//! `keylet token`, which creates, lists and deletes tokens, the fleet's recovery token among them.
//!
//! They are bootstrap tokens, except that `--for` and recovery use service-account tokens where [`safety`] says that
//! a bootstrap token would go round keylet's rules, or where the API server accepts none.

mod issue;
mod join_instructions;
pub mod recovery;
pub mod safety;

use std::time::Duration;

use keylet_kube::api::{ApiError, recovery_token};
use keylet_kube::identity::IdentityKind;
use keylet_kube::pki::{BootstrapToken, EnrolmentToken, TokenRole};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::secret::Secret;
use keylet_kube::transport::url::ServerUrl;

pub use self::issue::{generate, left_behind};
use self::join_instructions::JoinInstructions;
use self::safety::TokenKind;
use crate::api::bootstrap_token::{self, TokenSecret};
use crate::api::token::{Token, TokenScope};
use crate::api::{account_token, record, token_store};
use crate::client::{AdminClient, AdminError};
use crate::distribution::Distribution;
use crate::fleet;

/// How [`create`] is to make a token.
pub struct CreateOptions {
    /// The bootstrap token to store, if the administrator chose one.
    pub chosen: Option<BootstrapToken>,
    /// How long the token lasts. Zero is for ever.
    pub ttl: Duration,
    pub printout: Printout,
    /// Check everything, but store nothing.
    pub dry_run: bool,
}

/// The form in which a new token is printed. `server` replaces the address in the administrator's kubeconfig.
pub enum Printout {
    Token,
    JoinCommand { server: Option<ServerUrl> },
    BootstrapKubeconfig { server: Option<ServerUrl> },
}

/// A token that [`create`] has made.
pub struct Created {
    pub id: String,
    /// The token in the form that was asked for.
    pub printout: Secret,
}

/// Makes a token with the properties of `token`.
pub async fn create(
    client: &mut AdminClient,
    mut token: Token,
    options: CreateOptions,
) -> Result<Created, AdminError> {
    // All that can fail comes before the token is stored, so that none is left behind that nobody has seen.
    let distribution = Distribution::detect(client).await?;
    let instructions = match &options.printout {
        Printout::JoinCommand { server } | Printout::BootstrapKubeconfig { server } => {
            Some(JoinInstructions::load(client, server.clone()).await?)
        }
        Printout::Token => None,
    };
    // The expiry is in the cluster's time, which the client has learned from the reply above.
    token.expires = (!options.ttl.is_zero()).then(|| (client.clock().now().cluster + options.ttl).seconds());
    let scope = token.scope.as_ref();
    if distribution.has_supervisor() && scope.is_none_or(|scope| scope.kind == IdentityKind::Node) {
        log::warn!(
            "the supervisor of {distribution} signs further certificates for any node, which `keylet fleet retire` \
             cannot stop: unless the box must be a node, give --for and --identity device"
        );
    }
    let secret = match scope {
        Some(scope) => create_named(client, distribution, scope, &token, &options).await?,
        None => {
            store_unless_dry(client, options.chosen.clone().map_or_else(generate, Ok)?, &token, &options)
                .await?
        }
    };
    let printout = match (&options.printout, instructions) {
        (Printout::JoinCommand { .. }, Some(instructions)) => {
            instructions.command(client, &secret, scope).await
        }
        (_, Some(instructions)) => instructions.kubeconfig(&secret, scope),
        (_, None) => Secret::new(format!("{}\n", secret.as_secret().expose())),
    };
    Ok(Created { id: secret.id().to_owned(), printout })
}

/// Makes a `--for` token, unless it would be unsafe or useless in this cluster.
async fn create_named(
    client: &mut AdminClient,
    distribution: Distribution,
    scope: &TokenScope,
    token: &Token,
    options: &CreateOptions,
) -> Result<EnrolmentToken, AdminError> {
    let kind = TokenKind::safe_on(distribution);
    if kind == TokenKind::ServiceAccount {
        if options.chosen.is_some() {
            let cause =
                format_args!("on {distribution} a bootstrap token can enrol any name, whatever --for says");
            let remedy = "leave TOKEN out, and keylet makes a service-account token";
            return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
        }
        safety::warn_of_unsafe(client).await;
    }
    fleet::ensure_prepared(client).await?;
    warn_if_taken(client, scope).await?;
    if options.chosen.is_none() && !options.dry_run {
        return issue::issue(client, kind, TokenRole::Named, token).await;
    }
    let secret = options.chosen.clone().map_or_else(generate, Ok)?;
    safety::ensure_not_auto_approved(client, kind, TokenRole::Named, secret.id()).await?;
    if kind == TokenKind::ServiceAccount {
        issue::ensure_accounts_prepared(client).await?;
        log::info!("without --dry-run this is a service-account token, which only the server can make");
    }
    store_unless_dry(client, secret, token, options).await
}

async fn store_unless_dry(
    client: &mut AdminClient,
    secret: BootstrapToken,
    token: &Token,
    options: &CreateOptions,
) -> Result<EnrolmentToken, AdminError> {
    if options.dry_run {
        return Ok(EnrolmentToken::Bootstrap(secret));
    }
    issue::store_bootstrap(client, secret, token).await
}

/// Warns if `scope` is one name, and that is taken.
async fn warn_if_taken(client: &mut AdminClient, scope: &TokenScope) -> Result<(), ApiError> {
    let Some(name) = scope.names.single() else { return Ok(()) };
    let usage = fleet::name_usage(client, &name).await?;
    if usage.is_kubelet {
        log::warn!("the name {name} is in use by a kubelet, and will not be enrolled: choose another");
    } else if usage.is_in_use
        || record::get(client, &name).await?.is_some_and(|it| it.is_retired || !it.awaits_enrolment)
    {
        log::warn!(
            "the name {name} is in use, and is not enrolled again before `keylet fleet forget {name}`"
        );
    }
    Ok(())
}

/// Every well-formed token. Any other Secret of the bootstrap tokens' type is logged, and so are unsafe tokens.
pub async fn list(client: &mut AdminClient) -> Result<Vec<Token>, ApiError> {
    let mut tokens = Vec::new();
    let keep = |secret: TokenSecret| match Token::from(&secret) {
        token if token.id.is_empty() => log::warn!("the Secret {} is no valid token", secret.metadata.name),
        token => tokens.push(token),
    };
    client.list(bootstrap_token::ALL, keep).await?;
    match account_token::list(client).await {
        Err(error) if error.is_status(403) => log::warn!("service-account tokens are not listed: {error}"),
        listed => tokens.extend(listed?),
    }
    safety::warn_of_unsafe(client).await;
    Ok(tokens)
}

/// Deletes a token. For a recovery token, it first warns of each box that depends on it.
pub async fn delete(client: &mut AdminClient, id: &str) -> Result<(), AdminError> {
    let Some((token, path)) = token_store::find(client, id).await? else {
        let cause = format_args!("there is no token with the id {id}");
        return Err(Problem::new(Reason::NotFound, cause, "see `keylet token list`").into());
    };
    if token.has_role(TokenRole::Recovery) {
        for (name, _) in
            recovery::holders(client).await?.iter().filter(|(_, held)| held.as_deref() == Some(id))
        {
            log::warn!("{name} has this recovery token, and cannot recover until it has fetched another");
        }
        if recovery_token::get(client).await?.is_some_and(|current| current.id() == id) {
            log::warn!(
                "this is the fleet's present recovery token: make the next with `keylet token rotate`"
            );
        }
    }
    client.delete(&path, None).await?;
    Ok(())
}
