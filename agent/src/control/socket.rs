//! Both ends of the control socket: listening, connecting, and exchanging lines.

use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use async_io::Async;
use keylet_core::limits;
use keylet_kube::api::list_watch::decode_raw;
use keylet_kube::clock::with_timeout;
use keylet_kube::json;
use keylet_kube::problem::{Problem, Reason};
use keylet_platform::{account, socket};
use serde::de::DeserializeOwned;
use serde_json::value::RawValue;
use smol::Timer;
use smol::future::{self, FutureExt};
use smol::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use zeroize::Zeroizing;

use super::protocol::{Answer, Request, RequestLine, ResponseLine};
use crate::progress::{Progress, ProgressSender};

/// The socket's name in the state directory.
pub const SOCKET_FILE: &str = "control.sock";

/// One connection between a command and the daemon, whose other end is root or this process's user.
pub struct Connection(BufReader<Async<UnixStream>>);

/// Listens for commands in the state directory `dir`.
///
/// On a full or read-only disk no socket file can be made, and `status` matters most then: an abstract name stands in.
pub fn listen(dir: &Path) -> io::Result<Async<UnixListener>> {
    let listener = socket::listen(&dir.join(SOCKET_FILE), None);
    Async::new(
        listener
            .or_else(|_| UnixListener::bind_addr(&SocketAddr::from_abstract_name(abstract_name(dir)?)?))?,
    )
}

/// Connects to the daemon that runs on the state directory `dir`. `None` if there is none.
pub fn connect(dir: &Path) -> Result<Option<Connection>, Problem> {
    let is_full = |error: &io::Error| error.kind() == ErrorKind::WouldBlock;
    let stream = socket::connect(&dir.join(SOCKET_FILE)).or_else(|error| {
        if is_full(&error) { Err(error) } else { socket::connect_abstract(&abstract_name(dir)?) }
    });
    match stream.and_then(Async::new) {
        Err(error) if is_full(&error) => Err(no_answer()),
        stream => Ok(stream.ok().and_then(Connection::new)),
    }
}

/// Waits until the daemon on `dir` no longer answers, as after SIGSTOP. A request that takes long races with this.
pub async fn until_unresponsive(dir: &Path) -> Problem {
    loop {
        Timer::after(limits::CONTROL_REQUEST_TIMEOUT).await;
        let daemon = match connect(dir) {
            Ok(Some(daemon)) => daemon,
            // The request's own connection tells of a daemon that has gone.
            Ok(None) => continue,
            Err(problem) => return problem,
        };
        let progress = ProgressSender::discard();
        let probe = daemon.exchange(&Request::Environment, &progress);
        if with_timeout(limits::CONTROL_TIMEOUT, probe).await.is_none() {
            return no_answer();
        }
    }
}

/// The problem of a daemon that is there and does not answer.
pub fn no_answer() -> Problem {
    Problem::new(
        Reason::NotRunning,
        "the running keylet does not answer",
        "restart it: `systemctl restart keylet`",
    )
}

fn abstract_name(dir: &Path) -> io::Result<String> {
    let metadata = dir.metadata()?;
    Ok(format!("keylet/{}/{}", metadata.dev(), metadata.ino()))
}

impl Connection {
    /// `None` if the other end is another user. Anyone can bind or connect to an abstract name, so both ends check.
    pub fn new(stream: Async<UnixStream>) -> Option<Self> {
        let user = socket::unix_peer(stream.get_ref()).ok()?;
        (user == 0 || user == account::user_id()).then(|| Self(BufReader::new(stream)))
    }

    /// The command's end: sends `request`, passes its progress on, and returns its result.
    ///
    /// `T` is the content of the [`Answer`] that the request has.
    pub async fn request<T: DeserializeOwned>(
        self,
        request: &Request,
        progress: &ProgressSender,
    ) -> Result<T, Problem> {
        let answer = Box::pin(self.exchange(request, progress)).await?;
        json::from_bytes(answer.get().as_bytes())
            .ok_or_else(|| connection_lost(ErrorKind::InvalidData.into()))
    }

    async fn exchange(
        mut self,
        request: &Request,
        progress: &ProgressSender,
    ) -> Result<Box<RawValue>, Problem> {
        self.send(json::to_string(&RequestLine::new(request))).await.map_err(connection_lost)?;
        loop {
            match decode_raw(&self.receive().await.map_err(connection_lost)?).ok() {
                Some(ResponseLine::Step(text)) => progress.step(text),
                Some(ResponseLine::Waiting(problem)) => progress.waiting(problem),
                Some(ResponseLine::Done(result)) => return Ok(result),
                Some(ResponseLine::Failed(problem)) => return Err(problem),
                // A newer daemon may send other kinds of progress.
                None => {}
            }
        }
    }

    /// The daemon's end: reads one request, and sends the progress and the result of `handle`.
    ///
    /// If the command goes away first, `handle` is dropped.
    pub async fn serve(
        mut self,
        handle: impl AsyncFnOnce(Request, &ProgressSender) -> Result<Answer, Problem>,
    ) -> io::Result<()> {
        let line = with_timeout(limits::CONTROL_REQUEST_TIMEOUT, self.receive())
            .await
            .ok_or(ErrorKind::TimedOut)??;
        let request = json::from_bytes(&line).and_then(RequestLine::into_request);
        let ((progress, lines), result) = (ProgressSender::channel(), std::cell::OnceCell::new());
        let work = async {
            let unknown = || {
                Problem::new(
                    Reason::SystemError,
                    "the running keylet does not know this command",
                    "restart it",
                )
            };
            let answer = async { handle(request.ok_or_else(unknown)?, &progress).await }.await;
            let _ = result.set(answer.map_or_else(ResponseLine::Failed, ResponseLine::Done));
            lines.close();
            future::pending().await
        };
        let respond = async {
            while let Ok(line) = lines.recv().await {
                let line: ResponseLine<Answer> = match line {
                    Progress::Step(text) => ResponseLine::Step(text),
                    Progress::Waiting(problem) => ResponseLine::Waiting(problem),
                };
                self.send(json::to_string(&line)).await?;
            }
            self.send(result.get().map(json::to_string).unwrap_or_default()).await
        };
        // A command sends nothing after its request, so the socket becomes readable only when it has gone.
        let command_gone = async { self.0.get_ref().read(&mut [0]).await.map(drop) };
        work.or(respond).or(command_gone).await
    }

    async fn send(&self, json: String) -> io::Result<()> {
        let (line, mut stream) = (Zeroizing::new(json + "\n"), self.0.get_ref());
        with_timeout(limits::CONTROL_TIMEOUT, stream.write_all(line.as_bytes()))
            .await
            .ok_or(ErrorKind::TimedOut)?
    }

    async fn receive(&mut self) -> io::Result<Zeroizing<Vec<u8>>> {
        let mut line = Zeroizing::new(Vec::new());
        (&mut self.0).take(limits::CONTROL_MESSAGE_BYTES as u64).read_until(b'\n', &mut line).await?;
        if line.ends_with(b"\n") { Ok(line) } else { Err(ErrorKind::UnexpectedEof.into()) }
    }
}

fn connection_lost(error: io::Error) -> Problem {
    let cause = format_args!("the running keylet stopped answering: {error}");
    Problem::new(Reason::NotRunning, cause, "see `systemctl status keylet`, and try again")
}
