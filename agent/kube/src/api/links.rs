//! Fetching [link certificates](Links) from a server that cannot be verified yet, and following them to its CA.
//!
//! No token and no certificate is sent.

use keylet_core::limits;
use serde_json::Value;

use super::Client;
use crate::json;
use crate::pki::{CaBundle, Certificate, KeyPin, Links, Successor};
use crate::transport::{DialError, Dialer, Endpoint, Trust, has_tls_proxy};

/// The name of the ConfigMap in `kube-public` that holds the links, and that anyone may read.
pub const NAME: &str = "keylet-links";
/// Its path.
pub const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-links";
/// The key under which it has the links and their CAs, in PEM.
pub const KEY: &str = "links.pem";

/// The links that one server gives to anyone: those in its TLS chain, and those in the ConfigMap.
pub struct ServedLinks {
    pub links: Links,
    /// The server's certificate and its intermediates.
    chain: Vec<Certificate>,
}

/// Fetches the links from the server of `endpoint`, without verifying it.
pub async fn fetch(dialer: &Dialer, endpoint: &Endpoint) -> Result<ServedLinks, DialError> {
    let (connection, chain) = dialer.dial_unverified(endpoint).await?;
    let mut client = Client::anonymous_over(connection, dialer, endpoint.clone());
    // Many clusters refuse anonymous requests. The chain is then all that there is.
    let reply = client.get_bytes(PATH, limits::DISCOVERY_BYTES).await.unwrap_or_default();
    let object: Value = json::from_bytes(&reply).unwrap_or_default();
    let published = Certificate::chain_from_pem(object["data"][KEY].as_str().unwrap_or_default().as_bytes());
    let mut certificates = published.unwrap_or_default();
    certificates.extend_from_slice(&chain);
    Ok(ServedLinks { links: Links::new(certificates), chain })
}

/// Fetches the links, and follows them as [`ServedLinks::follow`] does.
pub async fn follow(
    dialer: &Dialer,
    endpoint: &Endpoint,
    retired: &[KeyPin],
) -> Option<(Endpoint, Successor)> {
    endpoint.trust.roots()?;
    fetch(dialer, endpoint).await.ok()?.follow(dialer, endpoint, retired).await
}

impl ServedLinks {
    /// Finds the successor of the CAs of `endpoint` that has issued the server's certificate, and verifies the server with it.
    ///
    /// Returns `endpoint` with that successor in place of its predecessors.
    pub async fn follow(
        &self,
        dialer: &Dialer,
        endpoint: &Endpoint,
        retired: &[KeyPin],
    ) -> Option<(Endpoint, Successor)> {
        let trusted = endpoint.trust.roots()?;
        let mut successors = self.links.successors(trusted.certificates(), retired).into_iter();
        // The chain may also hold links and roots of CAs that the server has yet to switch to.
        let is_issuer = |ca: &Certificate| {
            self.chain.iter().any(|sent| !sent.is_link() && sent.pin != ca.pin && ca.has_signed(sent))
        };
        let successor = successors.find(|it| is_issuer(&it.ca))?;
        let next = successor.replacing(trusted);
        let trial = if has_tls_proxy(endpoint) { next.clone() } else { CaBundle::from(successor.ca.clone()) };
        dialer.dial(&endpoint.trusting(Trust::Roots(trial)), None).await.ok()?;
        Some((endpoint.trusting(Trust::Roots(next)), successor))
    }
}
