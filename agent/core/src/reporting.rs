//! The timing of what a box sends to the cluster: check-ins, heartbeats and Events.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::limits;
use crate::protocol::Failure;
use crate::time::BootTime;

/// Decides when one recurring report is next sent: at an interval, on a change, or as a retry.
#[derive(Clone, Debug)]
pub struct ReportSchedule {
    due: BootTime,
    /// No report is sent before this, even after a change.
    earliest: BootTime,
    backoff: Backoff,
    jitter: Backoff,
}

impl ReportSchedule {
    /// Creates a schedule whose first report is due at once. `seed` makes the jitter differ between boxes.
    pub fn new(seed: u64) -> Self {
        let (backoff, jitter) = (Backoff::new(limits::RETRY_FIRST, seed), Backoff::new(Duration::MAX, !seed));
        Self { due: BootTime(0), earliest: BootTime(0), backoff, jitter }
    }

    /// Returns when the next report is to be sent.
    pub fn due(&self) -> BootTime {
        self.due.max(self.earliest)
    }

    /// Makes the next report due as early as allowed, because its content changed or a retry may now succeed.
    pub fn make_due(&mut self) {
        self.due = BootTime(0);
    }

    /// Records a success. The next report is due after `interval` plus 5-10 %, so that boxes which started
    /// together drift apart.
    pub fn succeeded(&mut self, now: BootTime, interval: Duration) {
        self.backoff.reset();
        self.earliest = now + limits::REPORT_GAP.min(interval);
        self.due = now + interval + self.jitter.next_delay(interval / 10);
    }

    /// Records the first success after a start or an outage. The next report is due at a random point within
    /// `interval`.
    ///
    /// Boxes that start or reconnect together would otherwise stay synchronised for many rounds, and all meet
    /// the next outage in the same second.
    pub fn succeeded_after_outage(&mut self, now: BootTime, interval: Duration) {
        self.succeeded(now, interval);
        let span = (now + interval).since(self.earliest);
        // The delay is between one span and two.
        self.due = self.earliest + self.jitter.next_delay(span.saturating_mul(2)).saturating_sub(span);
    }

    /// Records a failure, and backs off up to `retry_max`. A refusal (400, 403 or 422) is unlikely to pass
    /// soon, so it backs off up to `interval`.
    pub fn failed(&mut self, now: BootTime, failure: Failure, retry_max: Duration, interval: Duration) {
        let (is_refusal, retry_after) = match failure {
            Failure::Status { code, retry_after } => (matches!(code, 400 | 403 | 422), retry_after),
            _ => (false, None),
        };
        self.earliest = now
            + retry_after.unwrap_or(limits::RETRY_FIRST).clamp(limits::RETRY_MIN, limits::RETRY_AFTER_MAX);
        self.due =
            now + self.backoff.next_delay(if is_refusal { interval.max(retry_max) } else { retry_max });
    }
}

/// The longest wait before a heartbeat is retried, when heartbeats have failed for `outage`.
pub fn heartbeat_retry_max(outage: Duration) -> Duration {
    (outage / limits::HEARTBEAT_RETRY_DIVISOR).clamp(limits::HEARTBEAT_RETRY_MAX, limits::RETRY_MAX)
}

/// A token bucket for Kubernetes Events: it allows a burst, and then a slow steady rate.
#[derive(Clone, Debug, Default)]
pub struct RateLimiter {
    /// When the bucket will be full again.
    full_at: BootTime,
}

impl RateLimiter {
    /// Takes one token, and returns whether there was one.
    pub fn take(&mut self, now: BootTime) -> bool {
        let after = self.full_at.max(now) + limits::EVENT_GAP;
        let is_allowed = after.since(now) <= limits::EVENT_GAP * limits::EVENT_BURST;
        if is_allowed {
            self.full_at = after;
        }
        is_allowed
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[test]
    fn a_change_brings_a_report_forward_but_keeps_the_minimum_gap() {
        let (mut schedule, now) = (ReportSchedule::new(1), BootTime::from_seconds(100));
        schedule.succeeded(now, HOUR);
        assert!((now + HOUR..=now + HOUR + HOUR / 10).contains(&schedule.due()));
        schedule.make_due();
        assert_eq!(schedule.due(), now + limits::REPORT_GAP);
    }

    #[test]
    fn boxes_that_return_together_fill_the_whole_interval() {
        let mut per_second = [0; 15];
        for seed in 0..1300u64 {
            let mut schedule = ReportSchedule::new(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            schedule.succeeded_after_outage(BootTime(0), Duration::from_secs(15));
            per_second[schedule.due().seconds() as usize] += 1;
        }
        let after_the_gap = &per_second[limits::REPORT_GAP.as_secs() as usize..];
        assert!(after_the_gap.iter().all(|boxes| (60..140).contains(boxes)), "{per_second:?}");
    }

    #[test]
    fn a_refusal_backs_off_further_than_an_outage() {
        let wait_after_many = |failure| {
            let mut schedule = ReportSchedule::new(1);
            (0..30).for_each(|_| schedule.failed(BootTime(0), failure, Duration::from_secs(6), HOUR));
            schedule.due().seconds()
        };
        assert!(wait_after_many(Failure::Network) <= 6);
        assert!(wait_after_many(Failure::status(403)) >= 1800);
        assert_eq!(
            wait_after_many(Failure::Status { code: 429, retry_after: Some(Duration::from_secs(60)) }),
            60
        );
    }

    #[test]
    fn events_get_a_burst_and_then_a_trickle() {
        let mut limiter = RateLimiter::default();
        let passed = (0..=3600).filter(|second| limiter.take(BootTime::from_seconds(*second))).count();
        assert_eq!(passed, 10 + 12);
    }
}
