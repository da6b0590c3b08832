//! More retired names than a release's one admission policy holds, in a cluster where that release is still used.

use keylet_tests::http::Message;
use keylet_tests::{ControlPlane, wait};
use serde_json::json;

use super::{Build, bare_with_long_certificates, for_each_release};
use crate::controller::{RECORDS, prepared, with_kubeconfig};

const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";
/// So many of the longest names fit in the release's policy.
const RELEASE_CEILING: usize = 389;

#[test]
fn retirement_outgrows_a_releases_policy_and_no_retired_box_can_write_meanwhile() {
    for_each_release(|release, present| {
        let plane = &prepared(bare_with_long_certificates(), &[]);
        (1..RELEASE_CEILING).for_each(|number| mark_retired(plane, number));
        release.admin(plane, &format!("fleet retire --force {}", name(0))).success();
        wait::until("the release's policy to bite", || !may_write(plane, &node(0)));

        std::thread::scope(|scope| {
            let migration = scope.spawn(|| outgrow(plane, release, present));
            for number in
                [0, RELEASE_CEILING - 1].into_iter().cycle().take_while(|_| !migration.is_finished())
            {
                assert!(!may_write(plane, &node(number)), "box {number} could write");
            }
        });
        success_is_reported_only_as_far_as_it_was_seen(plane, present);
    });
}

fn outgrow(plane: &ControlPlane, release: &Build, present: &Build) {
    // The release marks the record, and then cannot write its policy.
    release.admin(plane, &format!("fleet retire --force {}", name(RELEASE_CEILING))).exits(1);
    assert!(may_write(plane, &node(RELEASE_CEILING)));
    // Enough for two lists in the second policy.
    (RELEASE_CEILING + 1..800).for_each(|number| mark_retired(plane, number));

    present.admin(plane, &format!("fleet retire --force {}", name(800))).success().mentions(&["or write"]);

    assert!(!may_write(plane, &node(800)));
    for number in [RELEASE_CEILING, 799] {
        let name = name(number);
        let component = ["system:kube-scheduler".to_owned(), format!("keylet:component:{name}")];
        for who in [node(number), user(&format!("keylet:app:camera:{name}")), component] {
            wait::until("the other names to be added", || !may_write(plane, &who));
        }
    }
    assert!(may_write(plane, &node(801)) && may_write(plane, &user(&format!("person:{}", name(799)))));

    // The release can no longer change the policies, so the name stays retired until the present build has run.
    release.admin(plane, &format!("fleet forget {}", name(799))).exits(1);
    assert!(!may_write(plane, &node(799)));
    present.admin(plane, &format!("fleet forget {}", name(1))).success();
    wait::until("both to be let write", || may_write(plane, &node(1)) && may_write(plane, &node(799)));
    assert!(!may_write(plane, &node(800)));
}

fn success_is_reported_only_as_far_as_it_was_seen(plane: &ControlPlane, present: &Build) {
    let rules = json!([{"apiGroups": ["*"], "resources": ["*"], "verbs": ["get", "list", "create", "patch", "delete"]}]);
    let role = json!({"metadata": {"name": "no-impersonation"}, "rules": rules});
    plane.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role);
    plane.bind("no-impersonation", "system:bootstrappers:operators");
    let token = plane.token_in("system:bootstrappers:operators");
    wait::until("the binding", || plane.request_with(&token, Message::get(RECORDS)).unwrap().status == 200);
    let operator = plane.kubeconfig().token(&token);
    let kubeconfig = plane.directory.write("operator.kubeconfig", operator.to_string());
    let unconfirmed = with_kubeconfig(&kubeconfig, &["fleet", "retire", "--force", "short"]).success();
    assert!(!unconfirmed.mentions(&["NOT CONFIRMED", "impersonate"]).stdout.contains("or write"));

    plane.patch(&format!("{BINDINGS}/keylet-retired"), &json!({"spec": {"validationActions": ["Audit"]}}));
    wait::until("the edited binding to take effect", || may_write(plane, &node(0)));
    present.admin(plane, &format!("fleet retire {}", name(0))).exits(1).mentions(&["CAN STILL WRITE"]);
    plane.delete(&format!("{BINDINGS}/keylet-retired"));
    present.admin(plane, &format!("fleet retire {}", name(0))).success();
    assert!(!may_write(plane, &node(0)));
}

/// A name of the greatest length.
fn name(number: usize) -> String {
    format!("{number:0253}")
}

/// A user name and a group.
fn user(name: &str) -> [String; 2] {
    [name.to_owned(), "anybody".to_owned()]
}

fn node(number: usize) -> [String; 2] {
    user(&format!("system:node:{}", name(number)))
}

fn mark_retired(plane: &ControlPlane, number: usize) {
    let metadata = json!({"name": name(number), "labels": {"keylet/record": "true"}});
    let data = json!({"format": "1", "identity": "node", "retired": "2026-01-01T00:00:00Z"});
    plane.create(RECORDS, &json!({"metadata": metadata, "data": data}));
}

/// Whether admission lets this user write, where RBAC does.
fn may_write(plane: &ControlPlane, [user, group]: &[String; 2]) -> bool {
    let mut request = Message::request("POST", "/api/v1/namespaces/default/configmaps?dryRun=All")
        .with_json(&json!({"metadata": {"name": "probe"}}))
        .with("Impersonate-User", user);
    request
        .headers
        .extend([group.as_str(), "system:masters"].map(|group| ("Impersonate-Group".into(), group.into())));
    let reply = plane.try_admin(request).unwrap();
    assert!(reply.status == 201 || reply.text().contains("this box has been retired"), "{}", reply.text());
    reply.status == 201
}
