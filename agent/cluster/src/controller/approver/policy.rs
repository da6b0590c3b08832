//! The approver's flags, which say which apps and which serving names it may approve.

use std::net::IpAddr;
use std::str::FromStr;

use keylet_core::address_range::AddressRange;
use keylet_kube::identity::{AppName, NodeName};

// The apps and the serving names that the operator allows. By default there are none.
#[derive(Clone, Default, clap::Args)]
pub struct ApprovalPolicy {
    /// The apps that boxes may ask an identity for
    #[arg(long, value_name = "APP", value_delimiter = ',')]
    pub allowed_apps: Vec<AppName>,
    /// The address ranges that serving certificates may be for
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    pub serving_ip_ranges: Vec<AddressRange>,
    /// Serving certificates may be for NAME.SUFFIX; a lone dot allows NAME itself
    #[arg(long, value_name = "SUFFIX", value_delimiter = ',')]
    pub serving_dns_suffixes: Vec<DnsSuffix>,
}

/// A domain under which boxes may have serving names. It is held with its leading dot, or empty for the root.
#[derive(Clone, Debug)]
pub struct DnsSuffix(String);

impl ApprovalPolicy {
    /// Adds the flags that give this policy to a command line.
    pub fn append_args(&self, args: &mut Vec<String>) {
        for app in &self.allowed_apps {
            args.push(format!("--allowed-apps={app}"));
        }
        for range in &self.serving_ip_ranges {
            args.push(format!("--serving-ip-ranges={range}"));
        }
        for DnsSuffix(suffix) in &self.serving_dns_suffixes {
            args.push(format!("--serving-dns-suffixes={}", suffix.get(1..).unwrap_or(".")));
        }
    }

    /// Whether any serving name or address is allowed. If not, serving CSRs are left to another approver.
    pub fn covers_serving(&self) -> bool {
        !self.serving_ip_ranges.is_empty() || !self.serving_dns_suffixes.is_empty()
    }

    /// Whether a serving certificate may be for `address`.
    pub fn allows_address(&self, address: IpAddr) -> bool {
        let is_host = !(address.is_loopback() || address.is_unspecified() || address.is_multicast());
        is_host && self.serving_ip_ranges.iter().any(|range| range.contains(address))
    }

    /// The boxes for which `name` is NAME.SUFFIX.
    pub fn short_names(&self, name: &str) -> impl Iterator<Item = NodeName> {
        let suffixes = self.serving_dns_suffixes.iter().filter(|suffix| !suffix.0.is_empty());
        suffixes.filter_map(|suffix| name.strip_suffix(&suffix.0)?.parse().ok())
    }

    /// Whether the serving certificate of `owner` may be for `name`.
    pub fn allows_dns_name(&self, owner: &NodeName, name: &str) -> bool {
        let Some(rest) = name.strip_prefix(&owner.to_string()) else { return false };
        let fits =
            |DnsSuffix(suffix): &DnsSuffix| rest == suffix || (rest.is_empty() && name.ends_with(suffix));
        // Pods reach the API server as `kubernetes`, and every machine reaches itself as `localhost`.
        !matches!(name.split('.').next(), Some("kubernetes" | "localhost"))
            && name.parse::<IpAddr>().is_err()
            && self.serving_dns_suffixes.iter().any(fits)
    }
}

impl FromStr for DnsSuffix {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if text.trim() == "." {
            return Ok(Self(String::new()));
        }
        let domain = text.trim().trim_matches('.').parse::<NodeName>();
        domain
            .map(|domain| Self(format!(".{domain}")))
            .map_err(|_| "expected a domain such as edge.example.com")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_must_be_a_hosts_and_inside_a_range_of_its_family() {
        let allows = |range: &str, address: &str| {
            let policy = ApprovalPolicy {
                serving_ip_ranges: vec![range.parse().unwrap()],
                ..ApprovalPolicy::default()
            };
            policy.allows_address(address.parse().unwrap())
        };
        for (range, inside, outside) in [
            ("10.8.0.0/15", "10.9.255.255", "10.10.0.0"),
            (" 10.8.0.7/32", "10.8.0.7", "10.8.0.6"),
            ("0.0.0.0/0", "192.0.2.1", "fd00::1"),
            ("0.0.0.0/0", "192.0.2.1", "127.0.0.2"),
            ("FD00::/64", "fd00::1", "fd00:0:0:1::1"),
            ("::/0", "fd00::1", "::"),
        ] {
            assert!(allows(range, inside) && !allows(range, outside), "{range}");
        }
        for wrong in ["10.0.0.0", "10.0.0.0/33", "::/129", "10.0.0/8", "10.0.0.0/-1", ""] {
            assert!(wrong.parse::<AddressRange>().is_err(), "{wrong}");
        }
    }

    #[test]
    fn a_dns_name_must_be_the_boxs_own_under_a_suffix() {
        let allows = |suffix: &str, owner: &str, name: &str| {
            let policy = ApprovalPolicy {
                serving_dns_suffixes: vec![suffix.parse().unwrap()],
                ..ApprovalPolicy::default()
            };
            policy.allows_dns_name(&owner.parse().unwrap(), name)
        };
        assert!(allows(".Edge.example.", "a", "a.edge.example"));
        assert!(allows("edge.example", "a.edge.example", "a.edge.example"));
        assert!(allows(".", "a", "a"));
        for name in
            ["a", "b.edge.example", "ab.edge.example", "a.b.edge.example", "*.edge.example", "aedge.example"]
        {
            assert!(!allows("edge.example", "a", name), "{name}");
        }
        for name in ["kubernetes", "kubernetes.default.svc", "localhost", "10.0.0.1"] {
            assert!(!allows(".", name, name), "{name}");
        }
        assert!("".parse::<DnsSuffix>().is_err() && "*.example".parse::<DnsSuffix>().is_err());
    }
}
