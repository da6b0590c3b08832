//! The one rule for replacing a CA or a signing key: publish the public half, see that everyone who must verify
//! has it, and only then use the private half.
//!
//! Withdrawing the old one is the same rule, with "does without it" for "has it". Time is no input, so no wait,
//! however long, can stand in for evidence.

/// What is known of one verifier: a box, or an API server.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VerifierState {
    /// It was seen to be ready for the step.
    Ready,
    /// It was seen not to be.
    Unready,
    /// It is silent, or what it shows proves nothing.
    Unseen,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Publish,
    Wait,
    Promote,
}

/// `at_least` is how many verifiers are known to exist from a source other than `sightings`, or `None` if there may
/// be any number.
pub fn next(is_published: bool, at_least: Option<usize>, sightings: &[VerifierState]) -> Step {
    let is_everyone = at_least.is_some_and(|count| sightings.len() >= count);
    match is_published {
        false => Step::Publish,
        true if is_everyone && sightings.iter().all(|seen| *seen == VerifierState::Ready) => Step::Promote,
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
        for (place, odd) in (0..3).flat_map(|place| [(place, Unready), (place, Unseen)]) {
            let mut sightings = [Ready; 3];
            sightings[place] = odd;
            assert_eq!(next(true, Some(0), &sightings), Step::Wait);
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
