//! Keeping one service-account token fresh in its file. While that fails, the file stays as it is.

use std::convert::Infallible;
use std::io;
use std::os::unix::fs::MetadataExt;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_core::schedule::token_renewal;
use keylet_core::time::ClusterTime;
use keylet_kube::api::{Client, token_request};
use keylet_kube::clock::{seed, sleep_until};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Dialer};
use keylet_kube::yaml;
use keylet_platform::account;
use keylet_platform::disk::{self, Disk, RealDisk};
use smol::future::FutureExt;

use crate::daemon::board::SharedStatus;
use crate::settings::TokenFile;

pub async fn keep(wanted: TokenFile, board: &SharedStatus, dialer: Dialer) -> Infallible {
    let (complaint, clock) = (board.complaints.register(), &board.clock);
    let target = wanted.clone();
    let stored = smol::unblock(move || {
        RealDisk
            .read(&target.file, limits::TOKEN_BYTES)
            .ok()
            .map(zeroize::Zeroizing::new)
            .filter(|_| is_in_place(&target))
    });
    let (stored, own) = (stored.await, board.wait_for(|report| report.current).await);
    // A restart asks for nothing while the token in the file is the right one. One from before the box's
    // certificate may be of another cluster.
    let stored = stored.and_then(|bytes| term_of(&bytes, &wanted));
    let mut renew_at = stored
        .filter(|(issued, _)| *issued + limits::RENEWAL_GAP >= own.validity.issued_at)
        .map(|(issued, end)| token_renewal(issued, end));
    let (mut backoff, mut ready_at) = (Backoff::new(limits::RETRY_FIRST, seed()), clock.now().boot);
    let (mut seen, mut seen_network, mut last, mut cluster) = ([None; 4], None, None, None);
    loop {
        let file = wanted.file.clone();
        if renew_at.is_some() && !smol::unblock(move || file.exists()).await {
            renew_at = None;
        }
        let access = asker(&wanted, board);
        if let Some(ClientConfig { endpoint, .. }) = &access {
            let former = cluster.replace(endpoint.clone());
            let has_left = |former| endpoint.compare_cluster(former, &[]) != ClusterMatch::Same;
            renew_at.take_if(|_| former.as_ref().is_some_and(has_left));
        }
        if std::mem::replace(&mut last, access.clone()) != access && complaint.is_set() {
            ready_at = clock.now().boot;
        }
        let due = access.as_ref().map(|_| renew_at.map_or(ready_at, |at| clock.now().when(at).max(ready_at)));
        if let Some(access) = access.filter(|_| due <= Some(clock.now().boot)) {
            let renewed = Box::pin(renew(&wanted, access, &dialer)).await;
            if let Ok(at) = renewed {
                renew_at = Some(at);
                backoff.reset();
            }
            // Each try costs a handshake on a metered link, so only the first minutes are hurried.
            let is_urgent = renew_at.is_some_and(|at| clock.now().cluster.since(at) < limits::RETRY_MAX);
            let cap = if is_urgent { limits::TOKEN_RETRY_MAX } else { limits::RETRY_MAX };
            ready_at = clock.now().boot
                + if renewed.is_ok() { limits::RENEWAL_GAP } else { backoff.next_delay(cap) };
            complaint.set(renewed.err());
            continue;
        }
        let network = async {
            board.network.changed(&mut seen_network).await;
            ready_at = ready_at.min(clock.now().boot + limits::RETRY_GAP);
        };
        board.any_change(&mut seen).or(network).or(sleep_until(due)).await;
    }
}

/// `None` while that identity is not to be had, which its own report explains.
fn asker(wanted: &TokenFile, board: &SharedStatus) -> Option<ClientConfig> {
    let own = board.report.get()?;
    let report = match &wanted.asker {
        Some(asker) => board.extras.get().into_iter().find(|(dir, _)| dir == asker)?.1,
        None => own.clone(),
    };
    let login = report.access(board.clock.now()).filter(|_| report.state.is_usable())?.login;
    Some(ClientConfig { endpoint: own.active_endpoint?, login })
}

async fn renew(wanted: &TokenFile, access: ClientConfig, dialer: &Dialer) -> Result<ClusterTime, Problem> {
    let failed = |cause: &dyn std::fmt::Display, remedy: &str| {
        let message = format_args!("cannot renew the token in {}: {cause}", wanted.file.display());
        Problem::new(Reason::TokenRequestFailed, message, remedy)
    };
    let asker =
        access.login.credential.pair.as_ref().and_then(|pair| Identity::held_by(&pair.leaf().subject));
    if asker.is_some_and(|asker| asker.kind == IdentityKind::Node) {
        return Err(failed(
            &"Kubernetes gives a node tokens only for its pods, whatever RBAC says",
            "name an app identity with `app`, or join this box as a device",
        ));
    }
    let unwritable = |error: io::Error| {
        failed(&error, "keylet's user must be able to write there, and be in the entry's group")
    };
    let target = wanted.clone();
    // First, so that no token is minted that cannot be kept.
    let group = smol::unblock(move || prepare(&target)).await.map_err(unwritable)?;
    let mut client = Client::new(dialer, access.endpoint, access.login.credential);
    let token = token_request::create(&mut client, &wanted.request).await.map_err(|error| {
        let problem = error.to_problem(&client.endpoint.server);
        let remedy = "check that the service account exists, that the asking identity may create \
                      serviceaccounts/token for it, and any admission policy";
        let is_refusal = [403, 404, 422].into_iter().any(|code| error.is_status(code));
        failed(&problem.message, if is_refusal { remedy } else { &problem.remedy })
    })?;
    let (issued, end) = term_of(token.expose().as_bytes(), wanted).ok_or_else(|| {
        failed(&"the reply is not the token that was asked for", "see the API server's logs")
    })?;
    let file = wanted.file.clone();
    smol::unblock(move || disk::replace_private_file(&file, token.expose().as_bytes(), group))
        .await
        .map_err(unwritable)?;
    Ok(token_renewal(issued, end))
}

/// Makes the directory, and returns the group's id.
fn prepare(wanted: &TokenFile) -> io::Result<Option<u32>> {
    let group = wanted.group.as_ref().map(|name| {
        let id = account::group_id(name).filter(|id| account::may_give_to(*id));
        id.ok_or_else(|| io::Error::other(format!("there is no group `{name}` that keylet's user is in")))
    });
    let (group, dir) = (group.transpose()?, disk::parent(&wanted.file));
    disk::ensure_dir(&RealDisk, dir, 0o755)?;
    disk::check_writable(dir).map(|()| group)
}

/// Whether the file is there, and open to the group that is wanted and no other.
fn is_in_place(wanted: &TokenFile) -> bool {
    wanted.file.metadata().is_ok_and(|found| match &wanted.group {
        Some(name) => found.mode() & 0o077 == 0o040 && account::group_id(name) == Some(found.gid()),
        None => found.mode() & 0o077 == 0,
    })
}

/// When `token` was issued and ends, if it is for the account and audiences that are wanted. Its signature is not our business.
fn term_of(token: &[u8], wanted: &TokenFile) -> Option<(ClusterTime, ClusterTime)> {
    let payload = BASE64_URL_SAFE_NO_PAD.decode(token.split(|byte| *byte == b'.').nth(1)?).ok()?;
    let claims = yaml::parse(&payload).ok()?;
    let time = |claim| Some(ClusterTime::from_seconds(claims.get(claim).integer()?.clamp(0, 1 << 40)));
    let audiences = claims.get("aud").items().iter().map(|audience| audience.text());
    let is_wanted = audiences.eq(wanted.request.audiences.iter().map(|audience| Some(audience.as_str())))
        && claims.text_at("sub")?
            == format!("system:serviceaccount:{}:{}", wanted.request.namespace, wanted.request.account);
    is_wanted.then_some((time("iat")?, time("exp")?))
}
