//! Following link certificates to the cluster's present CA, after a change of CA that the box has missed.

use std::convert::Infallible;

use keylet_core::limits;
use keylet_kube::api::links;
use keylet_kube::retry::Retry;
use keylet_kube::transport::Dialer;

use crate::manager::{CommandSender, StoreUpdate};
use crate::status::{IdentityStatus, SharedStatus};

/// Looks for links whenever the manager can verify no server, and has the manager store the CA that they lead to.
pub(super) struct LinkFollower {
    pub dialer: Dialer,
    pub status: SharedStatus,
    pub commands: CommandSender,
}

impl LinkFollower {
    /// Runs for ever. Every search lengthens the pause before the next, so no server can make the box search faster.
    pub async fn run(self) -> Infallible {
        let mut retry = Retry::new(&self.dialer.clock, limits::LINK_RETRY_FIRST, limits::LINK_RETRY_MAX);
        loop {
            let own = self.status.wait_for(|own| (!own.unverified_endpoints.is_empty()).then_some(own)).await;
            Box::pin(self.search(&own)).await;
            drop(own);
            retry.back_off(None).await;
        }
    }

    async fn search(&self, own: &IdentityStatus) {
        for from in &own.unverified_endpoints {
            let Some((to, successor)) = links::follow(&self.dialer, from, &own.retired_cas).await else {
                continue;
            };
            let pin = successor.ca.pin;
            match self
                .commands
                .store(StoreUpdate::LinkedCa { from: from.clone(), to: to.into(), successor })
                .await
            {
                Ok(_) => log::info!("the cluster has changed its CA: a link certificate leads to {pin}"),
                Err(problem) => log::warn!("cannot adopt the cluster's new CA: {problem}"),
            }
            return;
        }
    }
}
