//! `keylet cluster init`, which prepares a cluster. It creates what is missing, and changes only what keylet made.

pub mod deployment;
mod manifests;
mod max_lifetime;
mod stock_bindings;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use keylet_kube::yaml::Quoted;

pub use self::max_lifetime::warn_if_unenforced;
pub use self::stock_bindings::{ensure_joins_closed, renewal_remedy, report_left_off, report_widened};
use crate::api::cluster_info::{self, PublicConfigMap};
use crate::api::manifest::{Body, Kind, Manifest, is_managed_by_keylet};
use crate::api::object_grant::{self, ObjectGrant};
use crate::client::{AdminClient, AdminError};
use crate::reconciler::LocalBoxFuture;
use crate::{api, tokens};

const TRUST: &str = "keylet-trust";

/// The choices that `cluster init` offers.
#[derive(Default)]
pub struct Options {
    /// The address for a new `cluster-info`, in place of the client's.
    pub server: Option<ServerUrl>,
    pub with_recovery: bool,
    /// Whether a token without a scope may enrol a node of any name. `None` opens joins only in a bare cluster.
    pub open_joins: Option<bool>,
    /// The longest certificate that a box may get, in seconds. Zero lifts the limit, and `None` leaves it as it is.
    pub max_lifetime: Option<u32>,
    /// The grants that the controller is to be able to keep.
    pub grants: Vec<ObjectGrant>,
    /// The controller's Deployment.
    pub deployment: Option<Manifest>,
}

/// Fails if `options` ask for recovery or a limit on lifetimes in a cluster where that is not safe.
pub async fn ensure_safe(client: &mut AdminClient, options: &Options) -> Result<(), AdminError> {
    if options.with_recovery {
        tokens::safety::ensure_recovery_is_safe(client).await?;
    }
    if let Some(seconds @ 1..) = options.max_lifetime {
        max_lifetime::ensure_safe(client, seconds, options.with_recovery).await?;
    }
    Ok(())
}

/// Every object that keylet would have in the cluster.
///
/// What is published already is repeated as it stands, since a change of CA may be under way.
pub fn manifests<'a>(
    client: &'a mut AdminClient,
    options: &'a Options,
) -> LocalBoxFuture<'a, Result<Vec<Manifest>, AdminError>> {
    Box::pin(async move {
        let stock_bindings = stock_bindings::manifests(client, options.open_joins).await?;
        let mut all = manifests::all(stock_bindings, options.with_recovery);
        let ca = cluster_info::published_ca(client).await?;
        for manifest in public_config_maps(options.server.as_ref().unwrap_or(&client.endpoint.server), &ca) {
            let found = client.get::<PublicConfigMap>(&manifest.path()).await?;
            let published = found.as_ref().and_then(|found| found.data.as_ref()?.get("kubeconfig"));
            if let Some((server, published)) = options.server.as_ref().zip(published)
                && !published.contains(&server.to_string())
            {
                log::warn!(
                    "--server is ignored, since cluster-info exists; to change its address, run \
                     `kubectl -n kube-public edit configmap cluster-info`"
                );
            }
            match found {
                None => all.push(manifest),
                Some(found) if is_managed_by_keylet(&found.metadata) => {
                    all.push(
                        manifest.with_body(found.data.map_or(Body::Empty {}, |data| Body::Data { data })),
                    );
                }
                Some(_) => {}
            }
        }
        // A namespace that exists is not keylet's, and must not be pruned with its manifests.
        for namespace in object_grant::namespaces_of(&options.grants) {
            let manifest = Manifest::new(Kind::Namespace, None, namespace.as_str());
            if client.resource_version(&manifest.path()).await?.is_none() {
                all.push(manifest);
            }
        }
        all.extend(object_grant::controller_rights(&options.grants));
        if let Some(manifest) = options.deployment.clone() {
            let exists = client.resource_version(&manifest.path()).await?.is_some();
            all.push(if exists { deployment::without_replicas(manifest) } else { manifest });
        }
        Ok(all)
    })
}

/// The same for a cluster that cannot be asked, which is at `server` and has the CAs in `ca`.
pub fn offline_manifests(
    server: &ServerUrl,
    ca: &CaBundle,
    options: &Options,
) -> Result<Vec<Manifest>, Problem> {
    if options.max_lifetime > Some(0) && !options.with_recovery {
        return Err(max_lifetime::needs_recovery());
    }
    let mut all =
        manifests::all(stock_bindings::offline_manifests(options.open_joins), options.with_recovery);
    all.extend(public_config_maps(server, ca));
    all.extend(object_grant::controller_rights(&options.grants));
    all.extend(options.deployment.clone());
    Ok(all)
}

/// Puts a limit on lifetimes into manifests that someone else will apply.
pub fn add_max_lifetime(manifests: &mut [Manifest], seconds: u32) {
    for manifest in manifests.iter_mut().filter(|it| it.kind == Kind::ConfigMap && it.metadata.name == TRUST)
    {
        api::max_lifetime::annotate(&mut manifest.metadata, seconds);
    }
}

fn public_config_maps(server: &ServerUrl, ca: &CaBundle) -> [Manifest; 2] {
    let ca = ca.to_pem();
    let kubeconfig = format!(
        "apiVersion: v1\nkind: Config\nclusters:\n- name: \"\"\n  cluster:\n    server: {}\n    \
         certificate-authority-data: {}\n",
        Quoted(&server.to_string()),
        BASE64_STANDARD.encode(&ca),
    );
    [("cluster-info", "kubeconfig", &kubeconfig), (TRUST, "ca.crt", &ca)].map(|(name, key, text)| {
        Manifest::new(Kind::ConfigMap, Some("kube-public"), name).with_data([(key, text.as_str())])
    })
}
