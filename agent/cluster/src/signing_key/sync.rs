//! `keylet signing-key sync`: brings the key files of one control-plane host up to date.
//!
//! It changes one file at a time, restarts the host's API server, and checks that the server has loaded the file.
//! If the server has not, the change is undone. Hosts take turns, by a lock in [`KeyState`]. The last host
//! also checks the controller manager.

use std::path::Path;
use std::time::Duration;

use keylet_core::limits::rollout::{CONFLICT_ATTEMPTS, POLL_FIRST};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::ServerUrl;
use keylet_platform::disk::{self, DirLock};

use super::change::{KeyFileWrite, next_change, with_promoted};
use super::files::{Bytes, HostKeys, KeyFile, KeyFiles};
use super::manager;
use super::public_key::{self, PublicKey};
use super::readiness::check_servers;
use super::restart::{self, ExpectedKeys};
use super::server::{self, Query, ServerKeys};
use super::state::KeyState;
use crate::rollout::command::ProgressLog;
use crate::rollout::roster::Roster;
use crate::rollout::stored::to_problem;
use crate::{AdminClient, AdminError};

/// The arguments of `keylet signing-key sync`.
pub struct SyncOptions<'a> {
    /// This host's API server. `None` means the kubeconfig's, which is allowed if the cluster has no other.
    pub server: Option<&'a ServerUrl>,
    pub public_key_file: &'a Path,
    pub private_key_file: &'a Path,
    /// The program that restarts the API server, and its arguments.
    pub restart_command: &'a [String],
    /// The limit for a restart, for the check after it, and for the wait for this host's turn.
    pub timeout: Duration,
    /// Whether to keep running until the rotation is over.
    pub wait: bool,
}

/// One run of `sync`.
struct HostSync<'a> {
    options: &'a SyncOptions<'a>,
    files: KeyFiles,
    /// A client of this host's own API server, since any other may be restarting.
    client: AdminClient,
    /// The name under which this host holds the turn.
    host_name: String,
    /// If this change is needed again at once, the restart had no effect, and repeating it would never end.
    last_change: Option<KeyFileWrite>,
}

/// The result of one [`HostSync::step`].
enum Progress {
    Changed,
    UpToDate {
        is_rotating: bool,
    },
    WaitingForTurn {
        holder: String,
    },
    /// Every API server signs with the current key, and the controller manager is not seen to.
    WaitingForManager(Problem),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Which {
    PublicKeys,
    PrivateKey,
}

/// Makes every change that this host needs. Returns the message for the administrator.
pub async fn sync(client: &AdminClient, options: &SyncOptions<'_>) -> Result<&'static str, Problem> {
    let (url, clock) = (options.server.unwrap_or(&client.endpoint.server), client.clock());
    let mut host = HostSync {
        options,
        files: KeyFiles::find(options.public_key_file, options.private_key_file)?,
        client: server::client_for(url, client),
        host_name: format!("{} for {url}", keylet_platform::machine::host_name()),
        last_change: None,
    };
    let (mut waiting_since, mut progress) = (clock.local().boot, ProgressLog::default());
    let mut manager_since = None;
    loop {
        match Box::pin(host.step()).await {
            Ok(Progress::Changed) => {
                (waiting_since, manager_since) = (clock.local().boot, None);
                continue;
            }
            Ok(Progress::UpToDate { is_rotating: false }) => return Ok("this host is in step"),
            Ok(Progress::UpToDate { .. }) if !options.wait => {
                return Ok("this host is in step so far; run this again when the controller has moved on");
            }
            Ok(Progress::UpToDate { .. }) => {
                progress.log("waiting for the controller and the other hosts".to_owned())
            }
            Ok(Progress::WaitingForTurn { holder }) => {
                if !options.wait && clock.local().boot.since(waiting_since) > options.timeout {
                    return Err(Problem::new(
                        Reason::Conflict,
                        format_args!("it is the turn of {holder}"),
                        "let `keylet signing-key sync` finish there; if that host is gone for good, remove `turn` \
                         from Secret keylet-system/signing-keys",
                    ));
                }
                progress.log(format!("waiting: it is the turn of {holder}"));
            }
            // Its restart, and the election after it, may outlast the restart command.
            Ok(Progress::WaitingForManager(problem)) => {
                let now = clock.local().boot;
                if now.since(*manager_since.get_or_insert(now)) > options.timeout {
                    return Err(problem);
                }
                progress.log(format!("waiting: {}", problem.message));
            }
            Err(AdminError::Api(error)) if error.is_status(409) => {}
            Err(error) => match to_problem(error, &host.client) {
                problem if options.wait && problem.reason.may_pass() => progress.log(problem.message),
                problem => return Err(problem),
            },
        }
        clock.sleep(POLL_FIRST).await;
    }
}

impl HostSync<'_> {
    /// Finishes the change that is under way, or else begins one.
    async fn step(&mut self) -> Result<Progress, AdminError> {
        let lock = DirLock::try_take(disk::parent(&self.files.public.path));
        let Some(_lock) = lock.map_err(|error| Problem::system("lock the keys' directory", error))? else {
            return Ok(Progress::WaitingForTurn { holder: "another keylet on this host".into() });
        };
        // This comes before any request, because an interrupted change may have left the server down.
        let (which, backup) = match (self.files.public.backup()?, self.files.private.backup()?) {
            (Some(backup), _) => (Which::PublicKeys, backup),
            (_, Some(backup)) => (Which::PrivateKey, backup),
            (None, None) => return Box::pin(self.begin_change()).await,
        };
        Box::pin(self.finish_change(which, backup)).await?;
        Ok(Progress::Changed)
    }

    /// Takes the turn and writes one file, if either needs a change.
    async fn begin_change(&mut self) -> Result<Progress, AdminError> {
        let in_files = self.files.read()?;
        let mut state = KeyState::load(&mut self.client).await?;
        state.require_set_up()?;
        let roster = Roster::load(&mut self.client).await?;
        self.require_own_server(&roster)?;
        let in_server = server::ask(&mut self.client, Query::AcceptedKeysAndSigner).await?;
        self.require_files_of_server(&state, &in_files, &in_server)?;
        let signer = std::slice::from_ref(&in_files.signer);
        if state.add_missing(&[&in_server.accepts[..], &in_files.public_keys, signer].concat()) {
            state.store_public_keys(&mut self.client).await?;
        }
        let has_turn = state.turn.as_ref() == Some(&self.host_name);
        let Some(change) = next_change(&state, &in_files, &in_server) else {
            if has_turn {
                state.set_turn(&mut self.client, None).await?;
            }
            state.turn.take_if(|_| has_turn);
            return self.check_manager(&state, &roster).await;
        };
        if let Some(holder) = state.turn.clone().filter(|_| !has_turn) {
            return Ok(Progress::WaitingForTurn { holder });
        }
        if self.last_change.as_ref() == Some(&change) {
            let cause = "a restart has not brought the server in step with it";
            let remedy = "take pruned keys out of its other key files";
            return Err(self.files.public.unusable(&cause, remedy).into());
        }
        state.set_turn(&mut self.client, Some(&self.host_name)).await?;
        let written = self.write(&change, &state);
        self.last_change = Some(change);
        // A host that could not even write a backup has changed nothing, and must not block the others.
        let files = [&self.files.public, &self.files.private];
        if written.is_err() && files.iter().all(|file| matches!(file.backup(), Ok(None))) {
            self.release_turn().await?;
        }
        Ok(written.map(|()| Progress::Changed)?)
    }

    /// The progress of a host whose files are up to date.
    ///
    /// The leading controller manager may be on any host, so it is checked only once every server has switched.
    async fn check_manager(&mut self, state: &KeyState, roster: &Roster) -> Result<Progress, AdminError> {
        let up_to_date = Progress::UpToDate { is_rotating: state.is_rotating() };
        let Some(current) = state.current_public().filter(|_| !state.is_rotating()) else {
            return Ok(up_to_date);
        };
        let servers = server::ask_all(&self.client, roster, Query::AcceptedKeysAndSigner).await;
        let objection = |keys: &ServerKeys| (keys.signs_with != current.id).then_some("it has not switched");
        if !check_servers(state, roster, &servers, objection).is_ready() {
            return Ok(up_to_date);
        }
        let readiness = manager::ask(&mut self.client).await?.check(|id| id != current.id);
        let checked = readiness.require("the key has not changed everywhere", manager::RESTART);
        Ok(checked.map_or_else(Progress::WaitingForManager, |()| up_to_date))
    }

    fn write(&self, change: &KeyFileWrite, state: &KeyState) -> Result<(), Problem> {
        let KeyFiles { public, private } = &self.files;
        match (change, &state.current) {
            (KeyFileWrite::PublicKeys(keys), _) => public.begin_change(
                &with_promoted(public.read()?, keys, state),
                public_key::to_pem(keys).as_bytes(),
            ),
            (KeyFileWrite::SigningKey, Some(key)) => {
                private.begin_change(&private.read()?, key.to_pem().expose().as_bytes())
            }
            (KeyFileWrite::SigningKey, None) => Ok(()),
        }
    }

    /// Restarts the server and checks it, and undoes the change if that fails.
    async fn finish_change(&mut self, which: Which, backup: Bytes) -> Result<(), AdminError> {
        let (written, timeout) = (self.files.read()?, self.options.timeout);
        log::info!("{} has changed; restarting", self.file(which).path.display());
        let previous = PublicKey::all_in_pem(&backup).unwrap_or_default();
        let expected = ExpectedKeys { files: &written, required: &written.public_keys, previous: &previous };
        let outcome = match restart::run_command(self.options.restart_command, timeout).await {
            Ok(()) => restart::wait_for_keys(&mut self.client, expected, timeout).await,
            failed => failed,
        };
        if let Err(cause) = outcome {
            return Err(self.undo_change(which, backup, &written, &cause).await?.into());
        }
        self.file(which).finish_change()?;
        log::info!(
            "{} accepts {} keys, and signs with {}",
            self.client.endpoint.server,
            written.public_keys.len(),
            written.signer.id
        );
        self.release_turn().await
    }

    /// Restores the backup after a change failed for `cause`, and returns the problem to report.
    ///
    /// The host keeps its turn unless its server is seen to work again, so that no other host restarts meanwhile.
    async fn undo_change(
        &mut self,
        which: Which,
        mut backup: Bytes,
        written: &HostKeys,
        cause: &str,
    ) -> Result<Problem, AdminError> {
        let (path, timeout) = (self.file(which).path.display().to_string(), self.options.timeout);
        // No key is promoted while a host has the turn, but somebody may have taken the turn away.
        if which == Which::PublicKeys
            && let Ok(state) = KeyState::load(&mut self.client).await
        {
            backup = with_promoted(backup, &written.public_keys, &state);
        }
        log::warn!("{cause}; putting the former {path} back, and restarting");
        self.file(which).begin_change(&backup, &backup)?;
        if let Err(cause) = restart::run_command(self.options.restart_command, timeout).await {
            log::warn!("{cause}");
        }
        let expected =
            ExpectedKeys { files: &self.files.read()?, required: &[], previous: &written.public_keys };
        let (afterwards, remedy) = match restart::wait_for_keys(&mut self.client, expected, timeout).await {
            Ok(()) => {
                self.file(which).finish_change()?;
                self.release_turn().await?;
                (String::new(), "check the restart command, and that the API server reads these files")
            }
            Err(cause) => (
                format!(", but then {cause}"),
                "repair the API server, and run this again; until then this host keeps its turn",
            ),
        };
        Ok(Problem::new(
            Reason::HookFailed,
            format_args!("{cause}; the former {path} is back{afterwards}"),
            remedy,
        ))
    }

    async fn release_turn(&mut self) -> Result<(), AdminError> {
        let mut outcome = Ok(());
        for _ in 0..CONFLICT_ATTEMPTS {
            let state = KeyState::load(&mut self.client).await?;
            if state.turn.as_ref() != Some(&self.host_name) {
                return Ok(());
            }
            outcome = state.set_turn(&mut self.client, None).await;
            if !outcome.as_ref().is_err_and(|error| error.is_status(409)) {
                break;
            }
        }
        Ok(outcome?)
    }

    fn file(&self, which: Which) -> &KeyFile {
        match which {
            Which::PublicKeys => &self.files.public,
            Which::PrivateKey => &self.files.private,
        }
    }

    /// Refuses a server that may be another host's, since checking that one would prove nothing.
    fn require_own_server(&self, roster: &Roster) -> Result<(), Problem> {
        let url = &self.client.endpoint.server;
        let is_only_server = roster.servers.len() == 1 && roster.readiness().blockers.is_empty();
        let (cause, remedy) = match self.options.server {
            _ if is_only_server => return Ok(()),
            Some(_) if roster.is_stored && roster.servers.contains(url) => return Ok(()),
            Some(_) => ("is not in the roster", "name every API server with --api-server URL"),
            None => ("may not be this host's API server", "name that with --server URL"),
        };
        Err(Problem::new(Reason::BadConfiguration, format_args!("{url} {cause}"), remedy))
    }

    /// Refuses files that the server does not use. A wrong path must not get some other key published or overwritten.
    fn require_files_of_server(
        &self,
        state: &KeyState,
        files: &HostKeys,
        server: &ServerKeys,
    ) -> Result<(), Problem> {
        let remedy = "name the file that this host's API server reads; if it has changed, restart the server";
        if files.signer.id != server.signs_with && state.current_public().as_ref() != Some(&files.signer) {
            return Err(self.files.private.unusable(&"it is not the key that the server signs with", remedy));
        }
        if !files.public_keys.iter().any(|key| server.accepts.contains(key)) {
            return Err(self.files.public.unusable(&"it has no PUBLIC KEY that the server accepts", remedy));
        }
        Ok(())
    }
}
