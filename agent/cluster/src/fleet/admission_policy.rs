//! Reads and writes the ValidatingAdmissionPolicies that deny every write of a retired box.
//!
//! The records say who is retired, and the policies follow them. Each policy is written by compare-and-swap, and
//! is read before the records, so of two concurrent commands the one that knew less gets a 409 and starts over.

use keylet_core::limits::controller::{ATTEMPTS, CONFIG_MAP_BYTES};
use keylet_core::limits::{self, retirement};
use keylet_kube::api::list_watch::decode_with_maps;
use keylet_kube::api::{ApiError, Filtered, Ignored, ObjectMeta, Verb};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::retry::Retry;
use serde::{Deserialize, Serialize};

use super::policy_spec::{Names, PolicySpec, StoredSpec, place, policy_name};
use crate::AdminClient;
use crate::api::manifest::{Kind, Manifest};
use crate::api::record::{self, Record};

/// An annotation that differs in every write. Without it, a write that changes no name would leave the
/// resourceVersion as it is, and a concurrent `forget` could take out a name that has just been retired again.
const PREVIOUS_VERSION: &str = "keylet/previous-version";

/// What is read of a policy.
const POLICY: Shape = Shape::Members(&[("metadata", ObjectMeta::IDENTIFIERS), ("spec", Shape::All)]);

/// One policy of the series, as the cluster has it.
struct StoredPolicy {
    version: String,
    names: Names,
    matches_every_write: bool,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PolicyObject {
    metadata: ObjectMeta,
    spec: StoredSpec,
}

#[derive(Deserialize)]
struct BindingObject {
    spec: StoredBinding,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct StoredBinding {
    match_resources: Option<Ignored>,
}

/// The body of a policy or of its binding.
#[derive(Serialize)]
struct Body<S> {
    spec: S,
}

#[derive(Serialize)]
struct PolicyPatch {
    metadata: ObjectMeta,
    spec: PolicySpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BindingSpec<'a> {
    policy_name: &'a str,
    validation_actions: [&'static str; 1],
}

impl Filtered for BindingObject {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("spec", Shape::Members(&[("matchResources", Ignored::SHAPE)]))]);
}

/// Whether the cluster has ValidatingAdmissionPolicies, as from Kubernetes 1.30.
pub async fn has_admission_policies(client: &mut AdminClient) -> Result<bool, ApiError> {
    let collection = Manifest::new(Kind::ValidatingAdmissionPolicy, None, "").collection();
    Ok(client.resource_version(&format!("{collection}?limit=1")).await?.is_some())
}

/// The names of those of these records that no policy holds.
pub async fn missing_from_policies(
    client: &mut AdminClient,
    retired: &[Record],
) -> Result<Vec<String>, ApiError> {
    let policies = read(client).await?;
    let is_missing = |record: &&Record| !policies.iter().any(|policy| policy.names.contains(&record.name));
    Ok(retired.iter().filter(is_missing).map(|record| record.name.clone()).collect())
}

/// The policies and bindings that were edited to exempt some writes, as kubectl names them.
pub async fn narrowed(client: &mut AdminClient) -> Result<Vec<String>, ApiError> {
    let mut narrowed = Vec::new();
    for (index, policy) in read(client).await?.iter().enumerate() {
        let name = policy_name(index);
        if !policy.matches_every_write {
            narrowed.push(format!("validatingadmissionpolicy/{name}"));
        }
        let path = Manifest::new(Kind::ValidatingAdmissionPolicyBinding, None, &name).path();
        if client.get(&path).await?.is_some_and(|it: BindingObject| it.spec.match_resources.is_some()) {
            narrowed.push(format!("validatingadmissionpolicybinding/{name}"));
        }
    }
    Ok(narrowed)
}

/// The policies of the series, in order.
async fn read(client: &mut AdminClient) -> Result<Vec<StoredPolicy>, ApiError> {
    let mut policies = Vec::new();
    loop {
        let path = manifest(policies.len()).path();
        let json = match client.call_filtered((Verb::Get, &path, &[]), POLICY, CONFIG_MAP_BYTES).await {
            Err(error) if error.is_status(404) => return Ok(policies),
            json => json?,
        };
        let PolicyObject { metadata, spec } = decode_with_maps(&json)?;
        let (names, matches_every_write) = (spec.names(), spec.matches_every_write());
        policies.push(StoredPolicy { version: metadata.resource_version, names, matches_every_write });
    }
}

/// Adds names whose records say that they are retired. It lists no records, so their number cannot delay it.
///
/// Returns `false` if the cluster is too old to have admission policies.
pub async fn add(client: &mut AdminClient, retired: &[NodeName]) -> Result<bool, ApiError> {
    let new: Names = retired.iter().map(NodeName::to_string).collect();
    let added = retry_conflicts(client, async |client| {
        let stored = read(client).await?;
        let mut wanted: Vec<_> = stored.iter().map(|policy| policy.names.clone()).collect();
        place(&mut wanted, new.iter().map(String::as_str));
        for (index, names) in
            wanted.iter().enumerate().filter(|(_, names)| names.iter().any(|name| new.contains(name)))
        {
            write(client, index, stored.get(index), names).await?;
            bind(client, index).await?;
        }
        Ok(())
    });
    match added.await {
        Err(error) if error.is_status(404) => Ok(false),
        added => added.map(|()| true),
    }
}

/// Makes the policies deny exactly the names whose records say that they are retired.
///
/// It does nothing in a cluster that is too old to have admission policies.
pub async fn follow_records(client: &mut AdminClient) -> Result<(), ApiError> {
    let followed = retry_conflicts(client, async |client| {
        let stored = read(client).await?;
        let records = record::list(client).await?;
        let retired: Names = records.into_iter().filter(|it| it.is_retired).map(|it| it.name).collect();
        let mut wanted: Vec<_> = stored.iter().map(|policy| &policy.names & &retired).collect();
        place(&mut wanted, retired.iter().map(String::as_str));
        for (index, names) in wanted.iter().enumerate() {
            if stored.get(index).is_none_or(|policy| policy.names != *names) {
                write(client, index, stored.get(index), names).await?;
            }
            bind(client, index).await?;
        }
        Ok(())
    });
    match followed.await {
        Err(error) if error.is_status(404) => Ok(()),
        followed => followed,
    }
}

async fn retry_conflicts(
    client: &mut AdminClient,
    attempt: impl AsyncFn(&mut AdminClient) -> Result<(), ApiError>,
) -> Result<(), ApiError> {
    let mut retry = Retry::new(client.clock(), limits::RETRY_MIN, retirement::CONFLICT_RETRY_MAX);
    for _ in 1..ATTEMPTS {
        match attempt(client).await {
            Err(error) if error.is_status(409) => retry.back_off(None).await,
            result => return result,
        }
    }
    attempt(client).await
}

/// Writes the policy at `index`. It is a 409 unless the policy is still as `seen`.
async fn write(
    client: &mut AdminClient,
    index: usize,
    seen: Option<&StoredPolicy>,
    names: &Names,
) -> Result<(), ApiError> {
    let (policy, spec) = (manifest(index), PolicySpec::denying(index, names));
    let Some(StoredPolicy { version, .. }) = seen else {
        return client.create_new(&policy.collection(), &policy.with_body(Body { spec })).await;
    };
    let annotations = [(PREVIOUS_VERSION.to_owned(), version.clone())].into();
    let metadata = ObjectMeta { annotations, ..ObjectMeta::at_version(version) };
    client.patch(&policy.path(), &PolicyPatch { metadata, spec }).await
}

/// Creates the binding of the policy at `index`, unless it exists.
async fn bind(client: &mut AdminClient, index: usize) -> Result<(), ApiError> {
    let name = policy_name(index);
    let spec = BindingSpec { policy_name: &name, validation_actions: ["Deny"] };
    let binding = Manifest::new(Kind::ValidatingAdmissionPolicyBinding, None, &name).with_body(Body { spec });
    client.create(&binding.collection(), &binding).await.map(drop)
}

fn manifest(index: usize) -> Manifest {
    Manifest::new(Kind::ValidatingAdmissionPolicy, None, &policy_name(index))
}
