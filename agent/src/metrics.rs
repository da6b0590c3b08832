//! The status as Prometheus metrics, for `keylet status -o prometheus` and the `metricsFile` setting.

use std::convert::Infallible;
use std::io;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_core::limits;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::WarningSlot;
use keylet_platform::disk::{self, Disk, RealDisk};
use keylet_platform::thread;
use smol::future::FutureExt;

use crate::status::{CertificateReport, ReportBuilder, StateName, StatusReport, Timestamp, Topic};
use crate::system::System;

/// One line of a gauge: its labels in braces, or nothing, and its value.
type Sample = (String, i64);

/// Renders a report, or the problem that kept the state from being read.
///
/// Times are timestamps, so an alert goes on firing after one has passed, even from a stale file.
/// `is_live` adds the gauges that change although nothing happens, which would wear the disk in a file.
pub fn render(status: Result<&StatusReport, &Problem>, is_live: bool) -> String {
    let report = status.ok();
    let own = ("box", report.map(|own| own.state), report.and_then(|own| own.identity.as_ref()));
    let extras = report.iter().flat_map(|report| &report.certificates);
    let certificates: Vec<_> = [own]
        .into_iter()
        .chain(extras.map(|extra| (&*extra.dir, Some(extra.state), extra.identity.as_ref())))
        .collect();
    let times = |time: fn(&CertificateReport) -> Option<Timestamp>| {
        let sample = |(name, _, certificate): &(&str, _, Option<&CertificateReport>)| {
            let certificate = (*certificate)?;
            Some((
                labels(&[("certificate", name), ("common_name", &certificate.common_name)]),
                time(certificate)?.0,
            ))
        };
        certificates.iter().filter_map(sample).collect()
    };
    let states = certificates.iter().flat_map(|(name, current, _)| {
        StateName::ALL.map(|state| {
            (labels(&[("certificate", name), ("state", state.as_str())]), i64::from(*current == Some(state)))
        })
    });
    let unlabelled = |value: fn(&StatusReport) -> Option<i64>| {
        report.and_then(value).map(|value| (String::new(), value)).into_iter().collect()
    };

    let mut text = String::new();
    let mut gauge = |name: &str, help: &str, samples: Vec<Sample>| {
        text += &format!("# HELP keylet_{name} {help}\n# TYPE keylet_{name} gauge\n");
        samples.iter().for_each(|(labels, value)| text += &format!("keylet_{name}{labels} {value}\n"));
    };
    gauge(
        "build_info",
        "The version of keylet.",
        vec![(labels(&[("version", env!("CARGO_PKG_VERSION"))]), 1)],
    );
    gauge(
        "certificate_expiry_timestamp_seconds",
        "When the certificate ends.",
        times(|own| Some(own.not_after)),
    );
    gauge(
        "certificate_renewal_timestamp_seconds",
        "When the certificate is due to be renewed.",
        times(|own| own.renew_at),
    );
    gauge("state", "1 for the state that the certificate is in.", states.collect());
    gauge("problem", "1 for each reason that status shows.", problem_samples(status));
    gauge(
        "way_back",
        "Whether the box has a bootstrap credential.",
        unlabelled(|own| Some(own.way_back.into())),
    );
    if is_live {
        gauge("running", "Whether the daemon runs.", unlabelled(|own| Some(own.running.into())));
        gauge(
            "last_contact_timestamp_seconds",
            "When the server last answered.",
            unlabelled(|own| Some(own.last_contact?.0)),
        );
        gauge(
            "clock_offset_seconds",
            "How far the box's clock is ahead.",
            unlabelled(|own| own.clock_offset_seconds),
        );
    }
    text
}

/// One sample for each reason and severity, however many warnings share them.
fn problem_samples(status: Result<&StatusReport, &Problem>) -> Vec<Sample> {
    let problem =
        status.map_or_else(Some, |report| report.problem.as_ref()).map(|problem| ("problem", problem));
    let warnings = status.iter().flat_map(|report| &report.warnings).map(|warning| ("warning", warning));
    let mut samples = Vec::new();
    for (severity, problem) in problem.into_iter().chain(warnings) {
        let sample = (labels(&[("reason", problem.reason.name()), ("severity", severity)]), 1);
        if !samples.contains(&sample) {
            samples.push(sample);
        }
    }
    samples
}

fn labels(pairs: &[(&str, &str)]) -> String {
    let escape = |value: &str| value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
    let pairs: Vec<_> = pairs.iter().map(|(name, value)| format!("{name}=\"{}\"", escape(value))).collect();
    format!("{{{}}}", pairs.join(","))
}

/// Keeps `file` up to date for node_exporter, for ever. `warning` shows why it cannot be written.
pub async fn write_file(
    file: PathBuf,
    reports: &ReportBuilder,
    system: &System,
    warning: Rc<WarningSlot>,
) -> Infallible {
    let mut changes = reports.status.subscribe(Topic::SHOWN);
    loop {
        // While the manager is held up, nothing tells of the certificate's end.
        let looks_again = warning.is_set() || reports.status.stall().is_some();
        let retry_at = looks_again.then(|| system.clock().local().boot + limits::REREAD_MAX);
        async { _ = changes.next().await }.or(system.clock().sleep_until(retry_at)).await;
        // A renewal passes through several states within a moment, and only the last is worth a write.
        system.clock().sleep(limits::APPROVAL_GRACE).await;
        let text = render(reports.build(false).await.as_ref(), false);
        let (disk, path) = (system.disk.clone(), file.clone());
        let written = system.unblock(move || write_if_changed(&*disk, &path, &text)).await;
        warning.set(written.err().map(|error| {
            Problem::new(
                Reason::OutputFailed,
                format_args!("cannot write the metrics to {}: {error}", file.display()),
                "the directory must exist and keylet's user must be able to write there; under systemd, add \
                 ReadWritePaths=",
            )
        }));
    }
}

/// Writes `problem` to `file`, for a daemon that cannot start yet. A failure is left for [`write_file`] to show.
pub fn write_problem(file: &Path, problem: &Problem) {
    let (path, text) = (file.to_owned(), render(Err(problem), false));
    let _ = thread::with_deadline(file, move || write_if_changed(&RealDisk, &path, &text));
}

fn write_if_changed(disk: &dyn Disk, file: &Path, text: &str) -> io::Result<()> {
    if disk.read(file, text.len()).is_ok_and(|old| old == text.as_bytes()) {
        return Ok(());
    }
    disk.check_writable(disk::parent(file))?;
    disk::replace_file(disk, file, text.as_bytes(), 0o644)
}
