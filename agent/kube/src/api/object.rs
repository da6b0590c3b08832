//! What all API objects share: their metadata, and the requests that create, patch and delete them.

use std::collections::BTreeMap;

use keylet_core::limits;
use serde::{Deserialize, Deserializer, Serialize};

use super::list_watch::{ListWatch, OnUnreadable};
use super::{ApiError, Client, Filtered, Ignored, Verb};
use crate::calendar::parse_timestamp;
use crate::json::Shape;
use crate::yaml::Value;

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
    pub const IDENTIFIERS: Shape<'static> = IDENTIFIERS;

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

/// The part of `metadata` that tells which object this is.
pub const IDENTIFIERS: Shape = Shape::Members(&[
    ("name", Shape::Message),
    ("uid", Shape::Message),
    ("resourceVersion", Shape::Message),
    ("creationTimestamp", Shape::Message),
]);

/// `None` if there is no such object. `capacity` bounds what is kept of it.
pub async fn get(
    client: &mut Client,
    path: &str,
    shape: Shape<'_>,
    capacity: usize,
) -> Result<Option<Value>, ApiError> {
    match client.pick((Verb::Get, path, &Value::default()), shape, capacity).await {
        Err(error) if error.is_status(404) => Ok(None),
        result => result.map(Some),
    }
}

/// For a write whose reply is of no interest.
pub async fn write(client: &mut Client, verb: Verb, path: &str, body: &Value) -> Result<(), ApiError> {
    client.pick((verb, path, body), Shape::Members(&[]), 2).await.map(drop)
}

/// Returns whether it was made; `false` if one of that name is there already.
pub async fn create(client: &mut Client, collection: &str, body: &Value) -> Result<bool, ApiError> {
    match write(client, Verb::Post, collection, body).await {
        Err(error) if error.is_status(409) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Returns whether there was one. With a `version`, an object that has changed since is a 409.
pub async fn delete(client: &mut Client, path: &str, version: Option<&str>) -> Result<bool, ApiError> {
    let options = Value::map([("preconditions", Value::map([("resourceVersion", version.into())]))]);
    match write(client, Verb::Delete, path, &options).await {
        Err(error) if error.is_status(404) => Ok(false),
        result => result.map(|()| true),
    }
}

/// The object's resourceVersion, if it exists.
pub async fn version(client: &mut Client, path: &str) -> Result<Option<String>, ApiError> {
    let found = get(client, path, Shape::Members(&[("metadata", IDENTIFIERS)]), limits::OBJECT_BYTES).await?;
    Ok(found.map(|object| metadata(&object, "resourceVersion").to_owned()))
}

/// Empty where `object` lacks it.
pub fn metadata<'a>(object: &'a Value, key: &str) -> &'a str {
    object.get("metadata").text_at(key).unwrap_or_default()
}

/// A merge patch of `data` that applies only to the object as it was at `version`.
pub fn data_patch(version: &str, data: Value) -> Value {
    Value::map([("metadata", Value::map([("resourceVersion", version.into())])), ("data", data)])
}

/// Shows each object to `each`, a page at a time, and returns the list's resourceVersion.
///
/// `path` may have a query, such as a selector.
pub async fn list(
    client: &mut Client,
    path: &str,
    shape: Shape<'_>,
    each: &mut dyn FnMut(&Value),
) -> Result<String, ApiError> {
    let each = |object: serde_json::Value| {
        each(&crate::yaml::parse(crate::json::to_string(&object).as_bytes()).unwrap_or_default())
    };
    ListWatch { path, shape, max_object_bytes: limits::OBJECT_BYTES }
        .list(client, OnUnreadable::Fail, each)
        .await
}
