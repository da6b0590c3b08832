//! The scenario of a box that loses power while it rotates as fast as it can.

use std::thread::sleep;
use std::time::Instant;

use super::PowerCuts;
use super::guest::{CURRENT_PEM, Guest};
use super::volumes;
use crate::runner::{report_figure, step};

/// The longest wait before a cut, counted in rotations. A cut is thus as likely at any point of a
/// rotation, however slow the machine is.
const LATEST_CUT: f64 = 2.0;

/// Runs without systemd, whose boot would take most of the time. The box has no token to fall back on.
pub fn run(guest: &mut Guest, cuts: &PowerCuts) {
    let mut random = fastrand::Rng::with_seed(cuts.seed);
    step("power_cuts_lose_no_identity", || {
        report_figure(&format!("{} cuts with --seed {}", cuts.count, cuts.seed));
        // A slow disk makes the writes a large share of each rotation.
        guest.hardware.slow_disk = true;
        guest.power_on();
        // On armhf this is the ARMv7 build, which the package does not hold.
        guest.sh("cd /packages; tar -xzf keylet.tar.gz; cp keylet-*/usr/bin/keylet /usr/bin; sync");
        guest.join("");
        let (mut rotations, mut unreported) = (0, 0);
        for cut in 0..cuts.count {
            let reported = rotate_until_cut(guest, cut % 2 == 0, random.f64() * LATEST_CUT);
            guest.power_on();
            let found = assert_identity_intact(guest);
            let (last, superseded) = reported.split_last().expect("a rotation before the cut");
            assert!(!superseded.contains(&found), "cut {cut} undid a rotation that had been reported done");
            rotations += superseded.len();
            unreported += usize::from(found != *last);
        }
        // Any cut may undo a deletion, but the next rotation leaves only two certificates and the link.
        guest.rotate();
        let files = guest.sh("ls -A /var/lib/keylet/pki");
        assert_eq!(files.lines().count(), 3, "files pile up:\n{files}");
        report_figure(&format!(
            "{rotations} rotations; {unreported} cuts fell between a promotion and its report"
        ));
    });
    step("power_cuts_leave_the_files_of_one_version", || {
        volumes::power_cuts_leave_the_files_of_one_version(guest, cuts.count.div_ceil(2), &mut random);
    });
}

/// The fingerprint of the identity at the start, and after each rotation that was reported done.
fn rotate_until_cut(guest: &mut Guest, with_daemon: bool, rotations: f64) -> Vec<String> {
    if with_daemon {
        guest.sh("keylet run >/keylet.log 2>&1 &");
        guest.wait_for_status("the daemon", |status| status["running"] == true);
    }
    let machine = guest.machine();
    machine.start(&format!(
        "while md5sum <{CURRENT_PEM}; do said=$(keylet rotate 2>&1) || {{ echo $said; exit 1; }}; done"
    ));
    let (mut lines, start) = (vec![machine.line().expect("an identity")], Instant::now());
    lines.push(machine.line().expect("a first rotation"));
    sleep(start.elapsed().mul_f64(rotations));
    lines.extend(guest.cut_power());
    assert!(lines.iter().all(|line| line.ends_with("  -")), "a rotation failed: {lines:#?}");
    lines
}

/// Looks at the disk before any keylet could repair it. Returns the identity's fingerprint.
fn assert_identity_intact(guest: &mut Guest) -> String {
    guest.assert_accepted();
    let fingerprint = guest.sh(&format!("md5sum <{CURRENT_PEM}"));
    let status = guest.status();
    assert!(status["state"] == "valid" || status["state"] == "renewing", "{status:#}");
    assert!(keylet_tests::device::reported(&status, "StateDamaged").is_none(), "{status:#}");
    fingerprint
}
