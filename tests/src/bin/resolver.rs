//! A DNS server on 127.0.0.1, for a test's network namespace. Every name is `127.0.0.1` and `::1`.
//!
//! `resolver FILE` reads FILE at each query. Its two words say how to treat A and AAAA: `answer`, `empty`, `fail`,
//! `refuse`, `unknown` or `drop`.

use std::net::{Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::Context;

const HEADER_BYTES: usize = 12;
const TYPE_A: u8 = 1;

fn main() -> anyhow::Result<()> {
    let file = std::env::args().nth(1).context("usage: resolver FILE")?;
    let (socket, mut buffer) = (UdpSocket::bind("127.0.0.1:53")?, [0; 512]);
    eprintln!("listening");
    loop {
        let (_, client) = socket.recv_from(&mut buffer)?;
        // The name ends with an empty label, and is followed by its type and class.
        let end =
            HEADER_BYTES + buffer[HEADER_BYTES..].iter().position(|byte| *byte == 0).context("a name")? + 5;
        let (question, kind) = (&buffer[HEADER_BYTES..end], buffer[end - 3]);
        let treatments = std::fs::read_to_string(&file)?;
        let (code, answers) = match treatments.split_whitespace().nth((kind != TYPE_A).into()) {
            Some("answer") => (0, 1),
            Some("empty") => (0, 0),
            Some("fail") => (2, 0),
            Some("unknown") => (3, 0),
            Some("refuse") => (5, 0),
            _ => continue,
        };
        let mut reply = [&buffer[..2], &[0x81, 0x80 | code, 0, 1, 0, answers, 0, 0, 0, 0], question].concat();
        if answers > 0 {
            let address = if kind == TYPE_A {
                Ipv4Addr::LOCALHOST.octets().to_vec()
            } else {
                Ipv6Addr::LOCALHOST.octets().into()
            };
            reply.extend([0xc0, 12, 0, kind, 0, 1, 0, 0, 0, 0, 0, address.len() as u8]);
            reply.extend(address);
        }
        socket.send_to(&reply, client)?;
    }
}
