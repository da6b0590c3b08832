//! What other tasks and commands have the agent store. Only the agent writes, so nothing crosses a promotion.

use keylet_kube::pki::{CaBundle, PrivateKey};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::{Endpoint, Trust};

use super::Agent;
use crate::store::Recovery;

/// Each `from` is what the task saw. If that has changed since, the task must look again.
pub enum Change {
    /// `next` is `published`, with any CAs of the operator's own.
    Trust {
        from: Endpoint,
        next: CaBundle,
        published: CaBundle,
    },
    Recovery {
        from: Option<Recovery>,
        to: Recovery,
    },
    NextRecoveryKey,
    /// The identity now belongs to this hardware.
    Hardware,
}

impl Agent {
    pub(super) async fn change(&self, change: Change) -> Result<String, Problem> {
        let report = self.report();
        let recovery = match (change, report.current) {
            (Change::Trust { from, next, published }, Some(current))
                if report.active_endpoint.as_ref() == Some(&from) && !report.is_edited =>
            {
                let active_endpoint = from.trusting(Trust::Roots(next));
                self.write(move |store| store.adopt_cas(&current.pair, &active_endpoint, &published)).await?;
                return Ok(String::new());
            }
            (Change::Recovery { from, to }, _) if from == report.recovery => to,
            (Change::NextRecoveryKey, _) => with_next_key(report.recovery)?,
            (Change::Hardware, _) => return self.adopt().await,
            _ => return Err(Problem::new(Reason::Busy, "the state has changed meanwhile", "try again")),
        };
        self.write(move |store| store.save_recovery(&recovery)).await.map(|()| String::new())
    }

    async fn adopt(&self) -> Result<String, Problem> {
        let snapshot = self.inputs.snapshot.clone()?;
        let Some(mut current) = snapshot.current else {
            return Err(Problem::new(
                Reason::TokenNeeded,
                "there is no identity to adopt",
                "join a cluster with `keylet join`",
            ));
        };
        let (name, serial) =
            (current.pair.leaf().subject.common_name.clone(), self.inputs.serials().first().cloned());
        let hardware = serial.as_ref().map_or("this hardware, which has no serial".to_owned(), |serial| {
            format!("hardware {}", serial.value)
        });
        let recovery = snapshot.recovery.filter(|recovery| recovery.hardware == current.hardware);
        let recovery = recovery.map(|recovery| Recovery { hardware: serial.clone(), ..recovery });
        current.hardware = serial;
        self.write(move |store| {
            // The key goes first: left behind, it would look like a copy's and be replaced.
            recovery.iter().try_for_each(|recovery| store.save_recovery(recovery))?;
            store.set_hardware(&current)
        })
        .await?;
        Ok(format!("{name} now belongs to {hardware}"))
    }
}

/// A next key that is there already stays, since the cluster may have it.
fn with_next_key(recovery: Option<Recovery>) -> Result<Recovery, Problem> {
    let fresh = PrivateKey::generate().ok();
    let recovery = recovery.filter(|recovery| recovery.registration.is_some()).ok_or_else(|| {
        let remedy = "it registers one when it checks in with a cluster that has `cluster init --recovery`";
        Problem::new(Reason::RecoveryUnavailable, "this box has no registered recovery key", remedy)
    })?;
    Ok(Recovery { next_key: recovery.next_key.or(fresh), ..recovery })
}
