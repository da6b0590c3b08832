//! Returns a waiting CSR to the approver's queue once its name is on the inventory.
//!
//! Whoever has a listed-only token can make any number of CSRs wait. So they are marked in the API and not kept in
//! memory, and are read again whenever the inventory gains a name.

use std::convert::Infallible;

use keylet_core::limits::{self, controller, fleet};
use keylet_kube::api::PartialObjectMetadata;

use crate::api::csr::{self, CsrSummary};
use crate::api::record;
use crate::client::AdminClient;
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object};

/// A name that has a record.
#[derive(Clone, PartialEq)]
struct Listed;

impl CacheEntry for Listed {
    type Object = PartialObjectMetadata;
    const CAPACITY: usize = fleet::BOXES;

    fn from_object(_: PartialObjectMetadata) -> Option<Self> {
        Some(Self)
    }
}

/// Runs for ever.
pub async fn run(runner: &ControllerRunner) -> Infallible {
    let inventory = Reflector::new(record::ALL);
    runner.run("inventory", &[&inventory], async |client| release_listed(client, &inventory).await).await
}

async fn release_listed(client: &mut AdminClient, inventory: &Reflector<Listed>) -> ReconcileResult {
    let mut listed = Vec::new();
    let keep = |csr: CsrSummary| {
        let is_listed = csr.waits_as().is_some_and(|it| inventory.get(it.name.as_str()).is_some());
        if is_listed && listed.len() < controller::REFLECTOR_ENTRIES {
            listed.push((csr.metadata.name, csr.metadata.uid));
        }
    };
    client.list(csr::WAITING, keep).await?;
    for (name, uid) in &listed {
        match csr::set_waiting(client, (name, uid), None).await {
            Err(error) if concerns_one_object(&error) => log::warn!("inventory: {name} still waits: {error}"),
            released => released?,
        }
    }
    // An import adds thousands of names, which must not cause as many lists.
    client.clock().sleep(limits::RETRY_FIRST).await;
    Ok(Some(controller::SLEEP_MAX))
}
