//! When a certificate is renewed. The moment depends on stored facts alone, so a restart cannot move it.

use core::time::Duration;

use crate::limits;
use crate::time::ClusterTime;

/// What decisions need to know of a certificate.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: ClusterTime,
    pub not_after: ClusterTime,
    /// When the box received it. `not_before` will not do: signers date that back.
    pub issued_at: ClusterTime,
    /// Its place in the fleet's renewal window: any bits of a hash of the certificate.
    pub spread: u16,
    /// It ends when its predecessor did, which means that the signer's CA ends then.
    pub capped: bool,
}

impl Validity {
    /// The term of a certificate that was received at `received`, to succeed `previous`.
    pub fn received(self, received: ClusterTime, previous: Option<&Validity>) -> Self {
        let capped = previous.is_some_and(|previous| {
            previous.not_after == self.not_after
                && (previous.capped || self.not_before.since(previous.not_before) > Duration::from_secs(1))
        });
        Self { issued_at: received.min(self.not_after), capped, ..self }
    }

    /// The term of a certificate of which only the dates are known, such as one that a kubelet fetched.
    pub fn from_dates(not_before: ClusterTime, not_after: ClusterTime, spread: u16) -> Self {
        let issued_at = Some(not_before + limits::SIGNER_BACKDATE).filter(|time| *time < not_after);
        Self { not_before, not_after, issued_at: issued_at.unwrap_or(not_before), spread, capped: false }
    }

    pub fn has_ended(&self, now: ClusterTime) -> bool {
        now >= self.not_after
    }

    pub fn renew_at(&self, after: RenewAfter) -> ClusterTime {
        let life = self.not_after.since(self.issued_at);
        let (half, last_call) = (life / 2, life / 100 * 95);
        let start = match after.0 {
            Rule::Percent(percent) => life / 100 * u32::from(percent),
            Rule::Span(span) if span <= life / 10 * 9 => span,
            // The signer granted less than the operator counted on.
            Rule::Span(_) => half,
        };
        // Each renewal under an ending CA is shorter than the last. Halving bounds their number.
        let start = if self.capped { start.max(half) } else { start };
        let window = (start / 5).min(last_call.saturating_sub(start));
        let wait = start + window / 65536 * u32::from(self.spread);
        self.issued_at + wait.max(limits::RENEWAL_GAP)
    }
}

/// A service-account token is renewed as the kubelet does it: at 80 % of its life, or when a day old.
pub fn token_renewal(issued: ClusterTime, ends: ClusterTime) -> ClusterTime {
    issued + (ends.since(issued) / 5 * 4).min(Duration::from_secs(24 * 3600))
}

/// From when a request that is still waiting is a failure: a tenth into the time for renewal, or ten minutes if less.
pub fn overdue(renew_at: ClusterTime, ends: ClusterTime) -> ClusterTime {
    renew_at + (ends.since(renew_at) / 10).min(Duration::from_secs(600))
}

/// From when a certificate is expiring soon: with a third of its time for renewal left, or two weeks if less.
pub fn expiry_warning(renew_at: ClusterTime, ends: ClusterTime) -> ClusterTime {
    ends - (ends.since(renew_at) / 3).min(Duration::from_secs(14 * 24 * 3600))
}

/// Where the renewal window opens. It is a fifth as long again: 50 % gives 50-60 %.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RenewAfter(Rule);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Percent(u8),
    Span(Duration),
}

impl RenewAfter {
    /// From 1 to 90: any later leaves no time for an outage.
    pub fn percent(percent: u8) -> Option<Self> {
        (1..=90).contains(&percent).then_some(Self(Rule::Percent(percent)))
    }

    pub fn span(span: Duration) -> Option<Self> {
        (!span.is_zero()).then_some(Self(Rule::Span(span)))
    }
}

impl Default for RenewAfter {
    fn default() -> Self {
        Self(Rule::Percent(50))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn validity(issued: i64, end: i64, spread: u16) -> Validity {
        Validity::from_dates(ClusterTime::from_seconds(issued - 300), ClusterTime::from_seconds(end), spread)
    }

    fn window(life: i64, after: RenewAfter) -> (i64, i64) {
        (
            validity(0, life, 0).renew_at(after).seconds(),
            validity(0, life, u16::MAX).renew_at(after).seconds(),
        )
    }

    #[test]
    fn the_window_is_counted_from_the_issue_and_not_from_the_backdated_start() {
        assert_eq!(window(1000, RenewAfter::default()), (500, 599));
        assert_eq!(window(20, RenewAfter::default()), (10, 11));
        assert_eq!(window(1000, RenewAfter::percent(90).unwrap()), (900, 949));
    }

    #[test]
    fn a_duration_that_does_not_fit_the_lifetime_gives_way_to_the_default() {
        let after = RenewAfter::span(Duration::from_secs(100)).unwrap();
        assert_eq!(window(1000, after), (100, 119));
        assert_eq!(window(100, after), (50, 59));
    }

    #[test]
    fn a_tiny_lifetime_waits_for_the_gap() {
        assert_eq!(window(1, RenewAfter::default()), (5, 5));
    }

    #[test]
    fn an_ending_ca_costs_few_renewals_however_eager_the_setting() {
        let (end, eager) = (365 * 86_400, RenewAfter::percent(1).unwrap());
        let (mut current, mut renewals) = (validity(0, end, 0), 0);
        while !current.has_ended(current.renew_at(eager)) {
            let now = current.renew_at(eager);
            current = validity(now.seconds(), end, 0).received(now, Some(&current));
            renewals += 1;
        }
        assert!(current.capped && renewals < 25, "{renewals} renewals");
    }

    #[test]
    fn two_renewals_within_a_second_do_not_look_like_an_ending_ca() {
        let first = validity(0, 1000, 0);
        assert!(!first.received(first.issued_at, Some(&first)).capped);
    }

    #[test]
    fn tokens_renew_and_warnings_come_at_a_share_of_the_life_up_to_a_cap() {
        let (at, day) = (ClusterTime::from_seconds, 24 * 3600);
        assert_eq!(token_renewal(at(100), at(700)), at(580));
        assert_eq!(token_renewal(at(0), at(30 * day)), at(day));
        assert_eq!(token_renewal(at(100), at(0)), at(100));
        assert_eq!((overdue(at(30), at(60)), overdue(at(0), at(day))), (at(33), at(600)));
        assert_eq!(expiry_warning(at(30), at(60)), at(50));
        assert_eq!(expiry_warning(at(180 * day), at(365 * day)), at(351 * day));
    }

    #[test]
    fn percentages_are_bounded() {
        assert_eq!([0, 1, 90, 91].map(|p| RenewAfter::percent(p).is_some()), [false, true, true, false]);
    }
}
