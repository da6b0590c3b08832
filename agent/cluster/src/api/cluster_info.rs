//! The ConfigMaps in `kube-public` that publish the cluster's CAs: `cluster-info` and `keylet-trust`.

use std::collections::BTreeMap;
use std::path::Path;

use keylet_core::limits;
use keylet_kube::api::cluster_info::PATH;
use keylet_kube::api::{Filtered, ObjectMeta};
use keylet_kube::json::Shape;
use keylet_kube::kubeconfig::Kubeconfig;
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Trust;
use keylet_platform::disk::RealDisk;
use serde::Deserialize;

use super::manifest::OWNERSHIP;
use crate::client::{AdminClient, AdminError};

/// Either of the two ConfigMaps, without the signatures of bootstrap tokens.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct PublicConfigMap {
    pub metadata: ObjectMeta,
    pub data: Option<BTreeMap<String, String>>,
}

impl Filtered for PublicConfigMap {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", OWNERSHIP),
        ("data", Shape::Members(&[("kubeconfig", Shape::All), ("ca.crt", Shape::All)])),
    ]);
    const MAX_BYTES: usize = limits::DISCOVERY_BYTES;
}

/// The CAs in `cluster-info`, or where that is missing or forbidden, the CAs that this client trusts.
pub async fn published_ca(client: &mut AdminClient) -> Result<CaBundle, AdminError> {
    let found = match client.get::<PublicConfigMap>(PATH).await {
        Err(error) if error.is_status(403) => None,
        found => found?,
    };
    match (found.and_then(|info| info.data?.remove("kubeconfig")), &client.endpoint.trust) {
        (Some(text), _) => {
            Kubeconfig::parse(Path::new("cluster-info"), text.as_bytes(), &RealDisk, &mut Vec::new())
                .and_then(|config| config.published_ca())
                .map_err(|error| {
                    Problem::new(Reason::BadReply, error, "correct kube-public/cluster-info").into()
                })
        }
        (None, Trust::Roots(bundle)) => Ok(bundle.clone()),
        _ => Err(Problem::new(
            Reason::BadConfiguration,
            "the cluster publishes no CA, and the kubeconfig names none",
            "use a kubeconfig that has certificate-authority",
        )
        .into()),
    }
}
