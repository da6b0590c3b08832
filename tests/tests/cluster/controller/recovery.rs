//! Recovery keys, the fleet's token, and retiring and forgetting a box.

use keylet_tests::clock;
use keylet_tests::control_plane::CSRS;

use super::approver::assert_no_variant_passes;
use super::csr_builder::*;
use super::*;
use crate::support::*;

/// A device that has enrolled and has registered a recovery key.
fn enrol_with_recovery_key(plane: &ControlPlane) -> (String, Subject, Key) {
    let (name, key) = (fresh_name(), Key::generate());
    let device = Subject::device(&name);
    enrol(plane, &device, &name, "device");
    Request::registering(&device, &key).is_approved(plane, Requester::User(&device));
    (name, device, key)
}

fn events(plane: &ControlPlane, name: &str, reason: &str) -> usize {
    let selector = format!("involvedObject.name%3D{name},reason%3D{reason}");
    let events = plane.get(&format!("/api/v1/namespaces/keylet-fleet/events?fieldSelector={selector}"));
    events["items"].as_array().unwrap().len()
}

#[test]
fn only_a_fresh_proof_by_the_registered_key_for_this_very_request_recovers() {
    let plane = managed();
    let ((name, device, key), (_, other, others_key)) =
        (enrol_with_recovery_key(plane), enrol_with_recovery_key(plane));
    let (token, bare) = (fleet_token(plane), Request::of(&device));
    let (by, proper) = (Requester::Token(&token), bare.clone().proved_by(&key));
    let with_proof = |proof: String| Request { proof: Some(proof), ..bare.clone() };

    bare.is_denied(plane, by, "no proof");
    with_proof("v1.x".into()).is_denied(plane, by, "malformed");
    bare.clone().proved_by(&others_key).is_denied(plane, by, "not by the recovery key");
    Request { key: Key::generate(), ..proper.clone() }.is_denied(plane, by, "not for this request");
    Request { subject: other, ..proper.clone() }.is_denied(plane, by, "not by the recovery key");
    for at in [clock::now() - 3600, clock::now() + 3600, i64::MIN] {
        with_proof(key.prove(&bare, at)).is_denied(plane, by, "another time");
    }
    Request::of(&Subject::node(&name)).proved_by(&key).is_denied(plane, by, "another kind");
    Request::of(&Subject::app("camera", &name)).proved_by(&key).is_denied(plane, by, "subject");
    Request::registering(&device, &Key::generate()).proved_by(&key).is_denied(plane, by, "wrong signer");
    Request::of(&Subject::node(&fresh_name())).proved_by(&key).is_denied(plane, by, "no recovery key");
    assert_no_variant_passes(plane, &proper, by);
    assert_eq!(events(plane, &name, "Recovered"), 0);

    proper.is_approved(plane, by);
    proper.is_approved(plane, by);
    assert_eq!((events(plane, &name, "Recovered"), &record(plane, &name)["recoveries"]), (1, &json!("1")));
    Request::of(&device).proved_by(&key).is_approved(plane, by);
    assert_eq!((events(plane, &name, "Recovered"), &record(plane, &name)["recoveries"]), (2, &json!("2")));
}

#[test]
fn the_fleets_token_can_only_submit_and_read_requests() {
    let (plane, token) = (managed(), fleet_token(managed()));
    let review = json!({"spec": {"namespace": "keylet-fleet"}});
    let review =
        Message::request("POST", "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews").with_json(&review);

    let rules =
        Requester::Token(&token).send(plane, review).success().json()["status"]["resourceRules"].clone();

    let is_anyones = |rule: &&Value| rule["resources"][0].as_str().unwrap().starts_with("selfsubject");
    let own: Vec<_> = rules.as_array().unwrap().iter().filter(|rule| !is_anyones(rule)).collect();
    assert_eq!(own.len(), 1, "{own:?}");
    assert_eq!(
        (&own[0]["resources"], &own[0]["verbs"]),
        (&json!(["certificatesigningrequests"]), &json!(["create", "get", "watch"]))
    );
    assert!(plane.get(CLUSTER_INFO)["data"][format!("jws-kubeconfig-{}", &token[..6])].is_null());
}

#[test]
fn a_key_is_replaced_only_by_its_own_signature_or_an_administrator() {
    let (plane, name, [first, second, third]) = (managed(), fresh_name(), [(); 3].map(|()| Key::generate()));
    let node = Subject::node(&name);
    let (by, registering) = (Requester::User(&node), |key| Request::registering(&node, key));
    Request::registering(&Subject::node(&fresh_name()), &first).is_denied(plane, by, "subject");

    registering(&first).is_approved(plane, by);
    registering(&first).is_approved(plane, by);
    assert_eq!(events(plane, &name, "RecoveryKeyRegistered"), 1);

    registering(&second).is_denied(plane, by, "another recovery key");
    registering(&second).proved_by(&second).is_denied(plane, by, "another recovery key");
    let for_a_certificate = Request { key: second.clone(), ..Request::of(&node) }.proved_by(&first);
    Request { signer: KEY_SIGNER, ..for_a_certificate }.is_denied(plane, by, "not for this request");
    assert_eq!(record(plane, &name)["recoveryKey"], first.public());

    registering(&second).proved_by(&first).is_approved(plane, by);
    assert_eq!(events(plane, &name, "RecoveryKeyReplaced"), 1);
    Request::of(&node).proved_by(&first).is_denied(
        plane,
        Requester::Token(&fleet_token(plane)),
        "not by the recovery key",
    );

    plane.patch(&format!("{RECORDS}/{name}"), &json!({"data": {"recoveryKey": null}}));
    registering(&third).is_approved(plane, by);
    plane.create("/api/v1/nodes", &json!({"metadata": {"name": name}}));
    plane.delete(&format!("/api/v1/nodes/{name}"));
    Request::of(&node).proved_by(&third).is_approved(plane, Requester::Token(&fleet_token(plane)));
}

/// Whether admission lets `who` write, where RBAC does.
fn may_write(plane: &ControlPlane, who: &Subject) -> bool {
    let object = json!({"metadata": {"name": "probe"}});
    let request =
        Message::request("POST", "/api/v1/namespaces/default/configmaps?dryRun=All").with_json(&object);
    let reply = Requester::User(&who.clone().and("system:masters")).send(plane, request);
    assert!(reply.status == 201 || reply.text().contains("this box has been retired"), "{}", reply.text());
    reply.status == 201
}

#[test]
fn retiring_stops_one_box_of_any_kind_with_its_apps_until_it_is_forgotten() {
    let plane = managed();
    let ((name, device, key), node, host) = (enrol_with_recovery_key(plane), fresh_name(), fresh_name());
    let scheduler = |host: &str| Subject::component("system:kube-scheduler", host);
    enrol(plane, &scheduler(&host), &host, "system:kube-scheduler");
    let waiting =
        Request::of(&Subject::new("alice", &[])).submit(plane, Requester::User(&Subject::node(&node)));
    assert_refused(&admin(plane, &["fleet", "retire", &node]), &[&node, "--force"]);

    std::thread::scope(|scope| {
        for args in [vec![name.as_str()], vec![&host], vec![&node, "--force"]] {
            let retire = move || admin(plane, &[&["fleet", "retire"], &args[..]].concat());
            scope.spawn(move || retire().success().mentions(&["renew, recover or write", "can still read"]));
        }
    });

    for who in [&device, &Subject::app("camera", &name), &Subject::node(&node), &scheduler(&host)] {
        wait::until("its writes to be refused", || !may_write(plane, who));
    }
    for who in [
        Subject::device(&format!("x{name}")),
        scheduler("another"),
        Subject::new(&format!("person:{name}"), &[]),
    ] {
        assert!(may_write(plane, &who), "{}", who.user);
    }
    assert_eq!(
        Request::of(&Subject::node(&node)).try_submit(plane, Requester::User(&Subject::node(&node))).status,
        403
    );
    assert_denied(plane, &waiting, "retired");
    Request::of(&device).proved_by(&key).is_denied(plane, Requester::Token(&fleet_token(plane)), "retired");
    let again = token(plane, &["--for", &name, "--identity", "device"]);
    Request::of(&device).is_denied(plane, Requester::Token(&again), "retired");
    admin(plane, &["fleet", "retire", &name]).success();

    admin(plane, &["fleet", "forget", &name]).success().mentions(&["undoes any retirement"]);

    wait::until("the name to be let write", || may_write(plane, &device));
    assert!(!may_write(plane, &Subject::node(&node)));
    Request::of(&device).waits(plane, Requester::User(&device));
    Request::of(&device).is_approved(plane, Requester::Token(&again));
    Request::of(&device).proved_by(&key).is_denied(
        plane,
        Requester::Token(&fleet_token(plane)),
        "no recovery key",
    );
}

#[test]
fn forgetting_frees_a_name_and_leaves_its_token_spent_and_a_kubelet_alone() {
    let (plane, name, kubelet) = (managed(), fresh_name(), fresh_name());
    let spent = enrol(plane, &Subject::device(&name), &name, "device");
    plane.create("/api/v1/nodes", &json!({"metadata": {"name": kubelet}}));

    admin(plane, &["fleet", "forget", &name]).success();

    for path in [
        format!("{RECORDS}/{name}"),
        format!("{SECRETS}/bootstrap-token-{}", &spent[..6]),
        format!("/apis/coordination.k8s.io/v1/namespaces/keylet-fleet/leases/{name}"),
        format!("/apis/rbac.authorization.k8s.io/v1/namespaces/keylet-fleet/roles/keylet:box:{name}"),
        format!("/apis/rbac.authorization.k8s.io/v1/namespaces/keylet-fleet/rolebindings/keylet:box:{name}"),
    ] {
        assert_eq!(find(plane, &path), None);
    }
    assert_refused(&admin(plane, &["fleet", "forget", &name]), &["no box named"]);
    assert_refused(&admin(plane, &["fleet", "forget", &kubelet]), &["did not make", "kubectl"]);
    assert_refused(&admin(plane, &["fleet", "retire", &kubelet]), &["pods", "--force"]);
    admin(plane, &["fleet", "retire", &kubelet, "--force"]).success();
    admin(plane, &["fleet", "forget", &kubelet]).success().mentions(&["Node and Lease stay"]);
    assert_eq!(record(plane, &kubelet), Value::Null);
    assert!(find(plane, &format!("/api/v1/nodes/{kubelet}")).is_some());
    enrol(plane, &Subject::node(&name), &name, "node");
}

#[test]
fn of_two_boxes_that_were_off_past_both_expiries_the_retired_one_does_not_come_back() {
    let (plane, [kept, retired]) = (managed(), [(); 2].map(|()| Device::default()));
    for device in [&kept, &retired] {
        let token = token(plane, &["--for", &device.name]);
        device.join(plane, &plane.endpoint(), &token, &["--keep-token"]).success();
        let daemon = device.daemon();
        crate::fleet::wait_for_member(plane, device, |member| member["recovery"] == true);
        device.wait_for_status("the fleet's token", |status| status["recovery"] == true);
        admin(plane, &["token", "delete", &token]).success();
        crate::support::switch_off(device, daemon);
    }
    admin(plane, &["fleet", "retire", &retired.name]).success().mentions(&["its apps ends at"]);
    let old = [&kept, &retired].map(Device::wait_for_certificate);
    wait::until("both to expire", || old.iter().all(|old| clock::now() > old.validity.end));

    let _daemons = [kept.daemon(), retired.daemon()];

    kept.wait_for_certificate_after(&old[0]);
    assert_kubectl_works(plane, &kept);
    let member = crate::fleet::wait_for_member(plane, &kept, |member| member["lastRecovery"].is_string());
    assert_eq!(member["recoveries"], 1);
    retired.wait_for_status("the denial", |status| status.to_string().contains("is retired"));
    assert_eq!(retired.certificate().as_ref(), Some(&old[1]));
    let member = crate::fleet::wait_for_member(plane, &retired, |member| member["retired"] == true);
    assert_eq!((&member["wayBack"], &member["problem"]["reason"]), (&json!(false), &json!("Retired")));
}

#[test]
fn the_fleets_token_rotates_without_locking_out_a_box_that_is_off() {
    let plane = &prepared(Options { signing_duration: "1h".into(), ..bare_options() }, &["--recovery"]);
    let (_controller, first) = (Controller::start(plane, &[]), fleet_token(plane));
    let (device, exists) = (Device::default(), |token: &str| {
        find(plane, &format!("{SECRETS}/bootstrap-token-{}", &token[..6])).is_some()
    });
    device.configure("checkIn: 2s");
    join(plane, &device, &[]).success();
    let daemon = device.daemon();
    crate::fleet::wait_for_member(plane, &device, |member| member["recovery"] == true);
    drop(daemon);
    let (silent, who, key) = enrol_with_recovery_key(plane);

    admin(plane, &["token", "rotate"]).success();
    let second = fleet_token(plane);
    admin(plane, &["token", "rotate"]).success();
    admin(plane, &["cluster", "init", "--recovery"]).success();
    let third = fleet_token(plane);

    let refused = admin(plane, &["token", "prune"]).exits(1).mentions(&[&device.name, &silent]);
    assert_refused(&refused, &["2 of the boxes"]);
    Request::of(&who).proved_by(&key).is_approved(plane, Requester::Token(&first));
    admin(plane, &["fleet", "retire", &silent]).success();
    assert_refused(&admin(plane, &["token", "prune"]), &["1 of the boxes"]);
    let daemon = device.daemon();
    wait::until("the old tokens to go", || admin(plane, &["token", "prune"]).succeeded());
    assert_eq!([&first, &second, &third].map(|token| exists(token)), [false, false, true]);

    // By force, as after a leak. It is not brought back.
    drop(daemon);
    admin(plane, &["token", "delete", &third[..6]]).success().mentions(&[&device.name, "token rotate"]);
    admin(plane, &["cluster", "init", "--recovery"]).success();
    assert!(fleet_token(plane) != third && !exists(&third));

    // Nothing is allowed by default, and serving requests are then somebody else's.
    let node = Subject::node(&device.name);
    let serving = Request::serving(&node, &["10.8.0.2"]).submit(plane, Requester::User(&node));
    Request::of(&Subject::app("camera", &device.name)).is_denied(
        plane,
        Requester::User(&node),
        "--allowed-apps",
    );
    assert!(plane.get(&format!("{CSRS}/{serving}"))["status"]["conditions"].is_null());
}
