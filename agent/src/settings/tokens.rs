//! `tokens`: service-account tokens that are kept in files.

use std::path::PathBuf;

use keylet_core::limits;
use keylet_kube::api::token_request::TokenRequest;
use keylet_kube::identity::{AppName, NodeName};

use super::reader::{Field, FieldError, Reader, Section};
use super::{ExtraCertificate, parse_expiration};

/// One entry of `tokens`: a service-account token to request, and the file to keep it in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TokenFile {
    pub request: TokenRequest,
    /// The `dir` of the entry of `certificates` whose certificate requests the token. `None` means the box's own.
    pub requester_dir: Option<PathBuf>,
    pub file: PathBuf,
    pub group: Option<String>,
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
            self.check_keys(section)?;

            let audiences = audience.list(|text| Ok::<_, &str>(text.to_owned()))?;
            let (Some((namespace, account)), Some(path), false) =
                (service_account.read(parse_account)?, self.path(file)?, audiences.is_empty())
            else {
                return Err(item.error("each needs `serviceAccount`, `audience` and `file`"));
            };
            if tokens.iter().any(|other| other.file == path) {
                return Err(file.error("another entry has this file already"));
            }
            let find = |name: AppName| {
                let entry = certificates.iter().find(|entry| entry.app() == Some(&name));
                entry.map(|entry| entry.output.dir.clone()).ok_or_else(|| {
                    app.error(format_args!("`certificates` needs an entry with `app: {name}` and a `dir`"))
                })
            };
            tokens.push(TokenFile {
                requester_dir: app.read(str::parse)?.map(find).transpose()?,
                request: TokenRequest {
                    expiration_seconds: expiration_seconds.read(parse_expiration)?.unwrap_or(3600),
                    namespace,
                    account,
                    audiences,
                },
                group: group.text()?,
                file: path,
            });
        }
        Ok(tokens)
    }
}

fn parse_account(text: &str) -> Result<(NodeName, NodeName), &'static str> {
    let parts =
        text.split_once('/').and_then(|(namespace, name)| namespace.parse().ok().zip(name.parse().ok()));
    parts.ok_or("expected NAMESPACE/NAME")
}
