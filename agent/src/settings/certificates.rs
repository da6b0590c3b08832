//! `certificates`: certificates for other programs on the box, which keylet requests with the box's identity.

use std::net::IpAddr;
use std::path::PathBuf;

use keylet_core::limits;
use keylet_core::schedule::RenewAfter;
use keylet_kube::identity::{AppName, Identity, IdentityKind, NameError, NodeName};
use keylet_kube::pki::{AltNames, CertificateSpec, Subject, Usage};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::template::Template;

use super::reader::{Field, FieldError, Reader, Section};
use super::{Output, PlaceholderValues, parse_expiration, parse_renew_after};

/// One entry of `certificates`: what to request, and the directory to deliver it to.
///
/// Its subject and DNS names may hold placeholders, until it has been [`filled`](Self::filled).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtraCertificate {
    pub output: Output,
    pub renew_after: Option<RenewAfter>,
    signer: String,
    subject: SubjectSource,
    alt_names: AltNames,
    usages: Vec<Usage>,
    expiration_seconds: Option<u32>,
}

/// Where the subject of an [`ExtraCertificate`] comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
enum SubjectSource {
    /// The box's node name, as in a kubelet's serving certificate.
    Node,
    /// The entry's `app`, on this box.
    App(AppName),
    /// The entry's `commonName` and `organizations`.
    Given(Subject),
}

impl ExtraCertificate {
    /// Whether the certificate is a client certificate for the API server.
    pub fn is_for_api_server(&self) -> bool {
        [CertificateSpec::NODE_SIGNER, CertificateSpec::CLIENT_SIGNER].contains(&self.signer.as_str())
    }

    pub fn app(&self) -> Option<&AppName> {
        if let SubjectSource::App(app) = &self.subject { Some(app) } else { None }
    }

    /// The `dir` of the entry whose app the field `app` names, if that is set.
    pub(super) fn dir_of_app(entries: &[Self], app: Field) -> Result<Option<PathBuf>, FieldError> {
        let Some(name) = app.read(str::parse::<AppName>)? else { return Ok(None) };
        let entry = entries.iter().find(|entry| entry.app() == Some(&name));
        let missing =
            || app.error(format_args!("`certificates` needs an entry with `app: {name}` and a `dir`"));
        Ok(Some(entry.ok_or_else(missing)?.output.dir.clone()))
    }

    /// The entry as it is on this box.
    pub fn filled(&self, values: &PlaceholderValues) -> Result<Self, NameError> {
        let mut filled = self.clone();
        if let SubjectSource::Given(Subject { common_name, organizations }) = &mut filled.subject {
            for text in organizations.iter_mut().chain([common_name]) {
                *text = values.fill(&Template::new(text))?;
            }
            organizations.sort_unstable();
            organizations.dedup();
        }
        for name in &mut filled.alt_names.dns {
            *name = values.fill(&Template::new(name))?.to_ascii_lowercase();
            if !is_dns_name(name) {
                return Err(NameError::InvalidResult(name.clone()));
            }
        }
        Ok(filled)
    }

    /// Why a box of this `kind` can never get the certificate, if so.
    pub fn conflict_with(&self, kind: &IdentityKind) -> Option<Problem> {
        let (cause, remedy) = match &self.subject {
            SubjectSource::Node if *kind != IdentityKind::Node => (
                "only a node can have a certificate from kubernetes.io/kubelet-serving",
                "join this box as a node, or give the entry a `commonName` and a `signerName` of your own",
            ),
            SubjectSource::App(_)
                if self.signer == CertificateSpec::CLIENT_SIGNER && self.alt_names != AltNames::default() =>
            {
                (
                    "an app's client certificate cannot have other names",
                    "remove `dnsNames` and `ipAddresses` from the entry",
                )
            }
            _ => return None,
        };
        Some(Problem::new(Reason::RequestDenied, cause, remedy))
    }

    /// The certificate to request on the box `name`. `own_names` gives the box's present names and addresses.
    pub fn spec(&self, name: &NodeName, own_names: impl FnOnce() -> AltNames) -> CertificateSpec {
        let uses_own_names =
            self.signer == CertificateSpec::SERVING_SIGNER && self.alt_names == AltNames::default();
        CertificateSpec {
            subject: match &self.subject {
                SubjectSource::Node => Identity::node(name.clone()).subject(),
                SubjectSource::App(app) => app.subject(name),
                SubjectSource::Given(subject) => subject.clone(),
            },
            signer: self.signer.clone(),
            usages: self.usages.clone(),
            alt_names: if uses_own_names { own_names() } else { self.alt_names.clone() },
            expiration_seconds: self.expiration_seconds,
        }
    }
}

impl Reader<'_> {
    pub fn certificates(&mut self, list: Field) -> Result<Vec<ExtraCertificate>, FieldError> {
        list.items_up_to(limits::EXTRA_CERTIFICATES)?.map(|item| self.certificate(item)).collect()
    }

    fn certificate(&mut self, item: Field) -> Result<ExtraCertificate, FieldError> {
        let mut section = Section::new(item)?;
        let dir = section.field("dir");
        let group = section.field("group");
        let on_change = section.field("onChange");
        let app = section.field("app");
        let signer_name = section.field("signerName");
        let common_name = section.field("commonName");
        let organizations = section.field("organizations");
        let dns_names = section.field("dnsNames");
        let ip_addresses = section.field("ipAddresses");
        let usages = section.field("usages");
        let expiration_seconds = section.field("expirationSeconds");
        let renew_after = section.field("renewAfter");
        self.check_keys(section)?;

        let app = app.read(str::parse::<AppName>)?;
        let signer = signer_name
            .read(parse_signer)?
            .or(app.as_ref().map(|_| CertificateSpec::CLIENT_SIGNER.to_owned()));
        let signer = signer.ok_or_else(|| item.error("each needs `app` or `signerName`"))?;
        let is_serving = signer == CertificateSpec::SERVING_SIGNER;
        let mut groups = organizations.list(|text| Ok::<_, &str>(text.to_owned()))?;
        groups.sort_unstable();
        groups.dedup();
        let (name, dns) = (common_name.text()?, dns_names.list(|text| Ok::<_, &str>(text.to_owned()))?);
        name.iter().for_each(|text| drop(self.check_placeholders(common_name, text)));
        groups.iter().for_each(|text| drop(self.check_placeholders(organizations, text)));
        if !dns.iter().all(|text| is_dns_name(&self.check_placeholders(dns_names, text))) {
            return Err(dns_names.error("expected a DNS name"));
        }
        let subject = match (app, name, groups.len()) {
            (Some(app), None, 0) => SubjectSource::App(app),
            (Some(_), ..) => {
                return Err(
                    item.error("`app` decides the subject, so leave commonName and organizations out")
                );
            }
            (None, Some(common_name), ..=2) => {
                SubjectSource::Given(Subject { common_name, organizations: groups })
            }
            (None, Some(_), _) => return Err(organizations.error("the limit is two")),
            (None, None, 0) if is_serving => SubjectSource::Node,
            (None, None, _) => return Err(item.error("this entry needs a `commonName`")),
        };
        let alt_names = AltNames { dns, addresses: ip_addresses.list(str::parse::<IpAddr>)? };
        if alt_names.dns.len() + alt_names.addresses.len() > limits::ALT_NAMES {
            return Err(item.error(format_args!("the limit is {} names and addresses", limits::ALT_NAMES)));
        }
        let mut wanted: Vec<Usage> = Vec::new();
        for usage in usages.list(str::parse)? {
            wanted.extend(Some(usage).filter(|usage| !wanted.contains(usage)));
        }
        let has_names = alt_names != AltNames::default() && signer != CertificateSpec::CLIENT_SIGNER;
        let default_usages = if is_serving || has_names { Usage::SERVER } else { Usage::CLIENT };
        Ok(ExtraCertificate {
            output: self.output(item, [dir, group, on_change])?,
            renew_after: renew_after.read(parse_renew_after)?,
            expiration_seconds: expiration_seconds.read(parse_expiration)?,
            usages: if wanted.is_empty() { default_usages.to_vec() } else { wanted },
            signer,
            subject,
            alt_names,
        })
    }
}

fn parse_signer(text: &str) -> Result<String, &'static str> {
    let parts =
        text.split_once('/').and_then(|(domain, path)| Some((domain.parse::<NodeName>().ok()?, path)));
    let signer = parts.filter(|(_, path)| path.split('/').all(|part| part.parse::<NodeName>().is_ok()));
    signer.map(|_| text.to_ascii_lowercase()).ok_or("expected a signer such as example.com/name")
}

fn is_dns_name(text: &str) -> bool {
    text.strip_prefix("*.").unwrap_or(text).parse::<NodeName>().is_ok()
}
