//! Runs the exec plugin of a kubeconfig's user to get a credential.

use std::io::ErrorKind;
use std::process::Command;

use keylet_core::limits;
use keylet_platform::child;
use keylet_platform::reserve::Priority;
use zeroize::Zeroizing;

use crate::calendar;
use crate::credential::{Credential, ExecConfig};
use crate::exec_credential::{ExecCredential, ExecCredentialError};
use crate::kubeconfig::AuthInfo;
use crate::problem::{Problem, Reason};

/// The variable that counts keylets in a chain of plugins, so that a kubeconfig which leads back to itself
/// fails.
const DEPTH_VARIABLE: &str = "KEYLET_PLUGIN_DEPTH";
const MAX_DEPTH: u8 = 3;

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
    #[error("its expirationTimestamp is not an RFC 3339 time")]
    Expiration,
    #[error("{0}")]
    Credential(#[from] ExecCredentialError),
    #[error("it leads back to `keylet credential` again and again")]
    Loop,
}

/// Returns the credential of `login`, by running its plugin if it has one.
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
    let depth: u8 = std::env::var(DEPTH_VARIABLE).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
    if depth >= MAX_DEPTH {
        return Err(PluginError::Loop);
    }
    let mut command = Command::new(&plugin.command);
    command.args(plugin.args.iter().map(|arg| arg.expose()));
    command.envs(plugin.env.iter().map(|(name, value)| (name, value.expose())));
    command
        .env("KUBERNETES_EXEC_INFO", plugin.exec_info.expose())
        .env(DEPTH_VARIABLE, (depth + 1).to_string());
    let capture = Some(limits::PLUGIN_OUTPUT_BYTES);
    // The box's enrolment may depend on it.
    let (status, printed) = child::run(command, Priority::Renewal, limits::PROGRAM_TIMEOUT, capture).await?;
    if !status.success() {
        return Err(PluginError::Failed(status));
    }
    let reply = ExecCredential::parse(&Zeroizing::new(printed));
    if reply.kind != ExecCredential::KIND || reply.api_version != plugin.api_version {
        return Err(PluginError::NotCredential(plugin.api_version.clone()));
    }
    let credential = reply.status.to_credential()?;
    let until = reply.status.expiration_timestamp.as_deref().map(calendar::parse_timestamp);
    let until = until.map(|time| time.ok_or(PluginError::Expiration)).transpose()?;
    Ok(CachedCredential { credential, until })
}
