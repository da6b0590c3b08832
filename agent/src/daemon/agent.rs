//! The event loop of the box's identity: it feeds the keeper with what files, kernel and commands say.

use std::rc::Rc;
use std::sync::Arc;

use keylet_core::backoff::Backoff;
use keylet_core::lifecycle::Lifecycle;
use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::identity::Identity;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Dialer, Endpoint};
use keylet_platform::clock::ClockSteps;
use keylet_platform::netlink::NetworkChanges;
use keylet_platform::watch::Watcher;
use smol::Timer;
use smol::channel::{self, Receiver, Sender};
use smol::future::{self, FutureExt};

use super::Change;
use super::board::SharedStatus;
use super::inputs::{Inputs, Options};
use super::report::IdentityStatus;
use super::requests::{JoinRequest, Note};
use crate::renewal::CertificateManager;
use crate::settings::Settings;
use crate::store::{Recovery, Store, StoreError, StoredCertificate};

pub struct Agent {
    pub(super) store: Arc<Store>,
    pub(super) dialer: Dialer,
    pub(super) inputs: Inputs,
    pub(super) board: Rc<SharedStatus>,
    keeper: CertificateManager,
    obstacle: Option<Problem>,
    warnings: Vec<Problem>,
    /// What was found damaged. It shows until the next certificate, since it is soon mended.
    damage: Option<Problem>,
    watcher: Option<Watcher>,
    /// When to read and mend again, for faults whose end no file event would tell.
    retry: Timer,
    retries: Backoff,
    commands: Receiver<Command>,
    reloads: Receiver<()>,
    doubts: Receiver<()>,
}

/// How other tasks reach the agent.
#[derive(Clone)]
pub struct Handle {
    pub board: Rc<SharedStatus>,
    pub(super) commands: Sender<Command>,
    reloads: Sender<()>,
    doubts: Sender<()>,
}

/// Each is answered with notes, and given up when nobody is listening for them.
pub(super) enum Command {
    Rotate(Sender<Note>),
    Change(Box<Change>, Sender<Note>),
    Join(Box<JoinRequest>, Sender<Note>),
}

enum Event {
    Stepped,
    Reload(Depth),
    Network,
    Doubt,
    Command(Command),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// Files may be in the middle of being replaced, so nothing is mended yet.
    Look,
    Mend,
    /// As asked for with SIGHUP.
    Insist,
}

impl Agent {
    /// It does nothing until it is run.
    pub fn new(
        store: Arc<Store>,
        dialer: Dialer,
        options: Options,
        settings: Settings,
    ) -> Result<(Self, Handle), Problem> {
        let board = Rc::new(SharedStatus {
            report: Observable::default(),
            settings: Observable::default(),
            network: Observable::default(),
            extras: Observable::default(),
            state_dir: store.layout().state_dir.clone(),
            complaints: Default::default(),
            last_heard: Default::default(),
            clock: dialer.clock.clone(),
            cert_dir: store.layout().cert_dir.clone(),
        });
        let inputs = Inputs::new(options, settings);
        board.settings.set(inputs.settings.clone());
        let nothing = inputs.assignment();
        let (commands, reloads, doubts) =
            (channel::bounded(limits::CONTROL_CLIENTS), channel::bounded(1), channel::bounded(1));
        let handle =
            Handle { board: board.clone(), commands: commands.0, reloads: reloads.0, doubts: doubts.0 };
        let agent = Self {
            keeper: CertificateManager::new(store.clone(), dialer.clone(), nothing.orders, nothing.held)?,
            obstacle: None,
            warnings: Vec::new(),
            damage: None,
            watcher: None,
            retry: Timer::never(),
            retries: Backoff::new(limits::WRITE_SETTLE * 2, keylet_kube::clock::seed()),
            commands: commands.1,
            reloads: reloads.1,
            doubts: doubts.1,
            store,
            dialer,
            inputs,
            board,
        };
        Ok((agent, handle))
    }

    /// Reads the files once and reports, for `status` where no daemon runs. It writes and sends nothing.
    pub async fn glance(&mut self) {
        self.reload(Depth::Look).await;
        let mut report = self.report();
        if report.state == State::Enrolling && report.pending_request.is_none() {
            report.state = State::Unenrolled;
            let remedy = "start it: `systemctl start keylet`, or `keylet run`";
            report.problem = Some(Problem::new(
                Reason::NotRunning,
                "this box has a token, but keylet is not running",
                remedy,
            ));
        }
        self.board.report.set(Some(report));
        self.board.extras.set(super::extra::glance(&self.board));
    }

    /// Never ends. A daemon follows files, links and the clock; a single command has no need to.
    pub async fn run(mut self: Box<Self>, is_daemon: bool) -> std::convert::Infallible {
        self.watcher = is_daemon.then(|| Watcher::new(limits::POLL_INTERVAL, limits::WRITE_SETTLE));
        let network =
            is_daemon.then(NetworkChanges::new).and_then(|made| optional("changes of the network", made));
        let steps = is_daemon.then(ClockSteps::new).and_then(|made| optional("steps of the clock", made));
        self.reload(Depth::Mend).await;
        loop {
            let report = self.report();
            // A token may arrive by a mount, of which inotify says nothing.
            if !report.state.is_usable() && !report.way_back && !self.retry.will_fire() {
                self.retry = Timer::after(limits::REREAD_MAX);
            }
            self.board.report.set(Some(report));
            match self.next_event(network.as_ref(), steps.as_ref()).await {
                Event::Stepped => {}
                Event::Reload(depth) => self.reload(depth).await,
                Event::Network => {
                    self.keeper.tell(Lifecycle::network_changed);
                    self.board.network.touch();
                }
                Event::Doubt => self.keeper.tell(Lifecycle::request_check),
                Event::Command(command) => Box::pin(self.obey(command)).await,
            }
        }
    }

    async fn next_event(&mut self, network: Option<&NetworkChanges>, steps: Option<&ClockSteps>) -> Event {
        let Self { keeper, watcher, retry, commands, reloads, doubts, damage, .. } = self;
        let command = async { Event::Command(forever_unless(commands.recv().await.ok()).await) };
        let signal =
            async { forever_unless(reloads.recv().await.ok().map(|()| Event::Reload(Depth::Insist))).await };
        let doubt = async { forever_unless(doubts.recv().await.ok().map(|()| Event::Doubt)).await };
        let link = async {
            forever_unless(forever_unless(network).await.next().await.ok().map(|()| Event::Network)).await
        };
        // A step may be the resume from a suspend, or the end of a clock that kept verification from passing.
        let step = async {
            forever_unless(forever_unless(steps).await.next().await.ok().map(|()| Event::Network)).await
        };
        let file = async {
            forever_unless(watcher.as_mut()).await.changed().await;
            Event::Reload(Depth::Look)
        };
        let again = async {
            retry.await;
            Event::Reload(Depth::Mend)
        };
        let work = async {
            let before = keeper.held().current.clone();
            keeper.step().await;
            if keeper.held().current == before {
                return Event::Stepped;
            }
            *damage = None;
            Event::Reload(Depth::Look)
        };
        command.or(signal).or(file).or(again).or(doubt).or(link).or(step).or(work).await
    }

    async fn obey(&mut self, command: Command) {
        self.reload(Depth::Look).await;
        let (result, notes) = match command {
            Command::Rotate(notes) => {
                self.keeper.tell(Lifecycle::renew_now);
                (Ok(String::new()), notes)
            }
            Command::Change(change, notes) => (self.change(*change).await, notes),
            Command::Join(request, notes) => {
                (self.join(*request, &notes).or(self.refuse_commands()).await, notes)
            }
        };
        self.reload(Depth::Look).await;
        self.board.report.set(Some(self.report()));
        let _ = notes.force_send(result.map_or_else(Note::Failed, |text| Note::Done(text.into())));
    }

    async fn refuse_commands(&self) -> Result<String, Problem> {
        loop {
            let (Command::Rotate(notes) | Command::Change(_, notes) | Command::Join(_, notes)) =
                forever_unless(self.commands.recv().await.ok()).await;
            let busy =
                Problem::new(Reason::Busy, "a join is under way", "wait for it or end it, and try again");
            let _ = notes.force_send(Note::Failed(busy));
        }
    }

    pub(super) async fn reload(&mut self, depth: Depth) {
        self.keeper.settle().await;
        let Some(mut inputs) = self.read(depth == Depth::Insist).await else { return };
        let held = self.keeper.held().clone();
        let (mut lost, mut lost_recovery, mut needs_repair) = (None, None, false);
        if let Ok(snapshot) = &mut inputs.snapshot {
            if !snapshot.damage.is_empty() {
                let remedy =
                    "keylet uses what is whole and mends the rest; if this comes back, replace the disk";
                self.damage = Some(Problem::new(Reason::StateDamaged, snapshot.damage.join("; "), remedy));
            }
            // What is in memory is the last good: damage on the disk does not displace it.
            let is_stale = inputs.warnings.iter().any(|warning| warning.reason == Reason::StateUnreadable);
            let pair =
                |current: &Option<StoredCertificate>| current.as_ref().map(|current| current.pair.clone());
            let is_unsound = snapshot.current.is_none() || snapshot.current_is_damaged || is_stale;
            let is_lost = (is_unsound && pair(&snapshot.current) != pair(&held.current))
                || snapshot.active_endpoint.is_none();
            if let (Some(current), Some(active_endpoint), true) =
                (held.current, held.active_endpoint, is_lost)
            {
                snapshot.identity = Identity::held_by(&current.pair.leaf().subject);
                snapshot.time_floor = Some(current.validity.not_before);
                (snapshot.current, snapshot.active_endpoint) =
                    (Some(current.clone()), Some(active_endpoint.clone()));
                lost = Some((current, active_endpoint));
            }
            if snapshot.recovery.is_none() {
                lost_recovery = self.inputs.snapshot.as_ref().ok().and_then(|last| last.recovery.clone());
                snapshot.recovery = lost_recovery.clone();
            }
            needs_repair = snapshot.needs_repair || lost.is_some() || lost_recovery.is_some();
            self.dialer.clock.with(|clock, _| clock.set_floor(snapshot.time_floor));
        }
        let is_mending = needs_repair && depth != Depth::Look;
        if is_mending {
            let mended = self.mend(lost, lost_recovery).await;
            needs_repair = mended.is_err();
            inputs.warnings.extend(mended.err());
        }
        self.adopt_inputs(inputs, needs_repair);
        if depth == Depth::Insist || is_mending {
            self.board.report.touch();
        }
    }

    /// `None` if a file was being written meanwhile. The end of that write brings another hint.
    async fn read(&mut self, insisted: bool) -> Option<Inputs> {
        let mut followed = self.inputs.touched.clone();
        // A file that names new files is read again once those are followed too.
        for attempts_left in (0..limits::FOLLOW_ATTEMPTS).rev() {
            self.watcher.iter_mut().for_each(|watcher| watcher.follow(&followed));
            let (mut inputs, store) = (self.inputs.clone(), self.store.clone());
            let inputs = smol::unblock(move || {
                inputs.read(&store, insisted);
                inputs
            });
            let inputs = inputs.await;
            let Some(watcher) = self.watcher.as_mut() else { return Some(inputs) };
            if watcher.is_mid_write() && self.inputs.snapshot.is_ok() {
                return None;
            }
            if inputs.touched == followed || attempts_left == 0 {
                return Some(inputs);
            }
            followed = inputs.touched;
        }
        None
    }

    async fn mend(
        &self,
        lost: Option<(StoredCertificate, Endpoint)>,
        recovery: Option<Recovery>,
    ) -> Result<(), Problem> {
        self.write(move |store| {
            lost.iter().try_for_each(|(current, active_endpoint)| store.promote(current, active_endpoint))?;
            recovery.iter().try_for_each(|recovery| store.save_recovery(recovery))?;
            store.repair()
        })
        .await
    }

    fn adopt_inputs(&mut self, inputs: Inputs, needs_repair: bool) {
        let assignment = inputs.assignment();
        let is_unread =
            |problem: &Problem| matches!(problem.reason, Reason::StateUnreadable | Reason::StateUnwritable);
        let may_pass = needs_repair
            || inputs.warnings.iter().any(is_unread)
            || assignment
                .obstacle
                .as_ref()
                .is_some_and(|obstacle| obstacle.reason != Reason::HardwareChanged)
            || inputs
                .snapshot
                .as_ref()
                .is_ok_and(|snapshot| snapshot.current.is_none() && !snapshot.damage.is_empty());
        self.retry = if may_pass {
            Timer::after(self.retries.next_delay(limits::REREAD_MAX))
        } else {
            self.retries.reset();
            Timer::never()
        };
        self.keeper.update(assignment.orders, assignment.held);
        self.obstacle = assignment.obstacle;
        self.warnings = assignment.warnings.into_iter().chain(inputs.warnings.iter().cloned()).collect();
        self.board.settings.set(inputs.settings.clone());
        self.inputs = inputs;
    }

    pub(super) async fn write(
        &self,
        change: impl FnOnce(&Store) -> Result<(), StoreError> + Send + 'static,
    ) -> Result<(), Problem> {
        Ok(crate::renewal::write(&self.store, Box::new(change)).await?)
    }

    pub(super) fn report(&self) -> IdentityStatus {
        let warnings = self.warnings.iter().chain(&self.damage).cloned().collect();
        let snapshot = self.inputs.snapshot.as_ref().ok();
        IdentityStatus {
            recovery: self.inputs.own_recovery(self.keeper.orders()),
            own_cas: snapshot.map(|snapshot| snapshot.own_cas.clone()).unwrap_or_default(),
            is_edited: snapshot.is_some_and(|snapshot| !snapshot.offered.is_empty()),
            ..IdentityStatus::of(&self.keeper, self.obstacle.as_ref(), warnings)
        }
    }
}

impl Handle {
    /// Has the certificate checked with the server.
    pub fn doubt(&self) {
        // If the queue is full, a check is coming anyway.
        let _ = self.doubts.try_send(());
    }

    /// Starts a renewal, and does not wait for it.
    pub async fn renew(&self) {
        let _ = self.commands.send(Command::Rotate(Note::channel().0)).await;
    }

    pub fn reload(&self) {
        // If the queue is full, a reload is coming anyway.
        let _ = self.reloads.try_send(());
    }
}

async fn forever_unless<T>(value: Option<T>) -> T {
    match value {
        Some(value) => value,
        None => future::pending().await,
    }
}

/// Without these keylet is only slower to notice.
fn optional<T>(what: &str, made: std::io::Result<T>) -> Option<T> {
    made.inspect_err(|error| log::warn!("cannot listen for {what}: {error}")).ok()
}
