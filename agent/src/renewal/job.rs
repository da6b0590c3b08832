//! One action, performed whole. What to do about its outcome is for the core to say.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use keylet_core::lifecycle::Proof;
use keylet_core::limits;
use keylet_core::protocol::{Action, Auth, CsrState, Failure, Outcome};
use keylet_kube::api::csr::{self, Progress};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::credential::Credential;
use keylet_kube::pki::{CaPin, CertifiedKey, MismatchError, PrivateKey, RecoveryClaim, RecoveryProof};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{ClusterMatch, Dialer, Endpoint};

use super::{CurrentIdentity, ManagerConfig, explain};
use crate::store::{PendingKey, Store, StoreError, StoredCertificate};

/// It works on copies, so that one which is dropped midway leaves its keeper as it was.
pub(super) struct Job {
    pub store: Arc<Store>,
    pub dialer: Dialer,
    pub orders: Rc<ManagerConfig>,
    pub held: CurrentIdentity,
    pub link: Link,
}

/// What one action leaves for the next.
#[derive(Default)]
pub(super) struct Link {
    /// The endpoint that answered last.
    endpoint: Option<Endpoint>,
    client: Option<(Auth, Client)>,
    /// The version at which the CSR was created a moment ago.
    version: Option<String>,
}

enum Call<'a> {
    Time,
    Authenticate { user: &'a str },
    Create { name: &'a str, pem: &'a str, key: CaPin, recovery_key: Option<&'a PrivateKey> },
    Get { name: &'a str },
    Watch { name: &'a str, approved: bool, span: Duration },
}

struct Setback(Failure, Problem);

impl Link {
    pub fn hang_up(&mut self) {
        (self.client, self.version) = (None, None);
    }
}

impl Job {
    pub async fn perform(&mut self, action: Action) -> Outcome<Problem> {
        let outcome = match action {
            Action::Check(auth) => self.check(auth).await,
            Action::NewKey => self.new_key().await,
            Action::Submit(auth) | Action::Read(auth) | Action::Watch { auth, .. } => {
                self.pursue(action, auth).await
            }
            Action::Stage => self.save_pending().await,
            Action::Prove => self.prove().await,
            Action::Promote => self.promote().await,
        };
        outcome.unwrap_or_else(|Setback(failure, problem)| Outcome::Failed(failure, problem))
    }

    async fn check(&mut self, auth: Auth) -> Result<Outcome<Problem>, Setback> {
        // A check starts from the best endpoint, not from the one that happened to work last.
        self.link = Link::default();
        let orders = self.orders.clone();
        let call = match auth {
            Auth::Anonymous => Call::Time,
            Auth::Own => Call::Authenticate { user: &orders.spec.subject.common_name },
            Auth::Fallback(_) => Call::Authenticate { user: "" },
        };
        let credential = self.credential(auth).await?;
        let (_, passed_over) = self.ask(Some(auth), &credential, &call).await?;
        let (Auth::Own, Some(pair), Some(endpoint)) = (auth, credential.pair, self.link.endpoint.clone())
        else {
            return Ok(Outcome::Done);
        };
        let is_wanted = orders.endpoints.iter().take(orders.wanted).any(|wanted| *wanted == endpoint);
        if self.held.active_endpoint.as_ref() != Some(&endpoint) {
            let active_endpoint = endpoint.clone();
            self.write(move |store| store.set_active_endpoint(&pair, &active_endpoint)).await?;
            self.held.active_endpoint = Some(endpoint);
        }
        Ok(match passed_over.filter(|_| orders.wanted > 0 && !is_wanted) {
            Some(problem) => Outcome::DoneElsewhere(explain::unusable_endpoint(&problem)),
            None => Outcome::Done,
        })
    }

    async fn new_key(&mut self) -> Result<Outcome<Problem>, Setback> {
        let key = PrivateKey::generate().map_err(internal)?;
        let before = self.held.pending.replace(PendingKey {
            key,
            candidate: None,
            hardware: self.orders.hardware.clone(),
        });
        self.save_pending().await.inspect_err(|_| self.held.pending = before)
    }

    async fn save_pending(&mut self) -> Result<Outcome<Problem>, Setback> {
        let pending = self.pending()?.clone();
        self.write(move |store| store.save_pending(&pending)).await
    }

    async fn pursue(&mut self, action: Action, auth: Auth) -> Result<Outcome<Problem>, Setback> {
        let (key, orders) = (self.pending()?.key.clone(), self.orders.clone());
        let (name, pem) =
            (&orders.spec.request_name(&key), &orders.spec.request_pem(&key).map_err(internal)?);
        let call = match action {
            Action::Submit(_) => {
                let recovery_key = orders.fallback(Some(auth)).and_then(|with| with.recovery_key.as_ref());
                Call::Create { name, pem, key: key.pin(), recovery_key }
            }
            Action::Watch { approved, span, .. } => Call::Watch { name, approved, span },
            _ => Call::Get { name },
        };
        let credential = self.credential(auth).await?;
        let state = match self.ask(Some(auth), &credential, &call).await?.0 {
            Progress::Pending => CsrState::Pending,
            Progress::Approved => CsrState::Approved,
            Progress::Deleted => CsrState::Deleted,
            Progress::Denied(why) => CsrState::Refused(explain::denied(name, &why)),
            Progress::Failed(why) => CsrState::Refused(explain::failed(name, &orders.spec, &why)),
            Progress::Issued(chain) => match self.accept(&chain, &key) {
                Err(mismatch) => CsrState::Refused(explain::mismatch(name, &orders.spec, &mismatch)),
                Ok(pair) => {
                    let (validity, clock) = (pair.leaf().validity(), &self.dialer.clock);
                    clock.with(|clock, local| {
                        clock.observe_issued(local, validity.not_before, validity.not_after)
                    });
                    let validity = validity.received(
                        clock.now().cluster,
                        self.held.current.as_ref().map(|current| &current.validity),
                    );
                    self.held.pending = Some(PendingKey {
                        key,
                        candidate: Some((pair, validity)),
                        hardware: orders.hardware.clone(),
                    });
                    CsrState::Issued(validity)
                }
            },
        };
        Ok(Outcome::Csr(state))
    }

    fn accept(&self, chain: &[u8], key: &PrivateKey) -> Result<CertifiedKey, MismatchError> {
        let (pair, now) = (self.orders.spec.accept(chain, key)?, self.dialer.clock.now());
        // No server will be asked about this one, so its start is checked here.
        let is_early = now.confirmed && pair.leaf().not_before > now.cluster + limits::RENEWAL_GAP;
        if is_early && self.orders.policy.proof == Proof::Contents {
            Err(MismatchError::Early)
        } else {
            Ok(pair)
        }
    }

    async fn prove(&mut self) -> Result<Outcome<Problem>, Setback> {
        let candidate = self.candidate()?.pair;
        let user = &candidate.leaf().subject.common_name.clone();
        self.ask(None, &candidate.into(), &Call::Authenticate { user }).await.map(|_| Outcome::Done)
    }

    async fn promote(&mut self) -> Result<Outcome<Problem>, Setback> {
        let generation = self.candidate()?;
        let active_endpoint = self
            .link
            .endpoint
            .as_ref()
            .or(self.held.active_endpoint.as_ref())
            .or(self.orders.endpoints.first());
        let active_endpoint = active_endpoint.cloned().ok_or_else(|| internal("there is no server"))?;
        let (promoted, at) = (generation.clone(), active_endpoint.clone());
        self.write(move |store| {
            store.promote(&promoted, &at)?;
            // The certificate is in place whatever becomes of this. The next look at the store reports it.
            let _ = store.repair();
            Ok(())
        })
        .await?;
        if self.orders.policy.renews_itself {
            self.dialer.clock.with(|clock, _| clock.set_floor(Some(generation.validity.not_before)));
        }
        self.held = CurrentIdentity {
            current: Some(generation),
            pending: None,
            active_endpoint: Some(active_endpoint),
        };
        self.link.hang_up();
        Ok(Outcome::Done)
    }

    /// Makes `call` at each endpoint in turn until one answers. Also returns what was wrong with the first.
    ///
    /// `auth` is `None` for a candidate, which never shares a connection.
    async fn ask(
        &mut self,
        auth: Option<Auth>,
        credential: &Credential,
        call: &Call<'_>,
    ) -> Result<(Progress, Option<Problem>), Setback> {
        let (orders, last) = (self.orders.clone(), self.link.endpoint.clone());
        let others = orders.endpoints.iter().filter(|endpoint| Some(*endpoint) != last.as_ref());
        let (mut setback, mut dead): (Option<Setback>, Vec<&Endpoint>) = (None, Vec::new());
        let fallback = orders.fallback(auth);
        let is_allowed =
            |endpoint: &&Endpoint| fallback.is_none_or(|fallback| fallback.endpoints.contains(endpoint));
        for endpoint in last.iter().chain(others).filter(is_allowed) {
            // Other CAs help only where it was verification that failed. A balancer may route by the name.
            if dead.iter().any(|dead| dead.trusting(endpoint.trust.clone()) == *endpoint) {
                continue;
            }
            let kept = self
                .link
                .client
                .take()
                .filter(|(kept, client)| Some(*kept) == auth && client.endpoint == *endpoint);
            let mut client = kept.map_or_else(
                || Client::new(&self.dialer, endpoint.clone(), credential.clone()),
                |kept| kept.1,
            );
            let result = self.make(call, &mut client).await;
            let error = match result {
                Ok(progress) => {
                    (self.link.endpoint, self.link.client) =
                        (Some(endpoint.clone()), auth.map(|auth| (auth, client)));
                    return Ok((progress, setback.map(|Setback(_, problem)| problem)));
                }
                Err(error) => error,
            };
            let this = Setback(error.failure(), explain::failed_request(&error, endpoint, auth, &orders));
            let is_about_the_csr = matches!(call, Call::Get { .. } if this.0.is(404)) || this.0.is(409);
            if is_about_the_csr {
                (self.link.endpoint, self.link.client) =
                    (Some(endpoint.clone()), auth.map(|auth| (auth, client)));
                return Err(this);
            }
            let active_endpoint = self.held.active_endpoint.as_ref();
            // Any refusal by another server than the home may be that server's own fault.
            if !this.0.is_worth_another_server() && active_endpoint == Some(endpoint) {
                setback = Some(this);
                break;
            }
            dead.extend(Some(endpoint).filter(|_| !error.is_untrusted() && !error.is_proxy_untrusted()));
            // A server that answered says more than one that did not. But another cluster's 401 says nothing
            // of the certificate, and must not pull the box over there during an outage.
            let is_foreign = auth == Some(Auth::Own)
                && active_endpoint.is_some_and(|active_endpoint| {
                    active_endpoint.compare_cluster(endpoint, &[]) == ClusterMatch::Different
                });
            let says_more = this.0 != Failure::Network && !is_foreign;
            setback = setback.filter(|earlier| earlier.0 != Failure::Network || !says_more).or(Some(this));
        }
        self.link.endpoint = None;
        Err(setback.unwrap_or_else(|| Setback(Failure::Network, explain::no_server())))
    }

    /// A call that is not about a CSR gives `PendingKey`, which nobody reads.
    async fn make(&mut self, call: &Call<'_>, client: &mut Client) -> Result<Progress, ApiError> {
        let version = self.link.version.take();
        match *call {
            Call::Time => match client.authenticate("").await {
                Ok(()) | Err(ApiError::Status { code: 401 | 403, .. }) => Ok(Progress::Pending),
                Err(error) => Err(error),
            },
            Call::Authenticate { user } => client.authenticate(user).await.map(|()| Progress::Pending),
            Call::Get { name } => Ok(csr::get(client, name).await?.progress),
            Call::Create { name, pem, key, recovery_key } => {
                if recovery_key.is_some() {
                    // The proof holds the cluster's time, which a box that has been off must hear first.
                    client.authenticate("").await?;
                }
                let (spec, now) = (&self.orders.spec, self.dialer.clock.now().cluster.seconds());
                let claim = RecoveryClaim { signer: &spec.signer, subject: &spec.subject, key };
                let proof = recovery_key.and_then(|own| RecoveryProof::sign(own, claim, now).ok());
                let created = csr::create(client, name, spec, pem, proof.as_ref()).await?;
                self.link.version = Some(created.version).filter(|version| !version.is_empty());
                Ok(created.progress)
            }
            Call::Watch { name, approved, span } => {
                let last = if approved { Progress::Approved } else { Progress::Pending };
                csr::watch(client, name, version.as_deref(), last, span).await
            }
        }
    }

    async fn credential(&self, auth: Auth) -> Result<Credential, Setback> {
        match (auth, &self.link.client) {
            // A plugin is not run again for each step.
            (_, Some((kept, client))) if *kept == auth => Ok(client.credential.clone()),
            (Auth::Anonymous, _) => Ok(Credential::default()),
            (Auth::Own, _) => self
                .held
                .current
                .as_ref()
                .map(|own| own.pair.clone().into())
                .ok_or_else(|| internal("there is no certificate")),
            (Auth::Fallback(index), _) => {
                let fallback = self
                    .orders
                    .fallbacks
                    .get(index)
                    .ok_or_else(|| internal("there is no such credential"))?;
                let lease = keylet_kube::exec_plugin::obtain(&fallback.login).await;
                lease.map(|lease| lease.credential).map_err(|problem| Setback(Failure::Credential, problem))
            }
        }
    }

    async fn write(
        &self,
        change: impl FnOnce(&Store) -> Result<(), StoreError> + Send + 'static,
    ) -> Result<Outcome<Problem>, Setback> {
        let written = super::write(&self.store, Box::new(change)).await;
        written.map(|()| Outcome::Done).map_err(|error| Setback(Failure::Disk, error.into()))
    }

    fn pending(&self) -> Result<&PendingKey, Setback> {
        self.held.pending.as_ref().ok_or_else(|| internal("there is no pending key"))
    }

    fn candidate(&self) -> Result<StoredCertificate, Setback> {
        let (pair, validity) =
            self.pending()?.candidate.clone().ok_or_else(|| internal("there is no candidate"))?;
        Ok(StoredCertificate { pair, validity, hardware: self.orders.hardware.clone() })
    }
}

fn internal(cause: impl std::fmt::Display) -> Setback {
    Setback(
        Failure::Credential,
        Problem::new(Reason::SystemError, cause, "restart keylet, and report this if it comes back"),
    )
}
