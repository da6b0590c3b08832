//! Reading the identity's files again when they change, and repairing the store from what is in memory.

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::identity::Identity;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::retry::Retry;
use keylet_kube::transport::Endpoint;
use keylet_platform::thread;
use smol::future::{self, FutureExt};

use super::inputs::Inputs;
use super::plan::Plan;
use crate::renewal::{AsyncStore, CurrentIdentity};
use crate::store::{RecoveryCredentials, StoredCertificate, StoredState};
use crate::system::{Notification, Notifier, System};

/// Keeps the [`Inputs`] in step with the files that they come from.
pub(super) struct Reloader {
    store: AsyncStore,
    system: System,
    notifier: Option<Box<dyn Notifier>>,
    inputs: Inputs,
    /// Damage that was found in the store. It is soon repaired, so it is shown until the next certificate.
    damage: Option<Problem>,
    /// For faults whose end causes no file event, such as a full disk.
    retry: Retry,
    reload_at: Option<BootTime>,
}

/// How much a reload may do.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ReloadMode {
    /// Only read: someone may be in the middle of replacing the files.
    Read,
    /// Also rewrite what is damaged or missing.
    Repair,
    /// As `Repair`, and an empty or missing configuration file counts too. SIGHUP asks for this.
    Forced,
}

/// What [`Reloader::next_event`] has waited for.
pub(super) enum ReloadEvent {
    Due(ReloadMode),
    NetworkChanged,
}

/// The result of a reload.
pub(super) struct Reloaded {
    pub plan: Plan,
    /// Whether it tried to repair the store.
    pub has_repaired: bool,
}

/// What the disk has lost, and memory still has.
#[derive(Default)]
struct Lost {
    certificate: Option<(StoredCertificate, Endpoint)>,
    recovery: Option<RecoveryCredentials>,
}

impl Reloader {
    pub fn new(
        store: AsyncStore,
        system: &System,
        inputs: Inputs,
        notifier: Option<Box<dyn Notifier>>,
    ) -> Self {
        let retry = Retry::new(system.clock(), limits::WRITE_SETTLE * 2, limits::REREAD_MAX);
        Self { store, system: system.clone(), notifier, inputs, damage: None, retry, reload_at: None }
    }

    pub fn inputs(&self) -> &Inputs {
        &self.inputs
    }

    pub fn damage(&self) -> Option<&Problem> {
        self.damage.as_ref()
    }

    pub fn forget_damage(&mut self) {
        self.damage = None;
    }

    /// Makes sure that a reload is due before long, even if no file event comes.
    pub fn poll_later(&mut self) {
        self.reload_at.get_or_insert(self.system.clock().local().boot + limits::REREAD_MAX);
    }

    /// Waits until a reload is due or the network has changed. Dropping the future loses nothing.
    pub async fn next_event(&mut self) -> ReloadEvent {
        let notification = async {
            let Some(notifier) = &mut self.notifier else { return future::pending().await };
            match notifier.next().await {
                Notification::Files => ReloadEvent::Due(ReloadMode::Read),
                Notification::Network => ReloadEvent::NetworkChanged,
            }
        };
        let timer = async {
            self.system.clock().sleep_until(self.reload_at).await;
            self.reload_at = None;
            ReloadEvent::Due(ReloadMode::Repair)
        };
        notification.or(timer).await
    }

    /// Reads everything again. Damage on the disk never displaces the identity that is `in_memory`.
    ///
    /// `None` if a file was being written meanwhile. The end of that write causes another event.
    pub async fn reload(&mut self, mode: ReloadMode, in_memory: &CurrentIdentity) -> Option<Reloaded> {
        let missed_deadlines = thread::missed_deadlines();
        let mut inputs = self.read(mode == ReloadMode::Forced).await?;
        let is_outdated = inputs.warnings.iter().any(|warning| warning.reason == Reason::StateUnreadable);
        let (mut lost, mut needs_repair) = (Lost::default(), false);
        if let Ok(stored) = &mut inputs.stored {
            if !stored.damage.is_empty() {
                let remedy =
                    "keylet uses what is whole and mends the rest; if this comes back, replace the disk";
                self.damage = Some(Problem::new(Reason::StateDamaged, stored.damage.join("; "), remedy));
            }
            lost = self.fill_in_from_memory(stored, in_memory, is_outdated);
            needs_repair = stored.needs_repair || lost.certificate.is_some() || lost.recovery.is_some();
            self.system.clock().with(|clock, _| clock.set_floor(stored.time_floor));
        }
        let has_repaired = needs_repair && mode != ReloadMode::Read;
        if has_repaired {
            let failure = self.repair(lost).await.err();
            needs_repair = failure.is_some();
            inputs.warnings.extend(failure);
        }
        let plan = Plan::new(&inputs);
        if needs_repair
            || thread::missed_deadlines() != missed_deadlines
            || may_clear_unnoticed(&inputs, &plan)
        {
            self.retry.failed(None);
        } else {
            self.retry.succeeded();
        }
        (self.inputs, self.reload_at) = (inputs, self.retry.due());
        Some(Reloaded { plan, has_repaired })
    }

    async fn read(&mut self, is_forced: bool) -> Option<Inputs> {
        let mut followed = self.inputs.paths.clone();
        // A file may name other files. It is read again once those are followed too, so that no change is missed.
        for attempts_left in (0..limits::FOLLOW_ATTEMPTS).rev() {
            self.notifier.iter_mut().for_each(|notifier| notifier.follow(&followed));
            let inputs = self.inputs.reread(&self.store, &self.system, is_forced).await;
            let Some(notifier) = self.notifier.as_mut() else { return Some(inputs) };
            if notifier.is_mid_write() && self.inputs.stored.is_ok() {
                return None;
            }
            if inputs.paths == followed || attempts_left == 0 {
                return Some(inputs);
            }
            followed = inputs.paths;
        }
        None
    }

    /// Puts into `stored` what only memory still has, and returns that. `is_outdated` if the store could not be read.
    fn fill_in_from_memory(
        &self,
        stored: &mut StoredState,
        in_memory: &CurrentIdentity,
        is_outdated: bool,
    ) -> Lost {
        let mut lost = Lost::default();
        if let (Some(current), Some(endpoint)) = (&in_memory.current, &in_memory.active_endpoint) {
            let is_unsound = stored.current.is_none() || stored.current_is_damaged || is_outdated;
            let differs = stored.current.as_ref().is_none_or(|on_disk| on_disk.pair != current.pair);
            if (is_unsound && differs) || stored.active_endpoint.is_none() {
                stored.identity = Identity::held_by(&current.pair.leaf().subject);
                stored.time_floor = Some(current.validity.not_before);
                (stored.current, stored.active_endpoint) = (Some(current.clone()), Some(endpoint.clone()));
                lost.certificate = Some((current.clone(), endpoint.clone()));
            }
        }
        if stored.recovery.is_none() {
            lost.recovery = self.inputs.stored.as_ref().ok().and_then(|last| last.recovery.clone());
            stored.recovery = lost.recovery.clone();
        }
        lost
    }

    async fn repair(&self, lost: Lost) -> Result<(), Problem> {
        let written = self.store.write(move |store| {
            lost.certificate.iter().try_for_each(|(current, endpoint)| store.promote(current, endpoint))?;
            lost.recovery.iter().try_for_each(|recovery| store.save_recovery(recovery))?;
            store.repair()
        });
        Ok(written.await?)
    }
}

/// Whether something is wrong that can come right without any file event, so that only reading again would tell.
fn may_clear_unnoticed(inputs: &Inputs, plan: &Plan) -> bool {
    let is_disk_fault =
        |problem: &Problem| matches!(problem.reason, Reason::StateUnreadable | Reason::StateUnwritable);
    inputs.warnings.iter().any(is_disk_fault)
        || plan.obstacle.as_ref().is_some_and(|obstacle| obstacle.reason != Reason::HardwareChanged)
        || inputs.stored.as_ref().is_ok_and(|stored| stored.current.is_none() && !stored.damage.is_empty())
}
