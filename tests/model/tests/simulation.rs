//! `KEYLET_SEEDS=17` replays one seed and prints its events; `KEYLET_SEEDS=0..50000` runs more.

use std::ops::Range;
use std::sync::Mutex;
use std::{env, panic, thread};

use keylet_model::simulation::{
    Bug, Stats, Violation, attempts_in_a_day_of_failures, renewals_under_wrong_dates, run,
};

fn seeds() -> Range<u64> {
    let Ok(text) = env::var("KEYLET_SEEDS") else { return 0..1000 };
    let number = |text: &str| text.parse().expect("KEYLET_SEEDS is a number, or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn the_invariants_hold_for_ten_years_of_each_seed() {
    let (traces, waiting) = (seeds().count() == 1, Mutex::new(seeds()));
    let (total, failures) = (Mutex::new(Stats::default()), Mutex::new(Vec::new()));
    let next_seed = || waiting.lock().unwrap().next();
    let work = || {
        while let Some(seed) = next_seed() {
            match panic::catch_unwind(|| run(seed, None, traces)) {
                Ok(Ok(stats)) => {
                    let mut total = total.lock().unwrap();
                    *total = total.and(stats);
                }
                Ok(Err(violation)) => failures.lock().unwrap().push(format!("{seed}: {violation:?}")),
                Err(_) => failures.lock().unwrap().push(format!("{seed}: a panic")),
            }
        }
    };
    thread::scope(|scope| {
        for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let (total, failures) = (total.into_inner().unwrap(), failures.into_inner().unwrap());
    println!("{total:#?}");
    assert!(failures.is_empty(), "replay one with KEYLET_SEEDS=SEED: {failures:?}");
    assert!(traces || (total.recoveries > 0 && total.power_cuts > 0), "the incidents do nothing");
}

#[test]
fn a_seed_replays_exactly() {
    assert_eq!(run(1, None, false), run(1, None, false));
    assert_ne!(run(1, None, false), run(2, None, false));
}

#[test]
fn each_planted_bug_is_caught_by_its_check() {
    for (bug, violation) in [
        (Bug::SkipsProof, Violation::BadReplacement),
        (Bug::DiskIgnoresSync, Violation::LostIdentity),
        (Bug::ForgetsPendingKey, Violation::SecondOutstandingRequest),
        (Bug::RenewsInALoop, Violation::TooManyRequests),
        (Bug::RenewsAtEveryStart, Violation::NeedlessRenewal),
        (Bug::TrustsWallClock, Violation::Stranded),
        (Bug::NeverBacksOff, Violation::Spinning),
        (Bug::NeverSendsTheToken, Violation::Stranded),
        (Bug::HidesRejection, Violation::FalseHealth),
    ] {
        let seed = (0..200).find(|seed| run(*seed, Some(bug), false) == Err(violation));
        println!(
            "{bug:?} gives {violation:?} at seed {}",
            seed.unwrap_or_else(|| panic!("{bug:?} is missed"))
        );
    }
}

/// `docs/promises.md` states this number.
#[test]
fn a_day_of_failures_costs_a_bounded_number_of_attempts() {
    let attempts: Vec<_> = (0..12).map(|seed| attempts_in_a_day_of_failures(seed).unwrap()).collect();
    println!("{attempts:?}");
    assert!(attempts.iter().all(|count| (300..=1500).contains(count)), "{attempts:?}");
}

/// A check-in gets two replies at once, so the time can jump and return between two steps of the manager.
/// About one seed in twenty gets there.
#[test]
fn a_wrong_date_that_the_next_reply_corrects_leaves_no_trace() {
    for seed in 0..100 {
        assert_eq!(renewals_under_wrong_dates(seed, 10), Ok(()), "seed {seed}");
    }
}
