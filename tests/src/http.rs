//! Blocking HTTP/1.1, bare enough that a test can also send and serve what a library would refuse.

use std::io::{self, BufRead, BufReader, Read, Write};

use serde_json::Value;

/// An HTTP request or response.
#[derive(Clone, Debug, Default)]
pub struct Message {
    /// Empty in a response.
    pub method: String,
    pub path: String,
    /// 0 in a request.
    pub status: u16,
    pub headers: Vec<(String, String)>,
    pub body: Vec<u8>,
}

/// An HTTP/1.1 connection, usable as client or as server.
pub struct Connection<S>(pub BufReader<S>);

impl Message {
    pub fn request(method: &str, path: &str) -> Message {
        Message { method: method.into(), path: path.into(), ..Message::default() }.with("Host", "localhost")
    }

    pub fn get(path: &str) -> Message {
        Message::request("GET", path)
    }

    pub fn response(status: u16, body: impl Into<Vec<u8>>) -> Message {
        Message { status, ..Message::default() }.with_body(body)
    }

    /// Sets a header, replacing any of that name.
    pub fn with(mut self, name: &str, value: &str) -> Message {
        self.headers.retain(|(other, _)| !other.eq_ignore_ascii_case(name));
        self.headers.push((name.into(), value.into()));
        self
    }

    pub fn with_body(mut self, body: impl Into<Vec<u8>>) -> Message {
        self.body = body.into();
        self.headers.retain(|(name, _)| !name.eq_ignore_ascii_case("transfer-encoding"));
        let length = self.body.len().to_string();
        self.with("Content-Length", &length)
    }

    pub fn with_json(self, body: &Value) -> Message {
        self.with("Content-Type", "application/json").with_body(body.to_string())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        let found = self.headers.iter().find(|(other, _)| other.eq_ignore_ascii_case(name));
        found.map(|(_, value)| value.as_str())
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into_owned()
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|error| panic!("{error}: {}", self.text()))
    }

    #[track_caller]
    pub fn success(self) -> Message {
        assert!((200..300).contains(&self.status), "HTTP {}: {}", self.status, self.text());
        self
    }

    pub fn is_chunked(&self) -> bool {
        self.header("transfer-encoding").is_some_and(|value| value.eq_ignore_ascii_case("chunked"))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let mut head = match self.status {
            0 => format!("{} {} HTTP/1.1\r\n", self.method, self.path),
            status => format!("HTTP/1.1 {status} Status\r\n"),
        };
        for (name, value) in &self.headers {
            head += &format!("{name}: {value}\r\n");
        }
        [head.as_bytes(), b"\r\n", &self.body].concat()
    }
}

/// `bytes` as one chunk; the empty chunk ends a body.
pub fn chunk(bytes: &[u8]) -> Vec<u8> {
    [format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat()
}

impl<S: Read + Write> Connection<S> {
    pub fn new(stream: S) -> Connection<S> {
        Connection(BufReader::new(stream))
    }

    pub fn exchange(&mut self, request: &Message) -> io::Result<Message> {
        self.send(&request.to_bytes())?;
        self.receive()
    }

    pub fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.get_mut().write_all(bytes)?;
        self.0.get_mut().flush()
    }

    /// The next message, whole. A chunked body is joined up and given a length.
    pub fn receive(&mut self) -> io::Result<Message> {
        let head = self.receive_head()?;
        self.receive_body(head)
    }

    pub fn receive_head(&mut self) -> io::Result<Message> {
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.extend(self.line()?);
        }
        let mut message = Message::default();
        let mut headers = [httparse::EMPTY_HEADER; 100];
        if head.starts_with(b"HTTP/") {
            let mut response = httparse::Response::new(&mut headers);
            response.parse(&head).map_err(io::Error::other)?;
            message.status = response.code.unwrap_or_default();
        } else {
            let mut request = httparse::Request::new(&mut headers);
            request.parse(&head).map_err(io::Error::other)?;
            message.method = request.method.unwrap_or_default().into();
            message.path = request.path.unwrap_or_default().into();
        }
        for header in headers.iter().take_while(|header| !header.name.is_empty()) {
            message.headers.push((header.name.into(), String::from_utf8_lossy(header.value).into()));
        }
        Ok(message)
    }

    pub fn receive_body(&mut self, head: Message) -> io::Result<Message> {
        let mut body = Vec::new();
        if head.is_chunked() {
            while let Some(chunk) = self.receive_chunk()? {
                body.extend(chunk);
            }
        } else if let Some(length) = head.header("content-length") {
            body.resize(length.parse().map_err(io::Error::other)?, 0);
            self.0.read_exact(&mut body)?;
        } else if matches!(head.status, 0..200 | 204 | 304) {
            return Ok(head);
        } else {
            self.0.read_to_end(&mut body)?;
        }
        Ok(head.with_body(body))
    }

    /// `None` at the end of the body.
    pub fn receive_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let Ok(httparse::Status::Complete((_, length))) = httparse::parse_chunk_size(&self.line()?) else {
            return Err(io::Error::other("malformed chunk size"));
        };
        let mut chunk = vec![0; length as usize];
        self.0.read_exact(&mut chunk)?;
        self.line()?;
        Ok((length > 0).then_some(chunk))
    }

    fn line(&mut self) -> io::Result<Vec<u8>> {
        let mut line = Vec::new();
        match self.0.read_until(b'\n', &mut line)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            _ => Ok(line),
        }
    }
}
