//! What the box knows of the cluster's time.
//!
//! Once learned, the time is carried forward on the boot clock, so a step of the wall clock changes
//! nothing. Only the floor outlives the process.

use core::time::Duration;

use crate::limits;
use crate::time::{BootTime, ClusterTime, LocalTime, Now};

/// `Date` is cut to the second and takes a while to arrive.
const DATE_ERROR: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, Default)]
pub struct ClusterClock {
    floor: Option<ClusterTime>,
    anchor: Option<Anchor>,
}

#[derive(Clone, Copy, Debug)]
struct Anchor {
    boot: BootTime,
    cluster: ClusterTime,
    from_date: bool,
}

impl ClusterClock {
    pub fn now(&self, local: LocalTime) -> Now {
        let wall = ClusterTime(local.wall.0);
        let cluster = match self.anchor {
            Some(anchor) => anchor.cluster + local.boot.since(anchor.boot),
            None => self.floor.map_or(wall, |floor| floor.max(wall)),
        };
        Now { boot: local.boot, cluster, confirmed: self.anchor.is_some() }
    }

    /// The start of the last proven certificate. It is no earlier than that.
    pub fn floor(&self) -> Option<ClusterTime> {
        self.floor
    }

    /// A later certificate may lower the floor: a cluster's clock can have been wrong too.
    pub fn set_floor(&mut self, floor: Option<ClusterTime>) {
        self.floor = floor;
    }

    /// Takes the `Date` of a reply from a verified server.
    pub fn observe_date(&mut self, local: LocalTime, date: ClusterTime) {
        // An estimate that agrees with `date` is the finer of the two, and keeps deadlines still.
        let estimate = self.now(local).cluster;
        let cluster = if (date..date + DATE_ERROR).contains(&estimate) {
            estimate
        } else {
            date + Duration::from_millis(500)
        };
        self.anchor = Some(Anchor { boot: local.boot, cluster, from_date: true });
    }

    /// Takes the dates of a certificate that was just issued, for servers that send no `Date`.
    pub fn observe_issued(&mut self, local: LocalTime, not_before: ClusterTime, not_after: ClusterTime) {
        if self.anchor.is_some_and(|anchor| anchor.from_date) {
            return;
        }
        let estimate = self.now(local).cluster;
        let issued = Some(not_before + limits::SIGNER_BACKDATE).filter(|time| *time < not_after);
        let cluster =
            issued.unwrap_or(if estimate < not_after { estimate.max(not_before) } else { not_before });
        self.anchor = Some(Anchor { boot: local.boot, cluster, from_date: false });
    }

    /// The time at which to verify a server's chain whose latest `notBefore` is `chain_start`.
    ///
    /// A chain that starts in our future shows only that our clock is behind, so it is verified in full
    /// at its own start. Time never goes back for a chain: one that ended before the floor fails.
    ///
    /// A learned time that is ahead makes the server's certificate look ended, and then no reply can
    /// correct it. So once it is stale, it refuses no chain that a restart would accept.
    pub fn verification_time(&self, local: LocalTime, chain_start: ClusterTime) -> ClusterTime {
        let mut now = self.now(local).cluster;
        if self.anchor.is_some_and(|anchor| local.boot.since(anchor.boot) >= limits::STRANDED_CHECK) {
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
        clock.observe_date(local(10, 0), at(7000));
        for wall in [0, 7100, 9_000_000_000] {
            assert_eq!(clock.now(local(110, wall)).cluster.seconds(), 7100);
        }
        assert_eq!(clock.floor(), None);
    }

    #[test]
    fn a_certificate_gives_the_time_only_without_a_date() {
        let mut clock = ClusterClock::default();
        clock.observe_issued(local(0, 999_999), at(1000), at(5000));
        assert_eq!(clock.now(local(0, 999_999)).cluster, at(1300));
        clock.observe_date(local(0, 0), at(2000));
        clock.observe_issued(local(0, 0), at(1000), at(5000));
        assert_eq!(clock.now(local(0, 0)).cluster.seconds(), 2000);
    }

    #[test]
    fn verification_moves_forward_to_a_chain_but_never_below_the_floor() {
        let mut clock = ClusterClock::default();
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(100));
        clock.set_floor(Some(at(500)));
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(500));
        clock.observe_date(local(0, 0), at(200));
        assert_eq!(clock.verification_time(local(0, 0), at(100)), at(500));
    }
}
