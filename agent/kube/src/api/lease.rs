//! A box's Lease. Its annotations are the box's check-in; its spec is the heartbeat of its Node.
//!
//! Only merge patches are written, so whatever a kubelet or anyone else keeps there stays.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::ClusterTime;

use super::{ApiError, Client, Verb, object};
use crate::calendar::{parse_timestamp, precise_timestamp};
use crate::identity::{IdentityKind, NodeName};
use crate::json::Shape;
use crate::yaml::{self, Value};

const CHECK_IN: &str = "keylet/check-in";
const PROBLEM: &str = "keylet/problem";
const ROTATE: &str = "keylet/rotate";

/// Each part is cut short, so that no box can make the list of all too large to read.
const LEASE: Shape = Shape::Members(&[
    (
        "metadata",
        Shape::Members(&[
            ("name", Shape::Message),
            ("namespace", Shape::Message),
            ("resourceVersion", Shape::Message),
            (
                "annotations",
                Shape::Members(&[
                    (CHECK_IN, Shape::Message),
                    (PROBLEM, Shape::Message),
                    (ROTATE, Shape::Message),
                ]),
            ),
        ]),
    ),
    ("spec", Shape::Members(&[("holderIdentity", Shape::Message), ("renewTime", Shape::Message)])),
]);

/// Where the Leases of a kind of identity are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Namespace {
    #[default]
    Nodes,
    /// For devices and components. The controller makes each Lease, and a Role that lets its box patch it.
    Fleet,
}

#[derive(Clone, Debug, Default)]
pub struct Lease {
    pub namespace: Namespace,
    pub name: String,
    pub version: String,
    pub holder: Option<String>,
    pub renewed: Option<ClusterTime>,
    pub check_in: Option<CheckIn>,
    pub rotation: Option<Rotation>,
}

/// What a box says of itself. Times are Unix seconds. It is terse because every heartbeat's reply repeats it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CheckIn {
    pub at: i64,
    pub every_seconds: i64,
    pub not_after: i64,
    pub renew_at: i64,
    pub way_back: bool,
    pub version: String,
    /// The CAs that it trusts and has on its disk, each by its short pin.
    pub trusts: Vec<String>,
    /// The short pin of the CA that issued its certificate, if that is one of those.
    pub issuer: Option<String>,
    /// Any others of those that have issued its further certificates.
    pub other_issuers: Vec<String>,
    /// The id of the fleet's recovery token that it has on its disk, once its recovery key is registered.
    pub recovery_token: Option<String>,
    /// `Reason: message`.
    pub problem: Option<String>,
}

/// An administrator's request to renew.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    /// It is met by any certificate that the box received after this, so it cannot cause a loop.
    pub asked_at: ClusterTime,
    pub spread: Duration,
}

/// What a heartbeat's reply showed.
pub struct HeartbeatReply {
    pub is_still_held: bool,
    pub has_new_rotation: bool,
}

pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Lease>, ApiError> {
    match send(client, Verb::Get, &path(name), Value::default()).await {
        Err(error) if error.is_status(404) => Ok(None),
        result => result.map(Some),
    }
}

/// Every Lease that has a check-in.
pub async fn list(client: &mut Client) -> Result<Vec<Lease>, ApiError> {
    let mut leases = Vec::new();
    for namespace in [Namespace::Nodes, Namespace::Fleet] {
        let mut keep = |node: &Value| {
            leases.extend(Some(Lease::from_node(node)).filter(|lease| lease.check_in.is_some()))
        };
        object::list(client, &namespace.path(), LEASE, &mut keep).await?;
    }
    Ok(leases)
}

pub async fn check_in(
    client: &mut Client,
    namespace: Namespace,
    name: &NodeName,
    report: &CheckIn,
) -> Result<Lease, ApiError> {
    let mut facts = Value::map([
        ("v", 1.into()),
        ("at", report.at.into()),
        ("every", report.every_seconds.into()),
        ("end", report.not_after.into()),
        ("renew", report.renew_at.into()),
        ("back", i64::from(report.way_back).into()),
        ("agent", report.version.as_str().into()),
        ("ca", report.trusts.join(",").into()),
    ]);
    facts.set("by", report.issuer.clone().into());
    facts.set("also", Some(report.other_issuers.join(",")).filter(|pins| !pins.is_empty()).into());
    facts.set("rt", report.recovery_token.clone().into());
    let facts = Value::from(facts.to_line().replace([' ', '\n'], ""));
    let mut annotations = Value::map([(CHECK_IN, facts), (PROBLEM, report.problem.clone().into())]);
    let patch = metadata([("annotations", annotations.clone())]);
    match send(client, Verb::Merge, &namespace.path_of(name), patch).await {
        Err(error) if error.is_status(404) && namespace == Namespace::Nodes => {
            annotations.set(PROBLEM, report.problem.clone().into());
            let lease = metadata([("name", name.to_string().into()), ("annotations", annotations)]);
            send(client, Verb::Post, &namespace.path(), lease).await
        }
        result => result,
    }
}

pub async fn ask_rotation(
    client: &mut Client,
    namespace: Namespace,
    name: &NodeName,
    rotation: Rotation,
) -> Result<(), ApiError> {
    let spread = i64::try_from(rotation.spread.as_secs()).unwrap_or(i64::MAX);
    let request = Value::map([
        ("v", 1.into()),
        ("askedAtMillis", rotation.asked_at.0.into()),
        ("spreadSeconds", spread.into()),
    ]);
    let annotations = Value::map([(ROTATE, request.to_line().trim_end().into())]);
    send(client, Verb::Merge, &namespace.path_of(name), metadata([("annotations", annotations)]))
        .await
        .map(drop)
}

/// Takes away the request that `lease` showed. If the Lease has changed since, it may hold a newer one.
pub async fn clear_rotation(client: &mut Client, name: &NodeName, lease: &Lease) -> Result<(), ApiError> {
    let patch = metadata([
        ("resourceVersion", lease.version.as_str().into()),
        ("annotations", Value::map([(ROTATE, Value::default())])),
    ]);
    match send(client, Verb::Merge, &lease.namespace.path_of(name), patch).await {
        Err(error) if error.is_status(409) => Ok(()),
        result => result.map(drop),
    }
}

/// Becomes the holder, provided that the Lease is still as `seen`.
pub async fn claim(
    client: &mut Client,
    name: &NodeName,
    seen: Option<&Lease>,
    holder: &str,
    now: ClusterTime,
) -> Result<(), ApiError> {
    let spec = Value::map([
        ("holderIdentity", holder.into()),
        ("leaseDurationSeconds", (limits::LEASE_DURATION.as_secs() as i64).into()),
        ("renewTime", precise_timestamp(now).into()),
    ]);
    let version = match seen {
        Some(lease) => lease.version.clone(),
        None => {
            send(client, Verb::Post, &Namespace::Nodes.path(), metadata([("name", name.to_string().into())]))
                .await?
                .version
        }
    };
    // Without its managedFields, each heartbeat's reply is half the size.
    let mut patch = metadata([
        ("resourceVersion", version.into()),
        ("managedFields", [Value::map([])].into_iter().collect()),
    ]);
    patch.set("spec", spec);
    send(client, Verb::Merge, &path(name), patch).await.map(drop)
}

/// The reply is protobuf, in which strings stand as they are, so it is searched and not decoded.
pub async fn beat(
    client: &mut Client,
    name: &NodeName,
    holder: &str,
    now: ClusterTime,
    known: Option<Rotation>,
) -> Result<HeartbeatReply, ApiError> {
    let body = format!(r#"{{"spec":{{"renewTime":"{}"}}}}"#, precise_timestamp(now));
    let reply = client.send(Verb::MergeTersely, &path(name), body.as_bytes()).await?;
    let asked_at = known.map_or(0, |known| known.asked_at.0).to_string();
    let (mut window, mut found) = (Vec::new(), [false; 3]);
    let mut search = |piece: &[u8]| {
        window.drain(..window.len().saturating_sub(holder.len() + ROTATE.len()));
        window.extend_from_slice(piece);
        for (found, text) in found.iter_mut().zip([holder, ROTATE, &asked_at]) {
            *found |= window.windows(text.len()).any(|part| part == text.as_bytes());
        }
        Ok(())
    };
    reply.finish(&mut search).await?;
    let [is_still_held, has_rotation, has_its_time] = found;
    Ok(HeartbeatReply { is_still_held, has_new_rotation: has_rotation && !(known.is_some() && has_its_time) })
}

impl Namespace {
    pub fn of(kind: &IdentityKind) -> Self {
        if *kind == IdentityKind::Node { Self::Nodes } else { Self::Fleet }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Nodes => "kube-node-lease",
            Self::Fleet => "keylet-fleet",
        }
    }

    pub fn path(self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.name())
    }

    pub fn path_of(self, name: &NodeName) -> String {
        format!("{}/{name}", self.path())
    }
}

impl Lease {
    fn from_node(node: &Value) -> Self {
        let (metadata, spec) = (node.get("metadata"), node.get("spec"));
        let annotations = metadata.get("annotations");
        let inner =
            |key| annotations.text_at(key).map(|text| yaml::parse(text.as_bytes()).unwrap_or_default());
        let check_in = inner(CHECK_IN).map(|facts| {
            // Whatever a box has written, it is listed; one that makes no sense shows as long expired.
            let number = |key| facts.get(key).integer().unwrap_or(0).clamp(0, 1 << 40);
            let list = |key| {
                facts.text_at(key).unwrap_or_default().split_terminator(',').map(str::to_owned).collect()
            };
            CheckIn {
                at: number("at"),
                every_seconds: number("every"),
                not_after: number("end"),
                renew_at: number("renew"),
                way_back: number("back") != 0,
                version: facts.text_at("agent").unwrap_or_default().to_owned(),
                trusts: list("ca"),
                other_issuers: list("also"),
                issuer: facts.text_at("by").map(str::to_owned),
                recovery_token: facts.text_at("rt").map(str::to_owned),
                problem: annotations.text_at(PROBLEM).map(str::to_owned),
            }
        });
        let rotation = inner(ROTATE).and_then(|request| {
            let spread = Duration::from_secs(request.get("spreadSeconds").integer()?.try_into().ok()?);
            Some(Rotation { asked_at: ClusterTime(request.get("askedAtMillis").integer()?), spread })
        });
        let is_fleet = metadata.text_at("namespace") == Some(Namespace::Fleet.name());
        Self {
            namespace: if is_fleet { Namespace::Fleet } else { Namespace::Nodes },
            name: metadata.text_at("name").unwrap_or_default().to_owned(),
            version: metadata.text_at("resourceVersion").unwrap_or_default().to_owned(),
            holder: spec.text_at("holderIdentity").map(str::to_owned),
            renewed: spec.text_at("renewTime").and_then(parse_timestamp).map(ClusterTime::from_seconds),
            check_in,
            rotation,
        }
    }
}

async fn send(client: &mut Client, verb: Verb, path: &str, body: Value) -> Result<Lease, ApiError> {
    Ok(Lease::from_node(&client.pick((verb, path, &body), LEASE, limits::OBJECT_BYTES).await?))
}

fn metadata<const N: usize>(members: [(&str, Value); N]) -> Value {
    Value::map([("metadata", Value::map(members))])
}

fn path(name: &NodeName) -> String {
    Namespace::Nodes.path_of(name)
}
