//! `keylet credential`

use std::path::Path;

use keylet_core::limits;
use keylet_core::time::WallTime;
use keylet_kube::calendar::timestamp;
use keylet_kube::clock::{local_time, with_timeout};
use keylet_kube::exec_credential::{ExecCredential, ExecCredentialStatus};
use keylet_kube::exec_plugin::{self, CachedCredential};
use keylet_kube::json;
use keylet_kube::kubeconfig::{AuthInfo, KubeconfigSource};
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::disk::RealDisk;
use zeroize::Zeroizing;

use super::{Common, SourceArgs, print};
use crate::control::{self, Request};
use crate::manager;
use crate::progress::ProgressSender;
use crate::status::StatusReport;

// The arguments of `keylet credential`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let CachedCredential { credential, until } = match args.source.source(common)? {
        Some(source) => {
            let cached = match read_auth_info(&source)? {
                AuthInfo { plugin: None, credential, .. } => CachedCredential { credential, until: None },
                login => smol::block_on(exec_plugin::obtain(&login))?,
            };
            CachedCredential {
                until: cached.until.into_iter().chain(cached.credential.ends_at()).min(),
                ..cached
            }
        }
        None => own_certificate(common)?,
    };
    if credential.pair.as_ref().is_some_and(|pair| pair.key().store() == KeyStore::Tpm) {
        return Err(Problem::key_in_tpm("`keylet credential`, which a kubeconfig runs for kubectl,"));
    }
    let now = local_time().wall;
    let end = until.map(|until| WallTime::from_seconds(until) - limits::CREDENTIAL_MARGIN);
    let expiry = end.into_iter().fold(now + limits::CREDENTIAL_LEASE, WallTime::min).max(now);
    let expiration_timestamp = Some(timestamp(expiry.seconds()));
    let status = ExecCredentialStatus { expiration_timestamp, ..(&credential).into() };
    print(&Zeroizing::new(json::to_string(&ExecCredential::new(api_version(), status)) + "\n"))
}

/// Reads the kubeconfig's user. This process has no earlier value to fall back on, so it waits a moment for a writer.
fn read_auth_info(source: &KubeconfigSource) -> Result<AuthInfo, Problem> {
    let deadline = local_time().boot + limits::CREDENTIAL_WRITE_WAIT;
    loop {
        let login = source
            .open(&RealDisk, &mut Vec::new())
            .and_then(|mut config| config.login())
            .map_err(Problem::from);
        let login = login.and_then(|login| {
            let cause = format_args!("{source} holds no credential for its current context");
            let none = Problem::new(
                Reason::BadCredentialFile,
                cause,
                "give that context a user with a token or a certificate",
            );
            if login.is_anonymous() { Err(none) } else { Ok(login) }
        });
        if login.is_ok() || local_time().boot > deadline {
            return login;
        }
        std::thread::sleep(limits::CREDENTIAL_POLL);
    }
}

/// The box's certificate, with its end on the local clock.
fn own_certificate(common: &Common) -> Result<CachedCredential, Problem> {
    let ((settings, broken), state_dir) = (common.settings_or_strictest(), common.state_dir()?);
    state_dir.become_owner()?;
    let unusable = |cause: String| Problem::new(Reason::TokenNeeded, cause, "see `keylet status`");
    let current = state_dir.store()?.load()?.current;
    let current =
        current.ok_or_else(|| unusable(format!("there is no identity in {}", state_dir.path.display())))?;
    if let Some(refusal) = manager::hardware_refusal(&current, settings.on_hardware_change) {
        let Some(broken) = broken else { return Err(refusal) };
        let message =
            format!("{}, since `onHardwareChange` is not known: {}", refusal.message, broken.message);
        return Err(Problem { message, remedy: broken.remedy, ..refusal });
    }
    let (now, mut end) = (local_time().wall.seconds(), current.validity.not_after.seconds());
    if end <= now {
        // The clock may be ahead, and a running daemon knows by how much.
        end = end.saturating_add(clock_offset(&state_dir.path).unwrap_or(0));
    }
    if end <= now {
        let ended = timestamp(current.validity.not_after.seconds());
        return Err(unusable(format!(
            "the certificate expired {ended}, and this box's clock says {}",
            timestamp(now)
        )));
    }
    Ok(CachedCredential { credential: current.pair.into(), until: Some(end) })
}

/// How many seconds the box's clock is ahead of the cluster's, if a running daemon knows.
fn clock_offset(state_dir: &Path) -> Option<i64> {
    let (daemon, progress) = (control::connect(state_dir).ok()??, ProgressSender::discard());
    let status = daemon.request::<StatusReport>(&Request::Status { wait: false }, &progress);
    smol::block_on(with_timeout(limits::CONTROL_TIMEOUT, status))?.ok()?.clock_offset_seconds
}

/// The ExecCredential version that the client asked for, which is the only one that it accepts.
fn api_version() -> String {
    let asked = ExecCredential::parse(std::env::var("KUBERNETES_EXEC_INFO").unwrap_or_default().as_bytes())
        .api_version;
    if asked.is_empty() { "client.authentication.k8s.io/v1".to_owned() } else { asked }
}
