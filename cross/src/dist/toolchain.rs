//! The pinned tools that make a release: Rust with the source of its standard library, and Zig as
//! C compiler, linker and musl for every target.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result};
use keylet_release_tests::Variant;
use keylet_tests::{pki, tools};
use serde_json::Value;

use super::file_tree::read;
use super::{Target, linker_script};
use crate::shell;

const RUST: &str = "1.95.0";
const ZIG: &str = "0.15.2";
const CARGO_ZIGBUILD: &str = "0.24.1";

/// The script through which Zig is called, relative to the checkout.
const ZIG_WRAPPER: &str = "cross/link/zig";

/// The result of building one variant.
pub struct Build {
    /// The contents of each target's binary.
    pub binaries: BTreeMap<Target, Vec<u8>>,
    /// The source directories of the published crates that are linked in.
    pub crates: BTreeSet<PathBuf>,
}

/// Whether a binary keeps its symbols.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Symbols {
    Stripped,
    Kept,
}

/// The directories of the pinned Rust and Zig in the cache.
pub struct Toolchain {
    rust: PathBuf,
    zig: PathBuf,
}

impl Toolchain {
    pub fn get() -> Result<Toolchain> {
        let packages = [&format!("rust={RUST}"), &format!("rust-src={RUST}"), "python=3.12", "pip"];
        let rust = tools::conda_environment(&format!("rust-{RUST}"), &packages)
            .context("cannot get the pinned Rust: install micromamba, and check the network")?;
        let zig = tools::cached(&format!("zig-{ZIG}-zigbuild-{CARGO_ZIGBUILD}"), |directory| {
            let mut pip = Command::new(rust.join("bin/python3"));
            pip.args(["-m", "pip", "install", "--quiet", "--root-user-action=ignore", "--only-binary=:all:"]);
            pip.args([format!("ziglang=={ZIG}"), format!("cargo-zigbuild=={CARGO_ZIGBUILD}")]);
            shell::run(pip.arg("--target").arg(directory))
        })
        .context("cannot get Zig with pip: check the network")?;
        Ok(Toolchain { rust, zig })
    }

    /// Builds one variant for each target. One call of cargo for all targets shares the build scripts
    /// and macros, and overlaps the links, each of which uses one core.
    pub fn build(
        &self,
        checkout: &Path,
        build_dir: &Path,
        targets: &[Target],
        (variant, symbols): (Variant, Symbols),
    ) -> Result<Build> {
        discard_if_wrapper_changed(checkout, build_dir)?;
        let script = write_linker_script(checkout, build_dir, variant)?;
        let mut cargo = self.cargo_zigbuild()?;
        cargo.current_dir(checkout).args([
            "zigbuild",
            "--release",
            "--locked",
            "--package=keylet",
            "--bin=keylet",
        ]);
        cargo.args((variant == Variant::Box).then_some("--no-default-features"));
        cargo.args([
            "-Zbuild-std=std,panic_abort",
            "-Zbuild-std-features=optimize_for_size",
            "-Ztrim-paths",
            "-Zprofile-rustflags",
        ]);
        cargo.arg("--message-format=json-render-diagnostics").arg("--target-dir").arg(build_dir);
        for &target in targets {
            let variable =
                format!("CARGO_TARGET_{}_RUSTFLAGS", target.triple().to_uppercase().replace('-', "_"));
            cargo.arg(format!("--target={}", target.triple())).env(variable, rustflags(target));
        }
        // Only the last step gets the script, so that both variants share their compiled dependencies.
        let script = script.display();
        cargo.arg(format!(
            r#"--config=profile.release.package.keylet.rustflags=["-Clink-arg=-Wl,-T,{script}"]"#
        ));
        cargo.args(
            (symbols == Symbols::Kept).then_some("--config=profile.release.package.keylet.strip=false"),
        );
        let messages = shell::read_json(&mut cargo)?;

        let published_and_linked = |message: Value| {
            let file = Path::new(message["filenames"][0].as_str()?);
            let linked = targets.iter().any(|target| file.starts_with(build_dir.join(target.triple())));
            let published = message["package_id"].as_str()?.starts_with("registry+");
            let source = Path::new(message["manifest_path"].as_str()?).parent()?;
            (linked && published).then(|| source.to_owned())
        };
        // Both variants are written to this path, so the contents are taken now.
        let binary =
            |&target: &Target| Ok((target, read(&build_dir.join(target.triple()).join("release/keylet"))?));
        Ok(Build {
            binaries: targets.iter().map(binary).collect::<Result<_>>()?,
            crates: messages.into_iter().filter_map(published_and_linked).collect(),
        })
    }

    /// What the toolchain itself puts into a binary, with the licence file of each part.
    pub fn runtime_licences(&self) -> [(&'static str, PathBuf); 5] {
        let (rust, zig) = (self.rust.join("share/doc/rust/licenses"), self.zig.join("ziglang"));
        [
            ("The Rust standard library", rust.join("Apache-2.0.txt")),
            ("Unicode data in the Rust standard library", rust.join("Unicode-3.0.txt")),
            ("musl", zig.join("lib/libc/musl/COPYRIGHT")),
            ("LLVM's libunwind and compiler-rt", zig.join("lib/libunwind/LICENSE.TXT")),
            ("Zig's runtime", zig.join("LICENSE")),
        ]
    }

    /// cargo with Zig as its C compiler and linker, in an environment that cannot change the result.
    fn cargo_zigbuild(&self) -> Result<Command> {
        let mut cargo = Command::new(self.zig.join("bin/cargo-zigbuild"));
        for (name, _) in env::vars_os() {
            if name.to_str().is_some_and(affects_the_build) {
                cargo.env_remove(name);
            }
        }
        let inherited = env::var_os("PATH").unwrap_or_default();
        let path =
            [self.rust.join("bin"), self.zig.join("bin")].into_iter().chain(env::split_paths(&inherited));
        cargo
            .env("PATH", env::join_paths(path)?)
            // Building the standard library and trimming paths are unstable, but the version is pinned.
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_PROFILE_RELEASE_TRIM_PATHS", "all")
            .env("CARGO_ZIGBUILD_ZIG_PATH", tools::workspace().join(ZIG_WRAPPER))
            .env("REAL_ZIG", self.zig.join("ziglang/zig"))
            // Otherwise a Zig that some other Python has would win.
            .env("CARGO_ZIGBUILD_PYTHON_PATH", "false")
            .env("CARGO_ZIGBUILD_CACHE_DIR", self.zig.join("zigbuild-cache"))
            .env("ZIG_GLOBAL_CACHE_DIR", self.zig.join("zig-cache"));
        Ok(cargo)
    }
}

/// Empties `build_dir` if the Zig wrapper has changed. cargo does not know of the wrapper, and would
/// keep the C code that an older one compiled.
fn discard_if_wrapper_changed(checkout: &Path, build_dir: &Path) -> Result<()> {
    let present = read(&checkout.join(ZIG_WRAPPER))?;
    let record = build_dir.join("zig-wrapper");
    if fs::read(&record).is_ok_and(|former| former != present) {
        fs::remove_dir_all(build_dir)?;
    }
    fs::create_dir_all(build_dir)?;
    Ok(fs::write(record, present)?)
}

/// Writes the linker script into `build_dir`, and returns its path relative to `checkout`, where the
/// linker runs. The name holds a hash of the text, so that cargo links again when the text changes.
fn write_linker_script(checkout: &Path, build_dir: &Path, variant: Variant) -> Result<PathBuf> {
    let text = linker_script::text(variant);
    let path = build_dir.join(format!("{}.ld", &pki::sha256(text.as_bytes())[..16]));
    fs::write(&path, text)?;
    Ok(path.strip_prefix(checkout)?.to_owned())
}

fn rustflags(target: Target) -> String {
    let mut flags = vec![
        // Zig brings musl, and compiles it as it is told to when it links.
        "-Clink-self-contained=no -Clink-arg=-Os",
        // A panic aborts and the binary is stripped, so nothing would read unwind tables.
        "-Cforce-unwind-tables=no",
        // Derived `Debug` then names a type or variant without its fields, which no message relies on.
        "-Zfmt-debug=shallow",
        // Relocating the binary's tables would make 100 KiB of them private to each process.
        "-Crelocation-model=static",
        // The linker script finds code by these names.
        "-Csymbol-mangling-version=v0",
        // Otherwise a function that is called once is inlined, and its caller's stack frame grows by its own.
        "-Cllvm-args=-inline-max-stacksize=512",
        // A panic traps without its message. That saves 4 % of the size, and so of the resident memory.
        "-Zunstable-options -Cpanic=immediate-abort -Zlocation-detail=none",
        // These passes buy speed with size, even at opt-level "z". The cryptography is C and assembly, and keeps them.
        "-Cllvm-args=-disable-machine-licm -Cllvm-args=-disable-lsr",
        "-Cllvm-args=-enable-pre=false -Cllvm-args=-enable-load-pre=false",
        "-Cllvm-args=-enable-misched=false -Cllvm-args=-post-RA-scheduler=false",
    ];
    if target == Target::Armv7 {
        // Every ARMv7 has Thumb-2, whose code is a quarter smaller; a Pi Zero does not. rustc warns that
        // the feature is unstable, but its Thumb target would also demand NEON, which some ARMv7 lack.
        flags.push("-Ctarget-feature=+thumb-mode");
        // Runs of instructions that recur become functions, as they do by default on aarch64 and
        // Cortex-M. One round only: -machine-outliner-reruns drops register moves on Thumb-2.
        flags.push("-Cllvm-args=-enable-machine-outliner=always");
    }
    flags.join(" ")
}

/// Variables by which a user's environment would change the bytes, or an outer cargo's would force
/// a rebuild. Those for the registry and the network stay.
fn affects_the_build(name: &str) -> bool {
    const STARTS: &str = "RUST CC_ CFLAGS AR_ TARGET_ CARGO_BUILD_RUST CARGO_BUILD_TARGET CARGO_ENCODED_ \
        CARGO_INCREMENTAL CARGO_MANIFEST_ CARGO_PKG_ CARGO_PROFILE_ CARGO_TARGET_";
    ["CARGO", "CC", "AR", "LD_LIBRARY_PATH"].contains(&name)
        || STARTS.split_whitespace().any(|start| name.starts_with(start))
}
