//! Brings one control-plane host in step: one file and one restart at a time, proved at its own API server.

use std::path::Path;
use std::process::Command;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::limits::rollout::{CONFLICT_ATTEMPTS, LOOK_FIRST};
use keylet_kube::api::Client;
use keylet_kube::clock::{local_time, with_timeout};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use keylet_kube::transport::url::ServerUrl;
use keylet_platform::disk::{self, DirLock};
use smol::Timer;

use super::change::{Change, difference, next_change, with_promoted};
use super::files::{Bytes, Contents, Files, KeyFile};
use super::public::{self, PublicKey};
use super::server::{self, View};
use super::state::State;
use crate::rollout::roster::Roster;
use crate::rollout::stored::to_problem;
use crate::{AdminError, explain};

pub struct Host<'a> {
    /// `None` for the kubeconfig's, in a cluster that has no other.
    pub server: Option<&'a ServerUrl>,
    pub public_file: &'a Path,
    pub private_file: &'a Path,
    /// The program and its arguments.
    pub restart: &'a [String],
    /// For a restart, for the proof after it, and for a turn.
    pub timeout: Duration,
    /// Whether to stay until the rotation is over.
    pub stays: bool,
}

struct Run<'a> {
    host: &'a Host<'a>,
    files: Files,
    /// For this host's own server: any other may be restarting.
    client: Client,
    /// This host, as the turn names it.
    name: String,
    /// The last change made, which must not be needed again at once.
    last: Option<Change>,
}

enum Progress {
    Changed,
    InStep { is_rotating: bool },
    TurnOf(String),
}

/// Returns what to tell the operator.
pub async fn sync(client: &Client, dialer: &Dialer, host: &Host<'_>) -> Result<&'static str, Problem> {
    let url = host.server.unwrap_or(&client.endpoint.server);
    let mut sync = Run {
        host,
        files: Files::find(host.public_file, host.private_file)?,
        client: server::client_for(url, client, dialer),
        name: format!("{} for {url}", keylet_platform::machine::host_name()),
        last: None,
    };
    let (mut since, mut said) = (local_time().boot, String::new());
    loop {
        let news = match Box::pin(sync.pass()).await {
            Ok(Progress::Changed) => {
                since = local_time().boot;
                continue;
            }
            Ok(Progress::InStep { is_rotating: false }) => return Ok("this host is in step"),
            Ok(Progress::InStep { .. }) if !host.stays => {
                return Ok("this host is in step so far; run this again when the controller has moved on");
            }
            Ok(Progress::InStep { .. }) => "waiting for the controller and the other hosts".to_owned(),
            Ok(Progress::TurnOf(holder)) if !host.stays && local_time().boot.since(since) > host.timeout => {
                return Err(Problem::new(
                    Reason::Conflict,
                    format_args!("it is the turn of {holder}"),
                    "let `keylet signing-key sync` finish there; if that host is gone for good, remove `turn` from \
                     Secret keylet-system/signing-keys",
                ));
            }
            Ok(Progress::TurnOf(holder)) => format!("waiting: it is the turn of {holder}"),
            Err(AdminError::Api(error)) if error.is_status(409) => said.clone(),
            Err(fault) => match to_problem(fault, &sync.client) {
                problem if host.stays && problem.reason.may_pass() => problem.message,
                problem => return Err(problem),
            },
        };
        if news != said {
            log::info!("{news}");
        }
        said = news;
        Timer::after(LOOK_FIRST).await;
    }
}

impl Run<'_> {
    /// Makes one change at most.
    async fn pass(&mut self) -> Result<Progress, AdminError> {
        let lock = DirLock::try_take(disk::parent(&self.files.public.path));
        let Some(_lock) = lock.map_err(|error| Problem::system("lock the keys' directory", error))? else {
            return Ok(Progress::TurnOf("another keylet on this host".into()));
        };
        // First, because a change that was cut short may have left the server down.
        let unsettled = [&self.files.public, &self.files.private].map(KeyFile::former);
        let (is_bundle, former) = match unsettled {
            [Err(problem), _] | [_, Err(problem)] => return Err(problem.into()),
            [Ok(Some(former)), _] => (true, former),
            [_, Ok(Some(former))] => (false, former),
            _ => return Box::pin(self.begin()).await,
        };
        Box::pin(self.finish(is_bundle, former)).await?;
        Ok(Progress::Changed)
    }

    /// Takes the turn and writes one file, if any needs it. The next pass finishes the change.
    async fn begin(&mut self) -> Result<Progress, AdminError> {
        let contents = self.files.read()?;
        let mut state = State::load(&mut self.client).await?;
        state.require_set_up()?;
        let roster = Roster::load(&mut self.client).await?;
        self.check_roster(&roster)?;
        let view = server::look(&mut self.client, true).await?;
        self.check_files(&state, &contents, &view)?;
        if state.adopt(&[&view.accepts[..], &contents.keys, std::slice::from_ref(&contents.signer)].concat())
        {
            state.store_bundle(&mut self.client).await?;
        }
        let is_ours = state.turn.as_ref() == Some(&self.name);
        let change = match (next_change(&state, &contents, &view), &state.turn) {
            (None, _) => {
                if is_ours {
                    state.change(&mut self.client, &[("turn", None)]).await?;
                }
                return Ok(Progress::InStep { is_rotating: state.is_rotating() });
            }
            (Some(_), Some(holder)) if !is_ours => return Ok(Progress::TurnOf(holder.clone())),
            (Some(change), _) => change,
        };
        if self.last.as_ref() == Some(&change) {
            let cause = "a restart has not brought the server in step with it";
            return Err(self
                .files
                .public
                .unusable(&cause, "take pruned keys out of its other key files")
                .into());
        }
        state.change(&mut self.client, &[("turn", Some(&self.name))]).await?;
        self.last = Some(change.clone());
        let (public, private) = (&self.files.public, &self.files.private);
        let begun = match (change, &state.current) {
            (Change::Bundle(keys), _) => public.read().and_then(|former| {
                public.begin(&with_promoted(former, &keys, &state), public::to_pem(&keys).as_bytes())
            }),
            (Change::SigningKey, Some(key)) => {
                private.read().and_then(|former| private.begin(&former, key.to_pem().expose().as_bytes()))
            }
            (Change::SigningKey, None) => Ok(()),
        };
        // A host that cannot write has changed nothing, and must not hold the others up.
        if begun.is_err() && [public, private].iter().all(|file| matches!(file.former(), Ok(None))) {
            self.release().await?;
        }
        Ok(begun.map(|()| Progress::Changed)?)
    }

    /// Restarts, and proves the change or undoes it. The turn is kept unless the server is known to be well.
    async fn finish(&mut self, is_bundle: bool, mut former: Bytes) -> Result<(), AdminError> {
        let keys_of = |bytes: &[u8]| PublicKey::all_in_pem(bytes).unwrap_or_default();
        let (written, path) = (self.files.read()?, self.file(is_bundle).path.display().to_string());
        log::info!("{path} has changed; restarting");
        let outcome = match self.restart().await {
            Ok(()) => self.prove(&written, &written.keys, &keys_of(&former)).await,
            failed => failed,
        };
        let Err(cause) = outcome else {
            self.file(is_bundle).settle()?;
            log::info!(
                "{} accepts {} keys, and signs with {}",
                self.client.endpoint.server,
                written.keys.len(),
                written.signer.id
            );
            return self.release().await;
        };
        // Nothing is promoted during a turn, unless somebody has taken the turn away.
        if is_bundle && let Ok(state) = State::load(&mut self.client).await {
            former = with_promoted(former, &written.keys, &state);
        }
        log::warn!("{cause}; putting the former {path} back, and restarting");
        self.file(is_bundle).begin(&former, &former)?;
        if let Err(cause) = self.restart().await {
            log::warn!("{cause}");
        }
        let (outcome, remedy) = match self.prove(&self.files.read()?, &[], &written.keys).await {
            Ok(()) => {
                self.file(is_bundle).settle()?;
                self.release().await?;
                (String::new(), "check the restart command, and that the API server reads these files")
            }
            Err(cause) => (
                format!(", but then {cause}"),
                "repair the API server, and run this again; until then this host keeps its turn",
            ),
        };
        let message = format_args!("{cause}; the former {path} is back{outcome}");
        Err(Problem::new(Reason::HookFailed, message, remedy).into())
    }

    async fn restart(&self) -> Result<(), String> {
        let Some((program, arguments)) = self.host.restart.split_first() else { return Ok(()) };
        let mut command = Command::new(program);
        command.args(arguments);
        match keylet_platform::process::run(command, self.host.timeout, None).await {
            Ok((status, _)) if status.success() => Ok(()),
            Ok((status, _)) => Err(format!("{program} ended with {status}")),
            Err(error) => Err(format!("cannot run {program}: {error}")),
        }
    }

    /// Waits until the server is ready, signs as the files say, has `needed`, and has dropped what the files lack
    /// of `before`. A restart may outlast its command, so the old process can still be the one that answers.
    async fn prove(
        &mut self,
        files: &Contents,
        needed: &[PublicKey],
        before: &[PublicKey],
    ) -> Result<(), String> {
        let (client, mut lack) = (&mut self.client, "it did not answer".to_owned());
        let proof = async {
            loop {
                lack = match client.get_bytes("/readyz", limits::DISCOVERY_BYTES).await {
                    Err(error) => explain(&error, client).message,
                    Ok(_) => match server::look(client, true).await {
                        Err(problem) => problem.message,
                        Ok(view) => match difference(&view, files, needed, before) {
                            Some(difference) => difference.to_owned(),
                            None => return,
                        },
                    },
                };
                Timer::after(LOOK_FIRST).await;
            }
        };
        let limit = self.host.timeout;
        with_timeout(limit, Box::pin(proof))
            .await
            .ok_or_else(|| format!("the server did not show it within {} s: {lack}", limit.as_secs()))
    }

    async fn release(&mut self) -> Result<(), AdminError> {
        let mut outcome = Ok(());
        for _ in 0..CONFLICT_ATTEMPTS {
            let state = State::load(&mut self.client).await?;
            if state.turn.as_ref() != Some(&self.name) {
                return Ok(());
            }
            outcome = state.change(&mut self.client, &[("turn", None)]).await;
            if !outcome.as_ref().is_err_and(|error| error.is_status(409)) {
                break;
            }
        }
        Ok(outcome?)
    }

    fn file(&self, is_bundle: bool) -> &KeyFile {
        if is_bundle { &self.files.public } else { &self.files.private }
    }

    /// The proof is worth nothing if it comes from another host's server.
    fn check_roster(&self, roster: &Roster) -> Result<(), Problem> {
        let url = &self.client.endpoint.server;
        let is_alone = roster.servers.len() == 1 && roster.gate().waiting.is_empty();
        let (cause, remedy) = match &self.host.server {
            _ if is_alone => return Ok(()),
            Some(_) if roster.is_stored && roster.servers.contains(url) => return Ok(()),
            Some(_) => ("is not in the roster", "name every API server with --api-server URL"),
            None => ("may not be this host's API server", "name that with --server URL"),
        };
        Err(Problem::new(Reason::BadConfiguration, format_args!("{url} {cause}"), remedy))
    }

    /// A wrong path must not get some other key published, or overwritten.
    fn check_files(&self, state: &State, contents: &Contents, view: &View) -> Result<(), Problem> {
        let remedy = "name the file that this host's API server reads; if it has changed, restart the server";
        if contents.signer.id != view.signs_with && state.current_public().as_ref() != Some(&contents.signer)
        {
            return Err(self.files.private.unusable(&"it is not the key that the server signs with", remedy));
        }
        if !contents.keys.iter().any(|key| view.accepts.contains(key)) {
            return Err(self.files.public.unusable(&"it has no PUBLIC KEY that the server accepts", remedy));
        }
        Ok(())
    }
}
