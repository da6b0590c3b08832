//! The channels by which other tasks ask something of the identity manager.

use std::path::PathBuf;
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use smol::channel::{self, Receiver, Sender};
use smol::future;

use super::updates::StoreUpdate;
use crate::control::JoinRequest;
use crate::progress::ProgressSender;

/// The sending ends of the identity manager's channels. Each task is given only those that it needs.
#[derive(Clone)]
pub struct Senders {
    pub commands: CommandSender,
    /// Has the manager check that the server still accepts the certificate, as after a 401.
    pub check: Trigger,
    /// Has the manager read all its files again, as at SIGHUP.
    pub reload: Trigger,
}

/// The receiving ends of [`Senders`].
pub(super) struct Receivers {
    pub commands: Receiver<Envelope>,
    pub check: Receiver<()>,
    pub reload: Receiver<()>,
}

/// Sends a signal that needs no answer. Signals that come faster than they are handled count as one.
#[derive(Clone)]
pub struct Trigger(Sender<()>);

/// Sends commands to the identity manager, which performs one at a time.
#[derive(Clone)]
pub struct CommandSender {
    commands: Sender<Envelope>,
    /// The `dir` of each entry of `certificates` that is to be renewed, until its manager has seen that.
    pub(super) extra_renewals: Rc<Observable<Vec<PathBuf>>>,
}

/// Something for the identity manager to do.
pub(super) enum Command {
    Renew,
    Update(Box<StoreUpdate>),
    Join(Box<JoinRequest>, ProgressSender),
}

/// A command, and where its result goes: a line for the user, or a problem.
pub(super) struct Envelope {
    pub command: Command,
    pub reply: Sender<Result<String, Problem>>,
}

pub(super) fn channels() -> (Senders, Receivers) {
    let (commands, check, reload) =
        (channel::bounded(limits::CONTROL_CLIENTS), channel::bounded(1), channel::bounded(1));
    (
        Senders {
            commands: CommandSender { commands: commands.0, extra_renewals: Rc::default() },
            check: Trigger(check.0),
            reload: Trigger(reload.0),
        },
        Receivers { commands: commands.1, check: check.1, reload: reload.1 },
    )
}

/// The next message. Once every sender has gone, this waits for ever.
pub(super) async fn next<T>(receiver: &Receiver<T>) -> T {
    match receiver.recv().await {
        Ok(message) => message,
        Err(_) => future::pending().await,
    }
}

impl Trigger {
    pub fn fire(&self) {
        // If the channel is full, the same signal is on its way already.
        let _ = self.0.try_send(());
    }
}

impl CommandSender {
    /// Starts a renewal, and does not wait for it.
    pub async fn renew(&self) {
        let _ = self.commands.send(Envelope { command: Command::Renew, reply: channel::bounded(1).0 }).await;
    }

    /// Starts a renewal of the entry of `certificates` that has this `dir`.
    pub fn renew_extra(&self, dir: PathBuf) {
        let mut dirs = self.extra_renewals.get();
        dirs.retain(|other| *other != dir);
        dirs.push(dir);
        self.extra_renewals.set(dirs);
    }

    /// Has `update` stored, and returns once it is durable.
    pub(crate) async fn store(&self, update: StoreUpdate) -> Result<String, Problem> {
        self.send(Command::Update(Box::new(update))).await
    }

    /// Waits for the result of `command`. Dropping the future cancels a join.
    pub(super) async fn send(&self, command: Command) -> Result<String, Problem> {
        let (reply, result) = channel::bounded(1);
        let _ = self.commands.send(Envelope { command, reply }).await;
        let stopped =
            |_| Problem::new(Reason::NotRunning, "keylet stopped before it had finished", "try again");
        result.recv().await.map_err(stopped)?
    }
}
