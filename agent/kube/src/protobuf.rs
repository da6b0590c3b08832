//! A streaming reader for Kubernetes' protobuf encoding, which keeps a few string fields in bounded memory.
//!
//! A reply is the four bytes `k8s\0` and a `runtime.Unknown` message, whose `raw` field holds the object.

use keylet_core::limits;

const MAGIC: &[u8] = b"k8s\0";
/// The number of `raw` in `runtime.Unknown`.
const RAW: u64 = 2;

/// The wire types. The two for groups are not used by Kubernetes.
const VARINT: u64 = 0;
const FIXED_64: u64 = 1;
const LENGTH_DELIMITED: u64 = 2;
const FIXED_32: u64 = 5;

/// The field numbers that lead from the object to one of its fields.
pub type FieldPath = [u64];

/// The input is not a whole Kubernetes object in protobuf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProtobufError;

/// Reads one object from pieces of any size, and skips all but the wanted fields.
pub struct Decoder {
    wanted: &'static [&'static FieldPath],
    state: State,
    /// How many bytes have been read.
    position: u64,
    /// The number of each field that is being read, outermost first, starting with [`RAW`].
    path: Vec<u64>,
    /// The position at which each of those fields ends.
    ends: Vec<u64>,
    /// The wanted string that is being read.
    text: Vec<u8>,
    has_object: bool,
    /// Whether a long string is reported in pieces, and not cut.
    in_pieces: bool,
}

/// What the next byte is part of.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Magic,
    Tag(Varint),
    Length { field: u64, length: Varint },
    SkippedVarint(Varint),
    SkippedBytes { end: u64 },
    WantedString,
}

/// The part of a variable-length integer that has been read.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
struct Varint {
    value: u64,
    bits: u32,
}

const BETWEEN_FIELDS: State = State::Tag(Varint { value: 0, bits: 0 });

impl Decoder {
    /// A decoder that reports the string fields at the paths `wanted`.
    pub fn new(wanted: &'static [&'static FieldPath]) -> Self {
        let (path, ends, text) = Default::default();
        Self {
            wanted,
            state: State::Magic,
            position: 0,
            path,
            ends,
            text,
            has_object: false,
            in_pieces: false,
        }
    }

    /// Has every string reported whole, in as many pieces of [`limits::MESSAGE_BYTES`] as that takes.
    pub fn in_pieces(self) -> Self {
        Self { in_pieces: true, ..self }
    }

    /// Reads the next piece of the input.
    ///
    /// `on_field` is called at the end of each wanted string, with its first [`limits::MESSAGE_BYTES`] bytes.
    /// It is also called, with no bytes, at the end of each message on the way to one.
    pub fn feed(
        &mut self,
        input: &[u8],
        on_field: &mut dyn FnMut(&FieldPath, &[u8]),
    ) -> Result<(), ProtobufError> {
        for byte in input {
            if self.in_pieces && self.text.len() == limits::MESSAGE_BYTES {
                on_field(self.path_in_object(), &self.text);
                self.text.clear();
            }
            self.state = self.next_state(*byte)?;
            while self.ends.last() == Some(&self.position) {
                if ![State::WantedString, BETWEEN_FIELDS].contains(&self.state) {
                    return Err(ProtobufError);
                }
                on_field(self.path_in_object(), &self.text);
                self.text.clear();
                self.path.pop();
                self.ends.pop();
                self.state = BETWEEN_FIELDS;
            }
        }
        Ok(())
    }

    /// Checks that the input held an object, and did not end inside a field.
    pub fn finish(self) -> Result<(), ProtobufError> {
        let is_whole = self.has_object && self.path.is_empty() && self.state == BETWEEN_FIELDS;
        is_whole.then_some(()).ok_or(ProtobufError)
    }

    fn next_state(&mut self, byte: u8) -> Result<State, ProtobufError> {
        let index = self.position as usize;
        self.position += 1;
        Ok(match self.state {
            State::Magic if MAGIC.get(index) != Some(&byte) => return Err(ProtobufError),
            State::Magic if index + 1 < MAGIC.len() => State::Magic,
            State::Magic => BETWEEN_FIELDS,
            State::Tag(mut tag) => match tag.push(byte)? {
                Some(tag) => self.after_tag(tag)?,
                None => State::Tag(tag),
            },
            State::Length { field, mut length } => match length.push(byte)? {
                Some(length) => self.after_length(field, length)?,
                None => State::Length { field, length },
            },
            State::SkippedVarint(mut number) => match number.push(byte)? {
                Some(_) => BETWEEN_FIELDS,
                None => State::SkippedVarint(number),
            },
            State::SkippedBytes { end } => self.skip_to(end),
            State::WantedString => {
                if self.text.len() < limits::MESSAGE_BYTES {
                    self.text.push(byte);
                }
                State::WantedString
            }
        })
    }

    fn after_tag(&self, tag: u64) -> Result<State, ProtobufError> {
        match (tag >> 3, tag & 7) {
            (0, _) => Err(ProtobufError),
            (_, VARINT) => Ok(State::SkippedVarint(Varint::default())),
            (_, FIXED_32) => Ok(self.skip_to(self.end_after(4)?)),
            (_, FIXED_64) => Ok(self.skip_to(self.end_after(8)?)),
            (field, LENGTH_DELIMITED) => Ok(State::Length { field, length: Varint::default() }),
            _ => Err(ProtobufError),
        }
    }

    /// Enters the field if it is wanted or holds a wanted one, so no input can nest deeper than those.
    fn after_length(&mut self, field: u64, length: u64) -> Result<State, ProtobufError> {
        let end = self.end_after(length)?;
        self.path.push(field);
        let path = self.path_in_object();
        if self.path.first() != Some(&RAW) || !self.wanted.iter().any(|wanted| wanted.starts_with(path)) {
            self.path.pop();
            return Ok(self.skip_to(end));
        }
        let state = if self.wanted.contains(&path) { State::WantedString } else { BETWEEN_FIELDS };
        self.ends.push(end);
        self.has_object = true;
        Ok(state)
    }

    /// The position `length` bytes on, which must be within the enclosing message.
    fn end_after(&self, length: u64) -> Result<u64, ProtobufError> {
        let limit = self.ends.last().copied().unwrap_or(u64::MAX);
        self.position.checked_add(length).filter(|end| *end <= limit).ok_or(ProtobufError)
    }

    fn skip_to(&self, end: u64) -> State {
        if end == self.position { BETWEEN_FIELDS } else { State::SkippedBytes { end } }
    }

    fn path_in_object(&self) -> &FieldPath {
        self.path.get(1..).unwrap_or_default()
    }
}

impl Varint {
    /// Adds a byte, and returns the value if that was the last one.
    fn push(&mut self, byte: u8) -> Result<Option<u64>, ProtobufError> {
        let low = u64::from(byte & 0x7f);
        self.value |=
            low.checked_shl(self.bits).filter(|part| part >> self.bits == low).ok_or(ProtobufError)?;
        self.bits += 7;
        Ok((byte < 0x80).then_some(self.value))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The strings in field 2 of field 1.
    fn decode(input: &[u8]) -> Result<Vec<Vec<u8>>, ProtobufError> {
        let (mut decoder, mut found) = (Decoder::new(&[&[1, 2]]), Vec::new());
        decoder.feed(input, &mut |path, text| found.extend((path == [1, 2]).then(|| text.to_vec())))?;
        decoder.finish().map(|()| found)
    }

    fn decode_object(object: &[u8]) -> Result<Vec<Vec<u8>>, ProtobufError> {
        decode(&[b"k8s\0\x12", &[object.len() as u8][..], object].concat())
    }

    #[test]
    fn only_the_wanted_field_is_reported() {
        type Bytes = &'static [u8];
        let cases: [(&str, Bytes, &[Bytes]); 7] = [
            ("an empty object", b"", &[]),
            ("one string", b"\x0a\x03\x12\x01a", &[b"a"]),
            ("an empty string, repeated", b"\x0a\x05\x12\x00\x12\x01b", &[b"", b"b"]),
            ("the same number in another message", b"\x1a\x03\x12\x01a", &[]),
            ("the same number as an integer", b"\x0a\x02\x10\x01", &[]),
            ("after each wire type", b"\x10\xff\x01\x1d1234\x2112345678\x2a\x00\x0a\x03\x12\x01a", &[b"a"]),
            (
                "after a negative integer",
                b"\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01\x0a\x03\x12\x01a",
                &[b"a"],
            ),
        ];
        for (name, object, expected) in cases {
            assert_eq!(decode_object(object).expect(name), expected, "{name}");
        }
    }

    #[test]
    fn malformed_input_is_an_error() {
        let objects: [(&str, &[u8]); 7] = [
            ("a string longer than its message", b"\x0a\x03\x12\x02ab"),
            ("a message that ends in a tag", b"\x0a\x01\x12\x01a"),
            ("a fixed integer longer than its message", b"\x0a\x02\x1d1234"),
            ("field zero", b"\x00\x00"),
            ("a group", b"\x0b\x0c"),
            ("an integer over 64 bits", b"\x10\xff\xff\xff\xff\xff\xff\xff\xff\xff\x02"),
            ("an integer of eleven bytes", b"\x10\x80\x80\x80\x80\x80\x80\x80\x80\x80\x80\x00"),
        ];
        for (name, object) in objects {
            assert_eq!(decode_object(object), Err(ProtobufError), "{name}");
        }
        let endless = b"k8s\0\x12\xff\xff\xff\xff\xff\xff\xff\xff\xff\x01";
        for input in [&b"{}"[..], b"k8s\x01\x12\x00", b"k8s\0\x0a\x00", endless] {
            assert_eq!(decode(input), Err(ProtobufError), "{input:?}");
        }
    }

    #[test]
    fn a_long_string_is_cut() {
        // 16384 bytes, with the four bytes of a tag and a length added at each level.
        let input = [&b"k8s\0\x12\x88\x80\x01\x0a\x84\x80\x01\x12\x80\x80\x01"[..], &[b'x'; 16384]].concat();
        assert_eq!(decode(&input).unwrap(), [[b'x'; limits::MESSAGE_BYTES]]);
    }
}
