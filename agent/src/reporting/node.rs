//! Keeping the box's Node: claim, status, heartbeat and Events.

use std::rc::Rc;

use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_core::reporting::{RateLimiter, ReportSchedule};
use keylet_core::time::{BootTime, ClusterTime};
use keylet_kube::api::event::{self, Event};
use keylet_kube::api::node::{self, Found, Times, Wanted};
use keylet_kube::api::{ApiError, Client, lease};
use keylet_kube::clock::with_timeout;
use keylet_kube::identity::NodeName;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::warnings::WarningSlot;
use keylet_platform::machine::{self, Description};

use super::check_in::Reporter;
use super::{complaint, own_addresses, reportable};
use crate::daemon::Handle;
use crate::daemon::report::IdentityStatus;
use crate::settings::NodeSettings;

pub struct Registrar<'a> {
    handle: &'a Handle,
    pace: ReportSchedule,
    wanted: Option<Wanted>,
    /// Whether the addresses may have changed since they were looked up.
    has_new_addresses: bool,
    /// When to write the whole Node again. `None` for at once: nothing is known of it.
    resync_at: Option<BootTime>,
    last_beat: Option<(BootTime, ClusterTime)>,
    ready_since: Option<ClusterTime>,
    problem_since: Option<ClusterTime>,
    noticed: Option<IdentityStatus>,
    events: Vec<Event>,
    allowance: RateLimiter,
    /// For failures, for the pod range, and for taints.
    complaints: [Rc<WarningSlot>; 3],
}

enum Setback {
    Api(ApiError),
    /// With the failure whose pace suits it.
    Taken(Failure, Problem),
}

impl From<ApiError> for Setback {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl<'a> Registrar<'a> {
    pub fn new(handle: &'a Handle) -> Self {
        Self {
            handle,
            pace: ReportSchedule::new(keylet_kube::clock::seed()),
            wanted: None,
            has_new_addresses: true,
            resync_at: None,
            last_beat: None,
            ready_since: None,
            problem_since: None,
            noticed: None,
            events: Vec::new(),
            allowance: RateLimiter::default(),
            complaints: std::array::from_fn(|_| handle.board.complaints.register()),
        }
    }

    pub fn network_changed(&mut self) {
        self.has_new_addresses = true;
        if self.resync_at.is_none() {
            self.pace.hurry();
        }
    }

    /// Turns what has happened to the identity into Events, which wait until they can be sent.
    pub fn notice(&mut self, report: Option<&IdentityStatus>, settings: &NodeSettings) {
        if !settings.register {
            if self.noticed.is_some() {
                *self = Self::new(self.handle);
            }
            return;
        }
        let (Some(before), Some(report)) = (std::mem::replace(&mut self.noticed, report.cloned()), report)
        else {
            return;
        };
        if let Some(line) = report.identity_line().filter(|_| {
            report.current.as_ref().map(|new| &new.pair) != before.current.as_ref().map(|old| &old.pair)
        }) {
            self.queue(false, if before.state.is_usable() { "Rotated" } else { "Enrolled" }, line);
        }
        let reason = |report: &IdentityStatus| report.problem.as_ref().map(|problem| problem.reason);
        if let Some(problem) = report.problem.as_ref().filter(|_| reason(report) != reason(&before)) {
            self.queue(true, problem.reason.name(), problem.to_string());
        }
    }

    /// Does what is due, and returns when to be called again.
    pub async fn act(
        &mut self,
        client: &mut Client,
        name: &NodeName,
        report: &IdentityStatus,
        settings: &NodeSettings,
        reporter: &mut Reporter<'_>,
    ) -> Option<BootTime> {
        if !settings.register {
            return None;
        }
        let (clock, wanted) = (&self.handle.board.clock, self.want(name, report, settings));
        if self.pace.due() <= clock.now().boot {
            let (began, is_afresh) = (clock.now().boot, self.resync_at.is_none());
            let result = self.contact(client, &wanted, reporter).await;
            let (now, failure) = (clock.now().boot, &self.complaints[0]);
            match result {
                Ok(()) => {
                    let succeeded =
                        if is_afresh { ReportSchedule::succeeded_afresh } else { ReportSchedule::succeeded };
                    succeeded(&mut self.pace, now, settings.heartbeat);
                    self.handle.board.last_heard.set(Some(now));
                    failure.set(None);
                }
                Err(setback) => {
                    let (kind, problem) = match setback {
                        Setback::Taken(kind, problem) => (kind, Some(problem)),
                        Setback::Api(error) => (
                            error.failure(),
                            complaint(self.handle, client, &error, Reason::NodeFailed, "keep the Node"),
                        ),
                    };
                    // An attempt that met silence has done its waiting.
                    let from = if kind == Failure::Network { began } else { now };
                    self.pace.failed(from, kind, limits::HEARTBEAT_RETRY_MAX, limits::RETRY_MAX);
                    // The controller may give the Node up meanwhile, and a heartbeat alone does not undo that.
                    self.resync_at = None;
                    failure.set(problem);
                }
            }
        }
        Some(self.pace.due())
    }

    fn want(&mut self, name: &NodeName, report: &IdentityStatus, settings: &NodeSettings) -> Wanted {
        let known = self
            .wanted
            .as_ref()
            .filter(|_| !std::mem::take(&mut self.has_new_addresses) && settings.addresses.is_empty());
        let wanted = Wanted {
            name: name.clone(),
            labels: settings.labels.clone(),
            taints: settings.taints.clone(),
            addresses: known.map_or_else(|| own_addresses(settings), |known| known.addresses.clone()),
            problem: reportable(report),
        };
        let before = self.wanted.replace(wanted.clone());
        if before.as_ref() != Some(&wanted) {
            self.problem_since.take_if(|_| {
                before.is_none_or(|before| before.problem.is_some() != wanted.problem.is_some())
            });
            self.resync_at = None;
            self.pace.hurry();
        }
        wanted
    }

    async fn contact(
        &mut self,
        client: &mut Client,
        wanted: &Wanted,
        reporter: &mut Reporter<'_>,
    ) -> Result<(), Setback> {
        let (machine, now) = (machine::describe(), self.handle.board.clock.now());
        // A suspend is an outage that no request has seen.
        if self.last_beat.is_none_or(|(at, _)| now.boot.since(at) >= limits::LEASE_DURATION) {
            (self.resync_at, self.ready_since) = (None, None);
        }
        let holder = self.holder(&machine);
        if self.resync_at.is_some_and(|at| at > now.boot) {
            let time = self.beat_time();
            let beat = lease::beat(client, &wanted.name, &holder, time, reporter.known_rotation());
            let echo = with_timeout(limits::HEARTBEAT_TIMEOUT, beat).await;
            let echo = echo.unwrap_or(Err(ApiError::Silence(limits::HEARTBEAT_TIMEOUT)))?;
            if echo.has_new_rotation {
                reporter.rotation_seen();
            }
            self.resync_at.take_if(|_| !echo.is_still_held);
        }
        if self.resync_at.is_none_or(|at| at <= now.boot) {
            self.resync(client, wanted, &machine, &holder, reporter).await?;
        }
        self.last_beat = Some((now.boot, self.beat_time()));
        while let Some(event) = self.events.first() {
            match event::create(client, &wanted.name, event).await {
                Err(error) if error.failure().is_worth_another_server() => break,
                // One that is refused is dropped: the condition and the check-in say the same.
                _ => drop(self.events.remove(0)),
            }
        }
        Ok(())
    }

    async fn resync(
        &mut self,
        client: &mut Client,
        wanted: &Wanted,
        machine: &Description,
        holder: &str,
        reporter: &mut Reporter<'_>,
    ) -> Result<(), Setback> {
        let name = &wanted.name;
        let found = with_timeout(limits::HEARTBEAT_TIMEOUT, node::get(client, name)).await;
        let found = found.unwrap_or(Err(ApiError::Silence(limits::HEARTBEAT_TIMEOUT)))?;
        if found.as_ref().is_some_and(|found| !found.is_keylets()) {
            let remedy = format_args!(
                "turn --register-node off, or give the box another name; if that Node is disused, `kubectl delete node {name}`"
            );
            let problem = Problem::new(
                Reason::NodeTaken,
                format_args!("the Node {name} is a real kubelet's, or was made by someone else"),
                remedy,
            );
            return Err(Setback::Taken(Failure::status(403), problem));
        }
        let lease = lease::get(client, name).await?;
        let now = self.handle.board.clock.now();
        let is_fresh = |renewed: ClusterTime| {
            now.cluster.since(renewed).max(renewed.since(now.cluster)) < limits::LEASE_DURATION
        };
        if lease.as_ref().is_some_and(|lease| {
            lease.holder.as_deref().is_some_and(|other| other != holder)
                && lease.renewed.is_some_and(is_fresh)
        }) {
            let cause =
                format_args!("something else has renewed the Lease of the Node {name} within the last 40 s");
            let remedy = "after a reboot this passes by itself; if it lasts, two boxes share the name, and one must join under another";
            return Err(Setback::Taken(Failure::Network, Problem::new(Reason::NodeTaken, cause, remedy)));
        }
        lease::claim(client, name, lease.as_ref(), holder, self.beat_time()).await?;
        match lease {
            Some(lease) if lease.rotation.is_some() && lease.rotation != reporter.known_rotation() => {
                reporter.rotation_seen()
            }
            Some(_) => {}
            None => reporter.lease_lost(),
        }
        let times = Times {
            now: now.cluster,
            ready_since: *self.ready_since.get_or_insert(now.cluster),
            problem_since: *self.problem_since.get_or_insert(now.cluster),
        };
        let (found, next) = match found {
            Some(found) => {
                node::relabel(client, wanted, machine, &found).await?;
                (node::post_status(client, wanted, machine, times).await?, limits::NODE_RESYNC)
            }
            None => {
                let created = node::create(client, wanted, machine, times).await?;
                // A `join` before the daemon started is an enrolment that nobody has told of.
                if !self.events.iter().any(|event| event.reason == "Enrolled") {
                    self.queue(
                        false,
                        "Enrolled",
                        self.noticed.as_ref().and_then(IdentityStatus::identity_line).unwrap_or_default(),
                    );
                }
                (created, limits::POD_RANGE_WAIT)
            }
        };
        self.resync_at = Some(now.boot + next);
        self.warn(&found, wanted);
        Ok(())
    }

    fn warn(&self, found: &Found, wanted: &Wanted) {
        let ([_, range, taints], name) = (&self.complaints, &wanted.name);
        range.set(found.pod_range().map(|range| {
            let cause = format_args!(
                "the Node has been given the pod address range {range}, which it will never use"
            );
            Problem::new(
                Reason::PodRangeUsed,
                cause,
                "256 Nodes use up a /16: if ranges are short, turn --register-node off and delete the Node",
            )
        }));
        taints.set((!found.has_taints_of(wanted)).then(|| {
            let remedy =
                format_args!("use `kubectl taint`, or `kubectl delete node {name}` and restart keylet");
            Problem::new(
                Reason::TaintsDiffer,
                "the Node was made with other taints, and a node may not change its own",
                remedy,
            )
        }));
    }

    fn queue(&mut self, is_warning: bool, reason: &'static str, message: String) {
        let now = self.handle.board.clock.now();
        if self.events.len() < limits::EVENT_BURST as usize && self.allowance.take(now.boot) {
            self.events.push(Event {
                is_warning,
                reason,
                message,
                at: now.cluster,
                id: keylet_kube::clock::seed(),
            });
            self.pace.hurry();
        }
    }

    /// Cluster time, which no step of the box's clock moves. The controller ignores one that is not later.
    fn beat_time(&self) -> ClusterTime {
        let now = self.handle.board.clock.now().cluster;
        self.last_beat.map_or(now, |(_, last)| {
            if last.since(now) < limits::REPORT_GAP { now.max(ClusterTime(last.0 + 1)) } else { now }
        })
    }

    /// The same across restarts, and different on every copy of the disk.
    fn holder(&self, machine: &Description) -> String {
        let hash = keylet_kube::pki::sha256(
            format!("{}{}", machine.boot_id, self.handle.board.state_dir.display()).as_bytes(),
        );
        format!("keylet-{}", keylet_kube::text::hex(&hash[..4]))
    }
}
