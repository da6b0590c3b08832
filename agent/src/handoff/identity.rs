//! Passing the box's current certificate on to the outputs and the proxy.

use std::convert::Infallible;

use keylet_kube::clock::Clock;
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};

use crate::status::{SharedStatus, Topic};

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
