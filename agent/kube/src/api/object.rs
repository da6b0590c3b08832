//! Reading and writing objects of any resource, as documents cut down to a shape.

use keylet_core::limits;

use super::{ApiError, Client, Verb};
use crate::json::Shape;
use crate::text::percent_encode;
use crate::yaml::Value;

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
    const METADATA: Shape = Shape::Members(&[("continue", Shape::All), ("resourceVersion", Shape::Message)]);
    let (members, mut next) = ([("metadata", METADATA), ("items", shape)], String::new());
    let joint = if path.contains('?') { '&' } else { '?' };
    loop {
        let path = format!("{path}{joint}limit={}&continue={}", limits::LIST_PAGE, percent_encode(&next));
        let request = (Verb::Get, path.as_str(), &Value::default());
        let page =
            client.pick(request, Shape::Members(&members), limits::LIST_PAGE * limits::OBJECT_BYTES).await?;
        page.get("items").items().iter().for_each(&mut *each);
        let metadata = page.get("metadata");
        match metadata.text_at("continue").filter(|token| !token.is_empty() && *token != next) {
            Some(token) => next = token.to_owned(),
            None => return Ok(metadata.text_at("resourceVersion").unwrap_or_default().to_owned()),
        }
    }
}
