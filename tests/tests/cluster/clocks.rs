//! A box whose clock disagrees with the cluster's. The tests cannot move this machine's clock, so an
//! interceptor moves the cluster's: its certificate, its `Date`, and the dates that it issues and accepts.

use std::time::Duration;

use keylet_tests::clock::{self, DAY, HOUR};
use keylet_tests::pki::{Authority, Certificate, Template};
use keylet_tests::receiver::Receiver;
use keylet_tests::{Device, Interceptor, wait};

use crate::control_planes;
use crate::support::*;
use crate::webhooks::plain;

const HALF_A_YEAR: i64 = 180 * DAY;

/// A cluster whose clock is `skew` seconds ahead, and whose serving certificate spans `serving` from its now.
fn cluster(skew: i64, serving: std::ops::Range<i64>) -> Interceptor {
    let (plane, now) = (control_planes::manual_signing(), clock::now() + skew);
    let interceptor = Interceptor::start(plane);
    interceptor.set_skew(skew);
    interceptor.set_certificate(
        &plane.ca.issue(&Template::server(&["127.0.0.1"]).valid(now + serving.start..now + serving.end)),
    );
    interceptor
}

fn issue(device: &Device, skew: i64, lifetime: i64) -> Certificate {
    let issued = sign_next(control_planes::manual_signing(), device, || {
        lasting(lifetime).start + skew..clock::now() + skew + lifetime
    });
    wait::until("the certificate to be promoted", || device.certificate().as_ref() == Some(&issued));
    issued
}

fn enrols_and_renews_by_the_clusters_time(skew: i64, interceptor: &Interceptor) {
    let plane = control_planes::manual_signing();
    let device = bootstrapped(plane, &interceptor.url());
    let daemon = device.daemon();
    issue(&device, skew, 40);
    let last = issue(&device, skew, 10 * DAY);

    let status = device.wait_for_state("valid");
    assert!((status["clockOffsetSeconds"].as_i64().unwrap().abs() - skew.abs()).abs() < 60, "{status:#}");
    assert!(
        (4 * DAY..=5 * DAY + HOUR).contains(&(last.validity.end - time_of(&status, "renewAt"))),
        "{status:#}"
    );
    device.wait_for_reason("ClockWrong");
    let lent = device.run(&["credential"]).success().json();
    assert!(
        (clock::parse(lent["status"]["expirationTimestamp"].as_str().unwrap()) - clock::now()).abs() < 60
    );

    drop(daemon);
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    wait::holds("no further request", Duration::from_secs(8), || plane.csrs(&device.name).len() == 2);
    assert_eq!(device.certificate(), Some(last));
}

#[test]
fn a_box_half_a_year_behind_enrols_and_renews() {
    enrols_and_renews_by_the_clusters_time(HALF_A_YEAR, &cluster(HALF_A_YEAR, -DAY..30 * DAY));
}

#[test]
fn a_box_half_a_year_ahead_keeps_its_identity_and_does_not_loop() {
    enrols_and_renews_by_the_clusters_time(-HALF_A_YEAR, &cluster(-HALF_A_YEAR, -DAY..2 * HALF_A_YEAR));
}

#[test]
fn a_clock_that_is_ahead_raises_no_false_alarm_at_a_start() {
    let (plane, interceptor) =
        (control_planes::manual_signing(), cluster(-HALF_A_YEAR, -DAY..2 * HALF_A_YEAR));
    let (device, receiver) = (bootstrapped(plane, &interceptor.url()), Receiver::start(None));
    device.configure(&format!("webhooks: [{}]", plain(&receiver)));
    let daemon = device.daemon();
    issue(&device, -HALF_A_YEAR, 10 * DAY);
    receiver.wait_for(1, "enrolled");
    daemon.terminate();

    let _daemon = device.daemon();
    device.wait_for_state("valid");

    // Events come in order, so an alarm would be there before this one.
    let _rotate = device.spawn(&["rotate"]);
    issue(&device, -HALF_A_YEAR, 10 * DAY);
    receiver.wait_for(1, "rotated");
    assert!(
        receiver.kinds().iter().all(|kind| kind == "enrolled" || kind == "rotated"),
        "{:?}",
        receiver.kinds()
    );
}

#[test]
fn a_box_that_is_behind_joins() {
    let (plane, device, interceptor) =
        (control_planes::manual_signing(), Device::default(), cluster(HALF_A_YEAR, -DAY..30 * DAY));
    let join = device.start_join(plane, &interceptor.endpoint(), &plane.token(), &[]);
    issue(&device, HALF_A_YEAR, DAY);
    join.finish().success();
}

#[test]
fn a_certificate_from_the_future_is_still_verified_in_full() {
    let plane = control_planes::manual_signing();
    let later = clock::now() + HALF_A_YEAR..clock::now() + 2 * HALF_A_YEAR;
    let wrong_ca = Authority::new("kubernetes").issue(&Template::server(&["127.0.0.1"]).valid(later.clone()));
    let wrong_name = plane.ca.issue(&Template::server(&["other.keylet.test"]).valid(later));
    for pair in [wrong_ca, wrong_name] {
        let interceptor = Interceptor::start(plane);
        interceptor.set_certificate(&pair);
        let device = bootstrapped(plane, &interceptor.url());
        let _daemon = device.daemon();
        device.wait_for_reason("ServerUntrusted");
        assert_only_asks_for_links(&interceptor.seen());
    }
}

#[test]
fn where_the_clock_prevents_verification_status_shows_both_times() {
    let interceptor = cluster(-HALF_A_YEAR, -DAY..DAY);
    let device = bootstrapped(control_planes::manual_signing(), &interceptor.url());
    let _daemon = device.daemon();

    let message = device.wait_for_reason("ClockWrong")["message"].to_string();

    // The tests may run across midnight.
    let mentions =
        |time: i64| [time - HOUR, time].iter().any(|&time| message.contains(&clock::format(time)[..10]));
    assert!(mentions(clock::now()) && mentions(clock::now() - HALF_A_YEAR + DAY), "{message}");
    assert_only_asks_for_links(&interceptor.seen());
}

#[test]
fn a_server_certificate_that_ended_before_the_last_proven_time_is_refused() {
    let (plane, interceptor) = (control_planes::manual_signing(), cluster(HALF_A_YEAR, -DAY..30 * DAY));
    let device = bootstrapped(plane, &interceptor.url());
    device.configure("checkIn: off");
    let daemon = device.daemon();
    issue(&device, HALF_A_YEAR, 10 * DAY);
    daemon.terminate().success();
    // Valid by the box's own clock, and long dead by what the box has seen proven.
    interceptor.set_certificate(&plane.ca.issue(&Template::server(&["127.0.0.1"])));
    let requests = interceptor.seen().len();

    let _daemon = device.daemon();

    device.wait_for_status("a refusal", |status| {
        status["problem"]["message"].to_string().contains("certificate")
    });
    assert_only_asks_for_links(&interceptor.seen()[requests..]);
}

#[test]
fn a_wrong_date_header_does_not_affect_the_next_start() {
    let (plane, interceptor) = (control_planes::manual_signing(), cluster(0, -DAY..30 * DAY));
    let device = bootstrapped(plane, &interceptor.url());
    let daemon = device.daemon();
    let certificate = issue(&device, 0, 10 * DAY);
    drop(daemon);
    interceptor.set_skew(20 * clock::YEAR);
    let (requests, daemon) = (interceptor.seen().len(), device.daemon());
    interceptor.wait_for(requests + 2, |_| true);
    drop(daemon);
    interceptor.set_skew(0);

    let _daemon = device.daemon();

    assert_eq!(device.certificate(), Some(certificate));
    let rotate = device.spawn(&["rotate"]);
    issue(&device, 0, 10 * DAY);
    rotate.finish().success();
}
