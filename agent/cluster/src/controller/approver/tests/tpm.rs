//! The rules for a name that is bound to a TPM.

use base64::prelude::{BASE64_STANDARD, Engine};
use keylet_kube::pki::{EndorsementKey, KeyPin, TpmAnswer};

use super::super::{challenge, decide};
use super::*;

/// Any key on P-256 will do for an endorsement key.
fn ek_of(key: &PrivateKey) -> EndorsementKey {
    EndorsementKey::from_annotation(&BASE64_STANDARD.encode(key.spki())).unwrap()
}

fn ek() -> EndorsementKey {
    ek_of(&RECOVERY_KEY)
}

impl Case {
    /// The name is bound to the TPM with [`ek`], which the CSR offers after another.
    fn bound(mut self) -> Self {
        (self.record().ek, self.record().is_ek_proven) = (Some(ek().pin()), true);
        self.csr.endorsement_keys = vec![ek_of(&KEY), ek()];
        self
    }

    fn answered(self) -> Self {
        let mut case = self.bound();
        case.csr.challenge = Some(challenge::make(&ek(), &KEY.spki()).unwrap());
        (case.csr.challenge_ends, case.state.proven_ek) = (Some(NOW + 1), Some(ek().pin()));
        case
    }

    /// A box in service enrols again, with another key.
    fn blank_card() -> Self {
        let mut case = Self::repeated_enrolment();
        case.register(&RECOVERY_KEY);
        (case.record().enrolled_key, case.state.usage.has_used_certificate) = ("sha256:00".into(), true);
        case
    }
}

#[test]
fn every_request_for_the_boxs_own_key_is_challenged_and_needs_no_recovery_key() {
    let starts: [fn() -> Case; 5] =
        [Case::device_renewal, Case::blank_card, Case::recovery, Case::registration, Case::key_replacement];
    for start in starts {
        let decide = |prepare: fn(Case) -> Case, change: fn(&mut Case)| {
            let mut case = prepare(start());
            case.csr.proof = None;
            change(&mut case);
            case.decide()
        };
        assert_eq!(decide(Case::bound, |_| {}), Ok(Verdict::Challenge(ek())));
        assert_eq!(decide(Case::bound, |it| it.csr.endorsement_keys.clear()), Err(NoTpm(gw1())));
        assert_eq!(decide(Case::bound, |it| it.csr.endorsement_keys.truncate(1)), Err(OtherTpm(gw1())));
        assert_eq!(decide(Case::answered, |it| it.state.proven_ek = None), Ok(Verdict::AwaitAnswer));
        assert!(matches!(decide(Case::answered, |_| {}), Ok(Verdict::Approve(_))));
    }
}

#[test]
fn an_answer_counts_only_while_all_else_holds() {
    check(
        || Case::blank_card().answered(),
        &[
            ("too late", |it| it.state.now += 1, Err(ChallengeEnded)),
            ("retired since", |it| it.record().is_retired = true, Err(Retired(gw1()))),
            ("forgotten since", |it| it.state.record = None, Err(ChallengeEnded)),
            (
                "bound anew since",
                |it| it.record().ek = Some(KeyPin::of_public_key(b"new")),
                Err(ChallengeEnded),
            ),
            ("its token deleted", |it| it.state.token = None, Err(TokenNotValid)),
            ("of another kind", |it| it.record().kind = Some(IdentityKind::Node), Err(NameInUse(gw1()))),
        ],
    );
}

#[test]
fn the_first_proof_is_recorded_an_app_needs_none_and_a_node_can_give_none() {
    let record_update = Some(RecordUpdate::of(Entry::ProvenEk, ek().pin()));
    let approval = Approval { summary: "renewal", record_update, event: None };
    check(
        || Case::device_renewal().answered(),
        &[("unproven", |it| it.record().is_ek_proven = false, Ok(Verdict::Approve(approval)))],
    );
    let (mut app, Case { spec, policy, .. }) = (Case::device_renewal().bound(), Case::app());
    (app.spec, app.policy) = (spec, policy);
    assert!(matches!(app.decide(), Ok(Verdict::Approve(_))));
    for of_node in [Case::app(), Case::serving()] {
        assert_eq!(of_node.bound().decide(), Err(TpmForNode(gw1())));
    }
    let mut node = Case::node_renewal().bound();
    node.send_with_token(RECOVERY_GROUP);
    assert_eq!(node.decide(), Err(TpmForNode(gw1())));
}

#[test]
fn the_recovery_token_and_a_tpm_cannot_choose_the_kind_of_identity() {
    let mut case = Case::recovery().answered();
    *case.record() = Record { ek: Some(ek().pin()), awaits_enrolment: true, ..Record::default() };
    assert_eq!(case.decide(), Err(NoRecoveryKey));
}

#[test]
fn only_the_secret_answers_a_challenge() {
    let (mut challenged, secret) = (Case::device_renewal().answered().csr, TpmAnswer([7; 16]));
    let answer = |answer| PendingCsr { answer, ..PendingCsr::default() };
    assert_eq!(decide::proven_ek(&challenged, &answer(Some(secret))), None);
    challenged.challenge.as_mut().unwrap().digest = keylet_kube::pki::sha256(&secret.0);
    assert_eq!(decide::proven_ek(&challenged, &answer(Some(secret))), Some(ek().pin()));
    assert_eq!(decide::proven_ek(&challenged, &answer(None)), None);
    assert_eq!(decide::proven_ek(&PendingCsr::default(), &answer(Some(secret))), None);
}

#[test]
fn a_point_that_is_not_on_its_curve_gets_no_challenge() {
    let mut spki = KEY.spki();
    *spki.last_mut().unwrap() ^= 1;
    let ek = EndorsementKey::from_annotation(&BASE64_STANDARD.encode(spki)).unwrap();
    assert_eq!(challenge::make(&ek, &KEY.spki()), Err(UnusableEndorsementKey));
    assert_eq!(challenge::make(&ek, b"no key"), Err(KeyNotOfTpm));
}
