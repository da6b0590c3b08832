//! `keylet trust`

use std::process::ExitCode;

use crate::problem::Problem;

#[derive(clap::Args)]
pub struct Args {}

pub fn run(_: Args) -> Result<ExitCode, Problem> {
    Err(super::usage("this command is not built yet", "use a later keylet"))
}
