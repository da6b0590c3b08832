//! Whether a box that stays off through a change of CA can come back by itself.

use keylet_core::limits::rollout::REPORT_SLACK_SECONDS;
use keylet_kube::api::lease::CheckIn;
use serde::Serialize;

use super::Observations;

/// A box that is behind in the rollout and has missed two check-ins: an item of `silentBoxes` in `trust status`.
#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct SilentBox {
    pub name: String,
    /// If so, the rollout does not wait for it.
    pub returns_by_link: bool,
    pub reason: &'static str,
}

impl Observations {
    pub fn silent_boxes(&self) -> Vec<SilentBox> {
        let mut silent = Vec::new();
        for observed in &self.boxes {
            let Some(check_in) = observed.check_in.as_ref().filter(|it| !it.is_unreadable()) else {
                continue;
            };
            if self.is_silent(check_in) && (self.lacks_new_ca(check_in) || self.has_old_certificate(check_in))
            {
                let obstacle = self.obstacle(check_in);
                let reason = obstacle.unwrap_or("it can come back by a link");
                silent.push(SilentBox {
                    name: observed.name.clone(),
                    returns_by_link: obstacle.is_none(),
                    reason,
                });
            }
        }
        silent
    }

    /// Whether the rollout can go on without this box. One that is running is waited for, so that its programs see no gap.
    pub(super) fn returns_by_link(&self, check_in: &CheckIn) -> bool {
        self.is_silent(check_in) && self.obstacle(check_in).is_none()
    }

    pub(super) fn lacks_new_ca(&self, check_in: &CheckIn) -> bool {
        !self.new_cas.iter().all(|pin| check_in.trusts.contains(pin))
    }

    fn is_silent(&self, check_in: &CheckIn) -> bool {
        self.now > check_in.at + 2 * check_in.every_seconds + REPORT_SLACK_SECONDS
    }

    /// A box can name its issuer only among the CAs that it trusts.
    fn has_old_certificate(&self, check_in: &CheckIn) -> bool {
        match &check_in.issuer {
            Some(issuer) => !self.new_cas.contains(issuer),
            None => !self.old_cas.is_empty() && self.is_client_ca(&self.old_cas),
        }
    }

    /// What would strand the box if only the new CAs were left.
    fn obstacle(&self, check_in: &CheckIn) -> Option<&'static str> {
        let is_within_reach = |new: &String| {
            check_in.trusts.contains(new)
                || self.links.iter().any(|link| link.to == *new && check_in.trusts.contains(&link.from))
        };
        if self.links.is_empty() || !self.new_cas.iter().all(is_within_reach) {
            Some("it would be stranded: no link that every server gives out leads from its CAs")
        } else if self.is_republished() {
            Some(
                "it may be stranded: the new CA was withdrawn once, and it follows no link to a CA that it has dropped",
            )
        } else if self.lacks_new_ca(check_in) && !check_in.is_from_0_2_or_later() {
            Some("it would be stranded: its keylet is older than 0.2, and follows no link")
        } else if !self.has_old_certificate(check_in) || check_in.recovery_token.is_some() {
            None
        } else if check_in.way_back {
            Some("it would be stranded once its token has ended: it has a link, but no recovery")
        } else {
            Some(
                "it would be stranded once its certificate is refused: it has a link, but no recovery or token",
            )
        }
    }
}
