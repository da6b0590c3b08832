//! The scenario of a box that is flashed with a prepared image, and that nobody ever logs in to.

use keylet_tests::pki::Template;
use keylet_tests::wait;

use super::guest::{BOOTSTRAP, CURRENT_PEM, Guest};
use crate::runner::{report_figure, step};

pub fn run(guest: &mut Guest) {
    step("first_boot_enrols", || first_boot_enrols(guest));
    step("service_is_confined", || service_is_confined(guest));
    step("certificate_rotates", || certificate_rotates(guest));
    step("replaced_certificate_is_picked_up", || replaced_certificate_is_picked_up(guest));
    step("controller_runs_only_on_request", || controller_runs_only_on_request(guest));
    step("reboot_makes_no_request", || reboot_makes_no_request(guest, "true"));
    step("watchdog_restarts_a_stopped_process", || watchdog_restarts_a_stopped_process(guest));
    step("read_only_root_reboots_and_rotates", || read_only_root_reboots_and_rotates(guest));
    step("read_only_state_still_serves", || read_only_state_still_serves(guest));
}

/// Runs only the steps that enrol and rotate, which report the daemon's memory.
pub fn memory(guest: &mut Guest) {
    first_boot_enrols(guest);
    certificate_rotates(guest);
}

/// Enrols from a bootstrap kubeconfig that only root can read.
fn first_boot_enrols(guest: &mut Guest) {
    guest.power_on();
    guest.write(BOOTSTRAP, "600", &guest.bootstrap_kubeconfig());
    guest.start_systemd();
    let status = guest.wait_for_health();
    assert_eq!(status["warnings"], serde_json::json!([]));
    guest.assert_accepted();
    assert_eq!(guest.requests(), 1);
    wait::until("systemctl status to show the state", || guest.service("StatusText").contains("valid"));
    guest.report_memory("after enrolment");
}

fn service_is_confined(guest: &mut Guest) {
    let (pid, user) = (guest.service("MainPID"), guest.sh("id -u keylet"));
    let process = guest.sh(&format!("cat /proc/{pid}/status"));
    assert_eq!(crate::field(&process, "Uid").to_string(), user);
    assert_ne!(user, "0");
    for (name, expected) in [("CapPrm", 0), ("CapBnd", 0), ("NoNewPrivs", 1), ("Seccomp", 2)] {
        assert_eq!(crate::field(&process, name), expected, "{name}");
    }
    assert_eq!(guest.sh(&format!("stat -L -c '%U %a' {CURRENT_PEM}")), "keylet 600");

    let verdict = guest.sh("systemd-analyze security --threshold=15 keylet.service");
    report_figure(verdict.lines().last().unwrap_or_default());
    let units = "/usr/lib/systemd/system/keylet*";
    assert_eq!(guest.sh(&format!("systemd-analyze verify --man=no {units}")), "");
}

fn certificate_rotates(guest: &mut Guest) {
    let pid = guest.service("MainPID");
    guest.configure("renewAfter: 5s\n");
    guest.wait_for_renewal();
    guest.wait_for_renewal();
    guest.assert_accepted();
    let renewal = guest.plane.csrs(&guest.name).pop().expect("a request");
    assert_eq!(renewal.username(), format!("system:node:{}", guest.name));

    // The next step needs an output, and no renewal in flight.
    guest.configure("outputs: [{dir: /run/keylet/app}]\n");
    guest.until("test -e /run/keylet/app/tls.crt");
    guest.wait_for_health();
    assert_eq!(guest.service("MainPID"), pid);
    guest.report_memory("after rotation");
}

fn replaced_certificate_is_picked_up(guest: &mut Guest) {
    let (pid, requests) = (guest.service("MainPID"), guest.requests());
    let pair = guest.plane.client_ca().issue(&Template::node(&guest.name));
    guest.write("/new.pem", "600", &(pair.certificate.pem() + &pair.key.pem()));
    guest.sh(&format!("chown keylet: /new.pem; mv /new.pem {CURRENT_PEM}"));
    // Only the daemon writes the output, so this is its own view.
    let expected = pair.certificate.pem();
    wait::until("the output to follow", || guest.sh("cat /run/keylet/app/tls.crt") == expected.trim());
    assert_eq!((guest.service("MainPID"), guest.requests()), (pid, requests));
}

fn controller_runs_only_on_request(guest: &mut Guest) {
    assert_eq!(guest.try_sh("systemctl is-enabled keylet-controller").1, "disabled");
    guest.write(
        "/etc/keylet/controller.kubeconfig",
        "600",
        &guest.kubeconfig_with(guest.plane.admin_token()),
    );
    guest.write(
        "/etc/default/keylet-controller",
        "644",
        "KEYLET_CONTROLLER_ARGS=--controllers=tokencleaner\n",
    );
    let pid = guest
        .sh("systemctl start keylet-controller; systemctl show --value --property=MainPID keylet-controller");
    let user = crate::field(&guest.sh(&format!("cat /proc/{pid}/status")), "Uid");
    assert!(user != 0 && user.to_string() != guest.sh("id -u keylet"));
    // Only a watch that the server has granted stays open without a complaint.
    guest.until(&format!("awk '$4 == \"01\" && $8 == {user}' /proc/net/tcp | grep ."));
    assert_eq!(guest.sh(&format!("sleep 2; journalctl --quiet --priority=warning _PID={pid}")), "");
    guest.sh("systemctl stop keylet-controller");
}

/// `prepare` runs after the reboot, before systemd.
fn reboot_makes_no_request(guest: &mut Guest, prepare: &str) {
    let (before, requests) = (guest.wait_for_health(), guest.requests());
    guest.reboot();
    guest.sh(prepare);
    guest.start_systemd();
    guest.sh("systemctl start keylet-wait");
    assert_eq!(guest.wait_for_health()["identity"], before["identity"]);
    assert_eq!(guest.requests(), requests);
}

fn watchdog_restarts_a_stopped_process(guest: &mut Guest) {
    assert_eq!(guest.service("WatchdogUSec"), "3min");
    let (certificate, requests) = (guest.certificate(), guest.requests());
    guest.drop_in("impatient", "[Service]\nWatchdogSec=12s\nRestartSec=0\n");
    let pid = guest.service("MainPID");
    let mut feedings = std::collections::BTreeSet::new();
    wait::until("an idle daemon to feed the watchdog twice", || {
        guest.sh("sleep 1");
        feedings.insert(guest.service("WatchdogTimestampMonotonic"));
        feedings.len() > 2
    });
    assert_eq!(guest.service("MainPID"), pid);

    guest.sh(&format!("kill -STOP {pid}"));
    wait::until("a restart", || guest.try_sh("sleep 1").0 && guest.service("NRestarts") != "0");
    guest.sh("journalctl --unit=keylet | grep 'Watchdog timeout'");
    guest.wait_for_health();
    assert_ne!(guest.service("MainPID"), pid);
    assert_eq!((guest.certificate(), guest.requests()), (certificate, requests));
    guest.sh("rm /etc/systemd/system/keylet.service.d/impatient.conf");
}

/// As on an A/B image: the state directory is a partition, and nothing else can be written.
fn read_only_root_reboots_and_rotates(guest: &mut Guest) {
    let prepare = "mount /dev/vdb /mnt; cp -a /var/lib/keylet/. /mnt; rm -r /var/lib/keylet/*; umount /mnt
        mount /dev/vdb /var/lib/keylet; mount -o remount,ro /";
    guest.sh("mkdir -p /mnt");
    reboot_makes_no_request(guest, prepare);
    assert!(guest.try_sh("touch /etc/probe").1.contains("Read-only file system"));
    guest.rotate();
}

/// Makes the state directory read-only, as the kernel does after a disk error.
fn read_only_state_still_serves(guest: &mut Guest) {
    let certificate = guest.certificate();
    guest.sh("systemctl stop keylet; rm -r /run/keylet/app; mount -o remount,ro /var/lib/keylet");
    guest.sh("systemctl start keylet keylet-wait");
    guest.until("test -e /run/keylet/app/tls.crt");
    assert!(!guest.try_sh("keylet rotate --timeout 5s").0);
    guest.wait_for_reason("StateUnwritable");
    assert_eq!(guest.sh("cat /run/keylet/app/tls.crt"), certificate.pem().trim());
}
