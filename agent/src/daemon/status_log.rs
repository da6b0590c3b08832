//! Logging each change of the box's identity once, and keeping the line in `systemctl status` up to date.

use std::convert::Infallible;
use std::rc::Rc;

use keylet_core::protocol::State;
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::systemd;

use crate::status::{IdentityStatus, SharedStatus, StateName, Topic};

pub(super) async fn run(status: &SharedStatus) -> Infallible {
    let mut changes = status.subscribe(&[Topic::Identity, Topic::Warnings]);
    let (mut before, mut shown): (Option<Rc<IdentityStatus>>, _) = (None, String::new());
    loop {
        changes.next().await;
        let Some(now) = status.identity() else { continue };
        log_changes(before.as_deref(), &now);
        let state = StateName(now.state).as_str();
        let detail =
            status.stall().or(now.problem.clone()).map(|problem| problem.message).or_else(|| now.summary());
        let line = detail.map_or_else(|| state.to_owned(), |detail| format!("{state}: {detail}"));
        if line != shown {
            systemd::status(&line);
        }
        (before, shown) = (Some(now), line);
    }
}

fn log_changes(before: Option<&IdentityStatus>, now: &IdentityStatus) {
    let serial = |status: &IdentityStatus| status.leaf().map(|leaf| leaf.serial.clone());
    if let Some(summary) = now.summary().filter(|_| before.and_then(serial) != serial(now)) {
        let event = match before {
            None => "loaded",
            Some(before) if before.state.is_usable() => "rotated",
            Some(_) => "enrolled",
        };
        log::info!("{event}: {summary}");
    }
    let former =
        before.filter(|before| before.current.is_some()).and_then(|before| before.active_endpoint.as_ref());
    if let Some(active) =
        now.active_endpoint.as_ref().filter(|active| former.is_some_and(|former| former != *active))
    {
        log::info!("now using the server {}, verified with the CAs in ca.crt", active.server);
    }
    let known: Vec<_> =
        before.iter().flat_map(|before| before.problem.iter().chain(&before.warnings)).collect();
    // The message for an unreachable server differs with each address and each way of failing, and is no news.
    let is_known = |new: &Problem| {
        known.iter().any(|old| {
            new.repeats(old) || (old.reason == new.reason && new.reason == Reason::ServerUnreachable)
        })
    };
    for problem in now.problem.iter().chain(&now.warnings).filter(|problem| !is_known(problem)) {
        log::warn!("{problem}");
    }
    if now.state == State::Expired && before.is_none_or(|before| before.state != State::Expired) {
        // Where certificates are short, this is what any long outage leads to.
        match now.registration() {
            Some(_) => log::info!("the certificate has expired, so the box recovers"),
            None => log::error!("the certificate has expired"),
        }
    }
}
