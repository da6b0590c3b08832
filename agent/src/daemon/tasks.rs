//! Wiring the daemon's tasks to each other.

use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;

use smol::LocalExecutor;
use smol::future::FutureExt;

use super::configured_tasks;
use crate::manager::{IdentityManager, Options, RequestHandler, Senders};
use crate::reporting::Reporting;
use crate::settings::Settings;
use crate::status::{ReportBuilder, SharedStatus, StatusPublisher};
use crate::store::Store;
use crate::system::{Notifier, System, run_tasks};

/// The daemon's tasks, connected and ready to run, without what ties it to a process: signals, locks and the socket.
///
/// `keylet run` gives it the real [`System`], and the simulation gives it a model.
pub struct Daemon {
    manager: Box<IdentityManager>,
    senders: Senders,
    publisher: StatusPublisher,
    reports: ReportBuilder,
    state_dir: PathBuf,
}

impl Daemon {
    pub fn new(
        store: Arc<Store>,
        system: System,
        notifier: Box<dyn Notifier>,
        options: Options,
        settings: Settings,
    ) -> Self {
        let (publisher, layout) = (StatusPublisher::default(), store.layout().clone());
        let (manager, senders) =
            IdentityManager::new(store, &system, (options, settings), Some(notifier), publisher.clone());
        let reports =
            ReportBuilder { status: publisher.reader(), system, cert_dir: layout.cert_dir, is_daemon: true };
        Self { manager, senders, publisher, reports, state_dir: layout.state_dir }
    }

    pub fn status(&self) -> SharedStatus {
        self.publisher.reader()
    }

    pub fn senders(&self) -> Senders {
        self.senders.clone()
    }

    pub(super) fn request_handler(&self) -> RequestHandler {
        RequestHandler::new(self.reports.clone(), self.senders.commands.clone())
    }

    /// Runs the identity manager, the reporting to the cluster, and a task for each output, token and so on.
    pub async fn run(self) -> Infallible {
        let Self { manager, senders, publisher, reports, state_dir } = self;
        let reporting = Reporting::task(
            &reports.system,
            publisher.reader(),
            (publisher.warnings(), publisher.contact_recorder()),
            (senders.commands.clone(), senders.check.clone()),
            &state_dir,
        );
        let executor = LocalExecutor::new();
        let _tasks = [
            executor.spawn(manager.run().boxed_local()),
            executor.spawn(configured_tasks::run(&publisher, &reports, &senders, &state_dir).boxed_local()),
            executor.spawn(reporting.boxed_local()),
        ];
        let dialer = &reports.system.dialer;
        run_tasks(&executor, dialer.spare.close_unused(&dialer.clock)).await
    }
}
