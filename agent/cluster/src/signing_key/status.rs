//! Where a rotation stands, and what each server accepts and signs with.

use keylet_core::promotion::{Step, VerifierState};
use keylet_kube::api::Client;
use keylet_kube::problem::Reason;
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::public::PublicKey;
use super::server::{self, View, Views};
use super::state::State;
use crate::AdminError;
use crate::rollout::roster::Roster;

/// The report that `signing-key status -o json` prints.
pub async fn status(client: &mut Client, dialer: &Dialer) -> Result<Value, AdminError> {
    let (state, roster) = (State::load(client).await?, Roster::load(client).await?);
    let mut views = server::look_at_all(&roster, client, dialer, true).await;
    // Before the first `rotate`, a cluster may have no account to mint for. Its key sets can still be shown.
    let cannot_mint =
        views.iter().any(|(_, view)| view.as_ref().is_err_and(|why| why.reason == Reason::NotFound));
    if cannot_mint && state.require_set_up().is_err() {
        views = server::look_at_all(&roster, client, dialer, false).await;
    }
    let mut report = verdict(&state, &roster, &views);
    let mut keys = state.keys.clone();
    let mut servers = Vec::new();
    for (url, view) in &views {
        let accepts = view.as_ref().map_or(&[][..], |view| &view.accepts);
        accepts.iter().for_each(|key| key.add_to(&mut keys));
        servers.push(Value::map([
            ("url", url.to_string().into()),
            (
                "signsWith",
                view.as_ref().ok().map(|view| view.signs_with.as_str()).filter(|id| !id.is_empty()).into(),
            ),
            ("accepts", accepts.iter().map(|key| key.id.as_str().into()).collect()),
            ("problem", view.as_ref().err().map(|problem| problem.to_node()).into()),
        ]));
    }
    let describe = |key: &PublicKey| {
        let role = match Some(key) {
            key if key == state.next_public().as_ref() => "next",
            key if key == state.current_public().as_ref() => "current",
            _ if state.pruned.contains(&key.id) => "pruned",
            _ if state.current.is_none() => "original",
            _ => "old",
        };
        Value::map([("id", key.id.as_str().into()), ("role", role.into())])
    };
    report.set("keys", keys.iter().map(describe).collect());
    report.set("servers", servers.into_iter().collect());
    Ok(report)
}

fn verdict(state: &State, roster: &Roster, views: &Views) -> Value {
    const SYNC: &str = "run `keylet signing-key sync` on the hosts of these servers";
    if state.is_rotating() {
        let mut gate = server::promotion_gate(state, roster, views);
        let step = match state.next_public().map(|next| gate.step(state.keys.contains(&next))) {
            Some(Step::Wait) => return gate.report("distribute", SYNC),
            Some(Step::Promote) => "promote",
            Some(Step::Publish) => "publish",
            None => "generate",
        };
        gate.see("controller", &"signingkey", VerifierState::Unready, "the step is its to take");
        return gate
            .report(step, "see that `keylet controller --controllers signingkey` runs, and read its log");
    }
    let current = state.current_public();
    let lack = |view: &View| {
        if !view.signs_with.is_empty() && !view.accepts.iter().any(|key| key.id == view.signs_with) {
            Some("it rejects its own tokens")
        } else if state.keys.iter().any(|key| !view.accepts.contains(key)) {
            Some("it lacks a published key")
        } else if current.as_ref().is_some_and(|current| current.id != view.signs_with) {
            Some("it does not sign with the current key")
        } else {
            view.accepts.iter().any(|key| state.pruned.contains(&key.id)).then_some("it accepts a pruned key")
        }
    };
    match server::gate(state, roster, views, &lack) {
        gate if gate.is_open() => {
            gate.report("done", "no rotation is under way, and every server is in step")
        }
        gate => gate.report("sync", SYNC),
    }
}
