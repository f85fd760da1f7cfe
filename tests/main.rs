//! End-to-end tests: the real `nsvsm` binary on real QEMU. A boot is slow, so each makes many checks.
//! What boots no VM belongs in `native.rs`.

mod harness;

mod attest_request;
mod bench;
mod boot;
mod confine;
mod containers;
mod costs;
mod dedicated;
mod demo;
mod digests {
    mod reports;
}
mod disks;
mod driver;
mod drop_in;
mod endings;
mod faults;
mod jobs;
mod keyed;
mod kit;
mod l1;
mod leftovers;
mod manual {
    mod boots;
    #[allow(dead_code, reason = "the checks of the pages, in native.rs, use the rest")]
    mod markdown;
    mod transcript;
}
mod nested_guest;
mod nested_linux;
mod oci_runtime;
mod outputs;
mod package;
mod released;
mod relocatable;
mod sealing;
mod selftest;
mod signing {
    mod launches;
}
mod svsm;
mod tpm {
    mod identity;
    mod isolation;
    mod luks;
    mod secure_boot;
    mod state;
    mod tools;
}
