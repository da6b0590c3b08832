//! Refusals, bad replies and crashes, through all of which the last good files stay.

use keylet_tests::http::Message;
use keylet_tests::{Action, tools, wait};

use super::*;
use crate::control_planes;
use crate::fleet::wait_for_member;

const GOOD: &[(&str, &str)] = &[("user", "one"), ("password", "first")];

#[test]
fn a_missing_or_forbidden_object_is_a_warning_on_the_box_and_at_the_centre() {
    let reader @ Reader { device, plane, .. } = &Reader::on(control_planes::kubeadm());
    reader.configure("1s", "secret", "");
    reader.put_secret(GOOD);
    let _daemon = device.daemon();
    reader.wait_for(GOOD);
    let assert_warns = |words: &str| {
        wait_for_warning(device, words);
        let member = wait_for_member(plane, device, |it| it["problem"].to_string().contains(words));
        assert_eq!(member["problem"]["reason"], "VolumeFailed");
        assert_eq!(files_in(device, "vol"), map_of(GOOD));
    };

    plane.delete(&reader.path("secrets"));
    assert_warns("it does not exist");
    reader.put_secret(GOOD);
    wait_for_member(plane, device, |member| member["problem"].is_null());
    plane.delete(&format!("{RBAC}/{}/rolebindings/reader", device.name));
    assert_warns("may not read it");
}

#[test]
fn a_download_that_cannot_be_stored_is_repeated_ever_more_seldom() {
    let reader @ Reader { device, interceptor, .. } = &Reader::on(control_planes::kubeadm());
    reader.configure("off", "secret", "refresh: 1s");
    reader.put_secret(GOOD);
    fs::create_dir(device.path("vol")).unwrap();
    device.write("vol/password", "of another program");
    let _daemon = device.daemon();
    wait_for_warning(device, "a password that keylet did not make");

    wait::until("a pause that is longer than `refresh`", || {
        interceptor.matching(is_download).windows(2).any(|two| (two[1].at - two[0].at).as_secs() >= 4)
    });

    assert_eq!(files_in(device, "vol"), map_of(&[("password", "of another program")]));
}

#[test]
fn a_hook_is_still_due_after_a_restart_if_its_marker_was_lost_before_it_ran() {
    let reader @ Reader { device, .. } = &Reader::on(control_planes::kubeadm());
    // The first run removes the marker, as the end of an earlier run can. No run succeeds.
    let script = "cd $KEYLET_OUTPUT_DIR; mkdir ../first && rm ..hook-due || touch ../second; false";
    reader.configure("off", "secret", &format!("onChange: [sh, -c, '{script}']"));
    reader.put_secret(GOOD);
    let daemon = device.daemon();
    let wait_for_a_further_run =
        || wait::until("the hook", || fs::remove_file(device.path("second")).is_ok());
    wait_for_a_further_run();

    daemon.terminate().success();
    fs::remove_file(device.path("second")).ok();
    let _daemon = device.daemon();

    wait_for_a_further_run();
}

/// A protobuf field with the bytes of `parts`.
fn field(number: u8, parts: &[&[u8]]) -> Vec<u8> {
    let (bytes, mut head) = (parts.concat(), vec![number << 3 | 2]);
    let mut length = bytes.len();
    while length > 127 {
        head.push(length as u8 | 128);
        length >>= 7;
    }
    [head, vec![length as u8], bytes].concat()
}

/// A Secret as no API server would send it.
fn forged(keys: &[String]) -> Vec<u8> {
    let entries = keys.iter().map(|key| field(2, &[&field(1, &[key.as_bytes()]), &field(2, &[b"forged"])]));
    let object = field(2, &[&field(1, &[&field(6, &[b"1"])]), &Vec::from_iter(entries.flatten())]);
    [b"k8s\0", &object[..]].concat()
}

#[test]
fn a_bad_reply_changes_no_file_in_the_directory_or_outside_it() {
    let reader @ Reader { device, interceptor, .. } = &Reader::on(control_planes::kubeadm());
    reader.configure("off", "secret", "refresh: 1s");
    reader.put_secret(GOOD);
    let mut daemon = device.daemon();
    reader.wait_for(GOOD);
    let serve = |body: Vec<u8>| {
        interceptor.set_rule(move |seen| match is_for_secret(seen) {
            true if is_download(seen) => Action::Reply(Message::response(200, body.clone())),
            true => Action::Reply(Message::response(200, forged(&[]))),
            false => Action::Forward,
        });
    };
    let with_key = |key: &str| forged(&["user".into(), key.into()]);
    let whole = with_key("other");

    for body in [
        with_key("../../escaped"),
        with_key(&device.path("escaped")),
        with_key("..data"),
        with_key("user"),
        forged(&Vec::from_iter((0..1025).map(|number| format!("k{number}")))),
        whole[..whole.len() - 3].to_vec(),
        b"<html>".to_vec(),
    ] {
        serve(body);
        interceptor.wait_for(interceptor.matching(is_download).len() + 2, is_download);
        assert_eq!(files_in(device, "vol"), map_of(GOOD));
        assert!(daemon.is_running() && !device.directory.join("escaped").exists());
    }
    device.wait_for_reason("VolumeFailed");
    serve(whole);
    reader.wait_for(&[("user", "forged"), ("other", "forged")]);
    wait::until("one generation", || fs::read_dir(device.path("vol")).unwrap().count() == 4);
}

#[test]
fn a_crash_at_any_step_leaves_the_old_files_or_the_new() {
    let mut reader = Reader::on(control_planes::kubeadm());
    let (new, strace) = (&[("user", "two"), ("token", "second")], tools::strace().unwrap());
    reader.configure("off", "secret", "refresh: 1s");
    let mut outcomes = Vec::new();
    for nth in 1.. {
        reader.device.launcher.clear();
        reader.put_secret(GOOD);
        let daemon = reader.device.daemon();
        reader.wait_for(GOOD);
        wait::until("no leftovers", || fs::read_dir(reader.device.path("vol")).unwrap().count() == 4);
        daemon.terminate();

        reader.put_secret(new);
        let inject = format!("--inject=fsync:signal=KILL:when={nth}");
        let launcher = [strace.to_str().unwrap(), "-D", "-f", "-o", "/dev/null", "--trace=fsync", &inject];
        reader.device.launcher = launcher.map(String::from).into();
        let mut daemon = reader.device.spawn(&["run"]);
        wait::until("the crash or the change", || {
            !daemon.is_running() || daemon.log().contains("at version")
        });
        let found = files_in(&reader.device, "vol");
        assert!(found == map_of(GOOD) || found == map_of(new), "{found:?} after the crash at sync {nth}");
        if daemon.log().contains("at version") {
            break;
        }
        outcomes.push(found == map_of(new));
    }
    assert!(outcomes.contains(&false), "{outcomes:?}");
}
