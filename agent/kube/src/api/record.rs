//! What a box reads of its record: the ConfigMap that holds what the cluster knows of its name.
//!
//! Only the controller and administrators write records, with the cluster crate.

use serde::Deserialize;

use super::{ApiError, Client, Filtered};
use crate::identity::NodeName;
use crate::json::Shape;
use crate::pki::RecoveryKey;

/// The namespace of the records.
pub const NAMESPACE: &str = "keylet-fleet";
/// The collection of the records, each of which has its box's name.
pub const PATH: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
/// The label that tells a record from any other ConfigMap.
pub const LABEL: &str = "keylet/record";

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnRecord {
    metadata: Metadata,
    data: Data,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Metadata {
    labels: Labels,
}

#[derive(Default, Deserialize)]
struct Labels {
    /// [`LABEL`].
    #[serde(rename = "keylet/record")]
    record: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Data {
    format: Option<String>,
    recovery_key: Option<String>,
}

impl Filtered for OwnRecord {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", Shape::Members(&[("labels", Shape::Members(&[(LABEL, Shape::ShortText)]))])),
        ("data", Shape::Members(&[("format", Shape::ShortText), ("recoveryKey", Shape::ShortText)])),
    ]);
}

/// Whether this version understands a record whose `format` entry is this.
pub fn is_known_format(format: Option<&str>) -> bool {
    matches!(format, None | Some("1"))
}

/// Gets the recovery key that is registered for a name.
pub async fn recovery_key(client: &mut Client, name: &NodeName) -> Result<Option<RecoveryKey>, ApiError> {
    let OwnRecord { metadata, data } = client.get(&format!("{PATH}/{name}")).await?.unwrap_or_default();
    let is_understood = metadata.labels.record.is_some() && is_known_format(data.format.as_deref());
    Ok(data.recovery_key.filter(|_| is_understood).and_then(|key| key.parse().ok()))
}
