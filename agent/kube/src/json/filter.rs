//! The streaming filter in front of serde-json-core.
//!
//! It validates all of a reply, bounds its depth, and keeps only the wanted members in a fixed buffer,
//! so a huge object costs no more memory than a small one. What it keeps is JSON that serde-json-core
//! can read: strings are UTF-8, with no escapes but those that are needed.

use embedded_io::Write;
use keylet_core::limits;
use serde::de::DeserializeOwned;

use super::skip::Skip;

/// Which parts of a JSON value the filter keeps. The shape of a list applies to each of its items.
#[derive(Clone, Copy, Debug)]
pub enum Shape<'a> {
    /// The whole value.
    All,
    /// A string, cut to [`limits::MESSAGE_BYTES`].
    ShortText,
    /// These members of an object, each with its own shape.
    Members(&'a [(&'a str, Shape<'a>)]),
    /// The first items of a list, each with this shape. No item is begun once they have taken so many bytes.
    ItemsWithin(u16, &'a Shape<'a>),
}

/// Why a server's JSON reply cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum JsonError {
    #[error("it is not valid JSON")]
    Malformed,
    #[error("its JSON is cut short")]
    Truncated,
    #[error("its JSON is nested more than {} deep", limits::JSON_DEPTH)]
    TooDeep,
    #[error("it is larger than keylet's limit for it")]
    TooLarge,
    #[error("it is not the object that was asked for, or a member is over keylet's limit")]
    Unexpected,
}

/// A streaming JSON validator that copies the wanted parts of one object or list into a fixed buffer.
pub struct Filter<'a> {
    output: &'a mut [u8],
    length: usize,
    open: heapless::Vec<Open<'a>, { limits::JSON_DEPTH }>,
    expect: Expect,
    /// What to keep of the value that is being read; `None` to drop it.
    shape: Option<Shape<'a>>,
    /// The key or literal that is being read; `None` once it is too long.
    word: Option<heapless::Vec<u8, { limits::JSON_KEY_BYTES }>>,
    string: StringState,
    /// Whether what is dropped is skipped, instead of being validated.
    skips: bool,
}

struct Open<'a> {
    closer: u8,
    shape: Option<Shape<'a>>,
    /// The length of the output before it.
    start: usize,
    wrote_child: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Expect {
    Value,
    ValueOrEnd,
    Key,
    KeyOrEnd,
    Colon,
    CommaOrEnd,
    String { is_key: bool },
    Literal,
    Skipped(Skip),
    Nothing,
}

#[derive(Default)]
struct StringState {
    /// The bytes so far of one escape, or of one character.
    partial: heapless::Vec<u8, 6>,
    /// The first half of a surrogate pair.
    high: Option<u16>,
    kept: usize,
}

impl<'a> Filter<'a> {
    /// A filter that writes what `shape` selects to `output`.
    pub fn new(shape: Shape<'a>, output: &'a mut [u8]) -> Self {
        let (open, string) = (heapless::Vec::new(), StringState::default());
        let (expect, shape) = (Expect::Value, Some(shape));
        Self { output, length: 0, open, expect, shape, word: None, string, skips: false }
    }

    /// Sets whether to only look for the end of what is dropped. That is much faster, and accepts any depth.
    pub fn skipping(self, skips: bool) -> Self {
        Self { skips, ..self }
    }

    /// Reads a piece of any size.
    /// Returns how much it took, which is less than all only once the value is complete.
    pub fn feed(&mut self, input: &[u8]) -> Result<usize, JsonError> {
        let mut taken = 0;
        while let Some(byte) = input.get(taken).filter(|_| !self.is_complete()) {
            if let Expect::Skipped(skip) = &mut self.expect {
                let Some(length) = skip.find_end(&input[taken..]) else { return Ok(input.len()) };
                (taken, self.expect) = (taken + length, Expect::CommaOrEnd);
            } else {
                self.take(*byte)?;
                taken += 1;
            }
        }
        Ok(taken)
    }

    /// Whether the whole value has been read.
    pub fn is_complete(&self) -> bool {
        self.expect == Expect::Nothing
    }

    /// Whether nothing but white space has come.
    pub fn is_untouched(&self) -> bool {
        self.length == 0
    }

    /// Returns the JSON that was kept.
    pub fn finish(self) -> Result<&'a [u8], JsonError> {
        if self.is_complete() { Ok(&self.output[..self.length]) } else { Err(JsonError::Truncated) }
    }

    /// Decodes the JSON that was kept.
    pub fn decode<T: DeserializeOwned>(self) -> Result<T, JsonError> {
        decode(self.finish()?)
    }

    fn take(&mut self, byte: u8) -> Result<(), JsonError> {
        let closes = self.open.last().is_some_and(|open| open.closer == byte);
        match (self.expect, byte) {
            (Expect::String { is_key }, _) => return self.take_in_string(byte, is_key),
            (Expect::Literal, b'0'..=b'9' | b'a'..=b'z' | b'E' | b'+' | b'-' | b'.') => {
                self.add_to_word(&[byte])
            }
            (Expect::Literal, _) => return self.end_literal().and_then(|()| self.take(byte)),
            (_, b' ' | b'\t' | b'\r' | b'\n') => {}
            (Expect::ValueOrEnd | Expect::KeyOrEnd | Expect::CommaOrEnd, _) if closes => {
                self.shape = self.open.pop().and_then(|open| open.shape);
                self.keep(&[byte])?;
                self.expect = if self.open.is_empty() { Expect::Nothing } else { Expect::CommaOrEnd };
            }
            (Expect::Value | Expect::ValueOrEnd, _) => return self.begin_value(byte),
            (Expect::Key | Expect::KeyOrEnd, b'"') => {
                self.word = Some(heapless::Vec::new());
                self.expect = Expect::String { is_key: true };
            }
            (Expect::Colon, b':') => self.expect = Expect::Value,
            (Expect::CommaOrEnd, b',') => {
                self.expect = if self.is_in_list() { Expect::Value } else { Expect::Key }
            }
            _ => return Err(JsonError::Malformed),
        }
        Ok(())
    }

    fn begin_value(&mut self, byte: u8) -> Result<(), JsonError> {
        if self.is_in_list() {
            self.shape = self.open.last().and_then(|list| match list.shape {
                Some(Shape::ItemsWithin(bytes, item)) => {
                    (self.length - list.start < usize::from(bytes)).then_some(*item)
                }
                shape => shape,
            });
            self.separate()?;
        }
        self.expect = match byte {
            b'{' | b'[' | b'"' if self.skips && self.shape.is_none() => Expect::Skipped(Skip::after(byte)),
            b'{' | b'[' => {
                let (closer, next) =
                    if byte == b'{' { (b'}', Expect::KeyOrEnd) } else { (b']', Expect::ValueOrEnd) };
                self.open
                    .push(Open { closer, shape: self.shape, start: self.length, wrote_child: false })
                    .map_err(|_| JsonError::TooDeep)?;
                next
            }
            _ if self.open.is_empty() => return Err(JsonError::Malformed),
            b'"' => Expect::String { is_key: false },
            b'-' | b'0'..=b'9' | b't' | b'f' | b'n' => {
                self.word = heapless::Vec::from_slice(&[byte]).ok();
                self.expect = Expect::Literal;
                return Ok(());
            }
            _ => return Err(JsonError::Malformed),
        };
        self.keep(&[byte])
    }

    fn end_literal(&mut self) -> Result<(), JsonError> {
        let word = self.word.take().ok_or(JsonError::TooLarge)?;
        if !matches!(&word[..], b"true" | b"false" | b"null") && !is_number(&word) {
            return Err(JsonError::Malformed);
        }
        self.expect = Expect::CommaOrEnd;
        self.keep(&word)
    }

    fn take_in_string(&mut self, byte: u8, is_key: bool) -> Result<(), JsonError> {
        if self.string.partial.is_empty() && byte == b'"' {
            self.drop_lone_surrogate(is_key)?;
            self.string.kept = 0;
            self.expect = if is_key { Expect::Colon } else { Expect::CommaOrEnd };
            return if is_key { self.end_key() } else { self.keep(b"\"") };
        }
        let is_cut = matches!(self.shape, Some(Shape::ShortText)) && self.string.kept > limits::MESSAGE_BYTES;
        if self.skips && is_cut && !is_key && self.string.partial.is_empty() {
            let mut skip = Skip::after(b'"');
            skip.find_end(&[byte]);
            (self.string, self.expect) = (StringState::default(), Expect::Skipped(skip));
            return self.keep(b"\"");
        }
        self.string.partial.push(byte).map_err(|_| JsonError::Malformed)?;
        let Some(unit) = read_unit(&self.string.partial)? else { return Ok(()) };
        self.string.partial.clear();
        let character = match (self.string.high, unit) {
            (Some(high), 0xdc00..=0xdfff) => {
                self.string.high = None;
                0x10000 + ((u32::from(high) & 0x3ff) << 10) + (unit & 0x3ff)
            }
            _ => {
                self.drop_lone_surrogate(is_key)?;
                if let 0xd800..=0xdbff = unit {
                    self.string.high = Some(unit as u16);
                    return Ok(());
                }
                unit
            }
        };
        self.add_character(char::from_u32(character).unwrap_or(char::REPLACEMENT_CHARACTER), is_key)
    }

    /// Half a pair becomes U+FFFD, as in Go.
    fn drop_lone_surrogate(&mut self, is_key: bool) -> Result<(), JsonError> {
        self.string.high.take().map_or(Ok(()), |_| self.add_character(char::REPLACEMENT_CHARACTER, is_key))
    }

    fn add_character(&mut self, character: char, is_key: bool) -> Result<(), JsonError> {
        let hex = |digit: u8| b"0123456789abcdef"[usize::from(digit & 15)];
        let (mut buffer, low) = ([0; 4], character as u8);
        let bytes: &[u8] = match character {
            '"' | '\\' => &[b'\\', low],
            '\n' => b"\\n",
            '\0'..='\x1f' => &[b'\\', b'u', b'0', b'0', hex(low >> 4), hex(low)],
            _ => character.encode_utf8(&mut buffer).as_bytes(),
        };
        self.string.kept = self.string.kept.saturating_add(character.len_utf8());
        match self.shape {
            _ if is_key => self.add_to_word(bytes),
            Some(Shape::ShortText) if self.string.kept > limits::MESSAGE_BYTES => {}
            _ => self.keep(bytes)?,
        }
        Ok(())
    }

    fn end_key(&mut self) -> Result<(), JsonError> {
        let key = self.word.take();
        self.shape = match (self.open.last().and_then(|object| object.shape), &key) {
            (Some(Shape::Members(members)), Some(key)) => {
                members.iter().find(|(name, _)| name.as_bytes() == &key[..]).map(|(_, shape)| *shape)
            }
            (Some(Shape::All), Some(_)) => Some(Shape::All),
            (Some(Shape::All), None) => return Err(JsonError::TooLarge),
            _ => None,
        };
        self.separate()?;
        [b"\"", key.as_deref().unwrap_or_default(), b"\":"].into_iter().try_for_each(|part| self.keep(part))
    }

    fn add_to_word(&mut self, bytes: &[u8]) {
        self.word.take_if(|word| word.extend_from_slice(bytes).is_err());
    }

    fn is_in_list(&self) -> bool {
        self.open.last().is_some_and(|open| open.closer == b']')
    }

    /// Writes the comma before a child that is kept, unless it is the first.
    fn separate(&mut self) -> Result<(), JsonError> {
        let parent = self.open.last_mut().filter(|_| self.shape.is_some());
        if parent.is_some_and(|parent| std::mem::replace(&mut parent.wrote_child, true)) {
            self.keep(b",")
        } else {
            Ok(())
        }
    }

    fn keep(&mut self, bytes: &[u8]) -> Result<(), JsonError> {
        if self.shape.is_some() {
            (&mut self.output[self.length..]).write_all(bytes).map_err(|_| JsonError::TooLarge)?;
            self.length += bytes.len();
        }
        Ok(())
    }
}

/// Decodes what a [`Filter`] has kept.
pub fn decode<T: DeserializeOwned>(kept: &[u8]) -> Result<T, JsonError> {
    let decoded = serde_json_core::from_slice_escaped(kept, &mut vec![0; kept.len()]);
    decoded.map(|(value, _)| value).map_err(|_| JsonError::Unexpected)
}

/// The character or UTF-16 unit that `bytes` spell; `None` if more must come.
fn read_unit(bytes: &[u8]) -> Result<Option<u32>, JsonError> {
    let unit = match bytes {
        [0..0x20] => None,
        [b'\\'] => return Ok(None),
        [b'\\', b'u', digits @ ..] => {
            let unit =
                digits.iter().try_fold(0, |unit, digit| Some(unit * 16 + char::from(*digit).to_digit(16)?));
            return unit.map(|unit| Some(unit).filter(|_| digits.len() == 4)).ok_or(JsonError::Malformed);
        }
        [b'\\', letter] => {
            b"\"\\/bfnrt".iter().position(|known| known == letter).map(|at| b"\"\\/\x08\x0c\n\r\t"[at].into())
        }
        [ascii @ 0..0x80] => Some(u32::from(*ascii)),
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.chars().next().map(u32::from),
            Err(error) if error.error_len().is_none() => return Ok(None),
            Err(_) => None,
        },
    };
    unit.map(Some).ok_or(JsonError::Malformed)
}

/// Whether `text` is a number by JSON's grammar.
pub fn is_number(text: &[u8]) -> bool {
    fn digits(text: &[u8]) -> Option<&[u8]> {
        let count = text.iter().take_while(|byte| byte.is_ascii_digit()).count();
        (count > 0).then(|| &text[count..])
    }
    let text = text.strip_prefix(b"-").unwrap_or(text);
    let rest = text.strip_prefix(b"0").or_else(|| digits(text));
    let rest = rest.and_then(|rest| rest.strip_prefix(b".").map_or(Some(rest), digits));
    match rest {
        Some([b'e' | b'E', b'+' | b'-', exponent @ ..] | [b'e' | b'E', exponent @ ..]) => {
            digits(exponent) == Some(&[])
        }
        rest => rest == Some(&[]),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filter(shape: Shape, input: &str, capacity: usize) -> Result<String, JsonError> {
        let mut output = vec![0; capacity];
        let mut filter = Filter::new(shape, &mut output);
        input.as_bytes().chunks(1).try_for_each(|byte| filter.feed(byte).map(drop))?;
        Ok(String::from_utf8(filter.finish()?.to_vec()).unwrap())
    }

    #[test]
    fn only_the_wanted_members_take_room() {
        let shape = Shape::Members(&[("a", Shape::Members(&[("b", Shape::All)]))]);
        let input = format!(
            r#"{{"x": "{}", "a": [{{"y": [1], "b": -1.5e3}}, {{}}], "b": 2}}"#,
            "\\u003c".repeat(50_000)
        );
        let kept = r#"{"a":[{"b":-1.5e3},{}]}"#;
        assert_eq!(filter(shape, &input, kept.len()).unwrap(), kept);
        assert_eq!(filter(shape, &input, kept.len() - 1), Err(JsonError::TooLarge));
    }

    #[test]
    fn skipping_keeps_the_same_and_accepts_any_depth() {
        let shape = Shape::Members(&[("a", Shape::ShortText), ("z", Shape::All)]);
        let skipping = |input: &str, piece: usize| {
            let mut output = [0; 4096];
            let mut filter = Filter::new(shape, &mut output).skipping(true);
            input.as_bytes().chunks(piece).for_each(|piece| assert_eq!(filter.feed(piece), Ok(piece.len())));
            String::from_utf8(filter.finish().unwrap().to_vec()).unwrap()
        };
        for unit in ["x", "é", r#"\""#, r"\\", r"\u003c", r"\ud83d\ude00", r"\ud83d", "]}"] {
            for count in [0, 128, 129, 256, 257, 512, 513, 514, 600] {
                let text = unit.repeat(count);
                let input =
                    format!(r#"{{"b":"{text}","a":"{text}","c":[{{"{text}":["{text}"]}},1],"z":[2]}}"#);
                let expected = filter(shape, &input, 4096).unwrap();
                assert_eq!(
                    [skipping(&input, 1), skipping(&input, 999)],
                    [&*expected; 2],
                    "{count} of {unit}"
                );
            }
        }
        assert_eq!(
            skipping(&format!(r#"{{"b":{}{},"z":1}}"#, "[".repeat(9999), "]".repeat(9999)), 7),
            r#"{"z":1}"#
        );
    }

    #[test]
    fn a_long_list_is_cut_between_items() {
        let shape = Shape::Members(&[("a", Shape::ItemsWithin(5, &Shape::All)), ("b", Shape::All)]);
        assert_eq!(filter(shape, r#"{"a":[1,[22],3,[4]],"b":5}"#, 99).unwrap(), r#"{"a":[1,[22]],"b":5}"#);
    }

    #[test]
    fn escapes_are_decoded() {
        let mut output = [0; 64];
        let mut filter = Filter::new(Shape::All, &mut output);
        filter.feed(r#"["a\u003cé\ud83d\ude00\ud83d\"\/\n\t"]"#.as_bytes()).unwrap();
        assert_eq!(filter.decode::<[heapless::String<32>; 1]>().unwrap()[0], "a<é😀\u{fffd}\"/\n\t");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        let kept = filter(Shape::ShortText, &format!(r#"["x{}"]"#, "é".repeat(1000)), 1000).unwrap();
        assert_eq!(kept.len() - 4, limits::MESSAGE_BYTES - 1);
    }

    #[test]
    fn what_is_dropped_is_validated_all_the_same() {
        let nothing = Shape::Members(&[]);
        for value in ["01", "1.", "tru", "[1,]", "{\"a\"}", "\"\\x\"", "\"\n\"", "[1}", "'a'", ""] {
            assert_eq!(
                filter(nothing, &format!("{{\"a\":{value}}}"), 9),
                Err(JsonError::Malformed),
                "{value}"
            );
        }
        let nested = |depth: usize| format!("{{\"a\":{}{}}}", "[".repeat(depth - 1), "]".repeat(depth - 1));
        assert_eq!(filter(nothing, &nested(limits::JSON_DEPTH), 9).unwrap(), "{}");
        assert_eq!(filter(nothing, &nested(limits::JSON_DEPTH + 1), 9), Err(JsonError::TooDeep));
    }
}
