//! Reporting to the cluster: the box's check-in, what it fetches then and, if that is configured, its Node.
//!
//! This reads the status and has the manager store what it fetched, so a fault here cannot disturb a renewal.
//! `check_in` and `node` write; `tasks` runs `trust` and `recovery` after each check-in. `servers` and `links` run
//! beside them, and keep the way to the cluster open when its address or its CA changes.

mod check_in;
mod errors;
mod events;
mod links;
mod node;
mod recovery;
mod rotation;
mod servers;
mod tasks;
mod trust;

use std::convert::Infallible;
use std::path::Path;
use std::rc::Rc;

use keylet_core::time::BootTime;
use keylet_kube::api::Client;
use keylet_kube::api::cluster_info::GET_TRUST_VERSION;
use keylet_kube::identity::{Identity, IdentityKind};
use keylet_kube::transport::Dialer;
use keylet_kube::warnings::{WarningSlot, Warnings};
use smol::channel;
use smol::future::FutureExt;

use self::check_in::CheckInReporter;
use self::links::LinkFollower;
use self::node::NodeReporter;
use self::servers::ServerUpdater;
use self::tasks::CheckInTasks;
use crate::manager::{CommandSender, Trigger};
use crate::settings::{Settings, node_needed};
use crate::status::{ContactRecorder, IdentityStatus, SharedStatus, Topic};
use crate::system::System;

/// The task that reports to the cluster. Its three parts take turns on one connection.
pub struct Reporting {
    dialer: Dialer,
    status: SharedStatus,
    contact: ContactRecorder,
    check_in: CheckInReporter,
    node: NodeReporter,
    tasks: CheckInTasks,
    /// Set while `node.register` is on for an identity that is not a node.
    not_a_node: Rc<WarningSlot>,
}

impl Reporting {
    /// Builds the task, which runs for ever.
    pub fn task(
        system: &System,
        status: SharedStatus,
        (warnings, contact): (&Warnings, ContactRecorder),
        (commands, check): (CommandSender, Trigger),
        state_dir: &Path,
    ) -> impl Future<Output = Infallible> + use<> {
        let (senders, endpoints) = ((commands.clone(), check.clone()), channel::bounded(1));
        let links = LinkFollower {
            dialer: system.dialer.clone(),
            status: status.clone(),
            commands: commands.clone(),
        };
        let servers = ServerUpdater {
            dialer: system.dialer.clone(),
            status: status.clone(),
            commands: commands.clone(),
            warning: warnings.register(),
        };
        let reporting = Box::new(Self {
            check_in: CheckInReporter::new(
                system.clock(),
                status.clone(),
                (warnings, contact.clone()),
                senders,
            ),
            node: NodeReporter::new(system, (warnings, contact.clone()), check.clone(), state_dir),
            contact,
            tasks: CheckInTasks::new(system, warnings, (commands, check), endpoints.0),
            not_a_node: warnings.register(),
            dialer: system.dialer.clone(),
            status,
        });
        reporting.run().or(servers.run(endpoints.1)).or(links.run())
    }

    /// Reports for ever. Nothing is sent while the box has no usable identity.
    async fn run(mut self: Box<Self>) -> Infallible {
        let (clock, mut changes) = (self.dialer.clock.clone(), self.status.subscribe(Topic::ALL));
        let mut client: Option<Client> = None;
        loop {
            let (own, settings) = (self.status.identity(), self.status.settings());
            let config = own.as_ref().and_then(|own| own.usable_client_config(clock.now()));
            let identity = own.as_ref().and_then(|own| own.identity());
            let keeps_node = self.may_keep_node(&settings, identity.as_ref());
            self.node.observe(own.as_ref(), keeps_node);
            let mut due = None;
            if let (Some(own), Some(config), Some(identity)) = (own, config, identity) {
                let credential = config.login.credential;
                client
                    .take_if(|client| client.endpoint != config.endpoint || client.credential != credential);
                let open =
                    client.get_or_insert_with(|| Client::new(&self.dialer, config.endpoint, credential));
                let has_checked_in;
                (due, has_checked_in) =
                    Box::pin(self.send_due(open, &identity, &own, &settings, keeps_node)).await;
                if has_checked_in {
                    self.contact.offer_to_volumes(&mut client);
                }
            } else {
                self.tasks.forget_last_read();
            }
            // Between check-ins the box is silent. Between heartbeats the connection is worth keeping.
            client.take_if(|_| !keeps_node);
            let changed = async {
                if changes.next().await == Topic::Network {
                    self.check_in.network_changed();
                    self.node.network_changed();
                }
            };
            changed.or(clock.sleep_until(due)).await;
        }
    }

    fn may_keep_node(&self, settings: &Settings, identity: Option<&Identity>) -> bool {
        let is_misconfigured =
            settings.node.register && identity.is_some_and(|own| own.kind != IdentityKind::Node);
        self.not_a_node.set(is_misconfigured.then(node_needed));
        settings.node.register && !is_misconfigured
    }

    /// Sends whatever is due, and returns when the next thing is, and whether the server has answered a check-in.
    async fn send_due(
        &mut self,
        client: &mut Client,
        identity: &Identity,
        own: &IdentityStatus,
        settings: &Settings,
        keeps_node: bool,
    ) -> (Option<BootTime>, bool) {
        let mut node_due = None;
        if keeps_node {
            let sent = self.node.send_due(client, &identity.name, own, &settings.node, &mut self.check_in);
            node_due = Some(Box::pin(sent).await);
        }
        let now = self.dialer.clock.now().boot;
        client.send_ahead = self.tasks.is_up_to_date(own, now).then_some(GET_TRUST_VERSION);
        let check_in = Box::pin(self.check_in.send_due(client, identity, own, settings.check_in)).await;
        client.send_ahead = None;
        let tasks_due = Box::pin(self.tasks.run_due(client, identity, own, settings, &check_in)).await;
        ([node_due, check_in.next_due, tasks_due].into_iter().flatten().min(), check_in.was_answered)
    }
}
