//! `cargo xtask yocto`: lints the Yocto layer in cross/yocto with oelint-adv. It does not build the recipe.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use keylet_tests::tools;

use crate::dist::VERSION;
use crate::shell;

/// The Yocto release whose rules apply. The layer's `layer.conf` names the same one.
const RELEASE: &str = "scarthgap";

/// Returns a Python that has oelint-adv.
pub fn fetch() -> Result<PathBuf> {
    tools::python_with_oelint()
}

pub fn run() -> Result<()> {
    let layer = tools::workspace().join("cross/yocto/meta-keylet");
    // BitBake takes the version from the file's name.
    let recipe = layer.join(format!("recipes-connectivity/keylet/keylet_{VERSION}.bb"));
    ensure!(recipe.exists(), "{} is missing: rename the recipe for this version", recipe.display());
    let mut lint = Command::new(fetch()?);
    lint.args(["-m", "oelint_adv", "--quiet", "--jobs=1", "--release", RELEASE]);
    shell::run(lint.arg(layer.join("conf/layer.conf")).arg(recipe))?;
    println!("oelint-adv has no findings");
    Ok(())
}
