//! Events about a box's Node or its record. A node may write them only through the core API.

use keylet_core::time::ClusterTime;

use super::{ApiError, Client, object, registry};
use crate::calendar::timestamp;
use crate::identity::NodeName;
use crate::yaml::Value;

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
    // `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
    let about = Value::map([("kind", "Node".into()), ("uid", node.to_string().into())]);
    object::create(client, "/api/v1/namespaces/default/events", &body(about, node, event)).await.map(drop)
}

pub async fn create_for_record(client: &mut Client, name: &NodeName, event: &Event) -> Result<(), ApiError> {
    let about = Value::map([("kind", "ConfigMap".into()), ("namespace", registry::NAMESPACE.into())]);
    object::create(client, "/api/v1/namespaces/keylet-fleet/events", &body(about, name, event))
        .await
        .map(drop)
}

fn body(mut about: Value, name: &NodeName, event: &Event) -> Value {
    let (name, time) = (name.to_string(), Value::from(timestamp(event.at.seconds())));
    let short = name.get(..200).unwrap_or(&name).trim_end_matches(['.', '-']);
    about.set("name", name.as_str().into());
    Value::map([
        ("metadata", Value::map([("name", format!("{short}.{:016x}", event.id).into())])),
        ("involvedObject", about),
        ("type", if event.is_warning { "Warning" } else { "Normal" }.into()),
        ("reason", event.reason.into()),
        ("message", event.message.as_str().into()),
        ("source", Value::map([("component", "keylet".into()), ("host", name.into())])),
        ("firstTimestamp", time.clone()),
        ("lastTimestamp", time),
        ("count", 1.into()),
    ])
}
