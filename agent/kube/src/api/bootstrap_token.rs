//! The Secrets that are bootstrap tokens, read as Kubernetes reads them.

use std::fmt::{self, Display};
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use zeroize::Zeroizing;

use super::{ApiError, Client, object};
use crate::calendar::{parse_timestamp, timestamp};
use crate::identity::{IdentityKind, NodeName};
use crate::json::Shape;
use crate::pki::BootstrapToken;
use crate::yaml::{self, Value};

pub const KUBEADM_GROUP: &str = "system:bootstrappers:kubeadm:default-node-token";
/// Of tokens that enrol only certain names. Nothing but keylet's approver answers them.
pub const NAMED_GROUP: &str = "system:bootstrappers:keylet:named";
pub const RECOVERY_GROUP: &str = "system:bootstrappers:keylet:recovery";

const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";
pub const ALL: &str =
    "/api/v1/namespaces/kube-system/secrets?fieldSelector=type%3Dbootstrap.kubernetes.io%2Ftoken";
const TYPE: &str = "bootstrap.kubernetes.io/token";
pub const PREFIX: &str = "bootstrap-token-";

pub const SHAPE: Shape = Shape::Members(&[
    ("metadata", object::IDENTIFIERS),
    ("type", Shape::Message),
    (
        "data",
        Shape::Members(&[
            ("token-id", Shape::Message),
            ("token-secret", Shape::All),
            ("expiration", Shape::Message),
            ("description", Shape::Message),
            ("usage-bootstrap-signing", Shape::Message),
            ("usage-bootstrap-authentication", Shape::Message),
            ("auth-extra-groups", Shape::All),
            ("keylet", Shape::All),
        ]),
    ),
]);

/// All of a token but its secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Token {
    /// Empty if the Secret is no well-formed token.
    pub id: String,
    /// Unix seconds; zero where it cannot be read, which Kubernetes takes for expired.
    pub expires: Option<i64>,
    pub signs: bool,
    pub authenticates: bool,
    /// With commas between them.
    pub groups: String,
    pub description: String,
    pub scope: Option<Scope>,
}

/// Whom a token enrols, and as what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Scope {
    pub names: NamePattern,
    pub kind: IdentityKind,
}

/// A name, in which one `*` may stand for anything but a dot, so that nobody can choose a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern(String);

impl Token {
    pub fn from_node(secret: &Value) -> Self {
        let text = |key| decoded(secret, key).to_string();
        let (id, expiration) = (text("token-id"), text("expiration"));
        let is_sound = BootstrapToken::is_id(&id)
            && object::metadata(secret, "name").strip_prefix(PREFIX) == Some(&id)
            && secret.text_at("type") == Some(TYPE)
            && secret.get("data").text_at("token-secret").is_some_and(|secret| !secret.is_empty());
        let scope = yaml::parse(text("keylet").as_bytes()).ok().and_then(|scope| {
            let (names, kind) =
                (scope.text_at("for")?.parse().ok()?, scope.text_at("identity")?.parse().ok()?);
            (scope.get("v").integer() == Some(1)).then_some(Scope { names, kind })
        });
        Self {
            id: if is_sound { id } else { String::new() },
            expires: (!expiration.is_empty()).then(|| parse_timestamp(&expiration).unwrap_or(0)),
            signs: text("usage-bootstrap-signing") == "true",
            authenticates: text("usage-bootstrap-authentication") == "true",
            groups: text("auth-extra-groups"),
            description: text("description"),
            scope,
        }
    }

    pub fn is_valid_at(&self, now: i64) -> bool {
        !self.id.is_empty() && self.expires.is_none_or(|expires| expires > now)
    }

    pub fn is_in(&self, group: &str) -> bool {
        self.groups.split(',').any(|own| own == group)
    }
}

impl NamePattern {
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

    /// The name, if it stands for just one.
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

pub fn path(id: &str) -> String {
    format!("{SECRETS}/{PREFIX}{}", crate::text::percent_encode(id))
}

pub async fn get_secret(client: &mut Client, id: &str) -> Result<Option<Value>, ApiError> {
    object::get(client, &path(id), SHAPE, limits::OBJECT_BYTES).await
}

pub async fn get(client: &mut Client, id: &str) -> Result<Option<Token>, ApiError> {
    Ok(get_secret(client, id).await?.as_ref().map(Token::from_node))
}

/// Returns `false` if its id is taken. The id is that of `secret`.
pub async fn create(client: &mut Client, secret: &BootstrapToken, token: &Token) -> Result<bool, ApiError> {
    let (id, secret) = secret.as_secret().expose().split_once('.').unwrap_or_default();
    let scope = token
        .scope
        .as_ref()
        .map(|Scope { names, kind }| format!(r#"{{"v":1,"for":"{names}","identity":"{kind}"}}"#));
    let mut data = Value::default();
    for (key, value) in [
        ("token-id", id),
        ("token-secret", secret),
        ("expiration", &token.expires.map(timestamp).unwrap_or_default()),
        ("description", &token.description),
        ("usage-bootstrap-signing", if token.signs { "true" } else { "" }),
        ("usage-bootstrap-authentication", if token.authenticates { "true" } else { "" }),
        ("auth-extra-groups", &token.groups),
        ("keylet", &scope.unwrap_or_default()),
    ] {
        data.set(key, Some(value).filter(|value| !value.is_empty()).into());
    }
    let metadata = Value::map([("name", format!("{PREFIX}{id}").into())]);
    let body = Value::map([("metadata", metadata), ("type", TYPE.into()), ("stringData", data)]);
    object::create(client, SECRETS, &body).await
}

/// One value of any Secret; empty where there is none.
pub fn decoded(secret: &Value, key: &str) -> Zeroizing<String> {
    let bytes = BASE64_STANDARD.decode(secret.get("data").text_at(key).unwrap_or_default());
    Zeroizing::new(String::from_utf8_lossy(&Zeroizing::new(bytes.unwrap_or_default())).into_owned())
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
