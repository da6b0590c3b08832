//! Control-plane hosts as `signing-key sync` sees them, and the tokens that their servers mint.

use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use keylet_tests::control_plane::Replica;
use keylet_tests::http::Message;
use keylet_tests::process::Output;
use keylet_tests::{Component, ControlPlane, Process, wait};
use serde_json::{Value, json};

use super::Admin;

pub const STATUS: &str = "signing-key status";
pub const SECRET: &str = "/api/v1/namespaces/keylet-system/secrets/signing-keys";

/// One control-plane host: an API server and its key files.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    pub plane: &'a ControlPlane,
    /// `None` for the plane's own server.
    pub replica: Option<&'a Replica>,
}

impl Host<'_> {
    pub fn url(&self) -> String {
        self.replica.map_or_else(|| self.plane.url(), Replica::url)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.replica.map_or(&self.plane.directory, |replica| &replica.directory).join(name)
    }

    /// The public file and the private one.
    pub fn files(&self) -> [String; 2] {
        ["service-account.pub", "service-account.key"]
            .map(|name| fs::read_to_string(self.path(name)).unwrap())
    }

    pub fn restart(&self) {
        match self.replica {
            Some(replica) => replica.restart(),
            None => {
                self.plane.stop_component(Component::ApiServer);
                self.plane.start_component(Component::ApiServer).unwrap();
            }
        }
    }

    pub fn send(&self, token: &str, request: Message) -> io::Result<Message> {
        match self.replica {
            Some(replica) => replica.request_with(token, request),
            None => self.plane.request_with(token, request),
        }
    }

    /// A token of the controller's service account. `None` while the server is down.
    pub fn mint(&self) -> Option<String> {
        let path = "/api/v1/namespaces/keylet-system/serviceaccounts/keylet-controller/token";
        let request = Message::request("POST", path).with_json(&json!({"spec": {}}));
        let reply = self.send(self.plane.admin_token(), request).ok().filter(|reply| reply.status == 201)?;
        Some(reply.json()["status"]["token"].as_str()?.into())
    }

    /// `None` unless the server is ready.
    pub fn accepts(&self, token: &str) -> Option<bool> {
        self.send(self.plane.admin_token(), Message::get("/readyz"))
            .ok()
            .filter(|reply| reply.status == 200)?;
        Some(self.send(token, Message::get("/api")).ok()?.status == 200)
    }

    pub fn start_sync(&self, admin: &Admin, flags: &str, restart: &[&str]) -> Process {
        let [public, private] = ["pub", "key"].map(|ending| self.path(&format!("service-account.{ending}")));
        let files =
            format!("--public-key-file {} --private-key-file {}", public.display(), private.display());
        admin.spawn(&format!("signing-key sync {files} {flags} --"), restart)
    }
}

/// Syncs `hosts` at once. As with a static pod, the restart command returns before the restart begins.
///
/// Asserts that hosts take turns, and that each restart follows a change of one file. Also returns their number.
pub fn sync(admin: &Admin, hosts: &[Host], flags: &str) -> (Vec<Output>, usize) {
    let start = |host: &Host| {
        let (flags, request) = (format!("--server {} {flags}", host.url()), host.path("restart"));
        (host.files(), host.start_sync(admin, &flags, &["touch", request.to_str().unwrap()]))
    };
    let (mut running, mut restarts): (Vec<_>, _) = (hosts.iter().map(start).collect(), 0);
    let ended = wait::poll(5 * wait::TIMEOUT, || {
        for (host, (loaded, _)) in hosts.iter().zip(&mut running) {
            if host.path("restart").exists() {
                let asking = || hosts.iter().filter(|host| host.path("restart").exists()).count();
                let before = std::mem::replace(loaded, host.files());
                assert!((before[0] == loaded[0]) != (before[1] == loaded[1]), "one file changes at a time");
                let others_could_ask = Duration::from_secs(2 * (hosts.len() as u64 - 1));
                wait::holds("one host restarts at a time", others_could_ask, || asking() == 1);
                fs::remove_file(host.path("restart")).unwrap();
                host.restart();
                restarts += 1;
            }
        }
        running.iter_mut().all(|(_, process)| !process.is_running()).then_some(())
    });
    assert!(ended.is_some(), "sync did not end");
    (running.into_iter().map(|(_, process)| process.finish().success()).collect(), restarts)
}

/// The controller, with no rights but those that `signing-key rotate` gives it.
pub fn start_controller(admin: &Admin, host: Host, url: &str) -> Process {
    let kubeconfig = host.plane.kubeconfig().server(url).token(&host.mint().unwrap());
    let file = admin.device.write("controller.kubeconfig", kubeconfig.to_string());
    admin.spawn("controller --controllers signingkey --kubeconfig", &[&file])
}

pub fn key_id(token: &str) -> String {
    let header = BASE64_URL_SAFE_NO_PAD.decode(token.split('.').next().unwrap()).unwrap();
    serde_json::from_slice::<Value>(&header).unwrap()["kid"].as_str().unwrap().into()
}
