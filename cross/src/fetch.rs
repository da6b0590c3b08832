//! `cargo xtask fetch`: downloads at once what the checks would each fetch when they first need it.

use anyhow::Result;
use keylet_release_tests::Architecture;

use crate::{budgets, debian, deny, dist, qemu, test};

pub fn run() -> Result<()> {
    deny::fetch()?;
    dist::fetch()?;
    budgets::require()?;
    qemu::require()?;
    test::fetch()?;
    debian::root("amd64")?;
    for architecture in Architecture::BOTH {
        debian::root(architecture.name())?;
        debian::kernel(architecture)?;
    }
    Ok(())
}
