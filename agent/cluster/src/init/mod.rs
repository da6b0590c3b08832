//! `keylet cluster init`, which prepares a cluster. It creates what is missing, and changes only what keylet made.

mod manifests;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Quoted;

use crate::api::bootstrap_token::RECOVERY_GROUP;
use crate::api::cluster_info::{self, PublicConfigMap};
use crate::api::manifest::{Body, Kind, Manifest, is_managed_by_keylet};
use crate::client::{AdminClient, AdminError};
use crate::tokens;

/// Every object that keylet would have in the cluster. `server` is the address for a new `cluster-info`.
///
/// It fails if recovery is asked for in a cluster where that is not safe. What is published already is
/// repeated as it stands, since a change of CA may be under way.
pub async fn manifests(
    client: &mut AdminClient,
    server: Option<&ServerUrl>,
    with_recovery: bool,
) -> Result<Vec<Manifest>, AdminError> {
    if with_recovery {
        tokens::ensure_not_auto_approved(client, tokens::generate()?.id(), RECOVERY_GROUP).await?;
    }
    let mut all = manifests::all(with_recovery);
    let ca = cluster_info::published_ca(client).await?.to_pem();
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:\n    server: {}\n    \
         certificate-authority-data: {}\n",
        Quoted(&server.unwrap_or(&client.endpoint.server).to_string()),
        BASE64_STANDARD.encode(&ca),
    );
    for (name, key, text) in [("cluster-info", "kubeconfig", &kubeconfig), ("keylet-trust", "ca.crt", &ca)] {
        let manifest = Manifest::new(Kind::ConfigMap, Some("kube-public"), name);
        match client.get::<PublicConfigMap>(&manifest.path()).await? {
            None => all.push(manifest.with_data([(key, text.as_str())])),
            Some(found) if is_managed_by_keylet(&found.metadata) => {
                all.push(manifest.with_body(found.data.map_or(Body::Empty {}, |data| Body::Data { data })));
            }
            Some(_) => {}
        }
    }
    Ok(all)
}
