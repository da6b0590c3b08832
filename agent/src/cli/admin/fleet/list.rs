//! The output of `keylet fleet list` and `keylet fleet show`.

use keylet_cluster::fleet::{self, BoxDetails, BoxStatus, DeliveredVolume, Selector, State, spreadsheet};
use keylet_cluster::prometheus::Exposition;
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::api::lease::HookState;
use keylet_kube::calendar::{span, timestamp};
use keylet_kube::identity::NodeName;
use keylet_kube::json;

use crate::cli::admin::{self, table};
use crate::cli::print;

/// The form in which `fleet list` prints the boxes.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
    Csv,
    Prometheus,
}

pub async fn list(
    client: &mut AdminClient,
    selector: Option<&Selector>,
    format: Format,
) -> Result<(), AdminError> {
    let boxes = fleet::list(client, selector).await?;
    let now = client.clock().now().cluster.seconds();
    let shown = boxes.items.iter().filter(|status| status.state == State::Waiting).count();
    if boxes.waiting > shown && format == Format::Text {
        log::warn!("{} names wait to enrol, of which {shown} are shown", boxes.waiting);
    }
    let text = match format {
        Format::Text if boxes.items.is_empty() && selector.is_some() => "no box matches\n".to_owned(),
        Format::Text if boxes.items.is_empty() => "no boxes found\n".to_owned(),
        Format::Text => box_table(&boxes.items, now),
        Format::Json => json::to_pretty(&boxes),
        Format::Csv => spreadsheet::write(&boxes.items),
        Format::Prometheus => {
            let mut out = Exposition::default();
            fleet::write_series(&mut out, &boxes, now);
            out.into_text()
        }
    };
    Ok(print(&text)?)
}

pub async fn show(
    client: &mut AdminClient,
    name: &NodeName,
    format: admin::Format,
) -> Result<(), AdminError> {
    let details = fleet::show(client, name).await?;
    let text = match format {
        admin::Format::Text => describe(&details, client.clock().now().cluster.seconds()),
        admin::Format::Json => json::to_pretty(&details),
    };
    Ok(print(&text)?)
}

/// The table of `fleet list`.
pub fn box_table(boxes: &[BoxStatus], now: i64) -> String {
    let header = ["NAME", "IDENTITY", "EXPIRES", "LAST CONTACT", "WAY BACK", "VERSION", "PROBLEM"];
    let mut header = header.to_vec();
    let mut rows: Vec<Vec<_>> = boxes.iter().map(|status| cells(status, now).into()).collect();
    // A fleet without TPMs is spared the column.
    if boxes.iter().any(|status| status.ek().is_some()) {
        let at = header.len() - 1;
        header.insert(at, "TPM");
        rows.iter_mut().zip(boxes).for_each(|(row, status)| row.insert(at, tpm_state(status).to_owned()));
    }
    table(&header, rows)
}

fn tpm_state(status: &BoxStatus) -> &'static str {
    match status.ek() {
        Some(_) if status.is_ek_proven() => "proven",
        Some(_) => "unproven",
        None => "-",
    }
}

fn cells(status: &BoxStatus, now: i64) -> [String; 7] {
    let has_report = status.report.is_some();
    let absent = if has_report || status.state == State::Unreadable { "unknown" } else { "-" };
    let report = status.readable_report();
    let problem = match &status.problem {
        Some(problem) => format!("{}: {}", problem.reason, problem.message),
        None if status.state == State::Listed => "(not enrolled yet)".to_owned(),
        None if report.is_some_and(|report| report.rotation.is_some()) => "(asked to renew)".to_owned(),
        None => String::new(),
    };
    let ago = |time: i64| format!("{} ago", span((now - time).max(0).unsigned_abs()));
    [
        status.name.clone(),
        status.identity().unwrap_or(absent.to_owned()),
        report.map_or(absent.to_owned(), |report| timestamp(report.check_in.not_after)),
        report
            .map_or(if has_report { absent } else { "never" }.to_owned(), |report| ago(report.last_contact)),
        if has_report { status.way_back_name() } else { absent }.to_owned(),
        status.version().unwrap_or(absent).chars().take(20).collect(),
        problem,
    ]
}

/// The text of `fleet show`. A line with nothing to say is left out.
fn describe(details: &BoxDetails, now: i64) -> String {
    let status = &details.status;
    let [name, identity, expires, last_contact, way_back, version, problem] = cells(status, now);
    let labels: Vec<_> = status.labels().iter().map(|(key, value)| format!("{key}={value}")).collect();
    let recoveries = status.record.as_ref().and_then(|record| {
        Some(format!("{}, the last at {}", record.recoveries, timestamp(record.recovered?)))
    });
    let renews = status.readable_report().map(|report| timestamp(report.check_in.renew_at));
    let issued_until = details.issued_until.as_ref().map(|end| match &details.unseen_before {
        Some(time) => format!("{end}, but one from before {time} may end later"),
        None => end.clone(),
    });
    let lines = [
        ("State:", status.state.name().to_owned()),
        ("Identity:", identity),
        ("Labels:", labels.join(",")),
        ("Bound to TPM:", status.ek().map(|ek| format!("{ek} ({})", tpm_state(status))).unwrap_or_default()),
        ("Enrolled with token:", details.token.clone().unwrap_or_default()),
        ("Version:", version),
        ("Last contact:", last_contact),
        ("Certificate expires:", expires),
        ("Renews:", renews.unwrap_or_default()),
        ("Last issued ends:", issued_until.unwrap_or_default()),
        ("Issued by CA:", details.issuer.clone().unwrap_or_default()),
        ("Trusts CAs:", details.trusts.join(", ")),
        ("Serving names:", details.serving_names.join(", ")),
        ("Way back:", way_back),
        ("Recoveries:", recoveries.unwrap_or_default()),
        ("Problem:", problem),
        ("Warnings:", details.warnings.join(", ")),
    ];
    let lines = lines.into_iter().filter(|(_, value)| !value.is_empty() && value != "-");
    let mut text =
        table(&["Name:", &name], lines.map(|(title, value)| vec![title.to_owned(), value]).collect());
    let volume = |DeliveredVolume { report, current }: &DeliveredVolume| {
        let current = current.map_or("unknown", |is_current| if is_current { "yes" } else { "no" });
        let (version, hook) =
            (report.version.as_deref().unwrap_or("-"), report.hook.map_or("-", HookState::name));
        [&*report.dir, &report.object, version, current, hook].map(str::to_owned).into()
    };
    if !details.volumes.is_empty() {
        text += "\n";
        text += &table(
            &["VOLUME", "OBJECT", "VERSION", "CURRENT", "HOOK"],
            details.volumes.iter().map(volume).collect(),
        );
    }
    let csrs = details.pending_csrs.iter().map(|it| [&it.name, &it.created, &it.signer, &it.user]).collect();
    let events = details.events.iter().map(|it| [&it.time, &it.kind, &it.reason, &it.message]).collect();
    let sections: [(_, Vec<_>); 2] = [
        (["PENDING CSR", "CREATED", "SIGNER", "USER"], csrs),
        (["EVENT", "TYPE", "REASON", "MESSAGE"], events),
    ];
    for (header, rows) in sections.into_iter().filter(|(_, rows)| !rows.is_empty()) {
        text += "\n";
        text += &table(&header, rows.iter().map(|row| row.iter().copied().cloned().collect()).collect());
    }
    text
}
