//! `keylet config check`

use std::path::Path;

use keylet_kube::problem::Problem;

use super::{Common, print_line};
use crate::settings::DEFAULT_CONFIG;

// The subcommands of `keylet config`.
#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate the configuration, offline
    Check,
}

pub fn check(common: &Common) -> Result<(), Problem> {
    let mut unknown = common.settings()?.unknown_keys;
    if let Some(last) = unknown.pop() {
        unknown.iter().for_each(|problem| log::error!("{}", problem.message));
        return Err(Problem { remedy: "correct or remove each unknown key".to_owned(), ..last });
    }
    let file = common.config.as_deref().unwrap_or(Path::new(DEFAULT_CONFIG));
    print_line(&format!(
        "{} {}",
        file.display(),
        if file.exists() { "is valid" } else { "does not exist, so the defaults apply" }
    ))
}
