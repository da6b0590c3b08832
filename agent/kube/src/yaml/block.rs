//! Writing a document in block style, as kubectl prints one.

use super::{Data, Quoted, Value};

impl Value {
    /// The value as a YAML document.
    pub fn to_document(&self) -> String {
        let mut out = String::new();
        self.write(&mut out, "");
        out
    }

    /// Writes the value from the current column, which is as wide as `indent`.
    fn write(&self, out: &mut String, indent: &str) {
        let (deeper, mut lead) = (format!("{indent}  "), "");
        match &self.data {
            Data::List(items) if !items.is_empty() => {
                for item in items {
                    out.extend([std::mem::replace(&mut lead, indent), "- "]);
                    item.write(out, &deeper);
                }
            }
            Data::Map(members) if !members.is_empty() => {
                for (key, value) in members {
                    out.extend([std::mem::replace(&mut lead, indent), &string(key), ":"]);
                    let inner = if value.members().is_empty() { indent } else { &deeper };
                    let is_block = !value.members().is_empty() || !value.items().is_empty();
                    out.extend(if is_block { ["\n", inner] } else { [" ", ""] });
                    value.write(out, inner);
                }
            }
            Data::List(_) => *out += "[]\n",
            Data::Map(_) => *out += "{}\n",
            Data::Null => *out += "null\n",
            Data::Plain(text) => out.extend([text, "\n"]),
            Data::Text(text) => out.extend([&string(text), "\n"]),
        }
    }
}

/// `text` bare if every YAML reader takes that for the same string, and quoted otherwise.
fn string(text: &str) -> String {
    const KEYWORDS: [&str; 9] = ["y", "n", "yes", "no", "on", "off", "true", "false", "null"];
    let is_bare = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && !text.ends_with(':')
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"./:_-".contains(&byte))
        && !KEYWORDS.iter().any(|word| text.eq_ignore_ascii_case(word));
    if is_bare { text.to_owned() } else { Quoted(text).to_string() }
}

#[cfg(test)]
mod tests {
    use crate::json;
    use crate::yaml::parse;

    #[test]
    fn a_document_is_in_block_style_and_reads_back() {
        let source = r#"{"a":{"b":[{"c":1,"d":["x:y","No","1","p: q\n#"]},[true]],"e":{}},"on":[],"f":""}"#;
        let document = parse(source.as_bytes()).unwrap().to_document();
        let expected = "a:\n  b:\n  - c: 1\n    d:\n    - x:y\n    - \"No\"\n    - \"1\"\n    - \"p: q\\n#\"\n  - - true\n  \
                        e: {}\n\"on\": []\nf: \"\"\n";
        assert_eq!(document, expected);
        assert_eq!(json::to_string(&parse(document.as_bytes()).unwrap()), source);
    }
}
