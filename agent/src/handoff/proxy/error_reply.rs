//! The replies that the proxy makes itself, when it rejects a request or cannot forward it.

use std::fmt::Display;

use keylet_kube::json;
use serde::Serialize;

/// An HTTP error that comes from the proxy and not from the API server.
#[derive(Debug, PartialEq, Eq)]
pub struct ErrorReply {
    pub code: u16,
    pub message: String,
}

/// Kubernetes' `Status` object, whose message its clients show.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Status<'a> {
    kind: &'a str,
    api_version: &'a str,
    status: &'a str,
    message: &'a str,
    reason: &'a str,
    code: u16,
}

impl ErrorReply {
    pub fn new(code: u16, message: impl Display) -> Self {
        Self { code, message: format!("keylet proxy: {message}") }
    }

    /// The whole HTTP response, with a `Status` as its body.
    pub fn to_bytes(&self) -> Vec<u8> {
        let (code, message) = (self.code, self.message.as_str());
        let (phrase, reason) = match code {
            400 => ("Bad Request", "BadRequest"),
            403 => ("Forbidden", "Forbidden"),
            502 => ("Bad Gateway", "ServiceUnavailable"),
            _ => ("Service Unavailable", "ServiceUnavailable"),
        };
        let status = Status { kind: "Status", api_version: "v1", status: "Failure", message, reason, code };
        let body = json::to_string(&status) + "\n";
        let head =
            format!("HTTP/1.1 {code} {phrase}\r\nContent-Type: application/json\r\nConnection: close\r\n");
        format!("{head}Content-Length: {}\r\n\r\n{body}", body.len()).into_bytes()
    }
}
