//! Links the programs with their C, which is built once for each cache. See docs/internals/tpm-engine.md.

#[cfg(not(feature = "bare-metal"))]
fn main() {
    println!("cargo:rerun-if-changed=build.rs");
}

#[cfg(feature = "bare-metal")]
fn main() -> anyhow::Result<()> {
    use anyhow::Context;
    use artifacts::{Cache, PinnedSource, tool};
    use std::path::PathBuf;
    use std::{env, fs};

    const LIBTPMS: PinnedSource = PinnedSource {
        package: "libtpms",
        suite: "trixie",
        version: "0.9.2-3.2",
        tarballs: [
            ("libtpms_0.9.2.orig.tar.gz", "460047f880c5a17dfb8f5c92668fd2f0c508279d4cc3de0a779c21a09f966766"),
            (
                "libtpms_0.9.2-3.2.debian.tar.xz",
                "f1aed22f4cbc8027239a87330118d5e481e7471ce189e4473c2d923e5c757372",
            ),
        ],
        variable: "NSVSM_LIBTPMS_SOURCE",
    };
    const LIBRARY: &str = "libengine.a";

    let package = PathBuf::from(env::var("CARGO_MANIFEST_DIR")?);
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let cache = Cache::open()?;
    let mut key = LIBTPMS.key().with(openssl_src::version()).with_tree(&package.join("c"))?;
    for program in ["gcc", "as"] {
        key = key.with(tool::output(tool::isolated(program).arg("--version"))?);
    }
    let entry = cache.entry("tpm-library", &key, |entry| {
        let folder = tool::build_folder("tpm")?;
        let mut command = tool::isolated("bash");
        command.arg(package.join("c/build.sh")).args(LIBTPMS.get(&cache, None)?);
        command.arg(openssl_src::source_dir()).arg(entry).current_dir(&folder);
        tool::run(&mut command).context("cannot build libtpms")
    })?;
    // The cache may be deleted before cargo links again.
    fs::copy(entry.join(LIBRARY), out.join(LIBRARY))?;

    println!("cargo:rerun-if-changed=c");
    println!("cargo:rerun-if-changed=../program.ld");
    // A new cache must get the licences too.
    println!("cargo:rerun-if-changed={}", entry.join(LIBRARY).display());
    println!("cargo:rerun-if-env-changed=NSVSM_CACHE");
    println!("cargo:rustc-link-arg-bins={}", out.join(LIBRARY).display());
    println!("cargo:rustc-link-arg-bins=-T{}", package.join("../program.ld").display());
    Ok(())
}
