//! `keylet fleet retire` and `forget`: end a box's identity, and free its name.
//!
//! A box's record says whether it is retired, and an admission policy derived from the records stops its writes.
//! Every step can be repeated, so a command that was interrupted is simply run again.

use keylet_kube::api::ApiError;
use keylet_kube::api::lease::Namespace;
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};

use super::admission_policy;
use super::name_usage::{NameUsage, name_usage};
use super::records::ensure_prepared;
use crate::api::csr::{self, CsrSummary};
use crate::api::record::{self, RESERVED_NAME, RecordUpdate};
use crate::api::{bootstrap_token, grant, serving_claim};
use crate::{AdminClient, AdminError};

/// A box that was just retired or forgotten, with what is needed to say what it can still do.
pub struct RemovedBox {
    pub kind: IdentityKind,
    /// What the cluster held under its name before the command.
    pub usage: NameUsage,
    /// Whether the cluster supports the admission policy that stops a retired box's writes.
    pub has_admission_policy: bool,
}

/// Ends a box's renewal, recovery and writes. `force` allows a name that is unknown, or is a real kubelet's.
pub async fn retire(
    client: &mut AdminClient,
    name: &NodeName,
    force: bool,
) -> Result<RemovedBox, AdminError> {
    ensure_prepared(client).await?;
    let (usage, record) = (name_usage(client, name).await?, record::get(client, name).await?);
    if name.to_string() == RESERVED_NAME || !(record.is_some() || usage.is_in_use || force) {
        return Err(unknown_box(
            name,
            "see `keylet fleet list`; --force retires a node that has never checked in",
        ));
    }
    if !record.as_ref().is_some_and(|record| record.is_retired) {
        if usage.is_kubelet && !force {
            let cause = format_args!("{name} is a Node that keylet did not make; retired, it loses its pods");
            return Err(Problem::new(Reason::NotSafe, cause, "add --force if that is meant").into());
        }
        let update = RecordUpdate::Retired { retired: timestamp(client.clock().now().cluster.seconds()) };
        record::write(client, name, &IdentityKind::Node, record.as_ref(), &update).await?;
    }
    let has_admission_policy = admission_policy::update(client).await?;
    // Delete its Role and RoleBinding. Its Lease stays, to show when its certificate ends.
    for path in &grant::check_in_paths(name)[1..] {
        client.delete(path, None).await?;
    }
    // Release its serving names, since the box that replaces it may have the same address.
    for serving_name in record.iter().flat_map(|record| &record.serving) {
        serving_claim::release(client, name, serving_name).await?;
    }
    // A box must not be able to make its own retirement fail, as by a flood of huge requests.
    if let Err(error) = deny_pending(client, name).await {
        log::warn!("its pending requests were not all denied, so do not approve one by hand: {error}");
    }
    Ok(RemovedBox {
        kind: record.and_then(|record| record.kind).unwrap_or_default(),
        usage,
        has_admission_policy,
    })
}

/// Deletes all that the cluster holds under a name, so that it can be enrolled again.
///
/// The record is deleted last, so that the name is not free while anything else remains.
pub async fn forget(client: &mut AdminClient, name: &NodeName) -> Result<RemovedBox, AdminError> {
    let (usage, record) = (name_usage(client, name).await?, record::get(client, name).await?);
    let mut paths = grant::check_in_paths(name).to_vec();
    if !usage.is_kubelet {
        paths.extend([Namespace::Nodes.path_of(name), format!("/api/v1/nodes/{name}")]);
    }
    let record = record.filter(|record| record.name != RESERVED_NAME);
    if let Some(record) = &record {
        for serving_name in &record.serving {
            serving_claim::release(client, name, serving_name).await?;
        }
        // A token for this one name is spent. Without the record, it would be usable again.
        let token = bootstrap_token::get(client, &record.token).await?;
        if token.and_then(|token| token.scope?.names.single()).as_ref() == Some(name) {
            paths.push(bootstrap_token::path(&record.token));
        }
    }
    for path in &paths {
        client.delete(path, None).await?;
    }
    if let Some(record) = &record {
        client.delete(&format!("{}/{name}", record::PATH), Some(&record.version)).await?;
    }
    let has_admission_policy = admission_policy::update(client).await?;
    match record {
        None if usage.is_kubelet => {
            let cause = format_args!("{name} is a Node that keylet did not make, and has no record of");
            let remedy =
                "choose another name, or if that Node is gone for good, delete it with kubectl first";
            Err(Problem::new(Reason::NotSafe, cause, remedy).into())
        }
        None if !usage.is_in_use => Err(unknown_box(name, "see `keylet fleet list`")),
        record => Ok(RemovedBox {
            kind: record.and_then(|record| record.kind).unwrap_or_default(),
            usage,
            has_admission_policy,
        }),
    }
}

/// Denies the box's pending CSRs, so that nobody approves one by hand later.
async fn deny_pending(client: &mut AdminClient, name: &NodeName) -> Result<(), ApiError> {
    let mut pending = Vec::new();
    client
        .list(csr::PATH, |csr: CsrSummary| pending.extend(csr.is_pending().then_some(csr.metadata.name)))
        .await?;
    for csr_name in pending {
        let csr = csr::get_pending(client, &csr_name).await?;
        if let Some(csr) = csr.filter(|csr| csr.requester().is_some_and(|identity| identity.name == *name)) {
            match csr::deny(client, &csr, &format!("{name} is retired")).await {
                Err(error) if error.is_status(409) || error.is_status(404) => {}
                denied => denied?,
            }
        }
    }
    Ok(())
}

fn unknown_box(name: &NodeName, remedy: &str) -> AdminError {
    Problem::new(Reason::UnknownBox, format_args!("the cluster knows no box named {name}"), remedy).into()
}
