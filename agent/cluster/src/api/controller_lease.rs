//! The Lease that a running approver renews, so that `cluster check` can see it. It elects no leader.

use keylet_core::limits::controller;
use keylet_kube::api::{ApiError, Client, Filtered};
use keylet_kube::calendar::{parse_timestamp, precise_timestamp};
use keylet_kube::json::Shape;
use serde::{Deserialize, Serialize};

use super::SYSTEM_NAMESPACE;
use super::manifest::{Kind, Manifest};
use crate::client::get_object;

/// The Lease's name, in [`SYSTEM_NAMESPACE`].
pub const NAME: &str = "keylet-approver";

/// The last renewal of a Lease.
#[derive(Clone, Copy, Debug)]
pub struct Renewal {
    /// Unix seconds.
    pub at: i64,
    pub duration_seconds: i64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Lease {
    spec: Spec,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    renew_time: Option<String>,
    lease_duration_seconds: i64,
}

impl Filtered for Lease {
    const SHAPE: Shape<'static> = Shape::Members(&[(
        "spec",
        Shape::Members(&[("renewTime", Shape::ShortText), ("leaseDurationSeconds", Shape::All)]),
    )]);
}

impl Renewal {
    /// Whether the Lease has not run out at `now`, in Unix seconds.
    pub fn is_current(self, now: i64) -> bool {
        now <= self.at.saturating_add(self.duration_seconds)
    }
}

/// The Lease as `cluster init` creates it, never renewed.
pub fn manifest() -> Manifest {
    Manifest::new(Kind::Lease, Some(SYSTEM_NAMESPACE), NAME)
}

/// Renews the Lease. Every replica does, without a precondition.
pub async fn renew(client: &mut Client) -> Result<(), ApiError> {
    let renew_time = Some(precise_timestamp(client.clock().now().cluster));
    let spec = Spec { renew_time, lease_duration_seconds: controller::LEASE_SECONDS };
    client.patch(&manifest().path(), &Lease { spec }).await
}

/// The last renewal of any controller's Lease. `None` if it does not exist or was never renewed.
pub async fn read(client: &mut Client, path: &str) -> Result<Option<Renewal>, ApiError> {
    Ok(get_object(client, path).await?.and_then(|Lease { spec }| {
        let at = parse_timestamp(&spec.renew_time?)?;
        Some(Renewal { at, duration_seconds: spec.lease_duration_seconds })
    }))
}
