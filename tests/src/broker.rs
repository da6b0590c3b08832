//! A real mosquitto, set up as docs/recipes.md has it.

use std::path::Path;
use std::process::Command;

use crate::listener::Port;
use crate::pki::{Authority, Certificate, Template};
use crate::process::{self, Output};
use crate::{ControlPlane, Process, Scratch, manual, tools};

/// A running MQTT broker. It stops when dropped.
pub struct Broker {
    pub process: Process,
    port: Port,
    directory: Scratch,
}

impl Broker {
    pub fn start(plane: &ControlPlane) -> Broker {
        Broker::admitting(&[plane.client_ca()])
    }

    /// Starts one for the clients of these CAs.
    pub fn admitting(cas: &[&Authority]) -> Broker {
        let (port, directory, own_ca) = (Port::reserve(), Scratch::new("broker"), Authority::new("broker"));
        let serving = own_ca.issue(&Template::server(&["127.0.0.1"]));
        directory.write("cluster-ca.crt", String::from_iter(cas.iter().map(|ca| ca.pem())));
        directory.write("broker-ca.crt", own_ca.pem());
        directory.write("broker.crt", serving.certificate.pem());
        directory.write("broker.key", serving.key.pem());
        directory.write("fleet.acl", manual::example("recipes.md", "/etc/mosquitto/fleet.acl"));
        let configuration = manual::example("recipes.md", "/etc/mosquitto/conf.d/fleet.conf")
            .replace("8883", &format!("{} 127.0.0.1", port.number))
            .replace("/etc/mosquitto", &directory.path().display().to_string());
        let configuration = directory.write("conf", configuration + "user root\n");
        let process = Process::start(program("mosquitto").arg("-c").arg(configuration));
        process.wait_for_log("running");
        Broker { process, port, directory }
    }

    /// Publishes one message to the client's own topic. `credentials` has a `tls.crt` and a `tls.key`.
    pub fn publish(&self, credentials: &Path) -> Output {
        let certificate = Certificate::read(&credentials.join("tls.crt"));
        let name = certificate.as_ref().and_then(|it| it.attribute("CN")).unwrap_or_default();
        self.run("mosquitto_pub", credentials, &["-t", &format!("boxes/{name}/state"), "-m", "on"])
    }

    /// Runs `mosquitto_pub` or `mosquitto_sub`.
    pub fn run(&self, client: &str, credentials: &Path, args: &[&str]) -> Output {
        let mut client = program(client);
        client.args(["-h", "127.0.0.1", "-p", &self.port.number.to_string(), "-q", "1"]).args(args);
        client.arg("--cafile").arg(self.directory.join("broker-ca.crt"));
        client.arg("--cert").arg(credentials.join("tls.crt")).arg("--key").arg(credentials.join("tls.key"));
        process::run(&mut client)
    }
}

fn program(name: &str) -> Command {
    Command::new(tools::mosquitto(name).unwrap_or_else(|error| panic!("{error:#}")))
}
