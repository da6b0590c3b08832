//! Reads the `exec` section of a kubeconfig's user.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_platform::disk;
use serde::Serialize;

use super::{Entry, Files, KubeconfigError};
use crate::credential::ExecConfig;
use crate::exec_credential::ExecCredential;
use crate::json;
use crate::pki::CaBundle;
use crate::secret::Secret;
use crate::yaml::Value;

const VERSIONS: [&str; 2] = ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"];

/// The ExecCredential that a plugin is given in `KUBERNETES_EXEC_INFO`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct ExecInfo<'a> {
    kind: &'a str,
    api_version: &'a str,
    spec: ExecSpec<'a>,
}

#[derive(Serialize)]
struct ExecSpec<'a> {
    interactive: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<ExecCluster<'a>>,
}

/// The cluster, for a plugin that has `provideClusterInfo`.
#[derive(Serialize)]
#[serde(rename_all = "kebab-case")]
struct ExecCluster<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    server: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tls_server_name: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    proxy_url: Option<&'a str>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    insecure_skip_tls_verify: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    disable_compression: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    certificate_authority_data: Option<String>,
    /// The plugin's own settings, passed on as the kubeconfig has them.
    #[serde(skip_serializing_if = "Option::is_none")]
    config: Option<&'a Value>,
}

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
    let wants_cluster = user.flag(exec.get("provideClusterInfo"))?;
    let cluster = wants_cluster.then_some(cluster).transpose()?;
    let cluster = cluster.as_ref().map(|cluster| ExecCluster::of(cluster, files)).transpose()?;
    let spec = ExecSpec { interactive: false, cluster };
    let exec_info = ExecInfo { kind: ExecCredential::KIND, api_version, spec };
    let secret = |value: &Value| Secret::new(value.text().unwrap_or_default().to_owned());
    let variable = |item: &Value| Some((item.text_at("name")?.to_owned(), secret(item.get("value"))));
    Ok(ExecConfig {
        // A bare name is looked up in PATH.
        command: if command.contains('/') { disk::parent(&user.file).join(command) } else { command.into() },
        args: exec.get("args").items().iter().map(secret).collect(),
        env: exec.get("env").items().iter().filter_map(variable).collect(),
        api_version: api_version.to_owned(),
        install_hint: exec.text_at("installHint").map(|hint| hint.trim().to_owned()),
        exec_info: Secret::new(json::to_string(&exec_info)),
    })
}

impl<'a> ExecCluster<'a> {
    fn of(cluster: &'a Entry, files: &mut Files) -> Result<Self, KubeconfigError> {
        let body = &cluster.body;
        let mut extensions = body.get("extensions").items().iter();
        let own = extensions.find(|item| item.text_at("name") == Some("client.authentication.k8s.io/exec"));
        let encode = |bundle: &CaBundle| BASE64_STANDARD.encode(bundle.to_pem());
        Ok(Self {
            server: body.text_at("server"),
            tls_server_name: body.text_at("tls-server-name"),
            proxy_url: body.text_at("proxy-url"),
            insecure_skip_tls_verify: cluster.flag(body.get("insecure-skip-tls-verify"))?,
            disable_compression: cluster.flag(body.get("disable-compression"))?,
            certificate_authority_data: cluster.endpoint(files)?.trust.roots().map(encode),
            config: own.map(|item| item.get("extension")).filter(|config| !config.is_null()),
        })
    }
}
