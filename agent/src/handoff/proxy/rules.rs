//! Which requests and header fields the proxy forwards.

use keylet_kube::text::percent_decode;
use keylet_kube::transport::http::{Fields, Framing, Head, RequestLine};
use keylet_kube::transport::url::Host;

use super::error_reply::ErrorReply;

/// Header fields that concern one connection or the framing, which the proxy writes itself.
const HOP_FIELDS: [&str; 8] =
    ["connection", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade", "content-length", "expect"];
/// Prefixes of the header fields with which a client could choose its own identity.
const IDENTITY_PREFIXES: [&str; 4] = ["authorization", "impersonate-", "proxy-", "x-remote-"];

/// How a client is connected, which decides the checks that apply to it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Caller {
    UnixSocket,
    /// Over TCP, as a user who may use the proxy.
    Loopback,
    /// Over TCP, as another user or one that cannot be determined.
    ForbiddenUser,
}

/// Rejects a forbidden user. It runs before anything is read, so that such a user cannot occupy a client slot.
pub fn check_caller(caller: Caller) -> Result<(), ErrorReply> {
    if caller == Caller::ForbiddenUser {
        return Err(ErrorReply::new(
            403,
            "over TCP only keylet's own user and root are served; use a unix socket with a group",
        ));
    }
    Ok(())
}

/// Returns how the request's body is framed, if the request may be forwarded.
pub fn check_request(head: &Head<RequestLine>, caller: Caller) -> Result<Framing, ErrorReply> {
    let RequestLine { method, target } = &head.start;
    // A web page can make a browser send requests here, under its own name or this one.
    if head.fields.all("origin").next().is_some() {
        return Err(ErrorReply::new(403, "requests with an Origin header are not served"));
    }
    if caller == Caller::Loopback
        && !(head.fields.all("host").count() == 1 && head.fields.get("host").is_some_and(is_local))
    {
        return Err(ErrorReply::new(403, "the Host header must be localhost or a loopback address"));
    }
    let framing = head.framing().map_err(|error| ErrorReply::new(400, error))?;
    let path = target
        .split('?')
        .next()
        .filter(|path| path.starts_with('/') && !path.contains('#'))
        .and_then(percent_decode);
    let path = path
        .ok_or_else(|| ErrorReply::new(400, "the request's target must be a path, with sound % escapes"))?;
    let mut segments = path.split(|byte| matches!(byte, b'/' | b'\\' | b';'));
    if segments.clone().any(|segment| segment == b"..") {
        return Err(ErrorReply::new(400, "a path with `..` is not served"));
    }
    // A gateway in front of the server may decode the path once more.
    let is_csr = |segment: &[u8]| segment.eq_ignore_ascii_case(b"certificatesigningrequests");
    let is_encoded_twice =
        segments.clone().filter(|segment| !segment.is_empty()).take(4).any(|segment| segment.contains(&b'%'));
    if !matches!(method.as_str(), "GET" | "HEAD" | "OPTIONS") && (is_encoded_twice || segments.any(is_csr)) {
        return Err(ErrorReply::new(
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
        let is_set_by_proxy = is_request
            && (lower == "host" || IDENTITY_PREFIXES.iter().any(|prefix| lower.starts_with(prefix)));
        if !is_set_by_proxy && !HOP_FIELDS.contains(&lower.as_str()) && !fields.lists("connection", name) {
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
    fn requests_are_checked_by_their_decoded_path_and_their_host() {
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
            let checked = check_request(&head(start, &format!("Host: {host}")), Caller::Loopback);
            assert_eq!(checked.err().map(|reply| reply.code), code, "{start}");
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
