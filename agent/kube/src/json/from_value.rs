//! Converting a parsed JSON [`Value`] into a typed one.
//!
//! serde_json's own deserializers compile a parser, error messages and a reading from arrays into every type. With a
//! hundred types that is a twentieth of the binary. This one has none of them: a struct comes from an object alone.

use std::fmt;

use serde::de::value::BorrowedStrDeserializer;
use serde::de::{self, DeserializeOwned, DeserializeSeed, Deserializer, Visitor};
use serde_json::{Value, map};

/// `None` if `value` does not have the form of a `T`. An enum can have only variants without fields.
pub fn from_value<T: DeserializeOwned>(value: &Value) -> Option<T> {
    T::deserialize(Input(value)).ok()
}

/// The deserializer of one value.
struct Input<'a>(&'a Value);

/// The items of an array that are still to be read.
struct Items<'a>(std::slice::Iter<'a, Value>);

/// The members of an object that are still to be read, and the value of the one whose name was read last.
struct Members<'a>(map::Iter<'a>, &'a Value);

#[derive(Debug, thiserror::Error)]
#[error("it is not of the expected form")]
struct Mismatch;

impl de::Error for Mismatch {
    fn custom<T: fmt::Display>(_: T) -> Self {
        Self
    }
}

impl<'a> Deserializer<'a> for Input<'a> {
    type Error = Mismatch;

    fn deserialize_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        match self.0 {
            Value::Null => visitor.visit_unit(),
            Value::Bool(value) => visitor.visit_bool(*value),
            Value::Number(number) => match (number.as_u64(), number.as_i64()) {
                (Some(unsigned), _) => visitor.visit_u64(unsigned),
                (_, Some(signed)) => visitor.visit_i64(signed),
                _ => visitor.visit_f64(number.as_f64().ok_or(Mismatch)?),
            },
            Value::String(text) => visitor.visit_borrowed_str(text),
            Value::Array(items) => visitor.visit_seq(Items(items.iter())),
            Value::Object(_) => self.deserialize_map(visitor),
        }
    }

    fn deserialize_map<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_map(Members(self.0.as_object().ok_or(Mismatch)?.iter(), &Value::Null))
    }

    fn deserialize_struct<V: Visitor<'a>>(
        self,
        _: &str,
        _: &[&str],
        visitor: V,
    ) -> Result<V::Value, Mismatch> {
        self.deserialize_map(visitor)
    }

    fn deserialize_option<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        if self.0.is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_newtype_struct<V: Visitor<'a>>(self, _: &str, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_enum<V: Visitor<'a>>(self, _: &str, _: &[&str], visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_enum(BorrowedStrDeserializer::new(self.0.as_str().ok_or(Mismatch)?))
    }

    fn deserialize_ignored_any<V: Visitor<'a>>(self, visitor: V) -> Result<V::Value, Mismatch> {
        visitor.visit_unit()
    }

    serde::forward_to_deserialize_any! {
        <V: Visitor<'a>>
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf unit unit_struct seq tuple
        tuple_struct identifier
    }
}

impl<'a> de::SeqAccess<'a> for Items<'a> {
    type Error = Mismatch;

    fn next_element_seed<T: DeserializeSeed<'a>>(&mut self, seed: T) -> Result<Option<T::Value>, Mismatch> {
        self.0.next().map(|item| seed.deserialize(Input(item))).transpose()
    }
}

impl<'a> de::MapAccess<'a> for Members<'a> {
    type Error = Mismatch;

    fn next_key_seed<K: DeserializeSeed<'a>>(&mut self, seed: K) -> Result<Option<K::Value>, Mismatch> {
        let Some((name, value)) = self.0.next() else { return Ok(None) };
        self.1 = value;
        seed.deserialize(BorrowedStrDeserializer::new(name)).map(Some)
    }

    fn next_value_seed<V: DeserializeSeed<'a>>(&mut self, seed: V) -> Result<V::Value, Mismatch> {
        seed.deserialize(Input(self.1))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use serde::Deserialize;

    use super::*;

    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
    enum Key {
        A,
    }

    #[derive(Debug, Default, PartialEq, Deserialize)]
    #[serde(default)]
    struct Sample {
        text: Option<String>,
        small: u8,
        signed: i64,
        flag: bool,
        keys: Vec<Key>,
        map: BTreeMap<Key, Sample>,
        any: Value,
    }

    #[test]
    fn it_reads_what_serde_json_reads_except_a_struct_from_an_array() {
        let values =
            ["null", "true", "7", "-7", "256", "1.5", "18446744073709551615", r#""A""#, r#""B""#, r#"["A"]"#];
        for member in ["text", "small", "signed", "flag", "keys", "map", "any", "unknown"] {
            for value in values.into_iter().chain(["[]", "{}", r#"{"A":{"small":1}}"#, r#"{"B":{}}"#]) {
                let text = format!(r#"{{"{member}":{value}}}"#);
                let read = from_value::<Sample>(&text.parse().unwrap());
                assert_eq!(read, serde_json::from_str(&text).ok(), "{text}");
            }
        }
        assert_eq!(from_value::<Sample>(&Value::Array(Vec::new())), None);
    }
}
