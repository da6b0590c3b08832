//! A second API server on a control plane's etcd, as another host would run it.

use std::io;
use std::process::Command;
use std::sync::Mutex;

use super::{Component, ControlPlane, authorities};
use crate::http::Message;
use crate::listener::Port;
use crate::pki::Certificate;
use crate::{Process, Scratch, scratch, tls, wait};

/// A second API server that shares a [`ControlPlane`](super::ControlPlane)'s etcd. It stops on drop.
pub struct Replica {
    process: Mutex<Option<Process>>,
    command: Mutex<Command>,
    serving: Certificate,
    admin_token: String,
    port: Port,
    /// Its own copies of the plane's files, under the same names.
    pub directory: Scratch,
}

impl Replica {
    /// Returns once it is ready.
    pub fn start(plane: &ControlPlane) -> Replica {
        let (directory, port) = (Scratch::new("replica"), Port::reserve());
        scratch::set_mode(directory.path(), 0o700);
        for name in ["client-ca.crt", "tokens.csv", "service-account.key", "service-account.pub"] {
            std::fs::copy(plane.directory.join(name), directory.join(name)).expect("copy a file");
        }
        let serving = authorities::serving_pair(&plane.ca, &plane.options);
        authorities::write_serving(&directory, &serving);
        // A server's identity Lease is named after its host.
        let (server, mut command) = (plane.command(Component::ApiServer), Command::new("unshare"));
        command
            .args(["--user", "--map-root-user", "--uts", "sh", "-c", r#"hostname replica && exec "$0" "$@""#])
            .arg(server.get_program())
            .args(server.get_args())
            .arg(format!("--secure-port={}", port.number))
            .env_clear()
            .envs(server.get_envs().filter_map(|(name, value)| Some((name, value?))))
            .current_dir(directory.path());
        let replica = Replica {
            process: Mutex::default(),
            command: Mutex::new(command),
            serving: serving.certificate,
            admin_token: plane.admin_token.clone(),
            port,
            directory,
        };
        replica.restart();
        replica
    }

    /// Kills it, as a crash would.
    pub fn stop(&self) {
        self.process.lock().unwrap().take();
    }

    /// Starts it afresh on its port and files, and waits until it is ready.
    pub fn restart(&self) {
        self.stop();
        let mut process = Process::start(&mut self.command.lock().unwrap());
        let ready = wait::poll(3 * wait::TIMEOUT, || {
            assert!(process.is_running(), "the second API server has ended; it needs user namespaces");
            self.request_with(&self.admin_token, Message::get("/readyz"))
                .ok()
                .filter(|reply| reply.status == 200)
        });
        assert!(ready.is_some(), "the second API server did not come up");
        *self.process.lock().unwrap() = Some(process);
    }

    pub fn url(&self) -> String {
        format!("https://{}", self.port.address())
    }

    pub fn request_with(&self, token: &str, request: Message) -> io::Result<Message> {
        let request = request.with("Authorization", &format!("Bearer {token}"));
        tls::connect(self.port.address(), &self.serving, None)?.exchange(&request)
    }
}
