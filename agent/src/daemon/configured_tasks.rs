//! Starting and stopping the tasks that the settings ask for: outputs, certificates, tokens, volumes, webhooks, proxy, metrics.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_kube::api::lease::VolumeReport;
use keylet_kube::api::token_request::TokenRequest;
use keylet_kube::api::volume::Source;
use keylet_kube::credential_source::CredentialSource;
use keylet_kube::identity::NameError;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use smol::future::{self, FutureExt};
use smol::{LocalExecutor, Task};

use crate::handoff::{self, outputs, proxy, tokens, volumes, webhooks};
use crate::manager::{ExtraCertificateManager, Senders};
use crate::metrics;
use crate::settings::{
    ExtraCertificate, LocalProxy, Output, PlaceholderValues, Refresh, Settings, TokenFile, Volume, Webhook,
};
use crate::status::{IdentityStatus, ReportBuilder, StatusPublisher, Topic};
use crate::system::run_tasks;

/// One entry of the settings that has a task, with its placeholders filled in. The task runs for as long as the entry is unchanged.
#[derive(Clone, PartialEq)]
enum Entry {
    Output(Output),
    Certificate(ExtraCertificate),
    Token(TokenFile, TokenRequest),
    Volume(Volume, Source),
    /// One whose placeholders cannot be filled in. Its files stay as they are.
    Unfilled(Problem),
    Webhook(Webhook),
    Proxy(LocalProxy),
    Metrics(PathBuf),
}

/// Keeps one task running for each entry. Any of them that finds the server down has the manager check it.
pub(super) async fn run(
    publisher: &StatusPublisher,
    reports: &ReportBuilder,
    senders: &Senders,
    state_dir: &Path,
) -> Infallible {
    let check = &senders.check;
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
            manager.run(status, senders, publisher.extra(&entry.output.dir), &issued).or(output).await
        }),
        Entry::Token(entry, request) => Box::pin(async move {
            let system = writing(&entry.file);
            tokens::run((&entry, &request), &system, status, check, warnings).await
        }),
        Entry::Volume(entry, source) => Box::pin(async move {
            let (dir, object) = (entry.output.dir.display().to_string(), source.to_string());
            let report = VolumeReport { dir, object, version: None, hook: None };
            let (system, own) =
                (writing(&entry.output.dir), publisher.volume(report, entry.refresh == Refresh::AtCheckIn));
            volumes::run((&entry, &source), &system, (status, own), check, warnings).await
        }),
        Entry::Unfilled(problem) => Box::pin(async move {
            let warning = warnings.register();
            warning.set(Some(problem));
            future::pending().await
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
        let mut changes = status.subscribe(&[Topic::Settings, Topic::Identity, Topic::Network]);
        let mut running: Vec<(Entry, Task<Infallible>)> = Vec::new();
        loop {
            changes.next().await;
            let wanted = entries(&status.settings(), status.identity().as_deref());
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

fn entries(settings: &Settings, own: Option<&IdentityStatus>) -> Vec<Entry> {
    let mut entries: Vec<_> = settings.outputs.iter().cloned().map(Entry::Output).collect();
    let values =
        &own.map_or(PlaceholderValues { name: None, labels: &[] }, IdentityStatus::placeholder_values);
    let mut add = |path: &Path, filled: Result<Entry, NameError>| {
        match filled {
        Ok(entry) => entries.push(entry),
        // The enrolment or the check-in that will tell is still to come.
        Err(NameError::NotKnownYet) if values.name.is_none() || settings.check_in.is_some() => {}
        Err(error) => entries.push(Entry::Unfilled(Problem::new(
            Reason::InvalidName,
            format_args!("the entry for {} has a placeholder that cannot be filled in: {error}", path.display()),
            "correct the entry, or give the box its label with `keylet fleet label`; labels need `checkIn` on",
        ))),
    }
    };
    for entry in &settings.certificates {
        add(&entry.output.dir, entry.filled(values).map(Entry::Certificate));
    }
    for entry in &settings.tokens {
        add(&entry.file, entry.request(values).map(|request| Entry::Token(entry.clone(), request)));
    }
    for entry in &settings.volumes {
        let source = values.object_name(&entry.object).map(|name| Source { kind: entry.kind, name });
        add(&entry.output.dir, source.map(|source| Entry::Volume(entry.clone(), source)));
    }
    entries.extend(settings.webhooks.iter().cloned().map(Entry::Webhook));
    entries.extend(settings.local_proxy.clone().map(Entry::Proxy));
    entries.extend(settings.metrics_file.clone().map(Entry::Metrics));
    entries
}
