//! Every box of a cluster, as its check-in shows it.

mod name_usage;
mod retire;

use std::time::Duration;

use keylet_kube::api::Client;
use keylet_kube::api::lease::{self, CheckIn, Lease, Namespace, Rotation};
use keylet_kube::api::record::Record;
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::clock::Clock;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;

use super::explain;
pub use name_usage::{NameUsage, Records, ensure_prepared, name_usage};
pub use retire::{Outcome, forget, retire};

/// How late a box may be before that is a problem: a retry or two.
const GRACE_SECONDS: i64 = 600;

pub struct Member {
    pub namespace: Namespace,
    pub name: String,
    pub check_in: CheckIn,
    pub last_contact: i64,
    pub urgency: Urgency,
    /// Its reason and its message.
    pub problem: Option<(String, String)>,
    pub is_asked_to_rotate: bool,
    /// A node that joined with an ordinary token need have none.
    pub record: Option<Record>,
}

/// The most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    Expired,
    Overdue,
    Troubled,
    Silent,
    Well,
    Retired,
}

/// The most urgent first, and among equals the one that expires soonest.
pub async fn list(client: &mut Client, clock: &Clock) -> Result<Vec<Member>, Problem> {
    let leases = lease::list(client).await.map_err(|error| explain(&error, client))?;
    let records = Records::list(client).await.map_err(|error| explain(&error, client))?;
    let now = clock.now().cluster.seconds();
    let member =
        |lease: Lease| Member::of(records.index_of(&lease).map(|at| records.all[at].clone()), lease, now);
    let mut members: Vec<_> = leases.into_iter().filter_map(member).collect();
    members.sort_unstable_by(|a, b| {
        (a.urgency, a.check_in.not_after, &a.name).cmp(&(b.urgency, b.check_in.not_after, &b.name))
    });
    Ok(members)
}

/// Asks `names` to renew, or every box if there are none. `asked` hears of each.
pub async fn rotate(
    client: &mut Client,
    clock: &Clock,
    names: &[NodeName],
    spread: Option<Duration>,
    asked: &mut dyn FnMut(&NodeName) -> Result<(), Problem>,
) -> Result<(), Problem> {
    let mut members = list(client, clock).await?;
    members.retain(|member| member.urgency != Urgency::Retired);
    let mut known: Vec<(Namespace, NodeName)> =
        members.iter().filter_map(|member| Some((member.namespace, member.name.parse().ok()?))).collect();
    // Before any is asked, so that a typing error leaves nothing half done.
    if let Some(unknown) = names.iter().find(|name| !known.iter().any(|(_, known)| known == *name)) {
        return Err(Problem::new(
            Reason::UnknownBox,
            format_args!("no box named {unknown} has checked in and is still in service"),
            "see `keylet fleet list`",
        ));
    }
    known.retain(|(_, name)| names.is_empty() || names.contains(name));
    // Two a second is a fifth of what the stock signer manages.
    let spread = spread.unwrap_or(Duration::from_secs(known.len() as u64 / 2));
    for (namespace, name) in &known {
        let rotation = Rotation { asked_at: clock.now().cluster, spread };
        lease::ask_rotation(client, *namespace, name, rotation)
            .await
            .map_err(|error| explain(&error, client))?;
        asked(name)?;
    }
    Ok(())
}

impl Member {
    fn of(record: Option<Record>, lease: Lease, now: i64) -> Option<Self> {
        let check_in = lease.check_in?;
        // A real kubelet's heartbeat says nothing of the keylet beside it.
        let beat = lease.renewed.filter(|_| lease.holder.is_some_and(|holder| holder.starts_with("keylet-")));
        let last_contact = beat.map_or(0, |time| time.seconds()).max(check_in.at);
        let own = check_in.problem.as_ref().map(|text| {
            let (reason, message) = text.split_once(": ").unwrap_or(("Unknown", text));
            (reason.to_owned(), message.to_owned())
        });
        let ago = |time: i64| span((now - time).unsigned_abs());
        let found = |reason: &str, message: String| Some((reason.to_owned(), message));
        let (urgency, problem) = if record.as_ref().is_some_and(|record| record.is_retired) {
            (Urgency::Retired, found("Retired", "it has been retired".to_owned()))
        } else if check_in.not_after <= now {
            (
                Urgency::Expired,
                found(
                    "Expired",
                    format!("the last certificate that it reported ended {} ago", ago(check_in.not_after)),
                ),
            )
        } else if now > check_in.renew_at + GRACE_SECONDS {
            (
                Urgency::Overdue,
                own.or_else(|| {
                    found("Overdue", format!("its renewal was due {} ago", ago(check_in.renew_at)))
                }),
            )
        } else if own.is_some() {
            (Urgency::Troubled, own)
        } else if now > last_contact + 2 * check_in.every_seconds + GRACE_SECONDS {
            (Urgency::Silent, found("Silent", format!("it has not checked in for {}", ago(last_contact))))
        } else {
            (Urgency::Well, None)
        };
        Some(Self {
            namespace: lease.namespace,
            name: lease.name,
            is_asked_to_rotate: lease.rotation.is_some(),
            check_in,
            last_contact,
            urgency,
            problem,
            record,
        })
    }

    /// As `--identity` takes it; `None` if its record is missing or damaged.
    pub fn identity(&self) -> Option<String> {
        let plain = (self.namespace == Namespace::Nodes).then_some(&IdentityKind::Node);
        self.record.as_ref().map_or(plain, |record| record.kind.as_ref()).map(IdentityKind::to_string)
    }

    /// How it would get a certificate if its own ended.
    pub fn way_back(&self) -> Option<&'static str> {
        let has_key = self.record.as_ref().is_some_and(|record| record.recovery_key.is_some());
        match self.urgency {
            Urgency::Retired => None,
            _ if has_key && self.check_in.recovery_token.is_some() => Some("recovery"),
            _ => self.check_in.way_back.then_some("token"),
        }
    }

    pub fn to_node(&self) -> Value {
        let problem = |(reason, message): (String, String)| {
            Value::map([("reason", reason.into()), ("message", message.into())])
        };
        Value::map([
            ("name", self.name.as_str().into()),
            ("notAfter", timestamp(self.check_in.not_after).into()),
            ("renewAt", timestamp(self.check_in.renew_at).into()),
            ("lastContact", timestamp(self.last_contact).into()),
            ("wayBack", self.way_back().is_some().into()),
            ("identity", self.identity().into()),
            ("retired", (self.urgency == Urgency::Retired).into()),
            ("recovery", (self.way_back() == Some("recovery")).into()),
            ("recoveries", self.record.as_ref().map_or(0, |record| record.recoveries).into()),
            ("lastRecovery", self.record.as_ref().and_then(|record| record.recovered).map(timestamp).into()),
            ("version", self.check_in.version.as_str().into()),
            ("rotationRequested", self.is_asked_to_rotate.into()),
            ("problem", self.problem.clone().map(problem).into()),
        ])
    }
}
