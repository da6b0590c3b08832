//! Passing the box's current certificate on to the outputs, the proxy, and the tasks that make requests with it.

use std::convert::Infallible;
use std::path::Path;

use keylet_kube::clock::Clock;
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};

use crate::status::{SharedStatus, Topic};
use crate::system::System;

/// Keeps `outputs` and `proxy` set to the box's certificate and server, or to nothing once it has ended.
pub async fn follow_identity(
    status: &SharedStatus,
    clock: &Clock,
    outputs: &Observable<Option<ClientConfig>>,
    proxy: &CredentialSource,
) -> Infallible {
    let (mut changes, mut last) = (status.subscribe(&[Topic::Identity]), None);
    loop {
        changes.next().await;
        let Some(identity) = status.identity() else { continue };
        let config = identity.client_config(clock.now());
        // SIGHUP publishes the same status again, and the outputs then check their files.
        if last.replace(identity.clone()) == Some(identity) {
            outputs.notify();
        }
        proxy.set(config.clone().ok_or_else(|| {
            Problem::new(
                Reason::TokenNeeded,
                "this box has no valid identity at present",
                "see `keylet status`",
            )
        }));
        outputs.set(config);
    }
}

/// The identity to make a request with: that of the entry of `certificates` in `dir`, or else the box's own.
///
/// `None` while that is not usable.
pub(super) fn requester(dir: Option<&Path>, system: &System, status: &SharedStatus) -> Option<ClientConfig> {
    let (own, now) = (status.identity()?, system.clock().now());
    let config = match dir {
        Some(dir) => status.extras().iter().find(|extra| extra.dir == dir)?.status.usable_client_config(now),
        None => own.usable_client_config(now),
    };
    Some(ClientConfig { endpoint: own.active_endpoint.clone()?, ..config? })
}
