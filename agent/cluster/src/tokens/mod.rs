//! `keylet token`, which creates, lists and deletes bootstrap tokens, the fleet's recovery token among them.

mod join_instructions;
pub mod recovery;

use std::time::Duration;

use keylet_kube::api::{ApiError, access_review, recovery_token};
use keylet_kube::pki::BootstrapToken;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::secret::Secret;
use keylet_kube::transport::url::ServerUrl;

use self::join_instructions::JoinInstructions;
use crate::api::bootstrap_token::{self, RECOVERY_GROUP, RESTRICTED_GROUPS, Token, TokenSecret};
use crate::api::record;
use crate::client::{AdminClient, AdminError};
use crate::fleet;

/// How [`create`] is to make a token.
pub struct CreateOptions {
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

/// A random token, which is not stored anywhere.
pub fn generate() -> Result<BootstrapToken, Problem> {
    BootstrapToken::generate().map_err(|error| Problem::system("make a token", std::io::Error::other(error)))
}

/// Stores `secret` as a token with the properties of `token`, and returns what to print.
pub async fn create(
    client: &mut AdminClient,
    secret: &BootstrapToken,
    mut token: Token,
    options: CreateOptions,
) -> Result<Secret, AdminError> {
    // The token is stored last, so that a failure leaves none behind that nobody has seen.
    let scope = token.scope.as_ref();
    let printout = match options.printout {
        Printout::JoinCommand { server } => {
            JoinInstructions::load(client, server).await?.command(client, secret, scope).await
        }
        Printout::BootstrapKubeconfig { server } => {
            JoinInstructions::load(client, server).await?.kubeconfig(secret, scope)
        }
        Printout::Token => {
            // The expiry is in the cluster's time, which the client learns from any reply.
            client.authenticate("").await?;
            Secret::new(format!("{}\n", secret.as_secret().expose()))
        }
    };
    token.expires = (!options.ttl.is_zero()).then(|| (client.clock().now().cluster + options.ttl).seconds());
    check_cluster(client, secret.id(), &token).await?;
    if !options.dry_run {
        store(client, secret, &token).await?;
    }
    Ok(printout)
}

/// Fails if such a token would be unsafe or useless in this cluster, and warns if its one name is taken.
async fn check_cluster(client: &mut AdminClient, id: &str, token: &Token) -> Result<(), AdminError> {
    for group in RESTRICTED_GROUPS.into_iter().filter(|group| token.is_in(group)) {
        ensure_not_auto_approved(client, id, group).await?;
    }
    if let Some(scope) = &token.scope {
        fleet::ensure_prepared(client).await?;
        if let Some(name) = scope.names.single() {
            let usage = fleet::name_usage(client, &name).await?;
            if usage.is_kubelet {
                log::warn!(
                    "the name {name} is in use by a kubelet, and will not be enrolled: choose another"
                );
            } else if usage.is_in_use || record::get(client, &name).await?.is_some() {
                log::warn!(
                    "the name {name} is in use, and is not enrolled again before `keylet fleet forget {name}`"
                );
            }
        }
    }
    Ok(())
}

async fn store(client: &mut AdminClient, secret: &BootstrapToken, token: &Token) -> Result<(), AdminError> {
    if bootstrap_token::create(client, secret, token).await? {
        return Ok(());
    }
    let cause = format_args!("a token with the id {} exists already", secret.id());
    Err(Problem::new(Reason::Conflict, cause, "delete that one, or choose another").into())
}

/// Fails if kube-controller-manager would approve the CSRs of a token in one of the [`RESTRICTED_GROUPS`].
pub async fn ensure_not_auto_approved(
    client: &mut AdminClient,
    id: &str,
    group: &str,
) -> Result<(), AdminError> {
    if !access_review::is_auto_approved(client, id, group).await? {
        return Ok(());
    }
    Err(Problem::new(
        Reason::NotSafe,
        format_args!("this cluster approves any node name for a token in {group}"),
        "bind certificatesigningrequests/nodeclient only to the groups that need it, not to system:bootstrappers",
    )
    .into())
}

/// Every well-formed token. Any other Secret of the tokens' type is logged.
pub async fn list(client: &mut AdminClient) -> Result<Vec<Token>, ApiError> {
    let mut tokens = Vec::new();
    let keep = |secret: TokenSecret| match Token::from(&secret) {
        token if token.id.is_empty() => log::warn!("the Secret {} is no valid token", secret.metadata.name),
        token => tokens.push(token),
    };
    client.list(bootstrap_token::ALL, keep).await?;
    Ok(tokens)
}

/// Deletes a token. For a recovery token, it first warns of each box that depends on it.
pub async fn delete(client: &mut AdminClient, id: &str) -> Result<(), AdminError> {
    let Some(token) = bootstrap_token::get(client, id).await? else {
        let cause = format_args!("there is no token with the id {id}");
        return Err(Problem::new(Reason::NotFound, cause, "see `keylet token list`").into());
    };
    if token.is_in(RECOVERY_GROUP) {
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
    client.delete(&bootstrap_token::path(id), None).await?;
    Ok(())
}
