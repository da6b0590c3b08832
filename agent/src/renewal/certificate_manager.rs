//! The driver of one certificate's [`Lifecycle`].

use std::pin::Pin;
use std::rc::Rc;

use keylet_core::lifecycle::{self, Lifecycle, Stored};
use keylet_core::limits;
use keylet_core::max_lifetime::MaxLifetime;
use keylet_core::protocol::{Action, ActionId, Auth, CsrState, Outcome, RenewalBlocker, State};
use keylet_core::time::{BootTime, Now};
use keylet_kube::problem::Problem;
use keylet_kube::transport::Endpoint;
use smol::future::{self, FutureExt};

use super::action::ActionRunner;
use super::async_store::AsyncStore;
use super::config::{CurrentIdentity, ManagerConfig};
use super::failover::Session;
use super::problems;
use crate::system::System;

/// Keeps one certificate valid, as client-go's certificate manager does. Call [`Self::step`] in a loop.
pub struct CertificateManager {
    store: AsyncStore,
    system: System,
    config: Rc<ManagerConfig>,
    identity: CurrentIdentity,
    lifecycle: Lifecycle<Problem>,
    /// `None` while a running action has it.
    session: Option<Session>,
    running: Option<RunningAction>,
    /// Until then the last CSR is no problem while it is pending, since an approver's answer may be on its way.
    approval_grace_end: Option<BootTime>,
    /// The cluster's limit when that CSR was created. A signer that ignores it then causes no further renewal.
    submitted_under: MaxLifetime,
    failures: u64,
    replacements: u32,
    last_contact: Option<BootTime>,
    /// [`Session::unverified`] after the last request.
    unverified: Vec<Endpoint>,
}

struct RunningAction {
    id: ActionId,
    action: Action,
    future: Pin<Box<dyn Future<Output = (ActionRunner, Outcome<Problem>)>>>,
}

impl CertificateManager {
    /// Starts from `identity`, which is what `store` holds. Nothing happens before the first step.
    pub fn new(store: AsyncStore, system: &System, config: ManagerConfig, identity: CurrentIdentity) -> Self {
        Self {
            lifecycle: new_lifecycle(&config, &identity, system.clock().random()),
            config: Rc::new(config),
            system: system.clone(),
            store,
            identity,
            session: None,
            running: None,
            approval_grace_end: None,
            replacements: 0,
            submitted_under: MaxLifetime::Unknown,
            failures: 0,
            last_contact: None,
            unverified: Vec::new(),
        }
    }

    /// Works until an action has ended or the state has changed with time. Dropping the future loses nothing.
    pub async fn step(&mut self) {
        let (now, max_lifetime) = (self.now(), self.system.max_lifetime.get());
        let current = self.identity.current.as_ref();
        let is_in_wrong_store =
            current.is_some_and(|current| current.pair.key().store() != self.config.key_store);
        self.lifecycle.set_unfit(is_in_wrong_store || self.must_shorten(max_lifetime, now));
        if let Some((id, action)) = self.lifecycle.next_action(now) {
            self.start(id, action);
        } else if let Some(session) = &mut self.session {
            session.disconnect();
        }
        let grace_end = self.approval_grace_end.filter(|end| *end > now.boot);
        let wake_at = self.lifecycle.wake_at(now).into_iter().chain(grace_end).min();
        let timer = async {
            self.system.clock().sleep_until(wake_at).await;
            None
        };
        let new_limit = async {
            self.system.max_lifetime.differs_from(&max_lifetime).await;
            None
        };
        let action = async {
            match &mut self.running {
                Some(running) => Some(running.future.as_mut().await),
                None => future::pending().await,
            }
        };
        if let Some(result) = action.or(timer).or(new_limit).await {
            self.finish(result);
        }
    }

    /// Waits for a write to the store that is under way, so that the store can be read or given to another.
    pub async fn finish_writing(&mut self) {
        if let Some(running) = self.running.as_mut().filter(|running| running.action.writes()) {
            let result = running.future.as_mut().await;
            self.finish(result);
        }
    }

    /// Takes a new configuration, and what the store holds now. Call [`Self::finish_writing`] first.
    pub fn update(&mut self, config: ManagerConfig, identity: CurrentIdentity) {
        let key = |identity: &CurrentIdentity| identity.pending.as_ref().map(|pending| pending.key.pin());
        // A pending key that has gone from the disk is still good in memory.
        let has_new_key = key(&identity).is_some_and(|new| Some(new) != key(&self.identity));
        if identity.current != self.identity.current
            || has_new_key
            || config.key_store != self.config.key_store
            || !config.spec.asks_the_same(&self.config.spec)
        {
            self.lifecycle = new_lifecycle(&config, &identity, self.system.clock().random());
            self.identity = identity;
            self.replacements += 1;
        } else if config == *self.config {
            return;
        } else if config.is_reordering_of(&self.config) {
            // Another server has become the active one. Starting over would let two failing servers undo each back-off.
            (self.config, self.identity.active_endpoint) = (Rc::new(config), identity.active_endpoint);
            return;
        } else {
            if (ManagerConfig { fallbacks: self.config.fallbacks.clone(), ..config.clone() }) == *self.config
            {
                self.lifecycle.fallbacks_changed(self.now(), config.fallbacks.len());
            } else {
                self.lifecycle.reloaded(self.now(), config.policy, config.fallbacks.len());
            }
            self.identity.active_endpoint = identity.active_endpoint;
        }
        self.config = Rc::new(config);
        self.running.take_if(|running| !self.lifecycle.awaits(running.id));
        self.session = None;
    }

    /// Renews without waiting for the renewal time.
    pub fn renew_now(&mut self) {
        self.lifecycle.renew_now(self.now());
    }

    /// Retries what has failed without waiting out the back-off.
    pub fn network_changed(&mut self) {
        self.lifecycle.network_changed(self.now());
    }

    /// Checks with the server that it still accepts the certificate.
    pub fn request_check(&mut self) {
        self.lifecycle.request_check(self.now());
    }

    pub fn identity(&self) -> &CurrentIdentity {
        &self.identity
    }

    pub fn config(&self) -> &ManagerConfig {
        &self.config
    }

    pub fn state(&self) -> State {
        self.lifecycle.state(self.now())
    }

    /// How many actions have failed so far. An observer tells a new failure from an old one by it.
    pub fn failures(&self) -> u64 {
        self.failures
    }

    /// How often it has started over from the store, as after a `join`.
    pub fn replacements(&self) -> u32 {
        self.replacements
    }

    /// When a request last succeeded.
    pub fn last_contact(&self) -> Option<BootTime> {
        self.last_contact
    }

    /// The endpoints at which link certificates might lead to a CA that verifies the server.
    ///
    /// A box with a certificate follows them only from its own CAs, since a bootstrap kubeconfig may be another cluster's.
    pub fn unverified_endpoints(&self) -> Vec<Endpoint> {
        let own = self.identity.active_endpoint.as_ref().filter(|_| self.identity.current.is_some());
        let mut endpoints = self.unverified.clone();
        endpoints
            .retain(|it| self.config.endpoints.contains(it) && own.is_none_or(|own| own.trust == it.trust));
        endpoints
    }

    /// The name of the outstanding CSR.
    pub fn request_name(&self) -> Option<String> {
        let pending = self.identity.pending.as_ref().filter(|_| self.lifecycle.has_request())?;
        Some(self.config.spec.request_name(&pending.key))
    }

    /// What keeps the certificate from being issued, renewed or accepted, if anything does.
    pub fn problem(&self) -> Option<Problem> {
        let now = self.now();
        let (name, signer) = (|| self.request_name().unwrap_or_default(), &self.config.spec.signer);
        Some(match self.lifecycle.blocker(now)? {
            RenewalBlocker::Failed(_, _, problem)
            | RenewalBlocker::Refused(problem)
            | RenewalBlocker::Elsewhere(problem) => problem,
            RenewalBlocker::NoCredential => {
                let end = self.identity.current.as_ref().map(|current| current.validity.not_after);
                problems::no_credential(end.filter(|end| *end <= now.cluster))
            }
            RenewalBlocker::Pending if self.approval_grace_end.is_some_and(|end| now.boot < end) => {
                return None;
            }
            RenewalBlocker::Pending => problems::approval_pending(&name()),
            RenewalBlocker::Unsigned => problems::not_signed(&name(), signer),
            RenewalBlocker::Stale => problems::never_usable(signer),
        })
    }

    pub fn now(&self) -> Now {
        self.system.clock().now()
    }

    /// Whether to replace a certificate that is over the cluster's limit. The box keeps its own until it can recover.
    fn must_shorten(&self, limit: MaxLifetime, now: Now) -> bool {
        let can_recover = self.config.fallbacks.iter().any(|fallback| fallback.recovery_key.is_some());
        let remaining =
            self.identity.current.as_ref().map(|current| current.validity.not_after.since(now.cluster));
        limit != self.submitted_under
            && self.config.spec.is_signed_by_kubernetes()
            && (can_recover || !self.config.policy.renews_itself)
            && remaining.is_some_and(|remaining| limit.is_exceeded_by(remaining))
    }

    fn start(&mut self, id: ActionId, action: Action) {
        let credential = match action.auth() {
            Some(Auth::Own) => "the certificate",
            None if action == Action::Prove => "the new certificate",
            auth => self.config.fallback(auth).map_or("no credential", |fallback| &fallback.label),
        };
        log::debug!("{action:?}, with {credential}");
        let mut runner = ActionRunner {
            store: self.store.clone(),
            system: self.system.clone(),
            config: self.config.clone(),
            identity: self.identity.clone(),
            session: self.session.take().unwrap_or_default(),
        };
        let future = Box::pin(async move {
            let outcome = runner.perform(action).await;
            (runner, outcome)
        });
        self.running = Some(RunningAction { id, action, future });
    }

    fn finish(&mut self, (runner, outcome): (ActionRunner, Outcome<Problem>)) {
        let Some(RunningAction { id, action, .. }) = self.running.take() else { return };
        let now = self.now();
        match &outcome {
            Outcome::Failed(_, problem) | Outcome::Csr(CsrState::Refused(problem)) => {
                log::debug!("{action:?} failed: {}", problem.message);
                self.failures += 1;
            }
            _ if action.writes() => {}
            _ => self.last_contact = Some(now.boot),
        }
        if matches!(action, Action::Submit(_)) && matches!(outcome, Outcome::Csr(_)) {
            // The watch takes as long as the creation did, and longer for its larger reply.
            let link_delay = (runner.session.create_time * 2).min(limits::SLOW_LINK_MAX);
            self.approval_grace_end = Some(now.boot + limits::APPROVAL_GRACE + link_delay);
            self.submitted_under = self.system.max_lifetime.get();
        }
        if matches!(outcome, Outcome::Csr(CsrState::Refused(_))) {
            self.submitted_under = MaxLifetime::Unknown;
        }
        if !action.writes() {
            self.unverified.clone_from(&runner.session.unverified);
        }
        // A session of an earlier configuration may hold a fallback credential that has been replaced.
        let is_current = runner.config.is_reordering_of(&self.config) || action == Action::Prove;
        (self.identity, self.session) = (runner.identity, Some(runner.session).filter(|_| is_current));
        self.lifecycle.handle(now, id, outcome);
    }
}

fn new_lifecycle(config: &ManagerConfig, identity: &CurrentIdentity, seed: u64) -> Lifecycle<Problem> {
    let pending = identity.pending.as_ref().map(|pending| match &pending.candidate {
        Some((_, validity)) => lifecycle::Pending::Candidate(*validity),
        None => lifecycle::Pending::Key,
    });
    let stored = Stored { current: identity.current.as_ref().map(|current| current.validity), pending };
    Lifecycle::new(config.policy, stored, config.fallbacks.len(), seed)
}
