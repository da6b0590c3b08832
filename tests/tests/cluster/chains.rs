//! Server chains and client credentials, with kubectl as the judge.
//!
//! Each row on which the two differ is listed in `docs/configuration.md`.

use std::process::Command;

use keylet_tests::client::LocalProxy;
use keylet_tests::http::Message;
use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::listener::Port;
use keylet_tests::pki::Certificate;
use keylet_tests::{Action, Device, Interceptor, Process, pki, process, tools, wait};

use self::Verdict::*;
use crate::control_planes;

const CA: &str = "basicConstraints=critical,CA:TRUE";
const SERVER: &str = "subjectAltName=DNS:api.lan";

/// What kubectl and keylet make of a row. The text is a part of keylet's error.
#[derive(Clone, Copy, PartialEq)]
enum Verdict {
    BothAccept,
    BothRefuse(&'static str),
    OnlyKubectlAccepts(&'static str),
    OnlyKeyletAccepts,
}

/// One certificate: its key, its extensions in OpenSSL's syntax, and further options for `openssl x509`.
#[derive(Clone)]
struct Spec(&'static str, String, &'static str);

fn spec(extensions: &[&str]) -> Spec {
    Spec("P-256", extensions.join("\n"), "")
}

fn keyed(key: &'static str, extensions: &str) -> Spec {
    Spec(key, extensions.into(), "")
}

fn signed(options: &'static str, extensions: &str) -> Spec {
    Spec("P-256", extensions.into(), options)
}

/// Writes `NAME0.crt` for the root, and so on down. `NAME.crt`, `NAME.key` and `NAME.chain` are the leaf's.
fn issue(device: &Device, name: &str, chain: &[Spec]) {
    const ISSUE: &str = r#"openssl=$1 own=$2 by=$3 key=$4
        case $key in P-*) key="ec -pkeyopt ec_paramgen_curve:$key" ;; esac
        "$openssl" req -config /dev/null -new -newkey $key -nodes -keyout $own.key -subj /O=acme/CN=$own -out $own.csr
        if [ -e $by.crt ]; then by="-CA $by.crt -CAkey $by.key"; else by="-signkey $own.key"; fi
        "$openssl" x509 -req -in $own.csr -days 2 -set_serial 7 -extfile $own.ext $by $5 -out $own.crt"#;
    let (mut issuer, mut intermediates) = ("nobody".to_owned(), String::new());
    for (depth, Spec(key, extensions, options)) in chain.iter().enumerate() {
        let own = if depth + 1 == chain.len() { name.to_owned() } else { format!("{name}{depth}") };
        device.write(&format!("{own}.ext"), extensions);
        let mut shell = device.program("sh");
        shell
            .args(["-euc", ISSUE, "sh"])
            .arg(tools::openssl().unwrap())
            .args([&own, &issuer, *key, *options]);
        process::run(&mut shell).success();
        if depth > 0 {
            intermediates = read(device, &format!("{own}.crt")) + &intermediates;
        }
        issuer = own;
    }
    device.write(&format!("{name}.chain"), intermediates);
}

fn read(device: &Device, name: &str) -> String {
    std::fs::read_to_string(device.path(name)).unwrap()
}

/// OpenSSL serves keys and signatures that the rig's own TLS library does not have.
fn serve(device: &Device, more: &[&str]) -> (Process, Port, Kubeconfig) {
    let (port, mut server) = (Port::reserve(), Command::new(tools::openssl().unwrap()));
    server.current_dir(device.directory.path()).args(["s_server", "-www", "-cipher", "DEFAULT@SECLEVEL=0"]);
    server.args(["-cert", "server.crt", "-key", "server.key", "-cert_chain", "server.chain"]).args(more);
    let server = Process::start(server.args(["-accept", &port.address().to_string()]));
    wait::until("the server", || std::net::TcpStream::connect(port.address()).is_ok());
    let kubeconfig = Kubeconfig::new(&format!("https://{}", port.address()), &read(device, "server0.crt"));
    (server, port, kubeconfig.cluster("tls-server-name", "api.lan"))
}

/// keylet's error for a request with `kubeconfig`, if it has one.
fn keylets_error(device: &Device, kubeconfig: &Kubeconfig) -> Option<String> {
    let file = device.write("kubeconfig", kubeconfig.to_string());
    let credential = device.run(&["credential", "--kubeconfig", &file]);
    if !credential.succeeded() {
        return Some(credential.stderr);
    }
    let reply = LocalProxy::keylet(device, &["--kubeconfig", &file]).send(&Message::get("/"));
    (reply.status != 200).then(|| reply.text())
}

/// Says how the two have done, unless that is the `verdict`.
fn judge(device: &Device, kubeconfig: &Kubeconfig, verdict: Verdict) -> Option<String> {
    let error = keylets_error(device, kubeconfig);
    let kubectl = process::run(
        control_planes::kubeadm().kubectl(device.path("kubeconfig")).args(["get", "--raw", "/"]),
    );
    let is_right = match (verdict, kubectl.succeeded(), &error) {
        (BothAccept, true, None) | (OnlyKeyletAccepts, false, None) => true,
        (BothRefuse(words), false, Some(error)) | (OnlyKubectlAccepts(words), true, Some(error)) => {
            error.contains(words)
        }
        _ => false,
    };
    (!is_right).then(|| format!("keylet: {error:?}; kubectl: {:?}", kubectl.stderr))
}

#[rustfmt::skip]
fn server_chains() -> Vec<(&'static str, Vec<Spec>, Verdict)> {
    let (ca, server) = (|| spec(&[CA]), || spec(&[SERVER]));
    let (policy, any_usage) = ("certificatePolicies=critical,1.2.3.4", "extendedKeyUsage=anyExtendedKeyUsage");
    let directory_name = "nameConstraints=permitted;dirName:dn\n[dn]\nO=acme";
    vec![
        ("plain", vec![ca(), server()], BothAccept),
        ("RSA, P-384 and Ed25519", vec![keyed("rsa:2048", CA), keyed("P-384", CA), keyed("ed25519", SERVER)], BothAccept),
        ("P-256 with SHA-512", vec![ca(), signed("-sha512", CA), signed("-sha512", SERVER)], BothAccept),
        ("a server with CA:TRUE", vec![ca(), spec(&[SERVER, CA])], BothAccept),
        ("the same, with SHA-512", vec![ca(), signed("-sha512", &[SERVER, CA].join("\n"))], BothAccept),
        ("critical policies", vec![ca(), spec(&[CA, policy]), spec(&[SERVER, policy])], BothAccept),
        ("anyExtendedKeyUsage", vec![ca(), spec(&[CA, any_usage]), spec(&[SERVER, any_usage])], BothAccept),
        ("*.lan", vec![ca(), spec(&["subjectAltName=DNS:*.lan"])], BothAccept),
        ("a DNS constraint that holds", vec![spec(&[CA, "nameConstraints=critical,permitted;DNS:lan"]), server()], BothAccept),
        ("a DNS constraint that is broken", vec![spec(&[CA, "nameConstraints=critical,permitted;DNS:test"]), spec(&[SERVER, CA])], BothRefuse("name constraint")),
        ("another name", vec![ca(), spec(&["subjectAltName=DNS:*.wan", CA])], BothRefuse("not valid for name")),
        ("a client's certificate", vec![ca(), spec(&[SERVER, CA, "extendedKeyUsage=clientAuth"])], BothRefuse("server authentication")),
        ("an unknown critical extension", vec![ca(), spec(&[SERVER, "1.2.3.4=critical,ASN1:NULL"])], BothRefuse("critical extension")),
        ("an anchor with CA:FALSE", vec![spec(&["basicConstraints=CA:FALSE"]), server()], BothRefuse("not a CA")),
        ("an anchor without basic constraints", vec![spec(&["subjectKeyIdentifier=hash"]), server()], BothRefuse("not a CA")),
        ("an anchor without keyCertSign", vec![spec(&[CA, "keyUsage=digitalSignature"]), server()], BothRefuse("not a CA")),
        ("an intermediate with CA:FALSE", vec![ca(), spec(&["basicConstraints=CA:FALSE"]), server()], BothRefuse("not a CA")),
        ("an intermediate without keyCertSign", vec![ca(), spec(&[CA, "keyUsage=digitalSignature"]), server()], BothRefuse("not a CA")),
        ("SHA-1", vec![ca(), signed("-sha1", SERVER)], BothRefuse("SHA-1")),
        ("a CA on P-521", vec![keyed("P-521", CA), server()], OnlyKubectlAccepts("P-521")),
        ("a server on P-521", vec![ca(), keyed("P-521", SERVER)], OnlyKubectlAccepts("P-521")),
        ("a CA of RSA-1024", vec![keyed("rsa:1024", CA), server()], OnlyKubectlAccepts("under 2048 bits")),
        ("a server of RSA-1024", vec![ca(), keyed("rsa:1024", SERVER)], OnlyKubectlAccepts("under 2048 bits")),
        ("P-384 with SHA-512", vec![keyed("P-384", CA), signed("-sha512", SERVER)], OnlyKubectlAccepts("P-384 with SHA-512")),
        ("a directory-name constraint", vec![spec(&[CA, directory_name]), server()], OnlyKubectlAccepts("directory names")),
        ("a URI constraint", vec![spec(&[CA, "nameConstraints=permitted;URI:acme.test"]), spec(&[&format!("{SERVER},URI:spiffe://acme.test/api")])], OnlyKubectlAccepts("URIs")),
        ("an expired root", vec![signed("-days -1", CA), server()], OnlyKeyletAccepts),
        ("a root's path length", vec![spec(&["basicConstraints=CA:TRUE,pathlen:0"]), ca(), server()], OnlyKeyletAccepts),
        ("a root for clients alone", vec![spec(&[CA, "extendedKeyUsage=clientAuth"]), server()], OnlyKeyletAccepts),
    ]
}

#[test]
fn server_chains_are_judged_as_kubectl_does_or_with_a_remedy_that_works() {
    let mut wrong = Vec::new();
    for (case, chain, verdict) in server_chains() {
        let device = Device::default();
        issue(&device, "server", &chain);
        let (_server, _port, kubeconfig) = serve(&device, &[]);
        let kubeconfig = kubeconfig.token("x");
        wrong.extend(judge(&device, &kubeconfig, verdict).map(|how| format!("{case}: {how}")));

        if matches!(verdict, OnlyKubectlAccepts(_)) && !case.starts_with("a server") {
            let pinned =
                kubeconfig.cluster("certificate-authority-data", pki::base64(read(&device, "server.crt")));
            wrong.extend(
                keylets_error(&device, &pinned).map(|error| format!("{case}, with the remedy: {error}")),
            );
        }
    }
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_certificate_that_is_verified_without_an_extension_still_needs_its_signature() {
    for options in ["", "-sha512"] {
        let (device, forger) = (Device::default(), Device::default());
        let chain = [spec(&[CA]), signed(options, &[SERVER, CA].join("\n"))];
        [&device, &forger].iter().for_each(|one| issue(one, "server", &chain));
        let (_server, _port, kubeconfig) = serve(&forger, &[]);
        let kubeconfig =
            kubeconfig.cluster("certificate-authority-data", pki::base64(read(&device, "server0.crt")));
        assert_eq!(judge(&device, &kubeconfig.token("x"), BothRefuse("not signed by a CA")), None);
    }
}

#[test]
fn client_credentials_are_judged_as_kubectl_does_or_refused_by_name() {
    let client = "extendedKeyUsage=clientAuth";
    for (case, chain, verdict) in [
        ("with an intermediate", vec![spec(&[CA]), spec(&[CA]), spec(&[client])], BothAccept),
        ("signed by P-521 with SHA-512", vec![keyed("P-521", CA), signed("-sha512", client)], BothAccept),
        ("with CA:TRUE", vec![spec(&[CA]), spec(&[client, CA])], BothAccept),
        ("on P-521", vec![spec(&[CA]), keyed("P-521", client)], OnlyKubectlAccepts("P-521")),
        ("of RSA-1024", vec![spec(&[CA]), keyed("rsa:1024", client)], OnlyKubectlAccepts("RSA-1024")),
    ] {
        let device = Device::default();
        issue(&device, "server", &[spec(&[CA]), spec(&[SERVER])]);
        issue(&device, "client", &chain);
        let (_server, _port, kubeconfig) =
            serve(&device, &["-Verify", "3", "-verify_return_error", "-CAfile", "client0.crt"]);
        let kubeconfig =
            kubeconfig.user("client-certificate", "client.chain").user("client-key", "client.key");
        assert_eq!(judge(&device, &kubeconfig, verdict), None, "{case}");
    }
}

#[test]
fn a_pin_of_the_root_vouches_for_an_intermediate_that_only_cluster_info_holds() {
    let plane = control_planes::kubeadm();
    for (extensions, joins) in [(CA, true), ("basicConstraints=CA:FALSE", false)] {
        let (interceptor, device) = (Interceptor::start(plane), Device::default());
        issue(&device, "server", &[spec(&[CA]), spec(&[extensions]), spec(&["subjectAltName=IP:127.0.0.1"])]);
        let certificate = |name| Certificate::read(device.path(name).as_ref()).unwrap();
        let key = pki::Key::from_pem(&read(&device, "server.key"));
        interceptor.set_certificate(&pki::CertifiedKey { certificate: certificate("server.crt"), key });
        let bundle = read(&device, "server1.crt") + &read(&device, "server0.crt");
        let (token, info) = (plane.token(), Kubeconfig::new(&interceptor.url(), &bundle).cluster_info());
        let data = serde_json::json!({"kubeconfig": info, format!("jws-kubeconfig-{}", &token[..6]): sign(&token, &info)});
        interceptor.set_rule(move |seen| match seen.request.path.contains("cluster-info") {
            true => Action::Reply(Message::response(200, "").with_json(&serde_json::json!({"data": data}))),
            false => Action::Forward,
        });

        let pin = certificate("server0.crt").pin();
        let join = device.run(&[
            "join",
            &interceptor.endpoint(),
            "--token",
            &token,
            "--discovery-token-ca-cert-hash",
            &pin,
        ]);

        assert_eq!(join.succeeded(), joins, "{join}");
        assert_eq!(interceptor.seen().iter().any(|seen| seen.has_credential()), joins);
    }
}

/// The detached JWS with which the bootstrap signer signs `content` for `token`.
fn sign(token: &str, content: &str) -> String {
    use base64::Engine;
    let encode = |bytes: &[u8]| base64::prelude::BASE64_URL_SAFE_NO_PAD.encode(bytes);
    let header = encode(format!(r#"{{"alg":"HS256","kid":"{}"}}"#, &token[..6]).as_bytes());
    let key = ring::hmac::Key::new(ring::hmac::HMAC_SHA256, &token.as_bytes()[7..]);
    let mac = ring::hmac::sign(&key, format!("{header}.{}", encode(content.as_bytes())).as_bytes());
    format!("{header}..{}", encode(mac.as_ref()))
}
