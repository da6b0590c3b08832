//! `keylet fleet retire`: ends a box's identity.
//!
//! It marks the box's record, adds the name to an admission policy, and waits to see a write refused. Only then
//! does it touch what the box can write, and nothing there can make it fail. Every step can be repeated, so a
//! command that was interrupted is simply run again.

use keylet_core::limits::fleet::SEARCH_TIMEOUT;
use keylet_core::limits::retirement::DENIAL_TIMEOUT;
use keylet_kube::api::ApiError;
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{Identity, IdentityKind, NodeName};
use keylet_kube::json::JsonError;
use keylet_kube::pki::RecoveryKey;
use keylet_kube::problem::{Problem, Reason};

use super::admission_policy;
use super::enforcement::{Enforcement, ensure_not_narrowed, wait_until_enforced};
use super::name_usage::{NameUsage, name_usage};
use super::records::{ensure_prepared, is_of_keylet_box, unknown_box};
use crate::api::csr::{self, CsrSummary};
use crate::api::issued::SignedCsr;
use crate::api::record::{self, RESERVED_NAME, Record};
use crate::api::{grant, object_grant, serving_claim};
use crate::client::within;
use crate::reconciler::concerns_one_object;
use crate::{AdminClient, AdminError};

/// The longest name of an ordinary object.
const NAME_BYTES: usize = 253;

/// A box that was just retired, with what is needed to say what it can still do.
pub struct RetiredBox {
    pub name: NodeName,
    pub kind: IdentityKind,
    /// What the cluster holds under its name. Empty if that could not be read.
    pub usage: NameUsage,
    pub enforcement: Enforcement,
    record: Record,
}

/// When the last certificate of a box and its apps ends, going by what was issued. Times are Unix seconds.
#[derive(Debug, PartialEq)]
pub enum CertificateEnd {
    /// No box has enrolled under the name since it was listed.
    NeverEnrolled,
    At(i64),
    /// The box may also have certificates from before `unseen_before`, whose ends are not known.
    AtLeast {
        end: i64,
        unseen_before: i64,
    },
    Unknown,
}

impl RetiredBox {
    /// Whether nothing was seen to refuse its writes.
    pub fn may_still_write(&self) -> bool {
        !matches!(self.enforcement, Enforcement::Enforced)
    }

    /// When it is out everywhere.
    pub fn end(&self) -> CertificateEnd {
        match (self.record.not_after, self.record.unseen_before) {
            (Some(end), None) => CertificateEnd::At(end),
            (Some(end), Some(unseen_before)) => CertificateEnd::AtLeast { end, unseen_before },
            _ if self.record.awaits_enrolment && !self.usage.is_in_use => CertificateEnd::NeverEnrolled,
            _ => CertificateEnd::Unknown,
        }
    }
}

/// Ends the renewal, recovery and writes of boxes. `force` allows a name that is unknown, or is a real kubelet's.
///
/// Every name is checked before any is retired.
pub async fn retire(
    client: &mut AdminClient,
    names: &[NodeName],
    force: bool,
) -> Result<Vec<RetiredBox>, AdminError> {
    ensure_prepared(client).await?;
    let mut unmarked = Vec::new();
    for name in names {
        if !check(client, name, force).await?.is_some_and(|record| record.is_retired) {
            unmarked.push(name);
        }
    }
    let now = timestamp(client.clock().now().cluster.seconds());
    for name in unmarked {
        record::mark_retired(client, name, &now).await?;
    }
    let has_policy = admission_policy::add(client, names).await?;
    object_grant::revoke(client, names).await;
    let mut retired = Vec::new();
    for name in names {
        retired.push(cut_off(client, name, has_policy).await?);
    }
    tidy_up(client, &mut retired).await;
    ensure_not_narrowed(client, names).await?;
    Ok(retired)
}

/// Fails unless `name` may be retired. Returns its record.
pub(super) async fn check(
    client: &mut AdminClient,
    name: &NodeName,
    force: bool,
) -> Result<Option<Record>, AdminError> {
    if name.as_str() == RESERVED_NAME {
        return Err(unknown_box(name, "see `keylet fleet list`"));
    }
    let record = record::get(client, name).await?;
    if !force && !record.as_ref().is_some_and(|record| record.is_retired || is_of_keylet_box(record)) {
        ensure_is_box(client, name, record.as_ref()).await?;
    }
    Ok(record)
}

/// Takes away what was granted to a box that is marked as retired, and waits to see a write of it refused.
async fn cut_off(
    client: &mut AdminClient,
    name: &NodeName,
    has_policy: bool,
) -> Result<RetiredBox, AdminError> {
    // Read again, since the box may have enrolled or claimed a serving name meanwhile.
    let record = record::get(client, name).await?.unwrap_or_default();
    let identity = Identity { kind: record.kind.clone().unwrap_or_default(), name: name.clone() };
    // Delete its Role and RoleBinding. Its Lease stays, to show when it was last heard from.
    for path in &grant::check_in_paths(name)[1..] {
        client.delete(path, None).await?;
    }
    let enforcement =
        if has_policy { wait_until_enforced(client, &identity).await? } else { Enforcement::Unsupported };
    // Release its serving names, so that another box can have them once its certificates have ended.
    for serving_name in &record.serving {
        serving_claim::release(client, name, serving_name).await?;
    }
    let Identity { kind, name } = identity;
    Ok(RetiredBox { name, kind, usage: NameUsage::default(), enforcement, record })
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
async fn tidy_up(client: &mut AdminClient, retired: &mut [RetiredBox]) {
    if let Err(error) = admission_policy::follow_records(client).await {
        log::warn!("the admission policy was not checked against the other records: {error}");
    }
    let clock = client.clock().clone();
    if let Err(error) = within(&clock, DENIAL_TIMEOUT, Box::pin(deny_pending(client, retired))).await {
        log::warn!("its pending requests were not all denied, so do not approve one by hand: {error}");
    }
    if let Err(error) = within(&clock, SEARCH_TIMEOUT, Box::pin(fail_unsigned(client, retired))).await {
        log::warn!(
            "a request that was approved may yet be signed, and end later than is said below: {error}"
        );
    }
    if let Err(error) = within(&clock, SEARCH_TIMEOUT, Box::pin(note_issued(client, retired))).await {
        log::warn!("a certificate from the last hour may end later than is said below: {error}");
    }
    for retired in retired {
        match name_usage(client, &retired.name).await {
            Ok(usage) => retired.usage = usage,
            Err(error) => log::warn!("the Node and Lease of {} cannot be read: {error}", retired.name),
        }
    }
}

/// Fails the boxes' CSRs that are approved and not yet signed, so that no certificate follows those that are noted.
async fn fail_unsigned(client: &mut AdminClient, retired: &[RetiredBox]) -> Result<(), ApiError> {
    let mut approved = Vec::new();
    let keep = |csr: CsrSummary| {
        // A recovery key's registration is never signed.
        let is_for_signing = csr.is_approved() && csr.signer() != RecoveryKey::SIGNER;
        if let Some(owner) = retired.iter().find(|it| is_for_signing && csr.may_be_for(&it.name)) {
            approved.push((csr, &owner.name));
        }
    };
    client.list(csr::PATH, keep).await?;
    for (csr, name) in approved {
        let path = csr::path(&csr.metadata.name);
        if client.get::<SignedCsr>(&path).await?.is_some_and(|found| !found.is_signed()) {
            match csr::fail(client, &csr, &format!("{name} is retired")).await {
                Err(error) if error.is_status(409) || error.is_status(404) => {}
                failed => failed?,
            }
        }
    }
    Ok(())
}

/// Takes in the certificates that the controller has not noted yet, from the CSRs that still show them.
async fn note_issued(client: &mut AdminClient, retired: &mut [RetiredBox]) -> Result<(), ApiError> {
    let now = client.clock().now().cluster.seconds();
    let note = |csr: SignedCsr| {
        let Some(certificate) = csr.certificate() else { return };
        for RetiredBox { record, .. } in retired.iter_mut().filter(|it| it.name == certificate.box_name) {
            if certificate.may_follow_unseen(record) {
                record.unseen_before = Some(now);
            }
            record.not_after = record.not_after.max(Some(certificate.not_after));
        }
    };
    client.list(csr::PATH, note).await
}

/// Denies the boxes' pending CSRs, so that nobody approves one by hand later.
async fn deny_pending(client: &mut AdminClient, retired: &[RetiredBox]) -> Result<(), ApiError> {
    let mut pending = Vec::new();
    let keep = |csr: CsrSummary| {
        // A component's box is named by a group, which the summary may have left out.
        let is_sender = |it: &&RetiredBox| {
            csr.user().rsplit(':').next() == Some(it.name.as_str())
                || matches!(it.kind, IdentityKind::Component(_)) && it.kind.to_string() == csr.user()
        };
        if csr.is_pending() {
            pending.extend(retired.iter().filter(is_sender).map(|it| (csr.metadata.name.clone(), &it.name)));
        }
    };
    client.list(csr::PATH, keep).await?;
    let mut outcome = Ok(());
    for (csr_name, name) in pending {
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
