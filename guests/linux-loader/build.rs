//! Links the loader with its own script.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    println!("cargo:rerun-if-changed=loader.ld");
    println!("cargo:rustc-link-arg-bins=-T{folder}/loader.ld");
}
