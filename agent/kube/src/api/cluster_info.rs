//! The ConfigMaps from which a box learns the cluster's CAs: `cluster-info`, and the small `keylet-trust`.

use keylet_core::limits;
use keylet_core::max_lifetime::MaxLifetime;
use serde::Deserialize;

use super::endpoints::{self, PublishedEndpoints};
use super::verb::JSON_METADATA;
use super::{ApiError, Client, FixedGet, Verb};
use crate::json::{self, Filter, Shape, lenient};

/// The path of `cluster-info`.
pub const PATH: &str = "/api/v1/namespaces/kube-public/configmaps/cluster-info";
/// The path of `keylet-trust`.
pub const TRUST_PATH: &str = "/api/v1/namespaces/kube-public/configmaps/keylet-trust";
/// The annotation of `keylet-trust` that limits the lifetime of boxes' certificates. It is in seconds; 0 is no limit.
pub const MAX_LIFETIME: &str = "keylet/max-lifetime";
/// The annotation in which `keylet trust` keeps the progress of a change of CA.
pub const ROLLOUT: &str = "keylet/rollout";
/// The annotation of `keylet-trust` that holds the id of the recovery token. A change makes boxes read the token.
pub const RECOVERY_TOKEN: &str = "keylet/recovery-token";
/// The request that [`trust_version`] makes.
pub const GET_TRUST_VERSION: FixedGet = (Verb::GetAs(JSON_METADATA), TRUST_PATH);

/// What a joining box reads of `cluster-info`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct ClusterInfo {
    pub kubeconfig: Option<String>,
    /// The signature of `kubeconfig` by the bootstrap token that was asked about.
    pub signature: Option<String>,
}

/// What a box reads of `keylet-trust`.
pub struct TrustBundle {
    pub resource_version: String,
    /// The CAs, in PEM.
    pub pem: String,
    /// The short pins of the CAs that `trust remove` withdrew, with commas between them.
    pub withdrawn: String,
    pub max_lifetime: MaxLifetime,
    pub endpoints: Option<PublishedEndpoints>,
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

#[derive(Default, Deserialize)]
#[serde(rename_all = "camelCase")]
struct TrustMetadata {
    resource_version: Option<String>,
    annotations: Option<TrustAnnotations>,
}

#[derive(Default, Deserialize)]
struct TrustAnnotations {
    #[serde(rename = "keylet/rollout")]
    rollout: Option<String>,
    #[serde(rename = "keylet/max-lifetime")]
    max_lifetime: Option<String>,
    #[serde(rename = "keylet/endpoints")]
    endpoints: Option<String>,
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

/// Gets `keylet-trust`.
pub async fn trust_bundle(client: &mut Client) -> Result<TrustBundle, ApiError> {
    get_trust(client, Verb::Get).await
}

/// Gets the resourceVersion of `keylet-trust`, without its CAs.
pub async fn trust_version(client: &mut Client) -> Result<String, ApiError> {
    Ok(get_trust(client, GET_TRUST_VERSION.0).await?.resource_version)
}

async fn get_trust(client: &mut Client, verb: Verb) -> Result<TrustBundle, ApiError> {
    const ANNOTATIONS: Shape = Shape::Members(&[
        (ROLLOUT, Shape::All),
        (MAX_LIFETIME, Shape::ShortText),
        (endpoints::ANNOTATION, Shape::All),
    ]);
    const SHAPE: Shape = Shape::Members(&[
        ("metadata", Shape::Members(&[("resourceVersion", Shape::ShortText), ("annotations", ANNOTATIONS)])),
        ("data", Shape::Members(&[("ca.crt", Shape::All)])),
    ]);
    let map: TrustConfigMap = client.call((verb, TRUST_PATH, &[]), SHAPE, limits::DISCOVERY_BYTES).await?;
    let TrustMetadata { resource_version, annotations } = map.metadata.unwrap_or_default();
    let TrustAnnotations { rollout, max_lifetime, endpoints } = annotations.unwrap_or_default();
    let removed = rollout.and_then(|text| json::from_bytes::<Rollout>(text.as_bytes())?.removed);
    let seconds = max_lifetime
        .and_then(|text| text.parse().ok())
        .filter(|seconds| *seconds >= limits::LIFETIME_MIN_SECONDS);
    Ok(TrustBundle {
        resource_version: resource_version.unwrap_or_default(),
        pem: map.data.and_then(|data| data.ca).unwrap_or_default(),
        withdrawn: removed.unwrap_or_default(),
        max_lifetime: seconds.map_or(MaxLifetime::Unlimited, MaxLifetime::Seconds),
        endpoints: endpoints.and_then(|text| PublishedEndpoints::from_annotation(&text)),
    })
}
