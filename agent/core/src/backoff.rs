//! Capped, jittered exponential back-off.

use core::time::Duration;

/// A generator of retry delays that double after each failure, up to a cap, with random jitter.
#[derive(Clone, Debug)]
pub struct Backoff {
    first: Duration,
    failures: u32,
    random: u64,
}

impl Backoff {
    /// Starts with delays of up to `first`. `seed` must differ between boxes, or a whole fleet retries at
    /// once.
    pub fn new(first: Duration, seed: u64) -> Self {
        Self { first, failures: 0, random: seed }
    }

    /// Returns the delay after one more failure: between 50 and 100 % of a span that doubles up to `cap`.
    pub fn next_delay(&mut self, cap: Duration) -> Duration {
        let span = self.first.saturating_mul(1 << self.failures.min(24)).min(cap);
        // Stop counting at the cap. Otherwise the delay would jump when a low cap is later raised.
        self.failures = self.failures.saturating_add(u32::from(span < cap));
        // Knuth's 64-bit linear congruential generator, whose top bits are ample for jitter.
        self.random =
            self.random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        span / 2 + span / 2048 * (self.random >> 54) as u32
    }

    /// Returns to the first delay, as after a success.
    pub fn reset(&mut self) {
        self.failures = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    #[test]
    fn doubles_up_to_the_cap_and_starts_over_after_a_reset() {
        let mut backoff = Backoff::new(SECOND, 7);
        for span in [1, 2, 4, 8].into_iter().chain([10; 100]) {
            let delay = backoff.next_delay(SECOND * 10);
            assert!((SECOND * span / 2..=SECOND * span).contains(&delay), "{delay:?} for {span}");
        }
        backoff.reset();
        assert!(backoff.next_delay(SECOND * 10) <= SECOND);
    }

    #[test]
    fn boxes_do_not_retry_in_step() {
        let delays: std::collections::HashSet<_> =
            (0..100).map(|seed| Backoff::new(SECOND, seed).next_delay(SECOND)).collect();
        assert!(delays.len() > 80);
    }
}
