//! Measures `fleet add`, `fleet list` and the controller's metrics on a large inventory, and a mass recovery.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use keylet_tests::control_plane::CSRS;
use keylet_tests::http::Message;
use keylet_tests::listener::Port;
use keylet_tests::prometheus::get;
use keylet_tests::{ControlPlane, Device, Options, Process, clock, process, tls, wait};
use serde_json::{Value, json};

use super::table::Table;
use super::{admin_command, median, milliseconds};

pub const RECORDS: &str = "/api/v1/namespaces/keylet-fleet/configmaps";
const LEASES: &str = "/apis/coordination.k8s.io/v1/namespaces/keylet-fleet/leases";
const RECOVERY_KEY: &str = "MFkwEwYHKoZIzj0CAQYIKoZIzj0DAQcDQgAEaxfR8uEsQkf4vOblY6RA8ncDfYEt6zOg9KE5RdiYwpZP40Li/hp/m47n60p8D54WK84zV2sxXs7LtkBoN79R9Q==";
const RUNS: usize = 5;
const TIMEOUT: Duration = Duration::from_secs(600);

/// A cluster with recovery, and a controller with its own service account.
pub struct Managed {
    pub controller: Process,
    port: Port,
    /// Holds the controller's `kubeconfig`.
    pub host: Device,
    pub plane: ControlPlane,
}

/// Imports `count` boxes, gives each the record and the check-in of an enrolled one, and fails over a budget.
pub fn measure(keylet: &Path, count: usize) -> Result<()> {
    let Managed { controller, port, host, plane } =
        &Managed::start(keylet, Options::default().signing_duration)?;
    let timed = |arguments: &str| {
        let start = Instant::now();
        let command = Process::start(&mut admin_command(keylet, plane, arguments));
        command.finish().success();
        start.elapsed().as_secs_f64()
    };
    let file = host.write("boxes.csv", spreadsheet(count));
    let import = timed(&format!("fleet add --from {file}"));
    let again = timed(&format!("fleet add --from {file}"));

    send_all(plane, (0..count).flat_map(enrolment))?;
    let scrape = || get(port.address(), "/metrics").expect("a scrape").success();
    wait::until("all to be healthy", || {
        scrape().text().contains(&format!("{{state=\"healthy\"}} {count}\n"))
    });
    let list = median((0..RUNS).map(|_| timed("fleet list")));
    let scrape_time = median((0..RUNS).map(|_| {
        let start = Instant::now();
        scrape();
        milliseconds(start.elapsed())
    }));
    let peak = controller.proc_status("VmHWM") as f64 / 1024.0;

    let mut table = Table::new(&format!("An inventory of {count} boxes"));
    table.row("fleet add --from", import, "s");
    table.row("the same file again", again, "s");
    table.row("fleet list", list * 1000.0, "ms");
    table.row("a scrape", scrape_time, "ms");
    table.row("its size", scrape().body.len() as f64 / 1024.0, "KiB");
    table.row("the controller's peak RSS", peak, "MiB");
    table.print();
    ensure!(import < 60.0 && list < 3.0 && scrape_time < 200.0 && peak < 32.0, "a figure is over its budget");
    Ok(())
}

/// Starts `count` real agents at once, each of whose certificates has ended while it was off.
pub fn measure_recovery(keylet: &Path, count: usize) -> Result<()> {
    let Managed { plane, .. } = &Managed::start(keylet, "2m".into())?;
    let create = "token create --for box-* --identity device --print-join-command";
    let join = process::run(&mut admin_command(keylet, plane, create)).success().stdout;
    let run = |device, arguments: &str| Process::start(&mut crate::keylet(device, keylet, arguments));
    let devices: Vec<_> = (0..count).map(|_| Device::default()).collect();
    for batch in devices.chunks(20) {
        let joins =
            Vec::from_iter(batch.iter().map(|device| run(device, join.trim().trim_start_matches("keylet "))));
        joins.into_iter().for_each(|join| _ = join.finish().success());
        let _agents = Vec::from_iter(batch.iter().map(|device| run(device, "run")));
        for device in batch {
            wait::until("recovery to be set up", || {
                run(device, "status -o json").finish().json()["recovery"] == true
            });
        }
    }
    let old = Vec::from_iter(devices.iter().map(Device::wait_for_certificate));
    wait::poll(TIMEOUT, || old.iter().all(|old| old.validity.end < clock::now()).then_some(()));
    let csrs = || plane.get(CSRS)["items"].as_array().map_or(0, Vec::len);
    let before = csrs();

    let start = Instant::now();
    let agents = Vec::from_iter(devices.iter().map(|device| run(device, "run")));
    for (device, old) in devices.iter().zip(&old) {
        device.wait_for_certificate_after(old);
    }

    let mut table =
        Table::new(&format!("{count} agents started at once after their certificates have ended"));
    table.row("until all have recovered", start.elapsed().as_secs_f64(), "s");
    table.row("CSRs", (csrs() - before) as f64, "");
    table.row(
        "warnings logged",
        agents.iter().map(|it| it.log().matches("warning").count()).sum::<usize>() as f64,
        "",
    );
    table.print();
    Ok(())
}

impl Managed {
    pub fn start(keylet: &Path, signing_duration: String) -> Result<Managed> {
        // This is the controller manager's default rate limit.
        let controller_manager_args = vec!["--kube-api-qps=20".into()];
        let plane =
            ControlPlane::start(Options { signing_duration, controller_manager_args, ..Options::default() })?;
        process::run(&mut admin_command(keylet, &plane, "cluster init --recovery --max-lifetime 24h"))
            .success();
        let account = "/api/v1/namespaces/keylet-system/serviceaccounts/keylet-controller/token";
        let token = plane.create(account, &json!({"spec": {}}))["status"]["token"].take();
        let (host, port) = (Device::default(), Port::reserve());
        let kubeconfig =
            host.write("kubeconfig", plane.kubeconfig().token(token.as_str().expect("a token")).to_string());
        let mut command = host.program(keylet);
        command.args(["controller", "--kubeconfig", &kubeconfig, "--listen", &port.address().to_string()]);
        Ok(Managed { controller: Process::start(&mut command), port, host, plane })
    }
}

pub fn box_name(number: usize) -> String {
    format!("gw-{number:06}")
}

/// The label `site` of the box `number`.
pub fn site(number: usize) -> String {
    format!("site-{}", number % 40)
}

/// The CSV that lists `count` devices.
pub fn spreadsheet(count: usize) -> String {
    let row = |number| format!("{},device,{},{}\n", box_name(number), site(number), number % 4);
    format!("name,identity,label:site,label:ring\n{}", String::from_iter((0..count).map(row)))
}

/// Sends `requests` as the administrator, one after another on one connection.
pub fn send_all(plane: &ControlPlane, requests: impl Iterator<Item = Message>) -> Result<()> {
    let mut connection = tls::connect(plane.address(), &plane.serving.certificate, None)?;
    for request in requests {
        connection
            .exchange(&request.with("Authorization", &format!("Bearer {}", plane.admin_token())))?
            .success();
    }
    Ok(())
}

/// What the controller and a box have written once that has enrolled, set up recovery and checked in.
pub fn enrolment(number: usize) -> [Message; 2] {
    let (name, now) = (box_name(number), clock::now());
    let data = json!({
        "token": "abcdef",
        "enrolledKey": format!("sha256:{number:064x}"),
        "recoveryKey": RECOVERY_KEY,
        "notAfter": clock::format(now + clock::DAY),
    });
    let check_in: Value = json!({
        "v": 1, "at": now, "every": 21_600, "end": now + clock::DAY, "renew": now + 60_000, "back": 1,
        "agent": env!("CARGO_PKG_VERSION"), "ca": "0123456789ab", "by": "0123456789ab", "rt": "abcdef",
    });
    let lease = json!({"metadata": {"name": name, "annotations": {"keylet/check-in": check_in.to_string()}}});
    let patch =
        Message::request("PATCH", &format!("{RECORDS}/{name}")).with_body(json!({"data": data}).to_string());
    [
        patch.with("Content-Type", "application/merge-patch+json"),
        Message::request("POST", LEASES).with_json(&lease),
    ]
}
