//! Granting rights: the manifests of a role and its binding, and the grants that several commands share.

use keylet_kube::identity::{Identity, IdentityKind, NodeName};

use super::manifest::{Body, Kind, Manifest};
use super::rbac::{PolicyRule, RoleRef, Subject, Verb, api_group};
use super::{SYSTEM_NAMESPACE, record};

/// The ServiceAccount of a controller that runs in a pod.
pub const CONTROLLER_ACCOUNT: &str = "keylet-controller";
/// The name of the ClusterRole and its binding that exist only in a cluster that offers recovery.
pub const RECOVERY_ROLE: &str = "keylet:recover";
/// The name of the ClusterRole and its binding with which keylet's service-account tokens submit CSRs.
pub const TOKENS_ROLE: &str = "keylet:tokens";

/// The controller's subjects: its ServiceAccount, and a group for a controller that runs outside a pod.
pub fn controller_subjects() -> [Subject; 2] {
    [Subject::service_account(SYSTEM_NAMESPACE, CONTROLLER_ACCOUNT), Subject::group("keylet:controllers")]
}

/// A Role and its RoleBinding, both called `name`.
pub fn role(namespace: &str, name: &str, subjects: &[Subject], rules: &[PolicyRule]) -> [Manifest; 2] {
    let binding = Body::Binding { role_ref: RoleRef::role(name), subjects: subjects.to_vec() };
    [
        Manifest::new(Kind::Role, Some(namespace), name).with_body(Body::Role { rules: rules.to_vec() }),
        Manifest::new(Kind::RoleBinding, Some(namespace), name).with_body(binding),
    ]
}

/// A ClusterRole and its ClusterRoleBinding, both called `name`.
pub fn cluster_role(name: &str, subjects: &[Subject], rules: &[PolicyRule]) -> [Manifest; 2] {
    let role = Manifest::new(Kind::ClusterRole, None, name).with_body(Body::Role { rules: rules.to_vec() });
    [role, cluster_role_binding(name, subjects, name)]
}

/// A ClusterRoleBinding, called `name`, to a ClusterRole that exists.
pub fn cluster_role_binding(name: &str, subjects: &[Subject], cluster_role: &str) -> Manifest {
    let binding =
        Body::Binding { role_ref: RoleRef::cluster_role(cluster_role), subjects: subjects.to_vec() };
    Manifest::new(Kind::ClusterRoleBinding, None, name).with_body(binding)
}

/// The subject that stands for one box and no other. Components share a user, so theirs is a group.
pub fn box_subject(identity: &Identity) -> Subject {
    match identity.kind {
        IdentityKind::Component(_) => Subject::group(&format!("keylet:component:{}", identity.name)),
        _ => Subject::user(&identity.subject().common_name),
    }
}

/// The Lease of a device or a component, then the Role and the RoleBinding that let it check in there.
pub fn check_in_objects(identity: &Identity) -> [Manifest; 3] {
    let name = &identity.name.to_string();
    let rule =
        PolicyRule::new(&[Verb::Get, Verb::Patch], api_group::COORDINATION, &["leases"]).named(&[name]);
    let [role, binding] =
        role(record::NAMESPACE, &format!("keylet:box:{name}"), &[box_subject(identity)], &[rule]);
    [Manifest::new(Kind::Lease, Some(record::NAMESPACE), name), role, binding]
}

/// The paths of the [`check_in_objects`], which are the same for a device and a component.
pub fn check_in_paths(name: &NodeName) -> [String; 3] {
    check_in_objects(&Identity { kind: IdentityKind::Device, name: name.clone() }).map(|object| object.path())
}
