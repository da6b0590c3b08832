//! Events about the box's Node. A node may write them only through the core API.

use keylet_core::time::ClusterTime;

use super::{ApiError, Client, Verb};
use crate::calendar::timestamp;
use crate::config::NodeName;
use crate::document::Node;
use crate::transport::json::Shape;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    pub at: ClusterTime,
    /// Makes the name, so that one which is sent twice is stored once.
    pub id: u64,
}

pub async fn create(client: &mut Client, node: &NodeName, event: &Event) -> Result<(), ApiError> {
    let (node, time) = (node.to_string(), Node::from(timestamp(event.at.seconds())));
    let short = node.get(..200).unwrap_or(&node).trim_end_matches(['.', '-']);
    let body = Node::map([
        ("metadata", Node::map([("name", format!("{short}.{:016x}", event.id).into())])),
        // `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
        (
            "involvedObject",
            Node::map([
                ("kind", "Node".into()),
                ("name", node.as_str().into()),
                ("uid", node.as_str().into()),
            ]),
        ),
        ("type", if event.is_warning { "Warning" } else { "Normal" }.into()),
        ("reason", event.reason.into()),
        ("message", event.message.as_str().into()),
        ("source", Node::map([("component", "keylet".into()), ("host", node.into())])),
        ("firstTimestamp", time.clone()),
        ("lastTimestamp", time),
        ("count", 1.into()),
    ]);
    match client.pick((Verb::Post, "/api/v1/namespaces/default/events", &body), Shape::Members(&[]), 2).await
    {
        Err(error) if error.is_status(409) => Ok(()),
        result => result.map(drop),
    }
}
