//! Sending one request of a renewal to each of the cluster's endpoints in turn, until one answers.

use std::time::Duration;

use keylet_core::limits;
use keylet_core::max_lifetime::MaxLifetime;
use keylet_core::protocol::{Auth, Failure};
use keylet_kube::api::csr::{self, NewCsr, Progress};
use keylet_kube::api::{ApiError, Client, cluster_info};
use keylet_kube::credential::Credential;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{KeyPin, PrivateKey, RecoveryClaim, RecoveryProof, TpmChallenge};
use keylet_kube::problem::Problem;
use keylet_kube::transport::{ClusterMatch, Dialer, Endpoint};

use super::config::ManagerConfig;
use super::problems;

/// The connection that the steps of one renewal share, and the endpoint that it leads to.
#[derive(Default)]
pub(super) struct Session {
    /// The endpoint that answered last. It is tried first.
    endpoint: Option<Endpoint>,
    /// With the `auth` that [`Session::send`] was given.
    client: Option<(Option<Auth>, Client)>,
    /// The resourceVersion at which the CSR was created a moment ago, for the watch to start from.
    pub created_version: Option<String>,
    /// How long the request that created it took.
    pub create_time: Duration,
    /// The challenge that was answered last.
    pub answered: Option<Box<TpmChallenge>>,
    /// If the last request failed: the endpoints at which another CA might have verified the server.
    pub unverified: Vec<Endpoint>,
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
        csr: &'a NewCsr,
        key: KeyPin,
        recovery_key: Option<&'a PrivateKey>,
        max_lifetime: &'a Observable<MaxLifetime>,
    },
    GetCsr {
        name: &'a str,
    },
    WatchCsr {
        name: &'a str,
        /// The watch ends when the CSR has moved on from this.
        known: Progress,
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
        self.client.as_ref().filter(|(kept, _)| *kept == Some(auth)).map(|(_, client)| &client.credential)
    }

    /// Gives the connection up, and remembers its endpoint. A check-in may follow, and can then use it.
    pub fn disconnect(&mut self) {
        self.created_version = None;
        if let Some((None | Some(Auth::Own), client)) = self.client.take() {
            client.release();
        }
    }

    /// Makes `call` at each endpoint in turn. If none answers, the error is the one that explains most.
    ///
    /// `auth` is `None` for a certificate that is being proven.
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
        let mut unverified = Vec::new();
        self.unverified.clear();
        for endpoint in last.iter().chain(others).filter(is_allowed) {
            // Other CAs help only where verification failed. Another TLS name may, since a balancer routes by it.
            if failed.iter().any(|failed| failed.trusting(endpoint.trust.clone()) == *endpoint) {
                continue;
            }
            let mut client = match self.client.take() {
                Some((kept, client))
                    if kept == auth && client.endpoint == *endpoint && client.credential == *credential =>
                {
                    client
                }
                _ => Client::new(servers.dialer, endpoint.clone(), credential.clone()),
            };
            let result = self.call(&mut client, call).await;
            // These two are answers about the CSR, which every server of the cluster would give.
            let is_answer = result.as_ref().err().is_none_or(|error| {
                error.is_status(409) || (error.is_status(404) && matches!(call, Call::GetCsr { .. }))
            });
            if is_answer {
                (self.endpoint, self.client) = (Some(endpoint.clone()), Some((auth, client)));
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
            if cause.may_need_other_ca() {
                unverified.push(endpoint.clone());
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
        self.unverified = unverified;
        Err(reported
            .unwrap_or_else(|| ActionError { failure: Failure::Network, problem: problems::no_server() }))
    }

    async fn call(&mut self, client: &mut Client, call: &Call<'_>) -> Result<Option<Progress>, ApiError> {
        let created_version = self.created_version.take();
        match *call {
            Call::LearnTime => match client.authenticate("").await {
                Ok(()) | Err(ApiError::Status { code: 401 | 403, .. }) => Ok(None),
                Err(error) => Err(error),
            },
            Call::Authenticate { user } => client.authenticate(user).await.map(|()| None),
            Call::GetCsr { name } => Ok(Some(csr::get(client, name).await?.progress)),
            Call::CreateCsr { csr, key, recovery_key, max_lifetime } => {
                let mut csr = csr.clone();
                let spec = &mut csr.spec;
                if spec.is_signed_by_kubernetes() {
                    // A box that needs a token is new here, or has been away. The reply also has the cluster's
                    // time, which a recovery proof needs.
                    if client.credential.pair.is_none() || max_lifetime.get() == MaxLifetime::Unknown {
                        max_lifetime.set(read_max_lifetime(client).await?);
                    }
                    spec.expiration_seconds = max_lifetime.get().cap(spec.expiration_seconds);
                }
                if let Some(recovery_key) = recovery_key {
                    let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key };
                    let proof =
                        RecoveryProof::sign(recovery_key, claim, client.clock().now().cluster.seconds());
                    // A TPM that has lost the recovery key can still answer a challenge in its place.
                    csr.annotations.extend(proof.await.ok().map(|proof| proof.to_annotation()));
                }
                let started = client.clock().local().boot;
                let created = csr::create(client, &csr).await?;
                self.create_time = client.clock().local().boot.since(started);
                // On a slow link the CSR is signed by now. A watch from this version would replay each step.
                let is_recent = self.create_time < limits::SIGNING_TIME;
                self.created_version =
                    Some(created.version).filter(|version| is_recent && !version.is_empty());
                Ok(Some(created.progress))
            }
            Call::WatchCsr { name, ref known, span } => {
                csr::watch(client, name, created_version.as_deref(), known.clone(), span).await.map(Some)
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
