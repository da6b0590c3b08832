//! The messages on the control socket. The two ends may be different releases, so members are only ever added.

use keylet_kube::api::lease::RotationTarget;
use keylet_kube::credential::Credential;
use keylet_kube::exec_credential::ExecCredentialStatus;
use keylet_kube::identity::Identity;
use keylet_kube::problem::Problem;
use keylet_kube::transport::{Endpoint, ProxyVariables};
use serde::{Deserialize, Serialize};

use crate::status::StatusReport;
use crate::store::StoredEndpoint;

/// What a command asks of the manager, which may be in another process.
pub enum Request {
    /// Answered with [`Answer::Status`]; with `wait`, only once the identity is usable.
    Status {
        wait: bool,
    },
    /// Answered with [`Answer::Environment`].
    Environment,
    Rotate(RotationTarget),
    RotateRecoveryKey,
    Adopt,
    Join(Box<JoinRequest>),
}

/// A join whose discovery is done: the server and its CAs are known.
pub struct JoinRequest {
    pub endpoint: Endpoint,
    pub credential: Credential,
    pub identity: Identity,
    /// Whether the name came from the command line, so that a different host name is no cause for a warning.
    pub name_was_given: bool,
    pub keep_token: bool,
}

/// The result of a [`Request`]. The command knows which kind to expect, so the message does not say.
#[derive(Serialize)]
#[serde(untagged)]
pub enum Answer {
    /// A line to print.
    Text(String),
    Status(Box<StatusReport>),
    Environment(DaemonEnvironment),
}

/// The environment variables of the daemon that `doctor` needs, to take the same route with the same credentials.
#[derive(Serialize, Deserialize)]
pub struct DaemonEnvironment {
    #[serde(flatten)]
    pub proxy: ProxyVariables,
    /// `CREDENTIALS_DIRECTORY`.
    pub credentials: Option<String>,
}

/// One line from the daemon. The last is `Done` or `Failed`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) enum ResponseLine<T> {
    Step(String),
    Waiting(Problem),
    Done(T),
    Failed(Problem),
}

/// A [`Request`] as it is sent. Each command sets only the members that it has.
#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct RequestLine {
    command: String,
    wait: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    app: Option<String>,
    cluster: Option<StoredEndpoint>,
    credential: Option<ExecCredentialStatus>,
    node_name: String,
    identity: String,
    name_was_given: bool,
    keep_token: bool,
}

impl RequestLine {
    pub fn new(request: &Request) -> Self {
        let command = |name: &str| Self { command: name.to_owned(), ..Self::default() };
        match request {
            Request::Status { wait } => Self { wait: *wait, ..command("status") },
            Request::Environment => command("environment"),
            Request::Rotate(RotationTarget::Own) => command("rotate"),
            Request::Rotate(target) => Self { app: target.to_app(), ..command("rotateFurther") },
            Request::RotateRecoveryKey => command("rotateRecoveryKey"),
            Request::Adopt => command("adopt"),
            Request::Join(join) => Self {
                cluster: Some(StoredEndpoint::new(&join.endpoint)),
                credential: Some((&join.credential).into()),
                node_name: join.identity.name.to_string(),
                identity: join.identity.kind.to_string(),
                name_was_given: join.name_was_given,
                keep_token: join.keep_token,
                ..command("join")
            },
        }
    }

    /// `None` for a command that this release does not know, or one that lacks a member.
    pub fn into_request(self) -> Option<Request> {
        Some(match self.command.as_str() {
            "status" => Request::Status { wait: self.wait },
            "environment" => Request::Environment,
            "rotate" | "rotateFurther" => Request::Rotate(RotationTarget::from_app(self.app.as_deref())?),
            "rotateRecoveryKey" => Request::RotateRecoveryKey,
            "adopt" => Request::Adopt,
            "join" => Request::Join(Box::new(JoinRequest {
                endpoint: self.cluster?.to_endpoint()?,
                credential: self.credential?.to_credential().ok()?,
                identity: Identity { kind: self.identity.parse().ok()?, name: self.node_name.parse().ok()? },
                name_was_given: self.name_was_given,
                keep_token: self.keep_token,
            })),
            _ => return None,
        })
    }
}
