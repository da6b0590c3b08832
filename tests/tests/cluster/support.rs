//! Set-ups and assertions that several topics use.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use keylet_tests::client::{reviewed_user, self_review};
use keylet_tests::control_plane::Csr;
use keylet_tests::http::Message;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{Authority, Certificate, CertifiedKey, Key, Template};
use keylet_tests::process::{self, Output};
use keylet_tests::{ControlPlane, Device, Interceptor, Process, Sandbox, clock, scratch, tls};
use serde_json::{Value, json};

/// Defines `NAME::newest` and `NAME::oldest`, which call `NAME` with a control plane of that release.
macro_rules! on_both_releases {
    ($($name:ident),+) => {$(
        mod $name {
            #[test]
            fn newest() {
                super::$name(crate::control_planes::short_lived());
            }

            #[test]
            fn oldest() {
                super::$name(crate::control_planes::oldest());
            }
        }
    )+};
}
pub(crate) use on_both_releases;

/// Well-formed, and known to no cluster.
pub const UNKNOWN_TOKEN: &str = "zzzzzz.0123456789abcdef";

pub fn node_user(device: &Device) -> String {
    format!("system:node:{}", device.name)
}

pub fn token_user(token: &str) -> String {
    format!("system:bootstrap:{}", &token[..6])
}

/// A box with a working bootstrap kubeconfig that names `url`.
pub fn bootstrapped(plane: &ControlPlane, url: &str) -> Device {
    let device = Device::default();
    device.write_bootstrap(&plane.kubeconfig().server(url).token(&plane.token()));
    device
}

/// A daemon that has enrolled through an interceptor of its own, and makes no check-ins that a count would pick up.
pub fn enrolled_behind_interceptor(plane: &ControlPlane) -> (Interceptor, Device, Process) {
    let interceptor = Interceptor::start(plane);
    let device = bootstrapped(plane, &interceptor.url());
    device.configure("checkIn: off");
    let daemon = device.daemon();
    device.wait_for_state("valid");
    (interceptor, device, daemon)
}

/// Gives a box the files of a kubelet whose certificate came from `issuer`.
pub fn plant_identity(
    device: &Device,
    server: Kubeconfig,
    issuer: &Authority,
    validity: Range<i64>,
) -> Certificate {
    let pair = issuer.issue(&Template::node(&device.name).valid(validity));
    let file = device
        .write("state/pki/kubelet-client-2020-01-01-00-00-00.pem", pair.certificate.pem() + &pair.key.pem());
    scratch::set_mode(file.as_ref(), 0o600);
    symlink(file, device.current_pem()).unwrap();
    let current = device.current_pem().to_string_lossy().into_owned();
    let kubeconfig = server.user("client-certificate", current.as_str()).user("client-key", current);
    device.write("state/kubeconfig", kubeconfig.to_string());
    pair.certificate
}

/// Stops a daemon for good. A renewal that it had begun would bring the box back after its expiry, so that goes too.
pub fn switch_off(device: &Device, daemon: Process) -> Output {
    let output = daemon.terminate();
    let _ = fs::remove_file(device.path("state/pki/kubelet-client-next.json"));
    output
}

/// The validity that Kubernetes' signer would give a certificate now.
pub fn lasting(seconds: i64) -> Range<i64> {
    clock::now() - 300..clock::now() + seconds
}

/// Waits for the box's next request and answers it properly, in the signer's place.
pub fn sign_next(
    plane: &ControlPlane,
    device: &Device,
    validity: impl FnOnce() -> Range<i64>,
) -> Certificate {
    let csr = plane.pending_csr(&device.name);
    sign(plane, &csr, plane.client_ca(), &Template::node(&device.name).valid(validity()))
}

pub fn sign(plane: &ControlPlane, csr: &Csr, issuer: &Authority, template: &Template) -> Certificate {
    let certificate = issuer.sign(template, &csr.public_key());
    plane.issue(csr, &certificate);
    certificate
}

pub fn user_pair(plane: &ControlPlane, name: &str) -> CertifiedKey {
    plane.client_ca().issue(&Template::user(name))
}

/// An error as the API server words it.
pub fn status_reply(code: u16, message: &str) -> Message {
    let status =
        json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": message, "code": code});
    Message::response(code, "").with_json(&status)
}

/// Asserts that the real kubectl is authenticated with the kubeconfig that keylet wrote.
#[track_caller]
pub fn assert_kubectl_works(plane: &ControlPlane, device: &Device) {
    process::run(plane.kubectl(device.kubeconfig()).args(["get", "--raw", "/api"])).success();
}

/// Who the server takes `kubectl` for, or else the failure in words.
pub fn kubectl_user(kubectl: &mut std::process::Command) -> String {
    let output = process::run(kubectl.args(["auth", "whoami", "-o=jsonpath={.status.userInfo.username}"]));
    if output.succeeded() { output.stdout } else { output.stderr }
}

/// Sends `request` with the box's present certificate.
pub fn as_box(plane: &ControlPlane, device: &Device, request: &Message) -> Message {
    let pem = fs::read_to_string(device.current_pem()).unwrap();
    let key = Key::from_pem(&pem[pem.rfind("-----BEGIN").unwrap()..]);
    let pair = CertifiedKey { certificate: Certificate::from_pem(pem.as_bytes()).unwrap(), key };
    tls::connect(plane.address(), &plane.serving.certificate, Some(&pair)).unwrap().exchange(request).unwrap()
}

/// Who the server takes the holder of `token` for.
pub fn bearer_user(plane: &ControlPlane, token: &str) -> String {
    reviewed_user(&plane.request_with(token, self_review()).unwrap())
}

/// Asserts a failure with one message, which has a remedy and, between them, each of `words`.
#[track_caller]
pub fn assert_refused(output: &Output, words: &[&str]) {
    assert!(matches!(output.code, Some(1 | 2)), "expected a refusal, got {output}");
    let starting = |prefix| output.stderr.lines().filter(|line| line.starts_with(prefix)).count();
    assert_eq!((starting("error:"), starting("remedy:")), (1, 1), "one cause and one remedy in {output}");
    let message = output.stderr[output.stderr.find("error:").unwrap()..].to_lowercase();
    for word in words {
        assert!(message.contains(&word.to_lowercase()), "expected {word:?} in the message of {output}");
    }
}

/// A box sends a server that it cannot verify nothing but a search for link certificates, which has no credential.
#[track_caller]
pub fn assert_only_asks_for_links(requests: &[keylet_tests::interceptor::RecordedRequest]) {
    for seen in requests {
        assert!(
            !seen.has_credential() && seen.request.path.ends_with("/keylet-links"),
            "{}",
            seen.request.path
        );
    }
}

pub fn serial(status: &Value) -> String {
    status["identity"]["serial"].as_str().unwrap_or_default().trim_start_matches('0').into()
}

pub fn time_of(status: &Value, member: &str) -> i64 {
    clock::parse(status["identity"][member].as_str().unwrap_or_else(|| panic!("no {member} in {status:#}")))
}

pub fn mode(path: impl AsRef<Path>) -> u32 {
    fs::metadata(path).unwrap().mode() & 0o7777
}

/// A file as last written. Two are equal only if nothing has touched it.
#[derive(Debug, PartialEq)]
pub struct FileState {
    pub text: String,
    inode: u64,
    changed: (i64, i64),
}

/// Every file below `directory`, links followed.
pub fn snapshot(directory: &Path) -> BTreeMap<PathBuf, FileState> {
    let mut files = BTreeMap::new();
    for path in fs::read_dir(directory).into_iter().flatten().map(|entry| entry.unwrap().path()) {
        if path.is_dir() {
            files.extend(snapshot(&path));
        } else if let (Ok(bytes), Ok(found)) = (fs::read(&path), fs::symlink_metadata(&path)) {
            let text = String::from_utf8_lossy(&bytes).into();
            files.insert(
                path,
                FileState { text, inode: found.ino(), changed: (found.mtime(), found.mtime_nsec()) },
            );
        }
    }
    files
}

/// The dated certificate files of the store.
pub fn generations(device: &Device) -> Vec<PathBuf> {
    let files = snapshot(&device.state_dir().join("pki")).into_keys();
    files
        .filter(|path| !path.is_symlink() && path.extension().is_some_and(|ending| ending == "pem"))
        .collect()
}

pub const OTHER_USER: u32 = 4242;
pub const OPERATORS: u32 = 4243;

/// A sandbox that has [`OTHER_USER`], and [`OPERATORS`] under the name `operators`.
pub fn with_operators() -> Sandbox {
    let sandbox = Sandbox::with_users();
    sandbox.replace_file("/etc/group", &format!("root:x:0:\noperators:x:{OPERATORS}:\n"));
    sandbox
}
