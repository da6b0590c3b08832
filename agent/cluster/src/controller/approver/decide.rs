//! Whether an [`ParsedCsr`] is granted, given what the cluster knows of its name.

use keylet_core::limits::controller;
use keylet_kube::api::approval::Pending;
use keylet_kube::api::bootstrap_token::{NAMED_GROUP, RECOVERY_GROUP, Token};
use keylet_kube::api::registry::{RESERVED_NAME, Record};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::IdentityKind;
use keylet_kube::pki::{RecoveryClaim, RecoveryKey, RecoveryProof};
use keylet_kube::yaml::Value;

use super::ask::{Denial, ParsedCsr, RequestKind, require};
use crate::fleet::NameUsage;

/// Read from the server for this one CSR, never from a cache.
pub struct Facts {
    pub token: Option<Token>,
    pub usage: NameUsage,
    pub record: Option<Record>,
    pub now: i64,
}

/// What is to be done before the approval. Doing it twice is harmless.
#[derive(Default)]
pub struct Plan {
    /// What it is, in a word or two.
    pub grant: &'static str,
    /// What to set in the record, if anything.
    pub record: Value,
    /// The reason of an Event.
    pub event: Option<&'static str>,
}

/// `None` where the ruling is for somebody else.
pub fn decide(csr: &Pending, ask: &ParsedCsr, facts: &Facts) -> Result<Option<Plan>, Denial> {
    let (name, record) = (&ask.identity.name, facts.record.as_ref());
    if record.is_some_and(|record| record.is_retired) {
        return Err(format!("{name} is retired"));
    }
    let plain = |grant| Plan { grant, ..Plan::default() };
    let known = || {
        require(name.to_string() != RESERVED_NAME, "this name is reserved")?;
        match record.map(|record| &record.kind) {
            None => require(ask.identity.kind == IdentityKind::Node, "the cluster has no record of this box"),
            Some(None) => {
                Err(format!("the ConfigMap keylet-fleet/{name} is not a record that keylet can read"))
            }
            Some(Some(kind)) => {
                require(*kind == ask.identity.kind, "this name is of another kind of identity")
            }
        }
    };
    Ok(Some(match &ask.want {
        RequestKind::Stock => return Ok(None),
        RequestKind::Enrolment(_) => enrol(ask, facts)?,
        RequestKind::Recovery(_) => known().and_then(|()| recover(csr, ask, facts))?,
        RequestKind::Registration => known().and_then(|()| register(csr, ask, record))?,
        RequestKind::Renewal => known().map(|()| plain("renewal"))?,
        RequestKind::App => known().map(|()| plain("an app's identity"))?,
        RequestKind::Serving => known().map(|()| plain("a serving certificate"))?,
    }))
}

/// A token is accepted for some seconds after its end, and its CSR may have waited for a day.
fn live_token<'a>(facts: &'a Facts, group: &str) -> Result<&'a Token, Denial> {
    let is_live = |token: &&Token| token.is_valid_at(facts.now) && token.authenticates && token.is_in(group);
    Ok(facts.token.as_ref().filter(is_live).ok_or("the token has expired or has been deleted")?)
}

fn enrol(ask: &ParsedCsr, facts: &Facts) -> Result<Plan, Denial> {
    let (name, key) = (&ask.identity.name, ask.request.pin().to_string());
    let token = live_token(facts, NAMED_GROUP)?;
    let scope = token.scope.as_ref().ok_or("the token does not say whom it enrols")?;
    require(
        scope.names.matches(name) && name.to_string() != RESERVED_NAME,
        "the token is not for this name",
    )?;
    require(scope.kind == ask.identity.kind, &format!("the token is for --identity {}", scope.kind))?;
    let record = match &facts.record {
        None if !facts.usage.is_in_use => {
            Value::map([("token", token.id.as_str().into()), ("enrolledKey", key.into())])
        }
        // The approval or the CSR was lost. Once the box has been heard, its first key is worth nothing.
        Some(record)
            if record.enrolled_key == key
                && record.kind.as_ref() == Some(&scope.kind)
                && record.recovery_key.is_none()
                && !facts.usage.has_used_certificate =>
        {
            Value::default()
        }
        _ if facts.usage.is_kubelet => {
            return Err(format!("the name {name} is in use by a kubelet; choose another"));
        }
        _ => return Err(format!("the name {name} is in use; `keylet fleet forget {name}` frees it")),
    };
    Ok(Plan { grant: "enrolment", record, event: None })
}

fn recover(csr: &Pending, ask: &ParsedCsr, facts: &Facts) -> Result<Plan, Denial> {
    live_token(facts, RECOVERY_GROUP)?;
    let registered = facts.record.as_ref().and_then(|record| Some((record, record.recovery_key.as_ref()?)));
    let (record, recovery_key) = registered.ok_or("this box has registered no recovery key")?;
    check_proof(csr, ask, recovery_key)?;
    let (key, mut changes) = (ask.request.pin().to_string(), Value::default());
    if record.recovered_key != key {
        changes = Value::map([
            ("recoveredKey", key.into()),
            ("recovered", timestamp(facts.now).into()),
            ("recoveries", record.recoveries.saturating_add(1).to_string().into()),
        ]);
    }
    Ok(Plan { grant: "recovery", record: changes, event: Some("Recovered") })
}

fn register(csr: &Pending, ask: &ParsedCsr, record: Option<&Record>) -> Result<Plan, Denial> {
    let key = RecoveryKey::from_spki(&ask.request.key).map_err(|error| error.to_string())?;
    let grant = "a recovery key";
    let event = match record.and_then(|record| record.recovery_key.as_ref()) {
        Some(old) if *old == key => return Ok(Plan { grant, ..Plan::default() }),
        Some(old) => {
            let replacing = |cause| format!("another recovery key is registered, and {cause}");
            check_proof(csr, ask, old).map_err(replacing)?;
            "RecoveryKeyReplaced"
        }
        None => "RecoveryKeyRegistered",
    };
    // It would be from the box that had the name before.
    require(
        record.is_none_or(|record| record.token.is_empty() || record.created <= csr.created),
        "the request is older than this box's enrolment",
    )?;
    Ok(Plan { grant, record: Value::map([("recoveryKey", key.to_string().into())]), event: Some(event) })
}

fn check_proof(csr: &Pending, ask: &ParsedCsr, key: &RecoveryKey) -> Result<(), Denial> {
    let text = csr.proof.as_ref().ok_or("the request has no proof by the recovery key")?;
    let proof = text.parse::<RecoveryProof>().map_err(|error| error.to_string())?;
    let claim = RecoveryClaim { signer: &csr.signer, subject: &ask.request.subject, key: ask.request.pin() };
    require(key.has_signed(claim, &proof), "the proof is not by the recovery key, or not for this request")?;
    require(
        proof.at.abs_diff(csr.created) <= controller::PROOF_SKEW.as_secs(),
        "the proof is for another time",
    )
}
