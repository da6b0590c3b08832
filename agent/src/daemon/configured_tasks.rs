//! Starting and stopping the tasks that the settings ask for: outputs, certificates, tokens, webhooks, proxy, metrics.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_kube::credential_source::CredentialSource;
use keylet_kube::observable::Observable;
use smol::future::FutureExt;
use smol::{LocalExecutor, Task};

use crate::handoff::{self, outputs, proxy, tokens, webhooks};
use crate::manager::{ExtraCertificateManager, Trigger};
use crate::metrics;
use crate::settings::{ExtraCertificate, LocalProxy, Output, Settings, TokenFile, Webhook};
use crate::status::{ReportBuilder, StatusPublisher, Topic};

/// One entry of the settings that has a task. The task runs for as long as the entry is unchanged.
#[derive(Clone, PartialEq)]
enum Entry {
    Output(Output),
    Certificate(ExtraCertificate),
    Token(TokenFile),
    Webhook(Webhook),
    Proxy(LocalProxy),
    Metrics(PathBuf),
}

/// Keeps one task running for each entry. `check` is fired when the server refuses a client of the proxy.
pub(super) async fn run(
    publisher: &StatusPublisher,
    reports: &ReportBuilder,
    check: &Trigger,
    state_dir: &Path,
) -> Infallible {
    let (status, system, warnings) = (&reports.status, &reports.system, publisher.warnings());
    let (for_outputs, for_proxy) = (Observable::default(), Rc::new(CredentialSource::default()));
    let start = |entry| match entry {
        Entry::Output(output) => {
            outputs::run(output, true, &for_outputs, warnings, system.clock()).boxed_local()
        }
        Entry::Certificate(entry) => Box::pin(async move {
            let manager =
                ExtraCertificateManager::start(&entry, state_dir, system, status, warnings.register()).await;
            let issued = Observable::default();
            let output = outputs::run(
                entry.output.clone(),
                entry.is_for_api_server(),
                &issued,
                warnings,
                system.clock(),
            );
            manager.run(status, publisher.extra(&entry.output.dir), &issued).or(output).await
        }),
        Entry::Token(entry) => tokens::run(entry, system, status, warnings.register()).boxed_local(),
        Entry::Webhook(entry) => {
            webhooks::run(entry, state_dir, status, warnings, system.dialer.clone()).boxed_local()
        }
        Entry::Proxy(config) => {
            proxy::run(config, for_proxy.clone(), system.dialer.clone(), warnings).boxed_local()
        }
        Entry::Metrics(file) => metrics::write_file(file, reports, warnings.register()).boxed_local(),
    };
    let executor = LocalExecutor::new();
    let follow_settings = async {
        let mut changes = status.subscribe(&[Topic::Settings]);
        let mut running: Vec<(Entry, Task<Infallible>)> = Vec::new();
        loop {
            changes.next().await;
            let wanted = entries(&status.settings());
            while let Some(at) = running.iter().position(|(entry, _)| !wanted.contains(entry)) {
                // Its socket or directory must be free before another task takes it.
                running.remove(at).1.cancel().await;
            }
            for entry in wanted {
                if !running.iter().any(|(other, _)| *other == entry) {
                    running.push((entry.clone(), executor.spawn(start(entry))));
                }
            }
        }
    };
    let follow_identity = handoff::follow_identity(status, system.clock(), &for_outputs, &for_proxy);
    let forward_refusals = async {
        loop {
            drop(for_proxy.next_reload_request().await);
            check.fire();
        }
    };
    executor.run(follow_identity.or(forward_refusals).or(follow_settings)).await
}

fn entries(settings: &Settings) -> Vec<Entry> {
    let mut entries = Vec::new();
    entries.extend(settings.outputs.iter().cloned().map(Entry::Output));
    entries.extend(settings.certificates.iter().cloned().map(Entry::Certificate));
    entries.extend(settings.tokens.iter().cloned().map(Entry::Token));
    entries.extend(settings.webhooks.iter().cloned().map(Entry::Webhook));
    entries.extend(settings.local_proxy.clone().map(Entry::Proxy));
    entries.extend(settings.metrics_file.clone().map(Entry::Metrics));
    entries
}
