//! The `volumes` setting: Secrets and ConfigMaps that a box keeps as files.

mod faults;
mod files;
mod grants;
mod refresh;
mod templates;

use std::collections::BTreeMap;
use std::fs;

use keylet_tests::interceptor::RecordedRequest;
use keylet_tests::{ControlPlane, Device, Interceptor, wait};
use serde_json::Value;

use crate::support::*;

const RBAC: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces";

/// A node behind an interceptor, which may read all in a namespace that has its name.
struct Reader {
    plane: &'static ControlPlane,
    device: Device,
    interceptor: Interceptor,
}

impl Reader {
    fn on(plane: &'static ControlPlane) -> Reader {
        let interceptor = Interceptor::start(plane);
        let reader = Reader { plane, device: bootstrapped(plane, &interceptor.url()), interceptor };
        plane.allow_reading(&reader.device.name, &node_user(&reader.device));
        reader
    }

    /// One volume in `vol`, of the object `app` of `kind`, with the entry's keys in `more`.
    fn configure(&self, check_in: &str, kind: &str, more: &str) {
        let entry = format!("{{{kind}: '{{name}}/app', dir: vol, {more}}}");
        self.device.configure(&format!("checkIn: {check_in}\nvolumes: [{entry}]"));
    }

    fn path(&self, resource: &str) -> String {
        format!("/api/v1/namespaces/{}/{resource}/app", self.device.name)
    }

    /// Creates or replaces the Secret. Returns its resourceVersion.
    fn put_secret(&self, data: &[(&str, &str)]) -> Value {
        self.plane.put_secret(&self.device.name, "app", data)
    }

    #[track_caller]
    fn wait_for(&self, expected: &[(&str, &str)]) {
        wait_for_files(&self.device, "vol", expected);
    }

    /// The requests for the volume's object, watches included.
    fn requests(&self) -> Vec<RecordedRequest> {
        self.interceptor.matching(is_for_secret)
    }

    /// Waits until the daemon has looked at the Secret twice more, and so has dealt with all that came before.
    fn wait_for_refresh(&self) {
        self.interceptor.wait_for(self.requests().len() + 3, is_for_secret);
    }
}

fn is_for_secret(seen: &RecordedRequest) -> bool {
    seen.request.path.contains("/secrets") && !seen.request.path.contains("/keylet-system/")
}

fn is_download(seen: &RecordedRequest) -> bool {
    is_for_secret(seen) && seen.request.header("Accept") == Some("application/vnd.kubernetes.protobuf")
}

/// What a program finds in `dir`.
fn files_in(device: &Device, dir: &str) -> BTreeMap<String, String> {
    let entries = fs::read_dir(device.path(dir)).into_iter().flatten().flatten();
    let named = entries.map(|entry| (entry.file_name().into_string().unwrap(), entry.path()));
    let keys = named.filter(|(name, _)| !name.starts_with(".."));
    keys.filter_map(|(name, path)| Some((name, fs::read_to_string(path).ok()?))).collect()
}

fn map_of(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}

#[track_caller]
fn wait_for_files(device: &Device, dir: &str, expected: &[(&str, &str)]) {
    let found = wait::poll(wait::TIMEOUT, || (files_in(device, dir) == map_of(expected)).then_some(()));
    assert!(found.is_some(), "expected {expected:.20?} in {dir}, with the status {:#}", device.status());
}

/// Waits for a warning about a volume that has `words`.
#[track_caller]
fn wait_for_warning(device: &Device, words: &str) {
    device.wait_for_status(words, |status| status["warnings"].to_string().contains(words));
}
