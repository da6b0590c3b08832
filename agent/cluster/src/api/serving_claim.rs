//! The ConfigMap by which a box claims one DNS name or address for its serving certificate.
//!
//! The ConfigMap is named after what it claims, so only one box can succeed in creating it.

use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::pki::sha256;
use keylet_kube::text::hex;
use serde::Deserialize;

use super::SYSTEM_NAMESPACE;
use super::manifest::{Kind, Manifest};

/// A box's claim to one DNS name or address.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct ServingClaim {
    pub metadata: ObjectMeta,
    data: ClaimData,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ClaimData {
    holder: String,
}

impl Filtered for ServingClaim {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        ("data", Shape::Members(&[("holder", Shape::ShortText)])),
    ]);
}

impl ServingClaim {
    /// The name of the box that holds the claim.
    pub fn holder(&self) -> &str {
        &self.data.holder
    }
}

/// The claim to `name`, if there is one.
pub async fn get(client: &mut Client, name: &str) -> Result<Option<ServingClaim>, ApiError> {
    client.get(&manifest(name).path()).await
}

/// Claims `name` for `holder`. It is a 409 if there is a claim already.
pub async fn create(client: &mut Client, holder: &NodeName, name: &str) -> Result<(), ApiError> {
    let claim = manifest(name).with_data([("format", "1"), ("holder", &holder.to_string()), ("name", name)]);
    client.create_new(&claim.collection(), &claim).await
}

/// Deletes the claim to `name`, if `holder` holds it.
pub async fn release(client: &mut Client, holder: &NodeName, name: &str) -> Result<(), ApiError> {
    if let Some(claim) = get(client, name).await?.filter(|claim| claim.holder() == holder.to_string()) {
        client.delete(&manifest(name).path(), Some(&claim.metadata.resource_version)).await?;
    }
    Ok(())
}

fn manifest(name: &str) -> Manifest {
    let hash = hex(&sha256(name.as_bytes())[..16]);
    Manifest::new(Kind::ConfigMap, Some(SYSTEM_NAMESPACE), &format!("serving-{hash}"))
}
