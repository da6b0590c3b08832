//! What a box reads of its record: the ConfigMap that holds what the cluster knows of its name.
//!
//! Only the controller and administrators write records, with the cluster crate.

use keylet_core::limits;
use serde::Deserialize;
use serde_json::Value;

use super::list_watch::decode_with_maps;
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
    enrolled_key: Option<String>,
    listed: Option<String>,
    retired: Option<String>,
    ek: Option<String>,
}

impl Filtered for OwnRecord {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", Shape::Members(&[("labels", Shape::Members(&[(LABEL, Shape::ShortText)]))])),
        (
            "data",
            Shape::Members(&[
                ("format", Shape::ShortText),
                ("recoveryKey", Shape::ShortText),
                ("enrolledKey", Shape::ShortText),
                ("listed", Shape::ShortText),
                ("retired", Shape::ShortText),
                ("ek", Shape::ShortText),
            ]),
        ),
    ]);
}

/// The `format` of a record whose name is bound to a TPM. A controller that cannot check that approves nothing for it.
pub const TPM_FORMAT: &str = "2";

/// What the cluster knows of the box under a name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordState {
    /// The name has no record, or only one that `fleet add` made.
    Missing,
    Enrolled,
    Retired,
}

/// What a record says of its box's recovery key.
#[derive(Default)]
pub struct RecoveryEntry {
    /// The key that is registered.
    pub key: Option<RecoveryKey>,
    /// Whether the name is bound to a TPM, which can then replace that key without its consent.
    pub is_bound_to_tpm: bool,
}

/// Whether this version understands a record whose `format` entry is this.
pub fn is_known_format(format: Option<&str>) -> bool {
    matches!(format, None | Some("1" | TPM_FORMAT))
}

/// Gets what the cluster knows of the box under a name.
pub async fn state(client: &mut Client, name: &NodeName) -> Result<RecordState, ApiError> {
    Ok(match get(client, name).await?.map(|record| record.data) {
        Some(Data { retired: Some(_), .. }) => RecordState::Retired,
        None | Some(Data { listed: Some(_), enrolled_key: None, recovery_key: None, .. }) => {
            RecordState::Missing
        }
        Some(_) => RecordState::Enrolled,
    })
}

/// Gets the recovery key that is registered for a name. `None` if the name has no record.
pub async fn recovery_entry(client: &mut Client, name: &NodeName) -> Result<Option<RecoveryEntry>, ApiError> {
    let Some(OwnRecord { metadata, data }) = get(client, name).await? else { return Ok(None) };
    let is_understood = metadata.labels.record.is_some() && is_known_format(data.format.as_deref());
    let key = data.recovery_key.filter(|_| is_understood).and_then(|key| key.parse().ok());
    Ok(Some(RecoveryEntry { key, is_bound_to_tpm: data.ek.is_some() }))
}

/// Gets the value of each of these labels of a name. `None` if the name has no record.
pub async fn labels(
    client: &mut Client,
    name: &NodeName,
    keys: &[String],
) -> Result<Option<Vec<Option<String>>>, ApiError> {
    let wanted: Vec<_> = keys.iter().map(|key| (key.as_str(), Shape::ShortText)).collect();
    let labels = [("labels", Shape::Members(&wanted))];
    let (path, members) = (format!("{PATH}/{name}"), [("metadata", Shape::Members(&labels))]);
    let kept = client.get_filtered(&path, Shape::Members(&members), limits::OBJECT_BYTES).await?;
    let Some(kept) = kept else { return Ok(None) };
    let record: Value = decode_with_maps(&kept)?;
    let value = |key: &String| record["metadata"]["labels"][key.as_str()].as_str().map(str::to_owned);
    Ok(Some(keys.iter().map(value).collect()))
}

async fn get(client: &mut Client, name: &NodeName) -> Result<Option<OwnRecord>, ApiError> {
    client.get(&format!("{PATH}/{name}")).await
}
