//! The credential that the local API proxy (`keylet proxy`) uses now, with the last one that worked as a fallback.

mod reloader;

use std::cell::RefCell;
use std::rc::Rc;

use keylet_core::limits;
use keylet_core::time::BootTime;
use smol::channel::{self, Receiver, Sender};
use smol::lock::Mutex;

pub use self::reloader::KubeconfigReloader;
use crate::clock::local_time;
use crate::exec_plugin::{self, CachedCredential};
use crate::kubeconfig::ClientConfig;
use crate::problem::{Problem, Reason};

/// Supplies the server and credential for each request of the local API proxy.
/// It runs any exec plugin, and caches the result.
pub struct CredentialSource {
    access: RefCell<Result<Rc<ClientConfig>, Problem>>,
    /// Locked while a plugin runs, so that many clients cause one run.
    current: Mutex<Option<Rc<ActiveCredential>>>,
    last_good: RefCell<Option<Rc<ActiveCredential>>>,
    failure: RefCell<Option<PluginFailure>>,
    reload_requests: (Sender<ReloadRequest>, Receiver<ReloadRequest>),
}

/// A plugin's failed run. It is cached briefly, or each client that waited for it would start another.
struct PluginFailure {
    access: Rc<ClientConfig>,
    problem: Problem,
    until: BootTime,
}

/// A server and a credential, ready to use. A connection is reused only with the same `Rc` of this.
pub struct ActiveCredential {
    pub access: Rc<ClientConfig>,
    pub cached: CachedCredential,
}

/// Sent after a failed request to ask for the kubeconfig to be reloaded.
/// The sender resumes when this is dropped.
pub struct ReloadRequest(#[expect(dead_code, reason = "its drop is the signal")] Sender<()>);

impl Default for CredentialSource {
    fn default() -> Self {
        let unread = Problem::new(Reason::TokenNeeded, "no credential has been read yet", "try again");
        Self {
            access: RefCell::new(Err(unread)),
            current: Mutex::new(None),
            last_good: RefCell::new(None),
            failure: RefCell::new(None),
            reload_requests: channel::bounded(1),
        }
    }
}

impl CredentialSource {
    /// Replaces the configuration, and returns whether it changed. An error says why there is none.
    pub fn set(&self, access: Result<ClientConfig, Problem>) -> bool {
        let is_new = self.access.borrow().as_deref() != access.as_ref();
        if is_new {
            drop(self.access.replace(access.map(Rc::new)));
        }
        is_new
    }

    /// The configuration that was last set.
    pub fn access(&self) -> Result<Rc<ClientConfig>, Problem> {
        self.access.borrow().clone()
    }

    /// Waits for a request to reload. The task that calls [`CredentialSource::set`] should call this too.
    pub async fn next_reload_request(&self) -> Option<ReloadRequest> {
        self.reload_requests.1.recv().await.ok()
    }

    /// The credential to use now. The plugin is run if there is one and its last result has expired.
    pub async fn current(&self) -> Result<Rc<ActiveCredential>, Problem> {
        self.credential_other_than(None).await
    }

    /// Reloads the configuration after a request with `active` has failed, and returns another credential to
    /// try, if any.
    pub async fn after_failure(
        &self,
        active: &Rc<ActiveCredential>,
        was_refused: bool,
    ) -> Option<Rc<ActiveCredential>> {
        let (reload_request, done) = channel::bounded(1);
        if self.reload_requests.0.send(ReloadRequest(reload_request)).await.is_ok() {
            let _ = done.recv().await;
        }
        let is_other = |next: &Rc<ActiveCredential>| {
            next.access != active.access || next.cached.credential != active.cached.credential
        };
        let fresh =
            self.credential_other_than(Some(active).filter(|_| was_refused)).await.ok().filter(is_other);
        // The old credential stays as a fallback until the new one has worked. That holds only for the same
        // server, CAs and user: otherwise the request would do what the operator no longer means.
        fresh.or_else(|| self.last_good_for(&active.access).filter(is_other))
    }

    /// Records that the server accepted `active`, which makes it the fallback.
    pub fn worked(&self, active: &Rc<ActiveCredential>) {
        self.last_good.replace(Some(active.clone()));
    }

    /// Records that the server refused `active`, so it is no longer the fallback.
    pub fn refused(&self, active: &Rc<ActiveCredential>) {
        self.last_good.borrow_mut().take_if(|good| Rc::ptr_eq(good, active));
    }

    async fn credential_other_than(
        &self,
        refused: Option<&Rc<ActiveCredential>>,
    ) -> Result<Rc<ActiveCredential>, Problem> {
        let mut current = self.current.lock().await;
        let access = self.access()?;
        let kept = current.clone().filter(|active| Rc::ptr_eq(&active.access, &access));
        let is_stale = |active: &Rc<ActiveCredential>| {
            refused.is_some_and(|refused| Rc::ptr_eq(refused, active))
                || active.cached.until.is_some_and(|until| until <= local_time().wall.seconds())
        };
        if let Some(active) = kept.filter(|active| access.login.plugin.is_none() || !is_stale(active)) {
            return Ok(active);
        }
        let recent = self
            .failure
            .take()
            .filter(|failure| Rc::ptr_eq(&failure.access, &access) && local_time().boot < failure.until);
        let failure = match recent {
            Some(failure) => failure,
            None => match exec_plugin::obtain(&access.login).await {
                Ok(cached) => {
                    return Ok(current.insert(Rc::new(ActiveCredential { access, cached })).clone());
                }
                Err(problem) => PluginFailure {
                    access: access.clone(),
                    problem,
                    until: local_time().boot + limits::RETRY_FIRST,
                },
            },
        };
        let problem = failure.problem.clone();
        self.failure.replace(Some(failure));
        self.last_good_for(&access).ok_or(problem)
    }

    fn last_good_for(&self, access: &ClientConfig) -> Option<Rc<ActiveCredential>> {
        self.last_good.borrow().clone().filter(|good| good.access.is_same_user(access))
    }
}
