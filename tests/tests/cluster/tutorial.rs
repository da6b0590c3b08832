//! The commands of docs/tutorial.md, run as the page gives them and compared with the output that it shows.

use std::process::Command;

use keylet_tests::control_plane::CLUSTER_INFO;
use keylet_tests::manual::{self, Step};
use keylet_tests::{ControlPlane, Options, Process, Scratch, process, tools, wait};

use crate::control_planes;
use crate::controller::long_lived;

/// Commands that change nothing. They are repeated until the daemons have caught up.
const READS: [&str; 4] = ["grep ", "keylet status ", "keylet fleet list", "kubectl --kubeconfig "];

/// The reader's machine: an empty directory, an administrator's kubeconfig, keylet and kubectl.
struct Reader<'a> {
    plane: &'a ControlPlane,
    /// The shells that started something in the background, which is killed when they are dropped.
    background: Vec<Process>,
    directory: Scratch,
    home: Scratch,
}

impl Reader<'_> {
    fn shell(&self, script: &str) -> Command {
        let programs = [tools::keylet().unwrap(), self.plane.binaries.path("kubectl")];
        let [keylet, kubectl] = programs.map(|program| program.parent().unwrap().display());
        let mut shell = Command::new("sh");
        shell.args(["-ec", &format!("exec 2>&1\n{script}")]).current_dir(self.directory.path()).env_clear();
        shell.env("PATH", format!("{keylet}:{kubectl}:/usr/bin:/bin")).env("HOME", self.home.path());
        shell.env("KUBECONFIG", self.plane.admin_kubeconfig());
        shell
    }

    fn follow(&mut self, step: &Step) {
        if step.script.contains(" &\n") {
            let mut shell = Process::start(&mut self.shell(&step.script));
            wait::until(&step.script, || !shell.is_running());
            assert_eq!(shell.stdout(), step.shown, "{}", step.script);
            self.background.push(shell);
            return;
        }
        let may_repeat = READS.iter().any(|read| step.script.starts_with(read));
        let mut last = String::new();
        let outcome = wait::poll(wait::TIMEOUT, || {
            let output = process::run(&mut self.shell(&step.script));
            let is_as_shown =
                output.succeeded() != step.shown.starts_with("Error") && shows(&step.shown, &output.stdout);
            last = output.to_string();
            (is_as_shown || !may_repeat).then_some(is_as_shown)
        });
        assert!(outcome == Some(true), "{}--- the page shows\n{}--- got {last}", step.script, step.shown);
    }
}

/// Whether each line of `shown` is in `printed`, apart from the words that differ between runs.
fn shows(shown: &str, printed: &str) -> bool {
    shown.lines().filter(|line| *line != "...").all(|expected| {
        printed.lines().any(|line| {
            let mut words = line.split_whitespace();
            expected.split_whitespace().filter(|word| !varies(word)).all(|word| words.any(|it| it == word))
        })
    })
}

/// Times, addresses and ids: all words with a digit that is not part of a box's name.
fn varies(word: &str) -> bool {
    let rest = ["gw-1", "gw-2", "gw-3"].iter().fold(word.to_owned(), |rest, name| rest.replace(name, ""));
    rest.contains(|c: char| c.is_ascii_digit())
}

fn follow_the_tutorial(plane: &ControlPlane) {
    let (directory, home) = (Scratch::new("tutorial"), Scratch::new("home"));
    let mut reader = Reader { plane, background: Vec::new(), directory, home };
    let steps = manual::steps("tutorial.md");
    assert!(steps.iter().any(|step| step.shown.contains("gw-3/secret/password:for-gw-3")));
    for step in &steps {
        reader.follow(step);
    }
    let left: Vec<_> = std::fs::read_dir(reader.directory.path()).unwrap().collect();
    assert!(left.is_empty(), "the clean-up leaves {left:?}");
}

#[test]
fn the_tutorial_works_on_a_cluster_that_kubeadm_made() {
    follow_the_tutorial(&control_planes::private(Options::default()));
}

#[test]
fn the_tutorial_works_on_a_bare_cluster() {
    let plane = control_planes::private(long_lived());
    plane.delete(CLUSTER_INFO);
    follow_the_tutorial(&plane);
}

#[test]
fn the_tutorials_output_may_differ_in_times_but_not_in_names_or_words() {
    let shown = "gw-1 device 3s ago\n...\n";
    assert!(shows(shown, "NAME\ngw-1   device   1m 4s ago\n"));
    assert!(!shows(shown, "gw-2 device 3s ago\n"));
    assert!(!shows(shown, "gw-1 node 3s ago\n"));
}
