//! How the lifecycle handles each outcome of a CSR, and of trying the new certificate.

use super::*;

#[test]
fn a_box_enrols_once_it_has_a_token_and_is_then_silent_until_renewal() {
    let lifecycle = Lifecycle::new(policy(), Stored::default(), 0, 1);
    let mut script = Script { lifecycle, ..Script::valid(0) };
    assert_eq!((script.state(), script.blocker()), (State::Unenrolled, Some(RenewalBlocker::NoCredential)));
    assert_eq!(script.lifecycle.wake_at(script.now), None);
    script.lifecycle.reloaded(script.now, policy(), 1);
    assert!(script.step(Action::NewKey, DONE) <= limits::RETRY_MIN);
    script.step(Action::Submit(TOKEN), PENDING);
    assert_eq!((script.state(), script.blocker()), (State::Enrolling, Some(RenewalBlocker::Pending)));
    script.finish(watch(TOKEN));
    assert_eq!(script.step(Action::NewKey, DONE), DAY * 50);
}

#[test]
fn after_a_lost_reply_409_leads_to_the_same_request() {
    let mut script = Script::renewing();
    script.step(Action::Submit(OWN), UNREACHABLE);
    script.step(Action::Submit(OWN), status(409));
    script.finish(Action::Read(OWN));
}

#[test]
fn retry_after_is_kept_whatever_happens_on_the_box_but_has_a_limit() {
    for (asked, kept) in [(SECOND * 90, SECOND * 90), (DAY, limits::RETRY_AFTER_MAX)] {
        let mut script = Script::renewing();
        script.step(
            Action::Submit(OWN),
            Outcome::Failed(Failure::Status { code: 429, retry_after: Some(asked) }, ()),
        );
        script.lifecycle.network_changed(script.now);
        script.lifecycle.renew_now(script.now);
        assert_eq!(script.step(Action::Submit(OWN), PENDING), kept);
    }
}

#[test]
fn server_errors_back_off_to_the_cap_and_a_returning_link_ends_the_wait() {
    let mut script = Script::renewing();
    script.step(Action::Submit(OWN), status(500));
    for doublings in 0..20 {
        let span = (limits::RETRY_FIRST * (1 << doublings)).min(limits::RETRY_MAX);
        assert!((span / 2..=span).contains(&script.step(Action::Submit(OWN), status(503))));
    }
    assert_eq!(script.state(), State::Renewing);
    script.lifecycle.network_changed(script.now);
    assert_eq!(script.step(Action::Submit(OWN), PENDING), limits::RETRY_MIN);
}

#[test]
fn a_file_that_keeps_changing_does_not_make_retries_faster_than_the_gap() {
    let mut script = Script::start(policy(), DAY, None, 0);
    script.step(Action::Check(OWN), UNREACHABLE);
    for _ in 0..10 {
        script.lifecycle.reloaded(script.now, policy(), 0);
        assert_eq!(script.step(Action::Check(OWN), UNREACHABLE), limits::RETRY_MIN);
    }
}

#[test]
fn denied_requests_are_replaced_ever_more_slowly_until_the_operator_acts() {
    let mut script = Script::renewing();
    for doublings in 0..12 {
        script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Refused(())));
        assert_eq!(script.blocker(), Some(RenewalBlocker::Refused(())));
        let span = (limits::CSR_REPLACE_FIRST * (1 << doublings)).min(limits::CSR_REPLACE_MAX);
        assert!((span / 2..=span).contains(&script.step(Action::NewKey, DONE)));
    }
    script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Refused(())));
    script.lifecycle.reloaded(script.now, policy(), 1);
    script.step(Action::Check(OWN), DONE);
    assert!((limits::RENEWAL_GAP..=limits::CSR_REPLACE_FIRST).contains(&script.step(Action::NewKey, DONE)));
}

#[test]
fn a_restart_does_not_replace_a_denied_request_at_once() {
    let mut script = Script::start(policy(), DAY * 60, Some(Pending::Key), 0);
    script.step(Action::Check(OWN), DONE);
    script.step(Action::Read(OWN), Outcome::Csr(CsrState::Refused(())));
    assert!(script.step(Action::NewKey, DONE) >= limits::CSR_REPLACE_FIRST / 2);
}

#[test]
fn a_deleted_request_is_made_again_with_the_same_key() {
    let mut script = Script::renewing();
    script.step(Action::Submit(OWN), PENDING);
    script.step(watch(OWN), Outcome::Csr(CsrState::Deleted));
    assert!(!script.step(Action::Submit(OWN), status(409)).is_zero());
    script.step(Action::Read(OWN), status(404));
    script.finish(Action::Submit(OWN));
}

#[test]
fn an_approved_request_that_is_not_signed_is_told_from_a_pending_one() {
    let mut script = Script::renewing();
    script.step(Action::Submit(OWN), PENDING);
    script.step(watch(OWN), Outcome::Csr(CsrState::Approved));
    assert_eq!(script.blocker(), Some(RenewalBlocker::Unsigned));
    script.finish(Action::Watch { auth: OWN, approved: true, span: limits::WATCH_FIRST });
}

#[test]
fn a_watch_that_breaks_or_is_forbidden_becomes_paced_polling() {
    for broken in [UNREACHABLE, status(403), PENDING] {
        let mut script = Script::renewing();
        script.step(Action::Submit(OWN), PENDING);
        let mut poll = || script.step(watch(OWN), broken.clone()) + script.step(Action::Read(OWN), PENDING);
        let pauses: Vec<_> = (0..12).map(|_| poll()).collect();
        assert!(!pauses[0].is_zero() && pauses[11] >= limits::RETRY_MAX / 2);
        assert_eq!(script.blocker(), Some(RenewalBlocker::Pending));
    }
}

#[test]
fn silent_watches_grow_longer_and_each_is_followed_by_a_read_for_days() {
    let (mut script, mut span) = (Script::renewing(), limits::WATCH_FIRST);
    script.step(Action::Submit(OWN), PENDING);
    for _ in 0..1000 {
        let (id, action, _) = script.next();
        assert_eq!(action, Action::Watch { auth: OWN, approved: false, span });
        script.pass(span);
        script.answer(id, action, PENDING);
        script.step(Action::Read(OWN), PENDING);
        span = (span * 2).min(limits::WATCH_MAX);
    }
    script.finish(Action::Watch { auth: OWN, approved: false, span });
}

#[test]
fn after_a_401_the_candidate_is_tried_again_without_a_new_request() {
    let mut script = Script::staged();
    for _ in 0..15 {
        script.step(Action::Prove, status(401));
        assert_eq!(script.state(), State::Renewing);
    }
    script.step(Action::Prove, DONE);
    script.step(Action::Promote, DONE);
}

#[test]
fn a_candidate_that_never_works_is_given_up_while_the_old_certificate_does() {
    for refusal in [status(401), status(403), UNREACHABLE] {
        let took = Script::staged().serve(|action| match action {
            Action::Prove => Some(refusal.clone()),
            Action::Check(OWN) => Some(DONE),
            action => (action != Action::NewKey).then(|| panic!("{action:?}")),
        });
        assert!((limits::CANDIDATE_GRACE..HOUR * 2).contains(&took));
    }
}

#[test]
fn a_candidate_outlives_an_outage_of_the_whole_server_whenever_that_ends() {
    for (outage, mut left) in
        [status(401), UNREACHABLE].into_iter().flat_map(|o| [(o.clone(), 100), (o, 101)])
    {
        Script::staged().serve(|action| {
            assert_ne!(action, Action::NewKey);
            left -= 1;
            (action != Action::Promote).then(|| if left > 0 { outage.clone() } else { DONE })
        });
    }
}

#[test]
fn a_promotion_that_the_disk_refused_needs_a_fresh_proof() {
    let mut script = Script::staged();
    for _ in 0..12 {
        script.step(Action::Prove, DONE);
        script.step(Action::Promote, Outcome::Failed(Failure::Disk, ()));
        assert_eq!(script.state(), State::Renewing);
    }
    assert!(script.step(Action::Prove, DONE) >= limits::RETRY_MAX / 2);
}

#[test]
fn a_request_to_check_that_comes_after_the_proof_outlives_the_promotion() {
    let mut script = Script::staged();
    script.step(Action::Prove, DONE);
    script.lifecycle.request_check(script.now);
    script.step(Action::Promote, DONE);
    script.step(Action::Check(OWN), DONE);
}

#[test]
fn a_proof_from_before_a_reload_does_not_count() {
    let mut script = Script::staged();
    script.step(Action::Prove, DONE);
    script.lifecycle.reloaded(script.now, policy(), 0);
    script.step(Action::Check(OWN), DONE);
    script.step(Action::Prove, DONE);
    script.step(Action::Promote, DONE);
}

#[test]
fn a_certificate_that_ends_before_it_could_be_renewed_does_not_replace_the_only_credential() {
    let mut script = Script::renewing();
    let fleeting = Validity { not_after: script.now.cluster + SECOND * 3, ..validity(script.now.cluster) };
    script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Issued(fleeting)));
    script.step(Action::NewKey, DONE);
    assert_eq!(script.state(), State::Renewing);
}

#[test]
fn a_late_reply_after_a_reload_is_dropped_but_a_write_is_awaited() {
    let mut script = Script::renewing();
    let (late, action, _) = script.next();
    script.lifecycle.reloaded(script.now, policy(), 0);
    assert!(!script.lifecycle.awaits(late));
    script.step(Action::Check(OWN), DONE);
    let (id, again, _) = script.next();
    script.answer(late, action, Outcome::Csr(CsrState::Refused(())));
    assert!(again == action && script.lifecycle.awaits(id) && script.lifecycle.has_request());

    script.answer(id, action, Outcome::Csr(CsrState::Issued(validity(script.now.cluster))));
    let (write, ..) = script.next();
    script.lifecycle.reloaded(script.now, policy(), 0);
    assert!(script.lifecycle.awaits(write));
}
