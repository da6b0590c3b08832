//! HTTP framing gives the same messages however the bytes are split.

use std::io;

use embedded_io_async::{ErrorType, Read};
use fastrand::Rng;
use keylet_kube::transport::http::{Fields, Framing, HttpError, Reader};

use super::{Target, owned, random_for};

pub const TARGET: Target = Target { name: "http", check, samples };

fn samples() -> Vec<Vec<u8>> {
    owned([
        "HTTP/1.1 200 OK\r\nContent-Length: 5\r\nDate: Tue, 19 Jan 2038 03:14:08 GMT\r\n\r\nhello",
        "HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 201 Created\r\nTransfer-Encoding: chunked\r\n\r\n\
         2;x=y\r\nhe\r\nA\r\n0123456789\r\n0\r\nA: b\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n",
        "HTTP/1.0 429 Too Many Requests\r\nRetry-After: 1\r\nConnection: close\r\n\r\nslow down",
        "POST /api?a=b HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{}GET / HTTP/1.1\r\n\r\n",
        "PUT /a HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nx\r\n0\r\n\r\n",
    ])
}

/// A reader that returns `source` in random pieces of 1 to `most` bytes.
pub struct Pieces<R> {
    pub source: R,
    pub most: usize,
    pub random: Rng,
}

impl<R> ErrorType for Pieces<R> {
    type Error = io::Error;
}

impl<R: io::Read> Read for Pieces<R> {
    async fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.random.usize(1..=self.most).min(buffer.len());
        self.source.read(&mut buffer[..count])
    }
}

/// The HTTP messages that were read from one connection.
#[derive(Debug, Default, PartialEq)]
pub struct Transcript {
    pub heads: Vec<String>,
    pub bodies: Vec<Vec<u8>>,
    /// The error that ended the connection.
    pub end: String,
}

pub fn transcript<R: io::Read>(stream: &mut Pieces<R>, of_requests: bool) -> Transcript {
    let mut seen = Transcript::default();
    let Err(error) = smol::future::block_on(read_all(Reader::new(stream), of_requests, &mut seen));
    Transcript { end: error.to_string(), ..seen }
}

async fn read_all<R: io::Read>(
    mut reader: Reader<&mut Pieces<R>>,
    of_requests: bool,
    seen: &mut Transcript,
) -> Result<std::convert::Infallible, HttpError> {
    loop {
        let (start, framing, fields) = if of_requests {
            let head = reader.request().await?;
            (format!("{:?} {}", head.start, head.keeps_alive()), head.framing()?, head.fields)
        } else {
            let head = reader.response().await?;
            (format!("{:?} {}", head.start, head.keeps_alive()), head.framing("GET")?, head.fields)
        };
        check_fields(&fields, framing);
        seen.heads.push(format!("{start} {:?}", fields.iter().collect::<Vec<_>>()));
        reader.begin_body(framing);
        let mut body = Vec::new();
        while let piece @ [_, ..] = reader.body().await? {
            // A caller may take less than it is offered.
            let count = piece.len().div_ceil(2);
            body.extend(&piece[..count]);
            reader.consume(count);
        }
        if let Framing::Length(length) = framing {
            assert_eq!(body.len() as u64, length);
        }
        seen.bodies.push(body);
    }
}

/// The proxy passes fields on, so none may smuggle a line or a second framing.
fn check_fields(fields: &Fields, framing: Framing) {
    for (name, value) in fields.iter() {
        assert!(!name.bytes().chain(value.iter().copied()).any(|byte| b"\r\n\0".contains(&byte)));
    }
    let declared = fields.all("content-length").count() + fields.all("transfer-encoding").count();
    assert!(declared <= 1 || framing == Framing::Length(0));
}

fn check(input: &[u8]) -> bool {
    let mut random = random_for(input);
    let mut chunked = Vec::from("HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n");
    for chunk in input.chunks(random.usize(1..300)).chain([&[][..]]) {
        chunked.extend([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
    }
    let mut read = |source: &[u8], most, of_requests| {
        transcript(&mut Pieces { source, most, random: random.fork() }, of_requests)
    };
    assert_eq!(read(&chunked, 40, false).bodies, [input]);
    let accepted = [false, true].map(|of_requests| {
        let whole = read(input, usize::MAX, of_requests);
        for most in [1, 9] {
            assert_eq!(read(input, most, of_requests), whole);
        }
        !whole.bodies.is_empty()
    });
    accepted.contains(&true)
}
