//! Decides which step of a CA rollout is next, and what blocks it. Nothing here does I/O or reads a clock.

mod silent;
#[cfg(test)]
mod tests;

use keylet_core::key_rollout::Step;
use keylet_core::key_rollout::VerifierState::{self, Unready, Unseen};
use keylet_core::limits::rollout::REPORT_SLACK_SECONDS;
use keylet_kube::api::lease::CheckIn;
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;

pub use self::silent::SilentBox;
use super::record::RolloutRecord;
use crate::rollout::boxes::{self, ObservedBox};
use crate::rollout::readiness::{Readiness, ready_if};
use crate::rollout::roster::Roster;
use crate::rollout::verdict::{NextStep, Verdict};

/// Everything that is known of a CA rollout at one moment. Each CA is named by its short pin.
pub struct Observations {
    /// The published CAs that are to stay.
    pub new_cas: Vec<String>,
    /// The published CAs that are to be removed. Empty outside a rollout.
    pub old_cas: Vec<String>,
    pub record: RolloutRecord,
    /// Whether `cluster-info` and `keylet-trust` hold different CAs.
    pub copies_differ: bool,
    /// The CAs that the API servers list as their client CAs. Empty if they list none.
    pub client_cas: Vec<String>,
    pub roster: Roster,
    pub servers: Vec<ObservedServer>,
    /// The boxes that the rollout waits for.
    pub boxes: Vec<ObservedBox>,
    /// The names of the boxes that it does not wait for: those that are retired or ignored.
    pub skipped_boxes: Vec<String>,
    /// Names the listed boxes that have not enrolled, and that it does not wait for either.
    pub unenrolled_warning: Option<String>,
    /// Where the links lead that every server gives to a box without a credential.
    pub links: Vec<LinkPath>,
    /// One for each server that does not give out all the links that are published.
    pub link_warnings: Vec<String>,
    /// Unix seconds.
    pub now: i64,
}

/// That one link, or a chain of them, leads from one CA to another.
#[derive(Clone, PartialEq, Eq)]
pub struct LinkPath {
    pub from: String,
    pub to: String,
}

/// What connecting to one API server showed.
pub struct ObservedServer {
    pub url: ServerUrl,
    /// Why the server could not be checked.
    pub error: Option<String>,
    /// Each published CA that is enough to verify its serving certificate.
    pub verified_by: Vec<String>,
    /// Whether it accepts client certificates of the new CAs.
    pub accepts_new_clients: VerifierState,
}

/// The next step of a CA rollout, and which parts of the cluster may move to the new CA now.
pub struct Plan {
    pub verdict: Verdict,
    /// Whether every box trusts the new CA, so that serving certificates may come from it.
    pub may_switch_serving: bool,
    /// Whether every server also accepts clients of the new CA, so that it may sign the boxes' certificates.
    pub may_switch_signer: bool,
}

/// The state of one box or server, and the reason to give if that is not `Ready`.
type Finding = (VerifierState, &'static str);

/// What the administrator must do before any certificate comes from the new CA. keylet cannot see that it is done.
const OUTSIDE_VERIFIERS: &str = "first give the new CA to all else that verifies these certificates, such as an MQTT \
    broker, kubelets and other kubeconfigs";

impl Observations {
    pub fn plan(&self) -> Plan {
        let may_switch_serving =
            !self.copies_differ && !self.old_cas.is_empty() && self.boxes_trust_new().is_ready();
        let may_switch_signer = may_switch_serving && self.servers_accept_new().is_ready();
        Plan { verdict: self.verdict(), may_switch_serving, may_switch_signer }
    }

    /// Refuses the removal of a CA that a server or a box may still depend on.
    pub fn check_removal(&self, short_pin: &str) -> Result<(), Problem> {
        let remedy =
            "switch the servers and the signer, and have the boxes renew; `keylet trust status` lists them";
        self.nothing_depends_on(&[short_pin.to_owned()])
            .require(&format!("{short_pin} may still be needed"), remedy)
    }

    /// The last check-in of each box that the rollout waits for.
    pub fn check_ins(&self) -> impl Iterator<Item = &CheckIn> {
        self.boxes.iter().flat_map(|observed| &observed.check_in)
    }

    fn verdict(&self) -> Verdict {
        let mut trusted = self.boxes_trust_new();
        match trusted.step(!self.copies_differ) {
            Step::Publish => {
                let reason = "its CAs differ from cluster-info's, or one of them is withdrawn";
                trusted.record("ConfigMap", &"keylet-trust", Unready, reason);
                Verdict::new(NextStep::Publish, "repeat the last `keylet trust add` or `remove`", trusted)
            }
            Step::Wait if self.servers.iter().all(|server| server.verified_by.is_empty()) => {
                let advice = "no published CA was seen to verify a server, and boxes adopt none until one does; if the \
                              servers' CA is missing, as after a restore of etcd, publish it with `keylet trust add`";
                Verdict::new(NextStep::Distribute, advice, trusted)
            }
            Step::Wait => {
                let advice = "wait for these boxes to check in; retire or --ignore one that never will";
                Verdict::new(NextStep::Distribute, advice, trusted)
            }
            Step::Promote if self.old_cas.is_empty() => self.verdict_without_old_cas(),
            Step::Promote => self.verdict_once_trusted(trusted),
        }
    }

    fn verdict_without_old_cas(&self) -> Verdict {
        let is_removed = |pin: &String| self.record.removed.contains(pin) && !self.new_cas.contains(pin);
        let dropped = self.check_boxes(true, &|check_in| {
            (ready_if(!check_in.trusts.iter().any(is_removed)), "it trusts a removed CA")
        });
        if dropped.is_ready() {
            Verdict::new(NextStep::Done, "no rollout is under way, and every box is in step", dropped)
        } else {
            Verdict::new(NextStep::Forget, "wait for these boxes to drop the removed CA", dropped)
        }
    }

    /// The verdict while an old CA is still published and every box trusts the new one, as `trusted` shows.
    fn verdict_once_trusted(&self, trusted: Readiness) -> Verdict {
        let old_issues_clients = self.is_client_ca(&self.old_cas);
        let has_box_moved = self.check_ins().any(|check_in| is_issued_by(check_in, &self.new_cas));

        // Once a box has moved it is too late to ask for proof that it may, unless a server is seen to refuse it.
        let is_refused = self.servers.iter().any(|server| server.accepts_new_clients == Unready);
        let accepted = self.servers_accept_new();
        if old_issues_clients && !accepted.is_ready() && (is_refused || !has_box_moved) {
            let advice = "every box trusts the new CA, so serving certificates may change, but not the signer: \
                add the new CA to each API server's --client-ca-file";
            return Verdict::new(NextStep::Accept, format!("{advice}; {OUTSIDE_VERIFIERS}"), accepted);
        }

        let unused = self.nothing_depends_on(&self.old_cas);
        if unused.is_ready() {
            let commands: Vec<_> =
                self.old_cas.iter().map(|pin| format!("`keylet trust remove {pin}`")).collect();
            let advice = format!("nothing depends on the old CA: {}", commands.join(", "));
            return Verdict::new(NextStep::Remove, advice, unused);
        }

        let mut serving_cas = self.servers.iter().flat_map(|server| &server.verified_by);
        if has_box_moved || serving_cas.any(|pin| !self.old_cas.contains(pin)) {
            let advice = if old_issues_clients {
                "finish switching servers and signer; `keylet fleet rotate --all` has the boxes renew"
            } else {
                "finish switching the serving certificates"
            };
            return Verdict::new(NextStep::Migrate, advice, unused);
        }
        let advice = if old_issues_clients {
            "switch the serving certificates and the signer to the new CA, and then run \
             `keylet fleet rotate --all`"
        } else {
            "switch the serving certificates to the new CA; leave the signer, which has a CA of its own"
        };
        Verdict::new(NextStep::Switch, format!("{advice}; {OUTSIDE_VERIFIERS}"), trusted)
    }

    fn boxes_trust_new(&self) -> Readiness {
        let (record, is_republished) = (&self.record, self.is_republished());
        self.check_boxes(true, &|check_in| {
            if is_republished && check_in.at < record.published_at.saturating_sub(REPORT_SLACK_SECONDS) {
                (Unseen, "it has not reported since the CA was published again")
            } else {
                (ready_if(!self.lacks_new_ca(check_in)), "it lacks the new CA")
            }
        })
    }

    /// Whether the new CA was withdrawn once, so that some boxes may have dropped it.
    fn is_republished(&self) -> bool {
        self.new_cas.iter().any(|pin| self.record.new.contains(pin) && self.record.removed.contains(pin))
    }

    fn servers_accept_new(&self) -> Readiness {
        self.check_servers(|server| match server.accepts_new_clients {
            Unseen => (
                Unseen,
                "nothing shows that it accepts clients of the new CA: add that to its --client-ca-file, or if it is \
                 there, prove it with --probe FILE, a client certificate of that CA with its key",
            ),
            state => (state, "it does not accept clients of the new CA"),
        })
    }

    /// Passes if no server and no box depends on the CAs that are `leaving`.
    fn nothing_depends_on(&self, leaving: &[String]) -> Readiness {
        let stays = |pin: &&String| !leaving.contains(pin);
        let issues_clients = self.is_client_ca(leaving);
        let keeps_new = self.new_cas.iter().all(|pin| stays(&pin));
        let clients_need_new = issues_clients && keeps_new;
        let servers = self.check_servers(|server| {
            if clients_need_new && server.accepts_new_clients == Unready {
                (Unready, "it does not accept clients of the new CA")
            } else {
                (
                    ready_if(server.verified_by.iter().any(|pin| stays(&pin))),
                    "its certificate is of the CA that is to go",
                )
            }
        });
        servers.and(self.check_boxes(keeps_new, &|check_in| {
            // A server that no remaining CA verifies is a blocker itself, so the boxes are not listed for it.
            let cannot_verify = |server: &ObservedServer| {
                let mut remaining = server.verified_by.iter().filter(stays).peekable();
                remaining.peek().is_some() && !remaining.any(|pin| check_in.trusts.contains(pin))
            };
            // A box can name its issuer only among the CAs that it trusts.
            let may_not_know_issuer =
                check_in.issuer.is_none() && leaving.iter().any(|pin| !check_in.trusts.contains(pin));
            if is_issued_by(check_in, leaving) {
                (Unready, "its certificate is of the CA that is to go")
            } else if check_in.other_issuers.iter().any(|pin| leaving.contains(pin)) {
                (
                    Unready,
                    "a further certificate of it is of the CA that is to go, until `keylet fleet rotate`",
                )
            } else if issues_clients && may_not_know_issuer {
                (Unseen, "it cannot tell who issued its certificate")
            } else {
                (ready_if(!self.servers.iter().any(cannot_verify)), "it lacks the CA of a server")
            }
        }))
    }

    /// Whether one of these CAs may issue client certificates.
    ///
    /// It is `false` only if the servers list their client CAs and these are not among them. k3s is such a
    /// cluster: it has one CA for servers and another for clients.
    fn is_client_ca(&self, pins: &[String]) -> bool {
        self.client_cas.is_empty()
            || self.client_cas.iter().any(|pin| pins.contains(pin))
            || self.check_ins().any(|check_in| is_issued_by(check_in, pins))
    }

    /// Applies `check` to each box's check-in. If the new CAs are to stay, a silent box passes that can follow by a link.
    fn check_boxes(&self, keeps_new: bool, check: &dyn Fn(&CheckIn) -> Finding) -> Readiness {
        boxes::check(&self.boxes, &|check_in| match check_in.trusts.first() {
            None => (Unseen, "it reports no CA"),
            Some(_) if keeps_new && self.returns_by_link(check_in) => (VerifierState::Ready, ""),
            Some(_) => check(check_in),
        })
    }

    /// Applies `check` to each server. One that could not be checked, or that the roster lacks, blocks the step.
    fn check_servers(&self, check: impl Fn(&ObservedServer) -> Finding) -> Readiness {
        let mut readiness = self.roster.readiness();
        for server in &self.servers {
            let (state, reason) =
                server.error.as_deref().map_or_else(|| check(server), |error| (Unseen, error));
            readiness.record("server", &server.url, state, reason);
        }
        readiness
    }
}

/// Whether a box reports that its certificate comes from one of these CAs.
fn is_issued_by(check_in: &CheckIn, pins: &[String]) -> bool {
    check_in.issuer.as_ref().is_some_and(|issuer| pins.contains(issuer))
}
