//! Sending one request of a renewal to each of the cluster's endpoints in turn, until one answers.

use std::time::Duration;

use keylet_core::max_lifetime::MaxLifetime;
use keylet_core::protocol::{Auth, Failure};
use keylet_kube::api::csr::{self, Progress};
use keylet_kube::api::{ApiError, Client, cluster_info};
use keylet_kube::credential::Credential;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{CertificateSpec, PrivateKey, RecoveryClaim, RecoveryProof};
use keylet_kube::problem::Problem;
use keylet_kube::transport::{ClusterMatch, Dialer, Endpoint};

use super::config::ManagerConfig;
use super::problems;

/// The connection that the steps of one renewal share, and the endpoint that it leads to.
#[derive(Default)]
pub(super) struct Session {
    /// The endpoint that answered last. It is tried first.
    endpoint: Option<Endpoint>,
    client: Option<(Auth, Client)>,
    /// The resourceVersion at which the CSR was created a moment ago, for the watch to start from.
    created_version: Option<String>,
}

/// The endpoints that a request may go to, and the means to reach them.
#[derive(Clone, Copy)]
pub(super) struct Servers<'a> {
    pub dialer: &'a Dialer,
    pub config: &'a ManagerConfig,
    /// The endpoint that last accepted the certificate.
    pub active: Option<&'a Endpoint>,
}

/// One request to an API server.
pub(super) enum Call<'a> {
    /// Any request at all, for the `Date` of its reply.
    LearnTime,
    /// Succeeds if the server takes the credential for `user`, or for anyone where that is empty.
    Authenticate {
        user: &'a str,
    },
    CreateCsr {
        name: &'a str,
        pem: String,
        key: &'a PrivateKey,
        recovery_key: Option<&'a PrivateKey>,
        max_lifetime: &'a Observable<MaxLifetime>,
    },
    GetCsr {
        name: &'a str,
    },
    WatchCsr {
        name: &'a str,
        approved: bool,
        span: Duration,
    },
}

/// The result of a [`Call`] that some endpoint answered.
pub(super) struct Reply {
    /// Where the CSR stands, for a call that is about one.
    pub csr: Option<Progress>,
    /// What was wrong with the endpoints that were tried before, if any was.
    pub earlier_problem: Option<Problem>,
}

/// Why an action failed: the kind of failure for the core, and the problem for the operator.
pub(super) struct ActionError {
    pub failure: Failure,
    pub problem: Problem,
}

impl Session {
    /// The endpoint that answered last.
    pub fn endpoint(&self) -> Option<&Endpoint> {
        self.endpoint.as_ref()
    }

    /// The credential of the open connection, if that is the one that `auth` stands for.
    pub fn credential(&self, auth: Auth) -> Option<&Credential> {
        self.client.as_ref().filter(|(kept, _)| *kept == auth).map(|(_, client)| &client.credential)
    }

    /// Closes the connection, and remembers its endpoint.
    pub fn disconnect(&mut self) {
        (self.client, self.created_version) = (None, None);
    }

    /// Makes `call` at each endpoint in turn. If none answers, the error is the one that explains most.
    ///
    /// `auth` is `None` for a certificate that is being proven, which never shares a connection.
    pub async fn send(
        &mut self,
        servers: Servers<'_>,
        auth: Option<Auth>,
        credential: &Credential,
        call: &Call<'_>,
    ) -> Result<Reply, ActionError> {
        let (config, last) = (servers.config, self.endpoint.take());
        let others = config.endpoints.iter().filter(|endpoint| Some(*endpoint) != last.as_ref());
        let fallback = config.fallback(auth);
        let is_allowed =
            |endpoint: &&Endpoint| fallback.is_none_or(|fallback| fallback.endpoints.contains(endpoint));
        let (mut reported, mut failed): (Option<ActionError>, Vec<&Endpoint>) = (None, Vec::new());
        for endpoint in last.iter().chain(others).filter(is_allowed) {
            // Other CAs help only where verification failed. Another TLS name may, since a balancer routes by it.
            if failed.iter().any(|failed| failed.trusting(endpoint.trust.clone()) == *endpoint) {
                continue;
            }
            let mut client = match self.client.take() {
                Some((kept, client)) if Some(kept) == auth && client.endpoint == *endpoint => client,
                _ => Client::new(servers.dialer, endpoint.clone(), credential.clone()),
            };
            let result = self.call(&mut client, call, &config.spec).await;
            // These two are answers about the CSR, which every server of the cluster would give.
            let is_answer = result.as_ref().err().is_none_or(|error| {
                error.is_status(409) || (error.is_status(404) && matches!(call, Call::GetCsr { .. }))
            });
            if is_answer {
                (self.endpoint, self.client) = (Some(endpoint.clone()), auth.map(|auth| (auth, client)));
            }
            let cause = match result {
                Ok(csr) => return Ok(Reply { csr, earlier_problem: reported.map(|error| error.problem) }),
                Err(cause) => cause,
            };
            let problem = problems::failed_request(&cause, endpoint, auth, config);
            let error = ActionError { failure: cause.failure(), problem };
            // The active endpoint's refusal is final. Another endpoint's may be that server's own fault.
            if is_answer || (!error.failure.is_worth_another_server() && servers.active == Some(endpoint)) {
                return Err(error);
            }
            if !cause.is_untrusted() && !cause.is_proxy_untrusted() {
                failed.push(endpoint);
            }
            // The bootstrap kubeconfig may name a different cluster. That cluster's 401s are ignored, so that an
            // outage of the box's own cluster cannot make it enrol there.
            let is_other_cluster = auth == Some(Auth::Own)
                && servers
                    .active
                    .is_some_and(|own| own.compare_cluster(endpoint, &[]) == ClusterMatch::Different);
            // A server that answered explains more than one that could not be reached.
            let has_answered = error.failure != Failure::Network && !is_other_cluster;
            if reported.as_ref().is_none_or(|earlier| earlier.failure == Failure::Network && has_answered) {
                reported = Some(error);
            }
        }
        Err(reported
            .unwrap_or_else(|| ActionError { failure: Failure::Network, problem: problems::no_server() }))
    }

    async fn call(
        &mut self,
        client: &mut Client,
        call: &Call<'_>,
        spec: &CertificateSpec,
    ) -> Result<Option<Progress>, ApiError> {
        let created_version = self.created_version.take();
        match *call {
            Call::LearnTime => match client.authenticate("").await {
                Ok(()) | Err(ApiError::Status { code: 401 | 403, .. }) => Ok(None),
                Err(error) => Err(error),
            },
            Call::Authenticate { user } => client.authenticate(user).await.map(|()| None),
            Call::GetCsr { name } => Ok(Some(csr::get(client, name).await?.progress)),
            Call::CreateCsr { name, ref pem, key, recovery_key, max_lifetime } => {
                let mut spec = spec.clone();
                if spec.is_signed_by_kubernetes() {
                    // A box that needs a token is new here, or has been away. The reply also has the cluster's
                    // time, which a recovery proof needs.
                    if client.credential.pair.is_none() || max_lifetime.get() == MaxLifetime::Unknown {
                        max_lifetime.set(read_max_lifetime(client).await?);
                    }
                    spec.expiration_seconds = max_lifetime.get().cap(spec.expiration_seconds);
                }
                let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key: key.pin() };
                let now = client.clock().now().cluster.seconds();
                let proof = recovery_key.and_then(|own| RecoveryProof::sign(own, claim, now).ok());
                let created = csr::create(client, name, &spec, pem, proof.as_ref()).await?;
                self.created_version = Some(created.version).filter(|version| !version.is_empty());
                Ok(Some(created.progress))
            }
            Call::WatchCsr { name, approved, span } => {
                let known = if approved { Progress::Approved } else { Progress::Pending };
                csr::watch(client, name, created_version.as_deref(), known, span).await.map(Some)
            }
        }
    }
}

/// Reads the cluster's limit on certificates. Where it cannot be read there is taken to be none, and the approver decides.
async fn read_max_lifetime(client: &mut Client) -> Result<MaxLifetime, ApiError> {
    match cluster_info::trust_bundle(client).await {
        Err(ApiError::Status { code: 400 | 402..429, .. } | ApiError::Json(_)) => Ok(MaxLifetime::Unlimited),
        read => Ok(read?.max_lifetime),
    }
}
