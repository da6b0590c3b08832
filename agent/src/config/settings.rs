//! keylet's own configuration file.

use std::fmt::{self, Display};
use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::{Component, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::schedule::RenewAfter;
use keylet_platform::disk::{self, Disk, RealDisk};

use super::NameTemplate;
use crate::calendar::parse_duration;
use crate::document::{self, Node, Value};
use crate::problem::{Problem, Reason};
use crate::transport::url::ServerUrl;

pub const DEFAULT_CONFIG: &str = "/etc/keylet/config.yaml";
pub const DEFAULT_BOOTSTRAP: &str = "/etc/keylet/bootstrap.kubeconfig";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub node_name: NameTemplate,
    pub bootstrap_kubeconfig: PathBuf,
    pub servers: Vec<ServerUrl>,
    pub renew_after: RenewAfter,
    pub expiration_seconds: Option<u32>,
    pub check_in: Option<Duration>,
    pub on_hardware_change: OnHardwareChange,
    pub outputs: Vec<Output>,
    pub local_proxy: Option<LocalProxy>,
    /// Keys that this version does not know. The box may have been rolled back.
    pub unknown_keys: Vec<Problem>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnHardwareChange {
    Warn,
    Refuse,
    Enroll,
}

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

impl Default for Settings {
    fn default() -> Self {
        Self {
            node_name: NameTemplate::default(),
            bootstrap_kubeconfig: DEFAULT_BOOTSTRAP.into(),
            servers: Vec::new(),
            renew_after: RenewAfter::default(),
            expiration_seconds: None,
            check_in: Some(Duration::from_secs(6 * 3600)),
            on_hardware_change: OnHardwareChange::Warn,
            outputs: Vec::new(),
            local_proxy: None,
            unknown_keys: Vec::new(),
        }
    }
}

impl Settings {
    /// Reads `path`, or else the default file. Only the default may be missing.
    pub fn load(path: Option<&Path>) -> Result<Self, Problem> {
        let file = path.unwrap_or(Path::new(DEFAULT_CONFIG));
        match RealDisk.read(file, limits::FILE_BYTES) {
            Ok(bytes) => Self::parse(&bytes, file),
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_none() => Ok(Self::default()),
            Err(error) => Err(Problem::new(
                Reason::BadConfiguration,
                format_args!("cannot read {}: {error}", file.display()),
                "check the path, and that keylet's user may read the file",
            )),
        }
    }

    /// `file` names the text in messages, and anchors its relative paths.
    pub fn parse(bytes: &[u8], file: &Path) -> Result<Self, Problem> {
        let mut reader = Reader { file, unknown_keys: Vec::new() };
        let root = document::parse(bytes).map_err(|error| reader.problem(error))?;
        let settings = reader.settings(Field { key: "the configuration", node: &root });
        let settings = settings.map_err(|fault| reader.problem(fault))?;
        Ok(Self { unknown_keys: reader.unknown_keys, ..settings })
    }
}

struct Reader<'a> {
    file: &'a Path,
    unknown_keys: Vec<Problem>,
}

#[derive(Clone, Copy)]
struct Field<'a> {
    key: &'a str,
    node: &'a Node,
}

#[derive(thiserror::Error, Debug)]
#[error("line {line}: {key}: {cause}")]
struct Fault {
    line: usize,
    key: String,
    cause: String,
}

impl Reader<'_> {
    fn settings(&mut self, root: Field) -> Result<Settings, Fault> {
        let [name, bootstrap, servers, renew_after, expiration, check_in, hardware, outputs, proxy] = self
            .fields(
                root,
                [
                    "nodeName",
                    "bootstrapKubeconfig",
                    "servers",
                    "renewAfter",
                    "expirationSeconds",
                    "checkIn",
                    "onHardwareChange",
                    "outputs",
                    "localProxy",
                ],
            )?;
        let default = Settings::default();
        Ok(Settings {
            node_name: name.read(str::parse)?.unwrap_or_default(),
            bootstrap_kubeconfig: self.path(bootstrap)?.unwrap_or(default.bootstrap_kubeconfig),
            servers: servers
                .items()
                .filter_map(|item| item.read(str::parse).transpose())
                .collect::<Result<_, _>>()?,
            renew_after: renew_after.read(parse_renew_after)?.unwrap_or_default(),
            expiration_seconds: expiration.read(parse_expiration)?,
            check_in: match check_in.node.boolean() {
                Some(false) => None,
                _ => check_in.read(parse_check_in)?.or(default.check_in),
            },
            on_hardware_change: hardware.read(str::parse)?.unwrap_or(default.on_hardware_change),
            outputs: self.outputs(outputs)?,
            local_proxy: self.local_proxy(proxy)?,
            unknown_keys: Vec::new(),
        })
    }

    fn outputs(&mut self, list: Field) -> Result<Vec<Output>, Fault> {
        let mut outputs: Vec<Output> = Vec::new();
        for item in list.items() {
            let [dir, group, on_change] = self.fields(item, ["dir", "group", "onChange"])?;
            let path = self.path(dir)?.ok_or_else(|| item.fault("each needs a `dir`"))?;
            if outputs.iter().any(|output| output.dir == path) {
                return Err(dir.fault("two outputs cannot share a directory"));
            }
            outputs.push(Output { dir: path, group: group.text()?, on_change: self.command(on_change)? });
        }
        Ok(outputs)
    }

    fn command(&self, field: Field) -> Result<Vec<String>, Fault> {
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

    fn local_proxy(&mut self, field: Field) -> Result<Option<LocalProxy>, Fault> {
        if field.node.is_null() || field.node.boolean() == Some(false) {
            return Ok(None);
        }
        let [listen, group, any_user] = self.fields(field, ["listen", "group", "allowAnyUser"])?;
        let listen = match listen.read(str::parse)?.ok_or_else(|| field.fault("it needs `listen`"))? {
            Listen::Unix(path) => Listen::Unix(self.anchor(&path)),
            listen => listen,
        };
        let allow_any_user = any_user.read(|_| any_user.node.boolean().ok_or("expected true or false"))?;
        LocalProxy::new(listen, group.text()?, allow_any_user == Some(true))
            .map(Some)
            .map_err(|cause| field.fault(cause))
    }

    /// The members of a map, by their `keys` in any letter case. Others are noted.
    fn fields<'a, const N: usize>(
        &mut self,
        map: Field<'a>,
        keys: [&'a str; N],
    ) -> Result<[Field<'a>; N], Fault> {
        let mut fields = keys.map(|key| Field { key, node: map.node.get("") });
        self.fill(map, &mut fields).map(|()| fields)
    }

    fn fill<'a>(&mut self, map: Field<'a>, fields: &mut [Field<'a>]) -> Result<(), Fault> {
        if !matches!(map.node.value, Value::Map(_) | Value::Null) {
            return Err(map.fault("expected `key: value` lines, with a space after each colon"));
        }
        for (key, node) in map.node.members() {
            match fields.iter_mut().find(|field| field.key.eq_ignore_ascii_case(key.trim())) {
                // A lower line number is a value that `<<` brought in from elsewhere.
                Some(field) if field.node.line >= map.node.line.max(1) => {
                    return Err(
                        Field { key, node }.fault(format_args!("it is also set on line {}", field.node.line))
                    );
                }
                Some(field) => field.node = node,
                None => self.note_unknown(key, node.line, fields),
            }
        }
        Ok(())
    }

    fn note_unknown(&mut self, key: &str, line: usize, known: &[Field]) {
        const MOST: usize = 20;
        if self.unknown_keys.len() < MOST {
            let key: String = key.chars().take(64).collect();
            let distance =
                |field: &&Field| strsim::levenshtein(&field.key.to_lowercase(), &key.to_lowercase());
            let nearest = known.iter().min_by_key(distance).map_or("", |field| field.key);
            let problem = self.problem(format_args!(
                "line {line}: unknown key `{key}`; the nearest known key is `{nearest}`"
            ));
            self.unknown_keys.push(problem);
        }
    }

    fn path(&self, field: Field) -> Result<Option<PathBuf>, Fault> {
        Ok(field.text()?.map(|text| self.anchor(Path::new(&text))))
    }

    fn anchor(&self, path: &Path) -> PathBuf {
        let path = disk::parent(self.file).join(path);
        std::path::absolute(&path)
            .unwrap_or(path)
            .components()
            .filter(|part| *part != Component::CurDir)
            .collect()
    }

    fn problem(&self, cause: impl Display) -> Problem {
        let message = format_args!("{}: {cause}", self.file.display());
        Problem::new(
            Reason::BadConfiguration,
            message,
            "correct the file, and try it with `keylet config check`",
        )
    }
}

impl Field<'_> {
    /// An empty value is the same as none.
    fn read<T, E: Display>(self, parse: impl Fn(&str) -> Result<T, E>) -> Result<Option<T>, Fault> {
        self.text()?.map(|text| parse(&text).map_err(|cause| self.fault(cause))).transpose()
    }

    fn text(self) -> Result<Option<String>, Fault> {
        match &self.node.value {
            Value::Map(_) => Err(self.fault("expected one value; put one that starts with `{` in quotes")),
            Value::List(_) => Err(self.fault("expected one value, not a list")),
            _ => Ok(self.node.text().map(str::trim).filter(|text| !text.is_empty()).map(str::to_owned)),
        }
    }

    /// One value stands for a list of one.
    fn items(self) -> impl Iterator<Item = Self> {
        let single = Some(self.node).filter(|node| !matches!(node.value, Value::List(_) | Value::Null));
        self.node.items().iter().chain(single).map(move |node| Self { node, ..self })
    }

    fn fault(self, cause: impl Display) -> Fault {
        Fault { line: self.node.line, key: self.key.to_owned(), cause: cause.to_string() }
    }
}

fn parse_renew_after(text: &str) -> Result<RenewAfter, &'static str> {
    let value = match text.strip_suffix('%') {
        Some(number) => number.trim().parse().ok().and_then(RenewAfter::percent),
        None => parse_duration(text).ok().and_then(RenewAfter::span),
    };
    value.ok_or("expected a whole percentage from 1% to 90%, or a duration such as 7d or 1h30m")
}

fn parse_expiration(text: &str) -> Result<u32, &'static str> {
    let seconds = text
        .replace('_', "")
        .parse()
        .ok()
        .filter(|seconds| (600..=i32::MAX.unsigned_abs()).contains(seconds));
    seconds.ok_or("expected a whole number of seconds from 600, which is Kubernetes' least, to 2147483647")
}

fn parse_check_in(text: &str) -> Result<Duration, &'static str> {
    let span = parse_duration(text).ok().filter(|span| *span >= Duration::from_secs(1));
    span.ok_or("expected `off`, or a duration of at least 1s, such as 6h")
}

impl FromStr for OnHardwareChange {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "warn" => Ok(Self::Warn),
            "refuse" => Ok(Self::Refuse),
            "enroll" | "enrol" => Ok(Self::Enroll),
            _ => Err("expected warn, refuse or enroll"),
        }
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

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Settings, Problem> {
        Settings::parse(text.as_bytes(), Path::new("/etc/keylet/config.yaml"))
    }

    #[test]
    fn an_untidy_file_means_the_same_as_a_tidy_one() {
        let tidy = parse("renewAfter: 40%\ncheckIn: off\nonHardwareChange: refuse\nservers: [https://a:1]\n")
            .unwrap();
        let untidy = "\u{feff}renewafter: '40 % '\r\nCheckIn: False\r\nonHardwareChange: Refuse \r\nservers: HTTPS://A:1/";
        assert_eq!(parse(untidy).unwrap(), tidy);
        assert_eq!((tidy.check_in, tidy.renew_after), (None, RenewAfter::percent(40).unwrap()));
        assert_eq!(parse("# nothing\n").unwrap(), Settings::default());
    }

    #[test]
    fn an_unknown_key_is_named_with_its_line_and_its_neighbour() {
        let settings = parse("checkIn: 1h\noutputs:\n- dir: out\n  onChnage: [x]\n").unwrap();
        assert_eq!(settings.outputs[0].dir, Path::new("/etc/keylet/out"));
        assert!(
            settings.unknown_keys[0]
                .message
                .ends_with("line 4: unknown key `onChnage`; the nearest known key is `onChange`")
        );
    }

    #[test]
    fn a_bad_value_is_named_with_its_line() {
        for bad in [
            "renewAfter: 95%",
            "expirationSeconds: 599",
            "nodeName: {serial}",
            "checkIn: 1h",
            "servers: [http://a]",
            "localProxy: {listen: '0.0.0.0:1'}",
            "outputs: [{dir: a}, {dir: ./a}]",
            "outputs: [{dir: a, onChange: systemctl reload x}]",
        ] {
            let problem = parse(&format!("checkIn: 1h\n{bad}\n")).unwrap_err();
            assert!(problem.message.contains("line 2: "), "{bad}: {problem}");
        }
    }

    #[test]
    fn the_example_in_the_manual_is_valid() {
        let page = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/configuration.md"))
            .unwrap();
        let example = page.split("```yaml\n").nth(1).unwrap().split("```").next().unwrap();
        let settings = parse(example).unwrap();
        assert!(settings.unknown_keys.is_empty() && settings.local_proxy.is_some());
    }
}
