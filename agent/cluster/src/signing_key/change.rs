//! What a host changes next, how that must show, and what it goes back to. Nothing here does I/O.

use keylet_core::promotion::{self, Step};

use super::files::{Bytes, Contents};
use super::public::{self, PublicKey};
use super::server::View;
use super::state::State;
use crate::rollout::readiness::ready_if;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Bundle(Vec<PublicKey>),
    SigningKey,
}

/// Public halves come first and go last, each in a restart of its own.
pub fn next_change(state: &State, files: &Contents, view: &View) -> Option<Change> {
    let mut wanted = state.keys.clone();
    let in_use = view.accepts.iter().filter(|key| key.id == view.signs_with);
    in_use.chain([&files.signer]).for_each(|key| key.add_to(&mut wanted));
    let has_all = |keys: &[PublicKey]| wanted.iter().all(|key| keys.contains(key));
    let has_more = |keys: &[PublicKey]| keys.iter().any(|key| !wanted.contains(key));
    if [&files.keys, &view.accepts].iter().any(|keys| !has_all(keys) || has_more(keys)) {
        return Some(Change::Bundle(wanted));
    }
    let current = state.current_public().filter(|key| *key != files.signer || key.id != view.signs_with)?;
    let sighting = ready_if(view.accepts.contains(&current));
    let step = promotion::next(files.keys.contains(&current), Some(1), &[sighting]);
    (step == Step::Promote).then_some(Change::SigningKey)
}

/// How the server falls short of the files: it must have `needed`, and nothing of `before` that they have lost.
pub fn difference(
    view: &View,
    files: &Contents,
    needed: &[PublicKey],
    before: &[PublicKey],
) -> Option<&'static str> {
    if needed.iter().chain([&files.signer]).any(|key| !view.accepts.contains(key)) {
        Some("its key set lacks a key of the file")
    } else if before.iter().any(|key| view.accepts.contains(key) && !files.keys.contains(key)) {
        Some("its key set has a key that has left the file")
    } else {
        (view.signs_with != files.signer.id).then_some("it signs with another key than the file's")
    }
}

/// `former` as it is, with those of `written` that were ever promoted: other servers may have signed with them.
pub fn with_promoted(mut former: Bytes, written: &[PublicKey], state: &State) -> Bytes {
    let had = PublicKey::all_in_pem(&former).unwrap_or_default();
    for key in written.iter().filter(|key| state.promoted.contains(&key.id) && !had.contains(key)) {
        former.push(b'\n');
        former.extend(public::to_pem(std::slice::from_ref(key)).bytes());
    }
    former
}

#[cfg(test)]
mod tests {
    use super::*;
    use keylet_kube::pki::PrivateKey;

    #[test]
    fn a_host_that_missed_a_rotation_and_a_pruning_catches_up_in_three_restarts() {
        let [old, new] = [(); 2].map(|()| PrivateKey::generate().unwrap());
        let (a, b) = (PublicKey::of(&old), PublicKey::of(&new));
        let mut state = State::default();
        (state.current, state.pruned) = (Some(new), vec![a.id.clone()]);
        assert!(state.adopt(std::slice::from_ref(&a)));
        let next = |keys: &[&PublicKey], signer: &PublicKey| {
            let keys: Vec<_> = keys.iter().copied().cloned().collect();
            let view = View { accepts: keys.clone(), signs_with: signer.id.clone() };
            next_change(&state, &Contents { keys, signer: signer.clone() }, &view)
        };
        assert_eq!(next(&[&a], &a), Some(Change::Bundle(vec![b.clone(), a.clone()])));
        assert_eq!(next(&[&a, &b], &a), Some(Change::SigningKey));
        assert_eq!(next(&[&a, &b], &b), Some(Change::Bundle(vec![b.clone()])));
        assert_eq!(next(&[&b], &b), None);
    }
}
