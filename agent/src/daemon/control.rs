//! The socket by which commands reach a running daemon: one JSON line each way for each message.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use async_io::Async;
use keylet_core::limits;
use keylet_kube::clock::with_timeout;
use keylet_kube::problem::{Problem, Reason};
use keylet_kube::yaml::{self, Value};
use keylet_platform::{account, socket};
use smol::channel::Sender;
use smol::future::FutureExt;
use smol::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use zeroize::Zeroizing;

use super::Handle;
use super::requests::{Note, Request};

pub const FILE: &str = "control.sock";

pub struct Peer(BufReader<Async<UnixStream>>);

/// On a full or read-only disk no socket file can be made, and that is when `status` matters most.
pub fn listen(dir: &Path) -> io::Result<Async<UnixListener>> {
    let listener =
        socket::listen(&dir.join(FILE), None).or_else(|_| UnixListener::bind_addr(&abstract_name(dir)?));
    Async::new(listener?)
}

/// The daemon that has `dir`, if there is one.
pub fn connect(dir: &Path) -> Option<Peer> {
    let stream = socket::connect(&dir.join(FILE)).or_else(|_| UnixStream::connect_addr(&abstract_name(dir)?));
    Peer::new(Async::new(stream.ok()?).ok()?)
}

fn abstract_name(dir: &Path) -> io::Result<SocketAddr> {
    let metadata = dir.metadata()?;
    SocketAddr::from_abstract_name(format!("keylet/{}/{}", metadata.dev(), metadata.ino()))
}

/// Answers one command.
pub async fn answer(stream: Async<UnixStream>, handle: Handle) -> io::Result<()> {
    let mut peer = Peer::new(stream).ok_or(ErrorKind::PermissionDenied)?;
    let message =
        with_timeout(limits::CONTROL_TIMEOUT, peer.receive()).await.ok_or(ErrorKind::TimedOut)??;
    let (notes, outbox) = Note::channel();
    let serve = async {
        let result = match Request::from_node(&message) {
            Some(request) => handle.serve(request, true, &notes).await,
            None => Err(Problem::new(
                Reason::SystemError,
                "the running keylet does not know this command",
                "restart it",
            )),
        };
        let _ = notes.force_send(result.map_or_else(Note::Failed, Note::Done));
        notes.close();
        smol::future::pending().await
    };
    let send = async {
        while let Ok(note) = outbox.recv().await {
            peer.send(&note.to_node()).await?;
        }
        Ok(())
    };
    // A command says nothing more, so anything from it is its end.
    let gone = async { peer.0.get_ref().read(&mut [0]).await.map(drop) };
    serve.or(send).or(gone).await
}

impl Peer {
    /// Anyone can take an abstract name, so each side checks the other's user.
    fn new(stream: Async<UnixStream>) -> Option<Self> {
        let user = socket::unix_peer(stream.get_ref()).ok()?;
        (user == 0 || user == account::user_id()).then(|| Self(BufReader::new(stream)))
    }

    /// Has the daemon serve `request`. The notes on the way go to `notes`.
    pub async fn ask(mut self, request: &Request, notes: &Sender<Note>) -> Result<Value, Problem> {
        let lost = |error| {
            let cause = format_args!("the running keylet stopped answering: {error}");
            Problem::new(Reason::NotRunning, cause, "see `systemctl status keylet`, and try again")
        };
        self.send(&request.to_node()).await.map_err(lost)?;
        loop {
            match Note::from_node(&self.receive().await.map_err(lost)?) {
                Some(Note::Done(result)) => return Ok(result),
                Some(Note::Failed(problem)) => return Err(problem),
                Some(note) => drop(notes.force_send(note)),
                None => {}
            }
        }
    }

    async fn send(&self, message: &Value) -> io::Result<()> {
        let (line, mut stream) = (Zeroizing::new(message.to_line()), self.0.get_ref());
        with_timeout(limits::CONTROL_TIMEOUT, stream.write_all(line.as_bytes()))
            .await
            .ok_or(ErrorKind::TimedOut)?
    }

    async fn receive(&mut self) -> io::Result<Value> {
        let mut line = Zeroizing::new(Vec::new());
        (&mut self.0).take(limits::CONTROL_MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await?;
        if !line.ends_with(b"\n") {
            return Err(ErrorKind::UnexpectedEof.into());
        }
        yaml::parse(&line).map_err(|_| ErrorKind::InvalidData.into())
    }
}
