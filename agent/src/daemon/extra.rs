//! One entry of `certificates`: a lifecycle and a store of its own, with the box's identity to ask for it.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use keylet_core::lifecycle::{Lifecycle, Policy, Proof};
use keylet_core::limits;
use keylet_platform::disk::RealDisk;
use keylet_platform::machine;
use smol::Timer;
use smol::future::FutureExt;

use super::board::Board;
use super::hardware;
use super::report::Report;
use crate::config::kubeconfig::Access;
use crate::config::{ExtraCertificate, NodeName};
use crate::handoff::outputs;
use crate::identity::{Fallback, Held, Keeper, Orders};
use crate::latest::Latest;
use crate::pki::{self, AltNames};
use crate::problem::{Problem, Reason};
use crate::store::{Layout, Store};
use crate::transport::Dialer;

/// Holds the store of each entry.
pub fn extra_store_root(state_dir: &Path) -> PathBuf {
    state_dir.join("certificates")
}

pub async fn keep(entry: ExtraCertificate, board: &Board, dialer: Dialer) -> Infallible {
    let (store, complaint) = (Arc::new(store_of(&entry, board)), board.complaints.register());
    let posting = Posting { board, dir: &entry.output.dir };
    let mut keeper = loop {
        let orders = board.wait_for(|report| orders(&entry, &report, board)).await;
        let loading = store.clone();
        let loaded = crate::blocking::unblock(move || load(&loading)).await;
        match loaded.and_then(|held| {
            Keeper::new(store.clone(), dialer.clone(), orders.clone(), fitting(held, &orders))
        }) {
            Ok(keeper) => break keeper,
            Err(problem) => complaint.set(Some(problem)),
        }
        Timer::after(limits::REREAD_MAX).await;
    };
    drop(complaint);
    let (identity, is_for_api) =
        (Latest::<Option<Access>>::default(), keeper.orders().spec.is_for_api_server());
    let renew = async {
        let (mut seen_report, mut seen_settings, mut seen_network, mut followed) = (None, None, None, None);
        loop {
            let report = report_of(&keeper);
            let home = keeper.orders().endpoints.first().cloned();
            // While a certificate for new names is awaited there is none here, and the files stay as they are.
            identity.set(Report { home, ..report.clone() }.access(board.clock.now()));
            posting.post(report);
            let inputs = async {
                board.report.changed(&mut seen_report).or(board.settings.changed(&mut seen_settings)).await;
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
            // A link that is down for a while is no change of address.
            let has_lost_addresses = |new: &Orders| {
                new.spec.alt_names.addresses.is_empty()
                    && !keeper.orders().spec.alt_names.addresses.is_empty()
            };
            let new = board.report.get().and_then(|report| orders(&entry, &report, board));
            if let Some(mut orders) = new {
                if has_lost_addresses(&orders) {
                    orders.spec.alt_names = keeper.orders().spec.alt_names.clone();
                }
                let loading = store.clone();
                // A certificate that was set aside for other names may fit again.
                let stored = if orders.spec == keeper.orders().spec {
                    None
                } else {
                    crate::blocking::unblock(move || load(&loading)).await.ok()
                };
                let held = fitting(stored.unwrap_or_else(|| keeper.held().clone()), &orders);
                keeper.update(orders, held);
            }
            // The CA or the cluster that the box has left is about to be of no use.
            let own = board.report.get().filter(|own| own.current != followed);
            if let Some(own) = own {
                let entry = report_of(&keeper);
                if entry.outdated_issuer(&own).is_some() || entry.is_of_former_cluster(&own) {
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
pub fn glance(board: &Board) -> Vec<(PathBuf, Report)> {
    let look = |entry: ExtraCertificate| {
        let (store, orders) =
            (Arc::new(store_of(&entry, board)), orders(&entry, &board.report.get()?, board)?);
        let held = load(&store).ok()?;
        Some((entry.output.dir, report_of(&Keeper::new(store, Dialer::default(), orders, held).ok()?)))
    };
    board.settings.get().certificates.into_iter().filter_map(look).collect()
}

/// `None` while the box has no identity.
fn orders(entry: &ExtraCertificate, report: &Report, board: &Board) -> Option<Orders> {
    let (settings, own) = (board.settings.get(), report.current.as_ref()?);
    let name = NodeName::of(&own.pair.leaf().subject)?;
    let spec = entry.spec(&name, || {
        let mut dns = vec![name.to_string()];
        let host_name = machine::host_name().parse::<NodeName>().ok().map(|host| host.to_string());
        dns.extend(
            host_name.filter(|host| host.split('.').next() == dns[0].split('.').next() && *host != dns[0]),
        );
        AltNames { dns, addresses: crate::presence::own_addresses(&settings.node) }
    });
    let access = report.access(board.clock.now()).filter(|_| report.state.is_usable());
    Some(Orders {
        policy: Policy {
            renew_after: entry.renew_after.unwrap_or(settings.renew_after),
            proof: if spec.is_for_api_server() { Proof::Server } else { Proof::Contents },
            renews_itself: false,
            check_every: None,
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
        endpoints: vec![report.home.clone()?],
        wanted: 0,
        hardware: own.hardware.clone(),
        spec,
    })
}

fn load(store: &Store) -> Result<Held, Problem> {
    let snapshot = store.load()?;
    Ok(Held { current: snapshot.current, pending: snapshot.pending, home: snapshot.home })
}

/// Leaves out what was made for other names, or on other hardware than the box's own identity.
fn fitting(mut held: Held, orders: &Orders) -> Held {
    let is_moved =
        |recorded: &Option<_>| hardware::other(recorded.as_ref(), orders.hardware.as_slice()).is_some();
    held.current
        .take_if(|current| orders.spec.check(current.pair.leaf()).is_err() || is_moved(&current.hardware));
    held.pending.take_if(|pending| {
        is_moved(&pending.hardware)
            || pending.candidate.as_ref().is_some_and(|(pair, _)| orders.spec.check(pair.leaf()).is_err())
    });
    held
}

fn report_of(keeper: &Keeper) -> Report {
    let obstacle =
        Problem::new(Reason::TokenNeeded, "the box has no usable identity to ask with", "mend that first");
    // The box's own report has the time of contact, which would make this one new at every request.
    Report { last_contact: None, setbacks: 0, ..Report::of(keeper, Some(&obstacle), Vec::new()) }
}

/// Named after the entry's directory, which is what tells one entry from another.
fn store_of(entry: &ExtraCertificate, board: &Board) -> Store {
    let hash = pki::sha256(entry.output.dir.as_os_str().as_encoded_bytes());
    let dir = extra_store_root(&board.state_dir).join(crate::text::hex(&hash[..8]));
    Store::new(Arc::new(RealDisk), Layout { prefix: "certificate", ..Layout::in_dir(&dir) })
}

/// An entry's place on the board, which goes when its task does.
struct Posting<'a> {
    board: &'a Board,
    dir: &'a Path,
}

impl Posting<'_> {
    /// Logs what is new in it, too.
    fn post(&self, report: Report) {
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
