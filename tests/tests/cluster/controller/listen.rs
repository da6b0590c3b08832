//! `keylet controller --listen`: its probes and its metrics.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use keylet_tests::listener::Port;
use keylet_tests::prometheus::get;
use keylet_tests::{Device, NetworkFault, Relay, process, tools, wait};

use super::csr_builder::{Request, Requester, Subject, enrol};
use super::{Controller, bare_options, prepared};
use crate::fleet::fleet;

#[test]
fn readiness_follows_the_watches_and_a_scrape_needs_no_server() {
    let (plane, port) = (&prepared(bare_options(), &[]), Port::reserve());
    let (relay, address) = (Relay::start(plane.address()), port.address());
    let controller = Controller::behind(plane, &relay.url(), &["--listen", &address.to_string()]);
    let status = |path| get(address, path).map(|reply| reply.status);
    let scrape = || get(address, "/metrics").unwrap().success().text();
    wait::until("readiness", || status("/readyz") == Some(200));
    enrol(plane, &Subject::device("gw-1"), "gw-1", "device");
    Request::of(&Subject::device("gw-2")).is_denied(plane, Requester::User(&Subject::device("gw-1")), "");
    fleet(plane, &["add", "gw-3"]).success();
    let unsigned = Request::of(&Subject::node("other")).with(|request| request.signer = "example.com/nobody");
    unsigned.submit(plane, Requester::User(&Subject::device("gw-1")));

    let printed = fleet(plane, &["list", "-o", "prometheus"]).success().stdout;
    wait::until("the same fleet series", || scrape().ends_with(&printed));
    for line in [
        r#"keylet_fleet_boxes{state="listed"} 1"#,
        r#"keylet_fleet_box_silent{box="gw-1",identity="device"} 1"#,
        r#"keylet_controller_csr_decisions_total{decision="approved",reason="Enrolment"} 1"#,
        r#"keylet_controller_csr_decisions_total{decision="denied""#,
        "keylet_controller_cluster_unsafe 0",
    ] {
        wait::until(line, || scrape().contains(line));
    }
    let mut lint = Command::new("sh");
    let file = Device::default();
    lint.args(["-c", r#""$0" check metrics <"$1""#])
        .arg(tools::promtool().unwrap())
        .arg(file.write("m", scrape()));
    process::run(&mut lint).success();

    // Clients that say nothing, or nonsense, keep no probe out.
    let _silent = TcpStream::connect(address).unwrap();
    TcpStream::connect(address).unwrap().write_all(b"\x16\x03\x01\xff\r\n\r\n").unwrap();
    assert_eq!([status("/healthz"), status("/nothing")], [Some(200), Some(404)]);
    let taken = controller.host.run(&["controller", "--listen", &address.to_string()]);
    taken.exits(1).mentions(&["cannot listen"]);

    relay.set(NetworkFault::Reset);
    wait::until("unreadiness", || status("/readyz") == Some(503));
    assert!(status("/healthz") == Some(200) && scrape().ends_with(&printed));
    assert!(scrape().contains("\"} 0\n# HELP keylet_controller_csr_decisions_total"));
    relay.set(NetworkFault::None);
    wait::until("readiness again", || status("/readyz") == Some(200));
}
