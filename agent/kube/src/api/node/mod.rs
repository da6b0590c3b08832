//! The box's Node, which is tainted and labelled so that it gets no pods and no load-balancer traffic.

mod version;
mod wire;

use std::net::IpAddr;

use keylet_core::time::ClusterTime;
use keylet_platform::machine::Description;

pub use self::version::{UNKNOWN_VERSION, version_to_report};
use self::wire::{
    Address, Annotations, Condition, LabelsPatch, ListEntry, MetadataPatch, NodeObject, NodePatch, Resources,
    SpecPatch, StatusPatch, SystemInfo,
};
use super::{ApiError, Client, Verb};
use crate::calendar::timestamp;
use crate::identity::NodeName;
use crate::labels::{Label, Taint};
use crate::problem::Problem;

const PATH: &str = "/api/v1/nodes";
const OWN_VERSION: &str = env!("CARGO_PKG_VERSION");
/// keylet 0.1.0 set this label. It makes the Node a domain of topology spread constraints, whatever its taints.
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";

/// The desired state of the box's Node.
#[derive(Clone, PartialEq, Eq)]
pub struct DesiredNode {
    pub name: NodeName,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
    /// Shown in the condition `CredentialProblem`.
    pub problem: Option<Problem>,
}

/// The times in the Node's conditions.
#[derive(Clone, Copy)]
pub struct ConditionTimes {
    pub now: ClusterTime,
    /// When the box last became Ready.
    pub ready_since: ClusterTime,
    /// When its problem last appeared or went away.
    pub problem_since: ClusterTime,
}

/// The box's Node as the server has it.
pub struct ObservedNode {
    pub kubelet_version: String,
    pod_cidr: Option<String>,
    annotations: Annotations,
}

impl ObservedNode {
    /// Whether keylet wrote its status last. A real kubelet that starts on this Node writes its own version.
    pub fn is_keylets(&self) -> bool {
        self.kubelet_version.ends_with(version::SUFFIX)
    }

    /// The pod CIDR that the cluster has allocated to it, if any.
    pub fn pod_range(&self) -> Option<&str> {
        self.pod_cidr.as_deref().filter(|range| !range.is_empty())
    }

    /// Whether it was created with the taints that are desired now.
    pub fn has_taints_of(&self, desired: &DesiredNode) -> bool {
        self.annotations.taints.as_deref().unwrap_or_default() == taint_list(desired)
    }
}

impl From<NodeObject> for ObservedNode {
    fn from(node: NodeObject) -> Self {
        Self {
            kubelet_version: node.status.node_info.kubelet_version,
            pod_cidr: node.spec.pod_cidr,
            annotations: node.metadata.annotations.unwrap_or_default(),
        }
    }
}

/// Gets a Node. `None` if there is none.
pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<ObservedNode>, ApiError> {
    Ok(client.get::<NodeObject>(&format!("{PATH}/{name}")).await?.map(ObservedNode::from))
}

/// Creates the Node with its taints and status, so that no pod fits it even for a moment.
///
/// A node may set its taints only here.
pub async fn create(
    client: &mut Client,
    desired: &DesiredNode,
    machine: &Description,
    kubelet_version: &str,
    times: ConditionTimes,
) -> Result<ObservedNode, ApiError> {
    let no_pods = Taint { key: "keylet/no-pods".to_owned(), value: String::new(), effect: "NoSchedule" };
    let others =
        desired.taints.iter().filter(|taint| (&taint.key, taint.effect) != (&no_pods.key, no_pods.effect));
    let node = NodePatch {
        metadata: Some(MetadataPatch {
            name: Some(desired.name.to_string()),
            labels: labels(desired, machine, &[]),
            annotations: Annotations {
                labels: label_keys(desired),
                taints: Some(taint_list(desired)),
                version: OWN_VERSION,
            },
        }),
        spec: Some(SpecPatch { taints: [&no_pods].into_iter().chain(others).collect() }),
        status: Some(status(desired, machine, kubelet_version, times)),
    };
    match write(client, Verb::Post, PATH, node).await {
        // The first copy of the request may have created it.
        Err(error) if error.is_status(409) && client.was_resent => {
            get(client, &desired.name).await?.filter(ObservedNode::is_keylets).ok_or(error)
        }
        result => result,
    }
}

/// Sets the desired labels, and removes those that keylet set before and that are no longer desired.
pub async fn relabel(
    client: &mut Client,
    desired: &DesiredNode,
    machine: &Description,
    observed: &ObservedNode,
) -> Result<(), ApiError> {
    let metadata = MetadataPatch {
        name: None,
        labels: labels(desired, machine, &[&observed.annotations.labels, HOSTNAME_LABEL]),
        annotations: Annotations { labels: label_keys(desired), taints: None, version: OWN_VERSION },
    };
    let patch = NodePatch { metadata: Some(metadata), ..NodePatch::default() };
    write(client, Verb::Merge, &format!("{PATH}/{}", desired.name), patch).await.map(drop)
}

/// Updates the Node's status, and returns the Node.
pub async fn post_status(
    client: &mut Client,
    desired: &DesiredNode,
    machine: &Description,
    kubelet_version: &str,
    times: ConditionTimes,
) -> Result<ObservedNode, ApiError> {
    let mut status = status(desired, machine, kubelet_version, times);
    // In an outage the node controller adds these as Unknown.
    // keylet does not measure them, so it removes them.
    status.conditions.extend(["MemoryPressure", "DiskPressure", "PIDPressure"].map(ListEntry::delete));
    // Addresses would be merged by their type, and a box has several of one type.
    status.addresses.push(ListEntry::REPLACE_LIST);
    let patch = NodePatch { status: Some(status), ..NodePatch::default() };
    write(client, Verb::MergeLists, &format!("{PATH}/{}/status", desired.name), patch).await
}

/// `former_keys` are lists of the keys that keylet set before, with commas between.
fn labels(desired: &DesiredNode, machine: &Description, former_keys: &[&str]) -> LabelsPatch {
    let mut labels = LabelsPatch::default();
    for key in former_keys.iter().flat_map(|list| list.split(',')).filter(|key| !key.is_empty()) {
        labels.set(key, None);
    }
    labels.set("kubernetes.io/arch", Some(machine.architecture));
    labels.set("node.kubernetes.io/exclude-from-external-load-balancers", Some(""));
    labels.set("node.kubernetes.io/exclude-disruption", Some(""));
    for label in &desired.labels {
        labels.set(&label.key, Some(&label.value));
    }
    labels
}

fn status<'a>(
    desired: &DesiredNode,
    machine: &'a Description,
    kubelet_version: &'a str,
    times: ConditionTimes,
) -> StatusPatch<'a> {
    let condition = |kind, is_true: bool, reason, message: &str, since: ClusterTime| {
        ListEntry::Item(Condition {
            kind,
            status: if is_true { "True" } else { "False" },
            reason,
            message: message.to_owned(),
            last_heartbeat_time: timestamp(times.now.seconds()),
            last_transition_time: timestamp(since.seconds()),
        })
    };
    let (reason, message) = match &desired.problem {
        Some(problem) => (problem.reason.name(), problem.to_string()),
        None => ("NoProblem", "the certificate is being renewed as planned".to_owned()),
    };
    let ready = "keylet keeps this box's identity, and runs no pods";
    let address = |kind, address| ListEntry::Item(Address { kind, address });
    let internal = desired.addresses.iter().map(|ip| address("InternalIP", ip.to_string()));
    let memory = format!("{}Ki", machine.memory_bytes / 1024);
    StatusPatch {
        capacity: Resources { cpu: machine.processors.to_string(), memory, pods: "0" },
        allocatable: Resources { cpu: "0".to_owned(), memory: "0".to_owned(), pods: "0" },
        conditions: vec![
            condition("Ready", true, "KeyletReady", ready, times.ready_since),
            condition("CredentialProblem", desired.problem.is_some(), reason, &message, times.problem_since),
        ],
        addresses: internal.chain([address("Hostname", desired.name.to_string())]).collect(),
        node_info: SystemInfo {
            architecture: machine.architecture,
            operating_system: "linux",
            os_image: &machine.system,
            kernel_version: &machine.kernel,
            machine_id: &machine.machine_id,
            boot_id: &machine.boot_id,
            kubelet_version,
            container_runtime_version: "none",
        },
    }
}

fn label_keys(desired: &DesiredNode) -> String {
    desired.labels.iter().map(|label| label.key.as_str()).collect::<Vec<_>>().join(",")
}

fn taint_list(desired: &DesiredNode) -> String {
    desired.taints.iter().map(Taint::to_string).collect::<Vec<_>>().join(",")
}

async fn write(
    client: &mut Client,
    verb: Verb,
    path: &str,
    patch: NodePatch<'_>,
) -> Result<ObservedNode, ApiError> {
    client.write::<NodeObject, _>(verb, path, &patch).await.map(ObservedNode::from)
}
