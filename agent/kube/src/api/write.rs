//! The requests that create, patch and delete an object, each with the right result even if its reply is lost.
//!
//! A write that gets no answer may have taken effect. One that is then sent again collides with itself: a 409, or
//! for a deletion a 404. In both cases the object is read back, and the write has succeeded if it shows there.

use keylet_core::limits::controller::CONFIG_MAP_BYTES;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use zeroize::{Zeroize, Zeroizing};

use super::{ApiError, Client, Filtered, Ignored, Pending, Verb};
use crate::json::{self, Shape};
use crate::text::percent_encode;

#[derive(Serialize)]
struct DeleteOptions<'a> {
    preconditions: Preconditions<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Preconditions<'a> {
    resource_version: Option<&'a str>,
}

/// The reply to a write.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Written {
    metadata: Version,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Version {
    resource_version: String,
}

impl Filtered for Written {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("metadata", Shape::Members(&[("resourceVersion", Shape::ShortText)]))]);
}

/// An object of any resource. It may be a Secret, so its strings are wiped when it is dropped.
struct AnyObject(Value);

impl Client {
    /// Creates an object in `collection`. Returns `false` if one of that name exists already.
    pub fn create<'a>(&'a mut self, collection: &'a str, object: &impl Serialize) -> Pending<'a, bool> {
        unless_it_exists(self.create_new(collection, object))
    }

    /// Creates an object in `collection`. It is a 409 if one of that name exists already.
    pub fn create_new<'a>(&'a mut self, collection: &'a str, object: &impl Serialize) -> Pending<'a, ()> {
        without_version(self.write_and_confirm(Verb::Post, collection, json::to_string(object)))
    }

    /// Applies a JSON merge patch.
    pub fn patch<'a>(&'a mut self, path: &'a str, patch: &impl Serialize) -> Pending<'a, ()> {
        without_version(self.patch_to_version(path, patch))
    }

    /// As [`Client::patch`], and returns the object's resourceVersion afterwards.
    pub fn patch_to_version<'a>(&'a mut self, path: &'a str, patch: &impl Serialize) -> Pending<'a, String> {
        self.write_and_confirm(Verb::Merge, path, json::to_string(patch))
    }

    /// Deletes an object, and returns whether there was one. After a lost reply, there is taken to have been.
    ///
    /// With a `resource_version`, it is a 409 if the object has changed since.
    pub async fn delete(&mut self, path: &str, resource_version: Option<&str>) -> Result<bool, ApiError> {
        let options = DeleteOptions { preconditions: Preconditions { resource_version } };
        let Err(error) = self.write::<Ignored, _>(Verb::Delete, path, &options).await else {
            return Ok(true);
        };
        if error.is_status(404) {
            return Ok(self.was_resent);
        }
        if self.is_worth_reading_back(&error) && matches!(self.get::<Ignored>(path).await, Ok(None)) {
            return Ok(true);
        }
        Err(error)
    }

    /// Returns the object's resourceVersion after the write.
    fn write_and_confirm<'a>(&'a mut self, verb: Verb, path: &'a str, body: String) -> Pending<'a, String> {
        let body = Zeroizing::new(body);
        Box::pin(async move {
            match self
                .call::<Written>((verb, path, body.as_bytes()), Written::SHAPE, Written::MAX_BYTES)
                .await
            {
                Err(error) if self.is_worth_reading_back(&error) => {
                    let sent =
                        AnyObject(super::list_watch::decode_with_maps(body.as_bytes()).unwrap_or_default());
                    match Box::pin(self.read_back(verb, path, sent)).await {
                        Ok(Some(version)) => Ok(version),
                        // A 409 would claim that the write had no effect, which is not known. A writer that may not
                        // read the object, such as a controller with a watch, has other means to find out.
                        Err(unread) if error.is_status(409) && !unread.is_status(403) => Err(unread),
                        _ => Err(error),
                    }
                }
                result => result.map(|written| written.metadata.resource_version),
            }
        })
    }

    /// Whether the last request may have taken effect in spite of `error`, and the server has asked for no pause.
    fn is_worth_reading_back(&self, error: &ApiError) -> bool {
        let is_refusal = matches!(error, ApiError::Dial(_) | ApiError::Status { code: ..500, .. });
        (self.was_resent || !is_refusal) && error.retry_after().is_none()
    }

    /// The resourceVersion of the object that `sent` was for, if that has all that was sent.
    async fn read_back(
        &mut self,
        verb: Verb,
        path: &str,
        mut sent: AnyObject,
    ) -> Result<Option<String>, ApiError> {
        // With a query the write may be a dry run, and without a name there is nothing to look for.
        let path = match (verb, sent.0["metadata"]["name"].as_str()) {
            _ if path.contains('?') => return Ok(None),
            (Verb::Post, Some(name)) => format!("{path}/{}", percent_encode(name)),
            (Verb::Post, None) => return Ok(None),
            _ => path.to_owned(),
        };
        let Some(json) = self.get_filtered(&path, Shape::All, CONFIG_MAP_BYTES).await? else {
            return Ok(None);
        };
        let stored = AnyObject(super::list_watch::decode_with_maps(&json)?);
        if let Some(precondition) = sent.0.pointer_mut("/metadata/resourceVersion") {
            *precondition = stored.0["metadata"]["resourceVersion"].clone();
        }
        let version = stored.0["metadata"]["resourceVersion"].as_str();
        Ok(version.filter(|_| includes(&stored.0, &sent.0)).map(str::to_owned))
    }
}

fn without_version(write: Pending<'_, String>) -> Pending<'_, ()> {
    Box::pin(async { write.await.map(drop) })
}

fn unless_it_exists(create: Pending<'_, ()>) -> Pending<'_, bool> {
    Box::pin(async {
        match create.await {
            Err(error) if error.is_status(409) => Ok(false),
            result => result.map(|()| true),
        }
    })
}

/// Whether `stored` has all that `sent` sets, and nothing that it removes. The server adds defaults, and leaves
/// out what is empty.
fn includes(stored: &Value, sent: &Value) -> bool {
    match (stored, sent) {
        (_, Value::Object(members)) => members.iter().all(|(name, member)| includes(&stored[name], member)),
        (Value::Array(stored), Value::Array(sent)) => {
            stored.len() == sent.len() && stored.iter().zip(sent).all(|(stored, sent)| includes(stored, sent))
        }
        (Value::Null, Value::Array(items)) => items.is_empty(),
        (Value::Null, Value::String(text)) => text.is_empty(),
        _ => stored == sent,
    }
}

impl Drop for AnyObject {
    fn drop(&mut self) {
        fn wipe(value: &mut Value) {
            match value {
                Value::String(text) => text.zeroize(),
                Value::Array(items) => items.iter_mut().for_each(wipe),
                Value::Object(members) => members.values_mut().for_each(wipe),
                _ => {}
            }
        }
        wipe(&mut self.0);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_write_shows_only_if_all_of_it_is_there() {
        let stored = json!({"data": {"a": "1", "b": "2"}, "rules": [{"verb": "get", "default": true}]});
        for (sent, expected) in [
            (json!({"data": {"a": "1"}}), true),
            (json!({"data": {"a": "1", "b": "3"}}), false),
            (json!({"data": {"c": "1"}}), false),
            (json!({"data": {"c": null}, "spec": {"text": "", "list": []}}), true),
            (json!({"data": {"a": null}}), false),
            (json!({"data": {"a": ""}}), false),
            (json!({"rules": [{"verb": "get"}]}), true),
            (json!({"rules": [{"verb": "list"}]}), false),
            (json!({"rules": []}), false),
        ] {
            assert_eq!(includes(&stored, &sent), expected, "{sent}");
        }
    }
}
