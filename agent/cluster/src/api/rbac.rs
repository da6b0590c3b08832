//! The parts of roles and their bindings, as `rbac.authorization.k8s.io/v1` has them.

use serde::Serialize;

const API_GROUP: &str = "rbac.authorization.k8s.io";

/// One rule of a role: the verbs that it allows on some resources.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PolicyRule {
    pub api_groups: Vec<&'static str>,
    pub resources: Vec<&'static str>,
    pub verbs: Vec<Verb>,
    /// Empty for all objects of those resources.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub resource_names: Vec<String>,
}

/// A verb that a [`PolicyRule`] can allow.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verb {
    Approve,
    Create,
    Delete,
    DeleteCollection,
    Get,
    List,
    Patch,
    Watch,
}

/// The names of the API groups that keylet's rules refer to.
pub mod api_group {
    pub const AUTHORIZATION: &str = "authorization.k8s.io";
    pub const CERTIFICATES: &str = "certificates.k8s.io";
    pub const COORDINATION: &str = "coordination.k8s.io";
    pub const CORE: &str = "";
    pub const DISCOVERY: &str = "discovery.k8s.io";
    pub const RBAC: &str = super::API_GROUP;
}

/// A user, a group or a ServiceAccount to which a binding gives a role.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Subject {
    kind: &'static str,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    api_group: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'static str>,
}

/// The role that a binding gives.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RoleRef {
    api_group: &'static str,
    kind: &'static str,
    name: String,
}

impl PolicyRule {
    /// Allows `verbs` on all objects of `resources` in `api_group`.
    pub fn new(verbs: &[Verb], api_group: &'static str, resources: &[&'static str]) -> Self {
        let (verbs, resources) = (verbs.to_vec(), resources.to_vec());
        Self { api_groups: vec![api_group], resources, verbs, resource_names: Vec::new() }
    }

    /// Narrows the rule to the objects with these names.
    pub fn named(self, names: &[&str]) -> Self {
        Self { resource_names: names.iter().map(|name| (*name).to_owned()).collect(), ..self }
    }
}

impl Subject {
    /// The user called `name`.
    pub fn user(name: &str) -> Self {
        Self { kind: "User", name: name.to_owned(), api_group: Some(API_GROUP), namespace: None }
    }

    /// Every member of the group called `name`.
    pub fn group(name: &str) -> Self {
        Self { kind: "Group", ..Self::user(name) }
    }

    /// The ServiceAccount called `name` in `namespace`.
    pub fn service_account(namespace: &'static str, name: &str) -> Self {
        Self { kind: "ServiceAccount", name: name.to_owned(), api_group: None, namespace: Some(namespace) }
    }

    /// Whether it has this kind and this name.
    pub fn is(&self, kind: &str, name: &str) -> bool {
        self.kind == kind && self.name == name
    }
}

impl RoleRef {
    /// The Role called `name`, in the binding's namespace.
    pub fn role(name: &str) -> Self {
        Self { api_group: API_GROUP, kind: "Role", name: name.to_owned() }
    }

    /// The ClusterRole called `name`.
    pub fn cluster_role(name: &str) -> Self {
        Self { kind: "ClusterRole", ..Self::role(name) }
    }

    /// The name of the role.
    pub fn name(&self) -> &str {
        &self.name
    }
}
