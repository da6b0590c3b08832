//! A compact copy of one collection, kept current by listing it in pages and then watching it.

use std::cell::{Cell, RefCell};

use keylet_core::limits::{self, controller};
use keylet_kube::api::list_watch::{self, EventType, OnUnreadable, WatchOptions};
use keylet_kube::api::{ApiError, Client};
use keylet_kube::clock::with_timeout;
use keylet_kube::json::{JsonError, Shape};
use keylet_kube::observable::Observable;
use keylet_kube::yaml::{self, Value};

use super::session::{Job, Pass};

/// What to follow.
pub struct ListWatch {
    /// A collection, with any selector as its query.
    pub path: String,
    /// It must keep `metadata.name` and `metadata.resourceVersion`.
    pub shape: Shape<'static>,
    /// Bounds what `shape` keeps of one object. A larger one is reported, and taken for absent.
    pub capacity: usize,
    /// What to remember of an object; `None` for one that is of no interest.
    pub digest: fn(Value) -> Option<Value>,
}

#[derive(Default)]
pub struct Reflector {
    /// Sorted by name.
    entries: RefCell<Vec<Entry>>,
    is_listed: Cell<bool>,
}

struct Entry {
    name: String,
    digest: Value,
    is_changed: bool,
}

/// The job that keeps a mirror current.
pub(super) struct Follow<'a> {
    pub feed: &'a ListWatch,
    pub mirror: &'a Reflector,
    pub news: &'a Observable<()>,
    /// Where the next watch starts. After any failure there is none: the store may have been restored.
    pub version: Option<String>,
    /// Objects were left out for want of room, so it takes a new list to find them.
    pub has_overflowed: Cell<bool>,
}

impl Reflector {
    pub fn get(&self, name: &str) -> Option<Value> {
        let entries = self.entries.borrow();
        Some(entries[find(&entries, name).ok()?].digest.clone())
    }

    /// In the order of their names.
    pub fn each(&self, visit: &mut dyn FnMut(&str, &Value)) {
        self.entries.borrow().iter().for_each(|entry| visit(&entry.name, &entry.digest));
    }

    /// The objects that have come or changed since the last call.
    pub fn take_changed(&self) -> Vec<String> {
        let mut entries = self.entries.borrow_mut();
        let taken = |entry: &mut Entry| std::mem::take(&mut entry.is_changed).then(|| entry.name.clone());
        entries.iter_mut().filter_map(taken).collect()
    }

    /// Has [`Reflector::take_changed`] return `name` once more.
    pub fn put_back(&self, name: &str) {
        let mut entries = self.entries.borrow_mut();
        if let Ok(at) = find(&entries, name) {
            entries[at].is_changed = true;
        }
    }

    pub(super) fn is_listed(&self) -> bool {
        self.is_listed.get()
    }
}

impl Job for Follow<'_> {
    fn pass<'a>(&'a mut self, client: &'a mut Client) -> Pass<'a> {
        Box::pin(async move {
            let version = match self.version.take() {
                Some(version) => version,
                None => self.list(client).await?,
            };
            let span = controller::WATCH_SPAN + limits::WATCH_SLACK;
            let followed =
                with_timeout(span, self.watch(client, version)).await.unwrap_or(Err(ApiError::Silence(span)));
            self.version = match followed {
                Err(error) if error.is_status(410) => None,
                followed => followed?,
            };
            // A server that ends every watch at once must not be hammered.
            Ok(Some(if self.version.is_some() { limits::RETRY_GAP } else { limits::RETRY_FIRST }))
        })
    }
}

impl Follow<'_> {
    /// Anybody who may submit a CSR can make a huge one, so no single object may stop the list.
    async fn list(&self, client: &mut Client) -> Result<String, ApiError> {
        let mut entries = Vec::new();
        self.has_overflowed.set(false);
        let store = |object| _ = self.store(&mut entries, &untyped(&object), false);
        let version = self.source().list(client, OnUnreadable::Skip, store).await?;
        self.mirror.entries.replace(entries);
        self.mirror.is_listed.set(true);
        self.news.touch();
        Ok(version)
    }

    /// Returns where to go on from, or `None` if that takes a new list.
    async fn watch(&self, client: &mut Client, mut version: String) -> Result<Option<String>, ApiError> {
        let options = WatchOptions {
            resource_version: &version,
            timeout: controller::WATCH_SPAN,
            allow_bookmarks: true,
        };
        let (mut watch, mut has_moved) = (self.source().watch(client, options).await?, false);
        loop {
            let event = match watch.next(list_watch::decode_with_maps).await {
                // A reply has a limit too, which a busy watch reaches through no fault of this event.
                Err(ApiError::Json(JsonError::TooLarge)) => return Ok(has_moved.then_some(version)),
                Err(ApiError::Json(JsonError::Unexpected)) => return Ok(None),
                Ok(None) => return Ok(Some(version)),
                Ok(Some(event)) => event,
                Err(error) => return Err(error),
            };
            let object = &untyped(&event.object);
            match event.kind {
                EventType::Bookmark => {}
                EventType::Added | EventType::Modified | EventType::Deleted => {
                    if self.store(
                        &mut self.mirror.entries.borrow_mut(),
                        object,
                        event.kind == EventType::Deleted,
                    ) {
                        self.news.touch();
                    }
                }
                // An ERROR, which is nearly always 410: the version is too old.
                _ => return Ok(None),
            }
            if self.has_overflowed.get()
                && self.mirror.entries.borrow().len() < controller::MIRROR_ENTRIES / 2
            {
                return Ok(None);
            }
            let Some(reached) = object.get("metadata").text_at("resourceVersion") else { return Ok(None) };
            (version, has_moved) = (reached.to_owned(), true);
        }
    }

    /// Returns whether that changed anything.
    fn store(&self, entries: &mut Vec<Entry>, object: &Value, is_deleted: bool) -> bool {
        let name = object.get("metadata").text_at("name").unwrap_or_default();
        let entry = |digest| Entry { name: name.to_owned(), digest, is_changed: true };
        match (find(entries, name), (self.feed.digest)(object.clone()).filter(|_| !is_deleted)) {
            (Ok(at), Some(digest)) if entries[at].digest != digest => entries[at] = entry(digest),
            (Ok(at), None) => drop(entries.remove(at)),
            (Err(_), Some(_)) if entries.len() >= controller::MIRROR_ENTRIES => {
                if !self.has_overflowed.replace(true) {
                    log::warn!("{} has more objects than keylet keeps; the rest must wait", self.feed.path);
                }
                return false;
            }
            (Err(at), Some(digest)) => entries.insert(at, entry(digest)),
            _ => return false,
        }
        true
    }

    fn source(&self) -> list_watch::ListWatch<'_> {
        list_watch::ListWatch {
            path: &self.feed.path,
            shape: self.feed.shape,
            max_object_bytes: self.feed.capacity,
        }
    }
}

fn untyped(object: &serde_json::Value) -> Value {
    yaml::parse(keylet_kube::json::to_string(object).as_bytes()).unwrap_or_default()
}

fn find(entries: &[Entry], name: &str) -> Result<usize, usize> {
    entries.binary_search_by(|entry| entry.name.as_str().cmp(name))
}
