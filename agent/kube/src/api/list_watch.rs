//! The one reader of lists and watches: a list is read in pages, and a watch one event at a time.

use std::time::Duration;

use keylet_core::limits;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;

use super::client::Reply;
use super::{ApiError, Client, Filtered, Pending, Verb};
use crate::json::{self, Filter, JsonError, Shape};
use crate::text::percent_encode;
use crate::transport::Meter;

/// A collection to list or watch, and what to keep of each of its objects.
#[derive(Clone, Copy)]
pub struct ListWatch<'a> {
    /// The collection's path, with any selector as its query.
    pub path: &'a str,
    /// The members that the JSON filter keeps of each object.
    pub shape: Shape<'static>,
    /// The most that those members may take in one object.
    pub max_object_bytes: usize,
}

/// What a list does with an object that is too large to keep, or that cannot be decoded.
///
/// Either way, a page that is too large or takes too long is requested again in smaller parts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OnUnreadable {
    /// The list fails. A page has room for all of its objects at their largest.
    Fail,
    /// The object is logged and left out. This needs less memory for a page.
    Skip,
}

/// Where a watch starts, and when the server is to end it.
pub struct WatchOptions<'a> {
    /// `Get`, or a `GetAs` for another form of the objects.
    pub verb: Verb,
    pub resource_version: &'a str,
    pub timeout: Duration,
    pub allow_bookmarks: bool,
}

/// An open watch. It has no timeout of its own: the caller knows how long a silence may last.
pub struct Watch<'a> {
    /// `None` once the server has ended the watch.
    reply: Option<Reply<'a>>,
    /// That of its connection.
    pub meter: Meter,
    shape: Shape<'static>,
    skips: bool,
    buffer: Vec<u8>,
}

/// One change that a watch reports.
#[derive(Deserialize)]
pub struct WatchEvent<T> {
    #[serde(rename = "type")]
    pub kind: EventType,
    pub object: T,
}

/// The `type` of a [`WatchEvent`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum EventType {
    Added,
    Modified,
    Deleted,
    /// Nothing has changed; the object holds only a newer resourceVersion.
    Bookmark,
    /// `ERROR`, whose object is a Status, or a type that keylet does not know.
    #[serde(other)]
    Error,
}

/// Decodes one object of a list and passes it on. It hides the object's type, so that the paging is compiled once.
pub type ObjectDecoder<'a> = Box<dyn FnMut(&[u8]) -> Result<(), JsonError> + 'a>;

#[derive(Deserialize)]
struct Page {
    metadata: Option<ListMeta>,
    items: Option<Vec<Box<RawValue>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ListMeta {
    #[serde(rename = "continue")]
    continue_token: String,
    resource_version: String,
}

/// Passes each object of a collection to `each`. `path` may have a selector as its query.
pub fn list<'a, T: Filtered>(
    client: &'a mut Client,
    path: &'a str,
    each: impl FnMut(T) + 'a,
) -> Pending<'a, ()> {
    ListWatch::of::<T>(path).list_all(client, decoder(each))
}

/// The decoder that passes each object to `each`.
pub fn decoder<'a, T: DeserializeOwned>(mut each: impl FnMut(T) + 'a) -> ObjectDecoder<'a> {
    Box::new(move |kept| decode_with_maps(kept).map(&mut each))
}

/// Decodes what the JSON filter has kept, with serde_json. Unlike serde-json-core, it reads any map.
///
/// It builds a tree of what was kept, so on a box it is only for what the filter has cut short.
pub fn decode_with_maps<T: DeserializeOwned>(kept: &[u8]) -> Result<T, JsonError> {
    json::from_value(&decode_raw(kept)?).ok_or(JsonError::Unexpected)
}

/// As [`decode_with_maps`], for a type that leaves a part unparsed in a [`RawValue`].
pub fn decode_raw<T: DeserializeOwned>(kept: &[u8]) -> Result<T, JsonError> {
    str::from_utf8(kept).ok().and_then(|text| serde_json::from_str(text).ok()).ok_or(JsonError::Unexpected)
}

impl<'a> ListWatch<'a> {
    /// The collection at `path`, read as objects of the type `T`.
    pub fn of<T: Filtered>(path: &'a str) -> Self {
        Self { path, shape: T::SHAPE, max_object_bytes: T::MAX_BYTES }
    }

    fn list_all(self, client: &'a mut Client, decode: ObjectDecoder<'a>) -> Pending<'a, ()> {
        Box::pin(async move { self.list(client, OnUnreadable::Fail, decode).await.map(drop) })
    }

    /// Passes each object to `decode`, and returns the resourceVersion from which a watch can continue.
    pub fn list(
        self,
        client: &'a mut Client,
        on_unreadable: OnUnreadable,
        decode: ObjectDecoder<'a>,
    ) -> Pending<'a, String> {
        Box::pin(self.list_pages(client, on_unreadable, decode))
    }

    async fn list_pages(
        self,
        client: &mut Client,
        on_unreadable: OnUnreadable,
        mut decode: ObjectDecoder<'_>,
    ) -> Result<String, ApiError> {
        const METADATA: Shape =
            Shape::Members(&[("continue", Shape::All), ("resourceVersion", Shape::ShortText)]);
        let members = [("metadata", METADATA), ("items", self.shape)];
        let capacity = match on_unreadable {
            OnUnreadable::Fail => limits::LIST_PAGE * self.max_object_bytes,
            OnUnreadable::Skip => limits::controller::PAGE_BYTES + self.max_object_bytes,
        };
        let (mut continue_token, mut page_size) = (String::new(), limits::LIST_PAGE);
        loop {
            // A page size of zero steps over one object: it is requested, but only the page's metadata is kept.
            let shape = Shape::Members(if page_size == 0 { &members[..1] } else { &members });
            let path = self.with_query(&format!(
                "limit={}&continue={}",
                page_size.max(1),
                percent_encode(&continue_token)
            ));
            let mut kept = vec![0; capacity];
            let mut filter = Filter::new(shape, &mut kept).skipping(client.reads_untrusted_objects);
            let fetched = Box::pin(client.fetch(Verb::Get, &path, &[], &mut filter)).await;
            let has_begun = !filter.is_untouched();
            let page: Page = match fetched.and_then(|()| Ok(decode_raw(filter.finish()?)?)) {
                Err(ApiError::Json(JsonError::TooLarge | JsonError::Unexpected) | ApiError::Silence(_))
                    if has_begun && page_size > 1 =>
                {
                    page_size = page_size.div_ceil(8);
                    continue;
                }
                Err(ApiError::Json(JsonError::TooLarge | JsonError::Unexpected))
                    if on_unreadable == OnUnreadable::Skip && page_size == 1 =>
                {
                    page_size = 0;
                    continue;
                }
                page => page?,
            };
            for object in page.items.iter().flatten() {
                match decode(object.get().as_bytes()) {
                    Err(_) if on_unreadable == OnUnreadable::Skip => {
                        log::warn!("an object in {} cannot be decoded, and is passed over", self.path);
                    }
                    decoded => decoded?,
                }
            }
            let metadata = page.metadata.unwrap_or_default();
            if page_size == 0 {
                log::warn!("an object in {} is too large to read, and is passed over", self.path);
            }
            page_size = (page_size * 2).clamp(1, limits::LIST_PAGE);
            if metadata.continue_token.is_empty() || metadata.continue_token == continue_token {
                return Ok(metadata.resource_version);
            }
            continue_token = metadata.continue_token;
        }
    }

    /// Opens a watch.
    pub async fn watch<'b>(
        self,
        client: &'b mut Client,
        options: WatchOptions<'_>,
    ) -> Result<Watch<'b>, ApiError> {
        let path = self.with_query(&format!(
            "watch=true{}&resourceVersion={}&timeoutSeconds={}",
            if options.allow_bookmarks { "&allowWatchBookmarks=true" } else { "" },
            percent_encode(options.resource_version),
            options.timeout.as_secs()
        ));
        let skips = client.reads_untrusted_objects;
        let reply = client.send(options.verb, &path, &[]).await?;
        Ok(Watch {
            meter: reply.meter(),
            reply: Some(reply),
            shape: self.shape,
            skips,
            buffer: vec![0; self.max_object_bytes],
        })
    }

    fn with_query(&self, query: &str) -> String {
        format!("{}{}{query}", self.path, if self.path.contains('?') { '&' } else { '?' })
    }
}

impl Watch<'_> {
    /// Waits for the next event. `None` once the server has ended the watch.
    ///
    /// `decode` is [`crate::json::decode`] on a box, and [`decode_with_maps`] in the cluster commands.
    pub async fn next<T>(
        &mut self,
        decode: fn(&[u8]) -> Result<WatchEvent<T>, JsonError>,
    ) -> Result<Option<WatchEvent<T>>, ApiError> {
        let Some(mut reply) = self.reply.take() else { return Ok(None) };
        let members = [("type", Shape::ShortText), ("object", self.shape)];
        let mut filter = Filter::new(Shape::Members(&members), &mut self.buffer).skipping(self.skips);
        reply.next_value(&mut filter).await?;
        if filter.is_untouched() {
            return reply.finish(&mut |_| Ok(())).await.map(|()| None);
        }
        self.reply = Some(reply);
        Ok(Some(decode(filter.finish()?)?))
    }
}
