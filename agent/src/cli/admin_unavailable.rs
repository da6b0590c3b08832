//! Takes the place of `admin` in the box build, which is built without the `cluster` feature.
//!
//! Each cluster command keeps its name, accepts any arguments, and says which build has it. A new
//! cluster command needs one more alias in the list below.

pub use self::{
    unavailable as controller, unavailable as endpoint, unavailable as fleet, unavailable as init,
    unavailable as signing_key, unavailable as token, unavailable as trust,
};

/// The arguments and the entry point that all cluster commands share in the box build.
pub mod unavailable {
    use std::ffi::OsString;

    use keylet_kube::problem::Problem;

    const CAUSE: &str = "this is the box build of keylet, which has no cluster commands";
    const REMEDY: &str =
        "use the full build, which the packages and tarballs hold, or build with the `cluster` feature";

    // Any arguments, `--help` included. clap would show a doc comment as the command's description.
    #[derive(clap::Args)]
    #[command(disable_help_flag = true, after_help = "Only the full build of keylet has this command.")]
    pub struct Args {
        #[arg(hide = true, trailing_var_arg = true, allow_hyphen_values = true)]
        _ignored: Vec<OsString>,
    }

    /// Always fails, as bad usage.
    pub fn run<T>(_: Args) -> Result<T, Problem> {
        Err(crate::cli::usage(CAUSE, REMEDY))
    }
}
