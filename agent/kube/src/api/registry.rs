//! What the cluster knows of each name: one ConfigMap, which only the controller and administrators write.

use keylet_core::limits;

use super::bootstrap_token::decoded;
use super::{ApiError, Client, Verb, object};
use crate::calendar::parse_timestamp;
use crate::identity::{IdentityKind, NodeName};
use crate::json::Shape;
use crate::pki::{BootstrapToken, RecoveryKey};
use crate::yaml::Value;

pub const NAMESPACE: &str = "keylet-fleet";
/// The ConfigMaps with the label [`LABEL`] are the records, each under its box's name.
pub const PATH: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
pub const LABEL: &str = "keylet/record";
/// Kubernetes keeps a ConfigMap of this name in every namespace, so no box can have it.
pub const RESERVED_NAME: &str = "kube-root-ca.crt";
/// Every box may read this Secret. Its `token` is the fleet's recovery token.
pub const RECOVERY_TOKEN_PATH: &str = "/api/v1/namespaces/keylet-system/secrets/recovery-token";

pub const RECORD: Shape = Shape::Members(&[
    (
        "metadata",
        Shape::Members(&[
            ("name", Shape::Message),
            ("resourceVersion", Shape::Message),
            ("creationTimestamp", Shape::Message),
            ("labels", Shape::Members(&[(LABEL, Shape::Message)])),
        ]),
    ),
    (
        "data",
        Shape::Members(&[
            ("format", Shape::Message),
            ("identity", Shape::Message),
            ("recoveryKey", Shape::Message),
            ("retired", Shape::Message),
            ("token", Shape::Message),
            ("enrolledKey", Shape::Message),
            ("recoveredKey", Shape::Message),
            ("recovered", Shape::Message),
            ("recoveries", Shape::Message),
            ("serving", Shape::All),
        ]),
    ),
]);

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    /// `None` if any part of the record cannot be understood. Nothing is approved for such a name.
    pub kind: Option<IdentityKind>,
    pub recovery_key: Option<RecoveryKey>,
    pub is_retired: bool,
    pub version: String,
    /// Unix seconds.
    pub created: i64,
    /// The id of the token that enrolled it, and the pin of the key that it did so with.
    pub token: String,
    pub enrolled_key: String,
    /// The pin of the key of its last recovery, and the time of that.
    pub recovered_key: String,
    pub recovered: Option<i64>,
    pub recoveries: i64,
    /// The names and addresses of its last request for a serving certificate.
    pub serving: Vec<String>,
}

impl Record {
    pub fn from_node(node: &Value) -> Self {
        let data = node.get("data");
        let text = |key| data.text_at(key).unwrap_or_default().to_owned();
        let key = data.text_at("recoveryKey").map(str::parse).transpose();
        let is_sound = node.get("metadata").get("labels").text_at(LABEL).is_some()
            && matches!(data.text_at("format"), None | Some("1"))
            && key.is_ok();
        Self {
            name: object::metadata(node, "name").to_owned(),
            kind: text("identity").parse().ok().filter(|_| is_sound),
            recovery_key: key.ok().flatten().filter(|_| is_sound),
            is_retired: data.text_at("retired").is_some(),
            version: object::metadata(node, "resourceVersion").to_owned(),
            created: parse_timestamp(object::metadata(node, "creationTimestamp")).unwrap_or(i64::MAX),
            token: text("token"),
            enrolled_key: text("enrolledKey"),
            recovered_key: text("recoveredKey"),
            recovered: parse_timestamp(&text("recovered")),
            recoveries: data.get("recoveries").integer().unwrap_or(0),
            serving: text("serving").split_terminator(',').map(str::to_owned).collect(),
        }
    }
}

pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Record>, ApiError> {
    let found = object::get(client, &format!("{PATH}/{name}"), RECORD, limits::OBJECT_BYTES).await?;
    Ok(found.as_ref().map(Record::from_node))
}

/// In the order of their names.
pub async fn list(client: &mut Client) -> Result<Vec<Record>, ApiError> {
    let (path, mut records) = (format!("{PATH}?labelSelector={LABEL}"), Vec::new());
    // etcd lists in that order, but not every store does.
    let mut keep = |node: &Value| {
        let record = Record::from_node(node);
        records.insert(records.partition_point(|other: &Record| other.name < record.name), record);
    };
    object::list(client, &path, RECORD, &mut keep).await?;
    Ok(records)
}

/// Sets `data` in the record, or makes one of `kind`. It is a 409 unless the record is still as `seen`.
pub async fn write(
    client: &mut Client,
    name: &NodeName,
    kind: &IdentityKind,
    seen: Option<&Record>,
    mut data: Value,
) -> Result<(), ApiError> {
    let labels = Value::map([(LABEL, "true".into())]);
    let (verb, path, metadata) = match seen {
        Some(seen) => (Verb::Merge, format!("{PATH}/{name}"), ("resourceVersion", seen.version.clone())),
        None => {
            data.set("format", "1".into());
            data.set("identity", kind.to_string().into());
            (Verb::Post, PATH.to_owned(), ("name", name.to_string()))
        }
    };
    let metadata = Value::map([(metadata.0, metadata.1.into()), ("labels", labels)]);
    object::write(client, verb, &path, &Value::map([("metadata", metadata), ("data", data)])).await
}

/// `None` where the cluster offers no recovery.
pub async fn recovery_token(client: &mut Client) -> Result<Option<BootstrapToken>, ApiError> {
    const SECRET: Shape = Shape::Members(&[("data", Shape::Members(&[("token", Shape::Message)]))]);
    let secret = match object::get(client, RECOVERY_TOKEN_PATH, SECRET, limits::OBJECT_BYTES).await {
        Err(error) if error.is_status(403) => None,
        result => result?,
    };
    Ok(secret.and_then(|secret| decoded(&secret, "token").parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"
metadata: {name: gw-1, creationTimestamp: "2027-01-01T00:00:00Z", labels: {keylet/record: "true"}}
data:
  format: "1"
  identity: device
  token: abcdef
  enrolledKey: sha256:00
  recoveryKey: MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==
  recovered: "2028-01-01T00:00:00Z"
  recoveredKey: sha256:11
  recoveries: "2"
  serving: gw-1.example,10.0.0.1
  retired: ""
  later: ignored
"#;

    fn read(text: &str) -> Record {
        Record::from_node(&crate::yaml::parse(text.as_bytes()).unwrap())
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
            ("format: \"1\"", "format: \"2\""),
            ("device", "devise"),
        ] {
            let record = read(&SAMPLE.replace(sound, damaged));
            assert_eq!((record.kind, record.is_retired), (None, true), "{damaged}");
        }
    }
}
