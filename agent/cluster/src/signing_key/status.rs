//! The report of `keylet signing-key status`.

use keylet_core::key_rollout::{Step, VerifierState};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use serde::Serialize;

use super::manager;
use super::public_key::PublicKey;
use super::readiness::{check_promotion, check_servers};
use super::server::{self, AllServerKeys, Query, ServerKeys};
use super::state::KeyState;
use crate::rollout::roster::Roster;
use crate::rollout::verdict::{NextStep, Verdict};
use crate::{AdminClient, AdminError};

const RUN_SYNC: &str = "run `keylet signing-key sync` on the hosts of these servers";

/// Where a rotation of the signing key stands, as `signing-key status -o json` prints it.
#[derive(Serialize)]
pub struct SigningKeyStatus {
    #[serde(flatten)]
    pub verdict: Verdict,
    pub keys: Vec<KeyStatus>,
    pub servers: Vec<ServerStatus>,
}

/// One public key that is published, or that a server accepts.
#[derive(Serialize)]
pub struct KeyStatus {
    pub id: String,
    /// `next`, `current`, `pruned`, `old`, or before the first promotion `original`.
    pub role: &'static str,
}

/// The keys of one API server by their ids, or the problem that kept it from being asked.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct ServerStatus {
    pub url: String,
    pub signs_with: Option<String>,
    pub accepts: Vec<String>,
    pub problem: Option<Problem>,
}

/// Asks every API server for its keys, and says which step is next.
pub async fn status(client: &mut AdminClient) -> Result<SigningKeyStatus, AdminError> {
    let (state, roster) = (KeyState::load(client).await?, Roster::load(client).await?);
    let mut servers = server::ask_all(client, &roster, Query::AcceptedKeysAndSigner).await;
    // Before the first `rotate`, a cluster may have no account to request a token for. Its keys can still be shown.
    let lacks_account = servers
        .iter()
        .any(|(_, keys)| keys.as_ref().is_err_and(|problem| problem.reason == Reason::NotFound));
    if lacks_account && state.require_set_up().is_err() {
        servers = server::ask_all(client, &roster, Query::AcceptedKeys).await;
    }
    let mut keys = state.published.clone();
    for accepted in servers.iter().flat_map(|(_, keys)| keys).flat_map(|keys| &keys.accepts) {
        accepted.add_to(&mut keys);
    }
    let mut verdict = if state.is_rotating() {
        verdict_before_promotion(&state, &roster, &servers)
    } else {
        verdict_after_promotion(&state, &roster, &servers)
    };
    if let Some(current) = state.current_public().filter(|_| verdict.step == NextStep::Done) {
        let readiness = manager::ask(client).await?.check(|id| id != current.id);
        if !readiness.is_ready() {
            verdict = Verdict::new(NextStep::Sync, manager::RESTART, readiness);
        }
    }
    Ok(SigningKeyStatus {
        verdict,
        keys: keys.into_iter().map(|key| KeyStatus::new(key, &state)).collect(),
        servers: servers.into_iter().map(|(url, keys)| ServerStatus::new(&url, keys)).collect(),
    })
}

fn verdict_before_promotion(state: &KeyState, roster: &Roster, servers: &AllServerKeys) -> Verdict {
    let mut readiness = check_promotion(state, roster, servers);
    let step = match state.next_public().map(|next| readiness.step(state.published.contains(&next))) {
        None => NextStep::Generate,
        Some(Step::Publish) => NextStep::Publish,
        Some(Step::Wait) => return Verdict::new(NextStep::Distribute, RUN_SYNC, readiness),
        Some(Step::Promote) => NextStep::Promote,
    };
    readiness.record("controller", &"signingkey", VerifierState::Unready, "the step is its to take");
    Verdict::new(
        step,
        "see that `keylet controller --controllers signingkey` runs, and read its log",
        readiness,
    )
}

fn verdict_after_promotion(state: &KeyState, roster: &Roster, servers: &AllServerKeys) -> Verdict {
    let current = state.current_public();
    let readiness = check_servers(state, roster, servers, |ServerKeys { accepts, signs_with }| {
        if !signs_with.is_empty() && !accepts.iter().any(|key| key.id == *signs_with) {
            Some("it rejects its own tokens")
        } else if state.published.iter().any(|key| !accepts.contains(key)) {
            Some("it lacks a published key")
        } else if current.as_ref().is_some_and(|current| current.id != *signs_with) {
            Some("it does not sign with the current key")
        } else {
            accepts.iter().any(|key| state.pruned.contains(&key.id)).then_some("it accepts a pruned key")
        }
    });
    if readiness.is_ready() {
        Verdict::new(NextStep::Done, "no rotation is under way, and every server is in step", readiness)
    } else {
        Verdict::new(NextStep::Sync, RUN_SYNC, readiness)
    }
}

impl KeyStatus {
    fn new(key: PublicKey, state: &KeyState) -> Self {
        let role = match Some(&key) {
            key if key == state.next_public().as_ref() => "next",
            key if key == state.current_public().as_ref() => "current",
            _ if state.pruned.contains(&key.id) => "pruned",
            _ if state.current.is_none() => "original",
            _ => "old",
        };
        Self { id: key.id, role }
    }
}

impl ServerStatus {
    fn new(url: &ServerUrl, keys: Result<ServerKeys, Problem>) -> Self {
        let url = url.to_string();
        match keys {
            Ok(ServerKeys { accepts, signs_with }) => Self {
                url,
                signs_with: Some(signs_with).filter(|id| !id.is_empty()),
                accepts: accepts.into_iter().map(|key| key.id).collect(),
                problem: None,
            },
            Err(problem) => Self { url, signs_with: None, accepts: Vec::new(), problem: Some(problem) },
        }
    }
}

impl AsRef<Verdict> for SigningKeyStatus {
    fn as_ref(&self) -> &Verdict {
        &self.verdict
    }
}
