//! The rule for when a new CA or signing key may be put to use.
//!
//! First publish the public half. Then confirm that every box or server that must verify with it has it. Only
//! then sign with the private half. Withdrawing the old one follows the same rule: confirm first that every
//! verifier works without it. Time is not an input, so no amount of waiting can replace that confirmation.

/// Whether one verifier (a box or an API server) is ready for the next step of a CA or key rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VerifierState {
    /// It was observed to be ready.
    Ready,
    /// It was observed not to be ready.
    Unready,
    /// It has not reported, or its report is inconclusive.
    Unseen,
}

/// The next step in rolling out a CA or a signing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// Publish the public half.
    Publish,
    /// Wait, because some verifier is not known to be ready.
    Wait,
    /// Start signing with the private half.
    Promote,
}

/// Decides the next step from the state of each verifier.
///
/// `at_least` is how many verifiers are known to exist, from a source other than `verifiers`. `None` means
/// that the number is unknown, which blocks promotion.
pub fn next(is_published: bool, at_least: Option<usize>, verifiers: &[VerifierState]) -> Step {
    let is_complete = at_least.is_some_and(|count| verifiers.len() >= count);
    match is_published {
        false => Step::Publish,
        true if is_complete && verifiers.iter().all(|state| *state == VerifierState::Ready) => Step::Promote,
        true => Step::Wait,
    }
}

#[cfg(test)]
mod tests {
    use super::VerifierState::*;
    use super::*;

    #[test]
    fn one_verifier_that_is_not_seen_ready_blocks_wherever_it_stands() {
        assert_eq!(next(true, Some(3), &[Ready; 3]), Step::Promote);
        for (place, not_ready) in (0..3).flat_map(|place| [(place, Unready), (place, Unseen)]) {
            let mut verifiers = [Ready; 3];
            verifiers[place] = not_ready;
            assert_eq!(next(true, Some(0), &verifiers), Step::Wait);
        }
    }

    #[test]
    fn verifiers_that_nobody_looked_at_block() {
        assert_eq!(next(true, Some(3), &[Ready; 2]), Step::Wait);
        assert_eq!(next(true, None, &[Ready; 2]), Step::Wait);
        assert_eq!(next(true, Some(0), &[]), Step::Promote);
    }

    #[test]
    fn publishing_comes_first_even_if_all_have_it() {
        assert_eq!(next(false, Some(1), &[Ready]), Step::Publish);
    }
}
