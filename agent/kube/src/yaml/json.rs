//! Writes a tree as JSON, and quotes a string for YAML.

use std::fmt::{self, Display, Write};

use serde::ser::Error;
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::{Data, Value};

/// A string in quotes that JSON and YAML both read back unchanged.
pub struct Quoted<'a>(pub &'a str);

impl Display for Quoted<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(out, "\\{c}")?,
                '\n' => out.write_str("\\n")?,
                c if crate::text::is_active(c) => write!(out, "\\u{:04x}", u32::from(c))?,
                c => out.write_char(c)?,
            }
        }
        out.write_char('"')
    }
}

/// Unquoted text that is a JSON number or boolean is written as one, digit for digit.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.data {
            Data::Null => out.serialize_unit(),
            Data::Plain(text) if is_literal(text) => {
                serde_json::from_str::<&RawValue>(text).map_err(S::Error::custom)?.serialize(out)
            }
            Data::Plain(text) | Data::Text(text) => out.serialize_str(text),
            Data::List(items) => out.collect_seq(items),
            Data::Map(members) => out.collect_map(members.iter().map(|(key, value)| (key, value))),
        }
    }
}

/// Whether unquoted text is also JSON as it stands.
fn is_literal(text: &str) -> bool {
    crate::json::is_number(text.as_bytes()) || text == "true" || text == "false"
}

#[cfg(test)]
mod tests {
    use super::Quoted;
    use crate::yaml::parse;

    #[test]
    fn any_text_comes_back_unchanged() {
        for text in ["", "null", "true", "1", "a: b # c", "\"\\\n\t\0\x7f\u{85}\u{2028}\u{feff}é😀", " x "]
        {
            let line = format!("{{{0}: {0}}}", Quoted(text));
            assert_eq!(parse(line.as_bytes()).unwrap().text_at(text), Some(text));
        }
    }

    /// The first release reads state files with this parser.
    #[test]
    fn what_the_json_module_writes_is_read_unchanged() {
        for text in ["", "null", "a: b # c", "\"\\\n\t\0\x1b\x7f\u{85}\u{2028}\u{202e}\u{feff}é😀", " x "]
        {
            let json = crate::json::to_string(&[text]);
            assert_eq!(parse(json.as_bytes()).unwrap().items()[0].text(), Some(text));
        }
    }

    #[test]
    fn json_keeps_its_types() {
        let line = r#"{"a":[1,-2.5e3,true,null,"1",{}],"b":[]}"#;
        assert_eq!(crate::json::to_string(&parse(line.as_bytes()).unwrap()), line);
    }
}
