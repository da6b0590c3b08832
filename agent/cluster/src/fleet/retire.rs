//! `keylet fleet retire`: ends a box's identity.
//!
//! It marks the box's record, adds the name to an admission policy, and waits to see a write refused. Only then
//! does it touch what the box can write, and nothing there can make it fail. Every step can be repeated, so a
//! command that was interrupted is simply run again.

use keylet_core::limits::retirement::DENIAL_TIMEOUT;
use keylet_kube::api::ApiError;
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{Identity, IdentityKind, NodeName};
use keylet_kube::json::JsonError;
use keylet_kube::problem::{Problem, Reason};

use super::admission_policy;
use super::enforcement::{Enforcement, ensure_not_narrowed, wait_until_enforced};
use super::name_usage::{NameUsage, name_usage};
use super::records::{ensure_prepared, is_of_keylet_box, unknown_box};
use crate::api::csr::{self, CsrSummary};
use crate::api::record::{self, RESERVED_NAME, Record};
use crate::api::{grant, serving_claim};
use crate::reconciler::concerns_one_object;
use crate::{AdminClient, AdminError};

/// The longest name of an ordinary object.
const NAME_BYTES: usize = 253;

/// A box that was just retired, with what is needed to say what it can still do.
pub struct RetiredBox {
    pub kind: IdentityKind,
    /// What the cluster holds under its name. Empty if that could not be read.
    pub usage: NameUsage,
    pub enforcement: Enforcement,
}

/// Ends a box's renewal, recovery and writes. `force` allows a name that is unknown, or is a real kubelet's.
pub async fn retire(
    client: &mut AdminClient,
    name: &NodeName,
    force: bool,
) -> Result<RetiredBox, AdminError> {
    ensure_prepared(client).await?;
    if name.to_string() == RESERVED_NAME {
        return Err(unknown_box(name, "see `keylet fleet list`"));
    }
    let before = record::get(client, name).await?;
    if !before.as_ref().is_some_and(|record| record.is_retired) {
        if !force && !before.as_ref().is_some_and(is_of_keylet_box) {
            ensure_is_box(client, name, before.as_ref()).await?;
        }
        let now = timestamp(client.clock().now().cluster.seconds());
        record::mark_retired(client, name, now).await?;
    }
    let has_policy = admission_policy::add(client, name).await?;
    // Read again, since the box may have enrolled or claimed a serving name meanwhile.
    let record = record::get(client, name).await?.unwrap_or_default();
    let identity = Identity { kind: record.kind.clone().unwrap_or_default(), name: name.clone() };
    // Delete its Role and RoleBinding. Its Lease stays, to show when its certificate ends.
    for path in &grant::check_in_paths(name)[1..] {
        client.delete(path, None).await?;
    }
    let enforcement =
        if has_policy { wait_until_enforced(client, &identity).await? } else { Enforcement::Unsupported };
    // Release its serving names, so that another box can have them once its certificates have ended.
    for serving_name in &record.serving {
        serving_claim::release(client, name, serving_name).await?;
    }
    let usage = tidy_up(client, &identity).await;
    ensure_not_narrowed(client, name).await?;
    Ok(RetiredBox { kind: identity.kind, usage, enforcement })
}

/// Guards against a typing error, for a name that no record shows to be keylet's.
///
/// Only the node's own Node and Lease can tell, so a node can make this fail. `--force` skips it.
async fn ensure_is_box(
    client: &mut AdminClient,
    name: &NodeName,
    record: Option<&Record>,
) -> Result<(), AdminError> {
    let remedy = "add --force if that is meant";
    let usage = match name_usage(client, name).await {
        Err(error @ (ApiError::Json(_) | ApiError::Silence(_))) => {
            let cause = format_args!("cannot tell whether {name} is a kubelet's Node: {error}");
            return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
        }
        usage => usage?,
    };
    if record.is_none() && !usage.is_in_use {
        Err(unknown_box(name, "see `keylet fleet list`; --force retires a node that has never checked in"))
    } else if usage.is_kubelet {
        let cause = format_args!("{name} is a Node that keylet did not make; retired, it loses its pods");
        Err(Problem::new(Reason::NotSafe, cause, remedy).into())
    } else {
        Ok(())
    }
}

/// The steps that the retirement does not depend on, and that a box could delay or fail. Each only warns.
async fn tidy_up(client: &mut AdminClient, identity: &Identity) -> NameUsage {
    if let Err(error) = admission_policy::follow_records(client).await {
        log::warn!("the admission policy was not checked against the other records: {error}");
    }
    let clock = client.clock().clone();
    let denied = clock.timeout(DENIAL_TIMEOUT, deny_pending(client, identity)).await;
    if let Err(error) = denied.unwrap_or(Err(ApiError::Silence(DENIAL_TIMEOUT))) {
        log::warn!("its pending requests were not all denied, so do not approve one by hand: {error}");
    }
    let usage = name_usage(client, &identity.name).await;
    usage.inspect_err(|error| log::warn!("its Node and Lease cannot be read: {error}")).unwrap_or_default()
}

/// Denies the box's pending CSRs, so that nobody approves one by hand later.
async fn deny_pending(client: &mut AdminClient, identity: &Identity) -> Result<(), ApiError> {
    let (name, user, mut pending) = (&identity.name, identity.subject().common_name, Vec::new());
    let suffix = format!(":{name}");
    let keep = |csr: CsrSummary| {
        if csr.is_pending() && (csr.user() == user || csr.user().ends_with(&suffix)) {
            pending.push(csr.metadata.name);
        }
    };
    client.list(csr::PATH, keep).await?;
    let mut outcome = Ok(());
    for csr_name in pending {
        // A CSR's name has no limit, and one that the filter has cut short cannot be requested.
        if csr_name.len() > NAME_BYTES {
            outcome = Err(JsonError::TooLarge.into());
        }
        let csr = csr::get_pending(client, &csr_name).await?;
        if let Some(csr) = csr.filter(|csr| csr.requester().is_some_and(|identity| identity.name == *name)) {
            match csr::deny(client, &csr, &format!("{name} is retired")).await {
                Err(error) if error.is_status(409) || error.is_status(404) => {}
                // A CSR may be too large for etcd to store with a condition.
                Err(error) if concerns_one_object(&error) => outcome = Err(error),
                denied => denied?,
            }
        }
    }
    outcome
}
