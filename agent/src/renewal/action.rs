//! Performing one of the lifecycle's actions. What follows from its outcome is for the core to decide.

use std::rc::Rc;

use keylet_core::lifecycle::Proof;
use keylet_core::limits;
use keylet_core::max_lifetime::MaxLifetime;
use keylet_core::protocol::{Action, Auth, CsrState, Failure, Outcome};
use keylet_kube::api::csr::{NewCsr, Progress};
use keylet_kube::credential::Credential;
use keylet_kube::exec_plugin;
use keylet_kube::pki::{CertifiedKey, MismatchError, PkiError, PrivateKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::tpm::TpmError;

use super::async_store::AsyncStore;
use super::config::{CurrentIdentity, ManagerConfig};
use super::failover::{ActionError, Call, Reply, Servers, Session};
use super::problems;
use crate::store::{PendingKey, StoreError, StoredCertificate};
use crate::system::System;

/// Performs one action. It works on copies, so dropping it midway leaves the certificate manager as it was.
pub(super) struct ActionRunner {
    pub store: AsyncStore,
    pub system: System,
    pub config: Rc<ManagerConfig>,
    pub identity: CurrentIdentity,
    pub session: Session,
}

type ActionResult = Result<Outcome<Problem>, ActionError>;

impl ActionRunner {
    pub async fn perform(&mut self, action: Action) -> Outcome<Problem> {
        let result = match action {
            Action::Check(auth) => self.check(auth).await,
            Action::NewKey => self.new_key().await,
            Action::Submit(auth) | Action::Read(auth) | Action::Watch { auth, .. } => {
                self.advance_csr(action, auth).await
            }
            Action::Stage => self.save_pending().await,
            Action::Prove => self.prove().await,
            Action::Promote => self.promote().await,
        };
        result.unwrap_or_else(|error| match error.failure {
            // The key is the pending one, so only a new request can help.
            Failure::KeyLost if action == Action::Prove => Outcome::Csr(CsrState::Refused(error.problem)),
            failure => Outcome::Failed(failure, error.problem),
        })
    }

    /// Authenticates with `auth`. The endpoint that accepts the certificate becomes the active one.
    async fn check(&mut self, auth: Auth) -> ActionResult {
        // A check starts from the first endpoint, not from the one that happened to work last.
        self.session = Session::default();
        let config = self.config.clone();
        let call = match auth {
            Auth::Anonymous => Call::LearnTime,
            Auth::Own => Call::Authenticate { user: &config.spec.subject.common_name },
            Auth::Fallback(_) => Call::Authenticate { user: "" },
        };
        let credential = self.credential(auth).await?;
        let reply = self.send(Some(auth), &credential, &call).await?;
        let (Auth::Own, Some(pair), Some(endpoint)) =
            (auth, credential.pair, self.session.endpoint().cloned())
        else {
            return Ok(Outcome::Done);
        };
        let is_preferred =
            config.endpoints.iter().take(config.preferred_endpoints).any(|one| *one == endpoint);
        if self.identity.active_endpoint.as_ref() != Some(&endpoint) {
            let stored = endpoint.clone();
            self.store.write(move |store| store.set_active_endpoint(&pair, &stored)).await?;
            self.identity.active_endpoint = Some(endpoint);
        }
        Ok(match reply.earlier_problem.filter(|_| config.preferred_endpoints > 0 && !is_preferred) {
            Some(problem) => Outcome::DoneElsewhere(problems::unusable_endpoint(&problem)),
            None => Outcome::Done,
        })
    }

    async fn new_key(&mut self) -> ActionResult {
        let key = self.system.generate_key(self.config.key_store).await.map_err(key_error)?;
        let pending = PendingKey { key, candidate: None, hardware: self.config.hardware.clone() };
        let before = self.identity.pending.replace(pending);
        self.save_pending().await.inspect_err(|_| self.identity.pending = before)
    }

    async fn save_pending(&mut self) -> ActionResult {
        let pending = self.pending()?.clone();
        self.store.write(move |store| store.save_pending(&pending)).await?;
        Ok(Outcome::Done)
    }

    /// Creates, gets or watches the pending key's CSR, answers any challenge, and keeps the certificate once it is issued.
    async fn advance_csr(&mut self, action: Action, auth: Auth) -> ActionResult {
        let (key, config) = (self.pending()?.key.clone(), self.config.clone());
        let (spec, name) = (&config.spec, &config.spec.request_name(&key));
        let max_lifetime = &self.system.max_lifetime.clone();
        let credential = self.credential(auth).await?;
        let progress = loop {
            let csr;
            let call = match action {
                Action::Submit(_) => {
                    csr = match NewCsr::sign(name.clone(), spec.clone(), &key).await {
                        Ok(csr) => csr,
                        Err(error) => return pending_key_failed(error),
                    };
                    let recovery_key = config.fallback(Some(auth)).and_then(|it| it.recovery_key.as_ref());
                    Call::CreateCsr { csr: &csr, key: key.pin(), recovery_key, max_lifetime }
                }
                Action::Watch { approved, span, .. } => {
                    let pending =
                        self.session.answered.clone().map_or(Progress::Pending, Progress::Challenged);
                    Call::WatchCsr { name, known: if approved { Progress::Approved } else { pending }, span }
                }
                _ => Call::GetCsr { name },
            };
            match self.send(Some(auth), &credential, &call).await?.csr {
                Some(Progress::Challenged(challenge))
                    if self.session.answered.as_ref() != Some(&challenge) =>
                {
                    match NewCsr::answer((*challenge).clone(), name.clone(), spec, &key).await {
                        Ok(answer) => self.send_answer(&answer, &key, (auth, &credential)).await?,
                        Err(error) => return pending_key_failed(error),
                    }
                    self.session.answered = Some(challenge);
                    if !matches!(action, Action::Watch { .. }) {
                        break None;
                    }
                }
                progress => break progress,
            }
        };
        Ok(Outcome::Csr(match progress {
            Some(Progress::Pending | Progress::Challenged(_)) | None => CsrState::Pending,
            Some(Progress::Approved) => CsrState::Approved,
            Some(Progress::Deleted) => CsrState::Deleted,
            Some(Progress::Denied(why)) => {
                // The limit may have been set or lowered since it was read.
                max_lifetime.set(MaxLifetime::Unknown);
                CsrState::Refused(problems::denied(name, &why))
            }
            Some(Progress::Failed(why)) => CsrState::Refused(problems::signer_failed(name, spec, &why)),
            Some(Progress::Issued(chain)) => match self.validate_issued(&chain, &key) {
                Ok(pair) => self.keep_candidate(pair),
                Err(mismatch) => CsrState::Refused(problems::mismatch(name, spec, &mismatch)),
            },
        }))
    }

    /// Creates the CSR that answers a challenge. An earlier run may have done so already.
    async fn send_answer(
        &mut self,
        csr: &NewCsr,
        key: &PrivateKey,
        (auth, credential): (Auth, &Credential),
    ) -> Result<(), ActionError> {
        let max_lifetime = &self.system.max_lifetime.clone();
        let call = Call::CreateCsr { csr, key: key.pin(), recovery_key: None, max_lifetime };
        let sent = self.send(Some(auth), credential, &call).await;
        // The version is the answer's, and a watch from there could miss a change to the challenged CSR.
        self.session.created_version = None;
        sent.map(drop).or_else(|error| if error.failure.is(409) { Ok(()) } else { Err(error) })
    }

    fn validate_issued(&self, chain: &[u8], key: &PrivateKey) -> Result<CertifiedKey, MismatchError> {
        let (pair, now) = (self.config.spec.accept(chain, key)?, self.system.clock().now());
        // A certificate that is not for the API server is never shown to it, so its start is checked here.
        let is_early = now.confirmed && pair.leaf().not_before > now.cluster + limits::RENEWAL_GAP;
        if is_early && self.config.policy.proof == Proof::Contents {
            Err(MismatchError::Early)
        } else {
            Ok(pair)
        }
    }

    fn keep_candidate(&mut self, pair: CertifiedKey) -> CsrState<Problem> {
        let (dates, clock) = (pair.leaf().validity(), self.system.clock());
        clock.with(|clock, local| clock.observe_issued(local, dates.not_before, dates.not_after));
        let previous = self.identity.current.as_ref().map(|current| &current.validity);
        let validity = dates.received(clock.now().cluster, previous);
        self.identity.pending = Some(PendingKey {
            key: pair.key().clone(),
            candidate: Some((pair, validity)),
            hardware: self.config.hardware.clone(),
        });
        CsrState::Issued(validity)
    }

    /// Authenticates with the new certificate alone.
    async fn prove(&mut self) -> ActionResult {
        let candidate = self.candidate()?.pair;
        let user = &candidate.leaf().subject.common_name.clone();
        self.send(None, &candidate.into(), &Call::Authenticate { user }).await?;
        Ok(Outcome::Done)
    }

    /// Makes the new certificate the current one, at the endpoint that has just accepted it.
    async fn promote(&mut self) -> ActionResult {
        let certificate = self.candidate()?;
        let known = self.identity.active_endpoint.as_ref().or(self.config.endpoints.first());
        let endpoint =
            self.session.endpoint().or(known).ok_or_else(|| internal_error("there is no server"))?.clone();
        let stored = (certificate.clone(), endpoint.clone());
        let written = self.store.write(move |store| {
            store.promote(&stored.0, &stored.1)?;
            // The certificate is in place even if this fails. The next reload reports the failure.
            let _ = store.repair();
            Ok(())
        });
        written.await?;
        if self.config.policy.renews_itself {
            self.system.clock().with(|clock, _| clock.set_floor(Some(certificate.validity.not_before)));
        }
        self.identity =
            CurrentIdentity { current: Some(certificate), pending: None, active_endpoint: Some(endpoint) };
        self.session.disconnect();
        Ok(Outcome::Done)
    }

    async fn send(
        &mut self,
        auth: Option<Auth>,
        credential: &Credential,
        call: &Call<'_>,
    ) -> Result<Reply, ActionError> {
        let servers = Servers {
            dialer: &self.system.dialer,
            config: &self.config,
            active: self.identity.active_endpoint.as_ref(),
        };
        self.session.send(servers, auth, credential, call).await
    }

    async fn credential(&self, auth: Auth) -> Result<Credential, ActionError> {
        // An exec plugin is not run again for each step.
        if let Some(credential) = self.session.credential(auth) {
            return Ok(credential.clone());
        }
        match auth {
            Auth::Anonymous => Ok(Credential::default()),
            Auth::Own => {
                let current = self.identity.current.as_ref();
                Ok(current.ok_or_else(|| internal_error("there is no certificate"))?.pair.clone().into())
            }
            Auth::Fallback(_) => {
                let fallback = self.config.fallback(Some(auth));
                let fallback = fallback.ok_or_else(|| internal_error("there is no such credential"))?;
                let obtained = exec_plugin::obtain(&fallback.auth_info).await;
                Ok(obtained
                    .map_err(|problem| ActionError { failure: Failure::Credential, problem })?
                    .credential)
            }
        }
    }

    fn pending(&self) -> Result<&PendingKey, ActionError> {
        self.identity.pending.as_ref().ok_or_else(|| internal_error("there is no pending key"))
    }

    fn candidate(&self) -> Result<StoredCertificate, ActionError> {
        let candidate = self.pending()?.candidate.clone();
        let (pair, validity) = candidate.ok_or_else(|| internal_error("there is no candidate"))?;
        Ok(StoredCertificate { pair, validity, hardware: self.config.hardware.clone() })
    }
}

impl From<StoreError> for ActionError {
    fn from(error: StoreError) -> Self {
        Self { failure: Failure::Disk, problem: error.into() }
    }
}

/// A pending key that can never work is given up. After any other failure it is tried again.
fn pending_key_failed(error: PkiError) -> ActionResult {
    match error {
        PkiError::Tpm(TpmError::KeyLost) | PkiError::Unanswerable => {
            Ok(Outcome::Csr(CsrState::Refused(error.into())))
        }
        _ => Err(key_error(error)),
    }
}

fn key_error(error: PkiError) -> ActionError {
    ActionError { failure: Failure::Credential, problem: error.into() }
}

fn internal_error(cause: impl std::fmt::Display) -> ActionError {
    let problem =
        Problem::new(Reason::SystemError, cause, "restart keylet, and report this if it comes back");
    ActionError { failure: Failure::Credential, problem }
}
