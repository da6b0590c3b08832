//! The capacities and intervals of `keylet controller`.

use core::time::Duration;

use super::{KIB, MIB, seconds};

/// The longest wait between the controller's retries. Somebody may be waiting for a box to join, and a single
/// controller causes little load.
pub const RETRY_MAX: Duration = seconds(10);
/// The delay before a reconcile pass, so that changes which arrive together are handled together.
pub const RECONCILE_DELAY: Duration = Duration::from_millis(25);
/// How long one watch lasts. A watch that a load balancer dropped silently is noticed after this long.
pub const WATCH_SPAN: Duration = seconds(55);
/// The most that is kept of one page of a list. A larger page is requested again in parts.
pub const PAGE_BYTES: usize = 256 * KIB;
/// The largest reply body that the controller and the cluster commands read; a larger page is requested again in
/// parts. An object of 1.5 MiB, which is etcd's default limit, can take 9 MiB as JSON, since `<` is `\u003c`.
pub const REPLY_BYTES: usize = 64 * MIB;
/// The most that is kept of a Node's addresses: over five hundred of them.
pub const NODE_ADDRESS_BYTES: u16 = 18 * 1024;
/// The most CSRs of one requester that the approver handles before it turns to those of the others.
pub const CSRS_PER_TURN: usize = 8;
/// The largest ConfigMap that is read, as JSON. A ConfigMap holds 1 MiB, and JSON adds quotes and escapes.
pub const CONFIG_MAP_BYTES: usize = 2 * MIB;
/// The most objects that one reflector caches, unless it holds the fleet. More wait until there is room.
pub const REFLECTOR_ENTRIES: usize = 10_000;
/// The longest object name that is handled, which is Kubernetes' limit for most kinds. A CSR may have a
/// longer name, and is then ignored.
pub const NAME_BYTES: usize = 253;
/// How many times a command tries an update that conflicts with another writer's.
pub const ATTEMPTS: usize = 8;
/// How far the timestamp of a recovery proof may be from its CSR's. Boxes take the time from the cluster.
pub const PROOF_SKEW: Duration = seconds(900);
/// How long a box has to answer a challenge to its TPM. After that the CSR is denied, and the box makes another.
pub const CHALLENGE_LIFETIME: Duration = seconds(3600);
/// The margin around a token's expiry in which its `cluster-info` signature is neither added nor removed.
/// Another signer's clock may differ, and the two would undo each other's writes.
pub const EXPIRY_MARGIN: Duration = seconds(2);
/// The longest sleep before work that is due at a time of day, since timers miss a step of the clock.
pub const SLEEP_MAX: Duration = seconds(60);
/// The interval between checks that Kubernetes' own approver would not approve CSRs made with keylet's
/// tokens.
pub const AUTO_APPROVAL_CHECK: Duration = seconds(300);
/// The wait before an unresponsive API server of the roster is asked again. Each attempt delays every request
/// by a timeout.
pub const ROSTER_RETRY: Duration = seconds(60);
/// How long an API server's caches, such as those of its authorizer, may take to show a write.
pub const CACHE_LAG: Duration = seconds(5);
/// The interval at which a command asks whether such a cache has caught up.
pub const CACHE_POLL: Duration = Duration::from_millis(200);
/// How often an Event is repeated while its cause lasts. Kubernetes deletes an Event after an hour.
pub const EVENT_REPEAT: Duration = seconds(1800);
/// How often the approver renews the Lease that shows it to be running.
pub const LEASE_RENEWAL: Duration = seconds(20);
/// How long a renewal of that Lease counts, which allows for two that fail.
pub const LEASE_SECONDS: i64 = 60;
/// The shortest life that the TokenRequest API grants. A token that is to end sooner is ended by the controller.
pub const ACCOUNT_TOKEN_MIN: Duration = seconds(600);
/// The life of a service-account token that is to last for ever: a hundred years.
pub const ACCOUNT_TOKEN_MAX: Duration = seconds(100 * 365 * 86_400);
/// The interval between searches for the ServiceAccounts of expired tokens.
pub const ACCOUNT_SWEEP: Duration = seconds(300);
/// How long a serving certificate that the controller has not seen is taken to last. It is the signer's default.
pub const UNSEEN_CERTIFICATE_LIFETIME: Duration = seconds(365 * 86_400);
/// The most approved CSRs whose certificates one serving claim awaits. Older ones count as never seen.
pub const AWAITED_CERTIFICATES: usize = 16;
/// The most serving names and addresses that a box may have given up while their certificates are still valid.
pub const FORMER_SERVING_NAMES: usize = 64;
/// How many clients of `--listen` are served at once.
pub const HTTP_CLIENTS: usize = 32;
/// How long one of them has to send its request and read the reply. It is Prometheus' default for a scrape.
pub const HTTP_TIMEOUT: Duration = seconds(10);
/// The most Roles and RoleBindings that are written before the inventory is looked at again.
pub const GRANTS_PER_TURN: usize = 200;
/// The longest that they are written for. With thousands of boxes, one write takes a tenth of a second.
pub const GRANT_TURN: Duration = seconds(1);
/// How often a namespace that has lost its `--grant` is searched for grants.
pub const GRANT_SWEEP: Duration = seconds(10);
