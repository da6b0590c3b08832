//! A Node as it is sent and received in JSON.

use serde::{Deserialize, Serialize, Serializer};

use crate::api::Filtered;
use crate::json::Shape;
use crate::labels::Taint;

/// The members that keylet reads of a Node.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct NodeObject {
    pub metadata: Metadata,
    pub spec: Spec,
    pub status: Status,
}

/// What is read of a Node's `metadata`.
#[derive(Default, Deserialize)]
pub struct Metadata {
    pub annotations: Option<Annotations>,
}

/// keylet's annotations. A list has commas between its items.
#[derive(Default, Serialize, Deserialize)]
pub struct Annotations {
    /// The keys of the configured labels, so that keylet can remove those and no others.
    #[serde(rename = "keylet/labels", default)]
    pub labels: String,
    #[serde(rename = "keylet/taints", skip_serializing_if = "Option::is_none")]
    pub taints: Option<String>,
    /// keylet's own version.
    #[serde(rename = "keylet/version", skip_deserializing)]
    pub version: &'static str,
}

/// What is read of a Node's `spec`.
#[derive(Default, Deserialize)]
pub struct Spec {
    #[serde(rename = "podCIDR")]
    pub pod_cidr: Option<String>,
}

/// What is read of a Node's `status`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Status {
    pub node_info: KubeletInfo,
}

/// What is read of `status.nodeInfo`.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct KubeletInfo {
    pub kubelet_version: String,
}

impl Filtered for NodeObject {
    /// Keeps nothing that others can make large.
    const SHAPE: Shape<'static> = Shape::Members(&[
        (
            "metadata",
            Shape::Members(&[(
                "annotations",
                Shape::Members(&[("keylet/labels", Shape::All), ("keylet/taints", Shape::All)]),
            )]),
        ),
        ("spec", Shape::Members(&[("podCIDR", Shape::ShortText)])),
        ("status", Shape::Members(&[("nodeInfo", Shape::Members(&[("kubeletVersion", Shape::ShortText)]))])),
    ]);
}

/// A patch of a Node, or a new Node. A member that is `None` is not sent.
#[derive(Default, Serialize)]
pub struct NodePatch<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<MetadataPatch>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spec: Option<SpecPatch<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<StatusPatch<'a>>,
}

/// What is written of a Node's `metadata`.
#[derive(Serialize)]
pub struct MetadataPatch {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub name: Option<String>,
    pub labels: LabelsPatch,
    pub annotations: Annotations,
}

/// The labels to set. One without a value is sent as `null`, which removes it.
#[derive(Default)]
pub struct LabelsPatch(Vec<(String, Option<String>)>);

impl LabelsPatch {
    /// Sets or removes a label, in place of any earlier change to it.
    pub fn set(&mut self, key: &str, value: Option<&str>) {
        self.0.retain(|(other, _)| other != key);
        self.0.push((key.to_owned(), value.map(str::to_owned)));
    }
}

impl Serialize for LabelsPatch {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_map(self.0.iter().map(|(key, value)| (key, value)))
    }
}

/// What is written of a Node's `spec`.
#[derive(Serialize)]
pub struct SpecPatch<'a> {
    pub taints: Vec<&'a Taint>,
}

/// What is written of a Node's `status`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusPatch<'a> {
    pub capacity: Resources,
    pub allocatable: Resources,
    pub conditions: Vec<ListEntry<Condition>>,
    pub addresses: Vec<ListEntry<Address>>,
    pub node_info: SystemInfo<'a>,
}

/// An entry of a list in a strategic merge patch: an item, or a directive to the server.
#[derive(Serialize)]
#[serde(untagged)]
pub enum ListEntry<T> {
    Item(T),
    Directive(Directive),
}

/// A `$patch` directive in a list.
#[derive(Serialize)]
pub struct Directive {
    #[serde(rename = "type", skip_serializing_if = "Option::is_none")]
    kind: Option<&'static str>,
    #[serde(rename = "$patch")]
    action: &'static str,
}

impl<T> ListEntry<T> {
    /// Makes the patch's items replace the list, and not be merged into it.
    pub const REPLACE_LIST: Self = Self::Directive(Directive { kind: None, action: "replace" });

    /// Deletes the item whose `type` is `kind`.
    pub fn delete(kind: &'static str) -> Self {
        Self::Directive(Directive { kind: Some(kind), action: "delete" })
    }
}

/// A Node's capacity, or the part of it that pods may use.
#[derive(Serialize)]
pub struct Resources {
    pub cpu: String,
    pub memory: String,
    pub pods: &'static str,
}

/// An entry of `status.conditions`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub status: &'static str,
    pub reason: &'static str,
    pub message: String,
    pub last_heartbeat_time: String,
    pub last_transition_time: String,
}

/// An entry of `status.addresses`.
#[derive(Serialize)]
pub struct Address {
    #[serde(rename = "type")]
    pub kind: &'static str,
    pub address: String,
}

/// What is written of `status.nodeInfo`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SystemInfo<'a> {
    pub architecture: &'a str,
    pub operating_system: &'a str,
    pub os_image: &'a str,
    pub kernel_version: &'a str,
    #[serde(rename = "machineID")]
    pub machine_id: &'a str,
    #[serde(rename = "bootID")]
    pub boot_id: &'a str,
    pub kubelet_version: &'a str,
    pub container_runtime_version: &'a str,
}
