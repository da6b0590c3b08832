//! `cargo xtask fetch`: downloads at once what the checks would each fetch when they first need it.

use anyhow::Result;
use keylet_release_tests::Architecture;

use crate::{budgets, debian, deny, dist, qemu, test, yocto};

pub fn run() -> Result<()> {
    deny::fetch()?;
    yocto::fetch()?;
    dist::fetch()?;
    budgets::require()?;
    qemu::require()?;
    test::fetch()?;
    debian::root("amd64")?;
    debian::openrc(Architecture::Armhf.name())?;
    for architecture in Architecture::BOTH {
        debian::root(architecture.name())?;
        debian::kernel(architecture)?;
    }
    Ok(())
}
