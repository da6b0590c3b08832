//! From the evidence to the step that is safe next. Nothing here does I/O.

use keylet_core::limits::rollout::REPORT_SLACK_SECONDS;
use keylet_core::promotion::{Step, VerifierState};
use keylet_kube::api::lease::CheckIn;
use keylet_kube::calendar::timestamp;

use super::survey::{Server, Survey};
use crate::rollout::readiness::{Gate, ready_if};

pub struct Plan {
    /// Its name is part of the interface.
    pub step: &'static str,
    pub advice: String,
    /// What the step waits for. It is safe once this is open.
    pub gate: Gate,
    pub may_switch_serving: bool,
    pub may_switch_signer: bool,
}

impl Survey {
    pub fn plan(&self) -> Plan {
        let (new, old) = self.published.new_and_old();
        let (mut trusted, accepted) = (self.trusted(&new), self.accepted());
        let verdict = trusted.step(self.published.is_in_step);
        let may_switch_serving = verdict == Step::Promote && !old.is_empty();
        let may_switch_signer = may_switch_serving && accepted.is_open();
        let (has_clients, unused) = (self.is_client_ca(&old), self.unused(&old));
        let has_moved = |check_in: &CheckIn| check_in.issuer.as_ref().is_some_and(|pin| new.contains(pin));
        let has_renewed = self.check_ins().any(has_moved);
        let serves_new = |server: &Server| server.verified_by.iter().any(|pin| !old.contains(pin));
        let has_begun = has_renewed || self.servers.iter().any(serves_new);
        // Once boxes have moved it is too late to ask whether they may, unless a server plainly refuses them.
        let is_refused = self.servers.iter().any(|server| server.accepts_new == VerifierState::Unready);
        let is_past_asking = has_renewed && !is_refused;
        let (step, advice, gate) = match verdict {
            Step::Publish => {
                trusted.see(
                    "ConfigMap",
                    &"keylet-trust",
                    VerifierState::Unready,
                    "its CAs differ from cluster-info's",
                );
                ("publish", "repeat the last `keylet trust add` or `remove`".into(), trusted)
            }
            Step::Wait => {
                let advice = "wait for these boxes to check in; retire or --ignore one that never will";
                ("distribute", advice.into(), trusted)
            }
            _ if old.is_empty() => match self.forgotten(&new) {
                gate if gate.is_open() => {
                    ("done", "no rollout is under way, and every box is in step".into(), gate)
                }
                gate => ("forget", "wait for these boxes to drop the removed CA".into(), gate),
            },
            _ if has_clients && !accepted.is_open() && !is_past_asking => {
                let advice = "every box trusts the new CA, so serving certificates may change, but not the signer: \
                    add the new CA to each API server's --client-ca-file";
                ("accept", advice.into(), accepted)
            }
            _ if unused.is_open() => {
                let commands: Vec<_> = old.iter().map(|pin| format!("`keylet trust remove {pin}`")).collect();
                ("remove", format!("nothing depends on the old CA: {}", commands.join(", ")), unused)
            }
            _ if !has_begun && has_clients => {
                let advice = "switch the serving certificates and the signer to the new CA, and then run \
                    `keylet fleet rotate --all`";
                ("switch", advice.into(), trusted)
            }
            _ if !has_begun => {
                let advice = "switch the serving certificates to the new CA; leave the signer, which has a CA of its own";
                ("switch", advice.into(), trusted)
            }
            _ if has_clients => {
                let advice =
                    "finish switching servers and signer; `keylet fleet rotate --all` has the boxes renew";
                ("migrate", advice.into(), unused)
            }
            _ => ("migrate", "finish switching the serving certificates".into(), unused),
        };
        Plan { step, advice, gate, may_switch_serving, may_switch_signer }
    }

    /// Open when no server and no box depends on the CAs `going`.
    pub fn unused(&self, going: &[String]) -> Gate {
        let stays = |pin: &&String| !going.contains(pin);
        let has_clients = self.is_client_ca(going);
        let needs_new = has_clients && self.published.new_and_old().0.iter().all(|pin| stays(&pin));
        let servers = self.each_server(&|server| match server.accepts_new {
            VerifierState::Unready if needs_new => {
                (VerifierState::Unready, "it does not accept clients of the new CA")
            }
            _ => {
                (ready_if(server.verified_by.iter().any(|pin| stays(&pin))), "its certificate is of that CA")
            }
        });
        servers.and(self.each_box(&|check_in| {
            let is_stranded_by = |server: &Server| {
                let mut staying = server.verified_by.iter().filter(stays).peekable();
                staying.peek().is_some() && !staying.any(|pin| check_in.trusts.contains(pin))
            };
            match &check_in.issuer {
                Some(issuer) if going.contains(issuer) => {
                    (VerifierState::Unready, "its certificate is of that CA")
                }
                _ if check_in.other_issuers.iter().any(|pin| going.contains(pin)) => (
                    VerifierState::Unready,
                    "a further certificate of it is of that CA, until `keylet fleet rotate`",
                ),
                // A box can name its issuer only among the CAs that it trusts.
                None if has_clients && going.iter().any(|pin| !check_in.trusts.contains(pin)) => {
                    (VerifierState::Unseen, "it cannot tell who issued its certificate")
                }
                _ => (ready_if(!self.servers.iter().any(is_stranded_by)), "it lacks the CA of a server"),
            }
        }))
    }

    fn trusted(&self, new: &[String]) -> Gate {
        let rollout = &self.published.rollout;
        let is_back = new.iter().any(|pin| rollout.new.contains(pin) && rollout.removed.contains(pin));
        self.each_box(&|check_in| {
            if is_back && check_in.at < rollout.at.saturating_sub(REPORT_SLACK_SECONDS) {
                (VerifierState::Unseen, "it has not reported since the CA was published again")
            } else {
                (ready_if(new.iter().all(|pin| check_in.trusts.contains(pin))), "it lacks the new CA")
            }
        })
    }

    fn accepted(&self) -> Gate {
        self.each_server(&|server| match server.accepts_new {
            VerifierState::Unseen => (
                VerifierState::Unseen,
                "nothing shows that it accepts clients of the new CA: add that to its --client-ca-file, or if it is \
                 there, prove it with --probe FILE, a client certificate of that CA with its key",
            ),
            seen => (seen, "it does not accept clients of the new CA"),
        })
    }

    fn forgotten(&self, published: &[String]) -> Gate {
        let is_removed = |pin| self.published.rollout.removed.contains(pin) && !published.contains(pin);
        self.each_box(&|check_in| {
            (ready_if(!check_in.trusts.iter().any(is_removed)), "it trusts a removed CA")
        })
    }

    /// `false` only where the servers list their client CAs, and these are not among them: as in k3s.
    fn is_client_ca(&self, pins: &[String]) -> bool {
        let loaded = &self.loaded.for_clients;
        loaded.is_empty()
            || loaded.iter().any(|ca| pins.contains(&ca.pin.short()))
            || self.check_ins().any(|check_in| check_in.issuer.as_ref().is_some_and(|pin| pins.contains(pin)))
    }

    fn check_ins(&self) -> impl Iterator<Item = &CheckIn> {
        self.boxes.iter().flat_map(|member| &member.check_in)
    }

    fn each_box<'a>(&'a self, judge: &dyn Fn(&'a CheckIn) -> (VerifierState, &'static str)) -> Gate {
        let mut gate = Gate::new(Some(0));
        for member in &self.boxes {
            let (sighting, reason) = match &member.check_in {
                None => (VerifierState::Unseen, "it has never checked in".to_owned()),
                Some(check_in) => {
                    let (sighting, reason) = match check_in.trusts.is_empty() {
                        true => (VerifierState::Unseen, "it reports no CA"),
                        false => judge(check_in),
                    };
                    (sighting, format!("{reason}, as of {}", timestamp(check_in.at)))
                }
            };
            gate.see("box", &member.name, sighting, &reason);
        }
        gate
    }

    fn each_server(&self, judge: &dyn Fn(&Server) -> (VerifierState, &'static str)) -> Gate {
        let mut gate = self.roster.gate();
        for server in &self.servers {
            let (sighting, reason) =
                server.fault.as_deref().map_or_else(|| judge(server), |fault| (VerifierState::Unseen, fault));
            gate.see("server", &server.url, sighting, reason);
        }
        gate
    }
}
