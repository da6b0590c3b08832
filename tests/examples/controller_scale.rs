//! The controller's memory and time as a fleet grows, on a real control plane.
//!
//! `cargo run -p keylet-tests --example controller_scale [IDENTITIES...]`, with a release binary in
//! `KEYLET_BIN`. It fails if the controller is over its budget, or if its time grows faster than the fleet.
//!
//! Then it shows what 20,000 retired names add to the latency of a write. `retired [COUNT [NAME_LENGTH]]` in place
//! of the identities does only that.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use keylet_tests::control_plane::{CLUSTER_INFO, CSRS};
use keylet_tests::http::Message;
use keylet_tests::{Component, ControlPlane, Device, Options, Process, clock, pki, tls, wait};
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};
use serde_json::{Value, json};

const BUDGET_KIB: u64 = 16 * 1024;
const IDENTITIES_A_TOKEN: usize = 5;
/// How much dearer an identity may be in the largest fleet than in the smallest.
const LINEAR_WITHIN: f64 = 1.5;
const RETIRED_NAMES: usize = 20_000;
const RETIRED_NAME_LENGTH: usize = 20;
/// How often the policies are turned off and on, so that other load on the machine falls on both alike.
const LATENCY_ROUNDS: usize = 5;
const WRITES_A_ROUND: usize = 200;
const BINDINGS: &str = "/apis/admissionregistration.k8s.io/v1/validatingadmissionpolicybindings";

struct Usage {
    wall: Duration,
    cpu: Duration,
    peak_kib: u64,
}

fn main() -> Result<()> {
    let mut args = std::env::args().skip(1).peekable();
    let only_retired = args.next_if_eq("retired").is_some();
    let numbers: Vec<usize> =
        args.map(|it| it.parse::<usize>()).collect::<Result<Vec<_>, _>>().context("give numbers")?;
    if only_retired {
        let number = |at, default| numbers.get(at).copied().unwrap_or(default);
        return measure_retirement(number(0, RETIRED_NAMES), number(1, RETIRED_NAME_LENGTH));
    }
    let sizes = Some(numbers).filter(|sizes| !sizes.is_empty());
    println!("identities  tokens  phase     wall s   CPU s  peak KiB");
    let mut costs = Vec::new();
    for size in sizes.unwrap_or(vec![1250, 2500, 5000]) {
        let tokens = size.div_ceil(IDENTITIES_A_TOKEN);
        let phases = measure(size, tokens)?;
        for (phase, Usage { wall, cpu, peak_kib }) in ["enrol", "restart"].into_iter().zip(&phases) {
            let (wall, cpu) = (wall.as_secs_f64(), cpu.as_secs_f64());
            println!("{size:10}  {tokens:6}  {phase:7}  {wall:7.1}  {cpu:6.2}  {peak_kib:8}");
            ensure!(*peak_kib < BUDGET_KIB, "the controller is over its budget of {BUDGET_KIB} KiB");
        }
        costs.push(phases[0].cpu.as_secs_f64() / size as f64);
    }
    ensure!(costs[costs.len() - 1] <= costs[0] * LINEAR_WITHIN, "CPU seconds an identity grow: {costs:?}");
    measure_retirement(RETIRED_NAMES, RETIRED_NAME_LENGTH)
}

/// Retires `count` names, and times a write by a box in service and by another user, with and without the policies.
fn measure_retirement(count: usize, length: usize) -> Result<()> {
    let (plane, host) = (ControlPlane::start(Options::default())?, Device::default());
    plane.stop_component(Component::ControllerManager);
    let kubeconfig = format!("--kubeconfig={}", plane.admin_kubeconfig().display());
    host.run(&["cluster", "init", &kubeconfig]).success();
    let name = |number: usize| format!("{number:0length$}");
    post(&plane, (1..count).map(|number| retired_record(&name(number))))?;
    // The first command also adds every name that only a record has.
    for (what, number) in [("all", count), ("one more", count + 1)] {
        let started = Instant::now();
        host.run(&["fleet", "retire", "--force", &name(number), &kubeconfig]).success();
        println!("retiring {what} took {:.1} s", started.elapsed().as_secs_f64());
    }
    let bindings = plane.get(BINDINGS)["items"].as_array().cloned().unwrap_or_default();
    println!("{count} retired names of {length} characters are in {} policies", bindings.len());

    let mut connection = tls::connect(plane.address(), &plane.serving.certificate, None)?;
    let mut write_as = |user: &str| {
        let lease = json!({"metadata": {"name": "probe"}});
        let request = creating("/apis/coordination.k8s.io/v1/namespaces/default/leases?dryRun=All", lease)
            .with("Authorization", &format!("Bearer {}", plane.admin_token()))
            .with("Impersonate-User", user)
            .with("Impersonate-Group", "system:masters");
        let started = Instant::now();
        (connection.exchange(&request).expect("reach the API server").status, started.elapsed())
    };
    let users = ["keylet:device:in-service", "somebody-else"];
    let mut times: [[Vec<Duration>; 2]; 2] = Default::default();
    for is_on in [false, true].repeat(LATENCY_ROUNDS) {
        for binding in &bindings {
            let name = binding["metadata"]["name"].as_str().context("no name")?;
            match is_on {
                true => drop(
                    plane.create(BINDINGS, &json!({"metadata": {"name": name}, "spec": binding["spec"]})),
                ),
                false => plane.delete(&format!("{BINDINGS}/{name}")),
            }
        }
        for number in (1..count).step_by(count.div_ceil(100)).chain([count - 1]) {
            let (user, status) = (format!("keylet:device:{}", name(number)), if is_on { 403 } else { 201 });
            wait::until("the bindings to take effect", || write_as(&user).0 == status);
        }
        for (user, times) in users.iter().zip(&mut times) {
            for _ in 0..WRITES_A_ROUND {
                let (status, time) = write_as(user);
                ensure!(status == 201, "a write by {user} got {status}");
                times[usize::from(is_on)].push(time);
            }
        }
    }
    println!("median ms of a write by      without     with    added");
    for (user, times) in users.iter().zip(times) {
        let [without, with] = times.map(|mut times| {
            times.sort_unstable();
            times[times.len() / 2].as_secs_f64() * 1000.0
        });
        println!("{user:27}  {without:7.2}  {with:7.2}  {:7.2}", with - without);
    }
    Ok(())
}

fn retired_record(name: &str) -> Message {
    let metadata = json!({"name": name, "labels": {"keylet/record": "true"}});
    let data = json!({"format": "1", "identity": "device", "retired": clock::format(clock::now())});
    creating("/api/v1/namespaces/keylet-fleet/configmaps", json!({"metadata": metadata, "data": data}))
}

/// First all ask to enrol at once, half of them as devices. Then each has a Node, and the controller starts anew.
fn measure(size: usize, tokens: usize) -> Result<[Usage; 2]> {
    let plane =
        ControlPlane::start(Options { bootstrap_signer: false, auto_approve: false, ..Options::default() })?;
    // Signing is not the controller's work.
    plane.stop_component(Component::ControllerManager);
    let host = Device::default();
    host.run(&["cluster", "init", "--kubeconfig", &plane.admin_kubeconfig().to_string_lossy()]).success();
    let account = plane.create(
        "/api/v1/namespaces/keylet-system/serviceaccounts/keylet-controller/token",
        &json!({"spec": {"expirationSeconds": clock::DAY}}),
    );
    let own = plane.kubeconfig().token(account["status"]["token"].as_str().context("no token")?);
    let own = host.write("controller.kubeconfig", own.to_string());
    let run = |approvals: usize, signatures: usize| {
        let started = Instant::now();
        let controller = host.spawn(&["controller", "--kubeconfig", &own, "--serving-ip-ranges=10.8.0.0/16"]);
        let is_done = || {
            controller.log().matches("approver: approved").count() == approvals
                && plane.get(CLUSTER_INFO)["data"]
                    .as_object()
                    .is_some_and(|data| data.len() == signatures + 1)
        };
        wait::poll(30 * wait::TIMEOUT, || is_done().then_some(())).with_context(|| controller.log_tail())?;
        usage(&controller, started)
    };

    post(&plane, (0..tokens).map(token))?;
    wait::until("the last token to be accepted", || plane.accepts(&secret(tokens - 1)));
    post(&plane, (0..size).map(|number| request(number, number % tokens)))?;
    let enrolment = run(size, tokens)?;

    post(&plane, (0..size).map(node).chain([token(tokens)]))?;
    wait::until("one more token to be accepted", || plane.accepts(&secret(tokens)));
    post(&plane, [request(size, tokens)].into_iter())?;
    Ok([enrolment, run(1, tokens + 1)?])
}

fn usage(controller: &Process, started: Instant) -> Result<Usage> {
    let schedule = std::fs::read_to_string(format!("/proc/{}/schedstat", controller.id()))?;
    let nanoseconds = schedule.split(' ').next().unwrap_or_default().parse()?;
    Ok(Usage {
        wall: started.elapsed(),
        cpu: Duration::from_nanos(nanoseconds),
        peak_kib: controller.proc_status("VmHWM"),
    })
}

/// Over one connection, as the administrator unless a request has a credential of its own.
fn post(plane: &ControlPlane, requests: impl Iterator<Item = Message>) -> Result<()> {
    let mut connection = tls::connect(plane.address(), &plane.serving.certificate, None)?;
    for mut request in requests {
        if request.header("Authorization").is_none() {
            request = request.with("Authorization", &format!("Bearer {}", plane.admin_token()));
        }
        connection.exchange(&request)?.success();
    }
    Ok(())
}

fn creating(collection: &str, object: Value) -> Message {
    Message::request("POST", collection).with_json(&object)
}

fn secret(token: usize) -> String {
    format!("{token:06}.{token:016}")
}

fn is_for_devices(token: usize) -> bool {
    token.is_multiple_of(2)
}

fn token(number: usize) -> Message {
    let scope =
        json!({"v": 1, "for": "gw-*", "identity": if is_for_devices(number) { "device" } else { "node" }});
    let data = json!({
        "token-id": secret(number)[..6],
        "token-secret": secret(number)[7..],
        "expiration": clock::format(clock::now() + clock::DAY),
        "usage-bootstrap-authentication": "true",
        "usage-bootstrap-signing": "true",
        "auth-extra-groups": "system:bootstrappers:keylet:named",
        "keylet": scope.to_string(),
    });
    let metadata = json!({"name": format!("bootstrap-token-{number:06}")});
    let secret = json!({"metadata": metadata, "type": "bootstrap.kubernetes.io/token", "stringData": data});
    creating("/api/v1/namespaces/kube-system/secrets", secret)
}

fn request(number: usize, token: usize) -> Message {
    let (prefix, group, signer) = match is_for_devices(token) {
        true => ("keylet:device", "keylet:devices", "kubernetes.io/kube-apiserver-client"),
        false => ("system:node", "system:nodes", "kubernetes.io/kube-apiserver-client-kubelet"),
    };
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::OrganizationName, group);
    params.distinguished_name.push(DnType::CommonName, format!("{prefix}:gw-{number}"));
    let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).expect("a key");
    let der = params.serialize_request(&key).expect("a request").der().to_vec();
    let lines: String = der.chunks(48).map(|line| pki::base64(line) + "\n").collect();
    let pem = format!("-----BEGIN CERTIFICATE REQUEST-----\n{lines}-----END CERTIFICATE REQUEST-----\n");
    let spec = json!({"request": pki::base64(pem), "signerName": signer, "usages": ["digital signature", "client auth"]});
    creating(CSRS, json!({"metadata": {"name": format!("keylet-gw-{number}")}, "spec": spec}))
        .with("Authorization", &format!("Bearer {}", secret(token)))
}

fn node(number: usize) -> Message {
    let (name, address) = (format!("gw-{number}"), format!("10.8.{}.{}", number / 250, number % 250 + 1));
    let addresses =
        json!([{"type": "InternalIP", "address": address}, {"type": "Hostname", "address": name}]);
    creating("/api/v1/nodes", json!({"metadata": {"name": name}, "status": {"addresses": addresses}}))
}
