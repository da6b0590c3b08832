//! `keylet doctor`

use super::{Common, print_line};
use crate::daemon::Inputs;
use crate::doctor::{examine, step};
use crate::problem::Problem;

pub fn run(common: &Common) -> Result<(), Problem> {
    let mut tell = |name: &str, found: Option<&str>| {
        let line = found.map_or(format!("FAILED  {name}"), |found| format!("ok      {name}: {found}"));
        // The exit code and the error still tell.
        let _ = print_line(&line);
    };
    let settings = common.settings().and_then(|settings| match settings.unknown_keys.first() {
        Some(problem) => Err(problem.clone()),
        None => Ok((settings, "valid".to_owned())),
    });
    let settings = step(&mut tell, "configuration", settings)?;
    let store = common.site().and_then(|site| site.enter().and_then(|()| Ok(site.store()?)));
    smol::block_on(Box::pin(examine(store, Inputs::new(common.options(), settings), &mut tell)))
}
