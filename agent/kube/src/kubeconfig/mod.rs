//! Reads kubeconfigs, with the same result as kubectl, and writes them.

mod entry;
mod plugin;
pub mod write;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use keylet_core::limits;
use keylet_platform::disk::Disk;
use zeroize::Zeroizing;

use self::entry::Entry;
use crate::credential::{Credential, ExecConfig};
use crate::identity::IntendedIdentity;
use crate::pki::KeyStore;
use crate::problem::{Problem, Reason};
use crate::transport::Endpoint;
use crate::yaml::{self, Data, SyntaxError, Value};

const SERVICE_ACCOUNT: &str = "/var/run/secrets/kubernetes.io/serviceaccount";

/// The files that a kubeconfig is read from, and the context to use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KubeconfigSource {
    files: Vec<PathBuf>,
    /// With kubectl's own search, a pod's service account stands in when no file exists.
    in_cluster: bool,
    pub context: Option<String>,
}

/// An API server and the means to authenticate to it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientConfig {
    pub endpoint: Endpoint,
    pub login: AuthInfo,
}

/// A kubeconfig's user, with its credential loaded.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct AuthInfo {
    /// The user's name in the kubeconfig.
    pub user: String,
    pub credential: Credential,
    /// Set only where `credential` is empty: as in kubectl, a static credential turns a plugin off.
    pub plugin: Option<ExecConfig>,
    pub intended: IntendedIdentity,
}

/// Why a kubeconfig cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum KubeconfigError {
    #[error("there is no kubeconfig at {0}")]
    Missing(String),
    #[error("cannot read {}: {cause}", file.display())]
    Unreadable { file: PathBuf, cause: std::io::Error },
    #[error("{}: {cause}", file.display())]
    Syntax { file: PathBuf, cause: SyntaxError },
    #[error("{}: line {line}: {cause}", file.display())]
    Invalid { file: PathBuf, line: usize, cause: String },
    #[error("{files}: {cause}")]
    Incomplete { files: String, cause: String },
}

impl From<KubeconfigError> for Problem {
    fn from(error: KubeconfigError) -> Self {
        let remedy = match error {
            KubeconfigError::Missing(_) => "check the path, or name a file with --kubeconfig",
            KubeconfigError::Unreadable { ref cause, .. } if cause.kind() == ErrorKind::FileTooLarge => {
                "make it smaller: `kubectl config view --minify --raw` keeps only the current context"
            }
            KubeconfigError::Unreadable { .. } => {
                "check that the file exists and that keylet's user may read it"
            }
            _ => {
                "correct the file; `kubectl --kubeconfig FILE config view --minify` shows how kubectl reads it"
            }
        };
        Self::new(Reason::BadCredentialFile, error, remedy)
    }
}

impl KubeconfigSource {
    /// Exactly this file.
    pub fn file(path: impl Into<PathBuf>) -> Self {
        Self { files: vec![path.into()], in_cluster: false, context: None }
    }

    /// One file, or several with colons between them, as in `KUBECONFIG`.
    pub fn list(paths: &Path) -> Self {
        if paths.exists() {
            return Self::file(paths);
        }
        let files = std::env::split_paths(paths).filter(|path| !path.as_os_str().is_empty()).collect();
        Self { files, in_cluster: false, context: None }
    }

    /// kubectl's search: `KUBECONFIG`, else `~/.kube/config`, else a pod's service account.
    pub fn from_environment() -> Self {
        let home = || Path::new(&std::env::var_os("HOME").unwrap_or_default()).join(".kube/config");
        let paths =
            std::env::var_os("KUBECONFIG").filter(|list| !list.is_empty()).map_or_else(home, PathBuf::from);
        Self { in_cluster: true, ..Self::list(&paths) }
    }

    /// Reads and merges the files. Every path that is looked at, now or later, is added to `touched`.
    pub fn open<'a>(
        &self,
        disk: &'a dyn Disk,
        touched: &'a mut Vec<PathBuf>,
    ) -> Result<Kubeconfig<'a>, KubeconfigError> {
        touched.extend(self.files.iter().cloned());
        let mut config = Kubeconfig::empty(self.to_string(), Files { disk, touched });
        let mut found = Vec::new();
        for file in &self.files {
            match disk.read(file, limits::FILE_BYTES) {
                Ok(bytes) => {
                    config.filled_files += usize::from(!bytes.is_empty());
                    config.merge(file, &Zeroizing::new(bytes))?
                }
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                Err(cause) => return Err(KubeconfigError::Unreadable { file: file.clone(), cause }),
            }
            found.push(file.to_string_lossy());
        }
        match in_cluster().filter(|_| self.in_cluster && config.clusters.is_empty()) {
            Some(text) => {
                config.name = format!("the pod's service account in {SERVICE_ACCOUNT}");
                config.merge(&Path::new(SERVICE_ACCOUNT).join("in-cluster"), text.as_bytes())?
            }
            None if found.is_empty() => return Err(KubeconfigError::Missing(self.to_string())),
            None => config.name = found.join(":"),
        }
        config.context = self.context.clone().or(config.context);
        Ok(config)
    }

    /// Reads the files, and returns the server and user of the selected context.
    pub fn load(&self, disk: &dyn Disk, touched: &mut Vec<PathBuf>) -> Result<ClientConfig, KubeconfigError> {
        self.open(disk, touched)?.access()
    }
}

impl std::fmt::Display for KubeconfigSource {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(&self.files.iter().map(|file| file.to_string_lossy()).collect::<Vec<_>>().join(":"))
    }
}

impl ClientConfig {
    /// Whether `other` differs in nothing but the credential.
    pub fn is_same_user(&self, other: &Self) -> bool {
        self.endpoint == other.endpoint && self.login.user == other.login.user
    }
}

impl AuthInfo {
    pub fn is_anonymous(&self) -> bool {
        self.credential.is_empty() && self.plugin.is_none()
    }
}

/// A kubeconfig, merged from its files. As in kubectl, only the entries that are used are checked.
pub struct Kubeconfig<'a> {
    /// What it was read from, for messages. Files that do not exist are left out.
    pub name: String,
    /// How many of the source's files were there and not empty.
    pub filled_files: usize,
    files: Files<'a>,
    clusters: Vec<Entry>,
    users: Vec<Entry>,
    contexts: Vec<Entry>,
    context: Option<String>,
}

/// Reads the files that a kubeconfig names, and records their paths so that they can be watched.
struct Files<'a> {
    disk: &'a dyn Disk,
    touched: &'a mut Vec<PathBuf>,
}

impl<'a> Kubeconfig<'a> {
    /// Parses text that was read already.
    /// `file` names it in messages, and relative paths start at its directory.
    pub fn parse(
        file: &Path,
        bytes: &[u8],
        disk: &'a dyn Disk,
        touched: &'a mut Vec<PathBuf>,
    ) -> Result<Self, KubeconfigError> {
        let mut config = Self::empty(file.display().to_string(), Files { disk, touched });
        config.merge(file, bytes).map(|()| config)
    }

    /// The server and the user of the selected context.
    pub fn access(&mut self) -> Result<ClientConfig, KubeconfigError> {
        // Both are read before either may fail, so that all of their files are watched.
        let (endpoint, login) = (self.endpoint(), self.login());
        Ok(ClientConfig { endpoint: endpoint?, login: login? })
    }

    /// The server of the selected context.
    pub fn endpoint(&mut self) -> Result<Endpoint, KubeconfigError> {
        self.cluster()?.clone().endpoint(&mut self.files)
    }

    /// The server and inline CA of a kubeconfig that came over the network.
    ///
    /// Anything that could point keylet at a local file or a proxy is ignored.
    pub fn published_endpoint(&self) -> Result<Endpoint, KubeconfigError> {
        self.cluster()?.published_endpoint()
    }

    /// The inline CA alone, for when the server is known already.
    pub fn published_ca(&self) -> Result<crate::pki::CaBundle, KubeconfigError> {
        self.cluster()?.published_ca()
    }

    /// The user of the selected context. One that is not defined has no credential, as in kubectl.
    pub fn login(&mut self) -> Result<AuthInfo, KubeconfigError> {
        let Some(user) = find(&self.users, self.selected("user")?) else { return Ok(AuthInfo::default()) };
        let credential = user.credential(&mut self.files)?;
        let plugin = match user.body.get("exec") {
            exec if exec.is_null() || !credential.is_empty() => None,
            exec => {
                let cluster = self.cluster().cloned();
                Some(plugin::read(user, exec, cluster, &mut self.files)?)
            }
        };
        Ok(AuthInfo { user: user.name.clone(), credential, plugin, intended: user.intended()? })
    }

    /// The path of the user's certificate, unless that is inline, absent, or named as for a key in another `store`.
    pub fn certificate_file(&self, store: KeyStore) -> Option<PathBuf> {
        let key = if store == KeyStore::Tpm { write::TPM_FILE_KEY } else { "client-certificate" };
        find(&self.users, self.selected("user").ok()?)?.path(key).ok()?
    }

    fn empty(name: String, files: Files<'a>) -> Self {
        Self {
            filled_files: 0,
            name,
            files,
            clusters: Vec::new(),
            users: Vec::new(),
            contexts: Vec::new(),
            context: None,
        }
    }

    /// The first file to define a name supplies that whole entry.
    fn merge(&mut self, file: &Path, bytes: &[u8]) -> Result<(), KubeconfigError> {
        let root =
            yaml::parse(bytes).map_err(|cause| KubeconfigError::Syntax { file: file.to_owned(), cause })?;
        let top = Entry { name: String::new(), file: file.to_owned(), body: Value::default() };
        if !matches!(root.data, Data::Map(_) | Data::Null) {
            return Err(
                top.invalid(&root, "this is not a kubeconfig, which has `clusters`, `users` and `contexts`")
            );
        }
        for (kind, entries) in
            [("cluster", &mut self.clusters), ("user", &mut self.users), ("context", &mut self.contexts)]
        {
            let list = root.get(&format!("{kind}s"));
            if !matches!(list.data, Data::List(_) | Data::Null) {
                return Err(top.invalid(list, format_args!("`{kind}s` must be a list")));
            }
            let name_of = |item: &Value| item.text_at("name").unwrap_or_default().to_owned();
            let mut names: Vec<String> = list.items().iter().map(name_of).collect();
            names.sort_unstable();
            if let Some([name, _]) = names.windows(2).find(|pair| pair[0] == pair[1]) {
                let second = list.items().iter().filter(|item| name_of(item) == *name).nth(1).unwrap_or(list);
                return Err(top.invalid(second, format_args!("there are two {kind}s named `{name}`")));
            }
            for item in list.items() {
                entries.push(Entry {
                    name: name_of(item),
                    file: file.to_owned(),
                    body: item.get(kind).clone(),
                });
            }
        }
        let context = root.text_at("current-context").filter(|name| !name.is_empty());
        self.context = self.context.take().or(context.map(str::to_owned));
        Ok(())
    }

    /// The name of the selected `cluster` or `user`. Without a context it is empty, as in `cluster-info`.
    fn selected(&self, kind: &str) -> Result<&str, KubeconfigError> {
        let Some(name) = &self.context else { return Ok("") };
        let context = find(&self.contexts, name)
            .ok_or_else(|| self.incomplete(format!("there is no context `{name}`")))?;
        Ok(context.body.text_at(kind).unwrap_or_default())
    }

    fn cluster(&self) -> Result<&Entry, KubeconfigError> {
        let name = self.selected("cluster")?;
        find(&self.clusters, name).ok_or_else(|| {
            self.incomplete(match self.context {
                _ if self.clusters.is_empty() => "it has no `clusters`".to_owned(),
                None => "`current-context` is not set".to_owned(),
                Some(_) => format!("there is no cluster `{name}`"),
            })
        })
    }

    fn incomplete(&self, cause: String) -> KubeconfigError {
        KubeconfigError::Incomplete { files: self.name.clone(), cause }
    }
}

fn find<'a>(entries: &'a [Entry], name: &str) -> Option<&'a Entry> {
    entries.iter().find(|entry| entry.name == name)
}

/// A pod's configuration, as a kubeconfig that lies beside the service account's files.
fn in_cluster() -> Option<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let (host, port) = (variable("KUBERNETES_SERVICE_HOST")?, variable("KUBERNETES_SERVICE_PORT")?);
    let server = if host.contains(':') {
        format!("https://[{host}]:{port}")
    } else {
        format!("https://{host}:{port}")
    };
    let cluster = format!("{{server: {}, certificate-authority: ca.crt}}", yaml::Quoted(&server));
    Some(format!("clusters: [{{cluster: {cluster}}}]\nusers: [{{user: {{tokenFile: token}}}}]\n"))
}
