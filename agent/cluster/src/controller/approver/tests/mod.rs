//! Table tests of the approver's rules, without a cluster.
//!
//! Each table starts from a CSR that is approved. A row changes it or the cluster, and gives the decision.

mod governance;
mod recovery;
mod serving;
mod tpm;

use std::sync::LazyLock;

use keylet_core::limits::{self, controller};
use keylet_kube::calendar::timestamp;
use keylet_kube::identity::{AppName, Identity, IdentityKind, NodeName};
use keylet_kube::pki::{
    CertificateSpec, FileKeys, KeyProvider, PrivateKey, RecoveryClaim, RecoveryError, RecoveryKey,
    RecoveryProof, Subject, TokenAccount, TokenRole,
};

use super::decide::{Approval, ClusterState, Verdict, decide};
use super::denial::Denial::{self, *};
use super::parsed_csr::ParsedCsr;
use super::policy::ApprovalPolicy;
use super::serving::{NameUser, check_free};
use super::submitted_request::RequestError;
use crate::api::bootstrap_token::{KUBEADM_GROUP, NAMED_GROUP, RECOVERY_GROUP, Token, TokenScope};
use crate::api::csr::PendingCsr;
use crate::api::record::{Entry, RESERVED_NAME, Record, RecordUpdate};

const NOW: i64 = 1_800_000_000;
const SKEW: i64 = controller::PROOF_SKEW.as_secs() as i64;
const TOKEN_ID: &str = "abcdef";
const LEFT_PENDING: Decision = Ok(Verdict::LeavePending);

/// The key of every request.
static KEY: LazyLock<PrivateKey> = LazyLock::new(|| FileKeys.generate().unwrap());
static RECOVERY_KEY: LazyLock<PrivateKey> = LazyLock::new(|| FileKeys.generate().unwrap());

type Decision = Result<Verdict, Denial>;
/// What is special about a case, the change that makes it so, and the expected decision.
type Row = (&'static str, fn(&mut Case), Decision);

/// All the inputs of one decision.
struct Case {
    /// Its signer, and unless a row sets that, its request, are taken from `spec`.
    csr: PendingCsr,
    spec: CertificateSpec,
    policy: ApprovalPolicy,
    state: ClusterState,
}

impl Case {
    /// The box `gw-1`, which has a record, asks for its client certificate with its current one.
    fn renewal(kind: IdentityKind) -> Self {
        let spec = CertificateSpec::of(&Identity { kind: kind.clone(), name: gw1() }, None);
        let csr = PendingCsr {
            created: NOW,
            user: spec.subject.common_name.clone(),
            groups: [spec.subject.organizations.clone(), strings(&["system:authenticated"])].concat(),
            usages: strings(&["digital signature", "client auth"]),
            ..PendingCsr::default()
        };
        let record = Record { kind: Some(kind), token: TOKEN_ID.into(), created: NOW, ..Record::default() };
        let state = ClusterState {
            token: None,
            usage: Default::default(),
            record: Some(record),
            proven_ek: None,
            max_lifetime: None,
            now: NOW,
        };
        Self { csr, spec, policy: ApprovalPolicy::default(), state }
    }

    fn device_renewal() -> Self {
        Self::renewal(IdentityKind::Device)
    }

    fn node_renewal() -> Self {
        Self::renewal(IdentityKind::Node)
    }

    fn enrolment() -> Self {
        let mut case = Self::device_renewal();
        case.send_with_token(NAMED_GROUP);
        case.token().scope = Some(TokenScope {
            names: "gw-*".parse().unwrap(),
            kind: IdentityKind::Device,
            is_listed_only: false,
        });
        case.state.record = None;
        case
    }

    /// The enrolment has been recorded, but the box has not had its certificate.
    fn repeated_enrolment() -> Self {
        let mut case = Self::enrolment();
        case.state.record = Self::device_renewal().state.record;
        case.record().enrolled_key = KEY.pin().to_string();
        case.state.usage.is_in_use = true;
        case
    }

    fn recovery() -> Self {
        let mut case = Self::device_renewal();
        case.send_with_token(RECOVERY_GROUP);
        case.register(&RECOVERY_KEY);
        case.prove(&RECOVERY_KEY, NOW);
        case
    }

    fn registration() -> Self {
        let mut case = Self::device_renewal();
        case.spec.signer = RecoveryKey::SIGNER.into();
        case
    }

    fn key_replacement() -> Self {
        let mut case = Self::registration();
        case.register(&RECOVERY_KEY);
        case.prove(&RECOVERY_KEY, NOW);
        case
    }

    fn app() -> Self {
        let mut case = Self::node_renewal();
        case.spec.signer = CertificateSpec::CLIENT_SIGNER.into();
        case.spec.subject = app_subject("camera", "gw-1");
        case.policy.allowed_apps = vec!["camera".parse().unwrap()];
        case
    }

    fn serving() -> Self {
        let mut case = Self::node_renewal();
        case.spec.signer = CertificateSpec::SERVING_SIGNER.into();
        case.spec.alt_names.dns = strings(&["gw-1.edge.example"]);
        case.spec.alt_names.addresses = vec![[10, 8, 0, 1].into()];
        case.csr.usages = strings(&["digital signature", "server auth"]);
        case.policy.serving_dns_suffixes = vec!["edge.example".parse().unwrap()];
        case.policy.serving_ip_ranges = vec!["10.8.0.0/16".parse().unwrap()];
        case
    }

    fn send_as(&mut self, user: &str, group: &str) {
        (self.csr.user, self.csr.groups) = (user.into(), strings(&[group, "system:authenticated"]));
    }

    fn send_with_token(&mut self, group: &str) {
        self.send_as(&format!("system:bootstrap:{TOKEN_ID}"), group);
        self.state.token = Some(Token {
            id: TOKEN_ID.into(),
            authenticates: true,
            groups: group.into(),
            ..Token::default()
        });
    }

    /// Turns the case's bootstrap token into a service-account token.
    fn send_with_account(&mut self, role: TokenRole) {
        let account = TokenAccount { role, id: TOKEN_ID.into() };
        self.send_as(&account.user(), TokenAccount::GROUP);
        (self.token().groups, self.token().account) = (TokenAccount::GROUP.into(), Some(account));
    }

    fn ask_for_device(&mut self, name: &str) {
        self.spec.subject = Identity { kind: IdentityKind::Device, name: name.parse().unwrap() }.subject();
    }

    fn register(&mut self, key: &PrivateKey) {
        self.record().recovery_key = Some(RecoveryKey::of(key).unwrap());
    }

    fn prove(&mut self, key: &PrivateKey, at: i64) {
        let claim = RecoveryClaim { signer: &self.spec.signer, subject: &self.spec.subject, key: KEY.pin() };
        self.csr.proof = Some(smol::block_on(RecoveryProof::sign(key, claim, at)).unwrap().to_string());
    }

    fn record(&mut self) -> &mut Record {
        self.state.record.as_mut().unwrap()
    }

    fn token(&mut self) -> &mut Token {
        self.state.token.as_mut().unwrap()
    }

    fn decide(mut self) -> Decision {
        self.csr.signer = self.spec.signer.clone();
        if self.csr.request.is_empty() {
            self.csr.request = self.spec.request_pem(&KEY).unwrap().into_bytes();
        }
        let Some(parsed) = ParsedCsr::parse(&self.csr, &self.policy)? else { return LEFT_PENDING };
        decide(&self.csr, &parsed, &self.state)
    }
}

#[track_caller]
fn check(start: fn() -> Case, rows: &[Row]) {
    for (what, change, expected) in rows {
        let mut case = start();
        change(&mut case);
        assert_eq!(case.decide(), *expected, "{what}");
    }
}

fn approved(summary: &'static str) -> Decision {
    Ok(Verdict::Approve(Approval { summary, record_update: None, event: None }))
}

fn recorded(summary: &'static str, update: RecordUpdate, event: Option<&'static str>) -> Decision {
    Ok(Verdict::Approve(Approval { summary, record_update: Some(update), event }))
}

fn gw1() -> NodeName {
    "gw-1".parse().unwrap()
}

fn component() -> IdentityKind {
    "system:kube-scheduler".parse().unwrap()
}

fn app_subject(app: &str, name: &str) -> Subject {
    app.parse::<AppName>().unwrap().subject(&name.parse().unwrap())
}

fn strings(list: &[&str]) -> Vec<String> {
    list.iter().map(|item| (*item).to_owned()).collect()
}

#[test]
fn enrolment() {
    let enrolled = || {
        let update = RecordUpdate::of(Entry::Token, TOKEN_ID).and(Entry::EnrolledKey, KEY.pin());
        recorded("enrolment", update, None)
    };
    check(
        Case::enrolment,
        &[
            ("a free name", |_| {}, enrolled()),
            ("a service-account token", |c| c.send_with_account(TokenRole::Named), enrolled()),
            (
                "an expired service-account token",
                |c| {
                    c.send_with_account(TokenRole::Named);
                    c.token().expires = Some(NOW);
                },
                Err(TokenNotValid),
            ),
            (
                "the fleet's service-account token",
                |c| c.send_with_account(TokenRole::Recovery),
                Err(NoRecord),
            ),
            (
                "another account of the tokens' namespace",
                |c| c.send_as("system:serviceaccount:keylet-tokens:default", TokenAccount::GROUP),
                Err(RequesterIsNoBox),
            ),
            ("a token in its last second", |c| c.token().expires = Some(NOW + 1), enrolled()),
            ("an expired token", |c| c.token().expires = Some(NOW), Err(TokenNotValid)),
            ("a deleted token", |c| c.state.token = None, Err(TokenNotValid)),
            ("a malformed token", |c| c.token().id.clear(), Err(TokenNotValid)),
            ("a token that only signs", |c| c.token().authenticates = false, Err(TokenNotValid)),
            ("a token that left the group", |c| c.token().groups.clear(), Err(TokenNotValid)),
            ("a token without a scope", |c| c.token().scope = None, Err(TokenWithoutScope)),
            ("a stock token", |c| c.send_with_token(KUBEADM_GROUP), Err(UnnamedToken)),
            ("a name outside the pattern", |c| c.ask_for_device("db-1"), Err(TokenForOtherName)),
            (
                "the reserved name",
                |c| {
                    c.token().scope.as_mut().unwrap().names = RESERVED_NAME.parse().unwrap();
                    c.ask_for_device(RESERVED_NAME);
                },
                Err(TokenForOtherName),
            ),
            (
                "another kind",
                |c| c.spec = Case::node_renewal().spec,
                Err(TokenForOtherKind(IdentityKind::Device)),
            ),
            ("a further group", |c| c.spec.subject.organizations.push("admins".into()), Err(SubjectIsNoBox)),
            ("another signer", |c| c.spec.signer = CertificateSpec::NODE_SIGNER.into(), Err(WrongSigner)),
            ("a name with a Lease", |c| c.state.usage.is_in_use = true, Err(NameInUse(gw1()))),
            (
                "a kubelet's name",
                |c| (c.state.usage.is_in_use, c.state.usage.is_kubelet) = (true, true),
                Err(NameOfKubelet(gw1())),
            ),
        ],
    );
    check(
        Case::repeated_enrolment,
        &[
            ("the same key", |_| {}, approved("enrolment")),
            ("another key", |c| c.record().enrolled_key.clear(), Err(NameInUse(gw1()))),
            ("a record of another kind", |c| c.record().kind = Some(component()), Err(NameInUse(gw1()))),
            ("after a check-in", |c| c.state.usage.has_used_certificate = true, Err(NameInUse(gw1()))),
            ("after a recovery key", |c| c.register(&RECOVERY_KEY), Err(NameInUse(gw1()))),
        ],
    );
}

#[test]
fn renewal() {
    check(
        Case::device_renewal,
        &[
            ("a device", |_| {}, approved("renewal")),
            ("a component", |c| *c = Case::renewal(component()), approved("renewal")),
            ("with key encipherment", |c| c.csr.usages.push("key encipherment".into()), approved("renewal")),
            ("a further usage", |c| c.csr.usages.push("server auth".into()), Err(WrongUsages("client auth"))),
            ("a missing usage", |c| c.csr.usages.truncate(1), Err(WrongUsages("client auth"))),
            ("a DNS name", |c| c.spec.alt_names.dns.push("gw-1".into()), Err(ClientWithAltNames)),
            ("another box's subject", |c| c.ask_for_device("gw-2"), Err(SubjectIsNotOwn)),
            ("another signer", |c| c.spec.signer = CertificateSpec::NODE_SIGNER.into(), Err(WrongSigner)),
            ("no PEM", |c| c.csr.request = b"?".into(), Err(Request(RequestError::Form))),
            ("a device's user without its group", |c| c.csr.groups.clear(), Err(RequesterIsNoBox)),
            ("no record", |c| c.state.record = None, Ok(Verdict::AwaitListing)),
            ("a damaged record", |c| c.record().kind = None, Err(UnreadableRecord(gw1()))),
            ("a node's record", |c| c.record().kind = Some(IdentityKind::Node), Err(OtherKind)),
            (
                "the reserved name",
                |c| {
                    c.ask_for_device(RESERVED_NAME);
                    c.csr.user = c.spec.subject.common_name.clone();
                },
                Err(ReservedName),
            ),
        ],
    );
}

#[test]
fn what_is_not_addressed_to_keylet_is_left_pending() {
    check(
        Case::node_renewal,
        &[
            ("a node's renewal", |_| {}, LEFT_PENDING),
            ("a node that joins with a stock token", |c| c.send_with_token(KUBEADM_GROUP), LEFT_PENDING),
            ("a node's request that is no PEM", |c| c.csr.request = b"?".into(), LEFT_PENDING),
            (
                "a node's other client certificate",
                |c| c.spec.signer = CertificateSpec::CLIENT_SIGNER.into(),
                LEFT_PENDING,
            ),
        ],
    );
    check(
        Case::device_renewal,
        &[("a person asks for a device", |c| c.send_as("alice", "admins"), LEFT_PENDING)],
    );
}

#[test]
fn apps() {
    check(
        Case::app,
        &[
            ("an allowed app", |_| {}, approved("an app's identity")),
            ("a node without a record", |c| c.state.record = None, approved("an app's identity")),
            ("no app is allowed", |c| c.policy.allowed_apps.clear(), Err(AppNotAllowed)),
            ("another app", |c| c.spec.subject = app_subject("till", "gw-1"), Err(AppNotAllowed)),
            ("another box's app", |c| c.spec.subject = app_subject("camera", "gw-2"), Err(AppOfAnotherBox)),
            ("a further group", |c| c.spec.subject.organizations.push("admins".into()), Err(SubjectIsNotOwn)),
            ("a device's record", |c| c.record().kind = Some(IdentityKind::Device), Err(OtherKind)),
            (
                "the app asks",
                |c| c.send_as("keylet:app:camera:gw-1", "keylet:apps:camera"),
                Err(RequesterIsNoBox),
            ),
            ("a person asks", |c| c.send_as("alice", "admins"), LEFT_PENDING),
        ],
    );
}

#[test]
fn a_retired_name_is_denied_everything() {
    for start in [
        Case::repeated_enrolment,
        Case::device_renewal,
        Case::node_renewal,
        Case::app,
        Case::serving,
        Case::recovery,
        Case::registration,
    ] {
        check(start, &[("retired", |c| c.record().is_retired = true, Err(Retired(gw1())))]);
    }
}
