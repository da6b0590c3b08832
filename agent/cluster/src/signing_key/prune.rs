//! `keylet signing-key prune`: drops old public keys, which ends every token that they signed.

use keylet_kube::api::ApiError;
use keylet_kube::pki::TokenRole;
use keylet_kube::problem::{Problem, Reason};

use super::manager::{self, TokenSecret};
use super::public_key;
use super::readiness::check_servers;
use super::server::{self, Query};
use super::state::KeyState;
use crate::api::account_token;
use crate::api::token::Token;
use crate::rollout::roster::Roster;
use crate::tokens::recovery;
use crate::{AdminClient, AdminError};

const TOKEN_SECRETS: &str = "/api/v1/secrets?fieldSelector=type%3Dkubernetes.io/service-account-token";

/// Drops the key with the id `only`, or else every old key. Returns the message for the administrator.
///
/// `confirm` is given a description of the tokens that this ends, and may refuse.
pub async fn prune(
    client: &mut AdminClient,
    only: Option<&str>,
    confirm: &dyn Fn(&str) -> Result<(), Problem>,
) -> Result<&'static str, AdminError> {
    let mut state = KeyState::load(client).await?;
    state.require_set_up()?;
    let ids = choose_old_keys(&state, only)?;
    if ids.is_empty() {
        return Ok("there is no old key");
    }
    require_unused(client, &state, &ids).await?;
    confirm(&describe_ended_tokens(client, &ids).await?)?;
    // Check again, since a person may have taken hours to answer.
    state = KeyState::load(client).await?;
    require_unused(client, &state, &ids).await?;
    state.published.retain(|key| !ids.contains(&key.id));
    state.pruned.extend(ids);
    state.store_public_keys(client).await?;
    Ok("pruned; it takes effect as `keylet signing-key sync` runs on each control-plane host")
}

/// The ids of the published keys that are neither current nor next, or of the one among them that is `only`.
fn choose_old_keys(state: &KeyState, only: Option<&str>) -> Result<Vec<String>, Problem> {
    let live = [state.current_public(), state.next_public()];
    let old = state.published.iter().filter(|key| !live.iter().flatten().any(|live| live == *key));
    let ids: Vec<_> = old.map(|key| key.id.clone()).filter(|id| only.is_none_or(|only| only == id)).collect();
    match only {
        Some(id) if ids.is_empty() => Err(Problem::new(
            Reason::NotFound,
            format_args!("{id} is not an old key"),
            "see `keylet signing-key status`; the current and the next key cannot be pruned",
        )),
        _ => Ok(ids),
    }
}

/// Fails unless every server, and the controller manager, is seen to sign with some other key than these,
/// and no box needs them to recover.
async fn require_unused(
    client: &mut AdminClient,
    state: &KeyState,
    ids: &[String],
) -> Result<(), AdminError> {
    let roster = Roster::load(client).await?;
    let servers = server::ask_all(client, &roster, Query::AcceptedKeysAndSigner).await;
    let readiness = check_servers(state, &roster, &servers, |keys| {
        ids.contains(&keys.signs_with).then_some("it signs with that key")
    });
    let remedy = "finish the rotation first; see `keylet signing-key status`";
    readiness.require("an old key may still be in use", remedy)?;
    let manager = manager::ask(client).await?.check(|id| ids.iter().any(|old| old == id));
    manager.require("an old key may still be in use", manager::RESTART)?;
    let tokens = own_tokens_signed_by(client, ids).await?;
    let for_recovery = tokens.iter().filter(|token| token.has_role(TokenRole::Recovery));
    recovery::require_replaced(client, &for_recovery.map(|token| token.id.as_str()).collect::<Vec<_>>()).await
}

/// The valid service-account tokens of `keylet token` that one of these keys signed, or that name no key.
async fn own_tokens_signed_by(client: &mut AdminClient, ids: &[String]) -> Result<Vec<Token>, ApiError> {
    let mut tokens = account_token::list(client).await?;
    let now = client.clock().now().cluster.seconds();
    tokens.retain(|token| {
        token.is_valid_at(now) && token.signing_key.as_ref().is_none_or(|key| ids.contains(key))
    });
    Ok(tokens)
}

/// Lists keylet's tokens and those in Secrets that these keys signed. Other bound tokens leave no trace to name.
async fn describe_ended_tokens(client: &mut AdminClient, ids: &[String]) -> Result<String, AdminError> {
    let mut text = format!(
        "This ends every token signed with {}:\n  bound tokens minted before the servers switched keys, however \
         long they were to last (kubelets and keylet renew theirs within a day)\n",
        ids.join(" or ")
    );
    for token in own_tokens_signed_by(client, ids).await? {
        let purpose = token.scope.map_or("recovery".to_owned(), |scope| scope.names.to_string());
        text += &format!("  keylet's token {}, for {purpose}\n", token.id);
    }
    let describe = |TokenSecret { metadata, data }| {
        let token = data.token.text();
        let note = match public_key::signer_id(&token) {
            Some(id) if ids.contains(&id) => "",
            None if !token.is_empty() => " (perhaps: it names no key)",
            _ => return,
        };
        text += &format!("  the token in Secret {}/{}{note}\n", metadata.namespace, metadata.name);
    };
    client.list(TOKEN_SECRETS, describe).await?;
    Ok(text)
}
