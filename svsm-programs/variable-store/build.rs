//! Links the program with the script that all programs share.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    println!("cargo:rerun-if-changed=../program.ld");
    println!("cargo:rustc-link-arg-bins=-T{folder}/../program.ld");
}
