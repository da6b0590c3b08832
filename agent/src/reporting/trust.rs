//! Adopting the CAs that the cluster publishes, so that the box follows a change of CA.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::max_lifetime::MaxLifetime;
use keylet_core::time::BootTime;
use keylet_kube::api::endpoints::PublishedEndpoints;
use keylet_kube::api::{ApiError, Client, cluster_info};
use keylet_kube::credential::Credential;
use keylet_kube::kubeconfig::Kubeconfig;
use keylet_kube::observable::Observable;
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Trust, has_tls_proxy};
use keylet_platform::disk::RealDisk;

use super::errors::TaskError;
use crate::manager::{CommandSender, StoreUpdate};
use crate::status::IdentityStatus;
use crate::system::System;

/// Reads the CAs that the cluster publishes, and has the manager store them once they have verified the server.
pub(super) struct CaUpdater {
    dialer: Dialer,
    commands: CommandSender,
    /// Set from the same ConfigMap as the CAs.
    max_lifetime: Rc<Observable<MaxLifetime>>,
    /// When `cluster-info` may be read again. It grows with every token, so it is not read at each check-in.
    cluster_info_due: BootTime,
    /// The CAs that were last read, or why they cannot be used. `None` if the cluster publishes none.
    published: Option<Result<CaBundle, String>>,
    /// The short pins of the CAs that the cluster has withdrawn. An image made during a rollout may hold one.
    withdrawn: String,
    /// The addresses that were read with the CAs.
    endpoints: Option<PublishedEndpoints>,
    /// The resourceVersion of `keylet-trust`, if the last read found it.
    version: Option<String>,
    is_stock_cluster: bool,
}

impl CaUpdater {
    pub fn new(system: &System, commands: CommandSender) -> Self {
        Self {
            dialer: system.dialer.clone(),
            max_lifetime: system.max_lifetime.clone(),
            commands,
            cluster_info_due: BootTime(0),
            published: None,
            withdrawn: String::new(),
            endpoints: None,
            version: None,
            is_stock_cluster: false,
        }
    }

    /// Whether the box may not read the ConfigMap `keylet-trust`, which shows that `cluster init` has not been run.
    pub fn is_stock_cluster(&self) -> bool {
        self.is_stock_cluster
    }

    /// The addresses that the last [`Self::read`] found published.
    pub fn endpoints(&self) -> Option<PublishedEndpoints> {
        self.endpoints.clone()
    }

    /// Whether the last [`Self::read`] found `keylet-trust`.
    pub fn has_version(&self) -> bool {
        self.version.is_some()
    }

    /// Whether the server confirms that `keylet-trust` is as it was last read.
    pub async fn is_unchanged(&self, client: &mut Client) -> bool {
        let current = cluster_info::trust_version(client).await;
        current.is_ok_and(|current| Some(current) == self.version)
    }

    /// Adopts the CAs that were last read, if they differ from those that `client` trusts and verify its server.
    pub async fn adopt(&self, client: &Client, own: &IdentityStatus) -> Result<(), TaskError> {
        let Some(published) = self.published.clone() else { return Ok(()) };
        // Adopting would overwrite an operator's edit that has not been seen to work yet.
        let (Trust::Roots(trusted), false) = (&client.endpoint.trust, own.has_unproven_edit) else {
            return Ok(());
        };
        let published = published.map_err(|cause| not_adopted(format_args!("cannot be read: {cause}")))?;
        let added_by_operator = trusted
            .only(|ca| own.operator_cas.contains(&ca.pin) && !self.withdrawn.contains(&ca.pin.short()));
        let next = published.with(added_by_operator.as_ref());
        let is_unchanged = next.certificates().len() == trusted.certificates().len()
            && next.certificates().iter().all(|ca| trusted.certificates().contains(ca));
        // Once the cluster publishes a CA that the operator added, the store notes that it is the cluster's.
        if is_unchanged && published.only(|ca| own.operator_cas.contains(&ca.pin)).is_none() {
            return Ok(());
        }
        // An https proxy is verified with the same CAs, and its CA is not among those that the cluster publishes.
        let trial = if has_tls_proxy(&client.endpoint) { &next } else { &published };
        let trial = client.endpoint.trusting(Trust::Roots(trial.clone()));
        match Client::new(&self.dialer, trial, client.credential.clone()).authenticate("").await {
            Err(error) if error.is_untrusted() => {
                return Err(not_adopted(format_args!("do not verify it: {error}")));
            }
            result => result?,
        }
        self.commands.store(StoreUpdate::Cas { from: client.endpoint.clone(), next, published }).await?;
        Ok(())
    }

    /// Reads the small ConfigMap `keylet-trust` or, where there is none, `cluster-info`.
    pub async fn read(&mut self, client: &mut Client, check_in_interval: Duration) -> Result<(), ApiError> {
        (self.version, self.endpoints) = (None, None);
        let bundle = cluster_info::trust_bundle(client).await;
        self.is_stock_cluster = bundle.as_ref().is_err_and(|error| error.is_status(403));
        match bundle {
            Ok(bundle) => {
                self.published =
                    Some(CaBundle::from_pem(bundle.pem.as_bytes()).map_err(|error| error.to_string()));
                (self.withdrawn, self.endpoints) = (bundle.withdrawn, bundle.endpoints);
                self.version = Some(bundle.resource_version).filter(|version| !version.is_empty());
                self.max_lifetime.set(bundle.max_lifetime);
                return Ok(());
            }
            Err(error) if !is_unavailable(&error) => return Err(error),
            Err(_) => self.max_lifetime.set(MaxLifetime::Unlimited),
        }
        if self.dialer.clock.now().boot < self.cluster_info_due {
            return Ok(());
        }
        // Under kubeadm's RBAC only an anonymous caller may read it; elsewhere only an authenticated one.
        let mut anonymous = Client::new(&self.dialer, client.endpoint.clone(), Credential::default());
        let mut info = cluster_info::get(&mut anonymous, "").await;
        if info.as_ref().is_err_and(|error| error.is_status(401) || error.is_status(403)) {
            info = cluster_info::get(client, "").await;
        }
        let kubeconfig = match info {
            Err(error) if !is_unavailable(&error) => return Err(error),
            info => info.ok().and_then(|info| info.kubeconfig),
        };
        self.cluster_info_due = self.dialer.clock.now().boot + check_in_interval;
        let parse = |text: String| {
            Kubeconfig::parse(Path::new("cluster-info"), text.as_bytes(), &RealDisk, &mut Vec::new())?
                .published_ca()
        };
        self.published = kubeconfig.map(|text| parse(text).map_err(|error| error.to_string()));
        Ok(())
    }
}

/// Whether the object does not exist, or the box may not read it.
fn is_unavailable(error: &ApiError) -> bool {
    error.is_status(403) || error.is_status(404)
}

fn not_adopted(cause: std::fmt::Arguments) -> TaskError {
    TaskError::Refused(Problem::new(
        Reason::TrustNotAdopted,
        format_args!("this box keeps its CAs, because those that its cluster publishes {cause}"),
        "publish the server's CA with `keylet trust add`; `keylet trust status` shows what is there",
    ))
}
