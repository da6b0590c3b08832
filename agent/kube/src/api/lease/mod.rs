//! A box's Lease, whose annotations hold the box's check-in and whose spec is the heartbeat of its Node.
//!
//! Only merge patches are written, so whatever a kubelet or anyone else keeps there stays.

mod annotations;
mod heartbeat;
mod wire;

use keylet_core::limits;
use keylet_core::time::ClusterTime;
use serde_json::Value;

use self::annotations::VOLUMES;
pub use self::annotations::{CHECK_IN, CheckIn, HookState, Rotation, RotationTarget, VolumeReport};
pub use self::heartbeat::{HeartbeatReply, beat};
pub use self::wire::ListedLease;
use self::wire::{AnnotationsPatch, EmptyEntry, LeaseObject, LeasePatch, MetadataPatch, SpecPatch};
use super::{ApiError, Client, Verb, list_watch};
use crate::calendar::{parse_timestamp, precise_timestamp};
use crate::identity::{IdentityKind, NodeName};
use crate::json::{self, Shape};

/// The namespace that holds the Leases of one kind of identity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Namespace {
    /// For nodes, which create their own Leases.
    #[default]
    Nodes,
    /// For devices and components. The controller makes each Lease, and a Role that lets its box patch it.
    Fleet,
}

/// A box's Lease as the server has it, with keylet's annotations parsed.
#[derive(Clone, Debug, Default)]
pub struct Lease {
    pub namespace: Namespace,
    pub name: String,
    /// The resourceVersion.
    pub version: String,
    /// `spec.holderIdentity`.
    pub holder: Option<String>,
    /// `spec.renewTime`.
    pub renewed: Option<ClusterTime>,
    pub rotation: Option<Rotation>,
    /// The texts of the two annotations that make up the check-in. A box never parses them.
    check_in: Option<String>,
    problem: Option<String>,
}

impl Lease {
    /// What the box last reported.
    pub fn check_in(&self) -> Option<CheckIn> {
        Some(CheckIn::from_annotation(self.check_in.as_ref()?, self.problem.clone()))
    }
}

/// Gets a node's Lease. `None` if there is none.
pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Lease>, ApiError> {
    Ok(client.get::<LeaseObject>(&Namespace::Nodes.path_of(name)).await?.map(Lease::from))
}

/// Lists every Lease that has a check-in.
pub async fn list(client: &mut Client) -> Result<Vec<Lease>, ApiError> {
    let mut leases = Vec::new();
    for namespace in [Namespace::Nodes, Namespace::Fleet] {
        let keep = |object: ListedLease| {
            leases.extend(Some(Lease::from(object)).filter(|lease| lease.check_in.is_some()))
        };
        list_watch::list(client, &namespace.path(), keep).await?;
    }
    Ok(leases)
}

/// Writes a box's check-in, and returns the Lease. A node's Lease is created if it is missing.
pub async fn check_in(
    client: &mut Client,
    namespace: Namespace,
    name: &NodeName,
    report: &CheckIn,
    volumes: &[VolumeReport],
) -> Result<Lease, ApiError> {
    let (text, problem) = (report.to_annotation(), report.problem.as_deref());
    let volumes = report.has_volumes.then(|| json::to_string(&volumes));
    let annotations = AnnotationsPatch {
        check_in: Some(&text),
        problem: Some(problem),
        rotate: None,
        volumes: volumes.as_deref(),
    };
    let metadata = MetadataPatch {
        annotations: Some(annotations),
        managed_fields: Some([EmptyEntry {}]),
        ..MetadataPatch::default()
    };
    match write(client, Verb::Merge, &namespace.path_of(name), metadata.into()).await {
        Err(error) if error.is_status(404) && namespace == Namespace::Nodes => {
            // In a new object, `null` would be stored as an empty annotation.
            let annotations = AnnotationsPatch { problem: problem.map(Some), ..annotations };
            let created = create(client, name, Some(annotations)).await;
            own_write(client, name, created, &|lease| lease.check_in.is_some()).await
        }
        result => result,
    }
}

/// Gets what a box last reported of its volumes. It is empty if the box has written anything else there.
pub async fn volumes(
    client: &mut Client,
    namespace: Namespace,
    name: &NodeName,
) -> Result<Vec<VolumeReport>, ApiError> {
    const ANNOTATIONS: Shape = Shape::Members(&[("annotations", Shape::Members(&[(VOLUMES, Shape::All)]))]);
    let (path, shape) = (namespace.path_of(name), Shape::Members(&[("metadata", ANNOTATIONS)]));
    let kept = match client.get_filtered(&path, shape, limits::volumes::REPORT_BYTES).await {
        Err(ApiError::Json(_)) => None,
        kept => kept?,
    };
    let lease: Value = kept.and_then(|kept| json::from_bytes(&kept)).unwrap_or_default();
    let text = lease["metadata"]["annotations"][VOLUMES].as_str().unwrap_or_default();
    let reports =
        json::from_bytes::<Vec<_>>(text.as_bytes()).filter(|all| all.len() <= limits::volumes::ENTRIES);
    Ok(reports.unwrap_or_default())
}

/// Asks a box to renew its certificate.
pub async fn ask_rotation(
    client: &mut Client,
    namespace: Namespace,
    name: &NodeName,
    rotation: &Rotation,
) -> Result<(), ApiError> {
    let text = rotation.to_annotation();
    let annotations = AnnotationsPatch { rotate: Some(Some(&text)), ..AnnotationsPatch::default() };
    let metadata = MetadataPatch { annotations: Some(annotations), ..MetadataPatch::default() };
    write(client, Verb::Merge, &namespace.path_of(name), metadata.into()).await.map(drop)
}

/// Removes the request to renew that `lease` showed.
/// A Lease that has changed since may hold a newer one, and is left.
pub async fn clear_rotation(client: &mut Client, name: &NodeName, lease: &Lease) -> Result<(), ApiError> {
    let metadata = MetadataPatch {
        resource_version: Some(&lease.version),
        annotations: Some(AnnotationsPatch { rotate: Some(None), ..AnnotationsPatch::default() }),
        ..MetadataPatch::default()
    };
    match write(client, Verb::Merge, &lease.namespace.path_of(name), metadata.into()).await {
        Err(error) if error.is_status(409) => Ok(()),
        result => result.map(drop),
    }
}

/// Makes `holder` the holder of a node's Lease, provided that the Lease is still as `seen`.
pub async fn claim(
    client: &mut Client,
    name: &NodeName,
    seen: Option<&Lease>,
    holder: &str,
    now: ClusterTime,
) -> Result<(), ApiError> {
    let version = match seen {
        Some(lease) => lease.version.clone(),
        None => {
            let created = create(client, name, None).await;
            own_write(client, name, created, &|lease| lease.holder.is_none()).await?.version
        }
    };
    let patch = LeasePatch {
        metadata: Some(MetadataPatch {
            resource_version: Some(&version),
            managed_fields: Some([EmptyEntry {}]),
            ..MetadataPatch::default()
        }),
        spec: Some(SpecPatch {
            holder_identity: Some(holder),
            lease_duration_seconds: Some(limits::LEASE_DURATION.as_secs()),
            renew_time: precise_timestamp(now),
        }),
    };
    let claimed = write(client, Verb::Merge, &Namespace::Nodes.path_of(name), patch).await;
    own_write(client, name, claimed, &|lease| lease.holder.as_deref() == Some(holder)).await.map(drop)
}

impl Namespace {
    /// The namespace for identities of this kind.
    pub fn of(kind: &IdentityKind) -> Self {
        if *kind == IdentityKind::Node { Self::Nodes } else { Self::Fleet }
    }

    /// The namespace's name in the cluster.
    pub fn name(self) -> &'static str {
        match self {
            Self::Nodes => "kube-node-lease",
            Self::Fleet => "keylet-fleet",
        }
    }

    /// The path of the collection of its Leases.
    pub fn path(self) -> String {
        format!("/apis/coordination.k8s.io/v1/namespaces/{}/leases", self.name())
    }

    /// The path of one box's Lease.
    pub fn path_of(self, name: &NodeName) -> String {
        format!("{}/{name}", self.path())
    }
}

impl From<ListedLease> for Lease {
    fn from(listed: ListedLease) -> Self {
        LeaseObject::from(listed).into()
    }
}

impl From<LeaseObject> for Lease {
    fn from(LeaseObject { metadata, spec }: LeaseObject) -> Self {
        let annotations = metadata.annotations.unwrap_or_default();
        let is_fleet = metadata.namespace == Namespace::Fleet.name();
        Self {
            namespace: if is_fleet { Namespace::Fleet } else { Namespace::Nodes },
            name: metadata.name,
            version: metadata.resource_version,
            holder: spec.holder_identity,
            renewed: spec.renew_time.as_deref().and_then(parse_timestamp).map(ClusterTime::from_seconds),
            check_in: annotations.check_in,
            problem: annotations.problem,
            rotation: annotations.rotate.and_then(|text| Rotation::from_annotation(text.as_bytes())),
        }
    }
}

async fn create(
    client: &mut Client,
    name: &NodeName,
    annotations: Option<AnnotationsPatch<'_>>,
) -> Result<Lease, ApiError> {
    let name = name.to_string();
    let metadata = MetadataPatch { name: Some(&name), annotations, ..MetadataPatch::default() };
    write(client, Verb::Post, &Namespace::Nodes.path(), metadata.into()).await
}

/// The `result` of a write to a node's Lease. If the write was sent twice, a 409 may be due to its first copy, and
/// is a success if the Lease `shows_it`.
async fn own_write(
    client: &mut Client,
    name: &NodeName,
    result: Result<Lease, ApiError>,
    shows_it: &dyn Fn(&Lease) -> bool,
) -> Result<Lease, ApiError> {
    match result {
        Err(error) if error.is_status(409) && client.was_resent => {
            get(client, name).await?.filter(shows_it).ok_or(error)
        }
        result => result,
    }
}

async fn write(
    client: &mut Client,
    verb: Verb,
    path: &str,
    patch: LeasePatch<'_>,
) -> Result<Lease, ApiError> {
    client.write::<LeaseObject, _>(verb, path, &patch).await.map(Lease::from)
}
