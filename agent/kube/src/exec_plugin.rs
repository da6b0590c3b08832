//! Exec plugins: running another's, and the ExecCredential that keylet prints as one.

use std::io::ErrorKind;
use std::process::Command;

use keylet_core::limits;
use zeroize::Zeroizing;

use crate::calendar;
use crate::credential::{BearerToken, Credential, ExecConfig};
use crate::kubeconfig::AuthInfo;
use crate::pki::{Certificate, CertifiedKey, PkiError, PrivateKey};
use crate::problem::{Problem, Reason};
use crate::yaml::{self, Value};

/// Counts keylets in a chain of plugins, so that a kubeconfig which leads back to itself ends.
const DEPTH: &str = "KEYLET_PLUGIN_DEPTH";
const MOST_DEPTH: u8 = 3;

/// A credential, with the Unix time until which it may be used if that is known.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedCredential {
    pub credential: Credential,
    pub until: Option<i64>,
}

#[derive(Debug, thiserror::Error)]
enum PluginError {
    #[error("{0}")]
    Run(#[from] std::io::Error),
    #[error("it ended with {0}")]
    Failed(std::process::ExitStatus),
    #[error("it did not print an ExecCredential of version {0}")]
    NotCredential(String),
    #[error("{0}")]
    Unusable(&'static str),
    #[error("its certificate or key cannot be used: {0}")]
    Pki(#[from] PkiError),
    #[error("it leads back to `keylet credential` again and again")]
    Loop,
}

/// The credential of `login`, from its plugin if it has one.
pub async fn obtain(login: &AuthInfo) -> Result<CachedCredential, Problem> {
    let Some(plugin) = &login.plugin else {
        return Ok(CachedCredential { credential: login.credential.clone(), until: None });
    };
    Box::pin(run(plugin)).await.map_err(|error| {
        let is_missing = matches!(&error, PluginError::Run(cause) if cause.kind() == ErrorKind::NotFound);
        let hint = plugin.install_hint.as_deref().filter(|_| is_missing);
        Problem::new(
            Reason::PluginFailed,
            format_args!("the exec plugin {} failed: {error}", plugin.command.display()),
            hint.unwrap_or("run it by hand as keylet's user; what it says is in keylet's log"),
        )
    })
}

async fn run(plugin: &ExecConfig) -> Result<CachedCredential, PluginError> {
    let depth: u8 = std::env::var(DEPTH).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    if depth >= MOST_DEPTH {
        return Err(PluginError::Loop);
    }
    let mut command = Command::new(&plugin.command);
    command.args(plugin.args.iter().map(|arg| arg.expose()));
    command.envs(plugin.env.iter().map(|(name, value)| (name, value.expose())));
    command
        .env("KUBERNETES_EXEC_INFO", plugin.exec_info.expose().trim_end())
        .env(DEPTH, (depth + 1).to_string());
    let capture = Some(limits::PLUGIN_OUTPUT_BYTES);
    let (status, printed) = keylet_platform::process::run(command, limits::PROGRAM_TIMEOUT, capture).await?;
    if !status.success() {
        return Err(PluginError::Failed(status));
    }
    let reply = yaml::parse(&Zeroizing::new(printed)).unwrap_or_default();
    if reply.text_at("kind") != Some("ExecCredential")
        || reply.text_at("apiVersion") != Some(&plugin.api_version)
    {
        return Err(PluginError::NotCredential(plugin.api_version.clone()));
    }
    let status = reply.get("status");
    let until = status.text_at("expirationTimestamp").map(calendar::parse_timestamp);
    let until = until
        .map(|time| time.ok_or(PluginError::Unusable("its expirationTimestamp is not an RFC 3339 time")));
    Ok(CachedCredential { credential: read_credential(status)?, until: until.transpose()? })
}

/// The members of an ExecCredential's `status` that hold a credential.
pub fn credential_node(credential: &Credential) -> Value {
    let mut status = Value::default();
    status.set("token", credential.token.as_ref().map(BearerToken::expose).into());
    status.set("clientCertificateData", credential.pair.as_ref().map(CertifiedKey::chain_pem).into());
    status.set(
        "clientKeyData",
        credential.pair.as_ref().map(|pair| pair.key().to_pem().expose().to_owned()).into(),
    );
    status
}

pub fn credential_from_node(status: &Value) -> Option<Credential> {
    read_credential(status).ok()
}

fn read_credential(status: &Value) -> Result<Credential, PluginError> {
    let member = |key| status.text_at(key).filter(|text| !text.is_empty());
    let pair = match (member("clientCertificateData"), member("clientKeyData")) {
        (Some(chain), Some(key)) => Some(CertifiedKey::new(
            Certificate::chain_from_pem(chain.as_bytes())?,
            PrivateKey::from_pem(key.as_bytes())?,
        )?),
        (None, None) => None,
        _ => {
            return Err(PluginError::Unusable(
                "it gave a certificate without a key, or a key without a certificate",
            ));
        }
    };
    let token = member("token").map(BearerToken::parse).transpose().map_err(PluginError::Unusable)?;
    Some(Credential { pair, token })
        .filter(|credential| !credential.is_empty())
        .ok_or(PluginError::Unusable("it gave no credential"))
}
