//! A release's commands, flags, exit codes and configuration keys still work. No cluster is needed.

use keylet_tests::kubeconfig::Kubeconfig;
use keylet_tests::listener::Port;
use keylet_tests::pki::{self, Authority};
use keylet_tests::tools::{RELEASES, Release};

use super::compare::assert_nothing_removed;
use super::help::command_tree;
use super::{Build, for_each_release, words};
use crate::support::UNKNOWN_TOKEN;

#[test]
fn every_released_command_flag_and_alias_is_still_offered() {
    for_each_release(|release, present| {
        let released = command_tree(release);
        // One of each kind, to show that the real pages are understood.
        for expected in [
            "keylet signing-key sync argument 1",
            "keylet join --node-name: alias --hostname-override",
            "keylet reset --force: alias -f",
            "keylet status --output: value prometheus",
            "keylet controller --controllers: value signingkey",
        ] {
            assert!(released.contains(expected), "no `{expected}` in {released:#?}");
        }
        assert_nothing_removed("--help", &released, &command_tree(present));
    });
}

#[test]
fn exit_codes_are_those_of_the_release() {
    let (closed_port, ca) = (Port::reserve(), Authority::new("kubernetes"));
    let server = closed_port.address();
    let join = format!("join {server} --discovery-token-ca-cert-hash {} --timeout 1s", ca.certificate.pin());
    let kubeconfig = Kubeconfig::new(&format!("https://{server}"), &ca.pem()).token(UNKNOWN_TOKEN);
    // The command, the configuration, and the exit code on a box that has not joined.
    let cases = [
        ("--version", "", 0),
        ("config check", "", 0),
        ("token generate", "", 0),
        ("reset --force", "", 0),
        ("credential --kubeconfig unreachable.kubeconfig", "", 0),
        ("status", "", 1),
        ("status --wait --timeout 1s", "", 1),
        ("doctor", "", 1),
        ("credential", "", 1),
        ("rotate --recovery-key", "", 1),
        ("fleet list --kubeconfig unreachable.kubeconfig", "", 1),
        (&format!("{join} --token {UNKNOWN_TOKEN}"), "", 1),
        (&format!("{join} --token malformed"), "", 2),
        (&format!("{join} --token {UNKNOWN_TOKEN} --node-name not_a_name"), "", 2),
        ("no-such-command", "", 2),
        ("status --no-such-flag", "", 2),
        ("status --output no-such-format", "", 2),
        ("fleet retire --kubeconfig unreachable.kubeconfig", "", 2),
        ("config check", "noSuchKey: 1", 2),
        ("config check", "renewAfter: soon", 2),
        ("run", "renewAfter: soon", 2),
    ];
    for_each_release(|release, present| {
        for (line, configuration, code) in cases {
            for build in [release, present] {
                let device = build.device();
                device.configure(configuration);
                device.write("unreachable.kubeconfig", kubeconfig.to_string());
                let output = device.run(&words(line));
                assert_eq!(output.code, Some(code), "`{line}` in {}: {output}", build.name);
            }
        }
    });
}

/// The pages of the manual that describe the configuration.
const PAGES: [&str; 4] = ["docs/configuration.md", "docs/hand-off.md", "docs/install.md", "docs/webhooks.md"];

/// A configuration with the keys that the manual describes, but shows in no example.
fn keys_without_an_example() -> String {
    let ca_bundle = pki::base64(Authority::new("receivers").pem());
    format!(
        "\
checkIn: off
localProxy: {{listen: '127.0.0.1:8001', allowAnyUser: true}}
webhooks: [{{url: 'https://localhost/events', caBundle: {ca_bundle}}}]
tokens: [{{serviceAccount: a/b, audience: [c, d], file: token, group: operators, expirationSeconds: 600}}]
certificates:
- signerName: example.com/web
  dir: web
  group: operators
  commonName: web
  organizations: [edge]
  dnsNames: [web.example.com]
  ipAddresses: [192.0.2.1]
  usages: [digital signature, server auth]
  expirationSeconds: 3600
  renewAfter: 10m
"
    )
}

/// The packaged `config.yaml` with every setting uncommented. Its prose has one space after the `#`.
fn packaged_configuration(release: &Release) -> String {
    let file = release.file("cross/package/root/etc/keylet/config.yaml").unwrap();
    let settings = file.lines().filter_map(|line| line.strip_prefix('#'));
    settings.filter(|line| !line.starts_with(' ') || line.starts_with("  ")).collect::<Vec<_>>().join("\n")
}

/// The YAML blocks of a page, other than kubeconfigs and Kubernetes manifests.
fn example_configurations(page: &str) -> impl Iterator<Item = String> {
    let blocks = page.split("```yaml\n").skip(1).filter_map(|rest| rest.split("```").next());
    blocks.filter(|block| !block.contains("apiVersion:")).map(str::to_owned)
}

/// The keys in the first column of a page's tables that are headed "Key".
fn documented_keys(page: &str) -> impl Iterator<Item = &str> {
    let rows = page.split("\n\n").filter(|block| block.starts_with("| Key |")).flat_map(str::lines);
    rows.filter_map(|row| row.split('|').nth(1)).flat_map(|cell| cell.split('`').skip(1).step_by(2))
}

#[test]
fn every_released_configuration_key_is_still_accepted() {
    for release in RELEASES {
        let manual = PAGES.map(|page| release.file(page).unwrap()).join("\n");
        let mut configurations = vec![packaged_configuration(release), keys_without_an_example()];
        assert!(configurations[0].contains("\n  heartbeat:"), "{}", configurations[0]);
        configurations.extend(example_configurations(&manual));

        let keys: Vec<_> = documented_keys(&manual).collect();
        assert!(keys.contains(&"nodeName") && keys.contains(&"caBundle"), "{keys:?}");
        for key in keys {
            let is_used = configurations.iter().any(|text| text.contains(&format!("{key}:")));
            assert!(is_used, "add `{key}` to keys_without_an_example");
        }

        for build in [Build::of(release), Build::present()] {
            let device = build.device();
            for configuration in &configurations {
                device.write("config.yaml", configuration);
                let output = device.run(&["config", "check"]);
                assert!(output.succeeded(), "{} refuses\n{configuration}\n{output}", build.name);
            }
        }
    }
}
