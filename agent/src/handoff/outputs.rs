//! The task that keeps one output directory up to date and runs its `onChange` hook. Neither blocks other tasks.

use std::convert::Infallible;
use std::io::{self, Write};
use std::path::Path;

use keylet_core::limits;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::kubeconfig::write::{self, User};
use keylet_kube::observable::Observable;
use keylet_kube::pki::{CaBundle, CertifiedKey, KeyStore};
use keylet_kube::retry::Retry;
use keylet_kube::secret::Secret;
use keylet_kube::transport::Endpoint;
use keylet_kube::warnings::Warnings;
use keylet_platform::disk::{Disk, RealDisk};
use smol::channel;
use smol::future::FutureExt;
use zeroize::Zeroizing;

use super::output_dir::{self, OutputDir};
use crate::settings::Output;
use crate::system::System;

/// Writes `credential` to `output` whenever it changes, and then runs the hook. A failure of either is a warning,
/// and is retried.
pub async fn run(
    output: Output,
    has_kubeconfigs: bool,
    credential: &Observable<Option<ClientConfig>>,
    warnings: &Warnings,
    system: System,
) -> Infallible {
    let clock = system.clock();
    let (files_warning, hook_warning) = (warnings.register(), warnings.register());
    let (hook_sender, hook_receiver) = channel::bounded(1);
    let write_files = async {
        let (mut seen, mut retry) = (None, Retry::new(clock, limits::RETRY_FIRST, limits::REREAD_MAX));
        loop {
            let after_retry = async {
                retry.wait().await;
                credential.get()
            };
            let config = credential.next(&mut seen).or(after_retry).await;
            let (entry, random) = (output.clone(), clock.random());
            let published = match config.and_then(|it| Some((it.login.credential.pair?, it.endpoint))) {
                Some((pair, _)) if pair.key().store() == KeyStore::Tpm => {
                    files_warning.set(Some(output.cannot_hold_tpm_key()));
                    retry.succeeded();
                    continue;
                }
                Some((pair, endpoint)) => {
                    let mut files = contents(&output.dir, &pair, &endpoint);
                    files.retain(|(name, _)| has_kubeconfigs || !name.ends_with("kubeconfig"));
                    system.unblock(move || publish(&entry, &files, random)).await
                }
                None => Ok(false),
            };
            files_warning.set(published.as_ref().err().map(|error| output_dir::cannot_write(&output, error)));
            match published {
                Ok(is_hook_due) => {
                    retry.succeeded();
                    if is_hook_due {
                        let _ = hook_sender.try_send(());
                    }
                }
                Err(_) => retry.failed(None),
            }
        }
    };
    write_files.or(output_dir::hook(&output).run(hook_receiver, hook_warning, &system, &|_| {})).await
}

fn contents(dir: &Path, pair: &CertifiedKey, endpoint: &Endpoint) -> Vec<(&'static str, Secret)> {
    let [certificate, key, ca, kubeconfig] =
        ["tls.crt", "tls.key", "ca.crt", "kubeconfig"].map(|name| dir.join(name));
    let plugin = User::Plugin {
        command: keylet_platform::process::own_path(),
        args: &["credential", "--kubeconfig", &kubeconfig.to_string_lossy()],
    };
    vec![
        ("tls.crt", Secret::new(pair.chain_pem())),
        ("tls.key", pair.key().to_pem()),
        ("ca.crt", Secret::new(endpoint.trust.roots().map(CaBundle::to_pem).unwrap_or_default())),
        (
            "kubeconfig",
            write::kubeconfig(endpoint, Some(&ca), &User::Files { certificate: &certificate, key: &key }),
        ),
        ("exec.kubeconfig", write::kubeconfig(endpoint, Some(&ca), &plugin)),
    ]
}

/// Writes `files`, unless they are up to date. Returns whether the hook is due. The call blocks.
fn publish(output: &Output, files: &[(&str, Secret)], random: u64) -> io::Result<bool> {
    let dir = OutputDir::of(output)?;
    let is_up_to_date = |(name, text): &(&str, Secret)| {
        let (path, bytes) = (output.dir.join(name), text.expose().as_bytes());
        dir.has_right_permissions(&path)
            && RealDisk.read(&path, bytes.len()).is_ok_and(|found| *Zeroizing::new(found) == bytes)
    };
    if files.iter().all(is_up_to_date) {
        return Ok(dir.is_hook_due());
    }
    let names: Vec<_> = files.iter().map(|(name, _)| *name).collect();
    dir.check(&names)?;
    let generation = dir.begin(random)?;
    for (name, text) in files {
        let mut file = generation.create(name)?;
        file.write_all(text.expose().as_bytes())?;
        file.sync_all()?;
    }
    generation.commit(&names).map(|()| !output.on_change.is_empty())
}
