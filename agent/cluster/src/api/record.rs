//! A box's record: the ConfigMap that holds what the cluster knows of its name. The records are the inventory.
//!
//! A box only reads its own, with [`keylet_kube::api::record`].

use std::collections::BTreeMap;

use keylet_kube::api::record::{LABEL, TPM_FORMAT, is_known_format};
pub use keylet_kube::api::record::{NAMESPACE, PATH};
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta, list_watch};
use keylet_kube::calendar::parse_timestamp;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::json::Shape;
use keylet_kube::pki::{KeyPin, RecoveryKey};
use serde::{Deserialize, Serialize};

use crate::client::get_object;

/// Kubernetes keeps a ConfigMap of this name in every namespace, so no box can have it.
pub const RESERVED_NAME: &str = "kube-root-ca.crt";
/// The collection of the records, with a selector that leaves out other ConfigMaps.
pub const ALL: &str = "/api/v1/namespaces/keylet-fleet/configmaps?labelSelector=keylet/record";

/// The administrator's labels of a box, which are those of its record's ConfigMap.
pub type Labels = BTreeMap<String, String>;
/// Labels to set, or with `None` to remove.
pub type LabelChanges = BTreeMap<String, Option<String>>;

/// What the cluster knows of one box's name. Times are Unix seconds.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Record {
    pub name: String,
    /// `None` for a name that awaits enrolment as whatever its token is for. Otherwise `None` means that some part of
    /// the record cannot be understood, and nothing is approved for the name.
    pub kind: Option<IdentityKind>,
    /// Whether `fleet add` made the record.
    pub is_listed: bool,
    /// Whether `fleet add` made the record, and the approver has seen no box under its name yet.
    pub awaits_enrolment: bool,
    pub labels: Labels,
    pub recovery_key: Option<RecoveryKey>,
    /// The hash of the endorsement key of the TPM that the name is bound to.
    pub ek: Option<KeyPin>,
    /// Whether a certificate has been approved for a key in that TPM.
    pub is_ek_proven: bool,
    pub is_retired: bool,
    /// The resourceVersion of the ConfigMap.
    pub version: String,
    /// When the record was created.
    pub created: i64,
    /// The id of the token that enrolled it, and the pin of the key that it did so with.
    pub token: String,
    pub enrolled_key: String,
    /// The pin of the key of its last recovery, and the time of that.
    pub recovered_key: String,
    pub recovered: Option<i64>,
    pub recoveries: i64,
    /// The names and addresses that it has claimed for serving certificates.
    pub serving: Vec<String>,
    /// The latest end of any certificate that the controller has seen issued to the box or its apps.
    pub not_after: Option<i64>,
    /// When the controller first saw one, if the box may have had others before that.
    pub unseen_before: Option<i64>,
}

/// One change to a record: the entries and labels that it sets. Times are in RFC 3339.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RecordUpdate {
    pub entries: BTreeMap<Entry, String>,
    pub labels: LabelChanges,
}

/// The keys of a record's `data`. `docs/cluster.md` describes their values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Entry {
    Format,
    Identity,
    Listed,
    Token,
    EnrolledKey,
    RecoveryKey,
    RecoveredKey,
    Recovered,
    Recoveries,
    Ek,
    ProvenEk,
    Serving,
    NotAfter,
    UnseenBefore,
    Retired,
}

/// A record's ConfigMap as the server sends it, to be converted into a [`Record`].
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct RecordObject {
    metadata: ObjectMeta,
    data: BTreeMap<Entry, String>,
}

/// A new ConfigMap, or a merge patch of one.
#[derive(Serialize)]
struct Written<'a> {
    metadata: WrittenMetadata<'a>,
    data: &'a BTreeMap<Entry, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct WrittenMetadata<'a> {
    name: String,
    #[serde(skip_serializing_if = "str::is_empty")]
    resource_version: &'a str,
    labels: &'a LabelChanges,
}

impl Filtered for RecordObject {
    const SHAPE: Shape<'static> = Shape::Members(&[
        (
            "metadata",
            Shape::Members(&[
                ("name", Shape::ShortText),
                ("resourceVersion", Shape::ShortText),
                ("creationTimestamp", Shape::ShortText),
                ("labels", Shape::All),
            ]),
        ),
        (
            "data",
            Shape::Members(&[
                ("format", Shape::ShortText),
                ("identity", Shape::ShortText),
                ("listed", Shape::ShortText),
                ("token", Shape::ShortText),
                ("enrolledKey", Shape::ShortText),
                ("recoveryKey", Shape::ShortText),
                ("recoveredKey", Shape::ShortText),
                ("recovered", Shape::ShortText),
                ("recoveries", Shape::ShortText),
                ("ek", Shape::ShortText),
                ("provenEk", Shape::ShortText),
                ("serving", Shape::All),
                ("notAfter", Shape::ShortText),
                ("unseenBefore", Shape::ShortText),
                ("retired", Shape::ShortText),
            ]),
        ),
    ]);
    const MAX_BYTES: usize = keylet_core::limits::fleet::RECORD_BYTES;
}

impl AsRef<ObjectMeta> for RecordObject {
    fn as_ref(&self) -> &ObjectMeta {
        &self.metadata
    }
}

impl From<RecordObject> for Record {
    fn from(RecordObject { mut metadata, data }: RecordObject) -> Self {
        let get = |entry| data.get(&entry).map(String::as_str);
        let (text, time) = (|entry| get(entry).unwrap_or_default(), |entry| parse_timestamp(get(entry)?));
        let recovery_key = get(Entry::RecoveryKey).map(str::parse).transpose();
        let kind = get(Entry::Identity).map(str::parse).transpose();
        let ek = get(Entry::Ek).map(str::parse::<KeyPin>).transpose();
        let is_understood = metadata.labels.remove(LABEL).is_some()
            && is_known_format(get(Entry::Format))
            && recovery_key.is_ok()
            && kind.is_ok()
            && ek.as_ref().is_ok_and(|ek| ek.is_some() || get(Entry::Format) != Some(TPM_FORMAT));
        let ek = ek.ok().flatten();
        let has_box = [Entry::EnrolledKey, Entry::RecoveryKey].iter().any(|entry| data.contains_key(entry));
        Self {
            kind: kind.ok().flatten().filter(|_| is_understood),
            is_listed: get(Entry::Listed).is_some(),
            awaits_enrolment: is_understood && get(Entry::Listed).is_some() && !has_box,
            recovery_key: recovery_key.ok().flatten().filter(|_| is_understood),
            ek,
            is_ek_proven: ek.is_some() && text(Entry::ProvenEk).parse().ok() == ek,
            is_retired: get(Entry::Retired).is_some(),
            created: metadata.created().unwrap_or(i64::MAX),
            name: metadata.name,
            labels: metadata.labels,
            version: metadata.resource_version,
            token: text(Entry::Token).to_owned(),
            enrolled_key: text(Entry::EnrolledKey).to_owned(),
            recovered_key: text(Entry::RecoveredKey).to_owned(),
            recovered: time(Entry::Recovered),
            recoveries: text(Entry::Recoveries).trim().parse().unwrap_or(0),
            serving: text(Entry::Serving).split_terminator(',').map(str::to_owned).collect(),
            not_after: time(Entry::NotAfter),
            unseen_before: time(Entry::UnseenBefore),
        }
    }
}

impl Record {
    /// Whether some part of it cannot be understood.
    pub fn is_unreadable(&self) -> bool {
        self.kind.is_none() && !self.awaits_enrolment
    }
}

impl RecordUpdate {
    /// An update that sets one entry.
    pub fn of(entry: Entry, value: impl ToString) -> Self {
        Self::default().and(entry, value)
    }

    /// The same update, which also binds the name to the TPM with this endorsement key.
    pub fn and_ek(self, ek: KeyPin) -> Self {
        self.and(Entry::Ek, ek).and(Entry::Format, TPM_FORMAT)
    }

    /// The same update with one more entry.
    pub fn and(mut self, entry: Entry, value: impl ToString) -> Self {
        self.entries.insert(entry, value.to_string());
        self
    }
}

/// Gets the record of a name. `None` if there is none.
pub async fn get(client: &mut Client, name: &NodeName) -> Result<Option<Record>, ApiError> {
    Ok(get_object::<RecordObject>(client, &format!("{PATH}/{name}")).await?.map(Record::from))
}

/// Every record, sorted by name.
pub async fn list(client: &mut Client) -> Result<Vec<Record>, ApiError> {
    let mut records = Vec::new();
    list_watch::list(client, ALL, |object: RecordObject| records.push(Record::from(object))).await?;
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
    match seen {
        Some(seen) => patch(client, name, &seen.version, update).await,
        None => create(client, name, &update.clone().and(Entry::Identity, kind)).await,
    }
}

/// Creates a record. It is a 409 if there is one.
pub async fn create(client: &mut Client, name: &NodeName, contents: &RecordUpdate) -> Result<(), ApiError> {
    let mut contents = contents.clone();
    contents.entries.entry(Entry::Format).or_insert_with(|| "1".to_owned());
    contents.labels.retain(|_, value| value.is_some());
    contents.labels.insert(LABEL.to_owned(), Some("true".to_owned()));
    client.create_new(PATH, &written(name, "", &contents)).await
}

/// Changes a record. Unless `version` is empty, it is a 409 if the record is at another resourceVersion.
pub async fn patch(
    client: &mut Client,
    name: &NodeName,
    version: &str,
    update: &RecordUpdate,
) -> Result<(), ApiError> {
    let mut update = update.clone();
    update.labels.insert(LABEL.to_owned(), Some("true".to_owned()));
    client.patch(&format!("{PATH}/{name}"), &written(name, version, &update)).await
}

fn written<'a>(name: &NodeName, resource_version: &'a str, update: &'a RecordUpdate) -> Written<'a> {
    let metadata = WrittenMetadata { name: name.to_string(), resource_version, labels: &update.labels };
    Written { metadata, data: &update.entries }
}

/// Marks a name as retired at the time `retired`, whatever its record holds. One without a record gets a node's.
///
/// This is no compare-and-swap, which a box could defeat by having the controller rewrite its record.
pub async fn mark_retired(client: &mut Client, name: &NodeName, retired: &str) -> Result<(), ApiError> {
    let update = RecordUpdate::of(Entry::Retired, retired);
    match patch(client, name, "", &update).await {
        Err(error) if error.is_status(404) => {}
        patched => return patched,
    }
    match write(client, name, &IdentityKind::Node, None, &update).await {
        Err(error) if error.is_status(409) => patch(client, name, "", &update).await,
        created => created,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = r#"{
"metadata": {"name": "gw-1", "creationTimestamp": "2027-01-01T00:00:00Z", "labels": {"keylet/record": "true"}},
"data": {
  "format": "1",
  "identity": "device",
  "token": "abcdef",
  "enrolledKey": "sha256:00",
  "recoveryKey": "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==",
  "recovered": "2028-01-01T00:00:00Z",
  "recoveredKey": "sha256:11",
  "recoveries": "2",
  "serving": "gw-1.example,10.0.0.1",
  "retired": "",
  "later": "ignored"
}}"#;

    fn read(text: &str) -> Record {
        let mut kept = vec![0; RecordObject::MAX_BYTES];
        let mut filter = keylet_kube::json::Filter::new(RecordObject::SHAPE, &mut kept);
        filter.feed(text.as_bytes()).unwrap();
        list_watch::decode_with_maps::<RecordObject>(filter.finish().unwrap()).unwrap().into()
    }

    #[test]
    fn a_record_of_the_first_format_is_read() {
        let record = read(SAMPLE);
        assert!(record.is_retired && record.recovery_key.is_some());
        assert_eq!((record.kind, record.recoveries), (Some(IdentityKind::Device), 2));
        assert_eq!((record.created, record.recovered), (1_798_761_600, Some(1_830_297_600)));
        assert_eq!(
            [record.token, record.enrolled_key, record.recovered_key],
            ["abcdef", "sha256:00", "sha256:11"]
        );
        assert_eq!(record.serving, ["gw-1.example", "10.0.0.1"]);
    }

    #[test]
    fn a_record_of_the_second_format_is_bound_to_a_tpm() {
        let [ek, other] = [b"a", b"b"].map(|key| KeyPin::of_public_key(key));
        for (proven, is_proven) in [(ek, true), (other, false)] {
            let entries = format!(r#""format": "2", "ek": "{ek}", "provenEk": "{proven}""#);
            let record = read(&SAMPLE.replace(r#""format": "1""#, &entries));
            assert_eq!(
                (record.kind, record.ek, record.is_ek_proven),
                (Some(IdentityKind::Device), Some(ek), is_proven)
            );
        }
    }

    #[test]
    fn a_record_that_is_not_wholly_understood_has_no_kind_and_stays_retired() {
        for (sound, damaged) in [
            ("MFkw", "?"),
            ("keylet/record", "other"),
            (r#""format": "1""#, r#""format": "2""#),
            (r#""format": "1""#, r#""format": "3""#),
            (r#""format": "1""#, r#""ek": "sha256:00""#),
            ("device", "devise"),
        ] {
            let record = read(&SAMPLE.replace(sound, damaged));
            assert_eq!((record.kind, record.is_retired), (None, true), "{damaged}");
        }
    }

    #[test]
    fn a_listed_name_awaits_enrolment_and_need_have_no_identity() {
        let listed = r#"{"metadata": {"name": "a", "labels": {"keylet/record": "true", "site": "oslo"}},
            "data": {"format": "1", "listed": "2027-01-01T00:00:00Z"}}"#;
        let record = read(listed);
        assert_eq!((record.awaits_enrolment, record.kind), (true, None));
        assert_eq!(record.labels, Labels::from([("site".to_owned(), "oslo".to_owned())]));
        for more in [r#""enrolledKey": "sha256:00""#, r#""identity": "devise""#, r#""recoveryKey": "?""#] {
            assert!(!read(&listed.replace(r#""format": "1""#, more)).awaits_enrolment, "{more}");
        }
    }
}
