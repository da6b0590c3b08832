//! keylet's service-account tokens. Each is a ServiceAccount, whose annotations hold the token's properties.
//!
//! The token itself comes from the TokenRequest API and is not stored here. It ends with its account.

use std::collections::BTreeMap;
use std::time::Duration;

use keylet_core::limits::controller::{ACCOUNT_TOKEN_MAX, ACCOUNT_TOKEN_MIN};
use keylet_kube::api::token_request::{self, TokenRequest};
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta, list_watch};
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::json::{JsonError, Shape};
use keylet_kube::pki::{EnrolmentToken, TokenAccount};
use serde::{Deserialize, Serialize};

use super::manifest::{Kind, Manifest};
use super::token::{Token, TokenScope};
use crate::client::get_object;

/// The collection of the accounts.
pub const ALL: &str = "/api/v1/namespaces/keylet-tokens/serviceaccounts";

const EXPIRATION: &str = "keylet/expiration";
const DESCRIPTION: &str = "keylet/description";
const SCOPE: &str = "keylet/scope";
const SIGNING_KEY: &str = "keylet/signing-key";

/// A token's ServiceAccount as the API holds it, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ServiceAccount {
    metadata: ObjectMeta,
}

impl Filtered for ServiceAccount {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "metadata",
        Shape::Members(&[
            ("name", Shape::ShortText),
            ("creationTimestamp", Shape::ShortText),
            ("deletionTimestamp", Shape::ShortText),
            (
                "annotations",
                Shape::Members(&[
                    (EXPIRATION, Shape::ShortText),
                    (DESCRIPTION, Shape::ShortText),
                    (SCOPE, Shape::All),
                    (SIGNING_KEY, Shape::ShortText),
                ]),
            ),
        ]),
    )]);
}

impl ServiceAccount {
    /// `None` for an account that is no token's, such as the namespace's `default`.
    fn into_token(self) -> Option<Token> {
        let created = self.metadata.created();
        let (account, mut notes) = (TokenAccount::of_name(&self.metadata.name)?, self.metadata.annotations);
        Some(Token {
            id: account.id.clone(),
            expires: notes.get(EXPIRATION).map(|text| parse_timestamp(text).unwrap_or(0)),
            created,
            signs: false,
            authenticates: self.metadata.deletion_timestamp.is_none(),
            groups: TokenAccount::GROUP.to_owned(),
            description: notes.remove(DESCRIPTION).unwrap_or_default(),
            scope: notes.get(SCOPE).and_then(|text| TokenScope::from_json(text)),
            account: Some(account),
            signing_key: notes.remove(SIGNING_KEY),
        })
    }
}

/// The path of an account.
pub fn path(account: &TokenAccount) -> String {
    format!("{ALL}/{account}")
}

/// Gets the token of this account.
pub async fn get(client: &mut Client, account: &TokenAccount) -> Result<Option<Token>, ApiError> {
    Ok(get_object(client, &path(account)).await?.and_then(ServiceAccount::into_token))
}

/// Every service-account token of keylet's.
pub async fn list(client: &mut Client) -> Result<Vec<Token>, ApiError> {
    let mut tokens = Vec::new();
    list_watch::list(client, ALL, |account: ServiceAccount| tokens.extend(account.into_token())).await?;
    Ok(tokens)
}

/// As [`list`], for the controller. The `cluster init` that lets it list also creates the namespace, so until then
/// there are none.
pub async fn list_if_allowed(client: &mut Client) -> Result<Vec<Token>, ApiError> {
    match list(client).await {
        Err(error) if error.is_status(403) => Ok(Vec::new()),
        listed => listed,
    }
}

/// Creates `account` with the properties of `token`. It is a 409 if the account exists.
pub async fn create(client: &mut Client, account: &TokenAccount, token: &Token) -> Result<(), ApiError> {
    let mut new = Manifest::new(Kind::ServiceAccount, Some(TokenAccount::NAMESPACE), &account.to_string());
    new.metadata.annotations = annotations(token);
    client.create_new(ALL, &new).await
}

/// Brings the annotations of `account` into line with `token`.
pub async fn update(client: &mut Client, account: &TokenAccount, token: &Token) -> Result<(), ApiError> {
    let metadata = ObjectMeta { annotations: annotations(token), ..ObjectMeta::default() };
    client.patch(&path(account), &ServiceAccount { metadata }).await
}

/// Requests a token of `account` for the API server's own audience, to last for `life` or else for ever.
///
/// The server may grant less, as `--service-account-max-token-expiration` tells it.
pub async fn request(
    client: &mut Client,
    account: &TokenAccount,
    life: Option<Duration>,
) -> Result<EnrolmentToken, ApiError> {
    let life = life.unwrap_or(ACCOUNT_TOKEN_MAX).clamp(ACCOUNT_TOKEN_MIN, ACCOUNT_TOKEN_MAX);
    let request = TokenRequest {
        namespace: TokenAccount::NAMESPACE.parse().map_err(|_| JsonError::Unexpected)?,
        account: account.to_string().parse().map_err(|_| JsonError::Unexpected)?,
        audiences: Vec::new(),
        expiration_seconds: life.as_secs().try_into().unwrap_or(u32::MAX),
    };
    let jwt = token_request::create(client, &request).await?;
    Ok(jwt.expose().parse().map_err(|_| JsonError::Unexpected)?)
}

fn annotations(token: &Token) -> BTreeMap<String, String> {
    let all = [
        (EXPIRATION, token.expires.map(timestamp)),
        (DESCRIPTION, Some(token.description.clone()).filter(|text| !text.is_empty())),
        (SCOPE, token.scope.as_ref().map(TokenScope::to_json)),
        (SIGNING_KEY, token.signing_key.clone()),
    ];
    all.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect()
}
