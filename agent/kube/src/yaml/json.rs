//! Writing a tree as JSON.

use std::fmt::{self, Display, Write};

use serde::{Serialize, Serializer};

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

/// Unquoted text that is a JSON number or boolean is written as one.
impl Serialize for Value {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.data {
            Data::Null => out.serialize_unit(),
            Data::Plain(text) => match (text.parse::<bool>(), text.parse::<serde_json::Number>()) {
                (Ok(value), _) => out.serialize_bool(value),
                (_, Ok(number)) => number.serialize(out),
                _ => out.serialize_str(text),
            },
            Data::Text(text) => out.serialize_str(text),
            Data::List(items) => out.collect_seq(items),
            Data::Map(members) => out.collect_map(members.iter().map(|(key, value)| (key, value))),
        }
    }
}

impl Value {
    /// On one line, with a line break at its end.
    pub fn to_line(&self) -> String {
        format!("{}\n", Json { node: self, indent: None })
    }

    pub fn to_indented(&self) -> String {
        format!("{}\n", Json { node: self, indent: Some(0) })
    }
}

struct Json<'a> {
    node: &'a Value,
    indent: Option<usize>,
}

impl Display for Json<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.node.data {
            Data::Null => out.write_str("null"),
            Data::Plain(text) if is_literal(text) => out.write_str(text),
            Data::Plain(text) | Data::Text(text) => Quoted(text).fmt(out),
            Data::List(items) => self.group(out, ['[', ']'], &mut items.iter().map(|item| (None, item))),
            Data::Map(members) => {
                self.group(out, ['{', '}'], &mut members.iter().map(|(key, node)| (Some(key.as_str()), node)))
            }
        }
    }
}

impl Json<'_> {
    fn group(
        &self,
        out: &mut fmt::Formatter,
        [open, close]: [char; 2],
        children: &mut dyn Iterator<Item = (Option<&str>, &Value)>,
    ) -> fmt::Result {
        let new_line = |out: &mut fmt::Formatter, indent| match indent {
            Some(width) => write!(out, "\n{:width$}", ""),
            None => Ok(()),
        };
        let (indent, mut first) = (self.indent.map(|width| width + 2), true);
        out.write_char(open)?;
        for (key, node) in children {
            if !std::mem::take(&mut first) {
                out.write_char(',')?;
            }
            new_line(out, indent)?;
            if let Some(key) = key {
                write!(out, "{}: ", Quoted(key))?;
            }
            Json { node, indent }.fmt(out)?;
        }
        new_line(out, self.indent.filter(|_| !first))?;
        out.write_char(close)
    }
}

/// Whether unquoted text is also JSON as it stands.
fn is_literal(text: &str) -> bool {
    crate::json::is_number(text.as_bytes()) || text == "true" || text == "false"
}

#[cfg(test)]
mod tests {
    use crate::yaml::Value;
    use crate::yaml::parse;

    #[test]
    fn any_text_comes_back_unchanged() {
        for text in ["", "null", "true", "1", "a: b # c", "\"\\\n\t\0\x7f\u{85}\u{2028}\u{feff}é😀", " x "]
        {
            let line = Value::map([(text, text.into())]).to_line();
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
        let line = "{\"a\": [1,-2.5e3,true,null,\"1\",{}],\"b\": []}\n";
        assert_eq!(parse(line.as_bytes()).unwrap().to_line(), line);
        assert_eq!(
            crate::json::to_string(&parse(line.as_bytes()).unwrap()),
            r#"{"a":[1,-2500.0,true,null,"1",{}],"b":[]}"#
        );
    }
}
