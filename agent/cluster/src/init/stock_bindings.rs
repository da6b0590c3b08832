//! The bindings that kubeadm also makes: open joins, approval of nodes' renewals, and anonymous discovery.
//!
//! An owner turns each of these off by deleting a binding. So they are created only in a bare cluster, where nobody
//! has set up TLS bootstrapping yet. In any other, keylet keeps those of its own that are there and adds none.

use std::collections::BTreeSet;

use keylet_core::limits::controller;
use keylet_kube::api::cluster_info;
use keylet_kube::api::{ApiError, Filtered, ObjectMeta};
use keylet_kube::identity::Identity;
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use serde::Deserialize;

use crate::api::access_review::User;
use crate::api::bootstrap_token::KUBEADM_GROUP;
use crate::api::grant::{cluster_role_binding, role};
use crate::api::manifest::{Body, Kind, Manifest, OWNERSHIP, is_managed_by_keylet};
use crate::api::rbac::{PolicyRule, Subject, Verb, api_group};
use crate::client::{AdminClient, AdminError};

/// Kubernetes' role for submitting CSRs. It also allows listing them, as a real kubelet does.
pub const BOOTSTRAPPER: &str = "system:node-bootstrapper";
const APPROVE_JOIN: &str = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
const APPROVE_RENEWAL: &str = "system:certificates.k8s.io:certificatesigningrequests:selfnodeclient";
const APPROVE_JOIN_BINDING: &str = "keylet:approve-join";
const APPROVE_RENEWAL_BINDING: &str = "keylet:approve-renewal";
/// The groups of the tokens that kubeadm and the distributions make. With open joins, they enrol a node of any name.
const STOCK_GROUPS: [&str; 3] = [
    KUBEADM_GROUP,
    "system:bootstrappers:k3s:default-node-token",
    "system:bootstrappers:rke2:default-node-token",
];

/// The command that has nodes' renewals approved.
pub fn renewal_remedy() -> String {
    format!(
        "`kubectl create clusterrolebinding keylet-selfnodeclient --clusterrole={APPROVE_RENEWAL} --group={}`",
        Identity::NODES
    )
}

/// What is to be done with one binding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Plan {
    /// Apply it with all of its subjects.
    Grant,
    /// Apply it with no subject.
    Revoke,
    /// Leave it out if it is missing, and otherwise add no subject to it.
    Keep,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Binding {
    metadata: ObjectMeta,
    role_ref: BoundRole,
    subjects: Option<Vec<BoundSubject>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BoundRole {
    name: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct BoundSubject {
    kind: String,
    name: String,
}

impl Filtered for Binding {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", OWNERSHIP),
        ("roleRef", Shape::Members(&[("name", Shape::ShortText)])),
        ("subjects", Shape::Members(&[("kind", Shape::ShortText), ("name", Shape::ShortText)])),
    ]);
}

/// The bindings to apply. `open_joins` is the administrator's explicit choice, if there is one.
///
/// `keylet:join` is last: once it exists the cluster is no longer bare, and an interrupted run must be able to resume.
pub async fn manifests(
    client: &mut AdminClient,
    open_joins: Option<bool>,
) -> Result<Vec<Manifest>, ApiError> {
    let by_default = if is_bare(client).await? { Plan::Grant } else { Plan::Keep };
    let joins = open_joins.map_or(by_default, |is_open| if is_open { Plan::Grant } else { Plan::Revoke });
    // Nobody can have chosen to hide a cluster-info that does not exist yet.
    let has_cluster_info = client.resource_version(cluster_info::PATH).await?.is_some();
    let discovery = if has_cluster_info { by_default } else { Plan::Grant };
    let (discovery_role, bindings) = objects();
    let mut all = vec![discovery_role];
    for (plan, mut binding) in [discovery, by_default, joins, joins].into_iter().zip(bindings) {
        let allowed = match plan {
            Plan::Grant => None,
            Plan::Revoke => Some(Vec::new()),
            Plan::Keep => match client.get::<Binding>(&binding.path()).await? {
                Some(found) => Some(found.subjects.unwrap_or_default()),
                None => continue,
            },
        };
        if let (Some(allowed), Body::Binding { subjects, .. }) = (allowed, &mut binding.body) {
            subjects.retain(|subject| allowed.iter().any(|found| subject.is(&found.kind, &found.name)));
        }
        all.push(binding);
    }
    Ok(all)
}

/// The bindings for a cluster that cannot be asked. Nothing is approved by itself unless `open_joins` says so.
pub fn offline_manifests(open_joins: Option<bool>) -> Vec<Manifest> {
    let (discovery_role, [discovery, renewal, mut approve_join, mut join]) = objects();
    let mut all = vec![discovery_role, discovery];
    if let Some(is_open) = open_joins {
        for binding in [&mut approve_join, &mut join] {
            if let Body::Binding { subjects, .. } = &mut binding.body {
                subjects.retain(|_| is_open);
            }
        }
        all.extend(is_open.then_some(renewal).into_iter().chain([approve_join, join]));
    }
    all
}

/// The Role for discovery; then, with all their subjects, the bindings for discovery, renewal, approving joins, and joins.
fn objects() -> (Manifest, [Manifest; 4]) {
    let read_info = PolicyRule::new(&[Verb::Get], api_group::CORE, &["configmaps"]).named(&["cluster-info"]);
    let [discovery_role, discovery_binding] =
        role("kube-public", "keylet:discovery", &[Subject::user("system:anonymous")], &[read_info]);
    let (tokens, nodes) = (STOCK_GROUPS.map(Subject::group), [Subject::group(Identity::NODES)]);
    let bindings = [
        discovery_binding,
        cluster_role_binding(APPROVE_RENEWAL_BINDING, &nodes, APPROVE_RENEWAL),
        cluster_role_binding(APPROVE_JOIN_BINDING, &tokens, APPROVE_JOIN),
        cluster_role_binding("keylet:join", &tokens, BOOTSTRAPPER),
    ];
    (discovery_role, bindings)
}

/// Whether neither kubeadm, nor keylet, nor the owner has let any token submit CSRs.
async fn is_bare(client: &mut AdminClient) -> Result<bool, ApiError> {
    let bound = BoundRoles::read(client).await?;
    if bound.is_set_up_by_owner() || bound.by_keylet.contains(BOOTSTRAPPER) {
        return Ok(false);
    }
    // The right may also come from a role of the owner's own.
    Ok(User::token_in(KUBEADM_GROUP).may_on_csrs(client, "create", "").await?.is_none())
}

/// The ClusterRoles that are bound to anyone, by who made the binding.
#[derive(Default)]
struct BoundRoles {
    by_keylet: BTreeSet<String>,
    by_owner: BTreeSet<String>,
    is_kubeadm: bool,
}

impl BoundRoles {
    async fn read(client: &mut AdminClient) -> Result<Self, ApiError> {
        let kubeadm_config = Manifest::new(Kind::ConfigMap, Some("kube-system"), "kubeadm-config");
        let is_kubeadm = client.resource_version(&kubeadm_config.path()).await?.is_some();
        let mut bound = Self { is_kubeadm, ..Self::default() };
        let add = |Binding { metadata, role_ref, subjects }| {
            let roles =
                if is_managed_by_keylet(&metadata) { &mut bound.by_keylet } else { &mut bound.by_owner };
            roles.extend(subjects.map(|_| role_ref.name));
        };
        client.list(&Manifest::new(Kind::ClusterRoleBinding, None, "").collection(), add).await?;
        Ok(bound)
    }

    fn is_set_up_by_owner(&self) -> bool {
        self.is_kubeadm || self.by_owner.contains(BOOTSTRAPPER)
    }
}

/// Warns of each approval that the owner's own set-up lacks, and that a binding of keylet's grants.
///
/// The first release made those bindings unasked. They are not removed, since boxes may depend on them by now.
pub async fn report_widened(client: &mut AdminClient) -> Result<(), ApiError> {
    let bound = BoundRoles::read(client).await?;
    for (role, what, binding) in [
        (APPROVE_JOIN, "joins", APPROVE_JOIN_BINDING),
        (APPROVE_RENEWAL, "renewals", APPROVE_RENEWAL_BINDING),
    ] {
        if bound.is_set_up_by_owner() && bound.by_keylet.contains(role) && !bound.by_owner.contains(role) {
            log::warn!(
                "only keylet's binding has {what} approved automatically here; if you did not mean that, run \
                 `kubectl delete clusterrolebinding {binding}`"
            );
        }
    }
    Ok(())
}

/// Says what `applied` leaves turned off, and how to turn it on.
pub async fn report_left_off(client: &mut AdminClient, applied: &[Manifest]) -> Result<(), ApiError> {
    let binds = |role| {
        applied.iter().any(|it| matches!(&it.body, Body::Binding { role_ref, .. } if role_ref.name() == role))
    };
    if !binds(APPROVE_JOIN) && User::token_in(KUBEADM_GROUP).gets_any_node_name(client).await?.is_none() {
        log::info!(
            "joins are not approved automatically here, and that stays so: use `keylet token create --for`, or \
             let a token enrol any name with --open-joins"
        );
    }
    if !binds(APPROVE_RENEWAL)
        && User::node().may_on_csrs(client, "create", "selfnodeclient").await?.is_none()
    {
        log::warn!(
            "nodes' renewals are not approved automatically here, and that stays so: enrol boxes with --identity \
             device, or run {}",
            renewal_remedy()
        );
    }
    Ok(())
}

/// Fails if a stock token can still enrol a node of any name, after keylet's own bindings were emptied.
pub async fn ensure_joins_closed(client: &mut AdminClient) -> Result<(), AdminError> {
    let deadline = client.clock().now().boot + controller::CACHE_LAG;
    for group in STOCK_GROUPS {
        while let Some(reason) = User::token_in(group).gets_any_node_name(client).await? {
            if !reason.contains(APPROVE_JOIN_BINDING) || client.clock().now().boot >= deadline {
                let cause = format_args!("a token in {group} can still enrol a node of any name ({reason})");
                let remedy = "keylet changes only its own bindings: delete that one, and run this again";
                return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
            }
            client.clock().sleep(controller::CACHE_POLL).await;
        }
    }
    Ok(())
}
