//! What all API objects share: their metadata, and the requests that create, patch and delete them.

use std::collections::BTreeMap;

use keylet_core::limits;
use serde::{Deserialize, Deserializer, Serialize};

use super::{ApiError, Client, Filtered, Ignored, Verb};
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
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "string_map")]
    pub labels: BTreeMap<String, String>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "string_map")]
    pub annotations: BTreeMap<String, String>,
}

/// An object of any resource, of which only [`ObjectMeta::IDENTIFIERS`] is read.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(default)]
pub struct PartialObjectMetadata {
    pub metadata: ObjectMeta,
}

#[derive(Serialize)]
struct DeleteOptions<'a> {
    preconditions: Preconditions<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Preconditions<'a> {
    resource_version: Option<&'a str>,
}

impl ObjectMeta {
    /// The members of `metadata` that tell which object this is, and which version of it.
    pub const IDENTIFIERS: Shape<'static> = Shape::Members(&[
        ("name", Shape::ShortText),
        ("uid", Shape::ShortText),
        ("resourceVersion", Shape::ShortText),
        ("creationTimestamp", Shape::ShortText),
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
    /// Creates an object in `collection`. Returns `false` if one of that name exists already.
    pub async fn create(&mut self, collection: &str, object: &impl Serialize) -> Result<bool, ApiError> {
        match self.write::<Ignored, _>(Verb::Post, collection, object).await {
            Err(error) if error.is_status(409) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// Creates an object in `collection`. It is a 409 if one of that name exists already.
    pub async fn create_new(&mut self, collection: &str, object: &impl Serialize) -> Result<(), ApiError> {
        self.write::<Ignored, _>(Verb::Post, collection, object).await.map(drop)
    }

    /// Applies a JSON merge patch.
    pub async fn patch(&mut self, path: &str, patch: &impl Serialize) -> Result<(), ApiError> {
        self.write::<Ignored, _>(Verb::Merge, path, patch).await.map(drop)
    }

    /// Deletes an object, and returns whether there was one.
    ///
    /// With a `resource_version`, it is a 409 if the object has changed since.
    pub async fn delete(&mut self, path: &str, resource_version: Option<&str>) -> Result<bool, ApiError> {
        let options = DeleteOptions { preconditions: Preconditions { resource_version } };
        match self.write::<Ignored, _>(Verb::Delete, path, &options).await {
            Err(error) if error.is_status(404) => Ok(false),
            result => result.map(|_| true),
        }
    }

    /// The resourceVersion of an object. `None` if there is no such object.
    pub async fn resource_version(&mut self, path: &str) -> Result<Option<String>, ApiError> {
        Ok(self.get::<PartialObjectMetadata>(path).await?.map(|object| object.metadata.resource_version))
    }
}

/// Reads a map of strings, or `null`. serde-json-core can read a key only into a `heapless` string.
fn string_map<'de, D: Deserializer<'de>>(input: D) -> Result<BTreeMap<String, String>, D::Error> {
    type Key = heapless::String<{ limits::JSON_KEY_BYTES }>;
    let map = Option::<BTreeMap<Key, String>>::deserialize(input)?;
    Ok(map.into_iter().flatten().map(|(key, value)| (key.to_string(), value)).collect())
}
