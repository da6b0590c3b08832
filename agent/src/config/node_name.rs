//! The box's name, and the template that makes one image serve a fleet.

use std::fmt::{self, Display};
use std::str::FromStr;

use keylet_platform::machine;

use super::identity::{Identity, NODE_PREFIX};
use crate::pki::Subject;
use crate::problem::{Problem, Reason};

/// Host names that images come with. Many boxes would share one identity's name.
const STOCK_HOST_NAMES: &str = "localhost raspberrypi raspberry debian ubuntu linux alarm alarmpi archlinux alpine \
    armbian beaglebone buildroot dietpi fedora localhost-live nixos odroid openwrt orangepi pine64 rock64 \
    tegra-ubuntu linaro-alip (none)";

/// A valid Kubernetes node name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeName(String);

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
}

impl From<NameError> for Problem {
    fn from(error: NameError) -> Self {
        let remedy =
            "give the box its own name with --node-name or `nodeName`, such as gw-{serial} or gw-{mac:eth0}";
        Self::new(Reason::InvalidName, error, remedy)
    }
}

impl NodeName {
    pub fn of(subject: &Subject) -> Option<Self> {
        let of_node = subject.common_name.strip_prefix(NODE_PREFIX).and_then(|name| name.parse().ok());
        of_node.or_else(|| Identity::of(subject).map(|identity| identity.name))
    }

    /// Stands in for a box that has no name yet, and therefore asks for nothing.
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

/// A name with `{hostname}`, `{serial}` or `{mac:INTERFACE}` in it, or with none of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameTemplate(String);

enum Field<'a> {
    HostName,
    Serial,
    Mac(&'a str),
}

impl NameTemplate {
    /// The name that this box has by the template.
    pub fn resolve(&self) -> Result<NodeName, NameError> {
        self.resolve_on(&machine::host_name())
    }

    fn resolve_on(&self, host_name: &str) -> Result<NodeName, NameError> {
        let (mut unique, mut stock) = (false, false);
        let name = self.fill(&mut |field| {
            unique |= !matches!(field, Field::HostName);
            match field {
                Field::HostName => {
                    let label = host_name.split('.').next().unwrap_or_default();
                    stock = STOCK_HOST_NAMES.split_whitespace().any(|name| name.eq_ignore_ascii_case(label));
                    Ok(host_name.to_owned())
                }
                Field::Serial => {
                    let serial = machine::serials().into_iter().next().ok_or(NameError::NoSerial)?.value;
                    let words =
                        serial.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
                    Ok(words.collect::<Vec<_>>().join("-"))
                }
                Field::Mac(interface) => machine::mac_address(interface)
                    .map_err(|error| NameError::NoMac(interface.to_owned(), error.to_string())),
            }
        });
        if stock && !unique { Err(NameError::StockHostName(host_name.to_owned())) } else { name }
    }

    fn fill(&self, value: &mut dyn FnMut(Field) -> Result<String, NameError>) -> Result<NodeName, NameError> {
        let (mut name, mut rest) = (String::new(), self.0.as_str());
        while let Some((before, after)) = rest.split_once('{') {
            let (field, after) = after.split_once('}').ok_or_else(|| NameError::Invalid(self.0.clone()))?;
            let (kind, interface) = field.split_once(':').unwrap_or((field, ""));
            let field = match (kind.trim().to_ascii_lowercase().as_str(), interface.trim()) {
                ("hostname", "") => Field::HostName,
                ("serial", "") => Field::Serial,
                ("mac", interface) if !interface.is_empty() && !interface.contains('/') => {
                    Field::Mac(interface)
                }
                _ => return Err(NameError::UnknownField(field.to_owned())),
            };
            name.extend([before, &value(field)?]);
            rest = after;
        }
        (name + rest).parse()
    }
}

impl FromStr for NameTemplate {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let template = Self(text.trim().to_owned());
        match template.fill(&mut |_| Ok("x".to_owned())) {
            Err(NameError::Invalid(_)) => Err(NameError::Invalid(template.0)),
            result => result.map(|_| template),
        }
    }
}

impl Default for NameTemplate {
    fn default() -> Self {
        Self("{hostname}".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(template: &str, host: &str) -> Result<String, NameError> {
        Ok(template.parse::<NameTemplate>()?.resolve_on(host)?.to_string())
    }

    #[test]
    fn names_are_lower_cased_and_validated() {
        assert_eq!(resolve(" GW-{HostName} ", "Depot-7.example").unwrap(), "gw-depot-7.example");
        assert!(resolve(&"a".repeat(253), "x").is_ok());
        for name in ["", "a_b", "-a", "a.", "a..b", "a b", "é", "a{", &"a".repeat(254)] {
            assert!(matches!(resolve(name, "x"), Err(NameError::Invalid(_))), "{name}");
        }
        assert_eq!(resolve("{uuid}", "x"), Err(NameError::UnknownField("uuid".into())));
    }

    #[test]
    fn a_stock_host_name_must_be_given_on_purpose() {
        for host in ["raspberrypi", "RaspberryPi", "localhost.localdomain", "(none)"] {
            assert_eq!(resolve("gw-{hostname}", host), Err(NameError::StockHostName(host.into())));
        }
        assert_eq!(resolve("raspberrypi", "raspberrypi").unwrap(), "raspberrypi");
    }
}
