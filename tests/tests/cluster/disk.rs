//! Damaged files, disks that refuse writes, and state from a newer keylet.

use std::fs;

use keylet_tests::device::reported;
use keylet_tests::process::Signal;
use keylet_tests::{Device, Sandbox, wait};
use serde_json::{Value, json};

use crate::control_planes;
use crate::support::*;

type Damage = fn(&std::path::Path);

/// What a power cut leaves of a file, or a careless hand.
const DAMAGE: [(&str, Damage); 4] = [
    ("emptied", |path| fs::write(path, "").unwrap()),
    ("truncated", |path| fs::write(path, &fs::read(path).unwrap()[..60]).unwrap()),
    ("zero-filled", |path| fs::write(path, vec![0; fs::read(path).unwrap().len()]).unwrap()),
    ("removed", |path| fs::remove_file(path).unwrap()),
];

#[test]
fn a_damaged_certificate_falls_back_to_the_previous_generation() {
    let plane = control_planes::kubeadm();
    for (kind, damage) in DAMAGE {
        let device = Device::joined(plane);
        let previous = device.wait_for_certificate();
        device.run(&["rotate"]).success();
        damage(&fs::canonicalize(device.current_pem()).unwrap());

        let _daemon = device.daemon();

        assert_eq!(serial(&device.wait_for_state("valid")), previous.serial, "{kind}");
        assert_eq!(device.wait_for_certificate(), previous, "{kind}");
        assert_kubectl_works(plane, &device);
    }
}

#[test]
fn with_every_generation_damaged_the_token_is_used() {
    let plane = control_planes::kubeadm();
    for (_, damage) in DAMAGE {
        let device = Device::default();
        device.join(plane, &plane.endpoint(), &plane.token(), &["--keep-token"]).success();
        device.run(&["rotate"]).success();
        generations(&device).iter().for_each(|path| damage(path));

        let _daemon = device.daemon();

        device.wait_for_state("valid");
        assert_kubectl_works(plane, &device);
    }
}

#[test]
fn damage_to_any_other_one_file_costs_no_identity() {
    let plane = control_planes::kubeadm();
    for name in ["state.json", "kubeconfig", "ca.crt"] {
        let device = Device::joined(plane);
        for (kind, damage) in DAMAGE {
            damage(&device.state_dir().join(name));
            let _daemon = device.daemon();
            let rotation = device.run(&["rotate", "--timeout", "60s"]);
            assert!(rotation.succeeded(), "{name} {kind}: {rotation}");
            assert_kubectl_works(plane, &device);
        }
    }
}

#[test]
fn a_missing_link_is_made_again() {
    let device = Device::joined(control_planes::kubeadm());
    let certificate = device.wait_for_certificate();
    fs::remove_file(device.current_pem()).unwrap();
    let _daemon = device.daemon();
    assert_eq!(device.wait_for_certificate(), certificate);
}

/// A joined box whose state is on a small file system of its own.
fn on_tmpfs() -> (Sandbox, Device) {
    let (plane, sandbox) = (control_planes::kubeadm(), Sandbox::on_this_network());
    let device = sandbox.device();
    sandbox.sh(r#"mkdir "$1"; mount -t tmpfs -o size=2m,mode=700 state "$1""#, &[&device.path("state")]);
    device.join(plane, &plane.endpoint(), &plane.token(), &["--keep-token"]).success();
    (sandbox, device)
}

fn keeps_serving_while(fault: &str, repair: &str) {
    let (sandbox, device) = on_tmpfs();
    let old = serial(&device.status());
    sandbox.sh(fault, &[&device.path("state")]);
    let socket = keylet_tests::client::Endpoint::Unix(device.directory.join("api.sock"));
    device.configure(&format!("renewAfter: 1s\nlocalProxy: {{listen: '{}'}}", socket.listen()));

    let _daemon = device.daemon();

    device.wait_for_reason("StateUnwritable");
    assert_eq!(serial(&device.run(&["status", "-o", "json"]).success().json()), old);
    wait::until("the proxy", || socket.connect().is_ok());
    assert_eq!(socket.user(), node_user(&device));
    device.run(&["credential"]).success();
    assert_eq!(
        control_planes::kubeadm().csrs(&device.name).len(),
        1,
        "a request was sent for a key that is not on disk"
    );

    sandbox.sh(repair, &[&device.path("state")]);
    device.wait_for_status("a renewal", |status| {
        serial(status) != old && reported(status, "StateUnwritable").is_none()
    });
}

#[test]
fn on_a_full_disk_the_daemon_serves_what_it_has_and_says_so() {
    keeps_serving_while(r#"! cat /dev/zero > "$1/filling""#, r#"rm "$1/filling""#);
}

#[test]
fn on_a_read_only_disk_the_daemon_serves_what_it_has_and_says_so() {
    keeps_serving_while(r#"mount -o remount,bind,ro "$1""#, r#"mount -o remount,bind,rw "$1""#);
}

#[test]
fn state_that_is_wiped_at_boot_gets_a_warning_and_the_box_enrols_again() {
    let (plane, (sandbox, device)) = (control_planes::kubeadm(), on_tmpfs());
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    let daemon = device.daemon();
    device.wait_for_reason("VolatileState");
    let old = serial(&device.status());
    drop(daemon);

    sandbox.sh(r#"mount -t tmpfs -o mode=700 state "$1""#, &[&device.path("state")]);
    let _daemon = device.daemon();

    assert_ne!(serial(&device.wait_for_state("valid")), old);
}

#[test]
fn a_directory_that_cannot_be_read_is_not_called_unenrolled() {
    let sandbox = with_operators();
    let mut device = Device::joined(control_planes::kubeadm());
    device.launcher = sandbox.launcher_as(OTHER_USER, OTHER_USER);
    let output = device.run(&["status"]).exits(1).mentions(&[&device.path("state"), "permission denied"]);
    assert!(!output.stdout.contains("unenrolled"), "{output}");
}

#[test]
fn a_command_run_as_root_leaves_files_that_the_directorys_owner_can_use() {
    let (plane, sandbox) = (control_planes::kubeadm(), with_operators());
    let mut device = sandbox.device();
    let (state, owner) = (device.path("state"), OTHER_USER.to_string());
    sandbox.sh(r#"mkdir -m 700 "$1"; chown "$2:$2" "$1""#, &[&state, &owner]);
    device.join(plane, &plane.endpoint(), &plane.token(), &["--keep-token"]).success();
    device.run(&["rotate"]).success();
    assert_eq!(sandbox.sh(r#"find "$1" ! -uid "$2""#, &[&state, &owner]).stdout, "");

    device.launcher = sandbox.launcher_as(OTHER_USER, OTHER_USER);
    device.run(&["rotate"]).success();
    // Outside the sandbox, a user who is not root could not remove these.
    sandbox.sh(r#"rm -r "$1""#, &[&state]);
}

#[test]
fn config_check_run_as_root_finds_a_file_that_the_states_owner_cannot_see() {
    let sandbox = with_operators();
    let device = sandbox.device();
    let script = r#"cd "$1"; mkdir -m 700 state private; chown "$2" state
        echo 'checkIn: 1h' >private/config.yaml; ln -sf private/config.yaml ."#;
    sandbox.sh(script, &[&device.path("."), &OTHER_USER.to_string()]);

    device.run(&["config", "check"]).success().mentions(&["is valid"]);

    sandbox.sh(r#"rm -r "$1""#, &[&device.path("state")]);
}

#[test]
fn members_from_a_newer_keylet_load_and_survive_writes() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let read =
        || serde_json::from_slice::<Value>(&fs::read(device.path("state/state.json")).unwrap()).unwrap();
    let (mut state, later) =
        (read(), json!({"list": [1, -2.5, null, true], "text": "\"é\u{1f511}\n", "big": 1u64 << 60}));
    state["addedLater"] = later.clone();
    state["version"] = json!(99);
    fs::write(device.path("state/state.json"), state.to_string()).unwrap();
    let unknown_file = device.write("state/added-later.json", "{\"version\": 1}");
    device.configure(
        "addedLater: {a: [1]}\noutputs: [{dir: OUT, addedLater: 1}]"
            .replace("OUT", &device.path("out"))
            .as_str(),
    );
    let _daemon = device.daemon();

    device.run(&["rotate"]).success();

    assert_ne!(read(), state, "nothing was written, so nothing is shown");
    assert_eq!((&read()["addedLater"], &read()["version"]), (&later, &json!(99)));
    assert!(fs::exists(unknown_file).unwrap());
    assert_kubectl_works(plane, &device);
}

#[test]
fn a_state_directory_removed_under_the_daemon_is_restored_and_still_locked() {
    let plane = control_planes::kubeadm();
    let device = Device::joined(plane);
    let (mut daemon, certificate) = (device.daemon(), device.wait_for_certificate());

    // Stopped meanwhile, so that it does not put files back faster than they are removed.
    daemon.signal(Signal::STOP);
    fs::remove_dir_all(device.state_dir()).unwrap();
    daemon.signal(Signal::CONT);

    let status = device.wait_for_status("the daemon", |status| status["running"] == true);
    assert_eq!(serial(&status), certificate.serial);
    assert_eq!(device.wait_for_certificate(), certificate);
    assert_refused(&device.run(&["run"]), &["already running"]);
    wait::until("the kubeconfig", || device.kubeconfig().exists());
    assert_kubectl_works(plane, &device);
}

#[test]
fn state_on_an_overlay_gets_a_warning_if_its_upper_layer_is_in_memory() {
    const MOUNT: &str = r#"mkdir lower ram state; mount -t tmpfs ram ram; mkdir ram/upper ram/work
        mount -t overlay overlay -o "lowerdir=$PWD/lower,upperdir=$PWD/ram/upper,workdir=$PWD/ram/work" state"#;
    // After an initramfs has made the overlay, its layers are out of reach.
    for afterwards in ["", "umount --lazy ram"] {
        let sandbox = Sandbox::on_this_network();
        let device = sandbox.device();
        sandbox.sh(&format!("cd \"$1\"; {MOUNT}; {afterwards}"), &[&device.path("")]);
        let _daemon = device.daemon();
        device.wait_for_reason("VolatileState");
    }
}

#[test]
fn a_file_system_without_links_or_modes_is_refused_before_a_csr() {
    let (plane, strace) = (control_planes::kubeadm(), keylet_tests::tools::strace().unwrap());
    // FAT answers these calls so.
    for (calls, cause) in [("?symlink,symlinkat", "symbolic links"), ("fchmod", "private")] {
        let mut device = Device::default();
        let (trace, inject) = (format!("--trace={calls}"), format!("--inject={calls}:error=EPERM"));
        device.launcher =
            [strace.to_str().unwrap(), "-f", "-o", "/dev/null", &trace, &inject].map(String::from).into();

        assert_refused(&device.join(plane, &plane.endpoint(), &plane.token(), &[]), &[cause, "exFAT"]);

        assert!(plane.csrs(&device.name).is_empty());
        assert_eq!(device.status()["state"], "unenrolled");
    }
}
