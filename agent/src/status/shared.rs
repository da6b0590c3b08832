//! The status that the daemon's tasks share: a read-only view for most, and publishers for those who own a part.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use keylet_core::time::BootTime;
use keylet_kube::api::Client;
use keylet_kube::api::lease::VolumeReport;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::Warnings;
use smol::future::{self, FutureExt};

use super::identity::{ExtraStatus, IdentityStatus};
use super::volumes::{VolumePublisher, Volumes};
use crate::settings::Settings;

#[derive(Default)]
struct Parts {
    /// `None` until the state has been read.
    identity: Observable<Option<Rc<IdentityStatus>>>,
    settings: Observable<Arc<Settings>>,
    extras: Observable<Vec<Rc<ExtraStatus>>>,
    volumes: Volumes,
    warnings: Warnings,
    network: Observable<()>,
    /// Apart from `identity`, where each heartbeat would wake every reader.
    last_report: Cell<Option<BootTime>>,
}

/// A read-only view of the identities, the settings in force and the tasks' warnings. It is cheap to clone.
#[derive(Clone)]
pub struct SharedStatus(Rc<Parts>);

/// The writing end of a [`SharedStatus`]. The manager holds it.
#[derive(Clone, Default)]
pub struct StatusPublisher(Rc<Parts>);

/// Publishes the status of one entry of `certificates`, and withdraws it when dropped.
pub struct ExtraPublisher {
    parts: Rc<Parts>,
    dir: PathBuf,
}

/// Records when the cluster last answered a check-in or a heartbeat, for `status` to show.
#[derive(Clone)]
pub struct ContactRecorder(Rc<Parts>);

/// A part of the status that a task can wait on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// The box's own identity.
    Identity,
    Settings,
    /// The entries of `certificates`.
    Extras,
    /// The warnings of outputs, hooks, check-ins and the other tasks.
    Warnings,
    /// Links, routes or addresses may have changed, so a request that failed may work now.
    Network,
    /// What the volumes hold.
    Volumes,
}

/// Tells one task of changes to the topics that it asked for.
pub struct Subscription {
    parts: Rc<Parts>,
    topics: &'static [Topic],
    /// The version last seen of each topic, in the order of [`Topic`].
    seen: [Option<u64>; 6],
}

impl Topic {
    /// Everything that `keylet status` shows.
    pub const SHOWN: &[Self] = &[Self::Identity, Self::Settings, Self::Extras, Self::Warnings];
    pub const ALL: &[Self] =
        &[Self::Identity, Self::Settings, Self::Extras, Self::Warnings, Self::Network, Self::Volumes];
}

impl SharedStatus {
    /// The box's own identity. `None` until the state has been read.
    pub fn identity(&self) -> Option<Rc<IdentityStatus>> {
        self.0.identity.get()
    }

    pub fn settings(&self) -> Arc<Settings> {
        self.0.settings.get()
    }

    pub fn extras(&self) -> Vec<Rc<ExtraStatus>> {
        self.0.extras.get()
    }

    pub fn volumes(&self) -> Vec<VolumeReport> {
        self.0.volumes.reports()
    }

    /// All that is wrong beside the box's own identity: with the entries of `certificates`, and with other tasks.
    pub fn other_problems(&self) -> Vec<Problem> {
        let of_extra = |extra: Rc<ExtraStatus>| {
            let problem = extra.status.problem.clone()?;
            Some(Problem { message: format!("{}: {}", extra.dir.display(), problem.message), ..problem })
        };
        self.extras().into_iter().filter_map(of_extra).chain(self.0.warnings.all()).collect()
    }

    /// What holds the identity manager up, if anything does. The identity's status is then out of date.
    pub fn stall(&self) -> Option<Problem> {
        self.0.warnings.all().into_iter().find(|warning| warning.reason == Reason::RenewalStalled)
    }

    /// Waits until there is a [`Self::stall`].
    pub async fn wait_for_stall(&self) -> Problem {
        let mut seen = None;
        loop {
            self.0.warnings.changed(&mut seen).await;
            if let Some(stall) = self.stall() {
                return stall;
            }
        }
    }

    /// When the cluster last answered a check-in or a heartbeat.
    pub fn last_report(&self) -> Option<BootTime> {
        self.0.last_report.get()
    }

    /// Each of `topics` counts as changed once at the start, so a task misses nothing that came before.
    pub fn subscribe(&self, topics: &'static [Topic]) -> Subscription {
        Subscription { parts: self.0.clone(), topics, seen: Default::default() }
    }

    /// Waits until `accept` returns something for the box's own identity.
    pub async fn wait_for<T>(&self, mut accept: impl FnMut(Rc<IdentityStatus>) -> Option<T>) -> T {
        let mut seen = None;
        loop {
            if let Some(found) = self.0.identity.next(&mut seen).await.and_then(&mut accept) {
                return found;
            }
        }
    }
}

impl Subscription {
    /// Waits for a change, and says of what. Dropping the future loses none.
    pub async fn next(&mut self) -> Topic {
        let (parts, topics) = (&*self.parts, self.topics);
        let [identity, settings, extras, warnings, network, volumes] = &mut self.seen;
        if_subscribed(topics, Topic::Identity, parts.identity.changed(identity))
            .or(if_subscribed(topics, Topic::Settings, parts.settings.changed(settings)))
            .or(if_subscribed(topics, Topic::Extras, parts.extras.changed(extras)))
            .or(if_subscribed(topics, Topic::Warnings, parts.warnings.changed(warnings)))
            .or(if_subscribed(topics, Topic::Network, parts.network.changed(network)))
            .or(if_subscribed(topics, Topic::Volumes, parts.volumes.changes.changed(volumes)))
            .await
    }
}

async fn if_subscribed(topics: &[Topic], topic: Topic, changed: impl Future<Output = ()>) -> Topic {
    if !topics.contains(&topic) {
        return future::pending().await;
    }
    changed.await;
    topic
}

impl StatusPublisher {
    pub fn reader(&self) -> SharedStatus {
        SharedStatus(self.0.clone())
    }

    /// Where a task registers the warning that `status` shows for it.
    pub fn warnings(&self) -> &Warnings {
        &self.0.warnings
    }

    pub fn contact_recorder(&self) -> ContactRecorder {
        ContactRecorder(self.0.clone())
    }

    /// The publisher for the entry of `certificates` whose output is `dir`.
    pub fn extra(&self, dir: &Path) -> ExtraPublisher {
        ExtraPublisher { parts: self.0.clone(), dir: dir.to_owned() }
    }

    /// The publisher for one volume. One that `follows_check_ins` is given the client of each.
    pub fn volume(&self, report: VolumeReport, follows_check_ins: bool) -> VolumePublisher {
        self.0.volumes.register(report, follows_check_ins)
    }

    /// An unchanged status wakes nobody.
    pub fn set_identity(&self, status: IdentityStatus) {
        self.0.identity.set(Some(Rc::new(status)));
    }

    /// Wakes the readers of the identity although it is unchanged, so that they check their files again.
    pub fn republish_identity(&self) {
        self.0.identity.notify();
    }

    pub fn set_settings(&self, settings: Arc<Settings>) {
        self.0.settings.set(settings);
    }

    /// Sets all entries at once, where no task runs for them.
    pub fn set_extras(&self, extras: Vec<Rc<ExtraStatus>>) {
        self.0.extras.set(extras);
    }

    pub fn network_changed(&self) {
        self.0.network.notify();
    }
}

impl ExtraPublisher {
    /// Publishes `status`, and returns the one that it replaces.
    pub fn set(&self, status: IdentityStatus) -> Option<Rc<ExtraStatus>> {
        let (mut extras, new) =
            (self.parts.extras.get(), Rc::new(ExtraStatus { dir: self.dir.clone(), status }));
        let old = extras
            .iter_mut()
            .find(|extra| extra.dir == self.dir)
            .map(|own| std::mem::replace(own, new.clone()));
        if old.is_none() {
            extras.push(new);
        }
        self.parts.extras.set(extras);
        old
    }
}

impl Drop for ExtraPublisher {
    fn drop(&mut self) {
        let mut extras = self.parts.extras.get();
        extras.retain(|extra| extra.dir != self.dir);
        self.parts.extras.set(extras);
    }
}

impl ContactRecorder {
    pub fn record(&self, at: BootTime) {
        self.0.last_report.set(Some(at));
    }

    /// Hands the `client` that has just checked in on to the volumes, if any is refreshed at a check-in.
    pub fn offer_to_volumes(&self, client: &mut Option<Client>) {
        self.0.volumes.offer(client);
    }
}
