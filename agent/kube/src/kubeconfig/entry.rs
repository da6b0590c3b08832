//! One cluster or user of a kubeconfig, and the files that it names.

use std::fmt::Display;
use std::path::PathBuf;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_platform::disk;
use zeroize::Zeroizing;

use super::write::TPM_FILE_KEY;
use super::{Files, KubeconfigError};
use crate::credential::{BearerToken, Credential};
use crate::identity::IntendedIdentity;
use crate::pki::{CaBundle, Certificate, CertifiedKey, PkiError, PrivateKey};
use crate::transport::{Endpoint, Trust};
use crate::yaml::{Data, Value};

/// Settings of a user that are refused. Ignoring one would make keylet act as another user than kubectl does.
const UNSUPPORTED: [&str; 7] =
    ["auth-provider", "username", "password", "as", "as-uid", "as-groups", "as-user-extra"];

/// A named cluster, user or context, and the file that defines it.
#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    pub file: PathBuf,
    pub body: Value,
}

type Result<T> = std::result::Result<T, KubeconfigError>;

impl Entry {
    pub fn endpoint(&self, files: &mut Files) -> Result<Endpoint> {
        let insecure = self.body.get("insecure-skip-tls-verify");
        let trust =
            match (self.pem("certificate-authority", files, CaBundle::from_pem)?, self.flag(insecure)?) {
                (Some(_), true) => {
                    return Err(self.invalid(insecure, "insecure-skip-tls-verify cannot be used with a CA"));
                }
                (Some(bundle), false) => Trust::Roots(bundle),
                (None, true) => Trust::SkipVerify,
                (None, false) => Trust::System,
            };
        Ok(Endpoint {
            // Where nothing is verified, a name that cannot be sent does no harm.
            tls_name: match self.parsed("tls-server-name") {
                Err(_) if trust == Trust::SkipVerify => None,
                name => name?,
            },
            proxy: self.parsed("proxy-url")?,
            ..Endpoint::new(self.server()?, trust)
        })
    }

    pub fn published_endpoint(&self) -> Result<Endpoint> {
        Ok(Endpoint::new(self.server()?, Trust::Roots(self.published_ca()?)))
    }

    pub fn published_ca(&self) -> Result<CaBundle> {
        let bundle = self.inline("certificate-authority-data", CaBundle::from_pem)?;
        bundle.ok_or_else(|| self.invalid(&self.body, "the cluster has no certificate-authority-data"))
    }

    pub fn credential(&self, files: &mut Files) -> Result<Credential> {
        let is_set = |value: &Value| {
            value.text().is_some_and(|text| !text.is_empty())
                || value.items().len() + value.members().len() > 0
        };
        if let Some(key) = UNSUPPORTED.iter().find(|key| is_set(self.body.get(key))) {
            let cause = format_args!("`{key}` is not supported; use a token, a client certificate or `exec`");
            return Err(self.invalid(self.body.get(key), cause));
        }
        let [certificate_member, key_member] = match self.path(TPM_FILE_KEY)? {
            Some(_) => [TPM_FILE_KEY; 2],
            None => ["client-certificate", "client-key"],
        };
        let chain = self.pem(certificate_member, files, Certificate::chain_from_pem);
        let leaf = chain.as_ref().ok().and_then(|chain| chain.as_ref()?.first());
        let read_key = |pem: &[u8]| PrivateKey::from_pem_for(pem, leaf.ok_or(PkiError::NoCertificate)?);
        let (key, token) = (self.pem(key_member, files, read_key), self.token(files));
        let pair = match (chain?, key) {
            (Some(chain), key) => {
                let key =
                    key?.ok_or_else(|| self.invalid(&self.body, "client-certificate needs a client-key"))?;
                let place = |key| self.text(key).ok().flatten().unwrap_or("the inline one");
                let files =
                    format!("certificate: {}; key: {}", place("client-certificate"), place("client-key"));
                Some(
                    CertifiedKey::new(chain, key)
                        .map_err(|cause| self.invalid(&self.body, format_args!("{cause} ({files})")))?,
                )
            }
            (None, _) => None,
        };
        Ok(Credential { pair, token: token? })
    }

    /// The identity that the user's extension `keylet` names.
    pub fn intended(&self) -> Result<IntendedIdentity> {
        let extensions = self.body.get("extensions").items();
        let own = extensions.iter().find(|entry| entry.text_at("name") == Some("keylet"));
        let own = Self {
            body: own.map(|entry| entry.get("extension").clone()).unwrap_or_default(),
            ..self.clone()
        };
        Ok(IntendedIdentity { kind: own.parsed("identity")?, name: own.parsed("nodeName")? })
    }

    /// The token in `tokenFile` if that holds one, else the inline token.
    fn token(&self, files: &mut Files) -> Result<Option<BearerToken>> {
        let inline = self.text("token")?.map(BearerToken::parse).transpose();
        let inline = inline.map_err(|cause| self.invalid(self.body.get("token"), cause));
        let Some(path) = self.path("tokenFile")? else { return inline };
        let wrong = |cause: &dyn Display| {
            self.invalid(self.body.get("tokenFile"), format_args!("tokenFile {}: {cause}", path.display()))
        };
        let token = files.read(path.clone()).and_then(|bytes| {
            let text = crate::text::decode(&bytes).map_err(|cause| wrong(&cause))?;
            BearerToken::parse(&text).map_err(|cause| wrong(&cause))
        });
        token.map(Some).or_else(|error| inline?.map(Some).ok_or(error))
    }

    fn server(&self) -> Result<crate::transport::url::ServerUrl> {
        self.parsed("server")?.ok_or_else(|| self.invalid(&self.body, "the cluster has no `server`"))
    }

    /// Parses the PEM in the file that `key` names, or else in `key-data`.
    fn pem<T>(
        &self,
        key: &str,
        files: &mut Files,
        parse: impl Fn(&[u8]) -> std::result::Result<T, PkiError>,
    ) -> Result<Option<T>> {
        let inline = format!("{key}-data");
        let Some(path) = self.path(key)? else { return self.inline(&inline, parse) };
        let value = self.body.get(key);
        if self.text(&inline)?.is_some() {
            return Err(self.invalid(value, format_args!("{key} and {inline} are both set; keep one")));
        }
        let parsed = parse(&files.read(path.clone())?);
        parsed
            .map(Some)
            .map_err(|cause| self.invalid(value, format_args!("{key} {}: {cause}", path.display())))
    }

    fn inline<T>(
        &self,
        key: &str,
        parse: impl Fn(&[u8]) -> std::result::Result<T, PkiError>,
    ) -> Result<Option<T>> {
        let Some(text) = self.text(key)? else { return Ok(None) };
        let wrong = |cause: &dyn Display| self.invalid(self.body.get(key), format_args!("{key}: {cause}"));
        let digits = Zeroizing::new(text.replace(char::is_whitespace, ""));
        let bytes =
            BASE64_STANDARD.decode(&*digits).map_err(|_| wrong(&"it is not base64, or is cut short"))?;
        parse(&Zeroizing::new(bytes)).map(Some).map_err(|cause| wrong(&cause))
    }

    fn parsed<T: std::str::FromStr<Err: Display>>(&self, key: &str) -> Result<Option<T>> {
        let parsed = self.text(key)?.map(str::parse).transpose();
        parsed.map_err(|cause| self.invalid(self.body.get(key), format_args!("{key}: {cause}")))
    }

    /// The path that `key` holds, relative to the file that defines the entry.
    pub fn path(&self, key: &str) -> Result<Option<PathBuf>> {
        Ok(self.text(key)?.map(|path| disk::parent(&self.file).join(path)))
    }

    fn text(&self, key: &str) -> Result<Option<&str>> {
        let value = self.body.get(key);
        match value.data {
            Data::List(_) | Data::Map(_) => Err(self.invalid(value, format_args!("`{key}` must be text"))),
            _ => Ok(value.text().map(str::trim).filter(|text| !text.is_empty())),
        }
    }

    pub fn flag(&self, value: &Value) -> Result<bool> {
        let flag = if value.is_null() { Some(false) } else { value.boolean() };
        flag.ok_or_else(|| self.invalid(value, "expected true or false"))
    }

    pub fn invalid(&self, value: &Value, cause: impl Display) -> KubeconfigError {
        KubeconfigError::Invalid {
            file: self.file.clone(),
            line: value.line.max(1),
            cause: cause.to_string(),
        }
    }
}

impl Files<'_> {
    fn read(&mut self, file: PathBuf) -> Result<Zeroizing<Vec<u8>>> {
        self.touched.push(file.clone());
        let bytes = self.disk.read(&file, limits::FILE_BYTES);
        bytes.map(Zeroizing::new).map_err(|cause| KubeconfigError::Unreadable { file, cause })
    }
}
