//! Ranking every combination of address and CAs by which the box might reach its cluster.

use keylet_kube::pki::KeyPin;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Endpoint, Trust};

use crate::store::KnownServer;

/// The addresses and CAs that the box knows, by where they come from.
pub(super) struct Known<'a> {
    /// The endpoint that last accepted the certificate.
    pub active: Option<&'a Endpoint>,
    /// An operator's edits of the kubeconfig or `ca.crt` in the state directory.
    pub edited: &'a [Endpoint],
    /// The `servers` setting.
    pub configured: &'a [ServerUrl],
    /// Those that the box has learned from its cluster.
    pub learned: &'a [KnownServer],
    /// Those of the bootstrap kubeconfigs. They may be years old, so they come last.
    pub bootstrap: &'a [Endpoint],
    /// CAs that the box has stopped trusting. A bootstrap kubeconfig cannot bring one back.
    pub retired_cas: &'a [KeyPin],
}

/// The endpoints to try, in order.
pub(super) struct Ranking {
    pub endpoints: Vec<Endpoint>,
    /// How many of the first are meant by the operator to replace the active one.
    pub preferred: usize,
}

pub(super) fn rank(known: Known) -> Ranking {
    // The TLS name that was stored for one address may or may not hold for another, so both are tried.
    let at_configured = |base: &Endpoint| -> Vec<Endpoint> {
        let at = |server: &ServerUrl, tls_name| Endpoint { server: server.clone(), tls_name, ..base.clone() };
        known
            .configured
            .iter()
            .flat_map(|server| [at(server, None), at(server, base.tls_name.clone())])
            .collect()
    };
    let mut endpoints = Vec::new();
    add(&mut endpoints, known.edited.iter().cloned());
    if let Some(active) = known.active.filter(|active| !known.configured.contains(&active.server)) {
        add(&mut endpoints, at_configured(active));
    }
    let preferred = endpoints.len();
    if let Some(active) = known.active {
        add(&mut endpoints, [active.clone()].into_iter().chain(at_configured(active)));
        for is_proven in [true, false] {
            for server in known.learned.iter().filter(|server| server.is_proven == is_proven) {
                add(&mut endpoints, server.endpoints(active));
            }
        }
        // The CAs that work now go before a bootstrap kubeconfig's own, which may be older.
        add(&mut endpoints, known.bootstrap.iter().map(|bootstrap| bootstrap.trusting(active.trust.clone())));
    }
    for bootstrap in known.bootstrap {
        let trust = match &bootstrap.trust {
            Trust::Roots(bundle) => bundle.only(|ca| !known.retired_cas.contains(&ca.pin)).map(Trust::Roots),
            other => Some(other.clone()),
        };
        let Some(bootstrap) = trust.map(|trust| bootstrap.trusting(trust)) else { continue };
        // The system's CAs never stand in for a cluster's own.
        let active = known.active.filter(|_| bootstrap.trust != Trust::System);
        add(&mut endpoints, active.map(|active| active.trusting(bootstrap.trust.clone())));
        add(&mut endpoints, at_configured(&bootstrap).into_iter().chain([bootstrap]));
    }
    Ranking { endpoints, preferred }
}

fn add(ranked: &mut Vec<Endpoint>, endpoints: impl IntoIterator<Item = Endpoint>) {
    for endpoint in endpoints {
        if !ranked.contains(&endpoint) {
            ranked.push(endpoint);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranked(active: Option<&str>, servers: &[&str], bootstrap: &str) -> (String, usize) {
        ranked_with(&[], active, servers, bootstrap)
    }

    fn ranked_with(
        learned: &[KnownServer],
        active: Option<&str>,
        servers: &[&str],
        bootstrap: &str,
    ) -> (String, usize) {
        let endpoint = |host: &str| Endpoint::new(host.parse().unwrap(), Trust::System);
        let Ranking { endpoints, preferred } = rank(Known {
            active: active.map(endpoint).as_ref(),
            edited: &[],
            learned,
            configured: &servers.iter().map(|host| host.parse().unwrap()).collect::<Vec<_>>(),
            bootstrap: &[endpoint(bootstrap)],
            retired_cas: &[],
        });
        (endpoints.iter().map(|endpoint| endpoint.server.address.host.to_string()).collect(), preferred)
    }

    #[test]
    fn configured_servers_are_preferred_until_one_of_them_is_active() {
        assert_eq!(ranked(Some("h"), &[], "s"), ("hs".into(), 0));
        assert_eq!(ranked(Some("h"), &["a", "b"], "s"), ("abhs".into(), 2));
        assert_eq!(ranked(Some("b"), &["a", "b"], "s"), ("bas".into(), 0));
        assert_eq!(ranked(None, &["a"], "s"), ("as".into(), 0));
    }

    #[test]
    fn learned_addresses_follow_the_active_and_the_configured_ones_and_the_proven_go_first() {
        let learned = [("u", false), ("p", true), ("h", true)].map(|(host, is_proven)| KnownServer {
            url: host.parse().unwrap(),
            tls_name: None,
            is_proven,
        });
        assert_eq!(ranked_with(&learned, Some("h"), &[], "s"), ("hpus".into(), 0));
        assert_eq!(ranked_with(&learned, Some("p"), &["a"], "s"), ("aphus".into(), 1));
    }
}
