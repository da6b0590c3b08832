//! Directories that hand the box's identity to other programs, and the hooks that tell them.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::process::Command;

use keylet_tests::device::reported;
use keylet_tests::pki::Certificate;
use keylet_tests::{Device, clock, process, tools, wait};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

const FILES: [&str; 5] = ["tls.crt", "tls.key", "ca.crt", "kubeconfig", "exec.kubeconfig"];

const PYTHON_CLIENT: &str = "
import sys
from kubernetes import client, config
for path in sys.argv[1:]:
    api = client.AuthenticationV1Api(config.new_client_from_config(path, persist_config=False))
    print(api.create_self_subject_review(client.V1SelfSubjectReview()).status.user_info.username)
";

fn published(device: &Device) -> Option<Certificate> {
    Certificate::read(&device.directory.join("out/tls.crt"))
}

fn wait_until_published(device: &Device) -> Certificate {
    wait::some("the output to follow", || {
        device.certificate().filter(|current| published(device).as_ref() == Some(current))
    })
}

/// Runs a client of the output, and once more if it failed across a swap: it may have read `tls.crt` before the swap
/// and `tls.key` after it.
fn again_if_swapped<T>(device: &Device, run: impl Fn() -> T, has_worked: impl Fn(&T) -> bool) -> T {
    let (before, outcome) = (published(device), run());
    if has_worked(&outcome) || published(device) == before { outcome } else { run() }
}

/// A joined box with one output, whose hook is `script`.
fn with_hook(script: &str) -> Device {
    let device = Device::joined(control_planes::kubeadm());
    let hook = json!(["sh", "-c", script, device.directory.path()]);
    device.configure(&format!("outputs: [{{dir: {}, onChange: {hook}}}]", device.path("out")));
    device
}

#[test]
fn another_user_keeps_working_across_expiry_with_kubectl_and_python() {
    let (plane, sandbox) = (control_planes::short_lived(), with_operators());
    let (kubectl, python) = (plane.binaries.path("kubectl"), tools::python_with_kubernetes_client().unwrap());
    let interpreter =
        process::run(Command::new(&python).args(["-c", "import sys; print(sys.base_prefix)"])).success();
    let interpreter = PathBuf::from(interpreter.stdout.trim());
    sandbox.share(&[kubectl.parent().unwrap(), python.ancestors().nth(2).unwrap(), &interpreter]);
    let device = sandbox.device();
    device.configure(&format!("outputs: [{{dir: {}, group: operators}}]", device.path("out")));
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    let _daemon = device.daemon();
    let first = wait_until_published(&device);
    let [operator, outsider] = [OPERATORS, OTHER_USER]
        .map(|group| Device { launcher: sandbox.launcher_as(OTHER_USER, group), ..Device::default() });
    let kubeconfigs = [device.path("out/kubeconfig"), device.path("out/exec.kubeconfig")];
    let assert_clients_work = || {
        for kubeconfig in &kubeconfigs {
            let ask = || kubectl_user(operator.program(kubectl).args(["--kubeconfig", kubeconfig]));
            assert_eq!(
                again_if_swapped(&device, ask, |user| *user == node_user(&device)),
                node_user(&device)
            );
        }
        let ask = || process::run(operator.program(&python).args(["-c", PYTHON_CLIENT]).args(&kubeconfigs));
        let users = again_if_swapped(&device, ask, |users| users.succeeded()).success();
        assert_eq!(users.stdout, format!("{0}\n{0}\n", node_user(&device)));
    };

    assert_clients_work();
    wait::until("the first certificate to expire", || clock::now() > first.validity.end);
    assert_clients_work();

    let can_read = |user: &Device, name| process::run(user.program("cat").arg(device.path(name))).succeeded();
    assert!(can_read(&operator, "out/tls.key"));
    assert!(
        !can_read(&outsider, "out/tls.key") && !can_read(&operator, "state/pki/kubelet-client-current.pem")
    );
}

#[test]
fn the_files_are_swapped_as_one_and_the_hook_runs_afterwards() {
    let device = with_hook(r#"cp "$KEYLET_OUTPUT_DIR/tls.crt" "$0/copy"; mv "$0/copy" "$0/seen-by-hook""#);
    let _daemon = device.daemon();
    for _ in 0..3 {
        device.run(&["rotate"]).success();
        let current = wait_until_published(&device);
        wait::until("the hook", || {
            Certificate::read(&device.directory.join("seen-by-hook")).as_ref() == Some(&current)
        });

        // One link decides where all the names lead, so no reader can find them at odds.
        let homes = FILES
            .map(|name| fs::canonicalize(device.path(&format!("out/{name}"))).unwrap().with_file_name(""));
        let links =
            FILES.map(|name| fs::read_link(device.path(&format!("out/{name}"))).unwrap().with_file_name(""));
        assert!(homes.iter().all(|home| *home == homes[0]) && links.iter().all(|link| *link == links[0]));
        assert_eq!(mode(device.path("out/tls.key")) & 0o077, 0);
        assert_eq!(
            kubectl_user(&mut control_planes::kubeadm().kubectl(device.path("out/kubeconfig"))),
            node_user(&device)
        );
    }
    let keys =
        snapshot(&device.directory.join("out")).into_iter().filter(|(path, _)| path.ends_with("tls.key"));
    let inodes: std::collections::HashSet<_> =
        keys.map(|(path, _)| fs::metadata(path).unwrap().ino()).collect();
    assert!(inodes.len() <= 2, "old keys pile up");
}

#[test]
fn an_output_added_to_a_running_daemon_is_written_and_a_restart_leaves_it_alone() {
    let device = Device::joined(control_planes::kubeadm());
    let daemon = device.daemon();
    device.configure(&format!("outputs: [{{dir: {}}}]", device.path("out")));
    wait_until_published(&device);
    daemon.terminate().success();
    let files = snapshot(&device.directory.join("out"));

    device.daemon().terminate().success();

    assert_eq!(snapshot(&device.directory.join("out")), files);
}

#[test]
fn a_failing_hook_shows_in_status_and_is_retried() {
    let device = with_hook(r#"test -e "$0/mended" || exit 73"#);
    let _daemon = device.daemon();
    assert!(device.wait_for_reason("HookFailed")["message"].to_string().contains("73"));
    device.run(&["status"]).success();
    device.write("mended", "");
    device.wait_for_status("the hook to succeed", |status| reported(status, "HookFailed").is_none());
}

#[test]
fn a_hanging_hook_delays_no_renewal_and_is_stopped() {
    let device = with_hook(r#"echo $$ > "$0/new-pid"; mv -n "$0/new-pid" "$0/pid"; exec sleep 600"#);
    let _daemon = device.daemon();
    let pid = wait::some("the hook to start", || fs::read_to_string(device.path("pid")).ok());
    let hook_runs = || fs::exists(format!("/proc/{}", pid.trim())).unwrap();

    device.run(&["rotate"]).success();
    wait_until_published(&device);

    assert!(hook_runs(), "the renewal waited for the hook");
    device.wait_for_reason("HookFailed");
    wait::until("the hook to be stopped", || !hook_runs());
}

#[test]
fn an_output_that_cannot_be_written_shows_in_status_and_holds_no_other_up() {
    let device = Device::joined(control_planes::kubeadm());
    let obstacle = device.write("obstacle", "");
    device.configure(&format!("outputs: [{{dir: {obstacle}/out}}, {{dir: {}}}]", device.path("out")));
    let _daemon = device.daemon();

    assert!(device.wait_for_reason("OutputFailed")["message"].to_string().contains(&obstacle));
    wait_until_published(&device);

    fs::remove_file(&obstacle).unwrap();
    wait::until("the retry", || fs::exists(format!("{obstacle}/out/tls.crt")).unwrap_or(false));
}

#[test]
fn an_output_for_a_group_that_keylet_is_not_in_is_retried_without_a_write() {
    let (sandbox, mut device) = (with_operators(), Device::joined(control_planes::kubeadm()));
    let (state, out) = (device.path("state"), device.path("out"));
    device.configure(&format!("outputs: [{{dir: {out}, group: operators}}]"));
    sandbox.sh(r#"mkdir "$2"; chown -hR "$3:$3" "$1" "$2""#, &[&state, &out, &OTHER_USER.to_string()]);
    device.launcher = sandbox.launcher_as(OTHER_USER, OTHER_USER);
    let daemon = device.daemon();
    assert!(device.wait_for_reason("OutputFailed").to_string().contains("group"));

    let listing = || sandbox.sh(r#"find "$1" -printf '%p %i %C@\n'"#, &[&out]).stdout;
    let before = listing();
    wait::holds("an untouched directory", std::time::Duration::from_secs(10), || listing() == before);

    drop(daemon);
    // Outside the sandbox, a user who is not root could not remove these.
    sandbox.sh(r#"rm -r "$1" "$2""#, &[&state, &out]);
}
