//! Our own files that go into a build, by their paths in this crate and in the build's folder.

/// A path, and the text.
pub type File = (&'static str, &'static str);

macro_rules! embedded {
    ($($path:literal),* $(,)?) => {
        &[$(($path, include_str!(concat!("../", $path)))),*]
    };
}

/// Every platform needs these. The first is the script that is run.
pub const COMMON: &[File] = embedded!["build.sh", "harden.sh", "OwnGhcb.h", "hasten.sh", "LazyRam.h"];

/// The first of each platform's own files is the script that builds it.
pub const OVMF: &[File] = embedded!["ovmf.sh"];
pub const AMD_SEV: &[File] = embedded!["amdsev.sh"];
pub const TPM: &[File] = embedded![
    "SvsmPkg/build.sh",
    "SvsmPkg/Boot.c",
    "SvsmPkg/Boot.h",
    "SvsmPkg/Boot.inf",
    "SvsmPkg/NoPresence.c",
    "SvsmPkg/NoPresence.inf",
    "SvsmPkg/RuntimeCall.c",
    "SvsmPkg/RuntimeCall.h",
    "SvsmPkg/Shim.c",
    "SvsmPkg/Shim.h",
    "SvsmPkg/Svsm.c",
    "SvsmPkg/Svsm.dsc.inc",
    "SvsmPkg/Svsm.h",
    "SvsmPkg/Svsm.inf",
    "SvsmPkg/Switch.nasm",
    "SvsmPkg/Tpm.c",
    "SvsmPkg/Tpm.inf",
    "SvsmPkg/Variables.c",
    "SvsmPkg/Variables.inf",
];
