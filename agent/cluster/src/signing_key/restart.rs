//! Restarts a host's API server, and waits until it uses the keys in the host's files.

use std::process::Command;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::limits::rollout::POLL_FIRST;

use super::files::HostKeys;
use super::public_key::PublicKey;
use super::server::{self, Query, ServerKeys};
use crate::{AdminClient, explain};

/// What a server must show to prove that it has loaded the key files.
pub struct ExpectedKeys<'a> {
    /// It must sign with the private key of these files, and accept that key.
    pub files: &'a HostKeys,
    /// Further keys that it must accept.
    pub required: &'a [PublicKey],
    /// The public keys before the change. It must no longer accept those that have left the file.
    pub previous: &'a [PublicKey],
}

/// Runs the administrator's restart command. The error says what went wrong.
pub async fn run_command(words: &[String], timeout: Duration) -> Result<(), String> {
    let Some((program, arguments)) = words.split_first() else { return Ok(()) };
    let mut command = Command::new(program);
    command.args(arguments);
    match keylet_platform::child::run(command, keylet_platform::reserve::Priority::Task, timeout, None).await
    {
        Ok((status, _)) if status.success() => Ok(()),
        Ok((status, _)) => Err(format!("{program} ended with {status}")),
        Err(error) => Err(format!("cannot run {program}: {error}")),
    }
}

/// Waits until the server of `client` is ready and has the `expected` keys. The error says what it last lacked.
///
/// A restart may outlast its command, so the first answers can still come from the old process.
pub async fn wait_for_keys(
    client: &mut AdminClient,
    expected: ExpectedKeys<'_>,
    timeout: Duration,
) -> Result<(), String> {
    let (clock, mut cause) = (client.clock().clone(), "it did not answer".to_owned());
    let poll = async {
        while let Err(latest) = check(client, &expected).await {
            cause = latest;
            clock.sleep(POLL_FIRST).await;
        }
    };
    let outcome = clock.timeout(timeout, Box::pin(poll)).await;
    outcome.ok_or_else(|| format!("the server did not show it within {} s: {cause}", timeout.as_secs()))
}

async fn check(client: &mut AdminClient, expected: &ExpectedKeys<'_>) -> Result<(), String> {
    let is_ready = client.get_bytes("/readyz", limits::DISCOVERY_BYTES).await;
    is_ready.map_err(|error| explain(&error, client).message)?;
    let keys = server::ask(client, Query::AcceptedKeysAndSigner).await.map_err(|problem| problem.message)?;
    expected.mismatch(&keys).map_or(Ok(()), |mismatch| Err(mismatch.to_owned()))
}

impl ExpectedKeys<'_> {
    fn mismatch(&self, server: &ServerKeys) -> Option<&'static str> {
        let HostKeys { public_keys, signer } = self.files;
        if self.required.iter().chain([signer]).any(|key| !server.accepts.contains(key)) {
            Some("its key set lacks a key of the file")
        } else if self.previous.iter().any(|key| server.accepts.contains(key) && !public_keys.contains(key)) {
            Some("its key set has a key that has left the file")
        } else {
            (server.signs_with != signer.id).then_some("it signs with another key than the file's")
        }
    }
}
