//! A real mosquitto that admits any client with a certificate from the cluster's CA.

use std::path::Path;
use std::process::Command;

use crate::listener::Port;
use crate::pki::Template;
use crate::process::{self, Output};
use crate::{ControlPlane, Process, Scratch, tools};

/// A running MQTT broker. It stops when dropped.
pub struct Broker {
    pub process: Process,
    port: Port,
    directory: Scratch,
}

impl Broker {
    pub fn start(plane: &ControlPlane) -> Broker {
        let (port, directory) = (Port::reserve(), Scratch::new("broker"));
        let serving = plane.client_ca().issue(&Template::server(&["127.0.0.1"]));
        let configuration = format!(
            "listener {} 127.0.0.1\ncafile {}\ncertfile {}\nkeyfile {}\n\
             require_certificate true\nuse_identity_as_username true\nuser root\n",
            port.number,
            directory.write("ca.crt", plane.client_ca().pem()).display(),
            directory.write("tls.crt", serving.certificate.pem()).display(),
            directory.write("tls.key", serving.key.pem()).display(),
        );
        let process =
            Process::start(program("mosquitto").arg("-c").arg(directory.write("conf", configuration)));
        process.wait_for_log("running");
        Broker { process, port, directory }
    }

    /// Publishes one message with the `tls.crt` and `tls.key` in `credentials`.
    pub fn publish(&self, credentials: &Path) -> Output {
        let mut client = program("mosquitto_pub");
        client.args([
            "-h",
            "127.0.0.1",
            "-p",
            &self.port.number.to_string(),
            "-q",
            "1",
            "-t",
            "t",
            "-m",
            "m",
        ]);
        client.arg("--cafile").arg(self.directory.join("ca.crt"));
        client.arg("--cert").arg(credentials.join("tls.crt")).arg("--key").arg(credentials.join("tls.key"));
        process::run(&mut client)
    }
}

fn program(name: &str) -> Command {
    Command::new(tools::mosquitto(name).unwrap_or_else(|error| panic!("{error:#}")))
}
