//! `signing-key sync` when the restart fails, does nothing, or is cut short.

use std::fs;
use std::path::Path;
use std::time::Duration;

use keylet_tests::pki::{self, Key, KeyType};
use keylet_tests::{Component, ControlPlane, Options, scratch, wait};
use serde_json::json;

use super::Admin;
use super::hosts::*;
use crate::control_planes;
use crate::support::*;

/// A restart command that has the test stop the server, and starts nothing.
const STOP_ONCE: &str = "touch asked; until [ -e stopped ]; do sleep 0.1; done";

#[test]
fn a_change_that_takes_no_effect_is_undone_and_an_interrupted_one_is_finished() {
    let plane = control_planes::private(Options::default());
    let (admin, host) = (Admin::of(&plane), Host { plane: &plane, replica: None });
    let sync_with = |flags, restart: &[&str]| host.start_sync(&admin, flags, restart).finish();
    let has = |key: &str| plane.get(SECRET)["data"][key].is_string();
    let (public, private) = (host.path("service-account.pub"), host.path("service-account.key"));
    scratch::set_mode(&private, 0o640);
    let original = host.files();
    assert_eq!(admin.wait_for(STATUS, "done", &[])["keys"][0]["role"], "original");
    assert_refused(&sync_with("", &["true"]), &["signing-key rotate"]);
    admin.run("cluster init").success();
    let controller = start_controller(&admin, host, &plane.url());
    controller.wait_for_log("403");
    admin.run("signing-key rotate").success();
    admin.wait_for(STATUS, "distribute", &[&plane.url()]);

    let stranger = Key::generate(KeyType::Ec);
    for (path, contents, cause) in [
        (&private, stranger.pem(), "not the key that the server signs with"),
        (&public, stranger.public_pem(), "no PUBLIC KEY that the server accepts"),
        (&public, original.concat(), "private key"),
    ] {
        let before = fs::read(path).unwrap();
        fs::write(path, &contents).unwrap();
        assert_refused(&sync_with("", &["true"]), &[cause]);
        assert_eq!(fs::read_to_string(path).unwrap(), contents);
        fs::write(path, before).unwrap();
    }
    assert_eq!(admin.report(STATUS)["keys"].as_array().unwrap().len(), 2);

    for (flags, restart, cause) in [("", "false", "ended with"), ("--timeout 15s", "true", "lacks a key")] {
        assert_refused(&sync_with(flags, &[restart]), &[cause, "is back"]);
        assert_eq!((host.files(), has("turn")), (original.clone(), false));
    }

    plane.patch(SECRET, &json!({"data": {"turn": pki::base64("elsewhere")}}));
    assert_refused(&sync_with("--timeout 1s", &["true"]), &["turn of elsewhere"]);
    assert_eq!(host.files(), original);
    plane.patch(SECRET, &json!({"data": {"turn": null}}));

    // The server never comes back, so the host keeps its turn.
    let stuck = host.start_sync(&admin, "--timeout 15s", &["sh", "-c", STOP_ONCE]);
    wait::until("the restart command", || Path::new(&admin.device.path("asked")).exists());
    plane.stop_component(Component::ApiServer);
    admin.device.write("stopped", "");
    assert_refused(&stuck.finish(), &["is back, but", "keeps its turn"]);
    assert_eq!(host.files(), original);
    // With no server to ask, a second run still restarts it. Then it dies in the middle of the change.
    let rerun = host.start_sync(&admin, "", &["sh", "-c", "[ -e revived ] && kill -9 $PPID; touch revived"]);
    wait::until("the restart command", || Path::new(&admin.device.path("revived")).exists());
    host.restart();
    assert_eq!(rerun.finish().code, None);

    // The server gets the key, but nothing is promoted while the host might yet undo that.
    host.restart();
    admin.wait_for(STATUS, "distribute", &[&sync_lock_holder(&plane)]);
    wait::holds("nothing is promoted", Duration::from_secs(5), || !has("current.key"));
    let resumed = host.start_sync(&admin, "--wait", &["sh", "-c", "[ ! -e once ] && touch once"]).finish();

    // The second restart, which was for the signing key, has failed.
    assert_refused(&resumed, &["service-account.key is back"]);
    let with_both = host.files();
    assert!(has("current.key") && !has("turn") && with_both[1] == original[1]);

    // A host that comes back from a backup gains the promoted key, even when its change is undone.
    fs::write(&public, &original[0]).unwrap();
    assert_refused(&sync_with("", &["false"]), &["is back"]);
    assert_eq!(host.files()[0].replace("\n\n", "\n"), with_both[0]);

    assert_eq!(sync(&admin, &[host], "--wait").1, 1);
    admin.wait_for(STATUS, "done", &[]);
    assert_eq!(mode(&private), 0o640);
    let names = fs::read_dir(plane.directory.path()).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_string_lossy().contains("service-account")).count(), 2);
    let secret = host.files()[1].lines().nth(1).unwrap().to_owned();
    assert!(![controller.log(), resumed.to_string()].concat().contains(&secret));
}

fn sync_lock_holder(plane: &ControlPlane) -> String {
    String::from_utf8(pki::from_base64(plane.get(SECRET)["data"]["turn"].as_str().unwrap())).unwrap()
}

#[test]
fn a_release_without_identity_leases_needs_a_roster() {
    let report = Admin::of(control_planes::oldest()).report(STATUS);
    assert!(report["waitingFor"][0]["reason"].as_str().unwrap().contains("--api-server"), "{report:#}");
}

#[test]
fn the_old_key_stays_while_the_controller_manager_signs_with_it() {
    let plane = control_planes::private(Options {
        extra_controllers: vec!["serviceaccount-token".into()],
        controller_manager_args: vec!["--service-account-private-key-file=service-account.key".into()],
        ..Options::default()
    });
    let (admin, host) = (Admin::of(&plane), Host { plane: &plane, replica: None });
    admin.run("cluster init").success();
    admin.run("signing-key rotate").success();
    let old = key_id(&host.mint().unwrap());
    let _controller = start_controller(&admin, host, &plane.url());

    // The restart command restarts the API server alone.
    let request = host.path("restart");
    let mut syncing = host.start_sync(&admin, "--wait", &["touch", request.to_str().unwrap()]);
    for _ in 0..2 {
        wait::until("the restart command", || fs::remove_file(&request).is_ok());
        host.restart();
    }
    wait::until("sync's verdict", || !syncing.is_running() || syncing.log().contains("still signs with"));
    assert_refused(&admin.run("signing-key prune --force"), &["kube-controller-manager", &old]);
    admin.wait_for(STATUS, "sync", &["kube-controller-manager"]);
    assert!(syncing.is_running());
    drop(syncing);
    assert_refused(
        &host.start_sync(&admin, "--timeout 1s", &["false"]).finish(),
        &["restart kube-controller-manager"],
    );

    plane.stop_component(Component::ControllerManager);
    assert_refused(&admin.run("signing-key prune --force"), &["signed no token"]);
    plane.start_component(Component::ControllerManager).unwrap();
    host.start_sync(&admin, "", &["false"]).finish().success();
    admin.wait_for(STATUS, "done", &[]);
    admin.run("signing-key prune --force").success();
    let secrets = plane.get("/api/v1/namespaces/keylet-system/secrets").to_string();
    assert!(!secrets.contains("signing-key-probe"));
}
