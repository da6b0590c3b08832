//! Every capacity, wait and retry rate, with its reason.

pub mod controller;
pub mod rollout;

use core::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

// Retries and renewal.

/// Short, because most failures are a blip.
pub const RETRY_FIRST: Duration = seconds(1);
/// A link that is up for ten minutes is not missed, and a metered one is not drained.
pub const RETRY_MAX: Duration = seconds(300);
/// A person is waiting for `join` or `rotate`.
pub const RETRY_MAX_ATTENDED: Duration = seconds(4);
/// The cap shrinks with a certificate's remaining life, but not below this.
pub const RETRY_MAX_NEAR_EXPIRY: Duration = seconds(2);
/// However often a link flaps or a file changes, a failed step is not tried faster than this.
pub const RETRY_GAP: Duration = Duration::from_millis(250);
/// A server may ask for a pause, but not silence a box for good.
pub const RETRY_AFTER_MAX: Duration = seconds(600);
/// Replacing a refused request costs a key on flash and an object in the cluster.
pub const REPLACE_FIRST: Duration = seconds(20);
/// The cluster deletes a refused request after an hour, so they cannot pile up.
pub const REPLACE_MAX: Duration = seconds(3600);
/// Stops a storm whatever lifetime the signer grants.
pub const RENEWAL_GAP: Duration = seconds(5);
/// A box that has no credential left only asks the time, in case the cluster's clock was wrong.
pub const STRANDED_CHECK: Duration = seconds(1800);
/// One 401 may be an API server that is restarting. This many in a row...
pub const REJECTIONS: u32 = 3;
/// ...over at least this long are a verdict.
pub const REJECTION_SPAN: Duration = seconds(10);
/// Long enough for a new CA to reach every API server.
pub const CANDIDATE_PATIENCE: Duration = seconds(3600);
/// How far Kubernetes' signer dates a certificate back.
pub const SIGNER_BACKDATE: Duration = seconds(300);
/// A watch that a balancer dropped silently is noticed soon at first...
pub const WATCH_FIRST: Duration = seconds(15);
/// ...and a request that waits for days costs little traffic.
pub const WATCH_MAX: Duration = seconds(300);
/// How long the server gets to end a watch itself.
pub const WATCH_SLACK: Duration = seconds(5);
/// Signing follows approval within milliseconds, so a longer gap is worth reporting.
pub const SIGNING_GRACE: Duration = seconds(2);
/// An automatic approver answers well within this, so a request is not reported as pending sooner.
pub const APPROVAL_GRACE: Duration = seconds(1);
/// How long a join may keep the identity that is in place from being renewed.
pub const JOIN_BEFORE_RENEWAL: Duration = seconds(60);
/// A token that was made a moment ago may not have reached the API server's cache.
pub const NEW_TOKEN_GRACE: Duration = seconds(3);

// Reporting.

/// However fast things change, the cluster is not told more often than this.
pub const REPORT_GAP: Duration = seconds(2);
/// A reply that moves the cluster's time by more than this has shown a step or a drift, and not a slow link.
pub const CLOCK_JUMP: Duration = seconds(60);
/// A Node is to be Ready within 15 s of the server's return.
pub const HEARTBEAT_RETRY_MAX: Duration = seconds(6);
/// A heartbeat that takes longer is tried again on a new connection.
pub const HEARTBEAT_TIMEOUT: Duration = seconds(10);
/// Kubernetes before 1.32 gives a Node up after 40 s of silence.
pub const HEARTBEAT_MAX: Duration = seconds(30);
/// How long another box's claim to a Node outlasts its last heartbeat.
pub const LEASE_DURATION: Duration = seconds(40);
/// How soon it is noticed that the Node was deleted or taken over, which heartbeats do not show.
pub const NODE_RESYNC: Duration = seconds(3600);
/// A new Node is given its pod range a moment later, so it is looked at again after this.
pub const POD_RANGE_WAIT: Duration = seconds(10);
/// This many Events may come at once...
pub const EVENT_BURST: u32 = 10;
/// ...and then one in this time.
pub const EVENT_GAP: Duration = seconds(300);
/// What is kept of a Lease or a Node.
pub const OBJECT_BYTES: usize = 24 * KIB;
/// Leases in one page of a list.
pub const LIST_PAGE: usize = 200;
/// A CSR with this many names still fits in a request.
pub const ALT_NAMES: usize = 16;
/// After a boot or a lost link, DHCP and router advertisements bring every address back within this.
pub const ADDRESS_GRACE: Duration = seconds(120);
/// Each has a connection of its own while it renews.
pub const EXTRA_CERTIFICATES: usize = 32;

// Network.

/// Two rounds of the resolver's own retries.
pub const LOOKUP_TIMEOUT: Duration = seconds(20);
/// For one address: leaves room for three lost SYNs.
pub const CONNECT_TIMEOUT: Duration = seconds(10);
/// A name's addresses beyond these are not tried.
pub const ADDRESSES: usize = 16;
/// For a proxy's answer or a TLS handshake, on a satellite link with a slow CPU.
pub const HANDSHAKE_TIMEOUT: Duration = seconds(15);
/// For one request and its whole reply.
pub const REQUEST_TIMEOUT: Duration = seconds(30);
/// Over the slowest heartbeat, and under the API server's 90 s and the usual balancer's 60 s.
pub const CONNECTION_IDLE: Duration = seconds(35);
/// One read buffer. The head of a request or reply must fit in it.
pub const HTTP_BUFFER_BYTES: usize = 16 * KIB;
/// Kubernetes sends about ten.
pub const HTTP_HEADERS: usize = 64;
/// Chunk extensions and trailers, which nobody sends, end after this much.
pub const HTTP_CHUNK_LINE_BYTES: usize = 4 * KIB;
/// etcd stores 1.5 MiB at most; escapes and `managedFields` inflate that.
pub const REPLY_BYTES: usize = 8 * MIB;
/// `managedFields` nests to about fifteen.
pub const JSON_DEPTH: usize = 64;
/// The members that keylet picks have short names; longer names are skipped.
pub const JSON_KEY_BYTES: usize = 64;
/// What is kept of a CSR: a chain of five RSA-4096 certificates, in base64, and its conditions.
pub const CSR_BYTES: usize = 24 * KIB;
/// What is kept of a server's message; the rest is cut.
pub const MESSAGE_BYTES: usize = 512;
/// What is kept of `cluster-info`, and the size of a discovery file or CA bundle fetched: forty CAs.
pub const DISCOVERY_BYTES: usize = 96 * KIB;
/// A request that keylet sends: a CSR with many names.
pub const REQUEST_BYTES: usize = 12 * KIB;

// Files.

/// A kubeconfig, CA bundle or configuration. An administrator's kubeconfig of 500 clusters is 3 MiB.
pub const FILE_BYTES: usize = 4 * MIB;
/// A token has to fit in an HTTP header.
pub const TOKEN_BYTES: usize = 64 * KIB;
/// A kubeconfig nests to about eight.
pub const DOCUMENT_DEPTH: usize = 64;
/// Values in a document, aliases expanded: ten times those of the largest kubeconfig.
pub const DOCUMENT_NODES: usize = 250_000;
/// Lines inside brackets that are indented too little for YAML. Each costs another reading, so a large file gets fewer.
pub const DOCUMENT_REINDENTS: usize = 64;
/// Text in a document, aliases expanded.
pub const DOCUMENT_TEXT_BYTES: usize = 4 * FILE_BYTES;
/// A read error on flash may pass, and giving up on a file has a price.
pub const READ_ATTEMPTS: usize = 3;
/// How soon the end of a fault is noticed that no file event tells of, such as a full disk.
pub const REREAD_MAX: Duration = seconds(30);
/// How often files that keep naming other files are read in one go.
pub const FOLLOW_ATTEMPTS: usize = 4;
/// How often files are read where inotify cannot be had.
pub const POLL_INTERVAL: Duration = seconds(2);
/// A writer that keeps its file open is taken to have finished after this much silence.
pub const WRITE_SETTLE: Duration = seconds(1);

// Other programs.

/// Entries of `tokens`.
pub const TOKEN_FILES: usize = 32;
/// A token of ten minutes has two left when it is due, and should see several tries in them.
pub const TOKEN_RETRY_MAX: Duration = seconds(30);
/// Each has a queue, and a connection while it is being told.
pub const WEBHOOKS: usize = 16;
/// Events that wait for one receiver, under 2 KB each. Then the oldest gives way.
pub const WEBHOOK_QUEUE: usize = 32;
/// For an exec plugin or a hook.
pub const PROGRAM_TIMEOUT: Duration = seconds(30);
/// What an exec plugin may print.
pub const PLUGIN_OUTPUT_BYTES: usize = 256 * KIB;
/// How soon a client of `keylet credential` comes back.
pub const CREDENTIAL_LEASE: Duration = seconds(10);
/// A credential is let go this long before its end, so that no request is in flight at that moment.
pub const CREDENTIAL_MARGIN: Duration = seconds(2);
/// How long `keylet credential` waits for a writer to finish.
pub const CREDENTIAL_PATIENCE: Duration = seconds(1);
/// How often it looks meanwhile.
pub const CREDENTIAL_POLL: Duration = Duration::from_millis(50);
/// Further clients of the proxy wait in the listen queue.
pub const PROXY_CLIENTS: usize = 256;
/// Upstream connections kept for clients that connect once a request.
pub const PROXY_SPARE_CONNECTIONS: usize = 16;
/// A request body up to this size is held, so that it can be sent again.
pub const PROXY_REPLAY_BYTES: usize = 64 * KIB;
/// A client that neither sends nor reads for this long gives its place up.
pub const PROXY_CLIENT_IDLE: Duration = seconds(90);
/// A client that has stopped sending may still be reading. Once its reply falls silent too, it has gone.
pub const PROXY_HANG_UP: Duration = seconds(5);
/// The API server gives up on a request after 60 s.
pub const PROXY_REPLY_TIMEOUT: Duration = seconds(70);
/// Commands that talk to the daemon at once.
pub const CONTROL_CLIENTS: usize = 32;
/// One message to or from the daemon; a join carries a CA bundle.
pub const CONTROL_MESSAGE_BYTES: usize = 512 * KIB;
/// A daemon that does not answer in this time is stuck.
pub const CONTROL_TIMEOUT: Duration = seconds(10);
/// Lines of progress that wait for a slow command.
pub const NOTES: usize = 16;
