//! What all API objects share: their metadata.

use std::collections::BTreeMap;

use keylet_core::limits;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use super::{ApiError, Client, Filtered};
use crate::calendar::parse_timestamp;
use crate::json::Shape;

/// The `metadata` of an API object. A member that is absent, or that the filter dropped, is empty.
///
/// Empty members are not written, so this also serves in a new object and in a merge patch.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ObjectMeta {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub name: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub uid: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub resource_version: String,
    #[serde(skip_serializing)]
    pub creation_timestamp: Option<String>,
    /// Set once the object has been deleted, for as long as a finalizer keeps it.
    #[serde(skip_serializing)]
    pub deletion_timestamp: Option<String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "string_map")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "string_map")]
    pub annotations: BTreeMap<String, String>,
}

/// An object of any resource, of which only [`ObjectMeta::IDENTIFIERS`] is read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PartialObjectMetadata {
    pub metadata: ObjectMeta,
}

impl ObjectMeta {
    /// The members of `metadata` that tell which object this is, which version of it, and whether it is deleted.
    pub const IDENTIFIERS: Shape<'static> = Shape::Members(&[
        ("name", Shape::ShortText),
        ("uid", Shape::ShortText),
        ("resourceVersion", Shape::ShortText),
        ("creationTimestamp", Shape::ShortText),
        ("deletionTimestamp", Shape::ShortText),
    ]);

    /// The metadata of a new object.
    pub fn named(name: impl Into<String>) -> Self {
        Self { name: name.into(), ..Self::default() }
    }

    /// The metadata of a patch that fails with 409 unless the object is still at `resource_version`.
    pub fn at_version(resource_version: impl Into<String>) -> Self {
        Self { resource_version: resource_version.into(), ..Self::default() }
    }

    /// When the object was created, in Unix seconds.
    pub fn created(&self) -> Option<i64> {
        parse_timestamp(self.creation_timestamp.as_deref()?)
    }
}

impl Filtered for PartialObjectMetadata {
    const SHAPE: Shape<'static> = Shape::Members(&[("metadata", ObjectMeta::IDENTIFIERS)]);
}

impl AsRef<ObjectMeta> for PartialObjectMetadata {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl Client {
    /// The resourceVersion of an object. `None` if there is no such object.
    pub async fn resource_version(&mut self, path: &str) -> Result<Option<String>, ApiError> {
        Ok(self.get::<PartialObjectMetadata>(path).await?.map(|object| object.metadata.resource_version))
    }
}

/// Reads a map of strings, or `null`. serde-json-core can read a key only into a `heapless` string.
fn string_map<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    Ok(Option::<StringMap>::deserialize(input)?.unwrap_or_default().0)
}

#[derive(Default)]
struct StringMap(BTreeMap<String, String>);

impl<'de> Deserialize<'de> for StringMap {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for StringMap {
    type Value = Self;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("a map of strings")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut members: A) -> Result<Self, A::Error> {
        while let Some((key, value)) =
            members.next_entry::<heapless::String<{ limits::JSON_KEY_BYTES }>, _>()?
        {
            self.0.insert(key.to_string(), value);
        }
        Ok(self)
    }
}
