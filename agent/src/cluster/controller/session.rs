//! The loop that every controller runs in: mirrors, passes, retries, and the credential of the moment.

use std::convert::Infallible;
use std::pin::Pin;
use std::time::Duration;

use keylet_core::backoff::Backoff;
use keylet_core::limits::{self, controller};
use smol::Timer;
use smol::future::FutureExt;

use super::mirror::{Feed, Follow, Mirror};
use crate::api::Client;
use crate::clock::{Clock, seed};
use crate::cluster::Fault;
use crate::handoff::Supply;
use crate::latest::Latest;
use crate::transport::Dialer;

pub struct Session {
    pub supply: Supply,
    pub dialer: Dialer,
}

/// On success, how soon another pass is due even if nothing changes. A fault is logged once and retried
/// with back-off; a 409 is retried in silence, since somebody else was first.
pub type Pass<'a> = Pin<Box<dyn Future<Output = Result<Option<Duration>, Fault>> + 'a>>;
/// A controller at work.
pub type Task<'a> = Pin<Box<dyn Future<Output = Infallible> + 'a>>;

pub trait Reconciler {
    /// Brings the cluster in line with `seen`, one mirror for each feed. They may change at any `await`.
    fn reconcile<'a>(&'a mut self, client: &'a mut Client, seen: &'a [Mirror], clock: &'a Clock) -> Pass<'a>;
}

pub(super) trait Job {
    fn pass<'a>(&'a mut self, client: &'a mut Client) -> Pass<'a>;
}

struct Reconcile<'a> {
    reconciler: Box<dyn Reconciler>,
    mirrors: &'a [Mirror],
    clock: &'a Clock,
}

impl Session {
    /// Calls `reconciler` once every feed is listed, and again after each change.
    pub fn run(&self, name: &'static str, feeds: Vec<Feed>, reconciler: Box<dyn Reconciler>) -> Task<'_> {
        Box::pin(async move {
            let mirrors: Vec<_> = feeds.iter().map(|_| Mirror::default()).collect();
            let (news, silence) = (Latest::default(), Latest::default());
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

    fn persist<'a>(&'a self, name: &'a str, mut job: Box<dyn Job + 'a>, news: &'a Latest<()>) -> Task<'a> {
        Box::pin(async move {
            let mut backoff = Backoff::new(limits::RETRY_GAP, seed());
            let (mut kept, mut instead, mut reported, mut seen) = (None::<Client>, None, None, None);
            news.changed(&mut seen).await;
            loop {
                let grant = match instead.take() {
                    Some(grant) => Ok(grant),
                    None => self.supply.grant().await,
                };
                let problem = match grant {
                    Err(problem) => Some(problem),
                    Ok(grant) => {
                        let (endpoint, credential) = (&grant.access.endpoint, &grant.lease.credential);
                        kept.take_if(|old| old.endpoint != *endpoint || old.credential != *credential);
                        let connect = || Client::new(&self.dialer, endpoint.clone(), credential.clone());
                        let client = kept.get_or_insert_with(connect);
                        match job.pass(client).await {
                            Ok(due) => {
                                if reported.take().is_some() {
                                    log::info!("{name}: working again");
                                }
                                self.supply.worked(&grant);
                                backoff.reset();
                                let timer = async {
                                    due.map_or_else(Timer::never, Timer::after).await;
                                };
                                timer.or(news.changed(&mut seen)).await;
                                Timer::after(controller::PASS_GAP).await;
                                continue;
                            }
                            Err(Fault::Other(problem)) => Some(problem),
                            Err(Fault::Api(error)) if error.is_status(409) => None,
                            Err(Fault::Api(error)) => {
                                if error.is_status(401) {
                                    self.supply.refused(&grant);
                                    instead = self.supply.after_failure(&grant, true).await;
                                }
                                Some(crate::cluster::explain(&error, client))
                            }
                        }
                    }
                };
                if let Some(problem) = problem.filter(|problem| reported.as_ref() != Some(problem)) {
                    log::warn!("{name}: {}", reported.insert(problem));
                }
                Timer::after(backoff.next_delay(controller::RETRY_MAX)).await;
            }
        })
    }
}

pub fn both<'a>(first: Task<'a>, second: Task<'a>) -> Task<'a> {
    Box::pin(first.or(second))
}

impl Job for Reconcile<'_> {
    fn pass<'a>(&'a mut self, client: &'a mut Client) -> Pass<'a> {
        if self.mirrors.iter().all(Mirror::is_listed) {
            self.reconciler.reconcile(client, self.mirrors, self.clock)
        } else {
            Box::pin(std::future::ready(Ok(None)))
        }
    }
}
