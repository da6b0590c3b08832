//! One entry of `certificates`: a lifecycle and a store of its own, with the box's identity to ask for it.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keylet_core::lifecycle::{Lifecycle, Policy, Proof};
use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::clock::sleep_until;
use keylet_kube::identity::NodeName;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{self, AltNames};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_platform::disk::RealDisk;
use keylet_platform::machine::{self, Serial};
use smol::Timer;
use smol::future::FutureExt;

use super::addresses::SteadyAddresses;
use super::board::SharedStatus;
use super::hardware;
use super::report::IdentityStatus;
use crate::handoff::outputs;
use crate::renewal::{CertificateManager, CurrentIdentity, Fallback, ManagerConfig};
use crate::settings::ExtraCertificate;
use crate::store::{Layout, Store, StoredCertificate};

/// Holds the store of each entry.
pub fn extra_store_root(state_dir: &Path) -> PathBuf {
    state_dir.join("certificates")
}

pub async fn keep(entry: ExtraCertificate, board: &SharedStatus, dialer: Dialer) -> Infallible {
    let (store, complaint) = (Arc::new(store_of(&entry, board)), board.complaints.register());
    let posting = Posting { board, dir: &entry.output.dir };
    let (mut keeper, mut addresses, mut in_use) = loop {
        let own = board.wait_for(|own| own.current.is_some().then_some(own)).await;
        let loading = store.clone();
        let loaded = smol::unblock(move || load(&loading)).await;
        match loaded.and_then(|held| start(&entry, &own, board, (&store, &dialer), held)) {
            Ok(Some(started)) => break started,
            Ok(None) => {}
            Err(problem) => complaint.set(Some(problem)),
        }
        Timer::after(limits::REREAD_MAX).await;
    };
    drop(complaint);
    let (identity, is_for_api) =
        (Observable::<Option<ClientConfig>>::default(), keeper.orders().spec.is_for_api_server());
    let renew = async {
        let (mut seen_report, mut seen_settings, mut seen_network, mut followed) = (None, None, None, None);
        let mut addresses_due = addresses.wake_at();
        loop {
            in_use = keeper.held().current.clone().or(in_use.take());
            let report = report_of(&keeper, in_use.as_ref());
            let active_endpoint = keeper.orders().endpoints.first().cloned();
            identity.set(IdentityStatus { active_endpoint, ..report.clone() }.access(board.clock.now()));
            posting.post(report);
            let inputs = async {
                let changed =
                    board.report.changed(&mut seen_report).or(board.settings.changed(&mut seen_settings));
                changed.or(sleep_until(addresses_due)).await;
                Some(false)
            };
            let network = async {
                board.network.changed(&mut seen_network).await;
                Some(true)
            };
            let work = async {
                keeper.step().await;
                None
            };
            let Some(is_network) = inputs.or(network).or(work).await else { continue };
            keeper.settle().await;
            let orders = board.report.get().and_then(|own| orders(&entry, &own, board, &mut addresses));
            // Without orders the addresses were not looked at, and a time that has passed would be due for ever.
            addresses_due = addresses.wake_at().filter(|_| orders.is_some());
            if let Some(orders) = orders {
                let loading = store.clone();
                // A certificate that was set aside for other names may fit again.
                let stored = if orders.spec == keeper.orders().spec {
                    None
                } else {
                    smol::unblock(move || load(&loading)).await.ok()
                };
                let held = fitting(stored.unwrap_or_else(|| keeper.held().clone()), &orders);
                keeper.update(orders, held);
            }
            // The CA or the cluster that the box has left is about to be of no use.
            let own = board.report.get().filter(|own| own.current != followed);
            if let Some(own) = own {
                let entry = report_of(&keeper, None);
                if entry.may_be_of_old_ca(&own) || entry.is_of_former_cluster(&own) {
                    keeper.tell(Lifecycle::renew_now);
                }
                followed = own.current;
            }
            if is_network {
                keeper.tell(Lifecycle::network_changed);
            }
        }
    };
    renew.or(outputs::keep(entry.output.clone(), is_for_api, &identity, &board.complaints)).await
}

/// Where each entry stands by its files, for `status` where no daemon runs.
pub fn glance(board: &SharedStatus) -> Vec<(PathBuf, IdentityStatus)> {
    let look = |entry: ExtraCertificate| {
        let store = Arc::new(store_of(&entry, board));
        let (own, held) = (board.report.get()?, load(&store).ok()?);
        let (keeper, _, in_use) = start(&entry, &own, board, (&store, &Dialer::default()), held).ok()??;
        Some((entry.output.dir, report_of(&keeper, in_use.as_ref())))
    };
    board.settings.get().certificates.into_iter().filter_map(look).collect()
}

/// With the addresses to ask for and the stored certificate. `None` while the box has no identity.
fn start(
    entry: &ExtraCertificate,
    own: &IdentityStatus,
    board: &SharedStatus,
    (store, dialer): (&Arc<Store>, &Dialer),
    held: CurrentIdentity,
) -> Result<Option<(CertificateManager, SteadyAddresses, Option<StoredCertificate>)>, Problem> {
    let stored = held.current.clone();
    let kept = stored.as_ref().map(|stored| stored.pair.leaf().purpose.alt_names.addresses.clone());
    let mut addresses = SteadyAddresses::new(kept.unwrap_or_default());
    let Some(orders) = orders(entry, own, board, &mut addresses) else { return Ok(None) };
    let held = fitting(held, &orders);
    Ok(Some((CertificateManager::new(store.clone(), dialer.clone(), orders, held)?, addresses, stored)))
}

/// `None` while the box has no identity.
fn orders(
    entry: &ExtraCertificate,
    report: &IdentityStatus,
    board: &SharedStatus,
    addresses: &mut SteadyAddresses,
) -> Option<ManagerConfig> {
    let (settings, own) = (board.settings.get(), report.current.as_ref()?);
    let name = NodeName::of(&own.pair.leaf().subject)?;
    let spec = entry.spec(&name, || {
        let mut dns = vec![name.to_string()];
        let host_name = machine::host_name().parse::<NodeName>().ok().map(|host| host.to_string());
        dns.extend(
            host_name.filter(|host| host.split('.').next() == dns[0].split('.').next() && *host != dns[0]),
        );
        let found = crate::reporting::own_addresses(&settings.node);
        AltNames { dns, addresses: addresses.follow(found, board.clock.now().boot) }
    });
    let access = report.access(board.clock.now()).filter(|_| report.state.is_usable());
    Some(ManagerConfig {
        policy: Policy {
            renew_after: entry.renew_after.unwrap_or(settings.renew_after),
            proof: if spec.is_for_api_server() { Proof::Server } else { Proof::Contents },
            renews_itself: false,
            retry_max: limits::RETRY_MAX,
        },
        fallbacks: access
            .into_iter()
            .map(|access| Fallback {
                label: "this box's certificate".to_owned(),
                login: access.login,
                endpoints: vec![access.endpoint],
                recovery_key: None,
            })
            .collect(),
        endpoints: vec![report.active_endpoint.clone()?],
        wanted: 0,
        hardware: own.hardware.clone(),
        spec,
    })
}

fn load(store: &Store) -> Result<CurrentIdentity, Problem> {
    let snapshot = store.load()?;
    Ok(CurrentIdentity {
        current: snapshot.current,
        pending: snapshot.pending,
        active_endpoint: snapshot.active_endpoint,
    })
}

/// Leaves out what was made for other names, or on other hardware than the box's own identity.
fn fitting(mut held: CurrentIdentity, orders: &ManagerConfig) -> CurrentIdentity {
    held.current.take_if(|current| {
        orders.spec.check(current.pair.leaf()).is_err() || is_moved(current.hardware.as_ref(), orders)
    });
    held.pending.take_if(|pending| {
        is_moved(pending.hardware.as_ref(), orders)
            || pending.candidate.as_ref().is_some_and(|(pair, _)| orders.spec.check(pair.leaf()).is_err())
    });
    held
}

fn is_moved(recorded: Option<&Serial>, orders: &ManagerConfig) -> bool {
    hardware::other(recorded, orders.hardware.as_slice()).is_some()
}

/// While a certificate for new names or addresses is awaited, the one `in_use` is still served, and can expire.
fn report_of(keeper: &CertificateManager, in_use: Option<&StoredCertificate>) -> IdentityStatus {
    let obstacle =
        Problem::new(Reason::TokenNeeded, "the box has no usable identity to ask with", "mend that first");
    // The box's own report has the time of contact, which would make this one new at every request.
    let report = IdentityStatus {
        last_contact: None,
        setbacks: 0,
        ..IdentityStatus::of(keeper, Some(&obstacle), Vec::new())
    };
    let orders = keeper.orders();
    let is_outgoing = |old: &&StoredCertificate| {
        report.current.is_none()
            && old.pair.leaf().subject == orders.spec.subject
            && !is_moved(old.hardware.as_ref(), orders)
    };
    let Some(old) = in_use.filter(is_outgoing) else { return report };
    IdentityStatus {
        state: if old.validity.has_ended(keeper.now().cluster) { State::Expired } else { State::Renewing },
        renew_at: Some(old.validity.renew_at(orders.policy.renew_after)),
        current: Some(old.clone()),
        ..report
    }
}

/// Named after the entry's directory, which is what tells one entry from another.
fn store_of(entry: &ExtraCertificate, board: &SharedStatus) -> Store {
    let hash = pki::sha256(entry.output.dir.as_os_str().as_encoded_bytes());
    let dir = extra_store_root(&board.state_dir).join(keylet_kube::text::hex(&hash[..8]));
    Store::new(Arc::new(RealDisk), Layout { prefix: "certificate", ..Layout::in_dir(&dir) })
}

/// An entry's place on the board, which goes when its task does.
struct Posting<'a> {
    board: &'a SharedStatus,
    dir: &'a Path,
}

impl Posting<'_> {
    /// Logs what is new in it, too.
    fn post(&self, report: IdentityStatus) {
        let mut extras = self.board.extras.get();
        let (dir, last) =
            (self.dir.display(), extras.iter().find(|(dir, _)| dir == self.dir).map(|(_, last)| last));
        if let Some(line) =
            report.identity_line().filter(|_| last.is_none_or(|last| last.current != report.current))
        {
            log::info!("{dir}: {line}");
        }
        if let Some(problem) =
            report.problem.as_ref().filter(|_| last.is_none_or(|last| last.problem != report.problem))
        {
            log::warn!("{dir}: {problem}");
        }
        match extras.iter_mut().find(|(dir, _)| dir == self.dir) {
            Some((_, posted)) => *posted = report,
            None => extras.push((self.dir.to_owned(), report)),
        }
        self.board.extras.set(extras);
    }
}

impl Drop for Posting<'_> {
    fn drop(&mut self) {
        self.board
            .extras
            .set(self.board.extras.get().into_iter().filter(|(dir, _)| dir != self.dir).collect());
    }
}
