//! Events about a box's Node, its record or the fleet. They go to the core API group, the only one that a node may use.

use keylet_core::time::ClusterTime;
use serde::Serialize;

use super::lease::Namespace;
use super::{ApiError, Client, Ignored, Verb};
use crate::calendar::timestamp;
use crate::identity::NodeName;

/// A Kubernetes Event to record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub is_warning: bool,
    pub reason: &'static str,
    pub message: String,
    pub at: ClusterTime,
    /// Part of the object's name, so that an event which is sent twice is stored once.
    pub id: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct EventObject<'a> {
    metadata: Metadata,
    involved_object: ObjectReference<'a>,
    #[serde(rename = "type")]
    kind: &'a str,
    reason: &'a str,
    message: &'a str,
    source: Source<'a>,
    first_timestamp: &'a str,
    last_timestamp: &'a str,
    count: u32,
}

#[derive(Serialize)]
struct Metadata {
    name: String,
}

#[derive(Clone, Copy, Serialize)]
struct ObjectReference<'a> {
    kind: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    uid: Option<&'a str>,
    name: &'a str,
}

#[derive(Serialize)]
struct Source<'a> {
    component: &'a str,
    host: &'a str,
}

/// Records an event about a Node.
pub async fn create(client: &mut Client, node: &NodeName, event: &Event) -> Result<(), ApiError> {
    let name = &node.to_string();
    // `kubectl describe node` looks for the name in place of the UID, as the kubelet writes it.
    post(client, ObjectReference { kind: "Node", namespace: None, uid: Some(name), name }, event).await
}

/// Records an event about a box's record, which is a ConfigMap in the fleet's namespace.
pub async fn create_for_record(client: &mut Client, name: &NodeName, event: &Event) -> Result<(), ApiError> {
    let (name, namespace) = (&name.to_string(), Some(Namespace::Fleet.name()));
    post(client, ObjectReference { kind: "ConfigMap", namespace, uid: None, name }, event).await
}

/// Records an event about the whole fleet, on its namespace.
pub async fn create_for_fleet(client: &mut Client, event: &Event) -> Result<(), ApiError> {
    let name = Namespace::Fleet.name();
    post(client, ObjectReference { kind: "Namespace", namespace: Some(name), uid: None, name }, event).await
}

async fn post(client: &mut Client, about: ObjectReference<'_>, event: &Event) -> Result<(), ApiError> {
    let path = format!("/api/v1/namespaces/{}/events", about.namespace.unwrap_or("default"));
    let prefix = about.name.get(..200).unwrap_or(about.name).trim_end_matches(['.', '-']);
    let time = timestamp(event.at.seconds());
    let object = EventObject {
        metadata: Metadata { name: format!("{prefix}.{:016x}", event.id) },
        involved_object: about,
        kind: if event.is_warning { "Warning" } else { "Normal" },
        reason: event.reason,
        message: &event.message,
        source: Source { component: "keylet", host: about.name },
        first_timestamp: &time,
        last_timestamp: &time,
        count: 1,
    };
    match client.write(Verb::Post, &path, &object).await {
        Err(error) if error.is_status(409) => Ok(()),
        result => result.map(|Ignored {}| ()),
    }
}
