//! The files that an operator puts on the simulated box: its configuration and its bootstrap kubeconfigs.

use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use fastrand::Rng;
use keylet_core::schedule::RenewAfter;

use super::cluster::{BOOTSTRAP_TOKEN, SERVERS};
use super::incident::DAY;
use crate::disk::ModelDisk;
use crate::fixtures::Authority;

pub const CONFIG: &str = "/etc/keylet/config.yaml";
/// Where systemd puts a service's credentials. The second bootstrap kubeconfig is there.
pub const CREDENTIALS_DIR: &str = "/run/credentials";
pub const TOKEN_FILE: &str = "/run/keylet/token";
const BOOTSTRAP_KUBECONFIGS: [&str; 2] =
    ["/etc/keylet/bootstrap.kubeconfig", "/run/credentials/bootstrap.kubeconfig"];

/// How one box is configured.
#[derive(Clone, Debug)]
pub struct BoxConfig {
    /// A device, or else a node.
    pub is_device: bool,
    pub has_two_servers: bool,
    pub check_in: Duration,
    /// The entry of `certificates`, in YAML, if there is one.
    pub extra_certificate: Option<&'static str>,
    /// Whether a node keeps its Node, or a device a token file. That is costly, so it is on only now and then.
    pub is_busy: bool,
    /// Changes the configuration without changing what is issued, for the sake of a reload.
    pub expiration_seconds: u32,
    renew_percent: u8,
}

/// A credential in a bootstrap kubeconfig.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bootstrap {
    GoodToken,
    ExpiredToken,
    /// A client certificate at which the server hangs up.
    BreaksHandshake,
}

impl BoxConfig {
    pub fn random(random: &mut Rng) -> Self {
        // The first is for the API server, which proves it. The second is not.
        let extras =
            ["{dir: /extra, app: extra}", "{dir: /extra, signerName: example.com/a, commonName: extra}"];
        Self {
            is_device: random.bool(),
            has_two_servers: random.bool(),
            check_in: DAY * random.choice([30, 90, 180]).unwrap(),
            extra_certificate: extras.get(random.usize(..5)).copied(),
            is_busy: false,
            expiration_seconds: 1 << 30,
            renew_percent: random.choice([50, 50, 70, 90]).unwrap(),
        }
    }

    pub fn renew_after(&self) -> RenewAfter {
        RenewAfter::percent(self.renew_percent).unwrap()
    }

    pub fn keeps_node(&self) -> bool {
        self.is_busy && !self.is_device
    }

    pub fn keeps_token(&self) -> bool {
        self.is_busy && self.is_device
    }

    /// The configuration file. It leaves the extra certificate out, since outputs cannot run on the model disk.
    pub fn text(&self) -> String {
        let mut text = format!(
            "nodeName: gw-1\nrenewAfter: {}%\ncheckIn: {}s\nexpirationSeconds: {}\n",
            self.renew_percent,
            self.check_in.as_secs(),
            self.expiration_seconds
        );
        if self.has_two_servers {
            writeln!(text, "servers: ['{}:6443', '{}:6443']", SERVERS[0], SERVERS[1]).unwrap();
        }
        if self.keeps_node() {
            text += "node: {register: true, heartbeat: 30s}\n";
        }
        if self.keeps_token() {
            writeln!(text, "tokens: [{{serviceAccount: edge/gw-1, audience: broker, file: {TOKEN_FILE}}}]")
                .unwrap();
        }
        text
    }

    /// Replaces the bootstrap kubeconfigs by one for each of `credentials`, which trust `ca`.
    pub fn write_bootstraps(&self, disk: &ModelDisk, credentials: &[Bootstrap], ca: &Authority) {
        for (index, path) in BOOTSTRAP_KUBECONFIGS.iter().enumerate() {
            match credentials.get(index) {
                Some(credential) => disk.put(Path::new(path), self.kubeconfig(*credential, ca)),
                None => disk.set(Path::new(path), None),
            }
        }
    }

    fn kubeconfig(&self, credential: Bootstrap, ca: &Authority) -> String {
        let credential = match credential {
            Bootstrap::GoodToken => format!("token: {BOOTSTRAP_TOKEN}"),
            Bootstrap::ExpiredToken => "token: lapsed.0123456789abcdef".to_owned(),
            Bootstrap::BreaksHandshake => {
                let pem = BASE64_STANDARD.encode(Authority::new(0).certificate(0).pair.to_pem().expose());
                format!("client-certificate-data: {pem}, client-key-data: {pem}")
            }
        };
        let identity =
            if self.is_device { ", extensions: [{name: keylet, extension: {identity: device}}]" } else { "" };
        format!(
            "clusters: [{{cluster: {{server: '{}:6443', certificate-authority-data: {}}}}}]\n\
             users: [{{user: {{{credential}{identity}}}}}]\n",
            SERVERS[0],
            BASE64_STANDARD.encode(ca.bundle().to_pem())
        )
    }
}
