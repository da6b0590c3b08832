//! Reading and writing the boxes' records. A box only reads its own, with [`keylet_kube::api::record`].

use keylet_kube::api::record::{LABEL, RecordObject};
pub use keylet_kube::api::record::{NAMESPACE, PATH, Record};
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta, list_watch};
use keylet_kube::identity::{IdentityKind, NodeName};
use serde::Serialize;

/// Kubernetes keeps a ConfigMap of this name in every namespace, so no box can have it.
pub const RESERVED_NAME: &str = "kube-root-ca.crt";

/// One change to a record, as the entries that it sets in the ConfigMap. Times are in RFC 3339.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged, rename_all_fields = "camelCase")]
pub enum RecordUpdate {
    /// The box has enrolled with the token of this id, and the key of this pin.
    Enrolled { token: String, enrolled_key: String },
    /// The box has recovered with the key of this pin, at this time, and so many times in all.
    Recovered { recovered_key: String, recovered: String, recoveries: String },
    /// The box has registered this recovery key.
    RecoveryKey { recovery_key: String },
    /// The box claims these serving names and addresses, with commas between them.
    Serving { serving: String },
    /// The box was retired at this time.
    Retired { retired: String },
}

#[derive(Serialize)]
struct ConfigMap<'a> {
    metadata: ObjectMeta,
    data: Data<'a>,
}

#[derive(Serialize)]
struct Data<'a> {
    #[serde(flatten)]
    update: &'a RecordUpdate,
    #[serde(flatten)]
    initial: Option<InitialData>,
}

/// The entries that are set once, when a record is created.
#[derive(Serialize)]
struct InitialData {
    format: &'static str,
    identity: String,
}

/// Gets the record of a name. `None` if there is none.
pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Record>, ApiError> {
    let kept =
        client.get_filtered(&format!("{PATH}/{name}"), RecordObject::SHAPE, RecordObject::MAX_BYTES).await?;
    Ok(kept.map(|kept| list_watch::decode_with_maps::<RecordObject>(&kept)).transpose()?.map(Record::from))
}

/// Every record, sorted by name.
pub async fn list(client: &mut Client) -> Result<Vec<Record>, ApiError> {
    let (path, mut records) = (format!("{PATH}?labelSelector={LABEL}"), Vec::new());
    list_watch::list(client, &path, |object: RecordObject| records.push(Record::from(object))).await?;
    // etcd lists in this order, but not every store does.
    records.sort_unstable_by(|a, b| a.name.cmp(&b.name));
    Ok(records)
}

/// Applies `update` to the record that was `seen`, or where there was none, creates one of `kind` with it.
///
/// It is a 409 if the record has been changed or created since.
pub async fn write(
    client: &mut Client,
    name: &NodeName,
    kind: &IdentityKind,
    seen: Option<&Record>,
    update: &RecordUpdate,
) -> Result<(), ApiError> {
    let labels = [(LABEL.to_owned(), "true".to_owned())].into();
    match seen {
        Some(seen) => {
            let metadata = ObjectMeta { labels, ..ObjectMeta::at_version(&seen.version) };
            let patch = ConfigMap { metadata, data: Data { update, initial: None } };
            client.patch(&format!("{PATH}/{name}"), &patch).await
        }
        None => {
            let metadata = ObjectMeta { labels, ..ObjectMeta::named(name.to_string()) };
            let initial = Some(InitialData { format: "1", identity: kind.to_string() });
            client.create_new(PATH, &ConfigMap { metadata, data: Data { update, initial } }).await
        }
    }
}

/// Marks a name as retired at the time `retired`, whatever its record holds. One without a record gets a node's.
///
/// This is no compare-and-swap, which a box could defeat by having the controller rewrite its record.
pub async fn mark_retired(client: &mut Client, name: &NodeName, retired: String) -> Result<(), ApiError> {
    let update = RecordUpdate::Retired { retired };
    let (kind, any_version) = (&IdentityKind::Node, &Record::default());
    match write(client, name, kind, Some(any_version), &update).await {
        Err(error) if error.is_status(404) => {}
        patched => return patched,
    }
    match write(client, name, kind, None, &update).await {
        Err(error) if error.is_status(409) => write(client, name, kind, Some(any_version), &update).await,
        created => created,
    }
}
