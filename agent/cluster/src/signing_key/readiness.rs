//! Whether the API servers are ready for a step of the rotation. Nothing here does I/O.

use keylet_core::key_rollout::VerifierState;

use super::server::{AllServerKeys, ServerKeys};
use super::state::KeyState;
use crate::rollout::readiness::Readiness;
use crate::rollout::roster::Roster;

/// Passes if `objection` has none to any server, and no host is in the middle of a change.
pub fn check_servers(
    state: &KeyState,
    roster: &Roster,
    servers: &AllServerKeys,
    objection: impl Fn(&ServerKeys) -> Option<&'static str>,
) -> Readiness {
    let mut readiness = roster.readiness();
    for (url, keys) in servers {
        let (server_state, reason) = match keys.as_ref().map(&objection) {
            Ok(None) => (VerifierState::Ready, ""),
            Ok(Some(reason)) => (VerifierState::Unready, reason),
            Err(problem) => (VerifierState::Unseen, problem.message.as_str()),
        };
        readiness.record("server", url, server_state, reason);
    }
    if let Some(host) = &state.turn {
        readiness.record("host", host, VerifierState::Unseen, "it has the turn, and may yet undo its change");
    }
    readiness
}

/// Passes if every server accepts the next key, so that it may be promoted.
pub fn check_promotion(state: &KeyState, roster: &Roster, servers: &AllServerKeys) -> Readiness {
    let next = state.next_public();
    check_servers(state, roster, servers, |keys| {
        next.as_ref().is_none_or(|next| !keys.accepts.contains(next)).then_some("it lacks the next key")
    })
}
