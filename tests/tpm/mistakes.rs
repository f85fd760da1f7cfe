//! What `boot --tpm` and a recipe with a TPM refuse before anything is built.

use crate::harness::{Finished, Folder, NSVSM, terminating_image};
use snp_abi::state::{FILE_SIZE, Header};
use snp_abi::termination::Termination;
use std::fs;
use zerocopy::IntoBytes;

#[track_caller]
fn assert_refused(folder: &Folder, arguments: &str, message: &str) {
    let output =
        folder.command(NSVSM).env("NSVSM_CACHE", "cache").args(arguments.split(' ')).output().unwrap();
    Finished::from(output).exits(2).complains(message);
    assert!(!folder.path("cache").exists());
}

#[test]
fn a_wrong_state_file_is_named_and_left_as_it_is() {
    let folder = Folder::new();
    let mut blank = Header::blank().as_bytes().to_vec();
    blank.resize(FILE_SIZE, 0);
    let files: [(&str, &[u8]); 5] = [
        ("empty", &[]),
        ("zeros", &vec![0; FILE_SIZE]),
        ("cut", &blank[..4096]),
        ("blank", &blank),
        ("tiny.igvm", &terminating_image(Termination::GENERAL)),
    ];
    files.iter().for_each(|(name, contents)| folder.write(name, contents));
    fs::copy(folder.path("tiny.igvm"), folder.path("blank.igvm")).unwrap();
    for (arguments, message) in [
        ("--state empty", "it is empty"),
        ("--state zeros", "it is no state file, or is damaged"),
        ("--state cut", "it has 4096 of 1052672 bytes"),
        ("--state tmp", "not a regular file"),
        ("--state -", "must be a regular file"),
        ("--state no/folder", "cannot use the state file no/folder"),
        ("--state new --log ./new", "are one file"),
        ("--state new --log new.igvm", "would overwrite an input"),
        ("--state cut --copy cut --run true", "would overwrite an input"),
        ("--state new --host plain", "need the SVSM"),
        ("--state new tiny.igvm", "it has no TPM"),
        ("--tpm tiny.igvm", "it has no TPM"),
        ("--state blank", "cannot boot blank.igvm: it has no TPM"),
    ] {
        assert_refused(&folder, &format!("boot {arguments}"), message);
    }
    assert!(files.iter().all(|(name, contents)| folder.read(name) == *contents));
    assert!(!folder.path("new").exists() && !folder.path("new.igvm").exists());
}

#[test]
fn a_recipe_that_would_not_do_what_it_says_is_refused() {
    let folder = Folder::new();
    let key = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem -out ec.pem -subj /CN=db";
    folder.run("openssl", &Vec::from_iter(key.split(' '))).exits(0);
    for (settings, message) in [
        ("certificates = ['ec.pem']", "certificates go with secure_boot = true"),
        ("secure_boot = true\ncertificates = []", "certificates is empty"),
        ("secure_boot = true\ncertificates = ['key.pem']", "it holds no certificate"),
        ("secure_boot = true\ncertificates = ['ec.pem']", "not of an RSA key"),
        ("secureboot = true", "unknown key `secureboot`"),
        ("[direct_boot]\nkernel = 'key.pem'", "pin the kernel in a policy"),
    ] {
        folder.write("recipe.toml", format!("version = 1\n[tpm]\n{settings}\n"));
        assert_refused(&folder, "image build recipe.toml -o image", message);
    }
}
