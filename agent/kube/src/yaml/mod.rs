//! A tree for the small local documents: kubeconfigs, configuration, state and messages.
//!
//! It is read from YAML, which includes JSON, and written as JSON. It keeps members that keylet does
//! not know, so what a newer version stored survives. Of a server's reply, only what the
//! JSON filter has kept comes through here.

mod json;
mod parser;

pub use json::Quoted;
pub use parser::{SyntaxError, parse};

#[derive(Clone, PartialEq, Eq, Default)]
pub struct Value {
    /// Where it was read; zero for a node that was built.
    pub line: usize,
    pub value: Data,
}

#[derive(Clone, PartialEq, Eq, Default)]
pub enum Data {
    #[default]
    Null,
    /// Unquoted, so it may stand for a number or a boolean.
    Plain(String),
    Text(String),
    List(Vec<Value>),
    /// In order of appearance. Of a repeated key the last counts.
    Map(Vec<(String, Value)>),
}

static NULL: Value = Value { line: 0, value: Data::Null };

impl Value {
    pub fn map<const N: usize>(members: [(&str, Value); N]) -> Self {
        Data::Map(members.into_iter().map(|(key, node)| (key.to_owned(), node)).collect()).into()
    }

    pub fn is_null(&self) -> bool {
        self.value == Data::Null
    }

    /// The member `key`; null if there is none.
    pub fn get(&self, key: &str) -> &Value {
        self.members().iter().rfind(|(name, _)| name == key).map_or(&NULL, |(_, node)| node)
    }

    pub fn members(&self) -> &[(String, Value)] {
        if let Data::Map(members) = &self.value { members } else { &[] }
    }

    pub fn items(&self) -> &[Value] {
        if let Data::List(items) = &self.value { items } else { &[] }
    }

    pub fn text(&self) -> Option<&str> {
        if let Data::Plain(text) | Data::Text(text) = &self.value { Some(text) } else { None }
    }

    pub fn text_at(&self, key: &str) -> Option<&str> {
        self.get(key).text()
    }

    pub fn integer(&self) -> Option<i64> {
        self.text()?.trim().parse().ok()
    }

    /// With the spellings of YAML 1.1, which kubectl reads.
    pub fn boolean(&self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        }
    }

    /// Sets a member in its place, or removes it if `node` is null. Anything but a map becomes one.
    pub fn set(&mut self, key: &str, node: Value) {
        let mut members =
            if let Data::Map(members) = std::mem::take(&mut self.value) { members } else { Vec::new() };
        let place = members.iter().position(|(name, _)| name == key).unwrap_or(members.len());
        members.retain(|(name, _)| name != key);
        if !node.is_null() {
            members.insert(place, (key.to_owned(), node));
        }
        self.value = Data::Map(members);
    }
}

/// A document may hold a token.
impl std::fmt::Debug for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "<value at line {}>", self.line)
    }
}

impl From<Data> for Value {
    fn from(value: Data) -> Self {
        Self { line: 0, value }
    }
}

impl From<&str> for Value {
    fn from(text: &str) -> Self {
        text.to_owned().into()
    }
}

impl From<String> for Value {
    fn from(text: String) -> Self {
        Data::Text(text).into()
    }
}

impl From<i64> for Value {
    fn from(number: i64) -> Self {
        Data::Plain(number.to_string()).into()
    }
}

impl From<bool> for Value {
    fn from(truth: bool) -> Self {
        Data::Plain(truth.to_string()).into()
    }
}

impl<T: Into<Value>> From<Option<T>> for Value {
    fn from(value: Option<T>) -> Self {
        value.map(T::into).unwrap_or_default()
    }
}

impl FromIterator<Value> for Value {
    fn from_iter<I: IntoIterator<Item = Value>>(items: I) -> Self {
        Data::List(items.into_iter().collect()).into()
    }
}
