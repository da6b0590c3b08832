//! `keylet status`

use std::fmt::Display;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use keylet_core::limits;
use keylet_kube::calendar::{parse_duration, span};
use keylet_kube::clock::with_timeout;
use keylet_kube::json;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::Printable;

use super::{Common, print};
use crate::control::{self, Request};
use crate::manager::IdentityManager;
use crate::progress::ProgressSender;
use crate::settings::Settings;
use crate::state_dir::StateDir;
use crate::status::{ReportBuilder, StatusPublisher, StatusReport};

/// The width of a serial console.
const COLUMNS: usize = 80;
const LABEL_COLUMNS: usize = 14;

// The arguments of `keylet status`.
#[derive(clap::Args)]
pub struct Args {
    /// The form of the output
    #[arg(long, short, value_enum, default_value_t, ignore_case = true, value_name = "FORMAT")]
    output: Format,
    /// Wait until there is a usable identity
    #[arg(long)]
    wait: bool,
    /// How long --wait waits [default: for ever]
    #[arg(long, requires = "wait", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
    Prometheus,
}

pub fn run(common: &Common, args: &Args) -> Result<ExitCode, Problem> {
    // A broken configuration shows among the warnings.
    let (settings, state_dir) = (common.settings_or_strictest().0, common.state_dir()?);
    state_dir.become_owner()?;
    let status = smol::block_on(async {
        let wait = async {
            while !fetch(common, &state_dir, &settings, true).await.is_ok_and(|status| is_usable(&status)) {
                smol::Timer::after(limits::RETRY_MIN * 2).await;
            }
        };
        if args.wait {
            with_timeout(
                args.timeout.filter(|limit| !limit.is_zero()).unwrap_or(Duration::MAX),
                Box::pin(wait),
            )
            .await;
        }
        with_timeout(limits::CONTROL_TIMEOUT, Box::pin(fetch(common, &state_dir, &settings, false)))
            .await
            .unwrap_or_else(|| Err(control::no_answer()))
    });
    if let (Format::Prometheus, Err(problem)) = (args.output, &status) {
        print(&crate::metrics::render(Err(problem), true))?;
    }
    let status = status?;
    print(&match args.output {
        Format::Text => render(&status),
        Format::Json => json::to_pretty(&status),
        Format::Prometheus => crate::metrics::render(Ok(&status), true),
    })?;
    Ok(if is_usable(&status) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// Gets the status from the daemon, which can `wait` for a usable identity, or else at once from the files.
async fn fetch(
    common: &Common,
    state_dir: &StateDir,
    settings: &Settings,
    wait: bool,
) -> Result<StatusReport, Problem> {
    if let Some(daemon) = control::connect(&state_dir.path)? {
        match daemon.request(&Request::Status { wait }, &ProgressSender::discard()).await {
            Err(problem) if problem.reason == Reason::NotRunning => {}
            result => return result,
        }
    }
    let (store, system, publisher) =
        (Arc::new(state_dir.store()?), state_dir.system(), StatusPublisher::default());
    let cert_dir = store.layout().cert_dir.clone();
    let (manager, _) =
        IdentityManager::new(store, &system, (common.options(), settings.clone()), None, publisher.clone());
    manager.inspect(&state_dir.path).await;
    ReportBuilder { status: publisher.reader(), system, cert_dir, is_daemon: false }.build(false).await
}

fn is_usable(status: &StatusReport) -> bool {
    status.state.0.is_usable()
}

fn render(status: &StatusReport) -> String {
    let mut text = String::new();
    let mut row = |label: &str, value: &dyn Display| text += &wrap(label, &value.to_string());
    let running = if status.running { "running" } else { "not running" };
    row("State", &format_args!("{} ({running})", status.state.as_str()));
    if let Some(identity) = &status.identity {
        row("Identity", &identity.common_name);
    }
    if status.key_in_tpm {
        row("Key", &"in the TPM");
    }
    if let Some(server) = &status.server {
        row("Server", server);
    }
    if let Some(identity) = &status.identity {
        row("Valid until", &identity.not_after);
        if let Some(renew_at) = identity.renew_at.filter(|_| is_usable(status)) {
            row("Renews", &renew_at);
        }
    }
    if let Some(left) = status.offline_seconds.filter(|_| is_usable(status)) {
        let is_refused = status.warnings.iter().any(|warning| warning.reason == Reason::CheckInFailed);
        let after = match (status.recovery, status.way_back) {
            (true, _) if is_refused => "after that it recovers by itself, unless it was retired",
            (true, _) => "after that it recovers by itself",
            (false, true) => "its way back after that is its bootstrap credential, while that lasts",
            (false, false) => "there is no way back after that without a new token",
        };
        row("Offline", &format_args!("may stay offline for {}; {after}", span(left.unsigned_abs())));
    }
    if let Some(last_contact) = &status.last_contact {
        row("Last contact", last_contact);
    }
    if let Some(offset) = status.clock_offset_seconds.filter(|offset| offset.unsigned_abs() > 2) {
        let side = if offset > 0 { "ahead of" } else { "behind" };
        row("Clock", &format_args!("{} {side} the cluster's", span(offset.unsigned_abs())));
    }
    if let Some(request) = &status.pending_request {
        row("Request", request);
    }
    for extra in &status.certificates {
        let until = extra.identity.as_ref().map(|identity| format!(" until {}", identity.not_after));
        row(
            "Certificate",
            &format_args!("{}: {}{}", extra.dir, extra.state.as_str(), until.unwrap_or_default()),
        );
    }
    for volume in &status.volumes {
        let version =
            volume.version.as_ref().map_or("has not arrived".to_owned(), |it| format!("at version {it}"));
        row("Volume", &format_args!("{}: {} {version}", volume.dir, volume.object));
    }
    let warnings = status.warnings.iter().map(|warning| ("Warning", warning));
    for (label, problem) in status.problem.iter().map(|problem| ("Problem", problem)).chain(warnings) {
        row(label, &problem.message);
        row("  Remedy", &problem.remedy);
    }
    text
}

/// One labelled row, wrapped to the console's width. A command in backquotes stays whole, so that it can be copied.
fn wrap(label: &str, value: &str) -> String {
    let value = Printable(value).to_string();
    let mut is_quoted = false;
    let words = value.split(|c| {
        is_quoted ^= c == '`';
        c == ' ' && !is_quoted
    });
    let (mut text, mut width) = (format!("{:1$}", format!("{label}:"), LABEL_COLUMNS - 1), LABEL_COLUMNS - 1);
    for word in words {
        if width >= LABEL_COLUMNS && width + 1 + word.chars().count() >= COLUMNS {
            text += &format!("\n{:1$}", "", LABEL_COLUMNS - 1);
            width = LABEL_COLUMNS - 1;
        }
        text.extend([" ", word]);
        width += 1 + word.chars().count();
    }
    text + "\n"
}
