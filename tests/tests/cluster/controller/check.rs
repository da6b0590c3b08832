//! `keylet cluster check` finds each defect on a control plane that has it, and changes nothing.

use keylet_tests::control_plane::CSRS;
use keylet_tests::{Action, Component, Interceptor, Version, process};

use super::csr_builder::*;
use super::never_widens::{BINDINGS, NODE_CLIENT};
use super::*;
use crate::support::{assert_refused, user_pair};

const CHECK: [&str; 4] = ["cluster", "check", "-o", "json"];
const ROLES: &str = "/apis/rbac.authorization.k8s.io/v1/clusterroles";
const LEASE: &str = "/apis/coordination.k8s.io/v1/namespaces/keylet-system/leases/keylet-approver";

/// The items of a report, after asserting what is true of every report.
#[track_caller]
fn items(output: &Output) -> Vec<Value> {
    let items = output.json()["items"].as_array().unwrap().clone();
    assert_eq!(output.succeeded(), items.iter().all(|item| item["status"] != "fails"), "{items:#?}");
    assert!(items.iter().all(|item| item["remedy"].is_string() == (item["status"] != "holds")), "{items:#?}");
    items
}

/// Waits until the check `name` has `status`, and mentions all of `words`. Returns its item.
#[track_caller]
fn finds(kubeconfig: &Path, name: &str, status: &str, words: &[&str]) -> Value {
    let mut last = Value::Null;
    let found = wait::poll(wait::TIMEOUT, || {
        let report = items(&with_kubeconfig(kubeconfig, &CHECK));
        last = report.into_iter().find(|item| item["name"] == name).unwrap();
        (last["status"] == status && words.iter().all(|word| last.to_string().contains(word))).then_some(())
    });
    assert!(found.is_some(), "waited in vain for {status} with {words:?}: {last:#}");
    last
}

/// A kubeconfig of the administrator that leads through `interceptor`.
fn through(plane: &ControlPlane, interceptor: &Interceptor) -> std::path::PathBuf {
    let kubeconfig = plane.kubeconfig().server(&interceptor.url()).token(plane.admin_token());
    plane.directory.write(format!("{}.kubeconfig", fresh_name()), kubeconfig.to_string())
}

#[test]
fn check_passes_a_sound_cluster_changes_nothing_and_finds_each_later_defect() {
    let plane = &control_planes::private(Options::default());
    let root = &plane.admin_kubeconfig();
    finds(root, "init", "fails", &["missing", "Namespace keylet-system", "keylet cluster init"]);
    finds(root, "token-authentication", "unknown", &["token create"]);
    finds(root, "signer", "unknown", &["keylet rotate"]);
    finds(root, "controller", "unknown", &[]);
    finds(root, "retirement", "unknown", &["no box is retired"]);

    admin(plane, &["cluster", "init", "--recovery"]).success();
    let (controller, device) = (Controller::start(plane, &[]), Device::default());
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    admin(plane, &["fleet", "retire", &device.name]).success();
    admin(plane, &["fleet", "retire", "stolen", "--force"]).success();
    finds(root, "retirement", "holds", &[]);
    finds(root, "controller", "holds", &[]);

    everything_holds_and_nothing_is_written(plane);
    a_user_without_rights_is_told_nothing_false(plane);
    approval_that_is_too_wide_is_found(plane);
    objects_that_differ_from_the_manifests_are_found(plane);
    a_supervisor_is_found(plane);
    an_exemption_from_retirement_is_found(plane);

    // A controller that leaves no mark may be of the first release.
    drop(controller);
    plane.patch(LEASE, &json!({"spec": {"renewTime": "2020-01-01T00:00:00.000000Z"}}));
    finds(root, "controller", "unknown", &["2020-01-01", "first release"]);

    let spec = json!({"renewTime": "2020-01-01T00:00:00.000000Z", "leaseDurationSeconds": 15});
    let stale = json!({"metadata": {"name": "kube-controller-manager"}, "spec": spec});
    plane.create("/apis/coordination.k8s.io/v1/namespaces/kube-system/leases", &stale);
    finds(root, "signer", "unknown", &["kube-controller-manager", "2020-01-01"]);

    plane.delete("/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings");
    finds(root, "retirement", "fails", &["stolen", &device.name]);
}

fn everything_holds_and_nothing_is_written(plane: &ControlPlane) {
    let interceptor = Interceptor::start(plane);
    let kubeconfig = through(plane, &interceptor);

    let report = items(&with_kubeconfig(&kubeconfig, &CHECK));
    let text = with_kubeconfig(&kubeconfig, &CHECK[..2]).success().mentions(&["fails: 0, unknown: 0"]);

    assert!(report.len() == 10 && report.iter().all(|item| item["status"] == "holds"), "{report:#?}");
    assert!(!format!("{}{}", text.stdout, text.stderr).contains(&fleet_token(plane)[7..]));
    for seen in interceptor.matching(|seen| seen.request.method != "GET") {
        let path = &seen.request.path;
        assert!(path.ends_with("reviews") || path.ends_with("?dryRun=All"), "{path}");
    }
    for collection in [CSRS, "/api/v1/nodes", "/apis/coordination.k8s.io/v1/leases"] {
        assert!(!plane.get(collection).to_string().contains("keylet-check"));
    }
}

fn a_user_without_rights_is_told_nothing_false(plane: &ControlPlane) {
    let write = |kubeconfig: keylet_tests::kubeconfig::Kubeconfig| {
        plane.directory.write("other.kubeconfig", kubeconfig.to_string())
    };
    let visitor = write(plane.kubeconfig().pair(&user_pair(plane, "visitor")));
    for item in items(&with_kubeconfig(&visitor, &CHECK)) {
        assert!(item["status"] == "unknown" || item["name"] == "distribution", "{item:#}");
    }

    // A refusal to impersonate is not the refusal that is being looked for.
    let rule = json!({"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list"]});
    plane.create(ROLES, &json!({"metadata": {"name": "reader"}, "rules": [rule]}));
    plane.bind("reader", "system:authenticated");
    finds(&visitor, "admission-policies", "holds", &[]);
    finds(&visitor, "node-restriction", "unknown", &["cannot impersonate"]);
    finds(&visitor, "retirement", "unknown", &["cannot impersonate"]);
    plane.delete(&format!("{BINDINGS}/reader:system:authenticated"));

    assert_refused(&with_kubeconfig(&write(plane.kubeconfig().token("wrong")), &CHECK), &["401"]);
}

fn approval_that_is_too_wide_is_found(plane: &ControlPlane) {
    let root = &plane.admin_kubeconfig();
    for (role, group, words) in [
        (NODE_CLIENT, "system:bootstrappers", "the recovery token gets"),
        (NODE_CLIENT, "system:nodes", "a node gets"),
        ("keylet:controller", "keylet:devices", "a device may patch"),
    ] {
        plane.bind(role, group);
        finds(root, "approval", "fails", &[words, &format!("{role}:{group}")]);
        plane.delete(&format!("{BINDINGS}/{role}:{group}"));
    }
    finds(root, "approval", "holds", &["joins are open"]);
}

fn objects_that_differ_from_the_manifests_are_found(plane: &ControlPlane) {
    let root = &plane.admin_kubeconfig();
    plane.patch(&format!("{ROLES}/keylet:renew"), &json!({"rules": []}));
    plane.delete(&format!("{BINDINGS}/keylet:recover"));
    let words = ["different: ClusterRole keylet:renew", "missing: ClusterRoleBinding keylet:recover"];
    let item = finds(root, "init", "fails", &words);

    let remedy: Vec<_> = item["remedy"].as_str().unwrap().split('`').nth(1).unwrap().split(' ').collect();
    wait::until("the remedy", || admin(plane, &remedy[1..]).succeeded());
    finds(root, "init", "holds", &["with recovery"]);

    let renew = format!("{ROLES}/keylet:renew");
    plane.patch(&renew, &json!({"metadata": {"labels": null}, "rules": []}));
    finds(root, "init", "fails", &["not keylet's: ClusterRole keylet:renew", "delete"]);
    plane.delete(&renew);
    plane.delete_token(&fleet_token(plane));
    finds(root, "init", "fails", &["the recovery token"]);
    admin(plane, &remedy[1..]).success();
}

/// The dry run is a CSR, which has no namespace, so it is still refused after these edits.
fn an_exemption_from_retirement_is_found(plane: &ControlPlane) {
    let root = &plane.admin_kubeconfig();
    let some_namespaces = json!({"namespaceSelector": {"matchLabels": {"policed": "yes"}}});
    for (resource, kind, member) in [
        ("validatingadmissionpolicies", "validatingadmissionpolicy", "matchConstraints"),
        ("validatingadmissionpolicybindings", "validatingadmissionpolicybinding", "matchResources"),
    ] {
        let path = format!("/apis/admissionregistration.k8s.io/v1/{resource}/keylet-retired");
        let name = format!("{kind}/keylet-retired");
        plane.patch(&path, &json!({"spec": {member: some_namespaces}}));

        finds(root, "retirement", "fails", &[&name]);
        admin(plane, &["fleet", "retire", "stolen"]).exits(1).mentions(&["CAN STILL WRITE", &name]);

        plane.delete(&path);
        admin(plane, &["fleet", "retire", "stolen"]).success();
        finds(root, "retirement", "holds", &[]);
    }
}

/// Neither distribution can be installed here, so the real server is given their versions.
fn a_supervisor_is_found(plane: &ControlPlane) {
    let interceptor = Interceptor::start(plane);
    let kubeconfig = through(plane, &interceptor);
    for (version, name) in [("v1.34.3+k3s1", "k3s"), ("v1.34.3+rke2r1", "RKE2")] {
        interceptor.set_rule(move |seen| match seen.request.path.as_str() {
            "/version" => {
                Action::Reply(Message::response(200, "").with_json(&json!({"gitVersion": version})))
            }
            _ => Action::Forward,
        });
        finds(&kubeconfig, "distribution", "fails", &[name, &fleet_token(plane)[..6], "stolen"]);
    }
}

#[test]
fn check_finds_the_defects_of_an_old_and_misconfigured_cluster() {
    let options =
        Options { version: Version::OLDEST, auto_approve: false, csr_signer: false, ..Options::default() };
    let mut plane = prepared(options, &[]);
    let root = &plane.admin_kubeconfig();
    let unsigned = Subject::node("unsigned");
    Request::of(&unsigned).submit(&plane, Requester::User(&unsigned));
    plane.approve(&plane.pending_csr("unsigned"));
    let named = token(&plane, &["--for", "waiting"]);
    let waiting = Request::of(&Subject::node("waiting")).submit(&plane, Requester::Token(&named));

    for name in ["init", "token-authentication", "approval", "node-restriction"] {
        finds(root, name, "holds", &[]);
    }
    finds(root, "admission-policies", "fails", &["1.30"]);
    finds(root, "retirement", "fails", &["still renews"]);
    let item = finds(root, "renewal", "fails", &["selfnodeclient"]);
    let remedy = item["remedy"].as_str().unwrap().split('`').nth(1).unwrap();
    process::run(plane.kubectl(root).args(remedy.split(' ').skip(1))).success();
    finds(root, "renewal", "holds", &[]);

    plane.options.node_restriction = false;
    plane.options.api_server_args = vec!["--enable-bootstrap-token-auth=false".into()];
    plane.stop_component(Component::ApiServer);
    plane.start_component(Component::ApiServer).unwrap();
    finds(root, "token-authentication", "fails", &[&named[..6], "--enable-bootstrap-token-auth"]);
    finds(root, "node-restriction", "fails", &["NodeRestriction"]);
    finds(root, "signer", "fails", &["csrsigning"]);
    finds(root, "controller", "fails", &[&waiting, "keylet controller"]);
    admin(&plane, &CHECK[..2])
        .exits(1)
        .mentions(&["FAILS    node-restriction", "remedy: add NodeRestriction"]);

    let _controller = Controller::start(&plane, &[]);
    finds(root, "controller", "holds", &[]);
}
