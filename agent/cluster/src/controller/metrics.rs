//! The text of `/metrics`, and the caches of the fleet from which it is made without a request.

use std::convert::Infallible;
use std::rc::Rc;

use keylet_core::limits::fleet::BOXES;
use keylet_kube::api::lease::{ListedLease, Namespace};

use super::approver::QueuedCsr;
use super::stats::Stats;
use crate::api::csr::{self, CsrSummary, WaitingBox};
use crate::api::record::{self, Labels, Record, RecordObject};
use crate::fleet::{self, Fleet, Report};
use crate::prometheus::Exposition;
use crate::reconciler::{AnyReflector, CacheEntry, ControllerRunner, Reflector};

/// All that `/metrics` is made from.
pub struct Metrics<'a> {
    runner: &'a ControllerRunner,
    stats: &'a Stats,
    queue: &'a Reflector<QueuedCsr>,
    records: Reflector<Rc<Record>>,
    reports: [Reflector<Rc<Report>>; 2],
    waiting: Reflector<WaitingBox>,
}

impl<'a> Metrics<'a> {
    /// `stats` and `queue` are the approver's, and stay empty if that does not run.
    pub fn new(runner: &'a ControllerRunner, stats: &'a Stats, queue: &'a Reflector<QueuedCsr>) -> Self {
        Self {
            runner,
            stats,
            queue,
            records: Reflector::new(record::ALL),
            reports: [Namespace::Nodes, Namespace::Fleet].map(|namespace| Reflector::new(namespace.path())),
            waiting: Reflector::new(csr::WAITING),
        }
    }

    /// Keeps the caches current, for ever.
    pub async fn follow(&self) -> Infallible {
        self.runner.run("metrics", &self.caches(), async |_| Ok(None)).await
    }

    /// The text of a scrape. The fleet's series are left out until all of it has been listed.
    pub fn render(&self) -> String {
        let (mut out, now) = (Exposition::default(), self.runner.dialer.clock.now().cluster.seconds());
        out.gauge("keylet_controller_ready", "Whether all of the controller's watches are in sync.");
        out.sample(&[("version", env!("CARGO_PKG_VERSION"))], self.runner.is_in_sync().into());
        out.counter("keylet_controller_csr_decisions_total", "The CSRs that the approver has ruled on.");
        for ((decision, reason), count) in self.stats.decisions.borrow().iter() {
            out.sample(&[("decision", decision), ("reason", reason)], count.cast_signed());
        }
        if self.queue.has_synced() {
            let mut oldest = now;
            self.queue.for_each(|_, csr| oldest = oldest.min(csr.created.unwrap_or(now)));
            out.gauge(
                "keylet_controller_oldest_pending_csr_age_seconds",
                "The age of the oldest pending CSR that does not wait for fleet add, or 0.",
            );
            out.sample(&[], now - oldest);
        }
        if let Some(is_unsafe) = self.stats.is_unsafe.get() {
            out.gauge(
                "keylet_controller_cluster_unsafe",
                "Whether the cluster lets a token go round keylet's rules.",
            );
            out.sample(&[], is_unsafe.into());
        }
        if self.caches().iter().all(|cache| cache.has_synced()) {
            let mut fleet = Fleet::default();
            self.records.for_each(|_, record| fleet.records.push(record.clone()));
            for reports in &self.reports {
                reports.for_each(|_, report| fleet.reports.push(report.clone()));
            }
            self.waiting.for_each(|_, waiting| fleet.add_waiting(waiting.clone()));
            fleet::write_series(&mut out, &fleet.boxes(now), now);
        }
        out.into_text()
    }

    fn caches(&self) -> [&AnyReflector; 4] {
        [&self.records, &self.reports[0], &self.reports[1], &self.waiting]
    }
}

impl CacheEntry for Rc<Record> {
    type Object = RecordObject;
    const CAPACITY: usize = BOXES;

    /// The parts that no series needs are dropped.
    fn from_object(object: RecordObject) -> Option<Self> {
        let (labels, enrolled_key, recovered_key) = (Labels::new(), String::new(), String::new());
        let record = Record::from(object);
        fleet::is_on_inventory(&record)
            .then(|| Rc::new(Record { labels, enrolled_key, recovered_key, ..record }))
    }
}

impl CacheEntry for Rc<Report> {
    type Object = ListedLease;
    const CAPACITY: usize = BOXES;

    fn from_object(lease: ListedLease) -> Option<Self> {
        Report::of(lease.into()).map(Rc::new)
    }
}

impl CacheEntry for WaitingBox {
    type Object = CsrSummary;

    fn from_object(csr: CsrSummary) -> Option<Self> {
        csr.waits_as()
    }
}
