//! What a command asks of the agent, and what it hears back. The agent may be in another process.

use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::credential::Credential;
use keylet_kube::exec_plugin::{credential_from_node, credential_node};
use keylet_kube::identity::Identity;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Endpoint, ProxyVariables};
use keylet_kube::yaml::Value;
use smol::channel::{self, Sender};

use super::Change;
use super::agent::{Command, Handle};

pub enum Request {
    Status {
        wait: bool,
    },
    Rotate,
    RotateRecoveryKey,
    Adopt,
    /// What the daemon has in its environment, for `doctor` to go the same way.
    Environment,
    Join(Box<JoinRequest>),
}

/// A join whose discovery is done: the server is known and verified.
pub struct JoinRequest {
    pub endpoint: Endpoint,
    pub credential: Credential,
    pub identity: Identity,
    /// Whether it came from the command line, so that the host name has no bearing on it.
    pub name_was_given: bool,
    pub keep_token: bool,
}

pub enum Note {
    Step(String),
    Waiting(Problem),
    /// The last note is one of these two.
    Done(Value),
    Failed(Problem),
}

impl Handle {
    /// Serves `request` to its end. The notes on the way go to `notes`.
    pub async fn serve(
        &self,
        request: Request,
        running: bool,
        notes: &Sender<Note>,
    ) -> Result<Value, Problem> {
        match request {
            Request::Status { wait } => self.board.status(running, wait).await,
            Request::Environment => {
                let mut node = ProxyVariables::get().to_node();
                node.set("credentials", std::env::var("CREDENTIALS_DIRECTORY").ok().into());
                Ok(node)
            }
            Request::Adopt => {
                self.command(|replies| Command::Change(Box::new(Change::Hardware), replies), notes).await
            }
            Request::RotateRecoveryKey => self.rotate_recovery_key(running, notes).await,
            Request::Join(join) => self.command(|replies| Command::Join(join, replies), notes).await,
            Request::Rotate => self.rotate(notes).await,
        }
    }

    /// Returns once `change` is durable.
    pub async fn change(&self, change: Change) -> Result<(), Problem> {
        self.command(|replies| Command::Change(Box::new(change), replies), &Note::channel().0).await.map(drop)
    }

    async fn rotate_recovery_key(&self, running: bool, notes: &Sender<Note>) -> Result<Value, Problem> {
        if !running || self.board.settings.get().check_in.is_none() {
            let cause = "a recovery key is registered at a check-in, and this box is making none";
            return Err(Problem::new(Reason::NotRunning, cause, "start keylet, with `checkIn` on"));
        }
        self.change(Change::NextRecoveryKey).await?;
        let mut seen = [None; 4];
        while self.board.report.get().and_then(|report| report.recovery?.next_key).is_some() {
            self.board.any_change(&mut seen).await;
            let mut problems = self.board.complaints.all().into_iter();
            if let Some(problem) = problems.find(|problem| problem.reason == Reason::RecoveryUnavailable) {
                let _ = notes.force_send(Note::Waiting(problem));
            }
        }
        Ok("the cluster holds a new recovery key".into())
    }

    async fn command(
        &self,
        command: impl FnOnce(Sender<Note>) -> Command,
        notes: &Sender<Note>,
    ) -> Result<Value, Problem> {
        let (sender, replies) = Note::channel();
        let _ = self.commands.send(command(sender)).await;
        loop {
            match replies.recv().await {
                Ok(Note::Done(result)) => return Ok(result),
                Ok(Note::Failed(problem)) => return Err(problem),
                Ok(note) => drop(notes.force_send(note)),
                Err(_) => {
                    return Err(Problem::new(
                        Reason::NotRunning,
                        "keylet stopped before it had finished",
                        "try again",
                    ));
                }
            }
        }
    }

    async fn rotate(&self, notes: &Sender<Note>) -> Result<Value, Problem> {
        self.command(Command::Rotate, notes).await?;
        let before = self.board.wait_for(Some).await;
        let outcome = self.board.wait_for(|report| {
            if report.current != before.current {
                return report.identity_line().map(|line| Ok(format!("rotated: {line}").into()));
            }
            let problem = report.problem?;
            let is_fresh = report.setbacks > before.setbacks;
            let has_no_means =
                !report.way_back && !report.state.is_usable() && report.state != State::Enrolling;
            if (is_fresh && !problem.reason.may_pass())
                || (has_no_means && (is_fresh || !problem.reason.may_pass()))
            {
                return Some(Err(problem));
            }
            if is_fresh || matches!(problem.reason, Reason::ApprovalPending | Reason::NotSigned) {
                let _ = notes.force_send(Note::Waiting(problem));
            }
            None
        });
        outcome.await
    }
}

impl Request {
    pub fn to_node(&self) -> Value {
        let command = |name: &str| ("command", name.into());
        match self {
            Self::Status { wait } => Value::map([command("status"), ("wait", (*wait).into())]),
            Self::Rotate => Value::map([command("rotate")]),
            Self::RotateRecoveryKey => Value::map([command("rotateRecoveryKey")]),
            Self::Environment => Value::map([command("environment")]),
            Self::Adopt => Value::map([command("adopt")]),
            Self::Join(join) => Value::map([
                command("join"),
                ("cluster", join.endpoint.to_node(&Value::default())),
                ("credential", credential_node(&join.credential)),
                ("nodeName", join.identity.name.to_string().into()),
                ("identity", join.identity.kind.to_string().into()),
                ("nameWasGiven", join.name_was_given.into()),
                ("keepToken", join.keep_token.into()),
            ]),
        }
    }

    pub fn from_node(node: &Value) -> Option<Self> {
        Some(match node.text_at("command")? {
            "status" => Self::Status { wait: node.get("wait").boolean()? },
            "rotate" => Self::Rotate,
            "rotateRecoveryKey" => Self::RotateRecoveryKey,
            "environment" => Self::Environment,
            "adopt" => Self::Adopt,
            "join" => Self::Join(Box::new(JoinRequest {
                endpoint: Endpoint::from_node(node.get("cluster"))?,
                credential: credential_from_node(node.get("credential"))?,
                identity: Identity {
                    kind: node.text_at("identity")?.parse().ok()?,
                    name: node.text_at("nodeName")?.parse().ok()?,
                },
                name_was_given: node.get("nameWasGiven").boolean()?,
                keep_token: node.get("keepToken").boolean()?,
            })),
            _ => return None,
        })
    }
}

impl Note {
    /// Send with `force_send`: a listener that falls behind loses the oldest notes, never the last.
    pub fn channel() -> (Sender<Self>, channel::Receiver<Self>) {
        channel::bounded(limits::NOTES)
    }

    pub fn to_node(&self) -> Value {
        Value::map([match self {
            Self::Step(text) => ("step", text.as_str().into()),
            Self::Waiting(problem) => ("waiting", problem.to_node()),
            Self::Done(result) => ("done", result.clone()),
            Self::Failed(problem) => ("failed", problem.to_node()),
        }])
    }

    pub fn from_node(node: &Value) -> Option<Self> {
        let (kind, body) = node.members().first()?;
        match kind.as_str() {
            "step" => body.text().map(|text| Self::Step(text.to_owned())),
            "waiting" => Problem::from_node(body).map(Self::Waiting),
            "done" => Some(Self::Done(body.clone())),
            "failed" => Problem::from_node(body).map(Self::Failed),
            _ => None,
        }
    }
}
