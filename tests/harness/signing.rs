//! Keys from OpenSSL, and Debian's SoftHSM with its tokens in a test's folder.

use super::{Finished, Folder, NSVSM, terminating_image};
use snp_abi::termination::Termination;
use std::fs;

pub const MODULE: &str = "module-path=/usr/lib/softhsm/libsofthsm2.so";
pub const PIN: &str = "s3cret;pin";

/// A folder with `tiny.igvm`, and the pairs `id.pem` and `id.pub`, and `author.pem` and `author.pub`.
pub struct Owner(pub Folder);

impl Owner {
    pub fn new() -> Self {
        let owner = Self(Folder::new());
        owner.0.write("tiny.igvm", terminating_image(Termination::GENERAL));
        owner.make_key("id", "P-384");
        owner.make_key("author", "P-384");
        owner
    }

    /// The same, with the token `release`, which has the objects `id` and `author`.
    pub fn with_token() -> Self {
        let owner = Self::new();
        fs::create_dir(owner.0.path("tokens")).unwrap();
        owner.0.write("softhsm2.conf", "directories.tokendir = tokens\n");
        owner.0.write("pin", format!("{PIN}\n"));
        owner.make_token("release");
        owner.import("release", "id", "01");
        owner.import("release", "author", "02");
        owner
    }

    pub fn make_key(&self, name: &str, curve: &str) {
        let private =
            format!("openssl genpkey -algorithm EC -pkeyopt ec_paramgen_curve:{curve} -out {name}.pem");
        self.shell(&format!("{private} && openssl pkey -in {name}.pem -pubout -out {name}.pub")).exits(0);
    }

    pub fn make_token(&self, label: &str) {
        self.shell(&format!(
            "softhsm2-util --init-token --free --label '{label}' --pin '{PIN}' --so-pin 1234"
        ))
        .exits(0);
    }

    pub fn import(&self, token: &str, key: &str, id: &str) {
        let object = format!("--token '{token}' --label {key} --id {id}");
        self.shell(&format!("softhsm2-util --import {key}.pem {object} --pin '{PIN}'")).exits(0);
    }

    /// The script finds the program in `$NSVSM`, and has no terminal.
    pub fn shell(&self, script: &str) -> Finished {
        let mut shell = self.0.command("setsid");
        shell
            .args(["--wait", "bash", "-c", script])
            .env("NSVSM", NSVSM)
            .env("SOFTHSM2_CONF", "softhsm2.conf");
        shell.env_remove("NSVSM_PKCS11_PIN").output().unwrap().into()
    }

    pub fn sign(&self, arguments: &str) -> Finished {
        self.shell(&format!("\"$NSVSM\" image sign {arguments}"))
    }

    /// Signing `tiny.igvm` with these options is bad input, and writes nothing.
    #[track_caller]
    pub fn refuses(&self, options: &str, reason: &str) -> Finished {
        let run = self.sign(&format!("tiny.igvm {options} -o refused")).exits(2).complains(reason);
        assert!(!self.0.path("refused").exists(), "{options}");
        run
    }
}

/// For a shell: an object of the token `release`, with its PIN in a file.
pub fn uri(object: &str) -> String {
    format!("'pkcs11:token=release;object={object}?{MODULE}&pin-source=file:pin'")
}
