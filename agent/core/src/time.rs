//! A separate type for each of the three clocks, so that their readings cannot be mixed up.
//!
//! All count milliseconds, and all arithmetic saturates.

use core::ops::{Add, Sub};
use core::time::Duration;

use crate::limits;

/// Milliseconds since the box booted, suspend included. Retries and timeouts use it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BootTime(pub i64);

/// Unix time in milliseconds by the cluster's clock. Expiry and renewal use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterTime(pub i64);

/// Unix time in milliseconds by the box's own clock, which may be far off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub i64);

/// A reading of the box's boot clock and wall clock, taken at the same moment.
#[derive(Clone, Copy, Debug)]
pub struct LocalTime {
    pub boot: BootTime,
    pub wall: WallTime,
}

/// The present moment, as boot time and as the best estimate of the cluster's time.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub boot: BootTime,
    pub cluster: ClusterTime,
    /// Whether `cluster` was learned from the cluster, rather than guessed from the wall clock.
    pub confirmed: bool,
}

impl Now {
    /// Converts a cluster time to boot time. A time in the past gives the present.
    pub fn when(&self, time: ClusterTime) -> BootTime {
        self.boot + time.since(self.cluster)
    }

    /// Whether the cluster's time has been corrected since `earlier`, by more than a slow link explains.
    pub fn has_jumped_since(&self, earlier: Self) -> bool {
        let expected = earlier.cluster + self.boot.since(earlier.boot);
        self.cluster.since(expected).max(expected.since(self.cluster)) > limits::CLOCK_JUMP
    }
}

macro_rules! arithmetic {
    ($($clock:ident),*) => {$(
        impl $clock {
            /// Converts from whole seconds.
            pub const fn from_seconds(seconds: i64) -> Self {
                Self(seconds.saturating_mul(1000))
            }

            /// Converts to whole seconds, rounding down.
            pub const fn seconds(self) -> i64 {
                self.0.div_euclid(1000)
            }

            /// Returns the time elapsed since `earlier`, or zero if that is in fact later.
            pub fn since(self, earlier: Self) -> Duration {
                Duration::from_millis(self.0.saturating_sub(earlier.0).max(0).unsigned_abs())
            }
        }

        impl Add<Duration> for $clock {
            type Output = Self;

            fn add(self, span: Duration) -> Self {
                Self(self.0.saturating_add(millis(span)))
            }
        }

        impl Sub<Duration> for $clock {
            type Output = Self;

            fn sub(self, span: Duration) -> Self {
                Self(self.0.saturating_sub(millis(span)))
            }
        }
    )*};
}

arithmetic!(BootTime, ClusterTime, WallTime);

fn millis(span: Duration) -> i64 {
    i64::try_from(span.as_millis()).unwrap_or(i64::MAX)
}
