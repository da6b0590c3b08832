//! The state of the model cluster: its servers, CAs and objects, and whom it accepts.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use keylet_core::limits;
use keylet_core::time::ClusterTime;
use keylet_kube::api::endpoints::PublishedEndpoints;
use keylet_kube::pki::{CaBundle, Certificate, RecoveryKey};
use keylet_kube::transport::Trust;
use keylet_kube::transport::url::ServerUrl;

use super::Bug;
use super::csr::Csr;
use super::incident::{Hazard, Incident, YEAR};
use super::time::VirtualTime;
use crate::disk::ModelDisk;
use crate::fixtures::{Authority, EPOCH};

/// The host names of the two API servers.
pub const SERVERS: [&str; 2] = ["a.example", "b.example"];
pub const BOOTSTRAP_TOKEN: &str = "abcdef.0123456789abcdef";

/// The cluster as the box meets it, and the truth that the invariants are checked against.
pub struct Cluster {
    pub incident: Incident,
    pub random: Rng,
    pub bug: Option<Bug>,
    pub time: VirtualTime,
    /// Signs the servers' certificates and new client certificates.
    pub ca: Authority,
    /// The contents of the ConfigMap `keylet-trust`.
    pub published_cas: CaBundle,
    /// The link certificates and their CAs. They are in the servers' chain, or else in the ConfigMap `keylet-links`.
    pub links: Vec<Certificate>,
    pub has_links_in_chain: bool,
    /// What `keylet endpoint` has published.
    pub endpoints: PublishedEndpoints,
    /// The latest address of a server that moves, and those that it has left.
    pub open_server: ServerUrl,
    pub closed_servers: Vec<ServerUrl>,
    pub server_down: Option<&'static str>,
    /// Counts the times that the box has lost all its connections.
    pub link_resets: u64,
    /// While the power is failing, this disk's first error is the moment at which the box goes dark.
    pub failing_disk: Option<Arc<ModelDisk>>,
    /// The lifetime of the certificates that it issues.
    pub lifetime: Duration,
    /// Short certificates are costly to simulate, so an incident has only so many.
    pub short_lives_left: u32,
    pub csrs: Vec<Csr>,
    /// Every certificate that it has issued, oldest first.
    pub issued: Vec<(Certificate, Standing)>,
    /// Whether it has been set up with `cluster init --recovery`.
    pub offers_recovery: bool,
    pub recovery_key: Option<RecoveryKey>,
    /// The number of the one recovery token that it knows.
    pub recovery_token: u32,
    pub record: Record,
    pub lease: Option<Lease>,
    pub node: Option<Node>,
    /// Requests and failed connections since the world last looked.
    pub attempts: usize,
    /// Those of them that read or update the Node.
    pub node_updates: usize,
    /// The name of the CSR for the box's own certificate that was created since the world last looked.
    pub new_csr: Option<String>,
}

/// What the servers make of a certificate that the signer issued.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Standing {
    Trusted,
    /// It gets 401.
    Foreign,
    BreaksHandshake,
}

/// Whether the cluster has a device's record, without which the device can neither renew nor check in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Record {
    Present,
    Lost,
    /// A CSR has shown the box as waiting, and the administrator runs `fleet add` at this time.
    ListedAt(ClusterTime),
}

/// The box's Lease.
#[derive(Default)]
pub struct Lease {
    /// The `keylet/check-in` annotation, and when it was written.
    pub check_in: Option<(serde_json::Value, ClusterTime)>,
    pub holder: Option<String>,
    pub renew_time: Option<String>,
}

/// The box's Node, as Kubernetes' node lifecycle controller sees it.
pub struct Node {
    pub kubelet_version: String,
    is_ready: bool,
    last_heartbeat: ClusterTime,
}

impl Cluster {
    pub fn new(time: &VirtualTime, lifetime: Duration, mut random: Rng) -> Self {
        let ca = Authority::new(1);
        Self {
            incident: Incident::none(),
            offers_recovery: random.bool(),
            random,
            bug: None,
            time: time.clone(),
            published_cas: ca.bundle().clone(),
            ca,
            links: Vec::new(),
            has_links_in_chain: false,
            endpoints: PublishedEndpoints::default(),
            open_server: format!("{}:6443", SERVERS[0]).parse().unwrap(),
            closed_servers: Vec::new(),
            recovery_token: 0,
            record: Record::Present,
            server_down: None,
            link_resets: 0,
            failing_disk: None,
            lifetime,
            short_lives_left: 0,
            csrs: Vec::new(),
            issued: Vec::new(),
            recovery_key: None,
            lease: None,
            node: None,
            attempts: 0,
            node_updates: 0,
            new_csr: None,
        }
    }

    /// The servers' own certificate lasts two years, and is replaced after one.
    pub fn server_certificate_dates(now: ClusterTime) -> Range<ClusterTime> {
        let start = EPOCH + YEAR * (now.since(EPOCH).as_secs() / YEAR.as_secs()) as u32;
        start..start + YEAR * 2
    }

    /// Forgets the CSRs, and stops accepting every certificate that was issued so far.
    pub fn rebuild(&mut self) {
        self.csrs.clear();
        self.issued.iter_mut().for_each(|(_, standing)| *standing = Standing::Foreign);
    }

    pub fn is_reachable(&self, server: &str) -> bool {
        let has_power = !self.failing_disk.as_ref().is_some_and(|disk| disk.has_failed());
        let is_closed = self.closed_servers.iter().any(|closed| closed.address.host.to_string() == server);
        has_power && !is_closed && self.server_down != Some(server) && !self.incident.has(Hazard::Outage)
    }

    pub fn recovery_token(&self) -> String {
        format!("r{:05}.0123456789abcdef", self.recovery_token)
    }

    pub fn has_record(&self, now: ClusterTime) -> bool {
        self.record == Record::Present || matches!(self.record, Record::ListedAt(at) if at <= now)
    }

    /// Whether a client that has `trust` verifies the servers.
    pub fn is_verified_by(&self, trust: &Trust) -> bool {
        trust.roots().is_some_and(|cas| cas.certificates().contains(&self.ca.bundle().certificates()[0]))
    }

    /// Whether `certificate` authenticates when nothing is going wrong.
    pub fn accepts(&self, certificate: &Certificate, now: ClusterTime) -> bool {
        now < certificate.not_after && self.standing(certificate) == Some(Standing::Trusted)
    }

    /// The servers also hang up at a certificate that they have never seen.
    pub fn breaks_handshake(&self, certificate: &Certificate) -> bool {
        self.standing(certificate).is_none_or(|standing| standing == Standing::BreaksHandshake)
    }

    /// How many certificates were issued before `certificate`.
    pub fn issue_number(&self, certificate: &Certificate) -> Option<usize> {
        self.issued
            .iter()
            .rposition(|(issued, _)| issued.pin == certificate.pin && issued.der == certificate.der)
    }

    pub fn latency(&mut self) -> Duration {
        Duration::from_millis(self.random.u64(5..400))
    }

    /// What a slow link adds to a round trip that carries `bytes`: 3 s, 2 KB/s, and now and then a retransmission.
    pub fn slow_link_delay(&mut self, bytes: usize) -> Duration {
        if !self.incident.has(Hazard::SlowLink) {
            return Duration::ZERO;
        }
        let retransmission = if self.random.u8(..5) == 0 { 9000 } else { 0 };
        Duration::from_millis(3000 + bytes as u64 / 2 + retransmission)
    }

    /// See [`Incident::hits`].
    pub fn hits(&mut self, hazard: Hazard) -> bool {
        self.incident.hits(hazard, &mut self.random)
    }

    fn standing(&self, certificate: &Certificate) -> Option<Standing> {
        self.issue_number(certificate).map(|number| self.issued[number].1)
    }
}

impl Node {
    /// A Node whose status has just been written.
    pub fn ready(kubelet_version: String, now: ClusterTime) -> Self {
        Self { kubelet_version, is_ready: true, last_heartbeat: now }
    }

    pub fn is_ready(&self, now: ClusterTime) -> bool {
        self.is_ready && now.since(self.last_heartbeat) < limits::LEASE_DURATION
    }

    /// A heartbeat keeps a Node Ready, but does not bring one back.
    pub fn heartbeat(&mut self, now: ClusterTime) {
        (self.is_ready, self.last_heartbeat) = (self.is_ready(now), now);
    }
}
