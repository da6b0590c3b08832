//! The choice of the credential that authenticates the next CSR.

use crate::limits;
use crate::protocol::{Auth, Failure};
use crate::time::BootTime;

/// Chooses between the current certificate and the fallback credentials, from how each has fared.
///
/// The certificate is preferred. Once it has expired or is rejected, the credentials are tried round-robin.
/// This holds no secrets: it knows a fallback only by its index.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// How many fallback credentials there are.
    fallbacks: usize,
    /// The round-robin position. The value `fallbacks` stands for the certificate.
    index: usize,
    rejections: Option<Rejections>,
}

/// The 401s that the certificate has got since it was last accepted. A key that is lost counts the same.
#[derive(Clone, Copy, Debug)]
struct Rejections {
    first: BootTime,
    last: BootTime,
    count: u32,
}

impl Credentials {
    /// Sets the number of fallback credentials, and starts again from the first.
    pub fn set_fallbacks(&mut self, count: usize) {
        self.fallbacks = count;
        self.index = 0;
    }

    /// Whether there is any fallback credential.
    pub fn has_fallback(&self) -> bool {
        self.fallbacks > 0
    }

    /// Whether the server has answered the certificate with 401 often enough, and for long enough, to count.
    pub fn is_rejected(&self) -> bool {
        self.rejections.is_some_and(|seen| {
            seen.count >= limits::REJECTIONS && seen.last.since(seen.first) >= limits::REJECTION_SPAN
        })
    }

    /// Returns the credential to use next. `has_own` says whether the current certificate may be used.
    ///
    /// A rejected certificate stays in the round-robin, since the fault may be the server's.
    pub fn choose(&self, has_own: bool) -> Option<Auth> {
        if has_own && !self.is_rejected() {
            return Some(Auth::Own);
        }
        let index = self.index.checked_rem(self.fallbacks + usize::from(has_own))?;
        Some(if index == self.fallbacks { Auth::Own } else { Auth::Fallback(index) })
    }

    /// Records that the server accepted `auth`.
    pub fn accepted(&mut self, auth: Auth) {
        if auth == Auth::Own {
            self.rejections = None;
            self.index = 0;
        }
    }

    /// Records that a CSR made with `auth` was refused. The next fallback is tried, since it may have more
    /// rights.
    pub fn refused(&mut self, auth: Auth) {
        if let Auth::Fallback(index) = auth {
            self.index = index + 1;
        }
    }

    /// Records a failed request, and moves to the next credential if this one may be the cause.
    pub fn failed(&mut self, now: BootTime, auth: Auth, failure: Failure) {
        // A bad credential can also show as a broken handshake, or as an error from a load balancer.
        let try_next = failure.is_worth_another_server()
            || failure.is(403)
            || matches!(failure, Failure::Credential | Failure::KeyLost);
        match auth {
            Auth::Fallback(index) if try_next => self.index = index + 1,
            // A check of the certificate that fails while a fallback is being tried must not restart the
            // round.
            Auth::Own if try_next && self.index >= self.fallbacks => self.index = 0,
            _ => {}
        }
        if auth == Auth::Own && (failure.is(401) || failure == Failure::KeyLost) {
            let seen = self.rejections.get_or_insert(Rejections { first: now, last: now, count: 0 });
            seen.last = now;
            seen.count = seen.count.saturating_add(1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UNAUTHORIZED: Failure = Failure::status(401);

    fn rejected_at(seconds: &[i64]) -> Credentials {
        let mut credentials = Credentials::default();
        credentials.set_fallbacks(2);
        for second in seconds {
            credentials.failed(BootTime::from_seconds(*second), Auth::Own, UNAUTHORIZED);
        }
        credentials
    }

    #[test]
    fn rejection_takes_both_a_count_and_a_span() {
        assert!(!rejected_at(&[0, 1, 2, 9]).is_rejected());
        assert!(!rejected_at(&[0, 100]).is_rejected());
        assert!(rejected_at(&[0, 1, 10]).is_rejected());
    }

    #[test]
    fn a_lost_key_leads_to_a_fallback_and_an_absent_tpm_does_not() {
        for (failure, expected) in [(Failure::KeyLost, Auth::Fallback(0)), (Failure::Credential, Auth::Own)] {
            let mut credentials = rejected_at(&[]);
            for second in [0, 5, 10] {
                credentials.failed(BootTime::from_seconds(second), Auth::Own, failure);
            }
            assert_eq!(credentials.choose(true), Some(expected));
        }
    }

    #[test]
    fn credentials_are_tried_round_robin() {
        let mut credentials = rejected_at(&[0, 5, 10]);
        for expected in [Auth::Fallback(0), Auth::Fallback(1), Auth::Own].repeat(3) {
            assert_eq!(credentials.choose(true), Some(expected));
            credentials.failed(BootTime::from_seconds(20), expected, UNAUTHORIZED);
        }
    }

    #[test]
    fn a_refused_request_moves_to_the_next_fallback() {
        let mut credentials = rejected_at(&[]);
        for index in [0, 1, 0] {
            assert_eq!(credentials.choose(false), Some(Auth::Fallback(index)));
            credentials.refused(Auth::Fallback(index));
        }
    }

    #[test]
    fn without_credentials_none_is_chosen() {
        assert_eq!(Credentials::default().choose(false), None);
    }
}
