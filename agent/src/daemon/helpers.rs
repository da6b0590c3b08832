//! The tasks that the settings ask for: outputs, certificates, tokens, webhooks, the proxy and metrics.

use std::convert::Infallible;
use std::path::PathBuf;
use std::rc::Rc;

use keylet_kube::credential_source::CredentialSource;
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::transport::Dialer;
use smol::future::FutureExt;
use smol::{LocalExecutor, Task};

use super::{Handle, extra};
use crate::handoff::{outputs, proxy, tokens, webhooks};
use crate::metrics;
use crate::settings::{ExtraCertificate, LocalProxy, Output, Settings, TokenFile, Webhook};

/// A task runs for as long as the settings hold its entry unchanged.
#[derive(Clone, PartialEq)]
enum Helper {
    Output(Output),
    Certificate(ExtraCertificate),
    Token(TokenFile),
    Webhook(Webhook),
    Proxy(LocalProxy),
    Metrics(PathBuf),
}

pub async fn run(handle: &Handle, dialer: Dialer) -> Infallible {
    let board = &*handle.board;
    let (identity, supply) =
        (Observable::<Option<ClientConfig>>::default(), Rc::new(CredentialSource::default()));
    let feed = async {
        let (mut seen, mut last) = (None, None);
        loop {
            let Some(report) = board.report.next(&mut seen).await else { continue };
            let access = report.access(board.clock.now());
            // Outputs are looked over at SIGHUP, which posts the same report again.
            if last.replace(report.clone()) == Some(report) {
                identity.touch();
            }
            let waiting = || {
                Problem::new(
                    Reason::TokenNeeded,
                    "this box has no valid identity at present",
                    "see `keylet status`",
                )
            };
            supply.set(access.clone().ok_or_else(waiting));
            identity.set(access);
        }
    };
    let doubts = async {
        loop {
            drop(supply.next_reload_request().await);
            handle.doubt();
        }
    };
    let start = |helper| match helper {
        Helper::Output(output) => outputs::keep(output, true, &identity, &board.complaints).boxed_local(),
        Helper::Certificate(entry) => extra::keep(entry, board, dialer.clone()).boxed_local(),
        Helper::Token(entry) => tokens::keep(entry, board, dialer.clone()).boxed_local(),
        Helper::Webhook(entry) => webhooks::keep(entry, board, dialer.clone()).boxed_local(),
        Helper::Proxy(config) => {
            proxy::keep(config, supply.clone(), dialer.clone(), &board.complaints).boxed_local()
        }
        Helper::Metrics(file) => metrics::keep_file(file, board).boxed_local(),
    };
    let executor = LocalExecutor::new();
    let manage = async {
        let (mut seen, mut running) = (None, Vec::<(Helper, Task<Infallible>)>::new());
        loop {
            let wanted = wanted(board.settings.next(&mut seen).await);
            while let Some(at) = running.iter().position(|(helper, _)| !wanted.contains(helper)) {
                // Its socket or directory must be free before another takes it.
                running.remove(at).1.cancel().await;
            }
            for helper in wanted {
                if !running.iter().any(|(other, _)| *other == helper) {
                    running.push((helper.clone(), executor.spawn(start(helper))));
                }
            }
        }
    };
    executor.run(feed.or(doubts).or(manage)).await
}

fn wanted(settings: Settings) -> Vec<Helper> {
    let lists = settings
        .outputs
        .into_iter()
        .map(Helper::Output)
        .chain(settings.certificates.into_iter().map(Helper::Certificate));
    lists
        .chain(settings.tokens.into_iter().map(Helper::Token))
        .chain(settings.webhooks.into_iter().map(Helper::Webhook))
        .chain(settings.local_proxy.map(Helper::Proxy))
        .chain(settings.metrics_file.map(Helper::Metrics))
        .collect()
}
