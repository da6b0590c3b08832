//! Showing the box in the cluster: its check-in, what it fetches then and, where that is asked for, its Node.
//!
//! It reads what the agent posts and has the agent store what it fetched, so nothing that goes wrong here can disturb a renewal.

mod check_in;
mod errands;
mod node;
mod recovery;
mod trust;

use std::convert::Infallible;
use std::net::IpAddr;

use keylet_core::limits;
use keylet_core::protocol::Failure;
use keylet_kube::api::{ApiError, Client};
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use smol::future::FutureExt;

use self::check_in::Reporter;
use self::errands::{CheckInTasks, Setback};
use self::node::Registrar;
use crate::daemon::Handle;
use crate::daemon::report::IdentityStatus;
use crate::settings::NodeSettings;

pub async fn keep(handle: &Handle, dialer: Dialer) -> Infallible {
    let board = &*handle.board;
    let (mut reporter, mut registrar) = (Reporter::new(handle), Registrar::new(handle));
    let (mut errands, misfit) = (CheckInTasks::new(handle, &dialer), board.complaints.register());
    let (mut client, mut seen, mut seen_network): (Option<Client>, _, _) = (None, [None; 4], None);
    loop {
        let (report, mut settings) = (board.report.get(), board.settings.get());
        let access = report
            .as_ref()
            .filter(|report| report.state.is_usable())
            .and_then(|report| report.access(board.clock.now()));
        let identity = report
            .as_ref()
            .and_then(|report| Identity::held_by(&report.current.as_ref()?.pair.leaf().subject));
        let is_misfit =
            settings.node.register && identity.as_ref().is_some_and(|own| own.kind != IdentityKind::Node);
        settings.node.register &= !is_misfit;
        misfit.set(is_misfit.then(|| {
            let remedy = "turn `node.register` off, or join as a node";
            Problem::new(Reason::NodeFailed, "only a node identity can keep a Node", remedy)
        }));
        registrar.notice(report.as_ref(), &settings.node);
        let mut due = None;
        if let (Some(report), Some(access), Some(identity)) = (report, access, identity) {
            client.take_if(|client| {
                client.endpoint != access.endpoint || client.credential != access.login.credential
            });
            let client =
                client.get_or_insert_with(|| Client::new(&dialer, access.endpoint, access.login.credential));
            let before = board.clock.now();
            let node_due =
                Box::pin(registrar.act(client, &identity.name, &report, &settings.node, &mut reporter)).await;
            let report_due = Box::pin(reporter.act(client, &identity, &report, settings.check_in)).await;
            let was_heard = std::mem::take(&mut reporter.was_answered);
            let errand_due =
                Box::pin(errands.act(client, &identity, &report, settings.check_in, was_heard)).await;
            due = node_due.into_iter().chain(report_due).chain(errand_due).min();
            let after = board.clock.now();
            let expected = before.cluster + after.boot.since(before.boot);
            // Every timer was set by the time as it was known. The agent's check has them set again.
            if after.cluster.since(expected).max(expected.since(after.cluster)) > limits::CLOCK_JUMP {
                handle.doubt();
            }
        }
        // Between check-ins the box is silent; between heartbeats the connection is worth keeping.
        client.take_if(|_| !settings.node.register);
        let network = async {
            board.network.changed(&mut seen_network).await;
            reporter.network_changed();
            registrar.network_changed();
        };
        board.any_change(&mut seen).or(network).or(keylet_kube::clock::sleep_until(due)).await;
    }
}

/// The addresses that the box goes by.
pub fn own_addresses(node: &NodeSettings) -> Vec<IpAddr> {
    if !node.addresses.is_empty() {
        return node.addresses.clone();
    }
    let mut addresses = keylet_platform::addresses::own().unwrap_or_default();
    addresses.truncate(limits::ALT_NAMES - 2);
    addresses
}

/// The problem that the cluster should hear of. That it could not be reached is old news once it hears.
fn reportable(report: &IdentityStatus) -> Option<Problem> {
    report.problem.clone().filter(|problem| problem.reason != Reason::ServerUnreachable)
}

/// What to show for a failed report. Where the certificate itself may be at fault, the agent finds out and says.
fn complaint(
    handle: &Handle,
    client: &Client,
    error: &ApiError,
    reason: Reason,
    doing: &str,
) -> Option<Problem> {
    let problem = error.to_problem(&client.endpoint.server);
    if error.is_status(401)
        || (error.failure().is_worth_another_server() && problem.reason != Reason::BadReply)
    {
        handle.doubt();
        if matches!(error.failure(), Failure::Network) || error.is_status(401) {
            return None;
        }
    }
    Some(Problem::new(reason, format_args!("cannot {doing}: {}", problem.message), problem.remedy))
}
