//! Readers for `#[serde(deserialize_with)]` that take a member of the wrong type as absent.
//!
//! They are for JSON that a box or a token issuer wrote, where one bad member must not hide the others.
//! They work with [`from_bytes`](super::from_bytes), but not with serde-json-core.

use std::fmt;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};

/// Reads a string. An integer or a boolean is read as its text.
pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    Member::deserialize(input).map(Member::into_text)
}

/// Reads an integer, or a string that holds one.
pub fn integer<'de, D: Deserializer<'de>>(input: D) -> Result<Option<i64>, D::Error> {
    Ok(text(input)?.and_then(|text| text.trim().parse().ok()))
}

/// Reads a list of strings. Anything else is an empty list.
pub fn texts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    Ok(if let Member::Texts(texts) = Member::deserialize(input)? { texts } else { Vec::new() })
}

enum Member {
    Text(String),
    Texts(Vec<String>),
    Other,
}

impl Member {
    fn into_text(self) -> Option<String> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }
}

impl<'de> Deserialize<'de> for Member {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(MemberVisitor)
    }
}

struct MemberVisitor;

impl<'de> Visitor<'de> for MemberVisitor {
    type Value = Member;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("any value")
    }

    fn visit_str<E>(self, text: &str) -> Result<Member, E> {
        Ok(Member::Text(text.to_owned()))
    }

    fn visit_bool<E>(self, value: bool) -> Result<Member, E> {
        Ok(Member::Text(value.to_string()))
    }

    fn visit_i64<E>(self, number: i64) -> Result<Member, E> {
        Ok(Member::Text(number.to_string()))
    }

    fn visit_u64<E>(self, number: u64) -> Result<Member, E> {
        Ok(Member::Text(number.to_string()))
    }

    fn visit_f64<E>(self, _: f64) -> Result<Member, E> {
        Ok(Member::Other)
    }

    fn visit_unit<E>(self) -> Result<Member, E> {
        Ok(Member::Other)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Member, A::Error> {
        let mut texts = Vec::new();
        while let Some(item) = items.next_element::<Member>()? {
            texts.push(item.into_text());
        }
        Ok(texts.into_iter().collect::<Option<_>>().map_or(Member::Other, Member::Texts))
    }

    fn visit_map<A: MapAccess<'de>>(self, members: A) -> Result<Member, A::Error> {
        IgnoredAny.visit_map(members).map(|_| Member::Other)
    }
}
