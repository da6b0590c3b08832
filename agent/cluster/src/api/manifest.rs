//! The objects that keylet creates and labels as its own, and how one is applied to a cluster.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use keylet_kube::api::list_watch::decode_with_maps;
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::json::{self, Shape};
use keylet_kube::pki::short_hash;
use keylet_kube::yaml;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rbac::{PolicyRule, RoleRef, Subject};
use crate::client::{AdminClient, get_object};

const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";
const MANAGER: &str = "keylet";

/// The members of `metadata` that [`is_managed_by_keylet`] and a conditional patch need.
pub const OWNERSHIP: Shape = Shape::Members(&[
    ("name", Shape::ShortText),
    ("resourceVersion", Shape::ShortText),
    ("labels", Shape::Members(&[(MANAGED_BY_LABEL, Shape::ShortText)])),
]);

/// An object to create, labelled as managed by keylet. `B` holds its members beside `metadata`.
#[derive(Clone, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Manifest<B = Body> {
    api_version: &'static str,
    pub kind: Kind,
    pub metadata: ObjectMeta,
    #[serde(flatten)]
    pub body: B,
}

/// The kinds of object that keylet creates from a [`Manifest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Kind {
    ClusterRole,
    ClusterRoleBinding,
    ConfigMap,
    Deployment,
    Lease,
    Namespace,
    Role,
    RoleBinding,
    Secret,
    ServiceAccount,
    ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding,
}

/// The members beside `metadata` of the objects that [`Manifest::apply`] can apply.
#[derive(Clone, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum Body {
    Empty {},
    Data { data: BTreeMap<String, String> },
    Role { rules: Vec<PolicyRule> },
    Binding { role_ref: RoleRef, subjects: Vec<Subject> },
    Spec { spec: yaml::Value },
}

/// What [`Manifest::apply`] did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Applied {
    Created,
    Configured,
    Unchanged,
    /// An object of that name exists without keylet's label, so it was left alone.
    NotManaged,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Existing {
    metadata: ObjectMeta,
}

impl Filtered for Existing {
    const SHAPE: Shape<'static> = Shape::Members(&[("metadata", OWNERSHIP)]);
}

/// How an object in the cluster differs from its [`Manifest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Drift {
    Missing,
    Differs,
    /// It also lacks keylet's label, so [`Manifest::apply`] would leave it alone.
    DiffersAndNotManaged,
}

/// The members of an object that [`Manifest::apply`] keeps up to date. They are only compared, so they are untyped.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Maintained {
    metadata: ObjectMeta,
    rules: Option<Vec<Value>>,
    role_ref: Value,
    subjects: Option<Vec<Value>>,
}

impl Filtered for Maintained {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", OWNERSHIP),
        ("rules", Shape::All),
        ("roleRef", Shape::All),
        ("subjects", Shape::All),
    ]);
}

/// A hash of the [`Maintained`] members of an object, by which two are compared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fingerprint(pub u64);

impl Maintained {
    pub fn fingerprint(self) -> Fingerprint {
        // The server leaves an empty list out, or sends null. A `Value` keeps its members sorted.
        let [rules, subjects] =
            [self.rules, self.subjects].map(|list| Value::Array(list.unwrap_or_default()));
        let text = json::to_string(&Value::Array(vec![rules, self.role_ref, subjects]));
        Fingerprint(short_hash(text.as_bytes()))
    }
}

impl AsRef<ObjectMeta> for Maintained {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

/// Whether an object has keylet's label. keylet changes no other.
pub fn is_managed_by_keylet(metadata: &ObjectMeta) -> bool {
    metadata.labels.get(MANAGED_BY_LABEL).is_some_and(|manager| manager == MANAGER)
}

impl Manifest {
    /// An object with nothing but its metadata. `namespace` is `None` for a cluster-scoped kind.
    pub fn new(kind: Kind, namespace: Option<&str>, name: &str) -> Self {
        let metadata = ObjectMeta {
            namespace: namespace.unwrap_or_default().to_owned(),
            labels: [(MANAGED_BY_LABEL.to_owned(), MANAGER.to_owned())].into(),
            ..ObjectMeta::named(name)
        };
        Self { api_version: kind.api_version_and_resource().0, kind, metadata, body: Body::Empty {} }
    }

    /// The same object with these entries as its `data`.
    pub fn with_data<'a>(self, entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let data = entries.into_iter().map(|(key, value)| (key.to_owned(), value.to_owned())).collect();
        self.with_body(Body::Data { data })
    }

    /// How the cluster's object differs from this, if it does. The `data` of a ConfigMap does not count.
    pub async fn drift(&self, client: &mut AdminClient) -> Result<Option<Drift>, ApiError> {
        let Some(found) = client.get::<Maintained>(&self.path()).await? else {
            return Ok(Some(Drift::Missing));
        };
        let drift =
            if is_managed_by_keylet(&found.metadata) { Drift::Differs } else { Drift::DiffersAndNotManaged };
        Ok((found.fingerprint() != self.fingerprint()).then_some(drift))
    }

    /// The fingerprint that the object has once this is applied.
    pub fn fingerprint(&self) -> Fingerprint {
        decode_with_maps::<Maintained>(json::to_string(&self.body).as_bytes())
            .unwrap_or_default()
            .fingerprint()
    }

    /// Creates the object, or updates it if keylet made it. The `data` of an existing object is never changed.
    pub async fn apply(&self, client: &mut Client) -> Result<Applied, ApiError> {
        let path = self.path();
        let Some(Existing { metadata }) = get_object(client, &path).await? else {
            let is_new = client.create(&self.collection(), self).await?;
            return Ok(if is_new { Applied::Created } else { Applied::Unchanged });
        };
        if !is_managed_by_keylet(&metadata) {
            return Ok(Applied::NotManaged);
        }
        if let Body::Data { .. } = self.body {
            return Ok(Applied::Unchanged);
        }
        // If a patch changes nothing, the server stores nothing and keeps the resourceVersion.
        let patch = Self { metadata: ObjectMeta::at_version(&metadata.resource_version), ..self.clone() };
        let is_same = client.patch_to_version(&path, &patch).await? == metadata.resource_version;
        Ok(if is_same { Applied::Unchanged } else { Applied::Configured })
    }
}

impl<B> Manifest<B> {
    /// The same object with `body` as its members beside `metadata`.
    pub fn with_body<New>(self, body: New) -> Manifest<New> {
        Manifest { api_version: self.api_version, kind: self.kind, metadata: self.metadata, body }
    }

    /// The path to which the object is posted.
    pub fn collection(&self) -> String {
        let (api_version, resource) = self.kind.api_version_and_resource();
        let root = if api_version == "v1" { "api" } else { "apis" };
        match self.metadata.namespace.as_str() {
            "" => format!("/{root}/{api_version}/{resource}"),
            namespace => format!("/{root}/{api_version}/namespaces/{namespace}/{resource}"),
        }
    }

    /// The path of the object itself.
    pub fn path(&self) -> String {
        format!("{}/{}", self.collection(), self.metadata.name)
    }
}

/// Its kind and name, such as `Role kube-public/keylet:trust`.
impl<B> Display for Manifest<B> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let name = format!("{}/{}", self.metadata.namespace, self.metadata.name);
        write!(out, "{:?} {}", self.kind, name.trim_start_matches('/'))
    }
}

impl Kind {
    fn api_version_and_resource(self) -> (&'static str, &'static str) {
        const RBAC: &str = "rbac.authorization.k8s.io/v1";
        const ADMISSION: &str = "admissionregistration.k8s.io/v1";
        match self {
            Self::ClusterRole => (RBAC, "clusterroles"),
            Self::ClusterRoleBinding => (RBAC, "clusterrolebindings"),
            Self::ConfigMap => ("v1", "configmaps"),
            Self::Deployment => ("apps/v1", "deployments"),
            Self::Lease => ("coordination.k8s.io/v1", "leases"),
            Self::Namespace => ("v1", "namespaces"),
            Self::Role => (RBAC, "roles"),
            Self::RoleBinding => (RBAC, "rolebindings"),
            Self::Secret => ("v1", "secrets"),
            Self::ServiceAccount => ("v1", "serviceaccounts"),
            Self::ValidatingAdmissionPolicy => (ADMISSION, "validatingadmissionpolicies"),
            Self::ValidatingAdmissionPolicyBinding => (ADMISSION, "validatingadmissionpolicybindings"),
        }
    }
}
