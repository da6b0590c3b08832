//! A rotation of the signing key on two API servers, as docs/signing-key.md gives it.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use keylet_tests::control_plane::Replica;
use keylet_tests::pki::KeyType;
use keylet_tests::{Action, Interceptor, Options, wait};
use serde_json::json;

use super::Admin;
use super::hosts::*;
use crate::control_planes;
use crate::support::*;

/// Mints on each host and checks on the other, until `stop` closes. What one mints while the other is down is
/// checked when that is back. Returns each token's key, by the host that minted it.
fn cross_check(hosts: [Host; 2], stop: &mpsc::Receiver<()>) -> [Vec<String>; 2] {
    let (mut unchecked, mut checked) = ([Vec::new(), Vec::new()], [Vec::new(), Vec::new()]);
    loop {
        let is_last = stop.recv_timeout(Duration::from_millis(200)) != Err(RecvTimeoutError::Timeout);
        for (from, to) in [(0, 1), (1, 0)] {
            unchecked[from].extend(hosts[from].mint());
            while let Some(accepted) = unchecked[from].last().and_then(|token| hosts[to].accepts(token)) {
                let id = key_id(&unchecked[from].pop().unwrap());
                assert!(accepted, "{} rejected a token of the key {id}", hosts[to].url());
                checked[from].push(id);
            }
        }
        if is_last {
            return checked;
        }
    }
}

/// Lets a controller make one write, and kills it before it learns how that went.
fn one_step(admin: &Admin, host: Host) {
    let (interceptor, mut has_written) = (Interceptor::start(host.plane), false);
    interceptor.set_rule(move |seen| match seen.request.method.as_str() {
        _ if has_written => Action::Reply(status_reply(503, "gone")),
        "GET" => Action::Forward,
        _ => {
            has_written = true;
            Action::LoseReply
        }
    });
    let _controller = start_controller(admin, host, &interceptor.url());
    interceptor.wait_for(1, |seen| seen.request.method != "GET");
}

#[test]
fn two_servers_change_their_key_and_never_reject_each_others_tokens() {
    let plane = control_planes::private(Options { key_type: KeyType::Rsa, ..Options::default() });
    let (admin, replica) = (Admin::of(&plane), Replica::start(&plane));
    let hosts @ [first, second] = [None, Some(&replica)].map(|replica| Host { plane: &plane, replica });
    let urls = [first.url(), second.url()];
    admin.run("signing-key rotate").success().mentions(&["2 servers have identity Leases"]);
    let account = json!({"metadata": {"name": "keylet-controller"}});
    plane.create("/api/v1/namespaces/keylet-system/serviceaccounts", &account);
    let early = hosts.map(|host| host.mint().unwrap());
    let old = key_id(&early[0]);

    let (stop, stopped) = mpsc::channel();
    let (new, checked) = std::thread::scope(|scope| {
        let (checker, stop) = (scope.spawn(move || cross_check(hosts, &stopped)), stop);
        admin.wait_for(STATUS, "generate", &["api-servers", &urls[0], "signingkey"]);
        one_step(&admin, first);
        admin.wait_for(STATUS, "publish", &["api-servers", &urls[0], "signingkey"]);
        let made = plane.get(SECRET)["data"]["next.key"].clone();
        one_step(&admin, first);
        admin.wait_for(STATUS, "distribute", &["api-servers", &urls[0]]);
        admin.run("signing-key rotate").success().mentions(&["under way"]);
        assert_refused(&first.start_sync(&admin, "", &["true"]).finish(), &["--server"]);

        // The roster's one server has the key, but the Leases tell of another.
        admin.run(&format!("{STATUS} --api-server {}", urls[0])).exits(1);
        assert_eq!(sync(&admin, &[first], "").1, 1);
        let controller = start_controller(&admin, first, &urls[0]);
        controller.wait_for_log("waiting for roster");
        admin.wait_for(
            &format!("{STATUS} --api-server {} --api-server {}", urls[0], urls[1]),
            "distribute",
            &[&urls[1]],
        );
        drop(controller);

        // Both have the key, but one is down.
        assert_eq!(sync(&admin, &[second], "").1, 1);
        replica.stop();
        let controller = start_controller(&admin, first, &urls[0]);
        controller.wait_for_log("cannot connect");
        wait::holds("nothing is promoted", Duration::from_secs(3), || {
            plane.get(SECRET)["data"]["current.key"].is_null()
        });
        drop(controller);
        replica.restart();
        admin.wait_for(STATUS, "promote", &["signingkey"]);

        one_step(&admin, first);
        admin.wait_for(STATUS, "sync", &[&urls[0], &urls[1]]);
        assert_eq!(plane.get(SECRET)["data"]["current.key"], made);
        assert_refused(&admin.run("signing-key prune --force"), &["signs with"]);
        let _controller = start_controller(&admin, first, &urls[0]);
        assert_eq!(sync(&admin, &hosts, "--wait").1, 2);
        let report = admin.wait_for(&format!("{STATUS} --wait"), "done", &[]);
        let new = key_id(&second.mint().unwrap());
        assert_eq!(report["keys"], json!([{"id": old, "role": "old"}, {"id": new, "role": "current"}]));
        assert!(report["servers"].as_array().unwrap().iter().all(|server| server["signsWith"] == *new));
        wait::until("both to be ready", || hosts.iter().all(|host| host.accepts(&early[0]).is_some()));
        drop(stop);
        (new, checker.join().unwrap())
    });
    assert!(checked.iter().all(|ids| ids.contains(&old) && ids.contains(&new)));
    assert!(hosts.iter().all(|host| early.iter().all(|token| host.accepts(token) == Some(true))));

    pruning_ends_the_tokens_that_it_names(&admin, hosts, &early[0]);
}

fn pruning_ends_the_tokens_that_it_names(admin: &Admin, [first, second]: [Host; 2], early: &str) {
    let late = first.mint().unwrap();
    for (name, token) in [("early", early), ("late", &late)] {
        let metadata = json!({"name": name, "annotations": {"kubernetes.io/service-account.name": "app"}});
        let secret = json!({"metadata": metadata, "type": "kubernetes.io/service-account-token", "stringData": {"token": token}});
        first.plane.create("/api/v1/namespaces/default/secrets", &secret);
    }
    let asked =
        admin.run("signing-key prune").exits(1).mentions(&[&key_id(early), "default/early", "--force"]);
    assert!(!asked.stdout.contains("default/late"));
    assert_refused(&admin.run(&format!("signing-key prune --force {}", key_id(&late))), &["not an old key"]);
    admin.wait_for(STATUS, "done", &[]);

    admin.run("signing-key prune --force").success().mentions(&["default/early"]);
    assert_eq!(sync(admin, &[second], "").1, 1);
    assert_eq!([early, &late].map(|token| second.accepts(token)), [Some(false), Some(true)]);
    admin.wait_for(STATUS, "sync", &[&first.url()]);
}
