//! `keylet fleet add`: puts names on the inventory. Every name is checked before any record is written.

use std::collections::BTreeSet;

use keylet_core::limits::fleet::LABELS;
use keylet_kube::api::lease::{CHECK_IN, ListedLease, Namespace};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::pki::KeyPin;
use keylet_kube::problem::{Problem, Reason};

use super::records::{Records, ensure_prepared};
use super::retire;
use super::writes::{RecordWrite, write_all};
use crate::api::record::{Entry, Labels, RESERVED_NAME, Record, RecordUpdate};
use crate::{AdminClient, AdminError, abbreviate};

/// What an administrator says of one box.
#[derive(Clone, Debug, PartialEq)]
pub struct Listing {
    pub name: NodeName,
    /// `None` leaves it as it is, or to the token that the box enrols with.
    pub kind: Option<IdentityKind>,
    /// Labels to set. Any others that the box has stay.
    pub labels: Labels,
    /// The hash of the endorsement key of its TPM. `None` leaves any binding as it is.
    pub ek: Option<KeyPin>,
    /// `false` lifts no retirement.
    pub is_retired: bool,
    /// Its row, if it is from a spreadsheet.
    pub row: Option<u64>,
}

/// Reads the hash of an endorsement key. Makers' lists often lack the `sha256:`.
pub fn parse_ek(text: &str) -> Result<KeyPin, &'static str> {
    let hash = text.parse().or_else(|_| format!("sha256:{}", text.trim()).parse());
    hash.map_err(|_| "expected `sha256:` and 64 hex digits, as `keylet tpm identify` prints")
}

/// What `fleet add` would do.
#[derive(Default)]
pub struct AddPlan {
    /// The nodes that run keylet, where listing one is to count as its enrolment.
    running_nodes: BTreeSet<String>,
    writes: Vec<RecordWrite>,
    /// The names that are to be retired. Retiring one again completes a run that was interrupted.
    to_retire: Vec<NodeName>,
    pub added: usize,
    pub changed: usize,
    pub unchanged: usize,
    pub newly_retired: Vec<NodeName>,
    /// The names that are retired, though their listings do not say so.
    pub still_retired: Vec<NodeName>,
    /// Why some listings cannot be followed. A plan with any must not be applied.
    pub errors: Vec<String>,
}

impl AddPlan {
    /// Compares `listings`, which must have no name twice, with what the cluster holds.
    ///
    /// An export also has the nodes that chose their own names, so reading one back leaves their records as they are.
    pub async fn new(
        client: &mut AdminClient,
        listings: Vec<Listing>,
        is_export: bool,
    ) -> Result<Self, AdminError> {
        ensure_prepared(client).await?;
        let (records, mut nodes, mut plan) = (Records::list(client).await?, BTreeSet::new(), Self::default());
        let keep = |lease: ListedLease| {
            let metadata = lease.as_ref();
            nodes.insert(metadata.name.clone());
            if !is_export && metadata.annotations.contains_key(CHECK_IN) {
                plan.running_nodes.insert(metadata.name.clone());
            }
        };
        client.list(&Namespace::Nodes.path(), keep).await?;
        let now = timestamp(client.clock().now().cluster.seconds());
        for listing in listings {
            let name = listing.name.as_str();
            let (record, is_node) = (records.get(name), nodes.contains(name));
            plan.include(listing, record, is_node, &now);
        }
        Ok(plan)
    }

    /// The number of records that [`AddPlan::apply`] writes.
    pub fn writes(&self) -> usize {
        self.writes.len()
    }

    /// Writes the records, and then retires those that are to be. `on_progress` is told how many are written.
    pub async fn apply(
        &self,
        client: &mut AdminClient,
        on_progress: &dyn Fn(usize),
    ) -> Result<(), AdminError> {
        write_all(client, &self.writes, on_progress).await?;
        self.retire_all(client).await
    }

    /// A node can make its own check fail, and that must not keep any other box in service.
    async fn retire_all(&self, client: &mut AdminClient) -> Result<(), AdminError> {
        let (mut allowed, mut refused) = (Vec::new(), Vec::new());
        for name in &self.to_retire {
            match retire::check(client, name, false).await {
                Err(AdminError::Other(problem)) => {
                    log::error!("{}", problem.message);
                    refused.push(name.clone());
                }
                checked => allowed.push(checked.map(|_| name.clone())?),
            }
        }
        if !allowed.is_empty() {
            for retired in retire::retire(client, &allowed, true).await? {
                if retired.may_still_write() && self.newly_retired.contains(&retired.name) {
                    log::warn!("{0} may still write: see `keylet fleet retire {0}`", retired.name);
                }
            }
        }
        if refused.is_empty() {
            return Ok(());
        }
        let cause = format_args!("all else was done, but these are not retired: {}", abbreviate(&refused));
        Err(Problem::new(Reason::NotSafe, cause, "if that is meant, run `keylet fleet retire --force NAME`")
            .into())
    }

    /// `is_node` says that a node has a Lease under this name.
    fn include(&mut self, listing: Listing, record: Option<&Record>, is_node: bool, now: &str) {
        let is_self_named = !listing.is_retired
            && self.running_nodes.contains(listing.name.as_str())
            && record.is_none_or(may_be_self_named);
        let update = match update_for(&listing, record, is_node, now) {
            // Kubernetes renews a node, so the approver may never see it and note its enrolment.
            Ok(update) if is_self_named => update.and(Entry::Listed, now).and(Entry::EnrolledKey, ""),
            Ok(update) => update,
            Err(cause) => {
                let row = listing.row.map(|row| format!("row {row}: ")).unwrap_or_default();
                return self.errors.push(format!("{row}{} {cause}", listing.name));
            }
        };
        let (name, was_retired) = (listing.name, record.is_some_and(|record| record.is_retired));
        let is_changed = update != RecordUpdate::default();
        match (listing.is_retired, was_retired) {
            (true, false) => self.newly_retired.push(name.clone()),
            (false, true) => self.still_retired.push(name.clone()),
            _ => {}
        }
        match record {
            None => self.added += 1,
            Some(_) if is_changed || (listing.is_retired && !was_retired) => self.changed += 1,
            Some(_) => self.unchanged += 1,
        }
        self.to_retire.extend(listing.is_retired.then(|| name.clone()));
        if is_changed {
            // A new identity must not land on a box that has enrolled meanwhile. Labels may.
            let is_guarded = !update.entries.is_empty();
            let version = record.map(|it| if is_guarded { it.version.clone() } else { String::new() });
            self.writes.push(RecordWrite { name, version, update });
        }
    }
}

/// Whether the record shows no enrolment that an administrator has allowed, by a token for its name or by listing it.
fn may_be_self_named(record: &Record) -> bool {
    let may_be_node =
        record.kind.as_ref().map_or(record.awaits_enrolment, |kind| *kind == IdentityKind::Node);
    may_be_node
        && !record.is_retired
        && record.token.is_empty()
        && (!record.is_listed || record.awaits_enrolment)
}

/// What must be written for `listing`, or why it cannot be, in words that follow the name.
fn update_for(
    listing: &Listing,
    record: Option<&Record>,
    is_node: bool,
    now: &str,
) -> Result<RecordUpdate, String> {
    if listing.name.as_str() == RESERVED_NAME {
        return Err("is a name that Kubernetes keeps for itself".to_owned());
    }
    let mut update = RecordUpdate::default();
    let listed_as = record.and_then(|record| record.kind.as_ref());
    let enrolled_as = match record {
        Some(record) if !record.awaits_enrolment => listed_as,
        _ => is_node.then_some(&IdentityKind::Node),
    };
    match (&listing.kind, enrolled_as) {
        _ if (listing.kind.is_some() || listing.ek.is_some())
            && record.is_some_and(Record::is_unreadable) =>
        {
            return Err("has a record that cannot be understood; see `keylet fleet show`".to_owned());
        }
        (Some(wanted), Some(kind)) if wanted != kind => {
            return Err(format!(
                "has enrolled as a {kind}, and cannot become a {wanted}; `keylet fleet forget` frees the name"
            ));
        }
        (wanted, kind) => {
            if let Some(kind) = wanted.as_ref().or(kind).filter(|kind| Some(*kind) != listed_as) {
                update = update.and(Entry::Identity, kind);
            }
        }
    }
    let bound_to = record.and_then(|record| record.ek);
    let kind = listing.kind.as_ref().or(enrolled_as).or(listed_as);
    if listing.ek.or(bound_to).is_some() && kind == Some(&IdentityKind::Node) {
        return Err("cannot be both a node and bound to a TPM, since Kubernetes itself renews a node's certificate for \
                    any key; only a device or a component can be bound"
            .to_owned());
    }
    if let Some(ek) = listing.ek.filter(|ek| Some(*ek) != bound_to) {
        update = update.and_ek(ek);
    }
    if record.is_none() {
        update = update.and(Entry::Listed, now);
        // Such a name is never open to enrolment, even for a moment. A node's is left to the checks of `retire`.
        if listing.is_retired && !is_node {
            update = update.and(Entry::Retired, now);
        }
    }
    let old = |key: &String| record.and_then(|record| record.labels.get(key));
    let mut count = record.map_or(0, |record| record.labels.len());
    for (key, value) in listing.labels.iter().filter(|(key, value)| old(key) != Some(value)) {
        count += usize::from(old(key).is_none());
        update.labels.insert(key.clone(), Some(value.clone()));
    }
    if count > LABELS && !update.labels.is_empty() {
        return Err(format!("would have {count} labels, and the most is {LABELS}"));
    }
    Ok(update)
}

#[cfg(test)]
mod tests {
    use super::super::status::tests::record;
    use super::*;

    fn listing(kind: Option<IdentityKind>) -> Listing {
        Listing {
            name: "a".parse().unwrap(),
            kind,
            labels: Labels::new(),
            ek: None,
            is_retired: false,
            row: Some(7),
        }
    }

    fn planned(listing: Listing, record: Option<&Record>, is_node: bool) -> AddPlan {
        let mut plan = AddPlan::default();
        plan.include(listing, record, is_node, "now");
        plan
    }

    #[test]
    fn an_identity_changes_only_before_enrolment() {
        let (node, device) = (Some(IdentityKind::Node), Some(IdentityKind::Device));
        let listed = record("a", |it| (it.awaits_enrolment, it.version) = (true, "5".to_owned()));
        let write = planned(listing(node.clone()), Some(&listed), false).writes.remove(0);
        assert_eq!(
            (write.version.as_deref(), write.update),
            (Some("5"), RecordUpdate::of(Entry::Identity, "node"))
        );

        let (enrolled, damaged) = (record("a", |_| {}), record("a", |it| it.kind = None));
        for (kind, record, is_node) in
            [(&node, Some(&*enrolled), false), (&device, None, true), (&device, Some(&*damaged), false)]
        {
            let plan = planned(listing(kind.clone()), record, is_node);
            assert!(
                plan.writes.is_empty() && plan.errors[0].starts_with("row 7: a has "),
                "{:?}",
                plan.errors
            );
        }
        for kind in [None, device] {
            let plan = planned(listing(kind), Some(&enrolled), false);
            assert_eq!((plan.unchanged, plan.writes()), (1, 0));
        }
    }

    #[test]
    fn a_name_is_bound_to_a_tpm_unless_it_is_a_nodes() {
        let (ek, node) = (KeyPin::of_public_key(b"a"), Some(IdentityKind::Node));
        let binding = |kind| Listing { ek: Some(ek), ..listing(kind) };
        let (device, bound) =
            (record("a", |_| {}), record("a", |it| (it.ek, it.awaits_enrolment) = (Some(ek), true)));
        assert_eq!(
            planned(binding(None), Some(&device), false).writes[0].update,
            RecordUpdate::default().and_ek(ek)
        );
        for listing in [binding(None), listing(None)] {
            assert_eq!(planned(listing, Some(&bound), false).unchanged, 1);
        }
        for (listing, record, is_node) in [
            (binding(node.clone()), None, false),
            (binding(None), None, true),
            (listing(node), Some(&*bound), false),
        ] {
            assert!(
                planned(listing, record, is_node).errors[0]
                    .contains("renews a node's certificate for any key")
            );
        }
    }

    #[test]
    fn a_retirement_is_never_lifted_and_a_restored_one_leaves_no_gap() {
        let plan = planned(listing(None), Some(&record("a", |it| it.is_retired = true)), false);
        assert_eq!((plan.still_retired.len(), plan.writes()), (1, 0));
        let plan = planned(Listing { is_retired: true, ..listing(None) }, None, false);
        assert_eq!(plan.writes[0].update, RecordUpdate::of(Entry::Listed, "now").and(Entry::Retired, "now"));
        assert_eq!(plan.to_retire.len(), 1);
    }

    #[test]
    fn listing_a_running_node_that_chose_its_own_name_counts_as_its_enrolment_once() {
        type Change = fn(&mut Record);
        let changes: [(Option<Change>, bool); 6] = [
            (None, true),
            (Some(|_| {}), true),
            (Some(|it| (it.is_listed, it.awaits_enrolment) = (true, true)), true),
            (Some(|it| it.is_listed = true), false),
            (Some(|it| it.token = "abcdef".into()), false),
            (Some(|it| it.is_retired = true), false),
        ];
        for (row, (change, is_written)) in changes.into_iter().enumerate() {
            let mut record = Record { kind: Some(IdentityKind::Node), ..Record::default() };
            let record = change.map(|change| change(&mut record)).map(|()| &record);
            let mut plan = AddPlan { running_nodes: ["a".to_owned()].into(), ..AddPlan::default() };
            plan.include(listing(None), record, true, "now");
            let has = |entry| plan.writes.iter().any(|write| write.update.entries.contains_key(&entry));
            assert_eq!([Entry::Listed, Entry::EnrolledKey].map(has), [is_written; 2], "row {row}");
        }
        let mut plan = AddPlan { running_nodes: ["a".to_owned()].into(), ..AddPlan::default() };
        plan.include(Listing { is_retired: true, ..listing(None) }, None, true, "now");
        assert!(!plan.writes[0].update.entries.contains_key(&Entry::EnrolledKey), "a row that retires it");
    }

    #[test]
    fn a_box_gets_no_more_than_the_most_labels() {
        let labels =
            |range: std::ops::Range<usize>| range.map(|n| (format!("k{n}"), String::new())).collect();
        let record = record("a", |it| it.labels = labels(0..LABELS));
        let errors =
            |range| planned(Listing { labels: labels(range), ..listing(None) }, Some(&record), false).errors;
        assert_eq!((errors(0..LABELS).len(), errors(1..LABELS + 1).len()), (0, 1));
    }
}
