//! Moving the API server to another address, as docs/moving.md has it. Each address is a relay or an interceptor.

use std::fs;

use keylet_tests::client::{Endpoint, Traffic};
use keylet_tests::listener::Port;
use keylet_tests::relay::NetworkFault;
use keylet_tests::{ControlPlane, Device, Interceptor, Options, Process, Relay, clock, wait};
use serde_json::json;

use super::Admin;
use crate::control_planes;
use crate::controller::{Controller, bare_options, prepared, token};
use crate::support::*;

const STATUS: &str = "endpoint status";

fn start(plane: &ControlPlane, at: &str, settings: &str) -> (Device, Process) {
    let device = Device::default();
    device.configure(&format!("checkIn: 2s\noutputs: [{{dir: out}}]\n{settings}"));
    device.join(plane, at, &plane.token(), &[]).success();
    let daemon = device.daemon();
    (device, daemon)
}

fn wait_until_it_uses(device: &Device, url: &str) {
    for file in ["state/kubeconfig", "out/kubeconfig"] {
        wait::until(file, || fs::read_to_string(device.path(file)).is_ok_and(|text| text.contains(url)));
    }
}

#[test]
fn a_running_fleet_moves_to_a_new_address_and_the_old_one_is_closed() {
    let plane = control_planes::private(Options::default());
    let ([old, new], admin) = ([(); 2].map(|()| Relay::start(plane.address())), Admin::of(&plane));
    assert_refused(&admin.run(&format!("endpoint add {}", new.url())), &["cluster init"]);
    admin.run("cluster init").success();
    let at_old = old.address().to_string();
    let mut fleet: Vec<_> =
        (0..5).map(|_| start(&plane, &at_old, "localProxy: {listen: 'unix:api.sock'}")).collect();
    let (configured, _daemon) = start(&plane, &at_old, &format!("servers: ['{}']", old.url()));
    wait::until("all to check in", || admin.report(STATUS)["boxes"] == 6);
    let (late, daemon) = fleet.pop().unwrap();
    drop(daemon);
    let traffic: Vec<_> =
        fleet.iter().map(|(it, _)| Traffic::start(&Endpoint::Unix(it.directory.join("api.sock")))).collect();
    let remove_old = format!("endpoint remove {}", old.url());
    assert_refused(&admin.run(&remove_old), &[&late.name, &configured.name]);

    admin.run(&format!("endpoint add {}", new.url())).success();
    let report = admin.wait_for(STATUS, "distribute", &[&late.name]);
    assert_eq!(report["endpoints"], json!([{"url": new.url(), "role": "new", "provenBy": 5, "usedBy": 0}]));
    admin.wait_for(&format!("{STATUS} --ignore {}", late.name), "done", &[]);
    assert_refused(&admin.run(&remove_old), &[&late.name, "learned no address"]);
    let daemon = late.daemon();
    admin.run("endpoint status --wait").success().mentions(&["safe (done)"]);
    drop(daemon);

    admin.run(&remove_old).success();
    admin.wait_for(STATUS, "forget", &[&late.name, &configured.name]);
    fleet.iter().for_each(|(device, _)| wait_until_it_uses(device, &new.url()));
    assert_refused(
        &admin.run(&format!("endpoint remove {}", new.url())),
        &[&fleet[0].0.name, "no other address"],
    );
    old.set(NetworkFault::Reset);
    let _daemon = late.daemon();

    admin.wait_for(STATUS, "done", &[]);
    for device in fleet.iter().map(|(device, _)| device).chain([&late, &configured]) {
        wait_until_it_uses(device, &new.url());
        device.run(&["rotate"]).success();
    }
    assert_kubectl_works(&plane, &late);
    traffic.into_iter().for_each(Traffic::assert_flawless);
    // `servers` wins as soon as it works again.
    configured.wait_for_reason("NewServerUnusable");
    old.set(NetworkFault::None);
    wait_until_it_uses(&configured, &old.url());
}

#[test]
fn an_address_that_a_box_cannot_reach_displaces_nothing_and_known_ones_cost_no_request() {
    let plane = control_planes::private(Options::default());
    let ([old, new], admin, closed) =
        ([(); 2].map(|()| Interceptor::start(&plane)), Admin::of(&plane), Port::reserve());
    let (unreachable, typo) = (Relay::start(plane.address()), format!("https://{}", closed.address()));
    unreachable.set(NetworkFault::Reset);
    admin.run("cluster init").success();
    let (device, _daemon) = start(&plane, &old.endpoint(), "");
    let is_check_in =
        |seen: &keylet_tests::interceptor::RecordedRequest| seen.request.path.contains("/leases/");
    // The requests from one check-in up to the third after it. Only some check-ins read the recovery token.
    let three_check_ins = || {
        let done = old.matching(is_check_in).len();
        old.wait_for(done + 4, is_check_in);
        let paths: Vec<_> = old.seen().into_iter().map(|seen| seen.request.path).collect();
        let starts: Vec<_> = (0..paths.len()).filter(|at| paths[*at].contains("/leases/")).collect();
        let window = paths[starts[done]..starts[done + 3]].iter();
        let mut paths = Vec::from_iter(window.filter(|path| !path.ends_with("/recovery-token")).cloned());
        // A slow check-in may ask for the version of the CAs, and then find that a full read is due.
        paths.dedup();
        paths
    };
    old.wait_for(2, is_check_in);
    let before = three_check_ins();

    admin.run(&format!("endpoint add {}", new.url())).success();
    admin.wait_for(STATUS, "done", &[]);
    let (state, proofs) =
        (fs::metadata(device.path("state/state.json")).unwrap().modified().unwrap(), new.seen());
    assert!(proofs.len() == 1 && proofs[0].has_credential());
    assert_eq!((three_check_ins(), new.seen().len()), (before, 1));
    assert_eq!(fs::metadata(device.path("state/state.json")).unwrap().modified().unwrap(), state);

    admin.run("fleet add on-a-shelf").success();
    let not_waited_for = ["are not waited for: on-a-shelf"];
    admin.run(STATUS).success().mentions(&not_waited_for);
    admin.run(&format!("endpoint add {typo}")).success().mentions(&["does not work from here"]);
    admin.run(&format!("endpoint remove {typo}")).success().mentions(&not_waited_for);
    admin.run(&format!("endpoint add {}", unreachable.url())).success();
    admin.run(&format!("endpoint remove {}", new.url())).success();
    admin.wait_for(STATUS, "distribute", &[&device.name]);
    assert_refused(&admin.run(&format!("endpoint remove {}", old.url())), &[&device.name]);
    admin.run(&format!("endpoint remove {} --ignore {}", old.url(), device.name)).success();
    three_check_ins();
    wait_until_it_uses(&device, &old.url());
    assert!(device.status()["problem"].is_null());

    unreachable.set(NetworkFault::None);
    admin.run(&format!("endpoint add {}", unreachable.url())).success();
    wait_until_it_uses(&device, &unreachable.url());
}

#[test]
fn a_box_recovers_at_an_address_that_it_has_only_heard_of() {
    let plane = prepared(bare_options(), &["--recovery"]);
    let (_controller, admin) = (Controller::start(&plane, &[]), Admin::of(&plane));
    let ([old, new], device) = ([(); 2].map(|()| Relay::start(plane.address())), Device::default());
    new.set(NetworkFault::Reset);
    admin.run(&format!("endpoint add {}", new.url())).success();
    let token = token(&plane, &["--for", &device.name, "--identity", "device"]);
    device.join(&plane, &old.address().to_string(), &token, &["--identity", "device"]).success();
    let daemon = device.daemon();
    device.wait_for_status("the means to recover", |status| status["recovery"] == true);
    wait::until("it to be stored", || {
        fs::read_to_string(device.path("state/state.json")).unwrap().contains(&new.url())
    });
    switch_off(&device, daemon);
    let ended = device.certificate().unwrap();
    wait::until("the certificate's end", || clock::now() > ended.validity.end);
    old.set(NetworkFault::Reset);
    new.set(NetworkFault::None);

    let _daemon = device.daemon();

    device.wait_for_certificate_after(&ended);
    assert_eq!(device.wait_for_state("valid")["server"], new.url());
    admin.wait_for(STATUS, "done", &[]);
}
