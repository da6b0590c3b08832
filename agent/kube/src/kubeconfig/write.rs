//! The kubeconfigs that keylet writes.

use std::path::Path;

use base64::Engine;

use crate::pki::EnrolmentToken;
use crate::secret::Secret;
use crate::transport::{Endpoint, Trust};
use crate::yaml::Quoted;

/// The member of a user that names the file of [`User::TpmFile`]. kubectl ignores it.
pub(super) const TPM_FILE_KEY: &str = "keylet-tpm-certificate";

/// How the user in a written kubeconfig authenticates.
pub enum User<'a> {
    Files {
        certificate: &'a Path,
        key: &'a Path,
    },
    Token(&'a EnrolmentToken),
    Plugin {
        command: &'a Path,
        args: &'a [&'a str],
    },
    /// A file with a certificate and a key of a TPM, which only keylet can use. Other clients run the plugin instead.
    TpmFile {
        file: &'a Path,
        command: &'a Path,
        args: &'a [&'a str],
    },
}

/// Writes a kubeconfig whose entries are named as the kubelet's are. Without `ca_file`, the CAs are inline.
pub fn kubeconfig(endpoint: &Endpoint, ca_file: Option<&Path>, user: &User) -> Secret {
    let line = |key: &str, value: &str| format!("    {key}: {}\n", Quoted(value));
    let path = |key: &str, path: &Path| line(key, &path.to_string_lossy());
    let mut text =
        String::from("apiVersion: v1\nkind: Config\nclusters:\n- name: default-cluster\n  cluster:\n");
    text += &line("server", &endpoint.server.to_string());
    match (&endpoint.trust, ca_file) {
        (Trust::Roots(_), Some(file)) => text += &path("certificate-authority", file),
        (Trust::Roots(bundle), None) => {
            text += &line(
                "certificate-authority-data",
                &base64::prelude::BASE64_STANDARD.encode(bundle.to_pem()),
            );
        }
        (Trust::System | Trust::SkipVerify, _) => {}
    }
    text.extend(endpoint.tls_name.as_ref().map(|name| line("tls-server-name", &name.to_string())));
    text.extend(endpoint.proxy.as_ref().map(|proxy| line("proxy-url", proxy.with_password().expose())));
    text += "users:\n- name: default-auth\n  user:\n";
    match user {
        User::Files { certificate, key } => {
            text.extend([path("client-certificate", certificate), path("client-key", key)])
        }
        User::Token(token) => text += &line("token", token.as_secret().expose()),
        User::Plugin { command, args } | User::TpmFile { command, args, .. } => {
            if let User::TpmFile { file, .. } = user {
                text += &path(TPM_FILE_KEY, file);
            }
            let args: Vec<_> = args.iter().map(|arg| Quoted(arg).to_string()).collect();
            text += "    exec:\n      apiVersion: client.authentication.k8s.io/v1\n      interactiveMode: Never\n  ";
            text += &format!("{}      args: [{}]\n", path("command", command), args.join(", "));
        }
    }
    // `current-context` comes last, so that a file cut short anywhere is not a valid one.
    text += "contexts:\n- name: default-context\n  context:\n    cluster: default-cluster\n    user: default-auth\n    \
             namespace: default\ncurrent-context: default-context\n";
    Secret::new(text)
}
