//! Sends the identity's events to one webhook receiver, in order.
//!
//! Each receiver has a task and a queue of its own, so one that is down delays nothing else.

mod delivery;
mod event;
mod state;
mod state_file;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits;
use keylet_kube::observable::Observable;
use keylet_kube::retry::Retry;
use keylet_kube::warnings::{WarningSlot, Warnings};
use smol::future::FutureExt;

pub use self::delivery::target;
use self::state::{DeliveryState, QueuedEvent};
pub use self::state_file::delivery_state_dir;
use crate::settings::Webhook;
use crate::status::{SharedStatus, Topic};
use crate::system::System;

/// Turns changes of `status` into events, and delivers them to `webhook`. A failure is a warning, and is retried.
pub async fn run(
    webhook: Webhook,
    state_dir: &Path,
    status: &SharedStatus,
    warnings: &Warnings,
    system: &System,
) -> Infallible {
    let file = state_file::path(state_dir, &webhook);
    let sender =
        Sender { webhook, file, status, system, queue: RefCell::default(), queued: Observable::default() };
    let file = sender.file.clone();
    let state = system.unblock(move || state_file::load(&file)).await;
    sender.queue_events(state).or(sender.send_events(&warnings.register())).await
}

/// One receiver and its queue of events.
struct Sender<'a> {
    webhook: Webhook,
    /// Where the receiver's [`DeliveryState`] is stored.
    file: PathBuf,
    status: &'a SharedStatus,
    system: &'a System,
    /// Oldest first. An event stays here while it is being sent.
    queue: RefCell<VecDeque<Rc<QueuedEvent>>>,
    /// Touched when an event is added.
    queued: Observable<()>,
}

impl Sender<'_> {
    async fn queue_events(&self, mut state: DeliveryState) -> Infallible {
        let (clock, mut changes) = (&self.system.dialer.clock, self.status.subscribe(&[Topic::Identity]));
        loop {
            let (identity, now) = (self.status.identity(), clock.now());
            while let Some(event) = identity.as_ref().and_then(|identity| state.next_event(identity, now)) {
                self.push(event);
            }
            let alarm_times = identity.and_then(|identity| state::alarm_times(&identity));
            let next_alarm = alarm_times.into_iter().flatten().find(|at| *at > now.cluster);
            let changed = async {
                changes.next().await;
            };
            changed.or(clock.sleep_until(next_alarm.map(|at| now.when(at)))).await;
        }
    }

    fn push(&self, event: QueuedEvent) {
        let mut queue = self.queue.borrow_mut();
        if queue.len() == limits::WEBHOOK_QUEUE {
            log::debug!("the oldest event for {} is dropped", self.webhook);
            queue.pop_front();
        }
        queue.push_back(Rc::new(event));
        self.queued.notify();
    }

    async fn send_events(&self, warning: &WarningSlot) -> Infallible {
        let mut retry = Retry::new(&self.system.dialer.clock, limits::RETRY_FIRST, limits::RETRY_MAX);
        let (mut seen, mut changes) = (None, self.status.subscribe(&[Topic::Network, Topic::Settings]));
        loop {
            let oldest = self.queue.borrow().front().cloned();
            let (Some(event), Some(identity)) = (oldest, self.status.identity()) else {
                self.queued.changed(&mut seen).await;
                continue;
            };
            let tunnel = self.status.settings().service_tunnel.clone();
            let delivery = delivery::deliver(
                &self.webhook,
                &event.body,
                &identity,
                tunnel.as_ref(),
                &self.system.dialer,
            );
            let error = Box::pin(delivery).await.err();
            warning.set(error.as_ref().map(|error| error.problem.clone()));
            let Some(error) = error.filter(|error| !error.is_permanent) else {
                retry.succeeded();
                self.finish(event).await;
                continue;
            };
            retry.failed(error.retry_after);
            self.system.dialer.clock.sleep(limits::RETRY_MIN).await;
            // A new event, link or setting cuts the back-off short, but not a pause that the receiver asked for.
            let changed = async {
                changes.next().await;
            };
            self.queued.changed(&mut seen).or(changed).or(retry.wait()).await;
            retry.retry_within(Duration::ZERO);
            retry.wait().await;
        }
    }

    /// Takes an event that needs no further attempt off the queue, and stores that.
    async fn finish(&self, event: Rc<QueuedEvent>) {
        self.queue.borrow_mut().retain(|other| !Rc::ptr_eq(other, &event));
        let (file, state) = (self.file.clone(), event.state_after.clone());
        // If this fails, the event is merely sent once more after a restart.
        let _ = self.system.unblock(move || state_file::save(&file, &state)).await;
    }
}
