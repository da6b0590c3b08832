//! Finds out whether a box's name is in use, from the Node and the Leases of that name.

use crate::client::get_object;
use keylet_kube::api::Pending;
use keylet_kube::api::lease::Namespace;
use keylet_kube::api::object::ObjectMeta;
use keylet_kube::api::{ApiError, Client, Filtered, node};
use keylet_kube::identity::NodeName;
use keylet_kube::json::{self, JsonError, Shape};
use serde::Deserialize;

const CHECK_IN: &str = "keylet/check-in";

/// What the cluster holds under one name, apart from a record.
#[derive(Clone, Copy, Debug, Default)]
pub struct NameUsage {
    /// There is a Node or a Lease of this name.
    pub is_in_use: bool,
    /// A certificate has been used under this name: there is a Node, a node's Lease, or a check-in.
    pub has_used_certificate: bool,
    /// The Node is a real kubelet's.
    pub is_kubelet: bool,
    /// The end of the last certificate that a check-in reported, in Unix seconds.
    pub not_after: Option<i64>,
}

/// A Lease, of which only the check-in annotation is read.
#[derive(Deserialize)]
struct CheckInLease {
    #[serde(default)]
    metadata: ObjectMeta,
}

impl Filtered for CheckInLease {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "metadata",
        Shape::Members(&[("annotations", Shape::Members(&[(CHECK_IN, Shape::ShortText)]))]),
    )]);
}

/// The one member of a check-in that is needed here.
#[derive(Deserialize)]
struct ReportedExpiry {
    end: i64,
}

/// Reads the Node and both Leases that may have this name.
pub fn name_usage<'a>(client: &'a mut Client, name: &'a NodeName) -> Pending<'a, NameUsage> {
    Box::pin(async move {
        let (has_node, is_kubelet) = match node::get(client, name).await {
            // Only keylet's own annotations can be too large to keep, and a kubelet writes none.
            Err(ApiError::Json(JsonError::TooLarge)) => (true, false),
            node => node?.map_or((false, false), |node| (true, !node.is_keylets())),
        };
        let mut usage =
            NameUsage { is_in_use: has_node, has_used_certificate: has_node, is_kubelet, not_after: None };
        for namespace in [Namespace::Nodes, Namespace::Fleet] {
            if let Some(lease) = get_object::<CheckInLease>(client, &namespace.path_of(name)).await? {
                let check_in = lease.metadata.annotations.get(CHECK_IN);
                let expiry = check_in.and_then(|text| json::from_bytes::<ReportedExpiry>(text.as_bytes()));
                usage.is_in_use = true;
                // The controller creates a device's Lease, so that one shows nothing until it has a check-in.
                usage.has_used_certificate |= namespace == Namespace::Nodes || check_in.is_some();
                usage.not_after = usage.not_after.max(expiry.map(|expiry| expiry.end));
            }
        }
        Ok(usage)
    })
}
