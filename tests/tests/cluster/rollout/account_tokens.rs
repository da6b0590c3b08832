//! keylet's service-account tokens on a cluster without bootstrap-token authentication, across a change of signing key.

use keylet_tests::{Device, Options, wait};

use super::Admin;
use super::hosts::*;
use crate::controller::{Controller, SECRETS, bare_options, fleet_token, prepared};
use crate::fleet::wait_for_member;
use crate::support::*;

#[test]
fn service_account_tokens_replace_bootstrap_tokens_and_hold_back_the_pruning_of_their_key() {
    let api_server_args = vec!["--enable-bootstrap-token-auth=false".into()];
    let options = Options { api_server_args, signing_duration: "1h".into(), ..bare_options() };
    let mut plane = prepared(options, &["--recovery"]);
    let (admin, host, device) = (Admin::of(&plane), Host { plane: &plane, replica: None }, Device::default());
    let controller = Controller::start(&plane, &[]);

    let create = format!("token create --for {} --identity device --print-join-command", device.name);
    let line = admin.run(&create).success().mentions(&["accepts no bootstrap tokens"]).stdout;
    assert!(!plane.get(SECRETS).to_string().contains("bootstrap-token-"));
    let words: Vec<_> = line.split_whitespace().skip(1).collect();
    // The token signs nothing, so only the pin verifies the server.
    let (without_pin, wrong_pin) =
        (&words[..4], format!("--discovery-token-ca-cert-hash=sha256:{}", "0".repeat(64)));
    for flag in [wrong_pin.as_str(), "--discovery-token-unsafe-skip-ca-verification"] {
        assert_refused(&device.run(&[without_pin, &[flag]].concat()), &["pin"]);
    }
    device.run(&words).success();
    device.configure("checkIn: 1s");
    let daemon = device.daemon();
    wait_for_member(&plane, &device, |member| member["recovery"] == true);
    drop((daemon, controller));

    let old = fleet_token(&plane);
    admin.run("signing-key rotate").success();
    let rotator = start_controller(&admin, host, &plane.url());
    sync(&admin, &[host], "--wait");
    drop(rotator);

    assert_refused(&admin.run("signing-key prune --force"), &["recovery token", "token rotate"]);
    admin.run("token rotate").success();
    assert_ne!(key_id(&fleet_token(&plane)), key_id(&old));
    admin.run("signing-key prune --force").exits(1).mentions(&[&device.name, "have not reported"]);
    let _daemon = device.daemon();
    let pruned = wait::some("the pruning", || {
        Some(admin.run("signing-key prune --force")).filter(|it| it.succeeded())
    });
    pruned.mentions(&[&format!("for {}", device.name)]);

    // A server that caps the life of tokens shortens a named one, and can have no recovery token.
    plane.options.api_server_args.push("--service-account-max-token-expiration=1h".into());
    Host { plane: &plane, replica: None }.restart();
    admin.run("token create --for spare").success().mentions(&["sooner than --ttl"]);
    let before = admin.run("token list -o json").json();
    admin.run("token rotate").exits(1).mentions(&["--service-account-max-token-expiration"]);
    assert_eq!(admin.run("token list -o json").json(), before);
}
