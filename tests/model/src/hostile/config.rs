//! Kubeconfigs and settings: what is read can be written and read again, and no message holds a secret.

use std::path::Path;

use keylet::settings::Settings;
use keylet_kube::json;
use keylet_kube::kubeconfig::{ClientConfig, Kubeconfig, KubeconfigError, write};
use keylet_kube::transport::Trust;
use keylet_kube::yaml::{self, Quoted};

use super::{SECRET, Target, assert_keeps_secret, owned};
use crate::disk::ModelDisk;
use crate::fixtures::{self, Authority};

pub const TARGET: Target = Target { name: "kubeconfig", check, samples };

const FILE: &str = "/etc/keylet/kubeconfig";

fn samples() -> Vec<Vec<u8>> {
    let written =
        write::kubeconfig(&Authority::new(1).endpoint, None, &write::User::Token(&fixtures::token()));
    owned([
        written.expose(),
        "current-context: c\ncontexts:\n- {name: c, context: {cluster: a, user: u}}\nclusters:\n- name: a\n  \
         cluster: &a\n    server: https://[::1]:6443/k8s\n    tls-server-name: kubernetes\n    \
         proxy-url: socks5://me:p%40ss@proxy\n    extensions: [{name: client.authentication.k8s.io/exec, \
         extension: {a: 1}}]\n- {name: b, cluster: {<<: *a}}\nusers:\n- name: u\n  user:\n    exec:\n      \
         apiVersion: client.authentication.k8s.io/v1\n      command: ./get\n      args: [a, 'b c']\n      \
         env: [{name: A, value: !!binary Yg==}]\n      provideClusterInfo: yes\n",
        r#"{"clusters": [{"cluster": {"server": "a", "insecure-skip-tls-verify": true}}],
            "users": [{"user": {"tokenFile": "token", "token": "a.eyJleHAiOjF9.c"}}]}"#,
        "nodeName: gw-{serial}\nservers: [a:1, 'https://b']\nrenewAfter: 50%\nexpirationSeconds: 600\n\
         checkIn: 1h30m\nonHardwareChange: warn\noutputs:\n- dir: out\n  group: g\n  onChange: [./x, y]\n\
         localProxy:\n  listen: unix:/run/a.sock\nother: |\n  text\n",
        "certificates: [{app: a, dir: d}]\ntokens:\n- {serviceAccount: a/b, app: a, audience: [c], file: f}\n\
         serviceTunnel: socks5://[::1]\nwebhooks:\n- url: http://localhost:1/a?b\n\
         - service: {namespace: a, name: b, port: 1, path: /c}\n",
    ])
}

pub fn read(bytes: &[u8]) -> Result<ClientConfig, KubeconfigError> {
    let (disk, mut touched) = (ModelDisk::new(), Vec::new());
    disk.put(Path::new("/etc/keylet/token"), SECRET);
    let mut config = Kubeconfig::parse(Path::new(FILE), bytes, &*disk, &mut touched)?;
    if let Ok(published) = config.published_endpoint() {
        assert!(published.proxy.is_none() && matches!(published.trust, Trust::Roots(_)));
    }
    let (endpoint, login) = (config.endpoint(), config.login());
    Ok(ClientConfig { endpoint: endpoint?, login: login? })
}

/// Puts `value` in each field that holds a secret.
pub fn check_secret_fields(value: &str) {
    let cluster = "clusters:\n- cluster:\n    server: a\n";
    for field in ["token", "password", "client-certificate-data", "client-key-data", "auth-provider"] {
        assert_shows_no_secret(&format!("{cluster}users:\n- user:\n    {field}: {value}\n"));
    }
    assert_shows_no_secret(&format!("{cluster}    proxy-url: {value}\n"));
}

pub fn assert_shows_no_secret(kubeconfig: &str) {
    assert_keeps_secret(&match read(kubeconfig.as_bytes()) {
        Ok(access) => format!("{access:?}"),
        Err(error) => format!("{error} {error:?}"),
    });
}

fn check(input: &[u8]) -> bool {
    if let Ok(value) = yaml::parse(input) {
        let line = json::to_string(&value);
        for text in [&line, &json::to_pretty(&value)] {
            assert_eq!(yaml::parse(text.as_bytes()).map(|value| json::to_string(&value)).as_ref(), Ok(&line));
        }
    }
    let text = String::from_utf8_lossy(input);
    if text.len() < 200 && !text.to_lowercase().contains(SECRET) {
        check_secret_fields(&Quoted(&format!("http://me:{SECRET}@{text}")).to_string());
    }
    let access = read(input);
    if let Some(access) = access.as_ref().ok().filter(|access| access.endpoint.trust != Trust::SkipVerify) {
        access.login.credential.ends_at();
        let written = write::kubeconfig(&access.endpoint, None, &write::User::Token(&fixtures::token()));
        assert_eq!(read(written.expose().as_bytes()).unwrap().endpoint, access.endpoint);
    }
    Settings::parse(input, Path::new(FILE)).is_ok() || access.is_ok()
}
