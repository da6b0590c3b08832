//! The controller behind `--grant`, which keeps each box's Role and RoleBinding in step with the inventory.

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use keylet_core::limits::{controller, fleet};
use keylet_core::time::BootTime;
use keylet_kube::api::{ApiError, PartialObjectMetadata};
use keylet_kube::identity::{Identity, NodeName};

use crate::api::manifest::{Fingerprint, Kind, Maintained, Manifest};
use crate::api::object_grant::{self, ObjectGrant, PREFIX};
use crate::api::record::{self, Record, RecordObject};
use crate::client::AdminClient;
use crate::reconciler::{CacheEntry, ControllerRunner, ReconcileResult, Reflector, concerns_one_object};

/// In the order of [`object_grant::box_objects`].
const KINDS: [Kind; 2] = [Kind::Role, Kind::RoleBinding];

/// Keeps the grants of one namespace.
struct NamespaceGrants<'a> {
    namespace: &'a str,
    grants: Vec<&'a ObjectGrant>,
    boxes: &'a Reflector<Rc<Grantee>>,
    /// The boxes' objects of each of [`KINDS`].
    existing: &'a [Reflector<Fingerprint>; 2],
    is_noted: bool,
    /// The writes that have failed, or that the caches do not show yet. They wait, so that they hold up no others.
    postponed: BTreeSet<String>,
    postponed_until: BootTime,
}

/// A box that is in service under a name that the administrator has allowed.
struct Grantee {
    identity: Identity,
    /// `KEY=VALUE`, with commas between. One string is far smaller than a map.
    labels: String,
    /// Those of its Role and RoleBinding, or `None` if it is granted nothing.
    wanted: OnceCell<Option<[Fingerprint; 2]>>,
}

/// One write that is due. Those that take a right away come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Write {
    Delete,
    Patch,
    Create,
}

/// Keeps those of `grants` that are in `namespace`, for ever.
pub async fn run(runner: &ControllerRunner, namespace: &NodeName, grants: &[ObjectGrant]) -> Infallible {
    let boxes = Reflector::new(record::ALL);
    let existing = KINDS.map(|kind| Reflector::new(object_grant::collection(kind, namespace.as_str())));
    let mut controller = NamespaceGrants {
        namespace: namespace.as_str(),
        grants: grants.iter().filter(|grant| grant.namespace == *namespace).collect(),
        boxes: &boxes,
        existing: &existing,
        is_noted: false,
        postponed: BTreeSet::new(),
        postponed_until: BootTime(0),
    };
    runner
        .run("grants", &[&boxes, &existing[0], &existing[1]], async |client| {
            controller.reconcile(client).await
        })
        .await
}

/// Deletes the grants in each namespace that `grants` no longer name, for ever.
///
/// It looks again and again, because a replica that still has the old flags makes them anew until it has stopped.
pub async fn remove_unwanted(runner: &ControllerRunner, grants: &[ObjectGrant]) -> Infallible {
    let (mut emptied, mut forbidden) = (BTreeSet::new(), BTreeSet::new());
    let pass = async |client: &mut AdminClient| {
        let mut namespaces = object_grant::noted_namespaces(client).await?;
        namespaces.retain(|noted| grants.iter().all(|grant| grant.namespace.as_str() != noted));
        for namespace in &namespaces {
            match delete_all(client, namespace).await {
                Ok(()) => _ = emptied.insert(namespace.clone()),
                Err(error) if !error.is_status(403) => return Err(error.into()),
                // Deleting the controller's Role is the last step in withdrawing a grant.
                Err(_) if emptied.remove(namespace) => {
                    object_grant::note_namespace(client, namespace, false).await?
                }
                // The namespace stays noted, since `fleet retire` finds a box's grants by that.
                Err(_) if forbidden.insert(namespace.clone()) => log::warn!(
                    "grants: cannot clean up in {namespace}; run `kubectl -n {namespace} delete rolebindings,roles -l \
                     keylet/grant`, and delete its key in the ConfigMap keylet-system/granted-namespaces"
                ),
                Err(_) => {}
            }
        }
        Ok(Some(if namespaces.is_empty() { controller::SLEEP_MAX } else { controller::GRANT_SWEEP }))
    };
    runner.run("grants", &[], pass).await
}

async fn delete_all(client: &mut AdminClient, namespace: &str) -> Result<(), ApiError> {
    for kind in [Kind::RoleBinding, Kind::Role] {
        let (path, mut count) = (object_grant::collection(kind, namespace), 0);
        client.list(&path, |_: PartialObjectMetadata| count += 1).await?;
        if count > 0 {
            log::info!(
                "grants: deleting each box's {kind:?} in {namespace} ({count}), since no --grant names that namespace"
            );
            client.delete(&path, None).await?;
        }
    }
    Ok(())
}

impl NamespaceGrants<'_> {
    /// Makes a batch of the writes that are due, so that a retirement need not wait for a whole fleet's.
    async fn reconcile(&mut self, client: &mut AdminClient) -> ReconcileResult {
        if !self.is_noted
            && !object_grant::noted_namespaces(client).await?.iter().any(|noted| noted == self.namespace)
        {
            object_grant::note_namespace(client, self.namespace, true).await?;
        }
        self.is_noted = true;
        if client.clock().now().boot >= self.postponed_until {
            self.postponed.clear();
            self.postponed_until = client.clock().now().boot + controller::RETRY_MAX;
        }
        let (due, end) = (self.due_writes(), client.clock().now().boot + controller::GRANT_TURN);
        for (write, manifest, key) in &due {
            if client.clock().now().boot > end {
                return Ok(Some(Duration::ZERO));
            }
            let written = match write {
                Write::Delete => client.delete(&manifest.path(), None).await,
                Write::Patch => client.patch(&manifest.path(), &manifest.body).await.map(|()| true),
                Write::Create => client.create(&manifest.collection(), manifest).await,
            };
            match written {
                Ok(true) => log::debug!("grants: {write:?} {manifest}"),
                Err(error) if error.is_status(403) || !concerns_one_object(&error) => {
                    return Err(error.into());
                }
                unwritten => {
                    unwritten.err().inspect(|error| log::warn!("grants: cannot write {manifest}: {error}"));
                    self.postponed.insert(key.clone());
                }
            }
        }
        let is_full = due.len() == controller::GRANTS_PER_TURN;
        Ok(if is_full {
            Some(Duration::ZERO)
        } else {
            Some(controller::RETRY_MAX).filter(|_| !self.postponed.is_empty())
        })
    }

    /// The first of the writes that are due, each with its object and its key in `postponed`.
    fn due_writes(&self) -> Vec<(Write, Manifest, String)> {
        let mut due = Vec::new();
        let mut add = |write, index: usize, name: &str, grantee: Option<&Grantee>| {
            let key = || {
                format!(
                    "{name} {index} {:?}",
                    grantee.and_then(|it| self.wanted(it)).map(|wanted| wanted[index].0)
                )
            };
            if due.len() < controller::GRANTS_PER_TURN && !self.postponed.contains(&key()) {
                let manifest = grantee.and_then(|it| self.objects(it)?.into_iter().nth(index));
                due.push((
                    write,
                    manifest.unwrap_or(Manifest::new(KINDS[index], Some(self.namespace), name)),
                    key(),
                ));
            }
        };
        for index in [1, 0] {
            self.existing[index].for_each(|name, _| {
                let grantee = name.strip_prefix(PREFIX).and_then(|name| self.boxes.get(name));
                if grantee.and_then(|it| self.wanted(&it)).is_none() {
                    add(Write::Delete, index, name, None);
                }
            });
        }
        // All Roles come before any RoleBinding. To check a write of either for escalation, the API server lists the
        // namespace's RoleBindings, so each one that exists makes the rest slower.
        for (write, index) in [(Write::Patch, 0), (Write::Patch, 1), (Write::Create, 0), (Write::Create, 1)] {
            self.boxes.for_each(|name, grantee| {
                let Some(wanted) = self.wanted(grantee) else { return };
                let name = format!("{PREFIX}{name}");
                let found = self.existing[index].get(&name);
                if found != Some(wanted[index]) && found.is_some() == (write == Write::Patch) {
                    add(write, index, &name, Some(grantee));
                }
            });
        }
        due
    }

    fn wanted(&self, grantee: &Grantee) -> Option<[Fingerprint; 2]> {
        *grantee.wanted.get_or_init(|| Some(self.objects(grantee)?.each_ref().map(Manifest::fingerprint)))
    }

    fn objects(&self, Grantee { identity, labels, .. }: &Grantee) -> Option<[Manifest; 2]> {
        let label = |key: &str| {
            labels.split(',').find_map(|it| it.strip_prefix(key)?.strip_prefix('=')).map(str::to_owned)
        };
        let rules: Vec<_> =
            self.grants.iter().filter_map(|grant| grant.rule_for(&identity.name, &label)).collect();
        (!rules.is_empty()).then(|| object_grant::box_objects(self.namespace, identity, &rules))
    }
}

impl Grantee {
    /// A node with an ordinary bootstrap token chooses its own name, and can have a record made. That is no enrolment.
    fn of(record: Record) -> Option<Self> {
        let is_in_service =
            (record.is_listed || !record.token.is_empty()) && !record.awaits_enrolment && !record.is_retired;
        let identity =
            Identity { kind: record.kind.filter(|_| is_in_service)?, name: record.name.parse().ok()? };
        let labels = record.labels.iter().map(|(key, value)| format!("{key}={value},")).collect();
        Some(Self { identity, labels, wanted: OnceCell::new() })
    }
}

impl PartialEq for Grantee {
    fn eq(&self, other: &Self) -> bool {
        (&self.identity, &self.labels) == (&other.identity, &other.labels)
    }
}

impl CacheEntry for Rc<Grantee> {
    type Object = RecordObject;
    const CAPACITY: usize = fleet::BOXES;

    fn from_object(object: RecordObject) -> Option<Self> {
        Grantee::of(object.into()).map(Rc::new)
    }
}

impl CacheEntry for Fingerprint {
    type Object = Maintained;
    const CAPACITY: usize = fleet::BOXES;

    fn from_object(object: Maintained) -> Option<Self> {
        Some(object.fingerprint())
    }
}

#[cfg(test)]
mod tests {
    use keylet_kube::identity::IdentityKind;

    use super::*;

    #[test]
    fn only_a_box_in_service_whose_name_the_administrator_allowed_is_granted_anything() {
        let enrolled = Record {
            name: "a".into(),
            kind: Some(IdentityKind::Node),
            token: "abcdef".into(),
            ..Record::default()
        };
        type Change = fn(&mut Record);
        let changes: [(Change, bool); 6] = [
            (|_| {}, true),
            (|it| it.token.clear(), false),
            (|it| (it.token, it.is_listed) = (String::new(), true), true),
            (|it| (it.is_listed, it.awaits_enrolment) = (true, true), false),
            (|it| it.is_retired = true, false),
            (|it| it.kind = None, false),
        ];
        for (row, (change, is_granted)) in changes.into_iter().enumerate() {
            let mut record = enrolled.clone();
            change(&mut record);
            assert_eq!(Grantee::of(record).is_some(), is_granted, "row {row}");
        }
    }
}
