//! HTTP/1.1 framing over any byte stream, through one fixed buffer.

use embedded_io_async::Read;
use keylet_core::limits;

/// Why an HTTP message could not be read.
#[derive(Debug, thiserror::Error)]
pub enum HttpError {
    #[error("{0}")]
    Io(std::io::Error),
    /// Before the first byte of a message, which is how an idle connection ends.
    #[error("the connection was closed")]
    Closed,
    #[error("the connection ended in the middle of a message")]
    Truncated,
    #[error("its header is over the limit of {} KiB or {} lines", limits::HTTP_BUFFER_BYTES / 1024, limits::HTTP_HEADERS)]
    HeadTooLarge,
    #[error("it is not valid HTTP/1.1: {0}")]
    Malformed(&'static str),
}

/// A message's start line and header. `Start` is [`RequestLine`] or [`StatusLine`].
#[derive(Debug)]
pub struct Head<Start> {
    pub start: Start,
    pub fields: Fields,
    pub is_http_10: bool,
}

/// The first line of a request.
#[derive(Debug)]
pub struct RequestLine {
    pub method: String,
    pub target: String,
}

/// The first line of a response.
#[derive(Debug)]
pub struct StatusLine {
    pub code: u16,
    pub reason: String,
}

/// Header fields. Neither names nor values hold a line break.
pub struct Fields(Vec<(String, Vec<u8>)>);

/// How the end of a message's body is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Length(u64),
    Chunked,
    UntilClose,
}

/// Reads HTTP/1.1 messages from `stream`, through one fixed buffer.
pub struct Reader<R> {
    pub stream: R,
    buffer: Box<[u8]>,
    /// The unread part of `buffer`.
    start: usize,
    end: usize,
    body: Body,
}

/// What is left of the body that is being read.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Body {
    Done,
    Length(u64),
    UntilClose,
    ChunkSize,
    Chunk(u64),
    ChunkEnd,
    Trailer { room: usize },
}

impl<R: Read<Error: Into<std::io::Error>>> Reader<R> {
    pub fn new(stream: R) -> Self {
        Self { stream, buffer: vec![0; limits::HTTP_BUFFER_BYTES].into(), start: 0, end: 0, body: Body::Done }
    }

    pub async fn request(&mut self) -> Result<Head<RequestLine>, HttpError> {
        self.head(|bytes, slots| {
            let mut parsed = httparse::Request::new(slots);
            let httparse::Status::Complete(length) = parsed.parse(bytes)? else { return Ok(None) };
            let [method, target] =
                [parsed.method, parsed.path].map(|part| part.unwrap_or_default().to_owned());
            Ok(Some((Head::new(RequestLine { method, target }, parsed.version, parsed.headers), length)))
        })
        .await
    }

    /// The next reply, past any interim ones but `101 Switching Protocols`.
    pub async fn response(&mut self) -> Result<Head<StatusLine>, HttpError> {
        const INTERIM_REPLIES: usize = 8;
        for _ in 0..=INTERIM_REPLIES {
            let head = self.head(|bytes, slots| {
                let mut parsed = httparse::Response::new(slots);
                let httparse::Status::Complete(length) = parsed.parse(bytes)? else { return Ok(None) };
                let start = StatusLine {
                    code: parsed.code.unwrap_or(0),
                    reason: parsed.reason.unwrap_or("").to_owned(),
                };
                Ok(Some((Head::new(start, parsed.version, parsed.headers), length)))
            });
            match head.await? {
                head if head.start.code == 101 || head.start.code >= 200 => return Ok(head),
                _ => {}
            }
        }
        Err(HttpError::Malformed("it sends interim replies without end"))
    }

    /// Starts on the body of the message whose head was just read.
    pub fn begin_body(&mut self, framing: Framing) {
        self.body = match framing {
            Framing::Length(0) => Body::Done,
            Framing::Length(length) => Body::Length(length),
            Framing::Chunked => Body::ChunkSize,
            Framing::UntilClose => Body::UntilClose,
        };
    }

    /// The next piece of the body, empty at its end. It stays until [`Reader::consume`] is called.
    ///
    /// Dropping the future loses nothing.
    pub async fn body(&mut self) -> Result<&[u8], HttpError> {
        loop {
            let waiting = self.end - self.start;
            let body = self.body;
            match body {
                Body::Done => return Ok(&[]),
                Body::Length(left) | Body::Chunk(left) if waiting > 0 => {
                    return Ok(
                        &self.waiting()[..usize::try_from(left).map_or(waiting, |left| left.min(waiting))]
                    );
                }
                Body::UntilClose if waiting > 0 => return Ok(self.waiting()),
                Body::ChunkSize | Body::ChunkEnd | Body::Trailer { .. } if self.take_chunk_line()? => {
                    continue;
                }
                _ => {}
            }
            if !self.fill().await? {
                if self.body != Body::UntilClose {
                    return Err(HttpError::Truncated);
                }
                self.body = Body::Done;
            }
        }
    }

    /// Marks the first `count` bytes of the last piece as read.
    pub fn consume(&mut self, count: usize) {
        self.start += count;
        self.body = match self.body {
            Body::Length(left) if left == count as u64 => Body::Done,
            Body::Length(left) => Body::Length(left - count as u64),
            Body::Chunk(left) if left == count as u64 => Body::ChunkEnd,
            Body::Chunk(left) => Body::Chunk(left - count as u64),
            body => body,
        };
    }

    /// Whether the last message has been read to its end, and nothing has come after it.
    pub fn is_idle(&self) -> bool {
        self.body == Body::Done && self.start == self.end
    }

    pub fn is_body_read(&self) -> bool {
        self.body == Body::Done
    }

    /// What has been received and not yet read.
    pub fn waiting(&self) -> &[u8] {
        &self.buffer[self.start..self.end]
    }

    /// Receives more. `false` at the end of the stream.
    pub async fn fill(&mut self) -> Result<bool, HttpError> {
        self.buffer.copy_within(self.start..self.end, 0);
        (self.start, self.end) = (0, self.end - self.start);
        if self.end == self.buffer.len() {
            return Err(HttpError::HeadTooLarge);
        }
        let count = self
            .stream
            .read(&mut self.buffer[self.end..])
            .await
            .map_err(|error| HttpError::Io(error.into()))?;
        self.end += count;
        Ok(count > 0)
    }

    async fn head<Start>(&mut self, parse: HeadParser<Start>) -> Result<Head<Start>, HttpError> {
        loop {
            match parse(self.waiting(), &mut [httparse::EMPTY_HEADER; limits::HTTP_HEADERS]) {
                Ok(Some((head, length))) => {
                    self.start += length;
                    return Ok(head);
                }
                Ok(None) => {}
                Err(httparse::Error::TooManyHeaders) => return Err(HttpError::HeadTooLarge),
                Err(_) => return Err(HttpError::Malformed("its first line or a header line cannot be read")),
            }
            if !self.fill().await? {
                return Err(if self.waiting().is_empty() { HttpError::Closed } else { HttpError::Truncated });
            }
        }
    }

    /// Takes one line of chunk framing, if all of it has come.
    fn take_chunk_line(&mut self) -> Result<bool, HttpError> {
        const BAD: HttpError = HttpError::Malformed("a chunk is framed wrongly");
        let room = if let Body::Trailer { room } = self.body { room } else { limits::HTTP_CHUNK_LINE_BYTES };
        let Some(end) = self.waiting().iter().take(room).position(|byte| *byte == b'\n') else {
            return if self.waiting().len() >= room { Err(BAD) } else { Ok(false) };
        };
        let line =
            self.waiting()[..end].strip_suffix(b"\r").filter(|line| !line.contains(&b'\r')).ok_or(BAD)?;
        self.body = match self.body {
            Body::ChunkSize => {
                match parse_number(line.split(|byte| *byte == b';').next().unwrap_or(line), 16).ok_or(BAD)? {
                    0 => Body::Trailer { room },
                    size => Body::Chunk(size),
                }
            }
            Body::ChunkEnd if line.is_empty() => Body::ChunkSize,
            Body::ChunkEnd => return Err(BAD),
            _ if line.is_empty() => Body::Done,
            _ => Body::Trailer { room: room - end - 1 },
        };
        self.start += end + 1;
        Ok(true)
    }
}

type HeadParser<Start> = for<'a> fn(
    &'a [u8],
    &mut [httparse::Header<'a>],
) -> Result<Option<(Head<Start>, usize)>, httparse::Error>;

impl<Start> Head<Start> {
    fn new(start: Start, version: Option<u8>, fields: &[httparse::Header]) -> Self {
        let fields =
            Fields(fields.iter().map(|field| (field.name.to_owned(), field.value.to_vec())).collect());
        Self { start, fields, is_http_10: version == Some(0) }
    }

    pub fn keeps_alive(&self) -> bool {
        !self.is_http_10 && !self.fields.lists("connection", "close")
    }

    /// What the header says of the body. Anything that two readers could take differently is refused.
    fn declared_framing(&self) -> Result<Option<Framing>, HttpError> {
        let [encodings, lengths] =
            ["transfer-encoding", "content-length"].map(|name| self.fields.all(name).collect::<Vec<_>>());
        match (&encodings[..], &lengths[..]) {
            ([], []) => Ok(None),
            ([encoding], []) if encoding.eq_ignore_ascii_case(b"chunked") && !self.is_http_10 => {
                Ok(Some(Framing::Chunked))
            }
            ([], [length]) => {
                let length =
                    parse_number(length, 10).ok_or(HttpError::Malformed("Content-Length is not a number"))?;
                Ok(Some(Framing::Length(length)))
            }
            _ => Err(HttpError::Malformed(
                "its framing is ambiguous: give one Content-Length, or chunked alone",
            )),
        }
    }
}

impl Head<RequestLine> {
    pub fn framing(&self) -> Result<Framing, HttpError> {
        Ok(self.declared_framing()?.unwrap_or(Framing::Length(0)))
    }
}

impl Head<StatusLine> {
    /// `method` is that of the request.
    pub fn framing(&self, method: &str) -> Result<Framing, HttpError> {
        if method == "HEAD" || matches!(self.start.code, 204 | 304) {
            return Ok(Framing::Length(0));
        }
        Ok(self.declared_framing()?.unwrap_or(Framing::UntilClose))
    }
}

impl Fields {
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.0.iter().map(|(name, value)| (name.as_str(), value.as_slice()))
    }

    pub fn all(&self, name: &str) -> impl Iterator<Item = &[u8]> {
        self.iter().filter(move |(found, _)| found.eq_ignore_ascii_case(name)).map(|(_, value)| value)
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.all(name).next()?).ok()
    }

    /// Whether `word` is in the comma-separated field `name`.
    pub fn lists(&self, name: &str, word: &str) -> bool {
        let mut words = self.all(name).flat_map(|value| value.split(|byte| *byte == b','));
        words.any(|found| found.trim_ascii().eq_ignore_ascii_case(word.as_bytes()))
    }
}

/// Names only: a value may be a credential.
impl std::fmt::Debug for Fields {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_list().entries(self.iter().map(|(name, _)| name)).finish()
    }
}

/// Digits and nothing else: no sign, no space.
fn parse_number(digits: &[u8], radix: u32) -> Option<u64> {
    digits.first()?;
    digits.iter().try_fold(0u64, |number, digit| {
        number.checked_mul(radix.into())?.checked_add(char::from(*digit).to_digit(radix)?.into())
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives one byte at a time.
    struct Trickle<'a>(&'a [u8]);

    impl embedded_io::ErrorType for Trickle<'_> {
        type Error = std::io::Error;
    }

    impl Read for Trickle<'_> {
        async fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            std::io::Read::read(&mut self.0, &mut buffer[..1])
        }
    }

    fn body(reply: &str) -> Result<String, HttpError> {
        smol::future::block_on(async {
            let (mut reader, mut body) = (Reader::new(Trickle(reply.as_bytes())), String::new());
            let framing = reader.response().await?.framing("GET")?;
            reader.begin_body(framing);
            while let piece @ [_, ..] = reader.body().await? {
                body += str::from_utf8(piece).unwrap();
                let count = piece.len();
                reader.consume(count);
            }
            Ok(body)
        })
    }

    const OK: &str = "HTTP/1.1 200 OK\r\n";

    #[test]
    fn each_framing_gives_the_same_body() {
        for rest in [
            "Content-Length: 5\r\n\r\nhello, and more",
            "transfer-encoding: Chunked\r\n\r\n2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n",
            "\r\nhello",
        ] {
            assert_eq!(body(&format!("HTTP/1.1 100 Continue\r\n\r\n{OK}{rest}")).unwrap(), "hello");
        }
    }

    #[test]
    fn ambiguous_or_broken_framing_is_refused() {
        for rest in [
            "Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n",
            "Content-Length: 1\r\nContent-Length: 1\r\n\r\nx",
            "Content-Length: +1\r\n\r\nx",
            "Transfer-Encoding: gzip, chunked\r\n\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\nx\r\n",
            "Transfer-Encoding: chunked\r\n\r\n1\r\nxy\r\n",
            "Transfer-Encoding: chunked\r\n\r\n10000000000000000\r\n",
        ] {
            assert!(matches!(body(&format!("{OK}{rest}")), Err(HttpError::Malformed(_))), "{rest}");
        }
        assert!(matches!(body(&format!("{OK}Content-Length: 2\r\n\r\nx")), Err(HttpError::Truncated)));
    }

    #[test]
    fn a_head_may_fill_the_buffer_but_not_exceed_it() {
        let head = |bytes: usize| format!("{OK}A: {}\r\n\r\n", "b".repeat(bytes - OK.len() - 7));
        assert!(body(&head(limits::HTTP_BUFFER_BYTES)).is_ok());
        assert!(matches!(body(&head(limits::HTTP_BUFFER_BYTES + 1)), Err(HttpError::HeadTooLarge)));
    }
}
