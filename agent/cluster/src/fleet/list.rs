//! `keylet fleet list`: joins the records, the check-ins and the waiting CSRs into one list of boxes.

use std::collections::BTreeMap;
use std::rc::Rc;

use keylet_core::limits::fleet::{BOXES, SEARCH_TIMEOUT, WAITING_SHOWN};
use keylet_kube::api::ApiError;
use keylet_kube::api::lease::{self, Namespace};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};
use serde::Serialize;

use super::records::{is_on_inventory, owns};
use super::selector::{Selection, Selector};
use super::status::{BoxStatus, Report, State};
use crate::api::csr::{self, CsrSummary, WaitingBox};
use crate::api::record::{self, Record};
use crate::client::within;
use crate::{AdminClient, AdminError};

/// All that the cluster holds about its boxes.
#[derive(Default)]
pub struct Fleet {
    /// Sorted by name.
    pub records: Vec<Rc<Record>>,
    pub reports: Vec<Rc<Report>>,
    /// Each name that waits, with the kind of identity that it has a certificate for, if any.
    waiting: BTreeMap<String, Option<IdentityKind>>,
}

/// The boxes, as `fleet list -o json` prints them.
#[derive(Serialize)]
pub struct BoxList {
    /// The most urgent [`State`] is first, and among equals the certificate that expires soonest.
    pub items: Vec<BoxStatus>,
    /// How many names wait for `fleet add`. Of those without a certificate, at most [`WAITING_SHOWN`] are in `items`.
    pub waiting: usize,
}

/// Lists the boxes that `selector` matches. Without one, the list has every box, and the waiting ones too.
pub async fn list(client: &mut AdminClient, selector: Option<&Selector>) -> Result<BoxList, ApiError> {
    let mut fleet = Fleet::read(client).await?;
    if selector.is_none() {
        let clock = client.clock().clone();
        let keep =
            |csr: CsrSummary| csr.waits_as().into_iter().for_each(|waiting| fleet.add_waiting(waiting));
        if let Err(error) = within(&clock, SEARCH_TIMEOUT, client.list(csr::WAITING, keep)).await {
            log::warn!("boxes that wait to enrol may be missing, as the CSRs could not be read: {error}");
        }
    }
    let mut boxes = fleet.boxes(client.clock().now().cluster.seconds());
    boxes.items.retain(|status| selector.is_none_or(|selector| selector.matches(status.labels())));
    Ok(boxes)
}

/// The boxes of `selection` that are `eligible`. A name that is not is an error: "no box named NAME `condition`".
pub async fn select(
    client: &mut AdminClient,
    selection: &Selection,
    eligible: &dyn Fn(&BoxStatus) -> bool,
    condition: &str,
) -> Result<Vec<(NodeName, BoxStatus)>, AdminError> {
    let is_selected = |name: &NodeName, status: &BoxStatus| match selection {
        Selection::Named(names) => names.contains(name),
        Selection::Matching(selector) => selector.matches(status.labels()),
        Selection::All => true,
    };
    let all = Fleet::read(client).await?.boxes(client.clock().now().cluster.seconds());
    let named = all.items.into_iter().filter_map(|status| Some((status.name.parse().ok()?, status)));
    let boxes: Vec<_> =
        named.filter(|(name, status)| eligible(status) && is_selected(name, status)).collect();
    if let Selection::Named(names) = selection
        && let Some(unknown) = names.iter().find(|name| !boxes.iter().any(|(known, _)| known == *name))
    {
        let cause = format_args!("no box named {unknown} {condition}");
        return Err(Problem::new(Reason::UnknownBox, cause, "see `keylet fleet list`").into());
    }
    Ok(boxes)
}

impl Fleet {
    /// Reads the records and the check-ins.
    pub async fn read(client: &mut AdminClient) -> Result<Self, ApiError> {
        let reports = lease::list(client).await?.into_iter().filter_map(Report::of).map(Rc::new).collect();
        let records = record::list(client).await?.into_iter().map(Rc::new).collect();
        Ok(Self { records, reports, waiting: BTreeMap::new() })
    }

    /// Notes that a CSR waits, unless its name has a record by now.
    pub fn add_waiting(&mut self, WaitingBox { name, certified_as }: WaitingBox) {
        // Whoever has a token can make up names, and must not crowd out a box that has a certificate.
        let room = if certified_as.is_some() { 2 * BOXES } else { BOXES };
        if self.index_of(name.as_str()).is_none() && self.waiting.len() < room {
            let kind = self.waiting.entry(name.to_string()).or_default();
            *kind = certified_as.or(kind.take());
        }
    }

    /// The state of every box at the time `now`.
    pub fn boxes(&self, now: i64) -> BoxList {
        let mut is_matched = vec![false; self.records.len()];
        let mut items = Vec::with_capacity(self.records.len().max(self.reports.len()));
        let is_waiting = |report: &Report| {
            report.namespace == Namespace::Fleet
                && self.waiting.get(&report.name).is_some_and(Option::is_some)
        };
        for report in self.reports.iter().filter(|report| !is_waiting(report)) {
            let index = self.index_of(&report.name).filter(|&at| owns(&self.records[at], report.namespace));
            let record = index.map(|index| {
                is_matched[index] = true;
                self.records[index].clone()
            });
            items.push(BoxStatus::new(&report.name, record, Some(report.clone()), now));
        }
        for (record, is_matched) in self.records.iter().zip(is_matched) {
            if !is_matched && is_on_inventory(record) {
                items.push(BoxStatus::new(&record.name, Some(record.clone()), None, now));
            }
        }
        let mut strangers = 0;
        for (name, certified_as) in &self.waiting {
            strangers += usize::from(certified_as.is_none());
            if certified_as.is_some() || strangers <= WAITING_SHOWN {
                items.push(BoxStatus::waiting(name, certified_as.clone()));
            }
        }
        items.sort_unstable_by(|a, b| urgency(a).cmp(&urgency(b)));
        BoxList { items, waiting: self.waiting.len() }
    }

    fn index_of(&self, name: &str) -> Option<usize> {
        self.records.binary_search_by(|record| record.name.as_str().cmp(name)).ok()
    }
}

fn urgency(status: &BoxStatus) -> (State, Option<i64>, &str) {
    (status.state, status.report.as_ref().map(|report| report.check_in.not_after), &status.name)
}

#[cfg(test)]
mod tests {
    use super::super::status::tests::{NOW, record, report};
    use super::*;

    fn states(fleet: &Fleet) -> Vec<String> {
        fleet.boxes(NOW).items.iter().map(|it| format!("{} {}", it.name, it.state.name())).collect()
    }

    #[test]
    fn a_node_cannot_report_for_a_device_of_its_name_and_a_kubelet_is_no_box() {
        let fleet = Fleet {
            records: vec![record("a", |_| {}), record("kubelet", |it| it.kind = Some(IdentityKind::Node))],
            reports: vec![report("a", |it| it.namespace = Namespace::Nodes)],
            ..Fleet::default()
        };
        assert_eq!(states(&fleet), ["a silent", "a healthy"]);
    }

    #[test]
    fn strangers_are_all_counted_but_only_some_are_shown() {
        let mut fleet =
            Fleet { records: vec![record("gw-0", |it| it.awaits_enrolment = true)], ..Fleet::default() };
        for number in (0..500).chain(0..500) {
            fleet.add_waiting(WaitingBox {
                name: format!("gw-{number}").parse().unwrap(),
                certified_as: None,
            });
        }
        assert_eq!((fleet.boxes(NOW).waiting, states(&fleet).len()), (499, WAITING_SHOWN + 1));
        assert_eq!(states(&fleet).last().unwrap(), "gw-0 listed");
    }

    #[test]
    fn every_box_that_has_lost_its_record_is_shown_once_as_waiting() {
        let mut fleet = Fleet { reports: vec![report("gw-0", |_| {})], ..Fleet::default() };
        for certified_as in [None, Some(IdentityKind::Device), None] {
            for number in 0..500 {
                let name = format!("gw-{number}").parse().unwrap();
                fleet.add_waiting(WaitingBox { name, certified_as: certified_as.clone() });
            }
        }
        let boxes = fleet.boxes(NOW).items;
        assert_eq!(boxes.len(), 500);
        assert!(
            boxes
                .iter()
                .all(|it| it.state == State::Waiting && it.problem.as_ref().unwrap().reason == "NoRecord")
        );
    }
}
