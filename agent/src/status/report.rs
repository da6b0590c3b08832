//! The status as `keylet status -o json` prints it. The text and the metrics are rendered from the same value.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_core::time::ClusterTime;
use keylet_kube::api::lease::VolumeReport;
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::disk::Disk;
use keylet_platform::reserve::{self, Priority};
use keylet_platform::thread;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use smol::future::FutureExt;

use super::identity::{ExtraStatus, IdentityStatus};
use super::shared::SharedStatus;
use crate::store;
use crate::system::System;

/// The JSON of `keylet status`. Its members are part of the interface, and `docs/troubleshooting.md` lists them.
///
/// A command may read it from a daemon of another version, so a member that is added needs `#[serde(default)]`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct StatusReport {
    pub state: StateName,
    /// Whether the daemon runs.
    pub running: bool,
    pub identity: Option<CertificateReport>,
    pub problem: Option<Problem>,
    pub warnings: Vec<Problem>,
    pub server: Option<String>,
    pub pending_request: Option<String>,
    /// The time left until the certificate ends.
    pub offline_seconds: Option<i64>,
    /// Whether the box could get a certificate after this one has ended.
    pub way_back: bool,
    /// Whether it could do so with its recovery key.
    pub recovery: bool,
    /// Whether the certificate's key is in a TPM.
    #[serde(default)]
    pub key_in_tpm: bool,
    pub last_contact: Option<Timestamp>,
    /// How far the box's clock is ahead of the cluster's.
    pub clock_offset_seconds: Option<i64>,
    pub certificates: Vec<ExtraReport>,
    /// Empty where no daemon runs.
    #[serde(default)]
    pub volumes: Vec<VolumeReport>,
}

/// One entry of the `certificates` setting, in a [`StatusReport`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ExtraReport {
    pub dir: String,
    pub state: StateName,
    pub identity: Option<CertificateReport>,
    pub problem: Option<Problem>,
    pub pending_request: Option<String>,
}

/// The name and dates of a certificate, in a [`StatusReport`] or a webhook's event.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CertificateReport {
    pub common_name: String,
    pub serial: String,
    pub not_before: Timestamp,
    pub not_after: Timestamp,
    pub renew_at: Option<Timestamp>,
}

/// An identity's [`State`], written as the lower-case word that users see.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateName(pub State);

/// A time in Unix seconds, written as RFC 3339.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Timestamp(pub i64);

/// Builds a [`StatusReport`] from the shared status, adding what no task reports: the disk's and the clock's faults.
#[derive(Clone)]
pub struct ReportBuilder {
    pub status: SharedStatus,
    pub system: System,
    /// The directory whose disk is checked.
    pub cert_dir: PathBuf,
    /// Whether this process is the daemon.
    pub is_daemon: bool,
}

impl ReportBuilder {
    /// Waits until the state has been read or, with `until_usable`, until the identity works.
    ///
    /// State that cannot be read is an error, so that nobody takes the box for unenrolled.
    pub async fn build(&self, until_usable: bool) -> Result<StatusReport, Problem> {
        let read = async {
            Ok(self.status.wait_for(|own| (!until_usable || own.state.is_usable()).then_some(own)).await)
        };
        let own = read.or(async { Err(self.status.wait_for_stall().await) }).await?;
        if let Some(problem) =
            own.problem.as_ref().filter(|problem| problem.reason == Reason::StateUnreadable)
        {
            return Err(problem.clone());
        }
        let (mut warnings, stall) = (self.warnings(&own).await, self.status.stall());
        warnings.retain(|warning| warning.reason != Reason::RenewalStalled);
        // Approving the CSR by hand would not bring the record back, so its lack is the problem to show.
        let awaits_approval = own.problem.as_ref().is_none_or(|it| it.reason == Reason::ApprovalPending);
        let no_record = warnings.iter().position(|it| it.reason == Reason::NoRecord && awaits_approval);
        let problem = no_record.map(|at| warnings.remove(at)).or(own.problem.clone());
        let (now, wall) = (self.system.clock().now(), self.system.clock().local().wall);
        let last_contact = own.last_contact.max(self.status.last_report());
        // A manager that is held up cannot say that the certificate has ended.
        let has_ended = stall.is_some() && own.leaf().is_some_and(|leaf| leaf.not_after <= now.cluster);
        Ok(StatusReport {
            state: StateName(if has_ended { State::Expired } else { own.state }),
            running: self.is_daemon,
            identity: CertificateReport::of(&own),
            problem: stall.or(problem),
            warnings,
            server: own.active_endpoint.as_ref().map(|endpoint| endpoint.server.to_string()),
            pending_request: own.pending_request.clone(),
            offline_seconds: own.leaf().map(|leaf| (leaf.not_after.seconds() - now.cluster.seconds()).max(0)),
            way_back: own.has_fallback,
            recovery: own.registration().is_some(),
            key_in_tpm: own.key_store() == Some(KeyStore::Tpm),
            last_contact: last_contact.map(|at| (now.cluster - now.boot.since(at)).into()),
            clock_offset_seconds: now.confirmed.then(|| wall.0.saturating_sub(now.cluster.0) / 1000),
            certificates: self.status.extras().iter().map(|extra| ExtraReport::of(extra)).collect(),
            volumes: self.status.volumes(),
        })
    }

    async fn warnings(&self, own: &IdentityStatus) -> Vec<Problem> {
        // No event tells of a disk that fills up, so it is checked at each report.
        let (disk, dir) = (self.system.disk.clone(), self.cert_dir.clone());
        let system = self.system.with_priority(Priority::Command);
        let check = system.unblock(move || disk_warnings(&*disk, &dir));
        let mut of_disk = None;
        if self.status.stall().is_none() {
            of_disk = system.clock().timeout(limits::DISK_CHECK_TIMEOUT, check).await;
        }
        let mut warnings = own.warnings.clone();
        for warning in of_disk.into_iter().flatten().chain(shortage()).chain(self.status.other_problems()) {
            if !warnings.contains(&warning) {
                warnings.push(warning);
            }
        }
        let (now, wall) = (self.system.clock().now(), self.system.clock().local().wall.seconds());
        if now.confirmed && wall.abs_diff(now.cluster.seconds()) > limits::SIGNER_BACKDATE.as_secs() {
            let (own, cluster) = (Timestamp(wall), Timestamp::from(now.cluster));
            warnings.push(Problem::new(
                Reason::ClockWrong,
                format_args!("this box's clock says {own}, and the cluster's {cluster}"),
                "keylet goes by the cluster's time, but other programs do not: check time sync",
            ));
        }
        if !self.is_daemon && own.current.is_some() {
            warnings.push(Problem::new(
                Reason::NotRunning,
                "keylet is not running, so the certificate will not be renewed",
                "start it: `systemctl start keylet`, or `keylet run`",
            ));
        }
        warnings
    }
}

/// The warning for a lack of threads or file descriptors, if there is one.
fn shortage() -> Option<Problem> {
    let lacking = match reserve::check_descriptors(Priority::ProxyClient) {
        _ if thread::is_exhausted() => "threads",
        Err(_) => "file descriptors",
        Ok(()) => return None,
    };
    Some(Problem::new(
        Reason::SystemError,
        format_args!("keylet is short of {lacking}: renewal goes on, and other work waits"),
        "raise TasksMax= or LimitNOFILE=, or end the hooks or the proxy's clients that use them up",
    ))
}

/// What is wrong with the disk under `dir`, found without writing to it.
pub fn disk_warnings(disk: &dyn Disk, dir: &Path) -> Vec<Problem> {
    let volatile = disk.is_volatile(dir).then(|| {
        Problem::new(
            Reason::VolatileState,
            format_args!("{} is in memory, so the identity is lost at every boot", dir.display()),
            "put --state-dir on a lasting disk, or keep a token that does not expire",
        )
    });
    let unwritable = disk.check_writable(dir).err().filter(|error| error.kind() != ErrorKind::NotFound);
    volatile.into_iter().chain(unwritable.map(|error| store::cannot_write(dir)(error).into())).collect()
}

impl ExtraReport {
    fn of(ExtraStatus { dir, status }: &ExtraStatus) -> Self {
        Self {
            dir: dir.display().to_string(),
            state: StateName(status.state),
            identity: CertificateReport::of(status),
            problem: status.problem.clone(),
            pending_request: status.pending_request.clone(),
        }
    }
}

impl CertificateReport {
    /// `None` if the identity has no certificate.
    pub fn of(status: &IdentityStatus) -> Option<Self> {
        let leaf = status.leaf()?;
        Some(Self {
            common_name: leaf.subject.common_name.clone(),
            serial: leaf.serial.clone(),
            not_before: leaf.not_before.into(),
            not_after: leaf.not_after.into(),
            renew_at: status.renew_at.map(Timestamp::from),
        })
    }
}

impl StateName {
    pub const ALL: [Self; 6] = [
        Self(State::Unenrolled),
        Self(State::Enrolling),
        Self(State::Valid),
        Self(State::Renewing),
        Self(State::Expired),
        Self(State::Rejected),
    ];

    pub fn as_str(self) -> &'static str {
        match self.0 {
            State::Unenrolled => "unenrolled",
            State::Enrolling => "enrolling",
            State::Valid => "valid",
            State::Renewing => "renewing",
            State::Expired => "expired",
            State::Rejected => "rejected",
        }
    }
}

impl Serialize for StateName {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(self.as_str())
    }
}

impl<'de> Deserialize<'de> for StateName {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let name = String::deserialize(input)?;
        let found = Self::ALL.into_iter().find(|state| state.as_str() == name);
        found.ok_or_else(|| serde::de::Error::custom("unknown state"))
    }
}

impl From<ClusterTime> for Timestamp {
    fn from(time: ClusterTime) -> Self {
        Self(time.seconds())
    }
}

impl Display for Timestamp {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&timestamp(self.0))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_str(&timestamp(self.0))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let seconds = parse_timestamp(&String::deserialize(input)?);
        seconds.map(Self).ok_or_else(|| serde::de::Error::custom("not an RFC 3339 time"))
    }
}
