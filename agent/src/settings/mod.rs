//! keylet's configuration file: YAML text in, validated [`Settings`] out.
//!
//! To add a setting:
//!
//! 1. Give [`Settings`] a field, and its default in `Settings::default`.
//! 2. In `Reader::settings`, look its key up with `section.field("myKey")` and parse that into the field. The lookup
//!    is also what makes the key known, so there is no list of keys to keep in step.
//! 3. Describe it in `docs/configuration.md`.
//!
//! A setting inside a section, such as `node` or `webhooks`, goes into that section's module in the same way.

mod certificates;
mod conflicts;
mod handoff;
mod name_template;
mod node;
mod placeholders;
mod reader;
mod tokens;
mod volumes;
mod webhooks;

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use keylet_core::limits;
use keylet_core::schedule::RenewAfter;
use keylet_kube::api::lease::RotationTarget;
use keylet_kube::calendar::parse_duration;
use keylet_kube::pki::KeyStore;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::{ProxyUrl, ServerUrl};
use keylet_kube::yaml;
use keylet_platform::disk::Disk;
use keylet_platform::tpm;

pub use self::certificates::ExtraCertificate;
pub(crate) use self::conflicts::{app_needed, node_needed};
pub use self::handoff::{Listen, LocalProxy, Output};
pub use self::name_template::NameTemplate;
pub use self::node::NodeSettings;
pub use self::placeholders::{BoxLabels, PlaceholderValues};
use self::reader::{Field, FieldError, Reader, Section};
pub use self::tokens::TokenFile;
pub use self::volumes::{Refresh, Volume};
pub use self::webhooks::Webhook;

/// The configuration file that is read when none is given.
pub const DEFAULT_CONFIG: &str = "/etc/keylet/config.yaml";
/// The default of `bootstrapKubeconfig`.
pub const DEFAULT_BOOTSTRAP: &str = "/etc/keylet/bootstrap.kubeconfig";

/// The validated configuration, with defaults filled in. Each field is the key of the same name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    pub node_name: NameTemplate,
    pub bootstrap_kubeconfig: PathBuf,
    pub servers: Vec<ServerUrl>,
    pub renew_after: RenewAfter,
    pub expiration_seconds: Option<u32>,
    /// The time between check-ins, or `None` if they are off.
    pub check_in: Option<Duration>,
    pub on_hardware_change: OnHardwareChange,
    /// `None` if it is not set: a key that is in a TPM then stays there, and any other is a file.
    pub key_store: Option<KeyStore>,
    pub tpm_device: PathBuf,
    pub metrics_file: Option<PathBuf>,
    pub node: NodeSettings,
    pub outputs: Vec<Output>,
    pub certificates: Vec<ExtraCertificate>,
    pub tokens: Vec<TokenFile>,
    pub volumes: Vec<Volume>,
    /// The keys of the labels that any placeholder names.
    pub label_keys: Vec<String>,
    pub local_proxy: Option<LocalProxy>,
    /// The proxy through which the Services of `webhooks` are reached.
    pub service_tunnel: Option<ProxyUrl>,
    pub webhooks: Vec<Webhook>,
    /// A warning for each key or placeholder that this version does not know. It is no error: the box may have been rolled back.
    pub unknown_keys: Vec<Problem>,
}

/// What to do when the stored key was made on another machine, as after a disk is copied or moved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnHardwareChange {
    Warn,
    Refuse,
    Enroll,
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
            key_store: None,
            tpm_device: tpm::DEFAULT_DEVICE.into(),
            metrics_file: None,
            node: NodeSettings::default(),
            outputs: Vec::new(),
            certificates: Vec::new(),
            tokens: Vec::new(),
            volumes: Vec::new(),
            label_keys: Vec::new(),
            local_proxy: None,
            service_tunnel: None,
            webhooks: Vec::new(),
            unknown_keys: Vec::new(),
        }
    }
}

impl Settings {
    /// Reads `path`, or else the default file. Only the default may be missing.
    pub fn load(disk: &dyn Disk, path: Option<&Path>) -> Result<Self, Problem> {
        let file = path.unwrap_or(Path::new(DEFAULT_CONFIG));
        match disk.read(file, limits::FILE_BYTES) {
            Ok(bytes) => Self::parse(&bytes, file),
            Err(error) if error.kind() == ErrorKind::NotFound && path.is_none() => Ok(Self::default()),
            Err(error) => Err(Problem::new(
                Reason::BadConfiguration,
                format_args!("cannot read {}: {error}", file.display()),
                "check the path, and that keylet's user may read the file",
            )),
        }
    }

    /// Parses the contents of `file`, which is named in messages and is where relative paths start.
    pub fn parse(bytes: &[u8], file: &Path) -> Result<Self, Problem> {
        let mut reader =
            Reader { file, unknown_keys: Vec::new(), used_dirs: Vec::new(), label_keys: Vec::new() };
        let root = yaml::parse(bytes).map_err(|error| reader.problem(error))?;
        let settings = reader.settings(Field { key: "the configuration", value: &root });
        let settings = settings.map_err(|error| reader.problem(error))?;
        Ok(Self { unknown_keys: reader.unknown_keys, label_keys: reader.label_keys, ..settings })
    }

    /// The `dir` of each entry of `certificates` that `target` includes.
    pub fn certificate_dirs(&self, target: &RotationTarget) -> Vec<PathBuf> {
        let is_included = |entry: &&ExtraCertificate| match target {
            RotationTarget::App(app) => entry.app() == Some(app),
            _ => *target == RotationTarget::All,
        };
        self.certificates.iter().filter(is_included).map(|entry| entry.output.dir.clone()).collect()
    }
}

impl Reader<'_> {
    fn settings(&mut self, root: Field) -> Result<Settings, FieldError> {
        let mut section = Section::new(root)?;
        let node_name = section.field("nodeName");
        let bootstrap_kubeconfig = section.field("bootstrapKubeconfig");
        let servers = section.field("servers");
        let renew_after = section.field("renewAfter");
        let expiration_seconds = section.field("expirationSeconds");
        let check_in = section.field("checkIn");
        let on_hardware_change = section.field("onHardwareChange");
        let key_store = section.field("keyStore");
        let tpm_device = section.field("tpmDevice");
        let metrics_file = section.field("metricsFile");
        let node = section.field("node");
        let outputs = section.field("outputs");
        let certificates = section.field("certificates");
        let tokens = section.field("tokens");
        let volumes = section.field("volumes");
        let local_proxy = section.field("localProxy");
        let service_tunnel = section.field("serviceTunnel");
        let webhooks = section.field("webhooks");
        self.check_keys(section)?;

        let default = Settings::default();
        let (outputs, certificates) = (self.outputs(outputs)?, self.certificates(certificates)?);
        let (tokens, metrics_path) = (self.tokens(tokens, &certificates)?, self.path(metrics_file)?);
        if tokens.iter().any(|token| Some(&token.file) == metrics_path.as_ref()) {
            return Err(metrics_file.error("an entry of `tokens` has this file already"));
        }
        Ok(Settings {
            node_name: node_name.read(str::parse)?.unwrap_or_default(),
            bootstrap_kubeconfig: self.path(bootstrap_kubeconfig)?.unwrap_or(default.bootstrap_kubeconfig),
            servers: servers.list(str::parse)?,
            renew_after: renew_after.read(parse_renew_after)?.unwrap_or_default(),
            expiration_seconds: expiration_seconds.read(parse_expiration)?,
            check_in: if check_in.is_off() {
                None
            } else {
                check_in.read(parse_check_in)?.or(default.check_in)
            },
            on_hardware_change: on_hardware_change.read(str::parse)?.unwrap_or(default.on_hardware_change),
            key_store: key_store.read(parse_key_store)?,
            tpm_device: self.path(tpm_device)?.unwrap_or(default.tpm_device),
            metrics_file: metrics_path,
            node: self.node(node)?,
            tokens,
            volumes: self.volumes(volumes, &certificates)?,
            label_keys: Vec::new(),
            service_tunnel: if service_tunnel.is_off() { None } else { service_tunnel.read(str::parse)? },
            webhooks: self.webhooks(webhooks)?,
            outputs,
            certificates,
            local_proxy: self.local_proxy(local_proxy)?,
            unknown_keys: Vec::new(),
        })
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
    let seconds = text.replace('_', "").parse().ok().filter(|seconds| {
        (keylet_core::limits::LIFETIME_MIN_SECONDS..=i32::MAX.unsigned_abs()).contains(seconds)
    });
    seconds.ok_or("expected a whole number of seconds from 600, which is Kubernetes' least, to 2147483647")
}

fn parse_check_in(text: &str) -> Result<Duration, &'static str> {
    let span = parse_duration(text).ok().filter(|span| *span >= Duration::from_secs(1));
    span.ok_or("expected `off`, or a duration of at least 1s, such as 6h")
}

fn parse_key_store(text: &str) -> Result<KeyStore, &'static str> {
    match text.to_ascii_lowercase().as_str() {
        "file" => Ok(KeyStore::File),
        "tpm" => Ok(KeyStore::Tpm),
        _ => Err("expected file or tpm"),
    }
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
    fn an_unknown_key_is_named_with_its_line_and_the_nearest_known_key() {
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
            "node: {heartbeat: 31s}",
            "node: {labels: {node-role.kubernetes.io/edge: ''}}",
            "node: {taints: [a=b]}",
            "certificates: [{dir: a}]",
            "certificates: [{dir: a, app: b, commonName: c}]",
            "certificates: [{dir: a, signerName: example.com/b}]",
            "certificates: [{dir: a, app: b, usages: [client-auth]}]",
            "tokens: [{serviceAccount: a/b, file: f}]",
            "tokens: [{serviceAccount: a, audience: c, file: f}]",
            "tokens: [{serviceAccount: a/b, audience: c, file: f, app: absent}]",
            "keyStore: hsm",
            "serviceTunnel: ftp://a",
            "webhooks: [{url: 'http://example.com/'}]",
            "webhooks: [{url: 'http://localhost.example.com/'}]",
            "webhooks: [{url: 'http://localhost@example.com/'}]",
            "webhooks: [{url: localhost}]",
            "webhooks: [{url: 'https://a', service: {namespace: a, name: b}}]",
            "webhooks: [{url: 'https://a', caBundle: AAAA}]",
            "webhooks: [{service: {name: b}}]",
            "webhooks: [{service: {namespace: a, name: b, port: 0}}]",
            "webhooks: [{service: {namespace: a, name: b, path: \"/c\\r\\nX: y\"}}]",
            "outputs: [{dir: a, onChange: systemctl reload x}]",
        ] {
            let problem = parse(&format!("checkIn: 1h\n{bad}\n")).unwrap_err();
            assert!(problem.message.contains("line 2: "), "{bad}: {problem}");
        }
    }

    #[test]
    fn a_webhook_is_read_to_its_address_and_path_and_lists_have_their_limits() {
        let text = "webhooks:\n- url: HTTP://LocalHost/a?to=https://b\n- service: {namespace: Ops, name: b, path: c}";
        let read = |webhook: &Webhook| format!("{webhook} {}", webhook.path);
        let found: Vec<_> = parse(text).unwrap().webhooks.iter().map(read).collect();
        assert_eq!(found, ["http://localhost:80 /a?to=https://b", "https://b.ops.svc:443 /c"]);
        let many = |count| parse(&format!("webhooks:\n{}", "- url: https://a\n".repeat(count)));
        assert!(many(limits::WEBHOOKS).is_ok() && many(limits::WEBHOOKS + 1).is_err());
    }
}
