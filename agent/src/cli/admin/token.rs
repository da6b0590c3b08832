//! The command line of `keylet token`.

use std::process::ExitCode;
use std::time::Duration;

use keylet_cluster::api::bootstrap_token::{KUBEADM_GROUP, NAMED_GROUP, NamePattern, Token, TokenScope};
use keylet_cluster::tokens::{self, CreateOptions, Printout, recovery};
use keylet_cluster::{AdminClient, AdminError};
use keylet_kube::calendar::{parse_duration, span, timestamp};
use keylet_kube::identity::IdentityKind;
use keylet_kube::json;
use keylet_kube::pki::{BootstrapToken, EnrolmentToken, JoinToken};
use keylet_kube::problem::Problem;
use keylet_kube::transport::url::ServerUrl;
use serde::Serialize;

use super::{AdminArgs, Format, OutputArgs};
use crate::cli::{print, print_line, usage};

// The arguments of `keylet token`.
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    admin: AdminArgs,
    #[command(subcommand)]
    command: Command,
}

/// Tokens are taken as text, because the parser would repeat a value that it refuses.
#[derive(clap::Subcommand)]
enum Command {
    /// Make a token, and print it
    Create(Box<Create>),
    /// Show the tokens, without their secrets
    List(OutputArgs),
    /// Delete tokens
    Delete {
        /// Each by its id, or whole
        #[arg(value_name = "ID|TOKEN", required = true)]
        tokens: Vec<String>,
    },
    /// Print a random token, and store it nowhere
    Generate,
    /// Publish a new recovery token; the old ones go on working
    Rotate,
    /// Delete the old recovery tokens, if every box has the new one
    Prune,
}

#[derive(clap::Args)]
struct Create {
    /// The token to store [default: a random one]
    token: Option<String>,
    /// How long it lasts; 0 is for ever
    #[arg(long, default_value = "24h", value_name = "DURATION", value_parser = parse_duration)]
    ttl: Duration,
    /// What it is good for
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "signing,authentication")]
    usages: Vec<String>,
    /// Its extra groups [default: kubeadm's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', conflicts_with = "names")]
    groups: Vec<String>,
    /// A note for `list`
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// Enrol only this name, or each that matches one `*`, and each just once
    #[arg(long = "for", value_name = "NAME")]
    names: Option<NamePattern>,
    /// Enrol as node, device, or a component's user
    #[arg(long, value_name = "KIND", requires = "names")]
    identity: Option<IdentityKind>,
    /// Enrol only names on the inventory; any other waits for `keylet fleet add`
    #[arg(long, requires = "names")]
    listed_only: bool,
    /// Print the whole line to run on the box
    #[arg(long)]
    print_join_command: bool,
    /// Print a bootstrap kubeconfig, as for an image
    #[arg(long, conflicts_with = "print_join_command")]
    print_bootstrap_kubeconfig: bool,
    /// The address to print [default: the kubeconfig's]
    #[arg(long, value_name = "HOST:PORT")]
    server: Option<ServerUrl>,
    /// Check and print, but store nothing
    #[arg(long)]
    dry_run: bool,
}

/// The output of `keylet token list -o json`.
#[derive(Serialize)]
struct TokenList<'a> {
    items: Vec<TokenItem<'a>>,
}

#[derive(Serialize)]
struct TokenItem<'a> {
    id: &'a str,
    expires: Option<String>,
    usages: &'a [&'a str],
    groups: Vec<&'a str>,
    description: &'a str,
    #[serde(rename = "for")]
    names: Option<String>,
    identity: Option<String>,
    #[serde(rename = "listedOnly")]
    is_listed_only: bool,
    /// `None` for a bootstrap token.
    #[serde(rename = "serviceAccount")]
    account: Option<String>,
}

/// Runs one subcommand of `keylet token`.
pub fn run(args: Args) -> Result<ExitCode, Problem> {
    let source = args.admin.source();
    match args.command {
        Command::Generate => print_line(tokens::generate()?.as_secret().expose()),
        Command::Create(create) => {
            let (options, token) = (create.options()?, create.token()?);
            let created =
                AdminClient::run(&source, async |client| tokens::create(client, token, options).await)?;
            print(created.printout.expose()).map_err(|problem| tokens::left_behind(problem, &created.id))
        }
        Command::Delete { tokens } => {
            let ids = tokens.iter().map(|text| parse_id(text)).collect::<Result<_, _>>()?;
            AdminClient::run(&source, async |client| delete(client, ids).await)
        }
        Command::List(OutputArgs { output }) => {
            AdminClient::run(&source, async |client| list(client, output).await)
        }
        Command::Rotate => {
            let id = AdminClient::run(&source, recovery::rotate)?;
            print(&format!(
                "recovery token {id} published; once the boxes have checked in, run `keylet token prune`\n"
            ))
        }
        Command::Prune => match AdminClient::run(&source, recovery::prune)? {
            deleted if deleted.is_empty() => print("there is no old recovery token\n"),
            deleted => print(&format!("deleted {}\n", deleted.join(", "))),
        },
    }
    .map(|()| ExitCode::SUCCESS)
}

impl Create {
    fn options(&self) -> Result<CreateOptions, Problem> {
        let chosen = self.token.as_deref().map(parse_chosen).transpose()?;
        let server = self.server.clone();
        let printout = match (self.print_join_command, self.print_bootstrap_kubeconfig) {
            (true, _) => Printout::JoinCommand { server },
            (_, true) => Printout::BootstrapKubeconfig { server },
            _ => Printout::Token,
        };
        Ok(CreateOptions { chosen, ttl: self.ttl, printout, dry_run: self.dry_run })
    }

    /// The token that the flags describe, without its id and expiry.
    fn token(&self) -> Result<Token, Problem> {
        let tidy = |list: &[String]| -> Vec<String> {
            list.iter().map(|item| item.trim().to_ascii_lowercase()).filter(|item| !item.is_empty()).collect()
        };
        let (usages, groups) = (tidy(&self.usages), tidy(&self.groups));
        let has = |wanted: &str| usages.iter().any(|usage| usage == wanted);
        let (signs, authenticates) = (has("signing"), has("authentication"));
        if usages.is_empty() || usages.iter().any(|usage| usage != "signing" && usage != "authentication") {
            return Err(usage("--usages is not understood", "give signing, authentication, or both"));
        }
        if let Some(group) = groups.iter().find(|group| !is_token_group(group)) {
            let remedy = "a group is system:bootstrappers: and then letters, digits, `:` and `-`; \
                          keylet's own come with --for and --recovery";
            return Err(usage(format_args!("a token cannot be put in the group {group}"), remedy));
        }
        let is_for_joining =
            self.names.is_some() || self.print_join_command || self.print_bootstrap_kubeconfig;
        if (!authenticates && (is_for_joining || !groups.is_empty())) || (!signs && self.print_join_command) {
            return Err(usage("the token would lack a usage that these flags need", "leave --usages out"));
        }
        let groups = match &self.names {
            Some(_) => NAMED_GROUP.to_owned(),
            None if self.groups.is_empty() && authenticates => KUBEADM_GROUP.to_owned(),
            None => groups.join(","),
        };
        let scope = self.names.clone().map(|names| TokenScope {
            names,
            kind: self.identity.clone().unwrap_or_default(),
            is_listed_only: self.listed_only,
        });
        let description = self.description.clone().unwrap_or_default();
        Ok(Token { signs, authenticates, groups, description, scope, ..Token::default() })
    }
}

fn is_token_group(group: &str) -> bool {
    group.strip_prefix("system:bootstrappers:").is_some_and(|rest| {
        rest.len() <= 256
            && rest.ends_with(|last: char| last.is_ascii_alphanumeric())
            && rest.bytes().all(|byte| byte.is_ascii_alphanumeric() || b":-".contains(&byte))
            && !rest.starts_with("keylet:")
    })
}

fn parse_chosen(text: &str) -> Result<BootstrapToken, Problem> {
    match parse_token(text)? {
        EnrolmentToken::Bootstrap(token) => Ok(token),
        EnrolmentToken::ServiceAccount { .. } => Err(usage(
            "only a bootstrap token can be chosen",
            "leave TOKEN out, or take one from `keylet token generate`",
        )),
    }
}

fn parse_token(text: &str) -> Result<EnrolmentToken, Problem> {
    // This fails only without /proc, where `ps` cannot show the argument either.
    let _ = keylet_platform::process::hide_argument(text);
    let token = text.parse::<JoinToken>().map(|token| token.token);
    token.map_err(|error| {
        usage(error, "`keylet token generate` prints a token, and `keylet token list` the ids")
    })
}

fn parse_id(text: &str) -> Result<String, Problem> {
    let id = text.trim().to_ascii_lowercase();
    if BootstrapToken::is_id(&id) { Ok(id) } else { Ok(parse_token(text)?.id().to_owned()) }
}

async fn delete(client: &mut AdminClient, ids: Vec<String>) -> Result<(), AdminError> {
    // A mistyped id must not stop the other tokens from being deleted.
    let mut outcome = Ok(());
    for id in ids {
        match tokens::delete(client, &id).await {
            Ok(()) => print_line(&format!("token {id} deleted"))?,
            failed => outcome = outcome.and(failed),
        }
    }
    outcome
}

async fn list(client: &mut AdminClient, format: Format) -> Result<(), AdminError> {
    let tokens = tokens::list(client).await?;
    Ok(print(&match format {
        Format::Json => json::to_pretty(&TokenList { items: tokens.iter().map(TokenItem::new).collect() }),
        Format::Text => table(&tokens, client.clock().now().cluster.seconds()),
    })?)
}

fn usages(token: &Token) -> &'static [&'static str] {
    match (token.authenticates, token.signs) {
        (true, true) => &["authentication", "signing"],
        (true, false) => &["authentication"],
        (false, true) => &["signing"],
        (false, false) => &[],
    }
}

impl<'a> TokenItem<'a> {
    fn new(token: &'a Token) -> Self {
        Self {
            id: &token.id,
            expires: token.expires.map(timestamp),
            usages: usages(token),
            groups: token.groups.split_terminator(',').collect(),
            description: &token.description,
            names: token.scope.as_ref().map(|scope| scope.names.to_string()),
            identity: token.scope.as_ref().map(|scope| scope.kind.to_string()),
            is_listed_only: token.scope.as_ref().is_some_and(|scope| scope.is_listed_only),
            account: token.account.as_ref().map(ToString::to_string),
        }
    }
}

fn table(tokens: &[Token], now: i64) -> String {
    let scope = |scope: &TokenScope| {
        format!("{} ({}{})", scope.names, scope.kind, if scope.is_listed_only { ", listed only" } else { "" })
    };
    let row = |token: &Token| {
        let left = |end: i64| if end > now { span(end.abs_diff(now)) } else { "expired".to_owned() };
        vec![
            token.id.clone(),
            token.expires.map_or("forever".to_owned(), left),
            usages(token).join(","),
            token.scope.as_ref().map(scope).unwrap_or_default(),
            token.groups.clone(),
            token.description.clone(),
        ]
    };
    super::table(&["ID", "TTL", "USAGES", "FOR", "GROUPS", "DESCRIPTION"], tokens.iter().map(row).collect())
}
