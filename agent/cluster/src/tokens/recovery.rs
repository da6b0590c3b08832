//! The fleet's recovery token: publishing a new one, and deleting old ones once no box depends on them.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::api::bootstrap_token::{self, RECOVERY_GROUP, Token, decoded};
use keylet_kube::api::rbac::Manifest;
use keylet_kube::api::registry::{self, RECOVERY_TOKEN_PATH};
use keylet_kube::api::{ApiError, Client, Verb, lease, object};
use keylet_kube::json::Shape;
use keylet_kube::pki::BootstrapToken;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::Value;

use crate::{AdminError, fleet, init};

/// The Secret that boxes read.
#[derive(Default)]
struct Published {
    version: Option<String>,
    id: String,
    /// The ids of the tokens before it, each followed by a comma.
    previous: String,
}

/// Whether a token is published, and the cluster still knows it.
pub async fn is_in_force(client: &mut Client) -> Result<bool, ApiError> {
    let id = read(client).await?.id;
    Ok(!id.is_empty() && bootstrap_token::get(client, &id).await?.is_some())
}

/// Returns the new token's id. The tokens before it go on working.
pub async fn rotate(client: &mut Client) -> Result<String, AdminError> {
    if object::version(client, init::RECOVERY_BINDING).await?.is_none() {
        let remedy = "run `keylet cluster init --recovery`";
        return Err(Problem::new(Reason::NotFound, "this cluster offers no recovery", remedy).into());
    }
    let (before, secret) = (read(client).await?, super::generate()?);
    let token = Token {
        authenticates: true,
        groups: RECOVERY_GROUP.to_owned(),
        description: "lets keylet's boxes ask for recovery".to_owned(),
        ..Token::default()
    };
    super::check(client, secret.id(), &token).await?;
    super::store(client, &secret, &token).await?;
    let previous =
        if before.id.is_empty() { before.previous } else { format!("{}{},", before.previous, before.id) };
    let data = encoded(&[("format", "1"), ("token", secret.as_secret().expose()), ("previous", &previous)]);
    let new = Manifest::new("v1", "Secret", "keylet-system", "recovery-token").with("data", data.clone());
    let (verb, path, body) = match before.version {
        Some(version) => (Verb::Merge, RECOVERY_TOKEN_PATH, object::data_patch(&version, data)),
        None => (Verb::Post, new.collection.as_str(), new.body),
    };
    let published = object::write(client, verb, path, &body).await;
    // After any other failure it may have been published all the same. So too after a 409, if the
    // request was sent twice.
    if matches!(published, Err(ApiError::Status { code: ..500, .. })) && read(client).await?.id != secret.id()
    {
        object::delete(client, &bootstrap_token::path(secret.id()), None).await?;
    }
    published?;
    Ok(secret.id().to_owned())
}

/// Deletes the tokens before the present one and returns their ids, unless a box still needs one.
pub async fn prune(client: &mut Client) -> Result<Vec<String>, AdminError> {
    let Published { version, id, previous } = read(client).await?;
    let Some(version) = version.filter(|_| !previous.is_empty()) else { return Ok(Vec::new()) };
    if !is_in_force(client).await? {
        let cause = format_args!("the present recovery token {id} has been deleted");
        return Err(Problem::new(Reason::NotSafe, cause, "run `keylet token rotate`").into());
    }
    let mut behind = holders(client).await?;
    behind.retain(|(_, held)| held.as_ref() != Some(&id));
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
    let mut deleted = Vec::new();
    for old in previous.split_terminator(',').filter(|old| *old != id) {
        if object::delete(client, &bootstrap_token::path(old), None).await? {
            deleted.push(old.to_owned());
        }
    }
    let patch = object::data_patch(&version, encoded(&[("previous", "")]));
    object::write(client, Verb::Merge, RECOVERY_TOKEN_PATH, &patch).await?;
    Ok(deleted)
}

/// Each box that may have a recovery key and is not retired, with the id of the token that it reports.
pub async fn holders(client: &mut Client) -> Result<Vec<(String, Option<String>)>, ApiError> {
    let records = fleet::Records::list(client).await?;
    let mut held = vec![None; records.all.len()];
    for lease in lease::list(client).await? {
        if let Some(at) = records.index_of(&lease) {
            held[at] = lease.check_in.and_then(|check_in| check_in.recovery_token);
        }
    }
    let can_recover = |record: &registry::Record| {
        !record.is_retired && (record.recovery_key.is_some() || record.kind.is_none())
    };
    let pairs = records.all.into_iter().zip(held).filter(|(record, _)| can_recover(record));
    Ok(pairs.map(|(record, held)| (record.name, held)).collect())
}

async fn read(client: &mut Client) -> Result<Published, ApiError> {
    const SHAPE: Shape = Shape::Members(&[("metadata", object::IDENTIFIERS), ("data", Shape::All)]);
    let found = object::get(client, RECOVERY_TOKEN_PATH, SHAPE, limits::OBJECT_BYTES).await?;
    Ok(found.map_or_else(Published::default, |secret| Published {
        version: Some(object::metadata(&secret, "resourceVersion").to_owned()),
        id: decoded(&secret, "token")
            .parse::<BootstrapToken>()
            .map(|token| token.id().to_owned())
            .unwrap_or_default(),
        previous: decoded(&secret, "previous").to_string(),
    }))
}

fn encoded(values: &[(&str, &str)]) -> Value {
    let mut data = Value::default();
    values.iter().for_each(|(key, value)| data.set(key, BASE64_STANDARD.encode(value).into()));
    data
}
