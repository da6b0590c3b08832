//! The scenario of a box without systemd. It runs the box build, first under BusyBox init alone and then
//! under OpenRC, and is set up with the commands that the manual shows.

use keylet_tests::{manual, wait};

use super::guest::{BOOTSTRAP, CURRENT_PEM, Guest};
use crate::runner::step;

/// Turns the Debian guest into a BusyBox one: its init, its shell, and no other start-stop-daemon.
const USE_BUSYBOX: &str = "
    for program in /sbin/init /sbin/start-stop-daemon /bin/sh; do
        ln -sf /bin/busybox $program
    done
    rm /usr/bin/keylet
    mkdir -p /var/log
    echo '::respawn:/bin/busybox syslogd -n -O /keylet.log' >/etc/inittab
    cd /packages; tar -xzf keylet.tar.gz; mv keylet-*/ tarball
";

/// As on Alpine, BusyBox init starts OpenRC. The initramfs has already done the work of `localmount`.
/// Debian's OpenRC changes user through PAM, which nothing has configured in this guest.
const USE_OPENRC: &str = r"
    tar -C /packages/openrc -cf - bin etc lib sbin usr | /bin/tar -C / --skip-old-files -xf -
    rm -r /etc/init.d/* /etc/runlevels/*
    mkdir /etc/runlevels/sysinit /etc/runlevels/boot /etc/runlevels/default
    printf '#!/sbin/openrc-run\nstart() { true; }\n' >/etc/init.d/localmount
    chmod 755 /etc/init.d/localmount
    mkdir -p /etc/pam.d
    printf '%s required pam_permit.so\n' auth account session >/etc/pam.d/supervise-daemon
    sed -i /keylet-service/d /etc/inittab
    printf '::sysinit:/sbin/openrc sysinit\n::once:/sbin/openrc default\n' >>/etc/inittab
";

pub fn run(guest: &mut Guest) {
    step("busybox_init_enrols_at_first_boot", || busybox_init_enrols_at_first_boot(guest));
    step("busybox_init_runs_it_unprivileged", || runs_unprivileged(guest));
    step("busybox_init_restarts_it", || restarts_after_a_kill(guest));
    step("busybox_init_reloads_it", || reloads(guest, &example("Reload under BusyBox init")));
    step("busybox_init_reboot_makes_no_request", || reboot_makes_no_request(guest));

    step("openrc_starts_it", || openrc_starts_it(guest));
    step("openrc_runs_it_unprivileged", || runs_unprivileged(guest));
    step("openrc_restarts_it", || restarts_after_a_kill(guest));
    step("openrc_reloads_it", || reloads(guest, "rc-service keylet reload"));
    step("openrc_reboot_makes_no_request", || reboot_makes_no_request(guest));
    step("openrc_stops_it", || openrc_stops_it(guest));
}

fn busybox_init_enrols_at_first_boot(guest: &mut Guest) {
    guest.power_on();
    guest.sh(USE_BUSYBOX);
    // Debian's BusyBox is built without adduser and addgroup.
    guest.sh(
        "echo keylet:x:900: >>/etc/group; echo keylet:x:900:900::/var/lib/keylet:/bin/false >>/etc/passwd
        sed -i 's/^operators:.*/&keylet/' /etc/group",
    );
    in_the_tarball(guest, "Install the files");
    guest.sh("cp /packages/keylet /usr/bin/keylet");
    assert!(guest.try_sh("keylet fleet list").1.contains("box build"), "the guest has the full build");
    in_the_tarball(guest, "Start under BusyBox init");
    guest.write(BOOTSTRAP, "640", &guest.bootstrap_kubeconfig());
    guest.sh(&format!("chgrp keylet {BOOTSTRAP}"));

    start_init(guest);
    assert_eq!(guest.sh("readlink /proc/1/exe"), guest.sh("readlink -f /bin/busybox"));
    guest.assert_accepted();
    assert_eq!(guest.requests(), 1);
    guest.until("grep 'daemon.info keylet: .*enrolled' /keylet.log");
    // From here on, only the stored identity can keep the box going.
    guest.sh(&format!("rm {BOOTSTRAP}"));
}

fn runs_unprivileged(guest: &mut Guest) {
    let pid = daemon(guest).expect("a daemon");
    let process = guest.sh(&format!("cat /proc/{pid}/status"));
    for expected in [
        "Uid: 900 900 900 900",
        "Gid: 900 900 900 900",
        "Groups: 900 2000",
        "CapPrm: 0000000000000000",
        "Umask: 0077",
    ] {
        let found = process.lines().any(|line| line.split_whitespace().eq(expected.split(' ')));
        assert!(found, "no {expected:?} in\n{process}");
    }
    assert_eq!(guest.sh(&format!("awk '/core file/ {{ print $5, $6 }}' /proc/{pid}/limits")), "0 0");
    assert_eq!(guest.sh(&format!("stat -L -c '%U %a' {CURRENT_PEM}")), "keylet 600");
    assert_eq!(guest.sh("stat -c '%U %a' /var/lib/keylet /run/keylet"), "keylet 755\nkeylet 755");
    guest.rotate();
}

/// The first restart meets a broken configuration, so it takes more than one.
fn restarts_after_a_kill(guest: &mut Guest) {
    let (certificate, requests) = (guest.certificate(), guest.requests());
    let pid = daemon(guest).expect("a daemon");
    guest.sh(&format!("kill -STOP {pid}; : >/keylet.log"));
    guest.write("/etc/keylet/config.yaml", "644", "outputs: [\n");
    guest.sh(&format!("kill -KILL {pid}"));
    guest.until("sleep 1; grep 'keylet: .*config.yaml' /keylet.log");
    guest.write("/etc/keylet/config.yaml", "644", "");
    guest.wait_for_health();
    assert_ne!(daemon(guest).expect("a daemon"), pid);
    assert_eq!((guest.certificate(), guest.requests()), (certificate, requests));
    assert_eq!(guest.sh("pidof logger | wc -w"), "1", "a logger of an earlier start is left");
}

/// keylet notices most changes by itself, but an emptied configuration only at SIGHUP.
fn reloads(guest: &mut Guest, command: &str) {
    let pid = daemon(guest).expect("a daemon");
    guest.write("/etc/keylet/config.yaml", "644", "localProxy: {listen: '127.0.0.1:8001'}\n");
    let listens = "netstat -ltn | grep 127.0.0.1:8001";
    guest.until(listens);
    guest.write("/etc/keylet/config.yaml", "644", "");
    guest.sh(command);
    guest.until(&format!("! {listens}"));
    assert_eq!(daemon(guest), Some(pid));
}

fn reboot_makes_no_request(guest: &mut Guest) {
    let (certificate, requests) = (guest.certificate(), guest.requests());
    guest.reboot_with("busybox poweroff");
    start_init(guest);
    assert_eq!((guest.certificate(), guest.requests()), (certificate, requests));
    guest.assert_accepted();
}

fn openrc_starts_it(guest: &mut Guest) {
    guest.reboot_with("busybox poweroff");
    guest.sh(USE_OPENRC);
    boot(guest);
    guest.until("test \"$(rc-status --runlevel)\" = default");
    assert_eq!(daemon(guest), None);
    in_the_tarball(guest, "Start under OpenRC");
    guest.wait_for_health();
}

fn openrc_stops_it(guest: &mut Guest) {
    guest.until("rc-service keylet status");
    guest.sh("rc-service keylet stop");
    guest.until("! pidof keylet supervise-daemon logger");
    assert_eq!(guest.status()["running"], false);
}

/// Starts init with an empty /run, as a real box has.
fn boot(guest: &mut Guest) {
    guest.sh("mount -t tmpfs -o mode=755 run /run");
    guest.machine().start_init();
}

/// Boots, and waits for a healthy daemon.
fn start_init(guest: &mut Guest) {
    boot(guest);
    wait::until("init to start keylet", || guest.try_sh("sleep 1").0 && daemon(guest).is_some());
    guest.wait_for_health();
}

/// The daemon's process id.
fn daemon(guest: &mut Guest) -> Option<u32> {
    guest.try_sh("pidof /usr/bin/keylet").1.parse().ok()
}

/// Runs an example of the manual in the unpacked tarball.
fn in_the_tarball(guest: &mut Guest, title: &str) {
    guest.sh(&format!("cd /packages/tarball\n{}", example(title)));
}

fn example(title: &str) -> String {
    manual::example("install.md", title)
}
