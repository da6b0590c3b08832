//! `outputs` and `localProxy`: two ways to let other programs on the box use its credential.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use keylet_core::limits;

use super::reader::{Field, FieldError, Reader, Section};

/// A directory in which keylet keeps files for another program: a certificate and its key, or the keys of a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub dir: PathBuf,
    pub group: Option<String>,
    /// The program to run after the files change, and its arguments. It is empty if there is none.
    pub on_change: Vec<String>,
}

/// The `localProxy` section: a local listener that forwards requests to the API server with the box's credential.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalProxy {
    pub listen: Listen,
    pub group: Option<String>,
    pub allow_any_user: bool,
}

/// The address on which the local proxy listens.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    Unix(PathBuf),
    Loopback(SocketAddr),
}

impl Reader<'_> {
    pub fn outputs(&mut self, list: Field) -> Result<Vec<Output>, FieldError> {
        let mut outputs = Vec::new();
        for item in list.items_up_to(limits::OUTPUTS)? {
            let mut section = Section::new(item)?;
            let dir = section.field("dir");
            let group = section.field("group");
            let on_change = section.field("onChange");
            self.check_keys(section)?;
            outputs.push(self.output(item, [dir, group, on_change])?);
        }
        Ok(outputs)
    }

    /// Reads the keys that the entries of `outputs`, `certificates` and `volumes` have in common.
    pub fn output(&mut self, item: Field, [dir, group, on_change]: [Field; 3]) -> Result<Output, FieldError> {
        let path = self.path(dir)?.ok_or_else(|| item.error("each needs a `dir`"))?;
        if self.used_dirs.contains(&path) {
            return Err(dir.error("another entry has this directory already"));
        }
        self.used_dirs.push(path.clone());
        Ok(Output { dir: path, group: group.text()?, on_change: self.command(on_change)? })
    }

    /// Reads an `onChange`.
    pub fn command(&self, field: Field) -> Result<Vec<String>, FieldError> {
        if field.is_off() {
            return Ok(Vec::new());
        }
        if field.value.text().is_some_and(|text| text.trim().contains(' ')) {
            return Err(field.error("no shell is run, so give a list: [program, argument, ...]"));
        }
        let word = |item: Field| {
            item.value.text().map(str::to_owned).ok_or_else(|| item.error("expected a list of words"))
        };
        let mut words = field.items_up_to(limits::LIST_ITEMS)?.map(word).collect::<Result<Vec<_>, _>>()?;
        if let Some(program) = words.first_mut().filter(|program| program.contains('/')) {
            *program = self.absolute_path(Path::new(program)).to_string_lossy().into_owned();
        }
        Ok(words)
    }

    pub fn local_proxy(&mut self, field: Field) -> Result<Option<LocalProxy>, FieldError> {
        if field.value.is_null() || field.is_off() {
            return Ok(None);
        }
        let mut section = Section::new(field)?;
        let listen = section.field("listen");
        let group = section.field("group");
        let allow_any_user = section.field("allowAnyUser");
        self.check_keys(section)?;

        let listen = match listen.read(str::parse)?.ok_or_else(|| field.error("it needs `listen`"))? {
            Listen::Unix(path) => Listen::Unix(self.absolute_path(&path)),
            listen => listen,
        };

        LocalProxy::new(listen, group.text()?, allow_any_user.flag()?)
            .map(Some)
            .map_err(|cause| field.error(cause))
    }
}

impl LocalProxy {
    pub fn new(listen: Listen, group: Option<String>, allow_any_user: bool) -> Result<Self, &'static str> {
        match listen {
            Listen::Loopback(_) if group.is_some() => Err("a group can be given only to a unix socket"),
            Listen::Unix(_) if allow_any_user => {
                Err("any user can be allowed only on TCP; give a unix socket a group")
            }
            _ => Ok(Self { listen, group, allow_any_user }),
        }
    }
}

impl FromStr for Listen {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        if let Some(path) =
            text.strip_prefix("unix://").or(text.strip_prefix("unix:")).filter(|path| !path.is_empty())
        {
            return Ok(Self::Unix(path.into()));
        }
        match text.to_ascii_lowercase().replace("localhost", "127.0.0.1").parse::<SocketAddr>() {
            Ok(address) if address.ip().is_loopback() => Ok(Self::Loopback(address)),
            Ok(_) => {
                Err("the proxy lends the credential to whoever connects, so it listens on loopback only")
            }
            Err(_) => Err("expected unix:PATH or 127.0.0.1:PORT"),
        }
    }
}

impl Display for Listen {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Unix(path) => write!(out, "unix:{}", path.display()),
            Self::Loopback(address) => address.fmt(out),
        }
    }
}
