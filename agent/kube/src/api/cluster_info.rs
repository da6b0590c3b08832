//! The ConfigMaps from which a box learns the cluster's CAs: `cluster-info`, and the small `keylet-trust`.

use keylet_core::limits;
use serde::Deserialize;

use super::{ApiError, Client, Verb};
use crate::json::{self, Filter, Shape, lenient};

/// The path of `cluster-info`.
pub const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
/// The annotation in which `keylet trust` keeps the progress of a change of CA.
pub const ROLLOUT: &str = "keylet/rollout";

/// What a joining box reads of `cluster-info`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClusterInfo {
    pub kubeconfig: Option<String>,
    /// The signature of `kubeconfig` by the bootstrap token that was asked about.
    pub signature: Option<String>,
}

#[derive(Deserialize)]
struct ConfigMap {
    /// serde-json-core panics on a key that is an owned `String`.
    data: Option<heapless::LinearMap<heapless::String<32>, String, 2>>,
}

#[derive(Deserialize)]
struct TrustConfigMap {
    metadata: Option<TrustMetadata>,
    data: Option<TrustData>,
}

#[derive(Deserialize)]
struct TrustMetadata {
    annotations: Option<TrustAnnotations>,
}

#[derive(Deserialize)]
struct TrustAnnotations {
    #[serde(rename = "keylet/rollout")]
    rollout: Option<String>,
}

#[derive(Deserialize)]
struct TrustData {
    #[serde(rename = "ca.crt")]
    ca: Option<String>,
}

/// The part of the [`ROLLOUT`] annotation that a box reads.
#[derive(Deserialize)]
struct Rollout {
    #[serde(default, deserialize_with = "lenient::text")]
    removed: Option<String>,
}

/// Gets `cluster-info`.
/// The signatures of other tokens, of which there may be thousands, are dropped as they arrive.
pub async fn get(client: &mut Client, token_id: &str) -> Result<ClusterInfo, ApiError> {
    let signature_key = format!("jws-kubeconfig-{token_id}");
    let data = [("kubeconfig", Shape::All), (&signature_key, Shape::ShortText)];
    let (members, mut kept) = ([("data", Shape::Members(&data))], vec![0; limits::DISCOVERY_BYTES]);
    let mut filter = Filter::new(Shape::Members(&members), &mut kept);
    client.fetch(Verb::Get, PATH, &[], &mut filter).await?;
    let data = filter.decode::<ConfigMap>()?.data.unwrap_or_default();
    let member = |key: &str| data.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone());
    Ok(ClusterInfo { kubeconfig: member("kubeconfig"), signature: member(&signature_key) })
}

/// Gets `keylet-trust`: the CAs in PEM, and the comma-separated short pins of those that `trust remove`
/// withdrew.
pub async fn trust_bundle(client: &mut Client) -> Result<(String, String), ApiError> {
    const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";
    const SHAPE: Shape = Shape::Members(&[
        ("metadata", Shape::Members(&[("annotations", Shape::Members(&[(ROLLOUT, Shape::All)]))])),
        ("data", Shape::Members(&[("ca.crt", Shape::All)])),
    ]);
    let map: TrustConfigMap = client.call((Verb::Get, PATH, &[]), SHAPE, limits::DISCOVERY_BYTES).await?;
    let rollout = map.metadata.and_then(|metadata| metadata.annotations?.rollout);
    let removed = rollout.and_then(|text| json::from_bytes::<Rollout>(text.as_bytes())?.removed);
    Ok((map.data.and_then(|data| data.ca).unwrap_or_default(), removed.unwrap_or_default()))
}
