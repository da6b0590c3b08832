//! Enrolling on request. The identity that the box has stays in place until the new one is proven.

use keylet_core::lifecycle::{Lifecycle, Policy};
use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::clock::local_time;
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{BootstrapToken, CertificateSpec};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Trust};
use keylet_platform::disk::{self, RealDisk};
use smol::Timer;
use smol::channel::Sender;
use smol::future::FutureExt;

use super::Agent;
use super::report::IdentityStatus;
use super::requests::{JoinRequest, Note};
use crate::join::{AttemptError, patiently};
use crate::renewal::{self, CertificateManager, CurrentIdentity, Fallback, ManagerConfig};
use crate::store::{self, Recovery, StoredCertificate};

impl Agent {
    pub(super) async fn join(
        &self,
        mut request: JoinRequest,
        notes: &Sender<Note>,
    ) -> Result<String, Problem> {
        let started = local_time().boot;
        let CurrentIdentity { current, active_endpoint, .. } = self.inputs.assignment().held;
        // A script that joins again with the CA that it has always had must not take a newer one away.
        if let (Some(held), Some(given)) = (
            active_endpoint.as_ref().and_then(|active_endpoint| active_endpoint.trust.roots()),
            request.endpoint.trust.roots(),
        ) && given.certificates().iter().all(|ca| held.certificates().contains(ca))
        {
            request.endpoint.trust = Trust::Roots(held.clone());
        }
        let pending = self.inputs.snapshot.clone()?.pending;
        let token =
            request.credential.token.as_ref().and_then(|token| token.expose().parse::<BootstrapToken>().ok());
        let label =
            token.as_ref().map_or("the credential".to_owned(), |token| format!("the token {}", token.id()));
        let keep = token.filter(|_| request.keep_token);

        self.attended(notes, started, self.verify_credential(&request, &label, notes)).await?;
        if let Some(current) =
            current.as_ref().filter(|current| current.pair.leaf().subject == request.identity.subject())
            && self.attended(notes, started, self.is_accepted(current, &request, notes)).await?
        {
            let (pair, endpoint) = (current.pair.clone(), request.endpoint.clone());
            if active_endpoint.as_ref() != Some(&endpoint) {
                self.write(move |store| store.set_active_endpoint(&pair, &endpoint)).await?;
            }
            self.remember(keep.as_ref(), &request).await?;
            return Ok(format!("already joined as {}", self.report().identity_line().unwrap_or_default()));
        }

        if current.is_none() && keep.is_some() {
            // With this a daemon can finish a join whose approval outlasts the command.
            self.remember(keep.as_ref(), &request).await?;
        }
        let login = AuthInfo { credential: request.credential.clone(), ..AuthInfo::default() };
        let orders = ManagerConfig {
            spec: CertificateSpec::of(&request.identity, self.inputs.settings.expiration_seconds),
            policy: Policy { retry_max: limits::RETRY_MAX_ATTENDED, ..self.inputs.policy() },
            fallbacks: vec![Fallback {
                label,
                login,
                endpoints: vec![request.endpoint.clone()],
                recovery_key: None,
            }],
            endpoints: vec![request.endpoint.clone()],
            wanted: 0,
            hardware: self.inputs.serials().first().cloned(),
        };
        let held = CurrentIdentity {
            pending: pending.filter(|pending| self.inputs.is_own(pending, &orders)),
            ..CurrentIdentity::default()
        };
        let mut keeper = CertificateManager::new(self.store.clone(), self.dialer.clone(), orders, held)?;
        let enrolled = self.attended(notes, started, self.enrol(&mut keeper, notes)).await;
        keeper.settle().await;
        let line = enrolled?;

        // A token of the cluster that was left must not take the box back there.
        let has_left = active_endpoint.is_some_and(|active_endpoint| {
            active_endpoint.compare_cluster(&request.endpoint, &[]) != ClusterMatch::Same
        });
        let recovery = self.inputs.snapshot.clone()?.recovery.filter(|_| has_left);
        self.write(move |store| {
            // The key stays: this may be the same cluster under a new CA.
            recovery
                .into_iter()
                .try_for_each(|held| store.save_recovery(&Recovery { registration: None, ..held }))?;
            let kept = store.layout().kept_token();
            if has_left {
                disk::remove_if_present(&RealDisk, &kept).map_err(store::cannot_write(&kept))?;
            }
            store.repair()
        })
        .await?;
        self.remember(keep.as_ref(), &request).await?;
        Ok(format!("joined as {line}"))
    }

    /// Before anything is written, so that a bad token leaves no trace.
    async fn verify_credential(
        &self,
        request: &JoinRequest,
        label: &str,
        notes: &Sender<Note>,
    ) -> Result<(), Problem> {
        let mut client = Client::new(&self.dialer, request.endpoint.clone(), request.credential.clone());
        let grace = local_time().boot + limits::NEW_TOKEN_GRACE;
        let verified = patiently(notes, async || match client.authenticate("").await {
            Err(ApiError::Status { code: 401, .. }) => {
                let problem = renewal::rejected_fallback(&request.endpoint, label);
                Err(if local_time().boot < grace {
                    AttemptError::Quiet
                } else {
                    AttemptError::Final(problem)
                })
            }
            result => result.map_err(|error| AttemptError::of(&error, &request.endpoint)),
        });
        verified.await
    }

    async fn is_accepted(
        &self,
        current: &StoredCertificate,
        request: &JoinRequest,
        notes: &Sender<Note>,
    ) -> Result<bool, Problem> {
        let now = self.dialer.clock.now();
        if now.confirmed && current.validity.has_ended(now.cluster) {
            return Ok(false);
        }
        let mut client = Client::new(&self.dialer, request.endpoint.clone(), current.pair.clone().into());
        let user = &current.pair.leaf().subject.common_name;
        let accepted = patiently(notes, async || match client.authenticate(user).await {
            Err(ApiError::Status { code: 401 | 403, .. }) => Ok(false),
            result => result.map(|()| true).map_err(|error| AttemptError::of(&error, &request.endpoint)),
        });
        accepted.await
    }

    async fn enrol(&self, keeper: &mut CertificateManager, notes: &Sender<Note>) -> Result<String, Problem> {
        let is_usable = self.report().state.is_usable();
        let (mut announced, mut candidate_seen) = (None, false);
        keeper.tell(Lifecycle::renew_now);
        loop {
            keeper.step().await;
            let report = IdentityStatus::of(keeper, None, Vec::new());
            if let Some(line) = report.identity_line() {
                return Ok(line);
            }
            if let Some(name) =
                report.pending_request.as_ref().filter(|name| announced.as_ref() != Some(*name))
            {
                let _ = notes.force_send(Note::Step(format!(
                    "asking for a certificate for {}: {name}",
                    keeper.orders().spec.subject.common_name
                )));
                announced = Some(name.clone());
            }
            let has_candidate =
                keeper.held().pending.as_ref().is_some_and(|pending| pending.candidate.is_some());
            if has_candidate && !std::mem::replace(&mut candidate_seen, true) {
                let _ =
                    notes.force_send(Note::Step("issued; checking that the server accepts it".to_owned()));
            }
            match report.problem.clone() {
                Some(problem) if problem.reason.may_pass() => drop(notes.force_send(Note::Waiting(problem))),
                Some(problem) => return Err(problem),
                None => {}
            }
            if !is_usable {
                self.board.report.set(Some(report));
            }
        }
    }

    /// Stores what the join was told beyond the identity itself.
    async fn remember(&self, token: Option<&BootstrapToken>, request: &JoinRequest) -> Result<(), Problem> {
        let (token, endpoint, identity) =
            (token.cloned(), request.endpoint.clone(), request.identity.clone());
        let is_given = request.name_was_given;
        self.write(move |store| {
            token.iter().try_for_each(|token| store.keep_token(token, &endpoint, &identity))?;
            store.set_name_was_given(is_given)
        })
        .await
    }

    /// Gives `work` up when the command that asked for it has gone, or when the identity that is in place
    /// must be renewed: the two would need the same pending key.
    async fn attended<T>(
        &self,
        notes: &Sender<Note>,
        started: BootTime,
        work: impl Future<Output = Result<T, Problem>>,
    ) -> Result<T, Problem> {
        let gone = async {
            notes.closed().await;
            Err(Problem::new(Reason::NotRunning, "the join was given up", "run it again"))
        };
        let (report, now) = (self.report(), self.dialer.clock.now());
        let renew_at = report.renew_at.filter(|_| report.state.is_usable() && report.problem.is_none());
        let due = async {
            let wait =
                renew_at.map(|at| now.when(at).max(started + limits::JOIN_BEFORE_RENEWAL).since(now.boot));
            wait.map_or_else(Timer::never, Timer::after).await;
            Err(Problem::new(
                Reason::Busy,
                "the join was given up, to renew the identity that is in place",
                "run it again",
            ))
        };
        work.or(gone).or(due).await
    }
}
