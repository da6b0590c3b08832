//! What a CSR asks of keylet, as far as the CSR alone can tell.

use keylet_core::limits;
use keylet_kube::api::approval::Pending;
use keylet_kube::api::bootstrap_token::{NAMED_GROUP, RECOVERY_GROUP};
use keylet_kube::identity::{AppName, Identity, IdentityKind};
use keylet_kube::pki::{AltNames, CertificateSpec, RecoveryKey, SubmittedRequest};

use super::Policy;

pub const SIGNERS: [&str; 4] = [
    CertificateSpec::NODE_SIGNER,
    CertificateSpec::CLIENT_SIGNER,
    CertificateSpec::SERVING_SIGNER,
    RecoveryKey::SIGNER,
];

/// The reason, which the requester gets to read.
pub type Denial = String;

pub struct ParsedCsr {
    /// The box that it is for.
    pub identity: Identity,
    pub request: SubmittedRequest,
    pub want: RequestKind,
}

#[derive(Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// With the token's id.
    Enrolment(String),
    Recovery(String),
    Registration,
    Renewal,
    App,
    Serving,
    /// A node's certificate, which is for the stock approver to give. keylet can only object.
    Stock,
}

/// `None` for a CSR that is not addressed to keylet.
pub fn read(csr: &Pending, policy: &Policy) -> Result<Option<ParsedCsr>, Denial> {
    let is_in = |group: &str| csr.groups.iter().any(|own| own == group);
    let (requester, token) = (csr.requester(), csr.user.strip_prefix("system:bootstrap:"));
    let is_node = requester.as_ref().is_some_and(|identity| identity.kind == IdentityKind::Node);
    let is_keylets =
        Identity::is_reserved_user(&csr.user) || is_in(Identity::DEVICES) || is_in(Identity::COMPONENTS);
    let is_addressed = is_keylets
        || is_in(NAMED_GROUP)
        || is_in(RECOVERY_GROUP)
        || match csr.signer.as_str() {
            RecoveryKey::SIGNER => true,
            CertificateSpec::SERVING_SIGNER => is_node && policy.covers_serving(),
            CertificateSpec::CLIENT_SIGNER => {
                (is_node || token.is_some()) && SubmittedRequest::mentions(&csr.request, "keylet:")
            }
            _ => false,
        };
    let request = SubmittedRequest::from_pem(&csr.request);
    if !is_addressed {
        let request = request.ok().filter(|_| csr.signer == CertificateSpec::NODE_SIGNER);
        return Ok(request.and_then(|request| {
            Some(ParsedCsr { identity: Identity::of(&request.subject)?, request, want: RequestKind::Stock })
        }));
    }
    let request = request.map_err(|error| error.to_string())?;
    let (identity, want) = match (token, requester) {
        (Some(id), _) if is_in(RECOVERY_GROUP) => {
            (named(csr, &request)?, RequestKind::Recovery(id.to_owned()))
        }
        (Some(id), _) if is_in(NAMED_GROUP) => (named(csr, &request)?, RequestKind::Enrolment(id.to_owned())),
        (Some(_), _) => return Err("this takes a token from `keylet token create --for`".to_owned()),
        (None, Some(requester)) => {
            let want = own(csr, &request, &requester, policy)?;
            (requester, want)
        }
        (None, None) => return Err("only a box may ask for this, with its own certificate".to_owned()),
    };
    if want == RequestKind::Serving {
        check_usages(csr, "server auth")?;
        check_alt_names(&request.alt_names, &identity, policy)?;
    } else {
        check_usages(csr, "client auth")?;
        require(request.alt_names == AltNames::default(), "a client certificate has no other names")?;
    }
    Ok(Some(ParsedCsr { identity, request, want }))
}

pub fn require(condition: bool, otherwise: &str) -> Result<(), Denial> {
    if condition { Ok(()) } else { Err(otherwise.to_owned()) }
}

/// The box that a token asks for.
fn named(csr: &Pending, request: &SubmittedRequest) -> Result<Identity, Denial> {
    let identity = Identity::of(&request.subject).ok_or("the subject is not exactly that of a box")?;
    require(csr.signer == identity.signer(), "this is the wrong signer for that subject")?;
    Ok(identity)
}

/// What a box asks for with its own certificate.
fn own(
    csr: &Pending,
    request: &SubmittedRequest,
    requester: &Identity,
    policy: &Policy,
) -> Result<RequestKind, Denial> {
    if let Some((app, name)) =
        AppName::of(&request.subject).filter(|_| csr.signer == CertificateSpec::CLIENT_SIGNER)
    {
        require(name == requester.name, "a box may ask only for apps under its own name")?;
        require(policy.allowed_apps.contains(&app), "this app is not in the controller's --allowed-apps")?;
        return Ok(RequestKind::App);
    }
    require(request.subject == requester.subject(), "the subject is not exactly the requester's own")?;
    match csr.signer.as_str() {
        RecoveryKey::SIGNER => Ok(RequestKind::Registration),
        CertificateSpec::SERVING_SIGNER if requester.kind == IdentityKind::Node => Ok(RequestKind::Serving),
        signer if signer == requester.signer() => Ok(RequestKind::Renewal),
        _ => Err("this is the wrong signer for that subject".to_owned()),
    }
}

fn check_usages(csr: &Pending, purpose: &str) -> Result<(), Denial> {
    let allowed = [purpose, "digital signature", "key encipherment"];
    let is_exact = csr.usages.iter().all(|usage| allowed.contains(&usage.as_str()))
        && allowed[..2].iter().all(|needed| csr.usages.iter().any(|usage| usage == needed));
    require(
        is_exact,
        &format!("the usages must be {purpose} and digital signature, and at most key encipherment too"),
    )
}

fn check_alt_names(names: &AltNames, identity: &Identity, policy: &Policy) -> Result<(), Denial> {
    let count = names.dns.len() + names.addresses.len();
    require(
        (1..=limits::ALT_NAMES).contains(&count),
        "a serving certificate has 1 to 16 names and addresses",
    )?;
    if let Some(name) = names.dns.iter().find(|name| !policy.allows_dns_name(&identity.name, name)) {
        return Err(format!(
            "{name:.253} is not this node's name under the controller's --serving-dns-suffixes"
        ));
    }
    match names.addresses.iter().find(|address| !policy.allows_address(**address)) {
        Some(address) => Err(format!("{address} is outside the controller's --serving-ip-ranges")),
        None => Ok(()),
    }
}
