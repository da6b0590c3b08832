//! The scenario of a box on which an operator installs, joins, configures and upgrades keylet.

use keylet_tests::wait;

use super::guest::{BOOTSTRAP, Guest};
use super::volumes;
use crate::runner::{report_figure, step};

/// A well-formed token that the cluster does not know.
const WRONG_TOKEN: &str = "abcdef.0123456789abcdef";

/// Perl is the guest's only program that can connect to a Unix socket.
const ASK_THE_SOCKET: &str = r#"#!/usr/bin/perl
use IO::Socket::UNIX;
my $api = IO::Socket::UNIX->new("/run/keylet/api.sock") or die $!;
print $api "GET /version HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n";
print <$api>;
"#;

pub fn run(guest: &mut Guest) {
    step("boot_does_not_wait_for_an_identity", || boot_does_not_wait_for_an_identity(guest));
    step("join_beside_the_service_ends_the_wait", || join_beside_the_service_ends_the_wait(guest));
    step("stops_cleanly", || stops_cleanly(guest));
    step("join_without_the_service", || join_without_the_service(guest));
    step("starts_offline_and_takes_a_replaced_token", || starts_offline_and_takes_a_replaced_token(guest));
    step("takes_a_root_only_token_dropped_in_later", || takes_a_root_only_token_dropped_in_later(guest));
    step("service_restarts_when_its_secret_changes", || {
        volumes::service_restarts_when_its_secret_changes(guest)
    });
    step("drop_in_lets_outputs_hooks_and_proxy_work", || drop_in_lets_outputs_hooks_and_proxy_work(guest));
    step("upgrade_keeps_the_identity", || upgrade_keeps_the_identity(guest));
    step("hook_out_of_memory_dies_alone", || hook_out_of_memory_dies_alone(guest));
    step("restarts_without_giving_up", || restarts_without_giving_up(guest));
    step("only_a_purge_forgets_the_identity", || only_a_purge_forgets_the_identity(guest));
    step("tarball_installs_and_rotates", || tarball_installs_and_rotates(guest));
}

fn boot_does_not_wait_for_an_identity(guest: &mut Guest) {
    guest.power_on();
    guest.start_systemd();
    assert_eq!(guest.service("ActiveState"), "active");
    guest.sh("keylet config check");
    guest.wait_for_reason("TokenNeeded");
    wait::until("systemctl status to show the state", || guest.service("StatusText").contains("unenrolled"));
    guest.until("journalctl --priority=warning --output=cat _COMM=keylet | grep -i token");
}

fn join_beside_the_service_ends_the_wait(guest: &mut Guest) {
    let unit = "[Unit]\nWants=keylet-wait.service\nAfter=keylet-wait.service\n\
        [Service]\nType=oneshot\nRemainAfterExit=yes\nExecStart=/usr/bin/keylet status\n";
    guest.write("/etc/systemd/system/app.service", "644", unit);
    guest.sh("systemctl start --no-block app");
    guest.until("test \"$(systemctl show --value --property=MainPID keylet-wait)\" != 0");
    assert_eq!(guest.try_sh("sleep 2; systemctl is-active keylet-wait app").1, "activating\ninactive");

    let pid = guest.service("MainPID");
    guest.join("");
    guest.until("systemctl is-active app");
    guest.wait_for_health();
    assert_eq!((guest.service("MainPID"), guest.requests()), (pid, 1));
    guest.assert_accepted();
    guest.until("journalctl --priority=info..info --output=cat _COMM=keylet | grep -v '^<' | grep enrolled");
}

fn stops_cleanly(guest: &mut Guest) {
    guest.sh("systemctl stop app keylet-wait; systemctl stop keylet");
    assert_eq!([guest.service("Result"), guest.service("ExecMainStatus")], ["success", "0"]);
    let [asked, ended] = ["ActiveExitTimestampMonotonic", "ExecMainExitTimestampMonotonic"]
        .map(|name| guest.service(name).parse::<i64>().expect("microseconds"));
    report_figure(&format!("stopped in {} ms", (ended - asked) / 1000));
}

fn join_without_the_service(guest: &mut Guest) {
    guest.sh("keylet reset --force");
    guest.join("");
    assert_eq!(guest.sh("find /var/lib/keylet ! -user keylet"), "");
    let requests = guest.requests();
    guest.sh("systemctl start keylet");
    guest.wait_for_health();
    assert_eq!(guest.requests(), requests);
    guest.rotate();
}

fn starts_offline_and_takes_a_replaced_token(guest: &mut Guest) {
    guest.sh("systemctl stop keylet; keylet reset --force; ip link set eth0 down");
    guest.write(BOOTSTRAP, "644", &guest.kubeconfig_with(WRONG_TOKEN));
    guest.sh("systemctl start keylet");
    let pid = guest.service("MainPID");
    guest.wait_for_reason("ServerUnreachable");
    guest.sh("ip link set eth0 up");
    guest.wait_for_reason("TokenRejected");

    guest.write(BOOTSTRAP, "644", &guest.bootstrap_kubeconfig());
    guest.wait_for_health();
    guest.assert_accepted();
    assert_eq!(guest.service("MainPID"), pid);
}

fn takes_a_root_only_token_dropped_in_later(guest: &mut Guest) {
    guest.sh(&format!(
        "systemctl stop keylet; keylet reset --force; rm -f {BOOTSTRAP}; systemctl start keylet"
    ));
    guest.wait_for_reason("TokenNeeded");
    guest.write(BOOTSTRAP, "600", &guest.kubeconfig_with(WRONG_TOKEN));
    guest.until("keylet status -o json | grep TokenRejected");
    guest.sh("keylet doctor | grep 'FAILED  authentication'");
    guest.write(BOOTSTRAP, "600", &guest.bootstrap_kubeconfig());
    guest.until("keylet status");
    guest.wait_for_health();
    guest.assert_accepted();
}

fn drop_in_lets_outputs_hooks_and_proxy_work(guest: &mut Guest) {
    guest.sh(
        "echo app:x:2001:2000::/:/bin/sh >>/etc/passwd; mkdir -p /srv/identity; chown keylet /srv/identity",
    );
    guest.write("/usr/local/bin/hook", "755", "#!/bin/sh\nenv >/srv/identity/hook.env\n");
    guest.configure(
        "outputs: [{dir: /srv/identity/app, group: operators, onChange: [/usr/local/bin/hook]}]\n\
         localProxy: {listen: 'unix:/run/keylet/api.sock', group: operators}\n",
    );
    guest.wait_for_reason("OutputFailed");

    let example = guest.sh("cat /usr/share/doc/keylet/examples/outputs.conf");
    let manual = guest.sh("cat /usr/share/doc/keylet/manual/install.md");
    assert!(manual.contains(&example), "the manual shows another drop-in than the package holds");
    guest.drop_in("outputs", &example);
    guest.until("grep KEYLET_OUTPUT_DIR=/srv/identity/app /srv/identity/hook.env");
    let environment = guest.sh("cat /srv/identity/hook.env");
    assert!(!environment.contains("NOTIFY_SOCKET") && !environment.contains("WATCHDOG"), "{environment}");

    let read = "-s /bin/sh -c 'cat /srv/identity/app/tls.crt /srv/identity/app/tls.key'";
    let pem = guest.sh(&format!("su app {read}"));
    crate::assert_accepted(guest.plane, &pem, &guest.name);
    assert!(guest.try_sh(&format!("su nobody {read}")).1.contains("Permission denied"));

    guest.write("/usr/local/bin/ask", "755", ASK_THE_SOCKET);
    assert!(guest.sh("su app -s /bin/sh -c /usr/local/bin/ask").contains("gitVersion"));
    assert!(guest.try_sh("su nobody -s /bin/sh -c /usr/local/bin/ask").1.contains("Permission denied"));

    // To tell who is asking over TCP, the proxy must see the socket table from inside the sandbox.
    let output = "outputs: [{dir: /srv/identity/app, onChange: [/usr/local/bin/hook]}]";
    guest.configure(&format!("{output}\nlocalProxy: {{listen: '127.0.0.1:8001'}}\n"));
    let ask = "-s /bin/sh -c 'wget -q -O - http://127.0.0.1:8001/version'";
    guest.until(&format!("su keylet {ask} | grep gitVersion"));
    assert!(guest.try_sh(&format!("su nobody {ask}")).1.contains("403"));
}

/// dpkg takes the same path through the scripts for the same version as for a newer one.
fn upgrade_keeps_the_identity(guest: &mut Guest) {
    let kept =
        |guest: &mut Guest| (guest.certificate(), guest.requests(), guest.sh("cat /etc/keylet/config.yaml"));
    let (before, pid) = (kept(guest), guest.service("MainPID"));
    guest.sh("dpkg --install /packages/keylet.deb");
    guest.wait_for_health();
    assert_ne!(guest.service("MainPID"), pid, "the old binary still runs");
    assert_eq!(kept(guest), before);
}

fn hook_out_of_memory_dies_alone(guest: &mut Guest) {
    guest.write(
        "/usr/local/bin/hook",
        "755",
        "#!/bin/sh\nexec dd if=/dev/zero of=/dev/null bs=40M count=1\n",
    );
    // The packaged cap is all of this guest's memory, so it would never be reached.
    guest.drop_in("small", "[Service]\nMemoryMax=16M\n");
    let pid = guest.service("MainPID");
    guest.rotate();
    guest.until("grep '^oom_kill [1-9]' /sys/fs/cgroup/system.slice/keylet.service/memory.events");
    guest.wait_for_reason("HookFailed");
    // `systemctl reload` would start a shell in the unit, beside a hook that is tried again and again.
    guest.write("/etc/keylet/config.yaml", "644", "outputs: []\n");
    guest.until("! keylet status | grep hook");
    guest.rotate();
    assert_eq!(guest.service("MainPID"), pid);
}

/// By default systemd gives up at the sixth start within ten seconds. Emulation is too slow to
/// be sure of that pace, so the setting is read instead.
fn restarts_without_giving_up(guest: &mut Guest) {
    assert_eq!(guest.service("StartLimitIntervalUSec"), "0");
    guest.write("/etc/keylet/config.yaml", "644", "outputs: [\n");
    let pid = guest.service("MainPID");
    guest.sh(&format!("kill -KILL {pid}"));
    guest.until("sleep 1; journalctl --unit=keylet | grep status=2/");
    guest.write("/etc/keylet/config.yaml", "644", "");
    guest.until("sleep 1; systemctl is-active keylet");
    guest.wait_for_health();
}

fn only_a_purge_forgets_the_identity(guest: &mut Guest) {
    let certificate = guest.certificate();
    guest.sh(&format!("rm -r {BOOTSTRAP} /etc/systemd/system/keylet.service.d; dpkg --remove keylet"));
    assert_eq!(guest.service("ActiveState"), "inactive");
    assert_eq!(guest.certificate(), certificate);
    guest.sh("dpkg --purge keylet");
    assert_eq!(guest.sh("find /etc /var/lib -name 'keylet*'"), "");
}

/// Installs the tarball with the manual's commands. On armhf this is the ARMv7 build.
fn tarball_installs_and_rotates(guest: &mut Guest) {
    guest.sh("cd /packages; tar -xzf keylet.tar.gz; cd keylet-*/
        cp -r --remove-destination usr /
        cp -rn etc /
        systemd-sysusers keylet.conf
        systemd-tmpfiles --create keylet.conf
        systemctl enable --now keylet");
    guest.join("");
    guest.wait_for_health();
    guest.rotate();
    guest.report_memory("of the tarball's binary");
}
