//! The box's Node: one that can do no harm, since it can take no pod and no traffic.

use std::net::IpAddr;

use keylet_core::limits;
use keylet_core::time::ClusterTime;
use keylet_platform::machine::Description;

use super::{ApiError, Client, Verb};
use crate::calendar::timestamp;
use crate::identity::NodeName;
use crate::json::Shape;
use crate::labels::{Label, Taint};
use crate::problem::Problem;
use crate::yaml::Value;

const PATH: &str = "/api/v1/nodes";
/// The labels that keylet set, so that it can take away those and no others.
const OWN_LABELS: &str = "keylet/labels";
const OWN_TAINTS: &str = "keylet/taints";
const VERSION_SUFFIX: &str = "-keylet";

/// Nothing that others can make large.
const NODE: Shape = Shape::Members(&[
    (
        "metadata",
        Shape::Members(&[(
            "annotations",
            Shape::Members(&[(OWN_LABELS, Shape::All), (OWN_TAINTS, Shape::All)]),
        )]),
    ),
    ("spec", Shape::Members(&[("podCIDR", Shape::Message)])),
    ("status", Shape::Members(&[("nodeInfo", Shape::Members(&[("kubeletVersion", Shape::Message)]))])),
]);

/// The Node as this box would have it.
#[derive(Clone, PartialEq, Eq)]
pub struct Wanted {
    pub name: NodeName,
    pub labels: Vec<Label>,
    pub taints: Vec<Taint>,
    pub addresses: Vec<IpAddr>,
    pub problem: Option<Problem>,
}

/// When the box last became Ready, and when its problem last came or went.
#[derive(Clone, Copy)]
pub struct Times {
    pub now: ClusterTime,
    pub ready_since: ClusterTime,
    pub problem_since: ClusterTime,
}

pub struct Found(Value);

impl Found {
    /// A real kubelet that starts on this Node writes its own version.
    pub fn is_keylets(&self) -> bool {
        self.0
            .get("status")
            .get("nodeInfo")
            .text_at("kubeletVersion")
            .is_some_and(|version| version.ends_with(VERSION_SUFFIX))
    }

    pub fn pod_range(&self) -> Option<&str> {
        self.0.get("spec").text_at("podCIDR").filter(|range| !range.is_empty())
    }

    pub fn has_taints_of(&self, wanted: &Wanted) -> bool {
        self.annotation(OWN_TAINTS) == taint_list(wanted)
    }

    fn annotation(&self, key: &str) -> &str {
        self.0.get("metadata").get("annotations").text_at(key).unwrap_or_default()
    }
}

pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Found>, ApiError> {
    match send(client, Verb::Get, &format!("{PATH}/{name}"), Value::default()).await {
        Err(error) if error.is_status(404) => Ok(None),
        result => result.map(Some),
    }
}

/// Taints can be set only here, and with them and its status it is harmless from its first moment.
pub async fn create(
    client: &mut Client,
    wanted: &Wanted,
    machine: &Description,
    times: Times,
) -> Result<Found, ApiError> {
    let no_pods = Taint { key: "keylet/no-pods".to_owned(), value: String::new(), effect: "NoSchedule" };
    let others =
        wanted.taints.iter().filter(|taint| (&taint.key, taint.effect) != (&no_pods.key, no_pods.effect));
    let taint = |taint: &Taint| {
        Value::map([
            ("key", taint.key.as_str().into()),
            ("value", taint.value.as_str().into()),
            ("effect", taint.effect.into()),
        ])
    };
    let annotations =
        Value::map([(OWN_LABELS, label_keys(wanted).into()), (OWN_TAINTS, taint_list(wanted).into())]);
    let name = wanted.name.to_string().into();
    let body = Value::map([
        (
            "metadata",
            Value::map([
                ("name", name),
                ("labels", labels(wanted, machine, "")),
                ("annotations", annotations),
            ]),
        ),
        ("spec", Value::map([("taints", [&no_pods].into_iter().chain(others).map(taint).collect())])),
        ("status", status(wanted, machine, times, false)),
    ]);
    send(client, Verb::Post, PATH, body).await
}

pub async fn relabel(
    client: &mut Client,
    wanted: &Wanted,
    machine: &Description,
    found: &Found,
) -> Result<(), ApiError> {
    let labels = labels(wanted, machine, found.annotation(OWN_LABELS));
    let metadata = Value::map([
        ("labels", labels),
        ("annotations", Value::map([(OWN_LABELS, label_keys(wanted).into())])),
    ]);
    send(client, Verb::Merge, &format!("{PATH}/{}", wanted.name), Value::map([("metadata", metadata)]))
        .await
        .map(drop)
}

pub async fn post_status(
    client: &mut Client,
    wanted: &Wanted,
    machine: &Description,
    times: Times,
) -> Result<Found, ApiError> {
    let patch = Value::map([("status", status(wanted, machine, times, true))]);
    send(client, Verb::MergeLists, &format!("{PATH}/{}/status", wanted.name), patch).await
}

/// `former` are the keys that keylet set before; null takes away those that are no longer wanted.
fn labels(wanted: &Wanted, machine: &Description, former: &str) -> Value {
    let mut labels = Value::map([
        ("kubernetes.io/arch", machine.architecture.into()),
        ("node.kubernetes.io/exclude-from-external-load-balancers", "".into()),
        ("node.kubernetes.io/exclude-disruption", "".into()),
    ]);
    // A name may be longer than a label's value.
    for label in Label::new("kubernetes.io/hostname", &wanted.name.to_string()).iter().chain(&wanted.labels) {
        labels.set(&label.key, label.value.as_str().into());
    }
    let gone = former.split(',').filter(|key| !key.is_empty() && labels.get(key).is_null());
    let members = gone.map(|key| (key.to_owned(), Value::default())).chain(labels.members().iter().cloned());
    crate::yaml::Data::Map(members.collect()).into()
}

fn status(wanted: &Wanted, machine: &Description, times: Times, is_patch: bool) -> Value {
    let condition = |kind: &str, is_true: bool, reason: &str, message: &str, since: ClusterTime| {
        Value::map([
            ("type", kind.into()),
            ("status", if is_true { "True" } else { "False" }.into()),
            ("reason", reason.into()),
            ("message", message.into()),
            ("lastHeartbeatTime", timestamp(times.now.seconds()).into()),
            ("lastTransitionTime", timestamp(since.seconds()).into()),
        ])
    };
    let (reason, message) = wanted
        .problem
        .as_ref()
        .map_or(("NoProblem", "the certificate is being renewed as planned".to_owned()), |problem| {
            (problem.reason.name(), problem.to_string())
        });
    let mut conditions = vec![
        condition(
            "Ready",
            true,
            "KeyletReady",
            "keylet keeps this box's identity, and runs no pods",
            times.ready_since,
        ),
        condition("CredentialProblem", wanted.problem.is_some(), reason, &message, times.problem_since),
    ];
    let address =
        |kind: &str, address: String| Value::map([("type", kind.into()), ("address", address.into())]);
    let mut addresses: Vec<_> =
        wanted.addresses.iter().map(|own| address("InternalIP", own.to_string())).collect();
    addresses.push(address("Hostname", wanted.name.to_string()));
    if is_patch {
        // In an outage the controller adds these as Unknown. keylet does not measure them, so they go.
        let delete = |kind: &str| Value::map([("type", kind.into()), ("$patch", "delete".into())]);
        conditions.extend(["MemoryPressure", "DiskPressure", "PIDPressure"].map(delete));
        // Addresses would be merged by their type, of which a box has several.
        addresses.push(Value::map([("$patch", "replace".into())]));
    }
    let resources = |cpu: String, memory: String| {
        Value::map([("cpu", cpu.into()), ("memory", memory.into()), ("pods", "0".into())])
    };
    let info = Value::map([
        ("architecture", machine.architecture.into()),
        ("operatingSystem", "linux".into()),
        ("osImage", machine.system.as_str().into()),
        ("kernelVersion", machine.kernel.as_str().into()),
        ("machineID", machine.machine_id.as_str().into()),
        ("bootID", machine.boot_id.as_str().into()),
        ("kubeletVersion", format!("v{}{VERSION_SUFFIX}", env!("CARGO_PKG_VERSION")).into()),
        ("containerRuntimeVersion", "none".into()),
    ]);
    Value::map([
        ("capacity", resources(machine.processors.to_string(), format!("{}Ki", machine.memory_bytes / 1024))),
        ("allocatable", resources("0".to_owned(), "0".to_owned())),
        ("conditions", conditions.into_iter().collect()),
        ("addresses", addresses.into_iter().collect()),
        ("nodeInfo", info),
    ])
}

fn label_keys(wanted: &Wanted) -> String {
    wanted.labels.iter().map(|label| label.key.as_str()).collect::<Vec<_>>().join(",")
}

fn taint_list(wanted: &Wanted) -> String {
    wanted.taints.iter().map(Taint::to_string).collect::<Vec<_>>().join(",")
}

async fn send(client: &mut Client, verb: Verb, path: &str, body: Value) -> Result<Found, ApiError> {
    client.pick((verb, path, &body), NODE, limits::OBJECT_BYTES).await.map(Found)
}
