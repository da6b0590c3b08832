//! The decisions on recovery, and on registering its key.

use super::*;

#[test]
fn recovery() {
    let recovered = |count: &str| {
        let update = RecordUpdate::of(Entry::RecoveredKey, KEY.pin())
            .and(Entry::Recovered, timestamp(NOW))
            .and(Entry::Recoveries, count);
        recorded("recovery", update, Some("Recovered"))
    };
    check(
        Case::recovery,
        &[
            ("the first", |_| {}, recovered("1")),
            ("the third", |c| c.record().recoveries = 2, recovered("3")),
            (
                "the same key again",
                |c| c.record().recovered_key = KEY.pin().to_string(),
                Ok(Verdict::Approve(Approval {
                    summary: "recovery",
                    record_update: None,
                    event: Some("Recovered"),
                })),
            ),
            ("a deleted token", |c| c.state.token = None, Err(TokenNotValid)),
            ("a token that left the group", |c| c.token().groups = NAMED_GROUP.into(), Err(TokenNotValid)),
            ("no record", |c| c.state.record = None, Err(NoRecord)),
            ("a record of another kind", |c| c.record().kind = Some(component()), Err(OtherKind)),
            ("no registered key", |c| c.record().recovery_key = None, Err(NoRecoveryKey)),
            ("no proof", |c| c.csr.proof = None, Err(NoProof)),
            ("a malformed proof", |c| c.csr.proof = Some("v1".into()), Err(Recovery(RecoveryError::Proof))),
            ("a proof by another key", |c| c.prove(&KEY, NOW), Err(WrongProof)),
            ("a proof for another box", |c| c.ask_for_device("gw-2"), Err(WrongProof)),
            ("the oldest proof", |c| c.prove(&RECOVERY_KEY, NOW - SKEW), recovered("1")),
            ("an older proof", |c| c.prove(&RECOVERY_KEY, NOW - SKEW - 1), Err(ProofForOtherTime)),
            ("a proof from the future", |c| c.prove(&RECOVERY_KEY, NOW + SKEW + 1), Err(ProofForOtherTime)),
        ],
    );
}

#[test]
fn recovery_key_registration() {
    let registered = |event| {
        let update = RecordUpdate::of(Entry::RecoveryKey, RecoveryKey::of(&KEY).unwrap());
        recorded("a recovery key", update, Some(event))
    };
    let occupied = |cause: Denial| Err(OtherRecoveryKey(cause.into()));
    check(
        Case::registration,
        &[
            ("the first key", |_| {}, registered("RecoveryKeyRegistered")),
            ("the same key again", |c| c.register(&KEY), approved("a recovery key")),
            ("from before the enrolment", |c| c.csr.created = NOW - 1, Err(OlderThanEnrolment)),
            (
                "from before a record that no enrolment made",
                |c| {
                    c.csr.created = NOW - 1;
                    c.record().token.clear();
                },
                registered("RecoveryKeyRegistered"),
            ),
            ("no record", |c| c.state.record = None, Ok(Verdict::AwaitListing)),
            ("for another box", |c| c.ask_for_device("gw-2"), Err(SubjectIsNotOwn)),
            ("the recovery token asks", |c| c.send_with_token(RECOVERY_GROUP), Err(WrongSigner)),
            ("a person asks", |c| c.send_as("alice", "admins"), Err(RequesterIsNoBox)),
        ],
    );
    check(
        Case::key_replacement,
        &[
            ("with a proof by the old key", |_| {}, registered("RecoveryKeyReplaced")),
            ("no proof", |c| c.csr.proof = None, occupied(NoProof)),
            ("a proof by the new key", |c| c.prove(&KEY, NOW), occupied(WrongProof)),
            ("the proof of a recovery", |c| c.csr.proof = Case::recovery().csr.proof, occupied(WrongProof)),
            ("an old proof", |c| c.prove(&RECOVERY_KEY, NOW - SKEW - 1), occupied(ProofForOtherTime)),
        ],
    );
}
