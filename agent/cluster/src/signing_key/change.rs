//! Decides which key file a host changes next, and what its backup must hold. Nothing here does I/O.

use keylet_core::key_rollout::{self, Step};

use super::files::{Bytes, HostKeys};
use super::public_key::{self, PublicKey};
use super::server::ServerKeys;
use super::state::KeyState;
use crate::rollout::readiness::ready_if;

/// Which of a control-plane host's two service-account key files to rewrite next, and with what.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KeyFileWrite {
    /// Write these keys to the file of public keys.
    PublicKeys(Vec<PublicKey>),
    /// Write the cluster's current key to the private key's file.
    SigningKey,
}

/// The next change that a host needs, if any.
///
/// A public key is added before its private key is used, and removed after, each in a restart of its own.
pub fn next_change(state: &KeyState, files: &HostKeys, server: &ServerKeys) -> Option<KeyFileWrite> {
    let mut wanted = state.published.clone();
    let in_use = server.accepts.iter().filter(|key| key.id == server.signs_with);
    in_use.chain([&files.signer]).for_each(|key| key.add_to(&mut wanted));
    let has_all = |keys: &[PublicKey]| wanted.iter().all(|key| keys.contains(key));
    let has_more = |keys: &[PublicKey]| keys.iter().any(|key| !wanted.contains(key));
    if [&files.public_keys, &server.accepts].iter().any(|keys| !has_all(keys) || has_more(keys)) {
        return Some(KeyFileWrite::PublicKeys(wanted));
    }
    let current = state.current_public().filter(|key| *key != files.signer || key.id != server.signs_with)?;
    let server_state = ready_if(server.accepts.contains(&current));
    let step = key_rollout::next(files.public_keys.contains(&current), Some(1), &[server_state]);
    (step == Step::Promote).then_some(KeyFileWrite::SigningKey)
}

/// Appends to a `backup` of the public keys those of `written` that were ever promoted.
///
/// Other servers may have signed with them, so undoing a change must not drop them.
pub fn with_promoted(mut backup: Bytes, written: &[PublicKey], state: &KeyState) -> Bytes {
    let present = PublicKey::all_in_pem(&backup).unwrap_or_default();
    for key in written.iter().filter(|key| state.promoted.contains(&key.id) && !present.contains(key)) {
        backup.push(b'\n');
        backup.extend(public_key::to_pem(std::slice::from_ref(key)).bytes());
    }
    backup
}

#[cfg(test)]
mod tests {
    use keylet_kube::pki::{FileKeys, KeyProvider};

    use super::*;

    #[test]
    fn a_host_that_missed_a_rotation_and_a_pruning_catches_up_in_three_restarts() {
        let [old, new] = [(); 2].map(|()| FileKeys.generate().unwrap());
        let (a, b) = (PublicKey::of(&old), PublicKey::of(&new));
        let mut state = KeyState::default();
        (state.current, state.pruned) = (Some(new), vec![a.id.clone()]);
        assert!(state.add_missing(std::slice::from_ref(&a)));
        let next = |keys: &[&PublicKey], signer: &PublicKey| {
            let public_keys: Vec<_> = keys.iter().copied().cloned().collect();
            let server = ServerKeys { accepts: public_keys.clone(), signs_with: signer.id.clone() };
            next_change(&state, &HostKeys { public_keys, signer: signer.clone() }, &server)
        };
        assert_eq!(next(&[&a], &a), Some(KeyFileWrite::PublicKeys(vec![b.clone(), a.clone()])));
        assert_eq!(next(&[&a, &b], &a), Some(KeyFileWrite::SigningKey));
        assert_eq!(next(&[&a, &b], &b), Some(KeyFileWrite::PublicKeys(vec![b.clone()])));
        assert_eq!(next(&[&b], &b), None);
    }
}
