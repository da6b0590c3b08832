//! `keylet join`

use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use keylet_core::limits;
use keylet_kube::calendar::parse_duration;
use keylet_kube::credential::Credential;
use keylet_kube::identity::{Identity, IdentityKind, IntendedIdentity};
use keylet_kube::kubeconfig::{AuthInfo, ClientConfig, KubeconfigSource};
use keylet_kube::pki::{CaBundle, EnrolmentToken, JoinToken, KeyPin};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::url::{Host, ProxyUrl, ServerUrl};
use keylet_kube::transport::{Dialer, Endpoint, Trust};
use keylet_platform::disk::{self, Disk, RealDisk};
use zeroize::Zeroizing;

use super::kubeadm_flags::KubeadmFlags;
use super::request::{send, wait_with_progress};
use super::{Common, usage};
use crate::control::{JoinRequest, Request};
use crate::join::{TrustProof, discover, fetch_discovery_file};
use crate::progress::ProgressSender;
use crate::settings::NameTemplate;
use crate::state_dir::StateDir;
use crate::{manager, store};

const FRESH_LINE: &str =
    "`keylet token create` and `kubeadm token create` print a whole line with --print-join-command";

// The arguments of `keylet join`. Tokens and the proxy are plain text, because clap would print a value that it
// refuses.
#[derive(clap::Args)]
pub struct Args {
    /// The API server, as this box reaches it
    #[arg(value_name = "HOST:PORT", required_unless_present = "discovery_file")]
    server: Option<ServerUrl>,
    /// A bootstrap token, one from `keylet token create`, or k3s's K10... form of either
    #[arg(long, value_name = "TOKEN")]
    token: Option<String>,
    /// A file that holds the token, or - for standard input
    #[arg(long, value_name = "FILE", conflicts_with = "token")]
    token_file: Option<PathBuf>,
    /// The pin of the cluster's CA; may be repeated
    #[arg(long, value_name = "sha256:HEX", value_delimiter = ',')]
    discovery_token_ca_cert_hash: Vec<KeyPin>,
    /// The cluster's CA, for clusters that do not sign cluster-info
    #[arg(long, value_name = "FILE")]
    ca_file: Option<PathBuf>,
    /// The same CA in base64, as in a kubeconfig's certificate-authority-data
    #[arg(long, value_name = "BASE64", conflicts_with = "ca_file")]
    ca_data: Option<String>,
    /// A kubeconfig that gives the server and the CA: a path, or an https URL
    #[arg(long, value_name = "FILE|URL")]
    discovery_file: Option<String>,
    /// Go without a pin. Anyone who has the token can then pose as the cluster
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    discovery_token_unsafe_skip_ca_verification: Option<bool>,
    /// A token for discovery alone [default: --token]
    #[arg(long, value_name = "TOKEN")]
    discovery_token: Option<String>,
    /// A token for asking for the certificate alone [default: --token]
    #[arg(long, value_name = "TOKEN")]
    tls_bootstrap_token: Option<String>,
    /// The name to enrol under; it may hold {hostname}, {serial} or {mac:eth0} [default: {hostname}]
    #[arg(long, visible_alias = "hostname-override", value_name = "NAME")]
    node_name: Option<NameTemplate>,
    /// What to be, as the token decides: node, device, or a component's user name [default: node]
    #[arg(long, value_name = "KIND")]
    identity: Option<IdentityKind>,
    /// The name to verify in the server's certificate, if it is not HOST
    #[arg(long, value_name = "NAME")]
    tls_server_name: Option<Host>,
    /// An http, https or socks5 proxy to reach the server through; it is remembered
    #[arg(long, value_name = "URL")]
    proxy_url: Option<String>,
    /// Keep the token on the box, as a way back if the certificate ever expires
    #[arg(long)]
    keep_token: bool,
    /// How long to try; 0 is for ever
    #[arg(long, default_value = "5m", value_name = "DURATION", value_parser = parse_duration)]
    timeout: Duration,
    #[command(flatten)]
    kubeadm: KubeadmFlags,
}

/// The arguments, with their files read. Root reads them before it gives its rights up.
struct JoinInputs<'a> {
    args: &'a Args,
    discovery_token: Option<JoinToken>,
    login: AuthInfo,
    ca: Option<CaBundle>,
    local_file: Option<Endpoint>,
    proxy: Option<ProxyUrl>,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let proxy_login = args.proxy_url.as_ref().filter(|url| url.contains('@'));
    for secret in [&args.token, &args.discovery_token, &args.tls_bootstrap_token]
        .into_iter()
        .flatten()
        .chain(proxy_login)
    {
        // Without /proc there is no `ps` to hide from.
        let _ = keylet_platform::process::hide_argument(secret);
    }
    args.kubeadm.check()?;
    let (settings, state_dir, given) = (common.settings()?, common.state_dir()?, JoinInputs::read(args)?);
    settings.unknown_keys.iter().for_each(|problem| log::warn!("{}", problem.message));
    let by_template = args.node_name.as_ref().unwrap_or(&settings.node_name).resolve();

    state_dir.become_owner()?;
    let snapshot = state_dir.store()?.load()?;
    let is_refused = snapshot
        .current
        .as_ref()
        .is_some_and(|current| manager::hardware_refusal(current, settings.on_hardware_change).is_some());
    let IntendedIdentity { kind, name: fixed } = given.login.intended.clone();
    let name_was_given =
        args.node_name.is_some() || fixed.is_some() || (snapshot.name_was_given && !is_refused);
    let enrolled = snapshot.identity.map(|identity| identity.name).filter(|_| !is_refused);
    let identity = Identity {
        kind: args.identity.clone().or(kind).unwrap_or_default(),
        name: fixed.or(enrolled).filter(|_| args.node_name.is_none()).map_or(by_template, Ok)?,
    };
    ensure_writable(&state_dir)?;
    let system = state_dir.system();
    system.clock().with(|clock, _| clock.set_floor(snapshot.time_floor));
    wait_with_progress(args.timeout, async |progress| {
        let request = Request::Join(Box::new(
            Box::pin(given.into_request((identity, name_was_given), &system.dialer, progress)).await?,
        ));
        send(common, (&state_dir, settings, system), request, progress).await
    })
}

/// Checks the state directory before the network is used, so that the simplest fault is the one reported.
fn ensure_writable(state_dir: &StateDir) -> Result<(), Problem> {
    let checked = disk::ensure_dir(&RealDisk, &state_dir.path, 0o755)
        .and_then(|()| RealDisk.check_writable(&state_dir.path));
    Ok(checked.map_err(store::cannot_write(&state_dir.path))?)
}

impl<'a> JoinInputs<'a> {
    fn read(args: &'a Args) -> Result<Self, Problem> {
        let parse = |text: &str| {
            text.parse::<JoinToken>().map_err(|error| usage(error, &format!("copy it again; {FRESH_LINE}")))
        };
        let token = match &args.token_file {
            Some(file) => Some(parse(&read_text(file)?)?),
            None => args.token.as_deref().map(parse).transpose()?,
        };
        let discovery_token = args.discovery_token.as_deref().map(parse).transpose()?.or(token.clone());
        let tls_token =
            args.tls_bootstrap_token.as_deref().map(parse).transpose()?.or(token).or(discovery_token.clone());
        let ca = args.ca_file.as_ref().map(|file| {
            let wrong = |error| {
                usage(format_args!("{}: {error}", file.display()), "give the cluster's CA certificate in PEM")
            };
            CaBundle::from_pem(read_text(file)?.as_bytes()).map_err(wrong)
        });
        let ca = ca.or_else(|| args.ca_data.as_deref().map(decode_ca));
        let local = args.discovery_file.as_deref().filter(|file| !file.contains("://"));
        let local =
            local.map(|file| KubeconfigSource::file(file).load(&RealDisk, &mut Vec::new())).transpose()?;
        let (local_file, local_login) =
            local.map(|ClientConfig { endpoint, login }| (endpoint, login)).unzip();
        let login = tls_token
            .map(|given| AuthInfo { credential: Credential::from(&given.token), ..AuthInfo::default() });
        let login = login.or(local_login).filter(|login| !login.is_anonymous());
        let proxy = args.proxy_url.as_deref().map(str::parse).transpose();
        let given = Self {
            login: login.ok_or_else(|| {
                usage("a bootstrap token is needed", &format!("give --token or --token-file; {FRESH_LINE}"))
            })?,
            proxy: proxy.map_err(|error| {
                usage(format_args!("--proxy-url: {error}"), "write it as http://user:password@host:port")
            })?,
            ca: ca.transpose()?,
            args,
            discovery_token,
            local_file,
        };
        given.check().map(|()| given)
    }

    fn check(&self) -> Result<(), Problem> {
        let can_be_kept =
            |token: &keylet_kube::credential::BearerToken| token.expose().parse::<EnrolmentToken>().is_ok();
        if self.args.keep_token && !self.login.credential.token.as_ref().is_some_and(can_be_kept) {
            return Err(usage(
                "--keep-token needs a bootstrap token",
                "give --token, or make this file the bootstrap kubeconfig",
            ));
        }
        let can_verify = self.ca.is_some()
            || self.args.discovery_file.is_some()
            || !self.args.discovery_token_ca_cert_hash.is_empty()
            || self.discovery_token.as_ref().is_some_and(|given| given.k3s_ca_hash.is_some());
        // Only a bootstrap token signs cluster-info. With any other, nothing at all would verify the server.
        let signs =
            matches!(self.discovery_token, Some(JoinToken { token: EnrolmentToken::Bootstrap(_), .. }));
        match (can_verify, self.args.discovery_token_unsafe_skip_ca_verification) {
            (true, _) => {}
            (false, Some(true)) if signs => {
                log::warn!("the CA is not pinned: anyone who has this token could pose as the cluster")
            }
            (false, _) => {
                return Err(usage(
                    "without a pin or a CA the server cannot be verified, so the token is not sent",
                    &format!("add --discovery-token-ca-cert-hash sha256:HEX or --ca-file; {FRESH_LINE}"),
                ));
            }
        }
        Ok(())
    }

    async fn into_request(
        self,
        (identity, name_was_given): (Identity, bool),
        dialer: &Dialer,
        progress: &ProgressSender,
    ) -> Result<JoinRequest, Problem> {
        let (args, pins) = (self.args, &self.args.discovery_token_ca_cert_hash[..]);
        let own_ca = self.ca.clone().map(Trust::Roots);
        let from_file = match args.discovery_file.as_deref().filter(|_| self.local_file.is_none()) {
            Some(url) => {
                let (server, path) = ServerUrl::parse_file(url).map_err(|error| {
                    usage(format_args!("--discovery-file: {error}"), "give a path or an https URL")
                })?;
                let host = Endpoint {
                    proxy: self.proxy.clone(),
                    ..Endpoint::new(server, own_ca.clone().unwrap_or(Trust::System))
                };
                Some(fetch_discovery_file(dialer, &host, &path, progress).await?)
            }
            None => self.local_file,
        };
        let typed = args
            .server
            .clone()
            .map(|server| Endpoint::new(server, own_ca.clone().unwrap_or(Trust::SkipVerify)));
        let has_ca = from_file.is_some() || own_ca.is_some();
        let mut endpoint =
            from_file.or(typed).ok_or_else(|| usage("the server is not known", "give HOST:PORT"))?;
        // The address that was typed stays: behind NAT, the one that the cluster publishes is of no use.
        endpoint.server = args.server.clone().unwrap_or(endpoint.server);
        endpoint.tls_name = args.tls_server_name.clone().or(endpoint.tls_name);
        endpoint.proxy = self.proxy.or(endpoint.proxy);
        endpoint.trust = match (&endpoint.trust, &self.discovery_token) {
            (_, Some(given)) if !has_ca => {
                let proof = match (given.k3s_ca_hash, &given.token) {
                    (Some(hash), _) => TrustProof::K3s { hash },
                    (None, EnrolmentToken::Bootstrap(token)) => TrustProof::Signed { token, pins },
                    (None, EnrolmentToken::ServiceAccount { .. }) => TrustProof::Pinned { pins },
                };
                Trust::Roots(discover(dialer, &endpoint, &proof, progress).await?)
            }
            (Trust::Roots(_), _) => endpoint.trust,
            _ => own_ca.ok_or_else(|| {
                usage("nothing gives the cluster's CA", "put it in the discovery file, or give --ca-file")
            })?,
        };
        if has_ca
            && matches!(&endpoint.trust, Trust::Roots(bundle) if !pins.is_empty() && bundle.only(|ca| pins.contains(&ca.pin)).is_none())
        {
            return Err(Problem::new(
                Reason::ServerUntrusted,
                "the CA that was given does not match the pin",
                "check that both are the cluster's",
            ));
        }
        let credential = keylet_kube::exec_plugin::obtain(&self.login).await?.credential;
        Ok(JoinRequest { endpoint, credential, identity, name_was_given, keep_token: args.keep_token })
    }
}

fn decode_ca(text: &str) -> Result<CaBundle, Problem> {
    let pem = BASE64_STANDARD.decode(text.trim()).unwrap_or_default();
    CaBundle::from_pem(&pem).map_err(|error| {
        usage(
            format_args!("--ca-data: {error}"),
            "give the CA's PEM in base64; the line may have been cut short",
        )
    })
}

fn read_text(file: &Path) -> Result<Zeroizing<String>, Problem> {
    let wrong = |cause: &dyn std::fmt::Display| {
        usage(format_args!("cannot read {}: {cause}", file.display()), "check the path and the file")
    };
    // /dev/stdin cannot be opened again where it is a socket, or another user's pipe.
    let read = match file == Path::new("-") {
        true => disk::read_at_most(std::io::stdin(), 0, limits::FILE_BYTES),
        false => RealDisk.read(file, limits::FILE_BYTES),
    };
    let bytes = Zeroizing::new(read.map_err(|error| wrong(&error))?);
    keylet_kube::text::decode(&bytes).map_err(|error| wrong(&error))
}
