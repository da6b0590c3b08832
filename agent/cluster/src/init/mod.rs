//! Preparing a cluster: what is missing is made, and only what keylet made is ever changed.

mod manifests;

use std::path::Path;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::rbac::{MANAGED_BY, Manifest};
use keylet_kube::api::{ApiError, Client, Verb, object};
use keylet_kube::json::Shape;
use keylet_kube::kubeconfig::Kubeconfig;
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Trust;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::{Quoted, Value};
use keylet_platform::disk::RealDisk;

use super::AdminError;
pub use manifests::RECOVERY_BINDING;

const OWNER: Shape = Shape::Members(&[
    ("resourceVersion", Shape::Message),
    ("labels", Shape::Members(&[(MANAGED_BY.0, Shape::Message)])),
]);
const PUBLIC: Shape = Shape::Members(&[
    ("metadata", OWNER),
    ("data", Shape::Members(&[("kubeconfig", Shape::All), ("ca.crt", Shape::All)])),
]);

/// All that keylet would have in the cluster. What is published already is repeated as it stands, since
/// a new CA may be on its way out.
pub async fn manifests(
    client: &mut Client,
    server: Option<&ServerUrl>,
    with_recovery: bool,
) -> Result<Vec<Manifest>, AdminError> {
    let mut all = manifests::rights(with_recovery);
    let ca = published_ca(client).await?.to_pem();
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:\n    server: {}\n    \
         certificate-authority-data: {}\n",
        Quoted(&server.unwrap_or(&client.endpoint.server).to_string()),
        BASE64_STANDARD.encode(&ca),
    );
    for (name, key, text) in [("cluster-info", "kubeconfig", kubeconfig), ("keylet-trust", "ca.crt", ca)] {
        let manifest = Manifest::new("v1", "ConfigMap", "kube-public", name);
        match object::get(client, &manifest.path(), PUBLIC, limits::DISCOVERY_BYTES).await? {
            None => all.push(manifest.with("data", Value::map([(key, text.into())]))),
            Some(found) if is_own(&found) => all.push(manifest.with("data", found.get("data").clone())),
            Some(_) => {}
        }
    }
    Ok(all)
}

/// The CAs in `cluster-info`, or where there is none, those that this client trusts.
pub async fn published_ca(client: &mut Client) -> Result<CaBundle, AdminError> {
    use keylet_kube::api::cluster_info::PATH;
    let found = match object::get(client, PATH, PUBLIC, limits::DISCOVERY_BYTES).await {
        Err(error) if error.is_status(403) => None,
        found => found?,
    };
    match (found.unwrap_or_default().get("data").text_at("kubeconfig"), &client.endpoint.trust) {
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

/// Returns what came of it, in kubectl's words.
pub async fn apply(client: &mut Client, manifest: &Manifest) -> Result<&'static str, ApiError> {
    const SHAPE: Shape = Shape::Members(&[("metadata", OWNER)]);
    let path = manifest.path();
    let Some(found) = object::get(client, &path, SHAPE, limits::OBJECT_BYTES).await? else {
        let is_new = object::create(client, &manifest.collection, &manifest.body).await?;
        return Ok(if is_new { "created" } else { "unchanged" });
    };
    if !is_own(&found) {
        return Ok("left alone: keylet did not make it");
    }
    if !manifest.body.get("data").is_null() {
        return Ok("unchanged");
    }
    // The server stores nothing, and keeps the version, if a patch changes nothing.
    let (version, mut patch) = (object::metadata(&found, "resourceVersion"), manifest.body.clone());
    patch.set("metadata", Value::map([("resourceVersion", version.into())]));
    let after = client.pick((Verb::Merge, &path, &patch), SHAPE, limits::OBJECT_BYTES).await?;
    Ok(if object::metadata(&after, "resourceVersion") == version { "unchanged" } else { "configured" })
}

fn is_own(object: &Value) -> bool {
    object.get("metadata").get("labels").text_at(MANAGED_BY.0) == Some(MANAGED_BY.1)
}
