//! The labels and taints that a node may put on its own Node.

use std::fmt::{self, Display};
use std::str::FromStr;

use serde::Serialize;

use crate::identity::NodeName;

/// What NodeRestriction lets a node set under Kubernetes' own prefixes, beside two whole domains.
const ALLOWED_KEYS: [&str; 7] = [
    "kubernetes.io/hostname",
    "kubernetes.io/arch",
    "beta.kubernetes.io/instance-type",
    "topology.kubernetes.io/zone",
    "topology.kubernetes.io/region",
    "failure-domain.beta.kubernetes.io/zone",
    "failure-domain.beta.kubernetes.io/region",
];

/// A label that a node is allowed to put on its own Node.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Label {
    pub key: String,
    pub value: String,
}

/// A taint of a Node. It serializes as Kubernetes has it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: &'static str,
}

/// Why a label or a taint is refused.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum LabelError {
    #[error(
        "`{0}` is not valid: a key is an optional `domain/` and a name; a name or value is at most 63 letters, \
         digits, `-`, `_` and `.`, with a letter or digit at each end"
    )]
    Invalid(String),
    #[error(
        "NodeRestriction does not let a node give itself the label `{0}`; use a prefix of your own or \
         node.kubernetes.io/, or have an administrator set it with `kubectl label`"
    )]
    Restricted(String),
    #[error("the label `{0}` would attract DaemonSets, whose pods cannot run here")]
    AttractsPods(String),
    #[error("a taint is KEY[=VALUE]:EFFECT, and the effect is NoSchedule, PreferNoSchedule or NoExecute")]
    Effect,
}

impl Label {
    pub fn new(key: &str, value: &str) -> Result<Self, LabelError> {
        let (key, value) = checked(key, value)?;
        let domain = key.split_once('/').map_or("", |(domain, _)| domain);
        let is_under = |parent: &&str| {
            domain.strip_suffix(parent).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
        };
        if matches!(key.as_str(), "kubernetes.io/os" | "beta.kubernetes.io/os") {
            return Err(LabelError::AttractsPods(key));
        }
        let is_allowed = ALLOWED_KEYS.contains(&key.as_str())
            || ["node.kubernetes.io", "kubelet.kubernetes.io"].iter().any(is_under);
        if ["kubernetes.io", "k8s.io"].iter().any(is_under) && !is_allowed {
            return Err(LabelError::Restricted(key));
        }
        Ok(Self { key, value })
    }
}

impl FromStr for Label {
    type Err = LabelError;

    fn from_str(text: &str) -> Result<Self, LabelError> {
        let (key, value) = text.split_once('=').unwrap_or((text, ""));
        Self::new(key, value)
    }
}

impl FromStr for Taint {
    type Err = LabelError;

    fn from_str(text: &str) -> Result<Self, LabelError> {
        let (pair, effect) = text.rsplit_once(':').ok_or(LabelError::Effect)?;
        let effects = ["NoSchedule", "PreferNoSchedule", "NoExecute"];
        let effect = effects
            .into_iter()
            .find(|known| known.eq_ignore_ascii_case(effect.trim()))
            .ok_or(LabelError::Effect)?;
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        checked(key, value).map(|(key, value)| Self { key, value, effect })
    }
}

impl Display for Taint {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(
            out,
            "{}{}{}:{}",
            self.key,
            if self.value.is_empty() { "" } else { "=" },
            self.value,
            self.effect
        )
    }
}

/// Validates the key and the value of any label, and returns them without stray spaces.
pub fn checked(key: &str, value: &str) -> Result<(String, String), LabelError> {
    let is_name = |text: &str| {
        (1..=63).contains(&text.len())
            && text.trim_matches(['-', '_', '.']) == text
            && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
    };
    let (key, value) = (key.trim(), value.trim());
    let tidy = match key.split_once('/') {
        Some((domain, name)) if is_name(name) => {
            domain.parse::<NodeName>().ok().map(|domain| format!("{domain}/{name}"))
        }
        None if is_name(key) => Some(key.to_owned()),
        _ => None,
    };
    let key = tidy.ok_or_else(|| LabelError::Invalid(key.to_owned()))?;
    if value.is_empty() || is_name(value) {
        Ok((key, value.to_owned()))
    } else {
        Err(LabelError::Invalid(value.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn labels_are_judged_as_node_restriction_judges_them() {
        for allowed in [
            "site=depot-7",
            "Example.com/a",
            "a.node.kubernetes.io/b=c",
            "topology.kubernetes.io/zone=z",
            "notk8s.io/a",
        ] {
            assert!(allowed.parse::<Label>().is_ok(), "{allowed}");
        }
        for key in ["node-role.kubernetes.io/edge", "node-restriction.kubernetes.io/a", "k8s.io/a"] {
            assert_eq!(key.parse::<Label>(), Err(LabelError::Restricted(key.into())));
        }
        assert!(matches!("kubernetes.io/os=linux".parse::<Label>(), Err(LabelError::AttractsPods(_))));
        for invalid in ["", "a/b/c", "-a", "a=b c", &format!("a={}", "b".repeat(64))] {
            assert!(matches!(invalid.parse::<Label>(), Err(LabelError::Invalid(_))), "{invalid}");
        }
    }

    #[test]
    fn taints_are_read_as_the_kubelet_reads_them() {
        assert_eq!(" a = b :noschedule".parse::<Taint>().unwrap().to_string(), "a=b:NoSchedule");
        assert_eq!("a:NoExecute".parse::<Taint>().unwrap().to_string(), "a:NoExecute");
        assert_eq!("a=b".parse::<Taint>(), Err(LabelError::Effect));
    }
}
