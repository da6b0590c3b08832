//! keylet turns on nothing that a cluster's owner has turned off, and gives no advice that would.

use keylet_tests::control_plane::TOKEN_GROUP;
use keylet_tests::process;

use super::*;
use crate::support::assert_refused;

pub const BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/clusterrolebindings";
pub const NODE_CLIENT: &str = "system:certificates.k8s.io:certificatesigningrequests:nodeclient";
const PUBLIC_BINDINGS: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/kube-public/rolebindings";

/// Whether a user in `group` may create CSRs, or their `subresource`.
pub fn may_create(plane: &ControlPlane, group: &str, subresource: &str) -> bool {
    let attributes = json!({
        "group": "certificates.k8s.io", "resource": "certificatesigningrequests",
        "subresource": subresource, "verb": "create",
    });
    let review = json!({"spec": {"user": "someone", "groups": [group], "resourceAttributes": attributes}});
    plane.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", &review)["status"]["allowed"] == true
}

fn init(plane: &ControlPlane, flags: &[&str]) -> Output {
    admin(plane, &[&["cluster", "init"], flags].concat())
}

/// The subjects of one of keylet's ClusterRoleBindings; null if it has none, or does not exist.
fn subjects(plane: &ControlPlane, name: &str) -> Value {
    find(plane, &format!("{BINDINGS}/keylet:{name}")).unwrap_or_default()["subjects"].clone()
}

#[test]
fn init_and_doctor_do_not_widen_a_cluster_whose_owner_turned_approval_off() {
    let plane = &control_planes::private(Options { auto_approve: false, ..Options::default() });
    plane.delete(&format!("{PUBLIC_BINDINGS}/kubeadm:bootstrap-signer-clusterinfo"));

    for _ in 0..2 {
        assert!(!init(plane, &["--dry-run"]).success().stdout.contains("nodeclient"));
        init(plane, &["--recovery"]).success().mentions(&["--open-joins", "selfnodeclient"]);
        assert!(!may_create(plane, TOKEN_GROUP, "nodeclient"));
        assert!(!may_create(plane, "system:nodes", "selfnodeclient"));
        assert_eq!(find(plane, &format!("{PUBLIC_BINDINGS}/keylet:discovery")), None);
    }

    // Doctor's remedy approves this token, and not keylet's own.
    let device = Device::default();
    device.write_bootstrap(&plane.kubeconfig().token(&plane.token()));
    let remedy = device.run(&["doctor"]).exits(1).stderr.split('`').nth(1).unwrap().to_owned();
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(remedy.split(' ').skip(1))).success();
    wait::until("a clean bill", || device.run(&["doctor"]).succeeded());
    assert!(!may_create(plane, "system:bootstrappers", "nodeclient"));
    admin(plane, &["token", "rotate"]).success();

    // keylet adds no copy of the owner's binding, which would outlive it, and does not claim to have closed it.
    init(plane, &[]).success();
    assert_eq!(subjects(plane, "approve-join"), Value::Null);
    assert_refused(&init(plane, &["--open-joins=false"]), &["any name", "keylet-nodeclient"]);
    plane.delete(&format!("{BINDINGS}/keylet-nodeclient"));
    wait::until("joins to be closed", || init(plane, &["--open-joins=false"]).succeeded());

    init(plane, &["--open-joins"]).success();
    wait::until("joins to be open", || may_create(plane, TOKEN_GROUP, "nodeclient"));
    assert!(!may_create(plane, "system:nodes", "selfnodeclient"));
    // The first release left the same binding unasked.
    init(plane, &[]).success().mentions(&["kubectl delete clusterrolebinding keylet:approve-join"]);
}

#[test]
fn a_bare_cluster_can_have_no_open_joins_and_init_does_not_reopen_them() {
    let plane = &control_planes::private(bare_options());
    // A kubeadm cluster is not bare, even with all of its bindings deleted.
    let config_maps = "/api/v1/namespaces/kube-system/configmaps";
    plane.create(config_maps, &json!({"metadata": {"name": "kubeadm-config"}}));
    assert!(!init(plane, &["--dry-run"]).success().stdout.contains("nodeclient"));
    plane.delete(&format!("{config_maps}/kubeadm-config"));

    init(plane, &["--open-joins=false", "--recovery"]).success();
    let (_controller, device) = (Controller::start(plane, &[]), Device::default());

    assert!(init(plane, &[]).success().stdout.lines().all(|line| line.ends_with(" unchanged")));
    assert!(!may_create(plane, TOKEN_GROUP, "") && !may_create(plane, TOKEN_GROUP, "nodeclient"));
    join(plane, &device, &["--for", &device.name]).success();
    device.run(&["rotate"]).success();

    init(plane, &["--open-joins"]).success();
    join(plane, &Device::default(), &[]).success();
    init(plane, &["--open-joins=false"]).success();
    assert!(!may_create(plane, TOKEN_GROUP, "nodeclient"));

    // The owner narrows one of keylet's own bindings, and then deletes it and another.
    init(plane, &["--open-joins"]).success();
    let narrowed = json!([subjects(plane, "approve-join")[1]]);
    plane.patch(&format!("{BINDINGS}/keylet:approve-join"), &json!({"subjects": narrowed}));
    init(plane, &[]).success();
    assert_eq!(subjects(plane, "approve-join"), narrowed);
    let deleted = ["approve-join", "approve-renewal"];
    deleted.iter().for_each(|name| plane.delete(&format!("{BINDINGS}/keylet:{name}")));
    init(plane, &[]).success();
    assert_eq!(deleted.map(|name| subjects(plane, name)), [Value::Null, Value::Null]);
}
