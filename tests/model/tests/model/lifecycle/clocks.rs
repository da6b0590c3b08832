//! How the lifecycle handles wrong clocks, suspend and restarts.

use keylet_core::cluster_time::ClusterClock;
use keylet_core::time::{LocalTime, WallTime};

use super::*;

#[test]
fn a_restart_makes_no_request_and_does_not_move_the_deadline() {
    for days in [0, 20, 49] {
        let mut script = Script::start(policy(), DAY * days, None, 1);
        script.step(Action::Check(OWN), DONE);
        script.step(Action::NewKey, DONE);
        assert_eq!(script.now.cluster, EPOCH + DAY * 50);
    }
}

#[test]
fn a_clock_that_is_ahead_neither_renews_nor_gives_anything_up() {
    for (days, first) in [(70, OWN), (5000, Auth::Anonymous)] {
        let mut script = Script::start(policy(), DAY * days, None, 1);
        for _ in 0..20 {
            script.step(Action::Check(first), UNREACHABLE);
        }
        let (id, action, _) = script.next();
        script.now.cluster = EPOCH + DAY;
        script.answer(id, action, DONE);
        assert_eq!(script.state(), State::Valid);
        assert!(script.serve(|action| (action == Action::Check(OWN)).then_some(DONE)) >= DAY * 49);
    }
}

#[test]
fn suspend_counts_towards_renewal() {
    let mut script = Script::valid(0);
    script.pass(DAY * 60);
    assert_eq!(script.step(Action::NewKey, DONE), Duration::ZERO);
}

#[test]
fn a_short_lifetime_causes_no_storm() {
    let mut script = Script::valid(1);
    script.pass(DAY * 99 - SECOND * 5);
    script.step(Action::NewKey, DONE);
    for _ in 0..5 {
        let brief = Validity {
            not_after: script.now.cluster + SECOND * 6,
            ..validity(script.now.cluster - SECOND * 4)
        };
        script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Issued(brief)));
        for action in [Action::Stage, Action::Prove, Action::Promote] {
            script.step(action, DONE);
        }
        assert_eq!(script.step(Action::NewKey, DONE), limits::RENEWAL_GAP);
    }
}

#[test]
fn a_certificate_that_is_about_to_end_does_not_replace_one_that_works() {
    for fallbacks in [0, 1] {
        let mut script = Script::valid(fallbacks);
        script.step(Action::NewKey, DONE);
        let brief = Validity { not_after: script.now.cluster + SECOND * 6, ..validity(script.now.cluster) };
        script.step(Action::Submit(OWN), Outcome::Csr(CsrState::Issued(brief)));
        script.step(Action::NewKey, DONE);
    }
}

fn unproven() -> Policy {
    Policy { proof: Proof::Contents, renews_itself: false, ..policy() }
}

#[test]
fn without_proof_a_candidate_replaces_nothing_until_the_time_is_known() {
    let brief = Validity { not_after: EPOCH + DAY * 51, ..validity(EPOCH + DAY * 50) };
    let mut script = Script::start(unproven(), Duration::ZERO, Some(Pending::Candidate(brief)), 1);
    for _ in 0..5 {
        script.step(Action::Check(Auth::Anonymous), UNREACHABLE);
    }
    script.now.cluster = EPOCH + DAY * 60;
    script.step(Action::Check(Auth::Anonymous), DONE);
    script.step(Action::NewKey, DONE);
}

#[test]
fn a_first_certificate_that_was_promoted_offline_is_renewed() {
    let stored = Stored { current: None, pending: Some(Pending::Candidate(validity(EPOCH))) };
    let lifecycle = Lifecycle::new(unproven(), stored, 1, 1);
    let mut script = Script { lifecycle, ..Script::start(policy(), DAY, None, 0) };
    script.serve(|action| (action != Action::NewKey).then_some(DONE));
    assert_eq!(script.now.cluster, EPOCH + DAY * 50);
}

#[test]
fn one_wild_date_does_not_lock_the_server_out() {
    let local = |span| LocalTime { boot: BootTime(0) + span, wall: WallTime(0) };
    let mut clock = ClusterClock::default();
    clock.set_floor(Some(EPOCH));
    clock.observe_date(local(Duration::ZERO), EPOCH + DAY * 5000, Duration::ZERO);
    assert!(clock.verification_time(local(SECOND), EPOCH - DAY) > EPOCH + DAY * 5000);
    assert_eq!(clock.verification_time(local(limits::TIME_RECHECK), EPOCH - DAY), EPOCH);
}

#[test]
fn the_time_is_asked_again_when_a_wrong_date_ends_the_certificate_and_the_candidate_gets_no_answer() {
    let mut script = Script::staged();
    script.now.cluster = EPOCH + DAY * 101;

    let waited = script.serve(|action| (action != Action::Check(Auth::Anonymous)).then_some(UNREACHABLE));

    assert!(waited <= limits::TIME_RECHECK, "{waited:?}");
}
