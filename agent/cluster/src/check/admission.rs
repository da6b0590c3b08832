//! Checks admission control by its effect: dry runs of a box's writes, made by impersonating that box.

use keylet_core::limits::check;
use keylet_kube::api::{ApiError, Client, ObjectMeta};
use keylet_kube::identity::Identity;
use keylet_kube::pki::Subject;
use serde::Serialize;

use super::finding::{Finding, some_of};
use crate::api::record;
use crate::client::{AdminClient, AdminError};
use crate::fleet;

const NODES: &str = "/api/v1/nodes";
const NODE_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const UPGRADE: &str = "upgrade to Kubernetes 1.30 or later; until then, enrol boxes with --identity device, \
                       whose renewals the controller refuses once they are retired";

#[derive(Serialize)]
struct NewObject<S> {
    metadata: ObjectMeta,
    spec: S,
}

#[derive(Serialize)]
struct EmptySpec {}

/// Checks that a node which may create its own Lease may not create another node's Lease or Node.
///
/// The Node authorizer allows all three, since it does not see the name of a new object.
pub async fn check_node_restriction(client: &mut AdminClient) -> Result<Finding, ApiError> {
    let [own, other] = [(); 2].map(|()| unused_name(client));
    let subject = Subject {
        common_name: format!("system:node:{own}"),
        organizations: vec![Identity::NODES.to_owned()],
    };
    let mut node = client.impersonating(&subject);
    match dry_run(&mut node, NODE_LEASES, &own, EmptySpec {}).await {
        Err(ApiError::Status { code: 403, message, .. }) if !message.contains("cannot impersonate") => {
            return Ok(Finding::unknown(
                format_args!("a node may not even create its own Lease: {message}"),
                "start kube-apiserver with --authorization-mode=Node,RBAC, or enrol boxes with --identity device",
            ));
        }
        created => created?,
    }
    for (collection, kind) in [(NODES, "Node"), (NODE_LEASES, "Lease")] {
        match dry_run(&mut node, collection, &other, EmptySpec {}).await {
            Err(error) if error.is_status(403) => {}
            Err(error) => return Err(error),
            Ok(()) => {
                return Ok(Finding::fails(
                    format_args!("in a dry run, a node created another node's {kind}"),
                    "add NodeRestriction to kube-apiserver's --enable-admission-plugins",
                ));
            }
        }
    }
    Ok(Finding::holds("in a dry run, a node was refused another node's Node and Lease"))
}

/// Checks that the API server serves ValidatingAdmissionPolicies.
pub async fn check_policies(client: &mut AdminClient) -> Result<Finding, ApiError> {
    Ok(if fleet::has_admission_policies(client).await? {
        Finding::holds("the API server serves ValidatingAdmissionPolicies")
    } else {
        Finding::fails("the API server serves no ValidatingAdmissionPolicies", UPGRADE)
    })
}

/// Checks that retired boxes are refused a dry run of their renewal. Of many, it tries an even sample.
pub async fn check_retirement(client: &mut AdminClient) -> Result<Finding, AdminError> {
    if !fleet::has_admission_policies(client).await? {
        return Ok(Finding::fails(
            "without admission policies, a retired node still renews and writes",
            UPGRADE,
        ));
    }
    let narrowed = fleet::narrowed_policies(client).await?;
    if !narrowed.is_empty() {
        return Ok(Finding::fails(
            format_args!("these were edited to exempt some writes: {}", some_of(&narrowed)),
            "delete those with kubectl, and run `keylet fleet retire NAME` again for any retired box",
        ));
    }
    let mut retired = record::list(client).await?;
    retired.retain(|record| record.is_retired);
    let identity_of = |record: &record::Record| {
        Some(Identity { kind: record.kind.clone().unwrap_or_default(), name: record.name.parse().ok()? })
    };
    let step = retired.len().div_ceil(check::SAMPLES).max(1);
    let sample: Vec<_> = retired.iter().step_by(step).filter_map(identity_of).collect();
    if sample.is_empty() {
        return Ok(Finding::unknown(
            "no box is retired, so there is none to try",
            "retire an unused name with `keylet fleet retire NAME --force`, and check again",
        ));
    }
    let mut admitted = Vec::new();
    for identity in &sample {
        if !fleet::is_renewal_refused(client, identity).await? {
            admitted.push(identity.name.to_string());
        }
    }
    if admitted.is_empty() {
        let missing = fleet::missing_from_policies(client, &retired).await?;
        if !missing.is_empty() {
            return Ok(Finding::fails(
                format_args!("these retired boxes are in no admission policy: {}", some_of(&missing)),
                "run `keylet fleet retire NAME` again for any one of them",
            ));
        }
        let (tried, all) = (sample.len(), retired.len());
        return Ok(Finding::holds(format_args!(
            "of {all} retired boxes {tried} were tried, and each was refused a dry run of its renewal"
        )));
    }
    Ok(Finding::fails(
        format_args!("in a dry run, these retired boxes asked for a certificate: {}", some_of(&admitted)),
        "run `keylet fleet retire NAME` again; if that does not help, take ValidatingAdmissionPolicy out of \
         kube-apiserver's --disable-admission-plugins",
    ))
}

/// A random name, so that no box can get in the way by creating an object of that name.
fn unused_name(client: &AdminClient) -> String {
    format!("keylet-check-{:016x}", client.clock().random())
}

async fn dry_run(
    client: &mut Client,
    collection: &str,
    name: &str,
    spec: impl Serialize,
) -> Result<(), ApiError> {
    let object = NewObject { metadata: ObjectMeta::named(name), spec };
    client.create_new(&format!("{collection}?dryRun=All"), &object).await
}
