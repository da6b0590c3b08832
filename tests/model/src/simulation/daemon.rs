//! One run of keylet's process: the real lifecycle, clock and store, driven as the daemon drives them.

use keylet::store::{PendingKey, Store, StoreError, StoredCertificate};
use keylet_core::cluster_time::ClusterClock;
use keylet_core::lifecycle::{self, Lifecycle, Policy, Stored};
use keylet_core::protocol::{Action, ActionId, Auth, CsrState, Failure, Outcome};
use keylet_core::time::{ClusterTime, LocalTime};

use super::Bug;
use super::cluster::{Answer, Caller, Cluster, Reply, Token};
use super::weather::SECOND;
use crate::fixtures;

pub struct Daemon {
    pub clock: ClusterClock,
    pub lifecycle: Lifecycle<()>,
    pub current: Option<StoredCertificate>,
    pub pending: Option<PendingKey>,
    /// Dropped actions are answered too, late.
    pub replies: Vec<(ActionId, Reply)>,
    bug: Option<Bug>,
}

/// What the process finds around it.
pub struct Surroundings<'a> {
    pub store: &'a Store,
    pub cluster: &'a mut Cluster,
    pub tokens: &'a [Token],
    pub local: LocalTime,
    pub truth: ClusterTime,
}

impl Daemon {
    pub fn start(
        around: Surroundings,
        policy: Policy,
        seed: u64,
        bug: Option<Bug>,
    ) -> Result<Self, StoreError> {
        let found = around.store.load()?;
        let mut clock = ClusterClock::default();
        clock.set_floor(found.time_floor);
        if found.needs_repair {
            // The daemon reports a failure here, and goes on with what it has.
            let _ = around.store.repair();
        }
        let pending = found.pending.filter(|_| bug != Some(Bug::ForgetsPendingKey));
        let stored = Stored {
            current: found.current.as_ref().map(|current| current.validity),
            pending: pending.as_ref().map(|pending| match pending.candidate {
                Some((_, validity)) => lifecycle::Pending::Candidate(validity),
                None => lifecycle::Pending::Key,
            }),
        };
        let mut lifecycle = Lifecycle::new(policy, stored, around.tokens.len(), seed);
        if bug == Some(Bug::RenewsAtEveryStart) {
            lifecycle.renew_now(clock.now(around.local));
        }
        Ok(Self { clock, lifecycle, current: found.current, pending, replies: Vec::new(), bug })
    }

    pub fn candidate(&self) -> StoredCertificate {
        let (pair, validity) =
            self.pending.clone().and_then(|pending| pending.candidate).expect("a candidate");
        StoredCertificate { pair, validity, hardware: None }
    }

    pub fn perform(&mut self, action: Action, around: Surroundings) -> Reply {
        let soon = around.truth + SECOND / 50;
        if action.writes() {
            let written = self.write(action, around.store, around.cluster);
            return Reply::local(
                soon,
                written.map_or(Outcome::Failed(Failure::Disk, ()), |()| Outcome::Done),
            );
        }
        let server = Cluster::server_validity(around.truth);
        if self.clock.verification_time(around.local, server.start) >= server.end {
            return Reply::lost(soon);
        }
        let candidate;
        let caller = match action.auth() {
            Some(Auth::Anonymous) => Caller::Anonymous,
            Some(Auth::Own)
                if self.bug == Some(Bug::HidesRejection) && action == Action::Check(Auth::Own) =>
            {
                Caller::Anonymous
            }
            Some(Auth::Own) => Caller::Certificate(&self.current.as_ref().expect("a certificate").pair),
            Some(Auth::Fallback(_))
                if self.bug == Some(Bug::NeverSendsTheToken) && self.current.is_some() =>
            {
                return Reply::local(soon, Outcome::Failed(Failure::Credential, ()));
            }
            Some(Auth::Fallback(position)) => Caller::Token(around.tokens[position]),
            None if self.bug == Some(Bug::SkipsProof) => return Reply::local(soon, Outcome::Done),
            None => {
                candidate = self.candidate();
                Caller::Certificate(&candidate.pair)
            }
        };
        let key = self.pending.as_ref().map(|pending| pending.key.pin());
        around.cluster.serve(around.truth, caller, action, key)
    }

    pub fn receive(&mut self, local: LocalTime, id: ActionId, reply: Reply) {
        match reply.date {
            Some(_) if self.bug == Some(Bug::TrustsWallClock) => {
                self.clock.observe_date(local, ClusterTime(local.wall.0));
            }
            Some(date) => self.clock.observe_date(local, date),
            None => {}
        }
        let outcome = match reply.answer {
            Answer::Plain(outcome) => outcome,
            Answer::Chain(_) if !self.lifecycle.awaits(id) => Outcome::Csr(CsrState::Refused(())),
            Answer::Chain(chain) => {
                let pending = self.pending.as_mut().expect("a key");
                let pair = fixtures::spec().accept(chain.as_bytes(), &pending.key).unwrap();
                self.clock.observe_issued(local, pair.leaf().not_before, pair.leaf().not_after);
                let previous = self.current.as_ref().map(|current| &current.validity);
                let validity = pair.leaf().validity().received(self.clock.now(local).cluster, previous);
                pending.candidate = Some((pair, validity));
                Outcome::Csr(CsrState::Issued(validity))
            }
        };
        let now = self.clock.now(local);
        self.lifecycle.handle(now, id, outcome);
        match self.bug {
            Some(Bug::NeverBacksOff) => self.lifecycle.network_changed(now),
            Some(Bug::RenewsInALoop) if !self.lifecycle.has_request() => self.lifecycle.renew_now(now),
            _ => {}
        }
    }

    fn write(&mut self, action: Action, store: &Store, cluster: &mut Cluster) -> Result<(), StoreError> {
        match action {
            Action::NewKey => {
                let pending = PendingKey { key: cluster.new_key(), candidate: None, hardware: None };
                store.save_pending(&pending)?;
                self.pending = Some(pending);
            }
            Action::Stage => store.save_pending(self.pending.as_ref().expect("a key"))?,
            _ => {
                let next = self.candidate();
                store.promote(&next, &cluster.authority.endpoint)?;
                let _ = store.repair();
                self.clock.set_floor(Some(next.validity.not_before));
                (self.current, self.pending) = (Some(next), None);
            }
        }
        Ok(())
    }
}
