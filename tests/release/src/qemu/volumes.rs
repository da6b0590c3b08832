//! Steps with a volume: the manual's recipe for systemd, and power cuts while a Secret changes.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{scope, sleep};
use std::time::Instant;

use keylet_tests::manual;

use super::guest::Guest;

const UPLOADER: &str =
    "#!/bin/sh\necho \"started with $(cat $CREDENTIALS_DIRECTORY/password)\"\nexec sleep 1d\n";

/// Lets the guest read in a namespace that has its name, and returns the recipe's configuration for that.
fn prepare(guest: &Guest) -> String {
    guest.plane.allow_reading(&guest.name, &format!("system:node:{}", guest.name));
    manual::example("recipes.md", "/etc/keylet/config.yaml, for systemd").replace("edge/", "{name}/")
}

pub fn service_restarts_when_its_secret_changes(guest: &mut Guest) {
    for unit in ["uploader-restart.path", "uploader-restart.service", "uploader.service"] {
        let path = format!("/etc/systemd/system/{unit}");
        guest.write(&path, "644", &manual::example("recipes.md", &path));
    }
    guest.write("/usr/local/bin/uploader", "755", UPLOADER);
    // The guest has BusyBox in place of coreutils.
    guest.sh("ln -s $(which touch) /usr/bin/touch");
    guest.sh(&manual::example("recipes.md", "on the box"));
    let configuration = prepare(guest);
    guest.configure(&configuration);
    for password in ["first", "second"] {
        guest.plane.put_secret(&guest.name, &guest.name, &[("password", password)]);
        guest.until(&format!("journalctl --output=cat | grep -x 'started with {password}'"));
    }
    guest.sh("systemctl is-active uploader; systemctl disable --now uploader-restart.path uploader");
    guest.configure("");
}

/// The guest runs without systemd, and has enrolled.
pub fn power_cuts_leave_the_files_of_one_version(guest: &mut Guest, cuts: usize, random: &mut fastrand::Rng) {
    let (plane, name, configuration) = (guest.plane, guest.name.clone(), prepare(guest));
    guest.write("/etc/keylet/config.yaml", "644", &configuration);
    guest.sh("sync");
    let is_done = AtomicBool::new(false);
    let change_the_secret = || {
        for version in (0..).take_while(|_| !is_done.load(Ordering::Relaxed)) {
            let (value, last_key) = (format!("{version}\n"), ["even", "odd"][version % 2]);
            plane.put_secret(&name, &name, &[("a", &value), ("b", &value), (last_key, &value)]);
            sleep(std::time::Duration::from_millis(200));
        }
    };
    scope(|scope| {
        scope.spawn(change_the_secret);
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
            (0..cuts).for_each(|_| cut_during_an_update(guest, random.f64()));
        }));
        is_done.store(true, Ordering::Relaxed);
        outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    });
}

/// Cuts the power after `share` of the time that an update takes.
fn cut_during_an_update(guest: &mut Guest, share: f64) {
    guest.sh("keylet run >/keylet.log 2>&1 &");
    let wait_for_update = |guest: &mut Guest, count: usize| {
        guest.until(&format!("test $(grep -c 'at version' /keylet.log) -ge {count}"));
        Instant::now()
    };
    let first = wait_for_update(guest, 1);
    sleep((wait_for_update(guest, 2) - first).mul_f64(share));
    guest.cut_power();
    guest.power_on();
    // A link of a version that was not committed leads nowhere.
    let found = guest.sh("cd /var/lib/keylet/uploader; grep -s . * || true");
    let version: usize =
        found.lines().next().and_then(|line| line.strip_prefix("a:")?.parse().ok()).expect(&found);
    assert_eq!(found, format!("a:{version}\nb:{version}\n{}:{version}", ["even", "odd"][version % 2]));
}
