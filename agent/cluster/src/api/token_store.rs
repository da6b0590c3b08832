//! Finding a token by its id, whether it is a bootstrap token or a service-account token.

use keylet_kube::api::{ApiError, Client};
use keylet_kube::pki::{BootstrapToken, TokenAccount, TokenRole};

use super::token::Token;
use super::{account_token, bootstrap_token};

/// Gets the token with this id, and the path of the object whose deletion ends it.
pub async fn find(client: &mut Client, id: &str) -> Result<Option<(Token, String)>, ApiError> {
    if !BootstrapToken::is_id(id) {
        return Ok(None);
    }
    if let Some(token) = bootstrap_token::get(client, id).await? {
        return Ok(Some((token, bootstrap_token::path(id))));
    }
    for role in TokenRole::ALL {
        let account = TokenAccount { role, id: id.to_owned() };
        if let Some(token) = account_token::get(client, &account).await? {
            return Ok(Some((token, account_token::path(&account))));
        }
    }
    Ok(None)
}

/// Deletes the token with this id, and returns whether there was one.
pub async fn delete(client: &mut Client, id: &str) -> Result<bool, ApiError> {
    match find(client, id).await? {
        Some((_, path)) => client.delete(&path, None).await,
        None => Ok(false),
    }
}
