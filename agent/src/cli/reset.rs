//! `keylet reset`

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
    // A broken configuration must not stand in the way.
    let (settings, state_dir) = (common.settings().unwrap_or_default(), common.state_dir()?);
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
    for dir in dirs.iter().filter(|dir| dir.exists()) {
        std::fs::remove_dir_all(dir).map_err(crate::store::cannot_write(dir))?;
    }
    for token in &settings.tokens {
        disk::remove_if_present(&RealDisk, &token.file).map_err(crate::store::cannot_write(&token.file))?;
    }
    for output in settings.outputs.iter().chain(settings.certificates.iter().map(|extra| &extra.output)) {
        crate::handoff::clear_output(&output.dir).map_err(crate::store::cannot_write(&output.dir))?;
    }
    print_line(&format!("forgot {name}; copies of its certificate stay valid until they expire"))
}
