//! `keylet credential`, the exec plugin that keeps a long-running client's credential current.

use keylet_tests::client::{LocalProxy, Traffic, with_keylet_credential};
use keylet_tests::clock;
use keylet_tests::http::Message;
use keylet_tests::pki::{Certificate, Template};
use keylet_tests::{Device, wait};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

#[test]
fn an_inline_token_replaced_three_times_fails_only_the_plain_client() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let mut token = plane.token();
    let write = |token: &str| device.write("source", plane.kubeconfig().token(token).to_string());
    let source = write(&token);
    let plugged = with_keylet_credential(plane.kubeconfig(), &device, &["--kubeconfig", &source]);
    let plain = LocalProxy::kubectl(plane, &source);
    let through_credential = LocalProxy::kubectl(plane, device.write("plugged", plugged.to_string()));
    let through_proxy = LocalProxy::keylet(&device, &["--kubeconfig", &source]);
    assert_eq!(plain.user(), token_user(&token));
    let traffic = [Traffic::start(&through_credential), Traffic::start(&through_proxy)];

    for _ in 0..3 {
        let old = std::mem::replace(&mut token, plane.token());
        write(&token);
        through_credential.wait_for_user(&token_user(&token));
        plane.delete_token(&old);
        wait::until("the old token to get 401", || !plane.accepts(&old));

        assert_eq!(plain.send(&Message::get("/api")).status, 401);
        assert_eq!(through_proxy.user(), token_user(&token));
    }

    traffic.into_iter().for_each(Traffic::assert_flawless);
}

#[test]
fn the_boxs_own_credential_may_be_cached_for_ten_seconds() {
    let device = Device::joined(control_planes::kubeadm());
    let before = clock::now();
    let credential = device.run(&["credential"]).success().json();
    let status = &credential["status"];

    assert_eq!(credential["kind"], "ExecCredential");
    assert_eq!(
        Certificate::from_pem(status["clientCertificateData"].as_str().unwrap().as_bytes()),
        device.certificate()
    );
    assert!(status["clientKeyData"].as_str().unwrap().contains("PRIVATE KEY"));
    assert!(
        (before + 9..=clock::now() + 11)
            .contains(&clock::parse(status["expirationTimestamp"].as_str().unwrap()))
    );
}

#[test]
fn a_cached_credential_expires_no_later_than_its_certificate() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    // A slow start may find the certificate dead already; then try again.
    wait::until("a credential near its end", || {
        let pair = plane.client_ca().issue(&Template::user("ending").valid(lasting(7)));
        let source = device.write("source", plane.kubeconfig().pair(&pair).to_string());
        let output = device.run(&["credential", "--kubeconfig", &source]);
        if output.succeeded() {
            let end = clock::parse(output.json()["status"]["expirationTimestamp"].as_str().unwrap());
            assert!(
                end <= pair.certificate.validity.end || clock::now() >= pair.certificate.validity.end - 2
            );
        }
        output.succeeded()
    });
}

#[test]
fn the_reply_is_in_the_version_that_the_client_asks_for() {
    let plane = control_planes::kubeadm();
    let token = plane.token();
    for version in ["client.authentication.k8s.io/v1", "client.authentication.k8s.io/v1beta1"] {
        let info = json!({"kind": "ExecCredential", "apiVersion": version, "spec": {"interactive": false}});
        let device = Device::default().with_env("KUBERNETES_EXEC_INFO", &info.to_string());
        let source = device.write("source", plane.kubeconfig().token(&token).to_string());
        let credential = device.run(&["credential", "--kubeconfig", &source]).success().json();
        assert_eq!(credential["apiVersion"], version);
        assert_eq!(bearer_user(plane, credential["status"]["token"].as_str().unwrap()), token_user(&token));
    }
}

#[test]
fn without_an_identity_no_credential_is_printed() {
    let output = Device::default().run(&["credential"]).exits(1);
    assert_refused(&output, &["no identity"]);
    assert_eq!(output.stdout, "");
}
