//! A node's Lease. Its annotations are the box's check-in; its spec is the heartbeat of its Node.
//!
//! Only merge patches are written, so whatever a kubelet or anyone else keeps there stays.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::time::ClusterTime;

use super::{ApiError, Client, Verb};
use crate::calendar::{parse_timestamp, precise_timestamp};
use crate::config::NodeName;
use crate::document::{self, Node};
use crate::text::percent_encode;
use crate::transport::json::Shape;

const PATH: &str = "/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases";
const CHECK_IN: &str = "keylet/check-in";
const PROBLEM: &str = "keylet/problem";
const ROTATE: &str = "keylet/rotate";

/// Each part is cut short, so that no box can make the list of all too large to read.
const LEASE: Shape = Shape::Members(&[
    (
        "metadata",
        Shape::Members(&[
            ("name", Shape::Message),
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

#[derive(Clone, Debug, Default)]
pub struct Lease {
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
pub struct Echo {
    pub is_still_held: bool,
    pub has_rotation: bool,
}

pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Lease>, ApiError> {
    match send(client, Verb::Get, &path(name), Node::default()).await {
        Err(error) if error.is_status(404) => Ok(None),
        result => result.map(Some),
    }
}

/// Every Lease that has a check-in.
pub async fn list(client: &mut Client) -> Result<Vec<Lease>, ApiError> {
    const PAGE: Shape =
        Shape::Members(&[("metadata", Shape::Members(&[("continue", Shape::All)])), ("items", LEASE)]);
    let (mut leases, mut next) = (Vec::new(), String::new());
    loop {
        let path = format!("{PATH}?limit={}&continue={}", limits::LIST_PAGE, percent_encode(&next));
        let page = client
            .pick((Verb::Get, &path, &Node::default()), PAGE, limits::LIST_PAGE * limits::OBJECT_BYTES)
            .await?;
        leases.extend(
            page.get("items").items().iter().map(Lease::from_node).filter(|lease| lease.check_in.is_some()),
        );
        match page.get("metadata").text_at("continue").filter(|token| !token.is_empty() && *token != next) {
            Some(token) => next = token.to_owned(),
            None => return Ok(leases),
        }
    }
}

pub async fn check_in(client: &mut Client, name: &NodeName, report: &CheckIn) -> Result<Lease, ApiError> {
    let facts = Node::map([
        ("v", 1.into()),
        ("at", report.at.into()),
        ("every", report.every_seconds.into()),
        ("end", report.not_after.into()),
        ("renew", report.renew_at.into()),
        ("back", i64::from(report.way_back).into()),
        ("agent", report.version.as_str().into()),
    ]);
    let facts = Node::from(facts.to_line().replace([' ', '\n'], ""));
    let mut annotations = Node::map([(CHECK_IN, facts), (PROBLEM, report.problem.clone().into())]);
    match send(client, Verb::Merge, &path(name), metadata([("annotations", annotations.clone())])).await {
        Err(error) if error.is_status(404) => {
            annotations.set(PROBLEM, report.problem.clone().into());
            send(
                client,
                Verb::Post,
                PATH,
                metadata([("name", name.to_string().into()), ("annotations", annotations)]),
            )
            .await
        }
        result => result,
    }
}

pub async fn ask_rotation(client: &mut Client, name: &NodeName, rotation: Rotation) -> Result<(), ApiError> {
    let spread = i64::try_from(rotation.spread.as_secs()).unwrap_or(i64::MAX);
    let request = Node::map([
        ("v", 1.into()),
        ("askedAtMillis", rotation.asked_at.0.into()),
        ("spreadSeconds", spread.into()),
    ]);
    let annotations = Node::map([(ROTATE, request.to_line().trim_end().into())]);
    send(client, Verb::Merge, &path(name), metadata([("annotations", annotations)])).await.map(drop)
}

/// Takes away the request that `lease` showed. If the Lease has changed since, it may hold a newer one.
pub async fn clear_rotation(client: &mut Client, name: &NodeName, lease: &Lease) -> Result<(), ApiError> {
    let patch = metadata([
        ("resourceVersion", lease.version.as_str().into()),
        ("annotations", Node::map([(ROTATE, Node::default())])),
    ]);
    match send(client, Verb::Merge, &path(name), patch).await {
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
    let spec = Node::map([
        ("holderIdentity", holder.into()),
        ("leaseDurationSeconds", (limits::LEASE_DURATION.as_secs() as i64).into()),
        ("renewTime", precise_timestamp(now).into()),
    ]);
    let version = match seen {
        Some(lease) => lease.version.clone(),
        None => send(client, Verb::Post, PATH, metadata([("name", name.to_string().into())])).await?.version,
    };
    // Without its managedFields, each heartbeat's reply is half the size.
    let mut patch = metadata([
        ("resourceVersion", version.into()),
        ("managedFields", [Node::map([])].into_iter().collect()),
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
) -> Result<Echo, ApiError> {
    let body = format!(r#"{{"spec":{{"renewTime":"{}"}}}}"#, precise_timestamp(now));
    let reply = client.send(Verb::MergeTersely, &path(name), body.as_bytes()).await?;
    let (mut window, mut found) = (Vec::new(), [false; 2]);
    let mut search = |piece: &[u8]| {
        window.drain(..window.len().saturating_sub(holder.len() + ROTATE.len()));
        window.extend_from_slice(piece);
        for (found, text) in found.iter_mut().zip([holder, ROTATE]) {
            *found |= window.windows(text.len()).any(|part| part == text.as_bytes());
        }
        Ok(())
    };
    reply.finish(&mut search).await?;
    Ok(Echo { is_still_held: found[0], has_rotation: found[1] })
}

impl Lease {
    fn from_node(node: &Node) -> Self {
        let (metadata, spec) = (node.get("metadata"), node.get("spec"));
        let annotations = metadata.get("annotations");
        let inner =
            |key| annotations.text_at(key).map(|text| document::parse(text.as_bytes()).unwrap_or_default());
        let check_in = inner(CHECK_IN).map(|facts| {
            // Whatever a box has written, it is listed; one that makes no sense shows as long expired.
            let number = |key| facts.get(key).integer().unwrap_or(0).clamp(0, 1 << 40);
            CheckIn {
                at: number("at"),
                every_seconds: number("every"),
                not_after: number("end"),
                renew_at: number("renew"),
                way_back: number("back") != 0,
                version: facts.text_at("agent").unwrap_or_default().to_owned(),
                problem: annotations.text_at(PROBLEM).map(str::to_owned),
            }
        });
        let rotation = inner(ROTATE).and_then(|request| {
            let spread = Duration::from_secs(request.get("spreadSeconds").integer()?.try_into().ok()?);
            Some(Rotation { asked_at: ClusterTime(request.get("askedAtMillis").integer()?), spread })
        });
        Self {
            name: metadata.text_at("name").unwrap_or_default().to_owned(),
            version: metadata.text_at("resourceVersion").unwrap_or_default().to_owned(),
            holder: spec.text_at("holderIdentity").map(str::to_owned),
            renewed: spec.text_at("renewTime").and_then(parse_timestamp).map(ClusterTime::from_seconds),
            check_in,
            rotation,
        }
    }
}

async fn send(client: &mut Client, verb: Verb, path: &str, body: Node) -> Result<Lease, ApiError> {
    Ok(Lease::from_node(&client.pick((verb, path, &body), LEASE, limits::OBJECT_BYTES).await?))
}

fn metadata<const N: usize>(members: [(&str, Node); N]) -> Node {
    Node::map([("metadata", Node::map(members))])
}

fn path(name: &NodeName) -> String {
    format!("{PATH}/{name}")
}
