//! The addresses that a serving certificate is requested for.

use std::net::IpAddr;

use keylet_core::limits;
use keylet_core::time::BootTime;

/// The box's addresses with short-lived losses smoothed out.
///
/// Links come up one by one after a boot, and go down for hours. Neither should cost a new certificate.
pub struct SteadyAddresses {
    kept: Vec<IpAddr>,
    /// When to give up those that are missing.
    give_up_at: Option<BootTime>,
}

impl SteadyAddresses {
    /// `kept` are those of the certificate in the store.
    pub fn new(kept: Vec<IpAddr>) -> Self {
        Self { kept, give_up_at: None }
    }

    /// Returns the addresses to request. A new one counts at once, the loss of some after a while, and of all never.
    pub fn follow(&mut self, found: Vec<IpAddr>, now: BootTime) -> Vec<IpAddr> {
        let has_new = found.iter().any(|address| !self.kept.contains(address));
        let has_lost_some = !found.is_empty() && self.kept.iter().any(|address| !found.contains(address));
        self.give_up_at = has_lost_some.then(|| self.give_up_at.unwrap_or(now + limits::ADDRESS_GRACE));
        if has_new || self.give_up_at.is_some_and(|at| at <= now) {
            *self = Self::new(found);
        }
        self.kept.clone()
    }

    /// When to call `follow` again, if nothing changes before.
    pub fn wake_at(&self) -> Option<BootTime> {
        self.give_up_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_new_address_or_a_lasting_loss_is_a_change() {
        let list = |hosts: &[u8]| Vec::from_iter(hosts.iter().map(|host| IpAddr::from([192, 0, 2, *host])));
        let (mut addresses, grace) =
            (SteadyAddresses::new(list(&[1, 2])), limits::ADDRESS_GRACE.as_secs() as i64);
        for (seconds, found, wanted) in [
            (0, &[][..], &[1, 2][..]),
            (9000, &[], &[1, 2]),
            (9001, &[1], &[1, 2]),
            (9005, &[2, 1], &[1, 2]),
            (20_000, &[2], &[1, 2]),
            (20_000 + grace - 1, &[2], &[1, 2]),
            (20_000 + grace, &[2], &[2]),
            (30_000, &[3], &[3]),
        ] {
            assert_eq!(
                addresses.follow(list(found), BootTime::from_seconds(seconds)),
                list(wanted),
                "{seconds}"
            );
        }
        assert_eq!(addresses.wake_at(), None);
    }
}
