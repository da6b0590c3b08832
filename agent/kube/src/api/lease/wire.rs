//! A Lease as it is sent and received in JSON.

use serde::{Deserialize, Serialize};

use super::annotations::{CHECK_IN, PROBLEM, ROTATE};
use crate::api::{Filtered, ObjectMeta};
use crate::json::Shape;

/// The members that keylet reads of a Lease.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct LeaseObject {
    pub metadata: Metadata,
    pub spec: Spec,
}

/// The same members as the cluster commands and the controller read them, with the metadata of any object.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ListedLease {
    metadata: ObjectMeta,
    spec: Spec,
}

/// What is read of a Lease's `metadata`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub resource_version: String,
    pub annotations: Option<Annotations>,
}

/// keylet's annotations of a Lease, unparsed.
#[derive(Default, Deserialize)]
pub struct Annotations {
    #[serde(rename = "keylet/check-in")]
    pub check_in: Option<String>,
    #[serde(rename = "keylet/problem")]
    pub problem: Option<String>,
    #[serde(rename = "keylet/rotate")]
    pub rotate: Option<String>,
}

/// What is read of a Lease's `spec`.
#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Spec {
    pub holder_identity: Option<String>,
    pub renew_time: Option<String>,
}

impl Filtered for LeaseObject {
    /// Each string is cut short, so that no box can make the list of all Leases too large to read.
    const SHAPE: Shape<'static> = Shape::Members(&[
        (
            "metadata",
            Shape::Members(&[
                ("name", Shape::ShortText),
                ("namespace", Shape::ShortText),
                ("resourceVersion", Shape::ShortText),
                (
                    "annotations",
                    Shape::Members(&[
                        (CHECK_IN, Shape::ShortText),
                        (PROBLEM, Shape::ShortText),
                        (ROTATE, Shape::ShortText),
                    ]),
                ),
            ]),
        ),
        ("spec", Shape::Members(&[("holderIdentity", Shape::ShortText), ("renewTime", Shape::ShortText)])),
    ]);
}

impl Filtered for ListedLease {
    const SHAPE: Shape<'static> = LeaseObject::SHAPE;
}

impl AsRef<ObjectMeta> for ListedLease {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl From<ListedLease> for LeaseObject {
    fn from(ListedLease { metadata, spec }: ListedLease) -> Self {
        let ObjectMeta { name, namespace, resource_version, mut annotations, .. } = metadata;
        let [check_in, problem, rotate] = [CHECK_IN, PROBLEM, ROTATE].map(|key| annotations.remove(key));
        let annotations = Some(Annotations { check_in, problem, rotate });
        Self { metadata: Metadata { name, namespace, resource_version, annotations }, spec }
    }
}

/// A merge patch of a Lease, or a new Lease. A member that is `None` is not sent.
#[derive(Default, Serialize)]
pub struct LeasePatch<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<MetadataPatch<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<SpecPatch<'a>>,
}

/// What is written of a Lease's `metadata`.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct MetadataPatch<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_version: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub annotations: Option<AnnotationsPatch<'a>>,
    /// A list of one empty entry tells the API server to clear them, which halves the size of the Lease.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub managed_fields: Option<[EmptyEntry; 1]>,
}

/// The JSON object `{}`.
#[derive(Clone, Copy, Serialize)]
pub struct EmptyEntry {}

/// The annotations to set. `Some(None)` is sent as `null`, which removes one.
#[derive(Clone, Copy, Default, Serialize)]
pub struct AnnotationsPatch<'a> {
    #[serde(rename = "keylet/check-in", skip_serializing_if = "Option::is_none")]
    pub check_in: Option<&'a str>,
    #[serde(rename = "keylet/problem", skip_serializing_if = "Option::is_none")]
    pub problem: Option<Option<&'a str>>,
    #[serde(rename = "keylet/rotate", skip_serializing_if = "Option::is_none")]
    pub rotate: Option<Option<&'a str>>,
    #[serde(rename = "keylet/volumes", skip_serializing_if = "Option::is_none")]
    pub volumes: Option<&'a str>,
}

/// What is written of a Lease's `spec`.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SpecPatch<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub holder_identity: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lease_duration_seconds: Option<u64>,
    pub renew_time: String,
}

impl<'a> From<MetadataPatch<'a>> for LeasePatch<'a> {
    fn from(metadata: MetadataPatch<'a>) -> Self {
        Self { metadata: Some(metadata), spec: None }
    }
}
