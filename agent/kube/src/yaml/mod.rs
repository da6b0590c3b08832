//! A tree for the YAML that people write: kubeconfigs and configuration. YAML includes JSON.

mod block;
mod json;
mod parser;

pub use json::Quoted;
pub use parser::{SyntaxError, parse};

/// A value in a YAML document, with its line for use in error messages.
#[derive(Clone, PartialEq, Eq, Default)]
pub struct Value {
    /// The line where it starts; zero for a value that is absent.
    pub line: usize,
    pub data: Data,
}

/// The content of a [`Value`].
#[derive(Clone, PartialEq, Eq, Default)]
pub enum Data {
    #[default]
    Null,
    /// An unquoted scalar, which may stand for a number or a boolean.
    Plain(String),
    /// A scalar that can only be a string, such as a quoted one.
    Text(String),
    List(Vec<Value>),
    /// In order of appearance. Of a repeated key the last counts.
    Map(Vec<(String, Value)>),
}

static NULL: Value = Value { line: 0, data: Data::Null };

impl Value {
    pub fn is_null(&self) -> bool {
        self.data == Data::Null
    }

    /// The member `key`; null if there is none.
    pub fn get(&self, key: &str) -> &Value {
        self.members().iter().rfind(|(name, _)| name == key).map_or(&NULL, |(_, value)| value)
    }

    pub fn members(&self) -> &[(String, Value)] {
        if let Data::Map(members) = &self.data { members } else { &[] }
    }

    pub fn items(&self) -> &[Value] {
        if let Data::List(items) = &self.data { items } else { &[] }
    }

    pub fn text(&self) -> Option<&str> {
        if let Data::Plain(text) | Data::Text(text) = &self.data { Some(text) } else { None }
    }

    pub fn text_at(&self, key: &str) -> Option<&str> {
        self.get(key).text()
    }

    pub fn integer(&self) -> Option<i64> {
        self.text()?.trim().parse().ok()
    }

    /// Reads a boolean in any spelling of YAML 1.1, as kubectl does.
    pub fn boolean(&self) -> Option<bool> {
        match self.text()?.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "y" | "on" => Some(true),
            "false" | "no" | "n" | "off" => Some(false),
            _ => None,
        }
    }
}

/// Shows no content, since a document may hold a token.
impl std::fmt::Debug for Value {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(out, "<value at line {}>", self.line)
    }
}
