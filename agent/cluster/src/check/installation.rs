//! Checks that the cluster has the objects that this version's `cluster init` would apply.

use super::finding::{Finding, some_of};
use crate::api::grant;
use crate::api::manifest::{Drift, Kind, Manifest};
use crate::client::{AdminClient, AdminError};
use crate::init;
use crate::tokens::recovery;

/// Compares each object with its manifest. Those of recovery count if the cluster has any of its rights.
pub async fn check(client: &mut AdminClient) -> Result<Finding, AdminError> {
    let mut with_recovery = false;
    for kind in [Kind::ClusterRole, Kind::ClusterRoleBinding] {
        let path = Manifest::new(kind, None, grant::RECOVERY_ROLE).path();
        with_recovery |= client.resource_version(&path).await?.is_some();
    }
    let manifests = init::manifests(client, &init::Options { with_recovery, ..Default::default() }).await?;
    let (mut missing, mut outdated, mut foreign) = (Vec::new(), Vec::new(), Vec::new());
    for manifest in &manifests {
        match manifest.drift(client).await? {
            None => {}
            Some(Drift::Missing) => missing.push(manifest.to_string()),
            Some(Drift::Differs) => outdated.push(manifest.to_string()),
            Some(Drift::DiffersAndNotManaged) => foreign.push(manifest.to_string()),
        }
    }
    if with_recovery && !recovery::is_current_token_usable(client).await? {
        missing.push("the recovery token, or one that the API server accepts".to_owned());
    }
    let lists = [("missing", &missing), ("different", &outdated), ("different, and not keylet's", &foreign)];
    let found = lists.iter().filter(|(_, names)| !names.is_empty());
    let found: Vec<_> = found.map(|(what, names)| format!("{what}: {}", some_of(names))).collect();
    if found.is_empty() {
        let recovery = if with_recovery { "with" } else { "without" };
        return Ok(Finding::holds(format_args!("`cluster init` is up to date, {recovery} recovery")));
    }
    let first = if foreign.is_empty() { "" } else { "delete the objects that are not keylet's, and " };
    let flag = if with_recovery { " --recovery" } else { "" };
    Ok(Finding::fails(found.join("; "), format_args!("{first}run `keylet cluster init{flag}`")))
}
