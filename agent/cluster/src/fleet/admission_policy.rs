//! The ValidatingAdmissionPolicy that denies every write of a retired box.

use keylet_core::limits::controller::ATTEMPTS;
use keylet_kube::api::ApiError;
use keylet_kube::api::object::ObjectMeta;
use serde::Serialize;

use crate::AdminClient;
use crate::api::manifest::{Kind, Manifest};
use crate::api::record;

const NAME: &str = "keylet-retired";

/// The body of the policy or of its binding.
#[derive(Serialize)]
struct Body<S> {
    spec: S,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PolicySpec {
    failure_policy: &'static str,
    match_constraints: MatchConstraints,
    match_conditions: [MatchCondition; 1],
    validations: [Validation; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct MatchConstraints {
    resource_rules: [ResourceRule; 1],
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ResourceRule {
    api_groups: [&'static str; 1],
    api_versions: [&'static str; 1],
    operations: [&'static str; 1],
    resources: [&'static str; 1],
}

#[derive(Serialize)]
struct MatchCondition {
    name: &'static str,
    expression: String,
}

#[derive(Serialize)]
struct Validation {
    expression: &'static str,
    reason: &'static str,
    message: &'static str,
}

#[derive(Serialize)]
struct PolicyPatch {
    metadata: ObjectMeta,
    spec: PolicySpec,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BindingSpec {
    policy_name: &'static str,
    validation_actions: [&'static str; 1],
}

/// Writes the policy anew from the records. Returns `false` if the cluster is too old to have admission policies.
pub async fn update(client: &mut AdminClient) -> Result<bool, ApiError> {
    let manifest = |kind| Manifest::new(kind, None, NAME);
    let mut attempts = 0;
    loop {
        let policy = manifest(Kind::ValidatingAdmissionPolicy);
        // Read before the records, so that of two concurrent commands the one that saw fewer of them gets a 409.
        let version = client.resource_version(&policy.path()).await?;
        let records = record::list(client).await?;
        let retired: Vec<_> = records.iter().filter(|it| it.is_retired).map(|it| it.name.as_str()).collect();
        if retired.is_empty() && version.is_none() {
            return Ok(true);
        }
        let spec = PolicySpec::denying(&retired);
        let written = match version {
            None => client.create_new(&policy.collection(), &policy.with_body(Body { spec })).await,
            Some(version) => {
                client
                    .patch(&policy.path(), &PolicyPatch { metadata: ObjectMeta::at_version(version), spec })
                    .await
            }
        };
        attempts += 1;
        match written {
            Err(error) if error.is_status(404) => return Ok(false),
            Err(error) if error.is_status(409) && attempts < ATTEMPTS => {}
            written => break written?,
        }
    }
    let spec = BindingSpec { policy_name: NAME, validation_actions: ["Deny"] };
    let binding = manifest(Kind::ValidatingAdmissionPolicyBinding).with_body(Body { spec });
    client.create(&binding.collection(), &binding).await.map(|_| true)
}

impl PolicySpec {
    /// A policy that matches any write by one of these boxes, and fails it.
    fn denying(names: &[&str]) -> Self {
        let names = names.iter().map(|name| format!("'{name}'")).collect::<Vec<_>>().join(",");
        // A box's name ends its user name, or for a component its group. The expression must not be able to fail,
        // since that would deny the request of any user.
        let expression = format!(
            "has(request.userInfo.username) && has(request.userInfo.groups) && \
             (['system:node:', 'keylet:device:', 'keylet:app:'].exists(p, request.userInfo.username.startsWith(p)) \
             ? [request.userInfo.username] : request.userInfo.groups.filter(g, g.startsWith('keylet:component:'))) \
             .exists(n, n.substring(n.lastIndexOf(':') + 1) in [{names}])"
        );
        let any_write =
            ResourceRule { api_groups: ["*"], api_versions: ["*"], operations: ["*"], resources: ["*/*"] };
        Self {
            failure_policy: "Fail",
            match_constraints: MatchConstraints { resource_rules: [any_write] },
            match_conditions: [MatchCondition { name: "retired", expression }],
            validations: [Validation {
                expression: "false",
                reason: "Forbidden",
                message: "this box has been retired",
            }],
        }
    }
}
