//! The listing, watching and storing of a [`Reflector`](super::Reflector), compiled once for all types of entry.

use std::any::Any;
use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;

use keylet_core::limits::{self, controller};
use keylet_kube::api::list_watch::{
    EventType, ListWatch, OnUnreadable, WatchEvent, WatchOptions, decode_raw,
};
use keylet_kube::api::{ApiError, Client, Verb};
use keylet_kube::json::{JsonError, Shape};
use keylet_kube::observable::Observable;
use serde_json::value::RawValue;

use super::{LocalBoxFuture, ReconcileResult};
use crate::client::within;

/// A cache with entries of any one type, as the runner drives it.
pub struct AnyReflector {
    /// The collection's path, with any selector as its query.
    path: String,
    schema: Schema,
    /// Sorted by name.
    slots: RefCell<Vec<Slot>>,
    has_synced: Cell<bool>,
    /// Where the next watch starts. After any failure there is none: etcd may have been restored from a backup.
    resource_version: Cell<Option<String>>,
    /// Objects were left out for want of room, so it takes a new list to find them.
    has_overflowed: Cell<bool>,
}

/// How the objects of one collection become entries, and how many of those are kept.
pub struct Schema {
    pub shape: Shape<'static>,
    pub max_object_bytes: usize,
    pub capacity: usize,
    pub decode: fn(&[u8]) -> Result<Decoded, JsonError>,
}

/// One object from a list or a watch.
pub struct Decoded {
    pub name: String,
    pub resource_version: String,
    /// `None` if nothing is to be kept of it.
    pub entry: Option<Box<dyn AnyEntry>>,
}

/// A [`CacheEntry`](super::CacheEntry) of any type.
pub trait AnyEntry: Any {
    fn is_same(&self, other: &dyn Any) -> bool;
    fn creator(&self) -> u64;
}

struct Slot {
    name: String,
    entry: Box<dyn AnyEntry>,
    is_changed: bool,
}

impl AnyReflector {
    pub(super) fn new(path: String, schema: Schema) -> Self {
        Self {
            path,
            schema,
            slots: RefCell::default(),
            has_synced: Cell::new(false),
            resource_version: Cell::new(None),
            has_overflowed: Cell::new(false),
        }
    }

    /// Whether the collection has been listed at least once.
    pub fn has_synced(&self) -> bool {
        self.has_synced.get()
    }

    /// The names of the objects that were added or changed since the last call.
    ///
    /// They are at most `limit` of each creator. The rest are left for the next call.
    pub fn take_changed(&self, limit: usize) -> Vec<String> {
        let (mut taken, mut names) = (BTreeMap::new(), Vec::new());
        for slot in self.slots.borrow_mut().iter_mut().filter(|slot| slot.is_changed) {
            let count: &mut usize = taken.entry(slot.entry.creator()).or_default();
            if *count < limit {
                (*count, slot.is_changed) = (*count + 1, false);
                names.push(slot.name.clone());
            }
        }
        names
    }

    /// Whether [`AnyReflector::take_changed`] would return anything.
    pub fn has_changed(&self) -> bool {
        self.slots.borrow().iter().any(|slot| slot.is_changed)
    }

    /// Makes [`AnyReflector::take_changed`] return `name` once more.
    pub fn requeue(&self, name: &str) {
        let mut slots = self.slots.borrow_mut();
        if let Ok(at) = find(&slots, name) {
            slots[at].is_changed = true;
        }
    }

    pub(super) fn entry(&self, name: &str) -> Option<Ref<'_, dyn AnyEntry>> {
        Ref::filter_map(self.slots.borrow(), |slots| Some(&*slots[find(slots, name).ok()?].entry)).ok()
    }

    pub(super) fn visit(&self, visit: &mut dyn FnMut(&str, &dyn Any)) {
        self.slots.borrow().iter().for_each(|slot| visit(&slot.name, &*slot.entry));
    }

    /// Lists the collection if need be, and follows one watch to its end.
    ///
    /// `changes` is told of each change, and `is_in_sync` is set once the watch is open.
    pub(super) fn list_and_watch<'a>(
        &'a self,
        client: &'a mut Client,
        changes: &'a Observable<()>,
        is_in_sync: &'a Cell<bool>,
    ) -> LocalBoxFuture<'a, ReconcileResult> {
        Box::pin(async move {
            let version = match self.resource_version.take() {
                Some(version) => version,
                None => self.list(client).await.inspect(|_| changes.notify())?,
            };
            let (clock, limit) = (client.clock().clone(), controller::WATCH_SPAN + limits::WATCH_SLACK);
            let watch = Box::pin(self.watch(client, version, changes, is_in_sync));
            let next = match within(&clock, limit, watch).await {
                Err(error) if error.is_status(410) => None,
                watched => watched?,
            };
            // The pause spares a server that ends every watch at once.
            let pause = if next.is_some() { limits::RETRY_MIN } else { limits::RETRY_FIRST };
            self.resource_version.set(next);
            Ok(Some(pause))
        })
    }

    fn list_watch(&self) -> ListWatch<'_> {
        ListWatch {
            path: &self.path,
            shape: self.schema.shape,
            max_object_bytes: self.schema.max_object_bytes,
        }
    }

    /// Replaces the cache, and returns the list's resourceVersion.
    async fn list(&self, client: &mut Client) -> Result<String, ApiError> {
        let mut slots = Vec::new();
        self.has_overflowed.set(false);
        let store = Box::new(|kept: &[u8]| {
            (self.schema.decode)(kept).map(|object| _ = self.store(&mut slots, object))
        });
        // Anybody who may submit a CSR can make a huge one, so no single object may stop the list.
        let version = self.list_watch().list(client, OnUnreadable::Skip, store).await?;
        self.slots.replace(slots);
        self.has_synced.set(true);
        Ok(version)
    }

    /// Returns the resourceVersion from which to watch again, or `None` if a new list is needed.
    async fn watch(
        &self,
        client: &mut Client,
        mut version: String,
        changes: &Observable<()>,
        is_in_sync: &Cell<bool>,
    ) -> Result<Option<String>, ApiError> {
        let options = WatchOptions {
            verb: Verb::Get,
            resource_version: &version,
            timeout: controller::WATCH_SPAN,
            allow_bookmarks: true,
        };
        let mut watch = self.list_watch().watch(client, options).await?;
        is_in_sync.set(true);
        let mut has_advanced = false;
        loop {
            let event = watch.next::<Box<RawValue>>(decode_raw).await;
            let decode = |WatchEvent { kind, object }: WatchEvent<Box<RawValue>>| {
                Ok((kind, (self.schema.decode)(object.get().as_bytes())?))
            };
            let (kind, mut object) = match event.and_then(|event| event.map(decode).transpose()) {
                Ok(Some(event)) if event.0 != EventType::Error => event,
                Ok(None) => return Ok(Some(version)),
                // An ERROR event, whose Status may not decode. It is nearly always 410: the version is too old.
                Ok(Some(_)) | Err(ApiError::Json(JsonError::Unexpected)) => return Ok(None),
                // A whole reply has a size limit too, which a busy watch reaches through no fault of this event.
                Err(ApiError::Json(JsonError::TooLarge)) => return Ok(has_advanced.then_some(version)),
                Err(error) => return Err(error),
            };
            (version, has_advanced) = (object.resource_version.clone(), true);
            object.entry.take_if(|_| kind == EventType::Deleted);
            if kind != EventType::Bookmark && self.store(&mut self.slots.borrow_mut(), object) {
                changes.notify();
            }
            let has_room_again =
                self.has_overflowed.get() && self.slots.borrow().len() < self.schema.capacity / 2;
            if has_room_again || version.is_empty() {
                return Ok(None);
            }
        }
    }

    /// Adds, replaces or removes the entry for an object, and returns whether that changed anything.
    fn store(&self, slots: &mut Vec<Slot>, Decoded { name, entry, .. }: Decoded) -> bool {
        let place = find(slots, &name);
        let slot = |entry| Slot { name, entry, is_changed: true };
        match (place, entry) {
            (Ok(at), Some(entry)) if !slots[at].entry.is_same(&*entry) => slots[at] = slot(entry),
            (Ok(at), None) => drop(slots.remove(at)),
            (Err(at), Some(entry)) if slots.len() >= self.schema.capacity => {
                if !self.has_overflowed.replace(true) {
                    log::warn!("{} has more objects than keylet keeps; the rest must wait", self.path);
                }
                let Some(evicted) = choose_eviction(slots, entry.creator()) else { return false };
                slots.remove(evicted);
                slots.insert(if evicted < at { at - 1 } else { at }, slot(entry));
            }
            (Err(at), Some(entry)) => slots.insert(at, slot(entry)),
            _ => return false,
        }
        true
    }
}

/// The slot of a full cache to give up for an object of `creator`: the last of whoever has clearly more than it.
fn choose_eviction(slots: &[Slot], creator: u64) -> Option<usize> {
    let mut counts = BTreeMap::<u64, usize>::new();
    slots.iter().for_each(|slot| *counts.entry(slot.entry.creator()).or_default() += 1);
    let own = counts.get(&creator).copied().unwrap_or(0);
    let (largest, _) =
        counts.into_iter().max_by_key(|(_, count)| *count).filter(|(_, count)| *count > own + 1)?;
    slots.iter().rposition(|slot| slot.entry.creator() == largest)
}

fn find(slots: &[Slot], name: &str) -> Result<usize, usize> {
    slots.binary_search_by(|slot| slot.name.as_str().cmp(name))
}

#[cfg(test)]
mod tests {
    use keylet_kube::api::object::PartialObjectMetadata;

    use super::super::{CacheEntry, Reflector};
    use super::*;

    /// An object whose creator is the first letter of its name.
    #[derive(Clone, PartialEq)]
    struct ByLetter(u8);

    impl CacheEntry for ByLetter {
        type Object = PartialObjectMetadata;

        fn from_object(object: PartialObjectMetadata) -> Option<Self> {
            object.metadata.name.bytes().next().map(Self)
        }

        fn creator(&self) -> u64 {
            self.0.into()
        }
    }

    #[test]
    fn one_creator_takes_neither_all_the_room_nor_all_of_a_turn() {
        let cache = Reflector::<ByLetter>::new("");
        let flood = (0..controller::REFLECTOR_ENTRIES + 5).map(|number| format!("m{number:05}"));
        for name in flood.chain(["z".to_owned(), "a".to_owned()]) {
            let object =
                (cache.schema.decode)(format!(r#"{{"metadata": {{"name": "{name}"}}}}"#).as_bytes()).unwrap();
            cache.store(&mut cache.slots.borrow_mut(), object);
        }

        assert_eq!(cache.slots.borrow().len(), controller::REFLECTOR_ENTRIES);
        assert_eq!(cache.take_changed(2), ["a", "m00000", "m00001", "z"]);
        assert_eq!(cache.take_changed(1), ["m00002"]);
        assert!(cache.has_changed() && cache.has_overflowed.get());
    }
}
