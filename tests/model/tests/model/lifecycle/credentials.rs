//! Falling back from the certificate to other credentials, and coming back.

use super::*;

/// A lifecycle whose certificate has been rejected repeatedly, and that has made a new key.
fn rejected(policy: Policy, fallbacks: usize) -> Script {
    let mut script = Script::start(policy, DAY, None, fallbacks);
    while script.state() == State::Valid {
        script.step(Action::Check(OWN), status(401));
    }
    assert_eq!(script.state(), State::Rejected);
    assert!(script.now.boot.since(BootTime(0)) >= limits::REJECTION_SPAN);
    script.step(Action::NewKey, DONE);
    script
}

/// Serves until the identity is usable again.
fn recovers(mut script: Script, server: impl Fn(Action) -> Outcome<()>) {
    let deadline = script.now.boot + HOUR;
    while !script.state().is_usable() {
        let (id, action, _) = script.next();
        if let Action::Watch { span, .. } = action {
            script.pass(span);
        }
        script.answer(id, action, server(action));
        assert!(script.now.boot < deadline, "still {:?} after {action:?}", script.state());
    }
}

#[test]
fn one_401_changes_nothing() {
    let mut script = Script::valid(1);
    script.lifecycle.request_check(script.now);
    script.step(Action::Check(OWN), status(401));
    assert_eq!(script.state(), State::Valid);
    script.step(Action::Check(OWN), DONE);
    assert!(script.step(Action::NewKey, DONE) > DAY * 48);
}

#[test]
fn steady_401s_lead_to_the_token() {
    rejected(policy(), 1).finish(Action::Submit(TOKEN));
}

#[test]
fn a_rejected_certificate_that_works_again_is_noticed_whatever_becomes_of_the_token() {
    for renews_itself in [true, false] {
        for for_token in [status(401), status(403), status(503), UNREACHABLE, PENDING] {
            let mut script = rejected(Policy { renews_itself, ..policy() }, 1);
            for _ in 0..6 {
                let (id, action, _) = script.next();
                script.answer(
                    id,
                    action,
                    if action.auth() == Some(OWN) { status(401) } else { for_token.clone() },
                );
            }
            recovers(script, |action| match action {
                Action::Check(OWN) => DONE,
                _ if action.auth() == Some(OWN) => PENDING,
                _ => for_token.clone(),
            });
        }
    }
}

#[test]
fn a_certificate_that_was_rejected_during_renewal_is_checked_while_the_token_waits_for_approval() {
    let mut script = Script::valid(1);
    script.step(Action::NewKey, DONE);
    while script.state() != State::Rejected {
        script.step(Action::Submit(OWN), status(401));
    }
    recovers(script, |action| if action == Action::Check(OWN) { DONE } else { PENDING });
}

#[test]
fn a_fallback_that_does_not_work_gives_way_to_the_next() {
    for renews_itself in [true, false] {
        for failure in [status(401), status(502), UNREACHABLE, Outcome::Failed(Failure::Credential, ())] {
            rejected(Policy { renews_itself, ..policy() }, 3).serve(|action| match action.auth() {
                Some(Auth::Fallback(2)) => None,
                Some(OWN) => Some(status(401)),
                _ => Some(failure.clone()),
            });
        }
    }
}

#[test]
fn expiry_is_reported_at_once_and_the_dead_certificate_is_not_shown() {
    let mut script = Script::renewing();
    script.pass(DAY * 50 - SECOND * 3);
    let (id, action, _) = script.next();
    assert_eq!(script.lifecycle.wake_at(script.now), Some(script.now.boot + SECOND * 3));
    script.pass(SECOND * 3);
    assert_eq!((script.state(), script.blocker()), (State::Expired, Some(RenewalBlocker::NoCredential)));
    script.answer(id, action, UNREACHABLE);
    script.step(Action::Check(Auth::Anonymous), DONE);
    assert_eq!(script.step(Action::Check(Auth::Anonymous), DONE), limits::TIME_RECHECK);
    script.lifecycle.reloaded(script.now, policy(), 1);
    script.finish(Action::Submit(TOKEN));
}

#[test]
fn retries_come_closer_together_towards_the_end() {
    let mut script = Script::renewing();
    for _ in 0..20 {
        script.step(Action::Submit(OWN), UNREACHABLE);
    }
    script.pass(validity(EPOCH).not_after.since(script.now.cluster) - SECOND * 40);
    script.step(Action::Submit(OWN), UNREACHABLE);
    assert!(script.step(Action::Submit(OWN), UNREACHABLE) <= SECOND * 10);
}

#[test]
fn the_wait_does_not_leap_when_a_short_certificate_ends() {
    let mut script = Script::valid(1);
    script.step(Action::NewKey, DONE);
    script.pass(DAY * 50 - SECOND * 30);
    while script.state() != State::Expired {
        let (id, action, _) = script.next();
        script.answer(id, action, UNREACHABLE);
    }
    assert!(script.step(Action::Submit(TOKEN), PENDING) <= SECOND * 8);
}

#[test]
fn a_staged_candidate_restores_the_identity_without_a_token() {
    let candidate = Some(Pending::Candidate(validity(EPOCH + DAY * 50)));
    let mut script = Script::start(policy(), DAY * 120, candidate, 0);
    script.step(Action::Check(Auth::Anonymous), DONE);
    script.step(Action::Prove, DONE);
    script.step(Action::Promote, DONE);
    assert!(script.state().is_usable());
}

#[test]
fn an_identity_that_is_not_for_the_api_server_is_never_shown_to_it() {
    let mut script =
        Script::start(Policy { proof: Proof::Contents, renews_itself: false, ..policy() }, DAY, None, 1);
    script.step(Action::Check(Auth::Anonymous), DONE);
    script.step(Action::NewKey, DONE);
    script.step(Action::Submit(TOKEN), Outcome::Csr(CsrState::Issued(validity(script.now.cluster))));
    script.step(Action::Stage, DONE);
    script.step(Action::Promote, DONE);
    assert_eq!(script.step(Action::NewKey, DONE), DAY * 50);
}

#[test]
fn a_server_that_fails_every_other_check_is_not_asked_each_second() {
    let mut script = Script::valid(0);
    for _ in 0..3 {
        script.lifecycle.request_check(script.now);
        script.step(Action::Check(OWN), status(503));
        assert_eq!(script.step(Action::Check(OWN), DONE), limits::RECHECK_AFTER_SERVER_ERROR);
    }
}
