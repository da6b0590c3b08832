//! Members of a stored JSON object that survive being unknown or unreadable.
//!
//! A file may come from a newer keylet, or be partly damaged. Neither may cost the members that are sound, and
//! a rollback must not lose what the newer version stored.

use keylet_kube::json;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value};

/// The members of an object that this version does not know. Use it with `#[serde(flatten)]`.
pub type UnknownMembers = Map<String, Value>;

/// An optional member of a JSON object that cannot make the whole object unreadable.
#[derive(Clone, Default)]
pub enum Member<T> {
    #[default]
    Absent,
    Present(T),
    /// Reads as absent, and is written back unchanged unless the member is set.
    WrongType(Value),
}

impl<T> Member<T> {
    pub fn get(&self) -> Option<&T> {
        if let Self::Present(value) = self { Some(value) } else { None }
    }

    pub fn is_absent(&self) -> bool {
        matches!(self, Self::Absent)
    }
}

impl Member<String> {
    pub fn as_str(&self) -> Option<&str> {
        self.get().map(String::as_str)
    }
}

impl<T> From<Option<T>> for Member<T> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Absent, Self::Present)
    }
}

impl<T: Serialize> Serialize for Member<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Absent => serializer.serialize_none(),
            Self::Present(value) => value.serialize(serializer),
            Self::WrongType(value) => value.serialize(serializer),
        }
    }
}

impl<'de, T: DeserializeOwned> Deserialize<'de> for Member<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let value = Value::deserialize(deserializer)?;
        Ok(json::from_value(&value).map_or(Self::WrongType(value), Self::Present))
    }
}
