//! Decides from the boxes' check-ins which address is safe to close. Nothing here does I/O.

use keylet_core::key_rollout::VerifierState::{self, Unseen};
use keylet_core::limits::rollout::REPORT_SLACK_SECONDS;
use keylet_kube::api::endpoints::{PublishedEndpoints, short_id};
use keylet_kube::api::lease::CheckIn;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use serde::Serialize;

use crate::rollout::boxes::{self, ObservedBox};
use crate::rollout::readiness::{Readiness, ready_if};
use crate::rollout::verdict::{NextStep, Verdict};

/// The published addresses, and the boxes that a move waits for.
pub struct Observations {
    pub published: PublishedEndpoints,
    pub boxes: Vec<ObservedBox>,
}

/// Where a move stands, as `endpoint status -o json` prints it.
#[derive(Serialize)]
pub struct EndpointStatus {
    #[serde(flatten)]
    pub verdict: Verdict,
    /// The number of boxes that the move waits for.
    pub boxes: usize,
    pub endpoints: Vec<AddressStatus>,
    pub warnings: Vec<String>,
}

/// One address, and how many boxes depend on it.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct AddressStatus {
    pub url: String,
    /// `new` for the one that was added last; otherwise `published`, `removed` or `unpublished`.
    pub role: &'static str,
    pub proven_by: usize,
    pub used_by: usize,
}

impl Observations {
    /// A check-in holds only a hash of an address, so of those that were never published only `own` can be shown.
    pub fn status(&self, own: &ServerUrl) -> EndpointStatus {
        let PublishedEndpoints { servers, removed, .. } = &self.published;
        let mut endpoints: Vec<AddressStatus> = Vec::new();
        for (index, server) in servers.iter().chain(removed).chain([own]).enumerate() {
            let role = match index {
                _ if self.published.is_withdrawn(server) => "removed",
                _ if index >= servers.len() => "unpublished",
                0 => "new",
                _ => "published",
            };
            let (url, id) = (server.to_string(), short_id(server));
            let proven_by = self.reports().filter(|ids| ids.contains(&id)).count();
            let used_by = self.reports().filter(|ids| ids.first() == Some(&id)).count();
            if (proven_by > 0 || index < servers.len()) && endpoints.iter().all(|shown| shown.url != url) {
                endpoints.push(AddressStatus { url, role, proven_by, used_by });
            }
        }
        EndpointStatus { verdict: self.verdict(), boxes: self.boxes.len(), endpoints, warnings: Vec::new() }
    }

    /// Whether any box uses `server`, or has proven it.
    pub fn is_reported(&self, server: &ServerUrl) -> bool {
        let id = short_id(server);
        self.reports().any(|ids| ids.contains(&id))
    }

    /// Refuses unless each box uses an address that stays, or has proven a published one.
    pub fn check_removal(&self, server: &ServerUrl) -> Result<(), Problem> {
        let closing: Vec<_> = self.withdrawn().chain([server]).map(short_id).collect();
        let has_other = |check_in: &CheckIn| {
            let mut published = self.published.servers.iter().filter(|other| *other != server);
            !closing.contains(&check_in.endpoints[0])
                || published.any(|other| self.has_proven(check_in, other))
        };
        self.check_boxes(&|check_in| (ready_if(has_other(check_in)), "it has proven no other address"))
            .require(
                &format!("{server} may still be needed"),
                "publish another address, and wait for `keylet endpoint status`",
            )
    }

    fn verdict(&self) -> Verdict {
        let Some(new) = self.published.servers.first() else {
            return Verdict::new(NextStep::Done, "no address is published", Readiness::expecting(Some(0)));
        };
        let proven =
            self.check_boxes(&|it| (ready_if(self.has_proven(it, new)), "it has not proven the new address"));
        if !proven.is_ready() {
            let advice = "wait for these boxes to check in, and see that they can reach the address; retire or --ignore one \
                          that never will";
            return Verdict::new(NextStep::Distribute, advice, proven);
        }
        let withdrawn: Vec<_> = self.withdrawn().map(short_id).collect();
        let left = self.check_boxes(&|it| {
            (ready_if(!withdrawn.contains(&it.endpoints[0])), "it uses a removed address")
        });
        if !left.is_ready() {
            let advice =
                "wait for these boxes to leave the removed address, or take it out of their `servers`";
            return Verdict::new(NextStep::Forget, advice, left);
        }
        let advice =
            format!("every box has proven {new}; close another address only after `keylet endpoint remove`");
        Verdict::new(NextStep::Done, advice, left)
    }

    /// A box forgets an address that is removed, so an older check-in proves nothing of one that was published again.
    fn has_proven(&self, check_in: &CheckIn, server: &ServerUrl) -> bool {
        let is_recent = check_in.at >= self.published.added_at.saturating_sub(REPORT_SLACK_SECONDS);
        check_in.endpoints.contains(&short_id(server))
            && (is_recent || !self.published.removed.contains(server))
    }

    /// Applies `check` to each check-in that names an address. Any other blocks the step.
    fn check_boxes(&self, check: &dyn Fn(&CheckIn) -> (VerifierState, &'static str)) -> Readiness {
        boxes::check(&self.boxes, &|check_in| match check_in.endpoints.first() {
            Some(_) => check(check_in),
            None if check_in.is_from_0_2_or_later() => (Unseen, "it has learned no address yet"),
            None => (Unseen, "its keylet is older than 0.2, and learns no address"),
        })
    }

    fn withdrawn(&self) -> impl Iterator<Item = &ServerUrl> {
        self.published.removed.iter().filter(|server| self.published.is_withdrawn(server))
    }

    fn reports(&self) -> impl Iterator<Item = &Vec<String>> {
        self.boxes.iter().flat_map(|observed| &observed.check_in).map(|check_in| &check_in.endpoints)
    }
}

impl AsRef<Verdict> for EndpointStatus {
    fn as_ref(&self) -> &Verdict {
        &self.verdict
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each letter is an address. The one box uses the first that it reports, and reported before the last `add`.
    fn observed(servers: &str, removed: &str, reported: &str) -> Observations {
        let urls =
            |hosts: &str| hosts.chars().map(|host| host.to_string().parse().unwrap()).collect::<Vec<_>>();
        let endpoints = urls(reported).iter().map(short_id).collect();
        let check_in = Some(CheckIn { at: 10, version: "0.2.0".into(), endpoints, ..CheckIn::default() });
        Observations {
            published: PublishedEndpoints { servers: urls(servers), removed: urls(removed), added_at: 100 },
            boxes: vec![ObservedBox { name: "gw".into(), is_node: false, check_in }],
        }
    }

    #[test]
    fn the_next_step_and_whether_the_old_address_may_go() {
        use NextStep::*;
        for (servers, removed, reported, step, may_remove_o) in [
            ("", "", "", Done, false),
            ("n", "", "", Distribute, false),
            ("n", "", "o", Distribute, false),
            ("n", "", "on", Done, true),
            ("no", "", "o", Distribute, false),
            ("o", "", "o", Done, false),
            ("n", "", "x", Distribute, true),
            ("n", "", "ox", Distribute, false),
            ("mn", "", "on", Distribute, true),
            ("n", "o", "on", Forget, true),
            ("n", "o", "n", Done, true),
            ("o", "x", "xo", Forget, false),
            ("n", "n", "on", Distribute, false),
        ] {
            let observed = observed(servers, removed, reported);
            let (verdict, removal) = (observed.verdict(), observed.check_removal(&"o".parse().unwrap()));
            let case = format!("{servers} without {removed}, reporting {reported}");
            assert_eq!(
                (verdict.step, verdict.safe, removal.is_ok()),
                (step, step == Done, may_remove_o),
                "{case}"
            );
        }
    }

    #[test]
    fn each_address_is_shown_once_with_the_boxes_that_depend_on_it() {
        let status = observed("np", "rs", "opr").status(&"o".parse().unwrap());
        let rows: Vec<_> = status.endpoints.iter().map(|it| (it.role, it.proven_by, it.used_by)).collect();
        assert_eq!(rows, [("new", 0, 0), ("published", 1, 0), ("removed", 1, 0), ("unpublished", 1, 1)]);
    }
}
