//! The ConfigMaps and Secrets that hold the state of a rollout.
//!
//! They are changed by merge patch, so keys that this version does not know stay. A patch that depends on what
//! was read names that resourceVersion, and fails with 409 if the object has changed since.

use std::fmt::Display;

use keylet_core::limits::rollout::BUNDLE_BYTES;
use keylet_kube::api::object::ObjectMeta;
use keylet_kube::api::{ApiError, Client, Filtered};
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::api::SYSTEM_NAMESPACE;
use crate::api::manifest::{Kind, Manifest};
use crate::{AdminError, explain};

/// The format version that this keylet reads and writes, stored under the key `v`.
pub const FORMAT: &str = "1";

/// A ConfigMap or a Secret whose `data` is a `D`, or a merge patch of one.
#[derive(Default, Serialize, Deserialize)]
pub struct DataObject<D> {
    #[serde(default)]
    pub metadata: ObjectMeta,
    #[serde(default)]
    pub data: D,
}

impl<D: DeserializeOwned + Default> Filtered for DataObject<D> {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", Shape::Members(&[("resourceVersion", Shape::ShortText)])),
        ("data", Shape::All),
    ]);
    const MAX_BYTES: usize = BUNDLE_BYTES;
}

/// Creates keylet's namespace and an object in it. What exists already keeps its data.
pub async fn create_if_absent(client: &mut Client, object: Manifest) -> Result<(), ApiError> {
    for manifest in [Manifest::new(Kind::Namespace, None, SYSTEM_NAMESPACE), object] {
        manifest.apply(client).await?;
    }
    Ok(())
}

/// Refuses an object in a newer format, which this version could not rewrite safely.
pub fn check_format(object: &str, version: Option<&str>) -> Result<(), Problem> {
    match version {
        None | Some(FORMAT) => Ok(()),
        Some(other) => Err(Problem::new(
            Reason::Conflict,
            format_args!("{object} is in format {other}, and this keylet knows {FORMAT}"),
            "use the newer keylet that wrote it",
        )),
    }
}

/// The problem of a stored object that cannot be understood.
pub fn damaged(object: &str, cause: &dyn Display) -> Problem {
    let message = format_args!("{object} cannot be used: {cause}");
    Problem::new(Reason::StateDamaged, message, "correct it with `kubectl edit`, or restore it")
}

/// Explains the failure of a command that has already been repeated after each conflict.
pub fn to_problem(error: AdminError, client: &Client) -> Problem {
    match error {
        AdminError::Api(error) if error.is_status(409) => {
            Problem::new(Reason::Conflict, format_args!("others keep changing it: {error}"), "try again")
        }
        AdminError::Api(error) => explain(&error, client),
        AdminError::Other(problem) => problem,
    }
}
