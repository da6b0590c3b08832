//! Scenarios in which a box's clock is wrong, jumps, or passes 2038.

use std::time::Duration;

use keylet_tests::clock::{self, DAY, YEAR};
use keylet_tests::wait;

use super::guest::Guest;
use crate::runner::{report_figure, step};

const ONE_YEAR: &str = "expirationSeconds: 31536000\n";

/// 2038-01-19T03:14:07Z, the last second of a signed 32-bit time.
const LAST_SECOND: i64 = i32::MAX as i64;

pub fn run(guest: &mut Guest) {
    step("dead_rtc_enrols_from_a_systemd_credential", || dead_rtc_enrols_from_a_systemd_credential(guest));
    step("step_past_expiry_keeps_the_identity", || step_past_expiry_keeps_the_identity(guest));
    step("renews_across_steps_both_ways", || renews_across_steps_both_ways(guest));
    step("heartbeats_go_on_after_a_backward_step", || heartbeats_go_on_after_a_backward_step(guest));
    step("dead_rtc_reboots_and_rotates", || dead_rtc_reboots_and_rotates(guest));
}

/// systemd moves a clock at 1970 to its own build date, which is before the cluster's certificates
/// begin. The root is read-only from the first boot, with an empty partition for the state.
fn dead_rtc_enrols_from_a_systemd_credential(guest: &mut Guest) {
    guest.hardware.dead_rtc = true;
    guest.power_on();
    guest.write("/etc/credstore/keylet.bootstrap", "600", &guest.bootstrap_kubeconfig());
    guest.write("/etc/keylet/config.yaml", "644", ONE_YEAR);
    guest.sh("mount /dev/vdb /var/lib/keylet; mount -o remount,ro /");
    guest.start_systemd();
    guest.wait_for_health();
    guest.assert_accepted();
    assert_eq!(guest.requests(), 1);

    let behind = clock::now() - now(guest);
    assert!(behind > DAY, "the guest's clock is not wrong, or keylet has set it");
    report_figure(&format!("the clock was {} days behind", behind / DAY));
    guest.sh("mount -o remount,rw /");
}

fn step_past_expiry_keeps_the_identity(guest: &mut Guest) {
    let (certificate, pid) = (guest.certificate(), guest.service("MainPID"));
    set(guest, certificate.validity.end + YEAR);
    // Twice the least time between two renewals.
    wait::holds("the identity is kept", Duration::from_secs(10), || {
        guest.sh("sleep 1; keylet status");
        guest.requests() == 1
    });
    assert_eq!((guest.certificate(), guest.service("MainPID")), (certificate, pid));
    guest.rotate();
}

fn renews_across_steps_both_ways(guest: &mut Guest) {
    let pid = guest.service("MainPID");
    guest.configure(&format!("{ONE_YEAR}renewAfter: 5s\n"));
    for offset in [-3 * YEAR, 5 * YEAR] {
        set(guest, clock::now() + offset);
        // The first may have been under way before the step.
        guest.wait_for_renewal();
        guest.wait_for_renewal();
        guest.assert_accepted();
    }
    guest.configure(ONE_YEAR);
    guest.wait_for_status("a distant renewal", |status| {
        let renew_at = status["identity"]["renewAt"].as_str().map(clock::parse);
        status["state"] == "valid" && renew_at.is_some_and(|at| (DAY..YEAR).contains(&(at - clock::now())))
    });
    assert_eq!(guest.service("MainPID"), pid);
}

/// The node-lifecycle controller counts a heartbeat only if its time is later than the last one's.
fn heartbeats_go_on_after_a_backward_step(guest: &mut Guest) {
    let lease = format!("/apis/coordination.k8s.io/v1/namespaces/kube-node-lease/leases/{}", guest.name);
    let plane = guest.plane;
    let renewed = || plane.get(&lease)["spec"]["renewTime"].as_str().map(clock::parse);
    guest.configure(&format!("{ONE_YEAR}node: {{register: true, heartbeat: 1s}}\n"));
    wait::some("a heartbeat", renewed);

    let ahead = now(guest);
    set(guest, clock::now() - YEAR);

    let stepped = clock::now();
    let at = wait::some("heartbeats after the step", || renewed().filter(|at| *at > stepped + 2));
    assert!(at < clock::now() + 60, "the heartbeat is not in the cluster's time");
    guest.configure(ONE_YEAR);
    set(guest, ahead);
}

/// The last boot ended five years ahead. This one is in 1970, with no systemd to improve on that.
fn dead_rtc_reboots_and_rotates(guest: &mut Guest) {
    let (certificate, requests) = (guest.certificate(), guest.requests());
    guest.reboot();
    guest.sh("mount /dev/vdb /var/lib/keylet; keylet run >/keylet.log 2>&1 &");
    guest.wait_for_health();
    assert_eq!((guest.certificate(), guest.requests()), (certificate, requests));
    guest.rotate();
    assert!(now(guest) < YEAR, "the guest's clock is not at 1970, or keylet has set it");
}

/// Runs the box build across the end of 32-bit time. The guest does not start systemd, which in this
/// Debian release has a 32-bit time itself.
pub fn crosses_2038(guest: &mut Guest) {
    step("renews_across_2038", || {
        guest.power_on();
        assert!(guest.try_sh("keylet fleet list").1.contains("box build"), "the guest has the full build");
        guest.write("/etc/keylet/config.yaml", "644", "renewAfter: 5s\n");
        set(guest, LAST_SECOND - DAY);
        guest.join("");
        assert!(guest.certificate().validity.end > LAST_SECOND);
        let pid = guest.sh("keylet run >/keylet.log 2>&1 & echo $!");
        guest.wait_for_health();

        set(guest, LAST_SECOND - 3);
        guest.sh("sleep 5");
        assert!(now(guest) > LAST_SECOND);
        guest.wait_for_renewal();
        guest.wait_for_renewal();
        guest.assert_accepted();
        guest.sh(&format!("kill {pid}"));
        guest.wait_for_status("the daemon to end", |status| status["running"] == false);
    });
    step("commands_work_after_2038", || {
        guest.sh("keylet status; keylet credential");
        guest.rotate();
        guest.sh("keylet reset --force");
        guest.join("");
        guest.sh("keylet run >/keylet.log 2>&1 &");
        guest.wait_for_renewal();
        guest.assert_accepted();
    });
}

fn set(guest: &mut Guest, seconds: i64) {
    guest.sh(&format!("date -s @{seconds}"));
}

/// The guest's time, read from the kernel, since a 32-bit `date` cannot tell after 2038.
fn now(guest: &mut Guest) -> i64 {
    let sum = "awk '/^btime/ { booted = $2 } END { printf \"%.0f\", booted + $1 }' /proc/stat /proc/uptime";
    guest.sh(sum).parse().expect("seconds")
}
