//! What the agent posts for the daemon's other tasks to read.

use std::cell::Cell;
use std::path::PathBuf;

use keylet_core::limits;
use keylet_core::time::BootTime;
use keylet_kube::calendar::timestamp;
use keylet_kube::clock::{Clock, local_time};
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::Warnings;
use keylet_kube::yaml::Value;
use smol::future::FutureExt;

use super::report::IdentityStatus;
use crate::settings::Settings;

pub struct SharedStatus {
    /// `None` until the state has been looked at.
    pub report: Observable<Option<IdentityStatus>>,
    pub settings: Observable<Settings>,
    /// Of outputs, hooks and the proxy.
    pub complaints: Warnings,
    /// Where each entry of `certificates` stands, by its directory.
    pub extras: Observable<Vec<(PathBuf, IdentityStatus)>>,
    /// Touched when links, routes or addresses may have changed.
    pub network: Observable<()>,
    /// When a check-in or a heartbeat was last answered. Not in the report, where it would wake every reader.
    pub last_heard: Cell<Option<BootTime>>,
    pub clock: Clock,
    pub state_dir: PathBuf,
    pub cert_dir: PathBuf,
}

impl SharedStatus {
    /// The first report that `accept` makes something of.
    pub async fn wait_for<T>(&self, mut accept: impl FnMut(IdentityStatus) -> Option<T>) -> T {
        let mut seen = None;
        loop {
            if let Some(found) = self.report.next(&mut seen).await.and_then(&mut accept) {
                return found;
            }
        }
    }

    /// State that cannot be read is an error, so that nobody takes the box for unenrolled.
    pub async fn status(&self, running: bool, wait: bool) -> Result<Value, Problem> {
        let mut report =
            self.wait_for(|report| Some(report).filter(|report| !wait || report.state.is_usable())).await;
        if let Some(problem) = report.problem.take_if(|problem| problem.reason == Reason::StateUnreadable) {
            return Err(problem);
        }
        // A disk fills up without telling anyone.
        let dir = self.cert_dir.clone();
        let more = smol::unblock(move || super::inputs::disk_warnings(&dir)).await;
        for warning in more.into_iter().chain(self.other_problems()) {
            if !report.warnings.contains(&warning) {
                report.warnings.push(warning);
            }
        }
        let now = self.clock.now();
        let (wall, cluster) = (local_time().wall.seconds(), now.cluster.seconds());
        if now.confirmed && wall.abs_diff(cluster) > limits::SIGNER_BACKDATE.as_secs() {
            let cause = format_args!(
                "this box's clock says {}, and the cluster's {}",
                timestamp(wall),
                timestamp(cluster)
            );
            let remedy = "keylet goes by the cluster's time, but other programs do not: check time sync";
            report.warnings.push(Problem::new(Reason::ClockWrong, cause, remedy));
        }
        if !running && report.current.is_some() {
            let cause = "keylet is not running, so the certificate will not be renewed";
            report.warnings.push(Problem::new(
                Reason::NotRunning,
                cause,
                "start it: `systemctl start keylet`, or `keylet run`",
            ));
        }
        report.last_contact = report.last_contact.max(self.last_heard.get());
        let mut status = report.to_node(running, now);
        status.set(
            "certificates",
            self.extras.get().iter().map(|(dir, extra)| extra.to_entry_node(dir)).collect(),
        );
        Ok(status)
    }

    /// All that is wrong beside the box's own identity.
    pub fn other_problems(&self) -> Vec<Problem> {
        let of_extra = |(dir, report): (PathBuf, IdentityStatus)| {
            report.problem.map(|problem| Problem {
                message: format!("{}: {}", dir.display(), problem.message),
                ..problem
            })
        };
        self.extras.get().into_iter().filter_map(of_extra).chain(self.complaints.all()).collect()
    }

    /// Waits until anything that `status` shows may have changed.
    pub async fn any_change(&self, seen: &mut [Option<u64>; 4]) {
        let [report, settings, extras, complaints] = seen;
        let others = self.extras.changed(extras).or(self.complaints.changed(complaints));
        self.report.changed(report).or(self.settings.changed(settings)).or(others).await;
    }
}
