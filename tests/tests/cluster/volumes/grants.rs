//! `controller --grant`: each box's right to its own objects.

use std::thread;
use std::time::Duration;

use keylet_tests::http::Message;
use keylet_tests::{Action, Process, manual, wait};
use serde_json::json;

use super::*;
use crate::controller::{Controller, RECORDS, admin, controller_token, join, long_lived, prepared};

const GRANTS: [&str; 4] = ["--grant", "secrets:edge/{name}", "--grant", "configmaps:edge/site-{label:site}"];

/// Lists and enrols a box, and starts it with the manual's configuration.
fn start(plane: &ControlPlane, identity: &str, site: &str) -> (Device, Process) {
    let device = Device::default();
    let volumes = manual::example("volumes.md", "/etc/keylet/config.yaml").replace("/var/lib/keylet/", "");
    device.configure(&(volumes + "checkIn: 2s"));
    admin(plane, &["fleet", "add", &device.name, "--identity", identity, "--label", &format!("site={site}")])
        .success();
    join(plane, &device, &["--for", &device.name, "--identity", identity]).success();
    let daemon = device.daemon();
    (device, daemon)
}

fn put_site(plane: &ControlPlane, site: &str, value: &str) {
    let path = format!("/api/v1/namespaces/edge/configmaps/site-{site}");
    plane.put(&path, &json!({"data": {"broker": value}}));
}

fn may_get(plane: &ControlPlane, device: &Device, object: &str) -> bool {
    as_box(plane, device, &Message::get(&format!("/api/v1/namespaces/{object}"))).status != 403
}

fn granted(plane: &ControlPlane, namespace: &str) -> usize {
    let count =
        |kind| plane.get(&format!("{RBAC}/{namespace}/{kind}?labelSelector=keylet/grant"))["items"].take();
    ["roles", "rolebindings"].map(|kind| count(kind).as_array().unwrap().len()).iter().sum()
}

#[test]
fn two_devices_with_one_configuration_each_get_their_own_until_one_is_retired() {
    let plane = &prepared(long_lived(), &GRANTS);
    let _controller = Controller::start(plane, &GRANTS);
    let boxes = ["oslo", "bergen"].map(|site| (site, start(plane, "device", site)));
    for (site, (device, _)) in &boxes {
        plane.put_secret("edge", &device.name, &[("password", &device.name)]);
        put_site(plane, site, site);
    }
    for (site, (device, _)) in &boxes {
        wait_for_files(device, "secret", &[("password", &device.name)]);
        wait_for_files(device, "site", &[("broker", site)]);
    }
    let [(_, (one, _)), (_, (other, _))] = &boxes;
    for refused in [&format!("edge/secrets/{}", other.name), "edge/configmaps/site-bergen", "edge/secrets"] {
        assert!(!may_get(plane, one, refused), "{refused}");
    }
    let relabel = Message::request("PATCH", &format!("{RECORDS}/{}", one.name))
        .with_body(json!({"metadata": {"labels": {"site": "bergen"}}}).to_string())
        .with("Content-Type", "application/merge-patch+json");
    assert_eq!(as_box(plane, one, &relabel).status, 403);

    admin(plane, &["fleet", "label", "--overwrite", &one.name, "site=bergen"]).success();
    wait_for_files(one, "site", &[("broker", "bergen")]);
    assert!(!may_get(plane, one, "edge/configmaps/site-oslo"));

    admin(plane, &["fleet", "retire", &one.name]).success();
    wait::until("the rights to go", || !may_get(plane, one, &format!("edge/secrets/{}", one.name)));
    for device in [one, other] {
        plane.put_secret("edge", &device.name, &[("password", "changed")]);
    }
    put_site(plane, "bergen", "changed");
    wait_for_files(other, "secret", &[("password", "changed")]);
    wait_for_files(other, "site", &[("broker", "changed")]);
    // Its watch was still open, and told it of the change, but carries no contents.
    wait_for_warning(one, &format!("secrets:edge/{}: this box may not read it", one.name));
    assert_eq!(files_in(one, "secret"), map_of(&[("password", &one.name)]));
    assert_eq!(files_in(one, "site"), map_of(&[("broker", "bergen")]));
    wait::until("its Role to go too", || granted(plane, "edge") == 2);
}

#[test]
fn grants_are_repaired_not_rewritten_and_go_with_their_flag() {
    let flags = [&GRANTS[..], &["--grant", "configmaps:shared/motd"]].concat();
    let plane = &prepared(long_lived(), &flags);
    let controller = Controller::start(plane, &flags);
    let (device, _) = start(plane, "device", "oslo");
    admin(plane, &["fleet", "add", "not-yet-enrolled", "--identity", "device"]).success();
    let own = format!("edge/secrets/{}", device.name);
    let objects = [&own, "edge/configmaps/site-oslo", "shared/configmaps/motd"];
    let wait_for_rights = |expected: [bool; 3]| {
        wait::until("the rights", || objects.map(|object| may_get(plane, &device, object)) == expected);
    };
    wait_for_rights([true; 3]);
    assert_eq!([granted(plane, "edge"), granted(plane, "shared")], [2, 2]);
    let token = controller_token(plane);
    for refused in ["edge/secrets", "shared/configmaps/other", "shared/secrets/motd", "default/secrets/a"] {
        let reply = plane.request_with(&token, Message::get(&format!("/api/v1/namespaces/{refused}")));
        assert_eq!(reply.unwrap().status, 403, "{refused}");
    }

    drop(controller);
    let interceptor = Interceptor::start(plane);
    let controller = Controller::behind(plane, &interceptor.url(), &flags);
    let is_grant = |seen: &RecordedRequest| {
        ["/edge/", "/shared/", "granted-"].iter().any(|it| seen.request.path.contains(it))
    };
    interceptor.wait_for(4, |seen| is_grant(seen) && seen.is_watch());
    let role = format!("{RBAC}/edge/roles/keylet:grant:{}", device.name);
    plane.patch(&role, &json!({"rules": [{"apiGroups": [""], "resources": ["secrets"], "verbs": ["get"]}]}));
    wait::until("the repair", || plane.get(&role)["rules"].as_array().unwrap().len() == 2);
    let writes = interceptor.matching(|seen| is_grant(seen) && seen.request.method != "GET");
    assert!(writes.iter().all(|it| it.request.path.starts_with(&role)), "{writes:#?}");

    drop(controller);
    let controller = Controller::start(plane, &GRANTS[..2]);
    wait_for_rights([true, false, false]);
    drop(controller);
    let _controller = Controller::start(plane, &[]);
    wait_for_rights([false; 3]);
    wait::until("all to be deleted", || granted(plane, "edge") + granted(plane, "shared") == 0);
}

#[test]
fn a_backlog_of_slow_writes_starts_with_the_roles_and_holds_up_no_removal() {
    let plane = &prepared(long_lived(), &GRANTS[..2]);
    let names = Vec::from_iter((0..50).map(|number| format!("gw-{number:02}")));
    let add = ["fleet", "add", "--identity", "device"].into_iter().chain(names.iter().map(String::as_str));
    admin(plane, &Vec::from_iter(add)).success();
    let enrol = |name: &String| {
        let data = json!({"token": "abcdef", "enrolledKey": format!("sha256:{:064}", 0)});
        plane.patch(&format!("{RECORDS}/{name}"), &json!({"data": data}));
    };
    enrol(&names[0]);
    let controller = Controller::start(plane, &GRANTS[..2]);
    wait::until("the first box's grant", || granted(plane, "edge") == 2);
    drop(controller);
    names[1..].iter().for_each(enrol);
    let is = |method: &str, seen: &RecordedRequest| {
        seen.request.method == method && seen.request.path.starts_with(RBAC)
    };
    // The writes are slow only until the removal, so the test is quick when it passes.
    let (interceptor, mut has_deleted) = (Interceptor::start(plane), false);
    interceptor.set_rule(move |seen| {
        has_deleted |= is("DELETE", seen);
        if is("POST", seen) && !has_deleted {
            thread::sleep(Duration::from_secs(1));
        }
        Action::Forward
    });
    let _controller = Controller::behind(plane, &interceptor.url(), &GRANTS[..2]);
    interceptor.wait_for(1, |seen| is("POST", seen));

    plane.delete(&format!("{RECORDS}/{}", names[0]));

    let deleted = interceptor.wait_for(1, |seen| is("DELETE", seen)).remove(0);
    wait::until("all the others' grants", || granted(plane, "edge") == 2 * 49);
    let created = interceptor.matching(|seen| is("POST", seen));
    assert!(created.iter().any(|it| it.at > deleted.at), "the removal waited for the whole backlog");
    assert!(created[..49].iter().all(|it| it.request.path.contains("/roles")), "{created:#?}");
}

#[test]
fn nodes_and_components_are_granted_theirs_once_cluster_init_allows_it() {
    let plane = &prepared(long_lived(), &[]);
    for command in [&["controller"][..], &["cluster", "init"]] {
        let refused = admin(plane, &[command, &["--grant", "secrets:kube-system/{name}"]].concat());
        refused.exits(2).mentions(&["kube-system", "another namespace"]);
    }
    let controller = Controller::start(plane, &GRANTS);
    controller.process.wait_for_log("keylet cluster init");
    let boxes =
        ["node", "component:monitor", "component:monitor"].map(|identity| start(plane, identity, "oslo"));

    // The second run leaves the first one's rights in place.
    for grant in GRANTS.chunks(2) {
        admin(plane, &[&["cluster", "init"], grant].concat()).success();
    }
    put_site(plane, "oslo", "shared");
    for (device, _) in &boxes {
        plane.put_secret("edge", &device.name, &[("a", &device.name)]);
        wait_for_files(device, "secret", &[("a", &device.name)]);
        wait_for_files(device, "site", &[("broker", "shared")]);
    }
    // Components of one kind share a user.
    assert!(!may_get(plane, &boxes[1].0, &format!("edge/secrets/{}", boxes[2].0.name)));
}

#[test]
fn a_box_that_is_forgotten_while_the_controller_is_down_loses_its_grants() {
    let plane = &prepared(long_lived(), &GRANTS);
    let controller = Controller::start(plane, &GRANTS);
    let (device, _daemon) = start(plane, "device", "oslo");
    plane.put_secret("edge", &device.name, &[("password", "a")]);
    let own = format!("edge/secrets/{}", device.name);
    wait::until("its grant", || may_get(plane, &device, &own));
    drop(controller);

    admin(plane, &["fleet", "forget", &device.name]).success();

    wait::until("its grant to go", || !may_get(plane, &device, &own));
}

#[test]
fn a_retired_box_loses_a_grant_that_the_controller_may_no_longer_remove() {
    let plane = &prepared(long_lived(), &GRANTS[..2]);
    let controller = Controller::start(plane, &GRANTS[..2]);
    let (device, _daemon) = start(plane, "device", "oslo");
    let own = format!("edge/secrets/{}", device.name);
    wait::until("its grant", || may_get(plane, &device, &own));
    drop(controller);
    plane.delete(&format!("{RBAC}/edge/rolebindings/keylet:controller:secrets"));
    let (token, roles) = (controller_token(plane), Message::get(&format!("{RBAC}/edge/roles")));
    wait::until("the refusal", || plane.request_with(&token, roles.clone()).unwrap().status == 403);
    let controller = Controller::start(plane, &[]);
    controller.process.wait_for_log("cannot clean up in edge");

    admin(plane, &["fleet", "retire", &device.name]).success();

    wait::until("its grant to go", || !may_get(plane, &device, &own));
}

#[test]
fn a_node_that_chose_its_own_name_is_granted_its_object_once_it_is_listed() {
    let plane = &prepared(long_lived(), &["--recovery", "--open-joins", GRANTS[0], GRANTS[1]]);
    let _controller = Controller::start(plane, &GRANTS[..2]);
    let device = Device::joined(plane);
    let _daemon = device.daemon();
    crate::fleet::wait_for_member(plane, &device, |member| member["recovery"] == true);
    let export = device.write("fleet.csv", admin(plane, &["fleet", "list", "-o", "csv"]).success().stdout);
    admin(plane, &["fleet", "add", "--from", &export]).success().mentions(&["1 unchanged"]);
    assert_eq!(granted(plane, "edge"), 0);

    admin(plane, &["fleet", "add", &device.name]).success().mentions(&["1 changed"]);

    wait::until("its grant", || may_get(plane, &device, &format!("edge/secrets/{}", device.name)));
    admin(plane, &["fleet", "add", &device.name]).success().mentions(&["1 unchanged"]);
}
