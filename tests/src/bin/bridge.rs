//! Carries TCP out of a test's network namespace, through a Unix socket that both sides can see.
//!
//! `bridge inside ADDRESS SOCKET` listens on ADDRESS; `bridge outside ADDRESS SOCKET` dials it.

use std::io;
use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::unix::net::{UnixListener, UnixStream};
use std::thread;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match &arguments[..] {
        [side, address, socket] if side == "inside" => {
            let listener = TcpListener::bind(address)?;
            eprintln!("listening");
            loop {
                splice(listener.accept()?.0, UnixStream::connect(socket)?);
            }
        }
        [side, address, socket] if side == "outside" => {
            let listener = UnixListener::bind(socket)?;
            eprintln!("listening");
            loop {
                let unix = listener.accept()?.0;
                splice(TcpStream::connect(address)?, unix);
            }
        }
        _ => anyhow::bail!("usage: bridge inside|outside ADDRESS SOCKET"),
    }
}

fn splice(tcp: TcpStream, unix: UnixStream) {
    thread::spawn(move || {
        thread::scope(|scope| {
            scope.spawn(|| (io::copy(&mut &tcp, &mut &unix), unix.shutdown(Shutdown::Write)));
            let _ = (io::copy(&mut &unix, &mut &tcp), tcp.shutdown(Shutdown::Write));
        });
    });
}
