//! The loop that every controller runs in: mirrors, passes, retries, and the credential of the moment.

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use keylet_core::backoff::Backoff;
use keylet_core::limits::{self, controller};
use keylet_kube::api::Client;
use keylet_kube::clock::{Clock, seed};
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::observable::Observable;
use keylet_kube::problem::Problem;
use keylet_kube::transport::Dialer;
use smol::Timer;
use smol::future::FutureExt;

use super::mirror::{Follow, ListWatch, Reflector};
use crate::AdminError;

pub struct Session {
    pub supply: CredentialSource,
    pub dialer: Dialer,
}

/// On success, how soon another pass is due even if nothing changes. A fault is logged once and retried
/// with back-off; a 409 is retried in silence, since somebody else was first.
pub type Pass<'a> = Pin<Box<dyn Future<Output = Result<Option<Duration>, AdminError>> + 'a>>;
/// A controller at work.
pub type Task<'a> = Pin<Box<dyn Future<Output = Infallible> + 'a>>;

pub trait Reconciler {
    /// Brings the cluster in line with `seen`, one mirror for each feed. They may change at any `await`.
    fn reconcile<'a>(
        &'a mut self,
        client: &'a mut Client,
        seen: &'a [Reflector],
        clock: &'a Clock,
    ) -> Pass<'a>;
}

pub(super) trait Job {
    fn pass<'a>(&'a mut self, client: &'a mut Client) -> Pass<'a>;
}

struct Reconcile<'a> {
    reconciler: Box<dyn Reconciler>,
    mirrors: &'a [Reflector],
    clock: &'a Clock,
}

impl Session {
    /// Calls `reconciler` once every feed is listed, and again after each change.
    pub fn run(
        &self,
        name: &'static str,
        feeds: Vec<ListWatch>,
        reconciler: Box<dyn Reconciler>,
    ) -> Task<'_> {
        Box::pin(async move {
            let mirrors: Vec<_> = feeds.iter().map(|_| Reflector::default()).collect();
            let (news, silence) = (Observable::default(), Observable::default());
            let reconcile = Reconcile { reconciler, mirrors: &mirrors, clock: &self.dialer.clock };
            let mut all = self.persist(name, Box::new(reconcile), &news);
            for (feed, mirror) in feeds.iter().zip(&mirrors) {
                let follow =
                    Follow { feed, mirror, news: &news, version: None, has_overflowed: false.into() };
                all = both(all, self.persist(name, Box::new(follow), &silence));
            }
            all.await
        })
    }

    fn persist<'a>(
        &'a self,
        name: &'a str,
        mut job: Box<dyn Job + 'a>,
        news: &'a Observable<()>,
    ) -> Task<'a> {
        Box::pin(async move {
            let (mut backoff, mut link) = (Backoff::new(limits::RETRY_GAP, seed()), None);
            let (mut reported, mut seen) = (None, None);
            news.changed(&mut seen).await;
            loop {
                let (outcome, problem) = self.attempt(&mut *job, &mut link).await;
                if problem.is_some() && problem != reported {
                    reported = problem.clone().inspect(|problem| log::warn!("{name}: {problem}"));
                }
                let Some(due) = outcome else {
                    Timer::after(backoff.next_delay(controller::RETRY_MAX)).await;
                    continue;
                };
                if problem.is_none() && reported.take().is_some() {
                    log::info!("{name}: working again");
                }
                backoff.reset();
                let timer = async {
                    due.map_or_else(Timer::never, Timer::after).await;
                };
                timer.or(news.changed(&mut seen)).await;
                Timer::after(controller::PASS_GAP).await;
            }
        })
    }

    /// One pass with the present credential, or if that is refused, with the last one that worked.
    ///
    /// Returns what the pass returned, if it succeeded, and what is wrong, which may be so either way.
    async fn attempt(
        &self,
        job: &mut dyn Job,
        link: &mut Option<Client>,
    ) -> (Option<Option<Duration>>, Option<Problem>) {
        let (mut grant, mut refusal) = match self.supply.grant().await {
            Ok(grant) => (grant, None),
            Err(problem) => return (None, Some(problem)),
        };
        loop {
            let (endpoint, credential) = (&grant.access.endpoint, &grant.lease.credential);
            let kept = link.take().filter(|old| old.endpoint == *endpoint && old.credential == *credential);
            let is_new = kept.is_none();
            let mut client =
                kept.unwrap_or_else(|| Client::new(&self.dialer, endpoint.clone(), credential.clone()));
            // A pass may make no request at all, so its success says nothing of the credential.
            let proof = if is_new { Box::pin(client.authenticate("")).await } else { Ok(()) };
            let outcome = match proof {
                Ok(()) => {
                    if is_new {
                        self.supply.worked(&grant);
                    }
                    job.pass(&mut client).await
                }
                Err(error) => Err(error.into()),
            };
            let error = match outcome {
                Ok(due) => {
                    *link = Some(client);
                    return (Some(due), refusal);
                }
                Err(AdminError::Other(problem)) => return (None, Some(problem)),
                Err(AdminError::Api(error)) => error,
            };
            let problem = (!error.is_status(409)).then(|| crate::explain(&error, &client));
            if !error.is_status(401) {
                return (None, problem);
            }
            self.supply.refused(&grant);
            match self.supply.after_failure(&grant, true).await.filter(|_| refusal.is_none()) {
                Some(other) => (grant, refusal) = (other, problem),
                None => return (None, problem),
            }
        }
    }
}

pub fn both<'a>(first: Task<'a>, second: Task<'a>) -> Task<'a> {
    Box::pin(first.or(second))
}

impl Job for Reconcile<'_> {
    fn pass<'a>(&'a mut self, client: &'a mut Client) -> Pass<'a> {
        if self.mirrors.iter().all(Reflector::is_listed) {
            self.reconciler.reconcile(client, self.mirrors, self.clock)
        } else {
            Box::pin(std::future::ready(Ok(None)))
        }
    }
}
