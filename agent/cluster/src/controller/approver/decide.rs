//! The approver's second step: whether a [`ParsedCsr`] is approved, given what the cluster knows of its name.

use keylet_core::limits::controller;
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::pki::{EndorsementKey, KeyPin, RecoveryClaim, RecoveryKey, RecoveryProof, TokenRole};

use super::denial::{Denial, require};
use super::parsed_csr::{ParsedCsr, RequestKind};
use crate::api::csr::PendingCsr;
use crate::api::record::{Entry, RESERVED_NAME, Record, RecordUpdate};
use crate::api::token::Token;
use crate::fleet::NameUsage;

/// What the cluster holds that bears on one CSR. It is read from the server for that CSR, never from a cache.
pub struct ClusterState {
    /// The token that sent an enrolment or a recovery, if it still exists.
    pub token: Option<Token>,
    /// The Node and the Leases under the box's name. They are read only for an enrolment.
    pub usage: NameUsage,
    pub record: Option<Record>,
    /// The endorsement key of the TPM that has answered this CSR's challenge.
    pub proven_ek: Option<KeyPin>,
    /// The longest certificate that the cluster allows, in seconds.
    pub max_lifetime: Option<u32>,
    /// Unix seconds.
    pub now: i64,
}

/// What is done with a CSR that is not denied.
#[derive(Debug, PartialEq, Eq)]
pub enum Verdict {
    Approve(Approval),
    /// It stays pending until its name is on the inventory.
    AwaitListing,
    /// It would be approved if its key were in the TPM with this endorsement key. That is to be challenged.
    Challenge(EndorsementKey),
    /// It stays pending until its challenge is answered.
    AwaitAnswer,
    /// It is for another approver.
    LeavePending,
}

/// A decision to approve, with what is to be written before the approval. Writing that twice is harmless.
#[derive(Debug, PartialEq, Eq)]
pub struct Approval {
    /// What is approved, in a few words, for the condition's message.
    pub summary: &'static str,
    pub record_update: Option<RecordUpdate>,
    /// The reason of an Event to record.
    pub event: Option<&'static str>,
}

impl Approval {
    fn new(summary: &'static str) -> Self {
        Self { summary, record_update: None, event: None }
    }
}

/// Decides on a CSR.
///
/// A serving certificate must then also pass [`super::serving::needs_claim`] for each of its names.
pub fn decide(csr: &PendingCsr, parsed: &ParsedCsr, state: &ClusterState) -> Result<Verdict, Denial> {
    let record = state.record.as_ref();
    if record.is_some_and(|record| record.is_retired) {
        return Err(Denial::Retired(parsed.identity.name.clone()));
    }
    require(
        csr.challenge_ends.is_none_or(|end| state.now < end && record.is_some()),
        Denial::ChallengeEnded,
    )?;
    let enrolled = check_enrolled(&parsed.identity, record);
    let mut approval = match &parsed.kind {
        RequestKind::StockNodeClient => return Ok(Verdict::LeavePending),
        RequestKind::Enrolment { .. } => match enrol(parsed, state)? {
            Some(approval) => Ok(approval),
            None => return Ok(Verdict::AwaitListing),
        },
        RequestKind::Recovery { .. } => enrolled.and_then(|()| recover(csr, parsed, state)),
        // The box has shown its certificate. It is not taken back unasked, since the lost record may have retired it.
        _ if enrolled == Err(Denial::NoRecord) => return Ok(Verdict::AwaitListing),
        RequestKind::RecoveryKeyRegistration => {
            enrolled.and_then(|()| register_recovery_key(csr, parsed, record))
        }
        RequestKind::Renewal => enrolled.map(|()| Approval::new("renewal")),
        RequestKind::App => enrolled.map(|()| Approval::new("an app's identity")),
        RequestKind::Serving => enrolled.map(|()| Approval::new("a serving certificate")),
    }?;
    if let Some(limit) = state.max_lifetime.filter(|_| parsed.kind.has_limited_lifetime()) {
        require(csr.expiration_seconds.is_some_and(|asked| asked <= limit), Denial::LifetimeTooLong(limit))?;
    }
    let is_bound_node =
        parsed.identity.kind == IdentityKind::Node && record.is_some_and(|it| it.ek.is_some());
    require(!is_bound_node, Denial::TpmForNode(parsed.identity.name.clone()))?;
    if let Some(record) = record.filter(|_| parsed.kind.is_for_own_key())
        && let Some(ek) = record.ek
    {
        if let Some(verdict) = missing_tpm_proof(csr, parsed, ek, state.proven_ek)? {
            return Ok(verdict);
        }
        if !record.is_ek_proven && parsed.kind != RequestKind::RecoveryKeyRegistration {
            approval.record_update =
                Some(approval.record_update.unwrap_or_default().and(Entry::ProvenEk, ek));
        }
    }
    if record.is_some_and(|record| record.awaits_enrolment) {
        // The box may have a certificate already, as when the inventory was restored. Its first key is then unknown.
        let mut update =
            approval.record_update.unwrap_or_default().and(Entry::Identity, &parsed.identity.kind);
        update.entries.entry(Entry::EnrolledKey).or_default();
        approval.record_update = Some(update);
    }
    Ok(Verdict::Approve(approval))
}

/// The endorsement key that `answer` proves to hold the key of the `challenged` CSR, if it is the right answer.
pub fn proven_ek(challenged: &PendingCsr, answer: &PendingCsr) -> Option<KeyPin> {
    let challenge = challenged.challenge.as_ref()?;
    challenge.is_answered_by(answer.answer?).then_some(challenge.ek)
}

/// Checks that the record is of this kind of identity. A node that joined with a stock token has none.
fn check_enrolled(identity: &Identity, record: Option<&Record>) -> Result<(), Denial> {
    require(identity.name.to_string() != RESERVED_NAME, Denial::ReservedName)?;
    let Some(record) = record else { return require(identity.kind == IdentityKind::Node, Denial::NoRecord) };
    require(!record.is_unreadable(), Denial::UnreadableRecord(identity.name.clone()))?;
    require(record.kind.as_ref().is_none_or(|kind| *kind == identity.kind), Denial::OtherKind)
}

/// The token is checked again: the API server accepts one for some seconds after its expiry, and a CSR may
/// have waited for a day.
fn valid_token(state: &ClusterState, role: TokenRole) -> Result<&Token, Denial> {
    let is_valid =
        |token: &&Token| token.is_valid_at(state.now) && token.authenticates && token.has_role(role);
    state.token.as_ref().filter(is_valid).ok_or(Denial::TokenNotValid)
}

/// `None` if the name must first be put on the inventory.
fn enrol(parsed: &ParsedCsr, state: &ClusterState) -> Result<Option<Approval>, Denial> {
    let (name, key) = (&parsed.identity.name, parsed.request.pin().to_string());
    let token = valid_token(state, TokenRole::Named)?;
    let scope = token.scope.as_ref().ok_or(Denial::TokenWithoutScope)?;
    require(scope.names.matches(name) && name.to_string() != RESERVED_NAME, Denial::TokenForOtherName)?;
    require(scope.kind == parsed.identity.kind, Denial::TokenForOtherKind(scope.kind.clone()))?;
    let enrolled = RecordUpdate::of(Entry::Token, &token.id).and(Entry::EnrolledKey, &key);
    // A name that is bound to a TPM is that TPM's, however often its card is replaced.
    if let Some(record) = &state.record
        && record.ek.is_some()
        && record.kind.as_ref() == Some(&scope.kind)
        && !record.awaits_enrolment
    {
        let record_update = (record.enrolled_key != key).then_some(enrolled);
        return Ok(Some(Approval { summary: "enrolment", record_update, event: Some("Reenrolled") }));
    }
    let record_update = match &state.record {
        None if scope.is_listed_only => return Ok(None),
        None if !state.usage.is_in_use => Some(enrolled),
        Some(record) if record.awaits_enrolment && !state.usage.is_in_use => match &record.kind {
            Some(kind) if *kind != scope.kind => return Err(Denial::ListedAsOtherKind(kind.clone())),
            _ => Some(enrolled),
        },
        // The same key may ask again, since the approval or the CSR may have been lost. That ends once the
        // box has used a certificate, so that a copy of its first key is worth nothing later.
        Some(record)
            if record.enrolled_key == key
                && record.kind.as_ref() == Some(&scope.kind)
                && record.recovery_key.is_none()
                && !state.usage.has_used_certificate =>
        {
            None
        }
        _ if state.usage.is_kubelet => return Err(Denial::NameOfKubelet(name.clone())),
        _ => return Err(Denial::NameInUse(name.clone())),
    };
    Ok(Some(Approval { record_update, ..Approval::new("enrolment") }))
}

fn recover(csr: &PendingCsr, parsed: &ParsedCsr, state: &ClusterState) -> Result<Approval, Denial> {
    valid_token(state, TokenRole::Recovery)?;
    let record = state.record.as_ref().ok_or(Denial::NoRecoveryKey)?;
    // An endorsement key stands in for the recovery key, which a cleared TPM has lost. The record must name the kind
    // of identity then, since this token does not, and the request could be for any user.
    if record.ek.is_none() || record.kind.is_none() {
        check_proof(csr, parsed, record.recovery_key.as_ref().ok_or(Denial::NoRecoveryKey)?)?;
    }
    let key = parsed.request.pin().to_string();
    let record_update = (record.recovered_key != key).then(|| {
        RecordUpdate::of(Entry::RecoveredKey, key)
            .and(Entry::Recovered, timestamp(state.now))
            .and(Entry::Recoveries, record.recoveries.saturating_add(1))
    });
    Ok(Approval { summary: "recovery", record_update, event: Some("Recovered") })
}

fn register_recovery_key(
    csr: &PendingCsr,
    parsed: &ParsedCsr,
    record: Option<&Record>,
) -> Result<Approval, Denial> {
    let key = RecoveryKey::from_spki(&parsed.request.key)?;
    let summary = "a recovery key";
    let event = match record.and_then(|record| record.recovery_key.as_ref()) {
        Some(old) if *old == key => return Ok(Approval::new(summary)),
        Some(_) if record.is_some_and(|record| record.ek.is_some()) => "RecoveryKeyReplaced",
        Some(old) => {
            check_proof(csr, parsed, old).map_err(|cause| Denial::OtherRecoveryKey(cause.into()))?;
            "RecoveryKeyReplaced"
        }
        None => "RecoveryKeyRegistered",
    };
    // A request from before the enrolment comes from the box that had the name before.
    require(
        record.is_none_or(|record| record.token.is_empty() || record.created <= csr.created),
        Denial::OlderThanEnrolment,
    )?;
    let record_update = Some(RecordUpdate::of(Entry::RecoveryKey, key));
    Ok(Approval { summary, record_update, event: Some(event) })
}

/// What is to happen to a CSR whose key must be in the TPM with `ek`. `None` once that is `proven`.
fn missing_tpm_proof(
    csr: &PendingCsr,
    parsed: &ParsedCsr,
    ek: KeyPin,
    proven: Option<KeyPin>,
) -> Result<Option<Verdict>, Denial> {
    let name = || parsed.identity.name.clone();
    if let Some(challenge) = &csr.challenge {
        require(challenge.ek == ek, Denial::ChallengeEnded)?;
        return Ok((proven != Some(ek)).then_some(Verdict::AwaitAnswer));
    }
    require(!csr.endorsement_keys.is_empty(), Denial::NoTpm(name()))?;
    let listed = csr.endorsement_keys.iter().find(|offered| offered.pin() == ek);
    Ok(Some(Verdict::Challenge(listed.ok_or_else(|| Denial::OtherTpm(name()))?.clone())))
}

/// Checks that the CSR carries a recent proof, signed by `key`, for this very request.
fn check_proof(csr: &PendingCsr, parsed: &ParsedCsr, key: &RecoveryKey) -> Result<(), Denial> {
    let proof: RecoveryProof = csr.proof.as_ref().ok_or(Denial::NoProof)?.parse()?;
    let claim =
        RecoveryClaim { signer: &csr.signer, subject: &parsed.request.subject, key: parsed.request.pin() };
    require(key.has_signed(claim, &proof), Denial::WrongProof)?;
    require(proof.at.abs_diff(csr.created) <= controller::PROOF_SKEW.as_secs(), Denial::ProofForOtherTime)
}
