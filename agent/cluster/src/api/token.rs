//! The properties of a token, whether it is stored as a bootstrap token or as a ServiceAccount.

use std::fmt::{self, Display};
use std::str::FromStr;

use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::json;
use keylet_kube::pki::{TokenAccount, TokenRole};
use serde::{Deserialize, Serialize};

/// The group of named tokens, which enrol only the names of their [`TokenScope`].
pub const NAMED_GROUP: &str = "system:bootstrappers:keylet:named";
/// The group of the fleet's recovery tokens.
pub const RECOVERY_GROUP: &str = "system:bootstrappers:keylet:recovery";

/// The properties of a token, without its secret.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Token {
    /// Empty if the object is no well-formed token.
    pub id: String,
    /// Unix seconds. It is zero if it cannot be parsed, since Kubernetes takes such a token for expired.
    pub expires: Option<i64>,
    /// Unix seconds. `None` until it is stored.
    pub created: Option<i64>,
    pub signs: bool,
    /// False also once it has been deleted, even if a finalizer keeps its object.
    pub authenticates: bool,
    /// Its extra groups, with commas between them.
    pub groups: String,
    pub description: String,
    pub scope: Option<TokenScope>,
    /// `None` for a bootstrap token.
    pub account: Option<TokenAccount>,
    /// The id of the key that signed a service-account token.
    pub signing_key: Option<String>,
}

/// The names that a named token may enrol, and as which kind of identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenScope {
    pub names: NamePattern,
    pub kind: IdentityKind,
    /// Whether a name must also be on the inventory.
    pub is_listed_only: bool,
}

/// A box's name with at most one `*`, which matches any text without a dot, so that a box cannot choose a domain.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamePattern(String);

/// A [`TokenScope`] as it is stored.
#[derive(Serialize, Deserialize)]
struct StoredScope {
    /// 1, or 2 for a listed-only token, on which a controller that knows only 1 must approve nothing.
    #[serde(rename = "v")]
    format: u32,
    #[serde(rename = "for")]
    names: String,
    identity: String,
}

/// The extra group of a bootstrap token with this role.
pub fn bootstrap_group(role: TokenRole) -> &'static str {
    match role {
        TokenRole::Named => NAMED_GROUP,
        TokenRole::Recovery => RECOVERY_GROUP,
    }
}

impl TokenScope {
    /// Reads a stored scope. `None` if it is malformed, or of a later format.
    pub(super) fn from_json(text: &str) -> Option<Self> {
        let stored =
            json::from_bytes::<StoredScope>(text.as_bytes()).filter(|it| matches!(it.format, 1 | 2))?;
        let (names, kind) = (stored.names.parse().ok()?, stored.identity.parse().ok()?);
        Some(Self { names, kind, is_listed_only: stored.format == 2 })
    }

    pub(super) fn to_json(&self) -> String {
        json::to_string(&StoredScope {
            format: if self.is_listed_only { 2 } else { 1 },
            names: self.names.to_string(),
            identity: self.kind.to_string(),
        })
    }
}

impl Token {
    /// Whether it is well formed, and has not expired at `now` in Unix seconds.
    pub fn is_valid_at(&self, now: i64) -> bool {
        !self.id.is_empty() && self.expires.is_none_or(|expires| expires > now)
    }

    /// Whether it is one of keylet's own tokens, with this role.
    pub fn has_role(&self, role: TokenRole) -> bool {
        self.account
            .as_ref()
            .map_or_else(|| self.is_in(bootstrap_group(role)), |account| account.role == role)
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
