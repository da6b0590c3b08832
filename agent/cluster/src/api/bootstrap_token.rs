//! Bootstrap tokens, which are Secrets in `kube-system`. They are read by the same rules as Kubernetes reads them.

use std::fmt::{self, Display};
use std::str::FromStr;

use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::json::{self, Shape};
use keylet_kube::pki::BootstrapToken;
use keylet_kube::text::percent_encode;
use serde::{Deserialize, Serialize};

use super::secret::SecretValue;

/// The group of kubeadm's tokens, which may enrol a node of any name.
pub const KUBEADM_GROUP: &str = BootstrapToken::KUBEADM_GROUP;
/// The group of named tokens, which enrol only the names of their [`TokenScope`].
pub const NAMED_GROUP: &str = "system:bootstrappers:keylet:named";
/// The group of the fleet's recovery tokens.
pub const RECOVERY_GROUP: &str = "system:bootstrappers:keylet:recovery";
/// The groups whose CSRs only keylet's approver may approve.
pub const RESTRICTED_GROUPS: [&str; 2] = [NAMED_GROUP, RECOVERY_GROUP];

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
    /// A [`StoredScope`] in JSON.
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    keylet: SecretValue,
}

/// A [`TokenScope`] as it is stored.
#[derive(Serialize, Deserialize)]
struct StoredScope {
    #[serde(rename = "v")]
    format: u32,
    #[serde(rename = "for")]
    names: String,
    identity: String,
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

/// The properties of a bootstrap token, without its secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Token {
    /// Empty if the Secret is no well-formed token.
    pub id: String,
    /// Unix seconds. It is zero if it cannot be parsed, since Kubernetes takes such a token for expired.
    pub expires: Option<i64>,
    pub signs: bool,
    pub authenticates: bool,
    /// Its extra groups, with commas between them.
    pub groups: String,
    pub description: String,
    pub scope: Option<TokenScope>,
}

/// The names that a named token may enrol, and as which kind of identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenScope {
    pub names: NamePattern,
    pub kind: IdentityKind,
}

/// A box's name with at most one `*`, which matches any text without a dot, so that a box cannot choose a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern(String);

impl From<&TokenSecret> for Token {
    fn from(TokenSecret { metadata, kind, data }: &TokenSecret) -> Self {
        let (id, expiration) = (data.token_id.text().to_string(), data.expiration.text());
        let is_well_formed = BootstrapToken::is_id(&id)
            && metadata.name.strip_prefix(NAME_PREFIX) == Some(&id)
            && kind == SECRET_TYPE
            && !data.token_secret.is_empty();
        let stored = json::from_bytes::<StoredScope>(data.keylet.text().as_bytes());
        let scope = stored.filter(|stored| stored.format == 1).and_then(|stored| {
            Some(TokenScope { names: stored.names.parse().ok()?, kind: stored.identity.parse().ok()? })
        });
        Self {
            id: if is_well_formed { id } else { String::new() },
            expires: (!expiration.is_empty()).then(|| parse_timestamp(&expiration).unwrap_or(0)),
            signs: *data.usage_bootstrap_signing.text() == "true",
            authenticates: *data.usage_bootstrap_authentication.text() == "true",
            groups: data.auth_extra_groups.text().to_string(),
            description: data.description.text().to_string(),
            scope,
        }
    }
}

impl Token {
    /// Whether it is well formed, and has not expired at `now` in Unix seconds.
    pub fn is_valid_at(&self, now: i64) -> bool {
        !self.id.is_empty() && self.expires.is_none_or(|expires| expires > now)
    }

    /// Whether `group` is one of its extra groups.
    pub fn is_in(&self, group: &str) -> bool {
        self.groups.split(',').any(|own| own == group)
    }
}

impl NamePattern {
    /// Whether the whole of `name` matches.
    pub fn matches(&self, name: &NodeName) -> bool {
        let name = name.to_string();
        match self.0.split_once('*') {
            Some((start, end)) => name
                .strip_prefix(start)
                .and_then(|rest| rest.strip_suffix(end))
                .is_some_and(|free| !free.contains('.')),
            None => name == self.0,
        }
    }

    /// The one name that matches, if the pattern has no `*`.
    pub fn single(&self) -> Option<NodeName> {
        self.0.parse().ok()
    }
}

impl FromStr for NamePattern {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let pattern = text.trim().to_ascii_lowercase();
        let example = pattern.replacen('*', "a", 1).parse::<NodeName>();
        example.map(|_| Self(pattern)).map_err(|_| "expected a box's name, with at most one `*` in it")
    }
}

impl Display for NamePattern {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

/// The path of the Secret of the token with this id.
pub fn path(id: &str) -> String {
    format!("{SECRETS}/{NAME_PREFIX}{}", percent_encode(id))
}

/// Gets the Secret of the token with this id.
pub async fn get_secret(client: &mut Client, id: &str) -> Result<Option<TokenSecret>, ApiError> {
    client.get(&path(id)).await
}

/// Gets the token with this id.
pub async fn get(client: &mut Client, id: &str) -> Result<Option<Token>, ApiError> {
    Ok(get_secret(client, id).await?.as_ref().map(Token::from))
}

/// Stores `secret` with the properties of `token`, whose own id is ignored. Returns `false` if the id is taken.
pub async fn create(client: &mut Client, secret: &BootstrapToken, token: &Token) -> Result<bool, ApiError> {
    let (id, secret) = secret.as_secret().expose().split_once('.').unwrap_or_default();
    let scope = token.scope.as_ref().map(|TokenScope { names, kind }| {
        json::to_string(&StoredScope { format: 1, names: names.to_string(), identity: kind.to_string() })
    });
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_matches_whole_names() {
        let matches = |pattern: &str, name: &str| {
            pattern.parse::<NamePattern>().unwrap().matches(&name.parse().unwrap())
        };
        for (pattern, name) in [(" GW-*", "gw-1"), ("gw", "gw"), ("*", "a"), ("a*a", "aa"), ("*.x", "a.x")] {
            assert!(matches(pattern, name), "{pattern} {name}");
        }
        for (pattern, name) in
            [("gw-*", "a-gw-1"), ("gw", "gw-1"), ("a*a", "a"), ("a.b", "a-b"), ("gw-*", "gw-1.example")]
        {
            assert!(!matches(pattern, name), "{pattern} {name}");
        }
        for wrong in ["", "**", "a*b*", "gw-?", "a\"", "gw-{serial}"] {
            assert!(wrong.parse::<NamePattern>().is_err(), "{wrong}");
        }
    }
}
