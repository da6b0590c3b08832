//! `tokens`: service-account tokens that are kept in files.

use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::api::token_request::TokenRequest;
use keylet_kube::api::volume::NamespacedName;
use keylet_kube::identity::NameError;
use keylet_kube::template::Template;
use keylet_platform::disk;

use super::reader::{Field, FieldError, Reader, Section};
use super::{ExtraCertificate, PlaceholderValues, parse_expiration};

/// One entry of `tokens`: a service-account token to request, and the file to keep it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenFile {
    /// The `NAMESPACE/NAME` of the service account.
    account: Template,
    audiences: Vec<String>,
    expiration_seconds: u32,
    /// The `dir` of the entry of `certificates` whose certificate requests the token. `None` means the box's own.
    pub requester_dir: Option<PathBuf>,
    pub file: PathBuf,
    pub group: Option<String>,
    /// The program to run after the file changes, and its arguments. It is empty if there is none.
    pub on_change: Vec<String>,
}

impl TokenFile {
    /// The token that this box is to request.
    pub fn request(&self, values: &PlaceholderValues) -> Result<TokenRequest, NameError> {
        let NamespacedName { namespace, name: account } = values.object_name(&self.account)?;
        Ok(TokenRequest {
            namespace,
            account,
            audiences: self.audiences.clone(),
            expiration_seconds: self.expiration_seconds,
        })
    }

    /// The file beside the token's that exists while its hook is due.
    pub fn hook_marker(&self) -> PathBuf {
        disk::temporary_path(&self.file).with_extension("hook-due")
    }
}

impl Reader<'_> {
    pub fn tokens(
        &mut self,
        list: Field,
        certificates: &[ExtraCertificate],
    ) -> Result<Vec<TokenFile>, FieldError> {
        let mut tokens: Vec<TokenFile> = Vec::new();
        for item in list.items_up_to(limits::TOKEN_FILES)? {
            let mut section = Section::new(item)?;
            let service_account = section.field("serviceAccount");
            let app = section.field("app");
            let audience = section.field("audience");
            let expiration_seconds = section.field("expirationSeconds");
            let file = section.field("file");
            let group = section.field("group");
            let on_change = section.field("onChange");
            self.check_keys(section)?;

            let audiences = audience.list(|text| Ok::<_, &str>(text.to_owned()))?;
            let (Some(account), Some(path), false) =
                (self.object_name(service_account)?, self.path(file)?, audiences.is_empty())
            else {
                return Err(item.error("each needs `serviceAccount`, `audience` and `file`"));
            };
            if tokens.iter().any(|other| other.file == path) {
                return Err(file.error("another entry has this file already"));
            }
            tokens.push(TokenFile {
                requester_dir: ExtraCertificate::dir_of_app(certificates, app)?,
                expiration_seconds: expiration_seconds.read(parse_expiration)?.unwrap_or(3600),
                on_change: self.command(on_change)?,
                account,
                audiences,
                group: group.text()?,
                file: path,
            });
        }
        Ok(tokens)
    }
}
