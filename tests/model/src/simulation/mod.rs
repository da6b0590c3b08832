//! Ten years of one box, all decided by a seed: incidents, each followed by a recovery and a calm period.
//!
//! The box runs the shipped daemon (`process`). Only what is outside it is modelled: the clock (`time`), the disk,
//! the `network`, and the `cluster` with its `api_server`. `scenario` and `migration` decide what happens and what must follow, and
//! `invariants` checks what must hold at every moment.

mod api_server;
mod cluster;
mod csr;
mod files;
mod incident;
mod invariants;
mod migration;
mod network;
mod process;
mod scenario;
mod time;
mod trace;
mod world;

use std::time::Duration;

use fastrand::Rng;

use self::incident::{Hazard, YEAR, random_span};
pub use self::invariants::Violation;
use self::world::World;
use crate::fixtures::EPOCH;

/// How soon a box is valid after faults of network, server, power, disk or its own clock.
pub const RECOVERY: Duration = Duration::from_secs(30 * 60);
/// How soon after the cluster has denied requests, issued useless certificates or told the wrong time.
pub const RECOVERY_FROM_REFUSAL: Duration = Duration::from_secs(150 * 60);
/// How soon a box that is valid has checked in, has a Ready Node and has a fresh token file.
pub const FOLLOW_UP: Duration = Duration::from_secs(20 * 60);

/// A bug that is imitated from outside the daemon, by tampering with its inputs, to show that a check can fail.
///
/// `cargo xtask planted-bugs` plants bugs in the daemon's source instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Every proof of a new certificate succeeds.
    SkipsProof,
    DiskIgnoresSync,
    /// The pending key's file is gone at each start.
    ForgetsPendingKey,
    /// A renewal is requested after each renewal.
    RenewsInALoop,
    RenewsAtEveryStart,
    /// Replies carry the box's own time as their `Date`.
    TrustsWallClock,
    /// Each attempt is followed by news that the network has changed.
    NeverBacksOff,
    /// Once the box is enrolled, no token reaches the server.
    NeverSendsTheToken,
    /// No request with a certificate is ever answered with 401.
    HidesRejection,
}

/// What a run went through.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub incidents: u64,
    /// Incidents during which the box kept a Node or a token file.
    pub busy_incidents: u64,
    pub starts: u64,
    pub power_cuts: u64,
    /// Requests and failed connections.
    pub attempts: u64,
    pub promotions: u64,
    pub ca_changes: u64,
    /// The times that the box was off through one or more of those, and had to follow links.
    pub linked_ca_changes: u64,
    /// Changes of the API server's address.
    pub moves: u64,
    /// Restores of etcd.
    pub restores: u64,
    /// Incidents that ended with the box invalid, and with a way to a new certificate.
    pub recoveries: u64,
    /// Those of them in which it had a recovery key and no bootstrap token.
    pub recoveries_by_key: u64,
    pub slowest_recovery: Duration,
    pub slowest_recovery_from_refusal: Duration,
}

impl Stats {
    /// The totals of two runs.
    pub fn and(self, other: Self) -> Self {
        Self {
            incidents: self.incidents + other.incidents,
            busy_incidents: self.busy_incidents + other.busy_incidents,
            starts: self.starts + other.starts,
            power_cuts: self.power_cuts + other.power_cuts,
            attempts: self.attempts + other.attempts,
            promotions: self.promotions + other.promotions,
            ca_changes: self.ca_changes + other.ca_changes,
            linked_ca_changes: self.linked_ca_changes + other.linked_ca_changes,
            moves: self.moves + other.moves,
            restores: self.restores + other.restores,
            recoveries: self.recoveries + other.recoveries,
            recoveries_by_key: self.recoveries_by_key + other.recoveries_by_key,
            slowest_recovery: self.slowest_recovery.max(other.slowest_recovery),
            slowest_recovery_from_refusal: (self.slowest_recovery_from_refusal)
                .max(other.slowest_recovery_from_refusal),
        }
    }
}

/// Simulates ten years of one box. With `traces` it prints every event.
pub fn run(seed: u64, bug: Option<Bug>, traces: bool) -> Result<Stats, Violation> {
    let mut random = Rng::with_seed(seed);
    let mut world = World::new(random_span(YEAR * 2 / 3..YEAR * 3, &mut random), bug, random);
    if traces {
        trace::start(&world.time);
    }
    if bug == Some(Bug::DiskIgnoresSync) {
        world.disk.ignore_sync();
    }
    // Otherwise the first needless renewal would end the run, before there is a rate to check.
    world.checker.excuses_renewal = bug == Some(Bug::RenewsInALoop);
    world.supply_token();
    while world.now() < EPOCH + YEAR * 10 {
        let was_refused = world.incident()?;
        world.recover(was_refused)?;
        match world.random.u8(..16) {
            0 => world.return_on_a_slow_link()?,
            1 => world.renew_on_a_stuck_disk()?,
            _ => {}
        }
        world.calm()?;
    }
    Ok(world.stats)
}

/// How many requests and connections one box tries in a day in which a renewal is due and its server is useless.
///
/// The server either refuses connections or answers every request with an error, as the seed has it.
pub fn attempts_in_a_day_of_failures(seed: u64) -> Result<u64, Violation> {
    let mut world = World::new(YEAR, None, Rng::with_seed(seed));
    world.config.has_two_servers = false;
    world.supply_token();
    world.recover(false)?;
    world.fail_for_a_day(if seed.is_multiple_of(2) { Hazard::Outage } else { Hazard::Overloaded })
}

/// Enrols one box, and has it renew `times` times while some replies carry a wrong `Date`.
pub fn renewals_under_wrong_dates(seed: u64, times: usize) -> Result<(), Violation> {
    let mut world = World::new(YEAR, None, Rng::with_seed(seed));
    world.supply_token();
    world.recover(false)?;
    (0..times).try_for_each(|_| world.renew_under_wrong_dates())
}
