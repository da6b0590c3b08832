//! What goes wrong. Each storm has a few hazards, so that none drowns the others out.

use std::ops::Range;
use std::time::Duration;

use Hazard::*;
use fastrand::Rng;
use keylet_core::time::ClusterTime;

pub const SECOND: Duration = Duration::from_secs(1);
pub const MINUTE: Duration = Duration::from_secs(60);
pub const HOUR: Duration = Duration::from_secs(3600);
pub const DAY: Duration = Duration::from_secs(86_400);
pub const YEAR: Duration = Duration::from_secs(365 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    Outage,
    LostRequests,
    LostReplies,
    ServerErrors,
    Throttling,
    /// Every credential gets 401.
    Unauthorized,
    SlowApproval,
    SlowSigner,
    BrokenWatches,
    SilentWatches,
    ShortLives,
    PowerCuts,
    PoweredOff,
    Suspends,
    ClockSteps,
    Reloads,
    LinkFlaps,
    Rotations,
    /// The cluster forgets its CSRs and its client CA.
    Rebuild,
    Denial,
    EagerCleaner,
    /// The signer's CA ends with the storm.
    EndingCa,
    /// New certificates get 401, for good.
    WrongSigner,
    /// New certificates break the TLS handshake, for good.
    UnusableCertificates,
    /// Replies carry a `Date` that is ahead.
    WrongDate,
    DiskFaults,
    CrashLoop,
}

/// These may last longer than a certificate.
#[rustfmt::skip]
const LASTING: [Hazard; 19] = [
    Outage, LostRequests, LostReplies, ServerErrors, Throttling, Unauthorized, SlowApproval, SlowSigner,
    BrokenWatches, SilentWatches, ShortLives, PowerCuts, PoweredOff, Suspends, ClockSteps, Reloads,
    LinkFlaps, Rotations, Rebuild,
];

/// These make the store work at every retry, so they end within hours.
const BRIEF: [Hazard; 8] =
    [Denial, EagerCleaner, EndingCa, WrongSigner, UnusableCertificates, WrongDate, DiskFaults, CrashLoop];

#[derive(Clone, Debug)]
pub struct Weather {
    pub hazards: Vec<Hazard>,
    pub end: ClusterTime,
}

impl Weather {
    pub fn calm() -> Self {
        Self { hazards: Vec::new(), end: ClusterTime(0) }
    }

    pub fn storm(start: ClusterTime, lifetime: Duration, random: &mut Rng) -> Self {
        let (choice, length) = match random.u8(..10) {
            0 => (LASTING.to_vec(), lifetime / 4..lifetime * 3 / 2),
            1 | 2 => (LASTING.to_vec(), HOUR..DAY * 60),
            _ => ([&LASTING[..], &BRIEF].concat(), SECOND * 5..HOUR * 4),
        };
        let count = random.usize(1..=5);
        Self { hazards: random.choose_multiple(choice, count), end: start + span(length, random) }
    }

    pub fn has(&self, hazard: Hazard) -> bool {
        self.hazards.contains(&hazard)
    }

    pub fn has_any(&self, hazards: &[Hazard]) -> bool {
        hazards.iter().any(|hazard| self.has(*hazard))
    }

    /// Whether `hazard` is about, and hits this time.
    pub fn strikes(&self, hazard: Hazard, random: &mut Rng) -> bool {
        self.has(hazard) && random.u8(..3) > 0
    }
}

/// Every order of magnitude is about as likely. Whole numbers only, so a seed is the same on any machine.
pub fn span(range: Range<Duration>, random: &mut Rng) -> Duration {
    let [least, most] = [range.start, range.end].map(|end| (end.as_millis() as u64).max(1));
    let low = least << random.u32(..=(most / least).max(1).ilog2());
    Duration::from_millis(random.u64(low..=most.clamp(low, low * 2)))
}
