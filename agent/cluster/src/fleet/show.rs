//! `keylet fleet show`: all that the cluster knows of one box.

use std::rc::Rc;

use keylet_core::limits::fleet::{ITEMS_SHOWN, SEARCH_TIMEOUT};
use keylet_kube::api::Pending;
use keylet_kube::api::lease::{self, ListedLease, Namespace, VolumeReport};
use keylet_kube::api::volume::{Source, Version};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::NodeName;
use serde::Serialize;

use super::list::Fleet;
use super::records::unknown_box;
use super::status::{BoxStatus, Report};
use crate::api::csr::{self, CsrSummary};
use crate::api::event::{self, Event};
use crate::api::record;
use crate::client::within;
use crate::{AdminClient, AdminError};

/// One box, as `fleet show -o json` prints it: its members in `fleet list`, and more. Times are in RFC 3339.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BoxDetails {
    #[serde(flatten)]
    pub status: BoxStatus,
    /// The id of the token that enrolled it.
    pub token: Option<String>,
    /// The latest end of any certificate that the controller has seen issued to it or its apps.
    pub issued_until: Option<String>,
    /// If it may have certificates that the controller has not seen: the time before which they were issued.
    pub unseen_before: Option<String>,
    /// The short pins of the CA that issued its certificate, and of those that it trusts.
    pub issuer: Option<String>,
    pub trusts: Vec<String>,
    pub serving_names: Vec<String>,
    /// The reasons of the warnings that it reports beside its problem.
    pub warnings: Vec<String>,
    pub volumes: Vec<DeliveredVolume>,
    pub pending_csrs: Vec<PendingRequest>,
    pub events: Vec<Event>,
}

/// What a box reports of one volume, and whether that is the latest.
#[derive(Serialize)]
pub struct DeliveredVolume {
    #[serde(flatten)]
    pub report: VolumeReport,
    /// Whether its version is the object's present one. `None` if the object cannot be read.
    pub current: Option<bool>,
}

/// A CSR that is neither approved nor denied.
#[derive(Serialize)]
pub struct PendingRequest {
    pub name: String,
    pub created: String,
    pub signer: String,
    pub user: String,
}

/// Reads one box. Where a node and another box share the name, it is the one that the record is for.
pub async fn show(client: &mut AdminClient, name: &NodeName) -> Result<BoxDetails, AdminError> {
    let mut fleet = Fleet::default();
    if name.as_str() != record::RESERVED_NAME {
        fleet.records.extend(record::get(client, name).await?.map(Rc::new));
    }
    for namespace in [Namespace::Nodes, Namespace::Fleet] {
        let lease = client.get::<ListedLease>(&namespace.path_of(name)).await?;
        fleet.reports.extend(lease.and_then(|lease| Report::of(lease.into())).map(Rc::new));
    }
    let (clock, mut pending_csrs, mut events) = (client.clock().clone(), Vec::new(), Vec::new());
    let search = async |what: &str, reading: Pending<'_, ()>| {
        if let Err(error) = within(&clock, SEARCH_TIMEOUT, reading).await {
            log::warn!("its {what} may not all be shown: {error}");
        }
    };
    let keep = |csr: CsrSummary| {
        let waiting = csr.waits_as().filter(|waiting| waiting.name == *name);
        let waits = waiting.map(|waiting| fleet.add_waiting(waiting)).is_some();
        if csr.is_pending() && (waits || csr.may_be_for(name)) && pending_csrs.len() < ITEMS_SHOWN {
            let created = timestamp(csr.metadata.created().unwrap_or(0));
            let (signer, user) = (csr.signer().to_owned(), csr.user().to_owned());
            pending_csrs.push(PendingRequest { name: csr.metadata.name, created, signer, user });
        }
    };
    search("pending CSRs", client.list(csr::PATH, keep)).await;
    let boxes = fleet.boxes(clock.now().cluster.seconds()).items;
    let status = boxes.into_iter().max_by_key(|status| status.record.is_some());
    let status = status.ok_or_else(|| unknown_box(name, "see `keylet fleet list`"))?;
    search("Events", Box::pin(event::list_latest(client, name, status.is_node(), &mut events))).await;
    let record = status.record.as_deref().cloned().unwrap_or_default();
    let check_in = status.report.as_ref().map(|report| report.check_in.clone()).unwrap_or_default();
    let mut volumes = Vec::new();
    if let Some(report) = status.report.as_ref().filter(|_| check_in.has_volumes) {
        for report in lease::volumes(client, report.namespace, name).await? {
            let latest = match report.object.parse::<Source>() {
                Ok(source) => Box::pin(source.resource_version(client, &Version::default())).await.ok(),
                Err(_) => None,
            };
            volumes.push(DeliveredVolume {
                current: latest.map(|latest| Some(latest) == report.version),
                report,
            });
        }
    }
    Ok(BoxDetails {
        status,
        token: Some(record.token).filter(|id| !id.is_empty()),
        issued_until: record.not_after.map(timestamp),
        unseen_before: record.unseen_before.map(timestamp),
        issuer: check_in.issuer,
        trusts: check_in.trusts,
        serving_names: record.serving,
        warnings: check_in.warnings,
        volumes,
        pending_csrs,
        events,
    })
}
