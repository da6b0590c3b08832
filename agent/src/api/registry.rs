//! What the cluster knows of each name: one ConfigMap, which only the controller and administrators write.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;

use super::{ApiError, Client, object};
use crate::config::{Kind, NodeName};
use crate::document::Node;
use crate::pki::{BootstrapToken, RecoveryKey};
use crate::transport::json::Shape;

/// The ConfigMaps with the label [`LABEL`] are the records, each under its box's name.
pub const PATH: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
pub const LABEL: &str = "keylet/record";
/// Every box may read this Secret. Its `token` is the fleet's recovery token.
pub const RECOVERY_TOKEN_PATH: &str = "/api/v1/namespaces/keylet-system/secrets/recovery-token";

pub const RECORD: Shape = Shape::Members(&[
    ("metadata", Shape::Members(&[("name", Shape::Message), ("resourceVersion", Shape::Message)])),
    (
        "data",
        Shape::Members(&[
            ("identity", Shape::Message),
            ("recoveryKey", Shape::Message),
            ("retired", Shape::Message),
        ]),
    ),
]);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    pub kind: Option<Kind>,
    pub recovery_key: Option<RecoveryKey>,
    pub is_retired: bool,
}

impl Record {
    pub fn from_node(node: &Node) -> Self {
        let data = node.get("data");
        Self {
            name: node.get("metadata").text_at("name").unwrap_or_default().to_owned(),
            kind: data.text_at("identity").and_then(|text| text.parse().ok()),
            recovery_key: data.text_at("recoveryKey").and_then(|text| text.parse().ok()),
            is_retired: data.text_at("retired").is_some(),
        }
    }
}

pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Record>, ApiError> {
    let found = object::get(client, &format!("{PATH}/{name}"), RECORD, limits::OBJECT_BYTES).await?;
    Ok(found.as_ref().map(Record::from_node))
}

pub async fn list(client: &mut Client) -> Result<Vec<Record>, ApiError> {
    let (path, mut records) = (format!("{PATH}?labelSelector={LABEL}"), Vec::new());
    object::list(client, &path, RECORD, &mut |node| records.push(Record::from_node(node))).await?;
    Ok(records)
}

/// `None` where the cluster offers no recovery.
pub async fn recovery_token(client: &mut Client) -> Result<Option<BootstrapToken>, ApiError> {
    const SECRET: Shape = Shape::Members(&[("data", Shape::Members(&[("token", Shape::Message)]))]);
    let secret = match object::get(client, RECOVERY_TOKEN_PATH, SECRET, limits::OBJECT_BYTES).await {
        Err(error) if error.is_status(403) => None,
        result => result?,
    };
    let bytes = secret.and_then(|secret| BASE64_STANDARD.decode(secret.get("data").text_at("token")?).ok());
    Ok(bytes.map(zeroize::Zeroizing::new).and_then(|bytes| str::from_utf8(&bytes).ok()?.parse().ok()))
}
