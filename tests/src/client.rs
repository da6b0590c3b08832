//! Clients that reach the API through a local proxy: `keylet proxy`, or a long-running `kubectl proxy`.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use serde_json::json;

use crate::http::{Connection, Message};
use crate::kubeconfig::Kubeconfig;
use crate::{ControlPlane, Device, Process, tools, wait};

/// A TCP or Unix connection.
pub trait Stream: Read + Write + Send {}
impl<S: Read + Write + Send> Stream for S {}

/// The TCP address or Unix socket on which a local proxy serves plain HTTP.
#[derive(Clone)]
pub enum Endpoint {
    Unix(PathBuf),
    Tcp(SocketAddr),
}

/// A running `keylet proxy` or `kubectl proxy`, stopped on drop.
pub struct LocalProxy {
    pub endpoint: Endpoint,
    pub process: Process,
}

/// A background client that sends authenticated requests one after another, and records failures.
pub struct Traffic {
    stop: mpsc::Sender<()>,
    thread: JoinHandle<(usize, Vec<String>)>,
}

/// A SelfSubjectReview request, which asks the server who the sender is.
pub fn self_review() -> Message {
    let review = json!({"apiVersion": "authentication.k8s.io/v1", "kind": "SelfSubjectReview"});
    Message::request("POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews").with_json(&review)
}

/// The user name in a reply to [`self_review`], or else the failure in words.
pub fn reviewed_user(reply: &Message) -> String {
    match reply.status {
        201 => reply.json()["status"]["userInfo"]["username"].as_str().unwrap_or_default().into(),
        status => format!("HTTP {status}: {}", reply.text()),
    }
}

/// `kubeconfig` with `keylet credential ARGS` as its only credential.
pub fn with_keylet_credential(kubeconfig: Kubeconfig, device: &Device, args: &[&str]) -> Kubeconfig {
    let command = device.command(&[&["credential"], args].concat());
    let args: Vec<_> = command.get_args().map(|arg| arg.to_string_lossy()).collect();
    let keylet = tools::keylet().expect("the binary");
    let version = "client.authentication.k8s.io/v1";
    kubeconfig.user(
        "exec",
        json!({"apiVersion": version, "command": keylet, "args": args, "interactiveMode": "Never"}),
    )
}

impl Endpoint {
    pub fn connect(&self) -> io::Result<Connection<Box<dyn Stream>>> {
        Ok(Connection::new(match self {
            Endpoint::Unix(path) => {
                let stream = UnixStream::connect(path)?;
                stream.set_read_timeout(Some(wait::TIMEOUT))?;
                Box::new(stream)
            }
            Endpoint::Tcp(address) => {
                let stream = TcpStream::connect(address)?;
                stream.set_read_timeout(Some(wait::TIMEOUT))?;
                Box::new(stream)
            }
        }))
    }

    /// One request on a connection of its own.
    #[track_caller]
    pub fn send(&self, request: &Message) -> Message {
        self.connect()
            .and_then(|mut connection| connection.exchange(request))
            .expect("a reply from the proxy")
    }

    /// The user that the API server sees for requests through this endpoint.
    #[track_caller]
    pub fn user(&self) -> String {
        reviewed_user(&self.send(&self_review()))
    }

    #[track_caller]
    pub fn wait_for_user(&self, name: &str) {
        let reached = wait::poll(wait::TIMEOUT, || (self.user() == name).then_some(()));
        assert!(reached.is_some(), "the server sees {:?} and not {name}", self.user());
    }

    /// The argument of `--listen`.
    pub fn listen(&self) -> String {
        match self {
            Endpoint::Unix(path) => format!("unix:{}", path.display()),
            Endpoint::Tcp(address) => address.to_string(),
        }
    }
}

impl LocalProxy {
    /// `keylet proxy ARGS` on a socket in the box's directory.
    #[track_caller]
    pub fn keylet(device: &Device, args: &[&str]) -> LocalProxy {
        let socket = format!("api-{:04x}.sock", fastrand::u16(..));
        LocalProxy::keylet_on(Endpoint::Unix(device.directory.join(socket)), device, args)
    }

    #[track_caller]
    pub fn keylet_on(endpoint: Endpoint, device: &Device, args: &[&str]) -> LocalProxy {
        let mut process = device.spawn(&[&["proxy", "--listen", &endpoint.listen()], args].concat());
        wait::until("keylet proxy to listen", || {
            assert!(process.is_running(), "keylet proxy has exited");
            endpoint.connect().is_ok()
        });
        LocalProxy { endpoint, process }
    }

    /// `kubectl proxy`, which is client-go as every controller uses it.
    #[track_caller]
    pub fn kubectl(plane: &ControlPlane, kubeconfig: impl AsRef<Path>) -> LocalProxy {
        let mut kubectl = plane.kubectl(kubeconfig.as_ref());
        // When a plugin's certificate changes, client-go closes its connections, and its HTTP/2 pool may
        // still pick a closed one. Over HTTP/1.1 it notices, and dials again.
        let process = Process::start(kubectl.args(["proxy", "--port=0"]).env("DISABLE_HTTP2", "true"));
        let announced = || process.stdout().strip_suffix('\n')?.rsplit(' ').next()?.parse().ok();
        LocalProxy { endpoint: Endpoint::Tcp(wait::some("kubectl proxy to listen", announced)), process }
    }
}

impl std::ops::Deref for LocalProxy {
    type Target = Endpoint;

    fn deref(&self) -> &Endpoint {
        &self.endpoint
    }
}

impl Traffic {
    pub fn start(endpoint: &Endpoint) -> Traffic {
        let (endpoint, (stop, stopped)) = (endpoint.clone(), mpsc::channel());
        let thread = thread::spawn(move || {
            let (mut successes, mut failures) = (0, Vec::new());
            loop {
                match endpoint.connect().and_then(|mut connection| connection.exchange(&Message::get("/api")))
                {
                    Ok(reply) if reply.status == 200 => successes += 1,
                    Ok(reply) => failures.push(format!("HTTP {}: {}", reply.status, reply.text())),
                    Err(error) => failures.push(error.to_string()),
                }
                if stopped.recv_timeout(Duration::from_millis(100)) != Err(RecvTimeoutError::Timeout) {
                    return (successes, failures);
                }
            }
        });
        Traffic { stop, thread }
    }

    /// Stops, and asserts that there were requests and that none failed.
    #[track_caller]
    pub fn assert_flawless(self) {
        drop(self.stop);
        let (successes, failures) = self.thread.join().expect("the traffic thread");
        assert!(failures.is_empty(), "{} requests failed, the first with {}", failures.len(), failures[0]);
        assert!(successes > 0);
    }
}
