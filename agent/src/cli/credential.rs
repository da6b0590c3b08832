//! `keylet credential`

use keylet_core::limits;
use keylet_core::time::WallTime;
use keylet_kube::calendar::timestamp;
use keylet_kube::clock::{local_time, with_timeout};
use keylet_kube::exec_plugin::{self, CachedCredential};
use keylet_kube::kubeconfig::{AuthInfo, KubeconfigSource};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{self, Value};
use keylet_platform::disk::RealDisk;
use zeroize::Zeroizing;

use super::{Common, SourceArgs, print};
use crate::daemon::requests::{Note, Request};
use crate::daemon::{self, control};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let CachedCredential { credential, until } = match args.source.source(common)? {
        Some(source) => {
            let lease = match read_whole(&source)? {
                AuthInfo { plugin: None, credential, .. } => CachedCredential { credential, until: None },
                login => smol::block_on(exec_plugin::obtain(&login))?,
            };
            CachedCredential {
                until: lease.until.into_iter().chain(lease.credential.ends_at()).min(),
                ..lease
            }
        }
        None => own(common)?,
    };
    let now = local_time().wall;
    let end = until.map(|until| WallTime::from_seconds(until) - limits::CREDENTIAL_MARGIN);
    let expiry = end.into_iter().fold(now + limits::CREDENTIAL_LEASE, WallTime::min).max(now);
    let mut status = exec_plugin::credential_node(&credential);
    status.set("expirationTimestamp", timestamp(expiry.seconds()).into());
    let reply = Value::map([
        ("kind", "ExecCredential".into()),
        ("apiVersion", api_version().into()),
        ("status", status),
    ]);
    print(&Zeroizing::new(reply.to_line()))
}

/// This process has no last good to keep, so it waits a moment for a writer to finish.
fn read_whole(source: &KubeconfigSource) -> Result<AuthInfo, Problem> {
    let deadline = local_time().boot + limits::CREDENTIAL_PATIENCE;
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
fn own(common: &Common) -> Result<CachedCredential, Problem> {
    let (settings, state_dir) = (common.settings().unwrap_or_default(), common.state_dir()?);
    state_dir.enter()?;
    let unusable = |cause: String| Problem::new(Reason::TokenNeeded, cause, "see `keylet status`");
    let current = state_dir.store()?.load()?.current;
    let current =
        current.ok_or_else(|| unusable(format!("there is no identity in {}", state_dir.dir.display())))?;
    if let Some(refusal) = daemon::hardware_refusal(&current, settings.on_hardware_change) {
        return Err(refusal);
    }
    let (now, mut end) = (local_time().wall.seconds(), current.validity.not_after.seconds());
    if end <= now {
        // The clock may be ahead, and a running daemon knows by how much.
        let status = control::connect(&state_dir.dir).and_then(|daemon| {
            smol::block_on(with_timeout(
                limits::CONTROL_TIMEOUT,
                daemon.ask(&Request::Status { wait: false }, &Note::channel().0),
            ))?
            .ok()
        });
        end = end.saturating_add(
            status.and_then(|status| status.get("clockOffsetSeconds").integer()).unwrap_or(0),
        );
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

/// A client accepts only the version that it asked for.
fn api_version() -> String {
    let asked = std::env::var("KUBERNETES_EXEC_INFO").ok().and_then(|info| yaml::parse(info.as_bytes()).ok());
    asked
        .as_ref()
        .and_then(|info| info.text_at("apiVersion"))
        .unwrap_or("client.authentication.k8s.io/v1")
        .to_owned()
}
