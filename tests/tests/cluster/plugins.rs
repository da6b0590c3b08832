//! Kubeconfigs whose credential comes from an exec plugin.

use keylet_tests::client::{LocalProxy, self_review};
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::{Device, clock, wait};
use serde_json::{Value, json};

use crate::control_planes;
use crate::support::*;

const V1: &str = "client.authentication.k8s.io/v1";
const V1BETA1: &str = "client.authentication.k8s.io/v1beta1";

/// Notes each run in `runs`, and prints what [`answer`] last prepared.
const OBEDIENT: &str = r#"printf %s "$KUBERNETES_EXEC_INFO" >> "$BOX/runs"; cat "$BOX/answer""#;

fn plugin(device: &Device, version: &str, script: &str) -> Kubeconfig {
    let exec = json!({
        "apiVersion": version,
        "command": "sh",
        "args": ["-c", script],
        "env": [{"name": "BOX", "value": device.directory.path()}],
        "interactiveMode": "Never",
        "provideClusterInfo": true,
    });
    control_planes::kubeadm().kubeconfig().user("exec", exec)
}

fn answer(device: &Device, version: &str, status: Value) {
    device.write(
        "answer",
        json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string(),
    );
}

fn runs(device: &Device) -> Vec<Value> {
    let text = std::fs::read_to_string(device.path("runs")).unwrap();
    serde_json::Deserializer::from_str(&text).into_iter().map(Result::unwrap).collect()
}

fn proxy(device: &Device, kubeconfig: &Kubeconfig) -> LocalProxy {
    LocalProxy::keylet(device, &["--kubeconfig", &device.write("source", kubeconfig.to_string())])
}

#[test]
fn a_plugin_is_told_what_kubectl_tells_it_and_runs_once() {
    let plane = control_planes::kubeadm();
    let (token, pair) = (plane.token(), user_pair(plane, "from-plugin"));
    let certificate =
        json!({"clientCertificateData": pair.certificate.pem(), "clientKeyData": pair.key.pem()});
    for (version, status, user) in
        [(V1, json!({"token": token}), token_user(&token)), (V1BETA1, certificate, "from-plugin".into())]
    {
        let device = Device::default();
        answer(&device, version, status);
        let proxy = proxy(&device, &plugin(&device, version, OBEDIENT));
        for _ in 0..3 {
            assert_eq!(proxy.user(), user);
        }
        assert_eq!(runs(&device).len(), 1);

        assert_eq!(kubectl_user(&mut plane.kubectl(device.path("source"))), user);
        let runs = runs(&device);
        for member in [
            "/apiVersion",
            "/kind",
            "/spec/interactive",
            "/spec/cluster/server",
            "/spec/cluster/certificate-authority-data",
        ] {
            assert_eq!(runs[0].pointer(member), runs[1].pointer(member), "{member}");
        }
    }
}

#[test]
fn a_plugin_runs_again_when_its_credential_expires() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (first, second) = (plane.token(), plane.token());
    answer(&device, V1, json!({"token": first, "expirationTimestamp": clock::format(clock::now() + 5)}));
    let proxy = proxy(&device, &plugin(&device, V1, OBEDIENT));
    assert_eq!(proxy.user(), token_user(&first));
    answer(&device, V1, json!({"token": second}));
    proxy.wait_for_user(&token_user(&second));
}

#[test]
fn a_401_runs_the_plugin_again_and_the_request_is_replayed() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (first, second) = (plane.token(), plane.token());
    answer(&device, V1, json!({"token": first}));
    let proxy = proxy(&device, &plugin(&device, V1, OBEDIENT));
    assert_eq!(proxy.user(), token_user(&first));

    answer(&device, V1, json!({"token": second}));
    plane.delete_token(&first);
    wait::until("the old token to get 401", || !plane.accepts(&first));

    assert_eq!(proxy.user(), token_user(&second));
}

#[test]
fn clients_that_wait_for_a_failing_plugin_share_its_run() {
    const CLIENTS: usize = 16;
    let device = Device::default();
    let script = format!(r#"{OBEDIENT}; until test -e "$BOX/go"; do sleep 0.1; done; exit 73"#);
    let proxy = proxy(&device, &plugin(&device, V1, &script));
    let send = |_| {
        let mut client = proxy.connect().unwrap();
        client.send(&self_review().to_bytes()).unwrap();
        client
    };
    let clients: Vec<_> = (0..CLIENTS).map(send).collect();

    device.write("go", "");

    clients.into_iter().for_each(|mut client| assert_eq!(client.receive().unwrap().status, 503));
    assert!(runs(&device).len() <= CLIENTS / 4, "{} runs", runs(&device).len());
}

#[test]
fn a_box_enrols_with_a_plugin_once_that_works() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    device.write_bootstrap(&plugin(&device, V1, OBEDIENT));
    let _daemon = device.daemon();
    device.wait_for_reason("PluginFailed");
    answer(&device, V1, json!({"token": plane.token()}));
    device.wait_for_state("valid");
}

#[test]
fn a_plugin_that_misbehaves_is_named_with_the_cause() {
    let device = Device::default();
    answer(&device, V1BETA1, json!({"token": "t"}));
    let absent =
        json!({"apiVersion": V1BETA1, "command": "no-such-plugin", "installHint": "get it from the depot"});
    for (kubeconfig, word) in [
        (plugin(&device, V1, "exit 73"), "73"),
        (plugin(&device, V1, "echo nonsense"), "plugin"),
        (plugin(&device, V1, "yes"), "plugin"),
        (plugin(&device, V1, OBEDIENT), V1),
        (plugin(&device, "client.authentication.k8s.io/v1alpha1", OBEDIENT), "apiVersion"),
        (control_planes::kubeadm().kubeconfig().user("exec", absent), "get it from the depot"),
    ] {
        let source = device.write("source", kubeconfig.to_string());
        assert_refused(&device.run(&["credential", "--kubeconfig", &source]), &[word]);
    }
}

#[test]
fn a_plugin_that_hangs_is_stopped() {
    let device = Device::default();
    let source = device.write("source", plugin(&device, V1, "exec sleep 600").to_string());
    assert_refused(&device.run(&["credential", "--kubeconfig", &source]), &["30 s"]);
}
