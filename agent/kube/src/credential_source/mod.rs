//! The credential that the proxy uses at this moment, and the last one that was seen to work.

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

pub struct CredentialSource {
    access: RefCell<Result<Rc<ClientConfig>, Problem>>,
    /// Locked while a plugin runs, so that many clients cause one run.
    current: Mutex<Option<Rc<ActiveCredential>>>,
    last_good: RefCell<Option<Rc<ActiveCredential>>>,
    failure: RefCell<Option<Failure>>,
    doubts: (Sender<ReloadRequest>, Receiver<ReloadRequest>),
}

/// A plugin's last run. It stands for a moment, or each client that waited for it would start another.
struct Failure {
    access: Rc<ClientConfig>,
    problem: Problem,
    until: BootTime,
}

/// A server and a credential, ready to use. A connection belongs to one grant, by identity.
pub struct ActiveCredential {
    pub access: Rc<ClientConfig>,
    pub lease: CachedCredential,
}

/// A request has failed, and waits until this is dropped for the source to be read again.
pub struct ReloadRequest(#[expect(dead_code, reason = "its drop is the signal")] Sender<()>);

impl Default for CredentialSource {
    fn default() -> Self {
        let unread = Problem::new(Reason::TokenNeeded, "no credential has been read yet", "try again");
        Self {
            access: RefCell::new(Err(unread)),
            current: Mutex::new(None),
            last_good: RefCell::new(None),
            failure: RefCell::new(None),
            doubts: channel::bounded(1),
        }
    }
}

impl CredentialSource {
    /// Returns whether anything changed. An error says why there is nothing to use.
    pub fn set(&self, access: Result<ClientConfig, Problem>) -> bool {
        let is_new = self.access.borrow().as_deref() != access.as_ref();
        if is_new {
            drop(self.access.replace(access.map(Rc::new)));
        }
        is_new
    }

    pub fn access(&self) -> Result<Rc<ClientConfig>, Problem> {
        self.access.borrow().clone()
    }

    /// For whoever feeds [`CredentialSource::set`].
    pub async fn next_reload_request(&self) -> Option<ReloadRequest> {
        self.doubts.1.recv().await.ok()
    }

    pub async fn grant(&self) -> Result<Rc<ActiveCredential>, Problem> {
        self.grant_other_than(None).await
    }

    /// Reads the source again after `grant` has failed, and returns what to try next, if anything.
    pub async fn after_failure(
        &self,
        grant: &Rc<ActiveCredential>,
        was_refused: bool,
    ) -> Option<Rc<ActiveCredential>> {
        let (doubt, done) = channel::bounded(1);
        if self.doubts.0.send(ReloadRequest(doubt)).await.is_ok() {
            let _ = done.recv().await;
        }
        let is_other = |next: &Rc<ActiveCredential>| {
            next.access != grant.access || next.lease.credential != grant.lease.credential
        };
        let fresh = self.grant_other_than(Some(grant).filter(|_| was_refused)).await.ok().filter(is_other);
        // A new credential displaces the old only once it works. Never across servers, CAs or users:
        // the request would then do what the operator no longer means.
        fresh.or_else(|| self.last_good_for(&grant.access).filter(is_other))
    }

    pub fn worked(&self, grant: &Rc<ActiveCredential>) {
        self.last_good.replace(Some(grant.clone()));
    }

    /// The server refused `grant`, so it is nothing to fall back on.
    pub fn refused(&self, grant: &Rc<ActiveCredential>) {
        self.last_good.borrow_mut().take_if(|good| Rc::ptr_eq(good, grant));
    }

    async fn grant_other_than(
        &self,
        refused: Option<&Rc<ActiveCredential>>,
    ) -> Result<Rc<ActiveCredential>, Problem> {
        let mut current = self.current.lock().await;
        let access = self.access()?;
        let kept = current.clone().filter(|grant| Rc::ptr_eq(&grant.access, &access));
        let is_spent = |grant: &Rc<ActiveCredential>| {
            refused.is_some_and(|refused| Rc::ptr_eq(refused, grant))
                || grant.lease.until.is_some_and(|until| until <= local_time().wall.seconds())
        };
        if let Some(grant) = kept.filter(|grant| access.login.plugin.is_none() || !is_spent(grant)) {
            return Ok(grant);
        }
        let recent = self
            .failure
            .take()
            .filter(|failure| Rc::ptr_eq(&failure.access, &access) && local_time().boot < failure.until);
        let failure = match recent {
            Some(failure) => failure,
            None => match exec_plugin::obtain(&access.login).await {
                Ok(lease) => return Ok(current.insert(Rc::new(ActiveCredential { access, lease })).clone()),
                Err(problem) => Failure {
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
