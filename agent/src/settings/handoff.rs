//! `outputs` and `localProxy`.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use super::reader::{Field, FieldError, Reader};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Output {
    pub dir: PathBuf,
    pub group: Option<String>,
    /// A program and its arguments, or nothing.
    pub on_change: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LocalProxy {
    pub listen: Listen,
    pub group: Option<String>,
    pub allow_any_user: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Listen {
    Unix(PathBuf),
    Loopback(SocketAddr),
}

impl Reader<'_> {
    pub fn outputs(&mut self, list: Field) -> Result<Vec<Output>, FieldError> {
        let mut outputs = Vec::new();
        for item in list.items() {
            let fields = self.fields(item, ["dir", "group", "onChange"])?;
            outputs.push(self.output(item, fields)?);
        }
        Ok(outputs)
    }

    pub fn output(&mut self, item: Field, [dir, group, on_change]: [Field; 3]) -> Result<Output, FieldError> {
        let path = self.path(dir)?.ok_or_else(|| item.fault("each needs a `dir`"))?;
        if self.dirs.contains(&path) {
            return Err(dir.fault("another entry has this directory already"));
        }
        self.dirs.push(path.clone());
        Ok(Output { dir: path, group: group.text()?, on_change: self.command(on_change)? })
    }

    fn command(&self, field: Field) -> Result<Vec<String>, FieldError> {
        if field.node.boolean() == Some(false) {
            return Ok(Vec::new());
        }
        if field.node.text().is_some_and(|text| text.trim().contains(' ')) {
            return Err(field.fault("no shell is run, so give a list: [program, argument, ...]"));
        }
        let word = |item: Field| {
            item.node.text().map(str::to_owned).ok_or_else(|| item.fault("expected a list of words"))
        };
        let mut words = field.items().map(word).collect::<Result<Vec<_>, _>>()?;
        if let Some(program) = words.first_mut().filter(|program| program.contains('/')) {
            *program = self.anchor(Path::new(program)).to_string_lossy().into_owned();
        }
        Ok(words)
    }

    pub fn local_proxy(&mut self, field: Field) -> Result<Option<LocalProxy>, FieldError> {
        if field.node.is_null() || field.node.boolean() == Some(false) {
            return Ok(None);
        }
        let [listen, group, any_user] = self.fields(field, ["listen", "group", "allowAnyUser"])?;
        let listen = match listen.read(str::parse)?.ok_or_else(|| field.fault("it needs `listen`"))? {
            Listen::Unix(path) => Listen::Unix(self.anchor(&path)),
            listen => listen,
        };

        LocalProxy::new(listen, group.text()?, any_user.flag()?).map(Some).map_err(|cause| field.fault(cause))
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
