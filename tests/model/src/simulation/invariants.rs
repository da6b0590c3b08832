//! The invariants that hold at every moment. They are checked against the true time and the cluster's true state.

use std::collections::VecDeque;
use std::time::Duration;

use keylet::status::IdentityStatus;
use keylet_core::schedule::RenewAfter;
use keylet_core::time::ClusterTime;
use keylet_kube::pki::Certificate;

use super::cluster::Cluster;
use super::incident::{Hazard, MINUTE, SECOND};

/// One for each `limits::RENEWAL_GAP`, and one at the edge.
const NEW_CSRS_A_MINUTE: usize = 13;
/// That many renewals, of eight requests each, and a check.
const ATTEMPTS_A_MINUTE: usize = 105;
/// One update of the Node, of five requests, for each of those renewals. A step of the clock causes one too.
const NODE_UPDATES_A_MINUTE: usize = 65;
/// `Date` is cut to the second and takes time to arrive, and so does a proof.
const SLACK: Duration = Duration::from_secs(4);
/// The same where a reply can take a slow round trip and a retransmission.
const SLOW_LINK_SLACK: Duration = Duration::from_secs(17);

/// A promise that the box has broken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Violation {
    /// A usable certificate was replaced by an unusable one.
    BadReplacement,
    /// A start did not find the certificate that had been promoted.
    LostIdentity,
    SecondOutstandingRequest,
    TooManyRequests,
    /// A key was made although the certificate worked and was not due.
    NeedlessRenewal,
    /// The daemon sends too many requests, or keeps running while no time passes.
    Spinning,
    /// A way to an identity exists and the faults are over, but the box is not valid in time.
    Stranded,
    /// The box has no identity and no way to one, but does not say so.
    FalseHealth,
    /// The box is valid and the faults are over, but its extra certificate is not valid in time.
    ExtraCertificateInvalid,
    /// Likewise, its last check-in is older than its interval, or describes an earlier certificate.
    MissedCheckIn,
    /// Likewise, its Node is not Ready.
    NodeNotReady,
    /// Likewise, its token file is missing or has expired.
    TokenExpired,
    /// Likewise, it could not recover although the cluster offers that.
    RecoveryNotSetUp,
    /// Its disk is stuck and its certificate is due, but it does not say that renewal is held up.
    HiddenStall,
    /// Its link is slow and nothing else is wrong, but it does not get back its Node or check in.
    TooImpatient,
    /// It has not reported a newly published CA by its next check-in.
    CaNotAdopted,
    /// It has not proven and reported a newly published address by its next check-in.
    AddressNotLearned,
    /// The cluster has lost its record, and it has not been seen to wait, or does not check in once it is listed.
    NotTakenBack,
}

/// `Ok` while no promise is broken.
pub type Checked = Result<(), Violation>;

pub fn require(holds: bool, violation: Violation) -> Checked {
    if holds { Ok(()) } else { Err(violation) }
}

/// Watches the daemon's status and its requests, and checks each change.
#[derive(Default)]
pub struct InvariantChecker {
    /// Set when something has happened that makes an early renewal reasonable.
    pub excuses_renewal: bool,
    key_is_from_incident: bool,
    /// Until then a reply may arrive that was written during an incident, with a wrong `Date`.
    late_replies_until: Option<ClusterTime>,
    /// The newest certificate that the daemon has had in use.
    promoted: Option<Certificate>,
    /// The names of the CSRs that the daemon has had a key for.
    request_names: Vec<String>,
    /// The name of the last CSR that was counted, since one that is deleted may be created again.
    last_csr: Option<String>,
    new_csrs: LastMinute,
    attempts: LastMinute,
    node_updates: LastMinute,
}

/// The times of the events of the last minute.
#[derive(Default)]
struct LastMinute(VecDeque<ClusterTime>);

impl LastMinute {
    /// Adds `count` events, and returns how many the last minute has had.
    fn add(&mut self, count: usize, now: ClusterTime) -> usize {
        self.0.extend(std::iter::repeat_n(now, count));
        while self.0.front().is_some_and(|first| *first + MINUTE < now) {
            self.0.pop_front();
        }
        self.0.len()
    }
}

impl InvariantChecker {
    /// A process starts, and `on_disk` is the certificate that it will find.
    pub fn started(&mut self, on_disk: Option<&Certificate>, cluster: &Cluster) -> Checked {
        // Attempts are counted for each process, but CSRs across them all.
        self.attempts.0.clear();
        self.node_updates.0.clear();
        // A promotion that reported a failure may have reached the disk, so a newer certificate is right too.
        let number = |certificate: Option<&Certificate>| cluster.issue_number(certificate?);
        require(number(on_disk) >= number(self.promoted.as_ref()), Violation::LostIdentity)
    }

    /// `keylet rotate` was run, which is not subject to the rate limit.
    pub fn rotation_ordered(&mut self) {
        self.excuses_renewal = true;
        self.new_csrs.0.pop_front();
    }

    /// Checks the requests that the cluster has had since the last call.
    pub fn check_requests(&mut self, cluster: &mut Cluster, now: ClusterTime) -> Checked {
        let node_updates = std::mem::take(&mut cluster.node_updates);
        let others = std::mem::take(&mut cluster.attempts) - node_updates;
        require(self.attempts.add(others, now) <= ATTEMPTS_A_MINUTE, Violation::Spinning)?;
        require(self.node_updates.add(node_updates, now) <= NODE_UPDATES_A_MINUTE, Violation::Spinning)?;
        let Some(name) = cluster.new_csr.take() else { return Ok(()) };
        let is_new = self.last_csr.replace(name.clone()) != Some(name);
        require(self.new_csrs.add(is_new.into(), now) <= NEW_CSRS_A_MINUTE, Violation::TooManyRequests)?;
        require(cluster.outstanding_csrs(now) <= 1, Violation::SecondOutstandingRequest)
    }

    /// Checks a new key or a new certificate that `status` shows. Returns whether the certificate is new.
    pub fn check_status(
        &mut self,
        status: &IdentityStatus,
        cluster: &Cluster,
        renew_after: RenewAfter,
        now: ClusterTime,
    ) -> Result<bool, Violation> {
        let is_in_incident = !cluster.incident.hazards.is_empty();
        if cluster.incident.has(Hazard::WrongDate) {
            self.late_replies_until = Some(now + MINUTE);
        }
        if let Some(name) = status.pending_request.as_ref().filter(|name| !self.request_names.contains(name))
        {
            self.request_names.push(name.clone());
            self.key_is_from_incident = is_in_incident;
            let working = status.current.as_ref().filter(|current| cluster.accepts(current.pair.leaf(), now));
            let is_due = working.is_none_or(|current| now + SLACK >= current.validity.renew_at(renew_after));
            require(self.excuses_renewal || is_due, Violation::NeedlessRenewal)?;
        }
        let is_newer = |leaf: &&Certificate| {
            self.promoted.as_ref().is_none_or(|old| cluster.issue_number(leaf) > cluster.issue_number(old))
        };
        let Some(new) = status.leaf().filter(is_newer) else { return Ok(false) };
        let old_worked = self.promoted.replace(new.clone()).is_some_and(|old| cluster.accepts(&old, now));
        let slack = if cluster.incident.has(Hazard::SlowLink) { SLOW_LINK_SLACK } else { SLACK };
        require(!old_worked || cluster.accepts(new, now - slack - SECOND), Violation::BadReplacement)?;
        self.excuses_renewal &=
            self.key_is_from_incident || is_in_incident || Some(now) < self.late_replies_until;
        Ok(true)
    }
}
