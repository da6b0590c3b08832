//! `cluster init` without a cluster, and the controller's Deployment.

use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::http::Message;
use keylet_tests::{Device, clock, process};
use serde_json::json;

use super::{Controller, POLICY, admin, bare_options, join, managed};
use crate::control_planes;

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/keylet-system/deployments/keylet-controller";
const IMAGE: &str = "--controller-image=registry.example:5000/keylet:0.2.0";

#[test]
fn manifests_made_with_no_cluster_are_all_that_a_cluster_needs() {
    let options = keylet_tests::Options { signing_duration: "24h".into(), ..bare_options() };
    let (plane, host) = (&control_planes::private(options), Device::default());
    plane.delete(CLUSTER_INFO);
    let (server, ca) =
        (format!("--server={}", plane.url()), format!("--ca-file={}", plane.ca_file().display()));
    let flags = ["cluster", "init", "--recovery", "--max-lifetime=1h", IMAGE, POLICY[0]];
    let offline = |more: &[&str]| host.run(&[&flags[..], &["--dry-run", &server, &ca], more].concat());
    let yaml = host.write("keylet.yaml", offline(&["-o", "yaml"]).success().stdout);
    let kubectl = |args: &[&str]| process::run(plane.kubectl(plane.admin_kubeconfig()).args(args)).success();

    let as_read = kubectl(&["label", "--local", "-f", &yaml, "--overwrite", "-o", "name", "a=b"]).stdout;
    assert_eq!(as_read.lines().count(), offline(&[]).success().json()["items"].as_array().unwrap().len());
    kubectl(&["apply", "-f", &yaml]);

    admin(plane, &["token", "rotate"]).success();
    let (_controller, device) = (Controller::start(plane, &[]), Device::default());
    join(plane, &device, &["--for", &device.name, "--identity", "device"]).success();
    assert!(device.wait_for_certificate().validity.end <= clock::now() + 3600);
    let again = admin(plane, &[&flags[..], &["--open-joins=false"]].concat()).success().stdout;
    assert!(again.contains("keylet-controller unchanged") && !again.contains("configured"), "{again}");
    host.run(&["cluster", "init", "--dry-run", &server, &ca, "--max-lifetime=1h"])
        .exits(2)
        .mentions(&["--recovery"]);
    host.run(&["cluster", "init", &server, &ca]).exits(2).mentions(&["--dry-run"]);
}

#[test]
fn the_deployment_has_the_controllers_flags_and_passes_the_restricted_level() {
    let plane = managed();
    let init = |more: &[&str]| admin(plane, &[&["cluster", "init", IMAGE], more].concat());
    init(&["--listen=127.0.0.1:9000"]).exits(2).mentions(&["probe"]);
    init(&[]).success().mentions(&["Deployment keylet-system/keylet-controller created"]);
    plane.patch(DEPLOYMENT, &json!({"spec": {"replicas": 3}}));
    init(&[&POLICY[..], &["--listen=:9000"]].concat()).success().mentions(&["keylet-controller configured"]);

    assert_eq!(plane.get(DEPLOYMENT)["spec"]["replicas"], 3);
    let mut pod = plane.get(DEPLOYMENT)["spec"]["template"].take();
    let container = &pod["spec"]["containers"][0];
    assert_eq!(container["ports"][0]["containerPort"], 9000);
    for word in ["--listen=:9000", "camera", "fd00::/64", "edge.test"] {
        assert!(container["args"].to_string().contains(word), "{word}");
    }

    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    plane.patch("/api/v1/namespaces/keylet-system", &json!({"metadata": {"labels": labels}}));
    pod["metadata"]["name"] = json!("controller");
    let mut privileged = pod.clone();
    privileged["spec"]["securityContext"] = json!({});
    let status = |pod| {
        let request = Message::request("POST", "/api/v1/namespaces/keylet-system/pods?dryRun=All");
        plane.try_admin(request.with_json(pod)).unwrap().status
    };
    keylet_tests::wait::until("the level to be enforced", || status(&privileged) == 403);
    assert_eq!(status(&pod), 201);
}
