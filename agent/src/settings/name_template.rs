//! The `nodeName` template, with which one image gives each box its own name.

use std::str::FromStr;

use keylet_kube::identity::{NameError, NodeName};
use keylet_kube::template::{Placeholder, Template};
use keylet_platform::machine;

use super::placeholders::hardware_value;

/// The default host names of OS images. They are refused, because many boxes would end up with one name.
const STOCK_HOST_NAMES: &str = "localhost raspberrypi raspberry debian ubuntu linux alarm alarmpi archlinux alpine \
    armbian beaglebone buildroot dietpi fedora localhost-live nixos odroid openwrt orangepi pine64 rock64 \
    tegra-ubuntu linaro-alip (none)";

/// A node name that may hold the placeholders `{hostname}`, `{serial}` and `{mac:INTERFACE}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NameTemplate(Template);

impl NameTemplate {
    /// This box's name: the template with its placeholders filled in.
    pub fn resolve(&self) -> Result<NodeName, NameError> {
        self.resolve_on(&machine::host_name())
    }

    fn resolve_on(&self, host_name: &str) -> Result<NodeName, NameError> {
        let (mut unique, mut stock) = (false, false);
        let name = self.fill(&mut |placeholder| {
            let label = host_name.split('.').next().unwrap_or_default();
            match placeholder {
                Placeholder::HostName => {
                    stock = STOCK_HOST_NAMES.split_whitespace().any(|it| it.eq_ignore_ascii_case(label))
                }
                _ => unique = true,
            }
            hardware_value(placeholder, host_name)
        });
        if stock && !unique { Err(NameError::StockHostName(host_name.to_owned())) } else { name }
    }

    fn fill(
        &self,
        value: &mut dyn FnMut(Placeholder) -> Result<String, NameError>,
    ) -> Result<NodeName, NameError> {
        let name = self.0.fill(&mut |placeholder, written| match placeholder {
            Placeholder::HostName | Placeholder::Serial | Placeholder::Mac(_) => value(placeholder),
            _ => Err(NameError::UnknownField(written.to_owned())),
        });
        name?.parse()
    }
}

impl FromStr for NameTemplate {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Self, NameError> {
        let template = Self(Template::new(text));
        match template.fill(&mut |_| Ok("x".to_owned())) {
            Err(NameError::Invalid(_)) => Err(NameError::Invalid(template.0.to_string())),
            result => result.map(|_| template),
        }
    }
}

impl Default for NameTemplate {
    fn default() -> Self {
        Self(Template::new("{hostname}"))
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
