//! `certificates`: further certificates, which the box's identity asks for.

use std::net::IpAddr;

use keylet_core::limits;
use keylet_core::schedule::RenewAfter;
use keylet_kube::identity::{AppName, Identity, NodeName};
use keylet_kube::pki::{AltNames, CertificateSpec, Subject, Usage};

use super::reader::{Field, FieldError, Reader};
use super::{Output, parse_expiration, parse_renew_after};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ExtraCertificate {
    pub output: Output,
    pub renew_after: Option<RenewAfter>,
    signer: String,
    subject: Whose,
    alt_names: AltNames,
    usages: Vec<Usage>,
    expiration_seconds: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Whose {
    Node,
    App(AppName),
    Given(Subject),
}

impl ExtraCertificate {
    pub fn app(&self) -> Option<&AppName> {
        if let Whose::App(app) = &self.subject { Some(app) } else { None }
    }

    /// What to ask for on the box `name`. `own_names` are the box's names and addresses of the moment.
    pub fn spec(&self, name: &NodeName, own_names: impl FnOnce() -> AltNames) -> CertificateSpec {
        let follows_box =
            self.signer == CertificateSpec::SERVING_SIGNER && self.alt_names == AltNames::default();
        CertificateSpec {
            subject: match &self.subject {
                Whose::Node => Identity::node(name.clone()).subject(),
                Whose::App(app) => app.subject(name),
                Whose::Given(subject) => subject.clone(),
            },
            signer: self.signer.clone(),
            usages: self.usages.clone(),
            alt_names: if follows_box { own_names() } else { self.alt_names.clone() },
            expiration_seconds: self.expiration_seconds,
        }
    }
}

impl Reader<'_> {
    pub fn certificates(&mut self, list: Field) -> Result<Vec<ExtraCertificate>, FieldError> {
        list.limited(limits::EXTRA_CERTIFICATES)?.map(|item| self.certificate(item)).collect()
    }

    fn certificate(&mut self, item: Field) -> Result<ExtraCertificate, FieldError> {
        let keys = [
            "dir",
            "group",
            "onChange",
            "app",
            "signerName",
            "commonName",
            "organizations",
            "dnsNames",
            "ipAddresses",
            "usages",
            "expirationSeconds",
            "renewAfter",
        ];
        let [dir, group, hook, app, signer, name, groups, dns, addresses, usages, expiration, renew_after] =
            self.fields(item, keys)?;
        let app = app.read(str::parse::<AppName>)?;
        let signer =
            signer.read(parse_signer)?.or(app.as_ref().map(|_| CertificateSpec::CLIENT_SIGNER.to_owned()));
        let signer = signer.ok_or_else(|| item.fault("each needs `app` or `signerName`"))?;
        let is_serving = signer == CertificateSpec::SERVING_SIGNER;
        let mut organizations = groups.list(|text| Ok::<_, &str>(text.to_owned()))?;
        organizations.sort_unstable();
        organizations.dedup();
        let subject = match (app, name.text()?, organizations.len()) {
            (Some(app), None, 0) => Whose::App(app),
            (Some(_), ..) => {
                return Err(
                    item.fault("`app` decides the subject, so leave commonName and organizations out")
                );
            }
            (None, Some(common_name), ..=2) => Whose::Given(Subject { common_name, organizations }),
            (None, Some(_), _) => return Err(groups.fault("the limit is two")),
            (None, None, 0) if is_serving => Whose::Node,
            (None, None, _) => return Err(item.fault("this entry needs a `commonName`")),
        };
        let alt_names =
            AltNames { dns: dns.list(parse_dns_name)?, addresses: addresses.list(str::parse::<IpAddr>)? };
        if alt_names.dns.len() + alt_names.addresses.len() > limits::ALT_NAMES {
            return Err(item.fault(format_args!("the limit is {} names and addresses", limits::ALT_NAMES)));
        }
        let mut wanted: Vec<Usage> = Vec::new();
        for usage in usages.list(str::parse)? {
            wanted.extend(Some(usage).filter(|usage| !wanted.contains(usage)));
        }
        let has_names = alt_names != AltNames::default() && signer != CertificateSpec::CLIENT_SIGNER;
        let usual = if is_serving || has_names { Usage::SERVER } else { Usage::CLIENT };
        Ok(ExtraCertificate {
            output: self.output(item, [dir, group, hook])?,
            renew_after: renew_after.read(parse_renew_after)?,
            expiration_seconds: expiration.read(parse_expiration)?,
            usages: if wanted.is_empty() { usual.to_vec() } else { wanted },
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

fn parse_dns_name(text: &str) -> Result<String, &'static str> {
    let is_valid = text.strip_prefix("*.").unwrap_or(text).parse::<NodeName>().is_ok();
    is_valid.then(|| text.to_ascii_lowercase()).ok_or("expected a DNS name")
}
