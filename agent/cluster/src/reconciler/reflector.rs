//! A compact cache of one collection, kept current by listing it in pages and then watching it.

use std::any::Any;
use std::marker::PhantomData;
use std::ops::Deref;

use keylet_core::limits::controller;
use keylet_kube::api::list_watch::decode_with_maps;
use keylet_kube::api::object::PartialObjectMetadata;
use keylet_kube::api::{Filtered, ObjectMeta};
use keylet_kube::json::JsonError;

use super::any_reflector::{AnyEntry, AnyReflector, Decoded, Schema};

/// What a [`Reflector`] keeps of each object. It should be small, as there may be thousands.
pub trait CacheEntry: PartialEq + Sized + 'static {
    /// The object as it is read. Its shape must keep `metadata.name` and `metadata.resourceVersion`.
    ///
    /// One that is larger than its `MAX_BYTES` is logged, and treated as absent.
    type Object: Filtered + AsRef<ObjectMeta>;
    /// The most entries that are kept.
    const CAPACITY: usize = controller::REFLECTOR_ENTRIES;

    /// `None` for an object that is of no interest.
    fn from_object(object: Self::Object) -> Option<Self>;

    /// A hash of who created the object, where one user can create many. No user can crowd out the others.
    fn creator(&self) -> u64 {
        0
    }
}

/// A cache of one collection, as client-go's reflector keeps. Its content may change at any `await`.
pub struct Reflector<T> {
    untyped: AnyReflector,
    entries: PhantomData<T>,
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
        let untyped = AnyReflector::new(
            path.into(),
            Schema {
                shape: T::Object::SHAPE,
                max_object_bytes: T::Object::MAX_BYTES,
                capacity: T::CAPACITY,
                decode: decode::<T>,
            },
        );
        Self { untyped, entries: PhantomData }
    }

    /// A copy of the entry for the object called `name`.
    pub fn get(&self, name: &str) -> Option<T>
    where
        T: Clone,
    {
        (&*self.untyped.entry(name)? as &dyn Any).downcast_ref().cloned()
    }

    /// Passes each object's name and entry to `visit`, in the order of their names.
    pub fn for_each(&self, mut visit: impl FnMut(&str, &T)) {
        self.untyped.visit(&mut |name, entry| {
            if let Some(entry) = entry.downcast_ref() {
                visit(name, entry);
            }
        });
    }
}

impl<T> Deref for Reflector<T> {
    type Target = AnyReflector;

    fn deref(&self) -> &AnyReflector {
        &self.untyped
    }
}

impl<T: CacheEntry> AnyEntry for T {
    fn is_same(&self, other: &dyn Any) -> bool {
        other.downcast_ref() == Some(self)
    }

    fn creator(&self) -> u64 {
        CacheEntry::creator(self)
    }
}

fn decode<T: CacheEntry>(kept: &[u8]) -> Result<Decoded, JsonError> {
    let object: T::Object = decode_with_maps(kept)?;
    let ObjectMeta { name, resource_version, .. } = object.as_ref();
    let (name, resource_version) = (name.clone(), resource_version.clone());
    Ok(Decoded { name, resource_version, entry: T::from_object(object).map(|entry| Box::new(entry) as _) })
}
