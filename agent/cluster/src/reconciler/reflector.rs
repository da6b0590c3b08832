//! A compact cache of one collection, kept current by listing it in pages and then watching it.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use keylet_core::limits::{self, controller};
use keylet_kube::api::list_watch::{self, EventType, ListWatch, OnUnreadable, WatchOptions};
use keylet_kube::api::object::PartialObjectMetadata;
use keylet_kube::api::{ApiError, Client, Filtered, ObjectMeta};
use keylet_kube::json::JsonError;
use keylet_kube::observable::Observable;

use super::{LocalBoxFuture, ReconcileResult};

/// What a [`Reflector`] keeps of each object. It should be small, as there may be thousands.
pub trait CacheEntry: PartialEq + Sized {
    /// The object as it is read. Its shape must keep `metadata.name` and `metadata.resourceVersion`.
    ///
    /// One that is larger than its `MAX_BYTES` is logged, and treated as absent.
    type Object: Filtered + AsRef<ObjectMeta>;

    /// `None` for an object that is of no interest.
    fn from_object(object: Self::Object) -> Option<Self>;

    /// A hash of who created the object, where one user can create many. No user can crowd out the others.
    fn creator(&self) -> u64 {
        0
    }
}

/// A cache of one collection, as client-go's reflector keeps. Its content may change at any `await`.
pub struct Reflector<T> {
    /// The collection's path, with any selector as its query.
    path: String,
    /// Sorted by name.
    slots: RefCell<Vec<Slot<T>>>,
    has_synced: Cell<bool>,
    /// Where the next watch starts. After any failure there is none: etcd may have been restored from a backup.
    resource_version: Cell<Option<String>>,
    /// Objects were left out for want of room, so it takes a new list to find them.
    has_overflowed: Cell<bool>,
}

/// A [`Reflector`] of any type, as the runner drives it.
pub trait AnyReflector {
    /// Whether the collection has been listed at least once.
    fn has_synced(&self) -> bool;

    /// Lists the collection if need be, and follows one watch to its end. `changes` is told of each change.
    fn list_and_watch<'a>(
        &'a self,
        client: &'a mut Client,
        changes: &'a Observable<()>,
    ) -> LocalBoxFuture<'a, ReconcileResult>;
}

struct Slot<T> {
    name: String,
    entry: T,
    is_changed: bool,
}

/// Keeps only an object's metadata, for a controller that needs to know only that it has changed.
impl CacheEntry for PartialObjectMetadata {
    type Object = Self;

    fn from_object(object: Self) -> Option<Self> {
        Some(object)
    }
}

impl<T: CacheEntry> Reflector<T> {
    /// An empty cache of the collection at `path`, which may have a selector as its query.
    pub fn new(path: impl Into<String>) -> Self {
        Self {
            path: path.into(),
            slots: RefCell::default(),
            has_synced: Cell::new(false),
            resource_version: Cell::new(None),
            has_overflowed: Cell::new(false),
        }
    }

    /// A copy of the entry for the object called `name`.
    pub fn get(&self, name: &str) -> Option<T>
    where
        T: Clone,
    {
        let slots = self.slots.borrow();
        Some(slots[find(&slots, name).ok()?].entry.clone())
    }

    /// Passes each object's name and entry to `visit`, in the order of their names.
    pub fn for_each(&self, mut visit: impl FnMut(&str, &T)) {
        self.slots.borrow().iter().for_each(|slot| visit(&slot.name, &slot.entry));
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

    /// Whether [`Reflector::take_changed`] would return anything.
    pub fn has_changed(&self) -> bool {
        self.slots.borrow().iter().any(|slot| slot.is_changed)
    }

    /// Makes [`Reflector::take_changed`] return `name` once more.
    pub fn requeue(&self, name: &str) {
        let mut slots = self.slots.borrow_mut();
        if let Ok(at) = find(&slots, name) {
            slots[at].is_changed = true;
        }
    }

    /// Replaces the cache, and returns the list's resourceVersion.
    async fn list(&self, client: &mut Client) -> Result<String, ApiError> {
        let mut slots = Vec::new();
        self.has_overflowed.set(false);
        let store = |object| _ = self.store(&mut slots, object, false);
        // Anybody who may submit a CSR can make a huge one, so no single object may stop the list.
        let version = ListWatch::of::<T::Object>(&self.path).list(client, OnUnreadable::Skip, store).await?;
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
    ) -> Result<Option<String>, ApiError> {
        let options = WatchOptions {
            resource_version: &version,
            timeout: controller::WATCH_SPAN,
            allow_bookmarks: true,
        };
        let mut watch = ListWatch::of::<T::Object>(&self.path).watch(client, options).await?;
        let mut has_advanced = false;
        loop {
            let event = match watch.next::<T::Object>(list_watch::decode_with_maps).await {
                Ok(Some(event)) if event.kind != EventType::Error => event,
                Ok(None) => return Ok(Some(version)),
                // An ERROR event, whose Status may not decode. It is nearly always 410: the version is too old.
                Ok(Some(_)) | Err(ApiError::Json(JsonError::Unexpected)) => return Ok(None),
                // A whole reply has a size limit too, which a busy watch reaches through no fault of this event.
                Err(ApiError::Json(JsonError::TooLarge)) => return Ok(has_advanced.then_some(version)),
                Err(error) => return Err(error),
            };
            (version, has_advanced) = (event.object.as_ref().resource_version.clone(), true);
            if event.kind != EventType::Bookmark
                && self.store(&mut self.slots.borrow_mut(), event.object, event.kind == EventType::Deleted)
            {
                changes.notify();
            }
            let has_room_again =
                self.has_overflowed.get() && self.slots.borrow().len() < controller::REFLECTOR_ENTRIES / 2;
            if has_room_again || version.is_empty() {
                return Ok(None);
            }
        }
    }

    /// Adds, replaces or removes the entry for `object`, and returns whether that changed anything.
    fn store(&self, slots: &mut Vec<Slot<T>>, object: T::Object, is_deleted: bool) -> bool {
        let name = object.as_ref().name.clone();
        let place = find(slots, &name);
        let slot = |entry| Slot { name, entry, is_changed: true };
        match (place, T::from_object(object).filter(|_| !is_deleted)) {
            (Ok(at), Some(entry)) if slots[at].entry != entry => slots[at] = slot(entry),
            (Ok(at), None) => drop(slots.remove(at)),
            (Err(at), Some(entry)) if slots.len() >= controller::REFLECTOR_ENTRIES => {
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

impl<T: CacheEntry> AnyReflector for Reflector<T> {
    fn has_synced(&self) -> bool {
        self.has_synced.get()
    }

    fn list_and_watch<'a>(
        &'a self,
        client: &'a mut Client,
        changes: &'a Observable<()>,
    ) -> LocalBoxFuture<'a, ReconcileResult> {
        Box::pin(async move {
            let version = match self.resource_version.take() {
                Some(version) => version,
                None => self.list(client).await.inspect(|_| changes.notify())?,
            };
            let (clock, limit) = (client.clock().clone(), controller::WATCH_SPAN + limits::WATCH_SLACK);
            let watched = clock.timeout(limit, self.watch(client, version, changes)).await;
            let next = match watched.unwrap_or(Err(ApiError::Silence(limit))) {
                Err(error) if error.is_status(410) => None,
                watched => watched?,
            };
            // The pause spares a server that ends every watch at once.
            let pause = if next.is_some() { limits::RETRY_MIN } else { limits::RETRY_FIRST };
            self.resource_version.set(next);
            Ok(Some(pause))
        })
    }
}

/// The slot of a full cache to give up for an object of `creator`: the last of whoever has clearly more than it.
fn choose_eviction<T: CacheEntry>(slots: &[Slot<T>], creator: u64) -> Option<usize> {
    let mut counts = BTreeMap::<u64, usize>::new();
    slots.iter().for_each(|slot| *counts.entry(slot.entry.creator()).or_default() += 1);
    let own = counts.get(&creator).copied().unwrap_or(0);
    let (largest, _) =
        counts.into_iter().max_by_key(|(_, count)| *count).filter(|(_, count)| *count > own + 1)?;
    slots.iter().rposition(|slot| slot.entry.creator() == largest)
}

fn find<T>(slots: &[Slot<T>], name: &str) -> Result<usize, usize> {
    slots.binary_search_by(|slot| slot.name.as_str().cmp(name))
}

#[cfg(test)]
mod tests {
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
            let object = PartialObjectMetadata { metadata: ObjectMeta::named(name) };
            cache.store(&mut cache.slots.borrow_mut(), object, false);
        }

        assert_eq!(cache.slots.borrow().len(), controller::REFLECTOR_ENTRIES);
        assert_eq!(cache.take_changed(2), ["a", "m00000", "m00001", "z"]);
        assert_eq!(cache.take_changed(1), ["m00002"]);
        assert!(cache.has_changed() && cache.has_overflowed.get());
    }
}
