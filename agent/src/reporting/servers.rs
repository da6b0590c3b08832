//! Learning the addresses that the cluster publishes, and leaving one that it has withdrawn.

use std::convert::Infallible;
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::api::Client;
use keylet_kube::api::endpoints::PublishedEndpoints;
use keylet_kube::pki::CertifiedKey;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::transport::{Dialer, Endpoint};
use keylet_kube::warnings::WarningSlot;
use smol::channel::Receiver;
use smol::future;

use crate::manager::{CommandSender, StoreUpdate};
use crate::status::SharedStatus;
use crate::store::KnownServer;

/// Proves each published address with the box's certificate, and has the manager store the result.
///
/// It is a task of its own, because an address that does not answer would hold a Node's heartbeats up.
pub(super) struct ServerUpdater {
    pub dialer: Dialer,
    pub status: SharedStatus,
    pub commands: CommandSender,
    /// Set while the addresses cannot be stored.
    pub warning: Rc<WarningSlot>,
}

impl ServerUpdater {
    /// Runs for ever. `check_ins` gives what was published at each check-in, if anything was.
    pub async fn run(self, check_ins: Receiver<PublishedEndpoints>) -> Infallible {
        let mut last: Option<(PublishedEndpoints, Retry)> = None;
        while let Ok(published) = check_ins.recv().await {
            // An address that this box cannot reach is tried at ever fewer check-ins, until something is published.
            last.take_if(|(last, _)| *last != published);
            let (clock, interval) = (&self.dialer.clock, self.status.settings().check_in.unwrap_or_default());
            let (published, retry) = last
                .get_or_insert_with(|| (published, Retry::new(clock, interval, limits::ADDRESS_RETRY_MAX)));
            let may_connect = retry.due().is_none_or(|due| due <= clock.now().boot);
            let result = Box::pin(self.update(published, may_connect)).await;
            if may_connect && result.is_ok() {
                retry.failed(None);
            }
            self.warning.set(result.err().filter(|problem| problem.reason != Reason::Busy));
        }
        future::pending().await
    }

    async fn update(&self, published: &PublishedEndpoints, may_connect: bool) -> Result<(), Problem> {
        let Some(own) = self.status.identity() else { return Ok(()) };
        let (Some(active), Some(current)) = (&own.active_endpoint, &own.current) else { return Ok(()) };
        let is_operators_choice =
            own.has_unproven_edit || self.status.settings().servers.contains(&active.server);
        let must_leave = published.is_withdrawn(&active.server) && !is_operators_choice;
        let (mut servers, mut move_to) = (merge(&own.known_servers, active, published), None);
        for server in &mut servers {
            let needs_address = must_leave && move_to.is_none();
            if may_connect
                && (needs_address || !server.is_proven)
                && let Some(endpoint) = self.prove(server, active, &current.pair).await
            {
                *server = KnownServer::proven(&endpoint);
                move_to = move_to.or(needs_address.then(|| endpoint.into()));
            }
        }
        if servers != own.known_servers || move_to.is_some() {
            self.commands.store(StoreUpdate::Servers { from: active.clone(), servers, move_to }).await?;
        }
        Ok(())
    }

    /// The endpoint at which `server` is verified and accepts `pair`, if there is one.
    async fn prove(&self, server: &KnownServer, active: &Endpoint, pair: &CertifiedKey) -> Option<Endpoint> {
        let mut failure = String::new();
        for endpoint in server.endpoints(active) {
            let mut client = Client::new(&self.dialer, endpoint, pair.clone().into());
            match client.authenticate(&pair.leaf().subject.common_name).await {
                Ok(()) => return Some(client.endpoint),
                Err(error) if failure.is_empty() => failure = error.to_string(),
                Err(_) => {}
            }
        }
        log::info!("the cluster's address {} does not work from this box: {failure}", server.url);
        None
    }
}

/// The addresses to know: those that are published, and then those that have worked and are not withdrawn.
fn merge(known: &[KnownServer], active: &Endpoint, published: &PublishedEndpoints) -> Vec<KnownServer> {
    let mut proven: Vec<_> = known.iter().filter(|server| server.is_proven).cloned().collect();
    match proven.iter_mut().find(|server| server.url == active.server) {
        Some(server) => *server = KnownServer::proven(active),
        None => proven.insert(0, KnownServer::proven(active)),
    }
    let mut servers = Vec::new();
    for url in &published.servers {
        let unproven = KnownServer { url: url.clone(), tls_name: None, is_proven: false };
        servers.push(proven.iter().find(|server| server.url == *url).cloned().unwrap_or(unproven));
    }
    proven.retain(|server| !published.servers.contains(&server.url) && !published.is_withdrawn(&server.url));
    servers.extend(proven.into_iter().take(limits::rollout::ENDPOINTS));
    servers
}

#[cfg(test)]
mod tests {
    use keylet_kube::transport::Trust;

    use super::*;

    #[test]
    fn a_box_knows_what_is_published_and_what_has_worked_until_that_is_withdrawn() {
        let url = |host: char| host.to_string().parse().unwrap();
        // A capital letter is a proven address.
        let servers = |hosts: &str| -> Vec<_> {
            hosts
                .chars()
                .map(|it| KnownServer { url: url(it), tls_name: None, is_proven: it.is_uppercase() })
                .collect()
        };
        for (known, active, published, removed, expected) in [
            ("", 'o', "n", "", "nO"),
            ("nO", 'n', "n", "", "NO"),
            ("NO", 'o', "mn", "", "mNO"),
            ("NO", 'o', "n", "o", "N"),
            ("NO", 'n', "on", "o", "ON"),
            ("xNO", 'o', "", "", "NO"),
        ] {
            let [published, removed] = [published, removed].map(|hosts| hosts.chars().map(url).collect());
            let published = PublishedEndpoints { servers: published, removed, added_at: 0 };
            let merged = merge(&servers(known), &Endpoint::new(url(active), Trust::System), &published);
            assert_eq!(merged, servers(expected), "{known} at {active}");
        }
    }
}
