//! The cluster side: `cluster init`, `token`, `controller`, and the inventory and retirement in `fleet`.

mod approver;
mod check;
pub mod csr_builder;
mod distributions;
mod gitops;
mod governance;
mod hostile_box;
mod init;
mod inventory;
mod listen;
mod max_lifetime;
mod never_widens;
mod recovery;
mod resilience;
mod restore;
mod routine_recovery;
mod tokens;

use std::path::Path;
use std::sync::LazyLock;

use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::http::Message;
use keylet_tests::process::Output;
use keylet_tests::{ControlPlane, Device, Options, Process, wait};
use serde_json::{Value, json};

use crate::control_planes;

pub const RECORDS: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
pub const SECRETS: &str = "/api/v1/namespaces/kube-system/secrets";

/// What the controller of [`managed`] allows.
pub const POLICY: [&str; 3] = [
    "--allowed-apps=telemetry,camera",
    "--serving-ip-ranges=10.8.0.0/16,10.96.0.0/24,fd00::/64",
    "--serving-dns-suffixes=edge.test",
];

/// A running `keylet controller`, with no more rights than `cluster init` gives it.
pub struct Controller {
    pub process: Process,
    /// Holds its `controller.kubeconfig`.
    pub host: Device,
}

/// None of kubeadm's RBAC, no stock signer or cleaner of tokens, and short-lived certificates.
pub fn bare_options() -> Options {
    Options {
        rbac: false,
        auto_approve: false,
        bootstrap_signer: false,
        signing_duration: format!("{}s", control_planes::SHORT_LIFETIME_SECONDS),
        ..Options::default()
    }
}

/// As [`bare_options`], with certificates that last a year.
pub fn long_lived() -> Options {
    Options { signing_duration: Options::default().signing_duration, ..bare_options() }
}

/// A private plane whose `cluster-info` is keylet's own, after `cluster init` with `flags`.
pub fn prepared(options: Options, flags: &[&str]) -> ControlPlane {
    let plane = control_planes::private(options);
    plane.delete(CLUSTER_INFO);
    admin(&plane, &[&["cluster", "init"], flags].concat()).success();
    plane
}

/// A shared bare plane, with recovery and a controller that has [`POLICY`].
pub fn managed() -> &'static ControlPlane {
    static MANAGED: LazyLock<(ControlPlane, Controller)> = LazyLock::new(|| {
        let serving_names = vec!["api.edge.test".into(), "10.8.0.1".into()];
        let plane = prepared(Options { serving_names, ..bare_options() }, &["--recovery"]);
        let controller = Controller::start(&plane, &POLICY);
        (plane, controller)
    });
    &MANAGED.0
}

impl Controller {
    pub fn start(plane: &ControlPlane, flags: &[&str]) -> Controller {
        Controller::behind(plane, &plane.url(), flags)
    }

    /// As [`Controller::start`], where `url` is that of a relay or an interceptor.
    pub fn behind(plane: &ControlPlane, url: &str, flags: &[&str]) -> Controller {
        let host = Device::default();
        let kubeconfig = plane.kubeconfig().server(url).token(&controller_token(plane));
        let kubeconfig = host.write("controller.kubeconfig", kubeconfig.to_string());
        let process = host.spawn(&[&["controller", "--kubeconfig", &kubeconfig], flags].concat());
        Controller { process, host }
    }
}

pub fn controller_token(plane: &ControlPlane) -> String {
    let path = "/api/v1/namespaces/keylet-system/serviceaccounts/keylet-controller/token";
    plane.create(path, &json!({"spec": {}}))["status"]["token"].as_str().unwrap().into()
}

/// Runs keylet as the administrator.
pub fn admin(plane: &ControlPlane, args: &[&str]) -> Output {
    with_kubeconfig(&plane.admin_kubeconfig(), args)
}

pub fn with_kubeconfig(kubeconfig: &Path, args: &[&str]) -> Output {
    Device::default().run(&[args, &["--kubeconfig", kubeconfig.to_str().unwrap()]].concat())
}

/// A token from `keylet token create FLAGS`, once the server accepts it.
pub fn token(plane: &ControlPlane, flags: &[&str]) -> String {
    let token = admin(plane, &[&["token", "create"], flags].concat()).success().stdout.trim().to_owned();
    wait::until("the new token to be accepted", || plane.accepts(&token));
    token
}

/// Runs on `device` the line that `keylet token create FLAGS --print-join-command` prints.
pub fn join(plane: &ControlPlane, device: &Device, flags: &[&str]) -> Output {
    let line = admin(plane, &[&["token", "create", "--print-join-command"], flags].concat()).success().stdout;
    device.run(&line.strip_prefix("keylet ").unwrap().split_whitespace().collect::<Vec<_>>())
}

/// The token that boxes fetch for recovery.
pub fn fleet_token(plane: &ControlPlane) -> String {
    let secret = plane.get("/api/v1/namespaces/keylet-system/secrets/recovery-token");
    let token =
        String::from_utf8(keylet_tests::pki::from_base64(secret["data"]["token"].as_str().unwrap())).unwrap();
    wait::until("the fleet's token to be accepted", || plane.accepts(&token));
    token
}

pub fn find(plane: &ControlPlane, path: &str) -> Option<Value> {
    let reply = plane.try_admin(Message::get(path)).unwrap();
    (reply.status != 404).then(|| reply.success().json())
}

/// The `data` of a name's record; null if it has none.
pub fn record(plane: &ControlPlane, name: &str) -> Value {
    find(plane, &format!("{RECORDS}/{name}")).unwrap_or_default()["data"].clone()
}
