//! Acting on an administrator's request to renew, which `keylet fleet rotate` puts on the box's Lease.

use std::path::PathBuf;

use keylet_core::time::BootTime;
use keylet_kube::api::lease::{Rotation, RotationTarget};
use keylet_kube::clock::Clock;

use crate::manager::CommandSender;
use crate::status::{IdentityStatus, SharedStatus};

/// Starts the renewals that a request asks for, each once, and says when the request has been met.
pub(super) struct RotationFollower {
    clock: Clock,
    status: SharedStatus,
    commands: CommandSender,
    request: Option<Request>,
    /// The serials of the certificates that were last renewed for a request.
    renewed: Vec<String>,
}

/// A request that the box has read.
struct Request {
    rotation: Rotation,
    /// When to start the renewals. `None` once they have been started.
    start_at: Option<BootTime>,
}

/// A certificate that a request is for, and that has not been renewed since.
struct Unmet {
    /// That of its entry of `certificates`. `None` for the box's own.
    dir: Option<PathBuf>,
    serial: String,
    /// Whether a renewal of it is under way, or has been refused.
    is_renewing: bool,
}

impl RotationFollower {
    pub fn new(clock: &Clock, status: SharedStatus, commands: CommandSender) -> Self {
        Self { clock: clock.clone(), status, commands, request: None, renewed: Vec::new() }
    }

    /// The request that has been read already.
    pub fn known(&self) -> Option<&Rotation> {
        self.request.as_ref().map(|request| &request.rotation)
    }

    /// Takes the request that the Lease now holds. Returns whether it has been met, and can be removed.
    pub fn read(&mut self, rotation: Option<&Rotation>) -> bool {
        let known = self.request.take().filter(|known| Some(&known.rotation) == rotation);
        let Some(rotation) = rotation else { return false };
        if known.is_none() {
            self.renewed.clear();
        }
        let unmet = self.unmet(rotation);
        // While the renewals that a request caused are under way or have been refused, the request causes no other.
        let known = known.filter(|known| known.start_at.is_some() || unmet.iter().all(|it| it.is_renewing));
        let share = self.status.identity().and_then(|own| Some(own.current.as_ref()?.validity.spread));
        let wait = rotation.spread / 65536 * u32::from(share.unwrap_or(0));
        let new = Request {
            rotation: rotation.clone(),
            start_at: Some(self.clock.now().when(rotation.asked_at) + wait),
        };
        self.request = Some(known.unwrap_or(new)).filter(|_| !unmet.is_empty());
        unmet.is_empty()
    }

    /// Starts the renewals if their time has come. Otherwise returns that time, if there is one.
    pub async fn start_due(&mut self) -> Option<BootTime> {
        let (request, now) = (self.request.as_mut()?, self.clock.now().boot);
        if request.start_at.take_if(|at| *at <= now).is_none() {
            return request.start_at;
        }
        log::info!("renewing, as the cluster's administrator has asked");
        let rotation = request.rotation.clone();
        let unmet = self.unmet(&rotation);
        self.renewed.extend(unmet.iter().map(|it| it.serial.clone()));
        for Unmet { dir, .. } in unmet {
            match dir {
                Some(dir) => self.commands.renew_extra(dir),
                None => self.commands.renew().await,
            }
        }
        None
    }

    fn unmet(&self, rotation: &Rotation) -> Vec<Unmet> {
        let mut unmet = Vec::new();
        let mut include = |dir: Option<&PathBuf>, status: &IdentityStatus| {
            let Some(current) = &status.current else { return };
            let serial = current.pair.leaf().serial.clone();
            // On a slow link the box's idea of the time lags, so the dates alone could call for a second renewal.
            let has_been_replaced = !self.renewed.is_empty() && !self.renewed.contains(&serial);
            if current.validity.issued_at < rotation.asked_at && !has_been_replaced {
                let is_renewing = status.problem.is_some() || status.pending_request.is_some();
                unmet.push(Unmet { dir: dir.cloned(), serial, is_renewing });
            }
        };
        if !matches!(rotation.target, RotationTarget::App(_)) {
            self.status.identity().iter().for_each(|own| include(None, own));
        }
        let dirs = self.status.settings().certificate_dirs(&rotation.target);
        for extra in self.status.extras().iter().filter(|extra| dirs.contains(&extra.dir)) {
            include(Some(&extra.dir), &extra.status);
        }
        unmet
    }
}
