//! `keylet cluster init`, which prepares a cluster. It creates what is missing, and changes only what keylet made.

mod manifests;
mod stock_bindings;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Quoted;

pub use self::stock_bindings::{ensure_joins_closed, renewal_remedy, report_left_off, report_widened};
use crate::api::cluster_info::{self, PublicConfigMap};
use crate::api::manifest::{Body, Kind, Manifest, is_managed_by_keylet};
use crate::client::{AdminClient, AdminError};
use crate::tokens;

/// The choices that `cluster init` offers.
#[derive(Default)]
pub struct Options {
    /// The address for a new `cluster-info`, in place of the client's.
    pub server: Option<ServerUrl>,
    pub with_recovery: bool,
    /// Whether a token without a scope may enrol a node of any name. `None` opens joins only in a bare cluster.
    pub open_joins: Option<bool>,
}

/// Fails if `options` ask for recovery in a cluster where that is not safe.
pub async fn ensure_safe(client: &mut AdminClient, options: &Options) -> Result<(), AdminError> {
    if options.with_recovery {
        tokens::safety::ensure_recovery_is_safe(client).await?;
    }
    Ok(())
}

/// Every object that keylet would have in the cluster.
///
/// What is published already is repeated as it stands, since a change of CA may be under way.
pub async fn manifests(client: &mut AdminClient, options: &Options) -> Result<Vec<Manifest>, AdminError> {
    let stock_bindings = stock_bindings::manifests(client, options.open_joins).await?;
    let mut all = manifests::all(stock_bindings, options.with_recovery);
    let ca = cluster_info::published_ca(client).await?.to_pem();
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:\n    server: {}\n    \
         certificate-authority-data: {}\n",
        Quoted(&options.server.as_ref().unwrap_or(&client.endpoint.server).to_string()),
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
