//! Changes to the store that other tasks ask for. The identity manager makes them, so none overlaps a renewal's.

use keylet_kube::pki::{CaBundle, Successor};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Endpoint, Trust};

use super::inputs::Inputs;
use crate::renewal::AsyncStore;
use crate::settings::BoxLabels;
use crate::status::IdentityStatus;
use crate::store::{KnownServer, RecoveryCredentials};
use crate::system::System;

/// A change to the box's stored identity.
///
/// Each `from` is the value that the sender saw. If that has changed since, the update fails as `Busy`.
pub enum StoreUpdate {
    /// Trust `next`, which is the CAs that the cluster has `published` and any that the operator added.
    Cas { from: Endpoint, next: CaBundle, published: CaBundle },
    /// Use `to`, whose CA is the `successor` to which link certificates lead from those of `from`.
    LinkedCa { from: Endpoint, to: Box<Endpoint>, successor: Successor },
    /// Know these `servers`, and perhaps `move_to` one of them, where the certificate has just been accepted.
    Servers { from: Endpoint, servers: Vec<KnownServer>, move_to: Option<Box<Endpoint>> },
    /// Fill placeholders in with these labels.
    Labels(BoxLabels),
    /// Replace the recovery key or token.
    Recovery { from: Option<RecoveryCredentials>, to: RecoveryCredentials },
    /// Make a key that is to replace the recovery key, for `keylet rotate --recovery-key`.
    NextRecoveryKey,
    /// Tie the identity to this hardware, for `keylet adopt`.
    AdoptHardware,
}

/// Makes `update` durable. Returns a line for the user, which is empty where no user is waiting.
pub(super) async fn apply(
    update: StoreUpdate,
    status: IdentityStatus,
    inputs: &Inputs,
    store: &AsyncStore,
    system: &System,
) -> Result<String, Problem> {
    let recovery = match (update, status.current) {
        (StoreUpdate::Cas { from, next, published }, Some(current))
            if status.active_endpoint.as_ref() == Some(&from) && !status.has_unproven_edit =>
        {
            let endpoint = from.trusting(Trust::Roots(next));
            store
                .write(move |store| store.adopt_cas(Some(&current.pair), &endpoint, &published, &[]))
                .await?;
            return Ok(String::new());
        }
        (StoreUpdate::LinkedCa { from, to, successor }, current)
            if status.unverified_endpoints.contains(&from) =>
        {
            let (pair, Successor { ca, predecessors }) = (current.map(|current| current.pair), successor);
            store.write(move |store| store.adopt_cas(pair.as_ref(), &to, &ca.into(), &predecessors)).await?;
            return Ok(String::new());
        }
        (StoreUpdate::Servers { from, servers, move_to }, Some(current))
            if status.active_endpoint.as_ref() == Some(&from) =>
        {
            let written = store.write(move |store| {
                store.set_known_servers(&servers)?;
                move_to.map_or(Ok(()), |endpoint| store.set_active_endpoint(&current.pair, &endpoint))
            });
            written.await?;
            return Ok(String::new());
        }
        (StoreUpdate::Labels(labels), _) => {
            store.write(move |store| store.set_labels(&labels)).await?;
            return Ok(String::new());
        }
        (StoreUpdate::Recovery { from, to }, _) if from == status.recovery => to,
        (StoreUpdate::NextRecoveryKey, _) => with_next_key(status.recovery, system).await?,
        (StoreUpdate::AdoptHardware, _) => return adopt_hardware(inputs, store).await,
        _ => return Err(Problem::new(Reason::Busy, "the state has changed meanwhile", "try again")),
    };
    store.write(move |store| store.save_recovery(&recovery)).await?;
    Ok(String::new())
}

async fn adopt_hardware(inputs: &Inputs, store: &AsyncStore) -> Result<String, Problem> {
    let stored = inputs.stored.clone()?;
    let mut current = stored.current.ok_or_else(|| {
        Problem::new(
            Reason::TokenNeeded,
            "there is no identity to adopt",
            "join a cluster with `keylet join`",
        )
    })?;
    let (name, serial) = (current.pair.leaf().subject.common_name.clone(), inputs.serials.first().cloned());
    let hardware = match &serial {
        Some(serial) => format!("hardware {}", serial.value),
        None => "this hardware, which has no serial".to_owned(),
    };
    let recovery = stored.recovery.filter(|recovery| recovery.hardware == current.hardware);
    let recovery = recovery.map(|recovery| RecoveryCredentials { hardware: serial.clone(), ..recovery });
    current.hardware = serial;
    let written = store.write(move |store| {
        // The recovery key goes first. If only the certificate moved, the key would look like a copy's and be replaced.
        recovery.iter().try_for_each(|recovery| store.save_recovery(recovery))?;
        store.set_hardware(&current)
    });
    written.await?;
    Ok(format!("{name} now belongs to {hardware}"))
}

async fn with_next_key(
    recovery: Option<RecoveryCredentials>,
    system: &System,
) -> Result<RecoveryCredentials, Problem> {
    let mut recovery = recovery.filter(|recovery| recovery.registration.is_some()).ok_or_else(|| {
        let remedy = "it registers one when it checks in with a cluster that has `cluster init --recovery`";
        Problem::new(Reason::RecoveryUnavailable, "this box has no registered recovery key", remedy)
    })?;
    // A next key that is there already stays, since the cluster may have registered it.
    if recovery.next_key.is_none() {
        recovery.next_key = Some(system.generate_key(recovery.key.store()).await?);
    }
    Ok(recovery)
}
