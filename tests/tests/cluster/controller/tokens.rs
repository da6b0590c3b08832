//! `keylet token`, the signer and the cleaner, with the real kubeadm as the judge.

use std::time::Duration;

use keylet_tests::{clock, pki, process};

use super::*;
use crate::support::*;

fn kubeadm(plane: &ControlPlane, args: &[&str]) -> Output {
    process::run(plane.tool("kubeadm").args(args).arg("--kubeconfig").arg(plane.admin_kubeconfig())).success()
}

fn listed(plane: &ControlPlane, token: &str) -> Option<Value> {
    let list = admin(plane, &["token", "list", "-o", "json"]).success().json();
    list["items"].as_array().unwrap().iter().find(|item| item["id"] == token[..6]).cloned()
}

pub fn signature(plane: &ControlPlane, token: &str) -> Option<String> {
    plane.get(CLUSTER_INFO)["data"][format!("jws-kubeconfig-{}", &token[..6])].as_str().map(Into::into)
}

/// A signing token's Secret with `changes` to its data, and its id.
pub fn plant(plane: &ControlPlane, changes: Value) -> String {
    let id = pki::random_hex(6);
    let mut data =
        json!({"token-id": id, "token-secret": pki::random_hex(16), "usage-bootstrap-signing": "true"});
    data.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    let metadata = json!({"name": format!("bootstrap-token-{id}")});
    plane.create(
        SECRETS,
        &json!({"metadata": metadata, "type": "bootstrap.kubernetes.io/token", "stringData": data}),
    );
    id
}

#[test]
fn keylet_and_kubeadm_list_and_delete_each_others_tokens() {
    let (plane, description) = (control_planes::kubeadm(), "a \"note\": \x1b[2J é");
    let ours = token(plane, &["--ttl", "2h", "--description", description]);
    let theirs = plane.kubeadm_join_line().split_whitespace().nth(4).unwrap().to_owned();

    let row =
        kubeadm(plane, &["token", "list"]).stdout.lines().find(|row| row.contains(&ours)).unwrap().to_owned();
    assert!(row.contains("authentication,signing") && row.contains("kubeadm:default-node-token"), "{row}");
    let (own, other) = (listed(plane, &ours).unwrap(), listed(plane, &theirs).unwrap());
    assert_eq!((&own["usages"], &own["groups"]), (&other["usages"], &other["groups"]));
    assert_eq!(own["description"], description);
    assert!((clock::parse(own["expires"].as_str().unwrap()) - clock::now() - 7200).abs() < 300);
    for form in ["text", "json"] {
        let text = admin(plane, &["token", "list", "-o", form]).success().mentions(&[&ours[..6]]).stdout;
        assert!(!text.contains(&ours[7..]) && !text.contains(&theirs[7..]) && !text.contains('\x1b'));
    }
    Device::default().join(plane, &plane.endpoint(), &ours, &[]).success();

    kubeadm(plane, &["token", "delete", &ours]);
    assert_refused(&admin(plane, &["token", "delete", &ours[..6], &theirs.to_uppercase()]), &["no token"]);
    assert_eq!((listed(plane, &ours), listed(plane, &theirs)), (None, None));
}

#[test]
fn a_token_is_made_as_asked_or_not_at_all() {
    let plane = control_planes::kubeadm();
    let chosen = Device::default().run(&["token", "generate"]).success().stdout.trim().to_owned();
    for (flags, words) in [
        (&["--usages", "signing,flying"][..], "--usages"),
        (&["--groups", "system:masters"], "system:masters"),
        (&["--groups", "system:bootstrappers:keylet:recovery"], "--recovery"),
        (&["--usages", "authentication", "--print-join-command"], "usage"),
        (&["--for", "gw-1"], "cluster init"),
    ] {
        assert_refused(&admin(plane, &[&["token", "create", &chosen], flags].concat()), &[words]);
    }
    for flags in [["--for", "a*b*"], ["--identity", "device"], ["--ttl", "soon"]] {
        admin(plane, &[&["token", "create", &chosen], &flags[..]].concat()).exits(2);
    }
    let mistyped = admin(plane, &["token", "create", &chosen[..22]]).exits(2);
    assert!(!mistyped.stderr.contains(&chosen[7..22]));
    admin(plane, &["token", "create", &chosen, "--dry-run"]).success().mentions(&[&chosen]);
    assert_eq!(listed(plane, &chosen), None);

    let flags = [
        &chosen,
        "--ttl=0",
        "--usages=Authentication",
        "--groups=system:bootstrappers:a, system:bootstrappers:b",
    ];
    assert_eq!(token(plane, &flags), chosen);

    let made = listed(plane, &chosen).unwrap();
    assert_eq!((&made["expires"], &made["usages"]), (&Value::Null, &json!(["authentication"])));
    assert_eq!(made["groups"], json!(["system:bootstrappers:a", "system:bootstrappers:b"]));
    assert_refused(&admin(plane, &["token", "create", &chosen]), &["exists already"]);
}

#[test]
fn kubeadms_discovery_accepts_keylets_signature_and_cluster_info() {
    let (plane, host) = (managed(), Device::default());
    let discover = |token: &str| {
        // This phase discovers first, and then stops for want of kubeadm's own ConfigMap.
        let mut join = plane.tool("kubeadm");
        join.args([
            "join",
            "phase",
            "control-plane-prepare",
            "kubeconfig",
            &plane.endpoint(),
            "--control-plane",
            "-v=1",
        ])
        .args(["--token", token, "--discovery-token-ca-cert-hash", &plane.pin()]);
        process::run(join.current_dir(host.directory.path()))
    };
    let token = token(plane, &[]);
    wait::some("its signature", || signature(plane, &token));

    discover(&token).mentions(&["signature and contents are valid", "kubeadm-config"]);
    discover(&format!("{}.0123456789abcdef", &token[..6])).mentions(&["failed to verify JWS signature"]);
}

#[test]
fn a_token_goes_with_its_signature_when_it_expires_and_not_before() {
    let plane = managed();
    let exists = |id: &str| find(plane, &format!("{SECRETS}/bootstrap-token-{}", &id[..6])).is_some();
    let (lasting, endless) = (token(plane, &[]), token(plane, &["--ttl=0"]));
    let damaged = plant(plane, json!({"expiration": "soon"}));
    let unrelated = json!({"metadata": {"name": "bootstrap-token-opaque"}, "stringData": {"expiration": "2000-01-01T00:00:00Z"}});
    plane.create(SECRETS, &unrelated);
    let short_lived = token(plane, &[]);
    wait::some("its signature", || signature(plane, &short_lived));
    let end = clock::now() + 5;

    let sooner = json!({"stringData": {"expiration": clock::format(end)}});
    plane.patch(&format!("{SECRETS}/bootstrap-token-{}", &short_lived[..6]), &sooner);

    wait::until("its deletion", || !exists(&short_lived));
    assert!(clock::now() >= end - 1);
    wait::until("the rest to follow", || signature(plane, &short_lived).is_none() && !exists(&damaged));
    assert!(
        exists("opaque")
            && [lasting, endless].iter().all(|token| exists(token) && signature(plane, token).is_some())
    );
}

#[test]
fn the_signer_writes_what_kubernetes_would_and_never_fights_it() {
    let plane = &control_planes::private(Options::default());
    admin(plane, &["cluster", "init"]).success();
    let signing = [
        json!({}),
        json!({"token-secret": "any length é"}),
        json!({"expiration": "2999-01-01T01:00:00.5+01:00"}),
    ];
    let others = [
        json!({"usage-bootstrap-signing": "True"}),
        json!({"token-id": "abcdef"}),
        json!({"token-secret": ""}),
    ];
    let ids: Vec<_> = signing.into_iter().chain(others).map(|changes| plant(plane, changes)).collect();
    let odd = format!(
        "{}\n# <é😀> \"\\ \t\r\n\u{85}\u{2028}\u{feff}\u{7f}\u{1} \n\n",
        plane.kubeconfig().cluster_info()
    );
    let edit = |text: &str| {
        let before = wait::some("a signature", || signature(plane, &ids[2]));
        plane.patch(
            CLUSTER_INFO,
            &json!({"data": {"kubeconfig": text, "other": "kept", "jws-kubeconfig-stale": "x"}}),
        );
        wait::until("new signatures", || signature(plane, &ids[2]).is_some_and(|now| now != before));
        plane.get(CLUSTER_INFO)
    };
    let stock = edit(&odd);
    assert_eq!(stock["data"].as_object().unwrap().len(), 5);

    // Beside the stock signer, two of keylet's write nothing that it would not.
    let replicas = [(); 2].map(|()| Controller::start(plane, &[]));
    wait::holds("no write", Duration::from_secs(3), || plane.get(CLUSTER_INFO) == stock);
    for _ in 0..10 {
        plane.delete_token(&plane.token());
    }
    // A signer whose cache lags may put a signature back once. Signers that fought would never be calm.
    wait::until("calm", || {
        let calm = plane.get(CLUSTER_INFO);
        let changed = || (plane.get(CLUSTER_INFO) != calm).then_some(());
        calm["data"] == stock["data"] && wait::poll(Duration::from_secs(2), changed).is_none()
    });

    plane.stop_component(keylet_tests::Component::ControllerManager);
    edit("something else");
    assert_eq!(edit(&odd)["data"], stock["data"]);
    let signatures_only = json!({"data": {format!("jws-kubeconfig-{}", ids[0]): null, format!("jws-kubeconfig-{}", ids[1]): "x"}});
    plane.patch(CLUSTER_INFO, &signatures_only);
    wait::until("their repair", || plane.get(CLUSTER_INFO)["data"] == stock["data"]);
    for replica in replicas {
        let log = replica.process.terminate().success().stderr;
        assert!(!log.contains("warning") && !log.contains("error"), "{log}");
    }
}
