//! `keylet fleet forget`: frees a box's name. Every step can be repeated.

use keylet_kube::api::lease::Namespace;
use keylet_kube::api::{ApiError, PartialObjectMetadata};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};
use serde::Serialize;

use super::admission_policy;
use super::name_usage::{NameUsage, name_usage};
use super::records::unknown_box;
use crate::api::record::{self, RESERVED_NAME, Record};
use crate::api::{grant, object_grant, serving_claim, token_store};
use crate::{AdminClient, AdminError};

/// A box that was just forgotten, with what is needed to say what it can still do.
pub struct ForgottenBox {
    pub kind: IdentityKind,
    /// What the cluster held under its name before the command.
    pub usage: NameUsage,
    /// Whether there is a Node or a Lease of that name even now: a kubelet's, or one that the box has made anew.
    pub is_still_in_use: bool,
    /// Whether the name was only listed: neither retired, nor used by any box that the cluster has seen.
    pub was_unused: bool,
}

/// A merge patch that removes an object's finalizers.
#[derive(Default, Serialize)]
struct ClearFinalizers {
    metadata: NoFinalizers,
}

#[derive(Default, Serialize)]
struct NoFinalizers {
    finalizers: (),
}

/// Deletes all that the cluster holds under a name, so that it can be enrolled again.
///
/// The record is deleted last, so that the name is not free while anything else remains.
pub async fn forget(client: &mut AdminClient, name: &NodeName) -> Result<ForgottenBox, AdminError> {
    let (usage, record) = (name_usage(client, name).await?, record::get(client, name).await?);
    let [lease, role, binding] = grant::check_in_paths(name);
    let (mut grants, mut written_by_box) = (vec![role, binding], vec![lease]);
    if !usage.is_kubelet {
        written_by_box.extend([Namespace::Nodes.path_of(name), format!("/api/v1/nodes/{name}")]);
    }
    let record = record.filter(|record| record.name != RESERVED_NAME);
    if let Some(record) = &record {
        // A token for this one name is spent. Without the record, it would be usable again.
        if let Some((token, path)) = token_store::find(client, &record.token).await?
            && token.scope.and_then(|scope| scope.names.single()).as_ref() == Some(name)
        {
            grants.push(path);
        }
    }
    for path in &grants {
        client.delete(path, None).await?;
    }
    for path in &written_by_box {
        delete_despite_finalizers(client, path).await?;
    }
    if let Some(seen) = &record {
        delete_record(client, name, seen).await?;
    }
    // With the record gone, a running controller does not grant these again.
    object_grant::revoke(client, std::slice::from_ref(name)).await;
    admission_policy::follow_records(client).await?;
    match record {
        None if usage.is_kubelet => {
            let cause = format_args!("{name} is a Node that keylet did not make, and has no record of");
            let remedy =
                "choose another name, or if that Node is gone for good, delete it with kubectl first";
            Err(Problem::new(Reason::NotSafe, cause, remedy).into())
        }
        None if !usage.is_in_use => Err(unknown_box(name, "see `keylet fleet list`")),
        record => Ok(ForgottenBox {
            was_unused: !usage.is_in_use
                && record.as_ref().is_some_and(|it| it.awaits_enrolment && !it.is_retired),
            kind: record.and_then(|record| record.kind).unwrap_or_default(),
            usage,
            is_still_in_use: name_usage(client, name).await?.is_in_use,
        }),
    }
}

/// Releases a box's serving names and deletes its record, unless it has been retired since it was `seen`.
///
/// The deletion has no precondition, since a box can have the controller rewrite its record without pause.
async fn delete_record(client: &mut AdminClient, name: &NodeName, seen: &Record) -> Result<(), AdminError> {
    let Some(record) = record::get(client, name).await? else { return Ok(()) };
    if record.is_retired && !seen.is_retired {
        let cause = format_args!("{name} was retired at the same moment");
        return Err(Problem::new(Reason::Conflict, cause, "run this again to undo that").into());
    }
    for serving_name in &record.serving {
        serving_claim::release(client, name, serving_name).await?;
    }
    client.delete(&format!("{}/{name}", record::PATH), None).await?;
    Ok(())
}

/// Deletes an object to which a box may have added finalizers.
async fn delete_despite_finalizers(client: &mut AdminClient, path: &str) -> Result<(), ApiError> {
    let is_held = match client.delete(path, None).await {
        // An object with finalizers is first stored with a deletionTimestamp, for which etcd may have no room.
        Err(error) if error.is_status(500) || error.is_status(413) => true,
        deleted => {
            deleted?
                && client
                    .get::<PartialObjectMetadata>(path)
                    .await?
                    .is_some_and(|it| it.metadata.deletion_timestamp.is_some())
        }
    };
    if is_held {
        match client.patch(path, &ClearFinalizers::default()).await {
            Err(error) if error.is_status(404) => {}
            cleared => cleared?,
        }
        client.delete(path, None).await?;
    }
    Ok(())
}
