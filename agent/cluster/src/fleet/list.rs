//! `keylet fleet list`: the state of every box, from its check-in and its record.

use keylet_kube::api::lease::{self, CheckIn, Lease, Namespace};
use keylet_kube::api::record::Record;
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::identity::IdentityKind;
use keylet_kube::problem::Problem;
use serde::{Serialize, Serializer};

use super::records::{Records, is_of_keylet_box};
use crate::{AdminClient, explain};

/// How late a renewal or a check-in may be before that is a problem: long enough for a retry or two.
const GRACE_SECONDS: i64 = 600;

/// Every box that has checked in, as `fleet list -o json` prints it.
#[derive(Serialize)]
pub struct BoxList {
    /// The worst [`Health`] is first, and among equals the certificate that expires soonest.
    pub items: Vec<BoxStatus>,
    /// The boxes in service that have a record but no check-in. A box can remove its own.
    #[serde(skip)]
    pub without_check_in: Vec<String>,
}

/// What the cluster knows of one box that has checked in.
pub struct BoxStatus {
    /// The namespace of its Lease.
    pub namespace: Namespace,
    pub name: String,
    pub check_in: CheckIn,
    /// The time of its last check-in or heartbeat, in Unix seconds.
    pub last_contact: i64,
    pub health: Health,
    pub problem: Option<BoxProblem>,
    pub is_asked_to_rotate: bool,
    /// A node that joined with an ordinary bootstrap token may have no record.
    pub record: Option<Record>,
}

/// How urgently a box needs attention. The most urgent sorts first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Health {
    /// Its Lease holds something other than a check-in.
    Unreadable,
    /// The last certificate that it reported has expired.
    Expired,
    /// It has not renewed when it planned to.
    Overdue,
    ReportsProblem,
    /// It has missed two check-ins, or has dated the last one so that this cannot be told.
    Silent,
    Healthy,
    Retired,
}

/// What is wrong with a box. Both members may be any text that the box wrote.
#[derive(Serialize)]
pub struct BoxProblem {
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
    not_after: String,
    renew_at: String,
    last_contact: String,
    way_back: bool,
    identity: Option<String>,
    retired: bool,
    recovery: bool,
    recoveries: i64,
    last_recovery: Option<String>,
    version: &'a str,
    rotation_requested: bool,
    problem: Option<&'a BoxProblem>,
}

/// Lists every box that has checked in.
pub async fn list(client: &mut AdminClient) -> Result<BoxList, Problem> {
    let leases = lease::list(client).await.map_err(|error| explain(&error, client))?;
    let records = Records::list(client).await.map_err(|error| explain(&error, client))?;
    let now = client.clock().now().cluster.seconds();
    let mut unmatched: Vec<_> = records.all.iter().map(Some).collect();
    let status = |lease: Lease| {
        let record = records.index_of(&lease).map(|index| {
            unmatched[index] = None;
            records.all[index].clone()
        });
        BoxStatus::new(lease, record, now)
    };
    let mut items: Vec<_> = leases.into_iter().filter_map(status).collect();
    items.sort_unstable_by(|a, b| {
        (a.health, a.check_in.not_after, &a.name).cmp(&(b.health, b.check_in.not_after, &b.name))
    });
    let in_service = unmatched.into_iter().flatten().filter(|it| !it.is_retired && is_of_keylet_box(it));
    Ok(BoxList { items, without_check_in: in_service.map(|record| record.name.clone()).collect() })
}

impl BoxStatus {
    /// `None` if the Lease has no check-in.
    fn new(lease: Lease, record: Option<Record>, now: i64) -> Option<Self> {
        let check_in = lease.check_in()?;
        // A real kubelet's heartbeat says nothing of a keylet on the same machine.
        let heartbeat =
            lease.renewed.filter(|_| lease.holder.is_some_and(|holder| holder.starts_with("keylet-")));
        let last_contact = heartbeat.map_or(0, |time| time.seconds()).max(check_in.at);
        let is_retired = record.as_ref().is_some_and(|record| record.is_retired);
        let (health, problem) = assess(&check_in, last_contact, is_retired, now);
        Some(Self {
            namespace: lease.namespace,
            name: lease.name,
            is_asked_to_rotate: lease.rotation.is_some(),
            check_in,
            last_contact,
            health,
            problem,
            record,
        })
    }

    /// Its kind of identity, as `--identity` takes it. `None` if its record is missing or damaged.
    pub fn identity(&self) -> Option<String> {
        let without_record = (self.namespace == Namespace::Nodes).then_some(&IdentityKind::Node);
        self.record
            .as_ref()
            .map_or(without_record, |record| record.kind.as_ref())
            .map(IdentityKind::to_string)
    }

    /// `None` if an expired certificate would need a site visit.
    pub fn way_back(&self) -> Option<ReenrolmentMethod> {
        let has_recovery_key = self.record.as_ref().is_some_and(|record| record.recovery_key.is_some());
        match self.health {
            Health::Retired => None,
            _ if has_recovery_key && self.check_in.recovery_token.is_some() => {
                Some(ReenrolmentMethod::Recovery)
            }
            _ => self.check_in.way_back.then_some(ReenrolmentMethod::Token),
        }
    }
}

impl Serialize for BoxStatus {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        let json = BoxJson {
            name: &self.name,
            not_after: timestamp(self.check_in.not_after),
            renew_at: timestamp(self.check_in.renew_at),
            last_contact: timestamp(self.last_contact),
            way_back: self.way_back().is_some(),
            identity: self.identity(),
            retired: self.health == Health::Retired,
            recovery: self.way_back() == Some(ReenrolmentMethod::Recovery),
            recoveries: self.record.as_ref().map_or(0, |record| record.recoveries),
            last_recovery: self.record.as_ref().and_then(|record| record.recovered).map(timestamp),
            version: &self.check_in.version,
            rotation_requested: self.is_asked_to_rotate,
            problem: self.problem.as_ref(),
        };
        json.serialize(output)
    }
}

/// The health of a box, and the problem to show for it.
fn assess(check_in: &CheckIn, last_contact: i64, is_retired: bool, now: i64) -> (Health, Option<BoxProblem>) {
    let problem = |reason: &str, message: &str| BoxProblem { reason: reason.into(), message: message.into() };
    let since = |time: i64| span((now - time).unsigned_abs());
    let reported = check_in.problem.as_ref().map(|text| {
        // A box must not be able to show itself as retired.
        let may_report = |reason: &str| {
            reason.bytes().all(|byte| byte.is_ascii_alphanumeric()) && !reason.eq_ignore_ascii_case("Retired")
        };
        let (reason, message) =
            text.split_once(": ").filter(|(reason, _)| may_report(reason)).unwrap_or(("Unknown", text));
        problem(reason, message)
    });
    if is_retired {
        (Health::Retired, Some(problem("Retired", "it has been retired")))
    } else if check_in.is_unreadable() {
        (Health::Unreadable, Some(problem("Unreadable", "its check-in is not one that keylet wrote")))
    } else if check_in.not_after <= now {
        let message =
            format!("the last certificate that it reported ended {} ago", since(check_in.not_after));
        (Health::Expired, Some(problem("Expired", &message)))
    } else if now > check_in.renew_at + GRACE_SECONDS {
        let message = format!("its renewal was due {} ago", since(check_in.renew_at));
        (Health::Overdue, reported.or(Some(problem("Overdue", &message))))
    } else if reported.is_some() {
        (Health::ReportsProblem, reported)
    } else if last_contact > now + GRACE_SECONDS {
        (Health::Silent, Some(problem("Silent", "its last contact is dated in the future")))
    } else if now > last_contact + 2 * check_in.every_seconds + GRACE_SECONDS {
        let message = format!("it has not checked in for {}", since(last_contact));
        (Health::Silent, Some(problem("Silent", &message)))
    } else {
        (Health::Healthy, None)
    }
}
