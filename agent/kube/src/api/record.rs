//! A box's record: the ConfigMap that holds what the cluster knows of its name.
//!
//! Only the controller and administrators write records, with the cluster crate. A box reads its own.

use serde::Deserialize;

use super::{ApiError, Client, Filtered};
use crate::calendar::parse_timestamp;
use crate::identity::{IdentityKind, NodeName};
use crate::json::{self, Shape};
use crate::pki::RecoveryKey;

/// The namespace of the records.
pub const NAMESPACE: &str = "keylet-fleet";
/// The collection of the records, each of which has its box's name.
pub const PATH: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
/// The label that tells a record from any other ConfigMap.
pub const LABEL: &str = "keylet/record";

/// What the cluster knows of one box's name.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    /// `None` if any part of the record cannot be understood. Nothing is approved for such a name.
    pub kind: Option<IdentityKind>,
    pub recovery_key: Option<RecoveryKey>,
    pub is_retired: bool,
    /// The resourceVersion of the ConfigMap.
    pub version: String,
    /// When the record was created, in Unix seconds.
    pub created: i64,
    /// The id of the token that enrolled it, and the pin of the key that it did so with.
    pub token: String,
    pub enrolled_key: String,
    /// The pin of the key of its last recovery, and the time of that.
    pub recovered_key: String,
    pub recovered: Option<i64>,
    pub recoveries: i64,
    /// The names and addresses that it has claimed for serving certificates.
    pub serving: Vec<String>,
}

/// A record's ConfigMap as the server sends it, to be converted into a [`Record`].
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RecordObject {
    metadata: Metadata,
    data: Data,
}

/// The part of a record's ConfigMap that its box reads.
#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnRecord {
    metadata: OwnMetadata,
    data: OwnData,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OwnMetadata {
    labels: Labels,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct OwnData {
    format: Option<String>,
    recovery_key: Option<String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Metadata {
    name: String,
    resource_version: String,
    creation_timestamp: Option<String>,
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
    identity: String,
    recovery_key: Option<String>,
    retired: Option<String>,
    token: String,
    enrolled_key: String,
    recovered_key: String,
    recovered: String,
    recoveries: String,
    serving: String,
}

impl Filtered for RecordObject {
    const SHAPE: Shape<'static> = Shape::Members(&[
        (
            "metadata",
            Shape::Members(&[
                ("name", Shape::ShortText),
                ("resourceVersion", Shape::ShortText),
                ("creationTimestamp", Shape::ShortText),
                ("labels", Shape::Members(&[(LABEL, Shape::ShortText)])),
            ]),
        ),
        (
            "data",
            Shape::Members(&[
                ("format", Shape::ShortText),
                ("identity", Shape::ShortText),
                ("recoveryKey", Shape::ShortText),
                ("retired", Shape::ShortText),
                ("token", Shape::ShortText),
                ("enrolledKey", Shape::ShortText),
                ("recoveredKey", Shape::ShortText),
                ("recovered", Shape::ShortText),
                ("recoveries", Shape::ShortText),
                ("serving", Shape::All),
            ]),
        ),
    ]);
}

impl From<RecordObject> for Record {
    fn from(RecordObject { metadata, data }: RecordObject) -> Self {
        let recovery_key = data.recovery_key.as_deref().map(str::parse).transpose();
        let is_understood = is_known_format(&metadata.labels, data.format.as_deref()) && recovery_key.is_ok();
        Self {
            name: metadata.name,
            kind: data.identity.parse().ok().filter(|_| is_understood),
            recovery_key: recovery_key.ok().flatten().filter(|_| is_understood),
            is_retired: data.retired.is_some(),
            version: metadata.resource_version,
            created: metadata.creation_timestamp.as_deref().and_then(parse_timestamp).unwrap_or(i64::MAX),
            token: data.token,
            enrolled_key: data.enrolled_key,
            recovered_key: data.recovered_key,
            recovered: parse_timestamp(&data.recovered),
            recoveries: data.recoveries.trim().parse().unwrap_or(0),
            serving: data.serving.split_terminator(',').map(str::to_owned).collect(),
        }
    }
}

fn is_known_format(labels: &Labels, format: Option<&str>) -> bool {
    labels.record.is_some() && matches!(format, None | Some("1"))
}

/// Gets [`Record::recovery_key`] alone, which is all that a box needs of its record.
pub async fn recovery_key(client: &mut Client, name: &NodeName) -> Result<Option<RecoveryKey>, ApiError> {
    let kept =
        client.get_filtered(&format!("{PATH}/{name}"), RecordObject::SHAPE, RecordObject::MAX_BYTES).await?;
    let OwnRecord { metadata, data } = kept.map(|kept| json::decode(&kept)).transpose()?.unwrap_or_default();
    let key = data.recovery_key.filter(|_| is_known_format(&metadata.labels, data.format.as_deref()));
    Ok(key.and_then(|key| key.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{
"metadata": {"name": "gw-1", "creationTimestamp": "2027-01-01T00:00:00Z", "labels": {"keylet/record": "true"}},
"data": {
  "format": "1",
  "identity": "device",
  "token": "abcdef",
  "enrolledKey": "sha256:00",
  "recoveryKey": "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==",
  "recovered": "2028-01-01T00:00:00Z",
  "recoveredKey": "sha256:11",
  "recoveries": "2",
  "serving": "gw-1.example,10.0.0.1",
  "retired": "",
  "later": "ignored"
}}"#;

    fn read(text: &str) -> Record {
        let mut kept = vec![0; RecordObject::MAX_BYTES];
        let mut filter = crate::json::Filter::new(RecordObject::SHAPE, &mut kept);
        filter.feed(text.as_bytes()).unwrap();
        filter.decode::<RecordObject>().unwrap().into()
    }

    #[test]
    fn a_record_of_the_first_format_is_read() {
        let record = read(SAMPLE);
        assert!(record.is_retired && record.recovery_key.is_some());
        assert_eq!((record.kind, record.recoveries), (Some(IdentityKind::Device), 2));
        assert_eq!((record.created, record.recovered), (1_798_761_600, Some(1_830_297_600)));
        assert_eq!(
            [record.token, record.enrolled_key, record.recovered_key],
            ["abcdef", "sha256:00", "sha256:11"]
        );
        assert_eq!(record.serving, ["gw-1.example", "10.0.0.1"]);
    }

    #[test]
    fn a_record_that_is_not_wholly_understood_has_no_kind_and_stays_retired() {
        for (sound, damaged) in [
            ("MFkw", "?"),
            ("keylet/record", "other"),
            (r#""format": "1""#, r#""format": "2""#),
            ("device", "devise"),
        ] {
            let record = read(&SAMPLE.replace(sound, damaged));
            assert_eq!((record.kind, record.is_retired), (None, true), "{damaged}");
        }
    }
}
