//! When a volume is refreshed, and what that costs.

use keylet_tests::{Action, Relay, process, wait};
use serde_json::json;

use super::*;
use crate::control_planes;

#[test]
fn by_default_a_change_arrives_at_the_next_check_in_over_its_connection() {
    let reader @ Reader { device, interceptor, .. } = &Reader::on(control_planes::kubeadm());
    reader.configure("1h", "secret", "");
    let version = reader.put_secret(&[("a", "1")]);
    let _daemon = device.daemon();
    let is_report = |seen: &RecordedRequest| seen.request.text().contains("keylet/volumes");
    let version = format!("\\\"{}\\\"", version.as_str().unwrap());
    let report =
        interceptor.wait_for(1, |seen| is_report(seen) && seen.request.text().contains(&version)).remove(0);
    // That check-in ends with a look at the Secret.
    interceptor.wait_for(1, |seen| is_for_secret(seen) && seen.at > report.at);

    reader.put_secret(&[("a", "2")]);
    // A new certificate is reported at once.
    device.run(&["rotate"]).success();
    reader.wait_for(&[("a", "2")]);

    let download = interceptor.matching(is_download).pop().unwrap();
    let is_check_in = |seen: &RecordedRequest| seen.request.text().contains("keylet/check-in");
    assert!(interceptor.matching(is_check_in).iter().any(|it| it.connection == download.connection));
    assert!(!reader.requests().iter().any(RecordedRequest::is_watch));
}

#[test]
fn an_unchanged_object_costs_little_whatever_its_size() {
    let reader @ Reader { device, plane, .. } = &Reader::on(control_planes::kubeadm());
    let relay = Relay::start(plane.address());
    device.write_bootstrap(&plane.kubeconfig().server(&relay.url()).token(&plane.token()));
    reader.configure("off", "secret", "refresh: 1s");
    let large = "x".repeat(1_000_000);
    reader.put_secret(&[("a", &large)]);
    let _daemon = device.daemon();
    // The bytes between two silences are those of one refresh. On a slow machine they may be those of several, or of
    // a request or a reply alone, so only a size that comes three times counts.
    let bytes_of_a_refresh = || {
        let mut total = relay.bytes();
        let mut next = || {
            wait::until("a refresh", || relay.bytes() > total);
            let settled = wait::some("its end", || {
                let bytes = relay.bytes();
                let changed = wait::poll(std::time::Duration::from_millis(500), || {
                    (relay.bytes() > bytes).then_some(())
                });
                changed.is_none().then_some(bytes)
            });
            settled - std::mem::replace(&mut total, settled)
        };
        let mut samples = Vec::new();
        wait::some("three refreshes of about one size", || {
            samples.push(next());
            samples.sort_unstable();
            samples.windows(3).find(|three| three[2] - three[0] < 20).map(|three| three[0])
        })
    };
    reader.wait_for(&[("a", &large)]);
    let plain = bytes_of_a_refresh();

    // kubectl keeps a copy of all the data in an annotation. The API then has no cheaper form than a table.
    let applied = json!({
        "apiVersion": "v1", "kind": "Secret", "metadata": {"namespace": device.name, "name": "app"},
        "stringData": {"a": &large[..100_000]},
    });
    let file = device.write("secret.json", applied.to_string());
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(["apply", "--validate=false", "-f", &file]))
        .success();
    reader.wait_for(&[("a", &large[..100_000])]);
    let annotated = bytes_of_a_refresh();

    assert!(
        (400..1000).contains(&plain) && (400..2500).contains(&annotated),
        "{plain} and {annotated} bytes"
    );
}

fn a_watch_brings_changes_and_resumes_from_its_last_version(plane: &'static ControlPlane) {
    let reader @ Reader { device, interceptor, .. } = &Reader::on(plane);
    reader.configure("off", "secret", "refresh: watch");
    let _daemon = device.daemon();
    wait_for_warning(device, "it does not exist");
    for value in ["1", "2"] {
        reader.put_secret(&[("a", value)]);
        reader.wait_for(&[("a", value)]);
    }
    device.wait_for_status("no warning", |status| !status.to_string().contains("VolumeFailed"));

    let watches = || interceptor.matching(|seen| is_for_secret(seen) && seen.is_watch());
    // If the server failed each watch, the changes would still come, by the request before each retry.
    let stored = plane.get(&reader.path("secrets"));
    let version: u64 = stored["metadata"]["resourceVersion"].as_str().unwrap().parse().unwrap();
    // The watch after a renewal starts afresh, so one cut may not be enough.
    let resumed = wait::some("a watch from the last version", || {
        let count = watches().len();
        interceptor.cut();
        let next = wait::some("the next watch", || watches().get(count).cloned());
        let from: u64 =
            next.request.path.split("resourceVersion=").nth(1)?.split('&').next()?.parse().ok()?;
        (from >= version).then_some(next)
    });
    assert_eq!(interceptor.matching(|seen| is_download(seen) && seen.at > resumed.at).len(), 0);

    plane.delete(&reader.path("secrets"));
    device.wait_for_reason("VolumeFailed");
    assert_eq!(files_in(device, "vol"), map_of(&[("a", "2")]));
    reader.put_secret(&[("b", "3")]);
    reader.wait_for(&[("b", "3")]);
}

on_both_releases!(a_watch_brings_changes_and_resumes_from_its_last_version);

#[test]
fn a_watch_that_falls_silent_or_whose_version_is_too_old_is_replaced() {
    let reader @ Reader { device, interceptor, .. } = &Reader::on(control_planes::kubeadm());
    let head = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    let too_old = json!({"type": "ERROR", "object": {"kind": "Status", "code": 410, "reason": "Expired"}});
    let mut watches = 0;
    interceptor.set_rule(move |seen| {
        let is_watch = is_for_secret(seen) && seen.is_watch();
        watches += usize::from(is_watch);
        match watches * usize::from(is_watch) {
            1 => Action::Stall(head.to_vec()),
            2 => Action::Reply(keylet_tests::http::Message::response(200, format!("{too_old}\n"))),
            3 => Action::Reply(status_reply(410, "too old")),
            _ => Action::Forward,
        }
    });
    reader.configure("off", "secret", "refresh: watch");
    reader.put_secret(&[("a", "1")]);
    let _daemon = device.daemon();
    let is_watch = |seen: &RecordedRequest| is_for_secret(seen) && seen.is_watch();
    interceptor.wait_for(1, is_watch);

    reader.put_secret(&[("a", "2")]);
    reader.wait_for(&[("a", "2")]);
    interceptor.wait_for(4, is_watch);
    reader.put_secret(&[("a", "3")]);
    reader.wait_for(&[("a", "3")]);
}

#[test]
fn a_watch_goes_on_after_etcd_is_restored() {
    let plane = &control_planes::private(Default::default());
    let device = &Device::joined(plane);
    plane.allow_reading("edge", &node_user(device));
    device.configure("checkIn: off\nvolumes: [{secret: edge/app, dir: vol, refresh: watch}]");
    let put = |value: &str| plane.put_secret("edge", "app", &[("a", value)]);
    put("in the backup");
    plane.back_up();
    let _daemon = device.daemon();
    // The box gets to a version that the restored cluster will not reach during this test.
    for round in 0..300 {
        put(&round.to_string());
    }
    wait_for_files(device, "vol", &[("a", "299")]);

    plane.restore().unwrap();

    wait_for_files(device, "vol", &[("a", "in the backup")]);
    put("after the restore");
    wait_for_files(device, "vol", &[("a", "after the restore")]);
}
