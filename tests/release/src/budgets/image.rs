//! Unpacks the controller's image with skopeo and umoci, and runs it as the Deployment of `cluster init` would.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use keylet_tests::listener::Port;
use keylet_tests::prometheus::get;
use keylet_tests::{ControlPlane, Device, Options, Process, Scratch, process, wait};
use serde_json::{Value, json};

use super::Release;
use crate::runner::step;

const SYSTEM: &str = "namespaces/keylet-system";
const ACCOUNT_FILES: &str = "var/run/secrets/kubernetes.io/serviceaccount";
/// Its arguments are the root, the user's id, and the command.
const CONTAIN: &str = r#"root=$1 id=$2; shift 2
    mount --bind -o ro "$root" "$root"
    exec unshare --map-user="$id" --map-group="$id" --root="$root" "$@""#;

pub fn run(release: &Release) {
    let directory = Scratch::new("image");
    let binaries = &release.full_build;
    step("holds_the_release_binaries", || {
        for (architecture, binary) in
            [("amd64", Some(&binaries.x86_64)), ("arm64", binaries.aarch64.as_ref())]
        {
            let Some(binary) = binary else { continue };
            let bundle = unpack(&release.image, architecture, &directory);
            assert!(
                fs::read(bundle.join("rootfs/usr/bin/keylet")).ok() == fs::read(binary).ok(),
                "{architecture}"
            );
        }
    });
    step("runs_as_its_deployment_says", || enrols_a_device(&directory.join("amd64"), &binaries.x86_64));
}

/// The runtime bundle of one platform.
fn unpack(image: &Path, architecture: &str, directory: &Scratch) -> PathBuf {
    let (layout, bundle) =
        (format!("{}:{architecture}", directory.join("layout").display()), directory.join(architecture));
    let mut skopeo = Command::new("skopeo");
    skopeo.args(["--insecure-policy", "--override-arch", architecture, "copy"]);
    process::run(skopeo.args([format!("oci-archive:{}", image.display()), format!("oci:{layout}")]))
        .success();
    process::run(Command::new("umoci").args(["unpack", "--rootless", "--image", &layout]).arg(&bundle))
        .success();
    bundle
}

fn enrols_a_device(bundle: &Path, keylet: &Path) {
    let (plane, port) = (ControlPlane::start(Options::default()).expect("a control plane"), Port::reserve());
    let admin = |arguments: &str| {
        let mut command = Command::new(keylet);
        process::run(command.args(arguments.split(' ')).arg("--kubeconfig").arg(plane.admin_kubeconfig()))
            .success()
    };
    admin(&format!(
        "cluster init --recovery --controller-image keylet --listen :{} --allowed-apps a",
        port.number
    ));
    let pod = &plane.get(&format!("/apis/apps/v1/{SYSTEM}/deployments/keylet-controller"))["spec"]["template"]
        ["spec"];
    let container = &pod["containers"][0];

    // A kubelet mounts these, and sets the two variables.
    let account = format!("/api/v1/{SYSTEM}/serviceaccounts/{}/token", text(&pod["serviceAccountName"]));
    let (root, token) = (bundle.join("rootfs"), plane.create(&account, &json!({"spec": {}})));
    fs::create_dir_all(root.join(ACCOUNT_FILES)).expect("a writable bundle");
    fs::write(root.join(ACCOUNT_FILES).join("token"), text(&token["status"]["token"]))
        .expect("a writable bundle");
    fs::copy(plane.ca_file(), root.join(ACCOUNT_FILES).join("ca.crt")).expect("a writable bundle");
    let image: Value =
        serde_json::from_str(&crate::read(bundle.join("config.json"))).expect("a runtime spec");
    let mut command = Command::new("unshare");
    command.env_clear().env("KUBERNETES_SERVICE_HOST", "127.0.0.1");
    command.env("KUBERNETES_SERVICE_PORT", plane.address().port().to_string());
    command.args(["--map-root-user", "--mount", "sh", "-euc", CONTAIN, "sh"]).arg(&root);
    command.arg(pod["securityContext"]["runAsUser"].to_string()).arg(text(&image["process"]["args"][0]));
    let _controller =
        Process::start(command.args(container["args"].as_array().expect("arguments").iter().map(text)));

    for probe in ["livenessProbe", "readinessProbe"] {
        let path = text(&container[probe]["httpGet"]["path"]);
        wait::until(probe, || get(port.address(), path).is_some_and(|reply| reply.status == 200));
    }
    let device = Device::default();
    admin(&format!("fleet add {}", device.name));
    let join = admin("token create --for box-* --identity device --listed-only --print-join-command").stdout;
    process::run(&mut crate::keylet(&device, keylet, join.trim().trim_start_matches("keylet "))).success();
    wait::until("the box's series", || {
        get(port.address(), "/metrics").is_some_and(|it| it.text().contains(&device.name))
    });
}

#[track_caller]
fn text(value: &Value) -> &str {
    value.as_str().expect("a string")
}
