//! The event loop of the box's own identity.

use std::convert::Infallible;
use std::sync::Arc;

use keylet_core::protocol::State;
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::reserve::Priority;
use smol::future::FutureExt;

use super::commands::{self, Command, Envelope, Receivers, Senders};
use super::inputs::{Inputs, Options};
use super::join::Join;
use super::known_addresses::AddressKeeper;
use super::plan::Plan;
use super::reload::{ReloadEvent, ReloadMode, Reloader};
use super::{extra, updates};
use crate::renewal::{AsyncStore, CertificateManager};
use crate::settings::Settings;
use crate::status::{IdentityStatus, StatusPublisher};
use crate::store::Store;
use crate::system::{Notifier, System};

/// Keeps the box's own identity: passes changes and commands to its certificate manager, and publishes its status.
pub struct IdentityManager {
    store: AsyncStore,
    system: System,
    certificate: CertificateManager,
    reloader: Reloader,
    addresses: AddressKeeper,
    publisher: StatusPublisher,
    receivers: Receivers,
    /// From the last [`Plan`].
    obstacle: Option<Problem>,
    warnings: Vec<Problem>,
}

enum Event {
    Command(Envelope),
    Reload(ReloadMode),
    CheckRequested,
    NetworkChanged,
    /// A reply to any task has moved the cluster's time, so the certificate may be due or seem to have ended.
    TimeJumped,
    /// The server has answered at an address that is not stored yet.
    NewAddress,
    /// The certificate manager has finished a step.
    Stepped,
}

impl IdentityManager {
    /// Nothing happens until it is run. A daemon has a `notifier`; a single command needs none.
    pub fn new(
        store: Arc<Store>,
        system: &System,
        (options, settings): (Options, Settings),
        notifier: Option<Box<dyn Notifier>>,
        publisher: StatusPublisher,
    ) -> (Box<Self>, Senders) {
        let stall = Problem::new(
            Reason::RenewalStalled,
            format_args!(
                "renewal is held up: the disk under {} does not answer",
                store.layout().cert_dir.display()
            ),
            "check the disk or its mount; `dmesg` shows disk errors",
        );
        let system =
            &system.with_priority(Priority::Renewal).showing_stalls(publisher.warnings().register(), stall);
        let (store, inputs) = (AsyncStore::new(store, system), Inputs::new(options, settings));
        publisher.set_settings(inputs.settings.clone());
        let (Plan { config, identity, .. }, (senders, receivers)) =
            (Plan::new(&inputs), commands::channels());
        let manager = Self {
            certificate: CertificateManager::new(store.clone(), system, config, identity),
            reloader: Reloader::new(store.clone(), system, inputs, notifier),
            addresses: AddressKeeper::new(store.clone(), system),
            system: system.clone(),
            obstacle: None,
            warnings: Vec::new(),
            store,
            publisher,
            receivers,
        };
        (Box::new(manager), senders)
    }

    /// Keeps the identity, for ever.
    pub async fn run(mut self: Box<Self>) -> Infallible {
        self.addresses.load().await;
        self.reload(ReloadMode::Repair).await;
        let mut jumps = self.system.clock().jumps();
        loop {
            self.save_addresses().await;
            let status = self.status();
            if self.system.clock().jumps() != jumps {
                // The other tasks set their timers again when they are woken.
                jumps = self.system.clock().jumps();
                self.publisher.republish_identity();
            }
            // A token may arrive by a mount, of which inotify says nothing.
            if !status.state.is_usable() && !status.has_fallback {
                self.reloader.poll_later();
            }
            self.publisher.set_identity(status);
            // Other tasks act on that first. A command that runs without a daemon ends here, before more is sent.
            smol::future::yield_now().await;
            match self.next_event(jumps).await {
                Event::Command(envelope) => Box::pin(self.handle(envelope)).await,
                Event::Reload(mode) => self.reload(mode).await,
                Event::CheckRequested => self.certificate.request_check(),
                Event::NetworkChanged => {
                    self.certificate.network_changed();
                    self.publisher.network_changed();
                }
                Event::TimeJumped | Event::NewAddress | Event::Stepped => {}
            }
        }
    }

    /// Reads the files once and publishes what they say, for `status` where no daemon runs. It writes and sends nothing.
    pub async fn inspect(mut self: Box<Self>, state_dir: &std::path::Path) {
        self.reload(ReloadMode::Read).await;
        let mut status = self.status();
        if status.state == State::Enrolling && status.pending_request.is_none() {
            status.state = State::Unenrolled;
            status.problem = Some(Problem::new(
                Reason::NotRunning,
                "this box has a token, but keylet is not running",
                "start it: `systemctl start keylet`, or `keylet run`",
            ));
        }
        self.publisher.set_extras(extra::inspect(
            &status,
            &self.reloader.inputs().settings,
            state_dir,
            &self.system,
        ));
        self.publisher.set_identity(status);
    }

    /// `jumps` is the clock's count when the published status was worked out.
    async fn next_event(&mut self, jumps: u32) -> Event {
        let Self { certificate, reloader, addresses, receivers, system, .. } = self;
        let before = certificate.identity().current.clone();
        let command = async { Event::Command(commands::next(&receivers.commands).await) };
        let signal = async {
            commands::next(&receivers.reload).await;
            Event::Reload(ReloadMode::Forced)
        };
        let outside = async {
            match reloader.next_event().await {
                ReloadEvent::Due(mode) => Event::Reload(mode),
                ReloadEvent::NetworkChanged => Event::NetworkChanged,
            }
        };
        let check = async {
            commands::next(&receivers.check).await;
            Event::CheckRequested
        };
        let time = async {
            system.clock().jumped_since(jumps).await;
            Event::TimeJumped
        };
        let step = async {
            certificate.step().await;
            Event::Stepped
        };
        let address = async {
            addresses.changed().await;
            Event::NewAddress
        };
        // The step comes early, so that files which change without pause cannot starve it.
        let event = command.or(step).or(signal).or(outside).or(check).or(time).or(address).await;
        if certificate.identity().current == before {
            return event;
        }
        // A new certificate has been promoted.
        reloader.forget_damage();
        Event::Reload(ReloadMode::Read)
    }

    async fn handle(&mut self, Envelope { command, reply }: Envelope) {
        self.reload(ReloadMode::Read).await;
        let result = match command {
            Command::Renew => {
                self.certificate.renew_now();
                Ok(String::new())
            }
            Command::Update(update) => {
                updates::apply(*update, self.status(), self.reloader.inputs(), &self.store, &self.system)
                    .await
            }
            Command::Join(request, progress) => {
                let join = Join {
                    store: &self.store,
                    system: &self.system,
                    inputs: self.reloader.inputs(),
                    publisher: &self.publisher,
                    before: self.status(),
                    started: self.system.clock().local().boot,
                    progress,
                    reply: &reply,
                };
                join.run(*request).or(self.refuse_commands()).await
            }
        };
        self.reload(ReloadMode::Read).await;
        self.save_addresses().await;
        self.publisher.set_identity(self.status());
        let _ = reply.try_send(result);
    }

    /// A box without an identity stores none, so that a failed join leaves no trace.
    async fn save_addresses(&mut self) {
        if self.certificate.identity().current.is_some() {
            self.addresses.save().await;
        }
    }

    async fn refuse_commands(&self) -> Result<String, Problem> {
        loop {
            let busy =
                Problem::new(Reason::Busy, "a join is under way", "wait for it or end it, and try again");
            let _ = commands::next(&self.receivers.commands).await.reply.try_send(Err(busy));
        }
    }

    async fn reload(&mut self, mode: ReloadMode) {
        self.certificate.finish_writing().await;
        let Some(reloaded) = self.reloader.reload(mode, self.certificate.identity()).await else { return };
        let Plan { config, identity, obstacle, warnings } = reloaded.plan;
        self.certificate.update(config, identity);
        (self.obstacle, self.warnings) = (obstacle, warnings);
        self.publisher.set_settings(self.reloader.inputs().settings.clone());
        if mode == ReloadMode::Forced || reloaded.has_repaired {
            self.publisher.republish_identity();
        }
    }

    fn status(&self) -> IdentityStatus {
        let inputs = self.reloader.inputs();
        let stored = inputs.stored.as_ref().ok();
        let warnings = self.warnings.iter().chain(self.reloader.damage()).cloned().collect();
        IdentityStatus {
            recovery: inputs.own_recovery(self.certificate.config()),
            operator_cas: stored.map(|stored| stored.operator_cas.clone()).unwrap_or_default(),
            retired_cas: stored.map(|stored| stored.retired_cas.clone()).unwrap_or_default(),
            known_servers: stored.map(|stored| stored.known_servers.clone()).unwrap_or_default(),
            labels: stored.map(|stored| stored.labels.clone()).unwrap_or_default(),
            unverified_endpoints: self.certificate.unverified_endpoints(),
            has_unproven_edit: stored.is_some_and(|stored| !stored.edited_endpoints.is_empty()),
            ..IdentityStatus::of(&self.certificate, self.obstacle.as_ref(), warnings)
        }
    }
}
