//! The alert rules in the package, under `promtool test rules`.

use std::path::PathBuf;
use std::process::Command;

use keylet_tests::{Scratch, process, tools};
use serde_json::{Value, json};

/// Series with their values minute by minute, and the alerts that fire at some minutes. No other may.
struct Case<'a> {
    series: &'a [(&'a str, &'a str)],
    firing: &'a [(u32, &'a [&'a str])],
}

/// A file that the package installs as an example.
pub fn example(name: &str) -> PathBuf {
    tools::workspace().join("cross/package/root/usr/share/doc/keylet/examples").join(name)
}

/// Runs the cases with `always` beside their series, and checks that each rule of the file fires in one.
fn check(file: &str, always: &[(&str, &str)], cases: &[Case]) {
    let test = |Case { series, firing }: &Case| {
        let unchanged = always.iter().filter(|(name, _)| !series.iter().any(|(own, _)| own == name));
        let input = unchanged.chain(*series).map(|(name, values)| json!({"series": name, "values": values}));
        let expectation = |(minute, alerts): &(u32, &[&str])| {
            let sample = |alert| json!({"labels": format!("{{alertname=\"{alert}\"}}"), "value": 1});
            json!({
                "expr": "count by (alertname) (ALERTS{alertstate=\"firing\"})",
                "eval_time": format!("{minute}m"),
                "exp_samples": Vec::from_iter(alerts.iter().map(sample)),
            })
        };
        let expectations = Vec::from_iter(firing.iter().map(expectation));
        json!({"interval": "1m", "input_series": Vec::from_iter(input), "promql_expr_test": expectations})
    };
    let tests: Value =
        json!({"rule_files": [example(file)], "tests": Vec::from_iter(cases.iter().map(test))});
    let directory = Scratch::new("alerts");
    let mut promtool = Command::new(tools::promtool().unwrap());
    process::run(promtool.args(["test", "rules"]).arg(directory.write("test.yaml", tests.to_string())))
        .success();

    let rules = std::fs::read_to_string(example(file)).unwrap();
    for alert in rules.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(tests.to_string().contains(alert), "no case fires {alert}");
    }
}

#[test]
fn a_boxs_rules_catch_a_late_renewal_a_lasting_warning_and_a_dead_daemon() {
    let cases = [
        Case {
            series: &[
                ("keylet_certificate_renewal_timestamp_seconds", "3600+0x400"),
                ("keylet_certificate_expiry_timestamp_seconds", "14400+0x400"),
            ],
            firing: &[
                (30, &[]),
                (180, &["KeyletRenewalOverdue"]),
                (300, &["KeyletRenewalOverdue", "KeyletCertificateExpired"]),
            ],
        },
        Case {
            series: &[(r#"keylet_problem{severity="problem"}"#, "1+0x400")],
            firing: &[(50, &[]), (70, &["KeyletProblem"])],
        },
        Case {
            series: &[(r#"keylet_problem{severity="warning"}"#, "1+0x400")],
            firing: &[(350, &[]), (370, &["KeyletWarning"])],
        },
        Case {
            series: &[("keylet_running", "1+0x20 0+0x20")],
            firing: &[(25, &[]), (35, &["KeyletNotRunning"])],
        },
        Case {
            series: &[(r#"node_systemd_unit_state{name="keylet.service",state="active"}"#, "1+0x20 0+0x20")],
            firing: &[(25, &[]), (35, &["KeyletNotRunning"])],
        },
    ];
    check("alerts.yaml", &[], &cases);
}

#[test]
fn the_fleets_rules_fire_once_for_each_fault_and_not_for_a_healthy_fleet() {
    const READY: &str = "keylet_controller_ready";
    const EXPIRY: &str = r#"keylet_fleet_box_certificate_expiry_timestamp_seconds{box="a"}"#;
    const CAN_RECOVER: &str = r#"keylet_fleet_box_can_recover{box="a"}"#;
    const SILENT: &str = r#"keylet_fleet_box_silent{box="a"}"#;
    const WAITING: &str = r#"keylet_fleet_boxes{state="waiting"}"#;
    const OVERDUE: (&str, &str) = (r#"keylet_fleet_box_problem{box="a",reason="Overdue"}"#, "1+0x120");
    let healthy = [
        (READY, "1+0x120"),
        (EXPIRY, "86400+0x120"),
        (CAN_RECOVER, "1+0x120"),
        (SILENT, "0+0x120"),
        (WAITING, "0+0x120"),
    ];
    let cases = [
        Case { series: &[], firing: &[(120, &[])] },
        Case {
            series: &[
                (SILENT, "1+0x120"),
                (r#"keylet_fleet_box_silent{box="a",instance="other"}"#, "1+0x120"),
            ],
            firing: &[(20, &[]), (40, &["KeyletBoxSilent"])],
        },
        Case { series: &[OVERDUE], firing: &[(120, &[])] },
        Case { series: &[(CAN_RECOVER, "0+0x120")], firing: &[(120, &[])] },
        Case {
            series: &[(CAN_RECOVER, "0+0x120"), OVERDUE, (EXPIRY, "9000000+0x120")],
            firing: &[(120, &[])],
        },
        Case { series: &[(CAN_RECOVER, "0+0x120"), OVERDUE], firing: &[(20, &["KeyletBoxWillBeStranded"])] },
        Case {
            series: &[(r#"keylet_fleet_box_problem{box="a",reason="HookFailed"}"#, "1+0x120")],
            firing: &[(50, &[]), (70, &["KeyletBoxProblem"])],
        },
        Case {
            series: &[(r#"keylet_fleet_box_last_recovery_timestamp_seconds{box="a"}"#, "_x9 600+0x110")],
            firing: &[(5, &[]), (15, &["KeyletBoxRecovered"]), (75, &[])],
        },
        Case { series: &[(WAITING, "0+0x9 2+0x20")], firing: &[(12, &[]), (20, &["KeyletStrangerWaiting"])] },
        Case { series: &[(READY, "1+0x9 0+0x20")], firing: &[(12, &[]), (20, &["KeyletControllerDown"])] },
        Case { series: &[(READY, "1+0x9 stale")], firing: &[(12, &[]), (20, &["KeyletControllerDown"])] },
        Case {
            series: &[("keylet_controller_oldest_pending_csr_age_seconds", "0+60x30")],
            firing: &[(10, &[]), (20, &["KeyletCsrPending"])],
        },
        Case {
            series: &[("keylet_controller_cluster_unsafe", "0+0x9 1+0x9")],
            firing: &[(5, &[]), (15, &["KeyletClusterUnsafe"])],
        },
    ];
    check("fleet-alerts.yaml", &healthy, &cases);
}
