//! When certificates and tokens are renewed, and when a late renewal is reported.
//!
//! The times depend only on stored facts, so a restart cannot move them.

use core::time::Duration;

use crate::limits;
use crate::time::ClusterTime;

/// A certificate's validity period, with the other facts that decide when it is renewed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Validity {
    pub not_before: ClusterTime,
    pub not_after: ClusterTime,
    /// When the box received the certificate. `not_before` is no substitute, because signers backdate it.
    pub issued_at: ClusterTime,
    /// The certificate's position in the renewal window, which spreads a fleet's renewals. Taken from its
    /// hash.
    pub spread: u16,
    /// Whether it expires when its predecessor did, which means that the signer's CA expires then.
    pub capped: bool,
}

impl Validity {
    /// Returns this validity for a certificate that arrived at `received` to replace `previous`.
    pub fn received(self, received: ClusterTime, previous: Option<&Validity>) -> Self {
        let capped = previous.is_some_and(|previous| {
            previous.not_after == self.not_after
                && (previous.capped || self.not_before.since(previous.not_before) > Duration::from_secs(1))
        });
        Self { issued_at: received.min(self.not_after), capped, ..self }
    }

    /// Estimates the validity of a certificate of which only the dates are known, such as one from a kubelet.
    pub fn from_dates(not_before: ClusterTime, not_after: ClusterTime, spread: u16) -> Self {
        let issued_at = Some(not_before + limits::SIGNER_BACKDATE).filter(|time| *time < not_after);
        Self { not_before, not_after, issued_at: issued_at.unwrap_or(not_before), spread, capped: false }
    }

    /// Whether the certificate has expired at `now`.
    pub fn has_ended(&self, now: ClusterTime) -> bool {
        now >= self.not_after
    }

    /// Returns when to start renewing the certificate.
    pub fn renew_at(&self, after: RenewAfter) -> ClusterTime {
        let lifetime = self.not_after.since(self.issued_at);
        let (half, latest) = (lifetime / 2, lifetime / 100 * 95);
        let start = match after.0 {
            Rule::Percent(percent) => lifetime / 100 * u32::from(percent),
            Rule::Span(span) if span <= lifetime / 10 * 9 => span,
            // The signer granted a shorter lifetime than the setting assumes.
            Rule::Span(_) => half,
        };
        // Under a CA that is about to expire, each certificate is shorter than the last. Waiting for at least
        // half of each bounds the number of renewals.
        let start = if self.capped { start.max(half) } else { start };
        let window = (start / 5).min(latest.saturating_sub(start));
        let wait = start + window / 65536 * u32::from(self.spread);
        self.issued_at + wait.max(limits::RENEWAL_GAP)
    }
}

/// Returns when to renew a service-account token: at 80 % of its lifetime or after a day, as the kubelet
/// does.
pub fn token_renewal(issued: ClusterTime, ends: ClusterTime) -> ClusterTime {
    issued + (ends.since(issued) / 5 * 4).min(Duration::from_secs(24 * 3600))
}

/// Returns when a renewal that is still waiting counts as failed: a tenth of the way from `renew_at` to
/// expiry, and after ten minutes at the latest.
pub fn overdue(renew_at: ClusterTime, ends: ClusterTime) -> ClusterTime {
    renew_at + (ends.since(renew_at) / 10).min(Duration::from_secs(600))
}

/// Returns when to warn that a certificate expires soon: when a third of the time from `renew_at` to expiry
/// is left, and at most two weeks ahead.
pub fn expiry_warning(renew_at: ClusterTime, ends: ClusterTime) -> ClusterTime {
    ends - (ends.since(renew_at) / 3).min(Duration::from_secs(14 * 24 * 3600))
}

/// The `renewAfter` setting: how far into a certificate's lifetime its renewal window opens.
///
/// The window is a fifth of that long, so 50 % means a renewal at 50-60 %.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RenewAfter(Rule);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Rule {
    Percent(u8),
    Span(Duration),
}

impl RenewAfter {
    /// A percentage of the lifetime. `None` unless it is from 1 to 90, since later leaves no time for an
    /// outage.
    pub fn percent(percent: u8) -> Option<Self> {
        (1..=90).contains(&percent).then_some(Self(Rule::Percent(percent)))
    }

    /// A fixed time after issue. `None` if it is zero.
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

    fn window(lifetime: i64, after: RenewAfter) -> (i64, i64) {
        (
            validity(0, lifetime, 0).renew_at(after).seconds(),
            validity(0, lifetime, u16::MAX).renew_at(after).seconds(),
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
