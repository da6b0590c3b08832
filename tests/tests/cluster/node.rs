//! `--register-node`, with the node-lifecycle, range and DaemonSet controllers and the scheduler running.

use std::sync::LazyLock;
use std::time::Duration;

use keylet_tests::http::Message;
use keylet_tests::tools::RELEASES;
use keylet_tests::{
    Action, ControlPlane, Device, Interceptor, NetworkFault, Options, Process, Relay, Version, clock,
    process, wait,
};
use serde_json::{Value, json};

use crate::control_planes;
use crate::fleet::{LEASES, fleet, wait_for_member};
use crate::network::IsolatedNetwork;
use crate::support::*;

const GRACE: Duration = Duration::from_secs(20);
const SETTINGS: &str = "node: {register: true, heartbeat: 1s}";

fn plane() -> &'static ControlPlane {
    static PLANE: LazyLock<(ControlPlane, Process)> = LazyLock::new(|| {
        let arguments = ["--allocate-node-cidrs", "--cluster-cidr=198.18.0.0/16", "--node-monitor-period=1s"];
        let grace = format!("--node-monitor-grace-period={}s", GRACE.as_secs());
        let plane = control_planes::private(Options {
            extra_controllers: ["nodelifecycle", "nodeipam", "daemonset", "serviceaccount"]
                .map(String::from)
                .into(),
            controller_manager_args: arguments.into_iter().map(String::from).chain([grace]).collect(),
            ..Options::default()
        });
        let mut scheduler = plane.tool("kube-scheduler");
        scheduler
            .args(["--secure-port=0", "--leader-elect=false", "--kubeconfig"])
            .arg(plane.admin_kubeconfig());
        let scheduler = Process::start(&mut scheduler);
        (plane, scheduler)
    });
    &PLANE.0
}

fn path(device: &Device) -> String {
    format!("/api/v1/nodes/{}", device.name)
}

fn node(plane: &ControlPlane, device: &Device) -> Value {
    plane.try_admin(Message::get(&path(device))).unwrap().json()
}

fn condition(node: &Value, kind: &str) -> Value {
    let conditions = node["status"]["conditions"].as_array().cloned().unwrap_or_default();
    conditions.into_iter().find(|condition| condition["type"] == kind).unwrap_or_default()
}

fn is_ready(node: &Value) -> bool {
    condition(node, "Ready")["status"] == "True"
}

#[track_caller]
fn wait_for_node(plane: &ControlPlane, device: &Device, wanted: impl Fn(&Value) -> bool) -> Value {
    wait::some("the Node", || Some(node(plane, device)).filter(&wanted))
}

fn events(device: &Device) -> Vec<String> {
    let list = plane().get(&format!(
        "/api/v1/namespaces/default/events?fieldSelector=source%3Dkeylet,involvedObject.name%3D{}",
        device.name
    ));
    list["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|event| event["reason"].as_str().unwrap().to_owned())
        .collect()
}

fn registered(plane: &ControlPlane) -> (Device, Process) {
    let device = Device::joined(plane);
    device.configure(SETTINGS);
    let daemon = device.daemon();
    wait_for_node(plane, &device, is_ready);
    (device, daemon)
}

#[test]
fn kubectl_shows_the_box_as_it_is() {
    let (plane, network) = (plane(), IsolatedNetwork::new());
    let _bridge = network.bridge("127.0.0.1:6443", plane.address());
    network.ip("address add 192.0.2.7/32 dev lo");
    let device = network.sandbox.device();
    device.join(plane, "127.0.0.1:6443", &plane.token(), &[]).success();
    let _daemon = device.spawn(&[
        "run",
        "--register-node",
        "--node-labels=site=depot-7",
        "--register-with-taints=a=b:NoExecute",
    ]);

    let node = wait_for_node(plane, &device, is_ready);

    let kernel = process::run(std::process::Command::new("uname").arg("-r")).stdout;
    let system = network.sandbox.sh(r#". /etc/os-release; echo "$PRETTY_NAME""#, &[]).stdout;
    process::run(plane.kubectl(plane.admin_kubeconfig()).args(["get", "node", &device.name, "-o", "wide"]))
        .mentions(&[" Ready ", "192.0.2.7", "-keylet", kernel.trim(), system.trim()]);
    let architecture = if cfg!(target_arch = "x86_64") { "amd64" } else { "arm64" };
    assert_eq!(node["status"]["nodeInfo"]["architecture"], architecture);
    assert_eq!(node["metadata"]["labels"]["site"], "depot-7");
    assert_eq!(node["spec"]["taints"][1], json!({"key": "a", "value": "b", "effect": "NoExecute"}));
    wait_for_node(plane, &device, |node| node["spec"]["podCIDR"].is_string());

    network.ip("address add 192.0.2.8/32 dev lo");
    network.ip("address del 192.0.2.7/32 dev lo");
    let addresses =
        json!([{"type": "InternalIP", "address": "192.0.2.8"}, {"type": "Hostname", "address": device.name}]);
    wait_for_node(plane, &device, |node| node["status"]["addresses"] == addresses);
    device.wait_for_reason("PodRangeUsed");
}

#[test]
fn the_oldest_release_takes_the_node_and_its_heartbeat() {
    let plane = control_planes::oldest();
    assert_eq!(plane.binaries.version, Version::OLDEST);
    let (device, _daemon) = registered(plane);
    let renewed = || plane.get(&format!("{LEASES}/{}", device.name))["spec"]["renewTime"].clone();
    let mut seen = std::collections::BTreeSet::new();
    wait::until("five heartbeats", || {
        seen.insert(renewed().to_string());
        seen.len() > 5
    });
    assert_eq!(keylet_tests::device::reported(&device.status(), "NodeFailed"), None);
}

#[test]
fn no_pod_is_scheduled_on_the_node() {
    let plane = plane();
    let device = Device::joined(plane);
    device.configure(&format!("node: {{register: true, heartbeat: 1s, labels: {{box: {}}}}}", device.name));
    let _daemon = device.daemon();
    let node = wait_for_node(plane, &device, is_ready);
    let labels = node["metadata"]["labels"].as_object().unwrap();
    for excluded in ["exclude-from-external-load-balancers", "exclude-disruption"] {
        assert!(labels.contains_key(&format!("node.kubernetes.io/{excluded}")));
    }
    assert!(!labels.keys().any(|key| key.ends_with("kubernetes.io/os")));
    assert_eq!(node["spec"]["taints"][0], json!({"key": "keylet/no-pods", "effect": "NoSchedule"}));

    // Both tolerate everything. The first selects as kube-proxy does.
    wait::until("a service account", || {
        plane.try_admin(Message::get("/api/v1/namespaces/default/serviceaccounts/default")).unwrap().status
            == 200
    });
    for (name, selector) in
        [("like-kube-proxy", json!({"kubernetes.io/os": "linux"})), ("greedy", json!({"box": device.name}))]
    {
        let pod = json!({"nodeSelector": selector, "tolerations": [{"operator": "Exists"}], "containers": [{"name": "a", "image": "none"}]});
        let spec = json!({"selector": {"matchLabels": {"a": name}}, "template": {"metadata": {"labels": {"a": name}}, "spec": pod}});
        plane.create(
            "/apis/apps/v1/namespaces/default/daemonsets",
            &json!({"metadata": {"name": name}, "spec": spec}),
        );
    }
    let pods = wait::some("the scheduler's verdict", || {
        let pods = plane.get("/api/v1/namespaces/default/pods")["items"].clone();
        pods[0]["status"]["conditions"][0]["message"]
            .as_str()?
            .contains("Too many pods")
            .then_some(pods.clone())
    });
    assert_eq!((pods.as_array().unwrap().len(), &pods[0]["spec"]["nodeName"]), (1, &Value::Null));
    assert_eq!(pods[0]["metadata"]["labels"]["a"], "greedy");
}

#[test]
fn the_node_is_no_spread_domain_even_if_an_earlier_release_made_it() {
    const HOSTNAME: &str = "kubernetes.io/hostname";
    let plane = plane();
    let (new, _daemon) = registered(plane);
    assert_eq!(node(plane, &new)["metadata"]["labels"][HOSTNAME], Value::Null);

    let mut upgraded = Device::joined(plane);
    upgraded.binary = Some(RELEASES[0].binary().unwrap());
    upgraded.configure(SETTINGS);
    let released = upgraded.daemon();
    wait_for_node(plane, &upgraded, |node| node["metadata"]["labels"][HOSTNAME].is_string());
    released.terminate().success();
    upgraded.binary = None;
    let _daemon = upgraded.daemon();
    wait_for_node(plane, &upgraded, |node| node["metadata"]["labels"][HOSTNAME].is_null());

    // With a domain that takes no pod, one real Node would get only one of these.
    let (worker, pods) = (Device::default(), "/api/v1/namespaces/spread/pods");
    let status = json!({"allocatable": {"pods": "10"}, "conditions": [{"type": "Ready", "status": "True"}]});
    let metadata = json!({"name": worker.name, "labels": {HOSTNAME: worker.name}});
    plane.create("/api/v1/nodes", &json!({"metadata": metadata, "status": status}));
    plane.create("/api/v1/namespaces", &json!({"metadata": {"name": "spread"}}));
    plane.create("/api/v1/namespaces/spread/serviceaccounts", &json!({"metadata": {"name": "web"}}));
    let spread = json!({"maxSkew": 1, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
    let spec = json!({"serviceAccountName": "web", "topologySpreadConstraints": [spread], "tolerations": [{"operator": "Exists"}], "containers": [{"name": "a", "image": "none"}]});
    for name in ["a", "b", "c"] {
        plane.create(pods, &json!({"metadata": {"name": name, "labels": {"app": "web"}}, "spec": spec}));
    }
    wait::until("every pod to be scheduled", || {
        plane.get(pods)["items"].as_array().unwrap().iter().all(|pod| pod["spec"]["nodeName"] == *worker.name)
    });
}

#[test]
fn the_nodes_version_follows_the_servers_and_a_rollback_keeps_the_node() {
    let (plane, link) = (plane(), Interceptor::start(plane()));
    let answer_with = |reply: Message| {
        link.set_rule(move |seen| match seen.request.path.as_str() {
            "/version" => Action::Reply(reply.clone()),
            _ => Action::Forward,
        })
    };
    let mut device = bootstrapped(plane, &link.url());
    // A new address has the status posted at once, and not within the hour.
    let version_at = |address: &str| {
        let daemon = device.spawn(&["run", "--register-node", "--node-ip", address]);
        let node = wait_for_node(plane, &device, |node| node["status"]["addresses"][0]["address"] == address);
        daemon.terminate().success();
        node["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap().to_owned()
    };

    answer_with(status_reply(403, "forbidden"));
    assert_eq!(version_at("192.0.2.1"), "v0.0.0-keylet");
    link.forward_all();
    assert_eq!(version_at("192.0.2.2"), format!("v{}-keylet", plane.options.version.0));
    answer_with(
        Message { status: 200, ..Message::default() }.with_json(&json!({"gitVersion": "v1.99.1+k3s1"})),
    );
    assert_eq!(version_at("192.0.2.3"), "v1.99.1-keylet");
    answer_with(status_reply(500, "broken"));
    assert_eq!(version_at("192.0.2.4"), "v1.99.1-keylet");
    let own = node(plane, &device)["metadata"]["annotations"]["keylet/version"].clone();
    device.run(&["--version"]).mentions(&[own.as_str().unwrap()]);

    device.binary = Some(RELEASES[0].binary().unwrap());
    let released = device.spawn(&["run", "--register-node"]);
    wait_for_node(plane, &device, |node| node["status"]["nodeInfo"]["kubeletVersion"] == "v0.1.0-keylet");
    released.terminate().success();
    // The release has made it a spread domain, which would hold up the pods of another test.
    plane.delete(&path(&device));
}

#[test]
fn what_others_put_on_the_node_stays_however_large() {
    let plane = plane();
    let (device, _daemon) = registered(plane);
    let labels: serde_json::Map<_, _> =
        (0..3000).map(|number| (format!("theirs-{number}"), json!("x".repeat(60)))).collect();
    plane.patch(
        &path(&device),
        &json!({"metadata": {"labels": labels, "annotations": {"theirs": "<".repeat(200_000)}}}),
    );

    device.configure("node: {register: true, heartbeat: 1s, labels: {old: a}}");
    wait_for_node(plane, &device, |node| node["metadata"]["labels"]["old"] == "a");
    device.configure("node: {register: true, heartbeat: 1s, labels: {new: b}, taints: ['late:NoSchedule']}");
    let node = wait_for_node(plane, &device, |node| node["metadata"]["labels"]["new"] == "b");

    assert!(
        node["metadata"]["labels"]["old"].is_null() && node["metadata"]["labels"]["theirs-2999"].is_string()
    );
    assert_eq!(node["metadata"]["annotations"]["theirs"].as_str().unwrap().len(), 200_000);
    device.wait_for_reason("TaintsDiffer");
    plane.delete(&path(&device));
}

#[test]
fn a_label_that_would_be_refused_is_explained_before_it_is_sent() {
    let output =
        Device::default().run(&["run", "--register-node", "--node-labels=node-role.kubernetes.io/edge="]);
    output.exits(2).mentions(&["NodeRestriction", "kubectl label"]);
}

#[test]
fn a_kubelets_node_is_never_taken_over() {
    let plane = plane();
    let device = Device::joined(plane);
    plane.create(
        "/api/v1/nodes",
        &json!({"metadata": {"name": device.name}, "status": {"nodeInfo": {"kubeletVersion": "v1.34.3"}}}),
    );
    device.configure(SETTINGS);
    let _daemon = device.daemon();

    device.wait_for_reason("NodeTaken");

    wait_for_member(plane, &device, |member| member["problem"]["reason"] == "NodeTaken");
    assert_eq!(node(plane, &device)["status"]["nodeInfo"]["kubeletVersion"], "v1.34.3");
    assert_eq!(plane.get(&format!("{LEASES}/{}", device.name))["spec"], json!({}));
}

#[test]
fn another_live_box_keeps_its_node_and_a_restart_keeps_its_own() {
    let plane = plane();
    let (device, daemon) = registered(plane);
    let spec = || plane.get(&format!("{LEASES}/{}", device.name))["spec"].clone();
    let holder = spec()["holderIdentity"].clone();
    let twin = Device::named(&device.name);
    twin.join(plane, &plane.endpoint(), &plane.token(), &[]).success();
    twin.configure(SETTINGS);
    let _twin = twin.daemon();
    twin.wait_for_reason("NodeTaken");

    daemon.terminate().success();
    let (last, daemon) = (spec()["renewTime"].clone(), device.daemon());

    wait::until("a heartbeat", || spec()["renewTime"] != last);
    assert_eq!(spec()["holderIdentity"], holder);
    assert!(!daemon.log().contains("something else"), "{}", daemon.log());
}

#[test]
fn the_node_stays_ready_through_rotations_and_returns_after_an_outage() {
    let (plane, device) = (plane(), Device::default());
    let link = Relay::start(plane.address());
    device.join(plane, &link.address().to_string(), &plane.token(), &[]).success();
    device.configure(SETTINGS);
    let _daemon = device.daemon();
    wait_for_node(plane, &device, is_ready);
    wait::holds("Ready", GRACE + Duration::from_secs(5), || {
        device.run(&["rotate"]).success();
        std::thread::sleep(Duration::from_secs(1));
        is_ready(&node(plane, &device))
    });
    let told = events(&device);
    assert!(
        told.contains(&"Enrolled".into()) && told.contains(&"Rotated".into()) && told.len() <= 10,
        "{told:?}"
    );

    for fault in [NetworkFault::Reset, NetworkFault::Silence] {
        link.set(fault);
        wait_for_node(plane, &device, |node| condition(node, "Ready")["status"] == "Unknown");
        link.set(NetworkFault::None);

        let node = wait_for_node(plane, &device, is_ready);
        assert!(condition(&node, "MemoryPressure").is_null());
    }
}

#[test]
fn heartbeats_carry_the_clusters_time_and_not_the_boxs() {
    // To the box this is what its clock having been stepped back by an hour looks like.
    let (plane, interceptor) = (plane(), Interceptor::start(plane()));
    interceptor.set_skew(3600);
    let device = bootstrapped(plane, &interceptor.url());
    device.configure(SETTINGS);
    let _daemon = device.daemon();
    wait_for_node(plane, &device, is_ready);
    let renewed = plane.get(&format!("{LEASES}/{}", device.name))["spec"]["renewTime"].as_str().unwrap()
        [..19]
        .to_owned();
    assert!((clock::parse(&format!("{renewed}Z")) - clock::now() - 3600).abs() < 120);
}

#[test]
fn a_credential_problem_is_a_condition_and_an_event() {
    let plane = control_planes::manual_signing();
    let device = Device::default();
    plant_identity(&device, plane.kubeconfig(), plane.client_ca(), lasting(86_400));
    device.configure(SETTINGS);
    let _daemon = device.daemon();
    wait_for_node(plane, &device, |node| condition(node, "CredentialProblem")["status"] == "False");
    wait_for_member(plane, &device, |_| true);

    // The next check-in is six hours away, so it is a heartbeat that brings each request.
    let check_in = || {
        plane.get(&format!("{LEASES}/{}", device.name))["metadata"]["annotations"]["keylet/check-in"].clone()
    };
    let before = check_in();
    fleet(plane, &["rotate", &device.name, "--spread", "36500d"]).success();
    wait::until("the first to be heard", || check_in() != before);
    fleet(plane, &["rotate", &device.name]).success();

    let node = wait_for_node(plane, &device, |node| condition(node, "CredentialProblem")["status"] == "True");
    assert!(is_ready(&node) && condition(&node, "CredentialProblem")["reason"] == "ApprovalPending");
    let mut describe = plane.kubectl(plane.admin_kubeconfig());
    describe.args(["describe", "node", &device.name]);
    wait::until("the Event", || process::run(&mut describe).stdout.contains("Warning  ApprovalPending"));
    sign_next(plane, &device, || lasting(86_400));
    wait_for_node(plane, &device, |node| condition(node, "CredentialProblem")["status"] == "False");
}
