//! A real Prometheus server that scrapes one target every second.

use std::net::{SocketAddr, TcpStream};
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::http::{Connection, Message};
use crate::listener::Port;
use crate::{Process, Scratch, tools, wait};

/// A running Prometheus. It stops when dropped.
pub struct Prometheus {
    _process: Process,
    port: Port,
    _directory: Scratch,
}

impl Prometheus {
    /// Scrapes `target`, and evaluates the rules in the file `rules`.
    pub fn start(target: SocketAddr, rules: &Path) -> Prometheus {
        let (port, directory) = (Port::reserve(), Scratch::new("prometheus"));
        let configuration = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [rules],
            "scrape_configs": [{"job_name": "keylet", "static_configs": [{"targets": [target]}]}],
        });
        let mut command = Command::new(tools::prometheus().unwrap_or_else(|error| panic!("{error:#}")));
        command.arg("--config.file").arg(directory.write("prometheus.yaml", configuration.to_string()));
        command.arg("--storage.tsdb.path").arg(directory.join("data"));
        let process = Process::start(command.arg(format!("--web.listen-address={}", port.address())));
        process.wait_for_log("Server is ready");
        Prometheus { _process: process, port, _directory: directory }
    }

    /// Waits until `query` has a result, and returns its samples.
    #[track_caller]
    pub fn wait_for(&self, query: &str) -> Vec<Value> {
        let encoded: String = query.bytes().map(|byte| format!("%{byte:02x}")).collect();
        wait::some(query, || {
            let reply = get(self.port.address(), &format!("/api/v1/query?query={encoded}"))?.success().json();
            reply["data"]["result"].as_array().filter(|samples| !samples.is_empty()).cloned()
        })
    }
}

/// A plain HTTP request, as a scrape or a probe is. `None` if nothing answers.
pub fn get(server: SocketAddr, path: &str) -> Option<Message> {
    Connection::new(TcpStream::connect(server).ok()?).exchange(&Message::get(path)).ok()
}
