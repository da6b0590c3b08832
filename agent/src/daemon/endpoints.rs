//! Every way to the cluster that the box knows, best first.

use keylet_kube::pki::CaPin;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::transport::{Endpoint, Trust};

/// Also returns how many of the first are wanted in place of `active_endpoint`.
///
/// `offered` are an operator's edits of the state directory. `spare` come with bootstrap credentials and
/// may be years old, so they count only once everything else has failed, and their `retired` CAs never.
pub fn rank(
    active_endpoint: Option<&Endpoint>,
    offered: &[Endpoint],
    servers: &[ServerUrl],
    spare: &[Endpoint],
    retired: &[CaPin],
) -> (Vec<Endpoint>, usize) {
    // The name that was remembered for one address may or may not hold for another.
    let moved = |base: &Endpoint| -> Vec<Endpoint> {
        let at = |server: &ServerUrl, tls_name| Endpoint { server: server.clone(), tls_name, ..base.clone() };
        servers.iter().flat_map(|server| [at(server, None), at(server, base.tls_name.clone())]).collect()
    };
    let mut ranked = Vec::new();
    add(&mut ranked, offered.iter().cloned());
    if let Some(active_endpoint) =
        active_endpoint.filter(|active_endpoint| !servers.contains(&active_endpoint.server))
    {
        add(&mut ranked, moved(active_endpoint));
    }
    let wanted = ranked.len();
    if let Some(active_endpoint) = active_endpoint {
        add(&mut ranked, [active_endpoint.clone()].into_iter().chain(moved(active_endpoint)));
        // The CAs that work now go before a spare's own, which may be older.
        add(&mut ranked, spare.iter().map(|spare| spare.trusting(active_endpoint.trust.clone())));
    }
    for spare in spare {
        let trust = match &spare.trust {
            Trust::Roots(bundle) => bundle.only(|ca| !retired.contains(&ca.pin)).map(Trust::Roots),
            other => Some(other.clone()),
        };
        let Some(spare) = trust.map(|trust| spare.trusting(trust)) else { continue };
        // Public CAs never stand in for a cluster's own.
        add(
            &mut ranked,
            active_endpoint
                .filter(|_| spare.trust != Trust::System)
                .map(|active_endpoint| active_endpoint.trusting(spare.trust.clone())),
        );
        add(&mut ranked, moved(&spare).into_iter().chain([spare]));
    }
    (ranked, wanted)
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

    fn ranked(active_endpoint: Option<&str>, servers: &[&str], spare: &str) -> (String, usize) {
        let endpoint = |host: &str| Endpoint::new(host.parse().unwrap(), Trust::System);
        let servers: Vec<_> = servers.iter().map(|host| host.parse().unwrap()).collect();
        let (ranked, wanted) =
            rank(active_endpoint.map(endpoint).as_ref(), &[], &servers, &[endpoint(spare)], &[]);
        (ranked.iter().map(|endpoint| endpoint.server.address.host.to_string()).collect(), wanted)
    }

    #[test]
    fn configured_servers_are_wanted_until_one_of_them_is_home() {
        assert_eq!(ranked(Some("h"), &[], "s"), ("hs".into(), 0));
        assert_eq!(ranked(Some("h"), &["a", "b"], "s"), ("abhs".into(), 2));
        assert_eq!(ranked(Some("b"), &["a", "b"], "s"), ("bas".into(), 0));
        assert_eq!(ranked(None, &["a"], "s"), ("as".into(), 0));
    }
}
