//! The fleet's recovery token: publishing a new one, and deleting old ones once no box depends on them.

use keylet_kube::api::{
    ApiError, Filtered, ObjectMeta, PartialObjectMetadata, cluster_info, lease, recovery_token,
};
use keylet_kube::json::Shape;
use keylet_kube::pki::{EnrolmentToken, TokenRole};
use keylet_kube::problem::{Problem, Reason};
use serde::{Deserialize, Serialize};

use super::issue;
use super::safety::TokenKind;
use crate::api::manifest::{Kind, Manifest};
use crate::api::record::Record;
use crate::api::secret::SecretValue;
use crate::api::token::{RECOVERY_GROUP, Token};
use crate::api::{SYSTEM_NAMESPACE, grant, token_review, token_store};
use crate::client::{AdminClient, AdminError};
use crate::distribution::Distribution;
use crate::fleet;

/// What the Secret that boxes read says of the recovery tokens.
#[derive(Default)]
struct Published {
    /// The Secret's resourceVersion. `None` if there is no Secret.
    version: Option<String>,
    /// The id of the current token. Empty if there is none.
    id: String,
    token: SecretValue,
    /// The ids of the tokens before it, each followed by a comma.
    previous: String,
}

/// That Secret as the API holds it, or a merge patch of it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct RecoverySecret {
    metadata: ObjectMeta,
    data: RecoveryData,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct RecoveryData {
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    format: SecretValue,
    #[serde(skip_serializing_if = "SecretValue::is_empty")]
    token: SecretValue,
    previous: SecretValue,
}

#[derive(Serialize)]
struct NewSecretBody {
    data: RecoveryData,
}

impl Filtered for RecoverySecret {
    const SHAPE: Shape<'static> =
        Shape::Members(&[("metadata", ObjectMeta::IDENTIFIERS), ("data", Shape::All)]);
}

/// Publishes a token and returns its id, unless a working one is published already.
pub async fn ensure_published(client: &mut AdminClient) -> Result<Option<String>, AdminError> {
    if is_current_token_usable(client).await? { Ok(None) } else { rotate(client).await.map(Some) }
}

/// Whether a token is published that still exists.
///
/// A service-account token is also reviewed, where the user may do so. It can end while its account stays: with
/// its signing key, with the server's issuer, or when a restore gives the account another UID.
pub async fn is_current_token_usable(client: &mut AdminClient) -> Result<bool, ApiError> {
    let Published { id, token, .. } = read(client).await?;
    match token_store::find(client, &id).await? {
        Some((Token { authenticates: true, account: None, .. }, _)) => Ok(true),
        Some((Token { authenticates: true, .. }, _)) => {
            match token_review::is_accepted(client, &token.text()).await {
                Err(error) if error.is_status(403) => Ok(true),
                is_accepted => is_accepted,
            }
        }
        _ => Ok(false),
    }
}

/// Publishes a new token, and returns its id. The tokens before it go on working.
pub async fn rotate(client: &mut AdminClient) -> Result<String, AdminError> {
    let binding = Manifest::new(Kind::ClusterRoleBinding, None, grant::RECOVERY_ROLE);
    if client.resource_version(&binding.path()).await?.is_none() {
        let remedy = "run `keylet cluster init --recovery`";
        return Err(Problem::new(Reason::NotFound, "this cluster offers no recovery", remedy).into());
    }
    let (before, kind) = (read(client).await?, TokenKind::safe_on(Distribution::detect(client).await?));
    let token = Token {
        authenticates: true,
        groups: RECOVERY_GROUP.to_owned(),
        description: "lets keylet's boxes ask for recovery".to_owned(),
        ..Token::default()
    };
    let secret = issue::issue(client, kind, TokenRole::Recovery, &token).await?;
    let previous =
        if before.id.is_empty() { before.previous } else { format!("{}{},", before.previous, before.id) };
    let data = RecoveryData {
        format: SecretValue::new("1"),
        token: SecretValue::new(secret.as_secret().expose()),
        previous: SecretValue::new(&previous),
    };
    let published = match before.version {
        Some(version) => patch(client, version, data).await,
        None => {
            let new = Manifest::new(Kind::Secret, Some(SYSTEM_NAMESPACE), "recovery-token");
            client.create_new(&new.collection(), &new.with_body(NewSecretBody { data })).await
        }
    };
    // The new token is deleted only if it is certain that no box can have read it. After a 5xx or a network
    // failure it may have been published all the same, and so too after a 409, if the request was sent twice.
    if matches!(published, Err(ApiError::Status { code: ..500, .. })) && read(client).await?.id != secret.id()
    {
        issue::discard(client, &secret).await;
    }
    published?;
    if let Err(error) = announce(client, secret.id()).await {
        log::warn!(
            "boxes may take a day to fetch the token, since keylet-trust cannot be annotated: {error}"
        );
    }
    Ok(secret.id().to_owned())
}

/// Changes `keylet-trust`, which makes each box read the recovery token at its next check-in.
async fn announce(client: &mut AdminClient, id: &str) -> Result<(), ApiError> {
    let annotations = [(cluster_info::RECOVERY_TOKEN.to_owned(), id.to_owned())].into();
    let metadata = ObjectMeta { annotations, ..ObjectMeta::default() };
    client.patch(cluster_info::TRUST_PATH, &PartialObjectMetadata { metadata }).await
}

/// Deletes the tokens before the present one and returns their ids, unless a box still needs one.
pub async fn prune(client: &mut AdminClient) -> Result<Vec<String>, AdminError> {
    let Published { version, id, previous, .. } = read(client).await?;
    let Some(version) = version.filter(|_| !previous.is_empty()) else { return Ok(Vec::new()) };
    if !is_current_token_usable(client).await? {
        let cause = format_args!("the present recovery token {id} has been deleted, or is not accepted");
        return Err(Problem::new(Reason::NotSafe, cause, "run `keylet token rotate`").into());
    }
    require_all_report(client, &id).await?;
    let mut deleted = Vec::new();
    for old in previous.split_terminator(',').filter(|old| *old != id) {
        if token_store::delete(client, old).await? {
            deleted.push(old.to_owned());
        }
    }
    patch(client, version, RecoveryData::default()).await?;
    Ok(deleted)
}

/// Fails while the fleet, or any box that can recover, may still depend on one of the recovery tokens `ending`.
pub async fn require_replaced(client: &mut AdminClient, ending: &[&str]) -> Result<(), AdminError> {
    if ending.is_empty() {
        return Ok(());
    }
    let id = read(client).await?.id;
    if ending.contains(&id.as_str()) || !is_current_token_usable(client).await? {
        let cause =
            format_args!("this would end the recovery token {}, which boxes depend on", ending.join(", "));
        let remedy = "run `keylet token rotate`, and wait for the boxes to check in";
        return Err(Problem::new(Reason::NotSafe, cause, remedy).into());
    }
    require_all_report(client, &id).await
}

/// Fails, and logs their names, unless all boxes that can recover report the token `id`.
async fn require_all_report(client: &mut AdminClient, id: &str) -> Result<(), AdminError> {
    let mut behind = holders(client).await?;
    behind.retain(|(_, held)| held.as_deref() != Some(id));
    for (name, held) in &behind {
        log::warn!("{name} reports {}", held.as_deref().unwrap_or("no recovery token"));
    }
    if !behind.is_empty() {
        return Err(Problem::new(
            Reason::NotSafe,
            format_args!("{} of the boxes that can recover have not reported the token {id}", behind.len()),
            "wait for their check-ins, or retire them; `keylet token delete` forces it, and strands them",
        )
        .into());
    }
    Ok(())
}

/// Each box that may have a recovery key and is not retired, with the id of the token that it reports.
pub(super) async fn holders(client: &mut AdminClient) -> Result<Vec<(String, Option<String>)>, ApiError> {
    let records = fleet::Records::list(client).await?;
    let mut held = vec![None; records.all.len()];
    for lease in lease::list(client).await? {
        if let Some(at) = records.index_of(&lease) {
            held[at] = lease.check_in().filter(|it| !it.is_unreadable()).and_then(|it| it.recovery_token);
        }
    }
    let can_recover =
        |record: &Record| !record.is_retired && (record.recovery_key.is_some() || record.is_unreadable());
    let pairs = records.all.into_iter().zip(held).filter(|(record, _)| can_recover(record));
    Ok(pairs.map(|(record, held)| (record.name, held)).collect())
}

async fn read(client: &mut AdminClient) -> Result<Published, ApiError> {
    let Some(RecoverySecret { metadata, data }) = client.get(recovery_token::PATH).await? else {
        return Ok(Published::default());
    };
    let id =
        data.token.text().parse::<EnrolmentToken>().map(|token| token.id().to_owned()).unwrap_or_default();
    let previous = data.previous.text().to_string();
    Ok(Published { version: Some(metadata.resource_version), id, token: data.token, previous })
}

async fn patch(client: &mut AdminClient, version: String, data: RecoveryData) -> Result<(), ApiError> {
    client
        .patch(recovery_token::PATH, &RecoverySecret { metadata: ObjectMeta::at_version(version), data })
        .await
}
