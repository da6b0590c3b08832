//! The ConfigMaps from which a box learns the cluster's CAs: `cluster-info`, and the small `keylet-trust`.

use keylet_core::limits;
use serde::Deserialize;

use super::{ApiError, Client, Verb};
use crate::json::{Filter, Shape};
use crate::yaml::{self, Value};

pub const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
/// The annotation in which `keylet trust` keeps the progress of a change of CA.
pub const ROLLOUT: &str = "keylet/rollout";

#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClusterInfo {
    pub kubeconfig: Option<String>,
    /// The one made with the token that was asked about.
    pub signature: Option<String>,
}

#[derive(Deserialize)]
struct ConfigMap {
    /// serde-json-core panics on a key that is an owned `String`.
    data: Option<heapless::LinearMap<heapless::String<32>, String, 2>>,
}

/// The signatures of other tokens, of which there may be thousands, are dropped as they arrive.
pub async fn get(client: &mut Client, token_id: &str) -> Result<ClusterInfo, ApiError> {
    let signature_key = format!("jws-kubeconfig-{token_id}");
    let data = [("kubeconfig", Shape::All), (&signature_key, Shape::Message)];
    let (members, mut kept) = ([("data", Shape::Members(&data))], vec![0; limits::DISCOVERY_BYTES]);
    let mut filter = Filter::new(Shape::Members(&members), &mut kept);
    client.fetch(Verb::Get, PATH, &[], &mut filter).await?;
    let data = filter.decode::<ConfigMap>()?.data.unwrap_or_default();
    let member = |key: &str| data.iter().find(|(name, _)| *name == key).map(|(_, value)| value.clone());
    Ok(ClusterInfo { kubeconfig: member("kubeconfig"), signature: member(&signature_key) })
}

/// The CAs in PEM, and the short pins of those that `trust remove` has withdrawn, with commas between.
pub async fn trust_bundle(client: &mut Client) -> Result<(String, String), ApiError> {
    const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";
    const BUNDLE: Shape = Shape::Members(&[
        ("metadata", Shape::Members(&[("annotations", Shape::Members(&[(ROLLOUT, Shape::All)]))])),
        ("data", Shape::Members(&[("ca.crt", Shape::All)])),
    ]);
    let map = client.pick((Verb::Get, PATH, &Value::default()), BUNDLE, limits::DISCOVERY_BYTES).await?;
    let text = |node: &Value, member| node.text_at(member).unwrap_or_default().to_owned();
    let rollout = yaml::parse(text(map.get("metadata").get("annotations"), ROLLOUT).as_bytes());
    Ok((text(map.get("data"), "ca.crt"), text(&rollout.unwrap_or_default(), "removed")))
}
