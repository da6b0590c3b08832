//! `keylet reset`

use std::path::Path;

use keylet_kube::problem::{Problem, Reason};
use keylet_platform::disk::{self, RealDisk};

use super::{Common, is_confirmed, print_line};

// The arguments of `keylet reset`.
#[derive(clap::Args)]
pub struct Args {
    /// Do not ask first
    #[arg(long, short)]
    force: bool,
}

pub fn run(common: &Common, args: &Args) -> Result<(), Problem> {
    let ((settings, broken), state_dir) = (common.settings_or_strictest(), common.state_dir()?);
    settings.unknown_keys.iter().for_each(|problem| log::warn!("{}", problem.message));
    state_dir.become_owner()?;
    if state_dir.path.try_exists().is_ok_and(|exists| !exists) {
        return print_line("there is no identity to forget");
    }
    // A running keylet would enrol again at once, and the image would have an identity after all.
    let locked = state_dir.lock()?.ok_or_else(|| state_dir.busy("stop it first: `systemctl stop keylet`"))?;
    let name = locked.store.load()?.current.map(|current| current.pair.leaf().subject.common_name.clone());
    let name = name.as_deref().unwrap_or("this box's identity");
    if !args.force && !is_confirmed(&format!("Forget {name}? The box will need a token to join again.")) {
        return Err(Problem::new(Reason::Busy, "nothing was forgotten", "answer `y`, or give --force"));
    }
    locked.store.reset()?;
    let _ = disk::remove_if_present(&RealDisk, &state_dir.path.join(crate::control::SOCKET_FILE));
    let dirs = [
        crate::manager::extra_store_root(&state_dir.path),
        crate::handoff::webhooks::delivery_state_dir(&state_dir.path),
    ];
    // One copy that cannot be removed is no reason to leave the others.
    let mut failures = Vec::new();
    let mut note = |path: &Path, removed: std::io::Result<()>| {
        failures.extend(removed.err().map(|error| Problem::from(crate::store::cannot_write(path)(error))));
    };
    for dir in dirs.iter().filter(|dir| dir.exists()) {
        note(dir, std::fs::remove_dir_all(dir));
    }
    for token in &settings.tokens {
        note(&token.file, disk::remove_if_present(&RealDisk, &token.file));
        let _ = disk::remove_if_present(&RealDisk, &token.hook_marker());
    }
    let extras = settings.certificates.iter().map(|extra| &extra.output);
    for output in
        settings.outputs.iter().chain(extras).chain(settings.volumes.iter().map(|volume| &volume.output))
    {
        note(&output.dir, crate::handoff::clear_output(&output.dir));
    }
    if let Some(failure) = broken.into_iter().chain(failures).next() {
        return Err(Problem {
            message: format!(
                "forgot {name}, but keys and tokens may be left in its outputs: {}",
                failure.message
            ),
            remedy: format!("{}; then run `keylet reset` again", failure.remedy),
            ..failure
        });
    }
    print_line(&format!("forgot {name}; copies of its certificate stay valid until they expire"))
}
