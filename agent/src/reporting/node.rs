//! Keeping the box's Node: creating it, writing its status, and renewing its Lease as a kubelet does.

use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_core::reporting::{ReportSchedule, heartbeat_retry_max};
use keylet_core::time::{BootTime, ClusterTime};
use keylet_kube::api::lease::{self, Lease};
use keylet_kube::api::node::{self, ConditionTimes, DesiredNode, ObservedNode};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::clock::Clock;
use keylet_kube::identity::NodeName;
use keylet_kube::pki::sha256;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hex;
use keylet_kube::warnings::{WarningSlot, Warnings};
use keylet_platform::machine::Description;
use keylet_platform::reserve::Priority;

use super::check_in::CheckInReporter;
use super::errors::{reportable_problem, request_failed};
use super::events::EventQueue;
use crate::manager::Trigger;
use crate::settings::NodeSettings;
use crate::status::{ContactRecorder, IdentityStatus};
use crate::system::System;

/// Keeps the box's Node Ready: a heartbeat every few seconds, and a full update after a change or an outage.
pub(super) struct NodeReporter {
    system: System,
    contact: ContactRecorder,
    check: Trigger,
    state_dir: PathBuf,
    failure_warning: Rc<WarningSlot>,
    pod_range_warning: Rc<WarningSlot>,
    taints_warning: Rc<WarningSlot>,
    /// `None` while `node.register` is off.
    state: Option<NodeState>,
}

/// What is known of the Node, and when to write to it next.
struct NodeState {
    schedule: ReportSchedule,
    /// The Node as it was last worked out from the settings and the status.
    desired: Option<DesiredNode>,
    /// Whether the addresses may have changed since they were looked up.
    has_new_addresses: bool,
    /// When to update the whole Node again. `None` for at once.
    resync_at: Option<BootTime>,
    /// When the last heartbeat was sent, and the `renewTime` that it had.
    last_heartbeat: Option<(BootTime, ClusterTime)>,
    /// When the first of the failures since the last success began.
    failing_since: Option<BootTime>,
    /// What the last full update said of the box.
    machine: Option<Description>,
    ready_since: Option<ClusterTime>,
    problem_since: Option<ClusterTime>,
    events: EventQueue,
}

/// Why the Node could not be updated.
enum NodeError {
    Api(ApiError),
    /// Something else has the Node or its Lease. The failure sets how soon this is tried again.
    Taken(Failure, Problem),
}

impl From<ApiError> for NodeError {
    fn from(error: ApiError) -> Self {
        Self::Api(error)
    }
}

impl NodeReporter {
    pub fn new(
        system: &System,
        (warnings, contact): (&Warnings, ContactRecorder),
        check: Trigger,
        state_dir: &Path,
    ) -> Self {
        Self {
            system: system.clone(),
            contact,
            check,
            state_dir: state_dir.to_owned(),
            failure_warning: warnings.register(),
            pod_range_warning: warnings.register(),
            taints_warning: warnings.register(),
            state: None,
        }
    }

    pub fn network_changed(&mut self) {
        let Some(state) = &mut self.state else { return };
        state.has_new_addresses = true;
        if state.resync_at.is_none() {
            state.schedule.make_due();
        }
    }

    /// Notes the identity's latest status, also while nothing can be sent. Without `keeps_node`, all is forgotten.
    pub fn observe(&mut self, own: Option<&Rc<IdentityStatus>>, keeps_node: bool) {
        if !keeps_node {
            self.state = None;
            for warning in [&self.failure_warning, &self.pod_range_warning, &self.taints_warning] {
                warning.set(None);
            }
            return;
        }
        let state = self.state.get_or_insert_with(|| NodeState::new(self.system.clock()));
        if state.events.observe(own, self.system.clock()) {
            state.send_soon();
        }
    }

    /// Sends a heartbeat or a full update if one is due, and returns when the next is.
    pub async fn send_due(
        &mut self,
        client: &mut Client,
        name: &NodeName,
        own: &IdentityStatus,
        settings: &NodeSettings,
        check_in: &mut CheckInReporter,
    ) -> BootTime {
        let clock = self.system.clock();
        let mut state = self.state.take().unwrap_or_else(|| NodeState::new(clock));
        let desired = state.update_desired(name, own, settings, &self.system);
        if state.schedule.due() <= clock.now().boot {
            let (started, is_first) = (clock.now().boot, state.resync_at.is_none());
            let result = self.send(&mut state, client, &desired, check_in).await;
            let now = clock.now().boot;
            match result {
                Ok(()) => {
                    let succeeded = if is_first {
                        ReportSchedule::succeeded_after_outage
                    } else {
                        ReportSchedule::succeeded
                    };
                    // The interval counts from the sending, or a slow link would stretch it.
                    let sent_at = state.last_heartbeat.map_or(now, |(at, _)| at);
                    succeeded(&mut state.schedule, sent_at, settings.heartbeat);
                    state.failing_since = None;
                    self.contact.record(now);
                    self.failure_warning.set(None);
                }
                Err(error) => {
                    let (failure, warning) = match error {
                        NodeError::Taken(failure, problem) => (failure, Some(problem)),
                        NodeError::Api(error) => (
                            error.failure(),
                            request_failed(
                                &error,
                                client,
                                &self.check,
                                (Reason::NodeFailed, "keep the Node"),
                                state.failing_since.is_some() && own.problem.is_none(),
                            ),
                        ),
                    };
                    // The time that an attempt spent waiting for an answer counts towards the back-off.
                    let from = if failure == Failure::Network { started } else { now };
                    let outage = now.since(*state.failing_since.get_or_insert(started));
                    state.schedule.failed(from, failure, heartbeat_retry_max(outage), limits::RETRY_MAX);
                    // Kubernetes may mark the Node Unknown meanwhile, and a heartbeat alone does not undo that.
                    state.resync_at = None;
                    self.failure_warning.set(warning);
                }
            }
        }
        self.state.insert(state).schedule.due()
    }

    async fn send(
        &self,
        state: &mut NodeState,
        client: &mut Client,
        desired: &DesiredNode,
        check_in: &mut CheckInReporter,
    ) -> Result<(), NodeError> {
        let clock = self.system.clock();
        let machine = match state.machine.take().filter(|_| state.resync_at > Some(clock.now().boot)) {
            Some(machine) => machine,
            None => {
                // Each read has a deadline, so it need not wait for a thread. Check-ins would wait with it.
                let (system, machine) =
                    (self.system.with_priority(Priority::Renewal), self.system.machine.clone());
                system.unblock(move || machine.describe()).await
            }
        };
        let machine = state.machine.insert(machine).clone();
        let (now, holder) = (clock.now().boot, self.holder_identity(&machine));
        // After a suspend the Node is as stale as after an outage, though no request has failed.
        state.resync_if_lapsed(now);
        if state.resync_at.is_some_and(|at| at > now) {
            let heartbeat = lease::beat(
                client,
                &desired.name,
                &holder,
                state.renew_time(clock),
                check_in.known_rotation(),
            );
            let reply = heartbeat.await?;
            if reply.has_new_rotation {
                check_in.check_in_soon();
            }
            state.resync_at.take_if(|_| !reply.is_still_held);
            // On a slow link a heartbeat that left in time can arrive too late.
            state.resync_if_lapsed(clock.now().boot);
        }
        let mut sent_at = now;
        if state.resync_at.is_none_or(|at| at <= now) {
            sent_at = self.resync(state, client, desired, (&machine, &holder), check_in).await?;
        }
        state.last_heartbeat = Some((sent_at, state.renew_time(clock)));
        state.events.send(client, &desired.name).await;
        Ok(())
    }

    /// Takes the Lease and writes the whole Node, unless either is somebody else's.
    ///
    /// Returns when the Node's status was sent, which counts as a heartbeat. On a slow link the earlier requests
    /// take as long as a Lease lasts.
    async fn resync(
        &self,
        state: &mut NodeState,
        client: &mut Client,
        desired: &DesiredNode,
        (machine, holder): (&Description, &str),
        check_in: &mut CheckInReporter,
    ) -> Result<BootTime, NodeError> {
        let (clock, name) = (self.system.clock(), &desired.name);
        let existing = node::get(client, name).await?;
        if existing.as_ref().is_some_and(|node| !node.is_keylets()) {
            return Err(node_taken(name));
        }
        let (lease, now) = (lease::get(client, name).await?, clock.now());
        if lease.as_ref().is_some_and(|lease| is_held_by_another(lease, holder, now.cluster)) {
            return Err(lease_taken(name));
        }
        lease::claim(client, name, lease.as_ref(), holder, state.renew_time(clock)).await?;
        // A Lease that had to be made has no check-in.
        if lease.is_none_or(|lease| {
            lease.rotation.is_some() && lease.rotation.as_ref() != check_in.known_rotation()
        }) {
            check_in.check_in_soon();
        }
        let times = ConditionTimes {
            now: now.cluster,
            ready_since: *state.ready_since.get_or_insert(now.cluster),
            problem_since: *state.problem_since.get_or_insert(now.cluster),
        };
        // The Node is kept with or without the server's version.
        let version = node::version_to_report(client).await.ok().flatten();
        let mut sent_at = clock.now().boot;
        let (node, resync_after) = match existing {
            Some(existing) => {
                let version = version.as_deref().unwrap_or(&existing.kubelet_version);
                node::relabel(client, desired, machine, &existing).await?;
                sent_at = clock.now().boot;
                (node::post_status(client, desired, machine, version, times).await?, limits::NODE_RESYNC)
            }
            None => {
                let version = version.as_deref().unwrap_or(node::UNKNOWN_VERSION);
                let created = node::create(client, desired, machine, version, times).await?;
                state.events.node_created(clock);
                (created, limits::POD_RANGE_WAIT)
            }
        };
        state.resync_at = Some(now.boot + resync_after);
        self.set_warnings(&node, desired);
        Ok(sent_at)
    }

    fn set_warnings(&self, node: &ObservedNode, desired: &DesiredNode) {
        self.pod_range_warning.set(node.pod_range().map(|range| {
            Problem::new(
                Reason::PodRangeUsed,
                format_args!(
                    "the Node has been given the pod address range {range}, which it will never use"
                ),
                "256 Nodes use up a /16: if ranges are short, turn --register-node off and delete the Node",
            )
        }));
        self.taints_warning.set((!node.has_taints_of(desired)).then(|| {
            Problem::new(
                Reason::TaintsDiffer,
                "the Node was made with other taints, and a node may not change its own",
                format_args!(
                    "use `kubectl taint`, or `kubectl delete node {}` and restart keylet",
                    desired.name
                ),
            )
        }));
    }

    /// The Lease's `holderIdentity`. It is the same after keylet restarts, and differs on every copy of the disk.
    fn holder_identity(&self, machine: &Description) -> String {
        let hash = sha256(format!("{}{}", machine.boot_id, self.state_dir.display()).as_bytes());
        format!("keylet-{}", hex(&hash[..4]))
    }
}

impl NodeState {
    fn new(clock: &Clock) -> Self {
        Self {
            schedule: ReportSchedule::new(clock.random()),
            desired: None,
            has_new_addresses: true,
            resync_at: None,
            last_heartbeat: None,
            failing_since: None,
            machine: None,
            ready_since: None,
            problem_since: None,
            events: EventQueue::default(),
        }
    }

    /// Works out how the Node should look. If that has changed, a full update is due at once.
    fn update_desired(
        &mut self,
        name: &NodeName,
        own: &IdentityStatus,
        settings: &NodeSettings,
        system: &System,
    ) -> DesiredNode {
        let cached = (self.desired.as_ref())
            .filter(|_| !std::mem::take(&mut self.has_new_addresses) && settings.addresses.is_empty());
        let desired = DesiredNode {
            name: name.clone(),
            labels: settings.labels.clone(),
            taints: settings.taints.clone(),
            addresses: cached
                .map_or_else(|| system.node_addresses(&settings.addresses), |last| last.addresses.clone()),
            problem: reportable_problem(own),
        };
        let before = self.desired.replace(desired.clone());
        if before.as_ref() != Some(&desired) {
            if before.is_none_or(|before| before.problem.is_some() != desired.problem.is_some()) {
                self.problem_since = None;
            }
            self.resync_at = None;
            self.send_soon();
        }
        desired
    }

    /// Asks for a full update if Kubernetes may have gone a Lease's duration without a heartbeat by `now`.
    fn resync_if_lapsed(&mut self, now: BootTime) {
        if self.last_heartbeat.is_none_or(|(sent_at, _)| now.since(sent_at) >= limits::LEASE_DURATION) {
            (self.resync_at, self.ready_since) = (None, None);
        }
    }

    /// Brings the next write forward, unless writes are failing: each failure changes the box's problem.
    fn send_soon(&mut self) {
        if self.failing_since.is_none() {
            self.schedule.make_due();
        }
    }

    /// The next `renewTime`. Kubernetes ignores one that is not later than the last, so a small step back is hidden.
    fn renew_time(&self, clock: &Clock) -> ClusterTime {
        let now = clock.now().cluster;
        match self.last_heartbeat {
            Some((_, last)) if last.since(now) < limits::REPORT_GAP => now.max(ClusterTime(last.0 + 1)),
            _ => now,
        }
    }
}

fn is_held_by_another(lease: &Lease, own_holder: &str, now: ClusterTime) -> bool {
    let is_recent =
        |renewed: ClusterTime| now.since(renewed).max(renewed.since(now)) < limits::LEASE_DURATION;
    lease.holder.as_deref().is_some_and(|holder| holder != own_holder) && lease.renewed.is_some_and(is_recent)
}

/// This lasts until a person acts, so it is retried as slowly as a 403.
fn node_taken(name: &NodeName) -> NodeError {
    let problem = Problem::new(
        Reason::NodeTaken,
        format_args!("the Node {name} is a real kubelet's, or was made by someone else"),
        format_args!(
            "turn --register-node off, or give the box another name; if that Node is disused, `kubectl delete node {name}`"
        ),
    );
    NodeError::Taken(Failure::status(403), problem)
}

/// After a reboot this passes within a minute, so it is retried as quickly as an outage.
fn lease_taken(name: &NodeName) -> NodeError {
    let problem = Problem::new(
        Reason::NodeTaken,
        format_args!("something else has renewed the Lease of the Node {name} within the last 40 s"),
        "after a reboot this passes by itself; if it lasts, two boxes share the name, and one must join under another",
    );
    NodeError::Taken(Failure::Network, problem)
}
