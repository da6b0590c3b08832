//! `cargo xtask dist`: builds static binaries, tarballs, Debian and RPM packages and a container image into
//! target/dist.

mod deb;
mod file_tree;
mod licences;
mod linker_script;
mod manual;
mod oci;
pub mod rpm;
pub mod sizes;
mod target;
mod toolchain;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use file_tree::{FileTree, gzip, read, read_text};
use keylet_release_tests::Variant;
use keylet_tests::{Scratch, pki, tools};
pub use target::Target;
use toolchain::{Symbols, Toolchain};

use crate::{shell, test};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The arguments of `cargo xtask dist`.
#[derive(clap::Args)]
pub struct Args {
    /// Build for these CPUs only
    #[arg(long, value_delimiter = ',')]
    only: Vec<Target>,
    /// Build again from a copy of the sources elsewhere, and fail unless every byte is the same
    #[arg(long)]
    verify: bool,
}

/// The arguments that tasks which test a release share: whether to build it first.
#[derive(clap::Args)]
pub struct BuildArgs {
    /// Test what target/dist holds, without bringing it up to date
    #[arg(long)]
    no_build: bool,
}

/// A directory of release files.
pub struct Dist(PathBuf);

pub fn run(args: Args) -> Result<()> {
    let targets = if args.only.is_empty() { &Target::ALL[..] } else { &args.only };
    let dist = Dist::build(targets)?;
    for &target in targets {
        for binary in Variant::BOTH.map(|variant| dist.binary(target, variant)) {
            println!("{:>9} bytes  {}", binary.metadata()?.len(), binary.display());
        }
    }
    println!("Packages and SHA256SUMS are in {}", dist.0.display());
    if args.verify { dist.verify(targets) } else { Ok(()) }
}

pub fn fetch() -> Result<()> {
    Toolchain::get()?;
    rpm::programs().map(drop)
}

impl BuildArgs {
    pub fn dist(&self) -> Result<Dist> {
        if !self.no_build {
            return Dist::build(&Target::ALL);
        }
        let dist = Dist::of(tools::workspace());
        ensure!(dist.sums().exists(), "{} holds no release: run cargo xtask dist", dist.0.display());
        Ok(dist)
    }
}

impl Dist {
    pub fn binary(&self, target: Target, variant: Variant) -> PathBuf {
        self.0.join(target.triple()).join(match variant {
            Variant::Full => "keylet",
            Variant::Box => "box/keylet",
        })
    }

    pub fn tarball(&self, target: Target) -> PathBuf {
        self.0.join(format!("{}.tar.gz", tarball_name(target)))
    }

    pub fn deb(&self, architecture: &str) -> PathBuf {
        self.0.join(format!("keylet_{VERSION}_{architecture}.deb"))
    }

    pub fn rpm(&self, architecture: &str) -> PathBuf {
        self.0.join(rpm::file_name(architecture))
    }

    pub fn image(&self) -> PathBuf {
        self.0.join(format!("keylet-{VERSION}.oci.tar"))
    }

    fn of(checkout: &Path) -> Dist {
        Dist(checkout.join("target/dist"))
    }

    fn sums(&self) -> PathBuf {
        self.0.join("SHA256SUMS")
    }

    fn build(targets: &[Target]) -> Result<Dist> {
        Dist::build_in(tools::workspace(), targets)
    }

    fn build_in(checkout: &Path, targets: &[Target]) -> Result<Dist> {
        let epoch = epoch()?;
        // First, so that a broken link is reported before the long build.
        let mut files = manual::pages(checkout)?;
        let toolchain = Toolchain::get()?;
        let build_dir = checkout.join("target/cross");
        let full_build =
            toolchain.build(checkout, &build_dir, targets, (Variant::Full, Symbols::Stripped))?;
        let box_build = toolchain.build(checkout, &build_dir, targets, (Variant::Box, Symbols::Stripped))?;

        let sources = checkout.join("cross/package");
        files.extend(man_pages_and_completions()?);
        files.add_directory("", &sources.join("root"))?;
        files.add(manual::LICENCE, read(&checkout.join("LICENSE"))?);
        let notices = licences::notices(&full_build.crates, &toolchain.runtime_licences())?;
        files.add("usr/share/doc/keylet/third-party-licences", notices.as_str());

        let dist = Dist::of(checkout);
        if dist.0.exists() {
            fs::remove_dir_all(&dist.0)?;
        }
        let (mut sums, mut platforms) = (Vec::new(), Vec::new());
        let mut write = |path: PathBuf, contents: &[u8]| -> Result<()> {
            sums.push(format!("{}  {}\n", pki::sha256(contents), path.strip_prefix(&dist.0)?.display()));
            fs::write(&path, contents).with_context(|| format!("cannot write {}", path.display()))
        };
        for &target in targets {
            for (variant, build) in [(Variant::Full, &full_build), (Variant::Box, &box_build)] {
                let path = dist.binary(target, variant);
                fs::create_dir_all(path.parent().context("a binary has no directory")?)?;
                write(path.clone(), &build.binaries[&target])?;
                fs::set_permissions(path, fs::Permissions::from_mode(0o755))?;
            }
            files.add_program("usr/bin/keylet", full_build.binaries[&target].as_slice());
            write(dist.tarball(target), &files.tar_gz(&tarball_name(target), epoch)?)?;
            if let Some(architecture) = target.debian_architecture() {
                let package = deb::package(&files, &sources.join("debian"), architecture, epoch)?;
                write(dist.deb(architecture), &package)?;
            }
            if let Some(architecture) = target.rpm_architecture() {
                let package = rpm::package(&files, &sources.join("rpm"), architecture, epoch)?;
                write(dist.rpm(architecture), &package)?;
            }
            if let Some(architecture) = target.image_architecture() {
                let mut root = FileTree::default();
                root.add_program("usr/bin/keylet", full_build.binaries[&target].as_slice());
                root.add("usr/share/doc/keylet/copyright", read(&checkout.join("LICENSE"))?);
                root.add("usr/share/doc/keylet/third-party-licences", notices.as_str());
                platforms.push(oci::Platform { architecture, root });
            }
        }
        if !platforms.is_empty() {
            write(dist.image(), &oci::archive(&platforms, epoch)?)?;
        }
        fs::write(dist.sums(), sums.concat())?;
        Ok(dist)
    }

    fn verify(&self, targets: &[Target]) -> Result<()> {
        let copy = Scratch::new("rebuild");
        let names = git(&["ls-files", "-z", "--cached", "--others", "--exclude-standard"])?;
        for name in names.split_terminator('\0').filter(|name| tools::workspace().join(name).is_file()) {
            copy.write(name, read(&tools::workspace().join(name))?);
        }
        let first = read_text(&self.sums())?;
        let second = read_text(&Dist::build_in(copy.path(), targets)?.sums())?;
        ensure!(first == second, "the two builds differ\n--- first\n{first}--- second\n{second}");
        println!("A second build in another directory gave the same {} files", first.lines().count());
        Ok(())
    }
}

fn tarball_name(target: Target) -> String {
    format!("keylet-{VERSION}-{}", target.triple())
}

/// Man pages and completions, from the command line's own definition.
fn man_pages_and_completions() -> Result<FileTree> {
    let share = Scratch::new("manual");
    shell::run(Command::new(test::program("manual")?).arg(share.path()))?;

    let mut files = FileTree::default();
    let pages = share.join("man");
    for page in fs::read_dir(pages.join("man1"))? {
        let page = page?;
        files.add(
            format!("usr/share/man/man1/{}.gz", page.file_name().display()),
            gzip(&read(&page.path())?)?,
        );
    }
    fs::remove_dir_all(pages)?;
    files.add_directory("usr/share", share.path())?;
    Ok(files)
}

/// The date of every packaged file: `SOURCE_DATE_EPOCH`, else that of the commit.
fn epoch() -> Result<u64> {
    let seconds = env::var("SOURCE_DATE_EPOCH").or_else(|_| git(&["log", "-1", "--format=%ct"]));
    let seconds = seconds.context("outside a git checkout, set SOURCE_DATE_EPOCH to date the packages")?;
    seconds
        .trim()
        .parse()
        .with_context(|| format!("SOURCE_DATE_EPOCH is {seconds:?}, not seconds since 1970"))
}

fn git(args: &[&str]) -> Result<String> {
    shell::read(Command::new("git").current_dir(tools::workspace()).args(args))
}
