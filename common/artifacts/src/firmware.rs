//! Building the workspace's measured binaries when they are first needed.

use crate::cache::visible_children;
use crate::{Cache, Key, step, tool};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::{env, fs};

const BUILD_SCRIPT: &str = "scripts/cargo-firmware";
/// The one package that the script builds for Linux.
const FOR_LINUX: &str = "container-init";

/// The source tree that this program was built from.
pub fn source_root() -> Result<&'static Path> {
    let root =
        Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).context("the source tree has no root")?;
    ensure!(
        root.join(BUILD_SCRIPT).exists(),
        "this program builds its firmware from the checkout at {}, which is gone; rebuild it from a checkout",
        root.display()
    );
    Ok(root)
}

/// The ELF file of the binary `binary` in the measured package `package`. Cargo starts only if the
/// sources differ from those of every cached build.
pub fn bare_metal_elf(cache: &Cache, package: &str, binary: &str) -> Result<Vec<u8>> {
    let root = source_root()?;
    static SOURCES: OnceLock<Key> = OnceLock::new();
    let sources = SOURCES.get().cloned().map_or_else(|| sources_key(root), Ok)?;
    let key = SOURCES.get_or_init(|| sources).clone().with(package);
    let entry = cache.entry(&format!("elf-{binary}"), &key, |entry| {
        let elf = step(&format!("Building {binary}"), || build(cache, root, package, binary))?;
        fs::copy(&elf, entry.join(binary)).with_context(|| format!("cannot copy {}", elf.display()))?;
        Ok(())
    })?;
    fs::read(entry.join(binary)).with_context(|| format!("cannot read {binary} in {}", entry.display()))
}

fn build(cache: &Cache, root: &Path, package: &str, binary: &str) -> Result<PathBuf> {
    let target = root.join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()));
    let mut command = Command::new(root.join(BUILD_SCRIPT));
    command.args(["build", "--locked", "--package", package, "--bin", binary, "--target-dir"]).arg(&target);
    // A toolchain chosen for the caller must not override the pinned one.
    command.env("NSVSM_CACHE", cache.root()).env_remove("RUSTUP_TOOLCHAIN");
    tool::run(&mut command).with_context(|| format!("cannot build {binary}"))?;
    let system = if package == FOR_LINUX { "linux-gnu" } else { "none" };
    Ok(target.join(format!("x86_64-unknown-{system}/firmware/{binary}")))
}

/// Covers every package of the workspace. That is more than one binary depends on, but cargo alone
/// knows the exact set, and a needless run of it is short.
fn sources_key(root: &Path) -> Result<Key> {
    let mut key = Key::default();
    for file in ["Cargo.toml", "Cargo.lock", "rust-toolchain.toml", BUILD_SCRIPT] {
        key = key.with_file(&root.join(file))?;
    }
    let is_package = |folder: &PathBuf| folder.join("Cargo.toml").exists();
    for folder in visible_children(root)? {
        if is_package(&folder) || visible_children(&folder).is_ok_and(|inner| inner.iter().any(is_package)) {
            key = key.with_tree(&folder)?;
        }
    }
    Ok(key)
}
