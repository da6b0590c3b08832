//! A box whose only route to the cluster is a real OpenSSH tunnel or tinyproxy, in separate network namespaces.

use std::process::Command;

use keylet_tests::pki::{self, Authority, Template};
use keylet_tests::receiver::Receiver;
use keylet_tests::{Process, Scratch, process, tools};

use crate::control_planes::{self, SERVER_NAME};
use crate::fleet::wait_for_member;
use crate::network::IsolatedNetwork;
use crate::webhooks::plain;

const SERVICE: &str = "alerts.ops.svc";

/// An SSH jump host: an sshd in `far`, which is all that `near` can reach, at 127.0.0.1:2222.
struct JumpHost<'a> {
    near: &'a IsolatedNetwork,
    files: Scratch,
    _parts: (Process, [Process; 2]),
}

impl<'a> JumpHost<'a> {
    fn start(near: &'a IsolatedNetwork, far: &IsolatedNetwork) -> Self {
        let files = Scratch::new("ssh");
        let key = files.join("key");
        process::run(
            Command::new(tools::openssh("ssh-keygen").unwrap())
                .args(["-qN", "", "-ted25519", "-f"])
                .arg(&key),
        )
        .success();
        let key = key.display();
        let config = files.write(
            "sshd_config",
            format!("ListenAddress 127.0.0.1:2222\nHostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nPidFile none\n"),
        );
        // As root, sshd would need further users to drop its rights to.
        far.sandbox.replace_file("/etc/passwd", "root:x:0:0::/:/bin/sh\njump:x:1000:1000::/:/bin/sh\n");
        let mut sshd = far.sandbox.command("unshare");
        sshd.args(["--map-user=1000", "--map-group=1000"]).arg(tools::openssh("sshd").unwrap());
        let sshd = Process::start(sshd.arg("-Def").arg(config));
        sshd.wait_for_log("Server listening");
        Self { near, _parts: (sshd, near.link("127.0.0.1:2222", far, "127.0.0.1:2222")), files }
    }

    /// `ssh -D`, at 127.0.0.1:1080.
    fn tunnel(&self) -> Process {
        let mut ssh = self.near.sandbox.command(tools::openssh("ssh").unwrap());
        ssh.args([
            "-F/dev/null",
            "-vNp2222",
            "-D127.0.0.1:1080",
            "-oBatchMode=yes",
            "-oStrictHostKeyChecking=no",
        ]);
        let ssh = Process::start(
            ssh.args(["-oUserKnownHostsFile=/dev/null", "-i"])
                .arg(self.files.join("key"))
                .arg("jump@127.0.0.1"),
        );
        ssh.wait_for_log("Entering interactive session");
        ssh
    }
}

/// tinyproxy on `far`, which `near` reaches at 127.0.0.1:3128. It allows these ports only.
fn tinyproxy(
    near: &IsolatedNetwork,
    far: &IsolatedNetwork,
    ports: &[u16],
) -> (Process, [Process; 2], Scratch) {
    let files = Scratch::new("tinyproxy");
    let ports: String = ports.iter().map(|port| format!("ConnectPort {port}\n")).collect();
    let config = files.write("conf", format!("Listen 127.0.0.1\nPort 3128\nBasicAuth box hunter2\n{ports}"));
    let proxy = Process::start(far.sandbox.command(tools::tinyproxy().unwrap()).arg("-dc").arg(config));
    keylet_tests::wait::until("tinyproxy", || proxy.stdout().contains("Starting main loop"));
    (proxy, near.link("127.0.0.1:3128", far, "127.0.0.1:3128"), files)
}

fn service_hook(ca: &Authority, port: u16) -> String {
    format!(
        "{{service: {{namespace: ops, name: alerts, port: {port}, path: /keylet}}, caBundle: {}}}",
        pki::base64(ca.pem())
    )
}

#[test]
fn a_service_goes_through_ssh_while_localhost_stays_local_with_or_without_it() {
    let (plane, near, far, ca) =
        (control_planes::kubeadm(), IsolatedNetwork::new(), IsolatedNetwork::new(), Authority::new("ops"));
    let service = Receiver::start(Some(&ca.issue(&Template::server(&[SERVICE]))));
    let (local, far_localhost) = (Receiver::start(None), Receiver::start(None));
    far.name_host(SERVICE, "127.0.0.7");
    let _bridges = [
        near.bridge("127.0.0.1:6443", plane.address()),
        near.bridge(&local.address().to_string(), local.address()),
        far.bridge(&local.address().to_string(), far_localhost.address()),
        far.bridge("127.0.0.7:8443", service.address()),
    ];
    let jump = JumpHost::start(&near, &far);
    let tunnel = jump.tunnel();
    let device = near.sandbox.device();
    device.join(plane, "127.0.0.1:6443", &plane.token(), &[]).success();
    let hooks = [service_hook(&ca, 8443), plain(&local)].join(", ");
    device.configure(&format!("serviceTunnel: socks5://127.0.0.1:1080\nwebhooks: [{hooks}]"));
    let _daemon = device.daemon();

    assert_eq!(service.wait_for(1, "enrolled")["id"], local.wait_for(1, "enrolled")["id"]);
    assert_eq!(service.deliveries()[0].request.path, "/keylet");
    device.run(&["doctor"]).success().mentions(&[
        "route to https://alerts.ops.svc:8443: through socks5://127.0.0.1:1080",
        &format!("route to http://localhost:{}: direct", local.address().port()),
    ]);

    drop(tunnel);
    device.run(&["rotate"]).success();
    local.wait_for(1, "rotated");
    let warning = device.wait_for_reason("WebhookFailed").to_string();
    assert!(warning.contains(SERVICE) && warning.contains("socks5://127.0.0.1:1080"), "{warning}");

    let _tunnel = jump.tunnel();
    service.wait_for(1, "rotated");
    assert!(far_localhost.deliveries().is_empty());
}

#[test]
fn a_box_whose_only_way_out_is_tinyproxy_joins_rotates_checks_in_and_sends_events() {
    const PROXY: &str = "http://box:hunter2@127.0.0.1:3128";
    let (plane, near, far, ca) =
        (control_planes::kubeadm(), IsolatedNetwork::new(), IsolatedNetwork::new(), Authority::new("ops"));
    let receiver = Receiver::start(Some(&ca.issue(&Template::server(&[SERVICE, "hooks.keylet.test"]))));
    [SERVER_NAME, SERVICE, "hooks.keylet.test"].iter().for_each(|name| far.name_host(name, "127.0.0.7"));
    let _bridges =
        [far.bridge("127.0.0.7:6443", plane.address()), far.bridge("127.0.0.7:8443", receiver.address())];
    let _proxy = tinyproxy(&near, &far, &[6443, 8443]);
    let (device, token, server) = (near.sandbox.device(), plane.token(), format!("{SERVER_NAME}:6443"));

    let wrong = ["--proxy-url", &PROXY.replace("hunter2", "hunter3"), "--timeout", "15s"];
    let refused =
        device.join(plane, &server, &token, &wrong).exits(1).mentions(&["http://127.0.0.1:3128", "password"]);
    assert!(!refused.stderr.contains("hunter"));
    device.join(plane, &server, &token, &["--proxy-url", PROXY]).success();
    let hooks = [
        format!("{{url: 'https://hooks.keylet.test:8443/url', caBundle: {}}}", pki::base64(ca.pem())),
        service_hook(&ca, 8443),
        service_hook(&ca, 25),
    ];
    device.configure(&format!("serviceTunnel: {PROXY}\nwebhooks: [{}]", hooks.join(", ")));
    let device = device.with_env("HTTPS_PROXY", PROXY).with_env("NO_PROXY", SERVER_NAME);
    let daemon = device.daemon();
    receiver.wait_for(2, "enrolled");
    device.run(&["rotate"]).success();

    let renews = device.status()["identity"]["renewAt"].clone();
    wait_for_member(plane, &device, |member| member["renewAt"] == renews);
    receiver.wait_for(2, "rotated");
    let warning = device.wait_for_reason("WebhookFailed").to_string();
    assert!(
        warning.contains(":25 through the proxy http://127.0.0.1:3128") && warning.contains("403"),
        "{warning}"
    );
    assert!(![warning, daemon.log(), device.run(&["doctor"]).success().stdout].concat().contains("hunter"));
}
