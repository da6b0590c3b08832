//! The address of a server, and how to verify it.

use super::url::{Host, ProxyUrl, ServerUrl};
use crate::pki::{CaBundle, KeyPin};

/// A server's URL, how to verify its certificate, and the proxy to reach it through.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub server: ServerUrl,
    /// The name that TLS verifies, where it is not the one that is dialled.
    pub tls_name: Option<Host>,
    pub trust: Trust,
    pub proxy: Option<ProxyUrl>,
}

/// Which CAs a server's certificate is verified against.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trust {
    /// These CAs and no others.
    Roots(CaBundle),
    /// The system's CAs, else the built-in public ones.
    System,
    /// The certificate is not verified at all.
    SkipVerify,
}

/// Whether two endpoints lead to the same cluster, as [`Endpoint::compare_cluster`] judges it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClusterMatch {
    /// They have a CA in common, so what one issued holds at the other.
    Same,
    /// They have the address in common and no CA: the cluster was rebuilt, or its CA replaced at one stroke.
    /// A credential may be tried there, but what was issued before cannot be relied on.
    SameAddressOnly,
    /// They have neither in common. A credential of one must not be shown to the other.
    Different,
}

impl Trust {
    pub fn roots(&self) -> Option<&CaBundle> {
        if let Self::Roots(bundle) = self { Some(bundle) } else { None }
    }
}

impl Endpoint {
    pub fn new(server: ServerUrl, trust: Trust) -> Self {
        Self { server, tls_name: None, trust, proxy: None }
    }

    /// The same endpoint with other CAs.
    pub fn trusting(&self, trust: Trust) -> Self {
        Self { trust, ..self.clone() }
    }

    /// Whether `other` leads to the same cluster. This is the only rule for that question.
    ///
    /// `replaced` are CAs that the cluster of `other` once had and has since replaced.
    pub fn compare_cluster(&self, other: &Self, replaced: &[KeyPin]) -> ClusterMatch {
        let shares_ca = match (&self.trust, &other.trust) {
            (Trust::Roots(own), Trust::Roots(theirs)) => {
                let mut pins = theirs.certificates().iter().map(|ca| &ca.pin).chain(replaced);
                pins.any(|pin| own.certificates().iter().any(|ca| ca.pin == *pin))
            }
            (own, theirs) => own == theirs,
        };
        if shares_ca {
            ClusterMatch::Same
        } else if self.server == other.server {
            ClusterMatch::SameAddressOnly
        } else {
            ClusterMatch::Different
        }
    }
}
