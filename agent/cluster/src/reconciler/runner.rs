//! The loop that every controller runs in. It retries failed passes, and follows changes of the credential.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits::{self, controller};
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::observable::Observable;
use keylet_kube::problem::Problem;
use keylet_kube::retry::Retry;
use keylet_kube::transport::Dialer;
use smol::future::{self, FutureExt};

use super::any_reflector::AnyReflector;
use super::{LocalBoxFuture, ReconcileResult, run_all};
use crate::client::{AdminClient, AdminError, explain};

/// Runs controllers, all with one source of credentials and one dialer.
#[derive(Default)]
pub struct ControllerRunner {
    pub credentials: CredentialSource,
    pub dialer: Dialer,
    /// For each reflector, whether it has opened its watch and has not failed since.
    watches: RefCell<Vec<Rc<Cell<bool>>>>,
}

/// One pass of a controller, behind a trait object so that the loop around it is compiled once.
trait Pass {
    fn run<'a>(&'a mut self, client: &'a mut AdminClient) -> LocalBoxFuture<'a, ReconcileResult>;
}

impl<F: AsyncFnMut(&mut AdminClient) -> ReconcileResult> Pass for F {
    fn run<'a>(&'a mut self, client: &'a mut AdminClient) -> LocalBoxFuture<'a, ReconcileResult> {
        Box::pin(self(client))
    }
}

/// How one attempt at a pass ended.
enum Attempt {
    Succeeded {
        requeue_after: Option<Duration>,
        /// Set if the server refused the current credential, and the pass succeeded with another.
        refusal: Option<Problem>,
    },
    Failed {
        /// `None` for a 409, which needs no report.
        problem: Option<Problem>,
        retry_after: Option<Duration>,
    },
}

impl ControllerRunner {
    /// Whether every controller's caches follow the API server.
    pub fn is_in_sync(&self) -> bool {
        self.watches.borrow().iter().all(|is_in_sync| is_in_sync.get())
    }

    /// Keeps `reflectors` current, and calls `reconcile` once all are listed and again after each change.
    ///
    /// `name` starts the controller's lines in the log.
    pub async fn run(
        &self,
        name: &str,
        reflectors: &[&AnyReflector],
        mut reconcile: impl AsyncFnMut(&mut AdminClient) -> ReconcileResult,
    ) -> Infallible {
        self.run_passes(name, reflectors, &mut reconcile).await
    }

    async fn run_passes(
        &self,
        name: &str,
        reflectors: &[&AnyReflector],
        reconcile: &mut dyn Pass,
    ) -> Infallible {
        let changes = Observable::default();
        let mut once_synced = async |client: &mut AdminClient| {
            if reflectors.iter().all(|reflector| reflector.has_synced()) {
                reconcile.run(client).await
            } else {
                Ok(None)
            }
        };
        let following = run_all(reflectors.iter().map(|reflector| self.follow(name, reflector, &changes)));
        Box::pin(self.repeat(name, &changes, &mut once_synced, &|| {})).or(following).await
    }

    fn follow<'a>(
        &'a self,
        name: &'a str,
        reflector: &'a AnyReflector,
        changes: &'a Observable<()>,
    ) -> LocalBoxFuture<'a, Infallible> {
        let is_in_sync = Rc::new(Cell::new(false));
        self.watches.borrow_mut().push(is_in_sync.clone());
        Box::pin(async move {
            let never = Observable::default();
            let mut pass =
                async |client: &mut AdminClient| reflector.list_and_watch(client, changes, &is_in_sync).await;
            self.repeat(name, &never, &mut pass, &|| is_in_sync.set(false)).await
        })
    }

    /// Runs `pass` for ever: when it asks to be run again, when `trigger` changes, and with back-off after a failure.
    async fn repeat(
        &self,
        name: &str,
        trigger: &Observable<()>,
        pass: &mut dyn Pass,
        on_failure: &dyn Fn(),
    ) -> Infallible {
        let clock = &self.dialer.clock;
        let mut retry = Retry::new(clock, limits::RETRY_MIN, controller::RETRY_MAX);
        let (mut client, mut reported, mut seen) = (None, None, None);
        trigger.changed(&mut seen).await;
        loop {
            match self.attempt(pass, &mut client).await {
                Attempt::Failed { problem, retry_after } => {
                    on_failure();
                    report_once(name, problem, &mut reported);
                    retry.back_off(retry_after).await;
                }
                Attempt::Succeeded { requeue_after, refusal } => {
                    if refusal.is_none() && reported.take().is_some() {
                        log::info!("{name}: working again");
                    }
                    report_once(name, refusal, &mut reported);
                    retry.succeeded();
                    let timer = requeue_after
                        .map_or_else(|| future::pending().boxed_local(), |span| clock.sleep(span));
                    timer.or(trigger.changed(&mut seen)).await;
                    clock.sleep(controller::RECONCILE_DELAY).await;
                }
            }
        }
    }

    /// Runs `pass` with the current credential, or if the server refuses that, with the last one that worked.
    ///
    /// `kept_client` holds the client of the last successful pass, so that its connection is used again.
    async fn attempt(&self, pass: &mut dyn Pass, kept_client: &mut Option<AdminClient>) -> Attempt {
        let failed = |problem| Attempt::Failed { problem, retry_after: None };
        let (mut active, mut refusal) = match self.credentials.current().await {
            Ok(active) => (active, None),
            Err(problem) => return failed(Some(problem)),
        };
        loop {
            let (endpoint, credential) = (&active.access.endpoint, &active.cached.credential);
            let kept =
                kept_client.take().filter(|old| old.endpoint == *endpoint && old.credential == *credential);
            let is_new = kept.is_none();
            let mut client =
                kept.unwrap_or_else(|| AdminClient::new(&self.dialer, endpoint.clone(), credential.clone()));
            let result = async {
                // A pass may make no request at all, so its success does not show that the credential works.
                if is_new {
                    Box::pin(client.authenticate("")).await?;
                    self.credentials.worked(&active);
                }
                pass.run(&mut client).await
            };
            let error = match result.await {
                Ok(requeue_after) => {
                    *kept_client = Some(client);
                    return Attempt::Succeeded { requeue_after, refusal };
                }
                Err(AdminError::Other(problem)) => return failed(Some(problem)),
                Err(AdminError::Api(error)) => error,
            };
            let problem = (!error.is_status(409)).then(|| explain(&error, &client));
            if !error.is_status(401) {
                return Attempt::Failed { problem, retry_after: error.retry_after() };
            }
            self.credentials.refused(&active);
            match self.credentials.after_failure(&active, true).await.filter(|_| refusal.is_none()) {
                Some(other) => (active, refusal) = (other, problem),
                None => return failed(problem),
            }
        }
    }
}

/// Logs `problem`, unless it is the one that was last `reported`.
fn report_once(name: &str, problem: Option<Problem>, reported: &mut Option<Problem>) {
    if let Some(problem) = problem.filter(|problem| reported.as_ref() != Some(problem)) {
        log::warn!("{name}: {problem}");
        *reported = Some(problem);
    }
}
