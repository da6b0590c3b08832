//! Telling one receiver of the identity's events, in order. It has a task and a queue of its own, so one that
//! is dead delays nothing else.

mod delivery;
mod events;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use keylet_core::backoff::Backoff;
use keylet_core::limits;
use keylet_kube::clock::{seed, sleep_until};
use keylet_kube::observable::Observable;
use keylet_kube::transport::Dialer;
use keylet_kube::warnings::Warnings;
use keylet_kube::yaml::{self, Value};
use keylet_platform::disk::{self, Disk, RealDisk};
use smol::Timer;
use smol::future::FutureExt;

pub use self::delivery::target;
use self::events::{DeliveryState, Event};
use crate::settings::Webhook;
use crate::status::{SharedStatus, Topic};

/// Holds a file for each receiver, with what it has heard.
pub fn ledger_dir(state_dir: &Path) -> PathBuf {
    state_dir.join("webhooks")
}

pub async fn keep(
    webhook: Webhook,
    status: &SharedStatus,
    warnings: &Warnings,
    state_dir: &Path,
    dialer: Dialer,
) -> Infallible {
    let hash = keylet_kube::pki::sha256(format!("{webhook}{}", webhook.path).as_bytes());
    let file = ledger_dir(state_dir).join(format!("{}.json", keylet_kube::text::hex(&hash[..8])));
    let (queue, arrivals) = (RefCell::new(VecDeque::<Rc<Event>>::new()), Observable::<()>::default());
    let source = file.clone();
    let mut heard = DeliveryState::from_node(&smol::unblock(move || read(&source)).await);
    let collect = async {
        let mut changes = status.subscribe(&[Topic::Identity]);
        loop {
            let (report, now) = (status.identity(), dialer.clock.now());
            while let Some(event) = report.as_ref().and_then(|report| heard.next(report, now)) {
                let mut queue = queue.borrow_mut();
                if queue.len() == limits::WEBHOOK_QUEUE {
                    log::debug!("the oldest event for {webhook} is dropped");
                    queue.pop_front();
                }
                queue.push_back(Rc::new(event));
                arrivals.touch();
            }
            let warning = report
                .as_deref()
                .into_iter()
                .filter_map(events::deadlines)
                .flatten()
                .find(|at| *at > now.cluster);
            async { _ = changes.next().await }.or(sleep_until(warning.map(|at| now.when(at)))).await;
        }
    };
    let send = async {
        let (complaint, mut backoff) = (warnings.register(), Backoff::new(limits::RETRY_FIRST, seed()));
        let (mut seen_arrivals, mut changes) = (None, status.subscribe(&[Topic::Network, Topic::Settings]));
        loop {
            let (next, mut pause) = (queue.borrow().front().cloned(), Timer::never());
            if let (Some(event), Some(report)) = (next, status.identity()) {
                let tunnel = status.settings().service_tunnel.clone();
                let sent =
                    Box::pin(delivery::deliver(&webhook, &event.body, &report, tunnel.as_ref(), &dialer))
                        .await;
                let is_settled = sent.as_ref().err().is_none_or(|undelivered| undelivered.is_final);
                complaint.set(sent.err().map(|undelivered| undelivered.problem));
                if is_settled {
                    queue.borrow_mut().retain(|other| !Rc::ptr_eq(other, &event));
                    backoff.reset();
                    let (file, heard) = (file.clone(), event.heard.clone());
                    // Without it, the event is only sent once more after a restart.
                    let _ = smol::unblock(move || write(&file, &heard)).await;
                    continue;
                }
                pause = Timer::after(backoff.next_delay(limits::RETRY_MAX));
                Timer::after(limits::RETRY_GAP).await;
            }
            let paused = async {
                pause.await;
            };
            let changed = async { _ = changes.next().await };
            arrivals.changed(&mut seen_arrivals).or(changed).or(paused).await;
        }
    };
    collect.or(send).await
}

fn read(file: &Path) -> Value {
    let bytes = RealDisk.read(file, limits::DISCOVERY_BYTES).unwrap_or_default();
    yaml::parse(&bytes).unwrap_or_default()
}

fn write(file: &Path, heard: &DeliveryState) -> std::io::Result<()> {
    let mut node = read(file);
    heard.write_to(&mut node);
    disk::ensure_dir(&RealDisk, disk::parent(file), 0o700)?;
    disk::replace_file(&RealDisk, file, node.to_indented().as_bytes(), 0o600)
}
