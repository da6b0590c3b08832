//! Keeping one entry of the `certificates` setting: an extra certificate, which the box's own identity requests.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::sync::Arc;

use keylet_core::lifecycle::{Policy, Proof};
use keylet_core::limits;
use keylet_core::protocol::State;
use keylet_kube::identity::{IdentityKind, NodeName};
use keylet_kube::kubeconfig::ClientConfig;
use keylet_kube::observable::Observable;
use keylet_kube::pki::{self, AltNames, KeyStore};
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::text::hex;
use keylet_kube::transport::ClusterMatch;
use keylet_kube::warnings::WarningSlot;
use keylet_platform::machine::{self, Serial};
use smol::future::FutureExt;

use super::Senders;
use super::addresses::SteadyAddresses;
use super::hardware;
use crate::renewal::{AsyncStore, CertificateManager, CurrentIdentity, FallbackCredential, ManagerConfig};
use crate::settings::{ExtraCertificate, Settings};
use crate::status::{ExtraPublisher, ExtraStatus, IdentityStatus, SharedStatus, Topic};
use crate::store::{Layout, Store, StoredCertificate};
use crate::system::System;

/// The directory that holds the store of each entry.
pub fn extra_store_root(state_dir: &Path) -> PathBuf {
    state_dir.join("certificates")
}

/// Keeps one entry of `certificates` valid, with a certificate manager and a store of its own.
pub struct ExtraCertificateManager {
    entry: ExtraCertificate,
    system: System,
    store: AsyncStore,
    certificate: CertificateManager,
    addresses: SteadyAddresses,
    /// The certificate that programs have. It stays in use while one for other names or addresses is awaited.
    in_use: Option<StoredCertificate>,
    /// That of the box's own identity.
    kind: IdentityKind,
}

impl ExtraCertificateManager {
    /// Waits until the box has an identity and the entry's store can be read. `warning` shows why it cannot.
    pub async fn start(
        entry: &ExtraCertificate,
        state_dir: &Path,
        system: &System,
        status: &SharedStatus,
        warning: Rc<WarningSlot>,
    ) -> Self {
        let store = AsyncStore::new(open_store(entry, state_dir, system), system);
        loop {
            let own = status.wait_for(|own| own.current.is_some().then_some(own)).await;
            match store.read(load).await {
                Ok(stored) => {
                    if let Some(manager) =
                        Self::new(entry, store.clone(), stored, &own, &status.settings(), system)
                    {
                        return manager;
                    }
                }
                Err(problem) => warning.set(Some(problem)),
            }
            system.clock().sleep(limits::REREAD_MAX).await;
        }
    }

    /// Renews for ever, following the box's identity in `status`. `output` is set to each new certificate.
    ///
    /// An entry asks only the server that the box uses. When that may be down, it has the box check and fail over.
    pub async fn run(
        mut self,
        status: &SharedStatus,
        Senders { commands, check, .. }: &Senders,
        publisher: ExtraPublisher,
        output: &Observable<Option<ClientConfig>>,
    ) -> Infallible {
        let mut changes = status.subscribe(&[Topic::Identity, Topic::Settings, Topic::Network]);
        let (mut addresses_due, mut last_own) = (self.addresses.wake_at(), None);
        let mut next_check = self.system.clock().local().boot;
        loop {
            let mut requested = commands.extra_renewals.get();
            if let Some(at) = requested.iter().position(|dir| *dir == self.entry.output.dir) {
                requested.remove(at);
                commands.extra_renewals.set(requested.clone());
                self.certificate.renew_now();
            }
            self.publish(&publisher, output);
            let changed = async { Some(changes.next().await) }.or(async {
                commands.extra_renewals.differs_from(&requested).await;
                None
            });
            let addresses_timer = async {
                self.system.clock().sleep_until(addresses_due).await;
                Some(Topic::Settings)
            };
            let step = async {
                let failures = self.certificate.failures();
                self.certificate.step().await;
                let is_servers =
                    |it: Problem| matches!(it.reason, Reason::ServerUnreachable | Reason::ServerError);
                let now = self.system.clock().local().boot;
                let has_failed = self.certificate.failures() > failures;
                if has_failed && now >= next_check && self.certificate.problem().is_some_and(is_servers) {
                    // A check asks every server, so it does not follow each of the first quick retries.
                    next_check = now + limits::TOKEN_RETRY_MAX;
                    check.fire();
                }
                None
            };
            let Some(topic) = changed.or(addresses_timer).or(step).await else { continue };
            self.certificate.finish_writing().await;
            let own = status.identity();
            let config = own.as_ref().and_then(|own| {
                manager_config(&self.entry, own, &status.settings(), &mut self.addresses, &self.system)
            });
            // Without a configuration the addresses were not looked at, so a time that has passed would stay due.
            addresses_due = self.addresses.wake_at().filter(|_| config.is_some());
            if let Some(config) = config {
                self.reconfigure(config).await;
            }
            if let Some(own) = own.filter(|own| own.current != last_own) {
                if is_from_former_ca(&IdentityStatus::of(&self.certificate, None, Vec::new()), &own) {
                    self.certificate.renew_now();
                }
                last_own = own.current.clone();
                self.kind = own.identity().map(|own| own.kind).unwrap_or_default();
            }
            if topic == Topic::Network {
                self.certificate.network_changed();
            }
        }
    }

    /// `None` while the box has no identity.
    fn new(
        entry: &ExtraCertificate,
        store: AsyncStore,
        stored: CurrentIdentity,
        own: &IdentityStatus,
        settings: &Settings,
        system: &System,
    ) -> Option<Self> {
        let in_use = stored.current.clone();
        let addresses =
            in_use.as_ref().map(|current| current.pair.leaf().purpose.alt_names.addresses.clone());
        let mut addresses = SteadyAddresses::new(addresses.unwrap_or_default());
        let config = manager_config(entry, own, settings, &mut addresses, system)?;
        let identity = only_matching(stored, &config);
        let certificate = CertificateManager::new(store.clone(), system, config, identity);
        let kind = own.identity().map(|own| own.kind).unwrap_or_default();
        Some(Self {
            entry: entry.clone(),
            system: system.clone(),
            store,
            certificate,
            addresses,
            in_use,
            kind,
        })
    }

    async fn reconfigure(&mut self, config: ManagerConfig) {
        // The store may hold a certificate that did not match the old names, and matches the new.
        let has_new_spec = config.spec != self.certificate.config().spec;
        let stored = if has_new_spec { self.store.read(load).await.ok() } else { None };
        let identity = only_matching(stored.unwrap_or_else(|| self.certificate.identity().clone()), &config);
        self.certificate.update(config, identity);
    }

    /// Passes the status on to the output and to other tasks, and logs what is new in it.
    fn publish(&mut self, publisher: &ExtraPublisher, output: &Observable<Option<ClientConfig>>) {
        self.in_use = self.certificate.identity().current.clone().or(self.in_use.take());
        let status = self.status();
        // The output names the server that the box uses now, not the one at which this certificate was issued.
        let active_endpoint = self.certificate.config().endpoints.first().cloned();
        output
            .set(IdentityStatus { active_endpoint, ..status.clone() }.client_config(self.certificate.now()));
        let (before, dir) = (publisher.set(status.clone()), self.entry.output.dir.display());
        let before = before.as_ref().map(|before| &before.status);
        if let Some(summary) =
            status.summary().filter(|_| before.is_none_or(|old| old.current != status.current))
        {
            log::info!("{dir}: {summary}");
        }
        if let Some(problem) =
            status.problem.as_ref().filter(|_| before.is_none_or(|old| old.problem != status.problem))
        {
            // The box's own want of an identity is logged by itself, as loudly as it deserves.
            let level =
                if problem.reason == Reason::TokenNeeded { log::Level::Info } else { log::Level::Warn };
            log::log!(level, "{dir}: {problem}");
        }
    }

    fn status(&self) -> IdentityStatus {
        let obstacle = self.entry.conflict_with(&self.kind).unwrap_or_else(|| {
            Problem::new(Reason::TokenNeeded, "the box has no usable identity to ask with", "mend that first")
        });
        // The box's own status has the time of contact. Here it would wake every reader at each request.
        let status = IdentityStatus {
            last_contact: None,
            failures: 0,
            ..IdentityStatus::of(&self.certificate, Some(&obstacle), Vec::new())
        };
        let config = self.certificate.config();
        let is_being_replaced = |old: &&StoredCertificate| {
            status.current.is_none()
                && old.pair.leaf().subject == config.spec.subject
                && !is_from_other_hardware(old.hardware.as_ref(), config)
        };
        let Some(old) = self.in_use.as_ref().filter(is_being_replaced) else { return status };
        let has_ended = old.validity.has_ended(self.certificate.now().cluster);
        IdentityStatus {
            state: if has_ended { State::Expired } else { State::Renewing },
            renew_at: Some(old.validity.renew_at(config.policy.renew_after)),
            current: Some(old.clone()),
            ..status
        }
    }
}

/// The status of each entry by its files alone, for `keylet status` where no daemon runs. This blocks.
pub(super) fn inspect(
    own: &IdentityStatus,
    settings: &Settings,
    state_dir: &Path,
    system: &System,
) -> Vec<Rc<ExtraStatus>> {
    let inspect_one = |entry: &ExtraCertificate| {
        let entry = &entry.filled(&own.placeholder_values()).ok()?;
        let store = open_store(entry, state_dir, system);
        let stored = load(&store).ok()?;
        let manager = ExtraCertificateManager::new(
            entry,
            AsyncStore::new(store, system),
            stored,
            own,
            settings,
            system,
        )?;
        Some(Rc::new(ExtraStatus { dir: entry.output.dir.clone(), status: manager.status() }))
    };
    settings.certificates.iter().filter_map(inspect_one).collect()
}

/// What to request for `entry`, with the box's `own` certificate as the credential. `None` while it has none.
fn manager_config(
    entry: &ExtraCertificate,
    own: &IdentityStatus,
    settings: &Settings,
    addresses: &mut SteadyAddresses,
    system: &System,
) -> Option<ManagerConfig> {
    let (name, now) = (NodeName::of(&own.leaf()?.subject)?, system.clock().now());
    let spec = entry.spec(&name, || AltNames {
        dns: dns_names(&name),
        addresses: addresses.follow(system.node_addresses(&settings.node.addresses), now.boot),
    });
    let is_possible = own.identity().is_none_or(|own| entry.conflict_with(&own.kind).is_none());
    let requester = own.usable_client_config(now).filter(|_| is_possible).map(|own| FallbackCredential {
        label: "this box's certificate".to_owned(),
        auth_info: own.login,
        endpoints: vec![own.endpoint],
        recovery_key: None,
    });
    Some(ManagerConfig {
        // Other programs must be able to use the key.
        key_store: KeyStore::File,
        policy: Policy {
            renew_after: entry.renew_after.unwrap_or(settings.renew_after),
            proof: if spec.is_for_api_server() { Proof::Server } else { Proof::Contents },
            renews_itself: false,
            retry_max: limits::RETRY_MAX,
        },
        fallbacks: requester.into_iter().collect(),
        endpoints: vec![own.active_endpoint.clone()?],
        preferred_endpoints: 0,
        hardware: own.current.as_ref()?.hardware.clone(),
        spec,
    })
}

/// The box's name, and its host name too if that differs only in its domain.
fn dns_names(name: &NodeName) -> Vec<String> {
    let name = name.to_string();
    let host_name = machine::host_name().parse::<NodeName>().ok().map(|host| host.to_string());
    let host_name =
        host_name.filter(|host| host.split('.').next() == name.split('.').next() && *host != name);
    [name].into_iter().chain(host_name).collect()
}

/// Whether an `extra` certificate is older than the box's `own`, and from a CA that is about to be of no use.
///
/// That is so when the box has joined another cluster, or has renewed under a new CA while it still trusts the old.
fn is_from_former_ca(extra: &IdentityStatus, own: &IdentityStatus) -> bool {
    let issued_at =
        |status: &IdentityStatus| status.current.as_ref().map(|current| current.validity.issued_at);
    let is_older = issued_at(extra).zip(issued_at(own)).is_some_and(|(extra, own)| extra < own);
    let has_left_cluster = (extra.active_endpoint.as_ref().zip(own.active_endpoint.as_ref()))
        .is_some_and(|(then, now)| then.compare_cluster(now, &[]) != ClusterMatch::Same);
    let is_changing_ca = own.cas().is_some_and(|cas| cas.certificates().len() > 1);
    is_older && (has_left_cluster || (is_changing_ca && extra.other_issuer(own).is_some()))
}

/// Leaves out a certificate or a pending key that was made for other names, or on other hardware.
fn only_matching(mut identity: CurrentIdentity, config: &ManagerConfig) -> CurrentIdentity {
    identity.current.take_if(|current| {
        config.spec.check(current.pair.leaf()).is_err()
            || is_from_other_hardware(current.hardware.as_ref(), config)
    });
    identity.pending.take_if(|pending| {
        is_from_other_hardware(pending.hardware.as_ref(), config)
            || pending.candidate.as_ref().is_some_and(|(pair, _)| config.spec.check(pair.leaf()).is_err())
    });
    identity
}

fn is_from_other_hardware(recorded: Option<&Serial>, config: &ManagerConfig) -> bool {
    hardware::differing_serial(recorded, config.hardware.as_slice()).is_some()
}

/// The store's directory is named by a hash of the entry's output directory, which tells one entry from another.
fn open_store(entry: &ExtraCertificate, state_dir: &Path, system: &System) -> Arc<Store> {
    let hash = pki::sha256(entry.output.dir.as_os_str().as_encoded_bytes());
    let dir = extra_store_root(state_dir).join(hex(&hash[..8]));
    Arc::new(Store::new(system.disk.clone(), Layout { prefix: "certificate", ..Layout::in_dir(&dir) }))
}

fn load(store: &Store) -> Result<CurrentIdentity, Problem> {
    let stored = store.load()?;
    Ok(CurrentIdentity {
        current: stored.current,
        pending: stored.pending,
        active_endpoint: stored.active_endpoint,
    })
}
