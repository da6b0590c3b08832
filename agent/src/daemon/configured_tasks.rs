//! Starting and stopping the tasks that the settings ask for: outputs, certificates, tokens, webhooks, proxy, metrics.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_kube::credential_source::CredentialSource;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use smol::future::FutureExt;
use smol::{LocalExecutor, Task};

use crate::handoff::{self, outputs, proxy, tokens, webhooks};
use crate::manager::{ExtraCertificateManager, Trigger};
use crate::metrics;
use crate::settings::{ExtraCertificate, LocalProxy, Output, Settings, TokenFile, Webhook};
use crate::status::{ReportBuilder, StatusPublisher, Topic};
use crate::system::run_tasks;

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

/// Keeps one task running for each entry. `check` is fired when a request of any of them finds the server down.
pub(super) async fn run(
    publisher: &StatusPublisher,
    reports: &ReportBuilder,
    check: &Trigger,
    state_dir: &Path,
) -> Infallible {
    let (status, system, warnings) = (&reports.status, &reports.system, publisher.warnings());
    let (for_outputs, for_proxy) = (Observable::default(), Rc::new(CredentialSource::default()));
    // A task whose file does not answer says so.
    let writing = |path: &Path| {
        let cause = format_args!(
            "cannot write {}: its file system does not answer, or no thread can start",
            path.display()
        );
        let stall = Problem::new(Reason::OutputFailed, cause, "check that mount, and the limit on threads");
        system.showing_stalls(warnings.register(), stall)
    };
    let (for_outputs, for_proxy, writing) = (&for_outputs, &for_proxy, &writing);
    let start = |entry| match entry {
        Entry::Output(output) => {
            let system = writing(&output.dir);
            outputs::run(output, true, for_outputs, warnings, system).boxed_local()
        }
        Entry::Certificate(entry) => Box::pin(async move {
            let manager =
                ExtraCertificateManager::start(&entry, state_dir, system, status, warnings.register()).await;
            let (issued, system) = (Observable::default(), writing(&entry.output.dir));
            let output =
                outputs::run(entry.output.clone(), entry.is_for_api_server(), &issued, warnings, system);
            manager.run(status, check, publisher.extra(&entry.output.dir), &issued).or(output).await
        }),
        Entry::Token(entry) => Box::pin(async move {
            let system = writing(&entry.file);
            tokens::run(entry, &system, status, check, warnings.register()).await
        }),
        Entry::Webhook(entry) => webhooks::run(entry, state_dir, status, warnings, system).boxed_local(),
        Entry::Proxy(config) => proxy::run(config, for_proxy.clone(), system, warnings).boxed_local(),
        Entry::Metrics(file) => Box::pin(async move {
            let system = writing(&file);
            metrics::write_file(file, reports, &system, warnings.register()).await
        }),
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
    let follow_identity = handoff::follow_identity(status, system.clock(), for_outputs, for_proxy);
    let forward_refusals = async {
        loop {
            drop(for_proxy.next_reload_request().await);
            check.fire();
        }
    };
    run_tasks(&executor, follow_identity.or(forward_refusals).or(follow_settings)).await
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
