//! Following the CAs that the cluster publishes.

use std::path::Path;
use std::time::Duration;

use keylet_core::time::BootTime;
use keylet_kube::api::{ApiError, Client, cluster_info};
use keylet_kube::credential::Credential;
use keylet_kube::kubeconfig::Kubeconfig;
use keylet_kube::pki::CaBundle;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ProxyKind;
use keylet_kube::transport::{Dialer, Trust, proxy_for};
use keylet_platform::disk::RealDisk;

use super::Setback;
use crate::daemon::report::IdentityStatus;
use crate::daemon::{Change, Handle};

#[derive(Default)]
pub struct Follower {
    /// `cluster-info` grows with every token, so it is not read at each check-in.
    cluster_info_due: BootTime,
    /// What was last read, or why that cannot be used. `None` if the cluster publishes nothing.
    published: Option<Result<CaBundle, String>>,
    /// Short pins. An image that was made during a rollout has never seen these published.
    withdrawn: String,
    /// Whether the box is refused even the small ConfigMap, which shows that `cluster init` has not been run.
    pub is_stock_cluster: bool,
}

impl Follower {
    /// Adopts the published CAs if they are news and verify the server. `client` is verified by those held.
    pub async fn look(
        &mut self,
        (handle, dialer): (&Handle, &Dialer),
        client: &mut Client,
        report: &IdentityStatus,
        every: Duration,
    ) -> Result<(), Setback> {
        self.read(dialer, client, every).await?;
        let Some(published) = self.published.clone() else { return Ok(()) };
        // An operator's edit that has not been seen to work yet would be written over.
        let (Trust::Roots(held), false) = (&client.endpoint.trust, report.is_edited) else { return Ok(()) };
        let published = published.map_err(|cause| refuse(format_args!("cannot be read: {cause}")))?;
        let own =
            held.only(|ca| report.own_cas.contains(&ca.pin) && !self.withdrawn.contains(&ca.pin.short()));
        let next = published.with(own.as_ref());
        let is_same = next.certificates().len() == held.certificates().len()
            && next.certificates().iter().all(|ca| held.certificates().contains(ca));
        if is_same && published.only(|ca| report.own_cas.contains(&ca.pin)).is_none() {
            return Ok(());
        }
        // An https proxy is verified with the same CAs, and its own will not be the cluster's.
        let has_tls_hop =
            matches!(proxy_for(&client.endpoint), Ok(Some(proxy)) if proxy.kind == ProxyKind::Https);
        let trial =
            client.endpoint.trusting(Trust::Roots(if has_tls_hop { &next } else { &published }.clone()));
        match Client::new(dialer, trial, client.credential.clone()).authenticate("").await {
            Err(error) if error.is_untrusted() => {
                return Err(refuse(format_args!("do not verify it: {error}")));
            }
            result => result?,
        }
        Ok(handle.change(Change::Trust { from: client.endpoint.clone(), next, published }).await?)
    }

    async fn read(&mut self, dialer: &Dialer, client: &mut Client, every: Duration) -> Result<(), ApiError> {
        let small = cluster_info::trust_bundle(client).await;
        self.is_stock_cluster = small.as_ref().is_err_and(|error| error.is_status(403));
        match small {
            Ok((pem, withdrawn)) => {
                self.published = Some(CaBundle::from_pem(pem.as_bytes()).map_err(|error| error.to_string()));
                self.withdrawn = withdrawn;
                return Ok(());
            }
            Err(error) if !is_absent(&error) => return Err(error),
            Err(_) if dialer.clock.now().boot < self.cluster_info_due => return Ok(()),
            Err(_) => {}
        }
        // Under kubeadm's RBAC only someone without a credential may read it; elsewhere only someone with one.
        let mut nobody = Client::new(dialer, client.endpoint.clone(), Credential::default());
        let mut info = cluster_info::get(&mut nobody, "").await;
        if info.as_ref().is_err_and(|error| error.is_status(401) || error.is_status(403)) {
            info = cluster_info::get(client, "").await;
        }
        let text = match info {
            Err(error) if !is_absent(&error) => return Err(error),
            info => info.ok().and_then(|info| info.kubeconfig),
        };
        self.cluster_info_due = dialer.clock.now().boot + every;
        let parse = |text: String| {
            Kubeconfig::parse(Path::new("cluster-info"), text.as_bytes(), &RealDisk, &mut Vec::new())?
                .published_ca()
        };
        self.published = text.map(|text| parse(text).map_err(|error| error.to_string()));
        Ok(())
    }
}

fn is_absent(error: &ApiError) -> bool {
    error.is_status(403) || error.is_status(404)
}

fn refuse(cause: std::fmt::Arguments) -> Setback {
    Setback::Refused(Problem::new(
        Reason::TrustNotAdopted,
        format_args!("this box keeps its CAs, because those that its cluster publishes {cause}"),
        "publish the server's CA with `keylet trust add`; `keylet trust status` shows what is there",
    ))
}
