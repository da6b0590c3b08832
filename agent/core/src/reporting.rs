//! When the cluster is told something: at an interval, on change, and never too often.

use core::time::Duration;

use crate::backoff::Backoff;
use crate::limits;
use crate::protocol::Failure;
use crate::time::BootTime;

/// The pace of one recurring report. The first is due at once.
#[derive(Clone, Debug)]
pub struct ReportSchedule {
    due: BootTime,
    /// Not even a change brings a report forward past this.
    earliest: BootTime,
    backoff: Backoff,
    jitter: Backoff,
}

impl ReportSchedule {
    pub fn new(seed: u64) -> Self {
        let (backoff, jitter) = (Backoff::new(limits::RETRY_FIRST, seed), Backoff::new(Duration::MAX, !seed));
        Self { due: BootTime(0), earliest: BootTime(0), backoff, jitter }
    }

    pub fn due(&self) -> BootTime {
        self.due.max(self.earliest)
    }

    /// There is news, or what failed may work now.
    pub fn hurry(&mut self) {
        self.due = BootTime(0);
    }

    /// The next comes 5-10 % after `interval`, so that boxes which started together drift apart.
    pub fn succeeded(&mut self, now: BootTime, interval: Duration) {
        self.backoff.reset();
        self.earliest = now + limits::REPORT_GAP.min(interval);
        self.due = now + interval + self.jitter.next_delay(interval / 10);
    }

    /// As [`Self::succeeded`], but the next comes anywhere within `interval`. Boxes that start or return
    /// together would otherwise stay in step for many rounds, and all meet the next outage in one second.
    pub fn succeeded_afresh(&mut self, now: BootTime, interval: Duration) {
        self.succeeded(now, interval);
        let span = (now + interval).since(self.earliest);
        // The delay is between one span and two.
        self.due = self.earliest + self.jitter.next_delay(span.saturating_mul(2)).saturating_sub(span);
    }

    /// A refusal is not a blip, and is retried at `interval` in the end. Anything else at `retry_max`.
    pub fn failed(&mut self, now: BootTime, failure: Failure, retry_max: Duration, interval: Duration) {
        let (is_refusal, asked) = match failure {
            Failure::Status { code, retry_after } => (matches!(code, 400 | 403 | 422), retry_after),
            _ => (false, None),
        };
        self.earliest =
            now + asked.unwrap_or(limits::RETRY_FIRST).clamp(limits::RETRY_GAP, limits::RETRY_AFTER_MAX);
        self.due =
            now + self.backoff.next_delay(if is_refusal { interval.max(retry_max) } else { retry_max });
    }
}

/// Lets a burst of Events through, and then one now and then.
#[derive(Clone, Debug, Default)]
pub struct RateLimiter {
    /// When all that has been spent is earned back.
    full_at: BootTime,
}

impl RateLimiter {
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
    fn news_brings_a_report_forward_but_not_past_the_gap() {
        let (mut pace, now) = (ReportSchedule::new(1), BootTime::from_seconds(100));
        pace.succeeded(now, HOUR);
        assert!((now + HOUR..=now + HOUR + HOUR / 10).contains(&pace.due()));
        pace.hurry();
        assert_eq!(pace.due(), now + limits::REPORT_GAP);
    }

    #[test]
    fn boxes_that_return_together_fill_the_whole_interval() {
        let mut per_second = [0; 15];
        for seed in 0..1300u64 {
            let mut pace = ReportSchedule::new(seed.wrapping_mul(0x9e37_79b9_7f4a_7c15));
            pace.succeeded_afresh(BootTime(0), Duration::from_secs(15));
            per_second[pace.due().seconds() as usize] += 1;
        }
        let after_the_gap = &per_second[limits::REPORT_GAP.as_secs() as usize..];
        assert!(after_the_gap.iter().all(|boxes| (60..140).contains(boxes)), "{per_second:?}");
    }

    #[test]
    fn a_refusal_backs_off_further_than_an_outage() {
        let wait_after_many = |failure| {
            let mut pace = ReportSchedule::new(1);
            (0..30).for_each(|_| pace.failed(BootTime(0), failure, Duration::from_secs(6), HOUR));
            pace.due().seconds()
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
        let mut allowance = RateLimiter::default();
        let passed = (0..=3600).filter(|second| allowance.take(BootTime::from_seconds(*second))).count();
        assert_eq!(passed, 10 + 12);
    }
}
