//! Roles and bindings, written as one line each.

use super::registry;
use crate::identity::{Identity, IdentityKind, NodeName};
use crate::yaml::Value;

const GROUP: &str = "rbac.authorization.k8s.io";
/// The label, and its value, on all that keylet has made and may change.
pub const MANAGED_BY: (&str, &str) = ("app.kubernetes.io/managed-by", "keylet");

/// An object, and the collection that it belongs in.
pub struct Manifest {
    pub collection: String,
    pub body: Value,
}

impl Manifest {
    /// An empty `namespace` is none.
    pub fn new(api_version: &str, kind: &str, namespace: &str, name: &str) -> Self {
        let mut metadata = Value::map([("name", name.into())]);
        let mut collection = format!("/{}/{api_version}/", if api_version == "v1" { "api" } else { "apis" });
        if !namespace.is_empty() {
            metadata.set("namespace", namespace.into());
            collection += &format!("namespaces/{namespace}/");
        }
        metadata.set("labels", Value::map([(MANAGED_BY.0, MANAGED_BY.1.into())]));
        collection += &format!("{}s", kind.to_ascii_lowercase()).replace("cys", "cies");
        let body =
            Value::map([("apiVersion", api_version.into()), ("kind", kind.into()), ("metadata", metadata)]);
        Self { collection, body }
    }

    pub fn with(mut self, key: &str, value: Value) -> Self {
        self.body.set(key, value);
        self
    }

    pub fn path(&self) -> String {
        format!("{}/{}", self.collection, super::object::metadata(&self.body, "name"))
    }
}

/// A role and its binding, both called `name`, for the cluster if `namespace` is empty.
///
/// `subjects` has spaces between them: groups, `@user`, or `namespace/serviceaccount`. `rules` is the name
/// of a ClusterRole that exists, or has lines of `VERBS RESOURCES[@GROUP] [NAMES]`, with commas in each.
pub fn grant(namespace: &str, name: &str, subjects: &str, rules: &str) -> Vec<Manifest> {
    let (version, is_own) = (format!("{GROUP}/v1"), rules.contains(' '));
    let kind = if namespace.is_empty() { "ClusterRole" } else { "Role" };
    let role =
        Manifest::new(&version, kind, namespace, name).with("rules", rules.lines().map(rule).collect());
    let reference = [
        ("apiGroup", GROUP.into()),
        ("kind", kind.into()),
        ("name", if is_own { name } else { rules }.into()),
    ];
    let binding = Manifest::new(&version, &format!("{kind}Binding"), namespace, name)
        .with("roleRef", Value::map(reference))
        .with("subjects", subjects.split(' ').map(subject).collect());
    if is_own { vec![role, binding] } else { vec![binding] }
}

/// The Lease of a device or a component, then the Role and the RoleBinding that let it check in there.
pub fn check_in_objects(identity: &Identity) -> Vec<Manifest> {
    let name = &identity.name;
    let subject = match identity.kind {
        IdentityKind::Component(_) => format!("keylet:component:{name}"),
        _ => format!("@keylet:device:{name}"),
    };
    let rules = format!("get,patch leases@coordination.k8s.io {name}");
    let mut objects = grant(registry::NAMESPACE, &format!("keylet:box:{name}"), &subject, &rules);
    objects
        .insert(0, Manifest::new("coordination.k8s.io/v1", "Lease", registry::NAMESPACE, &name.to_string()));
    objects
}

/// Where those are, whatever the kind.
pub fn check_in_paths(name: &NodeName) -> Vec<String> {
    check_in_objects(&Identity { kind: IdentityKind::Device, name: name.clone() })
        .iter()
        .map(Manifest::path)
        .collect()
}

fn rule(line: &str) -> Value {
    let list = |text: &str| text.split(',').map(Value::from).collect::<Value>();
    let mut words = line.split_whitespace();
    let (verbs, resources) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    let (resources, group) = resources.split_once('@').unwrap_or((resources, ""));
    let mut rule =
        Value::map([("apiGroups", list(group)), ("resources", list(resources)), ("verbs", list(verbs))]);
    rule.set("resourceNames", words.next().map(list).into());
    rule
}

fn subject(text: &str) -> Value {
    let (kind, name, (key, value)) = match (text.strip_prefix('@'), text.split_once('/')) {
        (Some(user), _) => ("User", user, ("apiGroup", GROUP)),
        (_, Some((namespace, account))) => ("ServiceAccount", account, ("namespace", namespace)),
        _ => ("Group", text, ("apiGroup", GROUP)),
    };
    Value::map([("kind", kind.into()), ("name", name.into()), (key, value.into())])
}
