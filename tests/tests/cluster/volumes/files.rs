//! What a volume's directory holds, and when its hook runs.

use std::fs;

use keylet_tests::pki::base64;
use keylet_tests::{ControlPlane, wait};
use serde_json::json;

use super::*;
use crate::control_planes;
use crate::fleet::fleet;

fn each_key_is_a_file_and_only_a_change_is_written(plane: &'static ControlPlane) {
    let reader @ Reader { device, .. } = &Reader::on(plane);
    let hook = format!("onChange: [sh, -c, 'cat $KEYLET_OUTPUT_DIR/user >>{}']", device.path("runs"));
    let runs = || fs::read_to_string(device.path("runs")).unwrap_or_default();
    let first = [("user", "a"), ("password", "hunter2-first"), (".empty", "")];
    reader.configure("1s", "secret", &hook);
    reader.put_secret(&first);
    let daemon = device.daemon();
    reader.wait_for(&first);
    assert_eq!(mode(device.path("vol/password")), 0o600);

    let version = reader.put_secret(&[("user", "b")]);
    reader.wait_for(&[("user", "b")]);
    // As in a pod's volume, the link of a removed key dangles from the swap until it is cleared away.
    wait::until("the removed key's link to go", || {
        fs::symlink_metadata(device.path("vol/password")).is_err()
    });
    let status = device.wait_for_status("the hook", |status| {
        status["volumes"][0]["version"] == version && status["volumes"][0]["hook"] == "succeeded"
    });
    assert!(runs().ends_with('b'), "{status:#}");
    device.run(&["status"]).mentions(&["Volume:", &format!("secrets:{}/app", device.name)]);

    let before = (snapshot(device.path("vol").as_ref()), runs());
    let labelled = plane.patch(&reader.path("secrets"), &json!({"metadata": {"labels": {"a": "b"}}}));
    device.wait_for_status("the later version", |status| {
        status["volumes"][0]["version"] == labelled["metadata"]["resourceVersion"]
    });
    let said = daemon.terminate().success().stderr;
    let _daemon = device.daemon();
    reader.wait_for_refresh();
    let keys = |(mut files, runs): (BTreeMap<std::path::PathBuf, FileState>, String)| {
        files.retain(|path, _| !path.ends_with("..hook-due"));
        (files, runs)
    };
    assert_eq!(keys((snapshot(device.path("vol").as_ref()), runs())), keys(before));
    assert!(!said.contains("hunter2") && !said.contains(&base64("hunter2-first")), "{said}");
}

on_both_releases!(each_key_is_a_file_and_only_a_change_is_written);

#[test]
fn a_config_map_has_text_and_binary_keys_which_outlast_an_outage_until_a_reset() {
    let reader @ Reader { device, plane, interceptor } = &Reader::on(control_planes::kubeadm());
    let bytes = Vec::from_iter((0..=255).cycle().take(700_000));
    let object = json!({
        "metadata": {"name": "app"}, "data": {"text": "é\r\n\0"}, "binaryData": {"blob": base64(&bytes)},
    });
    plane.create(reader.path("configmaps").trim_end_matches("/app"), &object);
    reader.configure("1s", "configMap", "");
    let daemon = device.daemon();
    reader.wait_for(&[("text", "é\r\n\0")]);
    assert!(fs::read(device.path("vol/blob")).unwrap() == bytes);

    drop(daemon);
    interceptor.set_rule(|_| keylet_tests::Action::Close(Vec::new()));
    let daemon = device.daemon();
    device.wait_for_status("what is on disk", |status| status["volumes"][0]["version"].is_string());
    assert!(fs::read(device.path("vol/blob")).unwrap() == bytes);

    drop(daemon);
    device.write("vol/notes", "not keylet's");
    device.run(&["reset", "--force"]).success();
    assert_eq!(fs::read_dir(device.path("vol")).unwrap().count(), 1);
}

#[test]
fn fleet_show_says_whether_a_change_has_arrived_and_how_its_hook_went() {
    let reader @ Reader { device, plane, .. } = &Reader::on(control_planes::kubeadm());
    reader.configure("1h", "secret", &format!("refresh: watch, onChange: [test, -e, {}]", device.path("ok")));
    let version = reader.put_secret(&[("a", "1")]);
    let daemon = device.daemon();
    let wait_until_shown = |hook: &str, is_current: bool| {
        let (dir, object) = (device.path("vol"), format!("secrets:{}/app", device.name));
        let wanted =
            json!([{"dir": dir, "object": object, "version": version, "hook": hook, "current": is_current}]);
        wait::until("the report", || {
            let shown = fleet(plane, &["show", &device.name, "-o", "json"]);
            shown.succeeded() && shown.json()["volumes"] == wanted
        });
    };

    wait_until_shown("failed", true);
    device.wait_for_reason("HookFailed");
    device.write("ok", "");
    wait_until_shown("succeeded", true);
    drop(daemon);
    reader.put_secret(&[("a", "2")]);
    wait_until_shown("succeeded", false);

    let lease = format!("{}/{}", crate::fleet::LEASES, device.name);
    let escapes = json!([{"dir": "/a\u{1b}[2J\nforged", "object": "secrets:../../x", "version": "\u{7}"}]);
    for hostile in
        [escapes.to_string(), "[{".to_owned(), "7".to_owned(), json!(["x".repeat(200_000)]).to_string()]
    {
        plane.patch(&lease, &json!({"metadata": {"annotations": {"keylet/volumes": hostile}}}));
        let shown = fleet(plane, &["show", &device.name]).success().stdout;
        assert!(!shown.contains(['\u{1b}', '\u{7}']) && !shown.contains("\nforged"), "{shown:?}");
    }
}
