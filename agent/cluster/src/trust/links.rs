//! The link certificates that a cluster publishes in `keylet-links`, and what `trust add` refuses to link.

use std::collections::BTreeMap;

use keylet_core::limits::rollout::{LINK_BYTES, LINKS};
use keylet_kube::api::ObjectMeta;
use keylet_kube::api::links::{KEY, NAME, PATH};
use keylet_kube::pki::{CaBundle, Certificate, KeyPin, Links, PkiError, PrivateKey, sign_link};
use keylet_kube::problem::{Problem, Reason};

use super::published::PublishedCas;
use crate::api::grant;
use crate::api::manifest::{Kind, Manifest};
use crate::api::rbac::{PolicyRule, Subject, Verb, api_group};
use crate::rollout::stored::{DataObject, damaged};
use crate::{AdminClient, AdminError};

type ConfigMap = DataObject<BTreeMap<String, String>>;

/// What `trust add` is given to link an old CA to the new one.
pub struct LinkSource {
    /// The old CA's private key. Without it, `certificates` must hold a link that was made elsewhere.
    pub key: Option<PrivateKey>,
    /// They may include the old CA, for when the cluster no longer publishes that.
    pub certificates: Vec<Certificate>,
}

/// The links and their CAs, as the ConfigMap holds them.
#[derive(Default)]
pub struct PublishedLinks {
    pub certificates: Vec<Certificate>,
    /// `None` if there is no ConfigMap.
    resource_version: Option<String>,
}

impl PublishedLinks {
    pub async fn load(client: &mut AdminClient) -> Result<Self, AdminError> {
        let Some(mut found) = client.get::<ConfigMap>(PATH).await? else { return Ok(Self::default()) };
        let certificates =
            match Certificate::chain_from_pem(found.data.remove(KEY).unwrap_or_default().as_bytes()) {
                Err(PkiError::NoCertificate) => Vec::new(),
                read => read.map_err(|error| damaged("ConfigMap kube-public/keylet-links", &error))?,
            };
        Ok(Self { certificates, resource_version: Some(found.metadata.resource_version) })
    }

    /// Writes the ConfigMap, and lets anonymous users read it. It is a 409 if it has changed since it was read.
    pub async fn store(&self, client: &mut AdminClient) -> Result<(), AdminError> {
        let pem = self.to_pem();
        let read = PolicyRule::new(&[Verb::Get], api_group::CORE, &["configmaps"]).named(&[NAME]);
        for manifest in
            grant::role("kube-public", "keylet:links", &[Subject::user("system:anonymous")], &[read])
        {
            manifest.apply(client).await?;
        }
        let Some(version) = &self.resource_version else {
            let new =
                Manifest::new(Kind::ConfigMap, Some("kube-public"), NAME).with_data([(KEY, pem.as_str())]);
            return Ok(client.create_new(&new.collection(), &new).await?);
        };
        let patch =
            ConfigMap { metadata: ObjectMeta::at_version(version), data: [(KEY.to_owned(), pem)].into() };
        Ok(client.patch(PATH, &patch).await?)
    }

    /// Adds the link from the CA of `source` to the one other CA in `given`. Returns that CA, and a line about the link.
    pub fn add(
        &mut self,
        published: &PublishedCas,
        given: &[Certificate],
        source: &LinkSource,
    ) -> Result<(Certificate, String), Problem> {
        let known =
            [&published.cas[..], &published.withdrawn, &self.certificates, &source.certificates, given]
                .concat();
        let signed = source.certificates.iter().find(|it| it.is_link()).filter(|_| source.key.is_none());
        let old = find_signer(&known, source.key.as_ref(), signed)?;
        let [new] = given.iter().filter(|ca| ca.pin != old.pin).collect::<Vec<_>>()[..] else {
            return Err(refusal(
                "a link leads from the old CA to exactly one other",
                "give the new CA's certificate alone",
            ));
        };
        let link = match (signed, &source.key) {
            (Some(link), _) if link.pin == new.pin && link.subject == new.subject => link.clone(),
            (_, Some(key)) => {
                sign_link(new, old, key).map_err(|error| refusal(&error.to_string(), "check both CAs"))?
            }
            _ => return Err(refusal("the link lacks the name or the key of the new CA", MAKE_LINK)),
        };
        if !new.may_sign() {
            return Err(refusal(
                &format!("{} is not a CA", new.subject),
                "give the certificate of the CA alone",
            ));
        }
        if self.is_older(new, old, published) {
            let cause = format!(
                "a link must not lead back, and {} is withdrawn or came before {}",
                new.pin.short(),
                old.pin.short()
            );
            return Err(refusal(&cause, "link to the newest CA; going back to an older one takes no link"));
        }
        if !self.certificates.iter().any(|it| it.is_link() && it.pin == new.pin && old.has_signed(it)) {
            self.certificates.push(link);
        }
        for ca in [old, new] {
            if !self.certificates.iter().any(|it| it.pin == ca.pin && !it.is_link()) && !ca.is_link() {
                self.certificates.push(ca.clone());
            }
        }
        if Links::new(self.certificates.clone()).certificates().len() < self.certificates.len()
            || self.to_pem().len() > LINK_BYTES
        {
            let cause =
                format!("a box reads at most {LINKS} links, in {} KiB with their CAs", LINK_BYTES / 1024);
            return Err(refusal(&cause, "take the oldest out of the ConfigMap kube-public/keylet-links"));
        }
        Ok((new.clone(), format!("published a link from {} to {}\n", old.pin.short(), new.pin.short())))
    }

    /// Drops the links to a CA that was given up before any link led on from it. Returns whether there were any.
    ///
    /// That CA is `removed`, and one of `remaining` has signed such a link.
    pub fn drop_abandoned(&mut self, removed: KeyPin, remaining: &[Certificate]) -> bool {
        let (into, others): (Vec<_>, Vec<_>) =
            self.certificates.iter().cloned().partition(|it| it.pin == removed);
        let has_signed_one = |cas: &[Certificate], links: &[Certificate]| {
            links.iter().any(|link| link.is_link() && cas.iter().any(|ca| ca.has_signed(link)))
        };
        let is_abandoned = has_signed_one(remaining, &into) && !has_signed_one(&into, &others);
        if is_abandoned {
            self.certificates = others;
        }
        is_abandoned
    }

    fn is_older(&self, new: &Certificate, old: &Certificate, published: &PublishedCas) -> bool {
        let position = |ca: &Certificate| published.cas.iter().position(|it| it.pin == ca.pin);
        let successors = Links::new(self.certificates.clone()).successors(std::slice::from_ref(new), &[]);
        successors.iter().any(|it| it.ca.pin == old.pin)
            || position(new)
                .map_or(published.record.removed.contains(&new.pin.short()), |at| Some(at) < position(old))
    }

    fn to_pem(&self) -> String {
        CaBundle::new(self.certificates.clone()).map(|all| all.to_pem()).unwrap_or_default()
    }
}

const MAKE_LINK: &str = "make it as the manual's page on rotation shows";

/// The CA among `known` that has `key`, or else that has signed `link`.
fn find_signer<'a>(
    known: &'a [Certificate],
    key: Option<&PrivateKey>,
    link: Option<&Certificate>,
) -> Result<&'a Certificate, Problem> {
    const APPEND: &str = "if that CA is no longer published, append its certificate to the file";
    let mut cas = known.iter().filter(|ca| ca.may_sign());
    match (key, link) {
        (Some(key), _) => cas
            .find(|ca| ca.pin == key.pin())
            .ok_or_else(|| refusal("the key in --link-key is that of no published CA", APPEND)),
        (None, Some(link)) => cas
            .find(|ca| ca.has_signed(link))
            .ok_or_else(|| refusal("no published CA has signed the link", APPEND)),
        (None, None) => {
            let cause = format!(
                "--link holds no link, which has CA:TRUE and the alternative name URI:{}",
                Certificate::LINK_MARKER
            );
            Err(refusal(&cause, MAKE_LINK))
        }
    }
}

fn refusal(cause: &str, remedy: &str) -> Problem {
    Problem::new(Reason::BadCredentialFile, cause, remedy)
}
