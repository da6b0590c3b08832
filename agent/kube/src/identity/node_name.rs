//! The name under which a box enrols.

use std::fmt::{self, Display};
use std::str::FromStr;

use super::{Identity, NODE_PREFIX};
use crate::pki::Subject;
use crate::problem::{Problem, Reason};

/// A box's name: a lower-case DNS subdomain (RFC 1123), as Kubernetes requires of a Node's name.
///
/// Most other objects have the same rule, so this also validates their names.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName(String);

/// Why a name is invalid, or cannot be made from its template.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum NameError {
    #[error(
        "`{0}` is not a node name: that is at most 253 letters, digits, `-` and `.`, \
         with a letter or digit at each end and around each dot"
    )]
    Invalid(String),
    #[error(
        "the name has `{{{0}}}`, but only {{hostname}}, {{serial}} and {{mac:INTERFACE}} can be filled in"
    )]
    UnknownField(String),
    #[error("the host name `{0}` is one that images come with, so other boxes would have it too")]
    StockHostName(String),
    #[error("the name needs {{serial}}, but this box has no hardware serial that keylet can read")]
    NoSerial,
    #[error("the name needs the MAC address of {0}, which cannot be read: {1}")]
    NoMac(String, String),
    #[error("`{{{0}}}` is none of {{name}}, {{label:KEY}}, {{hostname}}, {{serial}} and {{mac:INTERFACE}}")]
    UnknownPlaceholder(String),
    #[error("this box has no label {0} on the inventory")]
    NoLabel(String),
    #[error("the box knows its name once it has enrolled, and its labels once it has checked in")]
    NotKnownYet,
    #[error("on this box it gives `{0}`, which is not a valid name")]
    InvalidResult(String),
}

impl From<NameError> for Problem {
    fn from(error: NameError) -> Self {
        let example = match error {
            NameError::NoSerial => "gw-{mac:eth0}",
            NameError::NoMac(..) => "gw-{serial}",
            _ => "gw-{serial} or gw-{mac:eth0}",
        };
        let remedy = format!("give the box its own name with --node-name or `nodeName`, such as {example}");
        Self::new(Reason::InvalidName, error, remedy)
    }
}

impl NodeName {
    /// The name as text.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The name of the box that `subject` belongs to, if any.
    pub fn of(subject: &Subject) -> Option<Self> {
        let of_node = subject.common_name.strip_prefix(NODE_PREFIX).and_then(|name| name.parse().ok());
        of_node.or_else(|| Identity::of(subject).map(|identity| identity.name))
    }

    /// A stand-in for the name of a box that has none yet, and therefore requests no certificate.
    pub fn placeholder() -> Self {
        Self("unnamed".to_owned())
    }
}

impl FromStr for NodeName {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let name = text.trim().to_ascii_lowercase();
        let is_label = |label: &str| {
            !label.is_empty()
                && label.trim_matches('-') == label
                && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-')
        };
        if name.len() <= 253 && name.split('.').all(is_label) {
            Ok(Self(name))
        } else {
            Err(NameError::Invalid(name))
        }
    }
}

impl Display for NodeName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}
