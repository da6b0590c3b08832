//! The controller with replicas, crashes, restarts and hostile objects.

use keylet_tests::control_plane::CSRS;
use keylet_tests::{Action, Component, Interceptor, pki};

use super::csr_builder::*;
use super::tokens::{plant, signature};
use super::*;
use crate::support::status_reply;

/// One plane for all, each with controllers of its own, so they take turns.
#[test]
fn the_controller_survives_crashes_restarts_and_bad_objects() {
    let plane = &prepared(bare_options(), &["--recovery"]);
    two_replicas_enrol_a_name_once(plane);
    a_crash_before_the_approval_loses_nothing(plane);
    one_step_or_request_that_fails_stops_no_other(plane);
    a_watch_that_is_too_old_is_followed_by_a_new_list(plane);
    an_oversized_or_malformed_object_blocks_no_other(plane);
    an_object_that_overflowed_the_cache_is_handled_once_there_is_room(plane);
    a_key_from_before_the_enrolment_is_not_registered(plane);
    a_new_credential_and_a_restarted_server_are_taken_up(plane);
    a_binding_that_auto_approves_keylets_tokens_is_refused_and_reported(plane);
}

fn two_replicas_enrol_a_name_once(plane: &ControlPlane) {
    let token = token(plane, &["--for", "twin-*", "--identity", "device"]);
    let rivals = |number| {
        [(); 3].map(|()| {
            Request::of(&Subject::device(&format!("twin-{number}"))).submit(plane, Requester::Token(&token))
        })
    };
    let mut races: Vec<_> = (0..4).map(rivals).collect();

    let _replicas = [(); 2].map(|()| Controller::start(plane, &[]));
    races.extend((4..8).map(rivals));

    for race in races {
        assert_eq!(race.iter().filter(|name| decision(plane, name)["type"] == "Approved").count(), 1);
    }
}

fn a_crash_before_the_approval_loses_nothing(plane: &ControlPlane) {
    for last_words in ["/leases", "/rolebindings", "/approval"] {
        let (interceptor, name) = (Interceptor::start(plane), fresh_name());
        let is_last = move |seen: &keylet_tests::interceptor::RecordedRequest| {
            seen.request.method != "GET" && seen.request.path.ends_with(last_words)
        };
        interceptor
            .set_rule(move |seen| if is_last(seen) { Action::Stall(Vec::new()) } else { Action::Forward });
        let token = token(plane, &["--for", &name, "--identity", "device"]);
        let csr = Request::of(&Subject::device(&name)).submit(plane, Requester::Token(&token));
        let doomed = Controller::behind(plane, &interceptor.url(), &["--controllers=approver"]);
        interceptor.wait_for(1, is_last);
        drop(doomed);

        let _next = Controller::start(plane, &["--controllers=approver"]);

        assert_eq!(decision(plane, &csr)["type"], "Approved");
        plane.get(&format!(
            "/apis/rbac.authorization.k8s.io/v1/namespaces/keylet-fleet/rolebindings/keylet:box:{name}"
        ));
    }
}

fn one_step_or_request_that_fails_stops_no_other(plane: &ControlPlane) {
    let interceptor = Interceptor::start(plane);
    interceptor.set_rule(|seen| {
        match seen.request.path.contains("/kube-public/") || seen.request.path.ends_with("/configmaps/cursed")
        {
            true => Action::Reply(status_reply(403, "not today")),
            false => Action::Forward,
        }
    });
    let controller = Controller::behind(plane, &interceptor.url(), &POLICY);
    let asks = |name: &str| {
        Request::of(&Subject::app("camera", name)).submit(plane, Requester::User(&Subject::node(name)))
    };
    let (cursed, other) = (asks("cursed"), asks("other"));
    let (lasting, expired) =
        (plant(plane, json!({})), plant(plane, json!({"expiration": "2000-01-01T00:00:00Z"})));

    assert_eq!(decision(plane, &other)["type"], "Approved");
    wait::until("the cleaner", || find(plane, &format!("{SECRETS}/bootstrap-token-{expired}")).is_none());
    interceptor.wait_for(3, |seen| seen.request.path.contains("/kube-public/"));
    assert_eq!(controller.process.log().matches("warning: bootstrapsigner").count(), 1);
    assert_eq!(conditions(plane, &cursed), None);

    interceptor.forward_all();
    assert_eq!(decision(plane, &cursed)["type"], "Approved");
    wait::some("the signer", || signature(plane, &lasting));
}

fn a_watch_that_is_too_old_is_followed_by_a_new_list(plane: &ControlPlane) {
    let event = json!({"type": "ERROR", "object": status_reply(410, "too old resource version").json()});
    for gone in [status_reply(410, "too old"), Message::response(200, event.to_string())] {
        // No watch ever works, so only a list can show the token.
        let interceptor = Interceptor::start(plane);
        interceptor.set_rule(
            move |seen| if seen.is_watch() { Action::Reply(gone.clone()) } else { Action::Forward },
        );
        let controller = Controller::behind(plane, &interceptor.url(), &["--controllers=bootstrapsigner"]);
        interceptor.wait_for(2, |seen| seen.is_watch());

        let id = plant(plane, json!({}));

        wait::some("its signature", || signature(plane, &id));
        assert!(!controller.process.log().contains("warning"));
    }
}

fn an_oversized_or_malformed_object_blocks_no_other(plane: &ControlPlane) {
    let (token, bare) = (fleet_token(plane), Request::of(&Subject::node("nobody")));
    let named = |name: &str| {
        Request { name: Some(name.into()), ..bare.clone() }.submit(plane, Requester::Token(&token))
    };
    let mut all = vec![
        Request { trailer: " ".repeat(300_000), ..bare.clone() }.submit(plane, Requester::Token(&token)),
    ];
    all.extend((0..210).map(|number| named(&format!("many-{number}"))));
    all.push(named("A b?#\"\\\n\u{7f}\u{85}\u{2028}\u{feff}\u{ffff}\x1b[2J"));
    named(&"long".repeat(200));
    // No page has room for this one.
    let huge = plant(plane, json!({"token-secret": "x".repeat(250_000)}));
    let id = plant(plane, json!({}));

    let controller = Controller::start(plane, &[]);
    all.push(named("zz-last"));

    all.iter().for_each(|name| assert_eq!(decision(plane, name)["type"], "Denied"));
    wait::some("a signature", || signature(plane, &id));
    assert!(!controller.process.log().contains('\x1b'));
    controller.process.wait_for_log("passed over");
    plane.delete_token(&huge);
    plane.delete(CSRS);
}

fn an_object_that_overflowed_the_cache_is_handled_once_there_is_room(plane: &ControlPlane) {
    const ROOM: usize = 10_000;
    const PAGE: usize = 1000;
    let filler = |number: usize| {
        let metadata = json!({"name": format!("a{number:05}"), "resourceVersion": "1"});
        json!({"metadata": metadata, "data": {"expiration": pki::base64("2999-01-01T00:00:00Z")}})
    };
    let expired = plant(plane, json!({"expiration": "2000-01-01T00:00:00Z"}));
    let (interceptor, mut requests) = (Interceptor::start(plane), 0..);
    // The first list has one too many, and its watch sees them go and stays open. The rest is real.
    interceptor.set_rule(move |seen| {
        match seen.request.path.contains("/secrets").then(|| requests.next().unwrap() * PAGE) {
            Some(first @ ..=ROOM) => {
                let next = if first < ROOM { first.to_string() } else { String::new() };
                let items: Value =
                    (first..first + PAGE).take_while(|number| *number <= ROOM).map(filler).collect();
                Action::Reply(
                    Message::response(200, "")
                        .with_json(&json!({"metadata": {"continue": next}, "items": items})),
                )
            }
            Some(first) if first == ROOM + PAGE && seen.is_watch() => {
                let events =
                    (0..ROOM).map(|number| json!({"type": "DELETED", "object": filler(number)}).to_string());
                Action::Stall(format!("HTTP/1.1 200 OK\r\n\r\n{}", events.collect::<String>()).into())
            }
            _ => Action::Forward,
        }
    });

    let controller = Controller::behind(plane, &interceptor.url(), &["--controllers=tokencleaner"]);

    wait::until("the cleaner", || find(plane, &format!("{SECRETS}/bootstrap-token-{expired}")).is_none());
    let log = controller.process.log();
    assert!(
        log.contains("more objects than keylet keeps") && !log.contains("warning: tokencleaner"),
        "{log}"
    );
}

fn a_key_from_before_the_enrolment_is_not_registered(plane: &ControlPlane) {
    let (name, key) = (fresh_name(), Key::generate());
    let node = Subject::node(&name);
    let stale = Request::registering(&node, &key).submit(plane, Requester::User(&node));
    wait::for_a_later_timestamp();
    let metadata = json!({"name": name, "labels": {"keylet/record": "true"}});
    plane.create(RECORDS, &json!({"metadata": metadata, "data": {"identity": "node", "token": "abcdef"}}));

    let _controller = Controller::start(plane, &[]);

    assert_denied(plane, &stale, "older than");
    Request::registering(&node, &key).is_approved(plane, Requester::User(&node));
}

fn a_new_credential_and_a_restarted_server_are_taken_up(plane: &ControlPlane) {
    let mut controller = Controller::start(plane, &[]);
    let is_at_work = || enrol(plane, &Subject::node(&fresh_name()), "*", "node");
    is_at_work();

    // A credential that does not work displaces none that does.
    controller.host.write("controller.kubeconfig", plane.kubeconfig().token("wrong").to_string());
    wait::until("the file to be read", || controller.process.log().matches("using ").count() == 2);
    is_at_work();

    // A new account of the same name ends the old one's tokens.
    plane.delete("/api/v1/namespaces/keylet-system/serviceaccounts/keylet-controller");
    admin(plane, &["cluster", "init"]).success();
    plane.stop_component(Component::ApiServer);
    controller.process.wait_for_log("cannot connect");
    plane.start_component(Component::ApiServer).unwrap();
    controller
        .host
        .write("controller.kubeconfig", plane.kubeconfig().token(&controller_token(plane)).to_string());

    let token = is_at_work();
    wait::some("a signature", || signature(plane, &token));
    assert!(controller.process.is_running() && !controller.process.log().contains(&token[7..]));
}

fn a_binding_that_auto_approves_keylets_tokens_is_refused_and_reported(plane: &ControlPlane) {
    plane.bind("system:certificates.k8s.io:certificatesigningrequests:nodeclient", "system:bootstrappers");

    wait::until("a refusal", || !admin(plane, &["token", "create", "--for", "a"]).succeeded());

    let before = fleet_token(plane);
    for command in
        [&["token", "create", "--for", "a"][..], &["cluster", "init", "--recovery"], &["token", "rotate"]]
    {
        crate::support::assert_refused(&admin(plane, command), &["approves any node name", "nodeclient"]);
    }
    assert_eq!(fleet_token(plane), before);
    let controller = Controller::start(plane, &[]);
    controller.process.wait_for_log("UNSAFE");
    let event = wait::some("an Event", || {
        let events =
            plane.get("/api/v1/namespaces/keylet-fleet/events?fieldSelector=reason%3DUnsafeApproval");
        events["items"].get(0).cloned()
    });
    assert_eq!(event["type"], "Warning");
    assert!(event["message"].as_str().unwrap().contains("approves any node name"), "{event}");
}
