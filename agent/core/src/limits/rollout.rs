//! The capacities and intervals of rotating a CA or a service-account signing key.

use core::time::Duration;

use super::{KIB, seconds};

/// The most CAs in a published bundle. A check-in names every CA that its box trusts, and must fit in
/// `MESSAGE_BYTES`.
pub const CAS: usize = 16;
/// The most link certificates that a cluster publishes, and that a box reads.
pub const LINKS: usize = 16;
/// The most PEM that they may take with their CAs. It leaves room for the rest of their ConfigMap in `DISCOVERY_BYTES`.
pub const LINK_BYTES: usize = 80 * KIB;
/// The most addresses that a cluster publishes, and the most that it remembers having withdrawn. A check-in names
/// those that its box has proven.
pub const ENDPOINTS: usize = 8;
/// The most API servers in the roster. They are asked one by one, and each that is down costs a timeout.
pub const API_SERVERS: usize = 32;
/// The largest bundle of CAs or keys, or JSON key set, that is read. It holds over two hundred RSA keys.
pub const BUNDLE_BYTES: usize = 192 * KIB;
/// How far a check-in's timestamp may lag, since a box learns the cluster's time from `Date` headers.
pub const REPORT_SLACK_SECONDS: i64 = 2;
/// How many times a command tries an update that conflicts with another writer's.
pub const CONFLICT_ATTEMPTS: u32 = 8;
/// The first polling interval of a command that waits for a rollout.
pub const POLL_FIRST: Duration = seconds(1);
/// The longest polling interval of a command that waits for a rollout. Each poll lists the whole fleet.
pub const POLL_MAX: Duration = seconds(10);
/// How often the controller polls the servers' key sets while a key awaits promotion. They cannot be watched.
pub const KEY_SET_POLL: Duration = seconds(2);
/// The lifetime of the token that is requested to see which key a server signs with. It is Kubernetes'
/// minimum.
pub const PROBE_TOKEN_SECONDS: i64 = 600;
/// The most names listed in one warning. The rest are only counted.
pub const NAMES_SHOWN: usize = 10;
/// How long the controller manager is given to sign a probe token, where it has been seen to sign one before.
pub const MANAGER_WAIT: Duration = seconds(15);
/// The same where it never has, and the cluster may have no token controller.
pub const MANAGER_FIRST_WAIT: Duration = seconds(3);
/// How often the Secret is read meanwhile.
pub const MANAGER_POLL: Duration = Duration::from_millis(200);
