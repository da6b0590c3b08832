//! One build opens the state that another has written: an upgrade or a rollback costs a box nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use keylet_tests::control_plane::CSRS;
use keylet_tests::pki::{self, Certificate};
use keylet_tests::receiver::Receiver;
use keylet_tests::{ControlPlane, Device, Process, wait};
use serde_json::{Value, json};

use super::{Build, bare_with_long_certificates, for_each_release};
use crate::controller::{Controller, prepared, record};
use crate::support::*;
use crate::webhooks::plain;

/// The directories of the box's output and of its app certificate. Each has a hook.
const OUTPUTS: [&str; 2] = ["out", "app"];

/// A shared plane with recovery, on which the app `telemetry` gets a certificate and a token.
fn plane() -> &'static ControlPlane {
    static PLANE: LazyLock<(ControlPlane, Controller)> = LazyLock::new(|| {
        let plane = prepared(bare_with_long_certificates(), &["--recovery"]);
        plane.create(
            "/api/v1/namespaces/default/serviceaccounts",
            &json!({"metadata": {"name": "telemetry"}}),
        );
        let rule = json!({"apiGroups": [""], "resources": ["serviceaccounts/token"], "verbs": ["create"]});
        let role = json!({"metadata": {"name": "tokens"}, "rules": [rule]});
        plane.create("/apis/rbac.authorization.k8s.io/v1/clusterroles", &role);
        plane.bind("tokens", "keylet:apps:telemetry");
        let controller = Controller::start(&plane, &["--allowed-apps=telemetry"]);
        (plane, controller)
    });
    &PLANE.0
}

/// A running box that uses everything that keeps state: recovery, a kept token, an app certificate, a
/// service-account token, an output and a webhook.
struct StatefulBox {
    daemon: Option<Process>,
    device: Device,
    receiver: Receiver,
}

/// What a change of build must leave as it is.
#[derive(Debug, PartialEq)]
struct Observed {
    certificate: Certificate,
    renew_at: Value,
    csrs: BTreeSet<String>,
    events: Vec<String>,
    hook_runs: String,
    outputs: [BTreeMap<PathBuf, FileState>; 2],
    recovery_key: Value,
    registered_recovery_key: Value,
    kept_token: String,
}

impl StatefulBox {
    /// Enrols a box that runs `build`, as a `node` or a `device`.
    fn start(build: &Build, identity: &str) -> StatefulBox {
        let (mut device, receiver) = (Device::default(), Receiver::start(None));
        build.install_on(&mut device);
        build.enrol(plane(), &device, identity);
        let hook = format!("onChange: [sh, -c, 'echo $KEYLET_OUTPUT_DIR >> {}']", device.path("hook-runs"));
        device.configure(&format!(
            "checkIn: 1s\nwebhooks: [{}]\noutputs: [{{dir: out, {hook}}}]\n\
             certificates: [{{app: telemetry, dir: app, {hook}}}]\n\
             tokens: [{{serviceAccount: default/telemetry, app: telemetry, audience: broker, file: token}}]",
            plain(&receiver)
        ));
        let started = StatefulBox { daemon: Some(device.daemon()), device, receiver };
        started.wait_until_idle();
        started
    }

    /// Waits until the daemon has handed its present certificates to everyone, and has recorded that.
    fn wait_until_idle(&self) {
        let device = &self.device;
        let status = device.wait_for_status("valid certificates and the means to recover", |status| {
            status["state"] == "valid"
                && status["certificates"][0]["state"] == "valid"
                && status["recovery"] == true
        });
        let output = |dir: &str| Certificate::read(&device.directory.join(dir).join("tls.crt"));
        wait::until("the outputs", || output("out") == device.certificate() && output("app").is_some());
        wait::until("the hooks", || {
            OUTPUTS.iter().all(|dir| !device.directory.join(dir).join("..hook-due").exists())
        });
        wait::until("the token file", || device.directory.join("token").exists());
        let serial = status["identity"]["serial"].as_str().unwrap();
        wait::until("the webhook's delivery state", || {
            snapshot(&device.state_dir().join("webhooks")).values().any(|file| file.text.contains(serial))
        });
    }

    /// Waits for three check-ins, by when a daemon has long done whatever it does at its start.
    fn wait_for_check_ins(&self) {
        let leases =
            format!("/apis/coordination.k8s.io/v1/leases?fieldSelector=metadata.name%3D{}", self.device.name);
        let mut versions = BTreeSet::new();
        wait::until("three check-ins", || {
            versions.insert(plane().get(&leases)["items"][0]["metadata"]["resourceVersion"].to_string());
            versions.len() > 3
        });
    }

    fn observe(&self) -> Observed {
        let device = &self.device;
        Observed {
            certificate: device.wait_for_certificate(),
            renew_at: device.status()["identity"]["renewAt"].clone(),
            csrs: self.csrs(),
            events: self.receiver.kinds(),
            hook_runs: self.read("hook-runs"),
            outputs: OUTPUTS.map(|dir| snapshot(&device.directory.join(dir))),
            recovery_key: read_json(&device.state_dir().join("recovery.json"))["key"].clone(),
            registered_recovery_key: record(plane(), &device.name)["recoveryKey"].clone(),
            kept_token: self.read("state/kept-token.kubeconfig"),
        }
    }

    /// The names of the CSRs that the box has sent, for whichever subject.
    fn csrs(&self) -> BTreeSet<String> {
        let is_own = |csr: &&Value| {
            let subject = pki::request_subject(&pki::from_base64(csr["spec"]["request"].as_str().unwrap()));
            format!("{subject} {}", csr["spec"]["username"]).contains(&self.device.name)
        };
        let list = plane().get(CSRS);
        list["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(is_own)
            .map(|csr| csr["metadata"]["name"].to_string())
            .collect()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.device.path(name)).unwrap_or_else(|error| panic!("{name}: {error}"))
    }

    /// Stops the daemon, calls `while_stopped`, starts `build`, and asserts that nothing else has changed.
    fn switch_to(&mut self, build: &Build, while_stopped: impl FnOnce(&Device)) {
        let before = self.observe();
        self.daemon.take().unwrap().terminate().success();
        while_stopped(&self.device);
        build.install_on(&mut self.device);
        self.device.run(&["status"]).success();
        self.daemon = Some(self.device.daemon());
        self.wait_for_check_ins();
        self.wait_until_idle();

        assert_eq!(self.observe(), before, "after the switch to {}", build.name);
        let status = self.device.status();
        assert!(status["problem"].is_null() && !status.to_string().contains("StateDamaged"), "{status:#}");
    }

    /// Renews the certificate, and asserts that this brings one CSR, one event and one run of the hook.
    ///
    /// Events and hooks run in order, so this also shows up one that a switch had left waiting.
    fn renew(&self) {
        let before = self.observe();
        self.device.run(&["rotate"]).success();
        self.wait_until_idle();

        let after = self.observe();
        assert_ne!(after.certificate, before.certificate);
        assert_eq!(after.csrs.len(), before.csrs.len() + 1);
        assert_eq!(after.events[before.events.len()..], ["rotated"]);
        assert_eq!(after.hook_runs, format!("{}{}\n", before.hook_runs, self.device.path("out")));
        assert_kubectl_works(plane(), &self.device);
    }
}

fn read_json(file: &Path) -> Value {
    serde_json::from_slice(&fs::read(file).unwrap()).unwrap()
}

fn upgrade_changes_nothing(identity: &str) {
    for_each_release(|release, present| {
        let mut subject = StatefulBox::start(release, identity);
        let token = subject.read("token");

        subject.switch_to(present, |_| {});

        assert!(subject.read("token") == token, "the service-account token was replaced");
        subject.renew();
    });
}

#[test]
fn a_released_nodes_state_opens_with_no_csr_event_or_hook() {
    upgrade_changes_nothing("node");
}

#[test]
fn a_released_devices_state_opens_with_no_csr_event_or_hook() {
    upgrade_changes_nothing("device");
}

/// The objects in the box's state to which a later keylet might add members: a file and a JSON pointer.
fn extensible_objects(device: &Device) -> Vec<(PathBuf, &'static str)> {
    let files = snapshot(&device.state_dir()).into_keys();
    let files: Vec<_> =
        files.filter(|file| file.extension().is_some_and(|ending| ending == "json")).collect();
    assert!(files.len() >= 4, "expected two state.json, recovery.json and a webhook's file: {files:?}");
    let mut objects: Vec<_> = files.into_iter().map(|file| (file, "")).collect();
    objects.push((device.state_dir().join("state.json"), "/cluster"));
    objects
}

#[test]
fn a_rollback_and_a_second_upgrade_lose_nothing() {
    const MEMBER: &str = "fromALaterKeylet";
    let unknown = json!({"list": [1, "two", null, {"three": true}], "digits": "007"});
    for_each_release(|release, present| {
        let mut subject = StatefulBox::start(release, "device");
        let objects = extensible_objects(&subject.device);
        subject.switch_to(present, |_| {
            for (file, pointer) in &objects {
                let mut content = read_json(file);
                content.pointer_mut(pointer).unwrap()[MEMBER] = unknown.clone();
                fs::write(file, content.to_string()).unwrap();
            }
        });

        // Each build rewrites the files before the other opens them. Replacing the recovery key also
        // proves that the build holds the old one, which has to sign the request.
        for next in [release, present] {
            subject.renew();
            subject.device.run(&["rotate", "--recovery-key"]).success();
            subject.switch_to(next, |_| {});
        }
        subject.renew();

        for (file, pointer) in &objects {
            assert_eq!(read_json(file).pointer(pointer).unwrap()[MEMBER], unknown, "{}", file.display());
        }
    });
}
