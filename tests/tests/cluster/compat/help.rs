//! Reads the commands, flags, aliases and flag values of a build from its `--help` pages.

use super::compare::Interface;
use super::{Build, words};

/// Everything that the help pages of `build` offer, such as `keylet status --output: value json`.
pub fn command_tree(build: &Build) -> Interface {
    let (device, mut tree) = (build.device(), Interface::new());
    let mut unvisited = vec!["keylet".to_owned()];
    while let Some(command) = unvisited.pop() {
        let text = device.run(&[&words(&command)[1..], &["--help"]].concat()).success().stdout;
        let page = Page::parse(&text);
        tree.extend(page.offers.iter().map(|offer| format!("{command} {offer}")));
        let subcommands = page.subcommands.iter().filter(|name| *name != "help");
        unvisited.extend(subcommands.map(|name| format!("{command} {name}")));
    }
    tree
}

/// What one help page lists.
#[derive(Default)]
struct Page {
    subcommands: Vec<String>,
    offers: Interface,
}

impl Page {
    /// Reads clap's short layout, with one line for each entry, and its long layout, with a paragraph.
    fn parse(text: &str) -> Page {
        const DESCRIPTION_INDENT: usize = 8;
        let (mut page, mut section, mut entry, mut positionals) = (Page::default(), "", String::new(), 0);
        for line in text.lines().filter(|line| !line.trim().is_empty()) {
            let content = line.trim_start();
            let indent = line.len() - content.len();
            if indent == 0 {
                section = content;
                continue;
            }
            let syntax = content.split("  ").next().unwrap_or_default();
            if indent >= DESCRIPTION_INDENT {
                if let Some(value) = content.strip_prefix("- ").and_then(|rest| rest.split(':').next()) {
                    page.offers.insert(format!("{entry}: value {value}"));
                }
            } else if section == "Commands:" {
                entry = syntax.to_owned();
                page.subcommands.push(entry.clone());
            } else if content.starts_with('-') {
                entry = page.add_flag(syntax);
            } else if section == "Arguments:" {
                positionals += 1;
                entry = format!("argument {positionals}");
            } else {
                continue;
            }
            page.offers.insert(entry.clone());
            for (opening, kind) in
                [("[possible values: ", "value"), ("[aliases: ", "alias"), ("[alias: ", "alias")]
            {
                let list = content.split_once(opening).and_then(|(_, rest)| rest.split(']').next());
                let items = list.into_iter().flat_map(|list| list.split(", "));
                page.offers.extend(items.map(|item| format!("{entry}: {kind} {item}")));
            }
        }
        page
    }

    /// Records a flag that is written like `-o, --output <FORMAT>`, and returns its long name.
    fn add_flag(&mut self, syntax: &str) -> String {
        let (names, value) = syntax.split_at(syntax.find(['<', '[']).unwrap_or(syntax.len()));
        let mut names = names.trim_end().rsplit(", ");
        let long = names.next().unwrap_or_default().to_owned();
        self.offers.extend(names.map(|short| format!("{long}: alias {short}")));
        if !value.is_empty() {
            self.offers.insert(format!("{long}: takes a value"));
        }
        if !value.starts_with('<') {
            self.offers.insert(format!("{long}: needs no value"));
        }
        long
    }
}

mod tests {
    use super::super::compare::removed;
    use super::*;

    const PAGE: &str = "\
Usage: keylet [OPTIONS] <COMMAND>

Commands:
  join  Enrol

Arguments:
  [NAME]  A box

Options:
  -o, --output <FORMAT>  The form [possible values: text, json]
      --name <NAME>      A name [aliases: --host]
      --wait             Wait
      --steps <LIST>
          Which to run

          Possible values:
          - approver: Approves
";

    #[test]
    fn a_help_page_may_gain_entries_but_not_lose_any() {
        let released = Page::parse(PAGE).offers;
        for (from, to, expected) in [
            ("Enrol", "Other words\n  leave  New", &[][..]),
            ("text, json", "text, csv, json", &[]),
            ("  join  Enrol\n", "", &["join"]),
            ("  [NAME]  A box\n", "", &["argument 1"]),
            ("-o, ", "    ", &["--output: alias -o"]),
            (", json", "", &["--output: value json"]),
            (" [aliases: --host]", "", &["--name: alias --host"]),
            ("--wait ", "--stay ", &["--wait", "--wait: needs no value"]),
            ("--wait ", "--wait <TIME>", &["--wait: needs no value"]),
            ("- approver", "- signer", &["--steps: value approver"]),
        ] {
            assert_eq!(removed(&released, &Page::parse(&PAGE.replace(from, to)).offers), expected, "{from}");
        }
    }
}
