//! The approver's first step: what a CSR asks for, and the rules that need only the CSR and the policy.

use keylet_core::limits;
use keylet_kube::identity::{AppName, Identity, IdentityKind};
use keylet_kube::pki::{AltNames, CertificateSpec, RecoveryKey, TokenRole, TpmAnswer};

use super::denial::{Denial, require};
use super::policy::ApprovalPolicy;
use super::submitted_request::SubmittedRequest;
use crate::api::csr::{KEYLET_GROUPS, PendingCsr};
use crate::api::token::bootstrap_group;

/// The signers whose CSRs the approver looks at.
pub const SIGNERS: [&str; 5] = [
    CertificateSpec::NODE_SIGNER,
    CertificateSpec::CLIENT_SIGNER,
    CertificateSpec::SERVING_SIGNER,
    RecoveryKey::SIGNER,
    TpmAnswer::SIGNER,
];

/// A well-formed CSR: the box that it is for, its certificate request, and what kind of request it is.
pub struct ParsedCsr {
    pub identity: Identity,
    pub request: SubmittedRequest,
    pub kind: RequestKind,
}

/// What a CSR asks for. Each kind has its own rules.
#[derive(Debug, PartialEq, Eq)]
pub enum RequestKind {
    /// A box's first certificate, asked for with a named token.
    Enrolment { token_id: String },
    /// A certificate for a box whose last one has expired, asked for with the fleet's recovery token.
    Recovery { token_id: String },
    /// No certificate: the request's key is to become the box's recovery key.
    RecoveryKeyRegistration,
    /// A box's next certificate, asked for with its current one.
    Renewal,
    /// A client certificate for a program on the box.
    App,
    /// A serving certificate for a node.
    Serving,
    /// A node's client certificate, which kube-controller-manager approves. keylet only denies a retired name.
    StockNodeClient,
}

impl RequestKind {
    /// Its name as the `reason` of a metric.
    pub fn reason(&self) -> &'static str {
        match self {
            Self::Enrolment { .. } => "Enrolment",
            Self::Recovery { .. } => "Recovery",
            Self::RecoveryKeyRegistration => "RecoveryKey",
            Self::Renewal | Self::StockNodeClient => "Renewal",
            Self::App => "App",
            Self::Serving => "Serving",
        }
    }

    /// Whether its key is to be the box's own, which for a name that is bound to a TPM must be in that TPM.
    pub fn is_for_own_key(&self) -> bool {
        !matches!(self, Self::App | Self::Serving)
    }

    /// Whether `--max-lifetime` applies to it. A serving certificate is exempt, since a real kubelet gives no lifetime.
    pub fn has_limited_lifetime(&self) -> bool {
        matches!(self, Self::Enrolment { .. } | Self::Recovery { .. } | Self::Renewal | Self::App)
    }
}

impl ParsedCsr {
    /// `None` for a CSR that is no concern of keylet's, and is left pending.
    pub fn parse(csr: &PendingCsr, policy: &ApprovalPolicy) -> Result<Option<Self>, Denial> {
        let request = SubmittedRequest::from_pem(&csr.request);
        if !is_addressed_to_keylet(csr, policy) {
            let request = request.ok().filter(|_| csr.signer == CertificateSpec::NODE_SIGNER);
            return Ok(request.and_then(|request| {
                Some(Self {
                    identity: Identity::of(&request.subject)?,
                    request,
                    kind: RequestKind::StockNodeClient,
                })
            }));
        }
        let request = request?;
        let (identity, kind) = match (token_id(csr), csr.requester()) {
            (Some(token_id), _) if is_from_token(csr, TokenRole::Recovery) => {
                (requested_identity(csr, &request)?, RequestKind::Recovery { token_id })
            }
            (Some(token_id), _) if is_from_token(csr, TokenRole::Named) => {
                (requested_identity(csr, &request)?, RequestKind::Enrolment { token_id })
            }
            (Some(_), _) => return Err(Denial::UnnamedToken),
            (None, Some(requester)) => {
                let kind = kind_requested_by_box(csr, &request, &requester, policy)?;
                (requester, kind)
            }
            (None, None) => return Err(Denial::RequesterIsNoBox),
        };
        if kind == RequestKind::Serving {
            check_usages(csr, "server auth")?;
            check_alt_names(&request.alt_names, &identity, policy)?;
        } else {
            check_usages(csr, "client auth")?;
            require(request.alt_names == AltNames::default(), Denial::ClientWithAltNames)?;
        }
        Ok(Some(Self { identity, request, kind }))
    }
}

/// The id of the token that sent the CSR, if a bootstrap token or a service-account token of keylet's did.
fn token_id(csr: &PendingCsr) -> Option<String> {
    let bootstrap = csr.user.strip_prefix("system:bootstrap:").map(str::to_owned);
    bootstrap.or_else(|| Some(csr.token_account()?.id))
}

fn is_from_token(csr: &PendingCsr, role: TokenRole) -> bool {
    csr.token_account()
        .map_or_else(|| csr.is_from_group(bootstrap_group(role)), |account| account.role == role)
}

/// Whether keylet is the one to approve or deny the CSR, going by who sent it and to which signer.
fn is_addressed_to_keylet(csr: &PendingCsr, policy: &ApprovalPolicy) -> bool {
    let is_from_node = csr.requester().is_some_and(|identity| identity.kind == IdentityKind::Node);
    Identity::is_reserved_user(&csr.user)
        || KEYLET_GROUPS.into_iter().any(|group| csr.is_from_group(group))
        || match csr.signer.as_str() {
            RecoveryKey::SIGNER => true,
            CertificateSpec::SERVING_SIGNER => is_from_node && policy.covers_serving(),
            CertificateSpec::CLIENT_SIGNER => {
                (is_from_node || token_id(csr).is_some())
                    && SubmittedRequest::mentions(&csr.request, "keylet:")
            }
            _ => false,
        }
}

/// The box for which a token asks a certificate.
fn requested_identity(csr: &PendingCsr, request: &SubmittedRequest) -> Result<Identity, Denial> {
    let identity = Identity::of(&request.subject).ok_or(Denial::SubjectIsNoBox)?;
    require(csr.signer == identity.signer(), Denial::WrongSigner)?;
    Ok(identity)
}

/// What a box asks for with its own certificate.
fn kind_requested_by_box(
    csr: &PendingCsr,
    request: &SubmittedRequest,
    requester: &Identity,
    policy: &ApprovalPolicy,
) -> Result<RequestKind, Denial> {
    if let Some((app, name)) =
        AppName::of(&request.subject).filter(|_| csr.signer == CertificateSpec::CLIENT_SIGNER)
    {
        require(name == requester.name, Denial::AppOfAnotherBox)?;
        require(policy.allowed_apps.contains(&app), Denial::AppNotAllowed)?;
        return Ok(RequestKind::App);
    }
    require(request.subject == requester.subject(), Denial::SubjectIsNotOwn)?;
    match csr.signer.as_str() {
        RecoveryKey::SIGNER => Ok(RequestKind::RecoveryKeyRegistration),
        CertificateSpec::SERVING_SIGNER if requester.kind == IdentityKind::Node => Ok(RequestKind::Serving),
        signer if signer == requester.signer() => Ok(RequestKind::Renewal),
        _ => Err(Denial::WrongSigner),
    }
}

fn check_usages(csr: &PendingCsr, purpose: &'static str) -> Result<(), Denial> {
    let required = [purpose, "digital signature"];
    let is_allowed = |usage: &String| required.contains(&usage.as_str()) || usage == "key encipherment";
    let is_present = |needed: &&str| csr.usages.iter().any(|usage| usage == needed);
    require(
        csr.usages.iter().all(is_allowed) && required.iter().all(is_present),
        Denial::WrongUsages(purpose),
    )
}

fn check_alt_names(names: &AltNames, identity: &Identity, policy: &ApprovalPolicy) -> Result<(), Denial> {
    let count = names.dns.len() + names.addresses.len();
    require((1..=limits::ALT_NAMES).contains(&count), Denial::AltNameCount)?;
    if let Some(name) = names.dns.iter().find(|name| !policy.allows_dns_name(&identity.name, name)) {
        return Err(Denial::DnsNameNotAllowed(name.clone()));
    }
    match names.addresses.iter().find(|address| !policy.allows_address(**address)) {
        Some(address) => Err(Denial::AddressNotAllowed(*address)),
        None => Ok(()),
    }
}
