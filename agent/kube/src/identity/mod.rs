//! Who a box is to the cluster: a node, a device or a component, under the box's name.

mod node_name;

use std::fmt::{self, Display};
use std::str::FromStr;

pub use self::node_name::{NameError, NodeName};
use crate::pki::{AltNames, CertificateSpec, Subject, Usage};

const NODE_PREFIX: &str = "system:node:";
const DEVICE_PREFIX: &str = "keylet:device:";
/// A component's user name is the same on every host, so a group carries the box's name.
const HOST_PREFIX: &str = "keylet:component:";
const APP_PREFIX: &str = "keylet:app:";

/// Who a box is to the cluster: a kind of identity and a name. A name stands for one box, whatever its kind.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Identity {
    pub kind: IdentityKind,
    pub name: NodeName,
}

/// The kind of user that a box authenticates as.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum IdentityKind {
    /// A node, `system:node:NAME`, as a kubelet is.
    #[default]
    Node,
    /// A device, which may only renew and check in until it is granted more.
    Device,
    /// A control-plane component, or another user with a fixed name.
    Component(ComponentUser),
}

/// A user name such as `system:kube-scheduler`, which cannot be taken for any other kind of identity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ComponentUser(String);

/// The name of a program that has an identity of its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AppName(String);

/// Why text is not a valid kind of identity or app name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum IdentityError {
    #[error(
        "an identity is `node`, `device`, or a component's user name such as system:kube-scheduler: \
         at most 64 letters, digits and `:-_.`, with a colon"
    )]
    Malformed,
    #[error("user names that start with `{0}` are not for components")]
    Reserved(&'static str),
    #[error("an app's name is at most 63 letters, digits and `-`, with a letter or digit at each end")]
    App,
}

/// The identity that a bootstrap credential is meant for, as far as its kubeconfig says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IntendedIdentity {
    pub kind: Option<IdentityKind>,
    pub name: Option<NodeName>,
}

impl Identity {
    pub const NODES: &str = "system:nodes";
    pub const DEVICES: &str = "keylet:devices";
    pub const COMPONENTS: &str = "keylet:components";

    /// The identity whose subject is exactly `subject`, if any.
    pub fn of(subject: &Subject) -> Option<Self> {
        let user = subject.common_name.as_str();
        let (kind, name) = match (user.strip_prefix(NODE_PREFIX), user.strip_prefix(DEVICE_PREFIX)) {
            (Some(name), _) => (IdentityKind::Node, name),
            (_, Some(name)) => (IdentityKind::Device, name),
            _ => (user.parse().ok()?, subject.organizations.first()?.strip_prefix(HOST_PREFIX)?),
        };
        Some(Self { kind, name: name.parse().ok()? }).filter(|identity| identity.subject() == *subject)
    }

    pub fn node(name: NodeName) -> Self {
        Self { kind: IdentityKind::Node, name }
    }

    /// Like [`Identity::of`], but a node may have further groups, as in a certificate that a kubelet left.
    pub fn held_by(subject: &Subject) -> Option<Self> {
        Self::of(subject).or_else(|| NodeName::of(subject).map(Self::node))
    }

    /// Whether `user` is named as a device or an app, whatever its groups.
    pub fn is_reserved_user(user: &str) -> bool {
        user.starts_with(DEVICE_PREFIX) || user.starts_with(APP_PREFIX)
    }

    /// The subject of its client certificate.
    pub fn subject(&self) -> Subject {
        let name = &self.name;
        let (common_name, organizations) = match &self.kind {
            IdentityKind::Node => (format!("{NODE_PREFIX}{name}"), vec![Self::NODES.to_owned()]),
            IdentityKind::Device => (format!("{DEVICE_PREFIX}{name}"), vec![Self::DEVICES.to_owned()]),
            IdentityKind::Component(user) => {
                (user.0.clone(), vec![format!("{HOST_PREFIX}{name}"), Self::COMPONENTS.to_owned()])
            }
        };
        Subject { common_name, organizations }
    }

    /// The signer that issues its client certificate.
    pub fn signer(&self) -> &'static str {
        match self.kind {
            IdentityKind::Node => CertificateSpec::NODE_SIGNER,
            _ => CertificateSpec::CLIENT_SIGNER,
        }
    }
}

impl CertificateSpec {
    /// The client certificate that a box with this identity requests.
    pub fn of(identity: &Identity, expiration_seconds: Option<u32>) -> Self {
        let (subject, signer, usages) =
            (identity.subject(), identity.signer().to_owned(), Usage::CLIENT.to_vec());
        Self { subject, signer, usages, alt_names: AltNames::default(), expiration_seconds }
    }
}

impl FromStr for IdentityKind {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        const RESERVED: [&str; 5] =
            [NODE_PREFIX, "keylet:", "system:bootstrap:", "system:serviceaccount:", "system:anonymous"];
        let text = text.trim();
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b":-_.".contains(&byte);
        match RESERVED.into_iter().find(|prefix| text.starts_with(prefix)) {
            Some(prefix) => Err(IdentityError::Reserved(prefix)),
            None if text.eq_ignore_ascii_case("node") => Ok(Self::Node),
            None if text.eq_ignore_ascii_case("device") => Ok(Self::Device),
            // The colon keeps a misspelt `device` from becoming a user.
            None if text.len() <= 64 && text.contains(':') && text.bytes().all(is_plain) => {
                Ok(Self::Component(ComponentUser(text.to_owned())))
            }
            None => Err(IdentityError::Malformed),
        }
    }
}

/// Writes the form that `--identity` takes.
impl Display for IdentityKind {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(match self {
            Self::Node => "node",
            Self::Device => "device",
            Self::Component(user) => &user.0,
        })
    }
}

impl AppName {
    /// The app and its box, if `subject` is exactly that of an app.
    pub fn of(subject: &Subject) -> Option<(Self, NodeName)> {
        let (app, name) = subject.common_name.strip_prefix(APP_PREFIX)?.split_once(':')?;
        let (app, name): (Self, NodeName) = (app.parse().ok()?, name.parse().ok()?);
        (app.subject(&name) == *subject).then_some((app, name))
    }

    pub fn subject(&self, name: &NodeName) -> Subject {
        Subject {
            common_name: format!("{APP_PREFIX}{self}:{name}"),
            organizations: vec![format!("keylet:apps:{self}")],
        }
    }
}

impl FromStr for AppName {
    type Err = IdentityError;

    fn from_str(text: &str) -> Result<Self, IdentityError> {
        let label = text.parse::<NodeName>().map(|name| name.to_string()).ok();
        label.filter(|label| label.len() <= 63 && !label.contains('.')).map(Self).ok_or(IdentityError::App)
    }
}

impl Display for AppName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn subject(common_name: &str, organizations: &[&str]) -> Subject {
        let organizations = organizations.iter().map(|text| (*text).to_owned()).collect();
        Subject { common_name: common_name.to_owned(), organizations }
    }

    #[test]
    fn each_kind_has_one_subject_and_is_known_by_it() {
        for (kind, expected) in [
            ("Node", subject("system:node:gw-1", &["system:nodes"])),
            (" device", subject("keylet:device:gw-1", &["keylet:devices"])),
            (
                "system:kube-scheduler",
                subject("system:kube-scheduler", &["keylet:component:gw-1", "keylet:components"]),
            ),
        ] {
            let identity = Identity { kind: kind.parse().unwrap(), name: "gw-1".parse().unwrap() };
            assert_eq!(identity.subject(), expected);
            assert_eq!(Identity::of(&expected), Some(identity));
        }
    }

    #[test]
    fn a_subject_with_anything_more_or_else_is_nobodys() {
        for wrong in [
            subject("system:node:gw-1", &["system:masters", "system:nodes"]),
            subject("system:node:GW-1", &["system:nodes"]),
            subject("keylet:device:gw-1 ", &["keylet:devices"]),
            subject("keylet:device:gw-1", &["system:nodes"]),
            subject("node", &["keylet:component:gw-1", "keylet:components"]),
            subject("keylet:app:a:gw-1", &["keylet:component:gw-1", "keylet:components"]),
            subject("keylet:app:a:gw-1", &["keylet:apps:b"]),
        ] {
            assert_eq!((Identity::of(&wrong), AppName::of(&wrong)), (None, None), "{wrong}");
        }
        assert!(AppName::of(&subject("keylet:app:a:gw-1", &["keylet:apps:a"])).is_some());
        assert_eq!("devise".parse::<IdentityKind>(), Err(IdentityError::Malformed));
    }
}
