//! Every capacity, timeout and retry interval, each with its reason.

pub mod check;
pub mod controller;
pub mod fleet;
pub mod retirement;
pub mod rollout;
pub mod volumes;

use core::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

// Retries and renewal.

/// The least `expirationSeconds` that the API server accepts in a CSR.
pub const LIFETIME_MIN_SECONDS: u32 = 600;
/// The first wait after a failure. It is short because most failures are brief.
pub const RETRY_FIRST: Duration = seconds(1);
/// The longest wait between retries. It is short enough to retry while a link is up for only ten minutes, and
/// long enough to spare a metered one.
pub const RETRY_MAX: Duration = seconds(300);
/// The longest wait between retries while a person is waiting for `join` or `rotate`.
pub const RETRY_MAX_ATTENDED: Duration = seconds(4);
/// The lowest that the retry cap falls as a certificate nears its expiry.
pub const RETRY_MAX_NEAR_EXPIRY: Duration = seconds(2);
/// The shortest wait before a failed step is retried, however often a link flaps or a file changes.
pub const RETRY_MIN: Duration = Duration::from_millis(250);
/// The shortest wait after a check that got a 5xx. A server that fails only now and then resets the back-off with
/// each success, while each failure of another request asks for a new check.
pub const RECHECK_AFTER_SERVER_ERROR: Duration = seconds(5);
/// The longest `Retry-After` that is obeyed, so that a server cannot silence a box for good.
pub const RETRY_AFTER_MAX: Duration = seconds(600);
/// The first wait before a refused CSR is replaced. Each replacement costs a key on flash and an object in
/// the cluster.
pub const CSR_REPLACE_FIRST: Duration = seconds(20);
/// The longest wait before a refused CSR is replaced. The cluster deletes one after an hour, so they cannot
/// pile up.
pub const CSR_REPLACE_MAX: Duration = seconds(3600);
/// The shortest time between two renewals. It prevents a flood of CSRs whatever lifetime the signer grants.
pub const RENEWAL_GAP: Duration = seconds(5);
/// How long a learned cluster time is relied on when it locks the box out, in case the cluster's clock was
/// wrong. A box with no valid credential asks for the time again at this interval.
pub const TIME_RECHECK: Duration = seconds(1800);
/// How many 401s in a row mark a certificate as rejected. A single one may come from a restarting API server.
pub const REJECTIONS: u32 = 3;
/// The shortest time that those [`REJECTIONS`] must span.
pub const REJECTION_SPAN: Duration = seconds(10);
/// How long a new certificate may fail before keylet considers discarding it. It is long enough for a new CA
/// to reach every API server.
pub const CANDIDATE_GRACE: Duration = seconds(3600);
/// How far Kubernetes' signer backdates a certificate's `notBefore`.
pub const SIGNER_BACKDATE: Duration = seconds(300);
/// The length of the first watch on a CSR. It is short, so that a watch that a load balancer dropped silently
/// is noticed soon.
pub const WATCH_FIRST: Duration = seconds(15);
/// The length of the longest watch on a CSR, so that one that is pending for days costs little traffic.
pub const WATCH_MAX: Duration = seconds(300);
/// The time past a watch's timeout that the server gets to end the watch itself.
pub const WATCH_SLACK: Duration = seconds(5);
/// How long an approved CSR may stay unsigned before that is reported. Signing normally takes milliseconds.
pub const SIGNING_GRACE: Duration = seconds(2);
/// How long a cluster usually takes to approve and sign a CSR.
pub const SIGNING_TIME: Duration = Duration::from_millis(100);
/// How long a new CSR may stay pending before that is reported. An automatic approver answers well within it.
pub const APPROVAL_GRACE: Duration = seconds(1);
/// How long a join in progress may delay the renewal of the existing identity.
pub const JOIN_BEFORE_RENEWAL: Duration = seconds(60);
/// How long a join retries a rejected token, since a new one may not have reached the API server's cache.
pub const NEW_TOKEN_GRACE: Duration = seconds(3);

// Reporting.

/// The shortest time between two reports to the cluster, however fast things change.
pub const REPORT_GAP: Duration = seconds(2);
/// While nothing changes, a box reads its CAs, the recovery token and its record at one check-in in this many.
pub const CHECK_INS_PER_FULL_READ: u32 = 4;
/// The longest between those reads, unless the check-ins themselves are further apart.
pub const FULL_READ_MAX: Duration = seconds(86_400);
/// The first pause between two searches for link certificates.
pub const LINK_RETRY_FIRST: Duration = seconds(2);
/// The longest pause between them. A box that no link helps goes on searching until it is visited.
pub const LINK_RETRY_MAX: Duration = seconds(900);
/// The longest pause before a box tries a published address again that it could not reach.
pub const ADDRESS_RETRY_MAX: Duration = seconds(7 * 86_400);
/// The most warnings that a check-in names beside its problem. With more, it might not fit in `MESSAGE_BYTES`.
pub const REPORTED_WARNINGS: usize = 4;
/// The smallest correction of the cluster's time that counts as a clock step or drift, rather than a slow
/// link.
pub const CLOCK_JUMP: Duration = seconds(60);
/// The longest wait before a heartbeat is retried early in an outage, so that a Node is Ready within 15 s of
/// a restarted server's return.
pub const HEARTBEAT_RETRY_MAX: Duration = seconds(6);
/// Later that wait is this fraction of the outage so far, up to [`RETRY_MAX`]: one twentieth.
pub const HEARTBEAT_RETRY_DIVISOR: u32 = 20;
/// The longest heartbeat interval that may be configured. Kubernetes before 1.32 gives a Node up after 40 s.
pub const HEARTBEAT_MAX: Duration = seconds(30);
/// The duration of a Node's Lease: how long a box's claim to the Node outlasts its last heartbeat.
pub const LEASE_DURATION: Duration = seconds(40);
/// The interval between reads of the Node. Heartbeats do not show that it was deleted or taken over.
pub const NODE_RESYNC: Duration = seconds(3600);
/// The wait before a new Node is read again, since it is given its pod CIDR a moment after its creation.
pub const POD_RANGE_WAIT: Duration = seconds(10);
/// The most Events that are sent in one burst.
pub const EVENT_BURST: u32 = 10;
/// The interval between Events once the burst is used up.
pub const EVENT_GAP: Duration = seconds(300);
/// The most that is kept of a Lease or a Node.
pub const OBJECT_BYTES: usize = 24 * KIB;
/// The number of Leases in one page of a list.
pub const LIST_PAGE: usize = 200;
/// The most subject alternative names in a certificate. A CSR with this many still fits in [`REQUEST_BYTES`].
pub const ALT_NAMES: usize = 16;
/// How long a lost IP address still counts as the box's. After a boot or a lost link, DHCP and router
/// advertisements bring every address back within this time.
pub const ADDRESS_GRACE: Duration = seconds(120);
/// The most entries in the `certificates` setting. Each has a connection of its own while it renews.
pub const EXTRA_CERTIFICATES: usize = 32;

// Network.

/// The timeout of a DNS lookup. It allows two rounds of the resolver's own retries.
pub const LOOKUP_TIMEOUT: Duration = seconds(20);
/// How long one address family's lookup is waited for once the other has found addresses.
pub const RESOLUTION_DELAY: Duration = Duration::from_millis(500);
/// The most lookups for renewal that may be under way. A resolver that never returns costs a thread each.
pub const RENEWAL_LOOKUPS: usize = 8;
/// The timeout of a TCP connection to one address. It leaves room for four lost SYNs on a slow link.
pub const CONNECT_TIMEOUT: Duration = seconds(20);
/// The most addresses of one host name and family that are tried.
pub const ADDRESSES: usize = 16;
/// How many of the addresses at which API servers have answered are kept, for when names do not resolve.
pub const KNOWN_ADDRESSES: usize = 16;
/// How many of those may be of one name.
pub const KNOWN_ADDRESSES_A_NAME: usize = 4;
/// How long one address has to itself, on a fast link, before the next is tried beside it.
pub const HEAD_START: Duration = seconds(2);
/// How long a proxy's answer or a TLS handshake may make no progress on a fast link.
pub const HANDSHAKE_TIMEOUT: Duration = seconds(15);
/// How long a handshake waits for the others that use the TPM. It is shorter, so that the server is not blamed.
pub const TPM_QUEUE_TIMEOUT: Duration = seconds(10);
/// How long a reply may make no progress on a fast link.
pub const REQUEST_TIMEOUT: Duration = seconds(30);
/// The same for the head of a reply on a connection that has been idle, which a NAT may have forgotten.
pub const KEPT_CONNECTION_TIMEOUT: Duration = seconds(5);
/// How long after its last use a connection counts as idle.
pub const CONNECTION_BUSY: Duration = seconds(2);
/// How long a connection that one task has finished with stays open for another.
pub const SPARE_CONNECTION: Duration = seconds(1);
/// On a slow link each of the timeouts above grows by this many times what the connection took to set up.
pub const SLOW_LINK_FACTOR: u32 = 5;
/// The most that they grow by. It outlasts three retransmissions at a round trip of 3 s.
pub const SLOW_LINK_MAX: Duration = seconds(60);
/// The fewest bytes that count as progress when they arrive within one timeout. Any full TCP segment has more.
pub const PROGRESS_BYTES: usize = 500;
/// The longest that one handshake or reply may take, whatever its progress. At 2 KB/s it fits any ConfigMap.
pub const TRANSFER_MAX: Duration = seconds(900);
/// How long an idle connection is kept for reuse. It is over the slowest heartbeat, and under the API
/// server's 90 s and the usual load balancer's 60 s.
pub const CONNECTION_IDLE: Duration = seconds(35);
/// The size of one HTTP read buffer. The head of a request or reply must fit in it.
pub const HTTP_BUFFER_BYTES: usize = 16 * KIB;
/// The most headers in an HTTP message. Kubernetes sends about ten.
pub const HTTP_HEADERS: usize = 64;
/// The most bytes of chunk extensions or trailers that are accepted. In practice nobody sends any.
pub const HTTP_CHUNK_LINE_BYTES: usize = 4 * KIB;
/// The largest reply body that is read. etcd stores 1.5 MiB at most; escapes and `managedFields` inflate
/// that.
pub const REPLY_BYTES: usize = 8 * MIB;
/// The deepest nesting accepted in a JSON reply. `managedFields` nests to about fifteen.
pub const JSON_DEPTH: usize = 64;
/// The longest JSON member name that the filter can match. Those that keylet reads are short; longer ones are
/// skipped.
pub const JSON_KEY_BYTES: usize = 64;
/// The most that is kept of a CSR: a chain of five RSA-4096 certificates, in base64, and its conditions.
pub const CSR_BYTES: usize = 24 * KIB;
/// The most that is kept of a server's message. The rest is cut off.
pub const MESSAGE_BYTES: usize = 512;
/// The most that is kept of `cluster-info`, or of a fetched discovery file or CA bundle. It holds forty CAs.
pub const DISCOVERY_BYTES: usize = 96 * KIB;
/// The size of the buffer for the body of a CSR request. It holds one with many names.
pub const REQUEST_BYTES: usize = 12 * KIB;

// Files.

/// How long a call to a file system may take before it is reported as stuck. A sync on a card takes seconds.
pub const STALL: Duration = seconds(10);
/// How long `status` waits to learn whether the disk is full.
pub const DISK_CHECK_TIMEOUT: Duration = seconds(2);
/// How long a command waits for a configuration that comes through a pipe.
pub const PIPE_WAIT: Duration = seconds(5);
/// The largest kubeconfig, CA bundle or configuration file. An administrator's kubeconfig of 500 clusters is
/// 3 MiB.
pub const FILE_BYTES: usize = 4 * MIB;
/// The largest bearer token. It has to fit in an HTTP header.
pub const TOKEN_BYTES: usize = 64 * KIB;
/// The largest service-account token to enrol or recover with. One signed with RSA-4096 has about 1,300 bytes.
pub const ENROLMENT_TOKEN_BYTES: usize = 8 * KIB;
/// The deepest nesting accepted in a YAML document. A kubeconfig nests to about eight.
pub const DOCUMENT_DEPTH: usize = 64;
/// The most values in a YAML document, with aliases expanded. It is ten times those of the largest
/// kubeconfig.
pub const DOCUMENT_NODES: usize = 250_000;
/// The most punctuation marks in one pair of brackets that could be a key. The parser holds all that is in them
/// in memory, at some 200 bytes a token, until it knows.
pub const DOCUMENT_LOOKAHEAD: usize = 30_000;
/// The most places that kubectl reads and YAML forbids, which the reader repairs. Each costs another parse, so a
/// large file gets fewer.
pub const DOCUMENT_REPAIRS: usize = 64;
/// The most values in a JSON file that keylet has stored. Its own have a few hundred.
pub const JSON_VALUES: usize = 50_000;
/// The most text in a YAML document, with aliases expanded.
pub const DOCUMENT_TEXT_BYTES: usize = 4 * FILE_BYTES;
/// How many times a stored file is read before it counts as unreadable. A read error on flash may pass, and
/// giving up on a file is costly.
pub const READ_ATTEMPTS: usize = 3;
/// The longest wait before files are read again after a fault whose end causes no file event, such as a full
/// disk.
pub const REREAD_MAX: Duration = seconds(30);
/// How many times in one reload the files are read again because they now name other files.
pub const FOLLOW_ATTEMPTS: usize = 4;
/// The interval at which files are polled where inotify is unavailable.
pub const POLL_INTERVAL: Duration = seconds(2);
/// The time without writes after which a file that is still open counts as complete.
pub const WRITE_SETTLE: Duration = seconds(1);

// Other programs.

/// The most entries in the `outputs` setting. Each takes a thread, and its hook a process, at a rotation.
pub const OUTPUTS: usize = 256;
/// The most items in any other list of the configuration.
pub const LIST_ITEMS: usize = 256;
/// The most entries in the `tokens` setting.
pub const TOKEN_FILES: usize = 32;
/// The longest wait between attempts to renew a token. A ten-minute token has two minutes left when it is
/// due, and should get several attempts in them.
pub const TOKEN_RETRY_MAX: Duration = seconds(30);
/// The most entries in the `webhooks` setting. Each has a queue, and a connection during a delivery.
pub const WEBHOOKS: usize = 16;
/// The most events queued for one webhook, at under 2 KB each. Beyond that the oldest is dropped.
pub const WEBHOOK_QUEUE: usize = 32;
/// How long an exec plugin or a hook may run.
pub const PROGRAM_TIMEOUT: Duration = seconds(30);
/// The most that an exec plugin may print.
pub const PLUGIN_OUTPUT_BYTES: usize = 256 * KIB;
/// How long a client may cache the output of `keylet credential` before it asks again.
pub const CREDENTIAL_LEASE: Duration = seconds(10);
/// How long before its expiry a credential stops being used, so that no request is in flight at that moment.
pub const CREDENTIAL_MARGIN: Duration = seconds(2);
/// How long `keylet credential` waits for a file that is being written.
pub const CREDENTIAL_WRITE_WAIT: Duration = seconds(1);
/// The interval at which `keylet credential` reads that file again.
pub const CREDENTIAL_POLL: Duration = Duration::from_millis(50);
/// The most clients that the proxy serves at once. Further ones wait in the listen queue.
pub const PROXY_CLIENTS: usize = 256;
/// The most idle upstream connections that the proxy keeps, for clients that connect anew for each request.
pub const PROXY_SPARE_CONNECTIONS: usize = 16;
/// The largest request body that the proxy buffers so that it can send it again.
pub const PROXY_REPLAY_BYTES: usize = 64 * KIB;
/// How long a client of the proxy may neither send nor read before it is disconnected.
pub const PROXY_CLIENT_IDLE: Duration = seconds(90);
/// How long a reply may stay silent after its client has closed its sending side. Such a client may still be
/// reading; after this time it counts as gone.
pub const PROXY_HANG_UP: Duration = seconds(5);
/// How long the proxy waits for a reply. The API server itself gives up on a request after 60 s.
pub const PROXY_REPLY_TIMEOUT: Duration = seconds(70);
/// The most commands connected to the daemon's control socket at once.
pub const CONTROL_CLIENTS: usize = 96;
/// How many of those may be waiting for a certificate, so that the rest of the places stay free.
pub const CONTROL_WAITERS: usize = 32;
/// How long a command that has connected may take to send its request.
pub const CONTROL_REQUEST_TIMEOUT: Duration = seconds(3);
/// How long `keylet adopt` may take.
pub const ADOPT_TIMEOUT: Duration = seconds(60);
/// The largest message on the control socket. A join carries a CA bundle.
pub const CONTROL_MESSAGE_BYTES: usize = 512 * KIB;
/// How long a command waits for the daemon's answer before it takes the daemon to be stuck.
pub const CONTROL_TIMEOUT: Duration = seconds(10);
/// The most progress lines that the daemon queues for a command that reads slowly.
pub const PROGRESS_LINES: usize = 16;
