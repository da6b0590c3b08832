//! What the proxy lets through, and in what form.

use keylet_kube::problem::Problem;
use keylet_kube::text::percent_decode;
use keylet_kube::transport::http::{Fields, Framing, Head, RequestLine};
use keylet_kube::transport::url::Host;
use keylet_kube::yaml::Value;

/// These concern one connection, or the framing, which the proxy writes anew.
const HOP_FIELDS: [&str; 8] =
    ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length", "expect"];
/// With these a client would choose who it is.
const IDENTITY_PREFIXES: [&str; 4] = ["authorization", "impersonate-", "proxy-", "x-remote-"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    OnSocket,
    OnLoopback,
    /// Another user, or one that cannot be told.
    Stranger,
}

/// The proxy's own answer.
#[derive(Debug, PartialEq, Eq)]
pub struct Refusal {
    pub code: u16,
    pub message: String,
}

/// Before anything is read, so that a stranger cannot hold a place.
pub fn admit_caller(caller: Caller) -> Result<(), Refusal> {
    if caller == Caller::Stranger {
        return Err(Refusal::new(
            403,
            "over TCP only keylet's own user and root are served; use a unix socket with a group",
        ));
    }
    Ok(())
}

/// Returns how the request's body is framed, if the request may pass.
pub fn admit(head: &Head<RequestLine>, caller: Caller) -> Result<Framing, Refusal> {
    let RequestLine { method, target } = &head.start;
    // A web page can make a browser send requests here, under its own name or this one.
    if head.fields.all("origin").next().is_some() {
        return Err(Refusal::new(403, "requests with an Origin header are not served"));
    }
    if caller == Caller::OnLoopback
        && !(head.fields.all("host").count() == 1 && head.fields.get("host").is_some_and(is_local))
    {
        return Err(Refusal::new(403, "the Host header must be localhost or a loopback address"));
    }
    let framing = head.framing().map_err(|error| Refusal::new(400, error))?;
    let path = target
        .split('?')
        .next()
        .filter(|path| path.starts_with('/') && !path.contains('#'))
        .and_then(percent_decode);
    let path =
        path.ok_or_else(|| Refusal::new(400, "the request's target must be a path, with sound % escapes"))?;
    let mut segments = path.split(|byte| matches!(byte, b'/' | b'\\' | b';'));
    if segments.clone().any(|segment| segment == b"..") {
        return Err(Refusal::new(400, "a path with `..` is not served"));
    }
    // A gateway in front of the server may decode the path once more.
    let is_csr = |segment: &[u8]| segment.eq_ignore_ascii_case(b"certificatesigningrequests");
    let is_doubtful =
        segments.clone().filter(|segment| !segment.is_empty()).take(4).any(|segment| segment.contains(&b'%'));
    if !matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS") && (is_doubtful || segments.any(is_csr)) {
        return Err(Refusal::new(
            403,
            "writes to certificatesigningrequests are not served: they would hand this identity out",
        ));
    }
    Ok(framing)
}

/// The protocol that the client wants to switch to. With any other, such as h2c, later requests would go unseen.
pub fn upgrade(fields: &Fields) -> Option<&str> {
    let protocol = fields.get("upgrade").filter(|_| fields.lists("connection", "upgrade"))?;
    ["websocket", "SPDY/3.1"].iter().any(|known| known.eq_ignore_ascii_case(protocol)).then_some(protocol)
}

/// Appends the fields that pass through the proxy, one line each.
pub fn copy_fields(fields: &Fields, is_request: bool, out: &mut Vec<u8>) {
    for (name, value) in fields.iter() {
        let lower = name.to_ascii_lowercase();
        let is_ours = is_request
            && (lower == "host" || IDENTITY_PREFIXES.iter().any(|prefix| lower.starts_with(prefix)));
        if !is_ours && !HOP_FIELDS.contains(&lower.as_str()) && !fields.lists("connection", name) {
            out.extend([name.as_bytes(), b": ", value, b"\r\n"].into_iter().flatten());
        }
    }
}

fn is_local(host: &str) -> bool {
    let name =
        host.rsplit_once(':').filter(|(_, port)| port.parse::<u16>().is_ok()).map_or(host, |(name, _)| name);
    name.eq_ignore_ascii_case("localhost")
        || name.parse().ok().and_then(|host: Host| host.ip()).is_some_and(|ip| ip.is_loopback())
}

impl Refusal {
    pub fn new(code: u16, message: impl std::fmt::Display) -> Self {
        Self { code, message: format!("keylet proxy: {message}") }
    }

    pub fn of(code: u16, problem: &Problem) -> Self {
        Self::new(code, problem)
    }

    /// A whole reply, with a Status that Kubernetes' clients show.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (phrase, reason) = match self.code {
            400 => ("Bad Request", "BadRequest"),
            403 => ("Forbidden", "Forbidden"),
            502 => ("Bad Gateway", "ServiceUnavailable"),
            _ => ("Service Unavailable", "ServiceUnavailable"),
        };
        let status = Value::map([
            ("kind", "Status".into()),
            ("apiVersion", "v1".into()),
            ("status", "Failure".into()),
            ("message", self.message.as_str().into()),
            ("reason", reason.into()),
            ("code", i64::from(self.code).into()),
        ]);
        let (code, body) = (self.code, status.to_line());
        let head =
            format!("HTTP/1.1 {code} {phrase}\r\nContent-Type: application/json\r\nConnection: close\r\n");
        format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use keylet_kube::transport::http::Reader;

    fn head(start: &str, fields: &str) -> Head<RequestLine> {
        let text = format!("{start} HTTP/1.1\r\n{fields}\r\n\r\n");
        let stream = keylet_kube::transport::Stream::new(smol::io::Cursor::new(text.into_bytes()));
        smol::future::block_on(Reader::new(stream).request()).unwrap()
    }

    #[test]
    fn requests_are_judged_by_their_decoded_path_and_their_host() {
        for (start, host, code) in [
            ("GET /apis/certificates.k8s.io/v1/certificatesigningrequests", "localhost:8001", None),
            ("POST /api/v1/namespaces/a/events?x=certificatesigningrequests", "[::1]:1", None),
            ("POST /apis/certificates.k8s.io/v1/certificatesigningrequests", "127.0.0.1", Some(403)),
            (
                "PUT /apis/certificates.k8s.io//v1%2F%43ertificatesigningrequests/x/approval",
                "localhost",
                Some(403),
            ),
            ("POST /apis/certificates.k8s.io/v1/%2563ertificatesigningrequests", "localhost", Some(403)),
            ("POST /apis/%2563ertificates.k8s.io/v1/%2563ertificatesigningrequests", "localhost", Some(403)),
            ("GET /api/%2e%2e/x", "localhost", Some(400)),
            ("GET http://other/", "localhost", Some(400)),
            ("GET /api", "localhost.example.com", Some(403)),
        ] {
            let verdict = admit(&head(start, &format!("Host: {host}")), Caller::OnLoopback);
            assert_eq!(verdict.err().map(|refusal| refusal.code), code, "{start}");
        }
    }

    #[test]
    fn a_client_cannot_choose_who_it_is() {
        let fields = "authorization: a\r\nImpersonate-Extra-x: b\r\nConnection: x-hop\r\nX-Hop: c\r\nAccept: d\r\nHost: e";
        let mut passed = Vec::new();
        copy_fields(&head("GET /", fields).fields, true, &mut passed);
        assert_eq!(passed, b"Accept: d\r\n");
    }
}
