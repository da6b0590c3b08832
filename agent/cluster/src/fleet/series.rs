//! The fleet's Prometheus series, as the controller serves them and `fleet list -o prometheus` prints them.

use super::list::BoxList;
use super::status::{BoxStatus, State, is_silent};
use crate::prometheus::Exposition;

/// A gauge with one sample for each box in service that it has a value for, at a given time.
struct BoxGauge {
    name: &'static str,
    help: &'static str,
    value: fn(&BoxStatus, i64) -> Option<i64>,
}

const GAUGES: [BoxGauge; 5] = [
    BoxGauge {
        name: "keylet_fleet_box_certificate_expiry_timestamp_seconds",
        help: "When the last certificate that the box reported ends.",
        value: |status, _| Some(status.readable_report()?.check_in.not_after),
    },
    BoxGauge {
        name: "keylet_fleet_box_last_contact_timestamp_seconds",
        help: "The time of the box's last check-in or heartbeat.",
        value: |status, _| Some(status.readable_report()?.last_contact),
    },
    BoxGauge {
        name: "keylet_fleet_box_silent",
        help: "Whether the box has missed two check-ins, or has enrolled and made none.",
        value: |status, now| {
            let has_missed = status.readable_report().is_some_and(|report| is_silent(report, now));
            Some((has_missed || status.state == State::Silent).into())
        },
    },
    BoxGauge {
        name: "keylet_fleet_box_can_recover",
        help: "Whether the box could get a new certificate by itself after its own has expired.",
        value: |status, _| Some(status.way_back().is_some().into()),
    },
    BoxGauge {
        name: "keylet_fleet_box_last_recovery_timestamp_seconds",
        help: "When the box last got a certificate with its recovery key.",
        value: |status, _| status.record.as_ref()?.recovered,
    },
];

/// Writes the count of each state, and the series of each box in service.
///
/// Waiting boxes are only counted, since whoever has a token can make up any number of names.
pub fn write_series(out: &mut Exposition, boxes: &BoxList, now: i64) {
    out.gauge("keylet_fleet_boxes", "The number of boxes in each state.");
    for state in State::ALL {
        let count = match state {
            State::Waiting => boxes.waiting,
            _ => boxes.items.iter().filter(|status| status.state == state).count(),
        };
        out.sample(&[("state", state.name())], i64::try_from(count).unwrap_or(i64::MAX));
    }
    let is_in_service =
        |it: &&BoxStatus| !matches!(it.state, State::Waiting | State::Listed | State::Retired);
    let in_service: Vec<_> = boxes.items.iter().filter(is_in_service).map(|it| (it, identity(it))).collect();
    out.gauge("keylet_fleet_box_info", "The state of the box, and the version of keylet that it reports.");
    for (status, identity) in &in_service {
        let (state, version) = (status.state.name(), status.version().unwrap_or_default());
        out.sample(
            &[("box", &status.name), ("identity", identity), ("state", state), ("version", version)],
            1,
        );
    }
    out.gauge("keylet_fleet_box_problem", "1 for a box that has a problem, with its reason.");
    for (status, identity) in &in_service {
        if let Some(problem) = &status.problem {
            out.sample(&[("box", &status.name), ("identity", identity), ("reason", &problem.reason)], 1);
        }
    }
    for BoxGauge { name, help, value } in GAUGES {
        out.gauge(name, help);
        for (status, identity) in &in_service {
            if let Some(value) = value(status, now) {
                out.sample(&[("box", &status.name), ("identity", identity)], value);
            }
        }
    }
}

/// The `identity` label. It differs between a node and another box of the same name, so no series comes twice.
fn identity(status: &BoxStatus) -> String {
    if status.is_node() { "node".to_owned() } else { status.identity().unwrap_or("unknown".to_owned()) }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use keylet_kube::api::lease::Namespace;

    use super::super::Fleet;
    use super::super::status::tests::{NOW, record, report};
    use super::*;

    fn samples(fleet: &Fleet) -> Vec<String> {
        let mut out = Exposition::default();
        write_series(&mut out, &fleet.boxes(NOW), NOW);
        out.into_text().lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect()
    }

    #[test]
    fn two_leases_under_one_damaged_record_give_no_series_twice() {
        let mut fleet = Fleet::default();
        fleet.records.push(record("a", |it| it.kind = None));
        fleet.reports = vec![report("a", |_| {}), report("a", |it| it.namespace = Namespace::Nodes)];
        let samples = samples(&fleet);
        let series: BTreeSet<_> = samples.iter().map(|line| line.rsplit_once(' ').unwrap().0).collect();
        assert_eq!((series.len(), samples.len()), (19, 19));
    }

    #[test]
    fn a_box_that_reported_a_problem_and_then_fell_silent_shows_both() {
        let mut fleet = Fleet::default();
        fleet.reports.push(report("a", |it| {
            (it.last_contact, it.check_in.problem) = (NOW - 9000, Some("HookFailed: exit 1".to_owned()));
        }));
        for expected in [
            r#"keylet_fleet_boxes{state="problem"} 1"#,
            r#"keylet_fleet_box_silent{box="a",identity="unknown"} 1"#,
            r#"keylet_fleet_box_problem{box="a",identity="unknown",reason="HookFailed"} 1"#,
        ] {
            assert!(samples(&fleet).iter().any(|line| line == expected), "{expected}");
        }
    }
}
