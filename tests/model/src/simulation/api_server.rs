//! The model API server: HTTP requests in, replies out, for the few routes that a box uses.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE_NO_PAD};
use keylet_core::time::ClusterTime;
use keylet_kube::clock::TimeSource;
use keylet_kube::pki::{CaBundle, Certificate};
use serde_json::{Value, json};

use super::Bug;
use super::cluster::{BOOTSTRAP_TOKEN, Cluster, Node};
use super::incident::{DAY, HOUR, Hazard, SECOND, YEAR, random_span};
use crate::fixtures::Authority;

/// The pieces of a reply, each with the time at which it is sent. `None` resets the connection.
pub type Pieces = Vec<(ClusterTime, Option<Vec<u8>>)>;

struct Request<'a> {
    method: &'a str,
    path: &'a str,
    query: &'a str,
    token: Option<&'a str>,
    wants_protobuf: bool,
    body: Value,
}

enum Response {
    Json(u16, Value),
    Protobuf(Vec<u8>),
    Throttled {
        retry_after: Duration,
    },
    /// Watch events, each with its time, and when the watch ends. With no end it breaks off at once.
    Watch(Vec<(ClusterTime, Value)>, Option<ClusterTime>),
}

/// Answers one request that came with `certificate`, if any.
pub fn serve(
    cluster: &mut Cluster,
    now: ClusterTime,
    bytes: &[u8],
    certificate: Option<&Certificate>,
) -> Pieces {
    let request = Request::parse(bytes);
    let response =
        refuse(cluster, now, &request, certificate).unwrap_or_else(|| route(cluster, now, &request));
    let bug = cluster.bug;
    let date = match bug {
        Some(Bug::TrustsWallClock) => ClusterTime(cluster.time.now().wall.0),
        _ if cluster.hits(Hazard::WrongDate) => now + random_span(HOUR..YEAR * 20, &mut cluster.random),
        _ => now,
    };
    response.encode(now, date)
}

/// The reply to a request that does not reach its route, for a fault of the server or for its credential.
fn refuse(
    cluster: &mut Cluster,
    now: ClusterTime,
    request: &Request,
    certificate: Option<&Certificate>,
) -> Option<Response> {
    if cluster.incident.has(Hazard::Overloaded) {
        return Some(Response::status(503, "overloaded"));
    }
    if cluster.hits(Hazard::ServerErrors) {
        return Some(Response::status(cluster.random.u16(500..=504), "try again"));
    }
    if cluster.hits(Hazard::Throttling) {
        return Some(Response::Throttled { retry_after: random_span(SECOND..DAY, &mut cluster.random) });
    }
    let is_accepted = match (certificate, request.token) {
        (Some(_), _) if cluster.bug == Some(Bug::HidesRejection) => true,
        (Some(_), _) if cluster.bug == Some(Bug::SkipsProof) && request.path == "/api" => true,
        (Some(certificate), _) => cluster.accepts(certificate, now),
        (None, Some(_)) if cluster.bug == Some(Bug::NeverSendsTheToken) && cluster.issued.len() > 1 => false,
        (None, Some(token)) => {
            token == BOOTSTRAP_TOKEN || (token == cluster.recovery_token() && cluster.offers_recovery)
        }
        (None, None) if request.path.ends_with("/keylet-links") && !cluster.has_links_in_chain => true,
        (None, None) => return Some(Response::status(403, "User \"system:anonymous\" is forbidden")),
    };
    (!is_accepted || cluster.incident.has(Hazard::Unauthorized))
        .then(|| Response::status(401, "Unauthorized"))
}

fn route(cluster: &mut Cluster, now: ClusterTime, request: &Request) -> Response {
    let found = |object: Option<Value>| {
        object.map_or(Response::status(404, "not found"), |body| Response::Json(200, body))
    };
    let (method, body) = (request.method, &request.body);
    // Only the last segments matter, since the model has one box and one of each object.
    match (method, &request.path.split('/').collect::<Vec<_>>()[..]) {
        ("GET", ["", "api"]) | ("POST", [.., "events"]) => Response::Json(200, json!({})),
        ("GET", ["", "version"]) => Response::Json(200, json!({"gitVersion": "v1.34.3"})),
        ("POST", [.., "certificatesigningrequests"]) => {
            let created = cluster.create_csr(body, request.token == Some(&cluster.recovery_token()), now);
            created
                .map_or(Response::status(409, "already exists"), |csr| Response::Json(201, csr.object(now)))
        }
        ("GET", [.., "certificatesigningrequests"]) => watch_csr(cluster, now, request),
        ("GET", [.., "certificatesigningrequests", name]) => {
            found(cluster.csr(name, now).map(|csr| csr.object(now)))
        }
        ("GET", [.., "configmaps", "keylet-trust"]) => {
            let pem = match cluster.incident.has(Hazard::WrongCaPublished) {
                true => Authority::new(0).bundle().to_pem(),
                false => cluster.published_cas.to_pem(),
            };
            let endpoints =
                (!cluster.endpoints.servers.is_empty()).then(|| cluster.endpoints.to_annotation());
            let annotations = json!({"keylet/endpoints": endpoints, "keylet/recovery-token": cluster.recovery_token()[..6]});
            // A box only compares versions, so a hash of the contents will do for one.
            let version =
                BuildHasherDefault::<DefaultHasher>::new().hash_one((&pem, annotations.to_string()));
            let metadata = json!({"resourceVersion": version.to_string(), "annotations": annotations});
            Response::Json(200, json!({"metadata": metadata, "data": {"ca.crt": pem}}))
        }
        ("GET", [.., "configmaps", "keylet-links"]) => found(
            CaBundle::new(cluster.links.clone()).map(|links| json!({"data": {"links.pem": links.to_pem()}})),
        ),
        ("GET", [.., "secrets", "recovery-token"]) => found(
            cluster
                .offers_recovery
                .then(|| json!({"data": {"token": BASE64_STANDARD.encode(cluster.recovery_token())}})),
        ),
        ("GET", [.., "keylet-fleet", "configmaps", name]) => {
            // A device has a record from its enrolment, and a node once it has registered a key.
            let is_device =
                cluster.issued.iter().any(|(it, _)| it.subject.common_name.starts_with("keylet:device:"));
            let key = cluster.recovery_key.as_ref().map(ToString::to_string);
            found((key.is_some() || (is_device && cluster.has_record(now))).then(|| {
                json!({
                    "metadata": {"name": name, "labels": {"keylet/record": "true"}},
                    "data": {"identity": if is_device { "device" } else { "node" }, "recoveryKey": key},
                })
            }))
        }
        (_, [.., "keylet-fleet", "leases", _]) if !cluster.has_record(now) => {
            Response::status(403, "forbidden")
        }
        // The controller makes the Lease of a device, and a node makes its own.
        (_, [.., "keylet-fleet", "leases", _]) | ("POST", [.., "leases"]) => {
            cluster.lease.get_or_insert_default();
            lease(cluster, now, request)
        }
        (_, [.., "leases", _]) => lease(cluster, now, request),
        ("POST", [.., "nodes"]) | ("PATCH", [.., "nodes", _, "status"]) => {
            let version = body["status"]["nodeInfo"]["kubeletVersion"].as_str().unwrap();
            found(Some(node_object(cluster.node.insert(Node::ready(version.to_owned(), now)))))
        }
        (_, [.., "nodes", _]) => found(cluster.node.as_ref().map(node_object)),
        ("POST", [.., namespace, "serviceaccounts", account, "token"]) => {
            let (spec, subject) = (&body["spec"], format!("system:serviceaccount:{namespace}:{account}"));
            let end = now.seconds() + spec["expirationSeconds"].as_i64().unwrap();
            let claims = json!({"sub": subject, "aud": spec["audiences"], "iat": now.seconds(), "exp": end});
            let token = format!("e30.{}.c2ln", BASE64_URL_SAFE_NO_PAD.encode(claims.to_string()));
            Response::Json(201, json!({"status": {"token": token}}))
        }
        _ => panic!("the model has no route for {method} {}", request.path),
    }
}

fn watch_csr(cluster: &mut Cluster, now: ClusterTime, request: &Request) -> Response {
    let parameter = |prefix| request.query.split('&').find_map(|part| part.strip_prefix(prefix)).unwrap();
    let end = now + SECOND * parameter("timeoutSeconds=").parse().unwrap();
    if cluster.hits(Hazard::BrokenWatches) {
        return Response::Watch(Vec::new(), cluster.random.bool().then_some(now));
    }
    let is_silent = cluster.hits(Hazard::SilentWatches);
    let csr = cluster.csr(parameter("fieldSelector=metadata.name%3D"), now).filter(|_| !is_silent);
    Response::Watch(csr.map(|csr| csr.events(now, end)).unwrap_or_default(), Some(end))
}

/// Applies the request's body to the Lease as a merge patch, and answers with the Lease.
fn lease(cluster: &mut Cluster, now: ClusterTime, request: &Request) -> Response {
    let Some(lease) = &mut cluster.lease else { return Response::status(404, "not found") };
    let (annotations, spec) = (&request.body["metadata"]["annotations"], &request.body["spec"]);
    if let Some(check_in) = annotations["keylet/check-in"].as_str() {
        lease.check_in = Some((serde_json::from_str(check_in).unwrap(), now));
    }
    if let Some(holder) = spec["holderIdentity"].as_str() {
        lease.holder = Some(holder.to_owned());
    }
    if let Some(time) = spec["renewTime"].as_str() {
        lease.renew_time = Some(time.to_owned());
        cluster.node.iter_mut().for_each(|node| node.heartbeat(now));
    }
    if request.wants_protobuf {
        // Field 2 of the envelope is the Lease, its field 2 the spec, and that one's field 1 the holder.
        let field = |number: u8, body: &[u8]| [&[number << 3 | 2, body.len() as u8], body].concat();
        let holder = lease.holder.as_deref().unwrap_or_default().as_bytes();
        return Response::Protobuf([b"k8s\0".to_vec(), field(2, &field(2, &field(1, holder)))].concat());
    }
    let spec = json!({"holderIdentity": lease.holder, "renewTime": lease.renew_time});
    Response::Json(200, json!({"metadata": {"name": "gw-1", "resourceVersion": "1"}, "spec": spec}))
}

fn node_object(node: &Node) -> Value {
    json!({"metadata": {}, "spec": {}, "status": {"nodeInfo": {"kubeletVersion": node.kubelet_version}}})
}

impl<'a> Request<'a> {
    fn parse(bytes: &'a [u8]) -> Self {
        let (head, body) = str::from_utf8(bytes).unwrap().split_once("\r\n\r\n").unwrap();
        let mut words = head.split(' ');
        let (method, target) = (words.next().unwrap(), words.next().unwrap());
        let (path, query) = target.split_once('?').unwrap_or((target, ""));
        Self {
            method,
            path,
            query,
            token: head.lines().find_map(|line| line.strip_prefix("Authorization: Bearer ")),
            wants_protobuf: head.contains("protobuf"),
            body: if body.is_empty() { Value::Null } else { serde_json::from_str(body).unwrap() },
        }
    }
}

impl Response {
    fn status(code: u16, message: &str) -> Self {
        Self::Json(code, json!({"message": message}))
    }

    fn code(&self) -> u16 {
        match self {
            Self::Json(code, _) => *code,
            Self::Throttled { .. } => 429,
            Self::Protobuf(_) | Self::Watch(..) => 200,
        }
    }

    fn encode(self, now: ClusterTime, date: ClusterTime) -> Pieces {
        let date = httpdate::fmt_http_date(UNIX_EPOCH + date.since(ClusterTime(0)));
        let head = format!("HTTP/1.1 {} Model\r\nDate: {date}\r\n", self.code());
        let (field, body) = match self {
            Self::Json(_, body) => {
                ("Content-Type: application/json".to_owned(), body.to_string().into_bytes())
            }
            Self::Protobuf(body) => ("Content-Type: application/vnd.kubernetes.protobuf".to_owned(), body),
            Self::Throttled { retry_after } => {
                (format!("Retry-After: {}", retry_after.as_secs()), Vec::new())
            }
            Self::Watch(events, end) => {
                let chunk = |text: String| Some(format!("{:x}\r\n{text}\r\n", text.len()).into_bytes());
                let mut pieces =
                    vec![(now, Some((head + "Transfer-Encoding: chunked\r\n\r\n").into_bytes()))];
                pieces.extend(events.into_iter().map(|(at, event)| (at, chunk(format!("{event}\n")))));
                pieces.push(end.map_or((now, None), |end| (end, chunk(String::new()))));
                return pieces;
            }
        };
        let head = format!("{head}{field}\r\nContent-Length: {}\r\n\r\n", body.len());
        vec![(now, Some([head.into_bytes(), body].concat()))]
    }
}
