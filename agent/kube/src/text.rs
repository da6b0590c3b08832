//! Decodes text from files, and escapes text for terminals and URLs.

use std::fmt::{self, Display, Write};

use zeroize::Zeroizing;

/// Why a file's bytes are not text.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EncodingError {
    #[error("line {0} is not UTF-8")]
    NotUtf8(usize),
    #[error("it is not valid UTF-16")]
    NotUtf16,
    #[error("it holds zero bytes, as a damaged file does, or one in UTF-16 without a byte-order mark")]
    Zeros,
}

/// Reads UTF-8, or UTF-16 with a byte-order mark, which is what PowerShell's `>` writes.
pub fn decode(bytes: &[u8]) -> Result<Zeroizing<String>, EncodingError> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, []) = bytes.as_chunks() else { return Err(EncodingError::NotUtf16) };
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<String, _>>();
        text.map_err(|_| EncodingError::NotUtf16)
    };
    let text = Zeroizing::new(match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => match str::from_utf8(bytes) {
            Ok(text) => text.trim_start_matches('\u{feff}').to_owned(),
            Err(error) => {
                let lines = bytes.iter().take(error.valid_up_to()).filter(|byte| **byte == b'\n').count();
                return Err(EncodingError::NotUtf8(lines + 1));
            }
        },
    });
    if text.contains('\0') { Err(EncodingError::Zeros) } else { Ok(text) }
}

/// Shows text on one line, with nothing in it that a terminal or a log reader would act on.
pub struct Printable<'a>(pub &'a str);

impl Display for Printable<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        self.0.chars().try_for_each(|c| {
            if is_active(c) { write!(out, "{}", c.escape_default()) } else { out.write_char(c) }
        })
    }
}

/// Whether `c` must be escaped: a control character, a line separator, or a mark that reorders text or that
/// parsers drop.
pub fn is_active(c: char) -> bool {
    c.is_control()
        || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}' | '\u{feff}' | '\u{fffe}' | '\u{ffff}')
}

/// `text` with `***` in place of anything shaped like a token or a URL's password, whatever it is stuck to.
pub fn hide_secrets(text: &str) -> String {
    let (mut shown, mut at) = (String::new(), 0);
    while let Some(c) = text[at..].chars().next() {
        let length = secret_length(&text.as_bytes()[..at], &text.as_bytes()[at..]);
        if length == 0 {
            shown.push(c)
        } else {
            shown += "***"
        }
        at += length.max(c.len_utf8());
    }
    shown
}

/// The length of the secret at the start of `rest`, or 0. It is of ASCII alone, or ends before an `@`.
fn secret_length(before: &[u8], rest: &[u8]) -> usize {
    let run = |also: &[u8]| {
        rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || also.contains(byte)).count()
    };
    match before {
        // The second half of a bootstrap token. A longer label without a digit is part of a host name.
        [.., a, b, c, d, e, f, b'.']
            if [a, b, c, d, e, f].iter().all(|byte| byte.is_ascii_alphanumeric()) =>
        {
            let length = run(b"");
            let is_secret = length == 16 || (length > 16 && rest[..length].iter().any(u8::is_ascii_digit));
            if is_secret { length } else { 0 }
        }
        // A JWT, and what follows the hash in a k3s token.
        [.., b'e', b'y', b'J'] if run(b"-_.") >= 20 => run(b"-_."),
        [.., b':', b':'] if before.len() >= 69 && before[before.len() - 69..].starts_with(b"K10") => {
            run(b"-_.:")
        }
        [.., b':', b'/', b'/'] => {
            let authority =
                rest.split(|byte| *byte == b'/' || byte.is_ascii_whitespace()).next().unwrap_or_default();
            authority.iter().rposition(|byte| *byte == b'@').unwrap_or(0)
        }
        _ => 0,
    }
}

/// `bytes` as lower-case hex digits.
pub fn hex(bytes: &[u8]) -> String {
    bytes
        .iter()
        .flat_map(|byte| [byte >> 4, byte & 15])
        .filter_map(|digit| char::from_digit(digit.into(), 16))
        .collect()
}

/// Undoes `%XX`. `None` for a broken escape.
pub fn percent_decode(text: &str) -> Option<Vec<u8>> {
    let mut bytes = text.bytes();
    let mut decoded = Vec::new();
    while let Some(byte) = bytes.next() {
        let mut digit = || char::from(bytes.next()?).to_digit(16);
        decoded.push(if byte == b'%' { (digit()? * 16 + digit()?) as u8 } else { byte });
    }
    Some(decoded)
}

/// Makes text safe as one segment of a URL's path, or as a value in its query.
pub fn percent_encode(text: &str) -> String {
    let keep = |byte: u8| byte.is_ascii_alphanumeric() || b"-._~".contains(&byte);
    text.bytes()
        .map(|byte| if keep(byte) { char::from(byte).to_string() } else { format!("%{byte:02X}") })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_hidden_whatever_they_are_stuck_to() {
        let k3s = format!("K10{}::", "a".repeat(64));
        for (text, shown) in [
            ("'abcdef.0123456789abcdef'", "'abcdef.***'"),
            ("--tokenabcdef.abcdefghijklmnop--v", "--tokenabcdef.***--v"),
            ("abcdef.0123456789abcdef10.0.0.1:6443", "abcdef.***.0.0.1:6443"),
            ("x=eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiJhIn0.c2ln-_ é", "x=eyJ*** é"),
            (&format!("{k3s}server:secret'"), &format!("{k3s}***'")),
            ("http://me:pä@ss@proxy:3128/a@b", "http://***@proxy:3128/a@b"),
        ] {
            assert_eq!(hide_secrets(text), shown);
        }
        for text in ["server.averylongcompanyname.test", "https://[2001:db8::1]:6443/a@b", "abcdef.0123"] {
            assert_eq!(hide_secrets(text), text);
        }
    }

    #[test]
    fn every_usual_encoding_gives_the_same_text() {
        for bytes in [&b"a\xc3\xa9"[..], b"\xef\xbb\xbfa\xc3\xa9", b"\xff\xfea\0\xe9\0", b"\xfe\xff\0a\0\xe9"]
        {
            assert_eq!(*decode(bytes).unwrap(), "aé");
        }
        assert_eq!(decode(b"a\n\xe9"), Err(EncodingError::NotUtf8(2)));
        assert_eq!(decode(&[0; 8]), Err(EncodingError::Zeros));
    }

    #[test]
    fn a_server_cannot_drive_the_terminal_or_forge_a_log_line() {
        assert_eq!(Printable("é\x1b[2J\n<0>\u{202e}").to_string(), "é\\u{1b}[2J\\n<0>\\u{202e}");
    }

    #[test]
    fn percent_escapes_round_trip() {
        assert_eq!(percent_encode("a/b é"), "a%2Fb%20%C3%A9");
        assert_eq!(percent_decode("a%2fb%20%C3%A9").unwrap(), "a/b é".as_bytes());
        assert_eq!(percent_decode("%2"), None);
    }
}
