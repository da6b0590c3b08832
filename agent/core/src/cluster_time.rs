//! An estimate of the cluster's time, for a box whose own clock may be wrong.
//!
//! Once learned from a server, the time is carried forward on the boot clock, so a step of the wall clock
//! changes nothing. Only the *floor*, a lower bound on the time, is kept across restarts.

use core::time::Duration;

use crate::limits;
use crate::time::{BootTime, ClusterTime, LocalTime, Now};

/// How far a `Date` header may lag on a quick link: it is truncated to the second, and takes a while to arrive.
const DATE_ERROR: Duration = Duration::from_secs(2);

/// Converts readings of the local clocks into the cluster's time, which it learns from the API server.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClusterClock {
    floor: Option<ClusterTime>,
    sync_point: Option<SyncPoint>,
}

/// The cluster's time at one known moment of the boot clock.
#[derive(Clone, Copy, Debug)]
struct SyncPoint {
    boot: BootTime,
    cluster: ClusterTime,
    /// Whether it came from a `Date` header, which is more exact than a certificate's dates.
    from_date: bool,
}

impl ClusterClock {
    /// Returns the present time. Until it has been learned, it is the later of the wall clock and the floor.
    pub fn now(&self, local: LocalTime) -> Now {
        let wall = ClusterTime(local.wall.0);
        let cluster = match self.sync_point {
            Some(sync_point) => sync_point.cluster + local.boot.since(sync_point.boot),
            None => self.floor.map_or(wall, |floor| floor.max(wall)),
        };
        Now { boot: local.boot, cluster, confirmed: self.sync_point.is_some() }
    }

    /// Returns the lower bound on the time: the `notBefore` of the last certificate that was proven to work.
    pub fn floor(&self) -> Option<ClusterTime> {
        self.floor
    }

    /// Sets the lower bound on the time. It may move back, since the cluster's clock can have been wrong too.
    pub fn set_floor(&mut self, floor: Option<ClusterTime>) {
        self.floor = floor;
    }

    /// Learns the time from the `Date` header of a verified server's reply, which may have been under way for `delay`.
    pub fn observe_date(&mut self, local: LocalTime, date: ClusterTime, delay: Duration) {
        // Keep an estimate that agrees with `date`: it is more precise, and deadlines then do not shift.
        let estimate = self.now(local).cluster;
        let cluster = if (date..date + DATE_ERROR + delay).contains(&estimate) {
            estimate
        } else {
            date + Duration::from_millis(500)
        };
        self.sync_point = Some(SyncPoint { boot: local.boot, cluster, from_date: true });
    }

    /// Learns the time from a certificate that was just issued, for servers that send no `Date`.
    pub fn observe_issued(&mut self, local: LocalTime, not_before: ClusterTime, not_after: ClusterTime) {
        if self.sync_point.is_some_and(|sync_point| sync_point.from_date) {
            return;
        }
        let estimate = self.now(local).cluster;
        let issued = Some(not_before + limits::SIGNER_BACKDATE).filter(|time| *time < not_after);
        let cluster =
            issued.unwrap_or(if estimate < not_after { estimate.max(not_before) } else { not_before });
        self.sync_point = Some(SyncPoint { boot: local.boot, cluster, from_date: false });
    }

    /// Returns the time at which to verify a server's chain whose latest `notBefore` is `chain_start`.
    ///
    /// A chain that is not yet valid shows only that the local clock is behind, so it is verified in full at
    /// its own start. The time is never moved back to suit a chain: one that expired before the floor fails.
    ///
    /// A learned time that is too far ahead makes the server's certificate look expired, and then no reply
    /// can correct it. So once the learned time is old, it rejects no chain that a restart would accept.
    pub fn verification_time(&self, local: LocalTime, chain_start: ClusterTime) -> ClusterTime {
        let mut now = self.now(local).cluster;
        if self.sync_point.is_some_and(|sync_point| local.boot.since(sync_point.boot) >= limits::TIME_RECHECK)
        {
            now = now.min(ClusterTime(local.wall.0));
        }
        self.floor.map_or(now, |floor| floor.max(now)).max(chain_start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::time::WallTime;

    const fn local(boot: i64, wall: i64) -> LocalTime {
        LocalTime { boot: BootTime::from_seconds(boot), wall: WallTime::from_seconds(wall) }
    }

    const fn at(seconds: i64) -> ClusterTime {
        ClusterTime::from_seconds(seconds)
    }

    #[test]
    fn guesses_from_the_wall_clock_but_not_below_the_floor() {
        let mut clock = ClusterClock::default();
        clock.set_floor(Some(at(5000)));
        assert_eq!(clock.now(local(1, 10)).cluster, at(5000));
        assert_eq!(clock.now(local(1, 9000)).cluster, at(9000));
        assert!(!clock.now(local(1, 9000)).confirmed);
    }

    #[test]
    fn a_learned_time_ignores_steps_of_the_wall_clock() {
        let mut clock = ClusterClock::default();
        clock.observe_date(local(10, 0), at(7000), Duration::ZERO);
        for wall in [0, 7100, 9_000_000_000] {
            assert_eq!(clock.now(local(110, wall)).cluster.seconds(), 7100);
        }
        assert_eq!(clock.floor(), None);
    }

    #[test]
    fn a_reply_that_was_slow_to_arrive_does_not_set_the_time_back() {
        for (delay, expected) in [(20, 7020), (1, 7000)] {
            let mut clock = ClusterClock::default();
            clock.observe_date(local(0, 0), at(7000), Duration::ZERO);
            clock.observe_date(local(20, 0), at(7000), Duration::from_secs(delay));
            assert_eq!(clock.now(local(20, 0)).cluster.seconds(), expected);
        }
    }

    #[test]
    fn a_certificate_gives_the_time_only_without_a_date() {
        let mut clock = ClusterClock::default();
        clock.observe_issued(local(0, 999_999), at(1000), at(5000));
        assert_eq!(clock.now(local(0, 999_999)).cluster, at(1300));
        clock.observe_date(local(0, 0), at(2000), Duration::ZERO);
        clock.observe_issued(local(0, 0), at(1000), at(5000));
        assert_eq!(clock.now(local(0, 0)).cluster.seconds(), 2000);
    }

    #[test]
    fn verification_moves_forward_to_a_chain_but_never_below_the_floor() {
        let mut clock = ClusterClock::default();
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(100));
        clock.set_floor(Some(at(500)));
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(500));
        clock.observe_date(local(0, 0), at(200), Duration::ZERO);
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(500));
    }
}
