//! The addresses of the API server that a cluster publishes for its boxes, in an annotation of `keylet-trust`.

use keylet_core::limits::rollout::ENDPOINTS;
use serde::{Deserialize, Serialize};

use crate::json::{self, lenient};
use crate::transport::url::ServerUrl;

/// The name of the annotation.
pub const ANNOTATION: &str = "keylet/endpoints";

/// What `keylet endpoint add` and `remove` have published. The latest of each list is first.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PublishedEndpoints {
    pub servers: Vec<ServerUrl>,
    /// One that is in `servers` too has been published again.
    pub removed: Vec<ServerUrl>,
    /// The time of the last `add`, in Unix seconds.
    pub added_at: i64,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Annotation {
    #[serde(deserialize_with = "lenient::integer")]
    v: Option<i64>,
    #[serde(deserialize_with = "lenient::texts")]
    servers: Vec<String>,
    #[serde(deserialize_with = "lenient::texts")]
    removed: Vec<String>,
    #[serde(deserialize_with = "lenient::integer")]
    at: Option<i64>,
}

impl PublishedEndpoints {
    /// `None` if the annotation is damaged, or of a later format.
    pub fn from_annotation(text: &str) -> Option<Self> {
        let read = json::from_bytes::<Annotation>(text.as_bytes()).filter(|read| read.v == Some(1))?;
        let urls = |texts: &[String]| {
            let urls: Vec<_> = texts.iter().filter_map(|url| url.parse().ok()).take(ENDPOINTS).collect();
            (urls.len() == texts.len()).then_some(urls)
        };
        Some(Self { servers: urls(&read.servers)?, removed: urls(&read.removed)?, added_at: read.at? })
    }

    pub fn to_annotation(&self) -> String {
        let texts = |urls: &[ServerUrl]| urls.iter().take(ENDPOINTS).map(ToString::to_string).collect();
        let (servers, removed) = (texts(&self.servers), texts(&self.removed));
        json::to_string(&Annotation { v: Some(1), servers, removed, at: Some(self.added_at) })
    }

    /// Whether boxes are to stop using `server`.
    pub fn is_withdrawn(&self, server: &ServerUrl) -> bool {
        self.removed.contains(server) && !self.servers.contains(server)
    }
}

/// The six hex digits by which a check-in names an address.
pub fn short_id(server: &ServerUrl) -> String {
    crate::text::hex(&crate::pki::sha256(server.to_string().as_bytes())[..3])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_stays_readable_and_any_other_is_refused() {
        let sample = r#"{"v":1,"servers":["https://new:6443","https://[fd00::1]:6443"],"removed":["https://old:6443"],"at":7}"#;
        let published = PublishedEndpoints::from_annotation(sample).unwrap();
        assert_eq!(published.to_annotation(), sample);
        assert!(published.is_withdrawn(&"OLD:6443".parse().unwrap()));
        assert_eq!(short_id(&published.servers[0]), "d3cf68");
        let too_many = r#""https://a","#.repeat(ENDPOINTS) + r#""https://new"#;
        for (from, to) in
            [(":1,", ":2,"), ("https://new", "ftp://new"), (r#""https://new"#, &too_many), ("}", "")]
        {
            assert_eq!(PublishedEndpoints::from_annotation(&sample.replace(from, to)), None, "{to}");
        }
    }
}
