//! The approver grants what its rules allow, and denies each way of asking for more.

use std::time::Duration;

use keylet_tests::control_plane::{CSRS, Csr};
use keylet_tests::pki::Template;
use keylet_tests::{Interceptor, process, tools};
use rcgen::{CustomExtension, DnType, DnValue, SanType};

use super::csr_builder::*;
use super::*;

const SCHEDULER: &str = "system:kube-scheduler";
const FLEET_LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/keylet-fleet/leases";

/// Requests that differ from `proper` by one thing more, each with the reason for which it is denied.
fn overreaching_variants(proper: &Request) -> Vec<(Request, &'static str)> {
    let with = |change: &dyn Fn(&mut Request)| proper.clone().with(change);
    let attribute = |kind: DnType, value: DnValue| {
        with(&|request| request.params.distinguished_name.push(kind.clone(), value.clone()))
    };
    let alt_name = |name: SanType| with(&|request| request.params.subject_alt_names.push(name.clone()));
    let is_ca = CustomExtension::from_oid_content(&[2, 5, 29, 19], vec![0x30, 3, 1, 1, 0xff]);
    let admin = Request::of(&Subject::new("admin", &["kubeadm:cluster-admins"]));
    vec![
        (with(&|request| request.subject.groups.insert(0, "kubeadm:cluster-admins".into())), "subject"),
        (with(&|request| request.subject.groups.push(request.subject.groups[0].clone())), "subject"),
        (with(&|request| request.subject.groups.clear()), "subject"),
        (attribute(DnType::OrganizationalUnitName, "x".into()), "subject"),
        (attribute(DnType::CustomDnType(vec![2, 5, 4, 3]), "admin".into()), "subject"),
        (
            attribute(
                DnType::CustomDnType(vec![2, 5, 4, 10]),
                DnValue::BmpString("admins".try_into().unwrap()),
            ),
            "subject",
        ),
        (attribute(DnType::CustomDnType(vec![1, 3, 6, 1, 4, 1, 57683, 2]), "some-uid".into()), "subject"),
        (
            proper.clone().with_names(&["kubernetes.default.svc"]),
            "kubernetes.default.svc is not|no other names",
        ),
        (alt_name(SanType::URI("spiffe://cluster/admin".try_into().unwrap())), "no other extension"),
        (alt_name(SanType::Rfc822Name("admin@example.com".try_into().unwrap())), "no other extension"),
        (with(&|request| request.params.custom_extensions.push(is_ca.clone())), "no other extension"),
        (with(&|request| request.usages.push("cert sign")), "usages"),
        (with(&|request| request.usages = vec!["digital signature", "client auth", "server auth"]), "usages"),
        (with(&|request| request.usages.retain(|usage| !usage.ends_with("auth"))), "usages"),
        (with(&|request| request.trailer = admin.pem()), "one plain PEM block"),
    ]
}

#[track_caller]
pub fn assert_no_variant_passes(plane: &ControlPlane, proper: &Request, by: Requester) {
    for (request, reasons) in overreaching_variants(proper) {
        let (serving, client) = reasons.split_once('|').unwrap_or((reasons, reasons));
        request.is_denied(plane, by, if proper.signer == SERVING_SIGNER { serving } else { client });
    }
}

#[test]
fn a_token_enrols_its_name_and_kind_once_and_nothing_else() {
    let (plane, name) = (managed(), fresh_name());
    let token = token(plane, &["--for", &name, "--identity", "device"]);
    let (by, proper) = (Requester::Token(&token), Request::of(&Subject::device(&name)));

    assert_no_variant_passes(plane, &proper, by);
    Request::of(&Subject::device(&format!("{name}-2"))).is_denied(plane, by, "not for this name");
    Request::of(&Subject::device(&name.to_uppercase())).is_denied(plane, by, "subject");
    Request::of(&Subject::node(&name)).is_denied(plane, by, "--identity device");
    Request::of(&Subject::component(SCHEDULER, &name)).is_denied(plane, by, "--identity device");
    Request::of(&Subject::app("telemetry", &name)).is_denied(plane, by, "subject");
    for signer in [NODE_SIGNER, SERVING_SIGNER, KEY_SIGNER] {
        Request { signer, ..proper.clone() }.is_denied(plane, by, "wrong signer");
    }
    Request { trailer: " ".repeat(100_000), ..proper.clone() }.is_denied(plane, by, "at most");
    assert_eq!(record(plane, &name), Value::Null);

    proper.is_approved(plane, by);
    Request::of(&Subject::device(&name)).is_denied(plane, by, "in use");
    // A box whose CSR was lost asks again with the same key, which holds until it has been heard.
    proper.is_approved(plane, by);
    let check_in = json!({"metadata": {"annotations": {"keylet/check-in": "{}"}}});
    plane.patch(&format!("{FLEET_LEASES}/{name}"), &check_in);
    proper.is_denied(plane, by, "in use");
}

#[test]
fn a_pattern_enrols_each_unused_name_once() {
    let (plane, stem) = (managed(), fresh_name());
    let token = token(plane, &["--for", &format!("{stem}-*")]);
    let (by, named) = (Requester::Token(&token), |end: &str| format!("{stem}-{end}"));
    plane.create("/api/v1/nodes", &json!({"metadata": {"name": named("node")}}));
    plane.create(crate::fleet::LEASES, &json!({"metadata": {"name": named("lease")}}));
    plane.create(RECORDS, &json!({"metadata": {"name": named("other")}}));

    for end in ["1", "2"] {
        Request::of(&Subject::node(&named(end))).is_approved(plane, by);
    }

    for end in ["1", "node", "lease", "other"] {
        Request::of(&Subject::node(&named(end))).is_denied(plane, by, "in use");
    }
    Request::of(&Subject::node(&format!("x{stem}-1"))).is_denied(plane, by, "not for this name");
    admin(plane, &["token", "create", "--for", &named("1")]).success().mentions(&["in use", "fleet forget"]);
    let any = super::token(plane, &["--for", "*.crt"]);
    Request::of(&Subject::node("kube-root-ca.crt")).is_denied(
        plane,
        Requester::Token(&any),
        "not for this name",
    );
    Request::of(&Subject::node(&named("3.edge.test"))).is_denied(plane, by, "not for this name");
}

#[test]
fn a_token_that_has_ended_or_says_nothing_enrols_nobody() {
    let (plane, name) = (managed(), fresh_name());
    let (request, group) = (Request::of(&Subject::node(&name)), "system:bootstrappers:keylet:named");
    for finalizers in [json!([]), json!(["example.com/for-ever"])] {
        let id = token(plane, &["--for", &name])[..6].to_owned();
        plane.patch(
            &format!("{SECRETS}/bootstrap-token-{id}"),
            &json!({"metadata": {"finalizers": finalizers}}),
        );
        admin(plane, &["token", "delete", &id]).success();

        let user = Subject::new(&format!("system:bootstrap:{id}"), &[group]);
        request.is_denied(plane, Requester::User(&user), "deleted");
    }
    request.is_denied(plane, Requester::Token(&plane.token_in(group)), "does not say whom");
    request.is_denied(plane, Requester::User(&Subject::new("somebody", &[group])), "only a box");
    Request::of(&Subject::device(&name)).is_denied(plane, Requester::Token(&token(plane, &[])), "--for");
}

#[test]
fn a_device_renews_itself_and_gets_nothing_else() {
    let (plane, name, other) = (managed(), fresh_name(), fresh_name());
    let device = Subject::device(&name);
    let by = Requester::User(&device);
    Request::of(&device).waits(plane, by);
    enrol(plane, &device, &name, "device");
    enrol(plane, &Subject::device(&other), &other, "device");

    Request::of(&device).is_approved(plane, by);

    assert_no_variant_passes(plane, &Request::of(&device), by);
    for wrong in [
        Subject::device(&other),
        Subject::node(&name),
        Subject::component(SCHEDULER, &name),
        Subject::new("admin", &[]),
    ] {
        Request::of(&wrong).is_denied(plane, by, "subject");
    }
    Request::serving(&device, &["10.8.1.1"]).is_denied(plane, by, "wrong signer");
    let patch = |name: &str| {
        let request = Message::request("PATCH", &format!("{FLEET_LEASES}/{name}")).with_json(&json!({}));
        by.send(plane, request.with("Content-Type", "application/merge-patch+json")).status
    };
    wait::until("its right to check in", || patch(&name) == 200);
    assert_eq!(patch(&other), 403);
    for path in ["/api/v1/nodes", SECRETS, RECORDS, CSRS] {
        assert_eq!(by.send(plane, Message::get(path)).status, 403, "{path}");
    }
    assert_eq!(by.send(plane, Message::request("DELETE", &format!("{RECORDS}/{name}"))).status, 403);
}

#[test]
fn a_component_keeps_its_user_and_its_host() {
    let (plane, name, other) = (managed(), fresh_name(), fresh_name());
    let (own, peer) = (Subject::component(SCHEDULER, &name), Subject::component(SCHEDULER, &other));
    let token = token(plane, &["--for", &name, "--identity", SCHEDULER]);
    let manager = Subject::component("system:kube-controller-manager", &name);
    Request::of(&manager).is_denied(plane, Requester::Token(&token), "--identity");
    Request::of(&own).is_approved(plane, Requester::Token(&token));
    enrol(plane, &peer, &other, SCHEDULER);

    Request::of(&own).is_approved(plane, Requester::User(&own));

    Request::of(&peer).is_denied(plane, Requester::User(&own), "subject");
    Request::of(&manager).is_denied(plane, Requester::User(&own), "subject");
    Request::of(&manager).is_denied(plane, Requester::User(&manager), "another kind");
    let on_two_hosts = own.clone().and(&format!("keylet:component:{other}"));
    Request::of(&own).is_denied(plane, Requester::User(&on_two_hosts), "only a box");
}

#[test]
fn a_box_gets_allowed_apps_under_its_own_name() {
    let (plane, name, device) = (managed(), fresh_name(), fresh_name());
    let (node, app) = (Subject::node(&name), Subject::app("telemetry", &name));
    let by = Requester::User(&node);
    enrol(plane, &Subject::device(&device), &device, "device");

    Request::of(&app).is_approved(plane, by);
    Request::of(&Subject::app("camera", &device))
        .is_approved(plane, Requester::User(&Subject::device(&device)));

    assert_no_variant_passes(plane, &Request::of(&app), by);
    Request::of(&Subject::app("backup", &name)).is_denied(plane, by, "--allowed-apps");
    Request::of(&Subject::app("telemetry", &device)).is_denied(plane, by, "its own name");
    Request::of(&Subject::new(&app.user, &["keylet:apps:camera"])).is_denied(plane, by, "subject");
    Request::of(&Subject::new("x", &["keylet:controllers"])).is_denied(plane, by, "subject");
    // An ordinary token can make a node of a device's name.
    Request::of(&Subject::app("camera", &device)).is_denied(
        plane,
        Requester::User(&Subject::node(&device)),
        "another kind",
    );
    plane.bind("system:node-bootstrapper", &format!("may-ask-{name}"));
    Request::of(&app).is_denied(
        plane,
        Requester::User(&app.clone().and(&format!("may-ask-{name}"))),
        "only a box",
    );
}

#[test]
fn requests_that_go_and_openssl_make_are_understood() {
    let (plane, host) = (managed(), Device::default());
    let (name, node) = (&host.name, Subject::node(&host.name));
    let configuration = format!(
        "apiVersion: kubeadm.k8s.io/v1beta4\nkind: ClusterConfiguration\nkubernetesVersion: v{}\n\
         encryptionAlgorithm: ECDSA-P256\n---\napiVersion: kubeadm.k8s.io/v1beta4\nkind: InitConfiguration\n\
         localAPIEndpoint: {{advertiseAddress: 192.0.2.1}}\n\
         nodeRegistration: {{name: {name}, criSocket: \"unix:///nonexistent\"}}\n",
        plane.options.version.0
    );
    let mut kubeadm = plane.tool("kubeadm");
    kubeadm.args(["certs", "generate-csr", "--config", &host.write("kubeadm.yaml", configuration)]);
    process::run(kubeadm.args(["--cert-dir", &host.path("go"), "--kubeconfig-dir", &host.path("go")]))
        .success();
    let made = |file: &str| std::fs::read_to_string(host.path(file)).ok();
    let mut openssl = std::process::Command::new(tools::openssl().unwrap());
    openssl.args(["req", "-new", "-newkey", "rsa:2048", "-nodes", "-keyout", &host.path("key")]);
    openssl.args([
        "-subj",
        &format!("/O=system:nodes/CN={}", node.user),
        "-addext",
        "subjectAltName=IP:10.8.6.1",
    ]);
    let serving = process::run(&mut openssl).success().stdout;
    let token = token(plane, &["--for", name]);

    Request { foreign: made("go/kubelet.conf.csr"), ..Request::of(&Subject::node("other")) }
        .is_approved(plane, Requester::Token(&token));
    Request { foreign: Some(serving), ..Request::serving(&node, &[]) }
        .is_approved(plane, Requester::User(&node));
    // Its names and addresses are read, and only then is it found to be nobody's.
    Request { foreign: made("go/apiserver.csr"), ..Request::of(&node) }.is_denied(
        plane,
        Requester::Token(&token),
        "not exactly that of a box",
    );
}

#[test]
fn a_damaged_record_allows_nothing() {
    let (plane, name) = (managed(), fresh_name());
    let device = Subject::device(&name);
    enrol(plane, &device, &name, "device");

    plane.patch(&format!("{RECORDS}/{name}"), &json!({"data": {"recoveryKey": "damaged"}}));

    for request in [Request::of(&device), Request::registering(&device, &Key::generate())] {
        request.is_denied(plane, Requester::User(&device), "not a record");
    }
}

#[test]
fn what_is_not_addressed_to_keylet_is_left_alone() {
    let (plane, name) = (managed(), fresh_name());
    let (node, root) = (Subject::node(&name), Subject::new("root", &["system:masters"]));
    let left = [
        Request::of(&Subject::new("alice", &["developers"])).submit(plane, Requester::User(&node)),
        Request::of(&Subject::device(&name)).submit(plane, Requester::User(&root)),
        Request::serving(&node, &["10.8.2.2"]).submit(plane, Requester::User(&root)),
        Request { signer: "example.com/other", ..Request::of(&Subject::app("camera", &name)) }
            .submit(plane, Requester::User(&node)),
    ];

    assert_eq!(
        decision(plane, &Request::of(&node).submit(plane, Requester::User(&node)))["reason"],
        "AutoApproved"
    );
    Request::of(&Subject::app("camera", &name)).is_approved(plane, Requester::User(&node));

    wait::holds("no ruling", Duration::from_secs(1), || {
        left.iter().all(|name| conditions(plane, name).is_none())
    });
}

#[test]
fn a_serving_certificate_is_for_the_nodes_own_names_inside_the_policy() {
    let (plane, name) = (managed(), fresh_name());
    let (node, own) = (Subject::node(&name), format!("{name}.edge.test"));
    let (by, proper) = (Requester::User(&node), Request::serving(&node, &[&own, "10.8.3.1", "fd00::3:1"]));

    let csr = proper.submit(plane, by);
    wait::until("its certificate", || {
        plane.get(&format!("{CSRS}/{csr}"))["status"]["certificate"].is_string()
    });

    assert_no_variant_passes(plane, &proper, by);
    let many: Vec<_> = (1..=17).map(|host| format!("10.8.4.{host}")).collect();
    for (names, reason) in [
        (vec![], "1 to 16"),
        (many.iter().map(String::as_str).collect(), "1 to 16"),
        (vec![&own, "10.9.0.1"], "--serving-ip-ranges"),
        (vec!["127.0.0.1"], "--serving-ip-ranges"),
        (vec!["*.edge.test"], "--serving-dns-suffixes"),
        (vec!["other.edge.test"], "--serving-dns-suffixes"),
        (vec![&name], "--serving-dns-suffixes"),
        (vec!["10.8.0.1"], "API server's"),
        (vec!["::ffff:10.8.0.1"], "API server's"),
        (vec!["10.96.0.1"], "API server's"),
    ] {
        Request::serving(&node, &names).is_denied(plane, by, reason);
    }
    let api = Subject::node("api");
    Request::serving(&api, &["API.edge.test"]).is_denied(plane, Requester::User(&api), "API server's");
}

#[test]
fn the_names_of_every_server_in_the_roster_are_refused() {
    let plane = &prepared(bare_options(), &[]);
    let (controller, second) = (Controller::start(plane, &POLICY), Interceptor::start(plane));
    second.set_certificate(&plane.ca.issue(&Template::server(&["127.0.0.1", "10.8.7.7"])));
    admin(plane, &["trust", "status", "--api-server", &plane.url(), "--api-server", &second.url()]);
    let node = Subject::node(&fresh_name());

    Request::serving(&node, &["10.8.7.7"]).is_denied(plane, Requester::User(&node), "API server's");
    Request::serving(&node, &["10.8.7.8"]).is_approved(plane, Requester::User(&node));

    // One that is down holds up new names alone.
    drop(second);
    let waiting = Request::serving(&node, &["10.8.7.9"]).submit(plane, Requester::User(&node));
    controller.process.wait_for_log("wait for every server of the roster");
    assert_eq!(plane.get(&format!("{CSRS}/{waiting}"))["status"], json!({}));
    Request::serving(&node, &["10.8.7.8"]).is_approved(plane, Requester::User(&node));
}

#[test]
fn an_address_is_one_nodes_until_it_gives_it_up_and_its_certificate_ends() {
    let (plane, names) = (managed(), [(); 3].map(|()| fresh_name()));
    let [first, second, kubelet] = names.each_ref().map(|name| Subject::node(name));
    let status = json!({"addresses": [{"type": "InternalIP", "address": "10.8.5.9"}]});
    plane.create("/api/v1/nodes", &json!({"metadata": {"name": names[2]}, "status": status}));
    let slice = json!({"metadata": {"name": "kubernetes"}, "addressType": "IPv4", "endpoints": [{"addresses": ["10.8.5.8"]}]});
    plane.create("/apis/discovery.k8s.io/v1/namespaces/default/endpointslices", &slice);
    let asks = |who: &Subject, name: &str| Request::serving(who, &[name]);

    asks(&first, "10.8.5.1").is_approved(plane, Requester::User(&first));
    asks(&first, "10.8.5.1").is_approved(plane, Requester::User(&first));
    asks(&second, "10.8.5.1").is_denied(plane, Requester::User(&second), &names[0]);
    asks(&second, "10.8.5.8").is_denied(plane, Requester::User(&second), "API server's");
    asks(&second, "10.8.5.9").is_denied(plane, Requester::User(&second), &names[2]);
    asks(&kubelet, "10.8.5.9").is_approved(plane, Requester::User(&kubelet));

    // Neither a denial nor another Node's word takes an address from its holder.
    asks(&first, "10.8.5.9").is_denied(plane, Requester::User(&first), &names[2]);
    let status = json!({"status": {"addresses": [{"type": "InternalIP", "address": "10.8.5.1"}]}});
    plane.patch(&format!("/api/v1/nodes/{}/status", names[2]), &status);
    asks(&second, "10.8.5.1").is_denied(plane, Requester::User(&second), &names[0]);
    asks(&first, "10.8.5.1").is_approved(plane, Requester::User(&first));

    // However a node loses an address, nobody else gets it while that node's certificate is valid.
    let certify = |who: &Subject, address: &str| {
        let csr = format!("{CSRS}/{}", asks(who, address).submit(plane, Requester::User(who)));
        wait::some("its certificate", || Csr(plane.get(&csr)).certificate()).validity.end
    };
    let is_held = |address: &str| {
        asks(&second, address).is_denied(plane, Requester::User(&second), "has a certificate for");
    };
    certify(&kubelet, "10.8.5.9");
    admin(plane, &["fleet", "retire", &names[2], "--force"]).success().mentions(&["10.8.5.9"]);
    is_held("10.8.5.9");
    certify(&first, "10.8.5.1");
    certify(&first, "10.8.5.3");
    is_held("10.8.5.1");
    let end = certify(&first, "10.8.5.2");
    admin(plane, &["fleet", "forget", &names[0]]).success();
    is_held("10.8.5.2");
    // The box that takes over the name gets its address at once.
    certify(&first, "10.8.5.3");

    wait::until("the certificates to end", || keylet_tests::clock::now() > end + 2);
    for address in ["10.8.5.9", "10.8.5.1", "10.8.5.2"] {
        asks(&second, address).is_approved(plane, Requester::User(&second));
    }
    asks(&second, "10.8.5.3").is_denied(plane, Requester::User(&second), "is held by");

    // Two names that come to the same under the suffix.
    let long = format!("{}.edge.test", names[1]);
    asks(&Subject::node(&long), &long).is_denied(plane, Requester::User(&Subject::node(&long)), "belongs to");
    asks(&second, &long).is_approved(plane, Requester::User(&second));
    asks(&Subject::node(&long), &long).is_denied(plane, Requester::User(&Subject::node(&long)), "is held by");
}

#[test]
fn a_node_cannot_reserve_addresses_without_end() {
    let plane = &prepared(Options::default(), &[]);
    let (controller, node) = (Controller::start(plane, &POLICY), Subject::node(&fresh_name()));
    let asks = |network: u8| {
        let addresses: Vec<_> = (1..=16).map(|host| format!("10.8.{network}.{host}")).collect();
        Request::serving(&node, &addresses.iter().map(String::as_str).collect::<Vec<_>>())
    };
    for network in 1..=5 {
        asks(network).is_approved(plane, Requester::User(&node));
    }
    asks(6).is_denied(plane, Requester::User(&node), "too many");
    asks(1).is_approved(plane, Requester::User(&node));

    // With the rights that the release gave the controller, renewals go on.
    let rules =
        json!([{"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "create", "delete"]}]);
    let role = "/apis/rbac.authorization.k8s.io/v1/namespaces/keylet-system/roles/keylet:controller";
    plane.patch(role, &json!({"rules": rules}));
    wait::until("the controller to miss the right", || {
        asks(1).is_approved(plane, Requester::User(&node));
        controller.process.log().contains("`keylet cluster init` is run again")
    });
}

#[test]
fn a_node_can_make_a_node_and_read_the_secrets_of_its_pods_and_a_device_cannot() {
    let (plane, name) = (managed(), fresh_name());
    let (node, device) = (Subject::node(&name), Subject::device(&name));
    let (namespace, metadata) = (format!("/api/v1/namespaces/{name}"), json!({"name": name}));
    let status = |who: &Subject, request: Message| Requester::User(who).send(plane, request).status;
    let untainted = || Message::request("POST", "/api/v1/nodes").with_json(&json!({"metadata": metadata}));
    let read = || Message::get(&format!("{namespace}/secrets/{name}"));
    plane.create("/api/v1/namespaces", &json!({"metadata": metadata}));
    for resource in ["secrets", "serviceaccounts"] {
        plane.create(&format!("{namespace}/{resource}"), &json!({"metadata": metadata}));
    }
    assert_eq!(
        [status(&device, untainted()), status(&node, untainted()), status(&node, read())],
        [403, 201, 403]
    );

    // As the scheduler binds a DaemonSet's pod.
    let container = json!({"name": "a", "image": "none", "envFrom": [{"secretRef": metadata}]});
    let spec = json!({"nodeName": name, "serviceAccountName": name, "containers": [container]});
    plane.create(&format!("{namespace}/pods"), &json!({"metadata": metadata, "spec": spec}));

    wait::until("the node to be allowed the Secret", || status(&node, read()) == 200);
    assert_eq!(status(&device, read()), 403);
}
