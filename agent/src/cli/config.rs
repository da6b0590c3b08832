//! `keylet config check`

use std::path::Path;

use keylet_kube::identity::IdentityKind;
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::{Problem, Reason};

use super::{Common, print_line};
use crate::settings::{DEFAULT_CONFIG, Settings};

// The subcommands of `keylet config`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate the configuration, offline
    Check,
}

pub fn check(common: &Common) -> Result<(), Problem> {
    let mut settings = common.settings()?;
    let unknown = &mut settings.unknown_keys;
    if let Some(last) = unknown.pop() {
        unknown.iter().for_each(|problem| log::error!("{}", problem.message));
        return Err(Problem {
            remedy: "correct or remove each unknown key or placeholder".to_owned(),
            ..last
        });
    }
    let file = common.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
    // The next step gives up root, after which the file may be out of reach.
    let verdict = if file.exists() { "is valid" } else { "does not exist, so the defaults apply" };
    check_against_identity(common, &settings)?;
    print_line(&format!("{} {verdict}", file.display()))
}

/// Fails for a setting that can never work with the box's key, or with its kind of identity or, before it has one, any kind.
fn check_against_identity(common: &Common, settings: &Settings) -> Result<(), Problem> {
    let load = || {
        let state_dir = common.state_dir().ok()?;
        state_dir.become_owner().ok()?;
        state_dir.store().and_then(|store| store.load()).ok()
    };
    let stored = load().unwrap_or_default();
    if let (KeyStore::Tpm, Some(output)) = (stored.key_store(settings), settings.outputs.first()) {
        return Err(Problem { reason: Reason::BadConfiguration, ..output.cannot_hold_tpm_key() });
    }
    let kind = stored.identity.map(|identity| identity.kind);
    let mut conflicts = settings.conflicts_with(kind.as_ref().unwrap_or(&IdentityKind::Node));
    let suits_a_device = kind.is_none() && settings.conflicts_with(&IdentityKind::Device).is_empty();
    let error = conflicts.pop_if(|_| !suits_a_device);
    conflicts.iter().for_each(|conflict| log::warn!("{conflict}"));
    error.map_or(Ok(()), |error| Err(Problem { reason: Reason::BadConfiguration, ..error }))
}
