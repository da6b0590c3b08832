//! The examples of the manual, for tests that run them.

use crate::tools;

/// The code block of `docs/PAGE` whose first line is the comment `# TITLE`, without that line.
#[track_caller]
pub fn example(page: &str, title: &str) -> String {
    let text = read(page);
    let found = text.split_once(&format!("\n# {title}\n")).and_then(|(_, rest)| rest.split_once("```"));
    found.unwrap_or_else(|| panic!("{page} has no example {title:?}")).0.to_owned()
}

/// One `sh` block of a page, with the output that the page shows for it.
pub struct Step {
    pub script: String,
    /// The `text` block that directly follows the script. Empty if there is none.
    pub shown: String,
}

/// Every `sh` block of `docs/PAGE`, in order.
#[track_caller]
pub fn steps(page: &str) -> Vec<Step> {
    let text = read(page);
    let step = |rest: &str| {
        let (script, after) = rest.split_once("```\n").expect("the end of a block");
        let shown = after.strip_prefix("\n```text\n").and_then(|output| output.split("```").next());
        Step { script: script.into(), shown: shown.unwrap_or_default().into() }
    };
    text.split("\n```sh\n").skip(1).map(step).collect()
}

#[track_caller]
fn read(page: &str) -> String {
    std::fs::read_to_string(tools::workspace().join("docs").join(page)).expect("a page")
}
