//! Nothing that keylet reads, writes, serves or starts holds up the renewal of the box's certificate.
//!
//! These boxes have brief certificates and no token, so one whose renewal is late never gets another.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{UnixDatagram, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use keylet_tests::client::Endpoint;
use keylet_tests::device::reported;
use keylet_tests::http::Message;
use keylet_tests::process::{self, Signal};
use keylet_tests::{Device, Process, Sandbox, wait};
use rustix::fs::{CWD, Mode, OFlags, mkfifoat};

use crate::control_planes;
use crate::fleet::wait_for_member;
use crate::support::*;

fn joined_in(sandbox: &Sandbox) -> Device {
    let (plane, device) = (control_planes::short_lived(), sandbox.device());
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    device
}

/// Waits for two renewals, so that one has begun after whatever the test has done.
#[track_caller]
fn assert_keeps_rotating(device: &Device) {
    let next = device.wait_for_certificate_after(&device.wait_for_certificate());
    device.wait_for_certificate_after(&next);
}

/// Puts a FIFO in the place of `name`. While the result is open, a reader of it waits.
fn replace_with_fifo(device: &Device, name: &str) -> File {
    let fifo = device.path("fifo");
    mkfifoat(CWD, &fifo, Mode::RUSR | Mode::WUSR).unwrap();
    let writer = File::options().read(true).write(true).open(&fifo).unwrap();
    fs::rename(fifo, device.path(name)).unwrap();
    writer
}

#[test]
fn a_fifo_in_the_place_of_any_followed_file_is_reported_and_passed_over() {
    let device = Device::joined(control_planes::short_lived());
    let _daemon = device.daemon();

    let names = [
        "bootstrap.kubeconfig",
        "state/ca.crt",
        "state/kubeconfig",
        "state/state.json",
        "state/recovery.json",
    ];
    let _writers = names.map(|name| replace_with_fifo(&device, name));

    assert!(device.wait_for_reason("BadCredentialFile")["message"].to_string().contains("pipe"));
    let _writer = replace_with_fifo(&device, "config.yaml");
    assert_keeps_rotating(&device);
    device.run(&["status"]).success();
}

#[test]
fn a_stuck_file_that_describes_the_node_delays_no_renewal() {
    let sandbox = Sandbox::on_this_network();
    let device = joined_in(&sandbox);
    let _writer = replace_with_fifo(&device, "os-release");
    sandbox.sh(r#"mount --bind "$1" /etc/os-release"#, &[&device.path("os-release")]);
    device.configure("node: {register: true}");

    let _daemon = device.daemon();

    assert_keeps_rotating(&device);
}

#[test]
fn a_dead_mount_under_any_input_or_output_is_reported_and_delays_nothing() {
    let sandbox = Sandbox::on_this_network();
    let device = joined_in(&sandbox);
    let (_mount, dead) = (sandbox.mount_dead(&device.path("dead")), device.path("dead"));
    let daemon = device.daemon();

    device.write(
        "config.yaml",
        format!(
            "bootstrapKubeconfig: {dead}/bootstrap\nmetricsFile: {dead}/metrics\nlocalProxy: {{listen: 'unix:{dead}/api'}}\n\
             outputs: [{{dir: {dead}/out}}, {{dir: sound}}, {{dir: hooked, onChange: [{dead}/hook]}}]\n\
             tokens: [{{serviceAccount: a/b, audience: c, file: {dead}/token}}]"
        ),
    );

    device.wait_for_status("each stuck file", |status| {
        ["bootstrap", "metrics", "out"]
            .iter()
            .all(|name| status.to_string().contains(&format!("{dead}/{name}")))
    });
    assert_keeps_rotating(&device);
    let published = || keylet_tests::pki::Certificate::read(device.path("sound/tls.crt").as_ref());
    wait::until("the sound output", || published() == device.certificate());
    assert!(daemon.proc_status("Threads") < 20);
    daemon.terminate().success();
}

#[test]
fn files_that_change_without_pause_delay_nothing() {
    let plane = control_planes::short_lived();
    let device = Device::joined(plane);
    let (_daemon, has_ended) = (device.daemon(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let rotations = scope.spawn(|| assert_keeps_rotating(&device));
        for number in (0u64..).take_while(|_| !has_ended.load(Ordering::Relaxed)) {
            device.write_bootstrap(&plane.kubeconfig().token(&format!("zzzzzz.{number:016}")));
            std::thread::sleep(Duration::from_millis(10));
            has_ended.store(rotations.is_finished(), Ordering::Relaxed);
        }
    });
}

#[test]
fn a_log_and_a_systemd_that_take_nothing_delay_nothing() {
    let device = Device::joined(control_planes::short_lived());
    let log = replace_with_fifo(&device, "log");
    rustix::fs::fcntl_setfl(&log, OFlags::NONBLOCK).unwrap();
    while rustix::io::write(&log, &[b'\n'; 512]).is_ok() {}
    let (_systemd, filler) =
        (UnixDatagram::bind(device.path("notify")).unwrap(), UnixDatagram::unbound().unwrap());
    filler.set_nonblocking(true).unwrap();
    while filler.send_to(b"-", device.path("notify")).is_ok() {}
    let notify = device.path("notify");
    let mut device = device.with_env("NOTIFY_SOCKET", &notify);
    device.launcher = ["sh", "-c", r#"exec "$@" 2>log"#, "sh"].map(String::from).into();

    let daemon = device.spawn(&["run"]);

    assert_keeps_rotating(&device);
    daemon.terminate().success();
}

#[test]
fn with_no_thread_to_be_had_it_renews_reports_and_does_not_spin() {
    let sandbox = with_operators();
    let mut device = Device::joined(control_planes::short_lived());
    let (state, out) = (device.path("state"), device.path("out"));
    device.configure(&format!("outputs: [{{dir: {out}, onChange: ['true']}}]"));
    sandbox.sh(r#"mkdir "$2"; chown -hR "$3:$3" "$1" "$2""#, &[&state, &out, &OTHER_USER.to_string()]);
    device.launcher = sandbox.launcher_as(OTHER_USER, OTHER_USER);
    let daemon = device.daemon();
    let limit = |most: &str| {
        let pid = daemon.id().to_string();
        process::run(device.program("prlimit").args(["--pid", &pid, &format!("--nproc={most}:")])).success();
    };
    let output_certificate = || sandbox.sh(r#"cat "$1/tls.crt" || true"#, &[&out]).stdout;
    // It is the state of the main thread: `R` while it runs.
    let is_running = || fs::read_to_string(format!("/proc/{}/stat", daemon.id())).unwrap().contains(") R ");

    limit("1");

    for _ in 0..2 {
        let before = serial(&device.status());
        device.wait_for_status("a renewal", |status| serial(status) != before);
    }
    assert!(device.wait_for_reason("SystemError")["message"].to_string().contains("threads"));
    wait::until("the daemon to sleep", || (0..50).all(|_| !is_running()));
    let stale = output_certificate();
    limit("1000");
    wait::until("the output to catch up", || output_certificate() != stale);
    drop(daemon);
    // Outside the sandbox, a user who is not root could not remove these.
    sandbox.sh(r#"rm -r "$1" "$2""#, &[&state, &out]);
}

#[test]
fn clients_of_the_proxy_cannot_take_the_last_descriptors() {
    let mut device = Device::joined(control_planes::short_lived());
    let proxy = Endpoint::Unix(device.directory.join("api.sock"));
    device.configure(&format!("localProxy: {{listen: '{}'}}", proxy.listen()));
    device.launcher = ["prlimit", "--nofile=64"].map(String::from).into();
    let _daemon = device.daemon();
    wait::until("the proxy", || proxy.connect().is_ok());

    let watch =
        Message::get(&format!("/api/v1/nodes?watch=true&fieldSelector=metadata.name%3D{}", device.name));
    let mut clients: Vec<_> = (0..100).map(|_| proxy.connect().unwrap()).collect();
    clients.iter_mut().step_by(2).for_each(|client| drop(client.send(&watch.to_bytes())));

    assert_keeps_rotating(&device);
    device.run(&["status"]).success();
    drop(clients);
    wait::until("the proxy to serve again", || proxy.send(&Message::get("/api")).status == 200);
}

#[test]
fn a_hook_is_the_first_victim_of_a_lack_of_memory() {
    let device = Device::joined(control_planes::kubeadm());
    device.configure("outputs: [{dir: out, onChange: [cp, /proc/self/oom_score_adj, score]}]");
    let daemon = device.daemon();
    wait::until("the hook's score", || {
        fs::read_to_string(device.path("score")).is_ok_and(|score| score == "1000\n")
    });
    assert_ne!(fs::read_to_string(format!("/proc/{}/oom_score_adj", daemon.id())).unwrap(), "1000\n");
}

#[test]
fn when_its_own_disk_is_stuck_status_metrics_check_in_and_watchdog_all_show_it() {
    let (plane, sandbox) = (control_planes::kubeadm(), Sandbox::on_this_network());
    let device = sandbox.device();
    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    device.configure("metricsFile: keylet.prom");
    let (notify, pki) = (device.path("notify"), device.path("state/pki"));
    let systemd = UnixDatagram::bind(&notify).unwrap();
    systemd.set_nonblocking(true).unwrap();
    let is_fed = || {
        let mut message = [0; 1024];
        std::iter::from_fn(|| systemd.recv(&mut message).ok().map(|_| message.starts_with(b"WATCHDOG=1")))
            .fold(false, |any, fed| any | fed)
    };
    let mut device = device.with_env("NOTIFY_SOCKET", &notify).with_env("WATCHDOG_USEC", "1000000");
    device.launcher.extend(["sh", "-c", r#"WATCHDOG_PID=$$ exec "$@""#, "sh"].map(String::from));
    let mut daemon = device.daemon();
    wait::until("the watchdog to be fed", is_fed);
    wait_for_member(plane, &device, |_| true);

    let mount = sandbox.mount_dead(&pki);
    daemon.signal(Signal::HUP);

    let status = device.wait_for_status("the stall", |status| {
        is_fed();
        !status["problem"].is_null()
    });
    assert_eq!(status["problem"]["reason"], "RenewalStalled");
    wait::until("the metrics", || {
        fs::read_to_string(device.path("keylet.prom"))
            .unwrap()
            .contains(r#"reason="RenewalStalled",severity="problem"} 1"#)
    });
    wait_for_member(plane, &device, |member| member["problem"]["reason"] == "RenewalStalled");
    is_fed();
    wait::holds("a starved watchdog", Duration::from_secs(3), || !is_fed());

    sandbox.sh(r#"umount --lazy --no-canonicalize "$1""#, &[&pki]);
    drop(mount);
    wait::until("the watchdog to be fed again", is_fed);
    assert_eq!(reported(&device.status(), "RenewalStalled"), None);
    device.run(&["rotate"]).success();
}

#[test]
fn state_that_cannot_be_read_is_a_problem_in_the_metrics_file() {
    let device = Device::default();
    device.configure("metricsFile: keylet.prom");
    device.write("state", "not a directory");
    let series = r#"keylet_problem{reason="StateUnreadable",severity="problem"} 1"#;

    let _daemon = device.spawn(&["run"]);

    wait::until("the series", || {
        fs::read_to_string(device.path("keylet.prom")).is_ok_and(|text| text.contains(series))
    });
    device.run(&["status", "-o", "prometheus"]).exits(1).mentions(&[series]);
}

#[test]
fn commands_that_wait_or_say_nothing_lock_no_join_out() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let _daemon = device.daemon();
    let connect = || UnixStream::connect(device.path("state/control.sock")).unwrap();
    let ask_to_wait = |mut waiter: UnixStream| {
        std::io::Write::write_all(&mut waiter, b"{\"command\": \"status\", \"wait\": true}\n").unwrap();
        waiter
    };
    let _waiters: Vec<_> = (0..100).map(|_| ask_to_wait(connect())).collect();
    let waiting = device.spawn(&["status", "--wait"]);
    let _silent: Vec<_> = (0..100).map(|_| connect()).collect();

    device.join(plane, &plane.endpoint(), &plane.token(), &[]).success();

    waiting.finish().success();
}

#[test]
fn every_command_gives_up_on_a_daemon_that_is_stopped() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let mut daemon = device.daemon();
    daemon.signal(Signal::STOP);

    let mut commands: Vec<Process> =
        [&["status"][..], &["adopt"], &["rotate", "--timeout", "0"], &["rotate", "--recovery-key"]]
            .map(|args| device.spawn(args))
            .into();
    commands.push(device.start_join(plane, &plane.endpoint(), &plane.token(), &["--timeout", "0"]));

    commands.into_iter().for_each(|command| assert_refused(&command.finish(), &["does not answer"]));
}

#[test]
fn a_root_daemon_becomes_the_owner_of_a_state_directory_that_appears_later() {
    let sandbox = with_operators();
    let (device, owner) = (sandbox.device(), OTHER_USER.to_string());
    // Like a disk that is not mounted yet: the directory cannot be made.
    let state = device.write("state", "");
    let mut daemon = device.spawn(&["run"]);
    daemon.wait_for_log("error: cannot");

    sandbox.sh(
        r#"mkdir "$1.new"; chown "$2:$2" "$1.new"; ln -sfn "$1.new" "$1.link"; mv -T "$1.link" "$1""#,
        &[&state, &owner],
    );

    device.wait_for_status("a running daemon", |status| {
        assert!(daemon.is_running(), "the daemon has exited");
        status["running"] == true
    });
    assert_eq!(daemon.proc_status("Uid"), u64::from(fs::metadata(&state).unwrap().uid()));
    drop(daemon);
    sandbox.sh(r#"rm -r "$1.new""#, &[&state]);
}
