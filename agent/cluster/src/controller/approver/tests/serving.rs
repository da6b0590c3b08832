//! The decisions on serving certificates.

use super::*;

#[test]
fn serving() {
    check(
        Case::serving,
        &[
            ("its own name and an allowed address", |_| {}, approved("a serving certificate")),
            ("no serving policy", |c| c.policy = ApprovalPolicy::default(), LEFT_PENDING),
            ("a person asks", |c| c.send_as("alice", "admins"), LEFT_PENDING),
            ("client usage", |c| c.csr.usages.push("client auth".into()), Err(WrongUsages("server auth"))),
            ("no names", |c| c.spec.alt_names = Default::default(), Err(AltNameCount)),
            (
                "too many names",
                |c| c.spec.alt_names.addresses = vec![[10, 8, 0, 1].into(); limits::ALT_NAMES],
                Err(AltNameCount),
            ),
            (
                "another box's name",
                |c| c.spec.alt_names.dns.push("gw-2.edge.example".into()),
                Err(DnsNameNotAllowed("gw-2.edge.example".into())),
            ),
            (
                "an address outside the ranges",
                |c| c.spec.alt_names.addresses.push([10, 9, 0, 1].into()),
                Err(AddressNotAllowed([10, 9, 0, 1].into())),
            ),
            (
                "a device asks",
                |c| {
                    c.send_as("keylet:device:gw-1", Identity::DEVICES);
                    c.ask_for_device("gw-1");
                },
                Err(WrongSigner),
            ),
            ("a device's record", |c| c.record().kind = Some(IdentityKind::Device), Err(OtherKind)),
        ],
    );
}

#[test]
fn a_serving_name_must_be_free_or_the_requesters_own() {
    let (name, gw2) = (|| "10.8.0.1".to_owned(), || "gw-2".parse().unwrap());
    let claim = |holder: &str| NameUser::Claim { holder: holder.into(), config_map: "serving-1".into() };
    for (user, expected) in [
        (NameUser::Nobody, Ok(())),
        (claim("gw-1"), Ok(())),
        (
            NameUser::Certificate { holder: "gw-2".into(), until: NOW, config_map: "serving-1".into() },
            Err(NameStillCertified {
                name: name(),
                holder: "gw-2".into(),
                until: timestamp(NOW),
                config_map: "serving-1".into(),
            }),
        ),
        (
            claim("gw-2"),
            Err(NameClaimed { name: name(), holder: "gw-2".into(), config_map: "serving-1".into() }),
        ),
        (NameUser::ApiServer, Err(NameOfApiServer(name()))),
        (NameUser::OtherBox(gw2()), Err(NameOfOtherBox { name: name(), owner: gw2() })),
    ] {
        assert_eq!(check_free(&gw1(), &name(), user), expected);
    }
}
