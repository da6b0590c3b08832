//! Bootstrap tokens, which are Secrets in `kube-system`. They are read by the same rules as Kubernetes reads them.

use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::json::Shape;
use keylet_kube::pki::BootstrapToken;
use keylet_kube::text::percent_encode;
use serde::{Deserialize, Serialize};

use super::secret::SecretValue;
pub use super::token::{NAMED_GROUP, NamePattern, RECOVERY_GROUP, Token, TokenScope};
use crate::client::get_object;

/// The group of kubeadm's tokens, which may enrol a node of any name.
pub const KUBEADM_GROUP: &str = BootstrapToken::KUBEADM_GROUP;

/// The collection that tokens are created in.
pub const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
/// The same collection, with a selector for the tokens.
pub const ALL: &str =
    "/api/v1/namespaces/kube-system/secrets?fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken";
/// The name of a token's Secret is this and the token's id.
pub const NAME_PREFIX: &str = "bootstrap-token-";
const SECRET_TYPE: &str = "bootstrap.kubernetes.io/token";

/// A bootstrap token's Secret, as the API holds it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct TokenSecret {
    pub metadata: ObjectMeta,
    #[serde(rename = "type")]
    kind: String,
    data: TokenData,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct TokenData {
    token_id: SecretValue,
    token_secret: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    expiration: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    description: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    usage_bootstrap_signing: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    usage_bootstrap_authentication: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    auth_extra_groups: SecretValue,
    /// A [`TokenScope`] in JSON.
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    keylet: SecretValue,
}

impl Filtered for TokenSecret {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("type", Shape::ShortText),
        (
            "data",
            Shape::Members(&[
                ("token-id", Shape::ShortText),
                ("token-secret", Shape::All),
                ("expiration", Shape::ShortText),
                ("description", Shape::ShortText),
                ("usage-bootstrap-signing", Shape::ShortText),
                ("usage-bootstrap-authentication", Shape::ShortText),
                ("auth-extra-groups", Shape::All),
                ("keylet", Shape::All),
            ]),
        ),
    ]);
}

impl AsRef<ObjectMeta> for TokenSecret {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl TokenSecret {
    /// The part of the token after its dot.
    pub fn into_token_secret(self) -> SecretValue {
        self.data.token_secret
    }
}

impl From<&TokenSecret> for Token {
    fn from(TokenSecret { metadata, kind, data }: &TokenSecret) -> Self {
        let (id, expiration) = (data.token_id.text().to_string(), data.expiration.text());
        let is_well_formed = BootstrapToken::is_id(&id)
            && metadata.name.strip_prefix(NAME_PREFIX) == Some(&id)
            && kind == SECRET_TYPE
            && !data.token_secret.is_empty();
        Self {
            id: if is_well_formed { id } else { String::new() },
            expires: (!expiration.is_empty()).then(|| parse_timestamp(&expiration).unwrap_or(0)),
            created: metadata.created(),
            signs: *data.usage_bootstrap_signing.text() == "true",
            authenticates: *data.usage_bootstrap_authentication.text() == "true"
                && metadata.deletion_timestamp.is_none(),
            groups: data.auth_extra_groups.text().to_string(),
            description: data.description.text().to_string(),
            scope: TokenScope::from_json(&data.keylet.text()),
            account: None,
            signing_key: None,
        }
    }
}

/// The path of the Secret of the token with this id.
pub fn path(id: &str) -> String {
    format!("{SECRETS}/{NAME_PREFIX}{}", percent_encode(id))
}

/// Gets the Secret of the token with this id.
pub async fn get_secret(client: &mut Client, id: &str) -> Result<Option<TokenSecret>, ApiError> {
    get_object(client, &path(id)).await
}

/// Gets the token with this id.
pub async fn get(client: &mut Client, id: &str) -> Result<Option<Token>, ApiError> {
    Ok(get_secret(client, id).await?.as_ref().map(Token::from))
}

/// Stores `secret` with the properties of `token`, whose own id is ignored. Returns `false` if the id is taken.
pub async fn create(client: &mut Client, secret: &BootstrapToken, token: &Token) -> Result<bool, ApiError> {
    let (id, secret) = secret.as_secret().expose().split_once('.').unwrap_or_default();
    let scope = token.scope.as_ref().map(TokenScope::to_json);
    let flag = |is_set| SecretValue::new(if is_set { "true" } else { "" });
    let data = TokenData {
        token_id: SecretValue::new(id),
        token_secret: SecretValue::new(secret),
        expiration: SecretValue::new(&token.expires.map(timestamp).unwrap_or_default()),
        description: SecretValue::new(&token.description),
        usage_bootstrap_signing: flag(token.signs),
        usage_bootstrap_authentication: flag(token.authenticates),
        auth_extra_groups: SecretValue::new(&token.groups),
        keylet: SecretValue::new(&scope.unwrap_or_default()),
    };
    let metadata = ObjectMeta::named(format!("{NAME_PREFIX}{id}"));
    client.create(SECRETS, &TokenSecret { metadata, kind: SECRET_TYPE.to_owned(), data }).await
}
