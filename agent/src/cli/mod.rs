//! The command line: one file for each command, which parses, calls and prints.

#[cfg_attr(not(feature = "cluster"), path = "admin_unavailable.rs")]
mod admin;
mod adopt;
mod config;
mod credential;
mod doctor;
mod join;
mod kubeadm_flags;
#[cfg(all(test, feature = "cluster"))]
mod manual;
mod proxy;
mod request;
mod reset;
mod rotate;
mod run;
mod status;
mod tpm;

use std::io::{BufRead, IsTerminal, Read, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use keylet_core::limits;
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::{Printable, hide_secrets};
use keylet_platform::deadline_disk::DeadlineDisk;

use self::admin::{controller, endpoint, fleet, init, signing_key, token, trust};
use crate::manager::Options;
use crate::settings::{OnHardwareChange, Settings};
use crate::state_dir::StateDir;

/// Gives this box a Kubernetes identity, and keeps it valid
#[derive(Parser)]
#[command(name = "keylet", version)]
struct Cli {
    #[command(flatten)]
    common: Common,
    #[command(subcommand)]
    command: Command,
}

// The flags that every command takes.
#[derive(clap::Args)]
struct Common {
    /// Where the identity is kept [default: $STATE_DIRECTORY, else /var/lib/keylet, else $XDG_STATE_HOME/keylet]
    #[arg(long, global = true, value_name = "DIR", display_order = 100)]
    state_dir: Option<PathBuf>,
    /// The configuration file [default: /etc/keylet/config.yaml, if it exists]
    #[arg(long, global = true, value_name = "FILE", display_order = 100)]
    config: Option<PathBuf>,
}

// Deferred, so that the daemon never holds the other commands' arguments in memory.
#[derive(Subcommand)]
#[command(defer = true)]
enum Command {
    /// Enrol this box once, with the line that `token create --print-join-command` of keylet or kubeadm prints
    Join(Box<join::Args>),
    /// Keep the certificate valid, and hand it to other programs
    Run(run::Args),
    /// Show the identity, and any problem with its remedy
    Status(status::Args),
    /// Renew the certificate now, and wait for the result
    Rotate(rotate::Args),
    /// Test each step of the way to the cluster, and name the first that fails. It changes nothing
    Doctor(doctor::Args),
    /// Work with the configuration file
    #[command(subcommand)]
    Config(config::Command),
    /// Work with this box's TPM
    #[command(subcommand)]
    Tpm(tpm::Command),
    /// Accept that the identity has moved to this hardware
    Adopt,
    /// Forget the identity, as before making an image of this disk
    Reset(reset::Args),
    /// Print the current credential, as an exec plugin of kubectl or any other client
    Credential(credential::Args),
    /// Serve the Kubernetes API locally, always with the current credential
    Proxy(proxy::Args),
    /// Prepare a cluster for boxes to join, or check it
    Cluster(init::Args),
    /// Make, list or delete a cluster's bootstrap tokens
    Token(token::Args),
    /// Sign and clean tokens, and approve requests, for a cluster
    Controller(controller::Args),
    /// See, renew or retire the boxes of a cluster
    Fleet(fleet::Args),
    /// Roll a new cluster CA out to every box
    Trust(trust::Args),
    /// Move every box to a new address of the API server
    Endpoint(endpoint::Args),
    /// Rotate the key that signs a cluster's service-account tokens
    SigningKey(signing_key::Args),
}

// Whose credential `credential` and `proxy` serve.
#[derive(clap::Args)]
struct SourceArgs {
    /// Serve this kubeconfig's credential instead of the box's own. Several files are joined with colons
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Use this context of the kubeconfig instead of its current one
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

/// The form in which a command prints its result.
#[derive(Clone, Copy, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Text,
    Json,
}

/// The definition of the command line, for man pages and completions.
pub fn command() -> clap::Command {
    Cli::command()
}

/// Parses the command line, runs the command, and returns its exit code.
pub fn main() -> ExitCode {
    keylet_platform::child::launch_if_asked();
    let Cli { common, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        // With a lost space, the argument that clap repeats may be a token.
        Err(error) if error.use_stderr() => {
            let _ = write!(std::io::stderr(), "{}", hide_secrets(&error.to_string()));
            return ExitCode::from(2);
        }
        Err(help) => help.exit(),
    };
    crate::logging::start();
    let result = match command {
        Command::Join(args) => join::run(&common, &args),
        Command::Run(args) => run::run(&common, args),
        Command::Status(args) => return exit(status::run(&common, &args)),
        Command::Cluster(args) => return exit(init::run(args)),
        Command::Token(args) => return exit(token::run(args)),
        Command::Controller(args) => return exit(controller::run(args)),
        Command::Trust(args) => return exit(trust::run(args)),
        Command::Endpoint(args) => return exit(endpoint::run(args)),
        Command::SigningKey(args) => return exit(signing_key::run(args)),
        Command::Rotate(args) => rotate::run(&common, &args),
        Command::Config(config::Command::Check) => config::check(&common),
        Command::Tpm(tpm::Command::Identify(args)) => tpm::identify(&common, &args),
        Command::Doctor(args) => doctor::run(&common, &args),
        Command::Fleet(args) => fleet::run(args),
        Command::Adopt => adopt::run(&common),
        Command::Reset(args) => reset::run(&common, &args),
        Command::Credential(args) => credential::run(&common, &args),
        Command::Proxy(args) => proxy::run(&common, args),
    };
    exit(result.map(|()| ExitCode::SUCCESS))
}

fn exit(result: Result<ExitCode, Problem>) -> ExitCode {
    result.unwrap_or_else(|problem| fail(&problem))
}

impl Common {
    /// Reads the configuration, and makes its TPM that of this process.
    fn settings(&self) -> Result<Settings, Problem> {
        // No thread may start before root is given up, so only a pipe has a deadline here.
        let disk = DeadlineDisk { own_dirs: vec![PathBuf::new()], pipe_wait: limits::PIPE_WAIT };
        let settings = Settings::load(&disk, self.config.as_deref())?;
        keylet_platform::tpm::set_device(&settings.tpm_device);
        Ok(settings)
    }

    /// The settings, for a command that must work with a broken configuration. They are then the most careful ones.
    fn settings_or_strictest(&self) -> (Settings, Option<Problem>) {
        match self.settings() {
            Ok(settings) => (settings, None),
            Err(problem) => (
                Settings { on_hardware_change: OnHardwareChange::Refuse, ..Settings::default() },
                Some(problem),
            ),
        }
    }

    fn state_dir(&self) -> Result<StateDir, Problem> {
        StateDir::find(self.state_dir.as_deref())
    }

    /// The manager's options for a command that a person waits for.
    fn options(&self) -> Options {
        Options {
            config: self.config.clone(),
            node_name: None,
            bootstrap_kubeconfig: None,
            credentials: std::env::var_os("CREDENTIALS_DIRECTORY").map(PathBuf::from),
            node: Default::default(),
            retry_max: limits::RETRY_MAX_ATTENDED,
        }
    }
}

impl SourceArgs {
    /// `None` for the box's own identity. Only a machine that has no state directory gets kubectl's search.
    fn source(&self, common: &Common) -> Result<Option<KubeconfigSource>, Problem> {
        let mut source = match &self.kubeconfig {
            Some(paths) => KubeconfigSource::list(paths),
            None if common.state_dir.is_some() || common.state_dir()?.path.exists() => {
                let misplaced = |_| usage("--context needs a kubeconfig", "name one with --kubeconfig");
                return self.context.as_ref().map(misplaced).map_or(Ok(None), Err);
            }
            None => KubeconfigSource::from_environment(),
        };
        source.context = self.context.clone();
        Ok(Some(source))
    }
}

/// A mistake on the command line, which gives exit code 2.
fn usage(cause: impl std::fmt::Display, remedy: &str) -> Problem {
    Problem::new(Reason::BadConfiguration, cause, remedy)
}

/// Writes a result. Unlike `print!`, it does not panic when the reader has gone or the disk is full.
fn print(text: &str) -> Result<(), Problem> {
    let mut stdout = std::io::stdout();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(Problem::new(
            Reason::SystemError,
            format_args!("cannot write the result: {error}"),
            "check where it is sent",
        )),
        _ => Ok(()),
    }
}

fn print_line(text: &str) -> Result<(), Problem> {
    print(&format!("{}\n", Printable(text)))
}

fn is_confirmed(question: &str) -> bool {
    let (stdin, mut answer) = (std::io::stdin(), String::new());
    let end = if stdin.is_terminal() { "" } else { "\n" };
    let _ = write!(std::io::stderr(), "{} [y/N] {end}", Printable(question));
    stdin.lock().take(64).read_line(&mut answer).is_ok()
        && matches!(answer.trim().to_ascii_lowercase().as_str(), "y" | "yes")
}

fn fail(problem: &Problem) -> ExitCode {
    log::error!("{}", problem.message);
    let _ = writeln!(std::io::stderr(), "remedy: {}", Printable(&hide_secrets(&problem.remedy)));
    ExitCode::from(if matches!(problem.reason, Reason::BadConfiguration | Reason::InvalidName) {
        2
    } else {
        1
    })
}
