//! Reading the Events about one box. [`keylet_kube::api::event`] writes them.

use keylet_core::limits::fleet::ITEMS_SHOWN;
use keylet_kube::api::{ApiError, Filtered, ObjectMeta};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use serde::{Deserialize, Serialize};

use super::record;
use crate::client::AdminClient;

/// One Event. A node can write any text in one about any Node.
#[derive(Serialize)]
pub struct Event {
    /// When the API server stored it, in RFC 3339.
    pub time: String,
    #[serde(rename = "type")]
    pub kind: String,
    pub reason: String,
    pub message: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct EventObject {
    metadata: ObjectMeta,
    #[serde(rename = "type")]
    kind: String,
    reason: String,
    message: String,
}

impl Filtered for EventObject {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("type", Shape::ShortText),
        ("reason", Shape::ShortText),
        ("message", Shape::ShortText),
    ]);
}

/// Adds to `latest` the last few Events about a box's record, and those about its Node if it `is_node`. The oldest is first.
pub async fn list_latest(
    client: &mut AdminClient,
    name: &NodeName,
    is_node: bool,
    latest: &mut Vec<Event>,
) -> Result<(), ApiError> {
    let sources =
        [(record::NAMESPACE, "ConfigMap")].into_iter().chain(is_node.then_some(("default", "Node")));
    for (namespace, kind) in sources {
        let path = format!(
            "/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.kind%3D{kind},involvedObject.name%3D{name}"
        );
        let keep = |EventObject { metadata, kind, reason, message }| {
            let time = timestamp(metadata.created().unwrap_or(0));
            latest.insert(
                latest.partition_point(|event| event.time <= time),
                Event { time, kind, reason, message },
            );
            if latest.len() > ITEMS_SHOWN {
                latest.remove(0);
            }
        };
        client.list(&path, keep).await?;
    }
    Ok(())
}
