//! `keylet proxy`

use std::rc::Rc;

use keylet_kube::credential_source::{CredentialSource, KubeconfigReloader};
use keylet_kube::kubeconfig::KubeconfigSource;
use keylet_kube::problem::Problem;
use keylet_kube::transport::Dialer;
use smol::future::FutureExt;

use super::{Common, SourceArgs, usage};
use crate::handoff::proxy::Listener;
use crate::settings::{Listen, LocalProxy};
use crate::{daemon, manager};

// The arguments of `keylet proxy`.
#[derive(clap::Args)]
pub struct Args {
    /// unix:PATH, or 127.0.0.1:PORT
    #[arg(long, value_name = "ADDRESS")]
    listen: Listen,
    /// Let this group use the unix socket too
    #[arg(long, value_name = "GROUP")]
    group: Option<String>,
    /// Over TCP, serve every local user, not only this one and root
    #[arg(long)]
    allow_any_user: bool,
    #[command(flatten)]
    source: SourceArgs,
}

pub fn run(common: &Common, args: Args) -> Result<(), Problem> {
    let config = LocalProxy::new(args.listen, args.group, args.allow_any_user)
        .map_err(|cause| usage(cause, "leave that flag out"))?;
    let dialer = Dialer::default();
    let source = match args.source.source(common)? {
        Some(source) => source,
        None => own_kubeconfig(common, &dialer)?,
    };
    let (reload, reloads) = smol::channel::bounded(1);
    let work = async {
        let credentials = Rc::new(CredentialSource::default());
        let reloader = KubeconfigReloader::start(source, &credentials).await?;
        let listener = Listener::bind(&config)?;
        keylet_platform::systemd::ready();
        match reloader.run(&credentials, reloads).or(listener.serve(credentials.clone(), dialer)).await {}
    };
    // If the queue is full, a reload is coming anyway.
    smol::block_on(daemon::until_stopped(
        Box::pin(work),
        || reload.try_send(()).unwrap_or_default(),
        || false,
    ))
}

fn own_kubeconfig(common: &Common, dialer: &Dialer) -> Result<KubeconfigSource, Problem> {
    let (settings, state_dir) = (common.settings()?, common.state_dir()?);
    state_dir.become_owner()?;
    let store = state_dir.store()?;
    let snapshot = store.load()?;
    dialer.clock.with(|clock, _| clock.set_floor(snapshot.time_floor));
    let refusal =
        snapshot.current.and_then(|current| manager::hardware_refusal(&current, settings.on_hardware_change));
    refusal.map_or(Ok(KubeconfigSource::file(&store.layout().kubeconfig)), Err)
}
