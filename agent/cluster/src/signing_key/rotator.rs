//! The work of the `signingkey` controller: it makes a requested key, publishes it, and promotes it.

use std::time::Duration;

use keylet_core::key_rollout::Step;
use keylet_core::limits::rollout::KEY_SET_POLL;
use keylet_kube::pki::{FileKeys, KeyProvider, PrivateKey};
use keylet_kube::problem::{Problem, Reason};

use super::public_key::PublicKey;
use super::readiness::check_promotion;
use super::server::{self, Query};
use super::state::KeyState;
use crate::abbreviate;
use crate::rollout::command::ProgressLog;
use crate::rollout::roster::Roster;
use crate::{AdminClient, AdminError};

/// Takes a rotation of the signing key from its request to the promotion of the new key.
#[derive(Default)]
pub struct Rotator {
    progress: ProgressLog,
}

impl Rotator {
    /// Takes the next step, if one is due. Returns how soon to call this again, or `None` outside a rotation.
    ///
    /// Each call reads everything afresh and writes once at most, so the controller may be killed at any point.
    pub async fn advance(&mut self, client: &mut AdminClient) -> Result<Option<Duration>, AdminError> {
        let state = KeyState::load(client).await?;
        if !state.is_rotating() {
            return Ok(None);
        }
        state.require_set_up()?;
        match state.next.clone() {
            None => generate(client, &state).await?,
            Some(next) => self.publish_or_promote(client, state, &next).await?,
        }
        Ok(Some(KEY_SET_POLL))
    }

    async fn publish_or_promote(
        &mut self,
        client: &mut AdminClient,
        mut state: KeyState,
        next: &PrivateKey,
    ) -> Result<(), AdminError> {
        let (roster, next_public) = (Roster::load(client).await?, PublicKey::of(next));
        let servers = server::ask_all(client, &roster, Query::AcceptedKeys).await;
        // Only the servers know the cluster's original keys, which must be published too.
        let mut in_use: Vec<_> =
            servers.iter().flat_map(|(_, keys)| keys).flat_map(|keys| keys.accepts.clone()).collect();
        in_use.push(next_public.clone());
        let is_published = !state.add_missing(&in_use);
        let readiness = check_promotion(&state, &roster, &servers);
        match readiness.step(is_published) {
            Step::Publish => {
                state.store_public_keys(client).await?;
                log::info!("signingkey: published {} public keys", state.published.len());
            }
            Step::Wait => {
                self.progress.log(format!("signingkey: waiting for {}", abbreviate(&readiness.blockers)))
            }
            Step::Promote => {
                state.promote(client, next).await?;
                log::info!("signingkey: promoted the key {}", next_public.id);
            }
        }
        Ok(())
    }
}

async fn generate(client: &mut AdminClient, state: &KeyState) -> Result<(), AdminError> {
    let key = FileKeys
        .generate()
        .map_err(|error| Problem::new(Reason::SystemError, error, "check the kernel's randomness"))?;
    state.store_next(client, &key).await?;
    log::info!("signingkey: made the key {}", PublicKey::of(&key).id);
    Ok(())
}
