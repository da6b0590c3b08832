//! Secrets and ConfigMaps as the sources of volumes: learning an object's version cheaply, and streaming its keys.
//!
//! The keys are read in protobuf, where each value is plain bytes that can go to a file as they arrive.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use keylet_core::limits;
use serde_json::Value;
use zeroize::Zeroizing;

use super::client::Reply;
use super::list_watch::{EventType, ListWatch, Watch, WatchOptions, decode_with_maps};
use super::verb::JSON_METADATA;
use super::{ApiError, Client, Verb};
use crate::identity::NodeName;
use crate::json::{JsonError, Shape};
use crate::protobuf::{Decoder, FieldPath};
use crate::transport::Meter;

const PROTOBUF: Verb = Verb::GetAs("application/vnd.kubernetes.protobuf");
const PROTOBUF_METADATA: Verb =
    Verb::GetAs("application/vnd.kubernetes.protobuf;as=PartialObjectMetadata;g=meta.k8s.io;v=v1");
const TABLE: Verb = Verb::GetAs("application/json;as=Table;g=meta.k8s.io;v=v1");
const VERSION_ONLY: Shape =
    Shape::Members(&[("metadata", Shape::Members(&[("resourceVersion", Shape::ShortText)]))]);

/// The resourceVersion 0. With bookmarks, Kubernetes 1.34 takes the usual `0`, or none, for a request for a streaming
/// list, and fails the watch unless its etcd is 3.4.31, 3.5.13 or later.
const ANY_VERSION: &str = "00";

const VERSION: &FieldPath = &[1, 6];
/// The labels, the annotations and `managedFields`: the parts of `metadata` that can be large.
const LARGE_METADATA: [&FieldPath; 3] = [&[1, 11], &[1, 12], &[1, 17]];
/// Field 2 is `data`, and field 3 a ConfigMap's `binaryData`. In each entry, field 1 is the key and field 2 the value.
const OF_CONFIG_MAP: &[&FieldPath] =
    &[VERSION, LARGE_METADATA[0], LARGE_METADATA[1], LARGE_METADATA[2], &[2, 1], &[2, 2], &[3, 1], &[3, 2]];
const OF_SECRET: &[&FieldPath] = OF_CONFIG_MAP.split_at(6).0;

/// `NAMESPACE/NAME`
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespacedName {
    pub namespace: NodeName,
    pub name: NodeName,
}

/// The two kinds of object whose keys can become files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SourceKind {
    Secret,
    ConfigMap,
}

/// One Secret or ConfigMap. It is written as `--grant` has it: `secrets:NAMESPACE/NAME`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    pub kind: SourceKind,
    pub name: NamespacedName,
}

/// One version of an object.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Version {
    pub resource_version: String,
    /// The size of its labels, annotations and `managedFields`. `kubectl apply` keeps a copy of all the data there.
    pub metadata_bytes: usize,
}

/// The next part of an object's keys.
pub enum Part {
    /// A key begins. It is fit to be the name of a file.
    Key(String),
    /// More of its value.
    Bytes(Zeroizing<Vec<u8>>),
}

/// An object that is arriving.
pub struct Download<'a> {
    reply: Reply<'a>,
    decoder: Decoder,
    version: Version,
    keys: usize,
    /// Whether the entry that is being read has had its key.
    has_key: bool,
}

impl Source {
    /// Gets the object's resourceVersion, at a cost that does not grow with the object. `held` is an earlier version.
    pub async fn resource_version(&self, client: &mut Client, held: &Version) -> Result<String, ApiError> {
        if held.metadata_bytes <= limits::volumes::SMALL_METADATA_BYTES {
            let mut download = self.get(client, PROTOBUF_METADATA).await?;
            while download.next().await?.is_some() {}
            return Ok(download.finish().await?.resource_version);
        }
        // A table has the version and no other metadata, but it describes its columns at length.
        let path = format!("{}/{}?includeObject=None", self.collection(), self.name.name);
        let kept = client.call_filtered((TABLE, &path, &[]), VERSION_ONLY, limits::OBJECT_BYTES).await?;
        Ok(version_of(&decode_with_maps(&kept)?))
    }

    /// Starts to get the whole object.
    pub async fn download<'a>(&self, client: &'a mut Client) -> Result<Download<'a>, ApiError> {
        self.get(client, PROTOBUF).await
    }

    /// Opens a watch of the object's metadata for `span`. With an empty `resource_version`, the first event is the state
    /// in the server's cache.
    pub async fn watch<'a>(
        &self,
        client: &'a mut Client,
        resource_version: &str,
        span: Duration,
    ) -> Result<Watch<'a>, ApiError> {
        let path = format!("{}?fieldSelector=metadata.name%3D{}", self.collection(), self.name.name);
        let list_watch =
            ListWatch { path: &path, shape: VERSION_ONLY, max_object_bytes: 8 * limits::MESSAGE_BYTES };
        let resource_version = if resource_version.is_empty() { ANY_VERSION } else { resource_version };
        let options = WatchOptions {
            verb: Verb::GetAs(JSON_METADATA),
            resource_version,
            timeout: span,
            allow_bookmarks: true,
        };
        list_watch.watch(client, options).await
    }

    async fn get<'a>(&self, client: &'a mut Client, verb: Verb) -> Result<Download<'a>, ApiError> {
        let reply = client.send(verb, &format!("{}/{}", self.collection(), self.name.name), &[]).await?;
        let wanted = if self.kind == SourceKind::Secret { OF_SECRET } else { OF_CONFIG_MAP };
        let decoder = Decoder::new(wanted).in_pieces();
        Ok(Download { reply, decoder, version: Version::default(), keys: 0, has_key: false })
    }

    fn collection(&self) -> String {
        format!("/api/v1/namespaces/{}/{}", self.name.namespace, self.kind.resource())
    }
}

/// The type and the resourceVersion of the next event of [`Source::watch`]. `None` once the server has ended the watch.
pub async fn next_event(watch: &mut Watch<'_>) -> Result<Option<(EventType, String)>, ApiError> {
    Ok(watch.next::<Value>(decode_with_maps).await?.map(|event| (event.kind, version_of(&event.object))))
}

fn version_of(object: &Value) -> String {
    object["metadata"]["resourceVersion"].as_str().unwrap_or_default().to_owned()
}

impl Download<'_> {
    /// The meter of its connection. The other methods have no deadline.
    pub fn meter(&self) -> Meter {
        self.reply.meter()
    }

    /// What the next piece of the reply holds. `None` at its end.
    pub async fn next(&mut self) -> Result<Option<Vec<Part>>, ApiError> {
        let Self { reply, decoder, version, keys, has_key } = self;
        let (mut parts, mut is_sound) = (Vec::new(), true);
        let mut on_field = |path: &FieldPath, bytes: &[u8]| match path {
            VERSION => version.resource_version = String::from_utf8_lossy(bytes).into_owned(),
            [1, _] => version.metadata_bytes += bytes.len(),
            [2 | 3] => *has_key = false,
            [2 | 3, 1] => {
                is_sound &= is_file_name(bytes) && !std::mem::replace(has_key, true);
                *keys += 1;
                parts.push(Part::Key(String::from_utf8_lossy(bytes).into_owned()));
            }
            [2 | 3, 2] => {
                is_sound &= *has_key;
                parts.push(Part::Bytes(Zeroizing::new(bytes.to_vec())));
            }
            _ => {}
        };
        let mut feed = |piece: &[u8]| {
            let piece = &piece[..piece.len().min(limits::volumes::PIECE_BYTES)];
            decoder.feed(piece, &mut on_field).map(|()| piece.len()).or(Err(JsonError::Unexpected))
        };
        let has_more = reply.take(&mut feed).await?;
        match is_sound {
            false => Err(JsonError::Unexpected.into()),
            true if *keys > limits::volumes::KEYS => Err(JsonError::TooLarge.into()),
            true => Ok(has_more.then_some(parts)),
        }
    }

    /// Checks that a whole object has come, and returns its version.
    pub async fn finish(self) -> Result<Version, ApiError> {
        self.reply.finish(&mut |_| Ok(())).await?;
        let is_whole = self.decoder.finish().is_ok() && !self.version.resource_version.is_empty();
        if is_whole { Ok(self.version) } else { Err(JsonError::Unexpected.into()) }
    }
}

/// Kubernetes' own rule for a key. No such name leaves a directory, or is one of the `..` names that keylet keeps there.
fn is_file_name(key: &[u8]) -> bool {
    (1..=253).contains(&key.len())
        && key.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-._".contains(byte))
        && key != b"."
        && !key.starts_with(b"..")
}

impl SourceKind {
    /// Its name in paths and in RBAC.
    pub fn resource(self) -> &'static str {
        if self == Self::Secret { "secrets" } else { "configmaps" }
    }
}

impl FromStr for NamespacedName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = |(namespace, name): (&str, &str)| {
            Some(Self { namespace: namespace.parse().ok()?, name: name.parse().ok()? })
        };
        text.split_once('/').and_then(parse).ok_or("expected NAMESPACE/NAME")
    }
}

impl FromStr for Source {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (resource, name) = text.split_once(':').unwrap_or_default();
        let kind =
            [SourceKind::Secret, SourceKind::ConfigMap].into_iter().find(|kind| kind.resource() == resource);
        Ok(Self { kind: kind.ok_or("expected secrets or configmaps")?, name: name.parse()? })
    }
}

impl Display for Source {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}:{}/{}", self.kind.resource(), self.name.namespace, self.name.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_a_plain_name_that_keylet_does_not_use() {
        for key in ["a", ".env", "tls.crt", "A_b-1", "a..b", &"k".repeat(253)] {
            assert!(is_file_name(key.as_bytes()), "{key}");
        }
        for key in ["", ".", "..", "..data", "../a", "a/b", "/a", "a\0", "a b", "é", &"k".repeat(254)] {
            assert!(!is_file_name(key.as_bytes()), "{key}");
        }
    }
}
