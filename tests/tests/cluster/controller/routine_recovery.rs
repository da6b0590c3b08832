//! Recovery as an everyday event, which it is under `--max-lifetime`.

use keylet_tests::pki::Certificate;
use keylet_tests::{Device, clock, wait};
use serde_json::json;

use super::{join, managed, record};
use crate::support::switch_off;

const BOXES: usize = 8;

#[test]
fn boxes_that_return_together_each_send_one_request_and_their_apps_follow_without_a_warning() {
    let (plane, devices) = (managed(), [(); BOXES].map(|()| Device::default()));
    let account = &devices[0].name;
    plane.create("/api/v1/namespaces/default/serviceaccounts", &json!({"metadata": {"name": account}}));
    let rule = json!({"apiGroups": [""], "resources": ["serviceaccounts/token"], "resourceNames": [account], "verbs": ["create"]});
    plane.create(
        "/apis/rbac.authorization.k8s.io/v1/clusterroles",
        &json!({"metadata": {"name": account}, "rules": [rule]}),
    );
    plane.bind(account, "keylet:apps:telemetry");
    let certificates = |device: &Device| {
        let [app, output] =
            ["app/tls.crt", "output/tls.crt"].map(|file| Certificate::read(device.path(file).as_ref()));
        Some([device.certificate()?, app?, output?])
    };
    let token = |device: &Device| std::fs::read_to_string(device.path("token")).ok();
    for device in &devices {
        let [app, output, file] = ["app", "output", "token"].map(|name| device.path(name));
        device.configure(&format!(
            "certificates: [{{app: telemetry, dir: {app}}}]\noutputs: [{{dir: {output}}}]\n\
             tokens: [{{serviceAccount: default/{account}, app: telemetry, audience: broker, file: {file}}}]"
        ));
        join(plane, device, &["--for", &device.name, "--identity", "device"]).success();
        let daemon = device.daemon();
        device.wait_for_status("recovery, a token and the certificates", |status| {
            status["recovery"] == true && token(device).is_some() && certificates(device).is_some()
        });
        switch_off(device, daemon);
    }
    let has_ended = |certificate: &Certificate| certificate.validity.end < clock::now();
    wait::until("all to end", || {
        devices.iter().all(|device| certificates(device).unwrap().iter().all(has_ended))
    });
    // As a reboot empties /run.
    devices.iter().for_each(|device| std::fs::remove_file(device.path("token")).unwrap());

    let daemons = devices.each_ref().map(Device::daemon);

    for (device, daemon) in devices.iter().zip(daemons) {
        wait::until("new certificates", || {
            certificates(device).is_some_and(|all| !all.iter().any(has_ended))
        });
        wait::until("a new token", || token(device).is_some());
        let log = daemon.terminate().stderr;
        // On a busy machine a request may wait for over a second, which is worth a warning.
        let mut lines = log.lines().filter(|line| !line.contains("the request keylet-"));
        assert!(!lines.any(|line| line.starts_with("warning") || line.starts_with("error")), "{log}");
        let recoveries =
            plane.csrs(&device.name).into_iter().filter(|csr| csr.0.to_string().contains("keylet:recover"));
        assert_eq!((recoveries.count(), &record(plane, &device.name)["recoveries"]), (1, &json!("1")));
    }
}
