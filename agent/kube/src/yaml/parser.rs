//! Parses YAML into a tree, within limits that hold after aliases are expanded.

use std::cell::Cell;

use base64::Engine;
use keylet_core::limits;
use saphyr_parser::{Event, Parser, ScalarStyle, ScanError, Tag};
use zeroize::Zeroizing;

use super::{Data, Value};
use crate::text::{self, EncodingError};

/// Why a document cannot be parsed.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyntaxError {
    #[error("{0}")]
    Encoding(#[from] EncodingError),
    #[error("line {line}: not valid YAML or JSON: {cause}")]
    Malformed { line: usize, cause: String },
    #[error("line {0}: nested more than {max} deep", max = limits::DOCUMENT_DEPTH)]
    TooDeep(usize),
    #[error("line {0}: with its aliases expanded it is over the limit of {nodes} values or {mib} MiB",
        nodes = limits::DOCUMENT_NODES, mib = limits::DOCUMENT_TEXT_BYTES >> 20)]
    TooLarge(usize),
    #[error("line {0}: one pair of brackets is over the limit of {max} punctuation marks", max = limits::DOCUMENT_LOOKAHEAD)]
    TooLong(usize),
}

/// Reads the first document, as kubectl does. An empty file is null.
pub fn parse(bytes: &[u8]) -> Result<Value, SyntaxError> {
    let mut text = text::decode(bytes)?;
    if let Some(start) =
        text.find(|c: char| !c.is_ascii_whitespace()).filter(|at| text[*at..].starts_with('{'))
    {
        // After this marker the braces of a JSON document cannot be a key, so the parser need not look past them.
        text = Zeroizing::new([&text[..start].replace([' ', '\t'], ""), "--- ", &text[start..]].concat());
    }
    let mut repairs_left = limits::DOCUMENT_REPAIRS.min(limits::FILE_BYTES / text.len().max(1));
    loop {
        let error = match parse_text(&text) {
            Ok(result) => return result,
            Err(error) => error,
        };
        match repaired(&text, &error).filter(|_| repairs_left > 0) {
            Some(next) => (text, repairs_left) = (Zeroizing::new(next), repairs_left - 1),
            None => return Err(explain(&text, &error)),
        }
    }
}

/// The parser's error, or the likelier cause: text copied from a web page often has no-break spaces.
fn explain(text: &str, error: &ScanError) -> SyntaxError {
    let line = error.marker().line();
    match text.split_inclusive('\n').take(line).position(|line| line.contains(":\u{a0}")) {
        Some(index) => malformed(index + 1, "a no-break space (U+00A0) follows a colon"),
        None => malformed(line, error.info()),
    }
}

/// `text` without the cause of `error`, if that is something that kubectl reads although YAML 1.2 forbids it.
fn repaired(text: &str, error: &ScanError) -> Option<String> {
    let line_start =
        text.split_inclusive('\n').take(error.marker().line().saturating_sub(1)).map(str::len).sum();
    let (column, _) = text[line_start..].char_indices().nth(error.marker().col())?;
    let (at, indent) = (line_start + column, " ".repeat(2 * limits::DOCUMENT_DEPTH));
    let replace =
        |from: usize, length: usize, with: &str| Some([&text[..from], with, &text[from + length..]].concat());
    match error.info() {
        // Inside brackets and quotes kubectl ignores indentation, so people put the closing one under its key.
        "invalid indentation" | "invalid indentation in flow construct" => replace(line_start, 0, &indent),
        "invalid indentation in quoted scalar" => {
            let mut line_starts = text[at..].match_indices('\n').map(|(end, _)| at + end + 1);
            replace(line_starts.find(|start| !text[*start..].starts_with(&indent))?, 0, &indent)
        }
        "comments must be separated from other tokens by whitespace" => {
            replace(at + text[at..].find('#')?, 0, " ")
        }
        "while parsing a quoted scalar, found unknown escape character" => {
            let mut rest = text[at..].char_indices();
            loop {
                let (escape, _) = rest.find(|(_, c)| *c == '\\')?;
                if rest.next()?.1 == '\'' {
                    return replace(at + escape, 1, "");
                }
            }
        }
        _ => None,
    }
}

/// The outer error is the parser's, and the inner one is keylet's own.
fn parse_text(text: &str) -> Result<Result<Value, SyntaxError>, ScanError> {
    let (mut builder, lookahead, mut line) = (Builder::default(), Cell::new(0), 1);
    let is_within_limit = || lookahead.get() <= limits::DOCUMENT_LOOKAHEAD;
    let characters = text.chars().take_while(|c| {
        lookahead.set(
            lookahead.get()
                + usize::from(matches!(c, ',' | ':' | '?' | '[' | '{' | '&' | '*' | '!' | '"' | '\'')),
        );
        is_within_limit()
    });
    for event in Parser::new_from_iter(characters) {
        if !is_within_limit() {
            return Ok(Err(SyntaxError::TooLong(line)));
        }
        let (event, span) = event?;
        if event == Event::DocumentEnd {
            break;
        }
        line = span.start.line();
        lookahead.set(0);
        if let Err(error) = builder.take(event, line) {
            return Ok(Err(error));
        }
    }
    Ok(Ok(builder.root))
}

#[derive(Default)]
struct Builder {
    open: Vec<Open>,
    anchors: Vec<(usize, Value)>,
    root: Value,
    nodes: usize,
    text_bytes: usize,
}

struct Open {
    value: Value,
    anchor: usize,
    /// The key whose value is awaited.
    key: Option<Value>,
}

impl Builder {
    fn take(&mut self, event: Event, line: usize) -> Result<(), SyntaxError> {
        match event {
            Event::Scalar(text, style, anchor, tag) => {
                let value = Value { line, data: scalar(text.into_owned(), style, tag.as_deref(), line)? };
                self.charge(&value, self.open.len(), line)?;
                self.finish(value, anchor)
            }
            Event::Alias(anchor) => {
                let found = self.anchors.iter().rfind(|(id, _)| *id == anchor);
                let value = found.ok_or_else(|| malformed(line, "an alias refers to itself"))?.1.clone();
                self.charge(&value, self.open.len(), line)?;
                self.finish(value, 0)
            }
            Event::SequenceStart(anchor, _) => {
                self.begin(Value { line, data: Data::List(Vec::new()) }, anchor)
            }
            Event::MappingStart(anchor, _) => self.begin(Value { line, data: Data::Map(Vec::new()) }, anchor),
            Event::SequenceEnd | Event::MappingEnd => {
                self.open.pop().map_or(Ok(()), |open| self.finish(open.value, open.anchor))
            }
            _ => Ok(()),
        }
    }

    fn begin(&mut self, value: Value, anchor: usize) -> Result<(), SyntaxError> {
        self.charge(&value, self.open.len(), value.line)?;
        self.open.push(Open { value, anchor, key: None });
        Ok(())
    }

    fn finish(&mut self, mut value: Value, anchor: usize) -> Result<(), SyntaxError> {
        if anchor != 0 {
            // Finding an anchor walks the list, so each costs more than its size.
            self.nodes += self.anchors.len() / 64;
            self.charge(&value, 0, value.line)?;
            self.anchors.push((anchor, value.clone()));
        }
        let Some(parent) = self.open.last_mut() else {
            self.root = value;
            return Ok(());
        };
        match (&mut parent.value.data, parent.key.take()) {
            (Data::List(items), _) => items.push(value),
            (Data::Map(members), Some(key)) => match key.data {
                Data::Plain(name) if name == "<<" => merge(members, value)?,
                Data::Plain(name) | Data::Text(name) => {
                    // Messages about a member point at its key.
                    value.line = key.line;
                    members.push((name, value));
                }
                _ => {
                    return Err(malformed(key.line, "a key must be text; put a value with braces in quotes"));
                }
            },
            _ => parent.key = Some(value),
        }
        Ok(())
    }

    /// Counts a node that lies `depth` deep against the limits.
    fn charge(&mut self, value: &Value, depth: usize, line: usize) -> Result<(), SyntaxError> {
        self.nodes += 1;
        self.text_bytes += value.text().map_or(0, str::len);
        if self.nodes > limits::DOCUMENT_NODES || self.text_bytes > limits::DOCUMENT_TEXT_BYTES {
            return Err(SyntaxError::TooLarge(line));
        }
        if depth >= limits::DOCUMENT_DEPTH && matches!(value.data, Data::List(_) | Data::Map(_)) {
            return Err(SyntaxError::TooDeep(line));
        }
        for (key, member) in value.members() {
            self.text_bytes += key.len();
            self.charge(member, depth + 1, line)?;
        }
        value.items().iter().try_for_each(|item| self.charge(item, depth + 1, line))
    }
}

fn scalar(text: String, style: ScalarStyle, tag: Option<&Tag>, line: usize) -> Result<Data, SyntaxError> {
    match tag.filter(|tag| tag.is_yaml_core_schema()).map(|tag| tag.suffix.as_str()) {
        // Python writes bytes so.
        Some("binary") => {
            let bytes = base64::prelude::BASE64_STANDARD.decode(text.replace(char::is_whitespace, "")).ok();
            let text = bytes.map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
            text.map(Data::Text).ok_or_else(|| malformed(line, "a !!binary value must be in base64"))
        }
        Some("null") => Ok(Data::Null),
        Some("str") => Ok(Data::Text(text)),
        _ if style != ScalarStyle::Plain => Ok(Data::Text(text)),
        _ if matches!(text.as_str(), "" | "~" | "null" | "Null" | "NULL") => Ok(Data::Null),
        _ => Ok(Data::Plain(text)),
    }
}

/// `<<`: the members arrive where the key stands, and of several maps the first counts.
fn merge(members: &mut Vec<(String, Value)>, source: Value) -> Result<(), SyntaxError> {
    match source.data {
        Data::Map(more) => members.extend(more),
        Data::List(maps) => maps.into_iter().rev().try_for_each(|map| merge(members, map))?,
        _ => return Err(malformed(source.line, "<< takes a map or a list of maps")),
    }
    Ok(())
}

fn malformed(line: usize, cause: &str) -> SyntaxError {
    SyntaxError::Malformed { line, cause: cause.to_owned() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn anchors_and_merges_are_expanded() {
        let value =
            parse(b"a: &a {x: 1, y: 1}\nb: &b {x: 2, z: 2}\nc:\n  <<: [*a, *b]\n  y: 3\n---\n[").unwrap();
        assert_eq!(["x", "y", "z"].map(|key| value.get("c").get(key).integer()), [Some(1), Some(3), Some(2)]);
    }

    #[test]
    fn depth_is_refused_one_past_the_limit() {
        let nested = |depth| parse(format!("{}{}", "[".repeat(depth), "]".repeat(depth)).as_bytes());
        assert!(nested(limits::DOCUMENT_DEPTH).is_ok());
        assert_eq!(nested(limits::DOCUMENT_DEPTH + 1), Err(SyntaxError::TooDeep(1)));
    }

    #[test]
    fn an_alias_bomb_is_refused() {
        let mut text = String::from("a0: &a0 [x, x]\n");
        for level in 1..40 {
            text += &format!("a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1);
        }
        assert!(matches!(parse(text.as_bytes()), Err(SyntaxError::TooLarge(_))));
    }

    #[test]
    fn a_syntax_error_has_its_line() {
        assert!(matches!(parse(b"a: 1\nb: c: d\n"), Err(SyntaxError::Malformed { line: 2, .. })));
    }

    #[test]
    fn a_no_break_space_is_named_on_its_own_line() {
        let error = parse("a:\u{a0}1\nb: 2\n".as_bytes()).unwrap_err().to_string();
        assert!(error.starts_with("line 1: ") && error.contains("no-break space"), "{error}");
    }
}
