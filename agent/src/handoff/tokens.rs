//! Keeping one service-account token fresh in its file. While renewal fails, the file stays as it is.

use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_core::schedule::token_renewal;
use keylet_core::time::{BootTime, ClusterTime};
use keylet_kube::api::Client;
use keylet_kube::api::token_request::{self, TokenRequest};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::jwt::Claims;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::transport::ClusterMatch;
use keylet_kube::warnings::{WarningSlot, Warnings};
use keylet_platform::account;
use keylet_platform::disk::{self, Disk};
use smol::channel::{self, Sender};
use smol::future::FutureExt;
use zeroize::Zeroizing;

use super::hook::Hook;
use super::identity::requester;
use crate::manager::Trigger;
use crate::settings::{TokenFile, app_needed};
use crate::status::{SharedStatus, Topic};
use crate::system::System;

/// When a token was issued, and when it ends.
struct Lifetime {
    issued: ClusterTime,
    ends: ClusterTime,
}

/// Why a token was not renewed.
struct RenewError {
    problem: Problem,
    /// How the request failed, if it was the request that did.
    failure: Option<Failure>,
}

/// Keeps the token of one entry of `tokens`, for ever, and runs its hook. `request` is the entry's, on this box.
///
/// `check` is fired when the server may be down, so that the identity manager fails over.
pub async fn run(
    (entry, request): (&TokenFile, &TokenRequest),
    system: &System,
    status: &SharedStatus,
    check: &Trigger,
    warnings: &Warnings,
) -> Infallible {
    let (command, path, marker) = (entry.on_change.clone(), entry.file.clone(), entry.hook_marker());
    let (hook_due, due) = channel::bounded(1);
    let (disk, left) = (system.disk.clone(), marker.clone());
    if !command.is_empty() && system.unblock(move || disk.metadata(&left).is_ok()).await {
        let _ = hook_due.try_send(());
    }
    let hook = Hook { command, variable: "KEYLET_TOKEN_FILE", path, marker };
    let renewing = keep_fresh((entry, request), system, status, check, (warnings.register(), hook_due));
    renewing.or(hook.run(due, warnings.register(), system, &|_| {})).await
}

async fn keep_fresh(
    (entry, request): (&TokenFile, &TokenRequest),
    system: &System,
    status: &SharedStatus,
    check: &Trigger,
    (warning, hook_due): (Rc<WarningSlot>, Sender<()>),
) -> Infallible {
    let clock = system.clock();
    let mut renew_at = stored_renewal_time(entry, request, system, status).await;
    let mut retry = Retry::new(clock, limits::RETRY_FIRST, limits::RETRY_MAX);
    // However short a token's life, two are not requested in quick succession.
    let mut not_before = BootTime(0);
    let (mut changes, mut last_requester, mut last_endpoint) = (status.subscribe(Topic::ALL), None, None);
    loop {
        let (disk, file) = (system.disk.clone(), entry.file.clone());
        if renew_at.is_some()
            && system
                .unblock(move || {
                    disk.metadata(&file).is_err_and(|error| error.kind() != io::ErrorKind::TimedOut)
                })
                .await
        {
            renew_at = None;
        }
        let requester = requester(entry.requester_dir.as_deref(), system, status);
        if let Some(ClientConfig { endpoint, .. }) = &requester
            && let Some(former) = last_endpoint.replace(endpoint.clone())
            && former.compare_cluster(endpoint, &[]) != ClusterMatch::Same
        {
            renew_at = None;
        }
        if std::mem::replace(&mut last_requester, requester.clone()) != requester {
            retry.retry_within(Duration::ZERO);
        }
        let (now, earliest) = (clock.now(), retry.due().unwrap_or(not_before));
        let due = requester.as_ref().map(|_| renew_at.map_or(earliest, |at| now.when(at).max(earliest)));
        let Some(requester) = requester.filter(|_| due <= Some(now.boot)) else {
            let changed = async {
                if changes.next().await == Topic::Network {
                    retry.retry_within(limits::RETRY_MIN);
                }
            };
            changed.or(clock.sleep_until(due)).await;
            continue;
        };
        match Box::pin(renew(entry, request, requester, system)).await {
            Ok(lifetime) => {
                renew_at = Some(token_renewal(lifetime.issued, lifetime.ends));
                not_before = clock.now().boot + limits::RENEWAL_GAP;
                retry.succeeded();
                warning.set(None);
                if !entry.on_change.is_empty() {
                    let _ = hook_due.try_send(());
                }
            }
            Err(error) => {
                // Each attempt costs a handshake on a metered link, so only the first minutes have quick retries.
                let is_urgent = renew_at.is_some_and(|at| clock.now().cluster.since(at) < limits::RETRY_MAX);
                retry.set_max_delay(if is_urgent { limits::TOKEN_RETRY_MAX } else { limits::RETRY_MAX });
                retry.failed(error.failure.and_then(Failure::retry_after));
                if error.failure.is_some_and(Failure::is_worth_another_server) {
                    check.fire();
                }
                warning.set(Some(error.problem));
            }
        }
    }
}

/// When to renew the token that is in the file at start, if it is the right one. A restart then requests nothing.
async fn stored_renewal_time(
    entry: &TokenFile,
    request: &TokenRequest,
    system: &System,
    status: &SharedStatus,
) -> Option<ClusterTime> {
    let (disk, wanted, request) = (system.disk.clone(), entry.clone(), request.clone());
    let stored = system.unblock(move || {
        let token = Zeroizing::new(disk.read(&wanted.file, limits::TOKEN_BYTES).ok()?);
        lifetime_of(&token, &request).filter(|_| has_right_permissions(&*disk, &wanted))
    });
    let (stored, certificate) = (stored.await, status.wait_for(|own| own.current.clone()).await);
    // A token from before the box's certificate may be of another cluster.
    let stored =
        stored.filter(|token| token.issued + limits::RENEWAL_GAP >= certificate.validity.issued_at)?;
    Some(token_renewal(stored.issued, stored.ends))
}

async fn renew(
    entry: &TokenFile,
    request: &TokenRequest,
    requester: ClientConfig,
    system: &System,
) -> Result<Lifetime, RenewError> {
    let failed = |cause: &dyn std::fmt::Display, remedy: &str| {
        let message = format_args!("cannot renew the token in {}: {cause}", entry.file.display());
        RenewError { problem: Problem::new(Reason::TokenRequestFailed, message, remedy), failure: None }
    };
    let identity =
        requester.login.credential.pair.as_ref().and_then(|pair| Identity::held_by(&pair.leaf().subject));
    if identity.is_some_and(|identity| identity.kind == IdentityKind::Node) {
        return Err(RenewError { problem: app_needed(&entry.file), failure: None });
    }
    let unwritable = |error: io::Error| {
        failed(&error, "keylet's user must be able to write there, and be in the entry's group")
    };
    // This comes first, so that no token is minted that cannot be kept.
    let (disk, wanted) = (system.disk.clone(), entry.clone());
    let group = system.unblock(move || prepare_directory(&*disk, &wanted)).await.map_err(unwritable)?;
    let mut client = Client::new(&system.dialer, requester.endpoint, requester.login.credential);
    let token = token_request::create(&mut client, request).await.map_err(|error| {
        let problem = error.to_problem(&client.endpoint.server);
        let remedy = "check that the service account exists, that the asking identity may create \
                      serviceaccounts/token for it, and any admission policy";
        let is_refusal = [403, 404, 422].into_iter().any(|code| error.is_status(code));
        let remedy = if is_refusal { remedy } else { &problem.remedy };
        RenewError { failure: Some(error.failure()), ..failed(&problem.message, remedy) }
    })?;
    let lifetime = lifetime_of(token.expose().as_bytes(), request).ok_or_else(|| {
        failed(&"the reply is not the token that was asked for", "see the API server's logs")
    })?;
    let (disk, entry) = (system.disk.clone(), entry.clone());
    let written = system.unblock(move || {
        if !entry.on_change.is_empty() {
            disk::replace_file(&*disk, &entry.hook_marker(), &[], 0o600)?;
        }
        disk::replace_private_file(&*disk, &entry.file, token.expose().as_bytes(), group)
    });
    written.await.map_err(unwritable)?;
    Ok(lifetime)
}

/// Makes the file's directory and checks that it can be written. Returns the id of the entry's group.
fn prepare_directory(disk: &dyn Disk, entry: &TokenFile) -> io::Result<Option<u32>> {
    let group = entry.group.as_ref().map(|name| {
        let id = account::group_id(name).filter(|id| account::may_chown_to_group(*id));
        id.ok_or_else(|| io::Error::other(format!("there is no group `{name}` that keylet's user is in")))
    });
    let (group, dir) = (group.transpose()?, disk::parent(&entry.file));
    disk::ensure_dir(disk, dir, 0o755)?;
    disk.check_writable(dir).map(|()| group)
}

/// Whether the file can be read by the entry's group, and by no other.
fn has_right_permissions(disk: &dyn Disk, entry: &TokenFile) -> bool {
    disk.metadata(&entry.file).is_ok_and(|file| match &entry.group {
        Some(name) => file.mode & 0o077 == 0o040 && account::group_id(name) == Some(file.group),
        None => file.mode & 0o077 == 0,
    })
}

/// The lifetime of `token`, if it is for the account and audiences of `request`. Its signature is not checked.
fn lifetime_of(token: &[u8], request: &TokenRequest) -> Option<Lifetime> {
    let claims = Claims::of(token)?;
    let time = |seconds: i64| ClusterTime::from_seconds(seconds.clamp(0, 1 << 40));
    let is_requested = claims.audiences == request.audiences
        && claims.subject? == format!("system:serviceaccount:{}:{}", request.namespace, request.account);
    is_requested.then_some(Lifetime { issued: time(claims.issued_at?), ends: time(claims.expires_at?) })
}
