//! The status as Prometheus metrics.

use std::convert::Infallible;
use std::fmt::Write;
use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::calendar::parse_timestamp;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;
use keylet_platform::disk::{self, Disk, RealDisk};
use smol::Timer;
use smol::future::FutureExt;

use crate::daemon::board::SharedStatus;

const STATES: [&str; 6] = ["unenrolled", "enrolling", "valid", "renewing", "expired", "rejected"];

/// Times are timestamps, so an alert goes on firing after one has passed, even from a stale file.
///
/// `is_live` adds what changes without anything happening, and so would wear the disk in a file.
pub fn render(status: &Value, is_live: bool) -> String {
    let extras = status
        .get("certificates")
        .items()
        .iter()
        .map(|extra| (extra.text_at("dir").unwrap_or_default(), extra));
    let certificates: Vec<_> = [("box", status)].into_iter().chain(extras).collect();
    let time = |node: &Value| node.text().and_then(parse_timestamp);
    let flag = |key| status.get(key).boolean().map(|truth| (String::new(), i64::from(truth)));
    let of_identity = |member: &str| {
        let sample = |(name, holder): &(&str, &Value)| {
            let identity = holder.get("identity");
            Some((
                labels(&[("certificate", name), ("common_name", identity.text_at("commonName")?)]),
                time(identity.get(member))?,
            ))
        };
        certificates.iter().filter_map(sample).collect()
    };
    let states = certificates.iter().flat_map(|(name, holder)| {
        STATES.map(|state| {
            (
                labels(&[("certificate", name), ("state", state)]),
                i64::from(holder.text_at("state") == Some(state)),
            )
        })
    });
    let mut problems = Vec::new();
    let warnings = status.get("warnings").items().iter().map(|warning| ("warning", warning));
    for (severity, problem) in [("problem", status.get("problem"))].into_iter().chain(warnings) {
        let sample = problem
            .text_at("reason")
            .map(|reason| (labels(&[("reason", reason), ("severity", severity)]), 1));
        problems.extend(sample.filter(|sample| !problems.contains(sample)));
    }

    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: Vec<(String, i64)>| {
        // Writing to a string cannot fail.
        let _ = write!(text, "# HELP keylet_{name} {help}\n# TYPE keylet_{name} gauge\n");
        samples.iter().for_each(|(labels, value)| text += &format!("keylet_{name}{labels} {value}\n"));
    };
    gauge(
        "build_info",
        "The version of keylet.",
        vec![(labels(&[("version", env!("CARGO_PKG_VERSION"))]), 1)],
    );
    gauge("certificate_expiry_timestamp_seconds", "When the certificate ends.", of_identity("notAfter"));
    gauge(
        "certificate_renewal_timestamp_seconds",
        "When the certificate is due to be renewed.",
        of_identity("renewAt"),
    );
    gauge("state", "1 for the state that the certificate is in.", states.collect());
    gauge("problem", "1 for each reason that status shows.", problems);
    gauge("way_back", "Whether the box has a bootstrap credential.", flag("wayBack").into_iter().collect());
    if is_live {
        let plain = |value: Option<i64>| value.map(|value| (String::new(), value)).into_iter().collect();
        gauge("running", "Whether the daemon runs.", flag("running").into_iter().collect());
        gauge(
            "last_contact_timestamp_seconds",
            "When the server last answered.",
            plain(time(status.get("lastContact"))),
        );
        gauge(
            "clock_offset_seconds",
            "How far the box's clock is ahead.",
            plain(status.get("clockOffsetSeconds").integer()),
        );
    }
    text
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    format!(
        "{{{}}}",
        pairs
            .iter()
            .map(|(name, value)| format!("{name}=\"{}\"", escape(value)))
            .collect::<Vec<_>>()
            .join(",")
    )
}

/// Keeps `file` current for node_exporter. It is written only when it would change.
pub async fn keep_file(file: PathBuf, board: &SharedStatus) -> Infallible {
    let (complaint, mut seen, mut retry) = (board.complaints.register(), [None; 4], Timer::never());
    loop {
        board.any_change(&mut seen).or(async { _ = retry.await }).await;
        // A renewal passes through several states within a moment.
        Timer::after(limits::APPROVAL_GRACE).await;
        let (text, path) =
            (render(&board.status(true, false).await.unwrap_or_default(), false), file.clone());
        let written = smol::unblock(move || {
            if RealDisk.read(&path, text.len()).is_ok_and(|old| old == text.as_bytes()) {
                return Ok(());
            }
            disk::check_writable(disk::parent(&path))
                .and_then(|()| disk::replace_file(&RealDisk, &path, text.as_bytes(), 0o644))
        });
        let problem = written.await.err().map(|error| {
            let remedy = "the directory must exist and keylet's user must be able to write there; under systemd, add ReadWritePaths=";
            Problem::new(Reason::OutputFailed, format_args!("cannot write the metrics to {}: {error}", file.display()), remedy)
        });
        retry = if problem.is_some() { Timer::after(limits::REREAD_MAX) } else { Timer::never() };
        complaint.set(problem);
    }
}
