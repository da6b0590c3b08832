//! ConfigMaps and Secrets that hold the state of a rollout, and change only by compare-and-swap.

use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::api::{ApiError, Client, Verb, object};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;

use crate::AdminError;
use crate::api::manifest::{Kind, Manifest};

/// The value of `v` in what this version writes.
pub const FORMAT: &str = "1";

pub async fn get(client: &mut Client, path: &str) -> Result<Option<Value>, ApiError> {
    const WHOLE: Shape = Shape::Members(&[
        ("metadata", Shape::Members(&[("resourceVersion", Shape::Message)])),
        ("data", Shape::All),
    ]);
    object::get(client, path, WHOLE, BUNDLE_BYTES).await
}

/// Merges `patch` into the object, provided that it is still as `seen`. Otherwise the error is a 409.
pub async fn swap(client: &mut Client, path: &str, seen: &Value, mut patch: Value) -> Result<(), ApiError> {
    let mut metadata = patch.get("metadata").clone();
    metadata.set("resourceVersion", seen.get("metadata").get("resourceVersion").clone());
    patch.set("metadata", metadata);
    object::write(client, Verb::Merge, path, &patch).await
}

/// Makes an object of the core group in keylet's namespace, and that too. What exists stays as it is.
pub async fn ensure(client: &mut Client, kind: Kind, name: &str, data: Value) -> Result<(), ApiError> {
    const SYSTEM: &str = "keylet-system";
    let mut object = Manifest::new(kind, Some(SYSTEM), name);
    if !data.is_null() {
        object = object
            .with_data(data.members().iter().filter_map(|(key, value)| Some((key.as_str(), value.text()?))));
    }
    for manifest in [Manifest::new(Kind::Namespace, None, SYSTEM), object] {
        manifest.apply(client).await?;
    }
    Ok(())
}

/// One value of a Secret; empty where there is none.
pub fn decoded(secret: &Value, key: &str) -> zeroize::Zeroizing<String> {
    use base64::Engine;
    let bytes = base64::prelude::BASE64_STANDARD.decode(secret.get("data").text_at(key).unwrap_or_default());
    String::from_utf8_lossy(&zeroize::Zeroizing::new(bytes.unwrap_or_default())).into_owned().into()
}

/// A format that is raised cannot be rewritten safely by this version.
pub fn check_format(object: &str, version: Option<&str>) -> Result<(), AdminError> {
    match version {
        None | Some(FORMAT) => Ok(()),
        Some(other) => Err(Problem::new(
            Reason::Conflict,
            format_args!("{object} is in format {other}, and this keylet knows {FORMAT}"),
            "use the newer keylet that wrote it",
        )
        .into()),
    }
}

pub fn damaged(object: &str, cause: &dyn std::fmt::Display) -> AdminError {
    let message = format_args!("{object} cannot be used: {cause}");
    Problem::new(Reason::StateDamaged, message, "correct it with `kubectl edit`, or restore it").into()
}

pub fn to_problem(fault: AdminError, client: &Client) -> Problem {
    match fault {
        AdminError::Api(error) if error.is_status(409) => {
            Problem::new(Reason::Conflict, format_args!("others keep changing it: {error}"), "try again")
        }
        AdminError::Api(error) => crate::explain(&error, client),
        AdminError::Other(problem) => problem,
    }
}
