//! Tests that keep the manual true: its command reference, its examples and its links.

use std::path::{Path, PathBuf};

use clap::error::ErrorKind;
use keylet_kube::yaml;

use crate::settings::Settings;

fn root() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/.."))
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = std::fs::read_dir(root().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let read = |page: PathBuf| (page.clone(), std::fs::read_to_string(page).unwrap());
    docs.chain([root().join("README.md")]).map(read).collect()
}

fn blocks<'a>(text: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    text.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn describe(command: &clap::Command, name: &str, page: &mut String) {
    let is_own = |inner: &&clap::Command| inner.get_name() != "help";
    command
        .get_subcommands()
        .filter(is_own)
        .for_each(|inner| describe(inner, &format!("{name} {}", inner.get_name()), page));
    if command.has_subcommands() {
        return;
    }
    *page += &format!("\n## `{name}`\n\n{}.\n", command.get_about().unwrap());
    let is_common = |arg: &&clap::Arg| {
        matches!(arg.get_long(), Some("help" | "state-dir" | "config"))
            || (arg.is_global_set() && matches!(arg.get_long(), Some("kubeconfig" | "context")))
    };
    let row = |arg: &clap::Arg| {
        let mut meaning = arg.get_help().map(ToString::to_string).unwrap_or_default();
        let choices: Vec<_> =
            arg.get_possible_values().iter().map(|value| value.get_name().to_owned()).collect();
        let defaults: Vec<_> = arg.get_default_values().iter().map(|value| value.to_string_lossy()).collect();
        for (label, values) in [("one of", choices.join(", ")), ("default", defaults.join(","))] {
            if arg.get_action().takes_values() && !values.is_empty() {
                meaning += &format!(" [{label}: {values}]");
            }
        }
        let short = arg.get_short().filter(|_| arg.get_long().is_some()).map(|short| format!("-{short}, "));
        format!(
            "| `{}{}` | {} |\n",
            short.unwrap_or_default(),
            arg.to_string().replace('|', "\\|"),
            meaning.replace('|', "\\|")
        )
    };
    let rows: String =
        command.get_arguments().filter(|arg| !is_common(arg) && !arg.is_hide_set()).map(row).collect();
    if !rows.is_empty() {
        *page += &format!("\n| Argument | |\n|---|---|\n{rows}");
    }
}

#[test]
fn the_command_reference_is_what_the_program_takes() {
    const START: &str = "<!-- The rest is generated: KEYLET_WRITE_MANUAL=1 cargo test -p keylet manual -->\n";
    let (file, mut command) = (root().join("docs/commands.md"), super::command());
    let page = std::fs::read_to_string(&file).unwrap();
    let mut expected = format!("{}{START}", page.split_once(START).unwrap().0);
    command.build();
    describe(&command, "keylet", &mut expected);
    if std::env::var_os("KEYLET_WRITE_MANUAL").is_some() {
        std::fs::write(&file, &expected).unwrap();
    }
    assert!(std::fs::read_to_string(&file).unwrap() == expected, "docs/commands.md is out of date. {START}");
}

/// Values are often placeholders, so only the words and flags are judged.
#[test]
fn every_command_in_the_manual_exists_with_its_flags() {
    let mut count = 0;
    for (page, text) in pages() {
        let inline = text.split("```").step_by(2).flat_map(|prose| prose.split('`').skip(1).step_by(2));
        for line in blocks(&text, "sh").flat_map(str::lines).chain(inline) {
            let Some(line) = line.trim_start_matches("sudo ").strip_prefix("keylet ") else { continue };
            let (mut command, mut is_at_a_name) = (super::command(), true);
            command.build();
            for word in line.split_whitespace().take_while(|word| !matches!(*word, "#" | "|" | ">" | "&&")) {
                let word = word.trim_matches(['[', ']']);
                if let Some(flag) = word.strip_prefix("--").and_then(|flag| flag.split(['=', '[']).next()) {
                    let refusal = command.clone().try_get_matches_from(["", &format!("--{flag}")]).err();
                    let is_unknown = refusal.is_some_and(|error| error.kind() == ErrorKind::UnknownArgument);
                    assert!(!is_unknown, "{}: no --{flag} in `keylet {line}`", page.display());
                    is_at_a_name = false;
                } else if is_at_a_name && command.has_subcommands() {
                    let inner = word.split('|').map(|name| command.find_subcommand(name).cloned());
                    let inner = inner.collect::<Option<Vec<_>>>();
                    command =
                        inner.unwrap_or_else(|| panic!("{}: no `keylet {line}`", page.display())).remove(0);
                }
            }
            count += 1;
        }
    }
    assert!(count > 50, "only {count} commands were found");
}

#[test]
fn every_example_of_the_configuration_is_valid() {
    let mut count = 0;
    for (page, text) in pages() {
        // Manifests and kubeconfigs are YAML too.
        let is_other = |block: &&str| block.contains("apiVersion:") || block.starts_with("users:");
        for example in blocks(&text, "yaml").filter(|block| !is_other(block)) {
            let settings = Settings::parse(example.as_bytes(), &page).unwrap();
            assert_eq!(settings.unknown_keys, []);
            count += yaml::parse(example.as_bytes()).unwrap().members().len();
        }
    }
    assert!(count > 15, "only {count} keys were found");
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| -> String {
        let kept = heading
            .trim_start_matches('#')
            .trim()
            .chars()
            .filter(|c| c.is_alphanumeric() || " -".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (page, text) in pages() {
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (path, place) = link.split_once('#').unwrap_or((link, ""));
            let file = if path.is_empty() { page.clone() } else { page.with_file_name(path) };
            let target = std::fs::read_to_string(&file).unwrap_or_default();
            let has_place =
                place.is_empty() || target.lines().any(|line| line.starts_with('#') && anchor(line) == place);
            assert!(file.exists() && has_place, "{}: {link}", page.display());
        }
    }
}
