//! The cluster's limit on the lifetime of boxes' certificates, which `cluster init --max-lifetime` sets.

use core::time::Duration;

use crate::limits;

/// What a box knows of the longest certificate that its cluster allows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MaxLifetime {
    /// It has not been read yet, or may have changed.
    #[default]
    Unknown,
    Unlimited,
    Seconds(u32),
}

impl MaxLifetime {
    /// The `expirationSeconds` to request, where the settings ask for `configured`.
    pub fn cap(self, configured: Option<u32>) -> Option<u32> {
        match self {
            Self::Seconds(limit) => Some(configured.map_or(limit, |seconds| seconds.min(limit))),
            Self::Unknown | Self::Unlimited => configured,
        }
    }

    /// Whether a certificate that is valid for `remaining` more is clearly over the limit.
    pub fn is_exceeded_by(self, remaining: Duration) -> bool {
        matches!(self, Self::Seconds(limit) if remaining > Duration::from_secs(limit.into()) + limits::CLOCK_JUMP)
    }
}

#[cfg(test)]
mod tests {
    use super::MaxLifetime::{Seconds, Unknown, Unlimited};
    use super::*;

    #[test]
    fn the_shorter_of_the_limit_and_the_setting_is_requested() {
        for (limit, configured, requested) in [
            (Unknown, None, None),
            (Unlimited, Some(700), Some(700)),
            (Seconds(600), None, Some(600)),
            (Seconds(600), Some(700), Some(600)),
            (Seconds(800), Some(700), Some(700)),
        ] {
            assert_eq!(limit.cap(configured), requested, "{limit:?} {configured:?}");
        }
    }

    #[test]
    fn a_small_error_of_the_clock_does_not_exceed_the_limit() {
        let exceeds = |limit: MaxLifetime, seconds| limit.is_exceeded_by(Duration::from_secs(seconds));
        assert!(!exceeds(Seconds(600), 630) && exceeds(Seconds(600), 700) && !exceeds(Unlimited, 1 << 40));
    }
}
