//! A user's `exec` section.

use base64::Engine;
use keylet_platform::disk;

use super::{Entry, Files, KubeconfigError};
use crate::credential::ExecConfig;
use crate::secret::Secret;
use crate::transport::Trust;
use crate::yaml::Value;

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

pub(super) fn read(
    user: &Entry,
    exec: &Value,
    cluster: Result<Entry, KubeconfigError>,
    files: &mut Files,
) -> Result<ExecConfig, KubeconfigError> {
    let command = exec.text_at("command").filter(|command| !command.is_empty());
    let command = command.ok_or_else(|| user.invalid(exec, "exec needs a `command`"))?;
    let Some(api_version) = exec.text_at("apiVersion").filter(|version| VERSIONS.contains(version)) else {
        return Err(user.invalid(exec, format_args!("exec needs `apiVersion` {}", VERSIONS.join(" or "))));
    };
    if exec.text_at("interactiveMode") == Some("Always") {
        return Err(user
            .invalid(exec, "`interactiveMode: Always` is not supported: keylet gives a plugin no terminal"));
    }
    let mut spec = Value::map([("interactive", false.into())]);
    if user.flag(exec.get("provideClusterInfo"))? {
        spec.set("cluster", cluster_info(&cluster?, files)?);
    }
    let exec_info =
        Value::map([("kind", "ExecCredential".into()), ("apiVersion", api_version.into()), ("spec", spec)]);
    let secret = |node: &Value| Secret::new(node.text().unwrap_or_default().to_owned());
    let variable = |item: &Value| Some((item.text_at("name")?.to_owned(), secret(item.get("value"))));
    Ok(ExecConfig {
        // A bare name is looked up in PATH.
        command: if command.contains('/') { disk::parent(&user.file).join(command) } else { command.into() },
        args: exec.get("args").items().iter().map(secret).collect(),
        env: exec.get("env").items().iter().filter_map(variable).collect(),
        api_version: api_version.to_owned(),
        install_hint: exec.text_at("installHint").map(|hint| hint.trim().to_owned()),
        exec_info: Secret::new(exec_info.to_line()),
    })
}

fn cluster_info(cluster: &Entry, files: &mut Files) -> Result<Value, KubeconfigError> {
    let mut info = Value::default();
    for key in ["server", "tls-server-name", "proxy-url"] {
        info.set(key, cluster.body.text_at(key).into());
    }
    for key in ["insecure-skip-tls-verify", "disable-compression"] {
        info.set(key, cluster.flag(cluster.body.get(key))?.then_some(true).into());
    }
    if let Trust::Roots(bundle) = cluster.endpoint(files)?.trust {
        info.set(
            "certificate-authority-data",
            base64::prelude::BASE64_STANDARD.encode(bundle.to_pem()).into(),
        );
    }
    let mut extensions = cluster.body.get("extensions").items().iter();
    let own = extensions.find(|item| item.text_at("name") == Some("client.authentication.k8s.io/exec"));
    info.set("config", own.map(|item| item.get("extension").clone()).into());
    Ok(info)
}
