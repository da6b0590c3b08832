//! The rules for the inventory, and for the cluster's limit on lifetimes.

use super::*;

impl Case {
    /// `gw-1` is on the inventory with no identity, and asks with a listed-only token.
    fn listed() -> Self {
        let mut case = Self::enrolment();
        case.token().scope.as_mut().unwrap().is_listed_only = true;
        case.state.record = Some(Record { awaits_enrolment: true, ..Record::default() });
        case
    }
}

#[test]
fn a_listed_name_enrols_once_and_any_other_waits() {
    let enrolled = || {
        let update = RecordUpdate::of(Entry::Token, TOKEN_ID).and(Entry::EnrolledKey, KEY.pin());
        recorded("enrolment", update.and(Entry::Identity, "device"), None)
    };
    let is_node = |it: &mut Case| it.record().kind = Some(IdentityKind::Node);
    check(
        Case::listed,
        &[
            ("listed", |_| {}, enrolled()),
            ("listed as a device", |it| it.record().kind = Some(IdentityKind::Device), enrolled()),
            ("any --for token", |it| it.token().scope.as_mut().unwrap().is_listed_only = false, enrolled()),
            ("listed as a node", is_node, Err(ListedAsOtherKind(IdentityKind::Node))),
            ("not listed", |it| it.state.record = None, Ok(Verdict::AwaitListing)),
            ("enrolled before", |it| it.record().awaits_enrolment = false, Err(NameInUse(gw1()))),
            ("a node has the name", |it| it.state.usage.is_in_use = true, Err(NameInUse(gw1()))),
            ("retired", |it| it.record().is_retired = true, Err(Retired(gw1()))),
            ("outside the pattern", |it| it.ask_for_device("other"), Err(TokenForOtherName)),
            (
                "no token waits once it has ended",
                |it| (it.state.record, it.state.token) = (None, None),
                Err(TokenNotValid),
            ),
        ],
    );
}

#[test]
fn a_box_in_service_takes_its_restored_record() {
    let restored = || {
        let mut case = Case::device_renewal();
        case.record().awaits_enrolment = true;
        case
    };
    let taken =
        || recorded("renewal", RecordUpdate::of(Entry::Identity, "device").and(Entry::EnrolledKey, ""), None);
    check(
        restored,
        &[
            ("as listed", |_| {}, taken()),
            ("with no identity", |it| it.record().kind = None, taken()),
            ("as another", |it| it.record().kind = Some(IdentityKind::Node), Err(OtherKind)),
        ],
    );
}

#[test]
fn the_limit_applies_to_every_client_certificate() {
    let decide = |start: fn() -> Case, asked| {
        let mut case = start();
        (case.state.max_lifetime, case.csr.expiration_seconds) = (Some(3600), asked);
        case.decide().map(|verdict| matches!(verdict, Verdict::Approve(_)))
    };
    for start in [
        Case::enrolment,
        Case::repeated_enrolment,
        Case::listed,
        Case::device_renewal,
        Case::app,
        Case::recovery,
    ] {
        let denied = || Err(LifetimeTooLong(3600));
        let decisions = [Some(600), Some(3600), Some(3601), None].map(|asked| decide(start, asked));
        assert_eq!(decisions, [Ok(true), Ok(true), denied(), denied()]);
    }
    for start in [Case::registration, Case::serving] {
        assert_eq!(decide(start, None), Ok(true));
    }
}
