//! Making, listing and deleting bootstrap tokens.

pub mod invitation;
pub mod recovery;

use keylet_kube::api::bootstrap_token::{self, NAMED_GROUP, RECOVERY_GROUP, Token};
use keylet_kube::api::{ApiError, Client, access_review, object, registry};
use keylet_kube::pki::BootstrapToken;
use keylet_kube::problem::{Problem, Reason};

use super::{AdminError, fleet};

pub fn generate() -> Result<BootstrapToken, Problem> {
    BootstrapToken::generate().map_err(|error| Problem::system("make a token", std::io::Error::other(error)))
}

/// Whether the cluster is fit for such a token.
pub async fn check(client: &mut Client, id: &str, token: &Token) -> Result<(), AdminError> {
    for group in [NAMED_GROUP, RECOVERY_GROUP].into_iter().filter(|group| token.is_in(group)) {
        ensure_confined(client, id, group).await?;
    }
    if let Some(scope) = &token.scope {
        fleet::ensure_prepared(client).await?;
        if let Some(name) = scope.names.single() {
            let usage = fleet::name_usage(client, &name).await?;
            if usage.is_kubelet {
                log::warn!(
                    "the name {name} is in use by a kubelet, and will not be enrolled: choose another"
                );
            } else if usage.is_in_use || registry::get(client, &name).await?.is_some() {
                log::warn!(
                    "the name {name} is in use, and is not enrolled again before `keylet fleet forget {name}`"
                );
            }
        }
    }
    Ok(())
}

pub async fn store(client: &mut Client, secret: &BootstrapToken, token: &Token) -> Result<(), AdminError> {
    if bootstrap_token::create(client, secret, token).await? {
        return Ok(());
    }
    let cause = format_args!("a token with the id {} exists already", secret.id());
    Err(Problem::new(Reason::Conflict, cause, "delete that one, or choose another").into())
}

/// A token that only keylet's approver is meant to answer must get nothing from the stock one.
pub async fn ensure_confined(client: &mut Client, id: &str, group: &str) -> Result<(), AdminError> {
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

pub async fn list(client: &mut Client) -> Result<Vec<Token>, ApiError> {
    let mut tokens = Vec::new();
    let mut keep = |secret: &_| match Token::from_node(secret) {
        token if token.id.is_empty() => {
            log::warn!("the Secret {} is no valid token", object::metadata(secret, "name"))
        }
        token => tokens.push(token),
    };
    object::list(client, bootstrap_token::ALL, bootstrap_token::SHAPE, &mut keep).await?;
    Ok(tokens)
}

pub async fn delete(client: &mut Client, id: &str) -> Result<(), AdminError> {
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
        if registry::recovery_token(client).await?.is_some_and(|current| current.id() == id) {
            log::warn!(
                "this is the fleet's present recovery token: make the next with `keylet token rotate`"
            );
        }
    }
    object::delete(client, &bootstrap_token::path(id), None).await?;
    Ok(())
}
