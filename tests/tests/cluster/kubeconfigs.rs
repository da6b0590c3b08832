//! keylet reads every kubeconfig that kubectl reads, with the same result.

use std::process::Command;

use keylet_tests::client::LocalProxy;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::pki::{self, Authority, Key, KeyType, Template};
use keylet_tests::{Action, Device, Interceptor, Sandbox, process, tools};
use serde_json::json;

use crate::control_planes;
use crate::support::*;

/// Asserts that the server sees `user` both from kubectl and through keylet, each given `args` and
/// the box's environment.
#[track_caller]
fn assert_both_see(user: &str, device: &Device, args: &[&str], case: &str) {
    let mut kubectl = device.program(control_planes::kubeadm().binaries.path("kubectl"));
    assert_eq!(kubectl_user(kubectl.args(args)), user, "kubectl, {case}");
    assert_eq!(LocalProxy::keylet(device, args).user(), user, "keylet, {case}");
}

#[track_caller]
fn assert_read_alike(user: &str, device: &Device, text: impl AsRef<[u8]>, case: &str) {
    assert_both_see(user, device, &["--kubeconfig", &device.write("etc/kubeconfig", text)], case);
}

/// What `keylet credential` says to a kubeconfig that it cannot use.
#[track_caller]
fn assert_unusable(text: impl AsRef<[u8]>, words: &[&str]) {
    let device = Device::default();
    assert_refused(&device.run(&["credential", "--kubeconfig", &device.write("bad.yaml", text)]), words);
}

#[test]
fn yaml_is_read_as_any_tool_or_editor_writes_it() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (token, url, ca) = (plane.token(), plane.url(), pki::base64(plane.ca.pem()));
    let plain = plane.kubeconfig().token(&token).to_string();
    let source = device.write("plain", &plain);
    let view = |format| {
        process::run(plane.kubectl(&source).args(["config", "view", "--raw", "-o", format])).success().stdout
    };
    let wrapped: String =
        ca.as_bytes().chunks(76).map(|line| format!("\n      {}", str::from_utf8(line).unwrap())).collect();
    let head = "current-context: c\ncontexts: [{name: c, context: {cluster: c, user: u}}]";
    let cluster =
        format!("clusters: [{{name: c, cluster: {{server: '{url}', certificate-authority-data: {ca}}}}}]");
    let utf16: Vec<u8> = format!("\u{feff}{plain}").encode_utf16().flat_map(u16::to_le_bytes).collect();

    assert_read_alike(&token_user(&token), &device, utf16, "UTF-16, as PowerShell redirects it");
    for (case, text) in [
        ("kubectl's YAML", view("yaml")),
        ("kubectl's JSON", view("json")),
        ("JSON with tabs", view("json").replace("    ", "\t")),
        ("CRLF and a byte order mark", format!("\u{feff}{}", plain.replace('\n', "\r\n"))),
        (
            "comments and a second document",
            format!("# mine\n---\n{}---\nusers: 7\n", plain.replace('\n', " # note\n\n")),
        ),
        ("flow style, no kind", format!("{head}\n{cluster}\nusers: [{{name: u, user: {{token: {token}}}}}]")),
        (
            "brackets that close under their key, or further left",
            format!(
                "{head}\n{cluster}\nusers:\n- name: u\n  user: {{\n    \"token\": \"{token}\"\n  }}\n  x: [\n'a',\nb\n]\n"
            ),
        ),
        ("wrapped base64", plain.replace(&format!("\"{ca}\""), &format!("|{wrapped}"))),
        ("a folded scalar", plain.replace(&format!("\"{token}\""), &format!(">-\n      {token}"))),
        (
            "escapes and a tag",
            plain.replace(&format!("\"{token}\""), &format!("!!str \"{}\"", token.replace('.', "\\u002e"))),
        ),
        (
            "anchors and a merge key",
            format!(
                "x: &base {{token: {token}}}\n{head}\n{cluster}\nusers: [{{name: u, user: {{<<: *base}}}}]"
            ),
        ),
        ("YAML 1.1 booleans", plain.replace("    server:", "    insecure-skip-tls-verify: no\n    server:")),
        (
            "unknown and null members",
            format!(
                "preferences: null\nextensions: [{{name: e, extension: {{a: [1]}}}}]\nlater: {{}}\n{plain}"
            ),
        ),
        (
            "a broken user that is not chosen",
            format!("{plain}- name: other\n  user: {{auth-provider: {{name: gcp}}, client-key: /absent}}\n"),
        ),
    ] {
        assert_read_alike(&token_user(&token), &device, text, case);
    }
}

#[test]
fn paths_and_precedence_match_kubectl() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (pair, token, inline) = (user_pair(plane, "by-certificate"), plane.token(), plane.token());
    device.write("etc/pki/ca.crt", format!("a note\n{}\n{}", Authority::new("unused").pem(), plane.ca.pem()));
    device.write("etc/both.pem", pair.key.pem() + &pair.certificate.pem());
    device.write("token", format!("  {token}\r\n"));
    let base = || plane.kubeconfig().ca_file("pki/ca.crt");
    let stranger = Authority::new("stranger").issue(&Template::user("stranger"));
    let never_runs = json!({"apiVersion": "client.authentication.k8s.io/v1beta1", "command": "false"});

    for (case, kubeconfig, user) in [
        (
            "one file for both",
            base().user("client-certificate", "both.pem").user("client-key", "./both.pem"),
            "by-certificate".into(),
        ),
        ("a relative token file", base().user("tokenFile", "../token"), token_user(&token)),
        (
            "the file beats the inline token",
            base().user("tokenFile", "../token").token(&inline),
            token_user(&token),
        ),
        ("the certificate beats the token", base().pair(&pair).token(&token), "by-certificate".into()),
        ("both are sent", base().pair(&stranger).token(&token), token_user(&token)),
        ("a token disables the plugin", base().token(&token).user("exec", never_runs), token_user(&token)),
        ("a trailing slash", base().server(&format!("{}/", plane.url())).token(&token), token_user(&token)),
    ] {
        assert_read_alike(&user, &device, kubeconfig.to_string(), case);
    }
}

#[test]
fn every_pem_key_form_is_read() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let openssl =
        |args: &[&str]| process::run(Command::new(tools::openssl().unwrap()).args(args)).success().stdout;
    let p384 = openssl(&["genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-384"]);
    let ed25519 = openssl(&["genpkey", "-algorithm", "ED25519"]);
    let parameters = openssl(&["ecparam", "-name", "prime256v1"]);
    let keys = [
        ("p256", Key::generate(KeyType::Ec)),
        ("rsa", Key::generate(KeyType::Rsa)),
        ("p384", Key::from_pem(&p384)),
        ("ed25519", Key::from_pem(&ed25519)),
    ];
    for (name, key) in keys {
        let pair = plane.client_ca().issue_for(&Template::user(name), key);
        let mut forms = vec![pair.key.pem()];
        let file = device.write("pkcs8", pair.key.pem());
        if name != "ed25519" {
            forms.push(openssl(&["pkey", "-traditional", "-in", &file]));
        }
        if name == "p256" {
            forms.push(parameters.clone() + &forms[1]);
            forms.push(openssl(&["ec", "-no_public", "-in", &file]));
        }
        for (number, form) in forms.iter().enumerate() {
            let kubeconfig = plane.kubeconfig().pair(&pair).user("client-key-data", pki::base64(form));
            assert_read_alike(name, &device, kubeconfig.to_string(), &format!("{name}, form {number}"));
        }
    }
}

#[test]
fn a_key_that_cannot_be_used_is_named() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let pair = user_pair(plane, "a");
    let file = device.write("key", pair.key.pem());
    let encrypt = ["pkey", "-aes128", "-passout", "pass:secret", "-in", &file];
    let p521 = ["genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-521"];
    for (args, word) in [(&encrypt[..], "encrypted"), (&p521, "P-256")] {
        let key = process::run(Command::new(tools::openssl().unwrap()).args(args)).success().stdout;
        assert_unusable(
            plane.kubeconfig().pair(&pair).user("client-key-data", pki::base64(key)).to_string(),
            &[word],
        );
    }
}

#[test]
fn in_a_kubeconfig_list_the_first_to_define_a_name_wins() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (first, second) = (plane.token(), plane.token());
    device.write("a/token", &first);
    device.write("b/ca.crt", plane.ca.pem());
    let list = [
        device.path("absent"),
        String::new(),
        device.write("empty", ""),
        device.write("a/config", "users: [{name: rig, user: {tokenFile: token}}]"),
        device.write("b/config", plane.kubeconfig().ca_file("ca.crt").token(&second).to_string()),
    ];
    assert_both_see(
        &token_user(&first),
        &device.without_state_flag().with_env("KUBECONFIG", &list.join(":")),
        &[],
        "a list",
    );
}

#[test]
fn a_path_prefix_and_a_tls_server_name_are_honoured() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (gateway, token) = (Interceptor::start(plane), plane.token());
    gateway.set_certificate(&plane.ca.issue(&Template::server(&["gateway.keylet.test"])));
    gateway.set_rule(|seen| match seen.request.path.strip_prefix("/clusters/one") {
        Some(path) => Action::ForwardTo(path.into()),
        None => Action::Reply(status_reply(404, "no such cluster")),
    });
    let server = format!("{}/clusters/one", gateway.url());
    let kubeconfig =
        plane.kubeconfig().server(&server).cluster("tls-server-name", "gateway.keylet.test").token(&token);

    assert_read_alike(&token_user(&token), &device, kubeconfig.to_string(), "a gateway");

    device.write_bootstrap(&kubeconfig);
    let _daemon = device.daemon();
    device.wait_for_state("valid");
    assert_kubectl_works(plane, &device);
    assert!(gateway.seen().iter().all(|seen| seen.server_name.as_deref() == Some("gateway.keylet.test")));
}

#[test]
fn without_a_ca_the_systems_roots_are_used() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let text = Kubeconfig::new(&plane.url(), "").token(&token).to_string();
    let untrusting = LocalProxy::keylet(&device, &["--kubeconfig", &device.write("source", &text)]);
    assert!(untrusting.user().starts_with("HTTP 50"));

    let roots = device.write("roots.pem", plane.ca.pem());
    assert_read_alike(&token_user(&token), &device.with_env("SSL_CERT_FILE", &roots), text, "system roots");
}

#[test]
fn skipping_verification_warns_and_never_enrols() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let (interceptor, token) = (Interceptor::start(plane), plane.token());
    let insecure =
        Kubeconfig::new(&interceptor.url(), "").cluster("insecure-skip-tls-verify", true).token(&token);
    device.write_bootstrap(&insecure);
    let daemon = device.daemon();
    device.wait_for_status("a refusal", |status| status.to_string().contains("insecure-skip-tls-verify"));
    drop(daemon);
    assert!(interceptor.seen().is_empty());

    let proxy = LocalProxy::keylet(&device, &["--kubeconfig", &device.path("bootstrap.kubeconfig")]);
    assert_eq!(proxy.user(), token_user(&token));
    proxy.process.wait_for_log("insecure-skip-tls-verify");
}

#[test]
fn in_a_pod_the_service_account_is_used_and_followed() {
    let (plane, sandbox) = (control_planes::kubeadm(), Sandbox::on_this_network());
    let port = plane.address().port().to_string();
    let device = sandbox
        .device()
        .without_state_flag()
        .with_env("KUBERNETES_SERVICE_HOST", "127.0.0.1")
        .with_env("KUBERNETES_SERVICE_PORT", &port);
    let mount_token_of = |account: &str| {
        let accounts = "/api/v1/namespaces/kube-public/serviceaccounts";
        plane.create(accounts, &json!({"metadata": {"name": account}}));
        let issued = plane.create(&format!("{accounts}/{account}/token"), &json!({"spec": {}}));
        device.write("volume/token", issued["status"]["token"].as_str().unwrap());
        format!("system:serviceaccount:kube-public:{account}")
    };
    let first = mount_token_of("first");
    device.write("volume/ca.crt", plane.ca.pem());
    let script = r#"mount -t tmpfs run /var/run/; mkdir -p "$2"; mount --bind "$1" "$2""#;
    sandbox.sh(script, &[&device.path("volume"), "/var/run/secrets/kubernetes.io/serviceaccount"]);

    assert_both_see(&first, &device, &[], "in-cluster");
    let proxy = LocalProxy::keylet(&device, &[]);
    proxy.wait_for_user(&mount_token_of("second"));
    proxy.process.wait_for_log("using the pod's service account");
}

#[test]
fn what_kubectl_refuses_is_refused_with_the_reason() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let good = plane.kubeconfig().token(&plane.token());
    let certificate = pki::base64(user_pair(plane, "a").certificate.pem());
    let ca_file = device.write("ca.crt", plane.ca.pem());
    for (text, words) in [
        (good.to_string().replace("    cluster: rig", "    cluster: rig: x"), &["bad.yaml", "line 7"][..]),
        (good.to_string().replace("current-context: rig", "current-context: gone"), &["gone"]),
        (format!("{good}- {{name: rig, user: {{}}}}\n"), &["`rig`"]),
        (good.clone().cluster("certificate-authority", ca_file).to_string(), &["certificate-authority"]),
        (good.clone().cluster("insecure-skip-tls-verify", true).to_string(), &["insecure-skip-tls-verify"]),
        (
            good.clone().cluster("certificate-authority-data", "not base64!").to_string(),
            &["certificate-authority-data"],
        ),
        (plane.kubeconfig().user("client-certificate-data", certificate).to_string(), &["client-key"]),
        (plane.kubeconfig().user("tokenFile", "absent-token").to_string(), &["absent-token"]),
    ] {
        let kubectl =
            process::run(plane.kubectl(device.write("bad.yaml", &text)).args(["get", "--raw", "/api"]));
        assert!(!kubectl.succeeded(), "kubectl reads {text}");
        let listen = format!("unix:{}", device.path("api.sock"));
        let proxy = device.spawn(&["proxy", "--kubeconfig", &device.path("bad.yaml"), "--listen", &listen]);
        words.iter().for_each(|word| proxy.wait_for_log(word));
    }
}

#[test]
fn what_is_unsupported_is_refused_by_name() {
    let base = || control_planes::kubeadm().kubeconfig();
    assert_unusable(base().user("auth-provider", json!({"name": "oidc"})).to_string(), &["auth-provider"]);
    assert_unusable(base().user("username", "a").user("password", "b").to_string(), &["username"]);
}

#[test]
fn the_limits_are_far_above_real_use_and_enforced() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let good = plane.kubeconfig().token(&token).to_string();
    let with_users = |count| {
        let other = |number| format!("- {{name: user-{number}, user: {{token: {}}}}}\n", "x".repeat(4000));
        good.clone() + &(0..count).map(other).collect::<String>()
    };
    assert_read_alike(&token_user(&token), &device, with_users(1000), "almost 4 MiB");
    assert_unusable(with_users(1100), &["bad.yaml", "limit"]);

    let level = |depth: usize| format!("a{depth}: &a{depth} [{}]\n", format!("*a{}, ", depth - 1).repeat(10));
    assert_unusable(format!("a0: &a0 [x]\n{}{good}", (1..12).map(level).collect::<String>()), &["bad.yaml"]);
    assert_unusable(format!("deep: {}\n{good}", "[".repeat(200_000)), &["bad.yaml"]);
}

#[test]
fn an_odd_member_that_kubectl_passes_over_is_passed_over() {
    let (plane, device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let good = plane.kubeconfig().token(&token);
    let yaml = ["!!binary /w==", "'a\nb\nc'", "\"a\n\nb\"", r#""\\ \'""#, "[a]#note", "'a'#note"];
    let members = [
        good.clone().token("not a token").user("tokenFile", device.write("token", &token)),
        Kubeconfig::new(&plane.url(), "")
            .cluster("insecure-skip-tls-verify", true)
            .cluster("tls-server-name", "a b")
            .token(&token),
    ];
    for text in yaml
        .map(|value| format!("{good}later: {value}\n"))
        .into_iter()
        .chain(members.map(|one| one.to_string()))
    {
        assert_read_alike(&token_user(&token), &device, &text, text.rsplit("later").next().unwrap());
    }
}

#[test]
fn a_large_file_takes_a_small_multiple_of_its_size_or_is_refused() {
    let (plane, mut device) = (control_planes::kubeadm(), Device::default());
    let token = plane.token();
    let good = device.write("good", plane.kubeconfig().token(&token).to_string());
    let mut whole =
        process::run(plane.kubectl(good).args(["config", "view", "--raw", "-o", "json"])).success().json();
    let others =
        (0..15_000).map(|number| json!({"name": format!("u{number}"), "user": {"token": "x".repeat(200)}}));
    whole["users"].as_array_mut().unwrap().extend(others);
    // An allocation past this limit would end keylet with a signal.
    device.launcher = vec!["prlimit".into(), format!("--data={}", 64 << 20)];
    let read = |text: String| device.run(&["credential", "--kubeconfig", &device.write("large", text)]);

    read(whole.to_string()).success().mentions(&[&token]);
    let zeros = "0,".repeat(2_000_000);
    for text in [
        format!("{{\"a\": [{zeros}0]}}"),
        format!("[[{zeros}0]]"),
        format!("a:\n- [{zeros}0]"),
        "- 0\n".repeat(1_000_000),
    ] {
        assert_refused(&read(text), &["limit"]);
    }
    device.write("state/state.json", format!("{{\"later\": [{zeros}0]}}"));
    device.run(&["status"]).exits(1).mentions(&["state.json"]);
    device.configure(&format!(
        "outputs:\n{}",
        (0..257).map(|number| format!("- dir: o{number}\n")).collect::<String>()
    ));
    assert_refused(&device.run(&["config", "check"]), &["outputs", "limit"]);
}
