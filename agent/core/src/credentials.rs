//! Which credential asks for the next certificate.

use crate::limits;
use crate::protocol::{Auth, Failure};
use crate::time::BootTime;

#[derive(Clone, Debug, Default)]
pub struct Credentials {
    fallbacks: usize,
    /// Whose turn it is once the certificate is out of favour. `fallbacks` stands for the certificate.
    turn: usize,
    rejections: Option<Rejections>,
}

#[derive(Clone, Copy, Debug)]
struct Rejections {
    first: BootTime,
    last: BootTime,
    count: u32,
}

impl Credentials {
    pub fn set_fallbacks(&mut self, count: usize) {
        self.fallbacks = count;
        self.turn = 0;
    }

    pub fn has_fallback(&self) -> bool {
        self.fallbacks > 0
    }

    /// Whether the server has steadily refused the identity's own certificate.
    pub fn is_rejected(&self) -> bool {
        self.rejections.is_some_and(|seen| {
            seen.count >= limits::REJECTIONS && seen.last.since(seen.first) >= limits::REJECTION_SPAN
        })
    }

    /// A rejected certificate keeps a turn among the fallbacks, since the fault may be the server's.
    pub fn choose(&self, has_own: bool) -> Option<Auth> {
        if has_own && !self.is_rejected() {
            return Some(Auth::Own);
        }
        let turn = self.turn.checked_rem(self.fallbacks + usize::from(has_own))?;
        Some(if turn == self.fallbacks { Auth::Own } else { Auth::Fallback(turn) })
    }

    pub fn accepted(&mut self, auth: Auth) {
        if auth == Auth::Own {
            self.rejections = None;
            self.turn = 0;
        }
    }

    /// The request that `auth` asked with was refused. Another credential may have a better claim.
    pub fn refused(&mut self, auth: Auth) {
        if let Auth::Fallback(turn) = auth {
            self.turn = turn + 1;
        }
    }

    pub fn failed(&mut self, now: BootTime, auth: Auth, failure: Failure) {
        // A credential can also show as a broken handshake, or as an error from a balancer.
        let gives_way =
            failure.is_worth_another_server() || failure.is(403) || failure == Failure::Credential;
        match auth {
            Auth::Fallback(turn) if gives_way => self.turn = turn + 1,
            // A check that fails out of turn does not send the fallbacks back to the first.
            Auth::Own if gives_way && self.turn >= self.fallbacks => self.turn = 0,
            _ => {}
        }
        if auth == Auth::Own && failure.is(401) {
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
    fn every_credential_gets_its_turn_again_and_again() {
        let mut credentials = rejected_at(&[0, 5, 10]);
        for expected in [Auth::Fallback(0), Auth::Fallback(1), Auth::Own].repeat(3) {
            assert_eq!(credentials.choose(true), Some(expected));
            credentials.failed(BootTime::from_seconds(20), expected, UNAUTHORIZED);
        }
    }

    #[test]
    fn a_refused_request_passes_the_turn_on() {
        let mut credentials = rejected_at(&[]);
        for turn in [0, 1, 0] {
            assert_eq!(credentials.choose(false), Some(Auth::Fallback(turn)));
            credentials.refused(Auth::Fallback(turn));
        }
    }

    #[test]
    fn nothing_is_chosen_from_nothing() {
        assert_eq!(Credentials::default().choose(false), None);
    }
}
