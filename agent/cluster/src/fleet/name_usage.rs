//! What the cluster holds under a box's name.

use keylet_core::limits;
use keylet_kube::api::lease::{Lease, Namespace};
use keylet_kube::api::{ApiError, Client, node, object};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::problem::{Problem, Reason};

use crate::AdminError;
use crate::api::record::{self, Record};

/// The signs, beside a record, that a name is in use.
#[derive(Clone, Copy, Debug, Default)]
pub struct NameUsage {
    /// It has a Node or a Lease.
    pub is_in_use: bool,
    /// Something has used a certificate under this name: it has a Node, a node's Lease, or a check-in.
    pub has_used_certificate: bool,
    /// Its Node is a real kubelet's.
    pub is_kubelet: bool,
    /// The end of the last certificate that it reported, in Unix seconds.
    pub not_after: Option<i64>,
}

/// Every record, in the order of their names.
pub struct Records {
    pub all: Vec<Record>,
}

pub async fn name_usage(client: &mut Client, name: &NodeName) -> Result<NameUsage, ApiError> {
    const CHECK_IN: &str = "keylet/check-in";
    const REPORT: Shape = Shape::Members(&[(
        "metadata",
        Shape::Members(&[("annotations", Shape::Members(&[(CHECK_IN, Shape::Message)]))]),
    )]);
    let node = node::get(client, name).await?;
    let mut usage = NameUsage {
        is_in_use: node.is_some(),
        has_used_certificate: node.is_some(),
        is_kubelet: node.is_some_and(|node| !node.is_keylets()),
        not_after: None,
    };
    for namespace in [Namespace::Nodes, Namespace::Fleet] {
        if let Some(lease) =
            object::get(client, &namespace.path_of(name), REPORT, limits::OBJECT_BYTES).await?
        {
            let report = lease.get("metadata").get("annotations").text_at(CHECK_IN);
            let end =
                report.and_then(|text| keylet_kube::yaml::parse(text.as_bytes()).ok()?.get("end").integer());
            usage.is_in_use = true;
            usage.has_used_certificate |= namespace == Namespace::Nodes || report.is_some();
            usage.not_after = usage.not_after.max(end);
        }
    }
    Ok(usage)
}

pub async fn ensure_prepared(client: &mut Client) -> Result<(), AdminError> {
    match object::version(client, "/api/v1/namespaces/keylet-fleet").await {
        Ok(None) => {
            let cause = "this cluster has no namespace keylet-fleet";
            Err(Problem::new(Reason::NotFound, cause, "run `keylet cluster init`").into())
        }
        Err(error) if !error.is_status(403) => Err(error.into()),
        _ => Ok(()),
    }
}

impl Records {
    pub async fn list(client: &mut Client) -> Result<Self, ApiError> {
        Ok(Self { all: record::list(client).await? })
    }

    /// The record of the box that writes `lease`. A node cannot speak for a device of the same name.
    pub fn index_of(&self, lease: &Lease) -> Option<usize> {
        let at = self.all.binary_search_by(|record| record.name.cmp(&lease.name)).ok()?;
        self.all[at].kind.as_ref().is_none_or(|kind| Namespace::of(kind) == lease.namespace).then_some(at)
    }
}
