//! The `signingkey` controller. Each pass reads everything afresh and makes one write, so it may die anywhere.

use keylet_core::limits::rollout::KEY_SET_POLL;
use keylet_core::promotion::Step;
use keylet_kube::api::Client;
use keylet_kube::api::object::PartialObjectMetadata;
use keylet_kube::pki::PrivateKey;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;

use super::public::PublicKey;
use super::server;
use super::state::State;
use crate::reconciler::{ControllerRunner, ReconcileResult, Reflector};
use crate::rollout::readiness::summary;
use crate::rollout::roster::Roster;

struct Rotator {
    dialer: Dialer,
    /// Who was last said to hold the promotion up.
    waiting_for: String,
}

/// Runs the controller for ever.
pub async fn run(runner: &ControllerRunner) -> std::convert::Infallible {
    const SECRET: &str =
        "/api/v1/namespaces/keylet-system/secrets?fieldSelector=metadata.name%3Dsigning-keys";
    let secret = Reflector::<PartialObjectMetadata>::new(SECRET);
    let mut rotator = Rotator { dialer: runner.dialer.clone(), waiting_for: String::new() };
    runner.run("signingkey", &[&secret], async |client| rotator.reconcile(client).await).await
}

impl Rotator {
    async fn reconcile(&mut self, client: &mut Client) -> ReconcileResult {
        let mut state = State::load(client).await?;
        if !state.is_rotating() {
            return Ok(None);
        }
        state.require_set_up()?;
        let Some(next) = state.next.clone() else {
            let failed = |error| Problem::new(Reason::SystemError, error, "check the kernel's randomness");
            let key = PrivateKey::generate().map_err(failed)?;
            state.change(client, &[("next.key", Some(key.to_pem().expose())), ("requested", None)]).await?;
            log::info!("signingkey: made the key {}", PublicKey::of(&key).id);
            return Ok(Some(KEY_SET_POLL));
        };
        let (roster, public) = (Roster::load(client).await?, PublicKey::of(&next));
        let views = server::look_at_all(&roster, client, &self.dialer, false).await;
        // The keys that the cluster began with are known only to its servers.
        let mut found: Vec<_> =
            views.iter().flat_map(|(_, view)| view).flat_map(|view| view.accepts.clone()).collect();
        found.push(public.clone());
        let (is_published, gate) = (!state.adopt(&found), server::promotion_gate(&state, &roster, &views));
        match gate.step(is_published) {
            Step::Publish => {
                state.store_bundle(client).await?;
                log::info!("signingkey: published {} public keys", state.keys.len());
            }
            Step::Wait => {
                let waiting_for = summary(&gate.waiting);
                if waiting_for != self.waiting_for {
                    log::info!("signingkey: waiting for {waiting_for}");
                }
                self.waiting_for = waiting_for;
            }
            Step::Promote => {
                state.promoted.push(public.id.clone());
                let (key, promoted) = (next.to_pem(), state.promoted.join("\n"));
                let values =
                    [("current.key", Some(key.expose())), ("next.key", None), ("promoted", Some(&promoted))];
                state.change(client, &values).await?;
                log::info!("signingkey: promoted the key {}", public.id);
            }
        }
        Ok(Some(KEY_SET_POLL))
    }
}
