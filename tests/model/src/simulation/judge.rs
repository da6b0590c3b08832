//! The invariants. The judge knows the true time, and what the cluster really accepts.

use std::collections::VecDeque;
use std::time::Duration;

use keylet::store::StoredCertificate;
use keylet_core::lifecycle::Policy;
use keylet_core::protocol::Action;
use keylet_core::time::ClusterTime;
use keylet_kube::pki::{CertifiedKey, KeyPin};

use super::cluster::Cluster;
use super::daemon::Daemon;
use super::weather::{MINUTE, SECOND};

/// One for each `limits::RENEWAL_GAP`, and one at the edge.
const NEW_REQUESTS_A_MINUTE: usize = 13;
/// That many renewals, of eight actions each, and a check.
const ACTIONS_A_MINUTE: usize = 105;
/// `Date` is cut to the second and takes time to arrive, and so does a proof.
const SLACK: Duration = Duration::from_secs(4);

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
    Spinning,
    /// A way to an identity exists and the faults are over, but the box is not valid in time.
    Stranded,
    /// The box has no identity and no way to one, but does not say so.
    FalseHealth,
}

pub type Verdict = Result<(), Violation>;

pub fn require(holds: bool, violation: Violation) -> Verdict {
    if holds { Ok(()) } else { Err(violation) }
}

#[derive(Default)]
pub struct Judge {
    /// Something has happened that makes an early renewal reasonable.
    pub excuses_renewal: bool,
    key_is_from_storm: bool,
    promoted: Option<CertifiedKey>,
    /// Promotions since then that failed, and so may or may not have reached the disk.
    attempted: Vec<CertifiedKey>,
    last_submitted: Option<KeyPin>,
    new_requests: LastMinute,
    actions: LastMinute,
}

#[derive(Default)]
struct LastMinute(VecDeque<ClusterTime>);

impl LastMinute {
    fn count_with(&mut self, now: ClusterTime) -> usize {
        self.0.push_back(now);
        while self.0[0] + MINUTE < now {
            self.0.pop_front();
        }
        self.0.len()
    }
}

impl Judge {
    pub fn started(&mut self, found: Option<&StoredCertificate>) -> Verdict {
        // Actions are counted for each process, but requests across them all.
        self.actions.0.clear();
        let found = found.map(|generation| &generation.pair);
        let was_attempted = found.is_some_and(|pair| self.attempted.contains(pair));
        require(found == self.promoted.as_ref() || was_attempted, Violation::LostIdentity)
    }

    /// `rotate` is not subject to the rate limit.
    pub fn rotation_ordered(&mut self) {
        self.excuses_renewal = true;
        self.new_requests.0.pop_front();
    }

    pub fn before(
        &mut self,
        action: Action,
        now: ClusterTime,
        (daemon, cluster): (&Daemon, &Cluster),
        policy: &Policy,
    ) -> Verdict {
        require(self.actions.count_with(now) <= ACTIONS_A_MINUTE, Violation::Spinning)?;
        let working = daemon.current.as_ref().filter(|current| cluster.accepts(&current.pair, now));
        match action {
            Action::NewKey => {
                self.key_is_from_storm = !cluster.weather.hazards.is_empty();
                let is_due = |current: &StoredCertificate| {
                    now + SLACK >= current.validity.renew_at(policy.renew_after)
                };
                require(self.excuses_renewal || working.is_none_or(is_due), Violation::NeedlessRenewal)
            }
            Action::Submit(_) => {
                let key = daemon.pending.as_ref().map(|pending| pending.key.pin());
                let is_new = std::mem::replace(&mut self.last_submitted, key) != key;
                let is_paced = !is_new || self.new_requests.count_with(now) <= NEW_REQUESTS_A_MINUTE;
                require(is_paced, Violation::TooManyRequests)
            }
            Action::Promote => {
                let next = daemon.candidate().pair;
                let is_sound = working.is_none() || cluster.accepts(&next, now - SLACK - SECOND);
                self.attempted.push(next);
                require(is_sound, Violation::BadReplacement)
            }
            _ => Ok(()),
        }
    }

    pub fn after(
        &mut self,
        action: Action,
        now: ClusterTime,
        (daemon, cluster): (&Daemon, &Cluster),
    ) -> Verdict {
        match action {
            Action::Submit(_) => require(cluster.outstanding(now) <= 1, Violation::SecondOutstandingRequest),
            Action::Promote if daemon.pending.is_none() => {
                self.promoted = daemon.current.as_ref().map(|current| current.pair.clone());
                self.attempted.clear();
                self.excuses_renewal &= self.key_is_from_storm || !cluster.weather.hazards.is_empty();
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
