//! Ending an identity, and freeing its name.
//!
//! The records say who is retired. One admission policy, written anew from them at each change, stops
//! those boxes' writes. Every step can be repeated, so a command that was cut short is simply run again.

use keylet_core::limits::controller::ATTEMPTS;
use keylet_kube::api::lease::Namespace;
use keylet_kube::api::{ApiError, Client, Verb, list_watch, object};
use keylet_kube::calendar::timestamp;
use keylet_kube::clock::Clock;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{self, Value};

use super::{NameUsage, ensure_prepared, name_usage};
use crate::AdminError;
use crate::api::csr::{self, CsrSummary};
use crate::api::manifest::{Kind, Manifest};
use crate::api::record::{self, RESERVED_NAME, RecordUpdate};
use crate::api::{bootstrap_token, grant, serving_claim};

const POLICY: &str = "keylet-retired";
/// The condition picks the retired, by the name in their user or their group, and cannot fail for others.
const POLICY_SPEC: &str = r#"{failurePolicy: Fail,
matchConstraints: {resourceRules: [{apiGroups: ["*"], apiVersions: ["*"], operations: ["*"], resources: ["*/*"]}]},
matchConditions: [{name: retired, expression: "has(request.userInfo.username) && has(request.userInfo.groups) &&
(['system:node:', 'keylet:device:', 'keylet:app:'].exists(p, request.userInfo.username.startsWith(p))
? [request.userInfo.username] : request.userInfo.groups.filter(g, g.startsWith('keylet:component:')))
.exists(n, n.substring(n.lastIndexOf(':') + 1) in [NAMES])"}],
validations: [{expression: "false", reason: Forbidden, message: this box has been retired}]}"#;

pub struct Outcome {
    pub kind: IdentityKind,
    pub usage: NameUsage,
    /// Whether the cluster has admission policies.
    pub is_enforced: bool,
}

pub async fn retire(
    client: &mut Client,
    name: &NodeName,
    force: bool,
    clock: &Clock,
) -> Result<Outcome, AdminError> {
    ensure_prepared(client).await?;
    let (usage, record) = (name_usage(client, name).await?, record::get(client, name).await?);
    if name.to_string() == RESERVED_NAME || !(record.is_some() || usage.is_in_use || force) {
        return Err(unknown(
            name,
            "see `keylet fleet list`; --force retires a node that has never checked in",
        ));
    }
    if !record.as_ref().is_some_and(|record| record.is_retired) {
        if usage.is_kubelet && !force {
            let cause = format_args!("{name} is a Node that keylet did not make; retired, it loses its pods");
            return Err(Problem::new(Reason::NotSafe, cause, "add --force if that is meant").into());
        }
        let data = RecordUpdate::Retired { retired: timestamp(clock.now().cluster.seconds()) };
        record::write(client, name, &IdentityKind::Node, record.as_ref(), &data).await?;
    }
    let is_enforced = enforce(client).await?;
    // Its Lease stays, to show when its certificate ends.
    for path in &grant::check_in_paths(name)[1..] {
        object::delete(client, path, None).await?;
    }
    // Its successor may have the same address.
    for held in record.iter().flat_map(|record| &record.serving) {
        serving_claim::release(client, name, held).await?;
    }
    // A box must not be able to make its own retirement fail, as by a flood of huge requests.
    if let Err(error) = deny_pending(client, name).await {
        log::warn!("its pending requests were not all denied, so do not approve one by hand: {error}");
    }
    Ok(Outcome { kind: record.and_then(|record| record.kind).unwrap_or_default(), usage, is_enforced })
}

/// The record goes last, so that the name is not free while anything else remains.
pub async fn forget(client: &mut Client, name: &NodeName) -> Result<Outcome, AdminError> {
    let (usage, record) = (name_usage(client, name).await?, record::get(client, name).await?);
    let mut paths = grant::check_in_paths(name).to_vec();
    if !usage.is_kubelet {
        paths.extend([Namespace::Nodes.path_of(name), format!("/api/v1/nodes/{name}")]);
    }
    let record = record.filter(|record| record.name != RESERVED_NAME);
    if let Some(record) = &record {
        for held in &record.serving {
            serving_claim::release(client, name, held).await?;
        }
        // A token for this one name has been spent, and must not come back to life.
        let token = bootstrap_token::get(client, &record.token).await?;
        if token.and_then(|token| token.scope?.names.single()).as_ref() == Some(name) {
            paths.push(bootstrap_token::path(&record.token));
        }
    }
    for path in &paths {
        object::delete(client, path, None).await?;
    }
    if let Some(record) = &record {
        object::delete(client, &format!("{}/{name}", record::PATH), Some(&record.version)).await?;
    }
    let is_enforced = enforce(client).await?;
    match record {
        None if usage.is_kubelet => {
            let cause = format_args!("{name} is a Node that keylet did not make, and has no record of");
            let remedy =
                "choose another name, or if that Node is gone for good, delete it with kubectl first";
            Err(Problem::new(Reason::NotSafe, cause, remedy).into())
        }
        None if !usage.is_in_use => Err(unknown(name, "see `keylet fleet list`")),
        record => Ok(Outcome {
            kind: record.and_then(|record| record.kind).unwrap_or_default(),
            usage,
            is_enforced,
        }),
    }
}

/// Returns `false` where the cluster is too old for admission policies.
async fn enforce(client: &mut Client) -> Result<bool, ApiError> {
    let manifest = |kind| Manifest::new(kind, None, POLICY);
    let (policy, mut attempts) = (manifest(Kind::ValidatingAdmissionPolicy), 0);
    loop {
        // Read before the records, so that of two commands at once the one that saw less fails.
        let version = object::version(client, &policy.path()).await?;
        let records = record::list(client).await?;
        let retired: Vec<_> = records
            .iter()
            .filter(|record| record.is_retired)
            .map(|record| format!("'{}'", record.name))
            .collect();
        if retired.is_empty() && version.is_none() {
            return Ok(true);
        }
        let spec = POLICY_SPEC.replace('\n', " ").replace("NAMES", &retired.join(","));
        let spec = yaml::parse(spec.as_bytes()).unwrap_or_default();
        let written = match version {
            None => client.create_new(&policy.collection(), &with_spec(policy.clone(), &spec)).await,
            Some(version) => {
                let metadata = Value::map([("resourceVersion", version.into())]);
                let patch = Value::map([("metadata", metadata), ("spec", spec)]);
                object::write(client, Verb::Merge, &policy.path(), &patch).await
            }
        };
        attempts += 1;
        match written {
            Err(error) if error.is_status(404) => return Ok(false),
            Err(error) if error.is_status(409) && attempts < ATTEMPTS => {}
            written => break written?,
        }
    }
    let spec = Value::map([
        ("policyName", POLICY.into()),
        ("validationActions", [Value::from("Deny")].into_iter().collect()),
    ]);
    let binding = with_spec(manifest(Kind::ValidatingAdmissionPolicyBinding), &spec);
    client.create(&binding.collection(), &binding).await.map(|_| true)
}

fn with_spec(manifest: Manifest, spec: &Value) -> Manifest<Option<serde_json::Value>> {
    manifest.with_body(serde_json::from_str(&Value::map([("spec", spec.clone())]).to_line()).ok())
}

/// So that nobody approves one by hand later.
async fn deny_pending(client: &mut Client, name: &NodeName) -> Result<(), ApiError> {
    let mut names = Vec::new();
    list_watch::list(client, csr::PATH, |csr: CsrSummary| {
        names.extend(csr.is_pending().then_some(csr.metadata.name))
    })
    .await?;
    for csr in names {
        let csr = csr::get_pending(client, &csr).await?;
        if let Some(csr) = csr.filter(|csr| csr.requester().is_some_and(|identity| identity.name == *name)) {
            match csr::deny(client, &csr, &format!("{name} is retired")).await {
                Err(error) if error.is_status(409) || error.is_status(404) => {}
                ruled => ruled?,
            }
        }
    }
    Ok(())
}

fn unknown(name: &NodeName, remedy: &str) -> AdminError {
    Problem::new(Reason::UnknownBox, format_args!("the cluster knows no box named {name}"), remedy).into()
}
