//! Keeps one identity: performs what its [`Lifecycle`] decides, and explains where it stands.

mod explain;
mod job;

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;

use keylet_core::lifecycle::{self, Lifecycle, Policy, Stored};
use keylet_core::limits;
use keylet_core::protocol::{Action, ActionId, Auth, CsrState, Outcome, RenewalBlocker, State};
use keylet_core::time::{BootTime, Now};
use keylet_kube::kubeconfig::AuthInfo;
use keylet_kube::pki::{CertificateSpec, PrivateKey};
use keylet_kube::problem::Problem;
use keylet_kube::transport::{Dialer, Endpoint};
use keylet_platform::clock::Alarm;
use keylet_platform::machine::Serial;
use smol::future::{self, FutureExt};

pub use self::explain::{failed_request, no_credential, no_server, rejected_fallback};
use self::job::{Job, Link};
use crate::store::{PendingKey, Store, StoreError, StoredCertificate};

/// What is asked for, where, and with which means.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ManagerConfig {
    pub spec: CertificateSpec,
    pub policy: Policy,
    /// Credentials to ask with when the identity's own will not do.
    pub fallbacks: Vec<Fallback>,
    /// Every way to the cluster, best first.
    pub endpoints: Vec<Endpoint>,
    /// How many of the first `endpoints` the operator wants in place of the present home.
    pub wanted: usize,
    /// What new keys are tied to.
    pub hardware: Option<Serial>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fallback {
    /// Names it in messages: "the credential in FILE".
    pub label: String,
    pub login: AuthInfo,
    /// Those of the orders' endpoints that it may be shown to.
    pub endpoints: Vec<Endpoint>,
    /// With the fleet's recovery token, the key that vouches for each request.
    pub recovery_key: Option<PrivateKey>,
}

/// What the identity has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CurrentIdentity {
    pub current: Option<StoredCertificate>,
    pub pending: Option<PendingKey>,
    pub active_endpoint: Option<Endpoint>,
}

pub struct CertificateManager {
    store: Arc<Store>,
    dialer: Dialer,
    orders: Rc<ManagerConfig>,
    held: CurrentIdentity,
    lifecycle: Lifecycle<Problem>,
    /// `None` while a job has it.
    link: Option<Link>,
    running: Option<Running>,
    alarm: Alarm,
    submitted_at: Option<BootTime>,
    /// How many actions have ended badly, so that an observer can tell fresh trouble from old.
    pub setbacks: u64,
    pub last_contact: Option<BootTime>,
}

struct Running {
    id: ActionId,
    action: Action,
    job: Pin<Box<dyn Future<Output = (Job, Outcome<Problem>)>>>,
}

impl ManagerConfig {
    fn fallback(&self, auth: Option<Auth>) -> Option<&Fallback> {
        if let Some(Auth::Fallback(index)) = auth { self.fallbacks.get(index) } else { None }
    }
}

impl CertificateManager {
    pub fn new(
        store: Arc<Store>,
        dialer: Dialer,
        orders: ManagerConfig,
        held: CurrentIdentity,
    ) -> Result<Self, Problem> {
        Ok(Self {
            lifecycle: start(&orders, &held),
            orders: Rc::new(orders),
            alarm: Alarm::new().map_err(|error| Problem::system("make a timer", error))?,
            store,
            dialer,
            held,
            link: None,
            running: None,
            submitted_at: None,
            setbacks: 0,
            last_contact: None,
        })
    }

    /// Works until an action has ended or the state has changed with time. Dropping the future loses nothing.
    pub async fn step(&mut self) {
        let now = self.now();
        if let Some((id, action)) = self.lifecycle.next_action(now) {
            let with = match action.auth() {
                Some(Auth::Own) => "the certificate",
                None if action == Action::Prove => "the new certificate",
                auth => self.orders.fallback(auth).map_or("no credential", |fallback| &fallback.label),
            };
            log::debug!("{action:?}, with {with}");
            let mut job = Job {
                store: self.store.clone(),
                dialer: self.dialer.clone(),
                orders: self.orders.clone(),
                held: self.held.clone(),
                link: self.link.take().unwrap_or_default(),
            };
            let job = Box::pin(async move {
                let outcome = job.perform(action).await;
                (job, outcome)
            });
            self.running = Some(Running { id, action, job });
        } else if let Some(link) = &mut self.link {
            link.hang_up();
        }
        let grace = self.submitted_at.map(|at| at + limits::APPROVAL_GRACE).filter(|end| *end > now.boot);
        let wake_at = self.lifecycle.wake_at(now).into_iter().chain(grace).min();
        let alarm = async {
            if let Err(error) = self.alarm.until(wake_at.map(|time| time.0)).await {
                log::error!("the timer failed: {error}");
                smol::Timer::after(limits::RETRY_FIRST).await;
            }
            None
        };
        let ended = async {
            match &mut self.running {
                Some(running) => Some(running.job.as_mut().await),
                None => future::pending().await,
            }
        };
        if let Some(ended) = ended.or(alarm).await {
            self.finish(ended);
        }
    }

    /// Lets a write that is under way end, so that the store can be read or given to another.
    pub async fn settle(&mut self) {
        if let Some(running) = self.running.as_mut().filter(|running| running.action.writes()) {
            let ended = running.job.as_mut().await;
            self.finish(ended);
        }
    }

    /// Takes new orders, and what the store holds now. Unchanged ones cause nothing. Call `settle` first.
    pub fn update(&mut self, orders: ManagerConfig, held: CurrentIdentity) {
        let key = |held: &CurrentIdentity| held.pending.as_ref().map(|pending| pending.key.pin());
        // A key that has gone from the disk is still good in memory.
        let has_new_key = key(&held).is_some_and(|new| Some(new) != key(&self.held));
        if held.current != self.held.current || has_new_key || !orders.spec.asks_the_same(&self.orders.spec) {
            self.lifecycle = start(&orders, &held);
            self.held = held;
        } else if orders != *self.orders {
            self.lifecycle.reloaded(self.now(), orders.policy, orders.fallbacks.len());
            self.held.active_endpoint = held.active_endpoint;
        } else {
            return;
        }
        self.orders = Rc::new(orders);
        self.running.take_if(|running| !self.lifecycle.awaits(running.id));
        self.link = None;
    }

    /// Passes an event on to the lifecycle, such as [`Lifecycle::renew_now`].
    pub fn tell(&mut self, event: fn(&mut Lifecycle<Problem>, Now)) {
        event(&mut self.lifecycle, self.dialer.clock.now());
    }

    pub fn held(&self) -> &CurrentIdentity {
        &self.held
    }

    pub fn orders(&self) -> &ManagerConfig {
        &self.orders
    }

    pub fn state(&self) -> State {
        self.lifecycle.state(self.now())
    }

    /// The name of the outstanding CSR.
    pub fn request_name(&self) -> Option<String> {
        let pending = self.held.pending.as_ref().filter(|_| self.lifecycle.has_request())?;
        Some(self.orders.spec.request_name(&pending.key))
    }

    pub fn problem(&self) -> Option<Problem> {
        let now = self.now();
        match self.lifecycle.blocker(now)? {
            RenewalBlocker::Pending
                if self.submitted_at.is_some_and(|at| now.boot < at + limits::APPROVAL_GRACE) =>
            {
                None
            }
            blocker => Some(explain::blocker(blocker, self, now)),
        }
    }

    fn finish(&mut self, (job, outcome): (Job, Outcome<Problem>)) {
        let Some(Running { id, action, .. }) = self.running.take() else { return };
        let now = self.now();
        match &outcome {
            Outcome::Failed(_, problem) | Outcome::Csr(CsrState::Refused(problem)) => {
                log::debug!("{action:?} failed: {}", problem.message);
                self.setbacks += 1;
            }
            _ if action.writes() => {}
            _ => self.last_contact = Some(now.boot),
        }
        if matches!(action, Action::Submit(_)) && matches!(outcome, Outcome::Csr(_)) {
            self.submitted_at = Some(now.boot);
        }
        (self.held, self.link) = (job.held, Some(job.link));
        self.lifecycle.handle(now, id, outcome);
    }

    pub fn now(&self) -> Now {
        self.dialer.clock.now()
    }
}

type Change = Box<dyn FnOnce(&Store) -> Result<(), StoreError> + Send>;

/// Changes the store off the event loop, since a sync on an SD card can take seconds.
pub async fn write(store: &Arc<Store>, change: Change) -> Result<(), StoreError> {
    let store = store.clone();
    let written = smol::unblock(move || {
        let dir = &store.layout().state_dir;
        // Retrying on a full disk must not wear it. A directory that has gone is made again.
        match keylet_platform::disk::check_writable(dir) {
            Err(error) if error.kind() != std::io::ErrorKind::NotFound => {
                Err(crate::store::cannot_write(dir)(error))
            }
            _ => change(&store),
        }
    });
    written.await
}

fn start(orders: &ManagerConfig, held: &CurrentIdentity) -> Lifecycle<Problem> {
    let pending = held.pending.as_ref().map(|pending| match &pending.candidate {
        Some((_, validity)) => lifecycle::Pending::Candidate(*validity),
        None => lifecycle::Pending::Key,
    });
    let stored = Stored { current: held.current.as_ref().map(|current| current.validity), pending };
    Lifecycle::new(orders.policy, stored, orders.fallbacks.len(), keylet_kube::clock::seed())
}
