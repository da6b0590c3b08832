//! Discovery: learning the cluster's CAs from a server that is not yet trusted. No credential is sent.

use std::path::Path;

use keylet_core::limits;
use keylet_kube::api::{ApiError, Client, cluster_info};
use keylet_kube::credential::Credential;
use keylet_kube::kubeconfig::{Kubeconfig, KubeconfigError};
use keylet_kube::pki::{BootstrapToken, CaBundle, KeyPin, sha256};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint, Trust};
use keylet_platform::disk::RealDisk;

use super::portal::unless_portal;
use super::retry::{AttemptError, retry_with_progress};
use crate::progress::ProgressSender;

const FRESH_LINE: &str = "get a fresh line with `kubeadm token create --print-join-command`";

/// What the operator gave to `join` by which the right cluster's CAs are recognized.
pub enum TrustProof<'a> {
    /// As in kubeadm: the token has signed `cluster-info`, and a CA matches one of the pins, if there are any.
    Signed { token: &'a BootstrapToken, pins: &'a [KeyPin] },
    /// A CA matches one of the pins. This is for a service-account token, which signs nothing.
    Pinned { pins: &'a [KeyPin] },
    /// The hash in a k3s token.
    K3s { hash: [u8; 32] },
}

#[derive(Debug, thiserror::Error)]
enum DiscoveryError {
    #[error(
        "cluster-info has no signature for the token {0}: it is unknown or expired, or was made a moment ago"
    )]
    Unsigned(String),
    #[error(
        "the signature of cluster-info does not match the token {0}: its secret is wrong, or this is not its cluster"
    )]
    WrongSignature(String),
    #[error("no CA of the cluster matches the pin; its CAs have {0}")]
    PinMismatch(String),
    #[error("the server's CA does not match the hash in the k3s token")]
    HashMismatch,
    #[error("the server gave other CAs once it was verified than before")]
    Changed,
    #[error("the cluster does not publish {0} to anonymous callers: {1}")]
    Unpublished(&'static str, ApiError),
    #[error("what the cluster publishes cannot be used: {0}")]
    Unusable(String),
}

/// Fetches and verifies the CAs of the cluster at `endpoint`, whose own `trust` is ignored.
pub async fn discover(
    dialer: &Dialer,
    endpoint: &Endpoint,
    proof: &TrustProof<'_>,
    progress: &ProgressSender,
) -> Result<CaBundle, Problem> {
    progress.step(format!("fetching the cluster's CA from {}", endpoint.server));
    let mut unverified = Client::new(dialer, endpoint.trusting(Trust::SkipVerify), Credential::default());
    let mut mismatches = 0;
    let found = retry_with_progress(&dialer.clock, progress, async || {
        let mut has_seen_cas = false;
        let checked = async {
            let published = fetch(&mut unverified, proof).await?;
            let checked = proof.check(&published);
            has_seen_cas = !matches!(checked, Err(DiscoveryError::Unusable(_)));
            let (bundle, vouched_for) = checked?;
            let vouched_for = vouched_for.with_intermediates_from(&bundle);
            // Only the CAs that the operator vouched for may vouch for the rest of the bundle.
            let mut verified =
                Client::new(dialer, endpoint.trusting(Trust::Roots(vouched_for)), Credential::default());
            if fetch(&mut verified, proof).await? != published {
                return Err(FetchError::Discovery(DiscoveryError::Changed));
            }
            Ok(bundle)
        };
        let stop = match checked.await {
            Ok(bundle) => return Ok(bundle),
            Err(stop) => stop,
        };
        let is_from_cluster =
            has_seen_cas || matches!(stop, FetchError::Discovery(DiscoveryError::WrongSignature(_)));
        let error = match stop {
            FetchError::Api(error) => AttemptError::of(&error, endpoint),
            FetchError::Discovery(error @ DiscoveryError::Unsigned(_)) => {
                AttemptError::Transient(error.into(), None)
            }
            // After an edit of cluster-info, its signatures lag by some milliseconds.
            FetchError::Discovery(DiscoveryError::WrongSignature(_) | DiscoveryError::Changed)
                if mismatches < 2 =>
            {
                mismatches += 1;
                AttemptError::Silent
            }
            FetchError::Discovery(error) => AttemptError::Final(error.into()),
        };
        Err(if is_from_cluster { error } else { unless_portal(dialer, endpoint, error).await })
    });
    let bundle = found.await?;
    progress.step(match proof {
        TrustProof::Signed { pins: [], .. } => "the token's signature holds; the CA is not pinned".to_owned(),
        TrustProof::Signed { .. } => {
            "the token's signature and the CA pin hold, and the server is verified".to_owned()
        }
        TrustProof::Pinned { .. } => "the CA pin holds, and the server is verified".to_owned(),
        TrustProof::K3s { .. } => "the CA matches the token's hash, and the server is verified".to_owned(),
    });
    Ok(bundle)
}

/// Fetches the kubeconfig at `path` from `host`, and returns the server and the CAs that it names.
pub async fn fetch_discovery_file(
    dialer: &Dialer,
    host: &Endpoint,
    path: &str,
    progress: &ProgressSender,
) -> Result<Endpoint, Problem> {
    progress.step(format!("fetching the discovery file from {}", host.server));
    let mut client = Client::new(dialer, host.clone(), Credential::default());
    let fetched = retry_with_progress(&dialer.clock, progress, async || {
        match client.get_bytes(path, limits::DISCOVERY_BYTES).await {
            Err(error @ ApiError::Status { code: 300..=428, .. }) => {
                let cause = format_args!("cannot fetch the discovery file from {}: {error}", host.server);
                Err(AttemptError::Final(Problem::new(
                    Reason::BadReply,
                    cause,
                    "check its URL; redirects are not followed",
                )))
            }
            result => result.map_err(|error| AttemptError::of(&error, host)),
        }
    });
    Ok(read_published("the discovery file", &fetched.await?, |config| config.published_endpoint())?)
}

enum FetchError {
    Api(ApiError),
    Discovery(DiscoveryError),
}

impl From<DiscoveryError> for FetchError {
    fn from(error: DiscoveryError) -> Self {
        Self::Discovery(error)
    }
}

/// What the cluster publishes: a kubeconfig, which a bootstrap token must have signed, or k3s's PEM bundle.
async fn fetch(client: &mut Client, proof: &TrustProof<'_>) -> Result<Vec<u8>, FetchError> {
    let stop = |what, error| match error {
        ApiError::Status { code: 401 | 403 | 404, .. } => {
            FetchError::Discovery(DiscoveryError::Unpublished(what, error))
        }
        error => FetchError::Api(error),
    };
    let signer = match proof {
        TrustProof::Signed { token, .. } => Some(*token),
        TrustProof::Pinned { .. } => None,
        TrustProof::K3s { .. } => {
            let bundle = client.get_bytes("/cacerts", limits::DISCOVERY_BYTES).await;
            return bundle.map_err(|error| stop("/cacerts", error));
        }
    };
    let info = cluster_info::get(client, signer.map_or("", BootstrapToken::id))
        .await
        .map_err(|error| stop("cluster-info", error))?;
    let kubeconfig = info
        .kubeconfig
        .ok_or_else(|| DiscoveryError::Unusable("cluster-info has no kubeconfig".to_owned()))?;
    let Some(token) = signer else { return Ok(kubeconfig.into_bytes()) };
    let signature = info.signature.ok_or_else(|| DiscoveryError::Unsigned(token.id().to_owned()))?;
    if !token.has_signed(&kubeconfig, &signature) {
        return Err(DiscoveryError::WrongSignature(token.id().to_owned()).into());
    }
    Ok(kubeconfig.into_bytes())
}

impl TrustProof<'_> {
    /// The whole bundle, and those of its CAs that this vouches for.
    fn check(&self, published: &[u8]) -> Result<(CaBundle, CaBundle), DiscoveryError> {
        match self {
            Self::Signed { pins, .. } | Self::Pinned { pins } => {
                let takes_any = matches!(self, Self::Signed { pins: [], .. });
                let bundle = read_published("cluster-info", published, |config| config.published_ca());
                let bundle = bundle.map_err(|error| DiscoveryError::Unusable(error.to_string()))?;
                let pinned = bundle.only(|ca| takes_any || pins.contains(&ca.pin)).ok_or_else(|| {
                    let found: Vec<_> = bundle.certificates().iter().map(|ca| ca.pin.to_string()).collect();
                    DiscoveryError::PinMismatch(found.join(", "))
                })?;
                Ok((bundle, pinned))
            }
            // k3s hashes the file if it has one certificate, and else the root's DER.
            Self::K3s { hash } => {
                let bundle = CaBundle::from_pem(published)
                    .map_err(|error| DiscoveryError::Unusable(error.to_string()))?;
                let is_whole = sha256(published) == *hash;
                let hashed = bundle.only(|ca| is_whole || (ca.is_self_issued && sha256(&ca.der) == *hash));
                Ok((bundle, hashed.ok_or(DiscoveryError::HashMismatch)?))
            }
        }
    }
}

fn read_published<T>(
    name: &str,
    bytes: &[u8],
    take: fn(&Kubeconfig) -> Result<T, KubeconfigError>,
) -> Result<T, KubeconfigError> {
    take(&Kubeconfig::parse(Path::new(name), bytes, &RealDisk, &mut Vec::new())?)
}

impl From<DiscoveryError> for Problem {
    fn from(error: DiscoveryError) -> Self {
        let (reason, remedy) = match error {
            DiscoveryError::Unsigned(_) => (
                Reason::TokenRejected,
                format!(
                    "{FRESH_LINE}; if the cluster does not sign cluster-info, give its CA with --ca-file"
                ),
            ),
            DiscoveryError::WrongSignature(_) => {
                (Reason::TokenRejected, format!("check the token and the address, or {FRESH_LINE}"))
            }
            DiscoveryError::PinMismatch(_) | DiscoveryError::Changed => (
                Reason::ServerUntrusted,
                format!(
                    "check the address, and do not copy a pin from a server that may be false: {FRESH_LINE}"
                ),
            ),
            DiscoveryError::HashMismatch => (
                Reason::ServerUntrusted,
                "check the address, or make a fresh token with `k3s token create`".to_owned(),
            ),
            DiscoveryError::Unpublished("/cacerts", _) => (
                Reason::BadReply,
                "check the address, or give the cluster's CA with --ca-file; RKE2 needs that, since its API \
                 server's port has no /cacerts"
                    .to_owned(),
            ),
            DiscoveryError::Unpublished(..) | DiscoveryError::Unusable(_) => {
                (Reason::BadReply, "check the address, or give the cluster's CA with --ca-file".to_owned())
            }
        };
        Self::new(reason, error, remedy)
    }
}
