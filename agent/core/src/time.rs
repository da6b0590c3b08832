//! Three clocks, three types, all in milliseconds and all saturating.

use core::ops::{Add, Sub};
use core::time::Duration;

/// Time since the box booted, suspend included. It paces retries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct BootTime(pub i64);

/// Unix time as the cluster counts it. It decides renewal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClusterTime(pub i64);

/// Unix time as the box's own clock has it: a guess.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct WallTime(pub i64);

/// One reading of the box's two clocks.
#[derive(Clone, Copy, Debug)]
pub struct LocalTime {
    pub boot: BootTime,
    pub wall: WallTime,
}

/// The present, as decisions see it.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub boot: BootTime,
    pub cluster: ClusterTime,
    /// Whether `cluster` was learned from the cluster, rather than guessed from the wall clock.
    pub confirmed: bool,
}

impl Now {
    /// The boot time at which the cluster's clock reads `time`, or now if that has passed.
    pub fn when(&self, time: ClusterTime) -> BootTime {
        self.boot + time.since(self.cluster)
    }
}

macro_rules! arithmetic {
    ($($clock:ident),*) => {$(
        impl $clock {
            pub const fn from_seconds(seconds: i64) -> Self {
                Self(seconds.saturating_mul(1000))
            }

            pub const fn seconds(self) -> i64 {
                self.0.div_euclid(1000)
            }

            /// Zero if `earlier` is not earlier.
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
