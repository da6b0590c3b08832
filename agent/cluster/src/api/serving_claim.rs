//! The ConfigMap by which a box claims one DNS name or address for its serving certificate.
//!
//! The ConfigMap is named after what it claims, so only one box can succeed in creating it. A certificate cannot be
//! revoked, so a claim that its box has released lasts until every certificate issued under it has expired.

use keylet_core::limits::controller::{ATTEMPTS, AWAITED_CERTIFICATES, UNSEEN_CERTIFICATE_LIFETIME};
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::calendar::{parse_timestamp, timestamp};
use keylet_kube::identity::NodeName;
use keylet_kube::json::Shape;
use keylet_kube::pki::sha256;
use keylet_kube::text::hex;
use serde::{Deserialize, Serialize};

use super::SYSTEM_NAMESPACE;
use super::manifest::{Kind, Manifest};
use crate::client::get_object;

/// A box's claim to one DNS name or address.
pub struct ServingClaim {
    pub metadata: ObjectMeta,
    /// The name of the box that holds the claim.
    pub holder: String,
    state: ClaimState,
}

/// What changes in a claim. Times are in Unix seconds.
#[derive(Clone, Debug, PartialEq, Eq)]
struct ClaimState {
    /// Whether the holder has given the name up, or has been retired or forgotten.
    is_released: bool,
    /// The latest expiry of the certificates that have been seen.
    not_after: i64,
    /// The UID of each approved CSR whose certificate has not been seen, with the expiry that is assumed for it.
    awaited: Vec<(String, i64)>,
}

/// The ConfigMap, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct ClaimObject {
    metadata: ObjectMeta,
    data: ClaimData,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ClaimData {
    #[serde(skip_serializing)]
    holder: String,
    released: String,
    not_after: String,
    /// `UID=TIME`, with commas between.
    awaited: String,
}

impl Filtered for ClaimObject {
    const SHAPE: Shape<'static> = Shape::Members(&[
        ("metadata", ObjectMeta::IDENTIFIERS),
        (
            "data",
            Shape::Members(&[
                ("holder", Shape::ShortText),
                ("released", Shape::ShortText),
                ("notAfter", Shape::ShortText),
                ("awaited", Shape::All),
            ]),
        ),
    ]);
}

impl ServingClaim {
    /// Whether `name` is the box that holds the claim.
    pub fn is_of(&self, name: &NodeName) -> bool {
        self.holder == name.to_string()
    }

    /// Whether the holder has given the name up, or has been retired or forgotten.
    pub fn is_released(&self) -> bool {
        self.state.is_released
    }

    /// When the last certificate for the name expires, in Unix seconds.
    pub fn valid_until(&self) -> i64 {
        self.state.valid_until()
    }

    /// Deletes the claim. It is a 409 if it has changed since it was read.
    pub async fn delete(&self, client: &mut Client) -> Result<(), ApiError> {
        client.delete(&self.path(), Some(&self.metadata.resource_version)).await.map(drop)
    }

    /// Notes that the CSR with this UID is about to be approved. The claim is then no longer released.
    pub async fn renew(&self, client: &mut Client, csr_uid: &str) -> Result<(), ApiError> {
        self.store(client, self.state.clone().approved(csr_uid, now(client))).await
    }

    /// Notes the expiry of the certificate that was issued for the CSR with this UID.
    pub async fn note_issued(
        &self,
        client: &mut Client,
        csr_uid: &str,
        not_after: i64,
    ) -> Result<(), ApiError> {
        let state = self.state.clone().issued(csr_uid, not_after);
        if state == self.state { Ok(()) } else { self.store(client, state).await }
    }

    async fn store(&self, client: &mut Client, state: ClaimState) -> Result<(), ApiError> {
        let metadata = ObjectMeta::at_version(&self.metadata.resource_version);
        match client.patch(&self.path(), &ClaimObject { metadata, data: state.to_data() }).await {
            // The Role of keylet 0.1.0 lacks `patch`. Renewals go on, and a claim that is never released stays held.
            Err(error) if error.is_status(403) => {
                log::warn!("no serving name becomes free until `keylet cluster init` is run again: {error}");
                Ok(())
            }
            result => result,
        }
    }

    fn path(&self) -> String {
        Manifest::new(Kind::ConfigMap, Some(SYSTEM_NAMESPACE), &self.metadata.name).path()
    }
}

impl ClaimState {
    /// A time that is missing, as in a claim of keylet 0.1.0, is that of a certificate issued `now` and never seen.
    fn parse(data: &ClaimData, now: i64) -> Self {
        let time = |text: &str| parse_timestamp(text).unwrap_or(assumed_expiry(now));
        let entries =
            data.awaited.split_terminator(',').map(|entry| entry.split_once('=').unwrap_or((entry, "")));
        Self {
            is_released: data.released == "true",
            not_after: time(&data.not_after),
            awaited: entries.map(|(uid, end)| (uid.to_owned(), time(end))).collect(),
        }
    }

    fn to_data(&self) -> ClaimData {
        let awaited: Vec<_> =
            self.awaited.iter().map(|(uid, end)| format!("{uid}={}", timestamp(*end))).collect();
        ClaimData {
            holder: String::new(),
            released: self.is_released.to_string(),
            not_after: timestamp(self.not_after),
            awaited: awaited.join(","),
        }
    }

    fn valid_until(&self) -> i64 {
        self.awaited.iter().map(|(_, end)| *end).fold(self.not_after, i64::max)
    }

    fn approved(mut self, csr_uid: &str, now: i64) -> Self {
        self.is_released = false;
        self.awaited.retain(|(uid, _)| uid != csr_uid);
        self.awaited.push((csr_uid.to_owned(), assumed_expiry(now)));
        let excess = self.awaited.len().saturating_sub(AWAITED_CERTIFICATES);
        self.not_after = self.awaited.drain(..excess).map(|(_, end)| end).fold(self.not_after, i64::max);
        self
    }

    fn issued(mut self, csr_uid: &str, not_after: i64) -> Self {
        self.awaited.retain(|(uid, _)| uid != csr_uid);
        self.not_after = self.not_after.max(not_after);
        self
    }
}

/// The claim to `name`, if there is one.
pub async fn get(client: &mut Client, name: &str) -> Result<Option<ServingClaim>, ApiError> {
    let Some(ClaimObject { metadata, data }) = get_object(client, &manifest(name).path()).await? else {
        return Ok(None);
    };
    Ok(Some(ServingClaim { metadata, state: ClaimState::parse(&data, now(client)), holder: data.holder }))
}

/// Claims `name` for `holder`, whose CSR with this UID is about to be approved. It is a 409 if there is a claim.
pub async fn create(
    client: &mut Client,
    holder: &NodeName,
    name: &str,
    csr_uid: &str,
) -> Result<(), ApiError> {
    let now = now(client);
    let data = ClaimState { is_released: false, not_after: now, awaited: Vec::new() }
        .approved(csr_uid, now)
        .to_data();
    let claim = manifest(name).with_data([
        ("format", "1"),
        ("holder", &holder.to_string()),
        ("name", name),
        ("notAfter", &data.not_after),
        ("awaited", &data.awaited),
    ]);
    client.create_new(&claim.collection(), &claim).await
}

/// Releases the claim to `name`, if `holder` holds it. Returns whether a valid certificate keeps it in place.
pub async fn release(client: &mut Client, holder: &NodeName, name: &str) -> Result<bool, ApiError> {
    // The controller may be noting a certificate in the claim at the same moment.
    for _ in 1..ATTEMPTS {
        match try_release(client, holder, name).await {
            Err(error) if error.is_status(409) => {}
            result => return result,
        }
    }
    try_release(client, holder, name).await
}

async fn try_release(client: &mut Client, holder: &NodeName, name: &str) -> Result<bool, ApiError> {
    let Some(claim) = get(client, name).await?.filter(|claim| claim.is_of(holder)) else { return Ok(false) };
    if claim.valid_until() < now(client) {
        return claim.delete(client).await.map(|()| false);
    }
    if !claim.is_released() {
        claim.store(client, ClaimState { is_released: true, ..claim.state.clone() }).await?;
        log::info!(
            "no other box gets {name} before {}, when the certificate of {holder} ends, unless the ConfigMap \
             {SYSTEM_NAMESPACE}/{} is deleted",
            timestamp(claim.valid_until()),
            claim.metadata.name
        );
    }
    Ok(true)
}

fn manifest(name: &str) -> Manifest {
    let hash = hex(&sha256(name.as_bytes())[..16]);
    Manifest::new(Kind::ConfigMap, Some(SYSTEM_NAMESPACE), &format!("serving-{hash}"))
}

fn now(client: &Client) -> i64 {
    client.clock().now().cluster.seconds()
}

fn assumed_expiry(issued_at: i64) -> i64 {
    issued_at.saturating_add_unsigned(UNSEEN_CERTIFICATE_LIFETIME.as_secs())
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: i64 = 1_800_000_000;

    #[test]
    fn a_claim_lasts_as_long_as_any_certificate_that_may_exist() {
        let new =
            || ClaimState { is_released: false, not_after: NOW, awaited: Vec::new() }.approved("a", NOW);
        let of_the_release = ClaimState::parse(&ClaimData::default(), NOW);
        let flooded =
            (0..AWAITED_CERTIFICATES).fold(new(), |state, uid| state.approved(&uid.to_string(), NOW - 9));
        assert_eq!(flooded.awaited.len(), AWAITED_CERTIFICATES);
        for (case, state, expected) in [
            ("not seen", new(), assumed_expiry(NOW)),
            ("seen", new().issued("a", NOW + 600), NOW + 600),
            ("approved twice", new().approved("a", NOW).issued("a", NOW + 600), NOW + 600),
            (
                "then a shorter one",
                new().issued("a", NOW + 900).approved("b", NOW).issued("b", NOW + 600),
                NOW + 900,
            ),
            ("one of two seen", new().approved("b", NOW).issued("b", NOW + 600), assumed_expiry(NOW)),
            ("of the release", of_the_release.issued("a", NOW + 600), assumed_expiry(NOW)),
            ("pushed out", flooded, assumed_expiry(NOW)),
        ] {
            assert_eq!(state.valid_until(), expected, "{case}");
            assert_eq!(ClaimState::parse(&state.to_data(), 0), state, "{case}");
        }
    }
}
