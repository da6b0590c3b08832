//! Malformed, oversized and endless replies, which no real API server would send.

use keylet_tests::http::{self, Message};
use keylet_tests::{Action, Device, Interceptor};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

const CHUNKED: &str =
    "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n\r\n";
const UNFRAMED: &str = "HTTP/1.1 200 OK\r\nContent-Type: application/json\r\n\r\n";

/// Far less than any of the endless replies would take if it were kept.
const GROWTH_LIMIT_KB: u64 = 4096;

type Reply = Box<dyn Fn() -> Action + Send>;

fn hostile_replies() -> Vec<(&'static str, Reply)> {
    let endless = |start: &str, piece: &[u8]| -> Reply {
        let (start, piece) = (start.as_bytes().to_vec(), piece.repeat(16_000 / piece.len()));
        Box::new(move || Action::Endless(start.clone(), piece.clone()))
    };
    let whole = |bytes: &[u8]| -> Reply {
        let bytes = bytes.to_vec();
        Box::new(move || Action::Close(bytes.clone()))
    };
    let body = |body: &[u8]| whole(&Message::response(200, body).to_bytes());
    vec![
        ("an endless header", endless("HTTP/1.1 200 OK\r\nX: ", b"a")),
        ("endless headers", endless("HTTP/1.1 200 OK\r\n", b"X: a\r\n")),
        ("endless interim replies", endless("", b"HTTP/1.1 100 Continue\r\n\r\n")),
        ("an endless ignored string", endless(&format!("{UNFRAMED}{{\"x\":\""), b"a")),
        ("an endless wanted string", endless(&format!("{UNFRAMED}{{\"status\":{{\"certificate\":\""), b"a")),
        ("endless nesting", endless(&format!("{UNFRAMED}{{\"x\":"), b"[")),
        ("endless chunks", endless(CHUNKED, &http::chunk(&[b' '; 1000]))),
        ("an endless chunk size", endless(CHUNKED, b"0")),
        ("a chunk size that overflows", whole(format!("{CHUNKED}fffffffffffffffff\r\n").as_bytes())),
        (
            "a length that overflows",
            whole(b"HTTP/1.1 200 OK\r\nContent-Length: 99999999999999999999\r\n\r\n"),
        ),
        ("another protocol", whole(b"SSH-2.0-OpenSSH\r\n\r\n")),
        ("a captive portal", body(b"<html>Sign in</html>")),
        ("cut JSON", body(b"{\"status\":{\"conditions\":[")),
        ("the wrong types", body(b"{\"data\":7,\"status\":{\"conditions\":7}}")),
    ]
}

#[test]
fn the_daemon_reports_each_malformed_reply_in_bounded_memory_and_recovers() {
    let plane = control_planes::kubeadm();
    let (interceptor, device, daemon) = enrolled_behind_interceptor(plane);
    let (ordinary_kb, certificate) = (daemon.proc_status("VmHWM"), device.certificate());
    drop(daemon);
    device.configure("renewAfter: 1s");

    for (case, reply) in hostile_replies() {
        interceptor.set_rule(move |seen| {
            if seen.request.path.contains("certificatesigningrequests") { reply() } else { Action::Forward }
        });
        let mut daemon = device.daemon();
        // On a slow machine the deadline may come before the limit on size.
        device.wait_for_status(case, |status| {
            let problem = &status["problem"];
            problem["reason"] == "BadReply"
                || (case.contains("endless") && problem["reason"] == "ServerUnreachable")
        });
        assert!(daemon.is_running());
        assert!(daemon.proc_status("VmHWM") < ordinary_kb + GROWTH_LIMIT_KB, "{case}");
    }

    assert_eq!(device.certificate(), certificate);
    interceptor.forward_all();
    device.run(&["rotate"]).success();
}

#[test]
fn an_unverified_server_gets_an_error_out_of_join_and_never_a_panic() {
    let plane = control_planes::kubeadm();
    let attempts: Vec<_> = hostile_replies()
        .into_iter()
        .map(|(case, reply)| {
            let (interceptor, device) = (Interceptor::start(plane), Device::default());
            interceptor.set_rule(move |_| reply());
            (
                case,
                device.start_join(plane, &interceptor.endpoint(), UNKNOWN_TOKEN, &["--timeout", "2s"]),
                interceptor,
                device,
            )
        })
        .collect();
    for (case, join, interceptor, _device) in attempts {
        eprintln!("{case}");
        assert_refused(&join.finish().exits(1), &[]);
        assert!(interceptor.matching(|seen| seen.has_credential()).is_empty());
    }
}

#[test]
fn large_and_oddly_escaped_members_that_keylet_does_not_need_are_skipped() {
    let plane = control_planes::kubeadm();
    let (interceptor, device) = (Interceptor::start(plane), Device::default());
    interceptor.set_rule(|seen| {
        if !seen.creates_csr() && !seen.request.path.contains("cluster-info") {
            return Action::Forward;
        }
        Action::Edit(Box::new(|reply| {
            let padding = format!(r#"{{"padding":"{}","#, r"\ud83d\udd11\u003c".repeat(60_000));
            let body = reply.text().replacen('{', &padding, 1);
            reply.with_body(body)
        }))
    });
    device.join(plane, &interceptor.endpoint(), &plane.token(), &[]).success();
}

#[test]
fn a_servers_message_cannot_control_the_terminal_or_forge_a_log_line() {
    let plane = control_planes::kubeadm();
    let interceptor = Interceptor::start(plane);
    let status = json!({"kind": "Status", "code": 500, "message": "marker\u{1b}[2J\nforged line"});
    interceptor.set_rule(move |_| Action::Reply(Message::response(500, "").with_json(&status)));
    let device = bootstrapped(plane, &interceptor.url());
    let daemon = device.daemon();
    device.wait_for_reason("ServerError");
    daemon.wait_for_log("marker");

    for text in [daemon.log(), device.run(&["status"]).mentions(&["marker"]).stdout] {
        assert!(!text.contains('\u{1b}') && !text.lines().any(|line| line.starts_with("forged")), "{text:?}");
    }
}

#[test]
fn a_redirect_is_not_followed() {
    let plane = control_planes::kubeadm();
    let (interceptor, elsewhere) = (Interceptor::start(plane), Interceptor::start(plane));
    let location = elsewhere.url();
    interceptor.set_rule(move |_| Action::Reply(Message::response(307, "").with("Location", &location)));
    let device = bootstrapped(plane, &interceptor.url());
    let _daemon = device.daemon();
    interceptor.wait_for(2, |_| true);
    assert_eq!(elsewhere.connections(), 0);
}
