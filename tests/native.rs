//! The real `nsvsm` binary on files. Nothing here boots a VM: under `scripts/test --quick`, QEMU refuses to.

mod harness;

mod attest;
mod cache;
mod chip;
mod container_commands;
mod digests {
    mod explain;
    mod measure;
}
mod guest_mistakes;
mod hardware;
mod image;
mod image_documents;
mod inputs;
mod kernel_logs;
mod linux_images;
mod manual {
    mod markdown;
    mod pages;
    mod transcript;
}
mod mistakes;
mod oci_commands;
mod output_paths;
mod python;
mod released_files;
mod roots;
mod secrets;
mod signing {
    mod elsewhere;
    mod tokens;
}
mod spellings;
mod tpm {
    mod mistakes;
}
