//! The output of `keylet cluster check`.

use std::process::ExitCode;

use keylet_cluster::check::{self, Report, Status};
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::json;
use keylet_kube::text::Printable;

use super::Format;
use crate::cli::print;

/// Prints the report. The exit code is 1 if a guarantee does not hold, but not if one cannot be told.
pub async fn run(client: &mut AdminClient, format: Format) -> Result<ExitCode, AdminError> {
    let report = check::run(client).await?;
    print(&match format {
        Format::Json => json::to_pretty(&report),
        Format::Text => text(&report),
    })?;
    Ok(if report.count(Status::Fails) == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn text(report: &Report) -> String {
    let mut text = String::new();
    for item in &report.items {
        let status = match item.finding.status {
            Status::Holds => "holds",
            Status::Fails => "FAILS",
            Status::Unknown => "unknown",
        };
        text += &format!("{status:9}{}: {}\n", item.name, item.guarantee);
        text += &format!("{:9}found: {}\n", "", Printable(&item.finding.message));
        if let Some(remedy) = &item.finding.remedy {
            text += &format!("{:9}remedy: {}\n", "", Printable(remedy));
        }
    }
    let [holds, fails, unknown] = [Status::Holds, Status::Fails, Status::Unknown].map(|it| report.count(it));
    text + &format!("\nholds: {holds}, fails: {fails}, unknown: {unknown}\n")
}
