//! `keylet status`

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use keylet_core::limits;
use keylet_kube::calendar::{parse_duration, span};
use keylet_kube::clock::with_timeout;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::Printable;
use keylet_kube::transport::Dialer;
use keylet_kube::yaml::Value;

use super::{Common, print};
use crate::daemon::requests::{Note, Request};
use crate::daemon::{Agent, StateDir, control};
use crate::settings::Settings;

/// The width of a serial console.
const COLUMNS: usize = 80;
const LABEL_COLUMNS: usize = 14;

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
    let (settings, state_dir) = (common.settings().unwrap_or_default(), common.state_dir()?);
    state_dir.enter()?;
    let status = smol::block_on(async {
        let wait = async {
            while !fetch(common, &state_dir, &settings, true).await.is_ok_and(|status| is_usable(&status)) {
                smol::Timer::after(limits::RETRY_GAP * 2).await;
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
            .unwrap_or_else(|| {
                Err(Problem::new(
                    Reason::NotRunning,
                    "the running keylet does not answer",
                    "restart it: `systemctl restart keylet`",
                ))
            })
    })?;
    print(&match args.output {
        Format::Text => render(&status),
        Format::Json => status.to_indented(),
        Format::Prometheus => crate::metrics::render(&status, true),
    })?;
    Ok(if is_usable(&status) { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

/// From the daemon, which can wait; else from the files, at once.
async fn fetch(
    common: &Common,
    state_dir: &StateDir,
    settings: &Settings,
    wait: bool,
) -> Result<Value, Problem> {
    let notes = Note::channel().0;
    if let Some(daemon) = control::connect(&state_dir.dir) {
        match daemon.ask(&Request::Status { wait }, &notes).await {
            Err(problem) if problem.reason == Reason::NotRunning => {}
            result => return result,
        }
    }
    let (mut agent, handle) =
        Agent::new(Arc::new(state_dir.store()?), Dialer::default(), common.options(), settings.clone())?;
    agent.glance().await;
    handle.serve(Request::Status { wait: false }, false, &notes).await
}

fn is_usable(status: &Value) -> bool {
    matches!(status.text_at("state"), Some("valid" | "renewing"))
}

fn render(status: &Value) -> String {
    let (identity, mut text) = (status.get("identity"), String::new());
    let mut row = |label: &str, value: Option<&str>| text.extend(value.map(|value| wrap(label, value)));
    let running = if status.get("running").boolean() == Some(true) { "running" } else { "not running" };
    row("State", Some(&format!("{} ({running})", status.text_at("state").unwrap_or_default())));
    row("Identity", identity.text_at("commonName"));
    row("Server", status.text_at("server"));
    row("Valid until", identity.text_at("notAfter"));
    row("Renews", identity.text_at("renewAt").filter(|_| is_usable(status)));
    if let Some(left) = status.get("offlineSeconds").integer().filter(|_| is_usable(status)) {
        let after = match status.get("wayBack").boolean() {
            _ if status.get("recovery").boolean() == Some(true) => "after that it recovers by itself",
            Some(true) => "its way back after that is its bootstrap credential, while that lasts",
            _ => "there is no way back after that without a new token",
        };
        row("Offline", Some(&format!("may stay offline for {}; {after}", span(left.unsigned_abs()))));
    }
    row("Last contact", status.text_at("lastContact"));
    if let Some(offset) =
        status.get("clockOffsetSeconds").integer().filter(|offset| offset.unsigned_abs() > 2)
    {
        let side = if offset > 0 { "ahead of" } else { "behind" };
        row("Clock", Some(&format!("{} {side} the cluster's", span(offset.unsigned_abs()))));
    }
    row("Request", status.text_at("pendingRequest"));
    for extra in status.get("certificates").items() {
        let until =
            extra.get("identity").text_at("notAfter").map(|end| format!(" until {end}")).unwrap_or_default();
        let [dir, state] = ["dir", "state"].map(|key| extra.text_at(key).unwrap_or_default());
        row("Certificate", Some(&format!("{dir}: {state}{until}")));
    }
    let warnings = status.get("warnings").items().iter().map(|warning| ("Warning", warning));
    for (label, problem) in [("Problem", status.get("problem"))].into_iter().chain(warnings) {
        row(label, problem.text_at("message"));
        row("  Remedy", problem.text_at("remedy"));
    }
    text
}

/// A command in backquotes stays on one line, so that it can be copied.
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
