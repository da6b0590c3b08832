//! The state of one box, from its record and its check-in.

use std::rc::Rc;

use keylet_core::limits::fleet::WORD_BYTES;
use keylet_kube::api::lease::{CheckIn, Lease, Namespace, RotationTarget};
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::identity::IdentityKind;
use serde::{Serialize, Serializer};

use crate::api::record::{Labels, Record};

/// How late a renewal or a check-in may be before that is a problem: long enough for a retry or two.
const GRACE_SECONDS: i64 = 600;

/// What a box has written in its Lease.
#[derive(PartialEq)]
pub struct Report {
    pub namespace: Namespace,
    pub name: String,
    pub check_in: CheckIn,
    /// The time of its last check-in or heartbeat, in Unix seconds.
    pub last_contact: i64,
    /// What `fleet rotate` has asked it to renew, until it has.
    pub rotation: Option<RotationTarget>,
}

/// What the cluster knows of one box.
pub struct BoxStatus {
    pub name: String,
    /// A node that joined with an ordinary bootstrap token may have no record, and a waiting box has none.
    pub record: Option<Rc<Record>>,
    /// `None` if it has not checked in.
    pub report: Option<Rc<Report>>,
    pub state: State,
    pub problem: Option<BoxProblem>,
    /// For a waiting box: the kind of identity that it has a certificate for.
    certified_as: Option<IdentityKind>,
}

/// How a box is doing. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum State {
    /// Its Lease holds something other than a check-in, or its record is damaged.
    Unreadable,
    /// The last certificate that it reported has expired.
    Expired,
    /// It has not renewed when it planned to.
    Overdue,
    /// It reports a problem.
    Problem,
    /// It has missed two check-ins, has dated the last one so that this cannot be told, or has enrolled and made none.
    Silent,
    /// It is not on the inventory, and has asked for a certificate with a `--listed-only` token or the one that it has.
    Waiting,
    Healthy,
    /// It is on the inventory, and has not enrolled.
    Listed,
    Retired,
}

/// What is wrong with a box. The message may be any text that the box wrote.
#[derive(Serialize)]
pub struct BoxProblem {
    /// One word of letters and digits.
    pub reason: String,
    pub message: String,
}

/// How a box would get a new certificate if its own expired.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ReenrolmentMethod {
    /// With its recovery key and the fleet's recovery token.
    Recovery,
    /// With a bootstrap token that it has kept.
    Token,
}

/// The JSON form of a [`BoxStatus`].
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct BoxJson<'a> {
    name: &'a str,
    state: &'static str,
    not_after: Option<String>,
    renew_at: Option<String>,
    last_contact: Option<String>,
    way_back: bool,
    identity: Option<String>,
    labels: &'a Labels,
    ek: Option<String>,
    ek_proven: bool,
    retired: bool,
    recovery: bool,
    recoveries: i64,
    last_recovery: Option<String>,
    version: Option<String>,
    rotation_requested: bool,
    problem: Option<&'a BoxProblem>,
}

impl Report {
    /// `None` if the Lease has no check-in.
    pub fn of(lease: Lease) -> Option<Self> {
        let check_in = lease.check_in()?;
        // A real kubelet's heartbeat says nothing of a keylet on the same machine.
        let heartbeat =
            lease.renewed.filter(|_| lease.holder.is_some_and(|holder| holder.starts_with("keylet-")));
        Some(Self {
            last_contact: heartbeat.map_or(0, |time| time.seconds()).max(check_in.at),
            rotation: lease.rotation.map(|rotation| rotation.target),
            namespace: lease.namespace,
            name: lease.name,
            check_in,
        })
    }

    /// The problem that the box reports. It cannot pass for a state that only the cluster can give it.
    fn problem(&self) -> Option<BoxProblem> {
        let may_report = |reason: &str| {
            (1..=WORD_BYTES).contains(&reason.len())
                && reason.bytes().all(|byte| byte.is_ascii_alphanumeric())
                && !["Retired", "Waiting", "NoRecord"].iter().any(|state| reason.eq_ignore_ascii_case(state))
        };
        let text = self.check_in.problem.as_ref()?;
        let (reason, message) =
            text.split_once(": ").filter(|(reason, _)| may_report(reason)).unwrap_or(("Unknown", text));
        BoxProblem::some(reason, message)
    }
}

impl State {
    /// Every state, the most urgent first.
    pub const ALL: [Self; 9] = [
        Self::Unreadable,
        Self::Expired,
        Self::Overdue,
        Self::Problem,
        Self::Silent,
        Self::Waiting,
        Self::Healthy,
        Self::Listed,
        Self::Retired,
    ];

    /// Its name in every kind of output.
    pub fn name(self) -> &'static str {
        match self {
            Self::Unreadable => "unreadable",
            Self::Expired => "expired",
            Self::Overdue => "overdue",
            Self::Problem => "problem",
            Self::Silent => "silent",
            Self::Waiting => "waiting",
            Self::Healthy => "healthy",
            Self::Listed => "listed",
            Self::Retired => "retired",
        }
    }
}

impl BoxProblem {
    fn some(reason: &str, message: &str) -> Option<Self> {
        Some(Self { reason: reason.to_owned(), message: message.to_owned() })
    }
}

impl BoxStatus {
    /// A box whose CSR waits for `fleet add`.
    pub(super) fn waiting(name: &str, certified_as: Option<IdentityKind>) -> Self {
        let mut status = Self::new(name, None, None, 0);
        if certified_as.is_some() {
            let message = "it has a certificate, but the cluster has no record of it, as after a restore of etcd; unless it \
                           was retired, `keylet fleet add` takes it back";
            status.problem = BoxProblem::some("NoRecord", message);
        }
        Self { certified_as, ..status }
    }

    /// A box with neither a record nor a report is one that waits.
    pub(super) fn new(name: &str, record: Option<Rc<Record>>, report: Option<Rc<Report>>, now: i64) -> Self {
        let (state, problem) = match (record.as_deref(), report.as_deref()) {
            (Some(record), _) if record.is_retired => {
                (State::Retired, BoxProblem::some("Retired", "it has been retired"))
            }
            (_, Some(report)) => assess(report, now),
            (Some(record), None) if record.awaits_enrolment => (State::Listed, None),
            (Some(record), None) if record.is_unreadable() => {
                (State::Unreadable, BoxProblem::some("Unreadable", "its record cannot be understood"))
            }
            (Some(_), None) => {
                (State::Silent, BoxProblem::some("Silent", "it has enrolled, but has no check-in"))
            }
            (None, None) => (
                State::Waiting,
                BoxProblem::some("Waiting", "it is not on the inventory; `keylet fleet add` lets it in"),
            ),
        };
        Self { name: name.to_owned(), record, report, state, problem, certified_as: None }
    }

    /// Its report, if that holds a check-in.
    pub fn readable_report(&self) -> Option<&Report> {
        self.report.as_deref().filter(|report| !report.check_in.is_unreadable())
    }

    /// Whether its Lease, or without one its record, is a node's.
    pub fn is_node(&self) -> bool {
        match &self.report {
            Some(report) => report.namespace == Namespace::Nodes,
            None => self.record.as_ref().is_some_and(|record| record.kind == Some(IdentityKind::Node)),
        }
    }

    /// Its kind of identity, as `--identity` takes it. `None` if that is left to its token, or its record is missing or
    /// damaged.
    pub fn identity(&self) -> Option<String> {
        let record = self.record.as_deref();
        let is_plain_node = self.is_node() && !record.is_some_and(Record::is_unreadable);
        let kind = record.and_then(|record| record.kind.as_ref()).or(self.certified_as.as_ref());
        kind.or(is_plain_node.then_some(&IdentityKind::Node)).map(IdentityKind::to_string)
    }

    /// The labels that the administrator has given it.
    pub fn labels(&self) -> &Labels {
        static NONE: Labels = Labels::new();
        self.record.as_ref().map_or(&NONE, |record| &record.labels)
    }

    /// The hash of the endorsement key of the TPM that its name is bound to.
    pub fn ek(&self) -> Option<String> {
        Some(self.record.as_ref()?.ek?.to_string())
    }

    /// Whether it has had a certificate approved for a key in that TPM.
    pub fn is_ek_proven(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.is_ek_proven)
    }

    /// The version of keylet that it reports, cut to a length that suits a table or a label.
    pub fn version(&self) -> Option<&str> {
        let version = &self.report.as_ref()?.check_in.version;
        Some(version.char_indices().nth(WORD_BYTES).map_or(version, |(end, _)| &version[..end]))
    }

    /// `None` if an expired certificate would need a site visit.
    pub fn way_back(&self) -> Option<ReenrolmentMethod> {
        let check_in = &self.report.as_ref().filter(|_| self.state != State::Retired)?.check_in;
        let has_recovery_key = self.record.as_ref().is_some_and(|record| record.recovery_key.is_some());
        if has_recovery_key && check_in.recovery_token.is_some() {
            Some(ReenrolmentMethod::Recovery)
        } else {
            check_in.way_back.then_some(ReenrolmentMethod::Token)
        }
    }

    /// [`BoxStatus::way_back`] in one word.
    pub fn way_back_name(&self) -> &'static str {
        match self.way_back() {
            Some(ReenrolmentMethod::Recovery) => "recovery",
            Some(ReenrolmentMethod::Token) => "token",
            None => "none",
        }
    }
}

impl Serialize for BoxStatus {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let (record, report) = (self.record.as_deref(), self.report.as_deref());
        let json = BoxJson {
            name: &self.name,
            state: self.state.name(),
            not_after: report.map(|report| timestamp(report.check_in.not_after)),
            renew_at: report.map(|report| timestamp(report.check_in.renew_at)),
            last_contact: report.map(|report| timestamp(report.last_contact)),
            way_back: self.way_back().is_some(),
            identity: self.identity(),
            labels: self.labels(),
            ek: self.ek(),
            ek_proven: self.is_ek_proven(),
            retired: self.state == State::Retired,
            recovery: self.way_back() == Some(ReenrolmentMethod::Recovery),
            recoveries: record.map_or(0, |record| record.recoveries),
            last_recovery: record.and_then(|record| record.recovered).map(timestamp),
            version: self.version().map(str::to_owned),
            rotation_requested: report.is_some_and(|report| report.rotation.is_some()),
            problem: self.problem.as_ref(),
        };
        json.serialize(output)
    }
}

/// The state of a box that has checked in and is not retired, and the problem to show for it.
fn assess(report: &Report, now: i64) -> (State, Option<BoxProblem>) {
    let Report { check_in, last_contact, .. } = report;
    let since = |time: i64| span((now - time).unsigned_abs());
    if check_in.is_unreadable() {
        (State::Unreadable, BoxProblem::some("Unreadable", "its check-in is not one that keylet wrote"))
    } else if check_in.not_after <= now {
        let message =
            format!("the last certificate that it reported ended {} ago", since(check_in.not_after));
        (State::Expired, BoxProblem::some("Expired", &message))
    } else if now > check_in.renew_at + GRACE_SECONDS {
        let message = format!("its renewal was due {} ago", since(check_in.renew_at));
        (State::Overdue, report.problem().or(BoxProblem::some("Overdue", &message)))
    } else if check_in.problem.is_some() {
        (State::Problem, report.problem())
    } else if *last_contact > now + GRACE_SECONDS {
        (State::Silent, BoxProblem::some("Silent", "its last contact is dated in the future"))
    } else if is_silent(report, now) {
        let message = format!("it has not checked in for {}", since(*last_contact));
        (State::Silent, BoxProblem::some("Silent", &message))
    } else {
        (State::Healthy, None)
    }
}

/// Whether a box has missed two check-ins, whatever else is wrong with it.
pub(super) fn is_silent(report: &Report, now: i64) -> bool {
    now > report.last_contact + 2 * report.check_in.every_seconds + GRACE_SECONDS
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    type Change<T> = fn(&mut T);

    pub const NOW: i64 = 1_800_000_000;

    /// The report of a healthy device, after `change`.
    pub fn report(name: &str, change: impl FnOnce(&mut Report)) -> Rc<Report> {
        let check_in = CheckIn {
            at: NOW,
            every_seconds: 3600,
            not_after: NOW + 90_000,
            renew_at: NOW + 60_000,
            version: "0.2.0".to_owned(),
            ..CheckIn::default()
        };
        let (namespace, name) = (Namespace::Fleet, name.to_owned());
        let mut report = Report { namespace, name, check_in, last_contact: NOW, rotation: None };
        change(&mut report);
        Rc::new(report)
    }

    /// The record of an enrolled device, after `change`.
    pub fn record(name: &str, change: impl FnOnce(&mut Record)) -> Rc<Record> {
        let mut record =
            Record { name: name.to_owned(), kind: Some(IdentityKind::Device), ..Record::default() };
        change(&mut record);
        Rc::new(record)
    }

    fn judged(record: Option<Rc<Record>>, report: Option<Rc<Report>>) -> (State, String) {
        let status = BoxStatus::new("a", record, report, NOW);
        (status.state, status.problem.map(|problem| problem.reason).unwrap_or_default())
    }

    #[test]
    fn a_check_in_decides_the_state() {
        let cases: [(Change<Report>, State, &str); 7] = [
            (|_| {}, State::Healthy, ""),
            (|it| it.check_in.at = 0, State::Unreadable, "Unreadable"),
            (|it| it.check_in.not_after = NOW, State::Expired, "Expired"),
            (|it| it.check_in.renew_at = NOW - 601, State::Overdue, "Overdue"),
            (|it| it.last_contact = NOW - 7800, State::Healthy, ""),
            (|it| it.last_contact = NOW - 7801, State::Silent, "Silent"),
            (|it| it.last_contact = NOW + 601, State::Silent, "Silent"),
        ];
        for (change, state, reason) in cases {
            assert_eq!(judged(None, Some(report("a", change))), (state, reason.to_owned()));
        }
    }

    #[test]
    fn without_a_check_in_the_record_decides() {
        let cases: [(Change<Record>, State); 4] = [
            (|_| {}, State::Silent),
            (|it| it.awaits_enrolment = true, State::Listed),
            (|it| it.kind = None, State::Unreadable),
            (|it| (it.awaits_enrolment, it.is_retired) = (true, true), State::Retired),
        ];
        for (change, state) in cases {
            assert_eq!(judged(Some(record("a", change)), None).0, state);
        }
        assert_eq!(judged(None, None).0, State::Waiting);
    }

    #[test]
    fn a_box_can_report_only_a_short_word_that_is_not_the_clusters_as_its_reason() {
        let reason =
            |text: &str| judged(None, Some(report("a", |it| it.check_in.problem = Some(text.to_owned()))));
        assert_eq!(reason("HookFailed: exit 1"), (State::Problem, "HookFailed".to_owned()));
        for text in ["retired: x", "Waiting: x", "=1+1: x", ": x", "x", &format!("{}: x", "a".repeat(65))] {
            assert_eq!(reason(text), (State::Problem, "Unknown".to_owned()), "{text}");
        }
    }
}
