//! Incidents: periods in which a few things go wrong together. Only a few, so that none hides the others.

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

/// One thing that can go wrong during an incident.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hazard {
    Outage,
    /// One of two API servers goes down, and stays down until the next incident.
    ServerDown,
    /// The cluster publishes only a CA that does not verify its servers.
    WrongCaPublished,
    /// A round trip of 3 s at 2 KB/s, with loss.
    SlowLink,
    LostRequests,
    LostReplies,
    ServerErrors,
    /// Every request gets 503.
    Overloaded,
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
    /// The signer's CA ends with the incident.
    EndingCa,
    /// New certificates get 401, for good.
    WrongSigner,
    /// New certificates break the TLS handshake, for good.
    UnusableCertificates,
    /// Replies carry a `Date` that is ahead.
    WrongDate,
    DiskFaults,
    /// Calls to the disk do not return until the incident ends.
    StuckDisk,
    CrashLoop,
}

/// These may last longer than a certificate.
#[rustfmt::skip]
const LASTING: [Hazard; 22] = [
    Outage, LostRequests, LostReplies, ServerErrors, Throttling, Unauthorized, SlowApproval, SlowSigner,
    BrokenWatches, SilentWatches, ShortLives, PowerCuts, PoweredOff, Suspends, ClockSteps, Reloads,
    LinkFlaps, Rotations, Rebuild, ServerDown, WrongCaPublished, SlowLink,
];

/// These make the store work at every retry, so they end within hours.
const BRIEF: [Hazard; 9] = [
    Denial,
    EagerCleaner,
    EndingCa,
    WrongSigner,
    UnusableCertificates,
    WrongDate,
    DiskFaults,
    StuckDisk,
    CrashLoop,
];

/// The hazards that are active, and when they end.
#[derive(Clone, Debug)]
pub struct Incident {
    pub hazards: Vec<Hazard>,
    pub end: ClusterTime,
}

impl Incident {
    pub fn none() -> Self {
        Self { hazards: Vec::new(), end: ClusterTime(0) }
    }

    pub fn random(start: ClusterTime, lifetime: Duration, random: &mut Rng) -> Self {
        let (choice, length) = match random.u8(..10) {
            0 => (LASTING.to_vec(), lifetime / 4..lifetime * 3 / 2),
            1 | 2 => (LASTING.to_vec(), HOUR..DAY * 60),
            _ => ([&LASTING[..], &BRIEF].concat(), SECOND * 5..HOUR * 4),
        };
        let count = random.usize(1..=5);
        Self { hazards: random.choose_multiple(choice, count), end: start + random_span(length, random) }
    }

    pub fn has(&self, hazard: Hazard) -> bool {
        self.hazards.contains(&hazard)
    }

    pub fn has_any(&self, hazards: &[Hazard]) -> bool {
        hazards.iter().any(|hazard| self.has(*hazard))
    }

    /// Whether `hazard` is active, and affects this one operation.
    pub fn hits(&self, hazard: Hazard, random: &mut Rng) -> bool {
        self.has(hazard) && random.u8(..3) > 0
    }
}

/// A duration in `range`, with every order of magnitude about as likely. It uses no floats, so any machine agrees.
pub fn random_span(range: Range<Duration>, random: &mut Rng) -> Duration {
    let [least, most] = [range.start, range.end].map(|end| (end.as_millis() as u64).max(1));
    let low = least << random.u32(..=(most / least).max(1).ilog2());
    Duration::from_millis(random.u64(low..=most.clamp(low, low * 2)))
}
