//! Progress messages for a person who is waiting for a command such as `join` or `rotate`.

use keylet_core::limits;
use keylet_kube::problem::Problem;
use smol::channel::{self, Receiver, Sender};

/// One line of a command's progress.
pub enum Progress {
    /// A step has begun or ended.
    Step(String),
    /// The command is held up by something that may pass, and keeps trying.
    Waiting(Problem),
}

/// The sending end of a command's progress. It never blocks: a slow reader loses the oldest lines.
#[derive(Clone)]
pub struct ProgressSender(Sender<Progress>);

impl ProgressSender {
    pub fn channel() -> (Self, Receiver<Progress>) {
        let (sender, receiver) = channel::bounded(limits::PROGRESS_LINES);
        (Self(sender), receiver)
    }

    /// A sender that nobody listens to.
    pub fn discard() -> Self {
        Self::channel().0
    }

    pub fn step(&self, text: impl Into<String>) {
        let _ = self.0.force_send(Progress::Step(text.into()));
    }

    pub fn waiting(&self, problem: Problem) {
        let _ = self.0.force_send(Progress::Waiting(problem));
    }
}
