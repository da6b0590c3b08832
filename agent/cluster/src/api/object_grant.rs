//! `--grant`: the right of each box to one object of its own, and the RBAC that gives it.
//!
//! Each box has one Role and one RoleBinding in each namespace that has a grant. The namespaces are noted in a
//! ConfigMap, so that those can be found again once the flag is gone.

use std::collections::BTreeMap;
use std::fmt::{self, Display};
use std::str::FromStr;

use keylet_kube::api::{ApiError, Filtered};
use keylet_kube::identity::{Identity, NameError, NodeName};
use keylet_kube::json::Shape;
use keylet_kube::template::{Placeholder, Template};
use serde::{Deserialize, Serialize};

use super::grant::{box_subject, controller_subjects, role};
use super::manifest::{Kind, Manifest};
use super::rbac::Verb::{Create, Delete, DeleteCollection, Get, List, Patch, Watch};
use super::rbac::{PolicyRule, api_group};
use super::{SYSTEM_NAMESPACE, record};
use crate::AdminClient;

/// The label of the boxes' Roles and RoleBindings.
pub const LABEL: &str = "keylet/grant";
/// Their names are this and the box's.
pub const PREFIX: &str = "keylet:grant:";
const TOKENS: &str = "serviceaccounts/token";
const RESOURCES: [&str; 3] = ["secrets", "configmaps", TOKENS];
const NAMESPACES: &str = "granted-namespaces";

/// One `--grant RESOURCE:NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ObjectGrant {
    resource: &'static str,
    pub namespace: NodeName,
    /// It may hold `{name}` and `{label:KEY}`.
    name: Template,
}

/// The ConfigMap that has a key for each namespace in which boxes have had grants, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct NamespaceList {
    data: BTreeMap<String, Option<String>>,
}

impl Filtered for NamespaceList {
    const SHAPE: Shape<'static> = Shape::Members(&[("data", Shape::All)]);
}

impl ObjectGrant {
    /// The rule for one box. `None` if it lacks a label that is needed, or the result is no valid name.
    pub fn rule_for(&self, name: &NodeName, label: &dyn Fn(&str) -> Option<String>) -> Option<PolicyRule> {
        let filled = self.name.fill(&mut |placeholder, _| match placeholder {
            Placeholder::Label(key) => label(key).ok_or(NameError::NotKnownYet),
            _ => Ok(name.to_string()),
        });
        Some(self.rule().named(&[filled.ok()?.parse::<NodeName>().ok()?.as_str()]))
    }

    /// The Role and RoleBinding with which the controller can keep this grant.
    ///
    /// It must hold the right itself, since RBAC lets nobody give more than that. The Role is named after that right,
    /// so that a later `cluster init` with other grants leaves it alone.
    fn controller_rights(&self) -> [Manifest; 2] {
        let mut is_fixed = true;
        let object = self.name.example(&mut |_, _| is_fixed = false).to_ascii_lowercase();
        let (mut name, mut right) =
            (format!("keylet:controller:{}", self.resource.replace('/', "-")), self.rule());
        if is_fixed {
            (name, right) = (format!("{name}:{object}"), right.named(&[&object]));
        }
        let verbs = [List, Watch, Create, Patch, Delete, DeleteCollection];
        let rules = [PolicyRule::new(&verbs, api_group::RBAC, &["roles", "rolebindings"]), right];
        role(self.namespace.as_str(), &name, &controller_subjects(), &rules)
    }

    fn rule(&self) -> PolicyRule {
        let verbs = if self.resource == TOKENS { &[Create][..] } else { &[Get, Watch] };
        PolicyRule::new(verbs, api_group::CORE, &[self.resource])
    }
}

impl FromStr for ObjectGrant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const FORM: &str = "expected RESOURCE:NAMESPACE/NAME, such as secrets:edge/{name}";
        let (resource, (namespace, name)) = text
            .split_once(':')
            .and_then(|(resource, rest)| Some((resource, rest.split_once('/')?)))
            .ok_or(FORM)?;
        let resource = RESOURCES.into_iter().find(|known| known.eq_ignore_ascii_case(resource.trim()));
        let resource = resource.ok_or("RESOURCE is secrets, configmaps or serviceaccounts/token")?;
        let namespace: NodeName =
            namespace.parse().map_err(|_| "NAMESPACE is the name of one namespace, with no placeholder")?;
        let own =
            [SYSTEM_NAMESPACE, record::NAMESPACE, keylet_kube::pki::TokenAccount::NAMESPACE, "kube-system"];
        if own.contains(&namespace.as_str()) {
            return Err(format!(
                "{namespace} holds the cluster's own credentials; keep the boxes' objects in another namespace"
            ));
        }
        let (name, mut is_from_inventory) = (Template::new(name), true);
        let example = name.example(&mut |it, _| {
            is_from_inventory &= matches!(it, Placeholder::Name | Placeholder::Label(_))
        });
        if !is_from_inventory || example.parse::<NodeName>().is_err() {
            return Err("NAME is an object's name, which may hold {name} and {label:KEY}".to_owned());
        }
        Ok(Self { resource, namespace, name })
    }
}

impl Display for ObjectGrant {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}/{}", self.resource, self.namespace, self.name)
    }
}

/// Each namespace that `grants` name, once.
pub fn namespaces_of(grants: &[ObjectGrant]) -> Vec<&NodeName> {
    let mut namespaces = Vec::new();
    for grant in grants {
        namespaces.extend(Some(&grant.namespace).filter(|namespace| !namespaces.contains(namespace)));
    }
    namespaces
}

/// The Roles and RoleBindings with which the controller can keep `grants`.
pub fn controller_rights(grants: &[ObjectGrant]) -> Vec<Manifest> {
    let mut all: Vec<Manifest> = Vec::new();
    for manifest in grants.iter().flat_map(ObjectGrant::controller_rights) {
        if all.iter().all(|other| other.path() != manifest.path()) {
            all.push(manifest);
        }
    }
    all
}

/// The Role that gives a box `rules`, and its RoleBinding.
pub fn box_objects(namespace: &str, identity: &Identity, rules: &[PolicyRule]) -> [Manifest; 2] {
    let mut objects = role(namespace, &format!("{PREFIX}{}", identity.name), &[box_subject(identity)], rules);
    objects
        .iter_mut()
        .for_each(|object| _ = object.metadata.labels.insert(LABEL.to_owned(), "true".to_owned()));
    objects
}

/// The path of all boxes' Roles or RoleBindings in `namespace`.
pub fn collection(kind: Kind, namespace: &str) -> String {
    format!("{}?labelSelector={LABEL}", Manifest::new(kind, Some(namespace), "").collection())
}

/// The namespaces in which boxes may have grants.
pub async fn noted_namespaces(client: &mut AdminClient) -> Result<Vec<String>, ApiError> {
    let list: NamespaceList = client.get(&namespace_list().path()).await?.unwrap_or_default();
    Ok(list.data.into_keys().filter(|name| name.parse::<NodeName>().is_ok()).collect())
}

/// Adds `namespace` to those, or removes it.
pub async fn note_namespace(
    client: &mut AdminClient,
    namespace: &str,
    has_grants: bool,
) -> Result<(), ApiError> {
    let (list, mut patch) = (namespace_list(), NamespaceList::default());
    patch.data.insert(namespace.to_owned(), has_grants.then(String::new));
    client.create(&list.collection(), &list).await?;
    client.patch(&list.path(), &patch).await
}

/// Deletes the RoleBindings of these boxes, which ends their grants without waiting for the controller.
///
/// A failure is only a warning, since the controller removes them too.
pub async fn revoke(client: &mut AdminClient, names: &[NodeName]) {
    if let Err(error) = delete_bindings(client, names).await {
        log::warn!("any grants are left for the controller to remove: {error}");
    }
}

async fn delete_bindings(client: &mut AdminClient, names: &[NodeName]) -> Result<(), ApiError> {
    for namespace in noted_namespaces(client).await? {
        for name in names {
            let binding = Manifest::new(Kind::RoleBinding, Some(&namespace), &format!("{PREFIX}{name}"));
            client.delete(&binding.path(), None).await?;
        }
    }
    Ok(())
}

fn namespace_list() -> Manifest {
    Manifest::new(Kind::ConfigMap, Some(SYSTEM_NAMESPACE), NAMESPACES)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_controller_has_one_role_for_each_right_that_it_needs() {
        let grants =
            ["secrets:a/{name}", "secrets:a/b-{name}", "secrets:a/Motd", "serviceaccounts/token:a/{name}"];
        let all = controller_rights(&grants.map(|grant| grant.parse().unwrap()));
        let roles = all.iter().filter(|it| it.kind == Kind::Role).map(|it| it.metadata.name.as_str());
        let expected =
            ["secrets", "secrets:motd", "serviceaccounts-token"].map(|it| format!("keylet:controller:{it}"));
        assert_eq!(Vec::from_iter(roles), expected);
    }

    #[test]
    fn a_grant_names_one_object_for_each_box_from_the_inventory_alone() {
        let label = |key: &str| {
            [("site", "Oslo"), ("a.io/b", "x_y")].iter().find(|it| it.0 == key).map(|it| it.1.to_owned())
        };
        for (text, expected) in [
            ("secrets:edge/{name}", Ok(Some("gw-1"))),
            (" ConfigMaps:Edge/site-{label:site}", Ok(Some("site-oslo"))),
            ("serviceaccounts/token:edge/shared", Ok(Some("shared"))),
            ("secrets:edge/{label:ring}", Ok(None)),
            ("secrets:edge/{label:a.io/b}", Ok(None)),
            ("secrets:edge/{serial}", Err("may hold")),
            ("secrets:edge/*", Err("may hold")),
            ("secrets:edge/", Err("may hold")),
            ("secrets:{name}/a", Err("no placeholder")),
            ("pods:edge/a", Err("RESOURCE is")),
            ("secrets:edge", Err("expected")),
            ("secrets:Kube-System/{name}", Err("another namespace")),
            ("secrets:keylet-system/a", Err("another namespace")),
            ("configmaps:keylet-fleet/a", Err("another namespace")),
            ("serviceaccounts/token:keylet-tokens/a", Err("another namespace")),
        ] {
            match (text.parse::<ObjectGrant>(), expected) {
                (Ok(grant), Ok(name)) => {
                    let names =
                        grant.rule_for(&"gw-1".parse().unwrap(), &label).map(|rule| rule.resource_names);
                    assert_eq!(names, name.map(|name: &str| vec![name.to_owned()]), "{text}");
                    assert_eq!(grant.to_string().parse(), Ok(grant));
                }
                (found, expected) => assert!(found.unwrap_err().contains(expected.unwrap_err()), "{text}"),
            }
        }
    }
}
