//! Checks that the signer and keylet's approver are at work, from recent CSRs and from their Leases.
//!
//! Neither acts on a dry run, so there must be such traces. Kubernetes deletes an issued CSR after an hour or two.

use keylet_core::limits::{check, controller};
use keylet_kube::api::list_watch::{ListWatch, OnUnreadable, decoder};
use keylet_kube::api::{ApiError, Filtered, ObjectMeta};
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::json::Shape;
use keylet_kube::pki::CertificateSpec;
use serde::Deserialize;

use super::finding::Finding;
use crate::api::controller_lease::{self, Renewal};
use crate::api::csr::{self, KEYLET_GROUPS};
use crate::client::AdminClient;

const SIGNERS: [&str; 2] = [CertificateSpec::NODE_SIGNER, CertificateSpec::CLIENT_SIGNER];
const MANAGER_LEASE: &str =
    "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/kube-controller-manager";

/// How far a CSR has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    /// It is pending, and only keylet's approver would answer it.
    AwaitsController,
    AwaitsSigner,
    Issued,
}

/// A CSR to one of the [`SIGNERS`], and since when it is at its stage, in Unix seconds.
struct Progress {
    name: String,
    signer: &'static str,
    stage: Stage,
    since: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Csr {
    metadata: ObjectMeta,
    spec: Spec,
    status: CsrStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    signer_name: String,
    groups: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct CsrStatus {
    conditions: Vec<Condition>,
    certificate: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    last_update_time: Option<String>,
}

impl Filtered for Csr {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("spec", Shape::Members(&[("signerName", Shape::ShortText), ("groups", Shape::ShortText)])),
        (
            "status",
            Shape::Members(&[
                (
                    "conditions",
                    Shape::Members(&[("type", Shape::ShortText), ("lastUpdateTime", Shape::ShortText)]),
                ),
                ("certificate", Shape::ShortText),
            ]),
        ),
    ]);
}

impl Progress {
    /// `None` for a CSR that shows nothing about the signer or the approver.
    fn of(Csr { metadata, spec, status }: Csr) -> Option<Self> {
        let signer = SIGNERS.into_iter().find(|signer| *signer == spec.signer_name)?;
        let condition = |kind| status.conditions.iter().find(|condition| condition.kind == kind);
        let (stage, since) = if status.conditions.is_empty() {
            let is_keylets = |group: &String| KEYLET_GROUPS.contains(&group.as_str());
            // The approver ignores a longer name, which a box could use to make it seem absent.
            let is_handled =
                spec.groups.iter().any(is_keylets) && metadata.name.len() <= controller::NAME_BYTES;
            (is_handled.then_some(Stage::AwaitsController)?, metadata.created()?)
        } else {
            let approved = condition("Approved").filter(|_| condition("Failed").is_none())?;
            let since = approved.last_update_time.as_deref().and_then(parse_timestamp);
            let stage = if status.certificate.is_some() { Stage::Issued } else { Stage::AwaitsSigner };
            (stage, since.or(metadata.created())?)
        };
        Some(Self { name: metadata.name, signer, stage, since })
    }

    fn is_overdue(&self, stage: Stage, now: i64) -> bool {
        self.stage == stage && now.saturating_sub(self.since) > check::CSR_OVERDUE_SECONDS
    }
}

/// Checks that approved CSRs have been signed.
pub async fn check_signer(client: &mut AdminClient) -> Result<Finding, ApiError> {
    let (csrs, manager) = (list(client).await?, controller_lease::read(client, MANAGER_LEASE).await?);
    Ok(judge_signer(&csrs, manager, client.clock().now().cluster.seconds()))
}

/// Checks that `keylet controller` runs its approver.
pub async fn check_controller(client: &mut AdminClient) -> Result<Finding, ApiError> {
    let path = controller_lease::manifest().path();
    let (csrs, renewal) = (list(client).await?, controller_lease::read(client, &path).await?);
    Ok(judge_controller(&csrs, renewal, client.clock().now().cluster.seconds()))
}

async fn list(client: &mut AdminClient) -> Result<Vec<Progress>, ApiError> {
    let mut all = Vec::new();
    let keep = |csr: Csr| all.extend(Progress::of(csr));
    // The approver has seen those that wait for `fleet add`.
    let path = format!("{}?labelSelector=!keylet/waiting", csr::PATH);
    ListWatch::of::<Csr>(&path).list(client, OnUnreadable::Skip, decoder(keep)).await?;
    Ok(all)
}

fn judge_signer(csrs: &[Progress], manager: Option<Renewal>, now: i64) -> Finding {
    let mut issued = Vec::new();
    for signer in SIGNERS {
        let own = || csrs.iter().filter(|csr| csr.signer == signer);
        let last_issued = own().filter(|csr| csr.stage == Stage::Issued).map(|csr| csr.since).max();
        // A signer that has answered a later request works, whatever is wrong with this one.
        let is_stuck =
            |csr: &&Progress| csr.is_overdue(Stage::AwaitsSigner, now) && Some(csr.since) >= last_issued;
        if let Some(Progress { name, since, .. }) = own().find(is_stuck) {
            return Finding::fails(
                format_args!(
                    "the CSR {name} was approved at {}, and {signer} has not signed it",
                    timestamp(*since)
                ),
                "run kube-controller-manager with its csrsigning controller, and with --cluster-signing-cert-file \
                 and --cluster-signing-key-file of a CA that has not expired",
            );
        }
        issued
            .extend(last_issued.map(|at| format!("{signer} signed a request approved at {}", timestamp(at))));
    }
    match manager.filter(|renewal| !renewal.is_current(now)) {
        Some(Renewal { at, .. }) => Finding::unknown(
            format_args!("kube-controller-manager, which signs, last renewed its Lease at {}", timestamp(at)),
            "check that kube-controller-manager is running",
        ),
        None if issued.is_empty() => Finding::unknown(
            "there is no recently signed CSR to judge by",
            "join a box, or run `keylet rotate` on one, and check again",
        ),
        None => Finding::holds(issued.join("; ")),
    }
}

/// The first release's controller renews no Lease, so only an unanswered request proves that none is running.
fn judge_controller(csrs: &[Progress], renewal: Option<Renewal>, now: i64) -> Finding {
    let lease = match renewal {
        Some(renewal) if renewal.is_current(now) => {
            return Finding::holds(format_args!(
                "the approver renewed its Lease at {}",
                timestamp(renewal.at)
            ));
        }
        Some(Renewal { at, .. }) => format!("no approver has renewed the Lease since {}", timestamp(at)),
        None => "no approver has renewed the Lease".to_owned(),
    };
    match csrs.iter().find(|csr| csr.is_overdue(Stage::AwaitsController, now)) {
        Some(Progress { name, since, .. }) => Finding::fails(
            format_args!(
                "the CSR {name} has waited for the approver since {}, and {lease}",
                timestamp(*since)
            ),
            "start `keylet controller`, or if it is running, read its log",
        ),
        None => Finding::unknown(
            format_args!("{lease}: either none is running, or it is of the first release, which renews none"),
            "run `keylet cluster init`, and start or upgrade `keylet controller`",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::Stage::{AwaitsController, AwaitsSigner, Issued};
    use super::*;
    use crate::check::finding::Status::{Fails, Holds, Unknown};

    const NOW: i64 = 1_800_000_000;

    /// Each CSR is the index of its signer, its stage and its age.
    fn csrs(all: &[(usize, Stage, i64)]) -> Vec<Progress> {
        let progress = |&(signer, stage, age): &(usize, Stage, i64)| Progress {
            name: "a".into(),
            signer: SIGNERS[signer],
            stage,
            since: NOW - age,
        };
        all.iter().map(progress).collect()
    }

    fn renewed(age: Option<i64>) -> Option<Renewal> {
        age.map(|age| Renewal { at: NOW - age, duration_seconds: 60 })
    }

    #[test]
    fn each_signer_is_judged_by_its_latest_requests() {
        for (all, lease_age, expected) in [
            (&[][..], Some(1), Unknown),
            (&[(0, AwaitsSigner, 5)], None, Unknown),
            (&[(0, AwaitsSigner, 100)], Some(1), Fails),
            (&[(0, Issued, 200)], None, Holds),
            (&[(0, Issued, 200)], Some(100), Unknown),
            (&[(0, Issued, 200), (0, AwaitsSigner, 100)], None, Fails),
            (&[(0, Issued, 50), (0, AwaitsSigner, 100)], None, Holds),
            (&[(0, Issued, 50), (1, AwaitsSigner, 100)], None, Fails),
        ] {
            assert_eq!(judge_signer(&csrs(all), renewed(lease_age), NOW).status, expected, "{all:?}");
        }
    }

    #[test]
    fn only_an_unanswered_request_proves_the_controller_absent() {
        for (all, lease_age, expected) in [
            (&[][..], None, Unknown),
            (&[], Some(100), Unknown),
            (&[], Some(10), Holds),
            (&[(0, AwaitsController, 5)], None, Unknown),
            (&[(0, AwaitsController, 100)], None, Fails),
            (&[(1, AwaitsController, 100)], Some(100), Fails),
            (&[(1, AwaitsController, 100)], Some(10), Holds),
        ] {
            assert_eq!(judge_controller(&csrs(all), renewed(lease_age), NOW).status, expected, "{all:?}");
        }
    }
}
