//! Discovery: learning the cluster's CAs from a server that is not yet trusted. No credential is sent.

use std::path::Path;

use keylet_core::limits;
use keylet_kube::api::{ApiError, Client, cluster_info, links};
use keylet_kube::credential::Credential;
use keylet_kube::kubeconfig::{Kubeconfig, KubeconfigError};
use keylet_kube::pki::{BootstrapToken, CaBundle, Certificate, KeyPin, sha256};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint, Trust};
use keylet_platform::disk::RealDisk;

use super::portal::unless_portal;
use super::retry::{AttemptError, retry_with_progress};
use crate::progress::ProgressSender;

const FRESH_LINE: &str =
    "get a fresh line from the `keylet token create` or `kubeadm token create` that printed this one";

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
            let bundle = proof.read(&published)?;
            has_seen_cas = true;
            // Only the CAs that the operator vouched for may vouch for the rest of the bundle.
            let mut cas =
                proof.vouches_for(&bundle, &published).map(|cas| cas.with_intermediates_from(&bundle));
            let mut may_follow_links = true;
            loop {
                let error = match cas {
                    None => proof.mismatch(&bundle).into(),
                    Some(cas) => {
                        let verified = endpoint.trusting(Trust::Roots(cas));
                        match confirm(dialer, verified, proof, (&published, &bundle)).await {
                            Ok(()) => return Ok(bundle),
                            Err(FetchError::Api(error)) if error.may_need_other_ca() => {
                                FetchError::Api(error)
                            }
                            Err(error) => return Err(error),
                        }
                    }
                };
                if !std::mem::take(&mut may_follow_links) {
                    return Err(error);
                }
                let ca = Box::pin(linked_ca(dialer, endpoint, proof, &bundle)).await.ok_or(error)?;
                progress.step(format!("a link certificate leads to the CA {}", ca.pin));
                cas = Some(ca.into());
            }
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

/// Verifies the server with the CAs of `endpoint`. If `bundle` has further CAs, the server must then publish it again.
async fn confirm(
    dialer: &Dialer,
    endpoint: Endpoint,
    proof: &TrustProof<'_>,
    (published, bundle): (&[u8], &CaBundle),
) -> Result<(), FetchError> {
    let is_all_vouched_for = proof.vouches_for(bundle, published).as_ref() == Some(bundle);
    let connection = dialer.dial(&endpoint, None).await.map_err(|error| FetchError::Api(error.into()))?;
    let mut client = Client::anonymous_over(connection, dialer, endpoint);
    if !is_all_vouched_for && fetch(&mut client, proof).await? != published {
        return Err(DiscoveryError::Changed.into());
    }
    client.release();
    Ok(())
}

/// The server's CA, if link certificates lead to it from an earlier CA that `proof` vouches for.
async fn linked_ca(
    dialer: &Dialer,
    endpoint: &Endpoint,
    proof: &TrustProof<'_>,
    published: &CaBundle,
) -> Option<Certificate> {
    let served = links::fetch(dialer, &endpoint.trusting(Trust::SkipVerify)).await.ok()?;
    let all = CaBundle::new([served.links.certificates(), published.certificates()].concat())?;
    let earlier = endpoint.trusting(Trust::Roots(proof.vouches_for(&all, &[])?));
    Some(served.follow(dialer, &earlier, &[]).await?.1.ca)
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
    /// The CAs in what [`fetch`] has returned.
    fn read(&self, published: &[u8]) -> Result<CaBundle, DiscoveryError> {
        let bundle = match self {
            Self::K3s { .. } => CaBundle::from_pem(published).map_err(|error| error.to_string()),
            _ => read_published("cluster-info", published, |config| config.published_ca())
                .map_err(|error| error.to_string()),
        };
        bundle.map_err(DiscoveryError::Unusable)
    }

    /// Those CAs of `bundle` that this vouches for. `file` is what the bundle was read from.
    fn vouches_for(&self, bundle: &CaBundle, file: &[u8]) -> Option<CaBundle> {
        bundle.only(|ca| match self {
            Self::Signed { pins: [], .. } => true,
            Self::Signed { pins, .. } | Self::Pinned { pins } => pins.contains(&ca.pin),
            // k3s hashes the file if it has one certificate, and else the root's DER.
            Self::K3s { hash } => {
                let own_file = CaBundle::from(ca.clone()).to_pem();
                (!file.is_empty() && sha256(file) == *hash)
                    || sha256(own_file.as_bytes()) == *hash
                    || (ca.is_self_issued && sha256(&ca.der) == *hash)
            }
        })
    }

    /// The error for a `bundle` of which this vouches for no CA.
    fn mismatch(&self, bundle: &CaBundle) -> DiscoveryError {
        let found: Vec<_> = bundle.certificates().iter().map(|ca| ca.pin.to_string()).collect();
        match self {
            Self::K3s { .. } => DiscoveryError::HashMismatch,
            _ => DiscoveryError::PinMismatch(found.join(", ")),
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
