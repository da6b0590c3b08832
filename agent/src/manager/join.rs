//! The second half of `keylet join`: enrolling at a verified server.
//!
//! The identity that the box has stays in place until the new one is proven.

use keylet_core::lifecycle::Policy;
use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_core::time::BootTime;
use keylet_kube::api::record::RecordState;
use keylet_kube::api::{ApiError, Client, links, record};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{CertificateSpec, EnrolmentToken};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Endpoint, Trust};
use keylet_platform::disk;
use smol::channel::Sender;
use smol::future::FutureExt;

use super::inputs::Inputs;
use super::plan::Plan;
use crate::control::JoinRequest;
use crate::join::{AttemptError, retry_with_progress, unless_portal};
use crate::progress::ProgressSender;
use crate::renewal::{
    AsyncStore, CertificateManager, CurrentIdentity, FallbackCredential, ManagerConfig, problems,
};
use crate::status::{IdentityStatus, StatusPublisher};
use crate::store::{self, RecoveryCredentials, StoredCertificate};
use crate::system::System;

/// One join in progress. It has the store to itself, since the identity manager waits for it.
pub(super) struct Join<'a> {
    pub store: &'a AsyncStore,
    pub system: &'a System,
    pub inputs: &'a Inputs,
    pub publisher: &'a StatusPublisher,
    /// The identity that was in place when the join began.
    pub before: IdentityStatus,
    pub started: BootTime,
    pub progress: ProgressSender,
    /// Where the result will go. It closes when the command that asked has gone.
    pub reply: &'a Sender<Result<String, Problem>>,
}

/// What a join finds out about the certificate that the box already has.
enum Current {
    Accepted,
    /// It is accepted, but cannot be renewed: the cluster has lost the record of this device or component.
    LacksRecord,
    /// It is for another identity, has ended, is refused, or has lost its key.
    Unusable,
}

impl Join<'_> {
    /// Returns the line that `keylet join` prints.
    pub async fn run(&self, mut request: JoinRequest) -> Result<String, Problem> {
        let CurrentIdentity { current, active_endpoint, .. } = Plan::new(self.inputs).identity;
        // A script that joins again with the CA that it has always had must not take a newer one away.
        if let (Some(held), Some(given)) =
            (active_endpoint.as_ref().and_then(|active| active.trust.roots()), request.endpoint.trust.roots())
            && given.certificates().iter().all(|ca| held.certificates().contains(ca))
        {
            request.endpoint.trust = Trust::Roots(held.clone());
        }
        let stored = self.inputs.stored.clone()?;
        let token =
            request.credential.token.as_ref().and_then(|token| token.expose().parse::<EnrolmentToken>().ok());
        let label =
            token.as_ref().map_or("the credential".to_owned(), |token| format!("the token {}", token.id()));
        let token_to_keep = token.filter(|_| request.keep_token);

        request.endpoint = self.unless_cancelled(self.verify_credential(&request, &label)).await?;
        let mut pending = stored.pending;
        if let Some(current) = &current {
            match self.unless_cancelled(self.check_current(current, &request)).await? {
                Current::Accepted => {
                    if active_endpoint.as_ref() != Some(&request.endpoint) {
                        let (pair, endpoint) = (current.pair.clone(), request.endpoint.clone());
                        self.store.write(move |store| store.set_active_endpoint(&pair, &endpoint)).await?;
                    }
                    self.save_flags(token_to_keep, &request).await?;
                    return Ok(format!("already joined as {}", self.before.summary().unwrap_or_default()));
                }
                // The CSR of a pending key waits for `fleet add`, since the token did not make it.
                Current::LacksRecord => pending = None,
                Current::Unusable => {}
            }
        }

        if current.is_none() && token_to_keep.is_some() {
            // With the token stored, a daemon can finish a join whose approval outlasts the command.
            self.save_flags(token_to_keep.clone(), &request).await?;
        }
        let config = self.manager_config(&request, label);
        let pending = pending.filter(|pending| self.inputs.may_resume(pending, &config));
        let identity = CurrentIdentity { pending, ..CurrentIdentity::default() };
        let mut manager = CertificateManager::new(self.store.clone(), self.system, config, identity);
        let enrolled = self.unless_cancelled(self.enrol(&mut manager, &request.endpoint)).await;
        manager.finish_writing().await;
        let summary = enrolled?;

        let has_left = active_endpoint
            .is_some_and(|old| old.compare_cluster(&request.endpoint, &[]) != ClusterMatch::Same);
        if has_left {
            self.forget_old_tokens(stored.recovery).await?;
        }
        self.store.write(|store| store.repair()).await?;
        self.save_flags(token_to_keep, &request).await?;
        Ok(format!("joined as {summary}"))
    }

    fn manager_config(&self, request: &JoinRequest, label: String) -> ManagerConfig {
        let auth_info = AuthInfo { credential: request.credential.clone(), ..AuthInfo::default() };
        let endpoints = vec![request.endpoint.clone()];
        ManagerConfig {
            spec: CertificateSpec::of(&request.identity, self.inputs.settings.expiration_seconds),
            key_store: self.inputs.key_store(),
            policy: Policy { retry_max: limits::RETRY_MAX_ATTENDED, ..self.inputs.policy() },
            fallbacks: vec![FallbackCredential {
                label,
                auth_info,
                endpoints: endpoints.clone(),
                recovery_key: None,
            }],
            endpoints,
            preferred_endpoints: 0,
            hardware: self.inputs.serials.first().cloned(),
        }
    }

    /// Checks that the server accepts the token. This comes before any write, so that a bad one leaves no trace.
    ///
    /// Returns the endpoint to use. It has other CAs than were given if link certificates lead from those to the server's.
    async fn verify_credential(&self, request: &JoinRequest, label: &str) -> Result<Endpoint, Problem> {
        let mut client =
            Client::new(&self.system.dialer, request.endpoint.clone(), request.credential.clone());
        let clock = self.system.clock();
        let grace_end = clock.local().boot + limits::NEW_TOKEN_GRACE;
        let verified =
            retry_with_progress(clock, &self.progress, async || match client.authenticate("").await {
                Err(ApiError::Status { code: 401, .. }) if clock.local().boot < grace_end => {
                    Err(AttemptError::Silent)
                }
                Err(ApiError::Status { code: 401, .. }) => {
                    Err(AttemptError::Final(problems::rejected_fallback(&request.endpoint, label)))
                }
                Err(error) => {
                    if error.may_need_other_ca()
                        && client.endpoint == request.endpoint
                        && let Some((endpoint, successor)) =
                            Box::pin(links::follow(&self.system.dialer, &request.endpoint, &[])).await
                    {
                        self.progress
                            .step(format!("a link certificate leads to the CA {}", successor.ca.pin));
                        client.endpoint = endpoint;
                        return Err(AttemptError::Silent);
                    }
                    let error = AttemptError::of(&error, &request.endpoint);
                    Err(unless_portal(&self.system.dialer, &request.endpoint, error).await)
                }
                Ok(()) => Ok(client.endpoint.clone()),
            });
        let endpoint = verified.await?;
        client.release();
        Ok(endpoint)
    }

    /// What the server that is being joined makes of the certificate that the box already has.
    async fn check_current(
        &self,
        current: &StoredCertificate,
        request: &JoinRequest,
    ) -> Result<Current, Problem> {
        let (clock, now) = (self.system.clock(), self.system.clock().now());
        let (Identity { kind, name }, subject) = (&request.identity, &current.pair.leaf().subject);
        if *subject != request.identity.subject()
            || (now.confirmed && current.validity.has_ended(now.cluster))
        {
            return Ok(Current::Unusable);
        }
        let mut client =
            Client::new(&self.system.dialer, request.endpoint.clone(), current.pair.clone().into());
        let checked = retry_with_progress(clock, &self.progress, async || {
            let record = match client.authenticate(&subject.common_name).await {
                Err(ApiError::Status { code: 401 | 403, .. }) => return Ok(Current::Unusable),
                Err(error) if error.failure() == Failure::KeyLost => return Ok(Current::Unusable),
                Ok(()) if *kind != IdentityKind::Node => record::state(&mut client, name).await,
                result => result.map(|()| RecordState::Enrolled),
            };
            match record {
                Ok(RecordState::Missing) => Ok(Current::LacksRecord),
                Ok(_) | Err(ApiError::Status { code: 403, .. }) => Ok(Current::Accepted),
                Err(error) => Err(AttemptError::of(&error, &request.endpoint)),
            }
        });
        checked.await
    }

    /// Steps `manager` until it has a certificate, and returns that certificate's summary.
    async fn enrol(&self, manager: &mut CertificateManager, endpoint: &Endpoint) -> Result<String, Problem> {
        let (mut announced_request, mut has_announced_issue) = (None, false);
        manager.renew_now();
        loop {
            manager.step().await;
            let status = IdentityStatus::of(manager, None, Vec::new());
            if let Some(summary) = status.summary() {
                return Ok(summary);
            }
            if let Some(name) =
                status.pending_request.as_ref().filter(|_| status.pending_request != announced_request)
            {
                let user = &manager.config().spec.subject.common_name;
                self.progress.step(format!("asking for a certificate for {user}: {name}"));
                announced_request = Some(name.clone());
            }
            let is_issued =
                manager.identity().pending.as_ref().is_some_and(|pending| pending.candidate.is_some());
            if is_issued && !std::mem::replace(&mut has_announced_issue, true) {
                self.progress.step("issued; checking that the server accepts it");
            }
            match status.problem.clone() {
                Some(problem) if problem.reason.may_pass() => self.progress.waiting(problem),
                Some(problem) => {
                    let error = AttemptError::Final(problem);
                    match unless_portal(&self.system.dialer, endpoint, error).await {
                        AttemptError::Final(problem) => return Err(problem),
                        AttemptError::Portal(problem) | AttemptError::Transient(problem, _) => {
                            self.progress.waiting(problem)
                        }
                        AttemptError::Silent => {}
                    }
                }
                None => {}
            }
            if !self.before.state.is_usable() {
                self.publisher.set_identity(status);
            }
        }
    }

    /// Drops the tokens of the cluster that the box has left, which could otherwise take it back there.
    async fn forget_old_tokens(&self, recovery: Option<RecoveryCredentials>) -> Result<(), Problem> {
        let disk = self.system.disk.clone();
        let written = self.store.write(move |store| {
            // The recovery key stays: this may be the same cluster under a new CA.
            if let Some(recovery) = recovery {
                store.save_recovery(&RecoveryCredentials { registration: None, ..recovery })?;
            }
            let kept_token = store.layout().kept_token();
            disk::remove_if_present(&*disk, &kept_token).map_err(store::cannot_write(&kept_token))
        });
        Ok(written.await?)
    }

    /// Stores what `--keep-token` and `--node-name` ask to be remembered.
    async fn save_flags(&self, token: Option<EnrolmentToken>, request: &JoinRequest) -> Result<(), Problem> {
        let (endpoint, identity, name_was_given) =
            (request.endpoint.clone(), request.identity.clone(), request.name_was_given);
        let written = self.store.write(move |store| {
            token.iter().try_for_each(|token| store.keep_token(token, &endpoint, &identity))?;
            store.set_name_was_given(name_was_given)
        });
        Ok(written.await?)
    }

    /// Gives `work` up when the command has gone, or when the identity in place must be renewed.
    ///
    /// A join and a renewal cannot run together, because the store has room for one pending key.
    async fn unless_cancelled<T>(
        &self,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let command_gone = async {
            self.reply.closed().await;
            Err(Problem::new(Reason::NotRunning, "the join was given up", "run it again"))
        };
        let (before, clock) = (&self.before, self.system.clock());
        let renew_at = before.renew_at.filter(|_| before.state.is_usable() && before.problem.is_none());
        let renewal_due = async {
            let earliest = self.started + limits::JOIN_BEFORE_RENEWAL;
            clock.sleep_until(renew_at.map(|at| clock.now().when(at).max(earliest))).await;
            let cause = "the join was given up, to renew the identity that is in place";
            Err(Problem::new(Reason::Busy, cause, "run it again"))
        };
        work.or(command_gone).or(renewal_due).await
    }
}
