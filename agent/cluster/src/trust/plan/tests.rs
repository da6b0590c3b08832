//! Table tests of the plan. Each row changes a cluster that is ready to switch from the CA `old` to `new`.

use keylet_core::key_rollout::VerifierState::Ready;
use keylet_kube::problem::Reason;

use super::NextStep::*;
use super::*;

const PUBLISHED_AT: i64 = 1000;

type Change = fn(&mut Observations);

fn pins(list: &str) -> Vec<String> {
    list.split_whitespace().map(str::to_owned).collect()
}

/// One box, `gw`, and one server, `https://api:6443`. Both know both CAs, and have certificates of the old one.
fn cluster(changes: &[Change]) -> Observations {
    let url: ServerUrl = "https://api:6443".parse().unwrap();
    let check_in = CheckIn {
        warnings: Vec::new(),
        endpoints: Vec::new(),
        has_volumes: false,
        at: PUBLISHED_AT,
        every_seconds: 60,
        not_after: 9000,
        renew_at: 8000,
        way_back: false,
        version: "0.2.0".into(),
        trusts: pins("old new"),
        issuer: Some("old".into()),
        other_issuers: Vec::new(),
        recovery_token: None,
        problem: None,
    };
    let mut record = RolloutRecord::default();
    (record.new, record.published_at) = (pins("new"), PUBLISHED_AT);
    let mut cluster = Observations {
        new_cas: pins("new"),
        old_cas: pins("old"),
        record,
        copies_differ: false,
        client_cas: pins("old new"),
        roster: Roster { servers: vec![url.clone()], is_stored: false, lease_hosts: pins("host-1") },
        servers: vec![ObservedServer {
            url,
            error: None,
            verified_by: pins("old"),
            accepts_new_clients: Ready,
        }],
        boxes: vec![ObservedBox { name: "gw".into(), is_node: true, check_in: Some(check_in) }],
        skipped_boxes: Vec::new(),
        unenrolled_warning: None,
        links: Vec::new(),
        link_warnings: Vec::new(),
        now: PUBLISHED_AT,
    };
    changes.iter().for_each(|change| change(&mut cluster));
    cluster
}

fn gw(cluster: &mut Observations) -> &mut CheckIn {
    cluster.boxes[0].check_in.as_mut().unwrap()
}

const COPIES_DIFFER: Change = |it| it.copies_differ = true;
const OLD_REMOVED: Change = |it| it.record.removed = std::mem::take(&mut it.old_cas);
const NEW_REPUBLISHED: Change = |it| it.record.removed = pins("new");
const ROSTER_SHORT: Change = |it| it.roster.lease_hosts = pins("host-1 host-2");
const NO_LEASES: Change = |it| it.roster.lease_hosts.clear();
const ROSTER_STORED: Change = |it| it.roster.is_stored = true;
const NO_CLIENT_CA_LIST: Change = |it| it.client_cas.clear();
const OTHER_CLIENT_CA: Change = |it| it.client_cas = pins("clients");

const SERVER_MOVED: Change = |it| it.servers[0].verified_by = pins("new");
const SERVER_DOWN: Change = |it| it.servers[0].error = Some("connection refused".into());
const SERVER_REFUSES: Change = |it| it.servers[0].accepts_new_clients = Unready;
const SERVER_UNPROVEN: Change = |it| it.servers[0].accepts_new_clients = Unseen;

const NO_BOXES: Change = |it| it.boxes.clear();
const SILENT_SECOND_BOX: Change =
    |it| it.boxes.push(ObservedBox { name: "quiet".into(), is_node: true, check_in: None });
const BOX_MOVED: Change = |it| gw(it).issuer = Some("new".into());
const BOX_HAS_NO_ISSUER: Change = |it| gw(it).issuer = None;
const BOX_HAS_FURTHER_OLD: Change = |it| gw(it).other_issuers = pins("old");
const BOX_TRUSTS_NONE: Change = |it| gw(it).trusts.clear();
const BOX_TRUSTS_OLD: Change = |it| gw(it).trusts = pins("old");
const BOX_TRUSTS_NEW: Change = |it| gw(it).trusts = pins("new");
const BOX_REPORT_OLD: Change = |it| gw(it).at = PUBLISHED_AT - REPORT_SLACK_SECONDS - 1;
const BOX_CLOCK_BEHIND: Change = |it| gw(it).at = PUBLISHED_AT - REPORT_SLACK_SECONDS;

const SERVER_ON_OLD: &str = "server https://api:6443 (its certificate is of the CA that is to go";
const SERVER_REFUSING: &str = "server https://api:6443 (it does not accept clients";
const SERVER_UNREACHABLE: &str = "server https://api:6443 (connection refused";
const BOX_ON_OLD: &str = "box gw (its certificate is of the CA that is to go, as of 1970-01-01T00:16:40Z)";
const BOX_LACKS_NEW: &str = "box gw (it lacks the new CA";
const BOX_NEVER_SEEN: &str = "box quiet (it has never checked in)";
const ROSTER_LACKS_ONE: &str =
    "roster api-servers (it has 1, but 2 servers have identity Leases, on host-1, host-2";

#[test]
fn the_next_step_and_what_blocks_it() {
    // The changes, the step, and the start of each blocker. A step is safe exactly when nothing blocks it.
    let table: &[(&[Change], NextStep, &[&str])] = &[
        (&[COPIES_DIFFER], Publish, &["ConfigMap keylet-trust (its CAs differ"]),
        (&[COPIES_DIFFER, BOX_TRUSTS_OLD], Publish, &[BOX_LACKS_NEW, "ConfigMap keylet-trust"]),
        (&[BOX_TRUSTS_OLD], Distribute, &[BOX_LACKS_NEW]),
        (&[BOX_TRUSTS_NONE], Distribute, &["box gw (it reports no CA"]),
        (&[SILENT_SECOND_BOX], Distribute, &[BOX_NEVER_SEEN]),
        (&[NEW_REPUBLISHED, BOX_REPORT_OLD], Distribute, &["box gw (it has not reported since"]),
        (&[OLD_REMOVED, BOX_TRUSTS_OLD], Distribute, &[BOX_LACKS_NEW]),
        (&[SERVER_REFUSES], Accept, &[SERVER_REFUSING]),
        (&[SERVER_REFUSES, BOX_MOVED], Accept, &[SERVER_REFUSING]),
        (&[SERVER_REFUSES, BOX_HAS_NO_ISSUER, NO_CLIENT_CA_LIST], Accept, &[SERVER_REFUSING]),
        (&[SERVER_REFUSES, BOX_HAS_NO_ISSUER], Accept, &[SERVER_REFUSING]),
        (&[SERVER_REFUSES, OTHER_CLIENT_CA], Accept, &[SERVER_REFUSING]),
        (&[SERVER_UNPROVEN], Accept, &["server https://api:6443 (nothing shows"]),
        (&[SERVER_DOWN], Accept, &[SERVER_UNREACHABLE]),
        (&[ROSTER_SHORT], Accept, &[ROSTER_LACKS_ONE]),
        (&[NO_LEASES], Accept, &["roster api-servers (no identity Lease"]),
        (&[], Switch, &[]),
        (&[NO_BOXES], Switch, &[]),
        (&[NO_LEASES, ROSTER_STORED], Switch, &[]),
        (&[BOX_REPORT_OLD], Switch, &[]),
        (&[NEW_REPUBLISHED, BOX_CLOCK_BEHIND], Switch, &[]),
        (&[SERVER_REFUSES, OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER], Switch, &[]),
        (&[SERVER_MOVED], Migrate, &[BOX_ON_OLD]),
        (&[BOX_MOVED], Migrate, &[SERVER_ON_OLD]),
        (&[BOX_MOVED, SERVER_UNPROVEN], Migrate, &[SERVER_ON_OLD]),
        (&[BOX_MOVED, SERVER_MOVED, SERVER_DOWN], Migrate, &[SERVER_UNREACHABLE]),
        (&[BOX_MOVED, SERVER_MOVED, ROSTER_SHORT], Migrate, &[ROSTER_LACKS_ONE]),
        (&[BOX_MOVED, SERVER_MOVED, BOX_HAS_FURTHER_OLD], Migrate, &["box gw (a further certificate"]),
        (&[SERVER_MOVED, BOX_HAS_NO_ISSUER, BOX_TRUSTS_NEW], Migrate, &["box gw (it cannot tell who issued"]),
        (&[BOX_MOVED, SERVER_MOVED], Remove, &[]),
        (&[BOX_MOVED, SERVER_MOVED, SERVER_UNPROVEN], Remove, &[]),
        (&[SERVER_MOVED, BOX_HAS_NO_ISSUER], Remove, &[]),
        (&[SERVER_MOVED, SERVER_REFUSES, OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER, BOX_TRUSTS_NEW], Remove, &[]),
        (&[OLD_REMOVED], Forget, &["box gw (it trusts a removed CA"]),
        (&[OLD_REMOVED, BOX_TRUSTS_NEW], Done, &[]),
        (&[OLD_REMOVED, NEW_REPUBLISHED, BOX_TRUSTS_NEW], Done, &[]),
    ];
    for (row, (changes, step, blockers)) in table.iter().enumerate() {
        let verdict = cluster(changes).plan().verdict;
        let found: Vec<_> = verdict.waiting_for.iter().map(ToString::to_string).collect();
        assert_eq!((verdict.step, verdict.safe), (*step, blockers.is_empty()), "row {row}: {found:?}");
        assert_eq!(found.len(), blockers.len(), "row {row}: {found:?}");
        assert!(found.iter().zip(*blockers).all(|(it, start)| it.starts_with(start)), "row {row}: {found:?}");
    }
}

#[test]
fn what_may_switch_to_the_new_ca() {
    // The changes, and whether the serving certificates and the signer may switch.
    let table: &[(&[Change], bool, bool)] = &[
        (&[], true, true),
        (&[SERVER_REFUSES], true, false),
        (&[SERVER_UNPROVEN], true, false),
        (&[ROSTER_SHORT], true, false),
        (&[BOX_TRUSTS_OLD], false, false),
        (&[COPIES_DIFFER], false, false),
        (&[OLD_REMOVED], false, false),
    ];
    for (row, (changes, serving, signer)) in table.iter().enumerate() {
        let plan = cluster(changes).plan();
        assert_eq!((plan.may_switch_serving, plan.may_switch_signer), (*serving, *signer), "row {row}");
    }
}

#[test]
fn the_advice_leaves_out_a_signer_that_has_its_own_ca() {
    let table: &[(&[Change], &str)] = &[
        (&[], "switch the serving certificates and the signer"),
        (
            &[OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER],
            "switch the serving certificates to the new CA; leave the signer",
        ),
        (&[SERVER_MOVED], "finish switching servers and signer"),
        (&[OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER, SERVER_MOVED, ROSTER_SHORT], "finish switching the serving"),
        (&[BOX_MOVED, SERVER_MOVED], "nothing depends on the old CA: `keylet trust remove old`"),
    ];
    for (changes, start) in table {
        let advice = cluster(changes).plan().verdict.advice;
        assert!(advice.starts_with(start), "{advice}");
    }
}

#[test]
fn a_removal_is_refused_in_the_name_of_whatever_needs_the_ca() {
    // The changes, the CA to remove, and each blocker that the refusal names.
    let table: &[(&[Change], &str, &[&str])] = &[
        (&[BOX_MOVED, SERVER_MOVED], "old", &[]),
        (&[], "old", &[SERVER_ON_OLD, BOX_ON_OLD]),
        (&[BOX_MOVED, SERVER_MOVED, SERVER_REFUSES], "old", &[SERVER_REFUSING]),
        (&[BOX_MOVED, SERVER_MOVED, SILENT_SECOND_BOX], "old", &[BOX_NEVER_SEEN]),
        (&[SERVER_MOVED, BOX_HAS_NO_ISSUER, BOX_TRUSTS_OLD], "old", &["box gw (it lacks the CA of a server"]),
        // A rollout that is given up needs no server to accept the new CA.
        (&[SERVER_REFUSES], "new", &[]),
        (&[BOX_MOVED], "new", &[BOX_ON_OLD]),
    ];
    for (row, (changes, pin, blockers)) in table.iter().enumerate() {
        let refusal = cluster(changes).check_removal(pin).err();
        assert_eq!(refusal.is_none(), blockers.is_empty(), "row {row}: {refusal:?}");
        if let Some(Problem { reason, message, .. }) = refusal {
            assert_eq!(reason, Reason::NotSafe);
            assert!(message.starts_with(&format!("{pin} may still be needed: ")), "{message}");
            assert_eq!(message.matches('(').count(), blockers.len(), "{message}");
            assert!(blockers.iter().all(|blocker| message.contains(blocker)), "{message}");
        }
    }
}

#[test]
fn a_silent_box_is_waited_for_unless_it_can_come_back_by_a_link() {
    const OFF: Change = |it| it.now += 123;
    const LINKED: Change = |it| it.links.push(LinkPath { from: "old".into(), to: "new".into() });
    const LINKED_FROM_OTHER: Change = |it| it.links.push(LinkPath { from: "other".into(), to: "new".into() });
    const RECOVERS: Change = |it| gw(it).recovery_token = Some("abcdef".into());
    const HAS_TOKEN: Change = |it| gw(it).way_back = true;
    const RELEASE_0_1: Change = |it| gw(it).version = "0.1.0".into();
    // The changes to a cluster whose box trusts only the old CA, the step, and what is said of the box.
    let table: &[(&[Change], NextStep, Option<&str>)] = &[
        (&[OFF, LINKED, RECOVERS], Switch, Some("can come back by a link")),
        (&[OFF, LINKED, RECOVERS, SERVER_MOVED], Remove, Some("can come back by a link")),
        (&[OFF, LINKED, RECOVERS, OLD_REMOVED], Done, Some("can come back by a link")),
        (&[OFF, LINKED, OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER], Switch, Some("can come back by a link")),
        (&[LINKED, RECOVERS], Distribute, None),
        (&[OFF, RECOVERS], Distribute, Some("no link")),
        (&[OFF, LINKED_FROM_OTHER, RECOVERS], Distribute, Some("no link")),
        (&[OFF, LINKED, RECOVERS, RELEASE_0_1], Distribute, Some("older than 0.2")),
        (&[OFF, LINKED, RECOVERS, NEW_REPUBLISHED], Distribute, Some("withdrawn once")),
        (&[OFF, LINKED, HAS_TOKEN], Distribute, Some("once its token has ended")),
        (&[OFF, LINKED], Distribute, Some("no recovery or token")),
    ];
    for (row, (changes, step, said)) in table.iter().enumerate() {
        let cluster = cluster(&[&[BOX_TRUSTS_OLD], *changes].concat());
        let (verdict, silent) = (cluster.plan().verdict, cluster.silent_boxes().pop());
        assert_eq!((verdict.step, verdict.safe), (*step, *step != Distribute), "row {row}");
        assert_eq!(silent.as_ref().map(|it| it.returns_by_link), said.map(|_| verdict.safe), "row {row}");
        assert!(silent.zip(*said).is_none_or(|(it, said)| it.reason.contains(said)), "row {row}");
    }
    // A link to the new CA is no help where that CA is to go.
    assert!(cluster(&[BOX_TRUSTS_NEW, BOX_MOVED, OFF, LINKED, RECOVERS]).check_removal("new").is_err());
}

#[test]
fn boxes_are_not_said_to_be_late_where_no_published_ca_verifies_a_server() {
    let advice = |changes: &[Change]| cluster(changes).plan().verdict.advice;
    assert!(advice(&[BOX_TRUSTS_OLD]).starts_with("wait for these boxes"));
    assert!(advice(&[BOX_TRUSTS_OLD, |it| it.servers[0].verified_by.clear()]).contains("keylet trust add"));
}

#[test]
fn the_advice_before_the_switch_names_outside_verifiers() {
    for changes in [&[SERVER_REFUSES][..], &[], &[OTHER_CLIENT_CA, BOX_HAS_NO_ISSUER]] {
        assert!(cluster(changes).plan().verdict.advice.contains("broker"));
    }
}
