//! The boxes' records in the namespace `keylet-fleet`, and which Lease belongs to which record.

use keylet_kube::api::lease::{Lease, Namespace};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::problem::{Problem, Reason};

use crate::AdminError;
use crate::api::record::{self, Record};

/// The record of every box that has one.
pub struct Records {
    /// Sorted by name.
    pub all: Vec<Record>,
}

impl Records {
    pub async fn list(client: &mut Client) -> Result<Self, ApiError> {
        Ok(Self { all: record::list(client).await? })
    }

    /// The record of a name.
    pub fn get(&self, name: &str) -> Option<&Record> {
        self.position(name).map(|index| &self.all[index])
    }

    /// The index in `all` of the record of the box that writes `lease`.
    pub fn index_of(&self, lease: &Lease) -> Option<usize> {
        self.position(&lease.name).filter(|&index| owns(&self.all[index], lease.namespace))
    }

    fn position(&self, name: &str) -> Option<usize> {
        self.all.binary_search_by(|record| record.name.as_str().cmp(name)).ok()
    }
}

/// Whether the Lease of a record's name in `namespace` is its box's. A node cannot report for a device of its name.
pub fn owns(record: &Record, namespace: Namespace) -> bool {
    record.kind.as_ref().is_none_or(|kind| Namespace::of(kind) == namespace)
}

/// Fails if `keylet cluster init` has not created the records' namespace. It passes for a user who may not look.
pub async fn ensure_prepared(client: &mut Client) -> Result<(), AdminError> {
    match client.resource_version("/api/v1/namespaces/keylet-fleet").await {
        Ok(None) => {
            let cause = "this cluster has no namespace keylet-fleet";
            Err(Problem::new(Reason::NotFound, cause, "run `keylet cluster init`").into())
        }
        Err(error) if !error.is_status(403) => Err(error.into()),
        _ => Ok(()),
    }
}

/// Whether a record shows that keylet runs under its name. A real kubelet has one too, for its serving names.
pub fn is_of_keylet_box(record: &Record) -> bool {
    !record.token.is_empty()
        || record.recovery_key.is_some()
        || record.kind.as_ref().is_some_and(|kind| *kind != IdentityKind::Node)
}

/// Whether a record is shown as a box even without a check-in.
pub fn is_on_inventory(record: &Record) -> bool {
    is_of_keylet_box(record) || record.is_listed || record.is_retired || record.is_unreadable()
}

/// The error for a name under which the cluster holds nothing.
pub fn unknown_box(name: &NodeName, remedy: &str) -> AdminError {
    Problem::new(Reason::UnknownBox, format_args!("the cluster knows no box named {name}"), remedy).into()
}
